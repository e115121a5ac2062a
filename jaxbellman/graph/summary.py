"""A summary of a transition graph: the states by distance to a goal, and aggregates of states.

It is computed on the host, from which transitions exist and nothing else, and affects speed alone.
Its shapes depend only on the model's shapes, so a new graph compiles nothing.
"""

from dataclasses import replace
from hashlib import sha1
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int
lazy from scipy import sparse
lazy from scipy.sparse.csgraph import breadth_first_order

from jaxbellman._backend.tracing import get_array_namespace
from jaxbellman.graph.aggregation import aggregate_graph, build_trivial_aggregation, get_band_layout
from jaxbellman.linalg.band import BandLayout
from jaxbellman.linalg.operator import Aggregation

# A large graph of at most this depth mixes quickly, and is not analysed further.
_MAX_SHALLOW_DEPTH = 10
_MIN_SHALLOW_SIZE = 1000
# A training loop rebuilds one graph at every step, so recent summaries are cached.
_CACHE: dict[tuple[object, ...], GraphSummary] = {}
_CACHE_SIZE = 4


class GraphSummary(NamedTuple):
    """A goal is a state that is never left.

    Attributes:
        order: the states that can reach a goal, nearest first, and then the others.
        reaching_count: the number of those states, or 0 if they are not the majority.
        sweep_depth: about how many Gauss-Seidel sweeps propagate a goal's value to the farthest.
    """

    order: Int[Array, " S"]
    reaching_count: Int[Array, ""]
    sweep_depth: Int[Array, ""]
    aggregation: Aggregation

    def clip_indices(self) -> GraphSummary:
        """Return a summary that causes no out-of-range access, whatever its arrays hold."""
        xp, size, old = get_array_namespace(self), self.order.size, self.aggregation

        def clip(array: Array, low: int, high: int | Array) -> Array:
            return xp.clip(xp.asarray(array).astype(jnp.int32), low, high)

        index = clip(old.bandwidth_index, 0, len(old.layout.bandwidths) - 1)
        max_counts = [min(size, old.layout.get_max_size(w)) for w in old.layout.bandwidths]
        count = clip(old.count, 1, xp.asarray(max_counts, jnp.int32)[index])
        indices = clip(old.indices, 0, count - 1)
        return GraphSummary(
            clip(self.order, 0, size - 1),
            clip(self.reaching_count, 0, size),
            clip(self.sweep_depth, 0, size),
            replace(old, indices=indices, count=count, bandwidth_index=index),
        )


def build_trivial_summary(size: int, entry_count: int) -> GraphSummary:
    """Return the summary of an unknown graph."""
    aggregation = build_trivial_aggregation(size, get_band_layout(size, entry_count))
    return _build_summary(np.arange(size), 0, 0, aggregation)


def summarize_graph(starts: np.ndarray, successors: np.ndarray) -> GraphSummary:
    """Summarise the graph in which state s leads to `successors[starts[s]:starts[s + 1]]`."""
    size = starts.size - 1
    buffers = (np.ascontiguousarray(array).data for array in (starts, successors))
    key = tuple(sha1(buffer, usedforsecurity=False).digest() for buffer in buffers)
    if (summary := _CACHE.pop(key, None)) is None:
        graph = sparse.csr_array((np.ones(successors.size), successors, starts), (size, size))
        if size > _MIN_SHALLOW_SIZE and any(_is_shallow(graph, root) for root in (0, size // 2)):
            summary = build_trivial_summary(size, successors.size)
        else:
            summary = _analyse_graph(graph.tocoo(), get_band_layout(size, successors.size))
    _CACHE[key] = summary
    for old_key in list(_CACHE)[:-_CACHE_SIZE]:
        _CACHE.pop(old_key, None)
    return summary


def _build_summary(
    order: np.ndarray, reaching_count: int, sweep_depth: int, aggregation: Aggregation
) -> GraphSummary:
    arrays = (np.asarray(x, np.int32) for x in (order, reaching_count, sweep_depth))
    return GraphSummary(*arrays, aggregation=aggregation)  # type: ignore[arg-type, misc]


def _analyse_graph(edges: sparse.coo_array, layout: BandLayout) -> GraphSummary:
    size, is_move = edges.shape[0], edges.row != edges.col
    coordinates = edges.row[is_move], edges.col[is_move]
    graph = sparse.csr_array((np.ones(is_move.sum(), np.float32), coordinates), edges.shape)
    graph.data[:] = 1
    order, reaching_count, depth = _order_by_goal_distance(graph)
    aggregation = aggregate_graph(graph, layout)
    # Where Newton steps are direct solves, each costs only a few sweeps.
    sweep_depth = min(depth // 2, 16) if aggregation.count == size else depth // 2
    reaching_count = reaching_count if 2 * reaching_count > size else 0
    return _build_summary(order, reaching_count, sweep_depth, aggregation)


def _search_breadth_first(graph: sparse.csr_array, root: int) -> tuple[np.ndarray, int]:
    """Return the nodes in breadth-first order, and the distance to the last."""
    order, parents = breadth_first_order(graph, root)
    node, depth = order[-1], 0
    while node != root:
        node, depth = parents[node], depth + 1
    return order, depth


def _is_shallow(graph: sparse.csr_array, root: int) -> bool:
    order, depth = _search_breadth_first(graph, root)
    return 2 * order.size > graph.shape[0] and depth <= _MAX_SHALLOW_DEPTH


def _order_by_goal_distance(graph: sparse.csr_array) -> tuple[np.ndarray, int, int]:
    """Return the order, the number of states that reach a goal, and the largest distance."""
    size = graph.shape[0]
    goals = sparse.csr_array((np.diff(graph.indptr) == 0)[None].astype(np.float32))
    reversed_graph = sparse.vstack([graph.T.tocsr(), goals], format="csr")
    reversed_graph.resize((size + 1, size + 1))
    order, depth = _search_breadth_first(reversed_graph, size)
    unreaching = np.setdiff1d(np.arange(size), order, assume_unique=True)
    return np.concatenate([order[1:], unreaching]), order.size - 1, depth
