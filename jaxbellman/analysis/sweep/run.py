"""`sweep`: one solve at every combination of some named parameters."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from math import prod

import jax
import numpy as np
from jax.sharding import Mesh
lazy from jax.experimental.multihost_utils import process_allgather
lazy from tqdm.auto import tqdm

from jaxbellman._backend.devices import resolve_mesh, shard_batch
from jaxbellman._backend.processes import is_multi_process, is_primary_process
from jaxbellman.analysis.sweep.blocks import solve_points
from jaxbellman.analysis.sweep.result import Block, Failure, Sweep, assemble_sweep
from jaxbellman.analysis.sweep.spec import SweepSpec
from jaxbellman.analysis.sweep.store import BlockStore
from jaxbellman.errors import ConvergenceError, ModelError
from jaxbellman.models.arguments import StateLike
from jaxbellman.models.base import MDP
from jaxbellman.solvers.infinite import solve
from jaxbellman.solvers.result import BaseSolution
from jaxbellman.solvers.status import Status


def sweep(
    build: Callable[..., MDP] | MDP,
    grids: Mapping[str, Iterable[object]],
    *,
    solver: Callable[..., BaseSolution] = solve,
    derivatives: Iterable[str] | str = (),
    states: Iterable[StateLike] | StateLike | None = None,
    block_size: int | None = None,
    progress: bool = True,
    checkpoint: str | os.PathLike[str] | None = None,
    shard: bool | Mesh = False,
    **fixed: object,
) -> Sweep:
    """Solve at every combination of the grids' values. A failed point is marked, not raised.

    Grids of real numbers are vmapped in blocks. Other grids are looped over, as are those of a
    builder that cannot be traced.

    Args:
        build: a model, or a function of named parameters that returns one.
        grids: the values of each swept name. The names of the solver's arguments, such as
            `discount` and `temperature`, go to the solver, and the others to the builder.
        solver: `solve`, `evaluate`, `solve_finite` (values at time 0) or `solve_average` (gain).
        derivatives: the parameters, swept or not, to differentiate the values by.
        states: the labels or indices of the states to keep, if not all.
        block_size: the largest number of points in a block. The default fits in memory.
        progress: whether to show a progress bar once a second has passed.
        checkpoint: a directory in which to save finished blocks, and from which to resume. A stored
            point whose model has changed is solved again.
        shard: whether to spread each block over all devices, or a mesh to spread it over.
        **fixed: arguments, of the solver or the builder, that are the same at every point.

    Returns:
        Arrays with one axis for each grid, and a last one for the states.

    Raises:
        ModelError: for invalid arguments, or a checkpoint of another sweep. If every point fails,
            this or `ConvergenceError` gives the first cause.

    Example:
        >>> result = jb.sweep(jb.problems.forest, {"discount": [0.9, 0.99], "fire": [0.1, 0.2]})
        >>> result.values.shape
        (2, 2, 3)
    """
    spec = SweepSpec(build, solver, grids, fixed, derivatives, states)
    if block_size is not None and not (isinstance(block_size, int) and block_size > 0):
        raise ModelError(f"block_size is {block_size!r}. It must be an integer of at least 1.")
    store = None if checkpoint is None else BlockStore(checkpoint, spec)
    blocks, failures = list(store.read_blocks()) if store else [], list[Failure]()
    pending = np.ones(prod(spec.shape), bool)
    for block in blocks:
        pending[block.points] = False
    mesh = resolve_mesh(None if shard is True else shard) if shard else None
    if is_multi_process(mesh):
        # Processes run the same blocks, even if one was stopped a block behind the others.
        pending = process_allgather(pending).any(axis=0)
    points = np.flatnonzero(pending)
    vectorize = jax.vmap if mesh is None else partial(shard_batch, mesh=mesh)
    resumed_count, is_silent = (
        pending.size - points.size,
        not (progress and is_primary_process(mesh)),
    )
    with tqdm(
        total=pending.size, initial=resumed_count, unit="point", delay=1, disable=is_silent
    ) as bar:
        for result in solve_points(spec, points, spec.numeric_names, vectorize, block_size):
            if isinstance(result, Block):
                blocks.append(result)
                if store:
                    store.write_block(result)
            else:
                failures.append(result)
                bar.set_postfix(failed=len(failures), refresh=False)
            bar.update(result.points.size if isinstance(result, Block) else 1)
    if not blocks:
        raise _create_sweep_error(spec, min(failures))
    assembled = assemble_sweep(spec.grids, spec.derivatives, blocks, failures)
    spec.check_states(assembled.model_states)
    return assembled


def _create_sweep_error(spec: SweepSpec, first: Failure) -> Exception:
    is_invalid = first.status in (Status.INVALID_INPUT, Status.INFINITE_VALUE)
    arguments = spec.get_arguments(first.point)
    location = ", ".join(f"{name} = {arguments[name]!r}" for name in spec.grids)
    error_type = ModelError if is_invalid else ConvergenceError
    return error_type(f"Every point of the sweep failed. At {location}: {first.cause}")
