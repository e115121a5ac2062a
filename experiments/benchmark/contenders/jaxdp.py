"""jaxdp's policy iteration, for dense models, in a compiled loop."""

from collections import namedtuple

import chex
import jax
import jax.numpy as jnp
from jaxdp.mdp import MDP
from jaxdp.planning import PolicyIteration

from experiments.benchmark import arrays

jax.config.update("jax_enable_x64", True)
chex.disable_asserts()  # Its value assertions cannot be compiled.

_LoopState = namedtuple("_LoopState", ["current", "previous_policy"])


def list_settings(workload, model):
    return ["PI"] if isinstance(model, arrays.Dense) else []


def prepare_call(workload, model, setting):
    (state_count, action_count), planner = (
        model.rewards.shape,
        PolicyIteration(gamma=workload.discount),
    )
    mdp = MDP(
        transition=jnp.asarray(model.transitions.transpose(1, 2, 0)),
        reward=jnp.broadcast_to(
            model.rewards.T[..., None], (action_count, state_count, state_count)
        ),
        initial=jnp.full(state_count, 1 / state_count),
        terminal=jnp.zeros(state_count),
    )
    myopic_policy = jax.nn.one_hot(model.rewards.argmax(1), action_count, dtype=float).T

    @jax.jit
    def solve(mdp):
        def improve_policy(loop):
            return _LoopState(planner.update(mdp, loop.current), loop.current.policy)

        def has_changed(loop):
            return jnp.any(loop.current.policy != loop.previous_policy)

        initial = _LoopState(planner.init(mdp, myopic_policy), 0 * myopic_policy)
        return jax.lax.while_loop(has_changed, improve_policy, initial).current.v_val

    return lambda: solve(mdp).block_until_ready()
