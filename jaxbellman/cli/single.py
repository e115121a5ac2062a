"""The `solve` and `evaluate` commands."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
lazy import pandas as pd

import jaxbellman as jb
from jaxbellman.cli import screen
from jaxbellman.cli.config import Config
from jaxbellman.cli.labels import LabelIndex, get_labels
from jaxbellman.cli.results import check_writable, resolve_settings, write_results
from jaxbellman.cli.settings import Run
from jaxbellman.cli.solvers import AnySolution, get_solver, join_processes
from jaxbellman.cli.sources import ModelSource
from jaxbellman.errors import ModelError
from jaxbellman.models.base import MDP
lazy from jaxbellman.cli.figures import draw_solution


class _Results(NamedTuple):
    """A solution of any criterion, in the user's sign. Each array is (periods, S).

    Attributes:
        quantities: arrays by column name. The first holds the values, costs or gains.
        policy: the actions, with -1 where none is taken.
    """

    quantities: dict[str, np.ndarray]
    policy: np.ndarray
    error_bound: float


def run_single(run: Run) -> None:
    """Solve or evaluate one model, print a summary, and write the results."""
    config = run.config
    options = config.get_solver_options()
    check_writable(run.output_directory)
    join_processes(config)
    source, solver = ModelSource(config, [config.discount]), _get_monitored_solver(config)
    mdp = source.build_model(config.discount)
    selected = list(map(LabelIndex(get_labels(mdp)[0], "state").get_index, config.states))
    solution = solver(jb.shard(mdp) if config.shard or config.is_multi_process else mdp, **options)
    if jax.process_index() > 0:
        return
    results = _collect_results(config, mdp, solution)
    headline = selected[0] if selected else source.get_headline_index(get_labels(mdp)[0])
    _print_summary(config, mdp, results, selected, headline)
    values, policy = results.quantities[config.quantity_name][0], results.policy[0]
    write_results(
        run,
        resolve_settings(config, source.build),
        {"values.csv": _build_frame(config, mdp, results)},
        lambda: {"values.png": draw_solution(config, source.build, mdp, values, policy)},
    )


def _get_monitored_solver(config: Config) -> Callable[..., AnySolution]:
    """Return the solver, with progress and checkpoints if the config asks for them."""
    if config.policy is None and config.criterion == "discounted":
        if config.progress or config.checkpoint:
            progress = config.progress is not False
            return partial(jb.solve_long, progress=progress, checkpoint=config.checkpoint)
    elif config.checkpoint and config.policy is None:
        raise ModelError(f"checkpoint does not apply to the {config.criterion} criterion.")
    return get_solver(config)


def _collect_results(config: Config, mdp: MDP, solution: AnySolution) -> _Results:
    is_average = config.criterion == "average"
    fields = {"gain": "gain", "bias": "bias"} if is_average else {config.quantity_name: "values"}
    quantities = {
        name: np.atleast_2d(config.apply_sign(getattr(solution, field)))
        for name, field in fields.items()
    }
    policy = np.full(quantities[config.quantity_name].shape, -1)
    actions = np.atleast_2d(np.where(mdp.terminal, -1, solution.policy))
    policy[: len(actions)] = actions
    return _Results(quantities, policy, float(solution.error_bound))


def _build_frame(config: Config, mdp: MDP, results: _Results) -> pd.DataFrame:
    states, actions = get_labels(mdp)
    period_count = len(results.policy)
    columns = {"state": np.tile(np.fromiter(states, object), period_count)}
    if config.criterion == "finite":
        columns = {"time": np.repeat(np.arange(period_count), len(states))} | columns
    columns |= {name: array.ravel() for name, array in results.quantities.items()}
    if config.policy is None:
        columns["action"] = np.fromiter([*actions, None], object)[results.policy.ravel()]
    return pd.DataFrame(columns).assign(error_bound=results.error_bound)


def _print_summary(
    config: Config, mdp: MDP, results: _Results, selected: list[int], headline: int
) -> None:
    states, actions = get_labels(mdp)
    rows = selected or sorted({headline, *screen.select_rows(mdp.num_states)})
    columns: dict[str, list[object]] = {"state": [states[row] for row in rows]}
    for name, array in results.quantities.items():
        columns[name] = list(map(screen.build_formatter(array[0]), array[0, rows]))
    if config.policy is None:
        columns["best action"] = [actions[a] if a >= 0 else "-" for a in results.policy[0, rows]]
    screen.print_table(columns, right_aligned=results.quantities)
    screen.print_line()

    name = config.quantity_name
    values = results.quantities[name][0]
    format_value = screen.build_formatter(values)
    finite, infinite = values[np.isfinite(values)], values[np.isinf(values)]
    if len(rows) < mdp.num_states:
        screen.print_line(f"Showing {len(rows)} of {mdp.num_states:,} states.")
        if finite.size:
            low, high, mean = map(format_value, (finite.min(), finite.max(), finite.mean()))
            qualifier = "finite " if infinite.size else ""
            screen.print_line(f"The {qualifier}{name}s run from {low} to {high}, with mean {mean}.")
    if infinite.size:
        screen.print_line(f"The {name} is {infinite[0]} at {infinite.size:,} of the states.")
    suffix = f", with {config.horizon} steps to go" if config.criterion == "finite" else ""
    symbol = config.format_symbol(states[headline])
    screen.print_line(f"{symbol} = {format_value(values[headline])}{suffix}")
    screen.print_line(f"Error bound: {screen.format_bound(results.error_bound)}")
