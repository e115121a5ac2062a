"""A warm start for dense models, whose cost is reading the table: sweep only the promising pairs.

Nothing here gathers rows for one member of a batch, so `jax.vmap` turns each sweep into one
matrix product for all. What does not converge quickly is left to Newton's method.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxbellman._backend.arrays import get_unit_roundoff, take
from jaxbellman._backend.batching import compute_batch_maximum
from jaxbellman.linalg.operator import LinearMap, TransitionOperator
from jaxbellman.linalg.solve import LinearSystem
from jaxbellman.models.base import MDP
from jaxbellman.models.choice import average_actions, select_actions
from jaxbellman.operators import aggregate_actions
from jaxbellman.solvers.certificate import compute_residual_bounds
from jaxbellman.solvers.loop import SolverState, is_running, record_iterate
from jaxbellman.solvers.problem import Problem
from jaxbellman.solvers.selection import SolvePlan, WarmStart

# Sweeps, and rounds of them, continue while each multiplies the half span by at most this.
_MAX_SWEEP_RATIO = 0.5
_MAX_ROUND_RATIO = 0.2


class _Shortlist(NamedTuple):
    """Expected values of the listed pairs, (S, A) flags of those, and if the policy is listed."""

    compute_expected_values: LinearMap
    is_listed: Array | bool
    covers_policy: Array


class _Round(NamedTuple):
    state: SolverState
    q_values: Array


class _SweepState(NamedTuple):
    values: Array
    half_span: Array
    should_continue: Array


def run_dense_sweeps(problem: Problem, state: SolverState, q_values: Array) -> SolverState:
    """Run rounds of sweeps from these Q-values, each certified by a backup of the whole model."""
    mdp, weights = problem.mdp, problem.weights[:, None]

    def run_round(previous: _Round) -> _Round:
        values, actions = aggregate_actions(mdp, previous.q_values, problem.temperature)
        gaps = jnp.where(mdp.terminal[:, None], -jnp.inf, previous.q_values - values[:, None])
        shortlist = _select_pairs(problem.plan, mdp, actions, gaps)
        rewards = jnp.where(shortlist.is_listed, mdp.rewards, -jnp.inf)

        def sweep(values: Array) -> Array:
            q_values = rewards + weights * shortlist.compute_expected_values(values)
            return aggregate_actions(mdp, q_values, problem.temperature)[0]

        values = _sweep_while_fast(problem, sweep, values, shortlist.covers_policy)
        iterate = compute_residual_bounds(problem, jnp.zeros_like(problem.tol), values)
        # The compiler shares this product with that of the backup.
        q_values = mdp.compute_q_values(iterate.remainder, problem.discount)
        # Under `vmap`, reading the greedy rows would copy a matrix for each member.
        state = record_iterate(problem, previous.state, iterate, reads_transitions=False)
        return _Round(state, q_values + weights * iterate.offset)

    def should_continue(current: _Round) -> Array:
        state = current.state
        is_fast = state.iterate.half_span <= _MAX_ROUND_RATIO * state.previous_half_span
        return is_running(problem, state) & is_fast & ~state.is_local & ~state.is_compensated

    if problem.plan.warm_start is not WarmStart.SHORTLIST:
        return run_round(_Round(state, q_values)).state
    return lax.while_loop(should_continue, run_round, _Round(state, q_values)).state


def build_shared_system(
    plan: SolvePlan, mdp: MDP, weights: Array, policy: Array, transpose: bool
) -> tuple[LinearSystem, Array]:
    """Return a policy's system, whose products a batch shares, and whether it is that policy's."""
    shortlist = _select_pairs(plan, mdp, policy, jnp.zeros_like(mdp.rewards))
    follow = select_actions if policy.ndim == 1 else average_actions

    def matvec(x: Array) -> Array:
        return weights * follow(shortlist.compute_expected_values(x), policy)

    operator = TransitionOperator.from_matvec(matvec, weights)
    return LinearSystem(operator, (), transpose), shortlist.covers_policy


def _select_pairs(plan: SolvePlan, mdp: Any, actions: Array, gaps: Array) -> _Shortlist:
    """List the pairs nearest the best. A batch shares one list, which may omit a member's."""
    if plan.warm_start is not WarmStart.SHORTLIST:
        return _Shortlist(mdp.compute_expected_values, True, jnp.array(True))
    is_greedy = jnp.arange(mdp.num_actions, dtype=actions.dtype)[None] == actions[:, None]
    scores = compute_batch_maximum(jnp.where(is_greedy, 1, gaps).astype(jnp.float32))
    count = mdp.num_states + mdp.num_states // 8
    pairs = lax.top_k(scores.ravel(), count)[1]
    indices = jnp.full(scores.size, -1, jnp.int32).at[pairs].set(jnp.arange(count, dtype=jnp.int32))
    indices, compute_listed = indices.reshape(scores.shape), mdp.select_pairs(pairs)

    def compute_expected_values(values: Array) -> Array:
        return take(compute_listed(values), jnp.maximum(indices, 0))

    return _Shortlist(compute_expected_values, indices >= 0, jnp.all((indices >= 0) | ~is_greedy))


def _sweep_while_fast(
    problem: Problem, sweep: Callable[[Array], Array], values: Array, is_enabled: Array
) -> Array:
    """Sweep until the next backup should meet the tolerance, or a sweep gains little."""
    horizons = 1 / (1 - problem.damped_weights)
    resolution = 4 * get_unit_roundoff(values.dtype) * jnp.max(horizons)

    def step(state: _SweepState) -> _SweepState:
        values = sweep(state.values)
        half_span = jnp.ptp((values - state.values) * horizons) / 2
        ratio = jnp.where(state.half_span < jnp.inf, half_span / state.half_span, _MAX_SWEEP_RATIO)
        target = jnp.maximum(problem.tol / 2, resolution * jnp.max(jnp.abs(values)))
        should_continue = (ratio <= _MAX_SWEEP_RATIO) & (ratio * half_span > target)
        return _SweepState(values, half_span, should_continue)

    unknown = jnp.full_like(problem.tol, jnp.inf)
    start = _SweepState(values, unknown, is_enabled & (problem.max_iterations > 1))
    return lax.while_loop(lambda state: state.should_continue, step, start).values
