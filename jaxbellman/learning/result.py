"""The result type of `estimate`."""

from dataclasses import dataclass

import jax
from jax import Array
from jaxtyping import Bool, Float, Int, PyTree

from jaxbellman.solvers.status import Status


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Estimate:
    """A maximum-likelihood fit. The last four fields are None if `standard_errors` was false.

    Attributes:
        params: the estimates, as a pytree like the initial one.
        log_likelihood: of the observed actions, given their states.
        values: (S,) soft values at the estimates.
        status: a `Status`, as an integer. LOW_PRECISION means that no step could improve the fit.
        iterations: the number of optimiser steps.
        identified: like `params`, false for an entry that the data do not determine. Its estimate
            is one of many that fit as well, and its standard errors are infinite.
        standard_errors: like `params`, from the Hessian.
        score_standard_errors: like `params`, from the outer product of the scores.
        covariance: (P, P), from the Hessian, in the order of `jax.flatten_util.ravel_pytree`.
    """

    params: PyTree
    log_likelihood: Float[Array, ""]
    values: Float[Array, " S"]
    status: Int[Array, ""]
    iterations: Int[Array, ""]
    identified: PyTree | None = None
    standard_errors: PyTree | None = None
    score_standard_errors: PyTree | None = None
    covariance: Float[Array, "P P"] | None = None

    @property
    def converged(self) -> Bool[Array, ""]:
        """Whether the fit reached a local maximum to within its tolerance."""
        return self.status == Status.CONVERGED.value
