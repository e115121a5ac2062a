"""Direct solves, which are exact but for rounding."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import lu_factor, lu_solve

from jaxbellman._backend.arrays import get_unit_roundoff, scatter_add, take
from jaxbellman._backend.kernels import matvec, read_entry, run_as_kernel
from jaxbellman.linalg.operator import TransitionOperator

# A path of 2⁶⁴ steps is longer than the horizon of any discount below 1.
_MAX_DOUBLINGS = 64


def _build_matrix(operator: TransitionOperator) -> Array:
    entries: Any = operator.entries
    return jnp.eye(operator.row_sums.size, dtype=operator.row_sums.dtype) - entries.to_dense()


@dataclass(frozen=True)
class DenseLU:
    """LU factorisation by the platform's library."""

    def init(self, operator: TransitionOperator) -> tuple[Array, Array]:
        return lu_factor(_build_matrix(operator))

    def apply(self, state: tuple[Array, Array], residual: Array, transpose: bool) -> Array:
        return lu_solve(state, residual, trans=int(transpose))


@dataclass(frozen=True)
class GaussJordan:
    """The explicit inverse of a small matrix. It calls no library, so it can run in a kernel."""

    def init(self, operator: TransitionOperator) -> Array:
        matrix = _build_matrix(operator)
        return run_as_kernel(_invert, matrix).reshape(matrix.shape)

    def apply(self, state: Array, residual: Array, transpose: bool) -> Array:
        return matvec(state.T if transpose else state, residual)


def _invert(matrix: Array) -> Array:
    """Invert in place and flatten. A diagonally dominant matrix needs no pivoting."""

    def eliminate(k: Array, matrix: Array) -> Array:
        is_pivot = jnp.arange(len(matrix)) == k
        row, column = read_entry(matrix, k), read_entry(matrix.T, k)
        row = jnp.where(is_pivot, 1, row) / read_entry(row, k)
        row, column = lax.optimization_barrier((row[None], column[:, None]))
        reduced = jnp.where(is_pivot[None], 0, matrix) - column * row
        return jnp.where(is_pivot[:, None], row, reduced)

    return lax.fori_loop(0, len(matrix), eliminate, matrix).ravel()


class _Power(NamedTuple):
    """M to the power 2ᵏ for k = `doublings`, and the product of the factors before it."""

    successors: Array
    weights: Array
    solution: Array
    doublings: Array


@dataclass(frozen=True)
class PointerDoubling:
    """For one entry a row: (I - M)⁻¹ = (I + M)(I + M²)(I + M⁴)..., and each power has one too."""

    def init(self, operator: TransitionOperator) -> tuple[Array, Array]:
        entries: Any = operator.entries
        return entries.columns[:, 0], entries.values[:, 0]

    def apply(self, state: tuple[Array, Array], residual: Array, transpose: bool) -> Array:
        def double(power: _Power) -> _Power:
            successors, weights, solution, doublings = power
            if transpose:
                solution += scatter_add(solution.size, successors, weights * solution)
            else:
                solution += weights * take(solution, successors)
            squared = take(successors, successors), weights * take(weights, successors)
            return _Power(*squared, solution, doublings + 1)

        def is_significant(power: _Power) -> Array:
            has_weight = jnp.max(power.weights) > get_unit_roundoff(residual.dtype)
            return has_weight & (power.doublings < _MAX_DOUBLINGS)

        start = _Power(*state, residual, jnp.int32(0))
        return lax.while_loop(is_significant, double, start).solution
