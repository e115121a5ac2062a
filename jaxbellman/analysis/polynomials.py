"""The first point at which any of many polynomials is positive, on the host."""

from functools import cache
from math import comb
from typing import NamedTuple

import numpy as np
from jaxtyping import Float


class Crossing(NamedTuple):
    """Where a polynomial rises above 0, and its slope there."""

    position: float
    slope: float


def find_first_crossing(coefficients: Float[np.ndarray, "K N"], width: float) -> Crossing | None:
    """The least x in [0, 1] at which a polynomial rises above 0, to within `width`.

    Column j of `coefficients` is polynomial j, from the constant up, and is not positive at 0.
    A polynomial lies below its largest Bernstein coefficient, and bisection tightens that bound,
    so only an excursion narrower than `width` can be missed.
    """
    to_bernstein, to_left_half = _build_matrices(len(coefficients))
    may_cross = coefficients[0] + np.maximum(coefficients[1:], 0).sum(axis=0) > 0
    intervals = [(0.0, 1.0, to_bernstein @ coefficients[:, may_cross])]
    while intervals:
        start, length, control_points = intervals.pop()
        control_points = control_points[:, control_points.max(axis=0) > 0]
        if control_points.size and length > width:
            right = (to_left_half @ control_points[::-1])[::-1]
            intervals.append((start + length / 2, length / 2, right))
            intervals.append((start, length / 2, to_left_half @ control_points))
        elif control_points.size and control_points[-1].max() > 0:
            first, last = control_points[[0, -1], control_points[-1].argmax()]
            return Crossing(start + length, (last - first) / length)
    return None


@cache
def _build_matrices(size: int) -> tuple[Float[np.ndarray, "K K"], Float[np.ndarray, "K K"]]:
    """From powers to Bernstein coefficients, and from those to the left half's (de Casteljau)."""
    pascal = np.array([[comb(row, k) for k in range(size)] for row in range(size)], float)
    return pascal / pascal[-1], pascal / 2.0 ** np.arange(size)[:, None]
