"""A smooth maximum over the last axis that ignores entries of -inf."""

import jax.numpy as jnp
from jax import Array, lax


def _compute_logits(q: Array, temperature: Array) -> tuple[Array, Array]:
    """The maximum, and (q - maximum) / temperature, with no infinity in any derivative."""
    best = lax.stop_gradient(jnp.max(q, axis=-1, keepdims=True))
    is_available = q > -jnp.inf
    gaps = jnp.where(is_available, q, best) - best
    logits = gaps / jnp.where(temperature > 0, temperature, 1)
    return best, jnp.where(is_available, logits, -jnp.inf)


def compute_soft_maximum(q: Array, temperature: Array) -> Array:
    """temperature × log Σ exp(q / temperature), for a temperature above 0."""
    best, logits = _compute_logits(q, temperature)
    return best[..., 0] + temperature * jnp.log(jnp.sum(jnp.exp(logits), axis=-1))


def compute_log_softmax(q: Array, temperature: Array) -> Array:
    """The logarithm of the gradient of `soft_maximum` in q."""
    _, logits = _compute_logits(q, temperature)
    return logits - jnp.log(jnp.sum(jnp.exp(logits), axis=-1, keepdims=True))
