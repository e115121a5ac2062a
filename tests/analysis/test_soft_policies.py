"""A solution at a temperature stands for its softmax policy."""

import jax
import numpy as np
import pytest
from scipy.special import logsumexp, softmax

import jaxbellman as jb

DISCOUNT, TEMPERATURE = 0.9, 5.0
FOREST = jb.problems.forest()
TRANSITIONS = np.array([[[0.1, 0.9, 0], [1, 0, 0]], *[[[0.1, 0, 0.9], [1, 0, 0]]] * 2])
REWARDS = np.array([[0, 0], [0, 1], [4, 2]])


def compute_reference(temperature):
    """Return the softmax policy, its transition matrix and its visits from a uniform start."""
    values = np.zeros(3)
    for _ in range(400):
        logits = (REWARDS + DISCOUNT * TRANSITIONS @ values) / temperature
        values = temperature * logsumexp(logits, axis=1)
    policy = softmax(logits, axis=1)
    matrix = np.einsum("sa,sat->st", policy, TRANSITIONS)
    return policy, matrix, np.linalg.inv(np.eye(3) - DISCOUNT * matrix).mean(0)[:, None] * policy


def test_every_function_follows_the_softmax_policy():
    solution = jb.solve(FOREST, DISCOUNT, temperature=TEMPERATURE)
    policy, matrix, visits = compute_reference(TEMPERATURE)
    rewards = (policy * REWARDS).sum(axis=1)
    np.testing.assert_allclose(visits[0], [2.26, 1.64], atol=0.005)
    np.testing.assert_allclose(jb.occupancy(FOREST, solution, DISCOUNT, per_action=True), visits)
    np.testing.assert_allclose(
        jb.stationary_distribution(FOREST, solution), np.linalg.matrix_power(matrix, 200)[0]
    )
    np.testing.assert_allclose(jb.bellman_expectation(FOREST, solution, np.zeros(3), 0), rewards)
    np.testing.assert_allclose(
        jb.evaluate(FOREST, solution, DISCOUNT).values,
        np.linalg.solve(np.eye(3) - DISCOUNT * matrix, rewards),
    )
    episodes = jb.simulate(FOREST, solution, jax.random.key(0), 1, 0, episodes=10_000)
    assert np.mean(np.asarray(episodes.actions)) == pytest.approx(policy[0, 1], abs=0.02)
    assert jb.optimal_actions(FOREST, solution, DISCOUNT).all()


def test_derivatives_pass_through_the_softmax_policy():
    def count_visits(temperature):
        solution = jb.solve(FOREST, DISCOUNT, temperature=temperature)
        return jb.occupancy(FOREST, solution, DISCOUNT)[0]

    below, above = (compute_reference(TEMPERATURE + step)[2][0].sum() for step in (-1e-4, 1e-4))
    assert jax.grad(count_visits)(TEMPERATURE) == pytest.approx((above - below) / 2e-4, rel=1e-6)
