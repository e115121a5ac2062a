"""Rounding error counts of a model's arithmetic, on which the certificate depends."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import ArrayLike, Float, Real

from jaxbellman._backend.tracing import get_array_namespace, is_traced

# A NumPy array if it is concrete, which needs no compilation, and otherwise a tracer.
type CheckedArray = Array | np.ndarray

# A stored probability or reward may be the user's number cast to the model's dtype. A flattened
# model does not record whether it is, so the cast is always counted.
CAST_TERMS = 1


class Rounding(NamedTuple):
    """Error counts against the user's model with rows normalized exactly, in unit roundoffs u.

    A number of magnitude `finfo.tiny` or less has an absolute error of `tiny` instead.

    Attributes:
        terms: an expected next value has an error of at most terms × u × max|values|. NaN marks a
            model whose traced input failed its checks.
        reward_terms: a reward r has an error of at most reward_terms × u × (|r| + cancelled).
        cancelled: the largest magnitude that cancelled in any expected reward.
        entry_terms: a stored probability has a relative error of at most entry_terms × u, up to a
            factor that is common to its row.
    """

    terms: Float[Array, ""] | float = 0.0
    reward_terms: Float[Array, ""] | float = 0.0
    cancelled: Float[Array, ""] | float = 0.0
    entry_terms: Float[Array, ""] | float = 0.0

    def __add__(self, other: Rounding) -> Rounding:  # type: ignore[override]
        """The counts of two consecutive sources of error."""
        return Rounding(*(left + right for left, right in zip(self, other, strict=True)))

    def astype(self, dtype: DTypeLike) -> Rounding:
        return Rounding(*(get_array_namespace(count).asarray(count, dtype) for count in self))


def compute_cancellation(
    means: Float[ArrayLike, "*N"], mean_magnitudes: Float[ArrayLike, "*N"]
) -> Float[Array, ""]:
    """The largest magnitude that terms of opposite sign cancelled in any of the finite `means`."""
    xp = get_array_namespace(means, mean_magnitudes)
    finite = xp.isfinite(means)
    excess = xp.where(finite, mean_magnitudes, 0) - xp.where(finite, xp.abs(means), 0)
    return xp.max(excess, initial=0)


def cast_floats(array: Real[ArrayLike, "*N"], dtype: DTypeLike) -> Float[CheckedArray, "*N"]:
    """A copy in `dtype`, in which a concrete number that would underflow is ±`finfo.tiny`.

    XLA flushes subnormal numbers to 0, which would remove a transition or the sign of a reward.
    """
    if is_traced(array):
        return jnp.asarray(array, dtype)
    array = np.asarray(array)
    result = allocate_aligned(array.shape, dtype)
    with np.errstate(all="ignore"):
        np.copyto(result, array, casting="unsafe")
    clamp_underflow(result, array)
    return result


def clamp_underflow(result: Float[np.ndarray, "*N"], source: Real[CheckedArray, "*N"]) -> None:
    """Set entries of `result` to ±`finfo.tiny` where they underflowed from a nonzero `source`."""
    tiny = np.finfo(result.dtype).tiny
    underflowed = (result < tiny) & (result > -tiny)
    if underflowed.any() and (underflowed := underflowed & (source != 0)).any():
        result[underflowed] = np.where(source[underflowed] > 0, tiny, -tiny)


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An uninitialized array on a 64-byte boundary, which the CPU backend adopts without a copy."""
    byte_count = int(np.prod(shape, dtype=np.int64)) * np.dtype(dtype).itemsize
    buffer = np.empty(byte_count + 64, np.uint8)
    offset = -buffer.ctypes.data % 64
    return buffer[offset : offset + byte_count].view(dtype).reshape(shape)
