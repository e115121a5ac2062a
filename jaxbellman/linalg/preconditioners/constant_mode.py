"""Deflation of the constant vector, which is the slowest mode when all row sums are equal."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from jaxbellman._backend.arrays import compute_extrema
from jaxbellman.linalg.operator import TransitionOperator


@dataclass(frozen=True)
class ConstantMode:
    """Solves exactly for the constant eigenvector, if M has one, and leaves the rest unchanged."""

    def init(self, operator: TransitionOperator) -> Array:
        """Return λ / (1 - λ) for the eigenvalue λ of the constant vector, or else 0."""
        minimum, maximum = compute_extrema(operator.row_sums)
        eigenvalue = jnp.where((minimum == maximum) & (maximum < 1), maximum, 0)
        return eigenvalue / (1 - eigenvalue)

    def apply(self, state: Array, residual: Array, transpose: bool) -> Array:
        return residual + state * jnp.mean(residual)
