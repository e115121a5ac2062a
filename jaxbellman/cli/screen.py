"""Terminal output. User text is never parsed as markup, nor sent as control characters."""

import inspect
import sys
from collections.abc import Callable, Container, Mapping, Sequence
from decimal import ROUND_CEILING, Context

import jax
import numpy as np
lazy from rich.console import Console
lazy from rich.table import Column, Table

from jaxbellman.analysis.sweep.result import remove_strict_advice

_MAX_ROWS = 40
_SAMPLED_ROWS = 15


def print_line(text: str = "") -> None:
    """Print to stdout, in process 0 only."""
    if jax.process_index() == 0:
        _create_console().print(_escape_controls(text))


def print_note(text: str) -> None:
    """Print to stderr."""
    _create_console(stderr=True).print("\n".join(map(_escape_controls, text.split("\n"))))


def print_error(error: BaseException) -> None:
    message = str(error) or type(error).__name__
    if isinstance(error, OSError) and error.filename:
        message = f"{error.filename}: {error.strerror}."
    print_note(
        "\n".join([f"Error: {remove_strict_advice(message)}", *getattr(error, "__notes__", ())])
    )


def print_table(columns: Mapping[str, Sequence[object]], right_aligned: Container[str]) -> None:
    headers = (
        Column(_escape_controls(name), justify="right" if name in right_aligned else "left")
        for name in columns
    )
    table = Table(*headers, box=None, pad_edge=False)
    for row in zip(*columns.values(), strict=True):
        table.add_row(*map(_escape_controls, row))
    _create_console().print(table, soft_wrap=False)


def print_problems(builders: Mapping[str, Callable[..., object]], verbose: bool) -> None:
    console = _create_console()
    for name, builder in builders.items():
        console.print(name, style="bold")
        for line in (inspect.getdoc(builder) or "").splitlines()[: None if verbose else 1]:
            console.print(f"  {line}")
        parameters = inspect.signature(builder).parameters.values()
        console.print(f"  Parameters: {', '.join(f'{p.name}={p.default!r}' for p in parameters)}\n")


def build_formatter(values: np.ndarray) -> Callable[[float], str]:
    """Format with six decimals, or with an exponent if the finite `values` are tiny or huge."""
    magnitude = np.abs(values[np.isfinite(values)]).max(initial=0)
    spec = "z.6f" if magnitude == 0 or 1e-3 <= magnitude < 1e12 else "z.6e"
    return lambda value: "-" if np.isnan(value) else format(value, spec)


def format_bound(bound: float) -> str:
    """Round up to two digits, so that the text is still a bound."""
    return f"{float(Context(prec=2, rounding=ROUND_CEILING).create_decimal(repr(bound))):.1e}"


def select_rows(row_count: int) -> list[int]:
    """Return all row indices of a short table, or an even sample of a long one."""
    sample_size = row_count if row_count <= _MAX_ROWS else _SAMPLED_ROWS
    return np.linspace(0, row_count - 1, sample_size).round().astype(int).tolist()


def _escape_controls(text: object) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def _create_console(stderr: bool = False) -> Console:
    # With no limit on the width, Rich never wraps or truncates a label or a number.
    options = {"markup": False, "emoji": False, "highlight": False, "soft_wrap": True}
    return Console(stderr=stderr, width=sys.maxsize, **options)  # type: ignore[arg-type]
