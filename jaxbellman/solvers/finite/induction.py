"""Backward induction: one backup a period, with a running bound on the rounding error."""

from functools import partial
from math import log
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import ArrayLike, Bool, Float, Int

from jaxbellman._backend.arrays import compute_max_norm, get_unit_roundoff
from jaxbellman._backend.meshes import run_per_device
from jaxbellman.linalg.explicit import attach_derivative, set_nan_unless, substitute_unless
from jaxbellman.models.base import MDP
from jaxbellman.operators import compute_backup, compute_backup_at, compute_log_policy
from jaxbellman.solvers.certificate import bound_backup_error
from jaxbellman.solvers.finite.periods import Periods
from jaxbellman.solvers.result import FiniteSolution
from jaxbellman.solvers.status import Status, compute_status


class InductionOptions(NamedTuple):
    """The checked arguments besides the models. `is_valid` records the checks of traced ones."""

    discount: Float[ArrayLike, "*S"]
    temperature: Float[ArrayLike, ""] | None
    tol: Float[ArrayLike, ""] | None
    terminal_values: Float[ArrayLike, " S"] | None
    is_valid: Bool[ArrayLike, ""] | None


class _InductionState(NamedTuple):
    """One period's values, as `offset + remainder`, and maxima over that and all later periods."""

    offset: Float[Array, ""]
    remainder: Float[Array, " S"]
    error_bound: Float[Array, ""]
    max_error_bound: Float[Array, ""]
    reward_scale: Float[Array, ""]
    is_valid: Bool[Array, ""]


class _PeriodResult(NamedTuple):
    values: Float[Array, "*H S"]
    actions: Int[Array, "*H S"]
    probabilities: Float[Array, "*H S A"] | None


def run_induction(
    horizon: int, strict: bool, periods: Periods, options: InductionOptions
) -> FiniteSolution:
    """Solve all periods, from the last to the first."""
    last = _initialize(periods.get_model(0), options)
    first, results = periods.scan(partial(_back_up, options), last, None, horizon, reverse=True)
    return _build_solution(strict, options, first, results, last.remainder)


run_compiled_induction = jax.jit(run_per_device(run_induction), static_argnums=(0, 1))


@jax.jit
def _initialize(mdp: MDP, options: InductionOptions) -> _InductionState:
    values, zero = jnp.zeros_like(lax.stop_gradient(mdp.nonterminal_mask)), jnp.zeros((), mdp.dtype)
    error = zero
    if options.terminal_values is not None:
        values = jnp.asarray(options.terminal_values).astype(mdp.dtype)
        size = compute_max_norm(lax.stop_gradient(values))
        error = jnp.maximum(get_unit_roundoff(mdp.dtype) * size, jnp.finfo(mdp.dtype).tiny)
    is_valid = jnp.logical_and(mdp.is_valid, True if options.is_valid is None else options.is_valid)
    return _InductionState(zero, values, error, error, zero, is_valid)


@jax.jit
def _back_up(
    options: InductionOptions, mdp: MDP, state: _InductionState, no_inputs: None
) -> tuple[_InductionState, _PeriodResult]:
    """One backup. Rows sum to 1, so a constant offset can bypass it and its rounding."""
    chex.assert_shape(state.remainder, (mdp.num_states,))
    chex.assert_type(state.remainder, mdp.dtype)
    unit, frozen_remainder = get_unit_roundoff(mdp.dtype), lax.stop_gradient(state.remainder)
    discount, temperature = jax.tree.map(
        lambda x: substitute_unless(state.is_valid, x.astype(mdp.dtype)),
        (options.discount, options.temperature),
    )
    # The offset is the point of [min V, max V] nearest 0. No state's remainder then exceeds its
    # value, so a huge value at one state costs the others no digits.
    low, high = jnp.min(frozen_remainder), jnp.max(frozen_remainder)
    shift = jnp.clip(-state.offset, low, high)
    scale = jnp.maximum(high - shift, shift - low)
    offset = _zero_unless_finite(state.offset + shift)
    remainder = _zero_unless_finite(state.remainder - shift)

    arguments = mdp, remainder, discount, temperature
    frozen_mdp, _, frozen_discount, frozen_temperature = frozen = lax.stop_gradient(arguments)
    frozen_best, actions = compute_backup(*frozen, jnp.minimum(scale, jnp.abs(offset)))
    best = attach_derivative(compute_backup_at(*arguments, actions), frozen_best)
    probabilities = None if temperature is None else jnp.exp(compute_log_policy(*arguments))
    weights, max_discount = mdp.compute_discount_weights(discount), jnp.max(frozen_discount)

    size = compute_max_norm(frozen_best)
    error = max_discount * state.error_bound
    error += bound_backup_error(frozen_mdp, scale, size, frozen_temperature)
    # The shift, the products and sums with the offset, and one rounding of the discount.
    error += 1.01 * unit * (6 * max_discount * jnp.abs(offset) + 3 * scale + size)
    error *= 1 + 4 * unit

    # Values can be 0 although rewards are not: outcomes cancel, or entropy offsets them.
    reward_scale = frozen_mdp.rounding.cancelled
    if frozen_temperature is not None:
        reward_scale += frozen_temperature * log(mdp.num_actions)
    state = _InductionState(
        offset=max_discount * offset,
        remainder=best + (weights - max_discount) * offset,
        error_bound=error,
        max_error_bound=jnp.maximum(state.max_error_bound, error),
        reward_scale=jnp.maximum(state.reward_scale, reward_scale),
        is_valid=state.is_valid & mdp.is_valid,
    )
    return state, _PeriodResult(best + weights * offset, actions, probabilities)


def _zero_unless_finite(x: Array) -> Array:
    return substitute_unless(jnp.isfinite(x), x)


@partial(jax.jit, static_argnums=0)
def _build_solution(
    strict: bool,
    options: InductionOptions,
    first: _InductionState,
    results: _PeriodResult,
    terminal_values: Array,
) -> FiniteSolution:
    values = jnp.concatenate([results.values, terminal_values[None]])
    size = compute_max_norm(jnp.where(jnp.isnan(values), jnp.inf, lax.stop_gradient(values)))
    bound = jnp.where(first.is_valid & jnp.isfinite(size), first.max_error_bound, jnp.inf)
    status, is_usable = compute_status(
        jnp.maximum(size, first.reward_scale),
        bound,
        Status.LOW_PRECISION,
        options.tol,
        strict,
        first.is_valid,
    )
    values, probabilities = jax.tree.map(
        partial(set_nan_unless, is_usable), (values, results.probabilities)
    )
    return FiniteSolution(
        values,
        jnp.where(is_usable, results.actions, -1),
        bound,
        status,
        probabilities=probabilities,
        temperature=jax.tree.map(lambda x: x.astype(values.dtype), options.temperature),
    )
