"""`discount_breakpoints`."""

import jax
import numpy as np
import pytest

import jaxbellman as jb
from tests.forms import FORMS, dense, generate_dense_model

PUTERMAN = np.array([[[0.5, 0.5], [0, 1]], [[0, 1], [0, 1]]]), np.array([[5, 10], [-1, -np.inf]])


def assert_optimal(transitions, rewards, policy, discount):
    states = np.arange(len(rewards))
    matrix = np.eye(states.size) - discount * transitions[states, policy]
    values = np.linalg.solve(matrix, rewards[states, policy])
    assert (rewards + discount * transitions @ values - values[:, None]).max() < 1e-10


@pytest.mark.parametrize("form", FORMS)
def test_puterman_switches_at_ten_elevenths(form):
    breakpoints = jb.discount_breakpoints(form(*PUTERMAN), resolution=1e-9)
    np.testing.assert_allclose(
        breakpoints.ranges, [[0, 10 / 11], [10 / 11, 0.999]], atol=1e-9, rtol=0
    )
    assert breakpoints.policies.tolist() == [
        [1, 0],
        [0, 0],
    ] and breakpoints.uncertainty.tolist() == [1e-9]
    assert [states.tolist() for states in breakpoints.switches] == [[0]]


def test_narrow_range_between_equal_policies_is_found():
    first, second = 0.6, 0.60001
    # Playing earns -(γ - first)(γ - second).
    rows = [("in", "pass", "out", 1, 0), ("in", "play", "a", 1, -first * second)]
    rows += [("a", "play", "b", 1, first + second), ("b", "play", "out", 1, -1)]
    breakpoints = jb.discount_breakpoints(jb.from_outcomes(rows))
    np.testing.assert_allclose(breakpoints.discounts, [first, second], atol=1e-6, rtol=0)
    assert breakpoints.policies[:, 0].tolist() == [0, 1, 0]


def test_distant_goal_gives_no_false_boundary():
    breakpoints = jb.discount_breakpoints(jb.problems.grid_world("." * 60 + "G", 0, 0))
    assert not breakpoints.discounts.size and (breakpoints.policies[0, :60] == 1).all()


def test_each_policy_is_optimal_over_its_range():
    boundaries = 0
    for seed in range(30):
        model = generate_dense_model(seed, 12)
        breakpoints = jb.discount_breakpoints(dense(*model))
        boundaries += breakpoints.discounts.size
        for (low, high), policy in zip(breakpoints.ranges, breakpoints.policies, strict=True):
            for discount in np.linspace(low + 1e-6, high - 1e-6, 9):
                assert_optimal(*model, policy, discount)
                assert (breakpoints.policy_at(discount) == policy).all()
    assert boundaries > 30


def test_breakpoints_of_factored_model():
    mdp = jb.problems.aiyagari(assets=12)
    transitions = np.eye(12)[:, :, None] * np.array([[0.9, 0.1], [0.1, 0.9]])[:, None, None]
    model = np.tile(transitions.reshape(2, 12, 24), (12, 1, 1)), np.asarray(mdp.rewards)
    breakpoints = jb.discount_breakpoints(mdp, 0.5, 0.96)
    assert breakpoints.discounts.size > 5
    for ends, policy in zip(breakpoints.ranges, breakpoints.policies, strict=True):
        assert_optimal(*model, policy, ends.mean())


def test_invalid_ranges_are_rejected():
    mdp = dense(*PUTERMAN)
    assert jb.discount_breakpoints(mdp, 0.95, 0.95).policies.tolist() == [[0, 0]]
    for options in ({"high": 1}, {"low": 0.9, "high": 0.5}, {"resolution": 0}, {"low": np.nan}):
        with pytest.raises(jb.ModelError, match="low"):
            jb.discount_breakpoints(mdp, **options)
    with pytest.raises(jb.ModelError, match="in a trace"):
        jax.jit(jb.discount_breakpoints)(mdp)


def test_avoidable_penalty_hides_no_boundary():
    transitions, rewards = np.zeros((3, 3, 3)), np.full((3, 3), -np.inf)
    transitions[:2, :2, :2], rewards[:2, :2] = PUTERMAN
    transitions[:, 2, 2], rewards[0, 2], rewards[2, 2] = 1, 0, -1e20
    breakpoints = jb.discount_breakpoints(dense(transitions, rewards), 0.1)
    np.testing.assert_allclose(breakpoints.discounts, [10 / 11], atol=1e-6)
