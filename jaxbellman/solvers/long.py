"""`solve_long`: a solve that reports and saves between its stretches."""

import os
from collections.abc import Callable
from dataclasses import replace
from time import monotonic

import numpy as np
from jaxtyping import ArrayLike, Float, Int
lazy from tqdm.auto import tqdm

from jaxbellman._backend.processes import (
    broadcast_from_primary,
    is_primary_process,
    run_collectively,
)
from jaxbellman._backend.tracing import is_eager
from jaxbellman.errors import ModelError
from jaxbellman.models.arguments import Discount, Vector, check_model
from jaxbellman.models.base import MDP
from jaxbellman.models.sharded.forms import get_mesh
from jaxbellman.models.validation import Checks
from jaxbellman.operators import Temperature
from jaxbellman.solvers.checkpointing import Checkpoint
from jaxbellman.solvers.discounted import Progress, Request
from jaxbellman.solvers.fingerprint import compute_fingerprint
from jaxbellman.solvers.infinite import Arguments, check_request, solve_request
from jaxbellman.solvers.loop import Method
from jaxbellman.solvers.result import Solution
from jaxbellman.solvers.selection import Tuning

# Between two writes, the solver works at least this many times as long as a write takes.
_WORK_PER_WRITE = 20


def solve_long(
    mdp: MDP,
    discount: Discount,
    *,
    progress: bool = True,
    checkpoint: str | os.PathLike[str] | None = None,
    temperature: Temperature | None = None,
    method: str | Method | None = None,
    tol: Float[ArrayLike, ""] | None = None,
    max_iterations: Int[ArrayLike, ""] | None = None,
    initial_values: Vector | None = None,
    strict: bool = True,
    tuning: Tuning | None = None,
) -> Solution:
    """`solve`, with a progress line and a checkpoint. It cannot be traced by JAX.

    A solve at discount 1 that needs graph analysis reports and saves only at the end.

    Args:
        progress: whether to show the iteration, the error bound and the time on standard error.
        checkpoint: a file to save to, and to resume from if it exists. A resumed solve ignores
            `initial_values`, and counts the earlier iterations towards `max_iterations`.
        mdp, discount, temperature, method, tol, max_iterations, initial_values, strict, tuning: as
            for `solve`.

    Returns:
        The `Solution` that `solve` gives.

    Raises:
        ModelError: if the file is not a checkpoint of this model, discount and temperature.

    Example:
        >>> solution = jb.solve_long(jb.problems.forest(), 0.9, progress=False)
        >>> round(float(solution.values[0]), 3)
        26.244
    """
    if not is_eager():
        raise ModelError("solve_long cannot run under jit, vmap or grad. Use solve there.")
    mdp = check_model(mdp)
    checks = Checks(mdp.labels)
    arguments = Arguments(temperature, method, tol, max_iterations, initial_values, strict, tuning)
    request = check_request(checks, mdp, discount, arguments)
    file = _SharedCheckpoint(checkpoint, request)
    values, iterations = file.read()
    if iterations:
        # The first backup of a resumed solve repeats the last one before the checkpoint.
        request = request._replace(initial_values=values, previous_iterations=iterations - 1)

    is_hidden = not (progress and is_primary_process(get_mesh(mdp)))
    line_format = "Iteration {n}{postfix}, {elapsed}"
    with tqdm(initial=iterations, disable=is_hidden, bar_format=line_format) as line:
        has_reported = False

        def report(state: Progress) -> None:
            nonlocal has_reported
            has_reported, line.n = True, state.iterations
            line.set_postfix_str(f"error bound {state.error_bound:.3g}")
            file.write(state)

        solution = solve_request(checks, request._replace(on_progress=report))
        if not has_reported:
            total = solution.iterations + request.previous_iterations
            solution = replace(solution, iterations=total)
            report(
                Progress(np.asarray(solution.values), int(total), float(solution.error_bound), True)
            )
    return solution


class _SharedCheckpoint:
    """The checkpoint, if any. One process reads and writes it, so no disk need be shared."""

    def __init__(self, path: str | os.PathLike[str] | None, request: Request) -> None:
        self.mdp, self.mesh, self.next_write_time = request.mdp, get_mesh(request.mdp), 0.0
        self.file = None
        if path is not None:
            self.file = Checkpoint(path, compute_fingerprint(request.mdp, *request.options[:2]))

    def read(self) -> tuple[np.ndarray, int]:
        """Return the stored values and iterations, which are 0 without a file."""
        values, iterations = self._use(Checkpoint.read) or (np.zeros(self.mdp.num_states), 0)
        stored = values.astype(self.mdp.dtype), np.int32(iterations)
        values, count = broadcast_from_primary(self.mesh, stored)
        return values, int(count)

    def write(self, state: Progress) -> None:
        def write_if_due(file: Checkpoint) -> None:
            started = monotonic()
            if (state.is_last or started >= self.next_write_time) and np.isfinite(
                state.values
            ).all():
                file.write(state.values, max(state.iterations, 1))
                self.next_write_time = monotonic() + _WORK_PER_WRITE * (monotonic() - started)

        self._use(write_if_due)

    def _use[Result](self, action: Callable[[Checkpoint], Result]) -> Result | None:
        file = self.file if is_primary_process(self.mesh) else None
        return run_collectively(self.mesh, lambda: action(file) if file else None)
