"""Running the search: as one compiled program under a trace, and in stretches otherwise.

Between two stretches Python handles Ctrl-C and checkpoints, and compiles the stages that a first,
smaller program turned out to need. The whole state is passed on, so a pause changes no iterate.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from time import monotonic
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxbellman._backend.arrays import get_default_accuracy
from jaxbellman._backend.devices import replicate
from jaxbellman._backend.meshes import run_per_device
from jaxbellman._backend.processes import broadcast_from_primary
from jaxbellman._backend.tracing import get_device_scalars, is_eager
from jaxbellman.linalg.explicit import set_nan_unless, substitute_unless
from jaxbellman.models.base import MDP
from jaxbellman.models.sharded.forms import get_mesh
from jaxbellman.operators import compute_log_policy
from jaxbellman.solvers.derivatives import attach_derivatives
from jaxbellman.solvers.execution import Planner, map_members, run_serially
from jaxbellman.solvers.loop import Method
from jaxbellman.solvers.problem import Options, Problem, cast_numbers, is_valid_input
from jaxbellman.solvers.result import Solution
from jaxbellman.solvers.search import (
    InitialValues,
    SearchResult,
    SearchState,
    advance_search,
    conclude_search,
    start_search,
)
from jaxbellman.solvers.selection import SolvePlan, WarmStart
from jaxbellman.solvers.status import Status, compute_status


class Progress(NamedTuple):
    """The iterate after a stretch. Unlike the midpoint of the bounds, it is a good start."""

    values: np.ndarray
    iterations: int
    error_bound: float
    is_last: bool


class Request(NamedTuple):
    """A checked call: a validated model without labels, and all options.

    Attributes:
        previous_iterations: the iterations that led to `initial_values`.
        on_progress: called after each stretch of an eager solve.
    """

    planner: Planner
    method: Method
    strict: bool
    mdp: MDP
    options: Options
    initial_values: ArrayLike | None = None
    previous_iterations: int = 0
    on_progress: Callable[[Progress], None] | None = None


def solve_compiled(request: Request) -> Solution:
    """Solve by the compiled search. No error is raised: the `status` reports a failure."""
    planner, method, strict, mdp, options, values = request[:6]
    if not is_eager():
        initial = None if values is None else InitialValues(values)
        return _solve_at_once(planner, method, strict, mdp, options, initial)
    (planner, plan), limit = _plan_first_attempt(planner), int(options.max_iterations)  # type: ignore[arg-type]
    # A placeholder stands for absent values, so that passing them compiles nothing.
    is_given = values is not None
    values = np.asarray(values, mdp.dtype) if is_given else mdp.nonterminal_mask
    if plan.is_single_kernel and request.on_progress is None:
        # Dispatch is most of such a solve, so one call attempts all of it.
        tol, stop, flag = get_device_scalars(options.tol, min(limit, plan.stretch_length), is_given)
        limited = Options(options.discount, options.temperature, tol, stop, options.is_valid)
        solution = _solve_at_once(
            planner, method, strict, mdp, limited, InitialValues(values, flag)
        )
        status = int(np.asarray(solution.status))
        was_cut_short = status == Status.ITERATION_LIMIT and limit > plan.stretch_length
        if not was_cut_short and not (status == Status.LOW_PRECISION and plan.is_partial):
            return solution
    return _solve_in_stretches(request._replace(planner=planner), InitialValues(values, is_given))


@lru_cache(maxsize=256)
def _plan_first_attempt(planner: Planner) -> tuple[Planner, SolvePlan]:
    planner = planner.replace_facts(attempt=0)
    return planner, planner.select()


def _solve_in_stretches(request: Request, initial: InitialValues) -> Solution:
    planner, method, strict, mdp, options = request[:5]
    plan, iterations = planner.select(), request.previous_iterations
    search = _start(planner, method, mdp, options, initial, np.int32(iterations))
    length, current_planner = plan.stretch_length, planner

    def report(solution: Solution, is_last: bool) -> None:
        if request.on_progress:
            iterate = jax.device_get(search.solver.iterate)
            numbers = int(solution.iterations), float(solution.error_bound)
            request.on_progress(Progress(iterate.values, *numbers, is_last))

    while np.asarray(search.is_running):
        if plan.is_partial and np.asarray(search.solver.needs_full_plan):
            current_planner = planner.replace_facts(attempt=1)
        started, pause_at = monotonic(), np.int32(min(iterations + length, 2**31 - 1))
        search = _advance(current_planner, method, mdp, options, search, pause_at)
        iterations = int(np.asarray(search.solver.iterations))
        # Iterations can become slower, so a stretch at most doubles. All processes need one length.
        fraction = max((monotonic() - started) / plan.tuning.stretch_seconds, 0.5)
        length = int(broadcast_from_primary(get_mesh(mdp), np.int32(max(length / fraction, 1))))
        if request.on_progress and np.asarray(search.is_running):
            report(_conclude(planner, strict, mdp, options, search), False)
    solution = _conclude(planner, strict, mdp, options, search)
    report(solution, True)
    return solution


@partial(jax.jit, static_argnums=(0, 1, 2))
@run_per_device
def _solve_at_once(
    planner: Planner, method: Method, strict: bool, mdp: MDP, options: Options, initial: Any
) -> Solution:
    def finish(problem: Problem, start: SearchState | InitialValues | None) -> SearchResult:
        if not isinstance(start, SearchState):
            start = start_search(problem, method, start)
        return conclude_search(problem, advance_search(problem, method, start), strict)

    def search(plan: SolvePlan, mdp: MDP, options: Options, start: Any) -> SearchResult:
        problem = Problem.from_options(plan, mdp, options)
        # Other warm starts are not shared by the members of a batch, so each runs its own.
        if plan.shares_products or plan.warm_start in (WarmStart.GAUSS_SEIDEL, WarmStart.JACOBI):
            start = start_search(problem, method, start)
        return map_members(lambda plan, *x: run_serially(plan, finish, *x), plan, problem, start)

    result = planner.run(search, *lax.stop_gradient((mdp, options, initial)))
    return build_solution(planner, strict, mdp, options, result)


@partial(jax.jit, static_argnums=(0, 1))
def _start(
    planner: Planner, method: Method, mdp: MDP, options: Options, values: Any, iterations: Array
) -> SearchState:
    def start(plan: SolvePlan, mdp: MDP, options: Options, values: Any) -> SearchState:
        return start_search(Problem.from_options(plan, mdp, options), method, values)

    search = planner.run(start, mdp, options, values)
    state = search.solver._replace(iterations=search.solver.iterations + iterations)
    return replicate(get_mesh(mdp), search._replace(solver=state))


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=4)
def _advance(
    planner: Planner, method: Method, mdp: MDP, options: Options, search: SearchState, pause_at: Any
) -> SearchState:
    def advance(plan: SolvePlan, mdp: MDP, options: Options, *rest: Any) -> SearchState:
        problem = Problem.from_options(plan, mdp, options)
        return run_serially(plan, lambda x, *rest: advance_search(x, method, *rest), problem, *rest)

    return replicate(get_mesh(mdp), planner.run(advance, mdp, options, search, pause_at))


@partial(jax.jit, static_argnums=(0, 1))
def _conclude(
    planner: Planner, strict: bool, mdp: MDP, options: Options, search: SearchState
) -> Solution:
    problem = Problem.from_options(planner.select(), mdp, options)
    return build_solution(planner, strict, mdp, options, conclude_search(problem, search, strict))


def build_solution(
    planner: Planner,
    strict: bool,
    mdp: MDP,
    options: Options,
    result: SearchResult,
    is_stopped: Array | None = None,
) -> Solution:
    """Give a result its status and its derivatives, and replace a failed one by NaN."""
    discount, temperature, tol = cast_numbers(options[:3], mdp)
    is_valid, tol = is_valid_input(mdp, options), lax.stop_gradient(tol)
    status, is_usable = compute_status(
        result.scale, result.error_bound, result.reason, tol, strict, is_valid
    )
    # Derivatives are as accurate as the values, and never worse than the default accuracy.
    accuracy = tol / jnp.where(result.scale > 0, result.scale, 1)
    accuracy = jnp.clip(accuracy, 0, get_default_accuracy(mdp.dtype))
    values = attach_derivatives(
        *(planner, mdp, discount, temperature, result.values, result.policy),
        *(is_usable, accuracy, is_stopped),
    )
    probabilities = None
    if temperature is not None:
        numbers = (substitute_unless(is_usable, x) for x in (discount, temperature))
        probabilities = set_nan_unless(
            is_usable, jnp.exp(compute_log_policy(mdp, values, *numbers))
        )
    return Solution(
        values=values + jnp.where(is_usable, 0, jnp.nan).astype(mdp.dtype),
        policy=jnp.where(is_usable, result.policy, -1),
        error_bound=jnp.where(
            is_valid & ~jnp.isnan(result.error_bound), result.error_bound, jnp.inf
        ),
        status=status,
        iterations=result.iterations,
        probabilities=probabilities,
        temperature=temperature,
    )
