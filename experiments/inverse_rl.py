"""Inverse reinforcement learning: a reward for each cell of a grid world, from demonstrations."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from tqdm import tqdm

import jaxbellman as jb
from jaxbellman import plot

if __package__:
    from .common import BaseConfig, parse_arguments, write_results
else:
    from common import BaseConfig, parse_arguments, write_results

LAYOUT = """\
..,,..G
.#,,.#.
.#~~.#.
..~~...
.,,#~~.
.,,#~~.
......."""


class Config(BaseConfig):
    """Recover a grid world's rewards from expert trajectories, and measure the regret."""

    layout: str = LAYOUT
    """A map of terrains, with # for a wall and G for a goal, whose value of 1 is known."""
    terrains: dict[str, float] = {".": -0.1, ",": -0.3, "~": -0.6}
    """The true reward of each terrain. The learner does not know which cells share one."""
    slip: float = Field(0.2, ge=0, le=1)
    discount: float = Field(0.95, gt=0, lt=1)
    temperature: PositiveFloat = 0.05
    demonstrations: list[PositiveInt] = Field([30, 100, 300, 1000, 3000, 10000], min_length=1)
    """The numbers of trajectories to learn from. Each starts in a random cell."""
    steps: PositiveInt = 40
    """The maximum length of a trajectory."""
    seed: NonNegativeInt = 0


def build_environment(config: Config):
    """Return the grid, its floor flags, their true rewards, and a builder from such rewards."""
    symbols = jb.problems.Grid(config.layout).symbols
    floor = ~np.isin(symbols, ["#", "G"])
    if unknown := set(symbols[floor]) - set(config.terrains):
        raise SystemExit(f"The layout has '{min(unknown)}', which has no reward in terrains.")
    if "G" not in symbols or not floor.any():
        raise SystemExit("The layout needs a goal G and some floor.")
    grid = jb.problems.Grid(["".join(row) for row in np.where(floor, ".", symbols)])

    def build(rewards):
        reward_map = jnp.zeros(floor.shape).at[np.nonzero(floor)].set(rewards)
        return jb.problems.grid_world(grid, config.slip, reward_map)

    true_rewards = np.array([config.terrains[symbol] for symbol in symbols[floor]])
    return grid, grid.gather_states(floor), true_rewards, build


def draw_results(grid, true_map, learned_map, rows, expert_regret) -> Figure:
    figure = Figure((14, 4.4), layout="constrained")
    *maps, curve = figure.subplots(1, 3)
    titles = (
        "True rewards, optimal policy",
        f"Learned from {rows[-1]['demonstrations']:,} trajectories",
    )
    for ax, title, (rewards, policy) in zip(maps, titles, (true_map, learned_map), strict=True):
        plot.grid_values(grid, rewards, policy, ax=ax)
        ax.images[0].colorbar.set_label("reward")
        ax.set_title(title)
    sizes, regrets = ([row[key] for row in rows] for key in ("demonstrations", "regret"))
    curve.plot(sizes, regrets, "o-", label="optimal policy for the learned rewards")
    curve.axhline(expert_regret, color="0.4", linestyle="--", label="the noisy expert")
    curve.set_yscale("symlog", linthresh=1e-4)
    curve.set(
        xscale="log", xlabel="trajectories", ylabel="value lost, mean over starts", title="Regret"
    )
    curve.set_ylim(-2e-5, 30 * max(*regrets, expert_regret, 1e-4))
    curve.legend(loc="upper right")
    return figure


def main(argv: Sequence[str] | None = None) -> dict:
    config, output_directory = parse_arguments("inverse_rl", Config, argv)
    grid, floor, true_rewards, build = build_environment(config)
    mdp, discount, temperature = build(true_rewards), config.discount, config.temperature
    optimal = jb.solve(mdp, discount)

    def compute_regret(policy) -> float:
        return float(np.mean((optimal.values - jb.evaluate(mdp, policy, discount).values)[floor]))

    expert = jb.solve(mdp, discount, temperature=temperature)
    key, sizes = jax.random.key(config.seed), sorted(config.demonstrations)
    trajectories = jb.simulate(
        mdp, expert, key, config.steps, floor / floor.sum(), episodes=sizes[-1]
    )
    states, actions = np.asarray(trajectories.states)[:, :-1], np.asarray(trajectories.actions)

    rows = []
    for size in tqdm(sizes, desc="fits"):
        observations = states[:size], actions[:size]
        fit = jb.estimate(
            build, 0 * true_rewards, *observations, discount, temperature=temperature, strict=False
        )
        learned = build(fit.params)
        # Unvisited cells get very negative rewards. Only the policy is used, so strict is off.
        policy = jb.solve(learned, discount, strict=False).policy
        rows.append(
            {
                "demonstrations": size,
                "converged": bool(fit.converged),
                "identified": int(fit.identified.sum()),
                "median error": float(np.median(np.abs(fit.params - true_rewards))),
                "regret": compute_regret(policy),
            }
        )

    print("trajectories  converged  identified  median error    regret")
    for size, converged, identified, error, fit_regret in map(dict.values, rows):
        fraction = f"{identified}/{true_rewards.size}"
        print(f"{size:12} {converged!s:>10} {fraction:>11} {error:13.4f} {fit_regret:9.5f}")
    results = {
        "fits": rows,
        "expert's regret": compute_regret(expert),
        "true rewards": true_rewards,
    }
    results |= {"learned rewards": fit.params, "standard errors": fit.standard_errors}
    print("The expert's own regret is {:.5f}.".format(results["expert's regret"]))
    maps = (mdp.rewards[:, 0], optimal.policy), (learned.rewards[:, 0], policy)
    figure = draw_results(grid, *maps, rows, results["expert's regret"])
    write_results(output_directory, "inverse_rl", config, results, figure)
    return results


if __name__ == "__main__":
    main()
