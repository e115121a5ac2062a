"""Bounds on the error of an iterate, rounding included.

With weights ρ(s) < 1 on the next value and residual r = B(V) - V, adding a constant k to V changes
r(s) by -(1 - ρ(s)) k. So V + max(r / (1 - ρ)) has no positive residual and, B being monotone, lies
above V*. The minimum gives a lower bound, and one more backup tightens both by ρ. For one discount
these are the bounds of MacQueen (1966) and Porteus (1971).
"""

from math import log
from typing import NamedTuple

import chex
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxbellman._backend.arrays import (
    compute_extrema,
    compute_max_norm,
    compute_maxima,
    get_unit_roundoff,
)
from jaxbellman.linalg.summation import get_quantum, split_terms
from jaxbellman.models.base import MDP
from jaxbellman.operators import aggregate_actions, compute_backup
from jaxbellman.solvers.problem import Iterate, Problem

_NEAR_ROUNDING = 64


def bound_backup_error(
    mdp: MDP, scale: Array | float, backup: Array, temperature: Array | None = None
) -> Array:
    """Bound the rounding error of `backup`, computed from values no larger than `scale`.

    Only actions near the maximum matter, and their rewards are within |backup| + scale.
    """
    rounding, size = mdp.rounding, jnp.abs(backup) + scale
    error = rounding.terms * scale + (rounding.reward_terms + 3) * size
    error += rounding.reward_terms * rounding.cancelled
    return _scale_error(mdp, error + _count_soft_roundings(mdp, size, temperature))


def _count_soft_roundings(mdp: MDP, size: Array, temperature: Array | None) -> Array | float:
    """Return the error of a log-sum-exp of magnitude `size`, in units of roundoff."""
    if temperature is None or mdp.num_actions == 1:
        return 0.0
    entropy = temperature * log(mdp.num_actions)
    reward_terms = mdp.rounding.reward_terms
    return (reward_terms + 6) * entropy + 2 * (mdp.num_actions + 4) * temperature + 2 * size


def _scale_error(mdp: MDP, roundings: Array) -> Array:
    """Convert units of roundoff to an error. XLA flushes subnormal inputs and results to 0."""
    underflow = (mdp.rounding.terms + 4) * float(jnp.finfo(mdp.dtype).tiny)
    return 1.01 * get_unit_roundoff(mdp.dtype) * roundings + underflow


class _Backup(NamedTuple):
    """B(remainder), the greedy actions, the residual of V, and a bound on that residual's error."""

    values: Array
    actions: Array
    residual: Array
    error: Array


def _compute_plain_backup(
    problem: Problem, offset: Array, remainder: Array, scale: Array
) -> _Backup:
    mdp, tie_scale = problem.mdp, jnp.minimum(scale, jnp.abs(offset))
    values, actions = compute_backup(
        mdp, remainder, problem.discount, problem.temperature, tie_scale
    )
    decay = (1 - problem.weights) * offset
    error = bound_backup_error(mdp, scale, values, problem.temperature)
    error += get_unit_roundoff(mdp.dtype) * (jnp.abs(values) + scale + 3 * jnp.abs(decay))
    return _Backup(values, actions, values - remainder - decay, error)


def _compute_compensated_backup(
    problem: Problem, offset: Array, remainder: Array, scale: Array
) -> _Backup:
    """Back up the differences V(s') - V(s), by sums whose error is independent of their length.

    Near the solution their mean is only as large as a reward, so few roundings scale with V.
    """
    mdp, temperature, rounding = problem.mdp, problem.temperature, problem.mdp.rounding
    unit, tiny = get_unit_roundoff(mdp.dtype), float(jnp.finfo(mdp.dtype).tiny)
    span = jnp.maximum(2 * scale, tiny)
    quantum, mass_quantum = get_quantum(2 * scale), get_quantum(jnp.ones_like(scale))

    def compute_terms(probabilities: Array, next_values: Array, values: Array) -> tuple[Array, ...]:
        differences = next_values - values
        terms, squares = probabilities * differences, probabilities * (differences / span) ** 2
        masses = split_terms(probabilities, mass_quantum)
        return *split_terms(terms, quantum), *masses, jnp.abs(terms), squares

    high, low, mass_high, mass_low, variation, squares = mdp.sum_over_outcomes(
        compute_terms, remainder
    )
    mass = jnp.maximum(mass_high + mass_low, 0.5)
    mean, variation, squares = (high + low) / mass, variation / mass, squares / mass
    rewards, weights = mdp.rewards, problem.weights[:, None]
    advantages = rewards + weights * mean
    best, actions = aggregate_actions(mdp, advantages, temperature, jnp.abs(remainder))

    # Relative errors of the probabilities move the mean by at most their size times the mean
    # absolute deviation, which the standard deviation bounds.
    variance = squares * (1 + unit * (rounding.terms + 32)) + rounding.terms * tiny
    deviation = span * jnp.sqrt(jnp.maximum(variance - (mean / span) ** 2, 0))
    variation *= 1 + unit * (rounding.terms + 8)
    errors = rounding.entry_terms * jnp.minimum(deviation, variation + jnp.abs(mean))
    # Each term has a subtraction and a product. The mean has two sums, a division, which an
    # accelerator computes to 4 roundings, and a product. The remainders have at most `terms` sums.
    errors += 2 * variation + 7 * jnp.abs(mean)
    remainders = jnp.minimum(rounding.terms * quantum / 2, 2 * variation)
    errors += rounding.terms * (remainders + rounding.terms * mass_quantum / 2 * jnp.abs(mean))
    errors = weights * errors + rounding.reward_terms * (jnp.abs(rewards) + rounding.cancelled)
    errors += jnp.abs(advantages)
    # An action this far below the best has no effect on the backup, whatever its error.
    margin = 2 * unit * errors + (0 if temperature is None else 64 * temperature)
    matters = (rewards > -jnp.inf) & (best[:, None] - advantages <= margin)
    error = jnp.max(jnp.where(matters, errors, 0), axis=1)

    decay = (1 - problem.weights) * (offset + remainder)
    error += _count_soft_roundings(mdp, jnp.abs(best), temperature) + 3 * jnp.abs(decay)
    values = best + problem.weights * remainder
    return _Backup(values, actions, best - decay, _scale_error(mdp, error))


def compute_residual_bounds(
    problem: Problem,
    offset: Array,
    remainder: Array,
    bonus: ArrayLike = 0.0,
    is_compensated: ArrayLike | None = None,
) -> Iterate:
    """Back up V = offset + remainder, with `bonus` added to every reward, and bound V* - V.

    Without discounting there is no such bound, and the range is that of ±|residual|.
    """
    chex.assert_shape(remainder, (problem.mdp.num_states,))
    chex.assert_type([offset, remainder], problem.mdp.dtype)
    unit, (minimum, maximum) = get_unit_roundoff(remainder.dtype), compute_extrema(remainder)
    pivot = jnp.clip(-offset, minimum, maximum)
    offset, remainder = offset + pivot, remainder - pivot
    scale = jnp.maximum(maximum - pivot, pivot - minimum)
    arguments = problem, offset, remainder, scale
    if problem.plan.has_compensated_backup and is_compensated is not None:
        backup = lax.cond(
            is_compensated, _compute_compensated_backup, _compute_plain_backup, *arguments
        )
    else:
        backup = _compute_plain_backup(*arguments)

    residual, horizons = backup.residual + bonus, problem.horizons
    error = backup.error + unit * (8 * jnp.abs(residual) + jnp.abs(bonus))
    # With a discount below 1, `compute_error_bound` accounts for its rounding.
    discount_error = problem.discount_error * (jnp.abs(offset) + scale)
    error += jnp.where(problem.is_undiscounted, discount_error, 0)
    size = jnp.abs(backup.values) + scale + (1 - problem.weights) * jnp.abs(offset)
    # XLA's maximum can skip a NaN on the CPU, so those become infinities first.
    scaled = jnp.where(jnp.isnan(residual), jnp.inf, residual * horizons)
    negated_low, high, rounding_error_bound, resolution = compute_maxima(
        -scaled, scaled, error * horizons, unit * size * horizons
    )
    low = -jnp.where(problem.is_undiscounted, jnp.maximum(high, negated_low), negated_low)
    high = jnp.where(problem.is_undiscounted, -low, high)
    half_span = high / 2 - low / 2
    return Iterate(
        offset=offset,
        remainder=remainder,
        backup=backup.values,
        actions=backup.actions,
        residual=residual,
        low=low,
        high=high,
        rounding_error_bound=rounding_error_bound,
        shift=low / 2 + high / 2,
        half_span=half_span,
        resolution=resolution,
        is_near_rounding=half_span
        <= _NEAR_ROUNDING * jnp.maximum(rounding_error_bound, resolution),
        reward_scale=jnp.zeros_like(low),
    )


def compute_error_bound(problem: Problem, iterate: Iterate) -> tuple[Array, Array]:
    """Return the estimate of a discounted V*, and a bound on its error."""
    modulus, unit = problem.contraction_modulus, get_unit_roundoff(iterate.backup.dtype)
    shift = iterate.offset + iterate.shift
    values = iterate.backup + problem.weights * shift
    size = compute_max_norm(values)
    distance = jnp.maximum(iterate.high - iterate.shift, iterate.shift - iterate.low)
    bound = modulus * distance + iterate.rounding_error_bound
    # A compensated backup rounds twice more when it adds the remainder back.
    bound += 2 * iterate.resolution * (1 - modulus) + unit * (2 * size + 4 * jnp.abs(shift))
    # dV/dγ is at most |V| / (1 - γ).
    complement = 1 - modulus - problem.discount_error
    bound += problem.discount_error * jnp.sign(modulus) * (size + bound) / complement
    return values, jnp.where(complement > 0, bound * (1 + 8 * unit), jnp.inf)


def _bound_residual(iterate: Iterate) -> Array:
    return iterate.high + iterate.rounding_error_bound


def compute_bonus(iterate: Iterate) -> Array:
    """Return a bonus on every reward that is certain to outweigh an undiscounted residual."""
    tiny = float(jnp.finfo(iterate.high.dtype).tiny)
    return 4 * (_bound_residual(iterate) + iterate.resolution) + tiny**0.75


def is_valid_supersolution(iterate: Iterate, upper: Iterate, bonus: Array) -> Array:
    """Return whether `upper` solves the problem with a bonus well enough to bound `iterate`."""
    margin = bonus * (1 - 4 * get_unit_roundoff(bonus.dtype)) - _bound_residual(upper)
    return margin > 2 * (_bound_residual(iterate) + iterate.resolution)


def compute_undiscounted_error_bound(
    iterate: Iterate, upper: Iterate, bonus: Array
) -> tuple[Array, Array]:
    """Return V and a bound on its error, given a solution U of the problem with a bonus.

    If B(U) < U, a policy that may never terminate earns -inf and no other earns more than U. As B
    is convex, the reflection L = 2V - U has a residual of at least 2 r(V) - r(U). If that is
    positive, V's greedy policy terminates and earns at least L. So V* is within |U - V| of V.
    """
    unit, shift = get_unit_roundoff(bonus.dtype), upper.offset - iterate.offset
    distance = compute_max_norm(upper.remainder - iterate.remainder + shift)
    rounding = unit * (2 * jnp.abs(shift) + compute_max_norm(iterate.values))
    bound = (distance + rounding) * (1 + 8 * unit)
    return iterate.values, jnp.where(is_valid_supersolution(iterate, upper, bonus), bound, jnp.inf)


def clip_to_reward_range(problem: Problem, values: Array, bound: Array) -> tuple[Array, Array]:
    """Clip an unconverged estimate to the bounds that V = 0 gives, which only rewards determine."""
    mdp, horizons = problem.mdp, problem.horizons
    rewards = aggregate_actions(mdp, mdp.rewards, problem.temperature)[0]
    low, high = compute_extrema(rewards * horizons)
    clipped = jnp.clip(values, rewards + problem.weights * low, rewards + problem.weights * high)
    clipped = jnp.where(problem.is_undiscounted, values, jnp.clip(clipped, low, high))
    error = bound_backup_error(mdp, 0.0, rewards, problem.temperature)
    error += 2 * get_unit_roundoff(mdp.dtype) * jnp.maximum(-low, high)
    error = 4 * jnp.max(error) * jnp.max(horizons)
    return clipped, jnp.where(jnp.any(clipped != values), jnp.maximum(bound, error), bound)
