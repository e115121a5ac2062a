"""Solving the points of a sweep: in vmapped blocks where they can be traced, else one by one."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod
from typing import Any

import jax
import numpy as np

from jaxbellman._backend.memory import check_memory, get_memory_limit
from jaxbellman.analysis.sweep.result import (
    Block,
    BlockLabels,
    Failure,
    PointResults,
    remove_strict_advice,
)
from jaxbellman.analysis.sweep.spec import Overrides, SweepSpec
from jaxbellman.errors import ConvergenceError, ModelError
from jaxbellman.models.base import MDP
from jaxbellman.solvers.status import Status, raise_on_failure

# A block is a step of the progress bar, and the most work that an interruption loses. Blocks hold
# at least this many bytes of models, below which dispatch costs more than solving.
_TARGET_BLOCK_COUNT = 8
_MIN_BLOCK_BYTES = 2**25

type Vectorize = Callable[..., Callable[..., Any]]


def solve_points(
    spec: SweepSpec,
    points: np.ndarray,
    traced_names: Sequence[str],
    vectorize: Vectorize,
    block_size: int | None,
) -> Iterator[Block | Failure]:
    """Solve `points`, passing the grids in `traced_names` through `vectorize` if possible."""
    for group in spec.split_points(points, traced_names) if points.size else ():
        template = _build_template(spec, group[0], traced_names) if traced_names else None
        if template is not None:
            yield from _solve_blocks(spec, group, traced_names, template, vectorize, block_size)
        elif spec.builder_names.isdisjoint(traced_names):
            yield from (_solve_eagerly(spec, point) for point in group)
        else:
            solver_names = [name for name in traced_names if name not in spec.builder_names]
            yield from solve_points(spec, group, solver_names, vectorize, block_size)


def _build_template(spec: SweepSpec, point: int, traced_names: Sequence[str]) -> MDP | None:
    """Return a model with the right shapes and labels, or None if the builder cannot be traced."""
    overrides = dict.fromkeys(spec.builder_names & {*traced_names, *spec.derivatives}, 0.0)
    try:
        if not overrides:
            return spec.build_model(point)
        return jax.eval_shape(partial(spec.build_model, point), overrides)
    except Exception:  # Each point is then built eagerly, and reports its own error.
        return None


def _solve_blocks(
    spec: SweepSpec,
    group: np.ndarray,
    traced_names: Sequence[str],
    template: MDP,
    vectorize: Vectorize,
    block_size: int | None,
) -> Iterator[Block | Failure]:
    labels = _check_labels(spec, template)
    max_size = block_size or _choose_block_size(spec, group, traced_names, template)
    block_count = -(-group.size // max_size)
    size = -(-group.size // block_count)
    # No jit here: the solver's own takes the model as an argument, and is shared by all sweeps.
    solve_block = vectorize(partial(spec.differentiate_point, group[0]), in_axes=(0, None))
    is_shared = spec.builder_names.isdisjoint([*traced_names, *spec.derivatives])
    for start in range(0, group.size, size):
        points = group[start : start + size]
        padded = np.pad(points, (0, size - points.size), "edge")
        overrides = spec.get_grid_values(padded, traced_names)
        try:
            results = solve_block(
                overrides | spec.get_warm_starts(padded, template), template if is_shared else None
            ).select(slice(points.size))
        except ModelError, ConvergenceError:
            yield from (_solve_eagerly(spec, point) for point in points)
            continue
        converged = results.status == Status.CONVERGED
        if converged.any():
            yield Block(points[converged], results.select(converged), labels)
        for row in np.flatnonzero(~converged):
            if results.status[row] == Status.ITERATION_LIMIT:
                yield _create_failure(points[row], results.select(row))
            else:
                # Outside a trace the solver can analyse the graph, or name the invalid entry.
                yield _solve_eagerly(spec, points[row])


def _choose_block_size(
    spec: SweepSpec, group: np.ndarray, traced_names: Sequence[str], template: MDP
) -> int:
    model_bytes = sum(prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(template))
    horizon = spec.get_arguments(group[0])["horizon"] if "horizon" in spec.solver_names else 0
    floats_per_period = 4 + (template.num_actions if "temperature" in spec.solver_names else 0)
    # A point holds a few tables of Q-values and, unless the model is shared, a few copies of that.
    floats_per_state = 8 * template.num_actions + floats_per_period * int(horizon)
    point_bytes = template.num_states * floats_per_state * template.dtype.itemsize
    if spec.derivatives or not spec.builder_names.isdisjoint(traced_names):
        point_bytes += 4 * model_bytes
    max_size = get_memory_limit() // 8 // (point_bytes * (1 + len(spec.derivatives)))
    target_size = max(-(-group.size // _TARGET_BLOCK_COUNT), _MIN_BLOCK_BYTES // model_bytes)
    return max(1, min(max_size, target_size))


def _check_labels(spec: SweepSpec, mdp: MDP) -> BlockLabels:
    """Return the labels of a block, after checking that the sweep's result will fit in memory."""
    labels = spec.get_labels(mdp)
    if spec.builder_names.isdisjoint(spec.grids.keys() - spec.numeric_names):
        spec.check_states(labels.model_states)
    size = prod(spec.shape) * len(labels.states) * (4 + 8 * (1 + len(spec.derivatives)))
    check_memory(size, "The result of the sweep", "Keep fewer states, or use coarser grids.")
    return labels


def _solve_eagerly(spec: SweepSpec, point: int) -> Block | Failure:
    try:
        mdp = spec.build_model(point)
    except Exception as error:  # The builder is the user's code, and may raise anything.
        prefix = "" if isinstance(error, ModelError) else f"{type(error).__name__}: "
        return Failure(point, Status.INVALID_INPUT, f"{prefix}{error}")
    labels = _check_labels(spec, mdp)
    overrides = {name: rows[0] for name, rows in spec.get_warm_starts([point], mdp).items()}
    status = Status.INVALID_INPUT
    try:
        results = spec.solve_point(point, overrides)
        status = Status(int(results.status))
        if status == Status.INFINITE_VALUE:
            spec.call_solver(point, overrides, mdp, strict=True)  # Its error names a state.
    except ModelError as error:
        return Failure(point, status, str(error))
    if status != Status.CONVERGED:
        return _create_failure(point, results)
    if spec.derivatives:
        results = results._replace(derivatives=_compute_derivatives(spec, point, overrides))
    return Block(np.array([point]), results.select(None), labels)


def _compute_derivatives(spec: SweepSpec, point: int, overrides: Overrides) -> np.ndarray:
    try:
        results = spec.differentiate_point(point, overrides)
    except Exception as error:
        if not (names := [name for name in spec.derivatives if name in spec.builder_names]):
            raise
        raise ModelError(
            f"The builder cannot be differentiated with respect to {', '.join(names)}. It must "
            f"compute with jax.numpy, and keep its shapes. {str(error).splitlines()[0]}"
        ) from error
    return np.where(results.status == Status.CONVERGED, results.derivatives, np.nan)


def _create_failure(point: int, results: PointResults) -> Failure:
    cause = Status(int(results.status)).name
    try:
        raise_on_failure(results, strict=True)
    except (ModelError, ConvergenceError) as error:
        cause = remove_strict_advice(str(error))
    return Failure(point, int(results.status), cause)
