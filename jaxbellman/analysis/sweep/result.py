"""The result of a sweep, and its assembly from blocks."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped
lazy import pandas as pd

from jaxbellman.errors import ModelError
from jaxbellman.models.arguments import Index, Label, StateLike, get_indices
from jaxbellman.models.labels import Labels
from jaxbellman.solvers.status import Status


class PointResults(NamedTuple):
    """The solve at one point or, with a leading axis, at several. The arrays may be traced.

    Attributes:
        values, policy: (states,).
        derivatives: (parameters, states).
        error_bound, status: scalars.
    """

    values: Any
    policy: Any
    derivatives: Any
    error_bound: Any
    status: Any

    def select(self, rows: int | slice | np.ndarray | None) -> PointResults:
        """Index the leading axis of every field, on the host."""
        return PointResults(*(np.asarray(field)[rows] for field in self))


class BlockLabels(NamedTuple):
    """The labels of a model's states, of the states that are kept, and of its actions."""

    model_states: Sequence[Hashable]
    states: Sequence[Hashable]
    actions: Sequence[Hashable]


class Block(NamedTuple):
    """Converged points, by flat index, whose models share their labels."""

    points: np.ndarray
    results: PointResults
    labels: BlockLabels


class Failure(NamedTuple):
    """A point without a result."""

    point: int
    status: int
    cause: str


@dataclass(frozen=True, repr=False)
class Sweep:
    """The result of `sweep`. Each array has one leading axis a grid, in the order of `grids`.

    Attributes:
        grids: the values of each swept parameter.
        states, actions: labels, gathered over the models of all points.
        values: (..., states). NaN at a failed point, and for a state that a point's model lacks.
        policy: (..., states) indices into `actions`, or -1 where no action is taken.
        derivatives: for each requested parameter, the (..., states) derivatives of `values`.
        error_bound, status: as in a `Solution`, for each point.
        causes: why each point failed, or "". A failed derivative has a cause but keeps its status.
        model_states: the labels of all states, kept or not. A state's index refers to these.
    """

    grids: dict[str, np.ndarray]
    states: Sequence[Hashable]
    actions: Sequence[Hashable]
    values: Float[np.ndarray, "*grids states"]
    policy: Int[np.ndarray, "*grids states"]
    derivatives: dict[str, Float[np.ndarray, "*grids states"]]
    error_bound: Float[np.ndarray, "*grids"]
    status: Int[np.ndarray, "*grids"]
    causes: Shaped[np.ndarray, "*grids"]
    model_states: Sequence[Hashable] = ()

    @property
    def converged(self) -> Bool[np.ndarray, "*grids"]:
        """Whether each point's `status` is `Status.CONVERGED`."""
        return self.status == Status.CONVERGED

    def value_of(self, state: StateLike) -> Float[np.ndarray, "*grids"]:
        """Return the values of `state`, which is a label or an index, over the grids."""
        return self.values[..., self._get_column(state)]

    def derivative_of(self, state: StateLike, parameter: str) -> Float[np.ndarray, "*grids"]:
        """Return the derivatives of that state's value with respect to `parameter`."""
        return self.derivatives[parameter][..., self._get_column(state)]

    def to_frame(self) -> pd.DataFrame:
        """Return a pandas table with a row for each point and state.

        Its columns are the grids, `state`, `value`, `action`, `d_NAME` for each derivative,
        `error_bound`, `status` and `cause`. A grid with one of those names becomes `NAME_grid`.
        """
        is_present = ~np.isnan(self.values) | ~self.converged[..., None]
        indices = np.nonzero(is_present)
        points = indices[:-1]
        status_names = _as_objects(Status(code).name.lower() for code in range(len(Status)))
        actions = _as_objects([*self.actions, None])[self.policy[is_present]]
        columns = {
            "state": _as_objects(self.states)[indices[-1]],
            "value": self.values[is_present],
            "action": pd.Series(actions, dtype=object),
            **{f"d_{name}": array[is_present] for name, array in self.derivatives.items()},
            "error_bound": self.error_bound[points],
            "status": status_names[self.status[points]],
            "cause": self.causes[points],
        }
        grids = {
            f"{name}_grid" if name in columns else name: grid[grid_indices]
            for (name, grid), grid_indices in zip(self.grids.items(), points, strict=True)
        }
        return pd.DataFrame(grids | columns)

    def _get_column(self, state: StateLike) -> int:
        model_states = self.model_states or self.states
        indices = find_state(state, model_states)
        if indices.shape or model_states[int(indices)] not in self.states:
            raise ModelError(f"The sweep kept no state {state!r}. Add it to states.")
        return self.states.index(model_states[int(indices)])

    def __repr__(self) -> str:
        grids = " × ".join(f"{len(grid)} {name}" for name, grid in self.grids.items())
        failure_count = np.count_nonzero(self.causes != "")
        return f"Sweep({grids}, {len(self.states)} states, {failure_count} failed)"


def find_state(state: StateLike, states: Sequence[Hashable]) -> np.ndarray:
    """Return the index of `state` among the labels `states`. `Index` and `Label` may hold many."""
    labels = None if isinstance(states, range) else Labels(states, ())
    indices = np.asarray(get_indices(state, labels, len(states), "state"))
    if (indices < 0).any() or (indices.shape and not isinstance(state, Index | Label)):
        raise ModelError(f"The model has no state {state!r}.")
    return indices


def assemble_sweep(
    grids: Mapping[str, Sequence[object]],
    parameters: Sequence[str],
    blocks: Sequence[Block],
    failures: Sequence[Failure],
) -> Sweep:
    """Combine blocks and failures. `parameters` names the derivatives that the blocks hold."""
    shape = tuple(map(len, grids.values()))
    blocks = sorted(blocks, key=lambda block: block.points[0])
    states, state_indices = _merge_labels([block.labels.states for block in blocks])
    actions, action_indices = _merge_labels([block.labels.actions for block in blocks])
    model_states = _merge_labels([block.labels.model_states for block in blocks])[0]
    size, dtype = np.prod(shape), np.result_type(*{b.results.values.dtype for b in blocks})
    values = np.full((size, len(states)), np.nan, dtype)
    derivatives = {name: values.copy() for name in parameters}
    policy = np.full(values.shape, -1, np.int32)
    error_bound, status = np.full(size, np.inf), np.zeros(size, np.int32)
    causes = np.full(size, "", object)
    for index, (points, results, _) in enumerate(blocks):
        cells = np.ix_(points, state_indices[index])
        values[cells], error_bound[points] = results.values, results.error_bound
        policy[cells] = np.pad(action_indices[index], (0, 1), constant_values=-1)[results.policy]
        for name, rows in zip(parameters, results.derivatives.swapaxes(0, 1), strict=True):
            derivatives[name][cells] = rows
            failed = points[~np.isfinite(rows).all(axis=1)]
            causes[failed] = f"The derivative with respect to {name} could not be computed."
    for failure in failures:
        status[failure.point], causes[failure.point] = failure.status, failure.cause

    def unflatten(array: np.ndarray) -> np.ndarray:
        return array.reshape(*shape, *array.shape[1:])

    return Sweep(
        grids={name: _as_grid_array(grid) for name, grid in grids.items()},
        states=states,
        actions=actions,
        values=unflatten(values),
        policy=unflatten(policy),
        derivatives={name: unflatten(array) for name, array in derivatives.items()},
        error_bound=unflatten(error_bound),
        status=unflatten(status),
        causes=unflatten(causes),
        model_states=model_states,
    )


def remove_strict_advice(message: str) -> str:
    """Remove the advice to pass strict=False, for callers that have no such option."""
    prefix, advice, _ = message.partition(", or pass strict=False")
    return f"{prefix}." if advice else message


def _merge_labels(
    lists: Sequence[Sequence[Hashable]],
) -> tuple[Sequence[Hashable], list[np.ndarray]]:
    """Return all labels in order of appearance, and the indices of each list's among them."""
    if all(labels is lists[0] or labels == lists[0] for labels in lists):
        return lists[0], [np.arange(len(lists[0]))] * len(lists)
    merged: dict[Hashable, int] = {}
    indices = [[merged.setdefault(label, len(merged)) for label in labels] for labels in lists]
    return tuple(merged), [np.array(row, int) for row in indices]


def _as_objects(entries: Iterable[object]) -> np.ndarray:
    return np.fromiter(entries, object)


def _as_grid_array(grid: Sequence[object]) -> np.ndarray:
    is_numeric = all(isinstance(entry, int | float) for entry in grid)
    return np.array(grid) if is_numeric else _as_objects(grid)
