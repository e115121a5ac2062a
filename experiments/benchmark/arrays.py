"""Models as plain NumPy arrays. They are every solver's input, and verify its result."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse, stats


@dataclass(frozen=True)
class Dense:
    transitions: np.ndarray
    rewards: np.ndarray

    def compute_expected_values(self, values):
        return self.transitions @ values

    def to_matrix(self):
        return sparse.csr_matrix(self.transitions.reshape(-1, len(self.rewards)))


@dataclass(frozen=True)
class Sparse:
    successors: np.ndarray
    probabilities: np.ndarray
    rewards: np.ndarray

    def compute_expected_values(self, values):
        return (self.probabilities * values[self.successors]).sum(-1)

    def to_matrix(self):
        """Return a CSR matrix with one row for each pair, in the order of `rewards.ravel()`."""
        state_count, action_count, successor_count = self.successors.shape
        row_offsets = np.arange(state_count * action_count + 1) * successor_count
        entries = self.probabilities.flatten(), self.successors.flatten(), row_offsets
        matrix = sparse.csr_matrix(entries, (state_count * action_count, state_count))
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        return matrix

    def shuffle_states(self, seed=1):
        order = np.random.default_rng(seed).permutation(len(self.rewards))
        successors = np.argsort(order)[self.successors[order]]
        return Sparse(successors, self.probabilities[order], self.rewards[order])


@dataclass(frozen=True)
class Savings:
    """State (x, z) has index x × Z + z. Action a leads to x = a, and z follows `chain`."""

    chain: np.ndarray
    rewards: np.ndarray

    def compute_expected_values(self, values):
        expected = values.reshape(-1, len(self.chain)) @ self.chain.T
        return np.tile(expected.T, (len(expected), 1))

    def to_matrix(self):
        state_count, action_count = self.rewards.shape
        post_decision_indices = np.arange(action_count) * len(self.chain) + np.arange(state_count)[
            :, None
        ] % len(self.chain)
        return sparse.kron(sparse.eye(action_count), self.chain, format="csr")[
            post_decision_indices.ravel()
        ]


@dataclass(frozen=True)
class Stock:
    """De Moor's perishable stock, issued oldest first. It defines a backup and stores no table."""

    life: int
    lead_time: int

    def compute_backup(self, values, discount):
        shape = (11,) * (self.lead_time - 1 + self.life)
        state = np.indices(shape).reshape(len(shape), -1)
        in_transit, stock = np.split(state, [self.lead_time - 1])
        older_stock = np.cumsum(stock[::-1], axis=0)[::-1] - stock
        demand_probabilities = np.diff(stats.gamma.cdf([0, *np.arange(100) + 0.5, np.inf], 4))
        q = -3.0 * np.arange(11)[:, None]
        for demand, probability in enumerate(demand_probabilities):
            remaining = stock - np.clip(demand - older_stock, 0, stock)
            cost = (
                5 * np.maximum(demand - stock.sum(0), 0) + 7 * remaining[-1] + remaining[:-1].sum(0)
            )
            successor_suffix = np.ravel_multi_index([*in_transit, *remaining[:-1]], shape[1:])
            q = q + probability * (discount * values.reshape(11, -1)[:, successor_suffix] - cost)
        return q.max(0)


@dataclass(frozen=True)
class Protocol:
    """A model of the Quantitative Verification Benchmark Set, with its published extremes."""

    row_offsets: np.ndarray
    transitions: sparse.csr_matrix
    rewards: np.ndarray
    target: np.ndarray
    initial: int
    is_reachability: bool
    published_extremes: np.ndarray

    @classmethod
    def read_file(cls, path):
        file = np.load(path)
        shape = file["rewards"].size, file["target"].size
        return cls(
            file["row_group_starts"].astype(int),
            sparse.csr_matrix((file["data"], file["indices"], file["indptr"]), shape),
            file["rewards"],
            file["target"].astype(bool),
            int(file["initial_state"]),
            str(file["kind"]) == "reach_probability",
            np.array([file["ref_min"], file["ref_max"]]),
        )
