"""The Bellman operators: an aggregation over actions of an expectation over outcomes.

The public functions check their arguments and call the compiled ones, which solvers use directly.
Under `jit` or `vmap`, invalid input gives NaN, or actions of -1, instead of a `ModelError`.
"""

from collections.abc import Callable
from functools import partial

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import ArrayLike, Float, Int

from jaxbellman._backend.meshes import run_per_device
from jaxbellman.errors import ModelError
from jaxbellman.linalg.softmax import compute_log_softmax, compute_soft_maximum
from jaxbellman.models.arguments import (
    Discount,
    PolicyLike,
    Vector,
    check_discount,
    check_model,
    check_nonnegative,
    check_policy,
    check_values,
)
from jaxbellman.models.base import MDP
from jaxbellman.models.choice import average_actions, find_first_maximum, select_actions
from jaxbellman.models.validation import Checks

type Temperature = Float[ArrayLike, ""]


def q_values(mdp: MDP, values: Vector, discount: Discount) -> Float[Array, "S A"]:
    """Compute Q(s, a) = R(s, a) + γ Σ T(s' | s, a) V(s').

    Args:
        mdp: a model of any form.
        values: (S,) finite next values V.
        discount: γ from 0 to 1, as a scalar or (S,).

    Returns:
        (S, A) Q-values, with -inf where an action is unavailable.

    Example:
        >>> jb.q_values(jb.problems.forest(), [0, 0, 0], 0.9).tolist()
        [[0.0, 0.0], [0.0, 1.0], [4.0, 2.0]]
    """
    return _apply_checked(_compute_q_values, mdp, values, discount)


def bellman_optimality(
    mdp: MDP, values: Vector, discount: Discount, temperature: Temperature | None = None
) -> Float[Array, " S"]:
    """Apply the optimality operator B* once.

    Args:
        mdp, values, discount: as for `q_values`.
        temperature: replaces the maximum over actions by a log-sum-exp.

    Returns:
        (S,) maxima of the Q-values.

    Example:
        >>> jb.bellman_optimality(jb.problems.forest(), [0, 0, 0], 0.9).tolist()
        [0.0, 1.0, 4.0]
    """
    return _apply_checked(_compute_optimality, mdp, values, discount, temperature)


def bellman_expectation(
    mdp: MDP, policy: PolicyLike, values: Vector, discount: Discount
) -> Float[Array, " S"]:
    """Apply the operator Bπ of a policy once.

    Args:
        mdp, values, discount: as for `q_values`.
        policy: (S,) actions, (S, A) probabilities, or a solution.

    Returns:
        (S,) means of the Q-values under the policy.

    Example:
        >>> jb.bellman_expectation(jb.problems.forest(), [1, 1, 1], [0, 0, 0], 0.9).tolist()
        [0.0, 1.0, 2.0]
    """
    return _apply_checked(_compute_expectation, mdp, values, discount, policy=policy)


def greedy_policy(mdp: MDP, values: Vector, discount: Discount) -> Int[Array, " S"]:
    """Select the action of the largest Q-value. Ties, to within rounding, go to the lowest.

    Args:
        mdp, values, discount: as for `q_values`.

    Returns:
        (S,) action indices.

    Example:
        >>> jb.greedy_policy(jb.problems.forest(), [0, 0, 0], 0.9).tolist()
        [0, 1, 0]
    """
    return _apply_checked(_compute_greedy_policy, mdp, values, discount)


def action_probabilities(
    mdp: MDP, values: Vector, discount: Discount, temperature: Temperature
) -> Float[Array, "S A"]:
    """Compute the logit policy softmax(Q / temperature).

    Args:
        mdp, values, discount: as for `q_values`.
        temperature: at 0, the policy is the greedy one.

    Returns:
        (S, A) probabilities.

    Example:
        >>> jb.action_probabilities(jb.problems.forest(), [0, 0, 0], 0.9, 1.0)[0].tolist()
        [0.5, 0.5]
    """
    return jnp.exp(log_action_probabilities(mdp, values, discount, temperature))


def log_action_probabilities(
    mdp: MDP, values: Vector, discount: Discount, temperature: Temperature
) -> Float[Array, "S A"]:
    """Compute the logarithm of `action_probabilities`, which stays accurate where they underflow.

    Args:
        mdp, values, discount, temperature: as for `action_probabilities`.

    Returns:
        (S, A) log-probabilities, with -inf where an action is unavailable.

    Example:
        >>> jb.log_action_probabilities(jb.problems.forest(), [0, 0, 0], 0.9, 2**-10)[1].tolist()
        [-1024.0, 0.0]
    """
    if temperature is None:
        raise ModelError("Action probabilities need a temperature. 0 gives the greedy policy.")
    return _apply_checked(compute_log_policy, mdp, values, discount, temperature)


def compute_backup(
    mdp: MDP,
    values: Array,
    discount: Array,
    temperature: Array | None,
    tie_scale: Array | float = 0.0,
) -> tuple[Array, Array]:
    """Return B*(values) and the greedy actions."""
    chex.assert_shape(values, (mdp.num_states,))
    if temperature is None:
        return mdp.compute_greedy_values(values, discount, tie_scale)
    return aggregate_actions(mdp, mdp.compute_q_values(values, discount), temperature, tie_scale)


def aggregate_actions(
    mdp: MDP, q: Array, temperature: Array | None, tie_scale: Array | float = 0.0
) -> tuple[Array, Array]:
    """Return the maximum or the log-sum-exp of (S, A) Q-values, and the greedy actions."""
    best, actions = find_first_maximum(q, tie_scale)
    return best if temperature is None else _soften(mdp, q, best, temperature), actions


def compute_backup_at(
    mdp: MDP, values: Array, discount: Array, temperature: Array | None, actions: Array
) -> Array:
    """Return B*(values) for known greedy actions, which its derivative follows at a tie."""
    if temperature is None:
        return mdp.compute_policy_values(values, discount, actions)
    q = mdp.compute_q_values(values, discount)
    return _soften(mdp, q, select_actions(q, actions), temperature)


def compute_log_policy(mdp: MDP, values: Array, discount: Array, temperature: Array) -> Array:
    q = mdp.compute_q_values(values, discount)
    return _compute_log_policy(q, find_first_maximum(lax.stop_gradient(q), 0.0)[1], temperature)


def linearise_backup(
    mdp: MDP, values: Array, discount: Array, temperature: Array | None, actions: Array
) -> MDP:
    """Return the one-action model whose transitions are the derivative of B* in the values."""
    if temperature is None:
        return mdp.restrict(actions)
    q = mdp.compute_q_values(values, discount)
    return mdp.restrict(jnp.exp(_compute_log_policy(q, actions, temperature)))


def _compute_log_policy(q: Array, actions: Array, temperature: Array) -> Array:
    is_greedy = jnp.arange(q.shape[1], dtype=actions.dtype)[None] == actions[:, None]
    greedy = jnp.where(is_greedy, 0, -jnp.inf)
    return jnp.where(temperature > 0, compute_log_softmax(q, temperature), greedy)


def _soften(mdp: MDP, q: Array, best: Array, temperature: Array) -> Array:
    # No action is taken at a terminal state, so it collects no entropy.
    return jnp.where((temperature > 0) & ~mdp.terminal, compute_soft_maximum(q, temperature), best)


def _compute_q_values(mdp: MDP, values: Array, discount: Array, _: None) -> Array:
    return mdp.compute_q_values(values, discount)


def _compute_optimality(mdp: MDP, values: Array, discount: Array, temperature: Array) -> Array:
    return compute_backup(mdp, values, discount, temperature)[0]


def _compute_greedy_policy(mdp: MDP, values: Array, discount: Array, _: None) -> Array:
    return mdp.compute_greedy_values(values, discount)[1]


def _compute_expectation(mdp: MDP, values: Array, discount: Array, policy: Array) -> Array:
    if policy.ndim == 1:
        return mdp.compute_policy_values(values, discount, policy)
    return average_actions(mdp.compute_q_values(values, discount), policy)


def _apply_checked(
    operator: Callable[..., Array],
    mdp: MDP,
    values: Vector,
    discount: Discount,
    temperature: Temperature | None = None,
    policy: PolicyLike | None = None,
) -> Array:
    mdp = check_model(mdp)
    checks = Checks(mdp.labels)
    numbers = check_values(checks, mdp, values), check_discount(checks, mdp, discount)
    if operator is _compute_expectation:
        argument = check_policy(checks, mdp, policy)  # type: ignore[arg-type]
    else:
        argument = check_nonnegative(checks, temperature, "temperature")  # type: ignore[assignment]
    return _apply(operator, mdp.drop_labels(), *numbers, argument, checks.valid)


@partial(jax.jit, static_argnums=0)
@run_per_device
def _apply(
    operator: Callable[..., Array],
    mdp: MDP,
    values: Array,
    discount: Array,
    argument: Array | None,
    is_valid: Array,
) -> Array:
    if argument is not None and argument.ndim != 1:
        argument = argument.astype(mdp.dtype)
    result = operator(mdp, values.astype(mdp.dtype), discount.astype(mdp.dtype), argument)
    failed = -1 if jnp.issubdtype(result.dtype, jnp.integer) else jnp.nan
    return jnp.where(is_valid & mdp.is_valid, result, failed)
