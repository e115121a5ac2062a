"""Checksums that identify a problem by what its model computes, not by how it is stored.

Each state's rewards, and its expected next values for fixed probes, are summed with fixed weights.
Checksums match if they agree to rounding, so they hold on any machine and for any model form.
Checkpoints store them: a change to their definition needs a new checkpoint version.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, DTypeLike, Float, Int

from jaxbellman.models.base import MDP

RARE_TRANSITIONS = "rare transitions"
# States share this many sums. With fewer, a change at one state could be lost in rounding.
_BIN_COUNT = 2**16
# The probability of each residue class of successors is compared in logarithms. That detects a
# change to a tiny probability unless its successor shares both classes with likely ones.
_MODULI = 17, 19
# Smaller probabilities count as 0, since platforms differ in how they underflow.
_MIN_PROBABILITY = 1e-30


class Checksum(NamedTuple):
    """Weighted sums that describe one part of a problem, and how far rounding can move each."""

    sums: np.ndarray
    tolerance: np.ndarray | float = 0

    def matches(self, stored: np.ndarray) -> bool:
        if stored.shape != self.sums.shape or stored.dtype.kind != self.sums.dtype.kind:
            return False
        return bool(np.all(np.abs(stored - self.sums) <= self.tolerance))


def compute_fingerprint(
    mdp: MDP, discount: Float[ArrayLike, "*S"], temperature: Float[ArrayLike, ""] | None
) -> dict[str, Checksum]:
    """Return the checksums of a concrete problem, named for what each describes."""
    mdp = mdp.validate()
    accuracy = float(jnp.finfo(mdp.dtype).eps) ** 0.7

    def create_checksum(terms: ArrayLike, magnitudes: ArrayLike | None = None) -> Checksum:
        sums = _sum_into_bins(terms)
        return Checksum(
            sums, accuracy * (sums if magnitudes is None else _sum_into_bins(magnitudes))
        )

    rewards, reward_magnitudes, expected, weights = np.asarray(_sum_linear_terms(mdp)).T
    # A reward that is the difference of larger numbers carries their rounding error.
    reward_floor = reward_magnitudes.mean(dtype=np.float64) + np.arcsinh(
        float(mdp.rounding.cancelled)
    )
    rare = np.zeros(mdp.num_states)
    classes = [(modulus, residue) for modulus in _MODULI for residue in range(modulus)]
    for (modulus, residue), weight in zip(
        classes, _hash_indices(np.arange(len(classes)), 0, float), strict=True
    ):
        rare += weight * np.asarray(_sum_log_probabilities(mdp, modulus, residue), float)
    return {
        "size": Checksum(np.array([mdp.num_states, mdp.num_actions])),
        "precision": Checksum(np.array([jnp.finfo(mdp.dtype).bits])),
        "transitions": create_checksum(expected),
        RARE_TRANSITIONS: create_checksum(rare, len(classes) * weights + rare / 16),
        "rewards": create_checksum(rewards, reward_magnitudes + reward_floor),
        "discount": create_checksum(1 - np.asarray(discount, np.float64)),
        "temperature": create_checksum(0 if temperature is None else temperature),
    }


def _sum_into_bins(terms: ArrayLike) -> np.ndarray:
    terms = np.ravel(terms)
    indices = np.arange(terms.size, dtype=np.uint32)
    return np.bincount(indices % _BIN_COUNT, terms * _hash_indices(indices, 1, np.float64))


def _hash_indices[T: (Array, np.ndarray)](indices: T, seed: int, dtype: DTypeLike) -> T:
    """A number from 1 to 2 for each index, the same in NumPy and JAX and exact in float32."""
    bits = indices.astype(np.uint32) + np.uint32(seed << 29 | 1)
    for factor in (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35):
        bits = (bits ^ (bits >> 15)) * np.uint32(factor)
    return 1 + (bits >> 9).astype(dtype) / 2**23


def _weight_pairs(
    columns: list[Array], actions: Int[Array, " N"], rewards: Array, nonterminal_mask: Array
) -> Float[Array, "N C"]:
    """Weight each available pair by its action. A terminal state counts once."""
    is_counted = (rewards > -jnp.inf) & ((nonterminal_mask > 0) | (actions == 0))
    weights = _hash_indices(actions, 3, rewards.dtype)
    return jnp.stack([jnp.where(is_counted, weights * column, 0) for column in columns], axis=1)


@jax.jit
def _sum_linear_terms(mdp: MDP) -> Float[Array, "S 4"]:
    """Sums over actions of the reward, its magnitude, the expected next probe and the weights."""

    def compute_terms(actions: Array, rewards: Array, expected: Array, mask: Array) -> Array:
        # arcsinh keeps a huge penalty from hiding the other rewards.
        scaled = jnp.arcsinh(rewards)
        return _weight_pairs(
            [scaled, jnp.abs(scaled), mask * expected, mask], actions, rewards, mask
        )

    probe = _hash_indices(jnp.arange(mdp.num_states), 2, mdp.dtype)
    return mdp.sum_over_actions(compute_terms, probe)


@jax.jit
def _sum_log_probabilities(mdp: MDP, modulus: int, residue: int) -> Float[Array, " S"]:
    """Sums over actions of -log Pr(next state ≡ residue), where that probability is not 0."""

    def compute_terms(actions: Array, rewards: Array, probability: Array, mask: Array) -> Array:
        surprisal = jnp.where(probability > _MIN_PROBABILITY, -jnp.log(probability), 0)
        return _weight_pairs([mask * surprisal], actions, rewards, mask)

    probe = (jnp.arange(mdp.num_states) % modulus == residue).astype(mdp.dtype)
    return mdp.sum_over_actions(compute_terms, probe)[:, 0]
