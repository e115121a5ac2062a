"""Versioned checkpoint archives, and the one from which a long solve resumes.

That checkpoint is an uncompressed .npz of `format`, `version`, `values`, `iterations` and the
checksums of the problem. Version 2 adds the checksum of rare transitions. The values are only a
starting point: the resumed solve proves its own error bound.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.lib.npyio import NpzFile
from numpy.typing import ArrayLike

from jaxbellman.errors import ModelError
from jaxbellman.solvers.fingerprint import RARE_TRANSITIONS, Checksum
from jaxbellman.storage import open_arrays, remove_temporary_files, write_arrays


@dataclass(frozen=True)
class ArchiveFormat:
    """A kind of checkpoint file. It is written atomically, and every earlier version is read.

    Attributes:
        name: what messages call such a file.
        version: the version that is written.
        advice: how to proceed after an error.
    """

    name: str
    version: int
    advice: str

    def write(self, path: Path, arrays: Mapping[str, ArrayLike]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        header = {"format": f"jaxbellman {self.name}", "version": self.version}
        write_arrays(path, {**arrays, **header})  # type: ignore[dict-item]

    @contextmanager
    def open(self, path: Path) -> Iterator[NpzFile]:
        """Open an archive. Any failure to read it, in the caller's block too, is a `ModelError`."""
        damaged = self.create_error(path, f"is not a {self.name}, or is damaged")
        if not path.is_file():
            raise damaged
        try:
            with open_arrays(path) as archive:
                # Sweep blocks of version 1 do not name their format.
                if "format" in archive and str(archive["format"]) != f"jaxbellman {self.name}":
                    raise damaged
                if not 1 <= (version := int(archive["version"])) <= self.version:
                    raise ModelError(
                        f"{path} is a {self.name} of version {version}, and this release reads "
                        f"versions 1 to {self.version}. Upgrade jaxbellman."
                    )
                yield archive
        except ModelError, PermissionError:
            raise
        except Exception as error:  # zipfile and NumPy raise many types for a damaged archive.
            raise damaged from error

    def create_error(self, path: Path, reason: str) -> ModelError:
        return ModelError(f"{path} {reason}. {self.advice}")


_FORMAT = ArchiveFormat(
    "checkpoint", 2, "It was not changed. Choose another path, or remove the file to start again."
)


class Checkpoint:
    """A path that holds nothing, or a whole checkpoint of the problem with these checksums."""

    def __init__(self, path: str | os.PathLike[str], checksums: Mapping[str, Checksum]) -> None:
        self.path, self.checksums = Path(path).expanduser().resolve(), checksums

    def read(self) -> tuple[np.ndarray, int] | None:
        """Return the stored values and iteration count, or None if there is no file yet."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        stored = None
        if self.path.exists():
            with _FORMAT.open(self.path) as archive:
                self._check_problem(archive)
                values, iterations = archive["values"], archive["iterations"]
                is_valid = values.dtype.kind == "f" and values.shape == (archive["size"][0],)
                is_valid &= iterations.dtype.kind == "i" and iterations.shape == ()
                if not (is_valid and np.isfinite(values).all() and 0 < iterations < 2**31):
                    raise _FORMAT.create_error(self.path, "is a damaged checkpoint")
                stored = values, int(iterations)
        remove_temporary_files(self.path)
        return stored

    def write(self, values: np.ndarray, iterations: int) -> None:
        # Another program may have written to the path since it was read.
        if self.path.exists():
            with _FORMAT.open(self.path) as archive:
                self._check_problem(archive)
        checksums = {name: checksum.sums for name, checksum in self.checksums.items()}
        _FORMAT.write(self.path, {**checksums, "values": values, "iterations": iterations})

    def _check_problem(self, archive: NpzFile) -> None:
        for name, checksum in self.checksums.items():
            if name == RARE_TRANSITIONS and archive["version"] == 1:
                continue
            if not checksum.matches(archive[name]):
                reason = f"is the checkpoint of another problem, which differs in its {name}"
                raise _FORMAT.create_error(self.path, reason)
