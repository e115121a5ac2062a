"""Accuracy at each state on that state's own scale.

The error bound is one number, so it follows the largest value. An avoidable penalty of -1e9 would
leave every other state unresolved. Once the bound can fall no further, the loop therefore goes on
with the part of the residual that is significant where it stands.
"""

from math import log

import jax.numpy as jnp

from jaxbellman._backend.arrays import compute_maxima, get_default_accuracy, get_unit_roundoff
from jaxbellman.solvers.problem import Iterate, Problem

# A value below this fraction of the smallest reward counts as 0, or zeros would never converge.
_NEGLIGIBLE_VALUE = 1e-4
# The margin between the default accuracy and the local target.
_SAFETY_FACTOR = 16
# The reciprocal of the episode length that is assumed at discount 1.
_UNDISCOUNTED_COMPLEMENT = 2.0**-10


def remove_insignificant_residuals(
    problem: Problem, iterate: Iterate, reads_transitions: bool
) -> Iterate:
    """Return the iterate with each residual that is negligible at its own state set to 0.

    The certified fields `low`, `high` and `rounding_error_bound` are unchanged. Without
    `reads_transitions`, the rounding that cancelling next values cause counts as significant.
    """
    mdp, unit = problem.mdp, get_unit_roundoff(problem.mdp.dtype)
    chain, rounding = mdp.restrict(iterate.actions), mdp.rounding
    rewards, magnitudes = jnp.abs(chain.rewards[:, 0]), jnp.abs(iterate.remainder)
    if problem.temperature is not None:
        rewards += problem.temperature * log(mdp.num_actions) * mdp.nonterminal_mask
    # A midpoint would spread the rounding of the largest value over all states.
    shift, complement = jnp.clip(0, iterate.low, iterate.high), 1 - problem.weights
    residual = iterate.residual - complement * shift

    expected = chain.compute_expected_values(magnitudes)[:, 0] if reads_transitions else magnitudes
    noise = (
        rewards
        + magnitudes
        + problem.weights * expected
        + complement * jnp.abs(iterate.offset + shift)
    )
    negated_least_reward, largest_reward, negated_least_total = compute_maxima(
        jnp.where(rewards > 0, -rewards, -jnp.inf),
        rewards,
        -(rewards + rounding.cancelled * mdp.nonterminal_mask) * problem.horizons,
    )
    value_scale = jnp.abs(iterate.values + shift) - _NEGLIGIBLE_VALUE * negated_least_reward
    accuracy = jnp.where(problem.is_undiscounted, _UNDISCOUNTED_COMPLEMENT, complement)
    accuracy *= get_default_accuracy(mdp.dtype) / _SAFETY_FACTOR
    noise = 4 * unit * noise + jnp.finfo(mdp.dtype).tiny
    tolerance = jnp.maximum(noise, accuracy * value_scale)
    residual = jnp.where(jnp.abs(residual) > tolerance, residual, 0)
    size = jnp.abs(residual)
    half_span, excess, noise_ratio = compute_maxima(
        size * problem.horizons / 2, size / tolerance, size / noise
    )
    return iterate._replace(
        residual=residual + complement * shift,
        shift=shift,
        half_span=half_span,
        resolution=jnp.where(excess > 0, half_span / excess, iterate.resolution),
        is_near_rounding=noise_ratio <= 16 + rounding.terms,
        # Were all rewards positive, max|V| would be at least about this.
        reward_scale=largest_reward + rounding.cancelled - negated_least_total,
    )
