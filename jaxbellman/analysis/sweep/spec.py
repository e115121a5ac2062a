"""The points of a sweep: which argument goes where, and the solve at one point."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbellman.analysis.sweep.result import BlockLabels, PointResults, find_state
from jaxbellman.errors import ModelError
from jaxbellman.models.arguments import (
    Index,
    Label,
    StateLike,
    check_model,
    get_indices,
    get_shape,
)
from jaxbellman.models.base import MDP
from jaxbellman.models.names import check_names

_MAX_POINTS = 10_000_000
_VARIADIC = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD

type Overrides = Mapping[str, Array | np.ndarray | float]


class SweepSpec:
    """The checked arguments of `sweep`. A point is a flat index into the product of the grids.

    Attributes:
        builder_names, solver_names: the names of the arguments that each is given.
        numeric_names: the grids of real numbers, which may be traced.
        warm_starts: values from which to start the solve at some of the points.
    """

    def __init__(
        self,
        build: Callable[..., MDP] | MDP,
        solver: Callable[..., Any],
        grids: Mapping[str, Iterable[object]],
        fixed: Mapping[str, object],
        derivatives: Iterable[str] | str,
        states: Iterable[StateLike] | StateLike | None,
    ) -> None:
        if not callable(build):
            check_model(build)
        self.build: Callable[..., Any] = build if callable(build) else lambda: build
        self.solver, self.grids, self.fixed = solver, _check_grids(grids), dict(fixed)
        self.shape = tuple(map(len, self.grids.values()))
        self.derivatives = tuple(dict.fromkeys(_as_tuple(derivatives)))
        self.states = None if states is None else _as_tuple(states)
        self._states_may_be_label = isinstance(states, tuple)
        for name in self.grids.keys() & self.fixed.keys():
            raise ModelError(f"{name} has both a grid and a fixed value.")
        self._assign_names([*self.grids, *self.fixed, *self.derivatives])
        real_names = {"discount", "temperature", *self.derivatives}
        self.numeric_names = [
            name
            for name, grid in self.grids.items()
            if all(map(_is_number, grid)) and (name in real_names or float in map(type, grid))
        ]
        for name in self.derivatives:
            if name not in self.numeric_names and not _is_number(self.fixed.get(name)):
                raise ModelError(f"A derivative with respect to {name} needs it set to numbers.")
        self.warm_starts: dict[int, np.ndarray] = {}
        self._cached_model: dict[int, MDP] = {}

    def _assign_names(self, names: Sequence[str]) -> None:
        """Assign each name to the builder or the solver, and check that none is missing."""
        parameters = inspect.signature(self.build).parameters
        builder = {name: p for name, p in parameters.items() if p.kind not in _VARIADIC}
        solver = dict(list(inspect.signature(self.solver).parameters.items())[1:])
        self._takes_strict = solver.pop("strict", None) is not None
        self._takes_warm_start = "initial_values" in solver.keys() - names
        if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            check_names(names, [*builder, *solver], "parameter")
        unbound = builder.keys() - getattr(self.build, "keywords", {}).keys()
        for name in unbound & solver.keys() & set(names) - {"discount"}:
            raise ModelError(f"Both the builder and the solver take {name}. Rename the builder's.")
        self.solver_names = solver.keys() & names
        self.builder_names = {name for name in names if name in unbound or name not in solver}
        for name, parameter in [*solver.items(), *builder.items()]:
            if name in self.grids or name in self.fixed or parameter.kind in _VARIADIC:
                continue
            if parameter.default is parameter.empty:
                raise ModelError(f"The sweep needs {name}, as a grid or as a fixed value.")
            if name in self.derivatives:
                self.fixed[name] = parameter.default

    def get_arguments(self, point: int) -> dict[str, Any]:
        indices = zip(self.grids.items(), np.unravel_index(point, self.shape), strict=True)
        return self.fixed | {name: grid[index] for (name, grid), index in indices}

    def get_grid_indices(self, points: np.ndarray, name: str) -> np.ndarray:
        """Return the index of each point in one grid."""
        return np.unravel_index(points, self.shape)[list(self.grids).index(name)]

    def get_group_keys(self, points: np.ndarray, names: Collection[str]) -> np.ndarray:
        """Number the points by their indices in the named grids, the builder's grids first."""
        keys = np.zeros_like(points)
        for name in sorted(self.grids, key=lambda name: name not in self.builder_names):
            if name in names:
                keys = keys * len(self.grids[name]) + self.get_grid_indices(points, name)
        return keys

    def split_points(self, points: np.ndarray, varying: Collection[str]) -> list[np.ndarray]:
        """Return groups in which only `varying` grids change. Those of one model are adjacent."""
        keys = self.get_group_keys(points, self.grids.keys() - varying)
        order = np.argsort(keys, kind="stable")
        return np.split(points[order], np.flatnonzero(np.diff(keys[order])) + 1)

    def get_grid_values(self, points: np.ndarray, names: Iterable[str]) -> dict[str, Array]:
        """Return the values at `points`, weakly typed like the Python numbers of a single solve."""
        zeros = jnp.full(points.size, 0.0)
        indices = {name: self.get_grid_indices(points, name) for name in names}
        return {
            name: zeros.at[:].set(np.array([self.grids[name][i] for i in indices[name]], float))
            for name in indices
        }

    def get_warm_starts(self, points: Iterable[int], mdp: MDP) -> dict[str, np.ndarray]:
        """Return (points, S) `initial_values` if the solver takes them and every point has some."""
        if not (self.warm_starts and self._takes_warm_start):
            return {}
        starts = [self.warm_starts.get(point, np.empty(0)) for point in points]
        if all(start.shape == (mdp.num_states,) and np.isfinite(start).all() for start in starts):
            return {"initial_values": np.stack(starts)}
        return {}

    def build_model(self, point: int, overrides: Overrides | None = None) -> MDP:
        """Return the builder's model at a point, with `overrides` instead of some arguments."""
        if overrides and not self.builder_names.isdisjoint(overrides):
            return self._call_builder(self.get_arguments(point) | dict(overrides))
        key = int(self.get_group_keys(np.asarray(point), self.builder_names))
        if key not in self._cached_model:
            self._cached_model.clear()  # First, so that two large models are never held at once.
            self._cached_model[key] = self._call_builder(self.get_arguments(point))
        return self._cached_model[key]

    def _call_builder(self, arguments: Mapping[str, object]) -> MDP:
        mdp = self.build(**{name: arguments[name] for name in self.builder_names})
        check_model(mdp)  # The solver may be the user's, so it gets the model and not this result.
        return mdp

    def get_labels(self, mdp: MDP) -> BlockLabels:
        states = mdp.labels.states if mdp.labels else range(mdp.num_states)
        actions = mdp.labels.actions if mdp.labels else range(mdp.num_actions)
        if self.states is None:
            return BlockLabels(states, states, actions)
        return BlockLabels(states, tuple(states[i] for i in self.get_kept_indices(mdp)), actions)

    def _get_requested_states(self, model_states: Collection[object]) -> Sequence[StateLike]:
        is_one_label = self._states_may_be_label and self.states in model_states
        return [self.states] if is_one_label else self.states or ()

    def get_kept_indices(self, mdp: MDP) -> np.ndarray:
        """Return the indices of those requested `states` that the model has."""
        indices: list[int] = []
        for state in self._get_requested_states(mdp.labels.states if mdp.labels else ()):
            if isinstance(state, Index | Label) or not get_shape(state, mdp.labels, "state"):
                indices += get_indices(state, mdp.labels, mdp.num_states, "state").ravel().tolist()
        return np.array([index for index in dict.fromkeys(indices) if index >= 0], np.int32)

    def check_states(self, model_states: Sequence[Any]) -> None:
        """Raise `ModelError` for a requested state that is not among `model_states`."""
        for state in self._get_requested_states(model_states):
            find_state(state, model_states)

    def call_solver(self, point: int, overrides: Overrides, mdp: MDP, strict: bool = False) -> Any:
        """Return the solver's own result."""
        arguments = self.get_arguments(point) | dict(overrides)
        names = self.solver_names | (overrides.keys() & {"initial_values"}) - self.builder_names
        options = {name: arguments[name] for name in names}
        return self.solver(mdp, **options, **({"strict": strict} if self._takes_strict else {}))

    def solve_point(self, point: int, overrides: Overrides, mdp: MDP | None = None) -> PointResults:
        """Return the values at a point, whose model may be given, without their derivatives."""
        model = mdp or self.build_model(point, overrides)
        result = self.call_solver(point, overrides, model)
        values, policy = result.gain if hasattr(result, "gain") else result.values, result.policy
        if values.ndim == 2:
            values, policy = values[0], policy[0] if len(policy) else jnp.full(values.shape[1], -1)
        policy = jnp.where(model.terminal, -1, policy)
        if self.states is not None:
            # Labels that pass through `vmap` may be traced, unlike those of the builder's result.
            is_readable = not model.labels or model.labels.is_concrete
            kept = self.get_kept_indices(model if is_readable else self.build_model(point))
            values, policy = values[kept], policy[kept]
        derivatives = np.empty((0, values.size), values.dtype)
        return PointResults(values, policy, derivatives, result.error_bound, result.status)

    def differentiate_point(
        self, point: int, overrides: Overrides, mdp: MDP | None = None
    ) -> PointResults:
        """Return the values at a point, with their derivatives by forward mode."""
        if not self.derivatives:
            return self.solve_point(point, overrides, mdp)

        def compute_values(parameters: Overrides) -> tuple[Array, PointResults]:
            results = self.solve_point(point, {**overrides, **parameters}, mdp)
            return results.values, results

        parameters = self.get_parameters(point, overrides, self.derivatives)
        jacobian, results = jax.jacfwd(compute_values, has_aux=True)(parameters)
        return results._replace(derivatives=jnp.stack([jacobian[n] for n in self.derivatives]))

    def get_parameters(self, point: int, overrides: Overrides, names: Iterable[str]) -> Overrides:
        """Return the named arguments at a point, as numbers to differentiate with respect to."""
        arguments = self.get_arguments(point)
        return {name: overrides.get(name, float(arguments[name])) for name in names}


def _as_tuple(entries: Any) -> tuple[Any, ...]:
    return (entries,) if isinstance(entries, str) or not np.iterable(entries) else tuple(entries)


def _is_number(entry: object) -> bool:
    is_real = isinstance(entry, int | float | np.number | jax.Array) and np.ndim(entry) == 0
    return is_real and not isinstance(entry, bool)


def _check_grids(grids: Mapping[str, Any]) -> dict[str, list[Any]]:
    if not isinstance(grids, Mapping) or not grids:
        raise ModelError("A sweep needs named grids, such as {'discount': [0.9, 0.99]}.")
    checked = {}
    for name, grid in grids.items():
        grid = np.asarray(grid) if isinstance(grid, jax.Array) else grid
        if isinstance(grid, str) or not np.iterable(grid) or not (entries := list(grid)):
            raise ModelError(f"The grid {name} must list at least one value, not be {grid!r}.")
        checked[name] = [x.item() if isinstance(x, np.generic) else x for x in entries]
    if (point_count := prod(map(len, checked.values()))) > _MAX_POINTS:
        raise ModelError(
            f"The grids have {point_count:,} points, above the limit of {_MAX_POINTS:,}. "
            "Use coarser grids."
        )
    return checked
