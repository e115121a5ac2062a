"""The likelihood of observed choices under the logit policy, as a function of flat parameters."""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import ArrayLike, Float, PyTree

from jaxbellman._backend.arrays import compute_max_norm
from jaxbellman.models.arguments import check_model
from jaxbellman.models.base import MDP
from jaxbellman.operators import log_action_probabilities
from jaxbellman.solvers.infinite import solve
from jaxbellman.solvers.status import Status

type Coefficient = ArrayLike | Callable[[PyTree], ArrayLike]


class ModelFamily(NamedTuple):
    """A model, a discount and a temperature as functions of the parameters, or as constants."""

    build: Callable[[PyTree], MDP]
    discount: Coefficient
    temperature: Coefficient

    def instantiate(self, params: PyTree) -> tuple[MDP, ArrayLike, ArrayLike]:
        """Return the validated model, the discount and the temperature at `params`."""
        discount, temperature = (
            part(params) if callable(part) else part for part in (self.discount, self.temperature)
        )
        return check_model(self.build(params)), discount, temperature


class CenteredValues(NamedTuple):
    """Soft values V = offset + relative, where `offset` is their mean over the observations.

    `offset_gradient` is the offset's gradient in the parameters. Any vector is valid here, but the
    true gradient minimises rounding errors.
    """

    offset: Float[Array, ""]
    offset_gradient: Float[Array, " P"]
    relative: Float[Array, " S"]


class Prediction(NamedTuple):
    """The solution at one parameter vector.

    Attributes:
        log_policy: the log-probabilities of the actions.
        scaled_values: the values as they were solved for, divided by the temperature. Rounding
            errors in `log_policy` are proportional to them.
        values: the warm start for the next solve.
    """

    log_policy: Float[Array, "S A"]
    scaled_values: Float[Array, " S"]
    values: CenteredValues


class Point(NamedTuple):
    """Flat parameters `x` with their loss, which is NaN if the solve failed.

    `rounding_error` estimates the error of a log-probability, and so of the loss.
    """

    x: Float[Array, " P"]
    loss: Float[Array, ""]
    gradient: Float[Array, " P"]
    values: CenteredValues
    rounding_error: Float[Array, ""]


class Likelihood(NamedTuple):
    """`frequencies` holds the weight of each (state, action) pair, divided by `total_weight`."""

    family: ModelFamily
    unravel: Callable[[Array], PyTree]
    frequencies: Float[Array, "S A"]
    total_weight: Float[Array, ""]
    unit_roundoff: float

    def compute_loss(self, x: Array, warm_start: CenteredValues) -> tuple[Array, Prediction]:
        """Return the mean negative log-likelihood at `x`, and the prediction that gives it."""
        prediction = self._predict(x, warm_start)
        chex.assert_equal_shape([prediction.log_policy, self.frequencies])
        observed = jnp.where(self.frequencies > 0, prediction.log_policy, 0)
        return -jnp.sum(self.frequencies * observed), prediction

    def evaluate(
        self, x: Array, warm_start: CenteredValues, *, update_offset_gradient: bool = True
    ) -> tuple[Point, Prediction]:
        """Compute the loss and its gradient at `x`."""

        def compute_outputs(x: Array) -> tuple[Array, Prediction]:
            loss, prediction = self.compute_loss(x, warm_start)
            return jnp.stack([loss, prediction.values.offset]), prediction

        outputs, pullback, prediction = jax.vjp(compute_outputs, x, has_aux=True)
        loss = outputs[0]
        values, cotangents = prediction.values, jnp.eye(2, dtype=x.dtype)
        # The second gradient costs a linear solve, and float64 has digits to spare.
        if update_offset_gradient and self.unit_roundoff > np.finfo(np.float64).eps:
            gradient, offset_gradient = lax.map(pullback, cotangents)[0]
            offset_gradient = jnp.where(jnp.isfinite(offset_gradient), offset_gradient, 0)
            values = values._replace(offset_gradient=offset_gradient)
        else:
            (gradient,) = pullback(cotangents[0])
        loss = jnp.where(jnp.isfinite(loss) & jnp.isfinite(gradient).all(), loss, jnp.nan)
        observed = jnp.where(self.frequencies.any(axis=1), prediction.scaled_values, 0)
        rounding_error = 8 * self.unit_roundoff * (1 + loss + compute_max_norm(observed))
        return Point(x, loss, gradient, values, rounding_error), prediction

    def _predict(self, x: Array, warm_start: CenteredValues) -> Prediction:
        """Solve for V - offset, which has the policy of V.

        Subtracting (1 - γ) × offset from every reward subtracts offset from every value. At
        γ = 0.9999 the offset is most of V, and would take three of float32's seven digits. The same
        holds for dV/dx, so the offset also gets a derivative.
        """
        displacement = x - lax.stop_gradient(x)
        offset = warm_start.offset + jnp.sum(warm_start.offset_gradient * displacement)
        mdp, discount, temperature = self.family.instantiate(self.unravel(x))
        discount, temperature, offset = (
            jnp.asarray(number, mdp.dtype) for number in (discount, temperature, offset)
        )
        mdp = mdp.add_state_rewards((mdp.compute_discount_weights(discount) - 1) * offset)
        solution = solve(
            mdp, discount, temperature=temperature, initial_values=warm_start.relative, strict=False
        )
        values = solution.values
        # The solver measures its accuracy against V - offset, but the relevant scale is that of V.
        scale = jnp.abs(offset) + compute_max_norm(lax.stop_gradient(values)) + temperature
        is_accurate = solution.converged | (
            (solution.status == Status.LOW_PRECISION.value)
            & (solution.error_bound <= self.unit_roundoff**0.25 * scale)
        )
        log_policy = log_action_probabilities(mdp, values, discount, temperature)
        mean = jnp.sum(self.frequencies.sum(axis=1).astype(mdp.dtype) * values)
        # The shift is the one that the offset can represent in the dtype of `x`.
        new_offset = (offset + mean).astype(x.dtype).astype(mdp.dtype)
        relative = values - (new_offset - offset)
        centered = CenteredValues(new_offset, warm_start.offset_gradient, relative)
        log_policy = jnp.where(is_accurate, log_policy, jnp.nan)
        prediction = Prediction(log_policy, values / temperature, centered)
        return jax.tree.map(lambda array: array.astype(x.dtype), prediction)
