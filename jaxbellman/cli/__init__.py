"""The `jaxbellman` command."""

import sys

from jaxbellman.cli.app import app


def main() -> None:
    """Run the command line."""
    # A label outside the encoding of stdout must not abort the run before results are written.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    app(prog_name="jaxbellman")
