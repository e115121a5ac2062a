"""Writes a run's tables, figures and resolved config, without losing earlier results or inputs."""

import inspect
import os
import platform
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from itertools import count
from pathlib import Path

lazy import pandas as pd
lazy import tomlkit
lazy from matplotlib.figure import Figure

from jaxbellman.cli import screen
from jaxbellman.cli.config import Config
from jaxbellman.cli.settings import Run, Settings
from jaxbellman.errors import ModelError
from jaxbellman.models.base import MDP
from jaxbellman.storage import write_atomically
lazy from jaxbellman.io.tables import write_table

_CONFIG_FILE = "resolved.toml"
_RESULT_FILES = (
    *("values.csv", "sweep.csv", "breakpoints.csv"),
    *("values.png", "heat_map.png", "derivatives.png"),
    _CONFIG_FILE,
)
# Keys that have no effect on the results.
_EXECUTION_KEYS = {"output", "overwrite", "progress", "checkpoint", "versions", "distributed"}
_EXECUTION_KEYS |= {"coordinator", "num_processes", "process_id"}


def check_writable(directory: Path) -> None:
    """Fail before a long solve, not after it, if `directory` cannot be created or written."""
    ancestor = next(path for path in (directory, *directory.parents) if path.exists())
    if not (ancestor.is_dir() and os.access(ancestor, os.W_OK)):
        raise ModelError(f"Cannot write results into {ancestor}. Pass another --output.")


def resolve_settings(config: Config, build: partial[MDP]) -> Settings:
    """Return the settings that reproduce this run, including the builder's scalar defaults."""
    defaults = {
        name: parameter.default
        for name, parameter in inspect.signature(build).parameters.items()
        if type(parameter.default) in (bool, int, float, str) and name != "discount"
    }
    settings = config.model_dump(exclude=_EXECUTION_KEYS, exclude_none=True)
    return settings | {"parameters": defaults | config.parameters}


def write_results(
    run: Run,
    settings: Settings,
    tables: Mapping[str, pd.DataFrame],
    draw_figures: Callable[[], Mapping[str, Figure]],
) -> None:
    """Write `tables`, `settings` and the figures into a directory that holds no results.

    With `overwrite`, the files move to the output directory only after all of them are on disk.
    """
    output_directory = run.output_directory
    directory = _reserve_directory(output_directory)
    written: list[str] = []
    try:
        for name, frame in tables.items():
            write_table(frame, directory / name)
            written.append(name)
        with write_atomically(directory / _CONFIG_FILE) as temporary_path:
            temporary_path.write_text(_format_config(settings), encoding="utf-8")
        written.append(_CONFIG_FILE)
        for name, figure in (draw_figures() if run.config.figures else {}).items():
            with write_atomically(directory / name) as temporary_path:
                figure.savefig(temporary_path, dpi=150)
            written.append(name)
    except BaseException as error:
        if _CONFIG_FILE not in written:
            _release_directory(directory, output_directory)
        saved = f"Only {', '.join(written)} could" if written else "No result could"
        error.add_note(f"{saved} be written to {directory}. No earlier file was changed.")
        raise
    if directory != output_directory:
        directory = _apply_overwrite(run, directory, written)
    screen.print_line(f"Wrote {', '.join(written)} to {directory}")


def _reserve_directory(output_directory: Path) -> Path:
    """Return the first of `output_directory` and its run-2, run-3, ... that holds no results."""
    for number in count(1):
        directory = output_directory / f"run-{number}" if number > 1 else output_directory
        directory.mkdir(parents=True, exist_ok=True)
        if not any((directory / name).exists() for name in _RESULT_FILES):
            with suppress(FileExistsError):  # Of concurrent runs, only one creates the file.
                (directory / _CONFIG_FILE).touch(exist_ok=False)
                break
    return directory


def _release_directory(directory: Path, output_directory: Path) -> None:
    (directory / _CONFIG_FILE).unlink(missing_ok=True)
    if directory != output_directory:
        with suppress(OSError):
            directory.rmdir()  # Fails unless it is empty.


def _apply_overwrite(run: Run, directory: Path, written: list[str]) -> Path:
    """Replace the earlier results by those in `directory`, if allowed. Returns their directory."""
    target = run.output_directory
    if not run.config.overwrite:
        screen.print_note(f"{target} holds earlier results, which --overwrite would replace.")
        return directory
    earlier = [target / name for name in _RESULT_FILES if (target / name).exists()]
    inputs = [path for path in run.input_paths if path.exists()]
    for path in earlier:
        if any(map(path.samefile, inputs)):
            screen.print_note(f"{path} is an input of this run, so nothing was overwritten.")
            return directory
    # The config moves last, because it is what reserves `directory`.
    for name in sorted(written, key=_RESULT_FILES.index):
        (directory / name).replace(target / name)
    for path in earlier:
        if path.name not in written:
            path.unlink(missing_ok=True)
    with suppress(OSError):
        directory.rmdir()
    return target


def _format_config(settings: Settings) -> str:
    versions = {name: version(name) for name in ("jaxbellman", "jax", "jaxlib", "numpy", "scipy")}
    document: Settings = {
        key: str(value) if isinstance(value, Path) else value for key, value in settings.items()
    }
    # The order of the grids is that of the rows, and only inline tables can stand among lists.
    document["grids"] = grids = tomlkit.table()
    for name, grid in settings["grids"].items():
        grids[name] = tomlkit.inline_table() if isinstance(grid, dict) else grid
        if isinstance(grid, dict):
            grids[name].update(grid)
    return tomlkit.dumps(document | {"versions": versions | {"python": platform.python_version()}})
