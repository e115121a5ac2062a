"""A problem and an iterate, as the loop, the methods and the certificate see them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from jaxbellman._backend.arrays import compute_extrema, get_unit_roundoff
from jaxbellman.models.base import MDP
from jaxbellman.solvers.selection import SolvePlan

MAX_ITERATIONS = 10_000_000
NO_TOLERANCE = -1.0


class Options(NamedTuple):
    """The checked numeric arguments of a solve.

    Defaults are numbers, not None, so that passing an argument compiles nothing new.

    Attributes:
        tol: the error to reach, or `NO_TOLERANCE` to go as far as rounding allows.
        is_valid: false if a traced argument failed its checks.
    """

    discount: ArrayLike
    temperature: ArrayLike | None = None
    tol: ArrayLike = NO_TOLERANCE
    max_iterations: ArrayLike = MAX_ITERATIONS
    is_valid: ArrayLike | None = None


class Problem(NamedTuple):
    """The equation V = B(V), in the model's dtype.

    Attributes:
        weights: the weight on the next value: the discount, and 0 at terminal states.
        contraction_modulus: the largest weight.
        discount_error: how far the cast to the model's dtype may have moved the discount.
        max_iterations: 0 for invalid input.
        ignores_discounting: whether to bound the error as at discount 1, whatever the discount.
    """

    plan: SolvePlan
    mdp: MDP
    discount: Array
    temperature: Float[Array, ""] | None
    tol: Float[Array, ""]
    max_iterations: Int[Array, ""]
    weights: Float[Array, " S"]
    contraction_modulus: Float[Array, ""]
    has_uniform_weights: Bool[Array, ""]
    discount_error: float | Array
    ignores_discounting: bool | Array = False

    @classmethod
    def from_options(cls, plan: SolvePlan, mdp: MDP, options: Options) -> Problem:
        discount, temperature, tol = cast_numbers(options[:3], mdp)
        weights = mdp.compute_discount_weights(discount)
        minimum, maximum = compute_extrema(lax.stop_gradient(weights))
        limit = jnp.where(is_valid_input(mdp, options), options.max_iterations, 0).astype(jnp.int32)
        # A caller's `jit` may already have rounded a float64 discount, which leaves no trace.
        error = get_unit_roundoff(mdp.dtype) / 2 if mdp.dtype == jnp.float32 else 0.0
        numbers = discount, temperature, tol, limit, weights, maximum, minimum == maximum, error
        return cls(plan, mdp.truncate_rare_events(), *numbers)

    @property
    def is_undiscounted(self) -> Array:
        may_be_undiscounted = self.plan.structure.may_be_undiscounted
        has_unit_weight = self.contraction_modulus >= 1 if may_be_undiscounted else False
        return jnp.logical_or(has_unit_weight, self.ignores_discounting)

    @property
    def damped_weights(self) -> Array:
        """Weights below 1, under which a policy that never terminates has finite values."""
        ceiling = 1 - get_unit_roundoff(self.mdp.dtype) ** (2 / 3)
        return jnp.where(self.weights >= 1, ceiling, self.weights)

    @property
    def horizons(self) -> Array:
        """The factor from a residual to an error: 1 / (1 - weight), or 1 at discount 1."""
        return jnp.where(self.is_undiscounted, 1, 1 / (1 - self.weights))


def cast_numbers(numbers: tuple[ArrayLike | None, ...], mdp: MDP) -> tuple[Any, ...]:
    """Return arrays in the model's dtype. None stays None."""
    return jax.tree.map(lambda number: jnp.asarray(number).astype(mdp.dtype), numbers)


def is_valid_input(mdp: MDP, options: Options) -> Array:
    return jnp.logical_and(mdp.is_valid, True if options.is_valid is None else options.is_valid)


class Iterate(NamedTuple):
    """Values V = offset + remainder, and the result of one backup of them.

    Rows sum to 1, so the offset passes through a backup exactly. It is the point of the range of V
    that is nearest to 0, so rounding at a state is no larger than the span of V or its own value.

    Attributes:
        backup: B(remainder).
        actions: the greedy policy.
        residual: B(V) - V. Once rounding hides the rest, only its significant entries.
        low, high: V + low ≤ V* ≤ V + high, but for rounding.
        rounding_error_bound: what rounding can add to half of that range.
        shift: the point of that range by which the result is corrected.
        half_span: half the range of `residual`, times the horizon. It measures progress.
        resolution: the half span below which no progress can be expected.
        is_near_rounding: whether Newton steps may amplify rounding, if many actions nearly tie.
        reward_scale: what the policy's rewards add to the scale of the default accuracy.
    """

    offset: Float[Array, ""]
    remainder: Float[Array, " S"]
    backup: Float[Array, " S"]
    actions: Int[Array, " S"]
    residual: Float[Array, " S"]
    low: Float[Array, ""]
    high: Float[Array, ""]
    rounding_error_bound: Float[Array, ""]
    shift: Float[Array, ""]
    half_span: Float[Array, ""]
    resolution: Float[Array, ""]
    is_near_rounding: Bool[Array, ""]
    reward_scale: Float[Array, ""]

    @property
    def values(self) -> Array:
        return self.offset + self.remainder
