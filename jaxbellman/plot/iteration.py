"""Convergence plots and cobweb diagrams."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import StrMethodFormatter

from jaxbellman.errors import ModelError
from jaxbellman.models.arguments import Discount, check_discount, check_max_iterations, check_model
from jaxbellman.models.base import MDP
from jaxbellman.models.validation import Checks
from jaxbellman.plot.canvas import COLORS, add_legend, label_axes, prepare_axes
from jaxbellman.solvers.fixed_point import iterates
from jaxbellman.solvers.infinite import solve
from jaxbellman.solvers.iterates import TEXTBOOK_METHODS, TextbookMethod, compute_iterates
from jaxbellman.solvers.result import Solution

_POINTS_PER_CURVE = 40
_ITERATIONS_PER_CHUNK = 32
_MARKER_STYLE: dict[str, Any] = {"linestyle": "", "marker": "o", "ms": 4, "fillstyle": "none"}


class ErrorCurve(NamedTuple):
    """A method's bound and true error after each of `iterations`."""

    iterations: np.ndarray
    bounds: np.ndarray
    errors: np.ndarray


def convergence(
    mdp: MDP,
    discount: Discount,
    *,
    max_iterations: int = 10_000,
    ax: Axes | None = None,
) -> Figure:
    """Plot each method's error bound, and its true error, against the number of iterations.

    The textbook methods show their own iterates from V = 0, as `record_iterations` gives them. The
    default method shows what `solve` returns when it is stopped early. Iterations differ in cost,
    so this is no comparison of speed.

    Args:
        mdp: a model of any form.
        discount: a number from 0 to 1, or (S,) of them.
        max_iterations: where a curve ends, unless it reaches the accuracy of `solve` first.
        ax: the axes to draw on. The default is a new figure.

    Returns:
        The figure. Errors are measured from `solve`'s finite values, and clipped at their bound.

    Example:
        >>> figure = plot.convergence(jb.problems.forest(), 0.9)
    """
    return draw_error_curves(compute_error_curves(mdp, discount, max_iterations), ax)


def compute_error_curves(
    mdp: MDP, discount: Discount, max_iterations: int
) -> dict[str, ErrorCurve]:
    """Return the curves of `convergence`, by method. The default method's key is "default"."""
    mdp = check_model(mdp)
    discount = check_discount(Checks(mdp.labels), mdp, discount)
    check_max_iterations(max_iterations)
    max_iterations = int(max_iterations)
    reference = solve(mdp, discount)
    curves: dict[str, ErrorCurve] = {
        method: _compute_textbook_curve(mdp, discount, method, max_iterations, reference)
        for method in TEXTBOOK_METHODS
    }
    zeros = np.zeros(mdp.num_states, mdp.dtype)
    solve_from_zero = partial(solve, mdp, discount, initial_values=zeros, strict=False)
    counts = _sample_counts(max(int(solve_from_zero(max_iterations=max_iterations).iterations), 1))
    solutions = (solve_from_zero(max_iterations=count) for count in counts.tolist())
    rows = [(s.error_bound, _compute_errors(s.values, reference)) for s in solutions]
    curves["default"] = ErrorCurve(counts, *np.array(rows).T)
    floor = max(float(reference.error_bound), np.finfo(mdp.dtype).tiny)
    return {
        method: ErrorCurve(counts, np.maximum(bounds, floor), np.maximum(errors, floor))
        for method, (counts, bounds, errors) in curves.items()
    }


def draw_error_curves(curves: dict[str, ErrorCurve], ax: Axes | None = None) -> Figure:
    figure, ax = prepare_axes(ax, (8, 4.2))
    handles, names = [], []
    for (method, curve), color in zip(curves.items(), COLORS, strict=False):
        handles += ax.plot(curve.iterations, curve.bounds, color=color)
        ax.plot(curve.iterations, curve.errors, color=color, **_MARKER_STYLE)
        suffix = "" if np.isfinite(curve.errors[-1]) else " (not finite)"
        names.append(method.replace("_", " ") + suffix)
    ax.set(xscale="log", yscale="log")
    ax.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    styles: tuple[dict[str, Any], ...] = {"linestyle": ""}, {}, _MARKER_STYLE
    handles += [Line2D([], [], color="0.3", **style) for style in styles]
    add_legend(ax, handles, [*names, "", "certified bound", "true error"])
    label_axes(ax, "iterations", "largest error in the values")
    return figure


def cobweb(
    f: Callable[[Array], Array],
    x0: Float[ArrayLike, ""],
    count: int = 30,
    *,
    ax: Axes | None = None,
) -> Figure:
    """Draw the cobweb diagram of the iteration x <- f(x).

    Args:
        f: a traceable scalar function.
        x0: the initial point.
        count: the number of iterations.
        ax: the axes to draw on. The default is a new figure.

    Returns:
        The figure.

    Example:
        >>> figure = plot.cobweb(jnp.cos, 0.0)
    """
    if np.ndim(x0):
        raise ModelError(f"A cobweb diagram needs a scalar x0, not one of shape {np.shape(x0)}.")
    path = np.asarray(iterates(f, x0, count))
    path = path[np.logical_and.accumulate(np.abs(path) < 1e30)]
    if not path.size:
        raise ModelError(f"x0 is {x0}. It must be finite.")
    figure, ax = prepare_axes(ax, (6.2, 4.6))
    margin = 0.2 * (np.ptp(path) or 1)
    x = np.linspace(path.min() - margin, path.max() + margin, 400)
    corners = np.repeat(path, 2)
    handles = [
        *ax.plot(x, jax.vmap(f)(jnp.asarray(x, path.dtype)), color=COLORS[0], linewidth=2),
        *ax.plot(x, x, color="0.5", linewidth=1),
        *ax.plot(corners[:-1], corners[1:], color=COLORS[1], linewidth=1),
        *ax.plot(path[0], path[0], "o", color=COLORS[1], fillstyle="none"),
        *ax.plot(path[-1], path[-1], "o", color=COLORS[1], markersize=4),
    ]
    endpoints = f"start: {path[0]:.4g}", f"step {path.size - 1}: {path[-1]:.4g}"
    add_legend(ax, handles, ["y = f(x)", "y = x", "iterates", *endpoints])
    ax.set(xlim=x[[0, -1]], ylim=x[[0, -1]])
    label_axes(ax, "x", "y")
    return figure


def _compute_textbook_curve(
    mdp: MDP, discount: Discount, method: TextbookMethod, max_iterations: int, reference: Solution
) -> ErrorCurve:
    """Iterate in chunks, so that memory does not grow with `max_iterations`."""
    run_chunk = partial(compute_iterates, mdp.drop_labels(), discount)
    values, bounds, errors = np.zeros(mdp.num_states, mdp.dtype), list[float](), list[float]()
    while len(errors) < max_iterations:
        record = run_chunk(
            values, reference.values, reference.error_bound, method, _ITERATIONS_PER_CHUNK
        )
        chunk = np.asarray(record.values)
        chunk_errors, values = _compute_errors(chunk[1:], reference), chunk[-1]
        is_final = ~(chunk_errors > 4 * float(reference.error_bound))
        is_final |= (chunk[1:] == chunk[:-1]).all(axis=1)
        length = np.argmax(is_final) + 1 if is_final.any() else len(is_final)
        bounds.extend(np.asarray(record.error_bounds)[1 : length + 1])
        errors.extend(chunk_errors[:length])
        if is_final.any():
            break
    counts = _sample_counts(min(len(errors), max_iterations))
    return ErrorCurve(counts, np.array(bounds)[counts - 1], np.array(errors)[counts - 1])


def _compute_errors(values: ArrayLike, reference: Solution) -> np.ndarray:
    """Return the largest error along the last axis, over the states whose value is finite."""
    expected = np.asarray(reference.values)
    is_finite = np.isfinite(expected)
    return np.abs(np.asarray(values)[..., is_finite] - expected[is_finite]).max(-1, initial=0)


def _sample_counts(max_count: int) -> np.ndarray:
    return np.unique(np.geomspace(1, max_count, _POINTS_PER_CURVE).round().astype(int))
