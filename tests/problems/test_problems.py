"""The ready-made problems against their published answers."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxbellman as jb
from jaxbellman.models import functional


def test_red_blue_matches_known_values():
    mdp = jb.problems.red_blue()
    solution = jb.solve(mdp, 0.99)
    table = {"rr": 0.99, "rb": 0.792, "br": 0.792, "bb": -0.99, "r": 0.960498, "b": 0.607662}
    for state, value in (table | {"start": 0.915962256}).items():
        assert solution.value_of(state) == pytest.approx(value, abs=1e-12)
        assert solution.action_of(state) == "red"
    expected = [[0.9252144, 0.6429456], [0.9702, 0.8118], [0.6138, -0.8118]]
    np.testing.assert_allclose(jb.q_values(mdp, solution.values, 1)[:3], expected)


def test_forest_matches_known_values():
    values = jb.solve(jb.problems.forest(), 0.9).values
    np.testing.assert_allclose(values, [26.244, 29.484, 33.484])


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("\n  #####\n  #S  #\n  # #G#\n", ["#####", "#S..#", "#.#G#"]),
        (["#S #", "# G#"], ["#S.#", "#.G#"]),
        ("S . G\n\n. # .", ["S.G", ".#."]),
        ("S #\nH G", ["S#", "HG"]),
    ],
)
def test_spaces_in_a_map_are_floor_or_separators(layout, expected):
    assert ["".join(row) for row in jb.problems.Grid(layout).symbols] == expected


def test_stacked_mazes_keep_their_own_labels():
    mazes = [jb.problems.grid_world(text, 0, 0) for text in ("..G\n.#.", "#.G\n...")]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *mazes)
    batch = jax.vmap(lambda mdp: jb.solve(mdp, 0.5))(stacked)
    np.testing.assert_allclose(batch.value_of((0, 1)), [0.5, 0.5])
    np.testing.assert_allclose(batch.value_of((0, 0)), [0.25, np.nan])
    np.testing.assert_allclose(batch.value_of((1, 1)), [np.nan, 0.25])
    second = jax.tree.map(lambda leaf: leaf[1], batch)
    assert second.labels.states == ((0, 1), (0, 2), (1, 0), (1, 1), (1, 2))
    with pytest.raises(jb.ModelError, match="differ between the members"):
        batch.labels.states  # noqa: B018


def test_compiled_function_returns_the_labels_of_its_argument():
    identity = jax.jit(lambda mdp: mdp)
    for text, cell in (".#\n.G", (0, 0)), ("#.\n.G", (0, 1)):
        assert identity(jb.problems.grid_world(text)).labels.states[0] == cell
        assert jax.eval_shape(partial(jb.problems.grid_world, text), 0.1).labels.states[0] == cell


def test_ragged_map_error_names_the_spaces():
    with pytest.raises(jb.ModelError, match="Row 1 .* spaces were ignored"):
        jb.problems.Grid("S.#\n. G")


def test_unknown_map_symbol_raises():
    with pytest.raises(jb.ModelError, match="'x' at row 1, column 0"):
        jb.problems.grid_world("..G\nx..")


def test_car_rental_matches_known_values():
    solution = jb.solve(jb.problems.car_rental(), 0.9)
    corners = solution.value_of((0, 0)), solution.value_of((20, 20))
    np.testing.assert_allclose(corners, [421.4140634, 636.9896068], atol=1e-7, rtol=0)


def test_aiyagari_matches_known_values():
    values = jb.solve(jb.problems.aiyagari(), 0.96).values
    np.testing.assert_allclose(values[:2], [-29.50513151, -17.34495236], atol=1e-8, rtol=0)


@pytest.mark.parametrize(
    ("life", "lead_time", "issue", "value", "name", "tabulated"),
    [
        (2, 1, "lifo", -1603.597427, "m2_exp1", True),
        (2, 1, "fifo", -1510.470057, "m2_exp2", False),
        (3, 2, "lifo", -1576.912034, "m3_exp5", False),
    ],
)
def test_perishable_stock_matches_published_policy(
    life, lead_time, issue, value, name, tabulated, data, monkeypatch
):
    if not tabulated:
        monkeypatch.setattr(functional, "_MAX_TABULATED_OUTCOMES", 0)
    mdp = jb.problems.perishable_stock(life, lead_time, issue)
    assert isinstance(mdp, jb.SparseMDP) == tabulated
    solution = jb.solve(mdp, 0.99)
    assert solution.values[0] == pytest.approx(value, abs=1e-6)
    (path,) = (data / "demoor").glob(f"*{name}*")
    published = pd.read_csv(path, index_col=0).to_numpy()
    policy = np.asarray(solution.policy)
    actual = policy.reshape(11, 11)[8::-1, :9] if life == 2 else policy[:, None]
    np.testing.assert_array_equal(actual, published)
