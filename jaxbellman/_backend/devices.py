"""Distribution of rows, or of the members of a batch, over a mesh of devices."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import ArrayLike, Int, PyTree, Shaped
lazy from jax._src.mesh import get_concrete_mesh

from jaxbellman._backend.tracing import is_traced
from jaxbellman.errors import ModelError

_REPLICATED = PartitionSpec()


def resolve_mesh(mesh: Mesh | None) -> Mesh:
    """Return `mesh`, else the mesh of `jax.set_mesh`, else one of the devices of all processes."""
    if not isinstance(mesh, Mesh | None):
        raise ModelError(f"mesh must be a jax.sharding.Mesh, not {type(mesh).__name__}.")
    if mesh is None:
        mesh = get_concrete_mesh()
    if mesh.empty:
        return Mesh(np.array(jax.devices()), ("devices",), axis_types=(AxisType.Auto,))
    process_ids = {device.process_index for device in mesh.devices.flat}
    if process_ids != {jax.process_index()} and len(process_ids) != jax.process_count():
        raise ModelError("mesh must contain devices of this process only, or of every process.")
    return mesh


def replicate[Tree](mesh: Mesh | None, tree: Tree) -> Tree:
    """Inside `jit`, return `tree` with a full copy on each device of `mesh`, if there is one."""
    if mesh is None:
        return tree
    sharding = NamedSharding(mesh, _REPLICATED)
    if mesh.explicit_axes:
        tree = jax.reshard(tree, sharding)
    return lax.with_sharding_constraint(tree, sharding) if mesh.auto_axes else tree


def _map_over_devices(
    mesh: Mesh, function: Callable[[Any, Any], Any], sharded: PyTree, replicated: PyTree
) -> PyTree:
    """Call `function(shard of sharded, replicated)` on each device, and concatenate the results."""
    spec = PartitionSpec(mesh.axis_names)
    if mesh.explicit_axes:
        # `shard_map` reshards its arguments along automatic axes only.
        sharded = jax.reshard(sharded, NamedSharding(mesh, PartitionSpec(mesh.explicit_axes)))
        replicated = jax.reshard(replicated, NamedSharding(mesh, _REPLICATED))
    return jax.shard_map(
        function, mesh=mesh, in_specs=(spec, _REPLICATED), out_specs=spec, check_vma=False
    )(sharded, replicated)


def slice_rows(
    array: Shaped[ArrayLike, "S ..."], start: int | Int[Array, ""], count: int
) -> Shaped[Any, "count ..."]:
    """Return `array[start : start + count]`, where `start` may be traced."""
    if is_traced(array, start):
        return lax.dynamic_slice_in_dim(
            jnp.asarray(array), start, count, allow_negative_indices=False
        )
    return np.asarray(array)[start : start + count]


class RowPartition(NamedTuple):
    """An assignment of `shard_size` consecutive rows, out of `row_count`, to each device.

    If the device count does not divide `row_count`, the last shards overlap, so no row is padding.
    A sharded array is the concatenation of the devices' local arrays along the first axis.
    """

    mesh: Mesh
    row_count: int
    shard_size: int

    @classmethod
    def create(cls, mesh: Mesh | None, row_count: int, alignment: int = 1) -> RowPartition:
        """Return the partition with the smallest shards that start at multiples of `alignment`."""
        mesh = resolve_mesh(mesh)
        return cls(mesh, row_count, alignment * -(-row_count // (alignment * mesh.size)))

    @property
    def starts(self) -> Int[np.ndarray, " D"]:
        """The first row of each device."""
        last_start = self.row_count - self.shard_size
        return np.minimum(np.arange(self.mesh.size) * self.shard_size, last_start).astype(np.int32)

    @property
    def local_starts(self) -> dict[jax.Device, int]:
        """The first row of each device of this process."""
        pairs = zip(self.mesh.devices.flat, self.starts.tolist(), strict=True)
        return {device: start for device, start in pairs if device in self.mesh.local_devices}

    def map_shards(self, function: Callable[..., Any], sharded: PyTree, replicated: PyTree) -> Any:
        """Return the sharded results of `function(first row, shard of sharded, replicated)`.

        `function` must not close over arrays: `shard_map` cannot index one that is on the mesh.
        """

        def call(shards: PyTree, replicated: PyTree) -> PyTree:
            (start,), shard = shards
            return function(start, shard, replicated)

        return _map_over_devices(self.mesh, call, (self.starts, sharded), replicated)

    def gather_rows[Tree](self, sharded: Tree) -> Tree:
        """Return all `row_count` rows on every device, from `shard_size` rows on each."""
        remainder = self.row_count % self.shard_size

        def drop_overlap(rows: Array) -> Array:
            chex.assert_axis_dimension(rows, 0, self.mesh.size * self.shard_size)
            tail = rows[len(rows) - remainder :]
            return jnp.concatenate([rows[: self.row_count - remainder], tail])

        return replicate(self.mesh, jax.tree.map(drop_overlap, replicate(self.mesh, sharded)))

    def build_local_shards[Tree](self, build: Callable[[int], Tree]) -> list[Tree]:
        """Put `build(first row)` on each device of this process, one shard at a time."""
        return [jax.device_put(build(start), device) for device, start in self.local_starts.items()]

    def assemble_shards[Tree](self, local_shards: list[Tree]) -> Tree:
        """Return sharded arrays, without a copy, from each process's `build_local_shards`."""
        sharding = NamedSharding(self.mesh, PartitionSpec(self.mesh.axis_names))

        def assemble(*shards: Array) -> Array:
            shape = (self.mesh.size * len(shards[0]), *shards[0].shape[1:])
            return jax.make_array_from_single_device_arrays(shape, sharding, list(shards))

        return jax.tree.map(assemble, *local_shards)


def shard_batch(
    function: Callable[..., Any],
    mesh: Mesh | None = None,
    *,
    in_axes: int | Sequence[int | None] = 0,
) -> Callable[..., Any]:
    """Like `jax.jit(jax.vmap(function))`, with the members of the batch distributed over devices.

    Args:
        function: a function of one member.
        mesh: the devices to use, along all of its axes. By default, those of `jax.set_mesh`, or
            else of all processes.
        in_axes: for each argument, 0 if it has a leading batch axis, or None if members share it.

    Returns:
        A compiled function of a batch of any size B, whose results have a leading axis of size B.
        With several processes, each passes the same arguments and gets all of the results.

    Example:
        >>> solve_batch = jb.shard_batch(jb.solve, in_axes=(None, 0))
        >>> solve_batch(jb.problems.forest(), jnp.array([0.5, 0.9])).values.shape
        (2, 3)
    """
    mesh = resolve_mesh(mesh)
    # Other processes can read only replicated arrays, and an explicit axis cannot be sliced.
    replicate_if_needed = partial(
        replicate, mesh if mesh.is_multi_process or mesh.explicit_axes else None
    )

    @jax.jit
    def call_sharded(*arguments: PyTree) -> PyTree:
        axes = tuple(in_axes) if isinstance(in_axes, Sequence) else (in_axes,) * len(arguments)
        batch_size = _get_batch_size(arguments, axes)
        batched = {i: arguments[i] for i, axis in enumerate(axes) if axis == 0}
        shared = {i: arguments[i] for i, axis in enumerate(axes) if axis is None}
        # A gradient has the sharding that its argument has here.
        batched = replicate_if_needed(batched)
        if padding := -batch_size % mesh.size:
            # The padding repeats the last member, so it fails only if the batch does.
            members = np.minimum(np.arange(batch_size + padding), batch_size - 1)
            batched = jax.tree.map(lambda leaf: leaf[members], batched)

        def call_member(member: dict[int, PyTree], shared: dict[int, PyTree]) -> PyTree:
            return function(*((member | shared)[i] for i in range(len(axes))))

        results = _map_over_devices(mesh, jax.vmap(call_member, (0, None)), batched, shared)
        return jax.tree.map(lambda leaf: leaf[:batch_size], replicate_if_needed(results))

    return call_sharded


def _get_batch_size(arguments: tuple[PyTree, ...], axes: tuple[int | None, ...]) -> int:
    if len(axes) != len(arguments) or any(axis not in (0, None) for axis in axes):
        raise ModelError(f"in_axes needs 0 or None for each of {len(arguments)} arguments.")
    batched = [argument for argument, axis in zip(arguments, axes, strict=True) if axis == 0]
    shapes = [leaf.shape for leaf in jax.tree.leaves(batched)]
    if len({shape[:1] for shape in shapes}) != 1 or shapes[0][:1] in ((), (0,)):
        raise ModelError(f"A batch needs arrays with one leading size above 0, not {shapes}.")
    return shapes[0][0]
