"""Constructors for models given as a list of state-action pairs or of labelled outcomes."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int
lazy from scipy.sparse import coo_array, issparse, sparray, spmatrix

from jaxbellman._backend.tracing import is_traced
from jaxbellman.errors import ModelError
from jaxbellman.models.base import MDP
from jaxbellman.models.entries import Entries, from_entries
from jaxbellman.models.labels import Labels
from jaxbellman.models.typos import find_misspelled_terminal
from jaxbellman.models.validation import as_array, as_flags, as_indices, infer_float_dtype

type Outcome = tuple[Hashable, Hashable, Hashable, Float[ArrayLike, ""], Float[ArrayLike, ""]]


def from_pairs(
    states: Int[ArrayLike, " L"],
    actions: Int[ArrayLike, " L"],
    transitions: Float[ArrayLike, "L S"] | sparray | spmatrix,
    rewards: Float[ArrayLike, " L"],
    *,
    terminal: Bool[ArrayLike, " S"] | None = None,
) -> MDP:
    """Build a model from one row for each available state-action pair.

    Args:
        states: (L,) the state of each pair, in any order.
        actions: (L,) the action of each pair.
        transitions: an (L, S) SciPy sparse matrix, or a dense array, which may be traced.
        rewards: (L,) expected rewards, which may be traced.
        terminal: (S,) true where the process ends, with value 0.

    Returns:
        A model whose memory is proportional to the number of non-zero probabilities.

    Example:
        >>> mdp = jb.from_pairs([0, 0, 1], [0, 1, 0], [[0.5, 0.5], [0, 1], [0, 1]], [5, 10, -1])
    """
    if is_traced(states, actions, terminal):
        raise ModelError("from_pairs needs concrete indices. To trace them, use SparseMDP.")
    dtype = infer_float_dtype(transitions, rewards)
    rows: Any = (
        coo_array(transitions) if issparse(transitions) else as_array(transitions, "transitions")
    )
    pair_states = np.asarray(as_indices(states, "states"))
    pair_actions = np.asarray(as_indices(actions, "actions"))
    pair_rewards, shape = as_array(rewards, "rewards"), rows.shape
    shapes = pair_states.shape, pair_actions.shape, pair_rewards.shape
    if len(shape) != 2 or set(shapes) != {shape[:1]}:
        raise ModelError(
            "states, actions and rewards need shape (L,), and transitions (L, S), not "
            f"{', '.join(map(str, shapes))} and {shape}."
        )
    if issparse(rows):
        (pairs, successors), probabilities = rows.coords, rows.data
    elif is_traced(rows):
        (pairs, successors), probabilities = np.indices(shape).reshape(2, -1), rows.ravel()
    else:
        pairs, successors = np.nonzero(rows)
        probabilities = rows[pairs, successors]
    entries = Entries(pair_states, pair_actions, pairs, successors, probabilities, pair_rewards)
    is_terminal = np.asarray(as_flags(terminal, shape[1:], "terminal", default=False))
    return from_entries(entries, is_terminal, dtype)


def from_outcomes(rows: Iterable[Outcome], *, terminal: Iterable[Hashable] | None = None) -> MDP:
    """Build a model from the joint distribution p(s', r | s, a), with any hashable labels.

    Args:
        rows: (state, action, next_state, probability, reward). The two numbers may be traced.
        terminal: the states where the process ends, with value 0. By default, those without rows,
            but one that looks like a misspelling of another state is an error.

    Returns:
        A labelled model. Labels are indexed in order of appearance, states with rows first, unless
        they are the integers from 0.

    Example:
        >>> mdp = jb.from_outcomes([("new", "run", "new", 0.8, 10), ("new", "run", "end", 0.2, 6)])
    """
    rows = list(rows)
    for index, row in enumerate(rows):
        if not hasattr(row, "__len__") or isinstance(row, str | dict) or len(row) != 5:
            raise ModelError(
                f"Row {index} is {row!r}, not (state, action, next_state, probability, reward)."
            )
    if not rows:
        raise ModelError("A model needs at least one row.")
    sources, choices, targets, probabilities, rewards = zip(*rows, strict=True)
    declared = [] if terminal is None else list(terminal)
    states, state_indices = index_labels([*sources, *targets, *declared])
    actions, action_indices = index_labels(choices)
    source_indices, successors, declared_indices = np.split(
        state_indices, [len(rows), 2 * len(rows)]
    )
    numbers = as_array(probabilities, "Probabilities"), as_array(rewards, "Rewards")
    if numbers[0].ndim != 1 or numbers[1].ndim != 1:
        raise ModelError("The probability and the reward in each row must be scalars.")
    entries = group_outcomes(source_indices, action_indices, successors, *numbers)
    if terminal is None:
        is_terminal = np.bincount(source_indices, minlength=len(states)) == 0
        if typo := find_misspelled_terminal(states, entries, is_terminal):
            raise ModelError(
                f"Row {np.argmax(successors == typo[0])}: the next state {states[typo[0]]!r} has "
                f"no rows and resembles {states[typo[1]]!r}. Use one label for both, or declare "
                "the terminal states with terminal=[...]."
            )
    else:
        is_terminal = np.bincount(declared_indices, minlength=len(states)) > 0
    dtype = infer_float_dtype(*probabilities, *rewards)
    return from_entries(entries, is_terminal, dtype, labels=Labels(states, actions))


def group_outcomes(
    states: Int[np.ndarray, " E"],
    actions: Int[np.ndarray, " E"],
    successors: Int[np.ndarray, " E"],
    probabilities: Float[Array | np.ndarray, " E"],
    rewards: Float[Array | np.ndarray, " E"],
) -> Entries:
    """Group E outcomes by their state-action pairs, which are sorted."""
    action_count = actions.max() + 1
    keys, pairs = np.unique(states * action_count + actions, return_inverse=True)
    pair_states, pair_actions = np.divmod(keys, action_count)
    return Entries(pair_states, pair_actions, pairs, successors, probabilities, rewards, True)


def index_labels(labels: Sequence[Hashable]) -> tuple[list[Hashable], Int[np.ndarray, " N"]]:
    """Return the distinct labels, and the index of each of `labels` among them.

    The integers from 0 are their own indices. Other labels are in order of first appearance.
    """
    try:
        distinct: list[Any] = list(dict.fromkeys(labels))
    except TypeError as error:
        raise ModelError(f"States and actions need hashable labels: {error}.") from None
    if any(label != label for label in distinct):
        raise ModelError("NaN cannot label a state or an action.")
    if set(distinct) == set(range(len(distinct))):
        distinct.sort()
    indices = {label: index for index, label in enumerate(distinct)}
    return distinct, np.fromiter(map(indices.__getitem__, labels), np.int64, len(labels))
