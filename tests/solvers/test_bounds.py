"""The error bound holds against exact fractions, whether or not the solve converges."""

import jax
import numpy as np
import pytest

import jaxbellman as jb
from tests.forms import FORMS, ragged
from tests.references import as_fractions, compute_exact_values, generate_irregular_model

DISCOUNTS = [0.0, 0.3, 0.9, 0.99, 0.999, 0.9999, 0.99999]
traced = jax.jit(ragged)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("form", FORMS)
def test_the_bound_holds(form, dtype):
    random = np.random.default_rng(FORMS.index(form))
    for discount in DISCOUNTS * 4:
        model = generate_irregular_model(random, dtype)
        # Traced rows keep their zeros, so that every model has the same shapes.
        mdp = (traced if form is ragged else form)(*model)
        exact = compute_exact_values(*model, discount)
        for limit in (1, 2, 10_000):
            solution = jb.solve(mdp, discount, max_iterations=limit, strict=False)
            error = np.abs(as_fractions(np.asarray(solution.values)) - exact).max()
            assert solution.values.dtype == dtype
            assert error <= float(solution.error_bound)
        assert solution.converged or (dtype == np.float32 and discount > 0.99)
