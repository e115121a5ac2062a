"""One dense model in every storage form. Transitions and rewards may be traced."""

import jax.numpy as jnp
import numpy as np

import jaxbellman as jb
from jaxbellman.models.entries import Entries, from_entries
from jaxbellman.models.validation import infer_float_dtype

CHAIN_SIZE = 2


def dense(transitions, rewards):
    return jb.DenseMDP(transitions, rewards)


def sparse(transitions, rewards):
    successors = np.broadcast_to(np.arange(len(rewards)), transitions.shape)
    return jb.SparseMDP(successors, transitions, rewards)


def ragged(transitions, rewards):
    """The flat lists that `from_pairs` keeps for very uneven rows."""
    state_count, action_count, _ = transitions.shape
    states, actions = np.indices((state_count, action_count)).reshape(2, -1)
    entries = np.indices((states.size, state_count)).reshape(2, -1)
    if isinstance(transitions, np.ndarray) and rewards.ndim == 2:
        entries = entries[:, transitions.ravel() != 0]
    probabilities = transitions.reshape(-1, state_count)[*entries]
    listed = Entries(states, actions, *entries, probabilities, rewards.ravel(), rewards.ndim == 3)
    dtype = infer_float_dtype(transitions, rewards)
    return from_entries(listed, np.zeros(state_count, bool), dtype, padded=False)


def _look_up_event(params, state, action, event):
    transitions, rewards = params
    outcome = state[0], action, event
    return jnp.array([event]), transitions[outcome], rewards[outcome[: rewards.ndim]]


def functional(transitions, rewards):
    state_count, action_count = rewards.shape[:2]
    params = transitions, rewards
    return jb.FunctionalMDP(
        _look_up_event, (state_count,), action_count, state_count, params, tabulate=False
    )


def factored(transitions, rewards):
    """Only for transitions with the structure that `generate_factored_model` gives them."""
    xp = np if isinstance(transitions, np.ndarray) else jnp
    shape = len(rewards) // CHAIN_SIZE, CHAIN_SIZE, rewards.shape[1]
    blocks = transitions.reshape(*shape, -1, CHAIN_SIZE)
    next_state = xp.argmax(blocks.sum(-1), axis=-1)
    return jb.FactoredMDP(blocks[0, :, 0].sum(1), rewards.reshape(shape), next_state=next_state)


# These take any dense model. `ALL_FORMS` take those of `generate_factored_model`.
FORMS = [dense, sparse, ragged, functional]
ALL_FORMS = [*FORMS, factored]


def generate_dense_model(seed, size=6, actions=3):
    """Transitions with about half their entries zero, and rewards with an unavailable action."""
    random = np.random.default_rng(seed)
    weights = random.random((size, actions, size)) * (random.random((size, actions, size)) < 0.5)
    weights[..., 0] += weights.sum(-1) == 0
    rewards = random.normal(size=(size, actions))
    rewards[0, -1] = -np.inf
    return weights / weights.sum(-1, keepdims=True), rewards


def generate_factored_model(seed, size=6, actions=3):
    """Dense arrays for states (x, z), in which the action sets x and z follows a chain."""
    random = np.random.default_rng(seed)
    chain = random.dirichlet(np.ones(CHAIN_SIZE), CHAIN_SIZE)
    next_state = random.integers(size // CHAIN_SIZE, size=(size // CHAIN_SIZE, CHAIN_SIZE, actions))
    transitions = np.einsum("xzay,zw->xzayw", np.eye(len(next_state))[next_state], chain)
    return transitions.reshape(size, actions, size), generate_dense_model(seed, size, actions)[1]
