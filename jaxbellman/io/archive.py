"""The package's own .npz format: a JSON header, and the arguments of a constructor.

Version 2 adds rewards per outcome, so a file of version 1 is a valid file of version 2.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import ArrayLike
lazy from scipy.sparse import csr_array

from jaxbellman.errors import ModelError
from jaxbellman.io.label_text import from_json, to_builtin
from jaxbellman.io.limits import check_zip_size
from jaxbellman.models.base import MDP
from jaxbellman.models.dense import DenseMDP
from jaxbellman.models.entries import Entries, from_entries
from jaxbellman.models.factored import FactoredMDP
from jaxbellman.models.sparse import SparseMDP
from jaxbellman.models.validation import as_array, as_flags, as_indices, infer_float_dtype

VERSION = 2
_HEADER_MEMBER = "jaxbellman"


def write_archive(mdp: MDP, path: Path) -> None:
    form, arrays = _export_arrays(mdp)
    labels = mdp.labels and to_builtin((mdp.labels.states, mdp.labels.actions))
    header = json.dumps({"version": VERSION, "form": form, "labels": labels})
    arrays[_HEADER_MEMBER] = np.frombuffer(header.encode(), np.uint8)
    members: dict[str, Any] = {name: array for name, array in arrays.items() if array is not None}
    with path.open("wb") as file:
        np.savez(file, **members)


def read_archive(path: Path) -> MDP:
    check_zip_size(path)
    with np.load(path, allow_pickle=False) as archive:
        if _HEADER_MEMBER not in archive:
            raise ModelError(
                f"It holds the arrays {archive.files[:10]}, but was not written by save. Read it "
                "with numpy.load, and pass the arrays to a constructor such as DenseMDP."
            )
        header = json.loads(archive[_HEADER_MEMBER].tobytes())
        if header["version"] not in range(1, VERSION + 1):
            raise ModelError(
                f"It has format version {header['version']}, and this release reads versions 1 "
                f"to {VERSION}. Upgrade jaxbellman."
            )
        arrays = {name: as_array(archive[name], name) for name in archive if name != _HEADER_MEMBER}
    terminal_values = arrays.pop("terminal_values", None)
    mdp = _CONSTRUCTORS[header["form"]](**arrays)
    if terminal_values is not None:
        mdp = mdp.with_terminal_values(terminal_values)
    return mdp.with_labels(*from_json(header["labels"])) if header["labels"] else mdp


def _export_arrays(mdp: MDP) -> tuple[str, dict[str, ArrayLike | None]]:
    """Return the name of the form and the members, with None for those that are omitted."""
    validated = mdp.validate()
    arrays: dict[str, ArrayLike | None]
    if type(mdp) is FactoredMDP:
        shape = (-1, len(mdp.exogenous), mdp.num_actions)
        arrays = {"exogenous": mdp.exogenous, "rewards": np.reshape(validated.rewards, shape)}
        return "factored", arrays | {"next_state": mdp.next_state}
    if type(validated) is DenseMDP:
        form, arrays = "dense", {"transitions": validated.transitions}
    elif type(validated) is SparseMDP:
        form = "sparse"
        arrays = {"successors": validated.successors, "probabilities": validated.probabilities}
    else:
        table = validated.table()
        matrix, values = table.transitions, table.terminal_values
        return "pairs", {
            **{name: getattr(table, name) for name in _TABLE_MEMBERS},
            **{"data": matrix.data, "indices": matrix.indices, "indptr": matrix.indptr},
            "num_actions": mdp.num_actions,
            "terminal_values": values if values.any() else None,
        }
    rewards, terminal = np.asarray(validated.rewards), np.asarray(validated.terminal)
    values = np.where(terminal, rewards[:, 0], 0)
    if validated.outcome_rewards is not None:
        rewards = np.where(rewards[..., None] > -np.inf, validated.outcome_rewards, -np.inf)
    terminal_values = values if values.any() else None
    return form, arrays | {
        "rewards": rewards,
        "terminal": terminal,
        "terminal_values": terminal_values,
    }


def _build_from_pairs(**arrays: np.ndarray) -> MDP:
    """As `from_pairs`, but with rewards per outcome, and actions that no state may have."""
    states, actions, indices, indptr, action_count = (
        np.asarray(as_indices(arrays[name], name))
        for name in ("states", "actions", "indices", "indptr", "num_actions")
    )
    state_count = arrays["terminal"].size
    matrix = csr_array((arrays["data"], indices, indptr), (states.size, state_count))
    matrix.check_format()
    per_outcome = "outcome_rewards" in arrays
    rewards = arrays["outcome_rewards" if per_outcome else "rewards"]
    if not states.shape == actions.shape == (states.size,):
        raise ModelError("states and actions must have one entry for each pair.")
    if rewards.shape != (matrix.data if per_outcome else states).shape:
        raise ModelError("rewards must match states in shape, and outcome_rewards must match data.")
    pairs = matrix.tocoo().row
    entries = Entries(states, actions, pairs, matrix.indices, matrix.data, rewards, per_outcome)
    terminal = np.asarray(as_flags(arrays["terminal"], (state_count,), "terminal", default=False))
    return from_entries(
        entries, terminal, infer_float_dtype(rewards), num_actions=int(action_count)
    )


_TABLE_MEMBERS = "states", "actions", "rewards", "outcome_rewards", "terminal"
_CONSTRUCTORS: dict[str, Callable[..., MDP]] = {
    "dense": DenseMDP,
    "sparse": SparseMDP,
    "factored": FactoredMDP,
    "pairs": _build_from_pairs,
}
