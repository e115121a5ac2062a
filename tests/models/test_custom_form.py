"""A model form that is defined outside the package, through public names only."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxbellman as jb


class RingMDP(jb.MDP):
    """Action a moves a + 1 states along a ring, but stays with probability `slip`."""

    parameter_fields = ("slip",)
    max_successors = 2

    def __init__(self, slip, rewards):
        super().__init__(rewards, slip=slip)

    def check_parameters(self, checks):
        checks.require((self.slip >= 0) & (self.slip <= 1), lambda: "slip must be from 0 to 1.")

    def compute_expected_values(self, values):
        moved = jnp.stack([jnp.roll(values, -1 - a) for a in range(self.num_actions)], axis=1)
        return self.slip * values[:, None] + (1 - self.slip) * moved


REWARDS = np.random.default_rng(0).random((5, 2))


def build_transitions(slip):
    moves = np.stack([np.roll(np.eye(5), 1 + action, axis=1) for action in range(2)], axis=1)
    return slip * np.eye(5)[:, None] + (1 - slip) * moves


def compute_optimal_values(slip):
    values = np.zeros(5)
    for _ in range(400):
        values = np.max(REWARDS + 0.9 * build_transitions(slip) @ values, axis=1)
    return values


def test_a_custom_form_is_solved_with_a_certificate():
    solution = jb.solve(RingMDP(0.2, REWARDS), 0.9)
    assert abs(solution.values - compute_optimal_values(0.2)).max() <= solution.error_bound < 1e-11


def test_a_custom_form_is_differentiated():
    gradient = jax.jit(jax.grad(lambda mdp: jb.solve(mdp, 0.9).values[0]))(RingMDP(0.2, REWARDS))
    difference = compute_optimal_values(0.2 + 1e-6) - compute_optimal_values(0.2 - 1e-6)
    assert_allclose(gradient.slip, difference[0] / 2e-6, rtol=1e-6)


def test_a_custom_form_is_simulated():
    trajectory = jb.simulate(RingMDP(0.2, REWARDS), np.ones(5, int), jax.random.key(0), 5000, 0)
    moves = np.diff(trajectory.states) % 5
    assert set(moves) == {0, 2}
    assert_allclose(np.mean(moves == 0), 0.2, atol=0.03)
    assert_array_equal(trajectory.rewards, REWARDS[trajectory.states[:-1], 1])


def test_a_custom_form_is_exported():
    rows = RingMDP(0.2, REWARDS).replace(slip=0.3).table().transitions
    assert_allclose(rows.toarray(), build_transitions(0.3).reshape(10, 5))


def test_a_custom_form_is_checked():
    class LeakingMDP(RingMDP):
        def compute_expected_values(self, values):
            return 0.9 * super().compute_expected_values(values)

    with pytest.raises(jb.ModelError, match="sum to 0.9"):
        LeakingMDP(0.2, REWARDS)
    invalid = jax.tree.map(lambda leaf: 6 * leaf, RingMDP(0.2, REWARDS))
    with pytest.raises(jb.ModelError, match="slip must be"):
        jb.solve(invalid, 0.9)
    assert np.isnan(jax.jit(jb.q_values)(invalid, np.zeros(5), 0.9)).all()
