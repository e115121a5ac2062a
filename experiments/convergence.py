"""How each method's certified bound and true error fall, on a grid world."""

from collections.abc import Sequence

from pydantic import Field

import jaxbellman as jb
from jaxbellman.plot.iteration import compute_error_curves, draw_error_curves

if __package__:
    from .common import BaseConfig, parse_arguments, write_results
else:
    from common import BaseConfig, parse_arguments, write_results

MAX_ITERATIONS = 1_000_000


class Config(BaseConfig):
    """Solve a square grid with a goal in one corner by each method, and draw their convergence."""

    side: int = Field(20, ge=2, le=300)
    """The number of cells along a side of the grid."""
    slip: float = Field(0.2, ge=0, le=1)
    """The probability of moving sideways."""
    discount: float = Field(0.99, ge=0, le=0.9999)
    """The discount factor."""


def main(argv: Sequence[str] | None = None) -> None:
    config, output_directory = parse_arguments("convergence", Config, argv)
    layout = ["." * config.side] * (config.side - 1) + ["." * (config.side - 1) + "G"]
    mdp = jb.problems.grid_world(layout, config.slip)
    curves, results = compute_error_curves(mdp, config.discount, MAX_ITERATIONS), {}
    print(f"{'method':<28}{'iterations':>10}{'error bound':>14}{'true error':>14}")
    for method, curve in curves.items():
        iterations, bound, error = (column[-1] for column in curve)
        results[method] = {"iterations": iterations, "error_bound": bound, "error": error}
        print(f"{method:<28}{iterations:>10}{bound:>14.1e}{error:>14.1e}")
    figure = draw_error_curves(curves)
    figure.suptitle(f"A grid of {config.side} × {config.side} cells, γ = {config.discount:g}")
    write_results(output_directory, "convergence", config, results, figure)


if __name__ == "__main__":
    main()
