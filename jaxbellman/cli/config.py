"""The config schema. Each key is also a flag, whose help text is the key's description."""

from collections.abc import Container, Hashable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, ConfigDict, Field, model_validator

from jaxbellman.errors import ModelError

FORMAT_VERSION = 1
SOURCE_KEYS = ("problem", "model", "gymnasium", "builder")
# The keys that each criterion passes to its solver.
CRITERION_KEYS = {
    "discounted": ("discount", "temperature", "method", "tol", "max_iterations"),
    "finite": ("horizon", "discount", "temperature", "terminal_values"),
    "average": ("tol", "max_iterations"),
}
SOLVER_KEYS = tuple(dict.fromkeys(*keys for keys in CRITERION_KEYS.values()))
_REQUIRED_KEYS = {"discounted": "discount", "finite": "horizon"}
_MAX_GRID_POINTS = 10_000_000

Method = Literal["value_iteration", "policy_iteration", "modified_policy_iteration"]
_PathField = Annotated[Path, Field(strict=False)]


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class GridRange(_StrictModel):
    """`count` numbers from `start` to `stop`, spaced linearly or, with `log`, geometrically."""

    start: float
    stop: float
    count: int = Field(ge=1, le=_MAX_GRID_POINTS)
    log: bool = False

    def compute_values(self) -> list[float]:
        if self.log and min(self.start, self.stop) <= 0:
            raise ModelError("A grid with log = true must start and stop above 0.")
        values = (np.geomspace if self.log else np.linspace)(self.start, self.stop, self.count)
        # Rounding to 15 digits turns 0.30000000000000004 into 0.3.
        return [float(f"{value:.15g}") for value in values]


def _field(group: str, description: str, default: object = None, **constraints: Any) -> Any:
    return Field(default, title=group, description=description, **constraints)


class Config(_StrictModel):
    """The settings of a run: the model, the criterion, the sweep and the output."""

    problem: str | None = _field("Model", "A built-in problem. See `jaxbellman problems`.")
    model: _PathField | None = _field("Model", "A model file: .csv, .tsv, .xlsx, .npz or .umb.")
    gymnasium: str | None = _field("Model", "The id of a Gymnasium environment.")
    builder: str | None = _field("Model", "A function that returns a model, as file.py:function.")
    parameters: dict[str, Any] = _field("Model", "An argument of the problem or builder.", {})
    minimise: bool = _field("Model", "Read the model's rewards as costs, and minimise.", False)

    criterion: Literal["discounted", "finite", "average"] = _field(
        "Solver", "Default: finite if there is a horizon, else discounted.", "discounted"
    )
    discount: float | None = _field("Solver", "From 0 to 1. 1 gives the total reward.", ge=0, le=1)
    horizon: int | None = _field("Solver", "The number of steps of the finite criterion.", ge=0)
    terminal_values: list[float] | None = _field("Solver", "Each state's value at the horizon.")
    temperature: float | None = _field("Solver", "Replaces the maximum by a log-sum-exp.", ge=0)
    method: Method | None = _field("Solver", "A textbook method. The default is faster.")
    tol: float | None = _field("Solver", "The largest error allowed in the values.", ge=0)
    max_iterations: int | None = _field("Solver", "A limit on the number of backups.", ge=1)
    policy: str | None = _field("Solver", "The policy to evaluate: a table file, or 'uniform'.")

    grids: dict[str, Any] = _field("Sweep", "Values to sweep: a,b,c or start:stop:count[:log].", {})
    derivatives: list[str] = _field("Sweep", "A parameter to differentiate the values by.", [])
    breakpoints: bool = _field("Sweep", "Find the discounts at which the policy changes.", False)
    block_size: int | None = _field("Sweep", "The number of points per saved block.", ge=1)

    states: list[str | int] = _field("Results", "A state to show. A sweep keeps only these.", [])
    output: _PathField | None = _field("Results", "The output directory. Default: results/NAME.")
    overwrite: bool = _field("Results", "Replace earlier results in that directory.", False)
    figures: bool = _field("Results", "Draw figures. On by default.", True)

    progress: bool | None = _field("Large runs", "Show progress. On by default in a sweep.")
    checkpoint: _PathField | None = _field("Large runs", "Save a long solve here, and resume it.")
    shard: bool = _field("Large runs", "Shard the states, or a sweep's points.", False)
    distributed: bool = _field("Large runs", "Join a cluster job's processes, and shard.", False)
    coordinator: str | None = _field("Large runs", "host:port of process 0, if started manually.")
    num_processes: int | None = _field("Large runs", "The number of processes.", ge=1)
    process_id: int | None = _field("Large runs", "The index of this process, from 0.", ge=0)

    format: int = FORMAT_VERSION
    versions: dict[str, str] = {}

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        sources = [key for key in SOURCE_KEYS if getattr(self, key) is not None]
        if len(sources) != 1:
            actual = f", not {' and '.join(sources)}" if sources else ""
            raise ValueError(f"Set exactly one of {', '.join(SOURCE_KEYS)}{actual}.")
        if "terminal_values" in self.grids:
            raise ValueError("terminal_values cannot be swept.")
        for key in SOLVER_KEYS:
            is_set = getattr(self, key) is not None or key in self.grids
            if is_set and key not in self.solver_keys:
                raise ValueError(f"{key} does not apply to the {self.criterion} criterion.")
        return self

    @property
    def solver_keys(self) -> tuple[str, ...]:
        return CRITERION_KEYS[self.criterion]

    @property
    def quantity_name(self) -> str:
        """The column name of the solver's values."""
        return "gain" if self.criterion == "average" else "cost" if self.minimise else "value"

    @property
    def is_multi_process(self) -> bool:
        manual_settings = self.coordinator, self.num_processes, self.process_id
        return self.distributed or any(value is not None for value in manual_settings)

    @property
    def model_files(self) -> list[Path]:
        """The model, builder and policy files that the config names."""
        builder = self.builder and f"{self.builder.rpartition('.py:')[0]}.py"
        policy = None if self.policy == "uniform" else self.policy
        return [Path(name) for name in (self.model, builder, policy) if name]

    def get_solver_options(self, swept_keys: Container[str] = ()) -> dict[str, Any]:
        """Return the solver's keyword arguments, except `swept_keys`."""
        keys = [key for key in self.solver_keys if key not in swept_keys]
        if (required := _REQUIRED_KEYS.get(self.criterion, "")) in keys:
            self.require_key(required)
        options = {key: value for key in keys if (value := getattr(self, key)) is not None}
        if "terminal_values" in options:
            options["terminal_values"] = self.apply_sign(options["terminal_values"])
        return options

    def require_key(self, key: str) -> None:
        if getattr(self, key) is None:
            raise ModelError(f"No {key} is set. Pass --{key}, or set {key} in the config.")

    def apply_sign(self, values: ArrayLike) -> np.ndarray:
        """Convert costs to rewards or back, if the run minimises. Zero keeps its positive sign."""
        return 0.0 - np.asarray(values) if self.minimise else np.asarray(values)

    def format_symbol(self, state: Hashable) -> str:
        """Return the notation for one state's value, such as V(start)."""
        name = "gain" if self.criterion == "average" else "V"
        return f"{name}{state}" if isinstance(state, tuple) else f"{name}({state})"
