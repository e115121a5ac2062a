"""Rust's (1987) estimates of the costs of bus engines, from his records or from simulated ones."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.tree_util import Partial
from matplotlib.figure import Figure
from pydantic import Field, NonNegativeInt, PositiveInt
from tqdm import trange

import jaxbellman as jb
from jaxbellman.io.limits import wrap_read_errors
from jaxbellman.io.table_reader import Schema, read_table

if __package__:
    from .common import BaseConfig, parse_arguments, write_results
else:
    from common import BaseConfig, parse_arguments, write_results

BINS, MILES_PER_BIN = 90, 5000
# The columns that are read, and the largest value of each.
MAX_VALUES = {
    "group": 10**9,
    "bus_id": 10**9,
    "period": 10**9,
    "state": BINS - 1,
    "decision": 1,
    "usage": BINS - 1,
}


class Config(BaseConfig):
    """Estimate the replacement cost RC and the maintenance cost θ of bus engines."""

    data: Path | None = None
    """A CSV file with the columns group, bus_id, period, state, decision and usage. Without it,
    records are simulated."""
    groups: list[int] = Field([4], min_length=1)
    """The groups of buses to take from the file."""
    discount: float = Field(0.9999, ge=0, lt=1)
    bootstrap: int = Field(200, ge=2)
    """How many times to resample the buses and fit again."""
    true_costs: tuple[float, float] = (10.0, 2.5)
    """RC and θ, for simulated records."""
    buses: PositiveInt = 200
    months: PositiveInt = 120
    seed: NonNegativeInt = 0


class Records(NamedTuple):
    """One entry per bus and month. `usage` is the month's rise in mileage, in bins."""

    bus: np.ndarray
    state: np.ndarray
    decision: np.ndarray
    usage: np.ndarray


def read_records(path: Path, groups: Sequence[int]) -> Records:
    """Read the records of `groups`. Each bus's period 0 has no usage, and is omitted."""
    with wrap_read_errors(path):
        frame = read_table(path, Schema(required=tuple(MAX_VALUES)))
        keys = frame[["group", "bus_id", "period"]].apply(parse_integers)
        if (duplicates := keys.index[keys.duplicated()]).size:
            raise jb.ModelError(f"Line {duplicates[0]} repeats an earlier bus and period.")
        keys = keys[keys.group.isin(groups) & (keys.period > 0)]
        if missing := set(groups) - set(keys.group):
            raise jb.ModelError(f"There are no records of group {min(missing)}.")
        names = "bus_id", "state", "decision", "usage"
        return Records(*(parse_integers(frame.loc[keys.index, name]).to_numpy() for name in names))


def parse_integers(column: pd.Series) -> pd.Series:
    # 1.000 and 1,000 could each be one or a thousand, so three decimals need an exponent.
    is_number = column.str.fullmatch(r"\+?\d+([.,]00?|([.,]\d+)?[eE][+-]?\d+)?")
    numbers = pd.to_numeric(column.where(is_number).str.replace(",", "."))
    max_value = MAX_VALUES[column.name]
    if (lines := column.index[(numbers % 1 != 0) | (numbers > max_value)]).size:
        raise jb.ModelError(
            f"Line {lines[0]}: {column.name} is {column[lines[0]]!r}, not an integer from 0 to "
            f"{max_value}."
        )
    return numbers.astype(int)


def simulate_records(config: Config) -> Records:
    """Simulate the fleet. Usage is censored in the last bin, so those months are omitted."""
    mdp = jb.problems.bus_engines(*config.true_costs, bins=BINS)
    policy = jb.solve(mdp, config.discount, temperature=1.0)
    key = jax.random.key(config.seed)
    trajectories = jb.simulate(mdp, policy, key, config.months, 0, episodes=config.buses)
    states, decisions = np.asarray(trajectories.states), np.asarray(trajectories.actions)
    usage = states[:, 1:] - states[:, :-1] * (1 - decisions)
    columns = np.indices(usage.shape)[0], states[:, :-1], decisions, usage
    return Records(*(column[states[:, 1:] < BINS - 1] for column in columns))


def build_model(increments, costs):
    return jb.problems.bus_engines(costs[0], costs[1], increments, BINS)


def fit_two_step(records: Records, discount: float, weights=None) -> tuple[jb.Estimate, np.ndarray]:
    """Take the increments' frequencies as their probabilities, then fit the costs."""
    counts = np.bincount(records.usage, weights)
    increments, choices = counts / counts.sum(), (records.state, records.decision)
    fit = jb.estimate(
        Partial(build_model, increments), np.zeros(2), *choices, discount, weights=weights
    )
    return fit, increments


def fit_full_likelihood(records: Records, discount: float, costs, increments) -> dict:
    """Rust's last stage: BHHH steps on the joint likelihood of decisions and increments."""
    cells, counts = np.unique(np.stack(records[1:]), axis=1, return_counts=True)
    observed = np.flatnonzero(increments)

    def compute_log_likelihoods(x):
        logits = jnp.full(increments.size, -jnp.inf).at[observed].set(jnp.append(0, x[2:]))
        mdp = build_model(jax.nn.softmax(logits), x[:2])
        values = jb.solve(mdp, discount, temperature=1.0).values
        choices = jb.log_action_probabilities(mdp, values, discount, 1.0)
        log_likelihoods = choices[cells[0], cells[1]] + jax.nn.log_softmax(logits)[cells[2]]
        return log_likelihoods, log_likelihoods

    compute_scores = jax.jit(jax.jacfwd(compute_log_likelihoods, has_aux=True))
    x = np.r_[costs, np.log(increments[observed[1:]] / increments[observed[0]])]
    step_size, previous_distance = 1.0, np.inf
    for _ in range(200):
        scores, log_likelihoods = map(np.asarray, compute_scores(x))
        covariance = np.linalg.inv(scores.T * counts @ scores)
        step = covariance @ (counts @ scores)
        distance = np.sqrt(counts @ scores @ step)  # From the maximum, in standard errors.
        if distance < 1e-6:
            errors = np.sqrt(np.diag(covariance))[:2]
            return {
                "costs": x[:2],
                "score errors": errors,
                "log-likelihood": counts @ log_likelihoods,
            }
        step_size, previous_distance = (
            step_size if distance < previous_distance else step_size / 2,
            distance,
        )
        x = x + step_size * step
    raise jb.ConvergenceError("The full likelihood did not reach its maximum in 200 steps.")


def bootstrap_costs(records: Records, config: Config) -> np.ndarray:
    """Costs fitted to resampled buses, or NaN where a sample does not identify them."""
    buses, bus_indices = np.unique(records.bus, return_inverse=True)
    rng, samples = np.random.default_rng(config.seed), []
    for _ in trange(config.bootstrap, desc="bootstrap"):
        weights = rng.multinomial(buses.size, np.ones(buses.size) / buses.size)[bus_indices]
        fit = fit_two_step(records, config.discount, weights)[0]
        samples.append(np.where(fit.identified, fit.params, np.nan))
    return np.array(samples)


def draw_results(records: Records, hazard, costs, samples, true_costs) -> Figure:
    figure = Figure((10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    bands, miles = records.state // 10, MILES_PER_BIN / 1000
    months, replaced, mileage = (
        np.bincount(bands, weights)[np.unique(bands)]
        for weights in (None, records.decision, records.state)
    )
    rates = replaced / months
    errors = np.sqrt(rates * (1 - rates) / months)
    left.errorbar(miles * mileage / months, rates, errors, fmt="ko", label="observed ± 1 s.e.")
    left.plot(miles * np.arange(BINS), hazard, label="fitted model")
    left.set(xlabel="thousand miles since replacement", ylabel="probability a month")
    left.set_title("When engines are replaced")
    right.plot(*samples.T, ".", alpha=0.5, label="buses resampled")
    right.plot(*costs, "ko", label="estimate")
    if true_costs:
        right.plot(*true_costs, "r*", markersize=12, label="truth")
    right.set(title="The two costs", xlabel="replacement cost RC", ylabel="maintenance cost θ")
    left.legend(loc="upper left")
    right.legend()
    return figure


def print_report(results: dict) -> None:
    print(f"{results['months']:,} months, {results['replacements']} replacements")
    print(f"{'':34}{'RC':>9}{'θ':>9}")
    for stage in ("increments fixed", "full likelihood"):
        numbers = dict(results[stage])
        print(f"{stage}, log-likelihood {numbers.pop('log-likelihood'):.3f}")
        for name, (first, second) in numbers.items():
            print(f"  {name:32}{first:9.4f}{second:9.4f}")
    print(f"A fit took {results['seconds']:.3f} s once compiled.")


def main(argv: Sequence[str] | None = None) -> dict:
    config, output_directory = parse_arguments("bus_engines", Config, argv)
    true_costs = None if config.data else config.true_costs
    try:
        records = (
            read_records(config.data, config.groups) if config.data else simulate_records(config)
        )
    except jb.ModelError as error:
        raise SystemExit(str(error)) from None

    fit, increments = fit_two_step(records, config.discount)
    if not fit.identified.all():
        raise SystemExit(f"{records.decision.sum()} replacements do not identify the two costs.")
    start_time = time.perf_counter()
    fit_two_step(records, config.discount)
    seconds = time.perf_counter() - start_time
    samples = bootstrap_costs(records, config)
    results = {
        "months": records.state.size,
        "replacements": records.decision.sum(),
        "increments": increments,
        "increments fixed": {
            **({"true costs": true_costs} if true_costs else {}),
            "costs": fit.params,
            "Hessian errors": fit.standard_errors,
            "score errors": fit.score_standard_errors,
            "bootstrap errors": np.nanstd(samples, axis=0, ddof=1),
            "log-likelihood": fit.log_likelihood,
        },
        "full likelihood": fit_full_likelihood(records, config.discount, fit.params, increments),
        "seconds": seconds,
    }
    print_report(results)
    if unidentified_count := np.isnan(samples).any(axis=1).sum():
        print(
            f"{unidentified_count} bootstrap samples did not identify the costs, and were left out."
        )
    policy = jb.action_probabilities(
        build_model(increments, fit.params), fit.values, config.discount, 1
    )
    figure = draw_results(records, policy[:, 1], fit.params, samples, true_costs)
    write_results(output_directory, "bus_engines", config, results, figure)
    return results


if __name__ == "__main__":
    main()
