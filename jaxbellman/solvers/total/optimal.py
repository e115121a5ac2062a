"""The optimal total reward of a table in which no end component has only zero rewards.

Topological sweeps solve most models. Where they are slow, graph analysis removes the states whose
value it decides, and policy iteration solves for the rest.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxbellman.graph.components import (
    RowMask,
    find_end_components,
    find_shortest_paths,
    find_terminating_rows,
)
from jaxbellman.models.table import UNIT_ROUNDOFF, TransitionTable
from jaxbellman.solvers.host import Policy, RowVector, StateVector
from jaxbellman.solvers.status import Status
from jaxbellman.solvers.total.certificate import (
    DoubleWord,
    bound_above,
    bound_below,
    bound_by_sweeps,
    compute_reward_floor,
)
from jaxbellman.solvers.total.iteration import TotalRewardSolver, find_fastest_policy
from jaxbellman.solvers.total.reduction import Payoffs
from jaxbellman.solvers.total.sweeps import MAX_SWEEPS

_MAX_ITERATIONS = 100_000
_MAX_INITIAL_DURATION = 2.0**38
# Costs of a step, relative to the state's value. Each stage starts from the policy of the last.
_COARSE_STEP_COSTS = 2.0**-24, 2.0**-37
_FINE_STEP_COSTS = 2.0**-50, 2.0**-59, 2.0**-68, 2.0**-77

# The error bound to aim for, as a function of the values.
type Target = Callable[[StateVector], float]


class TotalResult(NamedTuple):
    """`error_bound` covers the finite values. `reason` is the status if it is too large."""

    values: StateVector
    policy: Policy
    error_bound: float
    reason: Status
    iterations: int


class UnboundedValueError(Exception):
    """The value of `state` is +inf if `is_positive`, and otherwise may not be defined."""

    def __init__(self, state: int | np.integer, is_positive: bool) -> None:
        self.state, self.is_positive = int(state), is_positive


def solve_total(
    table: TransitionTable,
    initial_values: StateVector,
    target: Target,
    max_iterations: int | None = None,
) -> TotalResult:
    """Solve to the precision of float64, and beyond it if the error bound exceeds `target`.

    Raises:
        UnboundedValueError: if a value is +inf or not defined.
    """
    zeros, upper_rewards = np.zeros(table.num_states), table.rewards + table.reward_errors
    is_free = (upper_rewards == 0) & (table.rewards == 0)
    if upper_rewards.max() <= 0 and table.any_by_state(is_free).all():
        # V = 0 exactly, which a certificate with a positive slack could not show.
        return TotalResult(
            zeros, table.argmax_by_state(1.0 * is_free), 0.0, Status.LOW_PRECISION, 1
        )
    solver, payoffs = TotalRewardSolver(table), Payoffs.from_table(table)
    values, converged = solver.sweeper.run(table.rewards, initial_values, zeros, MAX_SWEEPS)
    result = _certify_sweeps(solver, values) if converged else None
    if result is not None and result.error_bound <= target(values):
        return result if payoffs is None else _apply_exact_values(table, payoffs, result)

    limit = max_iterations or _MAX_ITERATIONS
    if payoffs is not None:
        return _solve_reachability(table, payoffs, values, target, limit)
    policy = table.argmax_by_state(table.compute_advantages(values))
    if solver.find_cycle(policy) is not None and (policy := find_fastest_policy(table)).min() < 0:
        return _solve_with_dead_ends(table, values, target, limit)
    return _solve_by_policy_iteration(solver, policy, target, limit)


def _certify_sweeps(solver: TotalRewardSolver, values: StateVector) -> TotalResult:
    shaped = solver.table.shape_rewards(values)
    policy = shaped.argmax_by_state(shaped.rewards, 4 * UNIT_ROUNDOFF * abs(values))
    bound = bound_by_sweeps(solver, shaped, values, policy)
    return TotalResult(values, policy, bound, Status.LOW_PRECISION, 1)


def _apply_exact_values(
    table: TransitionTable, payoffs: Payoffs, result: TotalResult
) -> TotalResult:
    """Replace the values that are within their bound of an extreme payoff, if they equal it."""
    values = result.values
    distances = np.minimum(values - payoffs.low, payoffs.high - values)[~payoffs.ends]
    if not np.any((distances != 0) & (distances <= result.error_bound)):
        return result
    exact = payoffs.find_exact_states(table).values
    values = np.where(np.isnan(exact), _clip_values(payoffs, values), exact)
    bound = result.error_bound + float(abs(values - result.values).max())
    return result._replace(values=values, error_bound=bound)


def _clip_values(payoffs: Payoffs, values: StateVector) -> StateVector:
    return np.where(payoffs.ends, values, values.clip(payoffs.low, payoffs.high))


def _solve_reachability(
    table: TransitionTable, payoffs: Payoffs, values: StateVector, target: Target, limit: int
) -> TotalResult:
    """Make the states with exact values terminal: their policies may be too slow to evaluate."""
    exact = payoffs.find_exact_states(table)
    is_exact = ~np.isnan(exact.values)
    replaced = is_exact.take(table.states)
    reduced = table.terminate_rows(replaced).with_rewards(
        np.where(replaced, exact.values.take(table.states), table.rewards),
        np.where(replaced, 0, table.reward_errors),
    )
    # Where the sweeps have not arrived, all rows tie, including those that forgo every payoff.
    policy = reduced.argmax_by_state(reduced.compute_advantages(np.fmax(exact.values, values)))
    paths = find_shortest_paths(table, np.ones(table.num_rows, bool), payoffs.values > payoffs.low)
    policy = np.where((values <= payoffs.low) & (paths >= 0), paths, policy)
    result = _solve_by_policy_iteration(TotalRewardSolver(reduced), policy, target, limit)
    values = np.where(is_exact, exact.values, _clip_values(payoffs, result.values))
    bound = result.error_bound + exact.error + float(abs(values - result.values).max())
    paths = find_shortest_paths(table, exact.rows, exact.rows & ~np.isnan(payoffs.values))
    policy = np.where(is_exact, paths, result.policy)
    return result._replace(values=values, policy=policy, error_bound=bound)


def _solve_with_dead_ends(
    table: TransitionTable, values: StateVector, target: Target, limit: int
) -> TotalResult:
    """Give -inf to the states from which every policy may never terminate, if all cycles lose."""
    safe_rows = find_terminating_rows(table)
    dead_rows = ~table.any_by_state(safe_rows).take(table.states)
    _check_cycles_lose(table, dead_rows)
    reduced, origins = remove_dead_ends(table, safe_rows)
    dead_ends = table.any_by_state(dead_rows)
    result = solve_total(reduced, np.where(dead_ends, 0, values), target, limit)
    return result._replace(
        values=np.where(dead_ends, -np.inf, result.values), policy=origins.take(result.policy)
    )


def remove_dead_ends(
    table: TransitionTable, safe_rows: RowMask
) -> tuple[TransitionTable, Int[np.ndarray, " K"]]:
    """The table of the safe rows, and their original indices. A dead end exits for a reward of 0.

    The one row kept at a dead end starts a shortest path to an exit if there is one, and otherwise
    has the greatest reward.
    """
    paths, dead_ends = find_fastest_policy(table), ~table.any_by_state(safe_rows)
    kept = safe_rows.copy()
    kept[np.where(paths < 0, table.argmax_by_state(table.rewards), paths)[dead_ends]] = True
    origins = np.flatnonzero(kept)
    reduced, safe = table.terminate_rows(~safe_rows).select_rows(origins), safe_rows[origins]
    return reduced.with_rewards(reduced.rewards * safe, reduced.reward_errors * safe), origins


def _check_cycles_lose(table: TransitionTable, rows: RowMask) -> None:
    """Raise `UnboundedValueError` unless staying in the rows for ever has a negative mean reward.

    That holds exactly when the total reward is finite for a process that may stop at any state.
    """
    inner = find_end_components(table, rows)[1]
    if not np.any(inner & (table.rewards > 0)):
        return
    indices = np.concatenate([table.row_offsets[:-1], np.flatnonzero(inner)])
    order = np.argsort(table.states.take(indices), kind="stable")
    stops = order < table.num_states
    stoppable = table.select_rows(indices.take(order)).terminate_rows(stops)
    stoppable = stoppable.with_rewards(stoppable.rewards * ~stops, stoppable.reward_errors * ~stops)
    solver, policy = TotalRewardSolver(stoppable), np.flatnonzero(stops)
    result = _solve_by_policy_iteration(solver, policy, lambda _: np.inf, _MAX_ITERATIONS)
    if result.error_bound == np.inf:
        raise UnboundedValueError(table.states[np.argmax(inner & (table.rewards > 0))], False)


def _solve_by_policy_iteration(
    solver: TotalRewardSolver, policy: Policy, target: Target, limit: int
) -> TotalResult:
    """Policy iteration in which each step has a small cost, which falls from stage to stage.

    Where steps are free, a policy could otherwise wait for 1e30 steps to gain less than rounding,
    and no factorisation could evaluate it. Stages finer than float64 solve for a correction.
    The initial policy must terminate.
    """
    table, floor = solver.table, compute_reward_floor(solver.table)
    policy, duration = _choose_initial_policy(solver, policy)
    values = solver.get_chain(policy)[1](table.rewards.take(policy))
    has_free_rows = np.any((table.rewards == 0) & (table.exit_probabilities == 0))
    coarse_costs = [cost for cost in _COARSE_STEP_COSTS if has_free_rows and cost * duration < 0.01]
    best, iterations = TotalResult(values, policy, np.inf, Status.LOW_PRECISION, 0), 0
    for step_cost in *coarse_costs, *_FINE_STEP_COSTS:
        costs = step_cost * (abs(values) + UNIT_ROUNDOFF * floor)
        is_correction = step_cost < UNIT_ROUNDOFF
        costs *= has_free_rows or is_correction
        rewards = table.compute_advantages(values) if is_correction else table.rewards
        initial = None if is_correction else values
        found = solver.improve(
            rewards - costs.take(table.states), policy, costs / 4, limit - iterations, initial
        )
        values = values + found.values if is_correction else found.values
        if not np.isfinite(values).all():
            return TotalResult(values, policy, np.inf, Status.LOW_PRECISION, iterations)
        policy, iterations = found.policy, iterations + found.iterations
        _check_cycle(table, found.cycle)
        if iterations < limit and step_cost in coarse_costs:
            continue

        residuals = table.compute_advantages(values).take(policy)
        precise = DoubleWord(values, 0 * values).add(solver.evaluate(policy, residuals))
        values = precise.high
        slack = step_cost / 16 * (abs(values) + floor)
        bound = below = bound_below(solver, precise, policy, slack)
        if below < np.inf:
            above = bound_above(solver, precise, policy, slack)
            _check_cycle(table, above.cycle)
            bound = max(below, above.distance)
        is_limited_by_rounding = best.error_bound < 2 * bound < 32 * below < np.inf
        if bound <= best.error_bound:
            best = TotalResult(values, policy, bound, Status.LOW_PRECISION, 0)
        if is_limited_by_rounding or (bound < np.inf and bound <= target(values)):
            break
        if iterations >= limit:
            return best._replace(reason=Status.ITERATION_LIMIT, iterations=iterations)
    return best._replace(iterations=iterations)


def _choose_initial_policy(solver: TotalRewardSolver, preferred: Policy) -> tuple[Policy, float]:
    """The preferred policy, or the fastest if that one is too slow, and its expected steps."""
    if (duration := abs(solver.estimate_durations(preferred)).max()) <= _MAX_INITIAL_DURATION:
        return preferred, float(duration)
    policy = find_fastest_policy(solver.table)
    return policy, float(abs(solver.estimate_durations(policy)).max())


def _check_cycle(table: TransitionTable, cycle: Int[np.ndarray, " K"] | None) -> None:
    """Raise for a cycle that improvement led to, unless it loses and rounding misled it."""
    if cycle is None or (rewards := table.rewards.take(cycle)).max() <= 0:
        return
    # By the renewal theorem, the mean reward has the sign of the total between two returns.
    anchor = cycle[rewards.argmax()]
    policy, continuing = table.row_offsets[:-1].copy(), np.zeros(table.num_rows, bool)
    policy[table.states.take(cycle)], continuing[cycle[cycle != anchor]] = cycle, True
    solver = TotalRewardSolver(table.terminate_rows(~continuing))

    def compute_cycle_total(rewards: RowVector) -> float:
        totals = solver.evaluate(policy, (rewards * continuing).take(policy))
        return float(rewards[anchor] + (table.transitions @ totals)[anchor])

    ratio = compute_cycle_total(table.rewards) / compute_cycle_total(abs(table.rewards))
    margin = UNIT_ROUNDOFF**0.5 + 16 * table.probability_error
    if not ratio < -margin:
        raise UnboundedValueError(table.states[anchor], bool(rewards.min() >= 0 or ratio > margin))
