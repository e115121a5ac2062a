"""The average reward, where all states have the same gain, by a few discounted solves.

For any h, the gain of every state lies between the minimum and the maximum of B(h) - h (Odoni,
1969). A round solves h' = γ B(h') + (1 - γ) h, for γ just below 1. That is a discounted problem, so
it suits periodic chains and those with several recurrent classes alike. A round multiplies the
range by about 1 - γ times the mixing time.
"""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxbellman._backend.arrays import (
    compute_extrema,
    compute_max_norm,
    get_unit_roundoff,
    select_tree,
)
from jaxbellman.models.base import MDP
from jaxbellman.solvers.certificate import bound_backup_error
from jaxbellman.solvers.execution import Planner, map_members
from jaxbellman.solvers.loop import SolverState, create_state, run_loop
from jaxbellman.solvers.methods import Newton
from jaxbellman.solvers.problem import Options, Problem
from jaxbellman.solvers.selection import SolvePlan

_COMPLEMENT_RATIO = 2.0**-8
_MAX_STALLED_ROUNDS = 8
_MAX_CENTRING_ITERATIONS = 64


class RelativeValues(NamedTuple):
    """Relative values, and the result of one backup of them.

    Attributes:
        gain, half_span: the centre and half the range of the residual.
        rounding_error_bound: what rounding can add to the half span.
        best_half_span: the half span when it last halved.
        stalled_rounds: the rounds since then.
    """

    values: Array
    actions: Array
    gain: Array
    half_span: Array
    rounding_error_bound: Array
    best_half_span: Array
    stalled_rounds: Array
    iterations: Array


class IterationLimits(NamedTuple):
    """The most iterations in all, and the most in a row without progress."""

    total: ArrayLike
    stalled: ArrayLike


class _PhaseModel(NamedTuple):
    """The model or, if `is_centring`, the policy of `optimal` with its values as the rewards.

    One object stands for both, so that the loop is compiled once.
    """

    model: MDP
    optimal: RelativeValues
    is_centring: Array

    def compute_greedy_values(self, values: Array, discount: Array, tie_scale: Array) -> Any:
        def follow_policy() -> tuple[Array, Array]:
            expected = self.model.restrict(self.optimal.actions).compute_expected_values(values)
            return self.optimal.values + discount * expected[:, 0], self.optimal.actions

        maximise = partial(self.model.compute_greedy_values, values, discount, tie_scale)
        return lax.cond(self.is_centring, follow_policy, maximise)

    def truncate_rare_events(self) -> _PhaseModel:
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)


class _Round(NamedTuple):
    relative: RelativeValues
    discount_complement: Array
    inner_tol: Array
    should_continue: Array


def get_min_discount_complement(dtype: DTypeLike) -> float:
    """Return the 1 - γ that balances bias against rounding. As a power of two, it makes γ exact."""
    return 2.0 ** -(jnp.finfo(dtype).nmant // 2)


def find_relative_values(
    planner: Planner, mdp: MDP, tol: Array, limits: IterationLimits
) -> tuple[RelativeValues, RelativeValues]:
    """Return the optimal relative values h, and those of their policy with h as the reward.

    The gain of the second is the long-run mean of h, which the bias excludes.
    """
    planner = planner.replace_facts(is_inner=True, may_be_undiscounted=False)
    return planner.run(partial(map_members, _run_phases), mdp, tol, limits)


def _run_phases(
    plan: SolvePlan, mdp: MDP, tol: Array, limits: IterationLimits
) -> tuple[RelativeValues, RelativeValues]:
    def run_phase(index: Array, results: tuple[RelativeValues, RelativeValues]) -> Any:
        optimal, is_centring = results[0], index > 0
        total = jnp.where(is_centring, _MAX_CENTRING_ITERATIONS, limits.total)
        model = _PhaseModel(mdp, optimal, is_centring)
        latest = _run_rounds(plan, model, start, tol, limits._replace(total=total))
        return select_tree(is_centring, optimal, latest), latest

    unknown, zero = jnp.full_like(tol, jnp.inf), jnp.int32(0)
    values, actions = jnp.zeros_like(mdp.nonterminal_mask), jnp.zeros(mdp.num_states, jnp.int32)
    start = RelativeValues(values, actions, 0 * tol, unknown, unknown, unknown, zero, zero)
    return lax.fori_loop(0, jnp.where(jnp.any(mdp.terminal), 1, 2), run_phase, (start, start))


def _run_rounds(
    plan: SolvePlan, mdp: Any, start: RelativeValues, tol: Array, limits: IterationLimits
) -> RelativeValues:
    """Try the highest discount at once. If that stalls, restart and raise the discount by steps.

    Poor policies make the linear systems nearly singular, and lower discounts eliminate those.
    """
    max_iterations = jnp.asarray(limits.total)
    stall_limit = jnp.minimum(limits.stalled, 100 + 4 * int(mdp.num_states**0.5))

    def run_round(previous: _Round) -> _Round:
        old, method = previous.relative, Newton()
        is_trial = old.iterations == 0
        complement = jnp.maximum(
            previous.discount_complement, get_min_discount_complement(mdp.dtype)
        )
        inner_tol = jnp.maximum(tol / (2 * complement), previous.inner_tol)
        options = Options(1 - complement, None, inner_tol, max_iterations - old.iterations)
        problem = Problem.from_options(plan, mdp, options)._replace(discount_error=0.0)
        # With u = h' / γ, the round is u = max(r + γ P u) + bonus. Centring h limits its rounding.
        centre = jnp.where(jnp.any(mdp.terminal), 0, sum(compute_extrema(old.values)) / 2)
        anchor = (old.values - centre) / problem.discount
        max_stalled = jnp.where(is_trial, 1, stall_limit).astype(jnp.int32)
        # The rounds lengthen the horizon themselves, so the method starts without damping.
        state = create_state(problem, method, anchor)._replace(method_state=0 * tol)
        state = run_loop(
            *(problem, method, state),
            bonus=complement * anchor - old.gain,
            should_continue=lambda state: state.iterations_without_progress <= max_stalled,
        )
        new = _bound_gain(problem, old, state)

        half_span, noise = new.half_span, new.rounding_error_bound
        at_rounding = (half_span <= noise) & ((2 * half_span <= noise) | (new.stalled_rounds > 0))
        continues = ~at_rounding & (half_span + 2 * noise > tol) & (new.iterations < max_iterations)
        restarts = continues & is_trial & ~state.finished
        continues &= state.finished & (new.stalled_rounds < _MAX_STALLED_ROUNDS)
        continues &= jnp.isfinite(half_span + noise)
        restarted = _Round(
            old._replace(iterations=new.iterations),
            jnp.full_like(tol, _COMPLEMENT_RATIO),
            complement * state.best_half_span,
            restarts,
        )
        following = _Round(new, complement * _COMPLEMENT_RATIO, half_span, continues)
        return select_tree(restarts, restarted, following)

    first = _Round(start, 0 * tol, 0 * tol, jnp.array(True))
    return lax.while_loop(lambda state: state.should_continue, run_round, first).relative


def _bound_gain(problem: Problem, old: RelativeValues, state: SolverState) -> RelativeValues:
    """Bound the gain from h = γ u, whose backup B(h) the loop has just computed."""
    mdp, iterate, unit = problem.mdp, state.iterate, get_unit_roundoff(problem.tol.dtype)
    backup, scale = iterate.backup, compute_max_norm(iterate.remainder)
    offset, values = problem.discount * iterate.offset, problem.discount * iterate.remainder
    has_terminal, terminal_offset = jnp.any(mdp.terminal), jnp.where(mdp.terminal, offset, 0)
    residual = backup - values - terminal_offset
    low, high = compute_extrema(jnp.where(jnp.isnan(residual), jnp.inf, residual))
    # The process stays in a terminal state and earns nothing more, so a common gain is 0.
    gain = jnp.where(has_terminal, 0, low / 2 + high / 2)
    half_span = jnp.maximum(high - gain, gain - low)
    # The greedy action may be below the best by 8 roundings.
    size = jnp.abs(backup) + scale + jnp.abs(terminal_offset)
    has_halved = half_span <= old.best_half_span / 2
    return RelativeValues(
        values=values + jnp.where(has_terminal, offset, 0),
        actions=iterate.actions,
        gain=gain,
        half_span=half_span,
        rounding_error_bound=jnp.max(bound_backup_error(mdp, scale, backup) + 12 * unit * size),
        best_half_span=jnp.where(has_halved, half_span, old.best_half_span),
        stalled_rounds=jnp.where(has_halved, 0, old.stalled_rounds + 1),
        iterations=old.iterations + state.iterations,
    )
