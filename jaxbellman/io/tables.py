"""Writes tables in which a spreadsheet interprets no text as a formula."""

import math
import re
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
lazy import pandas as pd
lazy from openpyxl import Workbook
lazy from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

from jaxbellman.errors import ModelError
from jaxbellman.storage import write_atomically

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")
MAX_SHEET_ROWS = 2**20
_MAX_SHEET_COLUMNS = 2**14
_MAX_CELL_LENGTH = 2**15 - 1

# A formula can start where a cell does, or after a character at which a spreadsheet may split the
# line instead of the file's delimiter. Text with apostrophes there gets one more, so that escaping
# is reversible. A negative number, and one in a tuple, are left as they are.
_SIGN = r"[=+\-@＝＋－＠]"
_SPACE = r"[^\S\t\r\n]"
_FORMULA_STARTS = [
    (r"\A", rf"(?!-\d+(\.\d+)?\Z)'*{_SPACE}*{_SIGN}"),
    (r"(?<=[;\t\r\n])", rf"'*({_SPACE}|\")*{_SIGN}"),
    (r"(?<=,)", rf"(?! -\d)'*({_SPACE}|\")*{_SIGN}"),
]
# In a CSV file, a cell that contains a comma is quoted, so the last rule applies to TSV alone.
_RULES = {",": _FORMULA_STARTS[:2], "\t": _FORMULA_STARTS}


def write_table(frame: pd.DataFrame, path: str | PathLike[str]) -> None:
    """Write a pandas frame atomically, as .csv, .tsv or .xlsx.

    Numbers keep every digit, and other values are written as text. CSV and TSV have no cell
    types, so there an apostrophe precedes text that could start a formula.

    Args:
        frame: the table. Its index is written only if it has a name.
        path: the output file, whose suffix selects the format.

    Example:
        >>> write_table(pd.DataFrame({"state": ["=a"], "value": [0.5]}), "values.csv")
    """
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix not in TABLE_SUFFIXES:
        raise ModelError(f"Cannot write {path}: the name must end in {', '.join(TABLE_SUFFIXES)}.")
    if any(name is not None for name in frame.index.names):
        frame = frame.reset_index()
    with write_atomically(path) as temporary_path:
        if suffix == ".xlsx":
            _write_workbook(frame, temporary_path)
        else:
            _write_text(frame, temporary_path, "\t" if suffix == ".tsv" else ",")


def unescape_formulas(text: str, delimiter: str) -> str:
    """Remove the apostrophes that `write_table` adds to a cell of a CSV or TSV file."""
    return _compile_rules(delimiter, "'").sub("", text) if "'" in text else text


@cache
def _compile_rules(delimiter: str, escape: str) -> re.Pattern[str]:
    """Return the pattern of `escape` at each position where a formula can start."""
    rules = _RULES.get(delimiter, _RULES[","])
    return re.compile("|".join(f"{start}{escape}(?={formula})" for start, formula in rules))


def _write_text(frame: pd.DataFrame, path: Path, delimiter: str) -> None:
    escape_text = cache(lambda text: _compile_rules(delimiter, "").sub("'", text))

    def escape(cell: object) -> object:
        return cell if isinstance(cell, int | float | np.number) else escape_text(str(cell))

    # As objects, float32 numbers are written with the digits of their exact value.
    cells = frame.astype(object).set_axis(list(map(escape, frame.columns)), axis=1)
    for index, dtype in enumerate(frame.dtypes):
        if dtype.kind not in "biuf":
            column = cells.iloc[:, index].to_numpy(na_value="")
            cells.isetitem(index, np.fromiter(map(escape, column), object, len(column)))
    text = cells.to_csv(sep=delimiter, index=False, lineterminator="\r\n")
    # Excel reads a file as UTF-8 only with a byte-order mark, which some other tools reject.
    path.write_bytes(text.encode("utf-8" if text.isascii() else "utf-8-sig"))


def _write_workbook(frame: pd.DataFrame, path: Path) -> None:
    if len(frame) >= MAX_SHEET_ROWS or frame.shape[1] > _MAX_SHEET_COLUMNS:
        raise ModelError(
            f"A sheet holds {MAX_SHEET_ROWS - 1:,} rows of {_MAX_SHEET_COLUMNS:,} columns, and "
            f"this table has {len(frame):,} of {frame.shape[1]:,}. Write it as .csv."
        )
    book = Workbook(write_only=True)
    sheet = book.create_sheet()
    sheet.freeze_panes = "A2"
    try:
        for row in [frame.columns, *frame.astype(object).to_numpy(na_value=None)]:
            sheet.append([_create_cell(sheet, value) for value in row])
    finally:  # Saving also removes openpyxl's temporary file.
        book.save(path)


def _create_cell(sheet: Any, value: object) -> object:
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    if value is None or (isinstance(value, int) and abs(value) < 10**15):
        return value
    text = str(value)
    if len(text) > _MAX_CELL_LENGTH or ILLEGAL_CHARACTERS_RE.search(text):
        raise ModelError(
            f"A sheet cannot hold {text[:40]!r}, which is too long or has a control character. "
            "Write the table as .csv."
        )
    # By default, openpyxl stores "=..." as a formula and rounds numbers to 16 digits.
    cell = WriteOnlyCell(sheet, text)
    cell.data_type = "n" if isinstance(value, float) and math.isfinite(value) else "s"
    return cell
