"""Small rng undiscounted models, and their exact solutions by policy enumeration.

A model is (transitions, rewards, terminal) as `DenseMDP` takes them. Probabilities are multiples
of 1/8 and rewards are integers times a power of two, so both dtypes represent them exactly.
"""

from fractions import Fraction
from itertools import product

import numpy as np
from scipy.optimize import linprog

REWARD_KINDS = ("costs", "terminal_rewards", "mixed")


def generate_model(seed, kind="mixed", size=5, actions=2, scale=1.0, terminal_probability=0.2):
    """Return a model with ties, masks, deterministic rows, terminal states and zero rewards.

    With `kind` "costs" no reward is positive. With "terminal_rewards" only transitions into a
    terminal state have a nonzero reward.
    """
    rng = np.random.default_rng(seed)
    transitions = np.zeros((size, actions, size))
    for pair in np.ndindex(size, actions):
        successors = rng.integers(size, size=rng.choice([1, 1, 2, 3]))
        np.add.at(transitions[pair], rng.choice(successors, 8), 1 / 8)
    terminal = rng.random(size) < terminal_probability
    rewards = rng.integers(-3, 3, (size, actions)) * (rng.random((size, actions)) < 0.6)
    if kind == "costs":
        rewards = -abs(rewards)
    elif kind == "terminal_rewards":
        rewards = (8 * transitions) @ (terminal * rng.integers(0, 3, size))
    rewards = rewards * float(scale)
    unavailable = rng.random((size, actions)) < 0.15
    unavailable[np.arange(size), rng.integers(actions, size=size)] = False
    return transitions, np.where(unavailable, -np.inf, rewards), terminal


def _solve_singular_system(matrix, right_hand_side):
    """Return one solution of a consistent system, by Gauss-Jordan elimination."""
    rows = [[*row, entry] for row, entry in zip(matrix, right_hand_side, strict=True)]
    solution, pivots = [Fraction(0)] * len(matrix[0]), []
    for column in range(len(solution)):
        rank = len(pivots)
        pivot_index = next((i for i in range(rank, len(rows)) if rows[i][column]), None)
        if pivot_index is None:
            continue
        rows[rank], rows[pivot_index] = rows[pivot_index], rows[rank]
        pivot = rows[rank] = [entry / rows[rank][column] for entry in rows[rank]]
        for i, row in enumerate(rows):
            if i != rank and row[column]:
                rows[i] = [a - row[column] * b if b else a for a, b in zip(row, pivot, strict=True)]
        pivots.append(column)
    for row, column in zip(rows, pivots, strict=False):
        solution[column] = row[-1]
    return np.array(solution)


def _build_chain(model, policy):
    transitions, rewards, terminal = model
    states = np.arange(len(terminal))
    chain = np.where(terminal[:, None], np.eye(len(states)), transitions[states, policy])
    return chain, np.where(terminal, 0, rewards[states, policy])


def compute_gain_and_bias(model, policy):
    """Return exact g and h from (I - P) g = 0, g + (I - P) h = r and h + (I - P) w = 0."""
    chain, rewards = _build_chain(model, policy)
    size = len(rewards)
    matrix = np.kron(np.eye(3), np.eye(size) - chain) + np.kron(np.eye(3, k=-1), np.eye(size))
    exact = np.vectorize(Fraction, otypes=[object])
    solution = _solve_singular_system(exact(matrix).tolist(), exact(np.pad(rewards, size)).tolist())
    return solution[:size], solution[size : 2 * size]


def enumerate_policies(model):
    _, rewards, terminal = model
    choices = [
        [0] if is_terminal else np.flatnonzero(row > -np.inf)
        for row, is_terminal in zip(rewards, terminal, strict=True)
    ]
    return map(np.array, product(*choices))


def compute_optimal_gain(model):
    """Return the exact optimal gain of each state."""
    return np.max(
        [compute_gain_and_bias(model, policy)[0] for policy in enumerate_policies(model)], axis=0
    )


def compute_policy_total(model, policy):
    """Return the exact total reward: ±inf at nonzero gain, NaN where recurrent rewards cancel."""
    chain, rewards = _build_chain(model, policy)
    reachable = np.linalg.matrix_power(np.eye(len(chain)) + chain, len(chain)) > 0
    recurrent = np.all(reachable <= reachable.T, axis=1)
    has_recurrent_reward = reachable @ (recurrent & (rewards != 0))
    gain, bias = compute_gain_and_bias(model, policy)
    unbounded = np.where(gain > 0, np.inf, np.where(gain < 0, -np.inf, np.nan))
    return np.where(has_recurrent_reward, unbounded, bias)


def compute_optimal_total(model):
    """Return the exact optimal total reward, or None if any state's is +inf or undefined."""
    totals = np.array([compute_policy_total(model, policy) for policy in enumerate_policies(model)])
    approximate = totals.astype(float)
    if np.any(np.isnan(approximate) | (approximate == np.inf)):
        return None
    return totals.max(axis=0)


def compute_gain_by_linear_program(model):
    """Return the least g with g ≥ P g and g + h ≥ r + P h, for models too large to enumerate."""
    transitions, rewards, terminal = model
    size = len(terminal)
    states, actions = np.nonzero((rewards > -np.inf) | terminal[:, None])
    state_indicators = np.eye(size)[states]
    drift = np.where(terminal[states, None], 0, transitions[states, actions] - state_indicators)
    pair_rewards = np.where(terminal[states], 0, rewards[states, actions])
    matrix = np.block([[drift, 0 * drift], [-state_indicators, drift]])
    costs, limits = np.repeat([1, 0], size), np.concatenate([0 * pair_rewards, -pair_rewards])
    return linprog(costs, matrix, limits, bounds=(None, None)).x[:size]


def compute_max_error(computed, exact):
    """Return max|computed - exact| as an exact fraction."""
    return max(
        abs(Fraction(float(a)) - b) for a, b in zip(np.asarray(computed), exact, strict=True)
    )
