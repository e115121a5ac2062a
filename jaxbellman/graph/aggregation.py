"""Aggregation of neighbouring nodes, until the graph of the aggregates is a narrow band."""

import numpy as np
lazy from scipy import sparse
lazy from scipy.sparse.csgraph import connected_components, reverse_cuthill_mckee

from jaxbellman.linalg.band import BandLayout, get_storage_size
from jaxbellman.linalg.operator import Aggregation

_NARROW_BANDWIDTH = 4
# This many entries are cheap enough for any model, and give a small ring a direct solve.
_MIN_BUDGET = 2**16


def get_band_layout(size: int, entry_count: int) -> BandLayout:
    """Return the storage for a coarse matrix. It follows from shapes, so no graph recompiles."""
    # A planar graph in w² aggregates has a bandwidth near w, so factorising takes w⁴ operations.
    wide = 8 * max(2, round((16 * entry_count) ** 0.25 / 8))
    budget = max(entry_count // 2, get_storage_size(wide**2, wide), _MIN_BUDGET)
    capacity = min(get_storage_size(size, wide), budget)
    return BandLayout(
        (_NARROW_BANDWIDTH, wide), max(get_storage_size(size, _NARROW_BANDWIDTH), capacity)
    )


def build_trivial_aggregation(size: int, layout: BandLayout) -> Aggregation:
    """Return one aggregate, or one for each node if they are so few that any order fits."""
    wide = layout.bandwidths[-1]
    if size <= min(wide, layout.get_max_size(wide)):
        return _build_aggregation(np.arange(size), size, len(layout.bandwidths) - 1, layout)
    return _build_aggregation(np.zeros(size), 1, 0, layout)


def aggregate_graph(graph: sparse.csr_array, layout: BandLayout) -> Aggregation:
    """Merge neighbours until the aggregates form a band that fits `layout`."""
    # A hub, such as a restart state, is adjacent to everything. Its edges are a change of low
    # rank, which costs a Krylov method a step or two, so they are omitted.
    edges = graph + graph.T
    degrees = np.diff(edges.indptr)
    without_hubs = sparse.diags_array((degrees <= 8 * degrees.mean() + 8).astype(np.float32))
    edges = (without_hubs @ edges @ without_hubs).tocoo()
    indices, random = np.arange(graph.shape[0]), np.random.default_rng(0)
    while True:
        count = edges.shape[0]
        ranks = [np.argsort(reverse_cuthill_mckee(edges.tocsr(), True)), np.arange(count)]
        widths = [np.abs(rank[edges.row] - rank[edges.col]).max(initial=0) + 1 for rank in ranks]
        rank, width = ranks[np.argmin(widths)], min(widths)
        for bandwidth_index, bandwidth in enumerate(layout.bandwidths):
            if width <= bandwidth and count <= layout.get_max_size(bandwidth):
                return _build_aggregation(rank[indices], count, bandwidth_index, layout)
        # The bandwidth of a planar graph shrinks as the square root of the number of aggregates.
        target = min(count * min(0.8, (bandwidth / width) ** 2), layout.get_max_size(bandwidth))
        merged = _merge_neighbours(edges, np.bincount(indices), count - int(target), random)
        rows, columns, count = merged[edges.row], merged[edges.col], merged.max() + 1
        is_external = rows != columns
        coordinates = rows[is_external], columns[is_external]
        edges = sparse.csr_array((edges.data[is_external], coordinates), (count, count)).tocoo()
        indices = merged[indices]


def _build_aggregation(
    indices: np.ndarray, count: int, bandwidth_index: int, layout: BandLayout
) -> Aggregation:
    arrays = (np.asarray(x, np.int32) for x in (indices, count, bandwidth_index))
    return Aggregation(*arrays, layout=layout)  # type: ignore[arg-type, misc]


def _merge_neighbours(
    edges: sparse.coo_array, sizes: np.ndarray, max_merges: int, random: np.random.Generator
) -> np.ndarray:
    """Join aggregates, each to the neighbour with the most shared edges for its size."""
    count = sizes.size
    if not edges.nnz:
        return np.arange(count) // 2
    weights = (1 + 0.1 * random.random(count)) / sizes
    strengths = edges.data * weights[edges.row] * weights[edges.col]
    strongest = np.zeros(count)
    np.maximum.at(strongest, edges.row, strengths)
    selected = np.flatnonzero(strengths == strongest[edges.row])
    selected = selected[np.argsort(-strengths[selected])[: max_merges + max_merges // 2 + 1]]
    coordinates = edges.row[selected], edges.col[selected]
    joined = sparse.csr_array((np.ones(selected.size), coordinates), (count, count))
    return connected_components(joined, directed=False)[1]
