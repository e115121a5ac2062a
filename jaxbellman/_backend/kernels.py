"""Serial loops that XLA compiles to one native CPU function."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxbellman._backend.platform import matmul

# XLA passes a reduction of 4096 entries to a library, which a kernel cannot call.
MAX_KERNEL_REDUCTION = 1000
MAX_KERNEL_COLUMNS = 100
_SIMD_WIDTH = 4
# XLA does not document the attributes of a kernel, and JAX 0.11.2 aborts on them.
_TESTED_RELEASES = {(0, 12)}


def run_as_kernel[Result](loop: Callable[..., Result], *arguments: Any) -> Result:
    """Run a loop of small steps as one native CPU function, on JAX releases known to allow it.

    XLA otherwise dispatches each operation of each step, at up to 500 times the cost. The loop
    must contain no scatter, sort, LAPACK call or reduction above `MAX_KERNEL_REDUCTION` entries.
    """
    result = jax.jit(loop)(*arguments)
    if jax.__version_info__[:2] not in _TESTED_RELEASES:
        return result
    return set_xla_metadata(result, xla_cpu_small_call="true", inlineable="false")


def read_entry(array: Array, index: Array | int) -> Array:
    """Return `array[index]` inside a kernel."""
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def write_entry(array: Array, index: Array | int, entry: Array) -> Array:
    """Return `array.at[index].set(entry)` inside a kernel, where a scatter is not allowed."""
    return lax.dynamic_update_index_in_dim(array, entry, index, 0, allow_negative_indices=False)


def matvec(matrix: Array, vector: Array) -> Array:
    """Return `matrix @ vector`. A small product is unrolled, so that a kernel can vectorise it."""
    row_count, column_count = matrix.shape
    if row_count > MAX_KERNEL_REDUCTION or column_count > MAX_KERNEL_COLUMNS:
        return matmul(matrix, vector)
    split = column_count - column_count % _SIMD_WIDTH
    blocks = [
        matrix[:, k : k + _SIMD_WIDTH] * vector[None, k : k + _SIMD_WIDTH]
        for k in range(0, split, _SIMD_WIDTH)
    ]
    terms = [matrix[:, k] * vector[k] for k in range(split, column_count)]
    if blocks:
        terms.append(jnp.sum(sum(blocks[1:], blocks[0]), axis=1))
    return sum(terms[1:], terms[0])
