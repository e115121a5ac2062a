"""Information matrices, identification and covariance, invariant to the parameters' units."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxbellman._backend.platform import matmul
from jaxbellman.learning.likelihood import CenteredValues, Likelihood, Point


class Information(NamedTuple):
    """The curvature of the mean loss.

    Attributes:
        hessian: the Hessian of the loss.
        score_products: the mean outer product of the observations' scores.
        basis: columns of unit information that span the identified subspace, padded with zeros.
        scales: the change in each parameter that moves a log-probability by about 1.
        identified: whether a parameter has no component in a direction without information.
    """

    hessian: Float[Array, "P P"]
    score_products: Float[Array, "P P"]
    basis: Float[Array, "P P"]
    scales: Float[Array, " P"]
    identified: Bool[Array, " P"]

    @classmethod
    def create_zeros(cls, x: Array) -> Information:
        zeros = jnp.zeros((x.size, x.size), x.dtype)
        return cls(zeros, zeros, zeros, jnp.zeros_like(x), jnp.zeros(x.size, bool))


def compute_information(
    likelihood: Likelihood, x: Array, warm_start: CenteredValues
) -> tuple[Point, Information]:
    """Evaluate the likelihood and its curvature: one solve, and two linear solves per parameter."""
    evaluate = partial(likelihood.evaluate, warm_start=warm_start, update_offset_gradient=False)
    (point, prediction), jvp = jax.linearize(evaluate, x)
    point_tangents, prediction_tangents = lax.map(jvp, jnp.eye(x.size, dtype=x.dtype))
    offset_gradient = point_tangents.values.offset
    point = point._replace(values=point.values._replace(offset_gradient=offset_gradient))
    frequencies, unit_roundoff = likelihood.frequencies, likelihood.unit_roundoff
    state_frequencies = frequencies.sum(axis=1)

    # Predicted choices give the Fisher information, which vanishes at a poor start. Observed ones
    # can miss a direction. Their mean has neither defect, and tends to the Hessian.
    predicted = state_frequencies[:, None] * jnp.exp(prediction.log_policy)
    weights = (frequencies + predicted).reshape(1, -1) / 2
    scores = jnp.where(weights > 0, prediction_tangents.log_policy.reshape(x.size, -1), 0)
    metric = matmul(scores * weights, scores.T)

    # Relative to the scores that contribute to it, the information is small for a parameter that
    # diverges. The floor makes it small where the scores are only rounding errors of the values.
    contributions = weights * scores**2
    contributions /= jnp.maximum(contributions.sum(axis=1, keepdims=True), jnp.finfo(x.dtype).tiny)
    value_size = 1 + matmul(prediction.scaled_values**2, state_frequencies)
    tangent_size = matmul(prediction_tangents.scaled_values**2, state_frequencies)
    floor = unit_roundoff ** (5 / 6) * (tangent_size + value_size / jnp.maximum(x**2, 1))
    scales = lax.rsqrt(jnp.sum(contributions * scores**2, axis=1) + floor)

    basis, identified = _whiten(metric, jnp.diag(scales), unit_roundoff)
    score_products = matmul(scores * frequencies.reshape(1, -1), scores.T)
    return point, Information(point_tangents.gradient, score_products, basis, scales, identified)


def compute_covariance(likelihood: Likelihood, information: Information, curvature: Array) -> Array:
    """Invert the total `curvature`. An undetermined variance is inf, and its covariances NaN."""
    root, determined = _whiten(curvature, information.basis, likelihood.unit_roundoff)
    determined &= information.identified
    undetermined = jnp.where(jnp.eye(determined.size, dtype=bool), jnp.inf, jnp.nan)
    covariance = matmul(root, root.T) / likelihood.total_weight
    return jnp.where(determined[None, :] & determined[:, None], covariance, undetermined)


def is_saddle(information: Information) -> Array:
    """Whether the loss has clearly negative curvature in some direction, identified or not."""
    bases = jnp.stack([10 * information.basis, jnp.diag(information.scales)])
    curvatures = jax.vmap(_project, (None, 0))(information.hessian, bases)
    return jnp.linalg.eigvalsh(curvatures).min() < -1


def _project(curvature: Array, basis: Array) -> Array:
    return matmul(matmul(basis.T, curvature), basis)


def _whiten(curvature: Array, basis: Array, unit_roundoff: float) -> tuple[Array, Array]:
    """Combine the columns of `basis` into directions of curvature 1, with zeros for flat ones.

    Also returns, for each parameter, whether it has no component in a flat direction.
    """
    eigenvalues, eigenvectors = jnp.linalg.eigh(_project(curvature, basis))
    directions, cutoff = matmul(basis, eigenvectors), unit_roundoff ** (2 / 3)
    is_curved, squares = eigenvalues[None, :] > cutoff, directions**2
    flat_fraction = jnp.sum(jnp.where(is_curved, 0, squares), axis=1) / jnp.sum(squares, axis=1)
    whitened = jnp.where(is_curved, directions * lax.rsqrt(eigenvalues[None, :]), 0)
    return whitened, flat_fraction < cutoff**0.5 / eigenvalues.size
