"""Fixed points of any map, by plain iteration."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jaxtyping import ArrayLike, Bool, Float, Int, PyTree

from jaxbellman._backend.arrays import compute_max_norm, get_default_accuracy, get_unit_roundoff
from jaxbellman._backend.batching import call_with_sequential_vmap
from jaxbellman._backend.meshes import run_per_device
from jaxbellman._backend.programs import TracedFunction, trace_function
from jaxbellman._backend.tracing import is_traced
from jaxbellman.errors import ConvergenceError, ModelError
from jaxbellman.linalg.implicit import attach_implicit_derivative
from jaxbellman.linalg.operator import TransitionOperator
from jaxbellman.linalg.preconditioners.constant_mode import ConstantMode
from jaxbellman.linalg.solve import LinearSystem, Stage, solve_linear
from jaxbellman.solvers.selection import Tuning

_MAX_ITERATIONS = 100_000


class FixedPoint(NamedTuple):
    """The result of `fixed_point`. `residual` is max|f(value) - value|, which bounds no error."""

    value: PyTree[Array]
    residual: Float[Array, ""]
    converged: Bool[Array, ""]
    iterations: Int[Array, ""]


def fixed_point(
    f: Callable[[PyTree[Array]], PyTree[ArrayLike]],
    x0: PyTree[ArrayLike],
    *,
    tol: Float[ArrayLike, ""] | None = None,
    max_iterations: Int[ArrayLike, ""] | None = None,
    strict: bool = True,
) -> FixedPoint:
    """Iterate x <- f(x) on any pytree until the residual max|f(x) - x| is at most `tol`.

    Args:
        f: a map that keeps the shapes of `x0`.
        x0: the first iterate.
        tol: the largest residual allowed. Without it the iteration runs until the residual is a
            rounding of x. At the limit, the residual must be within 1e-8 × max|x| in float64, or
            1e-3 × max|x| in float32, unless x has fallen to a rounding of `x0`.
        max_iterations: the limit, by default 100,000.
        strict: if false, a failure returns the last iterate.

    Returns:
        A `FixedPoint`, whose `value` is differentiable in whatever `f` closes over.

    Raises:
        ConvergenceError: if the residual stays too large. Under a trace the value is NaN instead.

    Example:
        >>> round(float(jb.fixed_point(jnp.cos, 1.0).value), 5)
        0.73909
    """
    start, unravel, flat_map = _flatten_map(f, x0)
    traced_map = trace_function(flat_map, start)
    limit = _MAX_ITERATIONS if max_iterations is None else max_iterations
    x, residual, converged, iterations = _iterate(
        *lax.stop_gradient((traced_map, start, tol)), limit
    )
    if strict and not is_traced(converged) and not converged:
        raise ConvergenceError(
            f"The residual is {residual:.3g} after {iterations} iterations. Raise max_iterations "
            "or tol, check that f is a contraction, or pass strict=False to get the last iterate."
        )
    is_usable = converged | (not strict)
    x = attach_implicit_derivative(_apply_map, _solve_linearised, traced_map, x, is_usable)
    value = unravel(x + jnp.where(is_usable, 0, jnp.nan).astype(x.dtype))
    return FixedPoint(value, residual, converged, iterations)


def iterates(
    f: Callable[[PyTree[Array]], PyTree[ArrayLike]], x0: PyTree[ArrayLike], count: int
) -> PyTree[Array]:
    """Compute x0, f(x0), f(f(x0)), and so on.

    Args:
        f, x0: as for `fixed_point`.
        count: the number of applications of `f`.

    Returns:
        A pytree like `x0`, whose leaves have a new first axis of length `count` + 1.

    Example:
        >>> jb.iterates(lambda x: x / 2, 1.0, 2).tolist()
        [1.0, 0.5, 0.25]
    """
    start, unravel, flat_map = _flatten_map(f, x0)
    _, path = lax.scan(lambda x, _: (flat_map(x), x), start, length=count + 1)
    return jax.vmap(unravel)(path)


def _flatten_map(f: Callable[[Any], Any], x0: Any) -> tuple[Array, Any, Callable[[Array], Array]]:
    """Return `x0` as one vector in the dtypes that f gives, its inverse, and f on such vectors."""

    def to_floating(leaf: ArrayLike) -> Array:
        array = jnp.asarray(leaf)
        return array if jnp.issubdtype(array.dtype, jnp.inexact) else array.astype(float)

    def promote(leaf: Array, image: Array) -> Array:
        with jax.numpy_dtype_promotion("standard"):
            return leaf.astype(jnp.result_type(leaf, image))

    x0 = jax.tree.map(to_floating, x0)
    image = jax.eval_shape(lambda x: f(x), x0)
    shapes = [jax.tree.map(jnp.shape, tree) for tree in (x0, image)]
    if shapes[0] != shapes[1]:
        raise ModelError(f"f must keep the shape of x0, but it maps {shapes[0]} to {shapes[1]}.")
    start, unravel = ravel_pytree(jax.tree.map(promote, x0, image))
    return start, unravel, lambda x: ravel_pytree(f(unravel(x)))[0].astype(start.dtype)


class _State(NamedTuple):
    x: Array
    image: Array
    iterations: Array


@jax.jit
@run_per_device
def _iterate(f: TracedFunction, start: Array, tol: Array | None, limit: Array) -> FixedPoint:
    unit = get_unit_roundoff(start.dtype)
    # A fixed point of 0 has no scale of its own. An iterate below this counts as 0.
    negligible = unit * compute_max_norm(start)

    def compute_residual(state: _State) -> Array:
        is_finite = jnp.isfinite(state.image).all()
        return jnp.where(is_finite, compute_max_norm(state.image - state.x), jnp.inf)

    def is_within(state: _State, accuracy: float) -> Array:
        residual, size = compute_residual(state), compute_max_norm(state.x)
        if tol is not None:
            return residual <= tol.astype(start.dtype)
        return residual <= accuracy * size

    def should_continue(state: _State) -> Array:
        has_budget = state.iterations < limit.astype(jnp.int32)
        return ~is_within(state, 4 * unit) & (compute_residual(state) < jnp.inf) & has_budget

    def step(state: _State) -> _State:
        return _State(state.image, f(state.image), state.iterations + 1)

    state = lax.while_loop(should_continue, step, _State(start, f(start), jnp.int32(0)))
    residual = compute_residual(state)
    converged = is_within(state, get_default_accuracy(start.dtype))
    if tol is None:
        converged |= compute_max_norm(state.x) + residual <= negligible
    return FixedPoint(state.x, residual, converged & (residual < jnp.inf), state.iterations)


def _apply_map(f: TracedFunction, x: Array) -> Array:
    return f(x)


def _solve_linearised(transpose: bool, f: TracedFunction, x: Array, rhs: Array) -> Array:
    def solve(f: TracedFunction, x: Array, rhs: Array) -> Array:
        # Row sums of 1 promise nothing: no mode is deflated, and sweeps get their longest run.
        operator = TransitionOperator.from_matvec(jax.linearize(f, x)[1], jnp.ones_like(rhs))
        stages = [Stage(ConstantMode(), Tuning().krylov_steps)]
        return solve_linear(LinearSystem(operator, stages, transpose), rhs)

    return call_with_sequential_vmap(solve, f, x, rhs)
