"""`discount_breakpoints`: the discounts at which the optimal policy changes.

A policy's advantages are rational functions of the discount with no pole within 1 - γ of γ. So a
short Taylor series shows, for a whole interval at once, where one of them first turns positive.
Comparing policies at sample points instead would miss one that lies between two equal ones.

The search runs from high to low discounts. Distant rewards then fade into ties, which change
nothing, whereas in the other direction each would emerge from rounding as a false breakpoint.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
lazy from scipy.sparse import eye_array

from jaxbellman._backend.tracing import is_traced
from jaxbellman.analysis.arguments import create_checks
from jaxbellman.analysis.polynomials import find_first_crossing
from jaxbellman.errors import ConvergenceError, ModelError
from jaxbellman.models.arguments import check_model, check_nonnegative
from jaxbellman.models.base import MDP
from jaxbellman.models.labels import Labels
from jaxbellman.models.table import UNIT_ROUNDOFF, TransitionTable
lazy from jaxbellman.linalg.host import LinearSolver
lazy from jaxbellman.solvers.host import Policy, RowVector, Scores, StateVector, iterate_policies

# A series is used up to this fraction of its radius of convergence.
_MAX_RADIUS_FRACTION = 0.25
_MIN_RESOLUTION = 1e-12
_RELATIVE_TIE = 16 * UNIT_ROUNDOFF


@dataclass(frozen=True)
class Breakpoints:
    """The result of `discount_breakpoints`, for N boundaries.

    Attributes:
        ranges: (N + 1, 2) ends of the ranges of discounts, in ascending order.
        policies: (N + 1, S) actions that are optimal over each range.
        uncertainty: (N,) the possible error of each boundary: the resolution, or more where two
            actions stay within rounding of each other over a wider range.
        resolution: a range narrower than this may have been omitted.
        labels: the model's labels.
    """

    ranges: Float[np.ndarray, "N+1 2"]
    policies: Int[np.ndarray, "N+1 S"]
    uncertainty: Float[np.ndarray, " N"]
    resolution: float
    labels: Labels | None = None

    @property
    def discounts(self) -> Float[np.ndarray, " N"]:
        """The boundaries."""
        return self.ranges[1:, 0]

    @property
    def switches(self) -> list[Int[np.ndarray, " _"]]:
        """For each boundary, the indices of the states whose action changes there."""
        return [np.flatnonzero(changed) for changed in self.policies[1:] != self.policies[:-1]]

    def policy_at(self, discount: float) -> Int[np.ndarray, " S"]:
        """Return the policy of the range that contains `discount`."""
        low, high = self.ranges[0, 0], self.ranges[-1, 1]
        if not low <= discount <= high:
            raise ModelError(f"The discount is {discount}, but the ranges cover {low} to {high}.")
        return self.policies[np.searchsorted(self.discounts, discount)]


def discount_breakpoints(
    mdp: MDP, low: float = 0.0, high: float = 0.999, *, resolution: float = 1e-6
) -> Breakpoints:
    """Find the ranges of discounts over which one policy stays optimal.

    Actions that differ only by rounding count as tied, and a state switches only when it must. The
    search runs on the host in float64, and takes a few factorisations for each boundary.

    Args:
        mdp: a concrete model of any form.
        low: the lowest discount.
        high: the highest discount, which must be below 1.
        resolution: no range wider than this is missed.

    Returns:
        The ranges and their (S,) policies, as `Breakpoints`.

    Raises:
        ModelError: for invalid or traced input.
        ConvergenceError: if rounding keeps policy iteration from finishing.

    Example:
        >>> mdp = jb.DenseMDP([[[0.5, 0.5], [0, 1]], [[0, 1], [0, 1]]], [[5, 10], [-1, -jnp.inf]])
        >>> jb.discount_breakpoints(mdp).discounts.round(4).tolist()
        [0.9091]
    """
    mdp = check_model(mdp)
    checks = create_checks(mdp)
    if is_traced(mdp, low, high, resolution):
        raise ModelError("The number of breakpoints varies, so they cannot be found in a trace.")
    given = {"low": low, "high": high, "resolution": resolution}
    for name, number in given.items():
        check_nonnegative(checks, number, name)
    low, high, resolution = map(float, given.values())
    if not low <= high < 1 or resolution < _MIN_RESOLUTION:
        raise ModelError(
            f"Expected low ≤ high < 1 and resolution ≥ {_MIN_RESOLUTION}, not {given}."
        )

    table, margin = TransitionTable.from_model(mdp), resolution / 2
    discount, radius_fraction = max(high - margin, (low + high) / 2), _MAX_RADIUS_FRACTION
    optimum = _solve_at(table, table.argmax_by_state(table.rewards), discount)
    edges, policies, uncertainty = [high], [table.actions[optimum.policy]], []
    while discount > low + 1.5 * margin:
        span = min(radius_fraction * (1 - discount), discount - low - margin)
        series = _expand_advantages(table, optimum, discount, span)
        crossing = find_first_crossing(series, margin / 64 / span)
        position, slope = crossing or (1.0, 0.0)
        edge, previous = discount - position * span, optimum
        # Close boundaries need fewer terms, so the span follows their spacing.
        radius_fraction = min(8 * (position * span + margin) / (1 - discount), _MAX_RADIUS_FRACTION)
        discount = max(edge - margin, low) if crossing else edge
        optimum = _solve_at(table, previous.policy, discount)
        if (switched := optimum.policy[optimum.policy != previous.policy]).size:
            # A switch shows only once it exceeds rounding, which may be well after it began.
            tie = previous.ties[switched].max()
            lag = 2 * tie * span / slope if slope > 0 else edges[-1] - edge
            uncertainty.append(max(resolution, min(lag, high - edge)))
            edges.append(edge)
            policies.append(table.actions[optimum.policy])
    edges = [low, *reversed(edges)]
    ranges = np.column_stack([edges[:-1], edges[1:]])
    return Breakpoints(
        ranges, np.array(policies[::-1]), np.array(uncertainty[::-1]), resolution, mdp.labels
    )


# The fields of a `NamedTuple` would resolve the lazy imports, and so load SciPy.
type _Policy = Policy
type _Solver = LinearSolver
type _StateVector = StateVector
type _RowVector = RowVector


class _Evaluation(NamedTuple):
    """A policy at one discount. `solve` applies (I - γP)⁻¹, and `ties` bound rounding errors."""

    policy: _Policy
    solve: _Solver
    values: _StateVector
    advantages: _RowVector
    ties: _RowVector


def _solve_at(table: TransitionTable, policy: Policy, discount: float) -> _Evaluation:
    """Policy iteration, which keeps an action unless another is better by half its tie."""
    identity = eye_array(table.num_states, format="csr")

    def evaluate(policy: Policy) -> tuple[_Evaluation, Scores]:
        solve = LinearSolver(identity - discount * table.transitions[policy], try_krylov=False)
        rewards = table.rewards[policy]
        values = solve(rewards)
        advantages = table.rewards + discount * (table.transitions @ values) - values[table.states]
        # The error of a value grows with the values of the states that the policy reaches.
        sensitivity = solve(abs(values) + abs(rewards))
        ties = abs(table.rewards) + table.transitions @ sensitivity + sensitivity[table.states]
        ties = _RELATIVE_TIE * ties + np.finfo(float).tiny
        if not np.isfinite(ties).all():
            raise ModelError("The values overflow float64. Scale the rewards down.")
        margins = ties / 2
        margins[policy], advantages[policy] = 0, 0
        return _Evaluation(policy, solve, values, advantages, ties), Scores(advantages, margins)

    with np.errstate(all="ignore"):
        optimum = iterate_policies(table, policy, evaluate, table.num_rows + 1000).evaluation
    if np.any(optimum.advantages > optimum.ties):
        raise ConvergenceError(
            f"Rounding errors prevent policy iteration from finishing at discount {discount}. "
            "Lower high."
        )
    return optimum


def _expand_advantages(
    table: TransitionTable, optimum: _Evaluation, discount: float, span: float
) -> Float[np.ndarray, "K R"]:
    """Coefficients in x of each row's advantage at `discount - span * x`, less its tie."""
    coefficients, term = [optimum.advantages - optimum.ties], optimum.values
    expected = table.transitions @ term
    # Each term is at most a quarter of the largest that its state can reach in the term before.
    # After 26 terms that is below rounding.
    while len(coefficients) < 2 or (
        len(coefficients) < 28 and np.any(abs(coefficients[-1]) + abs(expected) > optimum.ties / 16)
    ):
        term, previous = -span * optimum.solve(expected[optimum.policy]), expected
        expected = table.transitions @ term
        coefficients.append(discount * expected - span * previous - term[table.states])
    return np.array(coefficients)
