"""Fixed-point iteration of x = sin x, where a small step does not mean a small error."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from pydantic import Field

import jaxbellman as jb
from jaxbellman import plot

if __package__:
    from .common import BaseConfig, parse_arguments, write_results
else:
    from common import BaseConfig, parse_arguments, write_results


class Config(BaseConfig):
    """Iterate x <- sin x until the step is small, and see how far x still is from 0."""

    x0: float = Field(2.0, gt=0, le=3)
    """The starting point."""
    tol: float = Field(1e-6, ge=1e-9)
    """The step at which to stop."""
    drawn: int = Field(30, ge=1, le=1000)
    """The number of steps in the cobweb diagram."""


def main(argv: Sequence[str] | None = None) -> None:
    config, output_directory = parse_arguments("sine_fixed_point", Config, argv)
    point = jb.fixed_point(jnp.sin, config.x0, tol=config.tol, max_iterations=10**7)
    count = int(point.iterations)
    print(
        f"After {count:,} iterations the step is {point.residual:.2e}, but x is {point.value:.6f}."
    )
    print("The fixed point is 0. sin is no contraction there, so the step bounds no error.")

    figure = Figure(figsize=(11, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    plot.cobweb(jnp.sin, config.x0, config.drawn, ax=left)
    left.set_title("Iterating f(x) = sin x")
    path = np.asarray(jb.iterates(jnp.sin, config.x0, max(count, 10) + 1))
    n = np.arange(1, path.size - 1)
    right.loglog(n, path[1:-1], label="error, |x - 0|")
    right.loglog(n, np.sqrt(3 / n), ":", color="black", label="√(3 / n)")
    right.loglog(n, path[1:-1] - path[2:], label="step, |sin x - x|")
    right.set(xlabel="iteration n", title="The step falls much faster than the error")
    right.legend(frameon=False)
    write_results(
        output_directory,
        "sine_fixed_point",
        config,
        {"x": point.value, "step": point.residual, "iterations": count},
        figure,
    )


if __name__ == "__main__":
    main()
