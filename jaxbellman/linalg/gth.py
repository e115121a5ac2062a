"""The elimination of Grassmann, Taksar and Heyman (1985), for nearly singular M-matrices.

The matrix is diag(N 1 + e) - N, for non-negative off-diagonal rates N and exit rates e. Each pivot
is summed from the rates that remain, so nothing is subtracted. For a non-negative right-hand side
every entry of the solution then has a small relative error, whatever the condition number.
"""

from typing import NamedTuple, Self

import chex
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Float, Int
lazy from scipy.sparse import csr_array, diags_array

_MAX_DENSE_SIZE = 4096
_MAX_FILL = 2**24
# The fields of a `NamedTuple` would resolve the lazy import, but do not evaluate an alias.
type _CsrArray = csr_array


def solve_dense_transposed(
    rates: Float[Array, "N N"], exit_rates: Float[Array, " N"], rhs: Float[Array, "K N"]
) -> Float[Array, "K N"]:
    """The rows x with x M = rhs, in traced code. The diagonal of `rates` is ignored.

    A pivot so small that underflow may have affected it gives NaN.
    """
    size, limits = exit_rates.size, jnp.finfo(rates.dtype)
    chex.assert_shape([rates, rhs], (None, size))
    indices = jnp.arange(size + 1, dtype=jnp.int32)

    def eliminate(matrix: Array, pivot_index: Array) -> tuple[Array, Array]:
        row = jnp.where(indices > pivot_index, matrix[pivot_index], 0)
        column = jnp.where(indices[:-1] > pivot_index, matrix[:, pivot_index], 0)
        pivot = row.sum()
        return matrix + column[:, None] * (row / jnp.where(pivot > 0, pivot, 1))[None], pivot

    matrix, pivots = lax.scan(eliminate, jnp.column_stack([rates, exit_rates]), indices[:-1])
    # M = (D - L) D⁻¹ (D - U), and the triangular solves read only their own half.
    usable = pivots.min() > limits.tiny / limits.eps
    pivots = jnp.where(usable, pivots, 1)
    factors = jnp.where(jnp.eye(size, dtype=bool), pivots[:, None], -matrix[:, :-1])
    partial_solution = pivots[:, None] * solve_triangular(factors, rhs.T, trans=1)
    solution = solve_triangular(factors, partial_solution, trans=1, lower=True).T
    return solution + jnp.where(usable, 0, jnp.nan).astype(solution.dtype)


class _Level(NamedTuple):
    """One elimination of mutually non-adjacent nodes, with their rates from and to the rest."""

    eliminated: Int[np.ndarray, " I"]
    remaining: Int[np.ndarray, " R"]
    pivots: Float[np.ndarray, " I"]
    incoming: _CsrArray
    outgoing: _CsrArray


class SparseFactors(NamedTuple):
    """The factors of a sparse matrix on the host, and the inverse of its dense remainder."""

    levels: list[_Level]
    inverse: Float[np.ndarray, "D D"]

    @classmethod
    def from_rates(cls, rates: csr_array, exit_rates: Float[np.ndarray, " N"]) -> Self | None:
        """Factorise, or give None if the fill-in is too large. The diagonal is ignored."""
        levels = []
        while (size := exit_rates.size) > 64 and 16 * rates.nnz < size**2:
            if rates.nnz > _MAX_FILL:
                return None
            rates = rates - diags_array(rates.diagonal(), format="csr")
            selected = _select_independent_nodes(rates)
            eliminated, remaining = np.flatnonzero(selected), np.flatnonzero(~selected)
            outgoing, other_rows = rates[eliminated][:, remaining], rates[remaining]
            incoming, pivots = other_rows[:, eliminated], outgoing.sum(1) + exit_rates[eliminated]
            levels.append(_Level(eliminated, remaining, pivots, incoming, outgoing))
            rates = other_rows[:, remaining] + incoming @ (diags_array(1 / pivots) @ outgoing)
            exit_rates = exit_rates[remaining] + incoming @ (exit_rates[eliminated] / pivots)
        return (
            cls(levels, _invert(rates.toarray(), exit_rates)) if size <= _MAX_DENSE_SIZE else None
        )

    def solve(self, rhs: Float[np.ndarray, " N"], transposed: bool = False) -> np.ndarray:
        """The x with M x = rhs, or with x M = rhs."""
        pending = []
        for level in self.levels:
            forward = level.outgoing.T if transposed else level.incoming
            pending.append(rhs[level.eliminated])
            rhs = rhs[level.remaining] + forward @ (pending[-1] / level.pivots)
        solution = rhs @ self.inverse if transposed else self.inverse @ rhs
        for level in reversed(self.levels):
            backward = level.incoming.T if transposed else level.outgoing
            extended = np.empty(level.eliminated.size + level.remaining.size)
            extended[level.eliminated] = (pending.pop() + backward @ solution) / level.pivots
            extended[level.remaining], solution = solution, extended
        return solution


def _select_independent_nodes(rates: csr_array) -> np.ndarray:
    """The nodes of lower degree than all their neighbours, with ties broken at random."""
    edges, size = (rates + rates.T).tocoo(), rates.shape[0]
    keys = np.bincount(edges.row, minlength=size) + np.random.default_rng(0).random(size)
    return np.bincount(edges.row[keys[edges.col] <= keys[edges.row]], minlength=size) == 0


def _invert(rates: Float[np.ndarray, "D D"], exit_rates: Float[np.ndarray, " D"]) -> np.ndarray:
    """Block elimination by halves."""
    if exit_rates.size <= 1:
        return np.diag(1 / exit_rates)
    head, tail = slice(exit_rates.size // 2), slice(exit_rates.size // 2, None)
    first = _invert(rates[head, head], exit_rates[head] + rates[head, tail].sum(1))
    right, left = first @ rates[head, tail], rates[tail, head] @ first
    schur_rates = rates[tail, tail] + rates[tail, head] @ right
    second = _invert(schur_rates, exit_rates[tail] + left @ exit_rates[head])
    corner = right @ second
    return np.block([[first + corner @ left, corner], [second @ left, second]])
