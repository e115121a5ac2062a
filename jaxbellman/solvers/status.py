"""Whether a result is accurate enough, and the error that reports one that is not."""

from enum import IntEnum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxbellman._backend.arrays import get_default_accuracy
from jaxbellman.errors import ConvergenceError, ModelError


class Status(IntEnum):
    """Why a solver stopped. A result holds the integer, and `Status(int(status))` names it."""

    CONVERGED = 0
    ITERATION_LIMIT = 1
    LOW_PRECISION = 2
    INVALID_INPUT = 3
    INFINITE_VALUE = 4
    NEEDS_GRAPH_ANALYSIS = 5


def compute_status(
    scale: Array,
    error_bound: Array,
    reason: ArrayLike,
    tol: ArrayLike | None,
    strict: bool,
    is_valid: ArrayLike = True,
) -> tuple[Array, Array]:
    """Return the status of a result, and whether its values may be returned.

    Args:
        scale: the magnitude to which the default accuracy refers. It is not finite on overflow.
        reason: the status if `error_bound` is too large.
        tol: the largest bound allowed. None or a negative number selects the default accuracy.
    """
    # Where all is 0, only the allowance for underflow remains in the bound.
    underflow = float(jnp.finfo(scale.dtype).tiny) ** 0.5
    target = jnp.where(scale == 0, underflow, get_default_accuracy(scale.dtype) * scale)
    if tol is not None:
        tol = jnp.asarray(tol).astype(scale.dtype)
        target = jnp.where(tol < 0, target, tol)
    is_finite = jnp.isfinite(scale)
    status = jnp.where(is_finite, jnp.asarray(reason, jnp.int32), Status.INFINITE_VALUE.value)
    is_accurate = (error_bound <= target) & jnp.isfinite(error_bound) & is_finite
    status = jnp.where(is_accurate, Status.CONVERGED.value, status)
    status = jnp.where(is_valid, status, Status.INVALID_INPUT.value)
    return status, (is_accurate if strict else is_finite) & is_valid


def raise_on_failure(result: Any, strict: bool) -> None:
    """Outside a trace, raise the error that the `status` of any solver's result stands for."""
    if isinstance(result.status, jax.core.Tracer):
        return
    status = int(np.asarray(result.status))
    if status == Status.INVALID_INPUT:
        raise ModelError(
            "The model or an argument is invalid, and was built from traced values. Build it "
            "outside jit, vmap and grad to see which entry is invalid."
        )
    if status == Status.CONVERGED or not strict:
        return
    bound, dtype = float(np.max(result.error_bound)), result.error_bound.dtype
    prefix = "Use float64 (jax_enable_x64), or" if dtype == np.float32 else "You can"
    if status == Status.INFINITE_VALUE:
        raise ModelError(f"The values overflow {dtype}. {prefix} scale the rewards down.")
    advice: dict[int, str] = {
        Status.ITERATION_LIMIT: "It reached the iteration limit. Raise max_iterations",
        Status.LOW_PRECISION: f"Rounding in {dtype} allows no smaller bound. {prefix} raise tol",
        Status.NEEDS_GRAPH_ANALYSIS: "Without discounting, the process may never terminate, or "
        f"take too long for {dtype}. {prefix} lower the discount",
    }
    raise ConvergenceError(
        f"The solver stopped with an error bound of {bound:.3g}. {advice[status]}, "
        "or pass strict=False to get the last iterate."
    )
