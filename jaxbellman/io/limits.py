"""Size limits for files, and errors that name the file."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxbellman._backend.memory import check_memory
from jaxbellman.errors import ModelError

MAX_TABLE_BYTES = 2**29
# An archive may decompress to this size, or to this multiple of its own size.
_ALLOWED_DECOMPRESSED_BYTES = 2**26
_MAX_COMPRESSION_RATIO = 200


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Convert any failure to read `path` into a `ModelError` that names it."""
    try:
        if not path.is_file():
            raise ModelError("It is not a file." if path.exists() else "There is no such file.")
        yield
    except ModelError as error:
        raise ModelError(f"Cannot read {path}. {error}") from None
    except Exception as error:  # The zip, tar, XML and JSON readers share no exception class.
        cause = f"{type(error).__name__}: {error}"
        raise ModelError(f"Cannot read {path} as a {path.suffix} file ({cause}).") from error


def check_decompressed_size(path: Path, byte_count: int) -> None:
    """Reject an archive whose members declare `byte_count` bytes, if that exceeds the limits."""
    file_size = path.stat().st_size
    if byte_count > max(_ALLOWED_DECOMPRESSED_BYTES, _MAX_COMPRESSION_RATIO * file_size):
        raise ModelError(
            f"Its {file_size:,} bytes would unpack to {byte_count:,}, and the limit is "
            f"{_MAX_COMPRESSION_RATIO} times the file's size. Store it without compression."
        )
    check_memory(byte_count, "Decompressed, it", "Use a smaller model, or a FunctionalMDP.")


def check_zip_size(path: Path) -> int:
    """Check and return the size that a zip file declares, which `zipfile` never exceeds."""
    with zipfile.ZipFile(path) as archive:
        byte_count = sum(member.file_size for member in archive.infolist())
    check_decompressed_size(path, byte_count)
    return byte_count


def check_table_size(path: Path) -> None:
    byte_count = check_zip_size(path) if path.suffix.lower() == ".xlsx" else path.stat().st_size
    if byte_count > MAX_TABLE_BYTES:
        raise ModelError(
            f"The table takes {byte_count:,} bytes, and the limit is {MAX_TABLE_BYTES:,}. "
            "Store a model of this size as .npz."
        )
