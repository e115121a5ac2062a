"""Optimiser steps with a line search, in which each solve starts from the previous values."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Bool, Float, Int, PyTree

from jaxbellman.learning.likelihood import Likelihood, Point

_MAX_TRIALS = 40
_SUFFICIENT_DECREASE = 1e-4
_CURVATURE = 0.9


class DescentState(NamedTuple):
    """The state of `descend`.

    Attributes:
        position: `point.x` in the optimiser's coordinates.
        squared_decrement: L-BFGS's latest estimate of gᵀH⁻¹g, twice the loss left to gain.
        can_continue: whether the last line search succeeded.
    """

    point: Point
    position: PyTree
    optimizer_state: optax.OptState
    squared_decrement: Float[Array, ""]
    step_count: Int[Array, ""]
    can_continue: Bool[Array, ""]


class _LineSearchState(NamedTuple):
    """`point` is at the step size `lower`, which is acceptable. `upper` is too large."""

    point: Point
    lower: Float[Array, ""]
    upper: Float[Array, ""]
    trial_count: Int[Array, ""]
    succeeded: Bool[Array, ""]


def descend(
    likelihood: Likelihood,
    optimizer: optax.GradientTransformation | None,
    optimizer_state: optax.OptState,
    start: Point,
    squared_decrement: Array,
    precondition: Callable[[Array], Array],
    should_continue: Callable[[DescentState], Array],
) -> DescentState:
    """Take steps from `start` while `should_continue` holds.

    A user's `optimizer` resumes from `optimizer_state` and sees the user's own pytree. Without one,
    L-BFGS restarts in coordinates z, where x = start.x + precondition(z).
    """
    is_lbfgs = optimizer is None
    if optimizer is None:
        optimizer, position = optax.lbfgs(linesearch=None), jnp.zeros_like(start.x)
        optimizer_state = jax.tree.map(partial(_cast_like, start.x), optimizer.init(position))
    else:
        position = likelihood.unravel(start.x)
    update = optax.with_extra_args_support(optimizer).update

    def compute_x(position: PyTree) -> Array:
        return start.x + precondition(position) if is_lbfgs else ravel_pytree(position)[0]

    def take_step(state: DescentState) -> DescentState:
        point = state.point
        (gradient,) = jax.vjp(compute_x, state.position)[1](point.gradient)
        with jax.numpy_dtype_promotion("standard"):  # Optax mixes step counts with floats.
            updates, optimizer_state = update(
                gradient,
                state.optimizer_state,
                state.position,
                value=point.loss,
                grad=gradient,
                value_fn=lambda z: likelihood.compute_loss(compute_x(z), point.values)[0],
            )
        updates = jax.tree.map(_cast_like, state.position, updates)
        direction = jax.jvp(compute_x, (state.position,), (updates,))[1]
        slope = jnp.sum(point.gradient * direction)
        search = _search_line(likelihood, point, direction, slope, is_lbfgs)
        # The first two directions of L-BFGS hold little curvature information.
        has_curvature = (state.step_count >= 2) | (slope == 0)
        return DescentState(
            search.point,
            optax.apply_updates(state.position, optax.tree.scale(search.lower, updates)),
            optimizer_state,
            jnp.where(has_curvature & is_lbfgs, jnp.abs(slope), state.squared_decrement),
            jnp.where(search.lower > 0, state.step_count + 1, state.step_count),
            search.succeeded,
        )

    initial = DescentState(
        start, position, optimizer_state, squared_decrement, jnp.int32(0), jnp.isfinite(start.loss)
    )
    return lax.while_loop(lambda s: s.can_continue & should_continue(s), take_step, initial)


def _search_line(
    likelihood: Likelihood, start: Point, direction: Array, slope: Array, require_wolfe: bool
) -> _LineSearchState:
    """Bracket a step size whose solve succeeds and that, optionally, meets the Wolfe conditions.

    Optax's line searches cannot return the solved values, and would cost a second solve per step.
    """

    def try_step(search: _LineSearchState) -> _LineSearchState:
        lower, upper = search.lower, search.upper
        interior = jnp.where(lower > 0, (lower + upper) / 2, upper / 4)
        step_size = jnp.where(upper < jnp.inf, interior, jnp.maximum(4 * lower, 1))
        trial = likelihood.evaluate(start.x + step_size * direction, search.point.values)[0]
        is_acceptable = succeeded = jnp.isfinite(trial.loss)
        if require_wolfe:
            trial_slope = jnp.sum(trial.gradient * direction)
            excess = trial.loss - (start.loss + _SUFFICIENT_DECREASE * step_size * slope)
            # Where rounding hides the change in the loss, the slope detects an overshoot.
            is_acceptable = (excess <= -start.rounding_error) | (
                (excess <= start.rounding_error) & (trial_slope <= -_CURVATURE * slope)
            )
            succeeded = is_acceptable & (trial_slope >= _CURVATURE * slope)
        point, lower, upper = jax.tree.map(
            partial(jnp.where, is_acceptable),
            (trial, step_size, upper),
            (search.point, lower, step_size),
        )
        return _LineSearchState(point, lower, upper, search.trial_count + 1, succeeded)

    def should_continue(search: _LineSearchState) -> Array:
        is_descent = (slope < 0) | (not require_wolfe)
        return ~search.succeeded & (search.trial_count < _MAX_TRIALS) & is_descent

    zero = jnp.zeros_like(slope)
    initial = _LineSearchState(start, zero, zero + jnp.inf, jnp.int32(0), jnp.array(False))
    return lax.while_loop(should_continue, try_step, initial)


def _cast_like(example: Array, array: Array) -> Array:
    return array.astype(example.dtype) if jnp.issubdtype(array.dtype, jnp.floating) else array
