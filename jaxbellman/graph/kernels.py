"""Serial graph traversals, compiled for the CPU. Their arguments come from `pad_array`."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int

from jaxbellman._backend.host import compile_for_host, loop_over_segment
from jaxbellman._backend.kernels import read_entry, write_entry


class _SearchState(NamedTuple):
    """`cursors` is 0 for an unvisited node, and otherwise 1 more than its next edge."""

    depth: Array
    node: Array
    edge: Array
    cursors: Array
    stack: Array
    order: Array
    order_size: Array


@compile_for_host
def compute_postorder(
    offsets: Int[Array, " N"], successors: Int[Array, " E"], root: Int[Array, ""]
) -> Int[Array, " N"]:
    """The depth-first postorder of a CSR graph: successors come first, except along cycles."""

    def step(state: _SearchState) -> _SearchState:
        depth, node = state.depth, state.node
        cursors = write_entry(state.cursors, node, state.edge + 2)
        stack = write_entry(state.stack, depth, node)
        finished = state.edge == read_entry(offsets, node + 1)
        child = read_entry(successors, state.edge)
        descends = ~finished & (read_entry(cursors, child) == 0)
        parent = read_entry(stack, depth - 1)
        next_node = jnp.where(finished, parent, jnp.where(descends, child, node))
        return _SearchState(
            depth + jnp.int32(descends) - jnp.int32(finished),
            next_node,
            jnp.maximum(read_entry(cursors, next_node) - 1, read_entry(offsets, next_node)),
            cursors,
            stack,
            write_entry(state.order, state.order_size, node),
            state.order_size + jnp.int32(finished),
        )

    zeros, first_edge = jnp.zeros_like(offsets), read_entry(offsets, root)
    initial = _SearchState(jnp.int32(1), root, first_edge, zeros, zeros, zeros, jnp.int32(0))
    return lax.while_loop(lambda state: state.depth > 0, step, initial).order


class _PruningState(NamedTuple):
    kept: Array
    row_counts: Array
    queue: Array
    head: Array
    tail: Array


@compile_for_host
def propagate_removals(
    offsets: Int[Array, " S"],
    incoming_rows: Int[Array, " E"],
    row_states: Int[Array, " R"],
    kept: Int[Array, " R"],
    row_counts: Int[Array, " S"],
    queue: Int[Array, " S"],
    tail: Int[Array, ""],
) -> Int[Array, " R"]:
    """Remove each `kept` row that can enter a state with no kept row, until there is none.

    `row_counts` counts the kept rows of each state, and `queue[:tail]` lists the states with none.
    The result is positive for the rows that remain.
    """

    def remove_row(entry: Array, state: _PruningState) -> _PruningState:
        row = read_entry(incoming_rows, entry)
        source = read_entry(row_states, row)
        kept = write_entry(state.kept, row, read_entry(state.kept, row) - 1)
        removed = read_entry(kept, row) == 0
        count = read_entry(state.row_counts, source) - jnp.int32(removed)
        row_counts = write_entry(state.row_counts, source, count)
        tail = state.tail + jnp.int32(removed & (read_entry(row_counts, source) == 0))
        queue = write_entry(state.queue, state.tail, source)
        return _PruningState(kept, row_counts, queue, state.head, tail)

    def visit_next(state: _PruningState) -> _PruningState:
        state = loop_over_segment(offsets, read_entry(state.queue, state.head), remove_row, state)
        return state._replace(head=state.head + 1)

    initial = _PruningState(kept, row_counts, queue, jnp.int32(0), tail)
    return lax.while_loop(lambda state: state.head < state.tail, visit_next, initial).kept
