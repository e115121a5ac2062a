"""The commands, their flags and their exit codes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from inspect import Parameter, Signature
from pathlib import Path
from typing import Annotated, Any

import typer
lazy import jax

from jaxbellman.cli.config import Config
from jaxbellman.cli.settings import Run, resolve_run
from jaxbellman.errors import ConvergenceError, ModelError
lazy from jaxbellman.cli import screen
lazy from jaxbellman.cli.single import run_single
lazy from jaxbellman.cli.sources import get_problems
lazy from jaxbellman.cli.sweeps import run_sweep

EXIT_BAD_INPUT, EXIT_FAILED_SOLVE, EXIT_INTERRUPTED = 2, 3, 130

app = typer.Typer(
    help="Solve Markov decision processes, with a bound on the error of every answer.",
    epilog="Exit codes: 0 success, 2 bad input or output, 3 a failed solve, 130 interrupted.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_SOURCE_HELP = "A TOML config, a model file, a problem, a Gymnasium id, or file.py:function."
_SWEEP_KEYS = ("grids", "derivatives", "breakpoints", "block_size")
# The type, name and metavar of each flag that differs from its config key.
_FLAG_OVERRIDES: dict[str, tuple[Any, str, str]] = {
    "parameters": (list[str], "--param", "NAME=VALUE"),
    "grids": (list[str], "--grid", "NAME=VALUES"),
    "derivatives": (list[str], "--derivative", "NAME"),
    "states": (list[str], "--state", "LABEL"),
    "terminal_values": (str, "--terminal-values", "A,B,..."),
    "method": (str, "--method", "NAME"),
    "model": (Path, "--model", "FILE"),
    "output": (Path, "--output", "DIRECTORY"),
    "checkpoint": (Path, "--checkpoint", "PATH"),
}


def _build_flag(key: str) -> Parameter:
    field = Config.model_fields[key]
    flag_type, name, metavar = _FLAG_OVERRIDES.get(key, (field.annotation, None, None))
    help_text = f"{field.description}{' May be repeated.' * (flag_type == list[str])}"
    option = typer.Option(
        *filter(None, [name]), help=help_text, metavar=metavar, rich_help_panel=field.title
    )
    annotation = Annotated[flag_type | None, option]  # type: ignore[valid-type]
    return Parameter(key, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _register_command(*excluded_keys: str) -> Callable[[Callable[[Run], None]], None]:
    """Register a command with a flag for each config key, except `excluded_keys`."""

    def register(handler: Callable[[Run], None]) -> None:
        def command(source: str | None, **flags: object) -> None:
            with _map_errors_to_exit_codes():
                run = resolve_run(source, flags)
                jax.config.update("jax_enable_x64", True)
                handler(run)

        annotation = Annotated[str | None, typer.Argument(help=_SOURCE_HELP, show_default=False)]
        keys = [key for key, field in Config.model_fields.items() if field.description]
        parameters = [
            Parameter("source", Parameter.KEYWORD_ONLY, default=None, annotation=annotation),
            *(_build_flag(key) for key in keys if key not in excluded_keys),
        ]
        command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {entry.name: entry.annotation for entry in parameters}
        app.command(handler.__name__, help=handler.__doc__, no_args_is_help=True)(command)

    return register


@contextmanager
def _map_errors_to_exit_codes() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except (ModelError, ConvergenceError, OSError, MemoryError) as error:
        screen.print_error(error)
        solve_failed = isinstance(error, ConvergenceError | MemoryError)
        raise typer.Exit(EXIT_FAILED_SOLVE if solve_failed else EXIT_BAD_INPUT) from None
    except KeyboardInterrupt:
        screen.print_note("Interrupted. The same command resumes a sweep or a checkpointed solve.")
        raise typer.Exit(EXIT_INTERRUPTED) from None


@_register_command("policy", *_SWEEP_KEYS)
def solve(run: Run) -> None:
    """Find each state's optimal value and best action.

    Example: jaxbellman solve model.csv --discount 0.95
    """
    run_single(replace(run, config=run.config.model_copy(update={"policy": None})))


@_register_command("progress", "checkpoint", *_SWEEP_KEYS)
def evaluate(run: Run) -> None:
    """Find each state's value under a given policy.

    Example: jaxbellman evaluate forest --discount 0.9 --policy uniform
    """
    run.config.require_key("policy")
    run_single(replace(run, name=f"{run.name}-evaluate"))


@_register_command("checkpoint")
def sweep(run: Run) -> None:
    """Solve at every combination of the values in some grids.

    Example: jaxbellman sweep forest --grid discount=0.5:0.99:50 --grid fire=0,0.1,0.3
    """
    run_sweep(run if "sweep" in run.name else replace(run, name=f"{run.name}-sweep"))


@app.command()
def problems(
    name: Annotated[str | None, typer.Argument(help="A problem to describe in full.")] = None,
) -> None:
    """List the built-in problems and their parameters."""
    with _map_errors_to_exit_codes():
        screen.print_problems(get_problems(name), verbose=name is not None)
