"""GTH elimination and the host's direct solves."""

import numpy as np
import pytest
from scipy import sparse

from jaxbellman.linalg.gth import SparseFactors, solve_dense_transposed
from jaxbellman.linalg.host import LinearSolver, refine_solution


@pytest.mark.parametrize("size", [1, 50, 400])
def test_solutions_match_lapack(size):
    rng = np.random.default_rng(size)
    rates = sparse.random_array((size, size), density=min(1, 3 / size), rng=rng, format="csr")
    exit_rates, rhs = rng.random(size), rng.normal(size=size)
    matrix = np.diag(rates.sum(1) + exit_rates) - rates.toarray()
    expected, transposed = np.linalg.solve(matrix, rhs), np.linalg.solve(matrix.T, rhs)
    factors = SparseFactors.from_rates(rates, exit_rates)
    refined = refine_solution(
        LinearSolver(sparse.csr_array(matrix)), lambda x: rhs - matrix @ x, 0 * rhs
    )
    dense = solve_dense_transposed(rates.toarray(), exit_rates, rhs[None])[0]
    np.testing.assert_allclose([factors.solve(rhs), refined], [expected] * 2, atol=1e-11)
    np.testing.assert_allclose([factors.solve(rhs, True), dense], [transposed] * 2, atol=1e-11)


def test_exponential_hitting_time_has_a_small_relative_error():
    """The mean wait for n heads in a row is 2 ** (n + 1) - 2 tosses."""
    size = 300
    rates = sparse.eye_array(size, k=1, format="lil") / 2
    rates[:, 0] = 0.5
    factors = SparseFactors.from_rates(rates.tocsr(), (np.arange(size) == size - 1) / 2)
    assert factors.solve(np.ones(size))[0] == pytest.approx(2.0 ** (size + 1), rel=1e-13)
