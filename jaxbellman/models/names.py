"""Validation of names, with suggestions for misspelled ones."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from itertools import islice

from jaxbellman.errors import ModelError

_MAX_LISTED_NAMES = 20
_MAX_COMPARED_NAMES = 10_000


def check_names(names: Iterable[str], known: Collection[str], kind: str) -> None:
    """Raise `ModelError` for the first of `names` not in `known`. `kind` is a noun for them."""
    for name in names:
        if name in known:
            continue
        by_lowercase = {other.lower(): other for other in islice(known, _MAX_COMPARED_NAMES)}
        if matches := get_close_matches(name.lower(), by_lowercase, n=1):
            raise ModelError(f"Unknown {kind} {name!r}. Did you mean {by_lowercase[matches[0]]!r}?")
        suffix = ", ..." if len(known) > _MAX_LISTED_NAMES else "."
        choices = ", ".join(islice(known, _MAX_LISTED_NAMES)) + suffix
        hint = f"Choose from {choices}" if known else "There are none to choose from."
        raise ModelError(f"Unknown {kind} {name!r}. {hint}")
