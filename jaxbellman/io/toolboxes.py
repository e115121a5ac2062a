"""Models in the layouts of QuantEcon and pymdptoolbox. Neither library is imported."""

from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import numpy as np
from jaxtyping import ArrayLike, Float, Int
lazy from scipy.sparse import csr_array, issparse, sparray, spmatrix, vstack

from jaxbellman._backend.tracing import get_array_namespace
from jaxbellman.errors import ModelError
from jaxbellman.models.base import MDP
from jaxbellman.models.dense import DenseMDP
from jaxbellman.models.entries import Entries, from_entries
from jaxbellman.models.listings import from_pairs
from jaxbellman.models.validation import as_array, infer_float_dtype

type _Matrix = Float[ArrayLike, "..."] | sparray | spmatrix


class DiscreteDP(Protocol):
    """The attributes of `quantecon.markov.DiscreteDP` that describe the model."""

    Q: _Matrix
    R: Float[ArrayLike, "..."]
    s_indices: Int[ArrayLike, " L"] | None
    a_indices: Int[ArrayLike, " L"] | None


def from_quantecon(ddp: DiscreteDP) -> MDP:
    """Build a model from a QuantEcon `DiscreteDP`.

    Args:
        ddp: a problem in product or pair form, dense or sparse.

    Returns:
        The model, without the discount. `state_values` and `action_values` become its labels if
        they are distinct.

    Example:
        >>> from quantecon.markov import DiscreteDP
        >>> jb.from_quantecon(DiscreteDP([[1.0]], [[[1.0]]], 0.9)).rewards.tolist()
        [[1.0]]
    """
    if not all(hasattr(ddp, field) for field in ("Q", "R", "s_indices", "a_indices")):
        raise ModelError(f"Expected a quantecon DiscreteDP, not {type(ddp).__name__}.")
    if ddp.s_indices is None or ddp.a_indices is None:
        mdp: MDP = DenseMDP(ddp.Q, ddp.R)
    else:
        mdp = from_pairs(ddp.s_indices, ddp.a_indices, ddp.Q, ddp.R)
    states = _to_labels(getattr(ddp, "state_values", None), mdp.num_states)
    actions = _to_labels(getattr(ddp, "action_values", None), mdp.num_actions)
    if not states and not actions:
        return mdp
    return mdp.with_labels(states or range(mdp.num_states), actions or range(mdp.num_actions))


def from_mdptoolbox(
    P: Float[ArrayLike, "A S S"] | Sequence[_Matrix], R: _Matrix | Sequence[_Matrix]
) -> MDP:
    """Build a model from pymdptoolbox's arrays, whose first axis is the action.

    Args:
        P: an (A, S, S') array, or a list of A dense or sparse matrices.
        R: an (S,), (S, A) or (A, S, S') array, or a list with a vector of length S, or a dense or
            sparse (S, S') matrix, for each action. -inf marks an unavailable action.

    Returns:
        A sparse model if any matrix of `P` is sparse, and otherwise a `DenseMDP`.

    Example:
        >>> jb.from_mdptoolbox([np.eye(3), np.ones((3, 3)) / 3], [0, 1, 4]).num_actions
        2
    """
    given: Any = P
    matrices = [_as_matrix(part, "P") for part in given] if _is_list(P) else as_array(P, "P")
    shapes = sorted({part.shape for part in matrices}) if _is_list(P) else [np.shape(matrices)[1:]]
    if len(shapes) != 1 or len(shapes[0]) != 2 or shapes[0][0] != shapes[0][1]:
        raise ModelError(
            f"P must hold one (S, S') matrix for each action, but its items have shapes {shapes}. "
            "For the axis order (S, A, S'), use DenseMDP."
        )
    state_count, action_count = shapes[0][0], len(matrices)
    rewards = _parse_rewards(R, state_count, action_count)
    per_outcome = isinstance(rewards, list)
    if not any(map(issparse, matrices)):
        return DenseMDP(
            _stack_actions(matrices), _stack_actions(rewards) if per_outcome else rewards
        )

    actions, states = np.indices((action_count, state_count)).reshape(2, -1)
    rows = vstack(list(map(csr_array, matrices)), format="coo")
    pairs, successors, probabilities = rows.row, rows.col, rows.data
    if per_outcome:
        is_sparse = any(map(issparse, rewards))
        table = vstack(list(map(csr_array, rewards))) if is_sparse else np.concatenate(rewards)
        rewards = np.ravel(_to_dense(table[pairs, successors]))
        # As in a dense model, rewards that are all -inf exclude a pair, even if its row is empty.
        excluded = np.flatnonzero((table == -np.inf).sum(axis=1) == state_count)
        pairs, successors = np.append(pairs, excluded), np.append(successors, states[excluded])
        probabilities = np.pad(probabilities, (0, excluded.size), constant_values=1)
        rewards = np.append(rewards, np.full(excluded.size, -np.inf)) if excluded.size else rewards
        dtype = infer_float_dtype(probabilities, table)
    else:
        rewards = rewards[states] if rewards.ndim == 1 else rewards[states, actions]
        dtype = infer_float_dtype(probabilities, rewards)
    entries = Entries(states, actions, pairs, successors, probabilities, rewards, per_outcome)
    return from_entries(entries, np.zeros(state_count, bool), dtype)


def _to_labels(values: np.ndarray | None, count: int) -> list[Hashable]:
    """Return the first `count` values or rows, or no labels if they are not distinct."""
    if values is None:
        return []
    rows = values[:count].reshape(count, -1).tolist()
    labels = [tuple(row) if values.ndim > 1 else row[0] for row in rows]
    return labels if len(set(labels)) == count else []


def _is_list(data: object) -> bool:
    return isinstance(data, list | tuple) or getattr(data, "dtype", None) == np.dtype(object)


def _as_matrix(data: object, parameter: str) -> Any:
    return csr_array(data) if issparse(data) else as_array(data, parameter)


def _to_dense(matrix: Any) -> Any:
    return matrix.toarray() if issparse(matrix) else matrix


def _stack_actions(parts: Any) -> Any:
    """Return one dense array whose second axis is the action."""
    return get_array_namespace(parts).stack(list(map(_to_dense, parts)), axis=1)


def _parse_rewards(given: Any, state_count: int, action_count: int) -> Any:
    """Return an (S,) or (S, A) array, or a list of A matrices."""
    square = state_count, state_count
    if _is_list(given) and len(given) == action_count and not any(map(np.isscalar, given)):
        parts = [_as_matrix(part, "R") for part in given]
        shapes = {part.shape for part in parts}
        if shapes == {square}:
            return parts
        if shapes <= {(state_count,), (state_count, 1), (1, state_count)}:
            if state_count == action_count > 1 and isinstance(given[0], list | tuple):
                raise ModelError(
                    "With as many states as actions, nested lists of rewards could have either "
                    "first. Pass R as an array of shape (S, A)."
                )
            return _stack_actions([_to_dense(part).ravel() for part in parts])
    rewards = _as_matrix(given, "R")
    allowed = (state_count,), (state_count, action_count), (action_count, *square)
    if rewards.shape not in allowed:
        raise ModelError(
            f"R must have shape {allowed[0]}, {allowed[1]} or {allowed[2]}, not {rewards.shape}."
        )
    return list(rewards) if rewards.ndim == 3 else _to_dense(rewards)
