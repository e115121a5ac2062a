"""Strongly connected components, end components, recurrent classes and reachability."""

import numpy as np
from jaxtyping import Bool, Int
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, connected_components, dijkstra

from jaxbellman._backend.host import pad_array
from jaxbellman.graph.kernels import compute_postorder, propagate_removals
from jaxbellman.graph.rows import RowGraph, compute_offsets

type RowMask = Bool[np.ndarray, " R"]
type StateMask = Bool[np.ndarray, " S"]
type StateLabels = Int[np.ndarray, " S"]

_MAX_EDGE_LENGTH = 2.0**53


def _build_adjacency(graph: RowGraph, entries: Bool[np.ndarray, " E"] | None) -> csr_array:
    """The (S, S) adjacency matrix of the selected entries, or of all."""
    successors, offsets = graph.transitions.indices, graph.transitions.indptr[graph.row_offsets]
    if entries is None:
        successors = successors.copy()
    else:
        successors, offsets = successors[entries], compute_offsets(entries)[offsets]
    shape = graph.num_states, graph.num_states
    adjacency = csr_array((np.ones(successors.size), successors, offsets), shape)
    # SciPy's search for strong components may not terminate if an edge repeats.
    adjacency.sum_duplicates()
    return adjacency


def find_strong_components(graph: RowGraph, rows: RowMask | None = None) -> StateLabels:
    """Each state's strongly connected component, numbered after the components that it reaches."""
    entries = None if rows is None else rows.take(graph.entry_rows)
    return connected_components(_build_adjacency(graph, entries), connection="strong")[1]


def find_weak_components(graph: RowGraph, entries: Bool[np.ndarray, " E"]) -> StateLabels:
    """Each state's connected component, with the selected entries as undirected edges."""
    return connected_components(_build_adjacency(graph, entries), connection="weak")[1]


def sort_topologically(graph: RowGraph) -> tuple[Int[np.ndarray, " S"], Int[np.ndarray, " C"]]:
    """The states with successors first where possible, and the size of each strong component.

    The states of a component are adjacent in the order.
    """
    labels, transitions, size = find_strong_components(graph), graph.transitions, graph.num_states
    # The search starts from an extra node, which leads to every state in the order of the labels.
    successors = np.concatenate([transitions.indices, np.argsort(labels)], dtype=np.int32)
    offsets = np.concatenate([transitions.indptr[graph.row_offsets], [transitions.nnz + size]])
    order = compute_postorder(pad_array(offsets), pad_array(successors), np.int32(size))
    return order[:size], np.bincount(labels)


def find_crossing_rows(graph: RowGraph, labels: StateLabels) -> RowMask:
    """The rows that can move to a state with another label."""
    return graph.any_by_row(labels.take(graph.entry_successors) != labels.take(graph.entry_states))


def find_recurrent_classes(chain: RowGraph) -> StateLabels:
    """The label of each state's recurrent class in a Markov chain, or -1 if it is transient.

    A state with no row is absorbing.
    """
    labels = find_strong_components(chain)
    leaving = find_crossing_rows(chain, labels) | (chain.exit_probabilities > 0)
    is_transient = np.zeros(chain.num_states, bool)
    is_transient[labels.take(chain.states[leaving])] = True
    return np.where(is_transient.take(labels), -1, labels)


def find_end_components(graph: RowGraph, allowed: RowMask) -> tuple[StateLabels, RowMask]:
    """The maximal end components of the allowed rows: a label for each state, and the inner rows.

    An end component is a set of states that some rows connect strongly and never leave. A state
    in none has a label of its own.
    """
    allowed = allowed & (graph.exit_probabilities == 0)
    moving = graph.any_by_row(graph.entry_successors != graph.entry_states)
    self_loops, kept = allowed & ~moving, allowed & moving
    # Without pruning, a long random walk would lose only its two ends in each round.
    while (kept := prune_rows(graph, kept)).any():
        labels = find_strong_components(graph, kept)
        inner = kept & ~find_crossing_rows(graph, labels)
        if np.array_equal(inner, kept):
            return labels, kept | self_loops
        kept = inner
    return np.arange(graph.num_states), self_loops


def prune_rows(graph: RowGraph, kept: RowMask) -> RowMask:
    """The largest subset of the rows in which every successor of a row has a row too."""
    if not kept.any():
        return kept
    incoming = graph.incoming_transitions
    row_counts = np.bincount(graph.states[kept], minlength=graph.num_states)
    empty_states = np.flatnonzero(row_counts == 0)
    queue = np.zeros(graph.num_states, np.int32)
    queue[: empty_states.size] = empty_states
    arrays = incoming.indptr, incoming.indices, graph.states, kept, row_counts, queue
    return propagate_removals(*map(pad_array, arrays), np.int32(empty_states.size))[: kept.size] > 0


def _build_reverse_graph(graph: RowGraph, allowed: RowMask, targets: RowMask) -> csr_array:
    """The reversed graph on nodes for the states, then the rows, then a root before the targets.

    The length of an edge is the expected number of attempts that the transition takes.
    """
    size, incoming, target_rows = graph.num_states, graph.incoming_transitions, targets.nonzero()[0]
    heads = np.concatenate([size + incoming.indices, graph.states[allowed], size + target_rows])
    degrees = np.concatenate([np.diff(incoming.indptr), allowed, [target_rows.size]])
    lengths = np.ones(heads.size)
    lengths[: incoming.nnz] = np.minimum(1 / incoming.data, _MAX_EDGE_LENGTH)
    edges = lengths, heads.astype(np.int32), compute_offsets(degrees)
    return csr_array(edges, (degrees.size, degrees.size))


def find_reaching_states(graph: RowGraph, allowed: RowMask, targets: RowMask) -> StateMask:
    """The states from which the allowed rows reach an allowed target row with probability > 0."""
    reverse = _build_reverse_graph(graph, allowed, targets)
    reached = np.zeros(reverse.shape[0], bool)
    reached[breadth_first_order(reverse, reached.size - 1, return_predecessors=False)] = True
    return reached[: graph.num_states]


def find_shortest_paths(
    graph: RowGraph, allowed: RowMask, targets: RowMask
) -> Int[np.ndarray, " S"]:
    """For each state, the first row of a shortest path of allowed rows to a target row, or -1.

    If these rows cannot lead to a state marked -1, they reach a target with probability 1. Unlikely
    transitions count as long edges, since a path of them would take exponentially many steps.
    """
    reverse = _build_reverse_graph(graph, allowed, targets)
    parents = dijkstra(reverse, indices=reverse.shape[0] - 1, return_predecessors=True)[1]
    return np.maximum(parents[: graph.num_states] - graph.num_states, -1)


def find_terminating_rows(graph: RowGraph) -> RowMask:
    """The rows after which some policy terminates with probability 1."""
    kept, exits = np.ones(graph.num_rows, bool), graph.exit_probabilities > 0
    while True:
        remaining = kept & find_reaching_states(graph, kept, exits).take(graph.states)
        if np.array_equal(remaining, kept):
            return kept
        kept = prune_rows(graph, remaining)
