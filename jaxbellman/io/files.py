"""`load` and `save`, which select a format by the file's suffix."""

from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxbellman._backend.tracing import is_traced
from jaxbellman.errors import ModelError
from jaxbellman.io.archive import read_archive, write_archive
from jaxbellman.io.limits import check_table_size, wrap_read_errors
from jaxbellman.io.outcomes import OUTCOME_SCHEMA, from_frame, to_frame
from jaxbellman.io.table_reader import read_table
from jaxbellman.io.tables import TABLE_SUFFIXES, write_table
from jaxbellman.io.umb import read_umb
from jaxbellman.models.arguments import check_model
from jaxbellman.models.base import MDP
from jaxbellman.storage import write_atomically

_OPTIONS_BY_SUFFIX = {
    ".csv": {"encoding"},
    ".tsv": {"encoding"},
    ".txt": {"encoding"},
    ".xlsx": {"sheet"},
    ".npz": set(),
    ".umb": {"reward", "terminal", "reach"},
}


class ModelFile(NamedTuple):
    """A model, with a UMB file's initial states and a table's undeclared terminal states."""

    mdp: MDP
    initial_states: tuple[int, ...] = ()
    inferred_terminal_states: tuple[int, ...] = ()


def load(
    path: str | PathLike[str],
    *,
    encoding: str | None = None,
    sheet: str | None = None,
    reward: str | None = None,
    terminal: str | None = None,
    reach: str | None = None,
    minimise: bool = False,
) -> MDP:
    """Read a model from a table (.csv, .tsv, .txt, .xlsx), an .npz from `save`, or a .umb file.

    Args:
        path: the file. A table has the columns state, action, next_state, probability and reward.
        encoding: the encoding of a text table, if it is not UTF-8.
        sheet: the sheet to read, if several sheets of a workbook hold a model.
        reward: for UMB, the reward structure, if there are several.
        terminal: for UMB, the label of the goal states, where the process ends with value 0. At
            discount 1, a policy that may miss the goal has infinite reward, as in PRISM.
        reach: for UMB, the label of the states that are terminal with value 1. There are then no
            rewards, so a value at discount 1 is the probability of reaching them.
        minimise: negate the rewards, so that the values are minus the minimum costs. With
            `terminal`, policies that may miss the goal are excluded, which assumes discount 1.

    Returns:
        The model, with the file's labels.

    Raises:
        ModelError: if the file is missing, damaged, too large or not a model.

    Example:
        >>> jb.save(jb.problems.forest(), "forest.npz")
        >>> jb.load("forest.npz").num_states
        3
    """
    options = dict(encoding=encoding, sheet=sheet, reward=reward, terminal=terminal, reach=reach)  # noqa: C408
    return read_model_file(path, minimise=minimise, **options).mdp


def read_model_file(
    path: str | PathLike[str], *, minimise: bool = False, **options: str | None
) -> ModelFile:
    """Read a model with the options of `load`, and what else the file says about its states."""
    path = Path(path)
    suffix = path.suffix.lower()
    given = {name: value for name, value in options.items() if value is not None}
    with wrap_read_errors(path):
        if suffix not in _OPTIONS_BY_SUFFIX:
            raise ModelError(f"The name of a model file ends in {', '.join(_OPTIONS_BY_SUFFIX)}.")
        for name in given.keys() - _OPTIONS_BY_SUFFIX[suffix]:
            raise ModelError(f"{name}= does not apply to a {suffix} file.")
        if suffix == ".npz":
            result = ModelFile(read_archive(path))
        elif suffix == ".umb":
            mdp, initial = read_umb(path, minimise, **given)
            result = ModelFile(mdp, initial_states=tuple(initial.tolist()))
        else:
            mdp, inferred = from_frame(read_table(path, OUTCOME_SCHEMA, **given))
            result = ModelFile(mdp, (), tuple(np.flatnonzero(inferred).tolist()))
    return result._replace(mdp=result.mdp.negate_rewards()) if minimise else result


def save(mdp: MDP, path: str | PathLike[str]) -> None:
    """Write a model atomically, for `load` to read.

    All formats keep labels, terminal values and rewards per outcome, and .npz also keeps the form
    and the dtype. A `FunctionalMDP` is written as its table.

    Args:
        mdp: a concrete model.
        path: a file whose name ends in .npz, .csv, .tsv or .xlsx.

    Example:
        >>> jb.save(jb.problems.forest(), "forest.csv")
    """
    validated = check_model(mdp)
    path = Path(path)
    suffix, suffixes = path.suffix.lower(), (".npz", *TABLE_SUFFIXES)
    if suffix not in suffixes:
        raise ModelError(f"Cannot write {path}: the name must end in {', '.join(suffixes)}.")
    if is_traced(mdp, validated):
        raise ModelError("A model cannot be saved inside jit, vmap or grad.")
    if not validated.is_valid:
        raise ModelError("The model is invalid. Build it outside jit to see the invalid entry.")
    with write_atomically(path) as temporary_path:
        if suffix == ".npz":
            write_archive(mdp, temporary_path)
        else:
            write_table(to_frame(validated), temporary_path)
            check_table_size(temporary_path)
