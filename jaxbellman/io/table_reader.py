"""Reads named columns of a CSV, TSV or xlsx file into a frame that is indexed by line number.

`csv` and openpyxl supply the records, because the readers of pandas drop what errors and labels
need: line numbers, the length of each row, and the zero padding of a number cell.
"""

import csv
import io
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
lazy import pandas as pd
lazy from openpyxl import load_workbook

from jaxbellman.errors import ModelError
from jaxbellman.io.limits import check_table_size
from jaxbellman.io.number_text import infer_decimal_mark, parse_number
from jaxbellman.io.tables import MAX_SHEET_ROWS, unescape_formulas

_MAX_HEADER_LINE = 100
_NUMBER_COLUMNS = ("probability", "reward")

type _Records = Iterable[tuple[int, list[Any]]]


class Schema(NamedTuple):
    """The columns to read. Others are ignored, except `forbidden` ones, each with its error hint.

    `aliases` gives alternative names for a column, which apply if the header lacks its own name.
    """

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    aliases: Mapping[str, tuple[str, ...]] = {}
    forbidden: Mapping[str, str] = {}


class _Header(NamedTuple):
    line: int
    keys: list[str]
    positions: dict[str, int]
    missing: list[str]


def read_table(
    path: Path, schema: Schema, *, encoding: str | None = None, sheet: str | None = None
) -> pd.DataFrame:
    """Read probability and reward as floats (NaN if empty), and other columns as stripped text."""
    check_table_size(path)
    if path.suffix.lower() == ".xlsx":
        frame, delimiter = _read_workbook(path, schema, sheet), None
    else:
        frame, delimiter = _read_text(path, schema, encoding)
    mark = infer_decimal_mark(frame.get("probability", ()), frame.get("reward", ()), delimiter)
    to_text = partial(unescape_formulas, delimiter=delimiter) if delimiter else str
    for name in frame:
        if name in _NUMBER_COLUMNS:
            frame[name] = _parse_numbers(frame[name], mark)
        else:
            frame[name] = _map_distinct(frame[name], to_text)
    return frame


def check_not_empty(frame: pd.DataFrame) -> None:
    """Raise for the first empty cell of a frame from `read_table`."""
    for row, column in np.argwhere(frame.isna() | (frame == ""))[:1]:
        hint = ", or a formula that was not calculated" if frame.dtypes.iat[column] == "f8" else ""
        raise ModelError(f"Line {frame.index[row]}: the {frame.columns[column]} is empty{hint}.")


def _read_text(path: Path, schema: Schema, encoding: str | None) -> tuple[pd.DataFrame, str]:
    """Return the cells, and the delimiter that splits some line into the column names."""
    try:
        text = io.StringIO(path.read_bytes().decode(encoding or "utf-8-sig"), newline="")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ModelError(
            f'Line {line} is not {error.encoding} text. Save the file as "CSV UTF-8", or pass '
            'its encoding to load, such as encoding="cp1252" or "utf-16".'
        ) from None

    def iterate_records(delimiter: str) -> _Records:
        text.seek(0)
        reader, line = csv.reader(text, delimiter=delimiter, skipinitialspace=True), 1
        try:
            for cells in reader:
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise ModelError(f"Line {line}: {error}. Is a quotation mark unclosed?") from None

    headers = {mark: _find_header(iterate_records(mark), schema) for mark in ",;\t|"}
    delimiter, header = _select_header(headers, schema)
    return _build_frame(iterate_records(delimiter), header, delimiter), delimiter


def _read_workbook(path: Path, schema: Schema, name: str | None) -> pd.DataFrame:
    """Read the sheet `name`, or the only sheet that has the columns."""

    def iterate_records(title: str, width: int | None = None) -> _Records:
        book[title].reset_dimensions()  # A wrong declared size would truncate the sheet.
        for line, cells in enumerate(book[title].iter_rows(max_col=width), 1):
            if line > MAX_SHEET_ROWS:
                raise ModelError(f"A sheet has at most {MAX_SHEET_ROWS:,} rows.")
            for column, position in header.positions.items() if width else ():
                if line > header.line and cells[position].data_type == "e":
                    value = cells[position].value
                    raise ModelError(f"Line {line}: the {column} is the error {value}.")
            yield line, [_get_cell_value(cell) for cell in cells]

    # openpyxl warns about the styles and extensions that it skips, none of which holds a value.
    with (
        warnings.catch_warnings(action="ignore"),
        closing(load_workbook(path, read_only=True, data_only=True)) as book,
    ):
        titles = [sheet.title for sheet in book.worksheets if name in (None, sheet.title)]
        if not titles:
            raise ModelError(f"It has no sheet {name!r}, only {book.sheetnames}.")
        headers = {title: _find_header(iterate_records(title), schema) for title in titles}
        if len(complete := [title for title in titles if not headers[title].missing]) > 1:
            raise ModelError(f"The sheets {complete} all have the columns. Choose one with sheet=.")
        title, header = _select_header(headers, schema)
        return _build_frame(iterate_records(title, max(header.positions.values()) + 1), header)


def _get_cell_value(cell: Any) -> str | float:
    if cell.value is None or cell.data_type != "n":
        return "" if cell.value is None else str(cell.value)
    is_padded = isinstance(cell.value, int) and re.fullmatch("00+", cell.number_format)
    return str(cell.value).zfill(len(cell.number_format)) if is_padded else cell.value


def _normalize_name(cell: str | float) -> str:
    """Remove case, spaces, punctuation and a bracketed unit from a column name."""
    return re.sub(r"[(\[].{0,40}[)\]]|[\W_]", "", str(cell).casefold())


def _find_header(records: _Records, schema: Schema) -> _Header:
    """Return the first record with the fewest missing columns."""
    headers = [_Header(0, [], {}, list(schema.required))]
    for line, cells in islice(records, _MAX_HEADER_LINE):
        keys, positions = list(map(_normalize_name, cells)), dict[str, int]()
        for name in schema.required + schema.optional:
            for key in map(_normalize_name, (name, *schema.aliases.get(name, ()))):
                if key in keys:
                    positions.setdefault(name, keys.index(key))
        missing = [name for name in schema.required if name not in positions]
        headers.append(_Header(line, keys, positions, missing))
        if not missing:
            break
    return min(headers, key=lambda header: len(header.missing))


def _select_header(headers: dict[str, _Header], schema: Schema) -> tuple[str, _Header]:
    """Validate and return the best of the headers, which are keyed by delimiter or sheet."""
    source, header = min(headers.items(), key=lambda item: len(item[1].missing))
    line, keys, positions, missing = header
    required = ", ".join(schema.required)
    if not line:
        raise ModelError(f"None of the first {_MAX_HEADER_LINE} lines is a header with {required}.")
    if missing:
        raise ModelError(
            f"Line {line}: the header has no column {' or '.join(missing)}. It needs {required}."
        )
    for name, position in positions.items():
        if keys.count(keys[position]) > 1:
            raise ModelError(f"Line {line}: more than one column is called {name}.")
    absent = {name[:4]: f"Rename it {name}." for name in schema.optional if name not in positions}
    for key in keys:
        if hint := schema.forbidden.get(key) or absent.get(key[:4]):
            raise ModelError(f"Line {line}: the column {key} would be ignored. {hint}")
    return source, header


def _build_frame(records: _Records, header: _Header, delimiter: str | None = None) -> pd.DataFrame:
    """Collect the stripped cells below `header`, without blank rows and repeated headers."""
    width, positions = len(header.keys), list(header.positions.values())
    # If the last column is ignored, it can hide the cell that an unquoted delimiter has shifted.
    first_surplus = width if width - 1 in positions else width - 1
    lines, selected = [], list[Any]()
    for line, cells in records:
        if line <= header.line:
            continue
        if len(cells) > width and "".join(cells[first_surplus:]).strip():
            raise ModelError(
                f"Line {line} has {len(cells)} cells, but the header has {width}. "
                f"Put a cell that contains {delimiter!r} in quotation marks."
            )
        cells += [""] * (width - len(cells))
        lines.append(line)
        selected += map(cells.__getitem__, positions)
    values = np.array([cell.strip() if type(cell) is str else cell for cell in selected], object)
    frame = pd.DataFrame(values.reshape(-1, len(positions)), lines, list(header.positions), object)
    repeats = frame
    for name, position in header.positions.items():
        repeats = repeats[_map_distinct(repeats[name], _normalize_name) == header.keys[position]]
    return frame[(frame != "").any(axis=1)].drop(repeats.index)


def _parse_numbers(column: pd.Series, mark: str) -> pd.Series:
    with suppress(ValueError, OverflowError):
        if mark == "." and ((numbers := column[column != ""].astype(float)) < np.inf).all():
            return numbers.reindex(column.index)
    return _map_distinct(column, partial(parse_number, mark=mark)).astype(float)


def _map_distinct(column: pd.Series, convert: Callable[[Any], object]) -> pd.Series:
    """Convert each distinct cell once. An error names the first line that has the cell."""
    codes, cells = pd.factorize(column.to_numpy())
    results = []
    try:
        for cell in cells:
            results.append(convert(cell))
    except ModelError as error:
        line = column.index[np.argmax(codes == len(results))]
        raise ModelError(f"Line {line}: the {column.name} {error}") from None
    return pd.Series(np.array(results, object)[codes], column.index, object)
