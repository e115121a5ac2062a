"""How the members of a `jax.vmap` batch are executed. None of these calls is differentiable."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxbellman._backend.kernels import run_as_kernel


def call_with_sequential_vmap[Result](
    function: Callable[..., Result],
    *arguments: Any,
    get_block_size: Callable[[int], int] = lambda batch_size: 1,
) -> Result:
    """Call `function`, such that `jax.vmap` runs one block of members after another.

    A vectorised loop takes every branch of every `cond`, runs as long as its slowest member, and
    holds every member's workspace at once. A block of one member has none of these costs.
    """
    function = jax.jit(function)
    call = custom_vmap(function)

    @call.def_vmap
    def map_blocks(batch_size: int, is_batched: Any, *batch: Any) -> tuple[Any, Any]:
        leaves, tree = jax.tree.flatten(batch)
        batched = {i: leaves[i] for i, flag in enumerate(jax.tree.leaves(is_batched)) if flag}
        block_size = get_block_size(batch_size)

        def call_member(member: dict[int, Array]) -> Any:
            inputs = jax.tree.unflatten(tree, [member.get(i, x) for i, x in enumerate(leaves)])
            return function(*inputs) if block_size > 1 else call(*inputs)

        if batched:
            result = lax.map(
                call_member, batched, batch_size=block_size if block_size > 1 else None
            )
        else:
            result = call(*batch)
        return result, jax.tree.map(lambda _: bool(batched), result)

    return call(*arguments)


def run_kernel_in_lanes(
    loop: Callable[[Any], Array], inputs: Any, get_lane_count: Callable[[int], int]
) -> Array:
    """Run `loop(inputs)` as a kernel, such that `jax.vmap` puts members in its SIMD lanes.

    Each floating input then has an extra last axis, of length 1 if the members share it, and the
    result must have a full one. Members that differ in an integer input run sequentially instead.
    """
    run_sequentially = partial(call_with_sequential_vmap, partial(run_as_kernel, loop))
    call = custom_vmap(run_sequentially)

    @call.def_vmap
    def map_lanes(batch_size: int, flags: Any, inputs: Any) -> tuple[Array, bool]:
        (is_batched,), lane_count = flags, get_lane_count(batch_size)
        pairs = zip(jax.tree.leaves(inputs), jax.tree.leaves(is_batched), strict=True)
        batched = [leaf for leaf, flag in pairs if flag]
        if not batched:
            return call(inputs), False
        if lane_count > 1 and all(map(_is_floating, batched)):
            run_groups = partial(_run_lane_groups, loop, batch_size, lane_count, is_batched)
            return call_with_sequential_vmap(run_groups, inputs), True
        axes = jax.tree.map(lambda flag: 0 if flag else None, is_batched)
        return jax.vmap(run_sequentially, (axes,))(inputs), True

    return call(inputs)


def _is_floating(array: Array) -> bool:
    return jnp.issubdtype(jnp.result_type(array), jnp.floating)


def _run_lane_groups(
    loop: Callable[[Any], Array], batch_size: int, lane_count: int, is_batched: Any, inputs: Any
) -> Array:
    def run_group(members: Array) -> Array:
        def add_lane_axis(flag: bool, array: Array) -> Array:
            if flag:
                return jnp.moveaxis(array[members], 0, -1)
            return array[..., None] if _is_floating(array) else array

        result = run_as_kernel(loop, jax.tree.map(add_lane_axis, is_batched, inputs))
        return jnp.moveaxis(result, -1, 0)

    # The last member pads the last group.
    members = jnp.minimum(jnp.arange(batch_size + -batch_size % lane_count), batch_size - 1)
    return lax.collapse(lax.map(run_group, members.reshape(-1, lane_count)), 0, 2)[:batch_size]


@custom_vmap
def compute_batch_maximum(array: Array) -> Array:
    """Return `array` or, under `jax.vmap`, its maximum over the batch, shared by all members."""
    return array


@compute_batch_maximum.def_vmap
def _reduce_batch(batch_size: int, is_batched: list[bool], array: Array) -> tuple[Array, bool]:
    return compute_batch_maximum(jnp.nanmax(array, axis=0) if is_batched[0] else array), False
