"""Compensated sums, against `math.fsum`."""

from math import fsum

import jax
import numpy as np
import pytest

from jaxbellman.linalg.summation import sum_accurately


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_error_is_one_rounding_plus_a_second_order_term(dtype):
    random, unit = np.random.default_rng(0), np.finfo(dtype).eps / 2
    terms = random.normal(size=(64, 2048)) * 10.0 ** random.integers(-20, 20, size=(64, 1))
    terms[:32] = np.where(np.arange(2048) == 0, 1, 0.9 * unit)
    terms = terms.astype(dtype)
    for row, total in zip(terms, np.asarray(jax.jit(sum_accurately)(terms)), strict=True):
        exact = fsum(row.tolist())
        bound = 1.01 * unit * abs(exact) + 2 * (2048 * unit) ** 2 * abs(row).sum()
        assert abs(float(total) - exact) <= bound
