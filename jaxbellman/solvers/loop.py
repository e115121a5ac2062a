"""The one loop: take an untrusted step, back up, and stop on the error bound."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol, runtime_checkable

import chex
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxbellman._backend.arrays import compute_extrema, compute_max_norm, get_default_accuracy
from jaxbellman.solvers.certificate import compute_error_bound, compute_residual_bounds
from jaxbellman.solvers.local_accuracy import remove_insignificant_residuals
from jaxbellman.solvers.problem import Iterate, Problem

# Iterations without progress after which an oscillation among near ties is accepted.
_MAX_OSCILLATIONS = 4
_MAX_SETBACK = 64


class SolverState(NamedTuple):
    """An iterate, and the part of its history that the loop and the methods use.

    Attributes:
        method_state: what the method's `init` or last `step` returned.
        previous_half_span: the half span one iteration ago, or `best_half_span` if smaller.
        best_half_span: the half span when it last halved.
        iterations_without_progress: the iterations since then.
        policy_stable: whether the last backup changed no action.
        needs_backup: whether the iterate has yet to be backed up.
        is_local: whether only residuals that are significant at their own state count.
        is_compensated: whether backups are compensated.
        needs_full_plan: whether a partial plan lacks a stage that is needed.
        finished: whether the tolerance is met, or rounding allows no better.
    """

    iterate: Iterate
    method_state: Any
    iterations: Array
    previous_half_span: Array
    best_half_span: Array
    iterations_without_progress: Array
    policy_stable: Array
    needs_backup: Array
    is_local: Array
    is_compensated: Array
    needs_full_plan: Array
    finished: Array


class Update(NamedTuple):
    """The step V <- V + `shift` + `increment`. A large common `shift` costs no precision."""

    increment: Array
    shift: ArrayLike = 0.0
    method_state: Any = None
    needs_full_plan: ArrayLike = False


@runtime_checkable
class Method(Protocol):
    """A way to move towards the solution. It must be hashable, as a frozen dataclass is.

    No method is trusted. The loop certifies what it reaches, and mixes in value iteration if it
    makes no progress, so a fault in one costs time and cannot give a wrong result.
    """

    def init(self, problem: Problem) -> Any:
        """Return the first `method_state`: any pytree of arrays, or None."""

    def step(self, problem: Problem, state: SolverState) -> Update:
        """Return the next step from `state.iterate`."""


def create_state(problem: Problem, method: Method, values: Array) -> SolverState:
    """Return the state before the first backup of `values`."""
    zero, unknown = jnp.zeros_like(problem.tol), jnp.full_like(problem.tol, jnp.inf)
    zeros, false = jnp.zeros_like(values), jnp.array(False)
    iterate = Iterate(
        *(zero, values, zeros, jnp.zeros(values.shape, jnp.int32), zeros, -unknown, unknown),
        *(unknown, zero, unknown, unknown, false, zero),
    )
    return SolverState(
        *(iterate, method.init(problem), jnp.int32(0), unknown, unknown, jnp.int32(0)),
        *(false, ~false, false, false, false, false),
    )


def restart_state(state: SolverState, condition: Array) -> SolverState:
    """If `condition` holds, make the iterate the start of another solve."""
    return state._replace(
        best_half_span=jnp.where(condition, jnp.inf, state.best_half_span),
        iterations_without_progress=jnp.where(condition, 0, state.iterations_without_progress),
        needs_backup=state.needs_backup | condition,
        is_local=state.is_local & ~condition,
        finished=state.finished & ~condition,
    )


def compute_value_iteration_update(state: SolverState) -> Update:
    """Return the step V <- B(V)."""
    residual = state.iterate.residual
    shift = jnp.clip(0, *compute_extrema(residual))
    return Update(residual - shift, shift, state.method_state)


def get_trusted_steps(problem: Problem) -> np.int32:
    """Return how long a method may go without progress: policy iteration must cross the model."""
    return np.int32(32 + 4 * problem.mdp.num_states**0.5)


def is_running(problem: Problem, state: SolverState) -> Array:
    """Return whether the solve has neither finished, stalled nor reached the iteration limit."""
    # By then, even value iteration would long since have halved the half span, but for rounding.
    undiscounted_limit = 2000 + 10 * problem.mdp.num_states**0.5
    limit = 1000 / (1 - problem.contraction_modulus)
    limit = jnp.where(problem.is_undiscounted, undiscounted_limit, limit)
    running = ~state.finished & (state.iterations_without_progress.astype(limit.dtype) <= limit)
    is_first = state.needs_backup & jnp.isinf(state.iterate.rounding_error_bound)
    return (running & (state.iterations < problem.max_iterations)) | is_first


def run_loop(
    problem: Problem,
    method: Method,
    state: SolverState,
    bonus: ArrayLike = 0.0,
    should_continue: Callable[[SolverState], ArrayLike] = lambda state: True,
) -> SolverState:
    """Iterate while `is_running` and `should_continue`, with `bonus` added to every reward."""

    def advance(state: SolverState) -> SolverState:
        old, update = state.iterate, _compute_safe_update(problem, method, state)
        offset, remainder = old.offset + update.shift, old.remainder + update.increment
        new = compute_residual_bounds(problem, offset, remainder, bonus, state.is_compensated)
        state = state._replace(
            method_state=update.method_state, needs_full_plan=jnp.asarray(update.needs_full_plan)
        )
        return record_iterate(problem, state, new)

    def is_unfinished(state: SolverState) -> Array:
        has_stages = ~state.needs_full_plan | (not problem.plan.is_partial)
        return is_running(problem, state) & has_stages & should_continue(state)

    return lax.while_loop(is_unfinished, advance, state)


def _compute_safe_update(problem: Problem, method: Method, state: SolverState) -> Update:
    """Return the method's step or, in ever longer runs without progress, value iteration's.

    A step stays between V and its bounds, and the runs grow without limit, so in the end value
    iteration alone halves the half span: the loop converges whatever the method does.
    """
    iterate, dtype = state.iterate, problem.mdp.dtype
    stalled = state.iterations_without_progress
    trusted_steps = jnp.where(iterate.is_near_rounding, 1, get_trusted_steps(problem))
    period = jnp.maximum(stalled // trusted_steps, 1)
    period = 1 << (31 - lax.clz(period))

    def step_method() -> Update:
        update = method.step(problem, state)
        chex.assert_equal_shape([update.increment, iterate.remainder])
        shift = jnp.nan_to_num(jnp.asarray(update.shift).astype(dtype), posinf=0, neginf=0)
        increment, exact = update.increment.astype(dtype), iterate.residual - shift
        lowest, highest = jnp.minimum(iterate.low, 0), jnp.maximum(iterate.high, 0)
        bounded = jnp.clip(increment, lowest - shift, highest - shift)
        bounded = jnp.where(problem.is_undiscounted, increment, bounded)
        # Where nothing follows a state, its residual is its error.
        increment = jnp.where(jnp.isfinite(increment) & (problem.weights > 0), bounded, exact)
        return Update(increment, shift, update.method_state, jnp.asarray(update.needs_full_plan))

    def step_safely() -> Update:
        update = compute_value_iteration_update(state)
        increment, shift = (jnp.where(state.needs_backup, 0, x) for x in update[:2])
        return Update(increment, shift, state.method_state, jnp.array(False))

    # Even exact policy iteration can multiply the half span by the horizon, but by no more.
    setback = iterate.half_span * (1 - problem.contraction_modulus) / state.best_half_span
    is_trusted = (stalled % period == 0) & ~(setback > _MAX_SETBACK)
    return lax.cond(is_trusted & ~state.needs_backup, step_method, step_safely)


def record_iterate(
    problem: Problem, state: SolverState, new: Iterate, reads_transitions: bool = True
) -> SolverState:
    """Return the state after `new` has been backed up, with the decision whether to stop."""
    old, is_discounted = state.iterate, ~problem.is_undiscounted
    policy_stable = jnp.all(new.actions == old.actions)
    values, bound = compute_error_bound(problem, new)
    default_target = get_default_accuracy(bound.dtype) * compute_max_norm(values)
    target = jnp.where(problem.tol < 0, default_target, problem.tol)
    is_finite = jnp.isfinite(new.half_span + new.rounding_error_bound)
    is_done = ((bound <= problem.tol) & is_discounted) | ~is_finite

    noise = jnp.maximum(new.rounding_error_bound, 2 * new.resolution)
    at_rounding = (new.half_span <= noise) & (new.half_span >= old.half_span)
    at_rounding |= (new.half_span <= new.resolution) | state.is_local
    # While the policy oscillates, the last digit can take hundreds of steps.
    has_margin = (bound <= default_target) & (problem.tol < noise)
    has_margin = jnp.where(is_discounted, has_margin, bound.dtype == jnp.float64)
    policy_oscillating = ~policy_stable & (state.iterations_without_progress >= _MAX_OSCILLATIONS)
    at_rounding |= new.is_near_rounding & policy_oscillating & has_margin

    plan = problem.plan
    is_local = at_rounding & ~is_done & plan.has_local_accuracy
    if plan.has_local_accuracy:
        localise = partial(
            remove_insignificant_residuals, problem, reads_transitions=reads_transitions
        )
        new = lax.cond(is_local, localise, lambda new: new, new)
    best_half_span = jnp.where(is_local & ~state.is_local, jnp.inf, state.best_half_span)
    has_halved = new.half_span <= best_half_span / 2
    stalled = jnp.where(has_halved, 0, state.iterations_without_progress + 1)
    # Other methods than the default may need a whole horizon to halve the residual.
    is_default = plan.structure.method_name is None
    is_stuck = (stalled >= 2 * get_trusted_steps(problem)) & is_default
    is_stuck |= new.is_near_rounding & (stalled >= 1)
    is_exhausted = at_rounding & ~is_done & (~is_local | (new.half_span == 0) | is_stuck)

    # The shift of a local iterate can double the bound. Without discounting there is none yet.
    is_sufficient = jnp.where(is_discounted, 2 * bound <= target, bound.dtype == jnp.float64)
    is_deferred = plan.is_partial and plan.structure.model.has_outcomes
    can_compensate = plan.has_compensated_backup or is_deferred
    compensates = is_exhausted & ~is_sufficient & ~state.is_compensated & can_compensate
    state = SolverState(
        iterate=new,
        method_state=state.method_state,
        iterations=state.iterations + 1,
        previous_half_span=jnp.minimum(old.half_span, best_half_span),
        best_half_span=jnp.where(has_halved, new.half_span, best_half_span),
        iterations_without_progress=stalled,
        policy_stable=policy_stable & (~state.needs_backup | (problem.mdp.num_actions == 1)),
        needs_backup=jnp.array(False),
        is_local=is_local,
        is_compensated=state.is_compensated | compensates,
        needs_full_plan=state.needs_full_plan | compensates,
        finished=is_done | is_exhausted,
    )
    return restart_state(state, compensates)
