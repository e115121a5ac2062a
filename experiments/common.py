"""Command-line parsing and result files for the experiments.

An experiment subclasses `BaseConfig`, and calls `parse_arguments` and then `write_results`.
Run as a plain script it has no package, and imports this file as `common`.
"""

import argparse
import json
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import get_origin

import jax
from matplotlib.figure import Figure
from pydantic import BaseModel, ConfigDict

from jaxbellman import ModelError
from jaxbellman.cli.settings import read_toml, validate_settings
from jaxbellman.storage import write_atomically


class BaseConfig(BaseModel):
    """The keys of a config, with their defaults. Each is also a flag."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


def parse_arguments[Config: BaseConfig](
    name: str, schema: type[Config], argv: Sequence[str] | None = None
) -> tuple[Config, Path]:
    """Enable float64, and return the config and the output directory."""
    parser = argparse.ArgumentParser(f"python -m experiments.{name}", description=schema.__doc__)
    parser.add_argument("config", nargs="?", type=Path, help=f"such as configs/{name}.toml")
    parser.add_argument("--output", type=Path, help=f"the output directory (results/{name})")
    parser.add_argument("--overwrite", action="store_true", help="replace earlier results")
    for key, field in schema.model_fields.items():
        parser.add_argument(
            "--" + key.replace("_", "-"),
            nargs="+" if get_origin(field.annotation) in (list, tuple) else None,
            default=argparse.SUPPRESS,
            help=f"{field.description or ''} (default: {field.default})".replace("%", "%%"),
        )
    flags = vars(parser.parse_args(argv))
    path, output, overwrite = (flags.pop(key) for key in ("config", "output", "overwrite"))
    try:
        config = validate_settings(schema, (read_toml(path) if path else {}) | flags)
        output_directory = create_output_directory(name, output, overwrite)
    except (ModelError, OSError) as error:
        parser.error(str(error))
    jax.config.update("jax_enable_x64", True)
    return config, output_directory


def create_output_directory(name: str, output: Path | None, overwrite: bool) -> Path:
    """Create `output`, or else the first of results/NAME, results/NAME-2, ... that is empty."""

    def is_available(directory: Path) -> bool:
        return overwrite or not directory.exists() or not any(directory.iterdir())

    candidates = (Path("results", name if n == 1 else f"{name}-{n}") for n in count(1))
    directory = output or next(filter(is_available, candidates))
    if not is_available(directory):
        raise FileExistsError(f"{directory} is not empty. Choose another, or pass --overwrite.")
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def write_results(
    output_directory: Path, name: str, config: BaseConfig, results: Mapping, figure: Figure
) -> None:
    """Write NAME.png, and results.json with the config and versions. A failure replaces neither."""
    document = {
        "format": 1,
        "versions": {package: version(package) for package in ("jaxbellman", "jax", "optax")},
        "config": config.model_dump(mode="json"),
        "results": results,
    }
    text = json.dumps(document, indent=2, default=lambda array: array.tolist())
    with (
        write_atomically(output_directory / "results.json") as json_path,
        write_atomically(output_directory / f"{name}.png") as figure_path,
    ):
        json_path.write_text(text + "\n", "utf-8")
        figure.savefig(figure_path, dpi=120, bbox_inches="tight")
    print(f"Results are in {output_directory}")
