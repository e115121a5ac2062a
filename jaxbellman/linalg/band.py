"""LU factorisation of a band matrix by a serial CPU loop.

There is no pivoting, which is stable for diagonally dominant matrices. A matrix has the bandwidth w
if |i - j| < w for all its entries. The rows and columns being eliminated are held in a w × w array,
with index i in slot i % w, so that a step moves no data. Record k of the flat storage holds row k
up to the diagonal, then column k above the diagonal.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxbellman._backend.arrays import scatter_add
from jaxbellman._backend.kernels import read_entry, run_as_kernel, write_entry


class BandLayout(NamedTuple):
    """The bandwidths that are compiled, and the number of entries allocated for any of them."""

    bandwidths: tuple[int, ...]
    capacity: int

    def get_max_size(self, bandwidth: int) -> int:
        return self.capacity // (2 * bandwidth) - bandwidth


def get_storage_size(size: int, bandwidth: int) -> int:
    """Return the number of entries that `size` rows take."""
    return 2 * bandwidth * (size + bandwidth)


def assemble_band(
    rows: Array, columns: Array, values: Array, bandwidth: Array, capacity: int
) -> Array:
    """Sum entries into band storage. Entries outside the band are dropped."""
    last, first = jnp.maximum(rows, columns), jnp.minimum(rows, columns)
    half_record = 2 * last + (columns > rows).astype(last.dtype)
    indices = bandwidth * half_record + lax.rem(first, bandwidth)
    return scatter_add(capacity, indices, jnp.where(last - first < bandwidth, values, 0))


def factor_band(bandwidth: int, band: Array, size: Array) -> Array:
    """Factorise. Record k + `bandwidth` holds column k of L, then row k of U, with 1 / pivot."""
    return run_as_kernel(partial(_factor, bandwidth), band, size)


def solve_band(bandwidth: int, transpose: bool, factors: Array, size: Array, rhs: Array) -> Array:
    """Solve for the first `size` entries of `rhs`."""
    padded = jnp.pad(rhs, (0, bandwidth))
    return run_as_kernel(partial(_solve, bandwidth, transpose), factors, size, padded)[bandwidth:]


class _Pass(NamedTuple):
    """The entries being eliminated, and the output written so far."""

    active: Array
    output: Array


def _read_half_record(band: Array, bandwidth: int, record: Array, second: bool) -> Array:
    start = (2 * record + int(second)) * bandwidth
    return lax.dynamic_slice(band, (start,), (bandwidth,), allow_negative_indices=False)


def _factor(bandwidth: int, band: Array, size: Array) -> Array:
    slots = jnp.arange(bandwidth, dtype=jnp.int32)

    def eliminate(k: Array, state: _Pass) -> _Pass:
        slot = lax.rem(k, jnp.int32(bandwidth))
        is_pivot = slots == slot
        row = read_entry(state.active, slot)
        column = lax.dynamic_index_in_dim(
            state.active, slot, 1, False, allow_negative_indices=False
        )
        inverse = 1 / read_entry(row, slot)
        lower = column * inverse
        record = jnp.concatenate([jnp.where(is_pivot, inverse, v) for v in (lower, row * inverse)])
        factors = lax.dynamic_update_slice(
            state.output, record, (2 * bandwidth * k,), allow_negative_indices=False
        )
        lower, row = lax.optimization_barrier((lower, row))
        active = state.active - lower[:, None] * row[None]
        next_row, next_column = (_read_half_record(band, bandwidth, k, x) for x in (False, True))
        active = jnp.where(is_pivot[None], next_column[:, None], active)
        return _Pass(jnp.where(is_pivot[:, None], next_row[None], active), factors)

    start = _Pass(jnp.eye(bandwidth, dtype=band.dtype), jnp.zeros_like(band))
    return lax.fori_loop(jnp.int32(0), size + bandwidth, eliminate, start).output


def _solve(bandwidth: int, transpose: bool, factors: Array, size: Array, rhs: Array) -> Array:
    slots = jnp.arange(bandwidth, dtype=jnp.int32)

    def substitute_forward(k: Array, state: _Pass) -> _Pass:
        slot = lax.rem(k, jnp.int32(bandwidth))
        lower = _read_half_record(factors, bandwidth, k, transpose)
        entry = read_entry(state.active, slot)
        active = jnp.where(slots == slot, read_entry(rhs, k), state.active - entry * lower)
        return _Pass(active, write_entry(state.output, k, entry * read_entry(lower, slot)))

    def substitute_backward(step: Array, state: _Pass) -> _Pass:
        k = size + bandwidth - 1 - step
        is_pivot = slots == lax.rem(k, jnp.int32(bandwidth))
        upper = _read_half_record(factors, bandwidth, k, not transpose)
        entry = read_entry(intermediate, k) - jnp.sum(jnp.where(is_pivot, 0, upper * state.active))
        return _Pass(jnp.where(is_pivot, entry, state.active), write_entry(state.output, k, entry))

    start = _Pass(jnp.zeros(bandwidth, rhs.dtype), jnp.zeros_like(rhs))
    intermediate = lax.fori_loop(jnp.int32(0), size + bandwidth, substitute_forward, start).output
    return lax.fori_loop(jnp.int32(0), size, substitute_backward, start).output
