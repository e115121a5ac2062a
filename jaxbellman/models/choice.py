"""Reductions over actions: the best one, a given one, or a mixture."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, Shaped

from jaxbellman._backend.arrays import get_unit_roundoff, take


def compute_tie_threshold(best: Float[Array, "*N"], tie_scale: Array | float) -> Float[Array, "*N"]:
    """Return the least Q-value that differs from `best` only by rounding.

    The margin follows each state's own value, so a large value elsewhere creates no tie.
    `tie_scale` is a further magnitude whose rounding all Q-values share.
    """
    return best - 8 * get_unit_roundoff(best.dtype) * (jnp.abs(best) + tie_scale)


def find_first_maximum(
    q: Float[Array, "*N A"], tie_scale: Array | float
) -> tuple[Float[Array, "*N"], Int[Array, "*N"]]:
    """Return the maximum along the last axis, and the lowest index that ties with it."""
    best = jnp.max(q, axis=-1)
    return best, find_first_above(q, compute_tie_threshold(best, tie_scale))


def find_first_above(q: Float[Array, "*N A"], threshold: Float[Array, "*N"]) -> Int[Array, "*N"]:
    """Return the lowest index along the last axis that reaches `threshold`, or else the last."""
    # Comparing columns one by one would make XLA store each gather behind `q`: five times as slow.
    indices = jnp.broadcast_to(jnp.arange(q.shape[-1], dtype=jnp.int32), q.shape)
    return jnp.min(jnp.where(q < threshold[..., None], q.shape[-1] - 1, indices), axis=-1)


def select_actions(
    table: Shaped[Array, "S A *N"], actions: Int[Array, " S"]
) -> Shaped[Array, "S *N"]:
    """Return `table[s, actions[s]]` for each state s."""
    return take(table, (jnp.arange(actions.size, dtype=jnp.int32), actions.astype(jnp.int32)))


def average_actions(
    table: Float[Array, "S A"], probabilities: Float[Array, "S A"]
) -> Float[Array, " S"]:
    """Return the mean over actions, which ignores infinite entries of probability 0."""
    is_ignored = jnp.isinf(table) & (probabilities == 0)
    return jnp.sum(probabilities * jnp.where(is_ignored, 0, table), axis=-1)
