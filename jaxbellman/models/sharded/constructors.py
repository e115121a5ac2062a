"""Constructors of sharded models: from a whole model, or from a function that returns its rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jaxtyping import Int, PyTree

from jaxbellman._backend.devices import RowPartition
from jaxbellman._backend.memory import check_memory
from jaxbellman._backend.processes import gather_messages, run_collectively
from jaxbellman._backend.programs import trace_function
from jaxbellman._backend.tracing import get_array_namespace, is_traced
from jaxbellman.errors import ModelError
from jaxbellman.models.arguments import check_model
from jaxbellman.models.base import MDP
from jaxbellman.models.factored import FactoredMDP
from jaxbellman.models.functional import WORKING_VECTORS, FunctionalMDP
from jaxbellman.models.rounding import Rounding
from jaxbellman.models.sharded.forms import ShardedFunctionalMDP, ShardedMDP, get_mesh
from jaxbellman.models.sharded.parts import (
    PartShape,
    Start,
    build_part,
    compute_part_shape,
    extract_part,
)
from jaxbellman.models.validation import ArrayInput

type _PartBuilder = Callable[[Start], tuple[MDP, Rounding]]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _PartExtractor:
    mdp: MDP
    shape: PartShape = field(metadata={"static": True})

    def __call__(self, start: Start) -> tuple[MDP, Rounding]:
        return extract_part(self.mdp, self.shape, start), self.mdp.rounding


def shard(mdp: MDP, mesh: Mesh | None = None) -> MDP:
    """Return the same model with its states distributed over devices. Every solver takes it.

    With several processes, each passes the same model and keeps only its own rows. For a table
    that no single process can hold, use `shard_rows`.

    Args:
        mdp: a model of any built-in form and size. It may be built from traced arrays.
        mesh: the devices to use, along all of its axes. By default, those of `jax.set_mesh`, or
            else of all processes.

    Returns:
        A model with the same states, actions and labels. The leaves of a sharded table must not
        be edited: to change or differentiate its numbers, do so before this call.

    Example:
        >>> jb.solve(jb.shard(jb.problems.forest()), 0.9).policy.tolist()
        [0, 0, 0]
    """
    validated = check_model(mdp)
    alignment = len(validated.exogenous) if isinstance(validated, FactoredMDP) else 1
    partition = RowPartition.create(mesh, validated.num_states, alignment)
    if get_mesh(mdp) == partition.mesh:
        return mdp
    if isinstance(mdp, FunctionalMDP):
        return mdp._map_modes(
            lambda mdp: ShardedFunctionalMDP._from_validated_fields(
                **(mdp.__dict__ | {"partition": partition})
            )
        )
    build = _PartExtractor(validated.drop_labels(), compute_part_shape(validated, partition))
    create = _create_on_devices if is_traced(validated) else _create_on_host
    return create(partition, build).attach_labels(mdp.labels)


def shard_rows(
    rows: Callable[[Int[np.ndarray | Array, " N"]], Mapping[str, ArrayInput]],
    num_states: int,
    mesh: Mesh | None = None,
) -> MDP:
    """Build a sharded table, of which each process computes and checks only its own rows.

    Args:
        rows: maps N consecutive states to a dict of the arguments of `SparseMDP` or of `DenseMDP`,
            with N rows each. If they depend on traced values, it is called with traced states, and
            must use `jax.numpy`.
        num_states: the number of states of the whole model.
        mesh: as for `shard`.

    Returns:
        A model as `shard` returns it.

    Raises:
        ModelError: in every process, if a concrete row of any process is invalid.

    Example:
        >>> def build_rows(states):
        ...     successors = (states[:, None, None] + 1) % 8
        ...     ones = np.ones(successors.shape)
        ...     return dict(successors=successors, probabilities=ones, rewards=states == 0)
        >>> jb.shard_rows(build_rows, 8).num_states
        8
    """
    if not isinstance(num_states, int | np.integer) or not 0 < num_states < 2**31:
        raise ModelError(f"num_states is {num_states!r}. It must be an integer from 1 to 2³¹ - 1.")
    partition = RowPartition.create(mesh, int(num_states))

    def build(start: Start, row_count: int = partition.shard_size) -> tuple[MDP, Rounding]:
        xp = get_array_namespace(start)
        states = xp.asarray(start, int) + xp.arange(row_count)
        # Traced checks name no state.
        return build_part(
            rows(states), int(start) if xp is np else 0, row_count, partition.row_count
        )

    first_row = run_collectively(
        partition.mesh, lambda: build(min(partition.local_starts.values()), 1)[0]
    )
    run_collectively(partition.mesh, lambda: _check_local_memory(partition, first_row))
    if is_traced(first_row):
        return _create_on_devices(partition, trace_function(build, np.int32(0)))
    return _create_on_host(partition, build)


def _check_local_memory(partition: RowPartition, row: MDP) -> None:
    """Refuse parts that cannot fit, given a part with one `row`."""
    table_bytes = partition.shard_size * sum(leaf.nbytes for leaf in jax.tree.leaves(row))
    vector_bytes = partition.row_count * WORKING_VECTORS * row.dtype.itemsize
    # CPU devices share their machine's memory.
    devices = partition.mesh.local_devices
    byte_count = (table_bytes + vector_bytes) * (
        len(devices) if devices[0].platform == "cpu" else 1
    )
    description = f"This process's part of {partition.row_count:,} states"
    check_memory(byte_count, description, "Use more machines, or a FunctionalMDP.")


def _build_shard(build: _PartBuilder, start: Start) -> tuple[MDP, Rounding]:
    """Give the scalar counts an axis, along which the devices' counts are concatenated."""
    part, rounding = build(start)
    return part, Rounding(*(get_array_namespace(x).atleast_1d(x) for x in rounding))


def _create_on_devices(partition: RowPartition, build: _PartBuilder) -> MDP:
    """`build` is a pytree that closes over no array."""
    return ShardedMDP(partition, *_build_shards(partition, build))


@partial(jax.jit, static_argnums=0)
def _build_shards(partition: RowPartition, build: _PartBuilder) -> tuple[MDP, Rounding]:
    shards = partition.map_shards(lambda start, _, build: _build_shard(build, start), None, build)
    # Without the barrier, XLA could compute a leaf again for the checksum, with other roundings.
    return lax.optimization_barrier(shards)


def _create_on_host(partition: RowPartition, build: _PartBuilder) -> MDP:
    def describe_layout(shard: PyTree) -> str:
        return " ".join(f"{leaf.dtype}{list(leaf.shape)}" for leaf in jax.tree.leaves(shard[0]))

    with jax.core.eval_context():
        shards = run_collectively(
            partition.mesh, lambda: partition.build_local_shards(partial(_build_shard, build))
        )
        messages = gather_messages(partition.mesh, "\n".join(set(map(describe_layout, shards))))
        if len(layouts := sorted(set("\n".join(messages).splitlines()))) > 1:
            raise ModelError(
                f"All parts need the same shapes and dtypes, not {' and '.join(layouts)}."
            )
        return ShardedMDP(partition, *partition.assemble_shards(shards))
