"""The one derivative rule: the implicit function theorem at a fixed point x = f(parameters, x)."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

type FixedPointMap = Callable[[Any, Array], Array]
type LinearSolver = Callable[[bool, Any, Array, Array], Array]


def attach_implicit_derivative(
    f: FixedPointMap, solver: LinearSolver, parameters: Any, x: Array, is_valid: Array
) -> Array:
    """Give a fixed point `x`, found by any means, its derivatives of every order and mode.

    `solver(transpose, parameters, x, rhs)` solves (I - ∂f/∂x) y = rhs, or gives NaN. Neither
    function may close over traced values. Where `is_valid` is false the derivatives are NaN.
    """
    return _identity(f, solver, parameters, lax.stop_gradient(x), is_valid)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _identity(
    f: FixedPointMap, solver: LinearSolver, parameters: Any, x: Array, is_valid: Array
) -> Array:
    return x


@partial(_identity.defjvp, symbolic_zeros=True)
def _compute_tangent(
    f: FixedPointMap, solver: LinearSolver, primals: Any, tangents: Any
) -> tuple[Array, Array]:
    parameters, _, is_valid = primals
    x = _identity(f, solver, *primals)
    tree: Any
    leaves, tree = jax.tree.flatten(parameters)
    # Only perturbed leaves get a tangent: zeros for the others would be as large as the model.
    perturbed = {
        i: tangent
        for i, tangent in enumerate(tree.flatten_up_to(tangents[0]))
        if not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0
    }
    constants = lax.stop_gradient((parameters, x))

    def apply_to_leaves(changed: dict[int, Array]) -> Array:
        return f(jax.tree.unflatten(tree, [changed.get(i, y) for i, y in enumerate(leaves)]), x)

    def apply_matrix(y: Array) -> Array:
        return y - jax.jvp(partial(f, parameters), (x,), (y,))[1]

    def solve(transpose: bool, _: Any, rhs: Array) -> Array:
        y = solver(transpose, *constants, jnp.where(is_valid, rhs, 0))
        # A failed member that the loss does not use must not make the others' gradient NaN.
        return jnp.where(is_valid | (transpose & jnp.all(rhs == 0)), y, jnp.nan)

    rhs = jax.jvp(apply_to_leaves, ({i: leaves[i] for i in perturbed},), (perturbed,))[1]
    return x, lax.custom_linear_solve(
        apply_matrix, rhs, partial(solve, False), partial(solve, True)
    )
