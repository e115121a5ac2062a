"""Validation that the analyses share: the initial state, and the policy that is followed."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxbellman._backend.tracing import get_array_namespace
from jaxbellman.errors import ModelError
from jaxbellman.models.arguments import (
    PolicyLike,
    StateLike,
    Vector,
    check_model,
    check_policy,
    get_indices,
    get_shape,
)
from jaxbellman.models.base import MDP
from jaxbellman.models.validation import Checks, as_array

type InitialLike = StateLike | Vector | None


class Process(NamedTuple):
    """A validated model without labels, a policy for it, and the initial distribution."""

    checks: Checks
    mdp: MDP
    policy: Int[Array | np.ndarray, " S"] | Float[Array | np.ndarray, "S A"]
    initial: Float[Array | np.ndarray, " S"]


def create_checks(mdp: MDP) -> Checks:
    """Start the checks of a validated model, whose own checks were deferred if it was traced."""
    checks = Checks(mdp.labels)
    checks.require(
        mdp.is_valid,
        lambda: "The model is invalid. Build it outside jit and vmap to find the invalid entry.",
    )
    return checks


def check_process(mdp: MDP, policy: PolicyLike, initial: InitialLike) -> Process:
    """Validate a model, a stationary policy and an initial state or distribution."""
    mdp = check_model(mdp)
    checks = create_checks(mdp)
    actions = check_policy(checks, mdp, policy)
    return Process(checks, mdp.drop_labels(), actions, check_initial(checks, mdp, initial))


def check_initial(checks: Checks, mdp: MDP, initial: InitialLike) -> Array | np.ndarray:
    """Return (S,) probabilities, from those, from one state, or from None for all alike."""
    state_count = mdp.num_states
    if initial is None:
        return np.full(state_count, 1 / state_count, mdp.dtype)
    shape = get_shape(initial, checks.labels, "state")
    if shape == (state_count,):
        probabilities = as_array(initial, "initial")
        if not jnp.issubdtype(probabilities.dtype, jnp.floating):
            probabilities = probabilities.astype(mdp.dtype)
        return checks.normalize_rows(probabilities, np.True_, mdp.dtype, lambda: "initial")[0]
    if shape:
        raise ModelError(
            f"initial must be a state or probabilities of shape ({state_count},), not of shape "
            f"{shape}. For a batch of initial states, use jax.vmap."
        )
    state = get_indices(initial, checks.labels, state_count, "state")
    checks.require(
        state >= 0, lambda: f"The initial state is {initial!r}, but the model has no such state."
    )
    states = get_array_namespace(state).arange(state_count, dtype=np.int32)
    return (states == state).astype(mdp.dtype)
