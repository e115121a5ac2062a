"""Generators of the benchmark's models."""

from dataclasses import replace

import numpy as np

from experiments.benchmark.arrays import Dense, Savings, Sparse


def _normalize_rows(weights):
    return weights / weights.sum(-1, keepdims=True)


def build_dense_random(state_count, action_count, seed=0):
    rng = np.random.default_rng(seed)
    return Dense(
        _normalize_rows(rng.random((state_count, action_count, state_count))),
        rng.random((state_count, action_count)),
    )


def build_sparse_random(state_count, action_count, successor_count, seed=0):
    rng, shape = np.random.default_rng(seed), (state_count, action_count, successor_count)
    successors = rng.integers(state_count, size=shape)
    return Sparse(successors, _normalize_rows(rng.random(shape)), rng.random(shape[:2]))


def _build_lattice(is_free, moves):
    """Return the free cells, and each move's destination index. A blocked move is a self-loop."""
    cells = np.argwhere(is_free)
    index = np.full(np.add(is_free.shape, 2), -1)
    index[*(cells + 1).T] = cell_indices = np.arange(len(cells))
    destinations = np.stack([index[*(cells + 1 + move).T] for move in moves], axis=1)
    return cells, np.where(destinations < 0, cell_indices[:, None], destinations)


def build_maze(side_length, slip=0.2, seed=0):
    """A maze with 15% walls, step costs from 1 to 1.5, and an absorbing goal in the last corner."""
    rng = np.random.default_rng(seed)
    is_free = rng.random((side_length, side_length)) >= 0.15
    is_free[-2:, -2:] = True
    cells, destinations = _build_lattice(is_free, [(-1, 0), (0, 1), (1, 0), (0, -1)])
    successors = destinations[:, (np.arange(4)[:, None] + [0, 1, -1]) % 4]
    rewards = np.repeat(-1 - 0.5 * rng.random((len(cells), 1)), 4, axis=1)
    successors[-1], rewards[-1] = len(cells) - 1, 0
    return replace_slip(Sparse(successors, None, rewards), slip)


def replace_slip(model, slip):
    rows = np.broadcast_to([1 - slip, slip / 2, slip / 2], model.successors.shape)
    return replace(model, probabilities=rows.copy())


def build_tandem(side_length):
    """Two queues in series. Each server is slow (0.22) or, at a cost, fast (0.36)."""
    cells, destinations = _build_lattice(
        np.ones((side_length, side_length), bool), [(1, 0), (-1, 1), (0, -1), (0, 0)]
    )
    fast = np.array([(0, 0), (0, 1), (1, 0), (1, 1)])
    rates = np.column_stack([np.full(4, 0.26), np.where(fast, 0.36, 0.22)])
    rows = np.column_stack([rates, 1 - rates.sum(1)])
    costs = (cells @ [1.0, 1.5])[:, None] / side_length + fast @ [0.4, 0.3]
    shape = (len(cells), 4, 4)
    return Sparse(
        np.broadcast_to(destinations[:, None], shape).copy(), np.resize(rows, shape), -costs
    )


def build_queue(capacity):
    """One queue with arrivals of one or two, and five service rates of rising cost."""
    length, service = np.arange(capacity), np.linspace(0.25, 0.65, 5)
    destinations = np.clip(length[:, None] + [-1, 0, 1, 2], 0, capacity - 1)
    rows = np.column_stack([service, 0.7 - service, np.full(5, 0.2), np.full(5, 0.1)])
    costs = 2 * length[:, None] / capacity + service**2
    shape = (capacity, 5, 4)
    return Sparse(
        np.broadcast_to(destinations[:, None], shape).copy(), np.resize(rows, shape), -costs
    )


def build_savings(asset_count, income_count):
    """Log utility, 1% interest, and an income that moves to a neighbouring level with p = 0.1."""
    levels, income = np.linspace(0, 20, asset_count), np.exp(np.linspace(-0.6, 0.6, income_count))
    chain = 0.1 * (np.eye(income_count, k=1) + np.eye(income_count, k=-1))
    chain += np.diag(1 - chain.sum(1))
    consumption = (1.01 * levels[:, None] + income).reshape(-1, 1) - levels
    rewards = np.log(consumption, out=np.full_like(consumption, -np.inf), where=consumption > 0)
    return Savings(chain, rewards)


def build_inventory(capacity, seed=0):
    """Order nothing or one of seven lot sizes, at a fixed and a unit cost. Lost sales."""
    stock, lots, demand = np.arange(capacity), 12 * np.arange(8), np.arange(12)
    demand_probabilities = _normalize_rows(np.random.default_rng(seed).random(12) + 1)
    stock_after_order = np.minimum(stock[:, None] + lots, capacity - 1)
    successors = np.maximum(stock_after_order[..., None] - demand, 0)
    sales = (stock_after_order[..., None] - successors) @ demand_probabilities
    rewards = 3 * sales - 20 * (lots > 0) - lots - 0.01 * stock_after_order
    return Sparse(successors, np.resize(demand_probabilities, successors.shape), rewards)


def build_wear(side_length):
    """Three parts that wear at random. Do nothing, or replace any one."""
    cells = np.indices((side_length,) * 3).reshape(3, -1).T
    serviced = cells[:, None] * (1 - np.eye(4, 3, k=-1, dtype=int))
    worn = np.minimum(serviced[:, :, None] + np.eye(4, 3, k=-1, dtype=int), side_length - 1)
    successors = worn @ [side_length**2, side_length, 1]
    costs = ((cells / side_length) ** 2 @ [1.0, 2.0, 3.0])[:, None] + [0, 8, 12, 20]
    return Sparse(successors, np.resize([0.4, 0.3, 0.2, 0.1], successors.shape), -costs)


def build_roads(state_count, seed=0):
    """A 6-nearest-neighbour graph. A move fails with probability 0.3; 0.2% of nodes reward."""
    from scipy.spatial import KDTree

    rng = np.random.default_rng(seed)
    points = rng.random((state_count, 2))
    distances, neighbours = (part[:, 1:] for part in KDTree(points).query(points, 7))
    successors = neighbours[:, (np.arange(6)[:, None] + [0, 1, 3]) % 6]
    rewards = 5.0 * (rng.random((state_count, 1)) < 0.002) - 0.1 * distances * state_count**0.5
    return Sparse(successors, np.resize([0.7, 0.2, 0.1], successors.shape), rewards)


def build_epidemic(population):
    """States (susceptible, infected). Distancing, at four strengths, slows infection at a cost."""
    counts = np.indices((population + 1,) * 2)
    cells, destinations = _build_lattice(
        counts.sum(0) <= population, [(-1, 1), (0, -1), (1, 0), (0, 0)]
    )
    (susceptible, infected), strength = cells.T[..., None] / population, np.linspace(0, 0.75, 4)
    infection_rate = 1.5 * (1 - strength) * susceptible * (infected + 0.01)
    rates = np.broadcast_arrays(infection_rate, 0.4 * infected, 0.1 * (1 - susceptible - infected))
    rows = np.maximum(np.stack([*rates, 1 - sum(rates)], axis=-1), 0)
    successors = np.broadcast_to(destinations[:, None], rows.shape).copy()
    return Sparse(successors, rows, -infected - 0.3 * strength**2)


def build_search_tree(state_count, seed=0):
    """A binary tree in which a move succeeds with probability 0.8. A leaf rewards and restarts."""
    nodes = np.arange(state_count)[:, None]
    moves = np.hstack([2 * nodes + 1, 2 * nodes + 2, np.maximum(nodes - 1, 0) // 2])
    is_leaf = moves[:, 1:2] >= state_count
    successors = np.where(is_leaf, 0, moves)[:, (np.arange(3)[:, None] + np.arange(3)) % 3]
    leaf_rewards = np.random.default_rng(seed).exponential(size=(state_count, 1))
    rewards = np.where(is_leaf, leaf_rewards, [-0.01, -0.01, -0.02])
    return Sparse(successors, np.resize([0.8, 0.1, 0.1], successors.shape), rewards)


def build_tracking(state_count):
    """Control of a noisy point on a line, with quadratic costs. Every row is dense."""
    points, controls = np.linspace(-1, 1, state_count), np.linspace(-0.04, 0.04, 5)
    means = (points[:, None] + controls)[..., None]
    weights = (1 + ((points - means) / 0.03) ** 2) ** -3
    return Dense(_normalize_rows(weights), -(points[:, None] ** 2) - 200 * controls**2)
