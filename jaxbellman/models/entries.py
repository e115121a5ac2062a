"""Building a model from a list of pairs and their outcomes, in the form that suits its rows."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import ArrayLike, Bool, Int, Real

from jaxbellman._backend.tracing import get_array_namespace, is_traced
from jaxbellman.errors import ModelError
from jaxbellman.graph.rows import compute_offsets
from jaxbellman.models.base import MDP
from jaxbellman.models.labels import Labels
from jaxbellman.models.pairs import PairsMDP
from jaxbellman.models.rounding import CheckedArray
from jaxbellman.models.sparse import SparseMDP
from jaxbellman.models.validation import MAX_INDEX, ArrayInput, Checks

# Padded rows are faster, and are used until they take this many times the memory of the entries.
_MAX_PADDING_RATIO = 4
_MAX_ALWAYS_PADDED_SIZE = 2**14


class Entries(NamedTuple):
    """Pair i is (`states[i]`, `actions[i]`). Entry j leads from pair `pairs[j]` to `successors[j]`.

    `rewards` has a number for each entry if `per_entry`, and otherwise for each pair.
    Probabilities and rewards may be traced.
    """

    states: Int[np.ndarray, " L"]
    actions: Int[np.ndarray, " L"]
    pairs: Int[np.ndarray, " E"]
    successors: Int[np.ndarray, " E"]
    probabilities: Real[CheckedArray, " E"]
    rewards: Real[CheckedArray, " L_or_E"]
    per_entry: bool = False

    def select_pairs(self, selected: Int[np.ndarray, " K"]) -> Entries:
        """These pairs in the given order, with their entries in the same order."""
        new_indices = np.full(self.states.size, -1)
        new_indices[selected] = np.arange(selected.size)
        pairs = new_indices[self.pairs]
        entries = np.flatnonzero(pairs >= 0)
        entries = entries[np.argsort(pairs[entries], kind="stable")]
        return Entries(
            self.states[selected],
            self.actions[selected],
            pairs[entries],
            self.successors[entries],
            self.probabilities[entries],
            self.rewards[entries if self.per_entry else selected],
            self.per_entry,
        )


def from_entries(
    entries: Entries,
    terminal: Bool[np.ndarray, " S"],
    dtype: DTypeLike,
    *,
    terminal_values: ArrayInput | None = None,
    num_actions: int | None = None,
    labels: Labels | None = None,
    padded: bool | None = None,
) -> MDP:
    """Build a model on `terminal.size` states. Pairs listed at terminal states are ignored.

    Args:
        padded: whether the result is a `SparseMDP` or a `PairsMDP`. By default, memory decides.
    """
    checks, state_count = Checks(labels), terminal.size
    width = num_actions or int(entries.actions.max(initial=0)) + 1
    entries = _sort_entries(checks, entries, terminal, width)
    checks.require_action(terminal | (np.bincount(entries.states, minlength=state_count) > 0))
    row_length = int(np.bincount(entries.pairs).max(initial=1))
    if padded is None:
        limit = max(
            _MAX_PADDING_RATIO * (entries.pairs.size + state_count), _MAX_ALWAYS_PADDED_SIZE
        )
        padded = state_count * width * row_length <= limit
    arguments = {"terminal": terminal, "terminal_values": terminal_values, "dtype": np.dtype(dtype)}
    if padded:
        arguments |= _pad_entries(entries, (state_count, width, row_length))
        return object.__new__(SparseMDP)._initialize(checks, **arguments)
    entries = _add_terminal_pairs(entries, state_count)
    fields = {name: getattr(entries, name) for name in Entries._fields[:5]}
    fields |= {"pair_rewards": None, "outcome_rewards": None, "sizes": (width,)}
    fields["outcome_rewards" if entries.per_entry else "pair_rewards"] = entries.rewards
    return object.__new__(PairsMDP)._initialize(checks, **arguments, **fields)


def _sort_entries(
    checks: Checks, entries: Entries, terminal: Bool[np.ndarray, " S"], width: int
) -> Entries:
    """Check the indices, sort by state and action, and drop the pairs of terminal states."""
    if not (state_count := terminal.size):
        raise ModelError("A model needs at least one state.")
    if max(state_count + entries.states.size, entries.pairs.size + 1, width) > MAX_INDEX:
        raise ModelError(
            f"The model has {state_count:,} states, {width:,} actions, {entries.states.size:,} "
            f"pairs and {entries.pairs.size:,} transitions, but its indices have 32 bits. Use "
            "shard_rows or a FunctionalMDP."
        )
    states, actions = entries.states.astype(np.int64), entries.actions.astype(np.int64)
    checks.require(
        (states >= 0) & (states < state_count) & (actions >= 0) & (actions < width),
        lambda i: (
            f"Row {i} is for state {states[i]}, action {actions[i]}, but states run from 0 "
            f"to {state_count - 1} and actions from 0 to {width - 1}."
        ),
    )
    keys = states * width + actions

    def describe_pair(pair: int) -> str:
        return checks.format_state(*divmod(keys.item(pair), width))

    checks.require(
        (entries.successors >= 0) & (entries.successors < state_count),
        lambda j: (
            f"A successor at {describe_pair(entries.pairs.item(j))} "
            f"is {entries.successors[j]}, but states run from 0 to {state_count - 1}."
        ),
    )
    order = np.argsort(keys, kind="stable")
    checks.require(
        np.diff(keys[order]) > 0,
        lambda i: (
            f"Rows {order[i]} and {order[i + 1]} both list "
            f"{describe_pair(order.item(i))}. A pair may be listed once."
        ),
    )
    entries = entries._replace(states=states, actions=actions)
    return entries.select_pairs(order[~terminal[states[order]]])


def _pad_entries(entries: Entries, shape: tuple[int, int, int]) -> dict[str, CheckedArray]:
    """The arguments of a `SparseMDP` of `shape`."""
    pairs = entries.states, entries.actions
    offsets = compute_offsets(np.bincount(entries.pairs, minlength=entries.states.size))
    slots = np.arange(entries.pairs.size) - offsets[entries.pairs]
    outcomes = entries.states[entries.pairs], entries.actions[entries.pairs], slots
    self_loops = np.arange(shape[0], dtype=np.int32)[:, None, None]
    if entries.per_entry:
        # Padding of -inf leaves a pair unavailable if all of its own rewards are -inf.
        fill = np.where(np.arange(shape[2]) > 0, -np.inf, 0)
        rewards = _scatter(shape, outcomes, _as_floats(entries.rewards), fill)
    else:
        rewards = _scatter(shape[:2], pairs, entries.rewards, 0)
    return {
        "successors": _scatter(shape, outcomes, entries.successors.astype(np.int32), self_loops),
        "probabilities": _scatter(shape, outcomes, entries.probabilities, 0),
        "rewards": rewards,
        "mask": _scatter(shape[:2], pairs, np.array(True), False),
    }


def _as_floats(array: Real[CheckedArray, " N"]) -> CheckedArray:
    return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(float)


def _scatter(
    shape: tuple[int, ...], index: tuple[np.ndarray, ...], values: CheckedArray, fill: ArrayLike
) -> CheckedArray:
    table = np.full(shape, fill, values.dtype)
    if is_traced(values):
        return jnp.asarray(table).at[index].set(values, unique_indices=True)
    table[index] = values
    return table


def _add_terminal_pairs(entries: Entries, state_count: int) -> Entries:
    """Give each terminal state a pair that has no entries."""
    missing = np.flatnonzero(np.bincount(entries.states, minlength=state_count) == 0)
    if not missing.size:
        return entries
    states, rewards = np.concatenate([entries.states, missing]), entries.rewards
    if not entries.per_entry:
        rewards = _as_floats(rewards)
        unavailable = np.full(missing.size, -np.inf, rewards.dtype)
        rewards = get_array_namespace(rewards).concatenate([rewards, unavailable])
    actions = np.concatenate([entries.actions, np.zeros_like(missing)])
    entries = entries._replace(states=states, actions=actions, rewards=rewards)
    return entries.select_pairs(np.argsort(states, kind="stable"))
