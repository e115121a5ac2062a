"""The expectation equation against the optimality equation, on Sutton and Barto's 5 × 5 grid."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from pydantic import Field

import jaxbellman as jb
from jaxbellman import plot

if __package__:
    from .common import BaseConfig, parse_arguments, write_results
else:
    from common import BaseConfig, parse_arguments, write_results

GRID = jb.problems.Grid(["....."] * 5)
# From these cells every action jumps to another, and earns a reward.
JUMPS = {(0, 1): ((4, 1), 10), (0, 3): ((2, 3), 5)}


class Config(BaseConfig):
    """Solve both Bellman equations on the 5 × 5 grid: for the uniform policy, and for the best."""

    discount: float = Field(0.9, ge=0, le=0.9999)
    """The discount factor."""


def build_model() -> jb.MDP:
    """Four deterministic moves. One that would leave the grid keeps the state, and earns -1."""
    successors, index = GRID.neighbours.copy(), np.arange(25).reshape(5, 5)
    rewards = -1.0 * (successors == index.reshape(-1, 1))
    for cell, (target, reward) in JUMPS.items():
        successors[index[cell]], rewards[index[cell]] = index[target], reward
    return jb.SparseMDP(successors[..., None], np.ones((25, 4, 1)), rewards)


def main(argv: Sequence[str] | None = None) -> None:
    config, output_directory = parse_arguments("grid_equations", Config, argv)
    mdp, uniform = build_model(), np.full((25, 4), 0.25)
    uniform_solution = jb.evaluate(mdp, uniform, config.discount)
    optimal_solution = jb.solve(mdp, config.discount)
    optimal_actions = jb.optimal_actions(mdp, optimal_solution, config.discount)
    panels = {
        "expectation": ("uniform policy", uniform_solution, uniform),
        "optimality": ("all optimal actions", optimal_solution, optimal_actions),
    }
    figure, results = Figure(figsize=(10.5, 4.7), layout="constrained"), {}
    for ax, (name, (description, solution, policy)) in zip(
        figure.subplots(1, 2), panels.items(), strict=True
    ):
        plot.grid_values(GRID, solution.values, policy, ax=ax)
        ax.set_title(f"The {name} equation, γ = {config.discount:g}: {description}", size=10)
        values = GRID.to_image(solution.values)
        results[name] = {"values": values, "error_bound": solution.error_bound}
        print(f"The {name} equation (error at most {solution.error_bound:.1e}):")
        print("\n".join("".join(f"{value:9.1f}" for value in row) for row in values))
    write_results(output_directory, "grid_equations", config, results, figure)


if __name__ == "__main__":
    main()
