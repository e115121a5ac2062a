"""The transition graph of a decision process, as sparse rows on the host."""

from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int, Num
lazy from scipy.sparse import csc_array, csr_array


class RowGraph:
    """R rows over S states, with E entries. A row is one choice of successors at one state.

    Subclasses supply the three attributes. A graph with one row for each state is a Markov chain.

    Attributes:
        states: (R,) the state of each row, in ascending order.
        transitions: (R, S) probabilities. A successor may repeat within a row.
        exit_probabilities: (R,) the probability that the row terminates the process.
    """

    states: Int[np.ndarray, " R"]
    transitions: csr_array
    exit_probabilities: Float[np.ndarray, " R"]

    @property
    def num_states(self) -> int:
        return self.transitions.shape[1]

    @property
    def num_rows(self) -> int:
        return self.states.size

    @cached_property
    def row_offsets(self) -> Int[np.ndarray, " S+1"]:
        """State s has the rows from `row_offsets[s]` up to `row_offsets[s + 1]`."""
        return compute_offsets(np.bincount(self.states, minlength=self.num_states))

    @cached_property
    def entry_rows(self) -> Int[np.ndarray, " E"]:
        return np.repeat(np.arange(self.num_rows), np.diff(self.transitions.indptr))

    @cached_property
    def entry_states(self) -> Int[np.ndarray, " E"]:
        """The source state of each entry."""
        return self.states.take(self.entry_rows)

    @cached_property
    def entry_successors(self) -> Int[np.ndarray, " E"]:
        """`transitions.indices` in the dtype that NumPy indexes with, without a conversion."""
        return self.transitions.indices.astype(np.intp)

    @cached_property
    def incoming_transitions(self) -> csc_array:
        """The transitions by successor."""
        return self.transitions.tocsc()

    def sum_by_row(self, terms: Num[np.ndarray, " E"]) -> Float[np.ndarray, " R"]:
        return np.bincount(self.entry_rows, terms, self.num_rows).astype(float, copy=False)

    def any_by_row(self, flags: Bool[np.ndarray, " E"]) -> Bool[np.ndarray, " R"]:
        result = np.zeros(self.num_rows, bool)
        result[self.entry_rows[flags]] = True
        return result

    def any_by_state(self, flags: Bool[np.ndarray, " R"]) -> Bool[np.ndarray, " S"]:
        result = np.zeros(self.num_states, bool)
        result[self.states[flags]] = True
        return result

    def max_by_state(self, scores: Float[np.ndarray, " R"]) -> Float[np.ndarray, " S"]:
        maxima = np.full(self.num_states, -np.inf)
        np.maximum.at(maxima, self.states, scores)
        return maxima

    def argmax_by_state(
        self, scores: Float[np.ndarray, " R"], margins: Float[np.ndarray, " S"] | float = 0.0
    ) -> Int[np.ndarray, " S"]:
        """Each state's first row whose score is within the state's margin of its maximum."""
        tied = np.flatnonzero(~(scores < (self.max_by_state(scores) - margins).take(self.states)))
        rows = np.full(self.num_states, self.num_rows)
        np.minimum.at(rows, self.states.take(tied), tied)
        return rows


def compute_offsets(lengths: Int[np.ndarray, " N"]) -> Int[np.ndarray, " N+1"]:
    """The start of each segment and the end of the last: int32 if the total fits, else int64."""
    offsets = np.zeros(lengths.size + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets.astype(np.int32) if offsets[-1] < 2**31 else offsets
