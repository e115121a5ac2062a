"""Derivatives for results that have a formula, and so need no linear solve."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


@jax.custom_jvp
def attach_derivative(formula: Array, value: Array) -> Array:
    """Return `value` with the derivatives of `formula`, which is compiled only if they are used."""
    return value


@attach_derivative.defjvp
def _get_formula_tangent(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return attach_derivative(*primals), tangents[0]


def substitute_unless(is_usable: Array, x: Array, substitute: float = 0.0) -> Array:
    """Return `x`, or else a finite number through which a failure's NaN derivatives still pass.

    A failed member that continued with NaN would make the gradient of its whole batch NaN.
    """
    return attach_derivative(x, jnp.where(is_usable, x, substitute))


@jax.custom_jvp
def set_nan_unless(is_usable: Array, x: Array) -> Array:
    """Return `x`, or else NaN in its derivatives too. A batch's other members are unaffected."""
    return jnp.where(is_usable, x, jnp.nan)


@set_nan_unless.defjvp
def _compute_nan_tangent(primals: Any, tangents: Any) -> tuple[Array, Array]:
    is_usable = primals[0]
    # Solving with the identity matrix is the way to give a linear map its own transpose.
    tangent = lax.custom_linear_solve(
        lambda y: y,
        tangents[1],
        lambda _, rhs: jnp.where(is_usable, rhs, jnp.nan),
        lambda _, rhs: jnp.where(is_usable | jnp.all(rhs == 0), rhs, jnp.nan),
    )
    return set_nan_unless(*primals), tangent
