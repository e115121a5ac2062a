"""Selects and draws the figures of a run."""

import inspect
from functools import partial

import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

from jaxbellman import plot
from jaxbellman.analysis.sweep.result import Sweep
from jaxbellman.cli.config import Config
from jaxbellman.models.base import MDP
from jaxbellman.plot.canvas import sample_indices
from jaxbellman.solvers.result import Solution
lazy from jaxbellman.analysis.breakpoints import Breakpoints

_MAX_CURVES = 6


def draw_solution(
    config: Config, build: partial[MDP], mdp: MDP, values: np.ndarray, policy: np.ndarray
) -> Figure:
    """Draw (S,) values and actions: as a map, a game tree or a chart, according to the problem."""
    is_optimal, unused = config.policy is None, jnp.asarray(0)
    solution = Solution(
        jnp.asarray(values), jnp.asarray(policy), unused, unused, unused, labels=mdp.labels
    )
    if config.problem == "grid_world":
        layout = inspect.signature(build).parameters["layout"].default
        figure = plot.grid_values(layout, values, policy if is_optimal else None)
    elif config.problem == "red_blue" and is_optimal and config.quantity_name == "value":
        figure = plot.game_tree(mdp, solution)
    else:
        figure = plot.state_values(solution)
        if not is_optimal and (legend := figure.axes[0].get_legend()):
            legend.remove()
    for axis in (*(ax.xaxis, ax.yaxis) for ax in figure.axes):
        if axis.get_label_text() == "value":
            axis.set_label_text(config.quantity_name)
    return figure


def draw_sweep(
    config: Config, result: Sweep, breakpoints: Breakpoints | None, headline_column: int
) -> dict[str, Figure]:
    """Draw curves against the longest grid and, if there is a second, a heat map of the two."""
    names = sorted(result.grids, key=lambda name: -len(result.grids[name]))
    plotted = [name for name in names[:2] if len(result.grids[name]) > 1] or names[:1]
    fixed = [f"{name} = {result.grids[name][0]}" for name in names if name not in plotted]
    columns = _select_columns(config, result, headline_column)
    columns = columns[: _MAX_CURVES if len(plotted) == 1 else 1]
    states = [result.states[column] for column in columns]
    x, quantity = result.grids[plotted[0]], config.quantity_name

    def slice_curves(array: np.ndarray) -> np.ndarray:
        """Return (x, curves), with a curve for each state or for each value of the second grid."""
        axes = [list(result.grids).index(name) for name in names]
        array = array[..., columns].transpose(*axes, len(axes))
        return array[(slice(None),) * len(plotted) + (0,) * len(fixed)].reshape(len(x), -1)

    curves, labels = np.arange(len(states)), [f"state {state}" for state in states]
    if len(plotted) == 2:
        y, quantity = result.grids[plotted[1]], f"{quantity} of state {states[0]}"
        curves = sample_indices(len(y), _MAX_CURVES)
        labels = [f"{plotted[1]} = {f'{v:.6g}' if isinstance(v, float) else v}" for v in y[curves]]
    draw_curves = partial(plot.values_against, x, xlabel=plotted[0], names=labels)
    values = slice_curves(result.values)
    figures = {
        "values.png": draw_curves(values[:, curves], ylabel=quantity, breakpoints=breakpoints)
    }
    if len(plotted) == 2:
        figures["heat_map.png"] = plot.heat_map(
            x, y, values, xlabel=plotted[0], ylabel=plotted[1], label=quantity
        )
    if count := len(result.derivatives):
        figure = figures["derivatives.png"] = Figure((7, 1 + 3.2 * count), layout="constrained")
        for row, (name, derivatives) in enumerate(result.derivatives.items(), 1):
            ax, ylabel = figure.add_subplot(count, 1, row), f"d({quantity}) / d({name})"
            draw_curves(slice_curves(derivatives)[:, curves], ylabel=ylabel, ax=ax)
    for figure in figures.values() if fixed else ():
        figure.suptitle(f"At {', '.join(fixed)}", parse_math=False, size=10)
    return figures


def _select_columns(config: Config, result: Sweep, headline_column: int) -> list[int]:
    """Return the selected states, or else the initial one and a sample of the non-terminal ones."""
    if config.states:
        return list(range(len(result.states)))
    has_action = (result.policy >= 0).reshape(-1, len(result.states)).any(axis=0)
    columns = np.flatnonzero(has_action)
    sample = columns[sample_indices(columns.size, _MAX_CURVES)].tolist()
    is_constant = has_action.any() and not has_action[headline_column]
    return sample if is_constant else list(dict.fromkeys([headline_column, *sample]))
