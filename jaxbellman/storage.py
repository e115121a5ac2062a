"""Atomic file writes, and array archives that are never unpickled."""

import glob
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from zipfile import ZipFile

import numpy as np
from numpy.typing import ArrayLike

from jaxbellman.errors import ModelError

_TOKEN_BYTES = 8


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is synced and renamed to `path` if the block succeeds."""
    target = path.resolve()
    if not target.parent.is_dir():
        raise ModelError(f"Cannot write {path}: the directory {path.parent} does not exist.")
    token = secrets.token_hex(_TOKEN_BYTES)
    temporary_path = target.with_name(_format_temporary_name(target.name, token, path.suffix))
    try:
        temporary_path.touch()
        if target.is_file():
            shutil.copymode(target, temporary_path)
        yield temporary_path
        sync_file(temporary_path)
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def sync_file(path: Path) -> None:
    """Flush the contents of `path` to disk."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def remove_temporary_files(path: Path) -> None:
    """Remove the temporary files that killed processes left while writing `path`."""
    token_pattern = "[0-9a-f]" * (2 * _TOKEN_BYTES)
    pattern = _format_temporary_name(
        glob.escape(path.name), token_pattern, glob.escape(path.suffix)
    )
    for temporary_path in path.parent.glob(pattern):
        temporary_path.unlink(missing_ok=True)


def write_arrays(path: Path, arrays: Mapping[str, ArrayLike]) -> None:
    """Write `arrays` atomically as an uncompressed .npz archive, whatever the suffix of `path`."""
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]


@contextmanager
def open_arrays(path: Path) -> Iterator[np.lib.npyio.NpzFile]:
    """Open an archive from `write_arrays`. Compression is rejected, so file size bounds memory."""
    with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
        if any(member.compress_type for member in ZipFile(file).infolist()):
            raise ValueError("it is compressed")
        yield archive


def _format_temporary_name(name: str, token: str, suffix: str) -> str:
    return f".{name}.{token}.partial{suffix}"
