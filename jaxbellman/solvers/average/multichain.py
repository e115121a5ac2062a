"""The average reward on the host: multichain policy iteration (Howard, 1960) and its bound."""

from collections.abc import Callable
from itertools import count
from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from scipy.sparse import csr_array, diags_array, eye_array

from jaxbellman.graph.components import (
    StateLabels,
    find_reaching_states,
    find_recurrent_classes,
    find_shortest_paths,
)
from jaxbellman.linalg.gth import SparseFactors
from jaxbellman.linalg.host import LinearSolver, refine_solution
from jaxbellman.models.table import UNIT_ROUNDOFF, TransitionTable
from jaxbellman.solvers.host import (
    Policy,
    PolicyIterationResult,
    RowVector,
    Scores,
    StateVector,
    build_generator,
    compute_magnitudes,
    improve_policy,
    iterate_policies,
)
from jaxbellman.solvers.total.optimal import TotalResult, solve_total
from jaxbellman.solvers.total.reduction import Quotient

# A smaller relative improvement may be a rounding error of the evaluation.
_RELATIVE_MARGIN = 64 * UNIT_ROUNDOFF
_MAX_CORRECTIONS = 2

# Maps a chain's rewards to its gain, and to relative values that are 0 at one state of each class.
type PoissonSolver = Callable[[StateVector], tuple[StateVector, StateVector]]
type PoissonBuilder = Callable[[TransitionTable, StateLabels], PoissonSolver]


class ChainEvaluation(NamedTuple):
    """A solution of g = P g and g + h = r + P h, with h of mean 0 in each recurrent class.

    Attributes:
        second_order: relative values of the chain that has the bias as its reward.
        classes: each state's recurrent class, or -1.
    """

    gain: StateVector
    bias: StateVector
    second_order: StateVector
    classes: StateLabels


class AverageResult(NamedTuple):
    """`error_bound` is on the distance of the gain from both the optimal one and the policy's."""

    policy: Policy
    evaluation: ChainEvaluation
    error_bound: float
    iterations: int
    finished: bool


def solve_multichain(
    table: TransitionTable,
    policy: Policy,
    target: Callable[[StateVector, RowVector], float],
    max_iterations: int,
) -> AverageResult:
    """Improve the policy, with more accurate methods while the error bound exceeds the target.

    Args:
        target: the error bound to aim for, given the gain and the rewards of the recurrent states.
    """
    quotient = Quotient.from_table(table, np.ones(table.num_rows, bool))
    bordered = _BorderedBuilder()
    attempts: list[tuple[PoissonBuilder, int]]
    attempts = [(bordered, 0), (bordered, 1), (_build_gth_solver, _MAX_CORRECTIONS)]
    results: list[AverageResult] = []
    for build_solver, correction_count in attempts:
        remaining = max_iterations - sum(result.iterations for result in results)
        result = _solve_with(quotient, policy, build_solver, correction_count, remaining)
        results.append(result)
        gain, _, _, classes = result.evaluation
        policy, rewards = result.policy, table.rewards[result.policy[classes >= 0]]
        if not result.finished or result.error_bound <= target(gain, rewards):
            break
    best = min(results, key=lambda result: result.error_bound)
    iterations = sum(result.iterations for result in results)
    return best._replace(iterations=iterations, finished=results[-1].finished)


def _solve_with(
    quotient: Quotient,
    policy: Policy,
    build_solver: PoissonBuilder,
    correction_count: int,
    max_iterations: int,
) -> AverageResult:
    """Policy iteration, and tables whose rewards bound the gain from above and below.

    Shaping by any h leaves the gain unchanged, and shaping by the bias makes the rewards nearly
    equal to it. Each correction solves the shaped table, errors included, and shapes it again.
    That weighs the error of a rare state by its frequency, and resolves a bias as large as 1e20.
    """
    upper, iterations = quotient.original, 0
    for _ in range(correction_count + 1):
        found = _improve_gain(quotient, upper, policy, build_solver, max_iterations - iterations)
        policy, iterations = found.policy, iterations + found.iterations
        upper = _shape_outwards(upper, found.evaluation.bias, 1)
    chain = quotient.original.select_rows(policy)
    evaluation = _evaluate_chain(chain, build_solver) if correction_count else found.evaluation
    lower = _shape_outwards(chain, evaluation.bias, -1)
    for _ in range(correction_count):
        lower = _shape_outwards(lower, _evaluate_chain(lower, build_solver).bias, -1)
    bound = _bound_gain_error(quotient, upper.rewards, lower, evaluation)
    return AverageResult(policy, evaluation, bound, iterations, found.finished)


def _shape_outwards(table: TransitionTable, bias: StateVector, sign: int) -> TransitionTable:
    """The shaped table, with each reward at the upper (1) or lower (-1) end of its error bound."""
    shaped = table.shape_rewards(bias)
    errors = shaped.reward_errors + 2 * UNIT_ROUNDOFF * abs(shaped.rewards)
    return shaped.with_rewards(shaped.rewards + sign * errors, None)


def _improve_gain(
    quotient: Quotient,
    table: TransitionTable,
    policy: Policy,
    build_solver: PoissonBuilder,
    max_iterations: int,
) -> PolicyIterationResult[ChainEvaluation]:
    """Raise the gain where that is possible, and otherwise the bias."""
    unrewarded, iterations = table.with_rewards(np.zeros(table.num_rows), None), count(1)

    def evaluate(policy: Policy) -> tuple[ChainEvaluation, Scores | None]:
        evaluation = _evaluate_chain(table.select_rows(policy), build_solver)
        gain, bias, _, _ = evaluation
        if not np.isfinite(gain + bias).all():
            return evaluation, None
        increases = unrewarded.compute_advantages(gain)
        gain_margins = _RELATIVE_MARGIN * compute_magnitudes(unrewarded, gain)
        increases -= increases[policy][table.states]
        gain_margins += gain_margins[policy][table.states]
        if np.any(increases > gain_margins):
            # One greedy step would spread a higher gain by only one state along a chain.
            routes = _solve_routing(quotient, gain[table.states], gain)
            improves = routes.values[quotient.groups] > gain + gain_margins[policy]
            if improves.any():
                return evaluation, _prefer(
                    table, quotient.expand_policy(routes.policy)[0][improves]
                )
        merits = np.where(increases >= -gain_margins, table.compute_advantages(bias), -np.inf)
        scores = Scores(merits, _RELATIVE_MARGIN * compute_magnitudes(table, bias) + gain_margins)
        if (iteration := next(iterations)) >= 4 and iteration.bit_count() == 1:
            candidate = _extrapolate_policy(quotient, policy, scores, bias)
            trial = _evaluate_chain(table.select_rows(candidate), build_solver)
            change, margins = trial.gain - gain, gain_margins[policy]
            if np.all(change >= -margins) and np.any(change > margins):
                return evaluation, _prefer(table, candidate)
        return evaluation, scores

    return iterate_policies(table, policy, evaluate, max_iterations)


def _prefer(table: TransitionTable, rows: Int[np.ndarray, " K"]) -> Scores:
    """Scores under which the states of these rows switch to them, and no other state switches."""
    preferences = np.zeros(table.num_rows)
    preferences[rows] = 1
    return Scores(preferences, 0 * preferences)


def _extrapolate_policy(
    quotient: Quotient, policy: Policy, scores: Scores, bias: StateVector
) -> Policy:
    """The improved policy, with every state that cannot reach the best switch directed to it.

    A region of high rewards that leaks would otherwise grow by one state in each iteration.
    """
    table = quotient.original
    improved = improve_policy(table, policy, scores)
    focus = np.argmax(np.where(improved != policy, bias, -np.inf))
    chain, is_focus = table.select_rows(improved), np.arange(policy.size) == focus
    reaches_focus = find_reaching_states(chain, np.ones(policy.size, bool), is_focus)
    paths = find_shortest_paths(table, quotient.inner, is_focus[table.states])
    return np.where(reaches_focus | (paths < 0), improved, paths)


def _solve_routing(quotient: Quotient, payoffs: RowVector, gain: StateVector) -> TotalResult:
    """The best expected payoff of the inner row at which the process stays for ever."""
    initial = np.zeros(quotient.table.num_states)
    initial[quotient.groups] = gain
    rewards = np.where(quotient.inner, payoffs, 0)[quotient.origins]
    return _solve_absorption(quotient.table.with_rewards(rewards, None), initial)


def _solve_absorption(table: TransitionTable, initial: StateVector) -> TotalResult:
    return solve_total(table, initial, lambda values: 2**16 * UNIT_ROUNDOFF * abs(values).max())


def _bound_gain_error(
    quotient: Quotient, upper: RowVector, lower: TransitionTable, evaluation: ChainEvaluation
) -> float:
    """A process settles in an end component, where it earns at most the largest `upper` reward.

    The policy settles in one of its classes, and earns at least the least `lower` reward there.
    The expectations of those bounds are two problems of total reward.
    """
    gain, _, _, classes = evaluation
    if not all(np.isfinite(array).all() for array in (gain, upper, lower.rewards)):
        return np.inf
    above = _solve_routing(quotient, upper, gain)
    recurrent, minima = classes >= 0, np.full(gain.size, np.inf)
    np.minimum.at(minima, classes[recurrent], lower.rewards[recurrent])
    payoffs = np.where(recurrent, minima[classes], 0)
    below = _solve_absorption(lower.terminate_rows(recurrent).with_rewards(payoffs, None), gain)
    excess = np.max(above.values[quotient.groups] - gain) + above.error_bound
    deficit = np.max(gain - below.values) + below.error_bound
    bound = float(np.max([excess, deficit]) * (1 + 4 * UNIT_ROUNDOFF))
    return np.inf if np.isnan(bound) else bound


def _evaluate_chain(chain: TransitionTable, build_solver: PoissonBuilder) -> ChainEvaluation:
    classes = find_recurrent_classes(chain)
    solve = build_solver(chain, classes)
    gain, relative_values = solve(chain.rewards)
    mean, second_order = solve(relative_values)
    return ChainEvaluation(gain, relative_values - mean, second_order, classes)


def _select_anchors(classes: StateLabels, priorities: StateVector) -> Int[np.ndarray, " K"]:
    """For each recurrent state, the state of its class that has the highest priority."""
    members = np.flatnonzero(classes >= 0)
    ranked, anchors = members[np.argsort(-priorities[members])], np.zeros(classes.size, int)
    labels, first = np.unique(classes[ranked], return_index=True)
    anchors[labels] = ranked[first]
    return anchors[classes[members]]


class _BorderedBuilder:
    """An anchor's column holds its class's gain, which is well conditioned even if it is rare."""

    def __init__(self) -> None:
        self._solver: LinearSolver | None = None

    def __call__(self, chain: TransitionTable, classes: StateLabels) -> PoissonSolver:
        size, transient = chain.num_states, classes < 0
        anchors, is_free = _select_anchors(classes, np.zeros(size)), np.ones(size)
        is_free[anchors] = 0
        entries = np.ones(anchors.size), (np.flatnonzero(~transient), anchors)
        border = csr_array(entries, (size, size))
        matrix = (build_generator(chain) @ diags_array(is_free) + border).tocsr()
        # Krylov steps that failed for one policy would fail for the next.
        try_krylov = self._solver is None or self._solver.uses_krylov
        solver = self._solver = LinearSolver(matrix, try_krylov, is_dominant=False)

        def solve_bordered(rhs: StateVector) -> StateVector:
            def compute_residual(unknowns: StateVector) -> StateVector:
                shifted = chain.with_rewards(rhs - border @ unknowns, None)
                return shifted.compute_advantages(is_free * unknowns)

            return refine_solution(solver, compute_residual, np.zeros(size))

        def solve(rewards: StateVector) -> tuple[StateVector, StateVector]:
            gain = border @ solve_bordered(rewards * ~transient)
            gain += transient * solve_bordered(transient * (chain.transitions @ gain))
            return gain, is_free * solve_bordered(rewards - gain)

        return solve


def _build_gth_solver(chain: TransitionTable, classes: StateLabels) -> PoissonSolver:
    """Sums over the cycles between visits to a frequent anchor, for nearly decomposable chains."""
    size, recurrent = chain.num_states, classes >= 0
    damped = build_generator(chain) + UNIT_ROUNDOFF**0.5 * eye_array(size)
    is_anchor = np.zeros(size, bool)
    is_anchor[_select_anchors(classes, LinearSolver(damped.T.tocsr())(np.ones(size)))] = True
    absorbing = chain.terminate_rows(is_anchor)
    factors = SparseFactors.from_rates(absorbing.transitions, absorbing.exit_probabilities)
    if factors is None:
        return _BorderedBuilder()(chain, classes)
    visits = recurrent * factors.solve(is_anchor @ chain.transitions, transposed=True)

    def sum_by_class(terms: StateVector) -> StateVector:
        return np.bincount(classes + 1, terms)[classes + 1]

    def solve(rewards: StateVector) -> tuple[StateVector, StateVector]:
        means = sum_by_class(visits * rewards) / sum_by_class(visits)
        gain = np.where(recurrent, means, factors.solve(np.where(is_anchor, means, 0)))
        return gain, factors.solve(np.where(is_anchor, 0, rewards - gain))

    return solve
