"""Values against one parameter, two parameters, or the state."""

from collections.abc import Hashable, Sequence

import numpy as np
from jaxtyping import ArrayLike, Bool, Float
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from jaxbellman.errors import ModelError
from jaxbellman.plot.canvas import (
    COLORS,
    add_colorbar,
    add_legend,
    build_color_scale,
    check_array,
    get_format_spec,
    label_axes,
    mark_infinities,
    prepare_axes,
    sample_indices,
    truncate_label,
)
lazy from jaxbellman.analysis.breakpoints import Breakpoints
lazy from jaxbellman.solvers.result import FiniteSolution, Solution

type AxisValues = Float[ArrayLike, " N"] | Sequence[Hashable]

_MAX_CURVES = 200
_MAX_BARS = 32
_MAX_TICKS = 20
_MAX_LABELLED_BREAKPOINTS = 12


def values_against(
    x: AxisValues,
    values: Float[ArrayLike, "N *K"],
    *,
    xlabel: str,
    names: Sequence[Hashable] | None = None,
    breakpoints: Breakpoints | None = None,
    ylabel: str = "value",
    ax: Axes | None = None,
) -> Figure:
    """Plot values against a parameter. NaN leaves a gap, and ±inf is marked on the axes' edge.

    Args:
        x: (N,) values of the parameter: numbers, or names.
        values: (N,), or (N, K) for K curves. More than 8 are coloured by index, and of more than
            200 an even sample is drawn.
        xlabel, ylabel: the axis labels.
        names: K names for the legend.
        breakpoints: the result of `discount_breakpoints`, drawn as vertical lines.
        ax: the axes to draw on. The default is a new figure.

    Returns:
        The figure.

    Example:
        >>> figure = plot.values_against([0.5, 0.9], [2.0, 10.0], xlabel="discount")
    """
    figure, ax = prepare_axes(ax)
    positions, order = _configure_axis(ax.xaxis, x, "x")
    values = check_array(values, "values", positions.shape, (order.size, *np.shape(values)[1:2]))
    values = values.reshape(order.size, -1)[order]
    curve_count = values.shape[1]
    if names is not None and len(names) != curve_count:
        raise ModelError(f"values has {curve_count} curves, but names has {len(names)} entries.")
    entries: list[tuple[str, Artist]] = []
    has_colorbar = curve_count > len(COLORS)
    if has_colorbar:
        _draw_line_collection(ax, positions, values, range(curve_count) if names is None else names)
    else:
        ax.set_prop_cycle(color=COLORS)
        lines = ax.plot(positions, values, marker="o" if order.size <= 25 else None, ms=3.5)
        entries += [] if names is None else zip(map(truncate_label, names), lines, strict=True)
    entries += mark_infinities(ax, positions, values).items()
    if breakpoints is not None:
        markers = _draw_breakpoints(ax, breakpoints.discounts, positions[0], positions[-1])
        if markers is None:
            ax.set_title("One policy is optimal throughout", loc="left", size=10)
        else:
            entries.append(("policy changes", markers))
    if entries and has_colorbar:  # The colour bar occupies the legend's position.
        keys = {"policy changes": "grey lines", "-inf": "▼", "inf": "▲"}
        ax.set_title("; ".join(f"{keys[name]}: {name}" for name, _ in entries), loc="left", size=10)
    elif entries:
        add_legend(ax, [handle for _, handle in entries], [name for name, _ in entries])
    label_axes(ax, xlabel, ylabel)
    return figure


def heat_map(
    x: AxisValues,
    y: AxisValues,
    values: Float[ArrayLike, "X Y"],
    *,
    xlabel: str,
    ylabel: str,
    label: str,
    ax: Axes | None = None,
) -> Figure:
    """Plot values against two parameters, as colours. NaN is grey, and ±inf is dark red.

    Args:
        x, y: (X,) and (Y,) values of the parameters: numbers, or names.
        values: (X, Y) values.
        xlabel, ylabel, label: the labels of the two axes and of the colour bar.
        ax: the axes to draw on. The default is a new figure.

    Returns:
        The figure.

    Example:
        >>> figure = plot.heat_map([0, 1], [5], [[1], [2]], xlabel="x", ylabel="y", label="V")
    """
    figure, ax = prepare_axes(ax, (6.4, 4.6))
    x_positions, x_order = _configure_axis(ax.xaxis, x, "x")
    y_positions, y_order = _configure_axis(ax.yaxis, y, "y")
    values = check_array(values, "values", (x_order.size, y_order.size))[np.ix_(x_order, y_order)]
    scale, clipped = build_color_scale(values, nan_color="0.8")
    edges = _compute_edges(ax.xaxis, x_positions), _compute_edges(ax.yaxis, y_positions)
    mesh = ax.pcolormesh(*edges, clipped.T, colorizer=scale, rasterized=True)
    add_colorbar(ax, mesh, label, values)
    label_axes(ax, xlabel, ylabel)
    return figure


def state_values(
    solution: Solution | FiniteSolution,
    *,
    terminal: Bool[ArrayLike, " S"] | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Plot the value of each state, coloured by its action.

    Args:
        solution: one solution. Over a finite horizon, period 0 is drawn.
        terminal: (S,) flags, such as `mdp.terminal`, of the states in which no action is taken.
        ax: the axes to draw on. The default is a new figure.

    Returns:
        The figure: a bar chart for up to 32 states, and otherwise a scatter plot.

    Example:
        >>> figure = plot.state_values(jb.solve(jb.problems.forest(), 0.9))
    """
    values, policy = np.asarray(solution.values, float), np.asarray(solution.policy)
    if values.ndim == 2 and len(values) == len(policy) + 1:
        values, policy = values[0], policy[0] if len(policy) else np.full(values.shape[1], -1)
    if values.ndim != 1:
        raise ModelError("This is a batch of solutions. Draw one member, or use values_against.")
    policy = np.where(np.isinf(values) | (False if terminal is None else terminal), -1, policy)
    labels, states, use_bars = solution.labels, np.arange(values.size), values.size <= _MAX_BARS
    figure, ax = prepare_axes(ax, (7, 1.2 + 0.25 * values.size) if use_bars else (7, 4.2))
    actions, color_indices = np.unique(policy, return_inverse=True)
    entries: list[tuple[str, Artist]] = []
    colors = np.full(values.size, COLORS[0])
    if actions.size <= len(COLORS):
        palette = np.roll(COLORS, int(actions[0] < 0))  # Grey comes first, for no action.
        colors = palette[color_indices]
        for action, color in zip(actions, palette, strict=False):
            name = "none" if action < 0 else labels.actions[action] if labels else action
            entries.append((truncate_label(name), Patch(color=color)))
    if use_bars:
        bars = ax.barh(states, np.where(np.isfinite(values), values, 0), color=colors)
        spec = get_format_spec(values, 4)
        ax.bar_label(bars, [format(value, spec) for value in values], padding=3, size=8)
        names = map(truncate_label, labels.states if labels else states)
        ax.set_yticks(states, list(names), parse_math=False)
        ax.set_ylim(values.size - 0.4, -0.6)
        ax.margins(x=0.14)
        label_axes(ax, "value", "state")
    else:
        marker_size = 1 + 60 / values.size**0.5
        for color in np.unique(colors):
            group = colors == color
            ax.plot(states[group], values[group], ".", color=color, ms=marker_size, rasterized=True)
        entries += [
            (f"value {name}", line) for name, line in mark_infinities(ax, states, values).items()
        ]
        label_axes(ax, "state", "value")
    if entries:
        add_legend(ax, [handle for _, handle in entries], [name for name, _ in entries], "action")
    return figure


def _configure_axis(axis: Axis, data: AxisValues, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Set the ticks or scale for `data`. Returns ascending positions and the sorting indices."""
    array = np.asarray(data)
    if array.ndim != 1 or not array.size:
        raise ModelError(f"{name} must have shape (N,) with N ≥ 1, not {array.shape}.")
    if array.dtype.kind not in "iuf":
        indices, stride = np.arange(array.size), -(-array.size // _MAX_TICKS)
        axis.set_ticks(indices[::stride], [*map(truncate_label, array[::stride])], parse_math=False)
        return indices.astype(float), indices
    order = np.argsort(array)
    positions = array[order].astype(float)
    # Geometrically spaced points that span at least two decades get a logarithmic axis.
    if positions.size > 2 and 0 < 100 * positions[0] <= positions[-1]:
        log_ratios = np.diff(np.log(positions))
        if log_ratios.max() < 2 * log_ratios.min():
            axis.axes.set(**{f"{name}scale": "log"})
    return positions, order


def _compute_edges(axis: Axis, centers: np.ndarray) -> np.ndarray:
    """Return the cell boundaries, midway between `centers` on the axis's scale."""
    if centers.size == 1:
        axis.set_ticks(centers)
        return centers + np.array([-0.5, 0.5])
    transform = axis.get_transform()
    padded = np.pad(transform.transform(centers), 1, "reflect", reflect_type="odd")
    return transform.inverted().transform((padded[1:] + padded[:-1]) / 2)


def _draw_line_collection(
    ax: Axes, x: np.ndarray, values: np.ndarray, names: Sequence[Hashable]
) -> None:
    curve_count = values.shape[1]
    indices = sample_indices(curve_count, _MAX_CURVES)
    curves = [np.column_stack([x, values[:, index]]) for index in indices]
    lines = LineCollection(curves, array=indices, cmap="viridis", linewidths=1)
    ax.add_collection(lines)
    ax.autoscale_view()
    label = "state" if indices.size == curve_count else f"state ({indices.size} of {curve_count:,})"
    ticks = sample_indices(curve_count, 16).tolist()
    texts = [truncate_label(names[index]) for index in ticks]
    add_colorbar(ax, lines, label, indices).set_ticks(ticks, labels=texts, parse_math=False)


def _draw_breakpoints(ax: Axes, discounts: np.ndarray, low: float, high: float) -> Artist | None:
    """Draw the `discounts` from `low` to `high` as vertical lines, if there are any."""
    discounts = discounts[(discounts >= low) & (discounts <= high)]
    if not discounts.size:
        return None
    is_labelled = discounts.size <= _MAX_LABELLED_BREAKPOINTS
    if is_labelled:
        ticks = discounts[np.diff(discounts, append=np.inf) > 0.03 * (high - low)]
        top = ax.secondary_xaxis("top")
        top.set_xticks(ticks, [f"{tick:.4g}" for tick in ticks], rotation=90)
        top.tick_params(labelsize=8)
        top.spines["top"].set_visible(False)
    # Many full-height lines would hide the curves, so they become a rug plot.
    height, transform = 1 if is_labelled else 0.04, ax.get_xaxis_transform()
    return ax.vlines(discounts, 0, height, "0.45", "--", lw=0.8, transform=transform)
