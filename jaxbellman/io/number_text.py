"""Parses numbers in the notations of locales and spreadsheets: 0,5 and 1.234,5 and 90% and 1/3."""

import math
import re
from collections.abc import Iterable

from jaxbellman.errors import ModelError

_OTHER_MARK = {".": ",", ",": "."}
_TO_ASCII = str.maketrans("−–－．，’\u00a0\u202f\u2009", "---.,'   ")
# The only notation that is valid under both decimal marks: 1,234 or 1.234.
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")

type _Cells = Iterable[str | float]


def infer_decimal_mark(probabilities: _Cells, rewards: _Cells, delimiter: str | None) -> str:
    """Return the decimal mark of a table's text cells, or "" if they use both or are ambiguous."""
    probability_text, reward_text = (
        "\n".join([cell for cell in column if isinstance(cell, str)])
        for column in (probabilities, rewards)
    )

    def is_used(mark: str) -> bool:
        # A probability has no thousands separator, so any mark in one is the decimal mark.
        numerals = re.finditer(r"[\d.,]+", reward_text if mark in reward_text else "")
        return mark in probability_text or any(_get_mark(match[0]) == mark for match in numerals)

    marks = list(filter(is_used, ".,"))
    if not marks and delimiter in (",", "\t") and "," not in reward_text:
        return "."
    return marks[0] if len(marks) == 1 else ""


def parse_number(cell: str | float, mark: str) -> float:
    """Return a finite number or -inf, and NaN for an empty cell. `mark` is the decimal mark."""
    if cell == "":
        return math.nan
    try:
        number = float(cell) if mark == "." or not isinstance(cell, str) else math.nan
    except ValueError, OverflowError:
        number = math.nan
    return number if number < math.inf else _parse_formatted(str(cell), mark)


def _parse_formatted(cell: str, mark: str) -> float:
    text = re.sub(r"^\((.*)\)$", r"-\1", cell.translate(_TO_ASCII))
    text = re.sub(r" ?[$€£¥] ?", "", text, count=1)
    numerator, slash, denominator = text.removesuffix("%").partition("/")
    try:
        number = _parse_decimal(numerator.strip(), mark)
        number /= _parse_decimal(denominator.strip(), mark) if slash else 1
    except ModelError:
        raise
    except ValueError, ZeroDivisionError:
        number = math.nan
    if not number < math.inf:
        raise ModelError(f"{cell[:40]!r} is not a finite number.")
    return number / 100 if text.endswith("%") else number


def _parse_decimal(text: str, mark: str) -> float:
    numeral = re.split("[eE]", text.lstrip("+-"))[0]
    if not mark and _AMBIGUOUS.fullmatch(numeral):
        raise ModelError(
            f"{text} could be {text.replace(',', '.')} or {re.sub('[.,]', '', text)}, and no "
            f"other cell determines the decimal mark. Write {text}0, or omit the separator."
        )
    mark = _get_mark(numeral) or mark or "."
    grouping = rf"[1-9]\d{{0,2}}([{_OTHER_MARK[mark]}' ])\d{{3}}(\1\d{{3}})*"
    if grouped := re.fullmatch(grouping, numeral.partition(mark)[0]):
        text = text.replace(grouped[1], "")
    return float(text.replace(mark, "."))


def _get_mark(numeral: str) -> str:
    """Return the decimal mark that `numeral` alone determines, or ""."""
    last = numeral.rstrip("0123456789")[-1:]
    if last not in _OTHER_MARK or _AMBIGUOUS.fullmatch(numeral):
        return ""
    return last if numeral.count(last) == 1 else _OTHER_MARK[last]
