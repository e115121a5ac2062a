"""PRISM's `R=? [F goal]`, in which a policy that may miss the goal has infinite reward.

The total reward of such a policy is already infinite, unless it ends in a deadlock or in an end
component without rewards. Only these are modified.
"""

import numpy as np
from jaxtyping import Bool, Int
lazy from scipy.sparse import csr_array
lazy from scipy.sparse.csgraph import dijkstra

from jaxbellman.models.base import MDP
from jaxbellman.models.entries import Entries, from_entries
from jaxbellman.models.table import TransitionTable
lazy from jaxbellman.graph.components import find_end_components, find_shortest_paths
lazy from jaxbellman.solvers.infinite import solve

type _RowMask = Bool[np.ndarray, " R"]
type _StateMask = Bool[np.ndarray, " S"]


def require_goal(
    mdp: MDP, goal: _StateMask, initial_states: Int[np.ndarray, " N"], minimise: bool
) -> MDP:
    """Return a model whose maximum or minimum total reward is PRISM's. Rewards are non-negative."""
    table = mdp.table()
    deadlocks, kept = table.terminal & ~goal, np.ones(table.num_rows, bool)
    components, inner = find_end_components(table, table.rewards == 0)
    if minimise:
        increment, traps = 1.0, inner
        if inner.any():
            kept, traps = _break_cycles(table, components, inner, goal, mdp.dtype)
    else:
        # Any positive reward diverges at discount 1. This one is below rounding at other discounts.
        increment = float(np.finfo(mdp.dtype).tiny) ** 0.5
        # One infinite value fails a whole solve, so states that follow the goal are left unchanged.
        reachable = _find_reachable_states(table, initial_states)
        traps, deadlocks = inner & reachable[table.states], deadlocks & reachable
    if kept.all() and not traps.any() and not deadlocks.any():
        return mdp
    rows, matrix = table.entry_rows, table.transitions
    if table.outcome_rewards is None:
        rewards = np.where(traps, increment, table.rewards), False
    else:
        rewards = np.where(traps[rows], increment, table.outcome_rewards), True
    entries = Entries(table.states, table.actions, rows, matrix.indices, matrix.data, *rewards)
    entries = _add_self_loops(entries.select_pairs(np.flatnonzero(kept)), deadlocks, increment)
    terminal = table.terminal & ~deadlocks
    return from_entries(
        entries, terminal, mdp.dtype, num_actions=mdp.num_actions, labels=mdp.labels
    )


def _find_reachable_states(table: TransitionTable, sources: Int[np.ndarray, " N"]) -> _StateMask:
    """Return the states that some policy reaches from `sources`, or all if there are no sources."""
    if not sources.size:
        return np.ones(table.num_states, bool)
    edges = table.entry_states, table.transitions.indices
    graph = csr_array((np.ones(edges[0].size), edges), (table.num_states, table.num_states))
    return np.isfinite(dijkstra(graph, indices=sources, unweighted=True, min_only=True))


def _break_cycles(
    table: TransitionTable,
    components: Int[np.ndarray, " S"],
    inner: _RowMask,
    goal: _StateMask,
    dtype: np.dtype,
) -> tuple[_RowMask, _RowMask]:
    """Return the rows to keep, and the `inner` rows of the components that have no exit.

    In each other zero-cost end component, only the inner rows on a path to its cheapest exit are
    kept. No policy can then stay in it, the minimum is unchanged, and every policy of the result
    is a policy of the original model.
    """
    exits = ~inner
    if components.max() + 1 < table.num_states:
        exits = _find_cheapest_exits(table, components, exits, goal, dtype)
    path_rows = find_shortest_paths(table, inner | exits, exits)[table.states]
    traps = inner & (path_rows < 0)
    return ~inner | traps | (path_rows == np.arange(table.num_rows)), traps


def _find_cheapest_exits(
    table: TransitionTable,
    components: Int[np.ndarray, " S"],
    exits: _RowMask,
    goal: _StateMask,
    dtype: np.dtype,
) -> _RowMask:
    """Solve the quotient model, whose states are the components, and return the chosen rows."""
    rows = np.flatnonzero(exits)
    rows = rows[np.argsort(components[table.states[rows]], kind="stable")]
    sources, component_count = components[table.states[rows]], components.max() + 1
    offsets = np.searchsorted(sources, np.arange(component_count))
    has_exit = np.bincount(sources, minlength=component_count) > 0
    terminal = np.bincount(components, goal) > 0
    actions, matrix = np.arange(rows.size) - offsets[sources], table.transitions[rows].tocoo()
    successors, costs = components[matrix.col], table.rewards[rows]
    entries = Entries(sources, actions, matrix.row, successors, matrix.data, -costs)
    entries = _add_self_loops(entries, ~has_exit, -1.0)
    policy = np.asarray(solve(from_entries(entries, terminal, dtype), 1.0).policy)
    chosen = rows[(offsets + np.maximum(policy, 0))[has_exit]]
    return np.bincount(chosen, minlength=table.num_rows) > 0


def _add_self_loops(entries: Entries, state_mask: _StateMask, reward: float) -> Entries:
    """Give each selected state the action 0, which stays there and earns `reward`."""
    states = np.flatnonzero(state_mask)
    pairs, ones = entries.states.size + np.arange(states.size), np.ones(states.size)
    loops = states, np.zeros_like(states), pairs, states, ones, reward * ones
    return Entries._make([*map(np.append, entries[:-1], loops, strict=True), entries.per_entry])
