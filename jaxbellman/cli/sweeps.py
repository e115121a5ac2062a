"""The `sweep` command."""

import json
import shutil
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from hashlib import file_digest, sha256
from inspect import signature
from itertools import islice, product
from typing import Any

import jax
import numpy as np
lazy import pandas as pd

import jaxbellman as jb
from jaxbellman._backend.devices import resolve_mesh
from jaxbellman._backend.processes import run_collectively
from jaxbellman.analysis.sweep.result import Sweep
from jaxbellman.cli import screen
from jaxbellman.cli.config import Config
from jaxbellman.cli.labels import LabelIndex, get_labels
from jaxbellman.cli.results import check_writable, resolve_settings, write_results
from jaxbellman.cli.settings import Run, Settings, expand_grid
from jaxbellman.cli.solvers import get_solver, join_processes
from jaxbellman.cli.sources import ModelSource
from jaxbellman.errors import ConvergenceError, ModelError
from jaxbellman.models.base import MDP
lazy from jaxbellman.cli.figures import draw_sweep

_MAX_PRINTED_STATES = 3
_MAX_PRINTED_FAILURES = 3
_MAX_PRINTED_BREAKPOINTS = 8
_MAX_MODELS_SEARCHED = 100
_MAX_BREAKPOINT_DISCOUNT = 0.999999


def run_sweep(run: Run) -> None:
    """Run or resume a sweep, print a summary, and write the results."""
    config = run.config
    if not config.grids:
        raise ModelError("A sweep needs a grid, such as --grid discount=0.5:0.99:50.")
    grids = {name: expand_grid(name, grid) for name, grid in config.grids.items()}
    options = config.get_solver_options(swept_keys=grids)
    check_writable(run.output_directory)
    join_processes(config)
    source = ModelSource(config, grids.get("discount", [config.discount]))
    build = source.build
    _check_breakpoints(config, build)
    settings = resolve_settings(config, build)
    checkpoint = run.output_directory / f"unfinished-{_hash_inputs(config, settings)}"
    if any(checkpoint.glob("block-*.npz")):
        screen.print_note(f"Resuming from {checkpoint}")
    try:
        result = jb.sweep(
            build,
            grids,
            solver=get_solver(config),
            derivatives=config.derivatives,
            states=_resolve_states(config, source, grids) if config.states else None,
            block_size=config.block_size,
            progress=config.progress is not False,
            checkpoint=checkpoint,
            shard=config.shard or config.is_multi_process,
            **options,
        )
    finally:
        with suppress(OSError):
            checkpoint.rmdir()  # Fails unless it is empty.
    derivatives = {name: config.apply_sign(array) for name, array in result.derivatives.items()}
    result = replace(result, values=config.apply_sign(result.values), derivatives=derivatives)
    # The blocks are removed only after the results are written and every process has finished.
    run_collectively(resolve_mesh(None), partial(_report_sweep, run, settings, source, result))
    shutil.rmtree(checkpoint, ignore_errors=True)
    if failure_count := np.count_nonzero(result.causes != ""):
        raise ConvergenceError(
            f"{failure_count:,} of {result.causes.size:,} points failed. See sweep.csv."
        )


def _hash_inputs(config: Config, settings: Settings) -> str:
    """Hash what the blocks depend on: the settings, and the contents of the files they name."""
    file_hashes = []
    for path in config.model_files:
        if path.is_file():
            with path.open("rb") as file:
                file_hashes.append(file_digest(file, "sha256").hexdigest())
    ignored = ("block_size", "figures", "shard", "breakpoints")
    relevant = {key: value for key, value in settings.items() if key not in ignored}
    return sha256(json.dumps([relevant, file_hashes], default=repr).encode()).hexdigest()[:12]


def _resolve_states(
    config: Config, source: ModelSource, grids: dict[str, list[Any]]
) -> Sequence[Hashable]:
    """Resolve the texts in `config.states` to labels, in the first models that have them."""
    model_grids = {name: grid for name, grid in grids.items() if name not in config.solver_keys}
    discount = grids["discount"][0] if grids.get("discount") else config.discount
    resolved, lookup_error = {}, None
    # Sizes usually grow along a grid, so the last model is the most likely to have every state.
    points = product(*(grid[::-1] for grid in model_grids.values()))
    for point in islice(points, _MAX_MODELS_SEARCHED):
        arguments = dict(zip(model_grids, point, strict=True))
        try:
            labels = get_labels(source.build_model(discount, **arguments))[0]
        except ModelError:
            continue
        index = LabelIndex(labels, "state")
        for text in config.states:
            try:
                resolved[text] = labels[index.get_index(text)]
            except ModelError as error:
                lookup_error = lookup_error if text in resolved else error
        if resolved.keys() == set(config.states):
            return [resolved[text] for text in config.states]
    if lookup_error:
        raise lookup_error
    return config.states


def _check_breakpoints(config: Config, build: partial[MDP]) -> None:
    is_supported = (
        config.criterion == "discounted"
        and list(config.grids) == ["discount"]
        and not config.temperature
        and config.policy is None
        and "discount" not in signature(build).parameters.keys() - build.keywords
    )
    if config.breakpoints and not is_supported:
        raise ModelError(
            "breakpoints needs a sweep of one model over the discount alone, with the discounted "
            "criterion and no temperature or policy. Pass --no-breakpoints."
        )


def _report_sweep(run: Run, settings: Settings, source: ModelSource, result: Sweep) -> None:
    if jax.process_index() > 0:
        return
    config = run.config
    headline_column = 0 if config.states else source.get_headline_index(result.states)
    _print_summary(config, result, headline_column)
    frame = result.to_frame().rename(columns={"value": config.quantity_name})
    tables = {"sweep.csv": frame if config.policy is None else frame.drop(columns="action")}
    breakpoints = None
    if config.breakpoints:
        breakpoints, tables["breakpoints.csv"] = _find_breakpoints(source.build(), result)
    write_results(
        run, settings, tables, lambda: draw_sweep(config, result, breakpoints, headline_column)
    )


def _find_breakpoints(mdp: MDP, result: Sweep) -> tuple[jb.Breakpoints, pd.DataFrame]:
    """Return the breakpoints within the grid, and a row for each change of a state's action."""
    solved = result.grids["discount"][result.converged]
    high = min(solved.max(), _MAX_BREAKPOINT_DISCOUNT)
    breakpoints = jb.discount_breakpoints(mdp, min(solved.min(), high), high)
    discounts, policies = breakpoints.discounts, breakpoints.policies
    states, actions = (np.fromiter(labels, object) for labels in get_labels(mdp))
    boundary, state = np.nonzero(policies[1:] != policies[:-1])
    text = ", ".join(f"{discount:.6f}" for discount in discounts[:_MAX_PRINTED_BREAKPOINTS])
    text += ", ..." * (discounts.size > _MAX_PRINTED_BREAKPOINTS)
    screen.print_line(f"Changes of policy up to discount {high:g}: {text or 'none'}")
    columns = {
        "discount": discounts[boundary],
        "state": states[state],
        "action_below": actions[policies[boundary, state]],
        "action_above": actions[policies[boundary + 1, state]],
        "uncertainty": breakpoints.uncertainty[boundary],
    }
    return breakpoints, pd.DataFrame(columns)


def _print_summary(config: Config, result: Sweep, headline_column: int) -> None:
    point_count, state_count = result.status.size, len(result.states)
    rows = np.unravel_index(screen.select_rows(point_count), result.status.shape)
    columns = {
        name: [f"{value:.8g}" if isinstance(value, float) else value for value in grid[indices]]
        for (name, grid), indices in zip(result.grids.items(), rows, strict=True)
    }
    limit = state_count if config.states else min(state_count, _MAX_PRINTED_STATES)
    printed = list(dict.fromkeys([headline_column, *range(limit)]))[:limit]
    arrays = {config.format_symbol(result.states[i]): result.values[..., i] for i in printed}
    symbol = config.format_symbol(result.states[headline_column])
    for name, derivatives in result.derivatives.items():
        arrays[f"d{symbol}/d({name})"] = derivatives[..., headline_column]
    for name, array in arrays.items():
        columns[name] = list(map(screen.build_formatter(array), array[rows]))
    screen.print_table(columns, right_aligned=columns)
    screen.print_line()
    counts = (rows[0].size, point_count, "points"), (limit, state_count, "states")
    if parts := [f"{shown} of {total:,} {noun}" for shown, total, noun in counts if shown < total]:
        screen.print_line(f"Showing {' and '.join(parts)}.")
    bound = float(result.error_bound[result.converged].max())
    screen.print_line(f"Largest error bound: {screen.format_bound(bound)}")
    for point in np.argwhere(result.causes != "")[:_MAX_PRINTED_FAILURES]:
        grids = zip(result.grids.items(), point, strict=True)
        location = ", ".join(f"{name} = {grid[index]}" for (name, grid), index in grids)
        screen.print_line(f"Failed at {location}: {result.causes[*point]}")
