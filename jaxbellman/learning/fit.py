"""The compiled fit: each round computes the information, then descends in whitened coordinates."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple, NoReturn

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jaxtyping import ArrayLike, Bool, Float, Int, PyTree

from jaxbellman._backend.meshes import run_per_device
from jaxbellman._backend.platform import matmul
from jaxbellman.learning.descent import DescentState, descend
from jaxbellman.learning.information import (
    Information,
    compute_covariance,
    compute_information,
    is_saddle,
)
from jaxbellman.learning.likelihood import CenteredValues, Likelihood, ModelFamily, Point
from jaxbellman.learning.result import Estimate
from jaxbellman.solvers.status import Status

# Rounding may relax the default tolerance, but not beyond a tenth of a standard error, nor beyond
# a change in the parameters' fourth digit or, for parameters near 0, in a log-probability's fifth.
_MAX_DEFAULT_TOL = 0.1
_MAX_RELATIVE_ERROR = 1e-4
_MAX_ABSOLUTE_ERROR = 2e-5


class _FitState(NamedTuple):
    """The state after a round.

    Attributes:
        information, initial_loss: computed at the start of the round.
        tolerance_ratio: the distance from the optimum over its tolerance, also at the start.
    """

    point: Point
    information: Information | None
    optimizer_state: optax.OptState
    squared_decrement: Float[Array, ""]
    initial_loss: Float[Array, ""]
    tolerance_ratio: Float[Array, ""]
    iterations: Int[Array, ""]
    is_first_round: Bool[Array, ""]
    should_continue: Bool[Array, ""]


@partial(jax.jit, static_argnames=("optimizer", "standard_errors", "unit_roundoff"))
@run_per_device
def maximize_likelihood(
    family: ModelFamily,
    params: PyTree,
    counts: Float[Array, "S A"],
    tol: ArrayLike | None,
    max_iterations: ArrayLike,
    is_valid: ArrayLike,
    *,
    optimizer: optax.GradientTransformation | None,
    standard_errors: bool,
    unit_roundoff: float,
) -> Estimate:
    """Return the last iterate and its status. `is_valid` is false if traced input was invalid."""
    chex.assert_rank(counts, 2)
    x, unravel = ravel_pytree(params)
    frequencies, total = (part.astype(x.dtype) for part in (counts / counts.sum(), counts.sum()))
    likelihood = Likelihood(family, unravel, frequencies, total, unit_roundoff)
    zero, infinity = jnp.zeros((), x.dtype), jnp.array(jnp.inf, x.dtype)
    warm_start = CenteredValues(zero, jnp.zeros_like(x), jnp.zeros(len(counts), x.dtype))
    initial = _FitState(
        point=Point(x, infinity, x, warm_start, infinity),
        information=Information.create_zeros(x) if standard_errors else None,
        optimizer_state=None if optimizer is None else optimizer.init(params),
        squared_decrement=infinity if optimizer is None else zero,
        initial_loss=infinity,
        tolerance_ratio=infinity,
        iterations=jnp.int32(0),
        is_first_round=jnp.array(True),
        should_continue=jnp.array(True),
    )
    max_iterations = jnp.where(is_valid, max_iterations, 0).astype(jnp.int32)
    tol = None if tol is None else jnp.asarray(tol, x.dtype)
    run_round = partial(_run_round, likelihood, optimizer, tol, max_iterations)
    state = lax.while_loop(lambda state: state.should_continue, run_round, initial)
    point, information = _forbid_derivatives(state.point), state.information

    converged = state.tolerance_ratio <= 1
    hit_limit = ~converged & (state.iterations >= max_iterations)
    if information is not None:
        converged &= ~is_saddle(information)
    status = jnp.select(
        [~(jnp.isfinite(point.loss) & is_valid), converged, hit_limit],
        [Status.INVALID_INPUT.value, Status.CONVERGED.value, Status.ITERATION_LIMIT.value],
        Status.LOW_PRECISION.value,
    ).astype(jnp.int32)
    values = point.values.offset + point.values.relative
    result = Estimate(unravel(point.x), -total * point.loss, values, status, state.iterations)
    if information is None:
        return result
    covariance = compute_covariance(likelihood, information, information.hessian)
    score_covariance = compute_covariance(likelihood, information, information.score_products)
    identified = unravel(information.identified.astype(x.dtype))
    return replace(
        result,
        identified=jax.tree.map(lambda flags: flags > 0, identified),
        standard_errors=unravel(jnp.sqrt(jnp.diag(covariance))),
        score_standard_errors=unravel(jnp.sqrt(jnp.diag(score_covariance))),
        covariance=covariance,
    )


def _run_round(
    likelihood: Likelihood,
    optimizer: optax.GradientTransformation | None,
    tol: Array | None,
    max_iterations: Array,
    state: _FitState,
) -> _FitState:
    """Run one round. The last takes no step, so its information is that of the estimates."""
    x, warm_start = state.point.x, state.point.values
    step_limit = max_iterations - state.iterations
    if state.information is None:
        point, information = likelihood.evaluate(x, warm_start)[0], None
        parameter_size = jnp.zeros_like(point.loss)
    else:
        point, information = compute_information(likelihood, x, warm_start)
        parameter_size = jnp.sqrt(jnp.abs(matmul(x, matmul(information.score_products, x))))
        # Rounds of this length keep the cost of the information below that of the steps.
        step_limit = jnp.minimum(step_limit, max(10, x.size))

    def precondition(z: Array) -> Array:
        return z if information is None else matmul(information.basis, z)

    def compute_tolerance_ratio(point: Point, squared_decrement: Array) -> Array:
        # In whitened coordinates the gradient is the distance to the optimum, and 1 / √N is a
        # standard error. Without whitening, L-BFGS's curvature estimate detects a flat valley.
        distance = jnp.linalg.norm(jax.vjp(precondition, x)[1](point.gradient)[0])
        if information is None:
            distance = jnp.maximum(distance, jnp.sqrt(squared_decrement))
        root_count = jnp.sqrt(jnp.maximum(likelihood.total_weight, 1))
        max_error = jnp.maximum(_MAX_RELATIVE_ERROR * parameter_size, _MAX_ABSOLUTE_ERROR)
        attainable = root_count * jnp.minimum(point.rounding_error, max_error)
        default_tol = jnp.clip(attainable, likelihood.unit_roundoff**0.4, _MAX_DEFAULT_TOL)
        return root_count * distance / (default_tol if tol is None else tol)

    ratio = compute_tolerance_ratio(point, state.squared_decrement)
    # Only L-BFGS must make progress in every round: with momentum, the loss may rise for a while.
    if optimizer is None:
        loss_decreased = point.loss < state.initial_loss - point.rounding_error
        step_limit = jnp.where(
            loss_decreased | (ratio < 0.9 * state.tolerance_ratio), step_limit, 0
        )

    def should_continue(descent: DescentState) -> Array:
        ratio = compute_tolerance_ratio(descent.point, descent.squared_decrement)
        return (descent.step_count < step_limit) & (ratio > 1)

    descent = descend(
        likelihood,
        optimizer,
        state.optimizer_state,
        point,
        state.squared_decrement,
        precondition,
        should_continue,
    )
    # The first round starts with an offset of 0, so its loss and its gradient are imprecise.
    return _FitState(
        point=descent.point,
        information=information,
        optimizer_state=None if optimizer is None else descent.optimizer_state,
        squared_decrement=descent.squared_decrement,
        initial_loss=jnp.where(state.is_first_round, jnp.inf, point.loss),
        tolerance_ratio=ratio,
        iterations=state.iterations + descent.step_count,
        is_first_round=jnp.array(False),
        should_continue=(descent.step_count > 0)
        | (state.is_first_round & jnp.isfinite(point.loss)),
    )


@jax.custom_jvp
def _forbid_derivatives(point: Point) -> Point:
    """The derivative of the optimiser's path is not the derivative of the estimates."""
    return point


@_forbid_derivatives.defjvp
def _raise_on_derivative(primals: tuple[Point], tangents: tuple[Point]) -> NoReturn:
    raise NotImplementedError("estimate has no derivative. Apply lax.stop_gradient to its inputs.")
