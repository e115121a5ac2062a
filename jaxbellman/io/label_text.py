"""Conversion of labels to and from table cells and JSON."""

import ast
import json
import re
import unicodedata
import warnings
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from jaxbellman.errors import ModelError

_INTEGER = re.compile(r"(0|-?[1-9][0-9]{0,17})(?:[.,]0{1,2})?")
_TOKEN = re.compile(r"\w+|\S")


def to_builtin(label: Hashable) -> Any:
    """Return an equal label of built-in types, which JSON holds if an array means a tuple."""
    if label is None or type(label) in (str, int, float, bool):
        return label
    if isinstance(label, tuple):
        return tuple([to_builtin(part) for part in label])
    if isinstance(label, np.integer | np.floating | np.bool_):
        return label.item()
    if isinstance(label, str | int | float):
        return json.loads(json.dumps(label))
    raise ModelError(
        f"The label {label!r} cannot be saved: a file holds text, numbers, None and tuples of "
        "them. Rename the states or actions with with_labels."
    )


def from_json(values: list[Any]) -> tuple[Any, ...]:
    return tuple([from_json(value) if isinstance(value, list) else value for value in values])


def parse_labels(texts: Sequence[str]) -> list[Any]:
    """Return integers if all texts are integers, Python literals if all are such, else text."""
    if all(_INTEGER.fullmatch(text) for text in texts):
        return [int(text if text.isdigit() else _INTEGER.sub(r"\1", text)) for text in texts]
    with (
        suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError),
        warnings.catch_warnings(action="ignore"),
    ):
        literals = [_parse_literal(text) for text in texts]
        if len(set(literals)) == len(set(texts)):
            return literals
    return [unicodedata.normalize("NFC", text).replace("\u00a0", " ").strip() for text in texts]


def format_labels(labels: Sequence[Hashable]) -> list[Any]:
    """Return cells from whose text `parse_labels` recovers `labels`, quoted only if necessary."""
    values = list(map(to_builtin, labels))
    if all(type(value) is int for value in values):
        return values
    is_text = all(isinstance(value, str) and value and value.isprintable() for value in values)
    if is_text and parse_labels(values) == values and not any(find_similar_pairs(values)):
        return values
    texts = list(map(repr, values))
    if parse_labels(texts) != values:
        raise ModelError("A table cannot hold a label that contains an infinite number. Use .npz.")
    return texts


def find_similar_pairs(texts: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Yield the indices of texts that differ only in case or spacing, or as 1 and 1.0 do."""
    first_indices: dict[str, int] = {}
    for index, text in enumerate(texts):
        folded = unicodedata.normalize("NFKC", text).casefold()
        integer = _INTEGER.fullmatch(folded)
        key = integer[1] if integer else " ".join(_TOKEN.findall(folded))
        if first_indices.setdefault(key, index) != index:
            yield first_indices[key], index


def _parse_literal(text: str) -> Any:
    """Return the value whose `repr` is exactly `text`. No code is evaluated."""
    if re.fullmatch(r"\(-?[0-9]+(, -?[0-9]+)+\)", text):  # Much faster than `literal_eval`.
        value = tuple(map(int, text[1:-1].split(",")))
    else:
        value = to_builtin(ast.literal_eval(text))
    if repr(value) != text:
        raise ValueError(text)
    return value
