"""Sparse linear solves on the host, in float64."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float
from scipy.linalg import lu_factor, lu_solve
from scipy.sparse import csr_array
from scipy.sparse.linalg import bicgstab, splu

type Vector = Float[np.ndarray, " N"]


class LinearSolver:
    """An approximate inverse of a CSR matrix, to be used with `refine_solution`.

    Graphs whose LU factors fill in are those that mix quickly, so with `try_krylov` a large matrix
    is factorised only once BiCGSTAB has failed. A singular matrix gives NaN.

    A diagonally dominant matrix such as I - P needs no pivoting. An entry of the direct solution
    then depends only on the states that its state reaches, and so does its rounding error.
    """

    def __init__(
        self, matrix: csr_array, try_krylov: bool = True, is_dominant: bool = True
    ) -> None:
        size, self._is_dominant = matrix.shape[0], is_dominant
        is_small = size <= 500 or (size <= 5000 and matrix.nnz <= 3 * size)
        self.matrix, self.uses_krylov = matrix, try_krylov and not is_small
        self._solve_directly: Callable[[Vector], Vector] | None = None

    def __call__(self, rhs: Vector) -> Vector:
        size, scale = rhs.size, abs(rhs).max()
        if not 0 < scale < np.inf:
            return 0 * rhs
        if self.uses_krylov:
            # An initial residual with few non-zeros would cause a breakdown.
            initial, max_steps = 1e-3 * np.cos(np.arange(size) ** 2.0), 50 + int(size**0.5) // 2
            solution, failed = bicgstab(
                self.matrix, rhs / scale, initial, rtol=1e-8, maxiter=max_steps
            )
            if not failed:
                return scale * solution
            self.uses_krylov = False
        self._solve_directly = self._solve_directly or self._factorise()
        return self._solve_directly(rhs)

    def _factorise(self) -> Callable[[Vector], Vector]:
        matrix, size = self.matrix, self.matrix.shape[0]
        if size > 64 and 16 * matrix.nnz > size**2:
            # The transpose of I - P is column diagonally dominant, so LAPACK exchanges no rows.
            dense = lu_factor(matrix.toarray().T, check_finite=False)
            return lambda rhs: lu_solve(dense, rhs, trans=1, check_finite=False)
        # SuperLU orders only the columns, so a long row could fill all of the factors.
        transposed = np.diff(matrix.indptr).max() >= np.bincount(matrix.indices, minlength=1).max()
        try:
            factors = splu(
                matrix.T if transposed else matrix.tocsc(),
                diag_pivot_thresh=0.0 if self._is_dominant else 1.0,
                relax=1,
                panel_size=1,
            )
        except RuntimeError:
            return lambda rhs: np.full(size, np.nan)
        return lambda rhs: factors.solve(rhs, "T" if transposed else "N")


def refine_solution(
    solve: Callable[[Vector], Vector], compute_residual: Callable[[Vector], Vector], initial: Vector
) -> Vector:
    """Iterative refinement, until the correction is below rounding or no longer halves."""
    solution, previous_norm = initial, np.inf
    while True:
        correction = solve(compute_residual(solution))
        solution, norm = solution + correction, float(abs(correction).max())
        if not np.finfo(float).eps * abs(solution).max() < norm < previous_norm / 2:
            return solution
        previous_norm = norm
