"""Approximate inverses of I - M, for a `TransitionOperator` M."""

from typing import Any, Protocol

from jax import Array

from jaxbellman.linalg.operator import TransitionOperator


class Preconditioner(Protocol):
    """An approximate inverse of I - M. It must be hashable, as a frozen dataclass is."""

    def init(self, operator: TransitionOperator) -> Any:
        """Return the state for `apply`, such as a factorisation."""

    def apply(self, state: Any, residual: Array, transpose: bool) -> Array:
        """Approximate (I - M)⁻¹ `residual`, or the same with Mᵀ."""
