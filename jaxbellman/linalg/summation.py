"""Sums whose rounding error does not grow with their length (Rump, Ogita and Oishi, 2008)."""

import jax.numpy as jnp
from jax import Array, lax


def get_quantum(magnitude: Array) -> Array:
    """Return a power of two whose multiples add exactly, for sums within 2 × `magnitude`.

    It is at most 4 u × `magnitude`, for the unit roundoff u, unless that underflows.
    """
    precision = jnp.finfo(magnitude.dtype)
    exponent = jnp.frexp(lax.stop_gradient(magnitude))[1] - precision.nmant
    # A power function need not be exact, so the exponent is written into the bits.
    integer = jnp.dtype(f"int{precision.bits}")
    biased = jnp.maximum(exponent + 1 - precision.minexp, 2).astype(integer)
    return lax.bitcast_convert_type(biased << precision.nmant, magnitude.dtype)


def split_terms(terms: Array, quantum: Array) -> tuple[Array, Array]:
    """Split exactly into multiples of `quantum`, and remainders of at most half of it.

    Sum each part in any order, then add the two sums. For n terms the error is one rounding of the
    result, plus at most n² u × `quantum` / 2.
    """
    multiples = lax.stop_gradient(jnp.round(terms / quantum) * quantum)
    return multiples, terms - multiples


def sum_accurately(terms: Array, axis: int = -1) -> Array:
    """Sum n terms to within one rounding of the result, plus 2 (n u)² × Σ|terms|."""
    quantum = get_quantum(jnp.sum(jnp.abs(terms), axis, keepdims=True))
    multiples, remainders = split_terms(terms, quantum)
    return jnp.sum(multiples, axis) + jnp.sum(remainders, axis)
