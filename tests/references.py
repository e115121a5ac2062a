"""Independent solvers for small discounted models, and a generator of such models."""

from fractions import Fraction

import numpy as np

as_fractions = np.frompyfunc(lambda number: Fraction(float(number)), 1, 1)


def compute_optimal_values(transitions, rewards, discount):
    """Return V* by Howard's policy iteration with dense float64 solves."""
    states, weights = np.arange(len(rewards)), np.reshape(discount, (-1, 1))
    policy = rewards.argmax(1)
    while True:
        matrix = np.eye(states.size) - weights * transitions[states, policy]
        values = np.linalg.solve(matrix, rewards[states, policy])
        q = rewards + weights * (transitions @ values)
        improvable = q.max(1) > q[states, policy] + 1e-13 * np.abs(values).max()
        if not improvable.any():
            return values
        policy = np.where(improvable, q.argmax(1), policy)


def compute_exact_values(transitions, rewards, discount):
    """Return V* in fractions, for rows normalized to sum to exactly 1."""
    available, states = rewards > -np.inf, np.arange(len(rewards))
    rows, rewards = as_fractions(transitions), as_fractions(np.where(available, rewards, 0))
    rows = rows / rows.sum(-1, keepdims=True) * as_fractions(np.reshape(discount, (-1, 1, 1)))
    policy = available.argmax(1)
    while True:
        matrix = np.eye(states.size, dtype=int) - rows[states, policy]
        values = solve_by_elimination(matrix, rewards[states, policy])
        q = np.where(available, rewards + rows @ values, -np.inf)
        improvable = q.max(1) > values
        if not improvable.any():
            return values
        policy = np.where(improvable, q.argmax(1), policy)


def solve_by_elimination(matrix, right_hand_side):
    """Solve a diagonally dominant system of exact numbers by Gauss-Jordan elimination."""
    rows = np.column_stack([matrix, right_hand_side])
    for k in range(len(matrix)):
        pivot = rows[k] / rows[k, k]
        rows = rows - np.outer(rows[:, k], pivot)
        rows[k] = pivot
    return rows[:, -1]


def generate_irregular_model(rng, dtype, state_count=6, action_count=3):
    """Return a model with ties, masks, periodic or reducible chains, rewards of 1e-12 to 1e12."""
    shape = state_count, action_count, state_count
    weights = rng.random(shape) * (rng.random(shape) < rng.choice([0.1, 0.4, 1]))
    structure = rng.integers(5)
    if structure == 0:
        weights *= (np.arange(state_count)[:, None, None] + np.arange(state_count)) % 2
    if structure == 1:
        weights *= np.arange(state_count)[:, None, None] // 3 == np.arange(state_count) // 3
    if structure == 2:
        weights **= 12
    fallback_rows = np.roll(np.eye(state_count), 1 if structure != 1 else 0, axis=1)[:, None]
    weights = np.where(weights.sum(-1, keepdims=True) > 0, weights, fallback_rows)
    rewards = rng.normal(size=shape[:2]) + rng.choice([0, 0, 1000])
    if rng.random() < 0.3:
        rewards, weights[:, 1] = rewards.round(), weights[:, 0]
    rewards *= 10.0 ** rng.integers(-12, 13, size=shape[:2] if rng.random() < 0.2 else ())
    unavailable = rng.random(shape[:2]) < 0.2
    unavailable[np.arange(state_count), rng.integers(action_count, size=state_count)] = False
    transitions = weights / weights.sum(-1, keepdims=True)
    return transitions.astype(dtype), np.where(unavailable, -np.inf, rewards).astype(dtype)
