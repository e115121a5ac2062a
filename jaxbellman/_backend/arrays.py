"""Array operations in the form that XLA compiles best, and the precision of each dtype."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike


def get_unit_roundoff(dtype: DTypeLike) -> float:
    """Return the largest relative error of one rounding."""
    return float(jnp.finfo(dtype).eps) / 2


def get_default_accuracy(dtype: DTypeLike) -> float:
    """Return the relative error above which a result fails, if no tolerance is given."""
    return 1e-8 if jnp.finfo(dtype).bits == 64 else 1e-3


def take(array: Array, indices: ArrayLike | tuple[ArrayLike, ...]) -> Array:
    """Return `array[indices]` for indices known to be in range, which is three times as fast."""
    return array.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def scatter_add(size: int, indices: Array, terms: Array) -> Array:
    """Sum `terms` into `size` bins, for indices known to be in range."""
    bins = jnp.zeros(size, terms.dtype).at[indices]
    return bins.add(terms, mode="promise_in_bounds", wrap_negative_indices=False)


def select_tree[Tree](condition: Array, on_true: Tree, on_false: Tree) -> Tree:
    """Apply `jnp.where` to each pair of leaves."""
    return jax.tree.map(partial(jnp.where, condition), on_true, on_false)


def compute_maxima(*vectors: Array) -> tuple[Array, ...]:
    """Return each vector's maximum, in one pass. Separate reductions compile to more kernels."""
    lowest = tuple(np.array(-np.inf, vector.dtype) for vector in vectors)
    return lax.reduce(vectors, lowest, lambda a, b: tuple(map(lax.max, a, b, strict=False)), (0,))


def compute_inner_products(*pairs: tuple[Array, Array]) -> tuple[Array, ...]:
    """Return each pair's inner product, in one pass. A single sum would wait for a thread pool."""
    terms = tuple(left * right for left, right in pairs)
    zeros = tuple(np.zeros((), term.dtype) for term in terms)
    return lax.reduce(terms, zeros, lambda a, b: tuple(map(lax.add, a, b, strict=False)), (0,))


def compute_extrema(vector: Array) -> tuple[Array, Array]:
    """Return the minimum and the maximum."""
    negated_minimum, maximum = compute_maxima(-vector, vector)
    return -negated_minimum, maximum


def compute_max_norm(array: Array) -> Array:
    """Return the largest magnitude, as a scale: it has no derivative."""
    flat = lax.stop_gradient(array).ravel()
    return jnp.maximum(*compute_maxima(flat, -flat))


def compute_sums(terms: tuple[Array, ...], axis: int = -1) -> tuple[Array, ...]:
    """Sum each array along `axis`, in one pass that calls no library, so that a kernel can."""
    terms = tuple(jnp.broadcast_arrays(*terms))
    zeros = tuple(np.zeros((), term.dtype) for term in terms)
    axes = (axis % terms[0].ndim,)
    return lax.reduce(terms, zeros, lambda a, b: tuple(map(lax.add, a, b, strict=False)), axes)
