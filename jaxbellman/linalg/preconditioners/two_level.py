"""An exact solve on aggregates of rows, followed by smoothing sweeps.

Sweeps remove local errors quickly and smooth ones slowly, and the aggregates carry the smooth ones.
Where the matrix itself is a narrow band, each aggregate is one row and the solve is direct.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import lu_factor, lu_solve

from jaxbellman._backend.arrays import scatter_add, take
from jaxbellman.linalg.band import assemble_band, factor_band, solve_band
from jaxbellman.linalg.operator import Aggregation, TransitionOperator

# A sweep solves for this fraction of a self-loop. The remainder damps oscillating modes.
_SELF_LOOP_RELAXATION = 0.9


class _State(NamedTuple):
    operator: TransitionOperator
    aggregation: Aggregation
    factors: Any
    sweep_gains: Array


@dataclass(frozen=True)
class TwoLevel:
    """The two-level preconditioner, for coordinate or lattice entries.

    Attributes:
        sweep_count: the number of smoothing sweeps.
        max_aggregates: the size of a dense coarse matrix. None selects the serial banded solve.
        bandwidth_index: that of the aggregation, if it is known. Else every bandwidth is compiled.
    """

    sweep_count: int
    max_aggregates: int | None = None
    bandwidth_index: int | None = None

    def init(self, operator: TransitionOperator) -> _State:
        entries: Any = operator.entries
        aggregation = entries.get_aggregation(self.max_aggregates)
        if self.bandwidth_index is not None:
            bandwidths = (aggregation.layout.bandwidths[self.bandwidth_index],)
            layout = aggregation.layout._replace(bandwidths=bandwidths)
            aggregation = replace(aggregation, bandwidth_index=jnp.int32(0), layout=layout)
        coarse = entries.aggregate(aggregation)
        rows, columns = (jnp.concatenate([aggregation.indices, x]) for x in coarse[:2])
        values = jnp.concatenate([jnp.ones_like(coarse.diagonal), -coarse.values])
        factorise = _factor_banded if self.max_aggregates is None else _factor_dense
        factors = factorise(aggregation, rows, columns, values)
        gains = 1 / (1 - _SELF_LOOP_RELAXATION * coarse.diagonal)
        return _State(operator, aggregation, factors, gains)

    def apply(self, state: _State, residual: Array, transpose: bool) -> Array:
        aggregation, layout = state.aggregation, state.aggregation.layout
        coarse = scatter_add(residual.size, aggregation.indices, residual)
        if self.max_aggregates is None:
            solvers = [partial(solve_band, width, transpose) for width in layout.bandwidths]
            operands = state.factors, aggregation.count, coarse
            coarse = lax.switch(aggregation.bandwidth_index, solvers, *operands)
        else:
            coarse = lu_solve(state.factors, coarse[: layout.bandwidths[0]], trans=int(transpose))

        def sweep(_: Array, x: Array) -> Array:
            return x + state.sweep_gains * (residual + state.operator.apply(x, transpose) - x)

        sweep_count = jnp.where(aggregation.count == residual.size, 0, self.sweep_count)
        return lax.fori_loop(0, sweep_count, sweep, take(coarse, aggregation.indices))


def _factor_banded(aggregation: Aggregation, rows: Array, columns: Array, values: Array) -> Array:
    layout, index = aggregation.layout, aggregation.bandwidth_index
    bandwidth = jnp.array(layout.bandwidths, jnp.int32)[index]
    band = assemble_band(rows, columns, values, bandwidth, layout.capacity)
    factorisers = [partial(factor_band, width) for width in layout.bandwidths]
    return lax.switch(index, factorisers, band, aggregation.count)


def _factor_dense(
    aggregation: Aggregation, rows: Array, columns: Array, values: Array
) -> tuple[Array, Array]:
    (size,) = aggregation.layout.bandwidths
    matrix = scatter_add(size**2, rows * size + columns, values).reshape(size, size)
    is_unused = jnp.arange(size, dtype=jnp.int32) >= aggregation.count
    return lu_factor(matrix + jnp.diag(is_unused.astype(values.dtype)))
