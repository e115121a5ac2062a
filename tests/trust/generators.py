"""Random inputs. Transitions, rewards and discount each follow an independently drawn pattern."""

import math

import numpy as np
from scipy.special import softmax

from tests.references import generate_irregular_model
from tests.trust.programs import Inputs, Parameters

_ROW_PATTERNS = "irregular", "irregular", "deterministic", "softmax", "uniform"
_REWARD_PATTERNS = (
    *("normal", "offset", "integer", "constant", "mixed magnitudes", "goal"),
    *("penalty", "penalty", "zero", "cancelling", "extreme"),
)
_DISCOUNTS = 0, 0.3, 0.9, 0.99, 0.99, 0.999, 0.999, 0.99999


def generate_successors(rng, topology, shape):
    """Return (S, A, K) successors on a "ring", a "grid", "cycles" or a "random" graph."""
    states, actions, events = np.indices(shape)
    state_count = shape[0]
    match topology:
        case "ring":
            successors = (states + actions + events + 1) % state_count
        case "grid":
            # Event 0 moves as intended, and events 1 and 2 slip to either side.
            width = math.isqrt(state_count)
            direction = (actions + np.array([0, 1, 3])[events]) % 4
            row = np.clip(states // width + np.array([-1, 0, 1, 0])[direction], 0, width - 1)
            column = np.clip(states % width + np.array([0, 1, 0, -1])[direction], 0, width - 1)
            successors = row * width + column
        case "cycles":
            successors = rng.permuted(states, axis=0)
        case _:
            successors = rng.integers(state_count, size=shape)
    return successors.astype(np.int32)


def _generate_rows(rng, pattern, shape, is_full):
    """Return (S, A, K) probabilities. In full rows, K = S and entry k is state k."""
    state_count, action_count, event_count = shape
    if pattern == "uniform":
        return rng.dirichlet(np.ones(event_count), shape[:2])
    if pattern == "irregular":
        if is_full:
            return generate_irregular_model(rng, float, state_count, action_count)[0]
        return softmax(rng.choice([1, 12]) * np.log(rng.random(shape)), axis=-1)
    modes = np.zeros((state_count, action_count), int)
    if is_full:
        topology = rng.choice(["ring", "cycles", "random"])
        modes = generate_successors(rng, topology, (state_count, action_count, 1))[..., 0]
        if pattern == "softmax" and rng.random() < 0.5:
            modes = np.indices(modes.shape)[0]
    one_hot = np.eye(event_count)[modes]
    if pattern == "deterministic":
        return one_hot
    return softmax(rng.normal(size=shape) + rng.choice([5, 10, 20]) * one_hot, axis=-1)


def _generate_rewards(rng, pattern, shape, dtype):
    """Return (S, A) rewards, and their typical magnitude."""
    rewards, scale = rng.normal(size=shape), 10.0 ** rng.choice([0, rng.integers(-12, 13)])
    match pattern:
        case "offset":
            rewards += 1000
        case "integer":
            rewards = rewards.round()
        case "constant":
            rewards = np.ones(shape)
        case "mixed magnitudes":
            rewards, scale = rewards * 10.0 ** rng.integers(-12, 13, shape), 1.0
        case "goal":
            rewards = np.zeros(shape)
            rewards[rng.integers(shape[0])] = 1
        case "zero":
            rewards = -abs(rewards) * rng.integers(2)
            rewards[np.arange(shape[0]), rng.integers(shape[1], size=shape[0])] = 0
        case "cancelling":
            rewards -= rewards[:, ::-1]
        case "extreme":
            limits = np.finfo(dtype)
            scale = rng.choice([float(limits.tiny), float(limits.max) / 1e3])
    return rewards * scale, scale


def _generate_discount(rng, program):
    if program.criterion == "terminating":
        return np.ones(())
    # Value iteration takes millions of backups at the largest discount.
    choices = _DISCOUNTS[:-1] if program.method else _DISCOUNTS
    discount = rng.choice([*choices, 1] if program.criterion == "finite" else choices)
    if not program.vector_discount:
        return np.asarray(discount)
    lower = rng.choice([0, 0.5 * discount, discount, discount])
    return np.where(rng.random(program.shape[0]) < 0.2, lower, discount)


def _generate_tangent(rng, parameters, reward_scale):
    """Return a direction in one of the parameters. It preserves the support of each row."""
    scales = parameters.probabilities, reward_scale * np.isfinite(parameters.rewards), 1
    index = rng.choice([0, 1, 1, 2])
    return Parameters(
        *(
            np.asarray((i == index) * scale * rng.random(array.shape), parameters.rewards.dtype)
            for i, (array, scale) in enumerate(zip(parameters, scales, strict=True))
        )
    )


def generate_inputs(program, seed):
    """Return the `Inputs` of `seed`, and a description of their patterns."""
    rng, dtype = np.random.default_rng(seed), np.dtype(program.dtype)
    state_count, action_count, event_count = program.shape
    shape, states = (state_count, action_count), np.arange(state_count)
    row_pattern, reward_pattern = rng.choice(_ROW_PATTERNS), rng.choice(_REWARD_PATTERNS)
    description, successors, terminal = f"{row_pattern} rows, {reward_pattern} rewards", None, None

    if program.form == "factored":
        rows = _generate_rows(rng, row_pattern, (event_count, 2, event_count), True)[:, 0]
        if action_count < state_count // event_count:
            successors = rng.integers(state_count // event_count, size=shape, dtype=np.int32)
    elif event_count is None:
        rows = _generate_rows(rng, row_pattern, (*shape, state_count), True)
    else:
        topology = program.topology or rng.choice(["ring", "cycles", "random"])
        successors = generate_successors(rng, topology, program.shape)
        rows = _generate_rows(rng, row_pattern, program.shape, False)

    rewards, scale = _generate_rewards(rng, reward_pattern, shape, dtype)
    if program.form != "factored" and rng.random() < 0.2:
        rows[:, 1] = rows[:, 0]
    unavailable = rng.random(shape) < rng.choice([0, 0.2]) * (reward_pattern != "cancelling")
    unavailable[states, rng.integers(action_count, size=state_count)] = False
    terminal_values = scale * rng.normal(size=state_count) * (reward_pattern != "zero")

    if reward_pattern == "penalty":
        penalized = rng.choice(state_count, 1 + state_count // 50, replace=False)
        penalty = -scale * 10.0 ** rng.integers(6, 10 if dtype == np.float32 else 21)
        rewards[penalized] = terminal_values[penalized] = penalty
        if program.form != "factored":
            # One action in each state avoids the penalized states, if its successors allow.
            safe = states, unavailable.argmin(1)
            is_penalized = np.isin(states if successors is None else successors[safe], penalized)
            kept = rows[safe] * ~is_penalized
            rows[safe] = np.where(kept.any(-1, keepdims=True), kept, rows[safe])

    if program.form == "dense":
        terminal = (states == rng.integers(state_count)) & (rng.random() < 0.3)
    rows /= rows.sum(-1, keepdims=True)
    if program.criterion == "terminating":
        terminal[-1] = True
        stop_probability = rng.choice([0.3, 0.01])
        rows = (1 - stop_probability) * rows + stop_probability * (states == states[-1])

    policy = rng.random(shape) ** 4 * ~unavailable
    if reward_pattern == "cancelling":
        policy = np.ones(shape)
    policy /= policy.sum(1, keepdims=True)
    discount = _generate_discount(rng, program)
    parameters = Parameters(
        rows.astype(dtype),
        np.where(unavailable, -np.inf, rewards).astype(dtype),
        # A plain call gets the discount in float64, and must account for rounding it.
        discount if program.mode == "eager" else discount.astype(dtype),
    )
    temperature = np.asarray(scale * rng.choice([0.01, 1, 100]), dtype)
    inputs = Inputs(
        parameters,
        _generate_tangent(rng, parameters, scale),
        rng.random(state_count).astype(dtype),
        successors,
        terminal,
        temperature if program.criterion == "soft" else None,
        policy.astype(dtype) if program.criterion == "policy" else None,
        terminal_values.astype(dtype) if program.criterion == "finite" else None,
    )
    return inputs, f"{description}, discount {discount.max():g}"
