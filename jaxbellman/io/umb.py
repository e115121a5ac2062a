"""Models in UMB, the exchange format of PRISM, Storm and Modest."""

import json
import tarfile
from importlib.util import find_spec
from itertools import pairwise
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int
lazy from umbi.binary import bytes_to_vector
lazy from umbi.umb.index import UmbIndex

from jaxbellman.errors import ModelError
from jaxbellman.io.goal_rewards import require_goal
from jaxbellman.io.limits import check_decompressed_size, wrap_read_errors
from jaxbellman.models.base import MDP
from jaxbellman.models.entries import Entries, from_entries
from jaxbellman.models.labels import Labels
from jaxbellman.models.validation import infer_float_dtype

_VERSION = 1
_NUMPY_KINDS = {"double": "f", "int": "i", "uint": "u"}
_DEFAULT_BITS = {"bool": 1, "rational": 128}


def read_umb(
    path: Path,
    minimise: bool = False,
    reward: str | None = None,
    terminal: str | None = None,
    reach: str | None = None,
) -> tuple[MDP, Int[np.ndarray, " N"]]:
    """Return the model, whose rewards are not yet negated, and its initial states. See `load`."""
    if reward is not None and reach is not None:
        raise ModelError(
            "reach gives a probability, which has no rewards. For the reward until a label, "
            "pass the label as terminal."
        )
    file = _UmbFile(path)
    system = file.system
    _check_supported(system)
    state_count, branch_count = system.num_states, system.num_branches
    pairs = file.read_segments("choice-to-branches.bin", system.num_choices, branch_count)
    states = file.read_segments("state-to-choices.bin", state_count, system.num_choices)
    successors = file.read_array("branch-to-target.bin", "<i8", branch_count)
    probability_type = system.branch_probability_type
    probabilities = file.read_numbers("branch-to-probability.bin", probability_type, branch_count)

    rewards, per_branch = np.zeros(states.size), False
    has_rewards = reach is None and (reward is not None or bool(file.get_annotations("rewards")))
    if has_rewards:
        key, annotation = file.find_annotation("rewards", reward, "reward")

        def read_rewards(entity: str) -> Float[np.ndarray, " N"]:
            name = f"annotations/rewards/{key}/{entity}/values.bin"
            return file.read_numbers(name, annotation.type, getattr(system, f"num_{entity}"))

        rewards = read_rewards("states")[states] + read_rewards("choices")
        if per_branch := "branches" in annotation.applies_to:
            rewards = rewards[pairs] + read_rewards("branches")

    targets, goal = file.read_label(reach, "reach"), file.read_label(terminal, "terminal")
    actions, action_names = _read_actions(file, states)
    mdp = from_entries(
        Entries(states, actions, pairs, successors, probabilities, rewards, per_branch),
        targets | goal | (np.bincount(states, minlength=state_count) == 0),
        infer_float_dtype(),
        terminal_values=targets.astype(float),
        num_actions=len(action_names) or None,
        labels=Labels(range(state_count), action_names) if action_names else None,
    )
    initial = file.read_initial_states()
    # PRISM defines the expected reward until a goal for non-negative rewards only.
    if has_rewards and terminal is not None and rewards.min(initial=0) >= 0:
        mdp = require_goal(mdp, goal, initial, minimise)
    return mdp, initial


def initial_states(path: str | PathLike[str]) -> Int[np.ndarray, " N"]:
    """Read the initial states of a UMB file.

    Args:
        path: the file.

    Returns:
        The (N,) indices of the states that it marks as initial.

    Example:
        >>> solution.values[initial_states("model.umb")]
    """
    with wrap_read_errors(Path(path)):
        return _UmbFile(Path(path)).read_initial_states()


class _UmbFile:
    """umbi reads the index and rationals. NumPy reads plain vectors, which is far faster.

    As the specification defines, an absent vector is all zeros and absent offsets are the identity.
    """

    def __init__(self, path: Path) -> None:
        if not find_spec("umbi"):
            raise ModelError("Reading UMB needs the umbi library: pip install umbi.")
        self.path, self.members, byte_count = path, dict[str, bytes](), 0
        with tarfile.open(path) as archive:
            for member in archive:
                byte_count += member.size + tarfile.BLOCKSIZE
                check_decompressed_size(path, byte_count)
                if member.isfile() and (file := archive.extractfile(member)):
                    self.members[member.name.removeprefix("./")] = file.read()
        if "index.json" not in self.members:
            raise ModelError("It has no member index.json.")
        index = json.loads(self.members["index.json"], object_hook=_add_default_size)
        if index["format-version"] != _VERSION:
            raise ModelError(
                f"It has UMB version {index['format-version']}, and this release reads "
                f"version {_VERSION}."
            )
        index.pop("valuations", None)  # They are unused, and umbi reads only some kinds.
        self.index: Any = UmbIndex.from_json(index)
        self.system = self.index.transition_system

    def read_bytes(self, name: str, byte_count: int) -> bytes:
        if name not in self.members:
            check_decompressed_size(self.path, byte_count)
            return bytes(byte_count)
        if (actual := len(self.members[name])) != byte_count:
            raise ModelError(f"{name} has {actual:,} bytes, but the index needs {byte_count:,}.")
        return self.members[name]

    def read_array(self, name: str, dtype: str, count: int) -> np.ndarray:
        return np.frombuffer(self.read_bytes(name, count * np.dtype(dtype).itemsize), dtype)

    def read_numbers(self, name: str, sized_type: Any, count: int) -> Float[np.ndarray, " N"]:
        kind = str(getattr(sized_type.type, "value", sized_type.type))
        if kind not in ("rational", *_NUMPY_KINDS):
            raise ModelError(f"{name} has the type {kind}, but an MDP needs scalars.")
        if name not in self.members:
            return self.read_array(name, "<f8", count)
        if kind in _NUMPY_KINDS and sized_type.size_bits in (8, 16, 32, 64):
            dtype = f"<{_NUMPY_KINDS[kind]}{sized_type.size_bytes}"
            return self.read_array(name, dtype, count).astype(float)
        data = self.read_bytes(name, count * sized_type.size_bytes)
        return np.array(bytes_to_vector(data, sized_type), float)

    def read_state_mask(self, name: str) -> Bool[np.ndarray, " S"]:
        state_count = self.system.num_states
        data = self.members.get(name) or self.read_bytes(name, -(-state_count // 8))
        if 8 * len(data) < state_count:
            raise ModelError(f"{name} has fewer bits than there are states.")
        return np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")[:state_count] > 0

    def read_initial_states(self) -> Int[np.ndarray, " N"]:
        return np.flatnonzero(self.read_state_mask("state-is-initial.bin"))

    def read_label(self, label: str | None, option: str) -> Bool[np.ndarray, " S"]:
        if label is None:
            return np.zeros(self.system.num_states, bool)
        key, _ = self.find_annotation("aps", label, option)
        return self.read_state_mask(f"annotations/aps/{key}/states/values.bin")

    def read_segments(self, name: str, segment_count: int, size: int) -> Int[np.ndarray, " N"]:
        """Return the segment of each of `size` items, from CSR offsets."""
        if name not in self.members and segment_count == size:
            check_decompressed_size(self.path, size)
            return np.arange(size)
        offsets = self.read_array(name, "<i8", segment_count + 1)
        if offsets[0] != 0 or offsets[-1] != size or (offsets[1:] < offsets[:-1]).any():
            raise ModelError(f"The offsets in {name} do not rise from 0 to {size}.")
        check_decompressed_size(self.path, size)
        return np.repeat(np.arange(segment_count), np.diff(offsets))

    def get_annotations(self, group: str) -> dict[str, Any]:
        return (self.index.annotations or {}).get(group) or {}

    def find_annotation(self, group: str, name: str | None, option: str) -> tuple[str, Any]:
        """Return the key and description of the annotation `name`, or of the only one."""
        annotations = self.get_annotations(group)
        matches = [item for item in annotations.items() if name in (None, item[0], item[1].alias)]
        if len(matches) != 1:
            names = [annotation.alias or key for key, annotation in annotations.items()]
            given = "" if name is None else f", not {name!r}"
            raise ModelError(f"{option}= must be one of the names that it has, {names}{given}.")
        return matches[0]


def _add_default_size(entry: dict[str, Any]) -> dict[str, Any]:
    """A type may omit its size, but umbi does not supply the default."""
    if not isinstance(kind := entry.get("type"), str):
        return entry
    bits = _DEFAULT_BITS.get(kind.removesuffix("-interval"), 64)
    return {"size": 2 * bits if kind.endswith("-interval") else bits} | entry


def _check_supported(system: Any) -> None:
    probability_type = system.branch_probability_type
    unsupported = {
        "a continuous-time model, such as a CTMC or a Markov automaton": system.time != "discrete",
        f"a game of {system.num_players} players": system.num_players > 1,
        "a partially observable model": system.num_observations > 0,
        "a transition system without probabilities": probability_type is None,
        "an interval model": probability_type and "interval" in str(probability_type.type),
    }
    for description, applies in unsupported.items():
        if applies:
            raise ModelError(
                f"It holds {description}. Only MDPs and discrete-time chains are read."
            )


def _read_actions(
    file: _UmbFile, states: Int[np.ndarray, " L"]
) -> tuple[Int[np.ndarray, " L"], list[str]]:
    """Return the file's actions and their names, or positions if a state repeats an action."""
    count = file.system.num_choice_actions
    actions = file.read_array("actions/choices/values.bin", "<u4", states.size).astype(np.int64)
    if not count or np.unique(states * count + actions).size < states.size:
        return np.arange(states.size) - np.searchsorted(states, states), []
    if (text := file.members.get("actions/choices/strings.bin")) is None:
        return actions, []
    offsets = file.read_array("actions/choices/string-mapping.bin", "<i8", count + 1)
    names = [text[start:end].decode() for start, end in pairwise(offsets)]
    return actions, names if len(set(names)) == count else []
