"""Resolves the text that users type to a model's labels."""

import re
import unicodedata
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property

from jaxbellman.errors import ModelError
from jaxbellman.models.base import MDP
from jaxbellman.models.names import check_names


def get_labels(mdp: MDP) -> tuple[Sequence[Hashable], Sequence[Hashable]]:
    """Return the state labels and the action labels, which default to the indices."""
    if mdp.labels:
        return mdp.labels.states, mdp.labels.actions
    return range(mdp.num_states), range(mdp.num_actions)


class LabelIndex:
    """Looks labels up by exact text, then by normalised text: "3.0" finds 3, "(0,1)" (0, 1)."""

    def __init__(self, labels: Sequence[Hashable], kind: str) -> None:
        self._labels, self._kind = labels, kind

    @cached_property
    def _exact(self) -> dict[str, int | None]:
        return _build_index(map(str, self._labels))

    @cached_property
    def _normalized(self) -> dict[str, int | None]:
        return _build_index(map(_normalize_label, self._labels))

    def get_index(self, label: object) -> int:
        text = str(label)
        if text not in self._exact and _normalize_label(text) not in self._normalized:
            check_names([text], self._exact, self._kind)
        index = (
            self._exact[text] if text in self._exact else self._normalized[_normalize_label(text)]
        )
        if index is None:
            raise ModelError(f"{text!r} matches more than one {self._kind}.")
        return index


def _normalize_label(label: Hashable) -> str:
    """Remove case, whitespace, and the ".0" that a spreadsheet appends to an integer."""
    text = "".join(unicodedata.normalize("NFKC", str(label)).casefold().split())
    return re.sub(r"^(-?\d+)[.,]00?$", r"\1", text)


def _build_index(texts: Iterable[str]) -> dict[str, int | None]:
    """Map each text to its index, or to None if it is repeated."""
    indices: dict[str, int | None] = {}
    for index, text in enumerate(texts):
        indices[text] = None if text in indices else index
    return indices
