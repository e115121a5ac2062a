"""Models whose state has an endogenous part, which the action sets, and an exogenous part."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int, PRNGKeyArray
lazy from scipy import sparse

from jaxbellman._backend.arrays import take
from jaxbellman._backend.memory import check_memory
from jaxbellman._backend.platform import matmul
from jaxbellman.errors import ModelError
from jaxbellman.linalg.operator import AggregatedEntries, Aggregation, LatticeEntries
from jaxbellman.models.base import MDP, Discount, Policy, TermFunction
from jaxbellman.models.choice import compute_tie_threshold, find_first_above, select_actions
from jaxbellman.models.fields import Fields, merge_changes
from jaxbellman.models.rounding import CAST_TERMS, CheckedArray, Rounding, cast_floats
from jaxbellman.models.sampling import Sampler, sample_index
from jaxbellman.models.structure import Layout, ModelStructure
from jaxbellman.models.validation import (
    MAX_INDEX,
    ArrayInput,
    Checks,
    as_array,
    as_flags,
    as_numbers,
    encode_flags,
    infer_float_dtype,
)

# Actions are searched in equal blocks, unless there would be few blocks or few actions in each.
_MAX_BLOCK_WIDTH = 40
_MIN_BLOCK_DIMENSION = 5


class FactoredMDP(MDP):
    """A model on states (x, z), numbered x × Z + z: the action sets x, and z follows a chain.

    Args:
        exogenous: (Z, Z) probabilities of the next z.
        rewards: (X, Z, A). A reward of -inf marks an unavailable action.
        next_state: (X, Z, A) next x. Without it, action a leads to x = a.
        mask: (X, Z, A) or (S, A), true where an action is available.

    Raises:
        ModelError: for invalid concrete input.

    Example:
        >>> jb.FactoredMDP([[0.9, 0.1], [0.1, 0.9]], np.zeros((5, 2, 5))).num_states
        10
    """

    _input_arrays = ("exogenous", "rewards", "next_state", "mask_sign", "labels")
    _input_static = ()
    _arrays = ("exogenous", "post_decision_indices", *MDP._arrays)
    _has_accurate_row_sums = True

    exogenous: Float[Array, "Z Z"]
    next_state: Int[Array, "X Z A"] | None
    post_decision_indices: Int[Array, "S A"] | None  # The index of (next x, current z)

    def __init__(
        self,
        exogenous: ArrayInput,
        rewards: ArrayInput,
        *,
        next_state: ArrayInput | None = None,
        mask: ArrayInput | None = None,
    ) -> None:
        self._initialize(
            Checks(), exogenous=exogenous, rewards=rewards, next_state=next_state, mask=mask
        )

    def _build(self, checks: Checks, **arguments: Any) -> tuple[Fields, Fields]:
        dtype = infer_float_dtype(arguments["exogenous"], arguments["rewards"])
        exogenous, rewards = (
            as_numbers(arguments[name], name, dtype) for name in ("exogenous", "rewards")
        )
        shape = rewards.shape
        if len(shape) != 3 or 0 in shape or exogenous.shape != (shape[1], shape[1]):
            raise ModelError(
                f"rewards need shape (X, Z, A) and exogenous (Z, Z), not {shape} and "
                f"{exogenous.shape}."
            )
        flat_shape = shape[0] * shape[1], shape[2]
        description = f"A table of rewards of shape {shape}"
        check_memory(rewards.size * dtype.itemsize, description, "Use a FunctionalMDP.")
        if flat_shape[0] > MAX_INDEX:
            raise ModelError(f"{description} has more than {MAX_INDEX:,} states.")

        def describe_pair(state: int, action: int) -> str:
            x, z = divmod(state, shape[1])
            return f"state {state} (x = {x}, z = {z}), action {action}"

        rows = checks.check_rows(exogenous, True, dtype, lambda z: f"row {z} of exogenous")
        rewards, mask_sign = rewards.reshape(flat_shape), None
        is_available, rewards = rewards != -np.inf, cast_floats(rewards, dtype)
        if (mask := arguments["mask"]) is None:
            checks.check_rewards(rewards, is_available, describe_pair, fill=False)
        else:
            mask_shape = flat_shape if as_array(mask, "mask").ndim == 2 else shape
            mask = as_flags(mask, mask_shape, "mask", default=True).reshape(flat_shape)
            is_available, mask_sign = is_available & mask, encode_flags(mask, dtype)
            rewards = checks.check_rewards(rewards, is_available, describe_pair)
        checks.require_action(is_available.any(-1))
        next_state, post_decision_indices = _check_next_state(
            checks, arguments["next_state"], shape, is_available, describe_pair
        )
        exogenous, rounding = rows.normalize()
        inputs = {"exogenous": rows.stored, "rewards": rewards, "next_state": next_state}
        return inputs | {"mask_sign": mask_sign}, {
            "exogenous": exogenous,
            "post_decision_indices": post_decision_indices,
            "nonterminal_mask": np.ones(flat_shape[0], dtype),
            "rounding": rounding + Rounding(reward_terms=CAST_TERMS),
        }

    def _get_arguments(self, checks: Checks, changes: Mapping[str, Any]) -> Fields:
        arguments = {name: self.__dict__[name] for name in ("exogenous", "rewards", "next_state")}
        signs, changes = self.mask_sign, dict(changes)
        arguments["mask"] = None if signs is None else checks.decode_flags(signs, "mask_sign")
        if (
            changes.get("mask") is not None
            and (mask := as_array(changes["mask"], "mask")).ndim == 3
        ):
            changes["mask"] = mask.reshape(-1, mask.shape[-1])
        arguments = merge_changes(checks, arguments, changes)
        rewards, chain_size = as_array(arguments["rewards"], "rewards"), len(self.exogenous)
        if rewards.ndim == 2 and len(rewards) % chain_size == 0:
            arguments["rewards"] = rewards.reshape(-1, chain_size, rewards.shape[1])
        return arguments

    @property
    def _state_array(self) -> jax.ShapeDtypeStruct:
        # The chain has the batch axes, whichever of its two shapes `rewards` was given in.
        batch_shape, rewards = self.exogenous.shape[:-2], self.rewards
        state_count = int(np.prod(rewards.shape[len(batch_shape) : -1]))
        return jax.ShapeDtypeStruct((*batch_shape, state_count), self.exogenous.dtype)

    @property
    def num_actions(self) -> int:
        return self.rewards.shape[-1]

    @property
    def structure(self) -> ModelStructure:
        shape = (self.num_states // len(self.exogenous),)
        return super().structure._replace(
            layout=Layout.LATTICE, lattice_shape=shape, has_outcomes=True
        )

    def compute_expected_values(self, values: Float[Array, " S"]) -> Float[Array, "S A"]:
        return self._gather_by_pair(self._compute_post_decision_values(values))

    def compute_greedy_values(
        self, values: Float[Array, " S"], discount: Discount, tie_scale: Array | float = 0.0
    ) -> tuple[Float[Array, " S"], Int[Array, " S"]]:
        """Among many actions, first find the best block of them, which stores no Q-values."""
        chain_size, action_count = len(self.exogenous), self.num_actions
        width = max(n for n in range(1, _MAX_BLOCK_WIDTH + 1) if action_count % n == 0)
        if (
            self.post_decision_indices is not None
            or min(width, action_count // width) < _MIN_BLOCK_DIMENSION
        ):
            return super().compute_greedy_values(values, discount, tie_scale)
        expected = self._compute_post_decision_values(values)[:action_count]
        expected = expected.T.reshape(chain_size, -1, width)
        rewards = self.rewards.reshape(-1, *expected.shape)
        weights = self.compute_discount_weights(discount)
        q = rewards + weights.reshape(-1, chain_size, 1, 1) * expected[None]
        block_maxima = jnp.max(q, axis=-1).reshape(self.num_states, -1)
        # The first block that ties need not hold the maximum itself.
        best = jnp.max(block_maxima, axis=-1)
        threshold = compute_tie_threshold(best, tie_scale)
        block = find_first_above(block_maxima, threshold)
        x, z = jnp.divmod(jnp.arange(self.num_states, dtype=jnp.int32), chain_size)
        q = take(rewards, (x, z, block)) + weights[:, None] * take(expected, (z, block))
        # Fused multiply-adds can round the two evaluations of one Q-value differently.
        offset = find_first_above(q, jnp.minimum(threshold, jnp.max(q, axis=-1)))
        return best, block * width + offset

    def restrict(self, policy: Policy) -> MDP:
        if policy.ndim == 2:
            return super().restrict(policy)
        chain_size = len(self.exogenous)
        if self.post_decision_indices is None:
            z = jnp.arange(self.num_states, dtype=jnp.int32) % chain_size
            post_decision_indices = policy.astype(jnp.int32) * chain_size + z
        else:
            post_decision_indices = select_actions(self.post_decision_indices, policy)
        return self._replace(
            post_decision_indices=post_decision_indices[:, None], **self._restrict_fields(policy)
        )

    def sum_over_outcomes(
        self,
        compute_terms: TermFunction,
        values: Float[Array, " S"],
        action_weights: Float[Array, "S A"] | None = None,
        state_values: Float[Array, " S"] | None = None,
    ) -> tuple[Float[Array, "S A"], ...]:
        state_values = values if state_values is None else state_values
        chain_size, shape = len(self.exogenous), self.rewards.shape
        by_next_z = values.reshape(-1, chain_size).T

        def compute_column(next_z: Array | int) -> tuple[Array, ...]:
            probabilities = jnp.tile(self.exogenous[:, next_z], shape[0] // chain_size)[:, None]
            if action_weights is not None:
                probabilities *= action_weights
            next_values = jnp.repeat(by_next_z[next_z][:, None], chain_size, axis=1)
            terms = compute_terms(
                probabilities, self._gather_by_pair(next_values), state_values[:, None]
            )
            return tuple(jnp.broadcast_to(term, shape) for term in terms)

        def add_column(next_z: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
            return jax.tree.map(jnp.add, sums, compute_column(next_z))

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(compute_column, 0))
        return lax.fori_loop(0, chain_size, add_column, zeros)

    def describe_entries(self, action_weights: Float[Array, "S A"]) -> LatticeEntries:
        chain_size, state_count = len(self.exogenous), self.num_states

        # An aggregate holds every z for a range of x, so the next z does not matter.
        def aggregate(aggregation: Aggregation) -> AggregatedEntries:
            indices, states = aggregation.indices, jnp.arange(state_count, dtype=jnp.int32)
            post_decision_indices = self._gather_by_pair(states.reshape(-1, chain_size))
            diagonal = jnp.sum(
                jnp.where(post_decision_indices == states[:, None], action_weights, 0), axis=1
            )
            diagonal *= take(jnp.diagonal(self.exogenous), states % chain_size)
            rows, columns = (
                jnp.repeat(indices, self.num_actions),
                take(indices, post_decision_indices.ravel()),
            )
            return AggregatedEntries(rows, columns, action_weights.ravel(), diagonal)

        return LatticeEntries(state_count, self.structure.lattice_shape, aggregate)

    def build_sampler(self) -> Sampler:
        chain_size = len(self.exogenous)

        def sample(state: Array, action: Array, key: PRNGKeyArray) -> tuple[Array, Array]:
            x = (
                action
                if self.post_decision_indices is None
                else self.post_decision_indices[state, action] // chain_size
            )
            z = sample_index(self.exogenous[state % chain_size], key)
            return jnp.int32(x) * chain_size + z, self.rewards[state, action]

        return sample

    def _compute_post_decision_values(self, values: Float[Array, " S"]) -> Float[Array, "X Z"]:
        """The expected values, for the next x and the current z."""
        return matmul(values.reshape(-1, len(self.exogenous)), self.exogenous.T)

    def _gather_by_pair(self, table: Array) -> Array:
        """The (S, A) entries of an (X, Z) table at each pair's next x and current z."""
        if self.post_decision_indices is not None:
            return take(table.ravel(), self.post_decision_indices)
        by_action = table[: self.num_actions].T
        repeats = self.num_states // len(by_action)
        return jnp.broadcast_to(by_action, (repeats, *by_action.shape)).reshape(self.rewards.shape)

    def _export_rows(self, states: np.ndarray, actions: np.ndarray) -> sparse.csr_array:
        chain_size = len(self.exogenous)
        x, z = actions.astype(np.int64), states % chain_size
        if self.post_decision_indices is not None:
            x = (
                np.asarray(self.post_decision_indices)[states, actions].astype(np.int64)
                // chain_size
            )
        rows = sparse.csr_array(np.asarray(self.exogenous))[z]
        successors = np.repeat(x * chain_size, np.diff(rows.indptr)) + rows.indices
        shape = states.size, self.nonterminal_mask.size
        return sparse.csr_array((rows.data, successors, rows.indptr), shape)


def _check_next_state(
    checks: Checks,
    next_state: ArrayInput | None,
    shape: tuple[int, ...],
    is_available: Bool[CheckedArray, "S A"],
    describe_pair: Callable[[int, int], str],
) -> tuple[Int[CheckedArray, "X Z A"] | None, Int[CheckedArray, "S A"] | None]:
    """The leaf `next_state`, and the index of each pair's next x and current z."""
    if next_state is None:
        if shape[2] > shape[0]:
            raise ModelError(
                f"Without next_state, action a leads to x = a, so A = {shape[2]} cannot exceed "
                f"X = {shape[0]}."
            )
        return None, None
    given = as_array(next_state, "next_state")
    if given.shape != shape:
        raise ModelError(f"next_state must have the shape of rewards, {shape}, not {given.shape}.")
    stored, in_range = checks.check_indices(
        given.reshape(is_available.shape),
        shape[0],
        is_available,
        lambda *pair: f"next_state at {describe_pair(*pair)}",
    )
    z = np.arange(len(stored), dtype=np.int32)[:, None] % shape[1]
    return stored.reshape(shape), in_range * shape[1] + z
