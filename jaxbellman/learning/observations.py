"""Validates observed (state, action) pairs, and reduces them to a table of counts."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np
from jaxtyping import ArrayLike, Shaped

from jaxbellman._backend.arrays import scatter_add
from jaxbellman._backend.tracing import get_array_namespace
from jaxbellman.errors import ModelError
from jaxbellman.models.arguments import CheckedArray, Index, Kind, Label, get_indices, get_shape
from jaxbellman.models.base import MDP
from jaxbellman.models.validation import Checks, as_array

type Observations = Shaped[ArrayLike, "*N"] | Sequence[Hashable] | Index | Label


def count_choices(
    checks: Checks,
    mdp: MDP,
    states: Observations,
    actions: Observations,
    weights: ArrayLike | None,
    labelled: bool | None,
) -> CheckedArray:
    """Return the (S, A) total weights. Observations at terminal states count for nothing."""
    if labelled is not None:
        marker: Callable[..., Index | Label] = Label if labelled else Index
        states, actions = (
            x if isinstance(x, Index | Label) else marker(x) for x in (states, actions)
        )
    shape, action_shape = (
        get_shape(states, mdp.labels, "state"),
        get_shape(actions, mdp.labels, "action"),
    )
    weight_array = np.ones(shape) if weights is None else as_array(weights, "weights").astype(float)
    if not shape == action_shape == weight_array.shape or not shape:
        raise ModelError(
            "states, actions and any weights need one entry for each observation, but their "
            f"shapes are {shape}, {action_shape} and {weight_array.shape}."
        )
    checks.require(
        (weight_array >= 0) & (weight_array < np.inf),
        lambda *i: (
            f"{_format_row(i)} has weight {weight_array[i]}. It must be finite and not negative."
        ),
    )
    is_counted = weight_array > 0
    state_indices = _check_indices(checks, states, mdp.num_states, "state", is_counted)
    is_counted = is_counted & ~_gather(mdp.terminal, state_indices)
    action_indices = _check_indices(checks, actions, mdp.num_actions, "action", is_counted)

    def describe_unavailable(*index: int) -> str:
        pair = checks.format_state(int(state_indices[index]), int(action_indices[index]))
        return f"{_format_row(index)} has {pair}, which is unavailable."

    is_available = _gather(mdp.mask, state_indices, action_indices)
    checks.require(is_available | ~is_counted, describe_unavailable)
    checks.require(is_counted.any(), lambda: "There is no observation of a choice.")

    xp = get_array_namespace(state_indices, action_indices, is_counted)
    pair_count = mdp.num_states * mdp.num_actions
    pairs = (
        xp.where(is_counted, state_indices * mdp.num_actions + action_indices, 0).clip(0).ravel()
    )
    counted = xp.where(is_counted, weight_array, 0).ravel()
    if xp is np:
        return np.bincount(pairs, counted, pair_count).reshape(mdp.num_states, -1)
    return scatter_add(pair_count, pairs, counted).reshape(mdp.num_states, -1)


def _check_indices(
    checks: Checks, observations: Observations, count: int, kind: Kind, is_counted: CheckedArray
) -> CheckedArray:
    """Convert `observations` to indices. An unknown one is an error where `is_counted`."""
    indices = get_indices(observations, checks.labels, count, kind, is_counted)

    def describe_unknown(*index: int) -> str:
        entries = observations.value if isinstance(observations, Index | Label) else observations
        entry = np.fromiter(entries, object) if len(index) == 1 else np.asarray(entries)  # type: ignore[arg-type, type-var]
        value = entry[index].item() if hasattr(entry[index], "item") else entry[index]
        valid = f"an index from 0 to {count - 1}{' or a label of the model' * bool(checks.labels)}"
        return f"{_format_row(index)} has {kind} {value!r}, which is not {valid}."

    checks.require((indices >= 0) | ~is_counted, describe_unknown)
    return indices


def _gather(table: CheckedArray, *indices: CheckedArray) -> CheckedArray:
    return get_array_namespace(table, indices).asarray(table)[indices]


def _format_row(index: tuple[int, ...]) -> str:
    return f"Row {index[0] if len(index) == 1 else index} of the observations"
