"""Which actions are optimal."""

import jax
import numpy as np
import pytest

import jaxbellman as jb
from tests.forms import FORMS, dense

PUTERMAN = np.array([[[0.5, 0.5], [0, 1]], [[0, 1], [0, 1]]]), np.array([[5, 10], [-1, -np.inf]])


def create_solution(values, bound):
    return jb.Solution(np.asarray(values), None, np.float64(bound), 0, 0)


def test_traced_tolerance():
    mdp, solution = dense(*PUTERMAN), create_solution([-60 / 7, -20], 1e-12)
    flags = jax.vmap(lambda tol: jb.optimal_actions(mdp, solution, 0.95, tol=tol))(
        np.array([0, 0.5])
    )
    assert flags[:, 0].tolist() == [[True, False], [True, True]]


def test_avoidable_penalty_does_not_widen_ties_elsewhere():
    # State 0 can stay for 1 or for 0.9, or enter state 1, which loses 10⁷ a step.
    transitions = np.eye(2, dtype=np.float32)[[[0, 0, 1], [1, 1, 1]]]
    mdp = dense(transitions, np.float32([[1, 0.9, 0], [-1e7] * 3]))
    solution = create_solution(np.float32([100, -1e9]), 1e5)
    assert jb.optimal_actions(mdp, solution, 0.99).tolist() == [[True, False, False], [True] * 3]


def test_avoidable_pit_causes_no_tie_on_a_float32_grid():
    with jax.enable_x64(False):
        mild, severe = (jb.problems.grid_world(exits={"+": 1, "-": pit}) for pit in (-100, -1e6))
        flags = jb.optimal_actions(severe, jb.solve(severe, 0.99), 0.99)
        policy = np.asarray(jb.solve(mild, 0.99).policy)
    expected = np.eye(4, dtype=bool)[policy] & ~np.asarray(mild.terminal)[:, None]
    np.testing.assert_array_equal(flags, expected)


def test_actions_that_risk_a_dead_end_are_not_optimal():
    rows = [
        ("in", "risky", "trap", 1, 0),
        ("in", "safe", "out", 1, -4),
        ("trap", "safe", "trap", 1, -1),
    ]
    mdp = jb.from_outcomes(rows, terminal={"out": 0})
    flags = jb.optimal_actions(mdp, jb.solve(mdp, 1), 1)
    assert flags.tolist() == [[False, True], [False, False], [False, False]]


def test_softmax_policy_takes_every_available_action():
    mdp = dense(*PUTERMAN)
    for temperature, expected in [(0.5, [True, True]), (0.0, [False, True])]:
        flags = jb.optimal_actions(mdp, jb.solve_finite(mdp, 1, temperature=temperature), 1.0)
        assert flags.tolist() == [[expected, [True, False]]]


def test_time_varying_solution_needs_its_models():
    models = [dense(np.ones((1, 2, 1)), np.array([rewards])) for rewards in ([1.0, 0], [0, 1.0])]
    solution = jb.solve_finite(models, 2)
    assert jb.optimal_actions(models, solution, 1.0).tolist() == [[[True, False]], [[False, True]]]
    with pytest.raises(jb.ModelError, match="time-varying"):
        jb.optimal_actions(models[0], solution, 1.0)


def test_ties_in_the_red_blue_game():
    game = jb.problems.red_blue()
    flags = jb.optimal_actions(game, jb.solve_finite(game, 4, 0.99), 0.99)[0]
    states = np.array(game.labels.states)
    assert flags[:, 0].tolist() == [True] * 7 + [False] * 8
    assert states[flags[:, 1]].tolist() == ["rr", "bb"]


@pytest.mark.parametrize("form", FORMS)
def test_error_bound_and_tolerance_determine_ties(form):
    mdp, values = form(*PUTERMAN), np.array([-60 / 7, -20])
    # At γ = 0.95 the second action loses 3/7.
    for bound, tol, tied in [(1e-12, 0, False), (0.3, 0, True), (1e-12, 0.5, True)]:
        flags = jb.optimal_actions(mdp, create_solution(values, bound), 0.95, tol=tol)
        assert flags.tolist() == [[True, tied], [True, False]]
    assert not jb.optimal_actions(mdp, create_solution(values * np.nan, np.inf), 0.95).any()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_excludes_no_tied_action(dtype):
    transitions = np.eye(3)[:, None].repeat(3, 1)
    transitions[2] = [[0.1, 0.9, 0], [0.3, 0.7, 0], [1 / 3, 2 / 3, 0]]
    mdp = jb.DenseMDP(transitions.astype(dtype), np.array([1, 1, 0], dtype))
    flags = jb.optimal_actions(mdp, jb.solve_finite(mdp, 50, 0.99), 0.99)
    assert flags.shape == (50, 3, 3) and flags.all()
    assert jb.discount_breakpoints(mdp).ranges.tolist() == [[0, 0.999]]
