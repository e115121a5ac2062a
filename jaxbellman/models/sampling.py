"""Sampling from a discrete distribution, with the correct frequency for very small probabilities.

A floating-point distribution function absorbs probabilities below the unit roundoff, and a float32
uniform number has only 2²³ values. So probabilities are scaled and rounded up to integer weights,
whose cumulative sums are exact, and rejection sampling removes the excess of the rounding.
"""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, PRNGKeyArray, UInt32

# (state, action, key) -> (successor, reward of the sampled outcome)
type Sampler = Callable[
    [Int[Array, ""], Int[Array, ""], PRNGKeyArray], tuple[Int[Array, ""], Float[Array, ""]]
]

# The weights of a row sum to less than 2³², with a margin for the rounding of its total.
_WEIGHT_FRACTION = 1 - 2.0**-8


def sample_index(probabilities: Float[Array, " N"], key: PRNGKeyArray) -> Int[Array, ""]:
    """An index drawn in proportion to `probabilities`. An entry of 0 is never drawn."""
    chex.assert_rank(probabilities, 1)
    probabilities, size = lax.stop_gradient(probabilities), probabilities.size
    weights = compute_weights(probabilities / jnp.sum(probabilities), size)
    cumulative = accumulate_weights(weights)
    method = "compare_all" if size <= 64 else "scan"

    def propose(level: UInt32[Array, ""]) -> tuple[Array, Array]:
        index = jnp.searchsorted(cumulative, level, side="right", method=method)
        index = jnp.minimum(index, size - 1)
        return index, weights[index]

    return sample_by_rejection(propose, cumulative[-1], key)


def compute_weights(probabilities: Float[Array, " N"], max_row_length: int) -> Float[Array, " N"]:
    """Probabilities scaled so that the ceilings of a row sum to less than 2³²."""
    return probabilities * ((2.0**32 - max_row_length) * _WEIGHT_FRACTION)


def accumulate_weights(weights: Float[Array, " N"]) -> UInt32[Array, " N"]:
    """Cumulative sums of the ceilings, modulo 2³², so differences within a row are exact."""
    return jnp.cumsum(jnp.ceil(weights).astype(jnp.uint32), dtype=jnp.uint32)


def sample_by_rejection(
    propose: Callable[[UInt32[Array, ""]], tuple[Int[Array, ""], Float[Array, ""]]],
    total: UInt32[Array, ""],
    key: PRNGKeyArray,
) -> Int[Array, ""]:
    """Accept a proposed index with probability weight / ceil(weight), or else take a second one.

    Among N entries a rejection has probability below N × 2⁻³², so accepting the second proposal
    untested adds at most N × 2⁻⁶⁴ to the probability of an entry.

    Args:
        propose: maps a level to the index whose cumulative weight first exceeds it, and its weight.
        total: the sum of the ceilings of the weights.
        key: a random key.
    """
    # Three 64-bit fractions: one for each level, and one for the test.
    high, low = jax.random.bits(key, (2, 3), jnp.uint32)
    totals = jnp.broadcast_to(total, (2,))
    product = high[:2] * totals
    carry = product + lax.mulhi(low[:2], totals) < product
    indices, weights = jax.vmap(propose)(lax.mulhi(high[:2], totals) + carry.astype(jnp.uint32))
    uniform = (high[2].astype(weights.dtype) + low[2].astype(weights.dtype) * 2.0**-32) * 2.0**-32
    is_accepted = uniform * jnp.ceil(weights[0]) <= weights[0]
    return jnp.where(is_accepted, indices[0], indices[1]).astype(jnp.int32)
