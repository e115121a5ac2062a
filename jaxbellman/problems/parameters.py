"""Validation of the parameters of the ready-made models."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, Real

from jaxbellman._backend.tracing import get_array_namespace
from jaxbellman.errors import ModelError
from jaxbellman.models.validation import as_array

type Scalar = Real[ArrayLike, ""]


def check_count(count: int, parameter: str, minimum: int, maximum: float = np.inf) -> None:
    if not isinstance(count, int | np.integer) or not minimum <= count <= maximum:
        bounds = f"from {minimum} to {maximum}" if maximum < np.inf else f"of at least {minimum}"
        raise ModelError(f"{parameter} is {count!r}. It must be an integer {bounds}.")


def stack_scalars(**scalars: Scalar) -> Any:
    """Return the scalars as one vector, which is a NumPy array unless one of them is traced."""
    arrays = [as_array(scalar, parameter) for parameter, scalar in scalars.items()]
    for parameter, array in zip(scalars, arrays, strict=True):
        if array.ndim:
            raise ModelError(f"{parameter} must be a scalar, not of shape {array.shape}.")
    return get_array_namespace(arrays).asarray(list(scalars.values()))


def with_standard_promotion[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Let `function` mix the caller's traced numbers, of any dtype, with NumPy constants."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        with jax.numpy_dtype_promotion("standard"):
            return function(*args, **kwargs)

    return call
