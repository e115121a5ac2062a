"""Policy iteration on a `TransitionTable`, for any criterion that can score its rows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse import csr_array

from jaxbellman.graph.rows import compute_offsets
from jaxbellman.models.table import TransitionTable

type Policy = Int[np.ndarray, " S"]
type StateVector = Float[np.ndarray, " S"]
type RowVector = Float[np.ndarray, " R"]


class Scores(NamedTuple):
    """The merit of each row, such as its advantage, and the margin within which it is uncertain."""

    values: RowVector
    margins: RowVector


class PolicyIterationResult[Evaluation](NamedTuple):
    """The last policy that was evaluated. `finished` is false at the iteration limit."""

    policy: Policy
    evaluation: Evaluation
    iterations: int
    finished: bool


def improve_policy(table: TransitionTable, policy: Policy, scores: Scores) -> Policy:
    """Switch each state to its best row, if that is better by more than both rows' margins."""
    lower_bounds = scores.values - scores.margins
    best = table.argmax_by_state(lower_bounds)
    return np.where(lower_bounds[best] > (scores.values + scores.margins)[policy], best, policy)


def iterate_policies[Evaluation](
    table: TransitionTable,
    policy: Policy,
    evaluate: Callable[[Policy], tuple[Evaluation, Scores | None]],
    max_iterations: int,
) -> PolicyIterationResult[Evaluation]:
    """Howard's (1960) policy iteration, until a policy repeats or `evaluate` gives no scores.

    A policy holds one row index for each state.
    """
    visited: set[int] = set()
    while True:
        visited.add(hash(policy.tobytes()))
        evaluation, scores = evaluate(policy)
        improved = policy if scores is None else improve_policy(table, policy, scores)
        finished = hash(improved.tobytes()) in visited
        if finished or len(visited) >= max_iterations:
            return PolicyIterationResult(policy, evaluation, len(visited), finished)
        policy = improved


def compute_magnitudes(table: TransitionTable, values: StateVector) -> RowVector:
    """The size of the terms in each row's Q - V, to which its rounding error is proportional."""
    magnitudes = abs(values)
    return abs(table.rewards) + table.transitions @ magnitudes + magnitudes.take(table.states)


def build_generator(chain: TransitionTable, damping: float = 0.0) -> csr_array:
    """I - P of a Markov chain, with its diagonal multiplied by 1 + `damping`.

    The diagonal is the sum of the probabilities of leaving, since 1 - P[s, s] would cancel.
    """
    source = chain.transitions
    moving = np.where(chain.entry_successors == chain.entry_states, 0, source.data)
    diagonal = (1 + damping) * (chain.sum_by_row(moving) + chain.exit_probabilities)
    # Each row gets its diagonal entry in front of the others.
    states, starts = np.arange(chain.num_states), source.indptr[:-1]
    entries = np.insert(-moving, starts, diagonal), np.insert(source.indices, starts, states)
    generator = csr_array((*entries, compute_offsets(np.diff(source.indptr) + 1)), source.shape)
    generator.sum_duplicates()
    return generator
