"""`solve` and `evaluate` for a concrete model at a discount of 1.

End components of zero rewards are collapsed, and may stop for a reward of 0. After that, every
policy that may never terminate must earn -inf, which is what the certificates prove.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int

from jaxbellman._backend.arrays import get_default_accuracy, get_unit_roundoff
from jaxbellman._backend.tracing import evaluate_if_concrete, get_concrete_values, is_traced
from jaxbellman.errors import ModelError
from jaxbellman.models.base import MDP
from jaxbellman.models.labels import Labels, format_state
from jaxbellman.models.table import TransitionTable
from jaxbellman.operators import bellman_optimality
from jaxbellman.solvers.discounted import Request, build_solution, solve_compiled
from jaxbellman.solvers.execution import Planner
from jaxbellman.solvers.problem import NO_TOLERANCE, Options
from jaxbellman.solvers.result import Solution
from jaxbellman.solvers.search import SearchResult
from jaxbellman.solvers.status import Status
lazy from jaxbellman.graph.components import find_terminating_rows
lazy from jaxbellman.solvers.total import optimal, reduction, soft


class _HostSolution(NamedTuple):
    """A result in the model's dtype, and the states from which its policy earns 0 for ever."""

    result: SearchResult
    stopped: Bool[np.ndarray, " S"]


def solve_undiscounted(labels: Labels | None, request: Request) -> Solution | None:
    """Solve with graph analysis. Gives None if the input is traced or invalid.

    Raises:
        ModelError: if a value is +inf or not defined, unless the status can report that.
    """
    tol = get_concrete_values(request.options.tol)
    options = request.options._replace(tol=NO_TOLERANCE if tol is None else tol)
    if (concrete := get_concrete_values((request.mdp, options))) is None:
        return None
    mdp, options = concrete
    initial_values = get_concrete_values(request.initial_values)
    concrete = request._replace(
        mdp=mdp, options=options, initial_values=initial_values, strict=False, on_progress=None
    )
    if not mdp.is_valid or not (options.is_valid is None or options.is_valid):
        return None
    unbounded = None
    with evaluate_if_concrete(), np.errstate(all="ignore"):
        try:
            found = _solve_concrete(concrete)
        except optimal.UnboundedValueError as error:
            unbounded, values = error, np.full(mdp.num_states, np.nan)
            policy = np.zeros(mdp.num_states, np.int32)
            found = _convert_result(mdp, values, policy, 0, np.inf, Status.INFINITE_VALUE, 0)
    solution = _build_solution(request.planner, request.strict, request.mdp, request.options, found)
    if unbounded and request.strict and not is_traced(solution.status):
        raise ModelError(_describe_unbounded_value(labels, unbounded, options.temperature))
    return solution


def _describe_unbounded_value(
    labels: Labels | None, error: optimal.UnboundedValueError, temperature: ArrayLike | None
) -> str:
    subject = f"At discount 1, the value at {format_state(labels, error.state)}"
    if not error.is_positive:
        return (
            f"{subject} is infinite or not defined: a cycle through it has rewards of both signs, "
            "and their mean is not negative. Lower the discount, or use solve_average."
        )
    return (
        f"{subject} is +inf: a cycle through it has a positive mean reward"
        f"{', entropy included' if temperature else ''}. If the process should end there, mark "
        "the state as terminal. Otherwise lower the discount, or use solve_average."
    )


def _solve_concrete(request: Request) -> _HostSolution:
    mdp, options, method = request.mdp, request.options, request.planner.structure.method_name
    plan = request.planner.select()
    tol, limit = np.asarray(options.tol).item(), np.asarray(options.max_iterations).item()
    temperature = 0 if options.temperature is None else np.asarray(options.temperature).item()
    if not plan.has_cheap_table or (plan.has_costly_factors and _has_only_costs(mdp)):
        trial = options._replace(max_iterations=min(limit, plan.tuning.trial_iterations))
        found = _run_compiled(request._replace(options=trial))
        if found.result.reason == Status.CONVERGED:
            return found

    original = TransitionTable.from_model(mdp, options.discount)
    quotient = reduction.Quotient.from_table(original, original.rewards == 0)
    initial_values = np.zeros(quotient.table.num_states)
    if request.initial_values is not None:
        initial_values[quotient.groups] = np.nan_to_num(request.initial_values, neginf=0)

    def compute_target(values: np.ndarray) -> float:
        return tol / 2 if tol >= 0 else get_default_accuracy(mdp.dtype) / 16 * abs(values).max()

    try:
        if temperature:
            soft.check_soft_cycles(quotient, temperature)
        else:
            limit = None if method else limit
            total = optimal.solve_total(quotient.table, initial_values, compute_target, limit)
    except optimal.UnboundedValueError as error:
        state = np.argmax(quotient.groups == error.state)
        raise optimal.UnboundedValueError(state, error.is_positive) from None

    if temperature or method:
        safe_rows = find_terminating_rows(quotient.table)
        if safe_rows.all() and not quotient.inner.any():
            return _run_compiled(request)
        table, origins = optimal.remove_dead_ends(quotient.table, safe_rows)
        model = soft.build_model(table, mdp)
        structure = request.planner.structure._replace(model=model.structure, graph=None)
        result = _run_compiled(
            request._replace(
                planner=request.planner._replace(structure=structure),
                mdp=model,
                options=options._replace(discount=1.0),
                initial_values=np.pad(initial_values, (0, 1)),
            )
        ).result
        total = optimal.TotalResult(
            np.where(quotient.table.any_by_state(safe_rows), result.values[:-1], -np.inf),
            origins[table.row_offsets[:-1] + np.maximum(result.policy[:-1], 0)],
            float(result.error_bound),
            Status(int(result.reason)),
            int(result.iterations),
        )
    rows, stopped = quotient.expand_policy(total.policy)
    values = total.values.take(quotient.groups)
    reward_scale = float(abs(original.rewards.take(rows)[values > -np.inf]).max(initial=0))
    numbers = reward_scale, total.error_bound, total.reason, total.iterations
    found = _convert_result(mdp, values, original.actions.take(rows), *numbers)
    return found._replace(stopped=stopped)


def _run_compiled(request: Request) -> _HostSolution:
    mdp, solution = request.mdp, jax.device_get(solve_compiled(request))
    bound, status = solution.error_bound, Status(int(solution.status))
    # The compiled solver has compared its bound with a scale that includes the rewards.
    scale = bound / get_default_accuracy(mdp.dtype) if status == Status.CONVERGED else 0
    numbers = scale, bound, status, solution.iterations
    return _convert_result(mdp, solution.values, solution.policy, *numbers)


def _has_only_costs(mdp: MDP) -> bool:
    """If every step has a negative reward, the compiled solver needs no graph analysis."""
    best = bellman_optimality(mdp, np.zeros(mdp.num_states), 0.0)
    return bool(np.all((np.asarray(best) < 0) | (np.asarray(mdp.nonterminal_mask) == 0)))


def _convert_result(
    mdp: MDP,
    values: Float[np.ndarray, " S"],
    policy: Int[np.ndarray, " S"],
    reward_scale: float,
    error_bound: float,
    reason: Status,
    iterations: int,
) -> _HostSolution:
    """Round the values to the model's dtype, and add that rounding to the bound."""
    if reason == Status.LOW_PRECISION and np.isnan(values).any():
        # The values are finite, so the failure is one of precision and not an overflow.
        values, error_bound = np.zeros_like(values), np.inf
    # XLA treats subnormal numbers as 0.
    tiny, counted = np.finfo(mdp.dtype).tiny, values != -np.inf
    rounded = np.where(abs(values) < tiny, 0, values).astype(mdp.dtype)
    bound = error_bound + abs(rounded - values)[counted].max(initial=0)
    bound = max(bound * (1 + 4 * get_unit_roundoff(mdp.dtype)), tiny) if bound != 0 else 0
    cancelled = float(mdp.rounding.cancelled)
    scale = np.max([abs(rounded[counted]).max(initial=0), reward_scale, cancelled])
    numbers = (np.asarray(x, mdp.dtype) for x in (np.inf if np.isnan(bound) else bound, scale))
    result = SearchResult._make([rounded, policy, *numbers, np.int32(reason), np.int32(iterations)])
    return _HostSolution(result, np.zeros(values.size, bool))


@partial(jax.jit, static_argnums=(0, 1))
def _build_solution(
    planner: Planner, strict: bool, mdp: MDP, options: Options, found: _HostSolution
) -> Solution:
    result, dead_ends = found.result, jnp.isneginf(found.result.values)
    # The derivative sees a constant at a dead end: one so low that no softmax policy enters it.
    substitute = 0.0 if options.temperature is None else -(float(jnp.finfo(mdp.dtype).max) ** 0.75)
    values, policy = jnp.where(dead_ends, substitute, result.values), jnp.maximum(result.policy, 0)
    result = result._replace(values=values, policy=policy)
    solution = build_solution(planner, strict, mdp, options, result, found.stopped | dead_ends)
    values = jnp.where(dead_ends & ~jnp.isnan(solution.values), -jnp.inf, solution.values)
    return replace(solution, values=values)
