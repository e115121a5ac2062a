"""`occupancy`: the discounted number of visits to each state."""

from functools import partial
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Bool, Float

from jaxbellman._backend.arrays import get_default_accuracy, get_unit_roundoff
from jaxbellman._backend.meshes import run_per_device
from jaxbellman._backend.tracing import is_traced
from jaxbellman.analysis.arguments import InitialLike, check_process
from jaxbellman.analysis.chains import (
    compute_visits,
    find_reachable,
    propagate_mass,
    propagate_values,
)
from jaxbellman.errors import ConvergenceError, ModelError
from jaxbellman.linalg.explicit import set_nan_unless, substitute_unless
from jaxbellman.models.arguments import Discount, PolicyLike, check_discount, check_nonnegative
from jaxbellman.models.base import MDP


def occupancy(
    mdp: MDP,
    policy: PolicyLike,
    discount: Discount,
    initial: InitialLike = None,
    *,
    per_action: bool = False,
    tol: Float[ArrayLike, ""] | None = None,
) -> Float[Array, "S *A"]:
    """Compute the expected discounted visits d(s) = Σₜ γᵗ Pr(sₜ = s), with all derivatives.

    They sum to 1 / (1 - γ) if the process never terminates; divide by the sum for a distribution.
    A terminal state is visited once, so Σ d(s) r(s) is the policy's value.

    Args:
        mdp: a model of any form.
        policy: (S,) actions, (S, A) probabilities, or a solution. One at a temperature stands for
            its softmax policy.
        discount: a scalar or (S,) discount from 0 to 1.
        initial: a state, or (S,) probabilities. By default all states are equally likely.
        per_action: whether to count the visits to each pair. A terminal state's are under action 0.
        tol: the relative error allowed; by default 1e-8 in float64 and 1e-3 in float32.

    Returns:
        (S,) visits, or (S, A) with `per_action`.

    Raises:
        ModelError: for invalid input, or infinitely many visits.
        ConvergenceError: if rounding exceeds `tol`. Under `jit` or `vmap` both give NaN instead.

    Example:
        >>> round(float(jb.occupancy(jb.problems.forest(), [0, 0, 0], 0.9, initial=0).sum()), 3)
        10.0
    """
    checks, mdp, policy, initial = check_process(mdp, policy, initial)
    discount, tol = check_discount(checks, mdp, discount), check_nonnegative(checks, tol, "tol")
    result = _compute_occupancy(per_action, mdp, policy, discount, initial, tol, checks.valid)
    if is_traced(result.is_accurate) or result.is_accurate:
        return result.counts
    if np.any(result.nonterminating):
        state = checks.format_state(int(np.argmax(result.nonterminating)))
        raise ModelError(
            f"Without discounting, the process reaches {state} and then never ends. Lower the "
            "discount, or use stationary_distribution."
        )
    raise ConvergenceError(
        f"The expected number of visits is too large to compute to tol in {mdp.dtype}. "
        "Use float64 (jax_enable_x64), lower the discount, or raise tol."
    )


class _Occupancy(NamedTuple):
    """The visits, the reachable states from which the process never terminates, and success."""

    counts: Float[Array, "S *A"]
    nonterminating: Bool[Array, " S"]
    is_accurate: Bool[Array, ""]


@partial(jax.jit, static_argnums=0)
@run_per_device
def _compute_occupancy(
    per_action: bool,
    mdp: MDP,
    policy: Array,
    discount: Array,
    initial: Array,
    tol: Array | None,
    is_valid: Array,
) -> _Occupancy:
    chex.assert_shape(initial, (mdp.num_states,))
    chain = mdp.restrict(policy)
    weights = mdp.compute_discount_weights(substitute_unless(is_valid, discount.astype(mdp.dtype)))
    # With discounting, both searches end before their first step.
    terminating = find_reachable(propagate_values, chain, weights, weights < 1)
    nonterminating = (
        find_reachable(propagate_mass, chain, weights, (initial > 0) | terminating.all())
        & ~terminating
    )
    counts = compute_visits(chain, substitute_unless(terminating, weights), initial)

    # All the mass that enters must leave, and each visit adds one rounding error to it.
    error = jnp.abs(jnp.sum((1 - weights) * counts) - 1)
    error += get_unit_roundoff(mdp.dtype) * counts.sum()
    max_error = get_default_accuracy(mdp.dtype) if tol is None else tol.astype(mdp.dtype)
    is_accurate = is_valid & ~nonterminating.any() & (error <= max_error)
    if per_action:
        if policy.ndim == 1:
            policy = jax.nn.one_hot(policy, mdp.num_actions, dtype=mdp.dtype)
        counts = substitute_unless(is_accurate, counts)[:, None] * policy
    return _Occupancy(set_nan_unless(is_accurate, counts), nonterminating, is_accurate)
