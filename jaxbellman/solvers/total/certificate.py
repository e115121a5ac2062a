"""Error bounds for the total reward, where no end component has only zero rewards.

If Q(U) - U < 0 for every row, a policy that may never terminate earns -inf and no other earns more
than U. The same holds if some rows have Q(U) = U because their reward is 0 and U is constant on
their successors: those rows contain no end component. A policy's values have the mirror-image
lower bound L. Both are found as V + w, where w is the total of V's residuals, their rounding
errors and a slack, and both are then verified.
"""

from functools import partial
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Int

from jaxbellman.graph.components import (
    find_crossing_rows,
    find_end_components,
    find_weak_components,
)
from jaxbellman.models.table import UNIT_ROUNDOFF, TransitionTable
from jaxbellman.solvers.host import Policy, RowVector, StateVector, compute_magnitudes
from jaxbellman.solvers.total.iteration import (
    TotalRewardSolver,
    find_fastest_policy,
)
from jaxbellman.solvers.total.sweeps import MAX_SWEEPS

_MAX_ROUNDS = 6
_MAX_ITERATIONS_PER_ROUND = 1000
# Neighbours whose values differ by at most this multiple of the slack are merged.
_MERGE_RATIO = 64


class Bound(NamedTuple):
    """A distance from V. `cycle` holds the rows of a cycle that prevented a finite one."""

    distance: float
    cycle: Int[np.ndarray, " K"] | None = None


class DoubleWord(NamedTuple):
    """Values as the unevaluated sum `high + low`, which has about 32 digits."""

    high: StateVector
    low: StateVector

    def add(self, increment: StateVector) -> Self:
        """Knuth's error-free sum of `high` and the rest."""
        rest = self.low + increment
        high = self.high + rest
        absorbed = high - self.high
        return type(self)(high, (self.high - (high - absorbed)) + (rest - absorbed))

    def shape(self, table: TransitionTable) -> TransitionTable:
        table = table.shape_rewards(self.high)
        return table.shape_rewards(self.low) if self.low.any() else table


def compute_reward_floor(table: TransitionTable) -> float:
    """The least non-zero reward, which is the scale of a state whose value is 0."""
    magnitudes = abs(table.rewards) + table.reward_errors
    return float(magnitudes[magnitudes > 0].min()) if magnitudes.any() else UNIT_ROUNDOFF


def _is_supersolution(shaped: TransitionTable) -> bool:
    return bool(np.all(shaped.rewards + shaped.reward_errors < 0))


def _add_margins(shaped: TransitionTable, slack: StateVector) -> RowVector:
    return shaped.rewards + 1.25 * shaped.reward_errors + slack.take(shaped.states)


def bound_by_sweeps(
    solver: TotalRewardSolver, shaped: TransitionTable, values: StateVector, policy: Policy
) -> float:
    """Both bounds from one w, which covers |Q - V| for the policy. Inf if the sweeps are slow."""
    table, required = solver.table, shaped.rewards.copy()
    required[policy] = abs(required[policy])
    required += shaped.reward_errors
    # The slack also covers the rounding of w, which is about the probability error times V.
    ratio = UNIT_ROUNDOFF / 2 + 64 * table.probability_error**2
    slack = ratio * (compute_magnitudes(table, values) + compute_reward_floor(table))
    tolerances = slack.take(policy) / 4
    width, converged = solver.sweeper.run(required + slack, 0 * values, tolerances, MAX_SWEEPS)
    if converged and _is_supersolution(table.with_rewards(required, None).shape_rewards(width)):
        return float(abs(width).max()) * (1 + 4 * UNIT_ROUNDOFF)
    return np.inf


def bound_below(
    solver: TotalRewardSolver, values: DoubleWord, policy: Policy, slack: StateVector
) -> float:
    """How far the policy's values can be below `values.high`."""
    chain, lower = solver.get_chain(policy)[0], values
    for _ in range(_MAX_ROUNDS):
        shaped = lower.shape(chain)
        negated = shaped.with_rewards(-shaped.rewards, shaped.reward_errors)
        width = solver.evaluate(policy, _add_margins(negated, slack))
        if _is_supersolution(negated.shape_rewards(width)):
            return _round_up(values.high - lower.high, -lower.low, width)
        lower = lower.add(-width)
    return np.inf


def bound_above(
    solver: TotalRewardSolver,
    values: DoubleWord,
    policy: Policy,
    slack: StateVector,
    may_merge: bool = True,
) -> Bound:
    """How far the optimal values can be above `values.high`.

    A policy may be able to stay for 1e30 steps in a set of states with nearly equal values, and
    would collect the slack at each step. No w of useful size then exists unless U is exactly
    constant there. So such states are merged, and the rows inside them are dropped.
    """
    retry_unmerged = partial(bound_above, solver, values, policy, slack, may_merge=False)
    original, upper, groups = solver.table, values, np.arange(policy.size)
    for _ in range(_MAX_ROUNDS):
        labels = _find_plateaus(solver.table, upper, _MERGE_RATIO * slack) if may_merge else None
        if labels is not None:
            solver, policy, representatives = _merge_plateaus(solver, policy, labels)
            upper = DoubleWord(upper.high[representatives], upper.low[representatives])
            groups, slack = labels.take(groups), slack[representatives]
        table = solver.table
        shaped = upper.shape(table)
        rewards = _add_margins(shaped, slack)
        found = solver.improve(rewards, policy, slack / 4, _MAX_ITERATIONS_PER_ROUND)
        if found.cycle is not None:
            # Only a cycle of the original table shows that a value is not finite.
            return Bound(np.inf, found.cycle) if table is original else retry_unmerged()
        if _is_supersolution(shaped.shape_rewards(found.values)):
            offset = upper.high.take(groups) - values.high
            return Bound(_round_up(offset, upper.low.take(groups), found.values.take(groups)))
        upper, policy = upper.add(found.values), found.policy
    return Bound(np.inf)


def _round_up(*terms: StateVector) -> float:
    """An upper bound on the largest sum of the terms, and on 0."""
    total = np.sum(terms, axis=0) + 8 * UNIT_ROUNDOFF * np.sum(np.abs(terms), axis=0)
    return max(float(total.max()), 0.0)


def _find_plateaus(
    table: TransitionTable, values: DoubleWord, tolerances: StateVector
) -> Int[np.ndarray, " S"] | None:
    """Label the sets that zero-reward rows connect with nearly equal values, if there are any."""
    sources, successors = table.entry_states, table.entry_successors
    differences = sum(word.take(successors) - word.take(sources) for word in values)
    free = (table.rewards == 0) & (table.exit_probabilities == 0)
    level = (np.abs(differences) <= tolerances.take(sources)) & free.take(table.entry_rows)
    if not np.any(level & (sources != successors)):
        return None
    # Merging creates end components, on which U must be constant too.
    labels = find_weak_components(table, level)
    merged = table.merge_states(labels, np.flatnonzero(free))[0]
    return find_end_components(merged, np.ones(merged.num_rows, bool))[0].take(labels)


def _merge_plateaus(
    solver: TotalRewardSolver, policy: Policy, labels: Int[np.ndarray, " S"]
) -> tuple[TotalRewardSolver, Policy, Int[np.ndarray, " G"]]:
    """The solver and a terminating policy for the merged states, and one member of each."""
    table = solver.table
    kept = find_crossing_rows(table, labels) | (table.rewards != 0) | (table.exit_probabilities > 0)
    merged, origins = table.merge_states(labels, np.flatnonzero(kept))
    # The member that the policy terminates from soonest has a row that leaves the set.
    durations = np.full(table.num_rows, np.inf)
    durations[policy] = solver.evaluate(policy, np.ones(policy.size))
    policy = merged.argmax_by_state(-durations.take(origins))
    representatives = table.states.take(origins.take(policy))
    solver = TotalRewardSolver(merged, solver.uses_krylov)
    if solver.find_cycle(policy) is not None:
        policy = find_fastest_policy(merged)
    return solver, policy, representatives
