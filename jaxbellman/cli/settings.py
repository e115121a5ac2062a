"""Merges a command's argument, a TOML file and flags into one validated config."""

import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from jaxbellman.cli.config import (
    CRITERION_KEYS,
    FORMAT_VERSION,
    SOLVER_KEYS,
    SOURCE_KEYS,
    Config,
    GridRange,
)
from jaxbellman.errors import ModelError
from jaxbellman.models.names import check_names

type Settings = dict[str, Any]


@dataclass(frozen=True)
class Run:
    """A config, the name of its default output directory, and the file it was read from."""

    config: Config
    name: str
    config_path: Path | None

    @property
    def output_directory(self) -> Path:
        return self.config.output or Path("results", self.name)

    @property
    def input_paths(self) -> list[Path]:
        """Every path that the run may read, including text parameters of its builder."""
        texts = [value for value in self.config.parameters.values() if isinstance(value, str)]
        others = filter(None, [self.config_path, self.config.checkpoint, *texts])
        return [*self.config.model_files, *map(Path, others)]


def resolve_run(source: str | None, flags: Settings) -> Run:
    """Build a run from the command's argument and flags. Flags override the config file."""
    config_path = Path(source) if source and source.lower().endswith(".toml") else None
    if config_path:
        settings = _read_config(config_path)
    else:
        settings = {} if source is None else _resolve_paths({_get_source_key(source): source})
    settings = _apply_flags(settings, _resolve_paths(_parse_flags(flags)))
    if "horizon" in settings or "horizon" in settings["grids"]:
        settings.setdefault("criterion", "finite")
    config = validate_settings(Config, settings)
    name = config_path or next(filter(None, map(settings.get, SOURCE_KEYS)), "run")
    return Run(config, Path(str(name).rpartition(".py:")[2]).stem, config_path)


def read_toml(path: Path) -> Settings:
    """Parse a TOML file, which may begin with a byte-order mark."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ModelError(f"{path} is not UTF-8 text, as TOML must be. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid TOML: {error}.") from None


def validate_settings[Schema: BaseModel](
    schema: type[Schema], settings: Settings, prefix: str = ""
) -> Schema:
    """Validate `settings`. The `ModelError` names the first invalid key, after `prefix`."""
    check_names(settings, schema.model_fields, f"key of {prefix[:-1]}," if prefix else "key")
    try:
        return schema.model_validate(settings)
    except ValidationError as error:
        details = error.errors()[0]
    if not details["loc"]:
        raise ModelError(str(details["ctx"]["error"]))
    actual = "is missing" if details["type"] == "missing" else f"has the value {details['input']!r}"
    raise ModelError(f"{prefix}{details['loc'][0]} {actual}. {details['msg']}.")


def expand_grid(name: str, grid: object) -> list[Any]:
    """Return the values of the entry `name` of `grids`."""
    if isinstance(grid, dict):
        return validate_settings(GridRange, grid, f"grids.{name}.").compute_values()
    if not isinstance(grid, list):
        hint = " Move it above the heading [grids]." if name in Config.model_fields else ""
        raise ModelError(f"The grid {name} must be a list, or have start, stop and count.{hint}")
    return grid


def _read_config(path: Path) -> Settings:
    settings = read_toml(path)
    if (version := settings.get("format", FORMAT_VERSION)) != FORMAT_VERSION:
        raise ModelError(f"{path} has format {version!r}, and this version reads {FORMAT_VERSION}.")
    for key in ("parameters", "grids"):
        if not isinstance(settings.get(key, {}), dict):
            raise ModelError(f"{key} must be a table, under the heading [{key}].")
    return _resolve_paths(settings, path.parent)


def _get_source_key(source: str) -> str:
    if ".py:" in source or source.endswith(".py"):
        return "builder"
    if re.search(r"-v\d+$", source):
        return "gymnasium"
    return "model" if Path(source).suffix else "problem"


def _resolve_paths(settings: Settings, base_directory: Path = Path()) -> Settings:
    """Make the paths in `settings` absolute, relative to `base_directory`."""
    return settings | {
        key: str((base_directory / Path(value).expanduser()).absolute())
        for key in ("model", "builder", "policy", "output", "checkpoint")
        if isinstance(value := settings.get(key), str | Path)
        and (key, value) != ("policy", "uniform")
    }


def _apply_flags(settings: Settings, flags: Settings) -> Settings:
    """Merge `flags` into `settings`, and remove the settings that would contradict them."""
    removed = set(SOURCE_KEYS) if flags.keys() & SOURCE_KEYS else set()
    if "criterion" in flags:
        removed |= set(SOLVER_KEYS) - set(CRITERION_KEYS[flags["criterion"]])
    fixed = {*flags, *flags.get("parameters", ()), *removed}
    grids = {name: grid for name, grid in settings.get("grids", {}).items() if name not in fixed}
    tables = {
        "grids": grids | flags.get("grids", {}),
        "parameters": settings.get("parameters", {}) | flags.get("parameters", {}),
    }
    return {key: value for key, value in settings.items() if key not in removed} | flags | tables


def _parse_flags(flags: Settings) -> Settings:
    """Drop the flags that were not given, and parse the text of tables and lists."""
    flags = {key: value for key, value in flags.items() if value is not None and value != []}
    for key, parse in (("parameters", _parse_literal), ("grids", _parse_grid)):
        if key in flags:
            flags[key] = {name: parse(text) for name, text in map(_split_assignment, flags[key])}
    if "terminal_values" in flags:
        flags["terminal_values"] = _parse_list(flags["terminal_values"])
    return flags


def _split_assignment(text: str) -> tuple[str, str]:
    name, separator, value = text.partition("=")
    if not separator:
        raise ModelError(f"Expected NAME=VALUE, not {text!r}.")
    return name.strip().replace("-", "_"), value.strip()


def _parse_literal(text: str) -> object:
    """Parse a number or a TOML value. Any other text is a string."""
    for parse in (int, float, lambda text: tomllib.loads(f"value = {text}")["value"]):
        try:
            return parse({"True": "true", "False": "false"}.get(text, text))
        except ValueError:
            continue
    return text


def _parse_list(text: str) -> list[object]:
    if isinstance(value := _parse_literal(text), list):
        return value
    return [_parse_literal(item.strip()) for item in text.split(",")]


def _parse_grid(text: str) -> list[object] | Settings:
    if ":" not in text or text.startswith("["):
        return _parse_list(text)
    parts = text.split(":")
    if len(parts) < 3 or parts[3:] not in ([], ["log"]):
        raise ModelError(f"Expected start:stop:count or start:stop:count:log, not {text!r}.")
    start, stop, count = map(_parse_literal, parts[:3])
    return {"start": start, "stop": stop, "count": count, "log": len(parts) == 4}
