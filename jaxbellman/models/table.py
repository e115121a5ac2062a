"""A concrete model on the host, with one sparse row for each state-action pair."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int
lazy from scipy.sparse import csr_array

from jaxbellman._backend.arrays import get_unit_roundoff
from jaxbellman.graph.rows import RowGraph, compute_offsets
lazy from jaxbellman.models.base import MDP

UNIT_ROUNDOFF = get_unit_roundoff(np.float64)
# `dataclass` would resolve the lazy import in an annotation, but does not evaluate an alias.
type _CsrArray = csr_array


@dataclass(frozen=True, eq=False)
class TransitionTable(RowGraph):
    """R rows, one for each available state-action pair, sorted by state and then by action.

    In the table that `mdp.table()` exports, terminal states have no rows. The host solvers use
    `from_model`, in which every state has a row and `terminal` is false everywhere.

    Attributes:
        states: (R,) the state of each row.
        actions: (R,) the action of each row.
        transitions: (R, S) SciPy CSR array of probabilities, with no stored zeros.
        rewards: (R,) expected rewards.
        terminal: (S,) whether each state is terminal.
        terminal_values: (S,) the values of terminal states, and 0 elsewhere.
        outcome_rewards: rewards aligned with `transitions.data` if the model has rewards for each
            outcome, else None. A successor may then repeat within a row.
        exit_probabilities: (R,) the probability that a row terminates the process itself.
        reward_errors: (R,) bounds on the absolute rounding error of `rewards`.
        probability_error: a bound on the relative rounding error of a probability.
        underflow_threshold: a probability of at most this magnitude may have underflowed.
    """

    states: Int[np.ndarray, " R"]
    actions: Int[np.ndarray, " R"]
    transitions: _CsrArray
    rewards: Float[np.ndarray, " R"]
    terminal: Bool[np.ndarray, " S"]
    terminal_values: Float[np.ndarray, " S"]
    outcome_rewards: Float[np.ndarray, " E"] | None = None
    exit_probabilities: Float[np.ndarray, " R"] = field(default_factory=lambda: np.empty(0))
    reward_errors: Float[np.ndarray, " R"] = field(default_factory=lambda: np.empty(0))
    probability_error: float = 0.0
    underflow_threshold: float = 0.0

    def __post_init__(self) -> None:
        for name in "exit_probabilities", "reward_errors":
            if not getattr(self, name).size:
                object.__setattr__(self, name, np.zeros(self.num_rows))

    @classmethod
    def from_model(cls, mdp: MDP, discount: Float[ArrayLike, "*S"] = 1.0) -> Self:
        """The float64 table of a validated model, with the discount as an exit probability.

        A terminal state gets one row, which has its value as the reward and always exits.
        """
        table, state_count = mdp.table(outcomes=False), mdp.num_states
        source, row_count = table.transitions, table.num_rows + np.count_nonzero(table.terminal)
        pair_rows = np.arange(table.num_rows) + np.cumsum(table.terminal).take(table.states)
        is_terminal_row = np.ones(row_count, bool)
        is_terminal_row[pair_rows] = False
        terminal_rows = np.flatnonzero(is_terminal_row)

        def interleave(of_pairs: ArrayLike, of_terminals: ArrayLike, dtype: type) -> np.ndarray:
            array: np.ndarray = np.empty(row_count, dtype)
            array[pair_rows], array[terminal_rows] = of_pairs, of_terminals
            return array

        states = interleave(table.states, np.flatnonzero(table.terminal), np.intp)
        rewards = interleave(table.rewards, table.terminal_values[table.terminal], float)
        pair_lengths = np.diff(source.indptr)
        probabilities, discount = source.data.astype(float), np.asarray(discount, float)
        if mdp.dtype != np.float64:
            probabilities /= np.repeat(source @ np.ones(state_count), pair_lengths)
        weights = discount.take(table.states) if discount.ndim else discount
        if np.any(weights != 1):
            probabilities *= np.repeat(np.broadcast_to(weights, pair_lengths.shape), pair_lengths)
        offsets = compute_offsets(interleave(pair_lengths, 0, np.intp))
        transitions = csr_array((probabilities, source.indices, offsets), (row_count, state_count))
        if np.any(weights == 0):
            transitions = transitions.copy()
            transitions.eliminate_zeros()

        unit, tiny = get_unit_roundoff(mdp.dtype), float(np.finfo(mdp.dtype).tiny)
        terms, reward_terms, cancelled, _ = (float(np.asarray(x)) for x in mdp.rounding)
        magnitudes = abs(rewards)
        reward_errors = unit * ((reward_terms + 1) * magnitudes + reward_terms * cancelled)
        reward_errors[(magnitudes <= tiny) & (magnitudes > 0)] += tiny
        return cls(
            states,
            interleave(table.actions, 0, np.int32),
            transitions,
            rewards,
            np.zeros(state_count, bool),
            np.zeros(state_count),
            exit_probabilities=interleave(1 - weights, 1, float),
            reward_errors=reward_errors,
            probability_error=terms * unit,
            underflow_threshold=2 * tiny if probabilities.min(initial=1) <= 2 * tiny else 0.0,
        )

    def select_rows(self, rows: Int[np.ndarray, " K"]) -> Self:
        """The table of these rows. Those of a policy give its Markov chain."""
        names = "states", "actions", "transitions", "rewards", "exit_probabilities", "reward_errors"
        return replace(
            self, outcome_rewards=None, **{name: getattr(self, name)[rows] for name in names}
        )

    def with_rewards(self, rewards: Float[np.ndarray, " R"], errors: np.ndarray | None) -> Self:
        """The same graph, with its cached index arrays, and other rewards and error bounds."""
        table = object.__new__(type(self))
        errors = np.zeros(self.num_rows) if errors is None else errors
        table.__dict__.update(self.__dict__, rewards=rewards, reward_errors=errors)
        return table

    def terminate_rows(self, selected: Bool[np.ndarray, " R"]) -> Self:
        """The table in which the selected rows always exit, and have no successors."""
        if not selected.any():
            return self
        source, kept = self.transitions, ~selected.take(self.entry_rows)
        offsets = compute_offsets(np.diff(source.indptr) * ~selected)
        return replace(
            self,
            transitions=csr_array((source.data[kept], source.indices[kept], offsets), source.shape),
            exit_probabilities=np.where(selected, 1, self.exit_probabilities),
        )

    def merge_states(
        self, groups: Int[np.ndarray, " S"], rows: Int[np.ndarray, " K"]
    ) -> tuple[Self, Int[np.ndarray, " K"]]:
        """The table of `rows` whose states are the groups, and the original index of each row."""
        source, states, count = self.transitions, groups.take(self.states), groups.max() + 1
        successors = groups.astype(source.indices.dtype).take(self.entry_successors)
        transitions = csr_array((source.data, successors, source.indptr), (self.num_rows, count))
        merged = replace(
            self,
            states=states,
            transitions=transitions,
            terminal=np.zeros(count, bool),
            terminal_values=np.zeros(count),
        )
        rows = rows.take(np.argsort(states.take(rows), kind="stable"))
        return merged.select_rows(rows), rows

    def compute_advantages(self, values: Float[np.ndarray, " S"]) -> Float[np.ndarray, " R"]:
        """Each row's Q - V. As a sum of differences, its error does not grow with |V|."""
        exit_terms = self.exit_probabilities * values.take(self.states)
        return self.rewards + self.sum_by_row(self._compute_increments(values)) - exit_terms

    def shape_rewards(self, values: Float[np.ndarray, " S"]) -> Self:
        """The table whose rewards are Q - V, with their error bounds (potential-based shaping).

        A policy that terminates has the total reward of the original, less `values`. So solving
        the shaped table gives a correction to `values` that is finer than their rounding.
        """
        increments = self._compute_increments(values)
        exit_terms = self.exit_probabilities * values.take(self.states)
        advantages = self.rewards + self.sum_by_row(increments) - exit_terms
        variation = self.sum_by_row(np.abs(increments, out=increments)) + abs(exit_terms)
        errors = (self.probability_error + 5 * UNIT_ROUNDOFF) * variation
        errors += 3 * UNIT_ROUNDOFF * abs(self.rewards)
        if self.underflow_threshold:
            errors += self.sum_by_row(
                increments * (self.transitions.data <= self.underflow_threshold)
            )
        return self.with_rewards(advantages, self.reward_errors + 1.01 * errors)

    def _compute_increments(self, values: Float[np.ndarray, " S"]) -> Float[np.ndarray, " E"]:
        increments = values.take(self.entry_successors)
        increments -= values.take(self.entry_states)
        increments *= self.transitions.data
        return increments
