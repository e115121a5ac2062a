"""The tree of a game, with its values."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxbellman.models.arguments import check_model
from jaxbellman.models.base import MDP
from jaxbellman.models.table import TransitionTable
from jaxbellman.plot.canvas import (
    build_color_scale,
    check_array,
    get_format_spec,
    get_text_color,
    prepare_axes,
    truncate_label,
)
from jaxbellman.solvers.result import Solution

_MAX_LEAVES = 32
_MAX_DEPTH = 6


class _Tree(NamedTuple):
    """A breadth-first tree of states. `truncated` holds those whose children are omitted."""

    children: dict[int, list[int]]
    depths: dict[int, int]
    truncated: set[int]


def game_tree(mdp: MDP, solution: Solution, *, ax: Axes | None = None) -> Figure:
    """Draw the states that are reachable from state 0, up to 32 leaves and 6 levels.

    An action is written on the edge that it makes most likely, with the expected next value. The
    policy's edges are bold. A state that is reachable by several paths is drawn once.

    Args:
        mdp: a concrete model of any form.
        solution: its solution, with (S,) values and actions.
        ax: the axes to draw on. The default is a new figure.

    Returns:
        The figure.

    Example:
        >>> game = jb.problems.red_blue()
        >>> figure = plot.game_tree(game, jb.solve(game, 0.99))
    """
    mdp = check_model(mdp)
    table, policy = mdp.table(), np.asarray(solution.policy)
    state_labels: Sequence[Hashable] = mdp.labels.states if mdp.labels else range(mdp.num_states)
    action_labels: Sequence[Hashable] = mdp.labels.actions if mdp.labels else range(mdp.num_actions)
    values = check_array(solution.values, "The solution's values", (mdp.num_states,))
    tree = _build_tree(table)
    rows: dict[int, float] = {}
    leaf_count = _assign_rows(0, tree, rows, 0)
    max_depth, spec = max(tree.depths.values()), get_format_spec(values, 4)
    figure, ax = prepare_axes(ax, (2.3 * max_depth + 1.6, 0.5 * leaf_count + 0.7))
    scale, clipped = build_color_scale(values[list(tree.depths)], nan_color="0.8")
    add_text = partial(ax.text, ha="center", va="center", parse_math=False)
    edge_box = {"facecolor": "white", "edgecolor": "none", "pad": 1}
    for (state, depth), color in zip(tree.depths.items(), scale.to_rgba(clipped), strict=True):
        name = truncate_label(state_labels[state]) + " …" * (state in tree.truncated)
        box = {"boxstyle": "round,pad=0.3", "facecolor": color, "edgecolor": "none"}
        text = f"{name}\n{values[state]:{spec}}"
        add_text(depth, rows[state], text, color=get_text_color(color), bbox=box, size=9)
        edge_actions = _group_actions_by_successor(table, state, values)
        for child in tree.children[state]:
            actions = edge_actions.get(child, {})
            color, width = ("black", 2.2) if int(policy[state]) in actions else ("0.65", 1)
            ax.plot((depth, depth + 1), (rows[state], rows[child]), color=color, linewidth=width)
            lines = [f"{truncate_label(action_labels[a])} {v:{spec}}" for a, v in actions.items()]
            text = "\n".join(lines[:2]) + " …" * (len(lines) > 2)
            y = 0.45 * rows[state] + 0.55 * rows[child]
            add_text(depth + 0.55, y, text, bbox=edge_box, size=8)
    ax.set(xlim=(-0.25, max_depth + 0.25), ylim=(leaf_count - 0.4, -0.6))
    ax.set_title("Boxes: values. Edges: expected next values. Bold: the policy.", size=9)
    ax.set_axis_off()
    return figure


def _get_pair_range(table: TransitionTable, state: int) -> range:
    return range(*np.searchsorted(table.states, [state, state + 1]))


def _build_tree(table: TransitionTable) -> _Tree:
    children: dict[int, list[int]] = {0: []}
    depths, frontier = {0: 0}, [0]
    while frontier:
        parents: dict[int, int] = {}
        for state in frontier:
            successors = table.transitions[_get_pair_range(table, state)].indices
            for child in np.unique(successors).tolist():
                if child not in depths:
                    parents.setdefault(child, state)
        expanded = set(parents.values())
        leaf_count = sum(not nodes for nodes in children.values()) - len(expanded) + len(parents)
        if leaf_count > _MAX_LEAVES or depths[frontier[0]] == _MAX_DEPTH:
            return _Tree(children, depths, expanded)
        for child, parent in parents.items():
            children[parent].append(child)
            children[child], depths[child] = [], depths[parent] + 1
        frontier = list(parents)
    return _Tree(children, depths, set())


def _assign_rows(state: int, tree: _Tree, rows: dict[int, float], first_row: int) -> int:
    """Give each leaf a row, and each parent its children's mean. Returns the next free row."""
    next_row = first_row
    for child in tree.children[state]:
        next_row = _assign_rows(child, tree, rows, next_row)
    rows[state] = float(np.mean([rows[child] for child in tree.children[state]] or [first_row]))
    return max(next_row, first_row + 1)


def _group_actions_by_successor(
    table: TransitionTable, state: int, values: np.ndarray
) -> dict[int, dict[int, float]]:
    """Map each action's most likely successor to {action: expected next value}."""
    groups: dict[int, dict[int, float]] = {}
    for pair in _get_pair_range(table, state):
        row = table.transitions[[pair]].tocoo()
        row.sum_duplicates()
        successor = int(row.col[np.argmax(row.data)])
        groups.setdefault(successor, {})[int(table.actions[pair])] = row.data @ values[row.col]
    return groups
