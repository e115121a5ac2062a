"""A model as a table of outcomes: state, action, next_state, probability, reward."""

from collections.abc import Hashable

import numpy as np
from jaxtyping import ArrayLike, Bool, Int
lazy import pandas as pd

from jaxbellman.errors import ModelError
from jaxbellman.io.label_text import find_similar_pairs, format_labels, parse_labels
from jaxbellman.io.table_reader import Schema, check_not_empty
from jaxbellman.models.base import MDP
from jaxbellman.models.entries import Entries, from_entries
from jaxbellman.models.labels import Labels, format_state
from jaxbellman.models.listings import group_outcomes, index_labels
from jaxbellman.models.typos import find_misspelled_terminal
from jaxbellman.models.validation import describe_invalid_row, infer_float_dtype, is_distribution

# The action of a row that declares a terminal state. Its next state and probability are empty.
_TERMINAL_ACTION = "terminal"

OUTCOME_SCHEMA = Schema(
    required=("state", "action", "next_state", "probability", "reward"),
    aliases={
        "state": ("idstatefrom", "state_from", "from_state", "from", "source"),
        "action": ("idaction",),
        "next_state": ("idstateto", "state_to", "to_state", "to", "target", "successor"),
        "probability": ("prob",),
    },
    forbidden=dict.fromkeys(
        ("done", "terminal", "terminated"),
        f"Remove it, and declare each terminal state by a row such as sold,{_TERMINAL_ACTION},,,0.",
    ),
)


def from_frame(frame: pd.DataFrame) -> tuple[MDP, Bool[np.ndarray, " S"]]:
    """Return the model of a frame from `read_table`, and its undeclared terminal states."""
    candidates = frame[frame.probability.isna() & (frame.next_state == "")]
    declares = frame.index.isin(candidates.index[candidates.action.str.lower() == _TERMINAL_ACTION])
    if declares.all():
        raise ModelError("The table has no transitions under its header.")
    outcomes, lines = frame[~declares], frame.index[~declares]
    check_not_empty(outcomes[["state", "next_state", "action", "probability", "reward"]])
    check_not_empty(frame.loc[declares, ["state", "reward"]])

    states, indices, is_text = _index_cells(np.concatenate([frame.state, outcomes.next_state]))
    actions, action_indices, _ = _index_cells(outcomes.action.to_numpy())
    sources, successors = np.split(indices, [len(frame)])
    numbers = outcomes.probability.to_numpy(), outcomes.reward.to_numpy()
    entries = group_outcomes(sources[~declares], action_indices, successors, *numbers)
    labels, declared = Labels(states, actions), sources[declares]
    row_counts = np.bincount(sources, minlength=len(states))
    for row in np.flatnonzero(declares & (row_counts[sources] > 1))[:1]:
        state = format_state(labels, sources[row])
        raise ModelError(f"Line {frame.index[row]} makes {state} terminal, but it has other rows.")

    inferred = row_counts == 0
    # Quotation marks around text labels state that they are spelled exactly.
    is_quoted = not is_text and all(isinstance(state, str) for state in states)
    typo = None if is_quoted else find_misspelled_terminal(states, entries, inferred)
    if typo := typo or (_find_split_state(states, entries, inferred) if is_text else None):
        is_mentioned = (successors == typo[0]) | (sources[~declares] == typo[0])
        label, other = states[typo[0]], states[typo[1]]
        hint = f"declare it terminal with the row {label},{_TERMINAL_ACTION},,,0"
        raise ModelError(
            f"Line {lines[is_mentioned.argmax()]}: the state {label!r} resembles {other!r}. Use "
            f"one label for both or, if they differ, {hint if inferred[typo[0]] else 'rename one'}."
        )
    _check_probabilities(entries, labels, lines)
    terminal = np.bincount(entries.states, minlength=len(states)) == 0
    values = np.bincount(declared, frame.reward[declares], len(states))
    mdp = from_entries(
        entries, terminal, infer_float_dtype(), terminal_values=values, labels=labels
    )
    return mdp, inferred


def to_frame(mdp: MDP) -> pd.DataFrame:
    """Return the table from which `from_frame` restores the model, with the same indices."""
    table = mdp.table()
    labels = mdp.labels or Labels(range(mdp.num_states), range(mdp.num_actions))
    if table.terminal.all():
        raise ModelError("A table cannot hold a model whose states are all terminal. Use .npz.")

    def create_rows(*columns: ArrayLike) -> pd.DataFrame:
        return pd.DataFrame(dict(zip(OUTCOME_SCHEMA.required, columns, strict=True)))

    rows, matrix, terminal = table.entry_rows, table.transitions, np.flatnonzero(table.terminal)
    rewards = table.rewards[rows] if table.outcome_rewards is None else table.outcome_rewards
    parts = [
        create_rows(table.states[rows], table.actions[rows], matrix.indices, matrix.data, rewards),
        create_rows(terminal, -1, -1, np.nan, table.terminal_values[terminal]),
    ]
    actions_in_file = [labels.actions[action] for action in pd.unique(table.actions)]
    if tuple(index_labels(actions_in_file)[0]) != labels.actions:
        # With rows for its unavailable actions, the first state lists every action in order.
        first = table.states[0]
        absent = np.setdiff1d(np.arange(mdp.num_actions), table.actions[table.states == first])
        parts.append(create_rows(first, absent, first, 1.0, -np.inf))
    frame = pd.concat(parts).sort_values(["state", "action"], kind="stable", ignore_index=True)
    # The index -1 in a terminal row selects the last element.
    states = np.array([*format_labels(labels.states), None], object)
    actions = np.array([*format_labels(labels.actions), _TERMINAL_ACTION], object)
    for column, cells in {"state": states, "action": actions, "next_state": states}.items():
        frame[column] = pd.Series(cells[frame[column].to_numpy()], dtype=object)
    return frame


def _index_cells(cells: np.ndarray) -> tuple[list[Hashable], Int[np.ndarray, " N"], bool]:
    """Return the labels, the index of each cell's label, and whether they are unquoted text."""
    codes, texts = pd.factorize(cells)
    parsed = parse_labels(texts)
    labels, indices = index_labels(parsed)
    return labels, indices[codes], isinstance(parsed[0], str) and texts[0] != repr(parsed[0])


def _find_split_state(
    states: list[Hashable], entries: Entries, inferred: Bool[np.ndarray, " S"]
) -> tuple[int, int] | None:
    """Return a state whose rows are split by a change of case or spacing, the rarer label first.

    Similar labels are distinct states if both have rows and both are entered, or they share an
    action, or one is declared terminal.
    """
    entry_counts = np.bincount(entries.successors, minlength=len(states))
    offsets = np.searchsorted(entries.states, np.arange(len(states) + 1))
    for pair in map(list, find_similar_pairs(list(map(str, states)))):
        first, second = (set(entries.actions[offsets[s] : offsets[s + 1]]) for s in pair)
        is_distinct = entry_counts[pair].all() or first & second or not (first and second)
        if inferred[pair].any() or not is_distinct:
            counts = entry_counts + np.bincount(entries.states[entries.pairs], None, len(states))
            rare, common = sorted(pair, key=lambda s: (not inferred[s], counts[s] or np.inf, -s))
            return rare, common
    return None


def _check_probabilities(entries: Entries, labels: Labels, lines: pd.Index) -> None:
    """Check the distributions as the constructor does, but name the line of an invalid one."""
    probabilities, pairs = np.asarray(entries.probabilities), entries.pairs
    totals = np.bincount(pairs, probabilities)[pairs]
    unavailable = np.bincount(pairs, (entries.rewards == -np.inf) & (probabilities > 0))[pairs] > 0
    for invalid in probabilities < 0, ~is_distribution(totals, probabilities) & ~unavailable:
        for row in np.flatnonzero(invalid)[:1]:
            state, action = entries.states[pairs[row]], entries.actions[pairs[row]]
            message = describe_invalid_row(
                format_state(labels, state, action), totals[row], probabilities[row]
            )
            for similar in find_similar_pairs(list(map(str, labels.actions))):
                if action in similar:
                    first, second = (labels.actions[index] for index in similar)
                    message += f" Are {first!r} and {second!r} meant as one action?"
            raise ModelError(f"Line {lines[row]}: {message}")
