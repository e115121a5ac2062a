"""Model forms whose states are distributed over a mesh of devices.

Each device computes the rows of its own states, and all receive the gathered result. So solvers see
ordinary arrays of length S, take the same branches on every device, and return results that every
process can read.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jaxtyping import Float, Int, PRNGKeyArray, PyTree, UInt32
lazy from scipy.sparse import csr_array, vstack

from jaxbellman._backend.devices import RowPartition, replicate, slice_rows
from jaxbellman.errors import ModelError
from jaxbellman.models.base import MDP, Discount, Fields, Policy, TermFunction
from jaxbellman.models.functional import FunctionalMDP, map_state_blocks
from jaxbellman.models.rounding import Rounding
from jaxbellman.models.sampling import Sampler
from jaxbellman.models.structure import ModelStructure
from jaxbellman.models.validation import Checks

_EDIT_ADVICE = "Change the model before shard, or the data that shard_rows reads."


class ShardedMDP(MDP):
    """A table model, of which each device holds one part.

    Parts overlap and repeat shared arrays, so an edit of their leaves need not describe any model.
    A checksum detects such an edit, and the model is then invalid.

    Attributes:
        parts: a part whose leaves are sharded arrays. See `parts.py`.
        part_rounding: the counts of each part.
    """

    static_fields = ("partition",)
    _input_arrays = ("parts", "part_rounding", "checksums", "labels")
    _input_static = ()
    _arrays = ("parts", "nonterminal_mask", "rounding", "labels")

    partition: RowPartition
    parts: MDP
    part_rounding: Rounding
    checksums: UInt32[Array, " D"]

    def __init__(self, partition: RowPartition, parts: MDP, part_rounding: Rounding) -> None:
        self._initialize(Checks(), partition=partition, parts=parts, part_rounding=part_rounding)

    def _build(self, checks: Checks, **arguments: Any) -> tuple[Fields, Fields]:
        expected_checksums = arguments.pop("checksums", None)
        checksums, nonterminal_mask, rounding = _summarize_parts(**arguments)
        if expected_checksums is not None:
            checks.require(
                expected_checksums.dtype == checksums.dtype and checksums == expected_checksums,
                lambda *_: f"The leaves of a sharded table were changed. {_EDIT_ADVICE}",
            )
        derived = {"nonterminal_mask": nonterminal_mask, "rounding": rounding}
        return arguments | {"checksums": checksums}, derived

    def _get_arguments(self, checks: Checks, changes: Mapping[str, Any]) -> Fields:
        if changes:
            raise ModelError(f"A sharded table cannot replace {', '.join(changes)}. {_EDIT_ADVICE}")
        names = "partition", "parts", "part_rounding", "checksums"
        return {name: self.__dict__[name] for name in names}

    def negate_rewards(self) -> Self:
        if self.validate() is self:
            return super().negate_rewards()
        # `validate` may only have flagged a changed leaf, so its result goes into the counts.
        terms = jnp.where(self.validate().is_valid, self.part_rounding.terms, jnp.nan)
        rounding = self.part_rounding._replace(terms=terms)
        negated = type(self)(self.partition, self.parts.negate_rewards(), rounding)
        return negated.attach_labels(self.labels)

    @property
    def _state_array(self) -> jax.ShapeDtypeStruct:
        stacked = self.parts.nonterminal_mask
        return jax.ShapeDtypeStruct((*stacked.shape[:-1], self.partition.row_count), stacked.dtype)

    @property
    def num_actions(self) -> int:
        return self.parts.num_actions

    @property
    def structure(self) -> ModelStructure:
        return super().structure._replace(
            row_width=self.parts.structure.row_width, has_outcomes=True
        )

    @jax.jit
    def compute_expected_values(self, values: Float[Array, " S"]) -> Float[Array, "S A"]:
        return self._gather_parts(type(self.parts).compute_expected_values, values)

    @jax.jit
    def compute_q_values(
        self, values: Float[Array, " S"], discount: Discount
    ) -> Float[Array, "S A"]:
        return self._gather_parts(type(self.parts).compute_q_values, values, discount)

    @jax.jit
    def compute_greedy_values(
        self, values: Float[Array, " S"], discount: Discount, tie_scale: Array | float = 0.0
    ) -> tuple[Float[Array, " S"], Int[Array, " S"]]:
        compute = type(self.parts).compute_greedy_values
        return self._gather_parts(compute, values, discount, tie_scale)

    @jax.jit
    def compute_policy_values(
        self, values: Float[Array, " S"], discount: Discount, actions: Int[Array, " S"]
    ) -> Float[Array, " S"]:
        return self._gather_parts(type(self.parts).compute_policy_values, values, discount, actions)

    def sum_over_outcomes(  # type: ignore[override]
        self, compute_terms: TermFunction, values: Float[Array, " S"]
    ) -> tuple[Float[Array, "S A"], ...]:
        def sum_part(part: Any, values: Array, state_values: Array) -> tuple[Array, ...]:
            return part.sum_over_outcomes(compute_terms, values, state_values=state_values)

        return self._gather_parts(sum_part, values, values)

    def sum_over_actions(
        self, compute_terms: Callable[..., Float[Array, "N C"]], values: Float[Array, " S"]
    ) -> Float[Array, "S C"]:
        return self._gather_parts(lambda part, x: part.sum_over_actions(compute_terms, x), values)

    @jax.jit
    def restrict(self, policy: Policy) -> MDP:
        def restrict_part(part: MDP, rounding: Rounding, policy: Policy) -> tuple[MDP, Rounding]:
            chain = part._replace(rounding=rounding).restrict(policy)
            return _drop_rounding(chain), jax.tree.map(jnp.atleast_1d, chain.rounding)

        parts, part_rounding = self._map_parts(restrict_part, self.rounding, policy)
        rounding = _combine_rounding(self.partition.mesh, part_rounding)
        return self._replace(parts=parts, rounding=rounding, labels=None)

    @jax.jit
    def add_state_rewards(self, bonus: Float[Array, " S"]) -> MDP:
        parts = self._map_parts(lambda part, _, bonus: part.add_state_rewards(bonus), None, bonus)
        return self._replace(parts=parts)

    def build_sampler(self) -> Sampler:
        """Each device samples from one of its rows, and the sample of the state's owner is used."""
        partition = self.partition

        def sample_part(start: Array, part: MDP, arguments: tuple[Array, ...]) -> PyTree:
            state, action, key = arguments
            local_state = jnp.clip(jnp.int32(state) - start, 0, partition.shard_size - 1)
            return jax.tree.map(jnp.atleast_1d, part.build_sampler()(local_state, action, key))

        def sample(state: Array, action: Array, key: PRNGKeyArray) -> tuple[Array, Array]:
            samples = partition.map_shards(sample_part, self.parts, (state, action, key))
            successors, rewards = replicate(partition.mesh, samples)
            owner = state // partition.shard_size
            return successors[owner], rewards[owner]

        return sample

    def _map_parts(self, compute: Callable[..., PyTree], shared: PyTree, *by_state: Any) -> PyTree:
        """Return the sharded results of `compute(part, shared, *the part's rows of by_state)`."""
        row_count = self.partition.shard_size

        def compute_part(start: Array, part: MDP, replicated: PyTree) -> PyTree:
            def select_rows(array: Array) -> Array:
                # A part with uneven rows has one extra state.
                padding = [(0, part.num_states - row_count)] + [(0, 0)] * (array.ndim - 1)
                return jnp.pad(slice_rows(array, start, row_count), padding)

            shared, by_state = replicated
            return compute(part, shared, *(select_rows(x) if x.ndim else x for x in by_state))

        return self.partition.map_shards(compute_part, self.parts, (shared, by_state))

    def _gather_parts(self, compute: Callable[..., PyTree], shared: PyTree, *by_state: Any) -> Any:
        """Like `_map_parts`, for results with one row a state, which every device receives."""

        def compute_rows(*arguments: Any) -> PyTree:
            return jax.tree.map(lambda rows: rows[: self.partition.shard_size], compute(*arguments))

        return self.partition.gather_rows(self._map_parts(compute_rows, shared, *by_state))

    @jax.jit
    def _compute_rewards(self) -> Float[Array, "S A"]:
        return self._gather_parts(lambda part, _: part.rewards, None)

    def _export_rows(self, states: np.ndarray, actions: np.ndarray) -> csr_array:
        blocks, order = self._map_on_host(type(self.parts)._export_rows, states, actions)
        return vstack(blocks, format="csr")[order]

    def _list_outcomes(
        self, states: np.ndarray, actions: np.ndarray
    ) -> tuple[csr_array, np.ndarray] | None:
        listed, order = self._map_on_host(type(self.parts)._list_outcomes, states, actions)
        if listed[0] is None:
            return None
        rows = vstack([block for block, _ in listed], format="csr")
        rewards = np.concatenate([block for _, block in listed])
        return rows[order], csr_array((rewards, rows.indices, rows.indptr), rows.shape)[order].data

    def _map_on_host(
        self, compute: Callable[..., Any], states: np.ndarray, actions: np.ndarray
    ) -> tuple[list[Any], Int[np.ndarray, " R"]]:
        """Return each `compute(part, local states, actions)`, and each pair's index among them."""
        mesh, starts = self.partition.mesh, self.partition.starts
        parts = _replicate_compiled(mesh, self.parts) if mesh.is_multi_process else self.parts
        parts = jax.tree.map(lambda x: np.asarray(x).reshape(mesh.size, -1, *x.shape[1:]), parts)
        owners, results = np.searchsorted(starts, states, side="right") - 1, []
        for owner, start in enumerate(starts):
            part = jax.tree.map(lambda leaf, owner=owner: leaf[owner], parts)
            # With the whole model's mask, a part's rows have a column for every state.
            part = part._replace(nonterminal_mask=self.nonterminal_mask)
            results.append(compute(part, states[owners == owner] - start, actions[owners == owner]))
        return results, np.argsort(np.argsort(owners, kind="stable"))


_replicate_compiled = jax.jit(replicate, static_argnums=0)


@partial(jax.jit, static_argnums=0)
def _summarize_parts(
    partition: RowPartition, parts: MDP, part_rounding: Rounding
) -> tuple[UInt32[Array, " D"], Float[Array, " S"], Rounding]:
    """Return the checksum of each part, and the whole model's `nonterminal_mask` and `rounding`."""

    def summarize_part(start: Array, shard: tuple[MDP, Rounding], _: None) -> tuple[Array, Array]:
        return _compute_checksum(shard)[None], shard[0].nonterminal_mask[: partition.shard_size]

    sharded = lax.stop_gradient((parts, part_rounding))
    checksums, mask = partition.map_shards(summarize_part, sharded, None)
    rounding = _combine_rounding(partition.mesh, part_rounding)
    return replicate(partition.mesh, checksums), partition.gather_rows(mask), rounding


def _compute_checksum(tree: PyTree) -> UInt32[Array, ""]:
    """Hash every 32-bit word of the leaves with its index, by MurmurHash3's finalizer, and sum."""
    checksum = jnp.uint32(1)
    for leaf in jax.tree.leaves(tree):
        leaf = leaf.astype(jnp.float32) if leaf.dtype.itemsize < 4 else leaf
        words = lax.bitcast_convert_type(leaf, jnp.uint32).ravel()
        hashes = words + jnp.arange(words.size, dtype=jnp.uint32) * np.uint32(0x9E3779B1)
        for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
            hashes = (hashes ^ hashes >> shift) * np.uint32(factor)
        checksum = 31 * checksum + hashes.sum(dtype=jnp.uint32)
    return checksum


def _drop_rounding(part: MDP) -> MDP:
    """Remove the scalar counts, also from a model that `part` wraps: they cannot be sharded."""

    def is_rounding(node: object) -> bool:
        return isinstance(node, Rounding)

    return jax.tree.map(lambda node: None if is_rounding(node) else node, part, is_leaf=is_rounding)


def _combine_rounding(mesh: Mesh, part_rounding: Rounding) -> Rounding:
    """Return the largest counts of any part. If one part is invalid, so is the whole."""
    counts = replicate(mesh, lax.stop_gradient(part_rounding))
    return Rounding(*(jnp.where(jnp.isnan(x).any(), jnp.nan, jnp.max(x)) for x in counts))


class ShardedFunctionalMDP(FunctionalMDP):
    """A functional model, of which each device evaluates `step` at its own states."""

    static_fields = ("partition",)
    partition: RowPartition

    def _build(self, checks: Checks, **arguments: Any) -> tuple[Fields, Fields]:
        inputs, derived = super()._build(checks, **arguments)
        return inputs | {"partition": arguments["partition"]}, derived

    def _get_arguments(self, checks: Checks, changes: Mapping[str, Any]) -> Fields:
        return super()._get_arguments(checks, changes) | {"partition": self.partition}

    @jax.jit
    def compute_expected_values(self, values: Float[Array, " S"]) -> Float[Array, "S A"]:
        return self._gather_parts(_FunctionalPart.compute_expected_values, values)

    @jax.jit
    def compute_q_values(
        self, values: Float[Array, " S"], discount: Discount
    ) -> Float[Array, "S A"]:
        return self._gather_parts(_FunctionalPart.compute_q_values, values, discount)

    @jax.jit
    def compute_greedy_values(
        self, values: Float[Array, " S"], discount: Discount, tie_scale: Array | float = 0.0
    ) -> tuple[Float[Array, " S"], Int[Array, " S"]]:
        compute = _FunctionalPart.compute_greedy_values
        return self._gather_parts(compute, values, discount, tie_scale)

    def sum_over_outcomes(
        self,
        compute_terms: TermFunction,
        values: Float[Array, " S"],
        action_weights: Float[Array, "S A"] | None = None,
    ) -> tuple[Float[Array, "S A"], ...]:
        def sum_part(part: MDP, *arguments: Any) -> tuple[Array, ...]:
            return part.sum_over_outcomes(compute_terms, *arguments)

        return self._gather_parts(sum_part, values, action_weights)

    def _gather_parts(self, compute: Callable[..., PyTree], *arguments: PyTree) -> Any:
        """Gather the rows that `compute(part, *arguments)` returns on each device."""

        def compute_part(start: Array, _: None, replicated: tuple[MDP, PyTree]) -> PyTree:
            mdp, arguments = replicated
            return compute(
                _FunctionalPart._from_validated_fields(**mdp.__dict__, start=start), *arguments
            )

        sharded = self.partition.map_shards(compute_part, None, (self, arguments))
        return self.partition.gather_rows(sharded)


class _FunctionalPart(FunctionalMDP):
    """The whole model, whose passes cover only one device's states, from `start`."""

    parameter_fields = ("start",)
    static_fields = ("partition",)
    start: Int[Array, ""]
    partition: RowPartition

    def _map_blocks[Result](self, compute: Callable[[Array], Result]) -> Result:
        row_count = self.partition.shard_size
        return map_state_blocks(compute, self.start, row_count, self._block_size, self.num_states)


def get_mesh(mdp: MDP) -> Mesh | None:
    """Return the mesh over which `mdp` is sharded, if any."""
    return mdp.partition.mesh if isinstance(mdp, ShardedMDP | ShardedFunctionalMDP) else None
