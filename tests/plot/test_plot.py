import io
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure

import jaxbellman as jb
from jaxbellman import plot

# Matplotlib would fail to parse the first as mathtext, and leave the second out of a legend.
SPECIAL_LABELS = [r"$\nonsense$", "_hidden"]


def render_texts(figure):
    """Render the figure, and return all its text."""
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    return [text.get_text() for text in figure.findobj(lambda part: hasattr(part, "get_text"))]


def create_solution(values, policy, labels=None):
    return jb.Solution(np.asarray(values), np.asarray(policy), 0.0, 0, 0, labels)


def test_pyplot_is_never_imported():
    code = "import sys, jaxbellman.plot as p; p.values_against([1], [1], xlabel='x')\n"
    code += "assert 'matplotlib.pyplot' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_arrows_point_where_the_actions_lead():
    figure = plot.grid_values("..G\n.#.", [1, 2, 3, 4, 5], [1, 3, 0, 2, 0])
    (arrows,) = figure.axes[0].collections
    directions = np.sign([arrows.U, arrows.V]).T.tolist()
    assert directions == [[1, 0], [-1, 0], [0, 1], [0, -1]] and figure.axes[0].yaxis_inverted()
    assert {"1.00", "G\n3.00"} <= set(render_texts(figure))


def test_large_inputs_are_subsampled():
    maze = plot.grid_values(["." * 300] * 300, np.arange(90_000), np.zeros(90_000, int)).axes[0]
    assert maze.collections[0].N <= 32**2 and not maze.texts
    curves = plot.values_against([0, 1], np.ones((2, 5000)), xlabel="x")
    assert "state (200 of 5,000)" in render_texts(curves)
    assert (
        len(render_texts(plot.state_values(create_solution(np.arange(9000), np.arange(9000)))))
        < 100
    )
    tree = plot.game_tree(jb.problems.red_blue(8), create_solution(np.ones(511), np.zeros(511)))
    assert sum("…" in text for text in render_texts(tree)) == 32


def test_curves_are_sorted_and_breakpoints_marked():
    breakpoints = jb.Breakpoints(np.array([[0, 10 / 11], [10 / 11, 1]]), None, None, 1e-6)
    ax = Figure().add_subplot()
    figure = plot.values_against([1, 0, 0.5], [3, 1, 2], xlabel="γ", breakpoints=breakpoints, ax=ax)
    assert figure is ax.figure and ax.lines[0].get_ydata().tolist() == [1, 2, 3]
    assert {"0.9091", "policy changes"} <= set(render_texts(figure))


def test_heat_map_puts_x_on_the_horizontal_axis():
    values = np.arange(6.0).reshape(3, 2)
    ax = plot.heat_map([1, 0.1, 0.01], [5, 6], values, xlabel="x", ylabel="y", label="V").axes[0]
    assert ax.collections[0].get_array().tolist() == [[4, 2, 0], [5, 3, 1]]
    assert (ax.get_xscale(), ax.get_yscale()) == ("log", "linear")
    with pytest.raises(jb.ModelError, match=r"shape \(2, 3\)"):
        plot.heat_map([5, 6], [1, 2, 3], values, xlabel="x", ylabel="y", label="V")


def test_labels_are_not_parsed_as_mathtext():
    math_label, underscore_label = SPECIAL_LABELS
    mdp = jb.from_outcomes(
        [
            (math_label, math_label, underscore_label, 1, 0),
            (math_label, underscore_label, math_label, 1, 0),
        ]
    )
    solution = create_solution([1, 2], [0, 1], mdp.labels)
    for figure in (
        plot.values_against([0, 1], np.eye(2), xlabel=math_label, names=SPECIAL_LABELS),
        plot.heat_map(
            SPECIAL_LABELS,
            [1],
            [[1], [np.nan]],
            xlabel=math_label,
            ylabel=math_label,
            label=math_label,
        ),
        plot.state_values(solution),
        plot.game_tree(mdp, solution),
    ):
        assert all(label in "".join(render_texts(figure)) for label in SPECIAL_LABELS)
    assert "none" in render_texts(plot.state_values(solution, terminal=mdp.terminal))


def test_the_tree_shows_the_published_values():
    game = jb.problems.red_blue()
    values = jb.solve_finite(game, 4, 0.99).values[0]
    shown = render_texts(plot.game_tree(game, create_solution(values, np.zeros(15))))
    assert {"start\n0.916", "b\n0.608", "red 0.925", "blue 0.643", "blue -0.812"} <= set(shown)


def test_a_cobweb_steps_between_curve_and_diagonal():
    path = plot.cobweb(jnp.cos, 0.0, 1).axes[0].lines[2].get_xydata()
    assert path.tolist() == [[0, 0], [0, 1], [1, 1]]


def test_convergence_shows_each_methods_own_iterates():
    """In one state with reward 1, k backups from 0 leave an error of γ^k / (1 - γ)."""
    figure = plot.convergence(jb.DenseMDP(np.ones((1, 1, 1)), [[1.0]]), 0.9, max_iterations=5)
    lines = figure.axes[0].lines
    for bounds, errors, backups in (lines[0], lines[1], 1), (lines[2], lines[3], 20):
        expected = 10 * 0.9 ** (backups * np.arange(1, 6))
        np.testing.assert_allclose(errors.get_ydata(), expected, rtol=1e-6)
        np.testing.assert_allclose(bounds.get_ydata(), expected, rtol=1e-6)
    assert lines[5].get_xdata().tolist() == [1] and lines[5].get_ydata() < 1e-12
    assert {"policy iteration", "default"} <= set(render_texts(figure))


def test_infinite_values_are_marked_and_leave_the_scale_finite():
    values = np.array([1.0, -np.inf, 3.0])
    figure = plot.grid_values("..G", values, [1, 1, 0])
    (image,), (arrows,) = figure.axes[0].images, figure.axes[0].collections
    assert (image.norm.vmin, image.norm.vmax, arrows.N) == (1, 3, 1)
    assert image.to_rgba(image.get_array())[0, 1].tolist() == image.cmap.get_under().tolist()
    mdp = jb.DenseMDP(np.full((3, 1, 3), 1 / 3), np.zeros(3))
    figures = [
        figure,
        plot.state_values(create_solution(values, [0, 0, 0])),
        plot.state_values(create_solution(np.tile(values, 20), np.zeros(60, int))),
        plot.values_against([0, 1, 2], values, xlabel="x"),
        plot.values_against([0, 1, 2], np.tile(values[:, None], 9), xlabel="x"),
        plot.game_tree(mdp, create_solution(values, [0, 0, 0])),
    ]
    for figure in figures:
        assert "-inf" in "".join(render_texts(figure))
    heat_map = plot.heat_map([0, 1, 2], [0], -values[:, None], xlabel="x", ylabel="y", label="V")
    assert heat_map.axes[0].collections[0].colorbar.extend == "max"
