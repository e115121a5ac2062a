"""Values and a policy on a grid map."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import ArrayLike, Float, Shaped
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxbellman.plot.canvas import (
    add_colorbar,
    build_color_scale,
    check_array,
    get_format_spec,
    get_text_color,
    prepare_axes,
)
from jaxbellman.problems.grid import MOVES, Grid

_MAX_ANNOTATED_SIDE = 12
_MAX_ARROWS_PER_SIDE = 32
_FLOOR_SYMBOLS = [".", "S", "F"]


def grid_values(
    grid: Grid | str | Sequence[str],
    values: Float[ArrayLike, " S"],
    policy: Shaped[ArrayLike, "S *A"] | None = None,
    *,
    ax: Axes | None = None,
) -> Figure:
    """Colour a map by value, with arrows for a policy. A large map shows a sample of the arrows.

    Args:
        grid: a `problems.Grid`, or its text.
        values: (S,) values. A cell of infinite value is dark red.
        policy: (S,) actions, or (S, 4) probabilities or flags such as `optimal_actions` returns.
            Actions are up, right, down and left. Exits and cells of infinite value get no arrow.
        ax: the axes to draw on. The default is a new figure.

    Returns:
        The figure.

    Example:
        >>> solution = jb.solve(jb.problems.grid_world("..G"), 0.9)
        >>> figure = plot.grid_values("..G", solution.values, solution.policy)
    """
    grid = grid if isinstance(grid, Grid) else Grid(grid)
    state_count, (row_count, column_count) = len(grid.cells), grid.symbols.shape
    values, side = check_array(values, "values", (state_count,)), max(row_count, column_count)
    cell_size = np.clip(0.9 * side, 4, 7.5) / side
    size = max(cell_size * column_count, 2) + 1.4, max(cell_size * row_count, 1.2) + 0.5
    figure, ax = prepare_axes(ax, size)
    scale, clipped = build_color_scale(values, nan_color="0.6")
    image = ax.imshow(grid.to_image(clipped), colorizer=scale, interpolation="nearest")
    ax.set_autoscale_on(False)
    add_colorbar(ax, image, "value", values)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    backgrounds, is_annotated = image.to_rgba(clipped), side <= _MAX_ANNOTATED_SIDE
    if is_annotated:
        spec, offset = get_format_spec(values), 0 if policy is None else 0.3
        for (row, column), value, background in zip(grid.cells, values, backgrounds, strict=True):
            text, symbol = format(value, spec), grid.symbols[row, column]
            text, y = (
                (text, row + offset) if symbol in _FLOOR_SYMBOLS else (f"{symbol}\n{text}", row)
            )
            color = get_text_color(background)
            ax.text(column, y, text, ha="center", va="center", color=color, size=9)
    if policy is not None:
        policy = check_array(policy, "policy", (state_count,), (state_count, len(MOVES)))
        weights = policy if policy.ndim == 2 else policy[:, None] == np.arange(len(MOVES))
        weights = np.where(np.isinf(values)[:, None], 0.0, weights)
        _draw_arrows(ax, grid, weights, backgrounds, is_annotated)
    return figure


def _draw_arrows(
    ax: Axes, grid: Grid, weights: np.ndarray, backgrounds: np.ndarray, is_annotated: bool
) -> None:
    """Draw an arrow for each action, of a length proportional to its entry in (S, 4) `weights`."""
    stride = -(-max(grid.symbols.shape) // _MAX_ARROWS_PER_SIDE)
    is_shown = np.isin(grid.gather_states(grid.symbols), _FLOOR_SYMBOLS)
    is_shown &= ~(grid.cells % stride).any(axis=1)
    states, actions = np.nonzero((weights > 0.01) & is_shown[:, None])
    if not states.size:
        return
    lengths = (0.28 if is_annotated else 0.4) * stride * weights[states, actions]
    vectors = np.array(list(MOVES.values()))[actions] * (lengths / weights[states].max(1))[:, None]
    # A single arrow passes through the centre of its cell, and several arrows start there.
    setback = (np.bincount(states)[states] == 1)[:, None] * (0.7 if is_annotated else 1)
    tails = grid.cells[states] - setback * vectors - (0.14 * is_annotated, 0)
    ax.quiver(
        *tails.T[::-1],
        *(vectors * (1 + setback * (1 if is_annotated else 0.8))).T[::-1],
        color=[get_text_color(background) for background in backgrounds[states]],
        angles="xy",
        scale_units="xy",
        scale=1,
        units="xy",
        width=0.03 if is_annotated else 0.08 * stride,
        headwidth=4,
        headlength=4,
        headaxislength=3.6,
    )
