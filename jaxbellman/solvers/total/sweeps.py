"""Topological Gauss-Seidel value iteration for the total reward, as a CPU kernel."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbellman._backend.host import compile_for_host, loop_over_segment, pad_array
from jaxbellman._backend.kernels import read_entry, write_entry
from jaxbellman.graph.components import sort_topologically
from jaxbellman.graph.rows import compute_offsets
from jaxbellman.models.table import UNIT_ROUNDOFF, TransitionTable
from jaxbellman.solvers.host import RowVector, StateVector

# A kernel cannot be interrupted, so one call visits at most this many entries: a few seconds.
_MAX_ENTRY_VISITS = 2**29
MAX_SWEEPS = 128


class _Structure(NamedTuple):
    """A table's padded arrays. Block b is `order[block_offsets[b] : block_offsets[b + 1]]`."""

    block_count: Array
    block_offsets: Array
    order: Array
    row_offsets: Array
    entry_offsets: Array
    successors: Array
    probabilities: Array


class Sweeper:
    """Sweeps one strongly connected component at a time, successors first."""

    def __init__(self, table: TransitionTable) -> None:
        order, block_sizes = sort_topologically(table)
        block_offsets = np.zeros(table.num_states + 1, np.int32)
        block_offsets[: block_sizes.size + 1] = compute_offsets(block_sizes)
        # Self-loops are solved for, so the first sweep of a component of one state is exact.
        self._is_singleton = np.zeros(table.num_states, bool)
        self._is_singleton[order[block_offsets[: block_sizes.size][block_sizes == 1]]] = True
        transitions, is_loop = table.transitions, table.entry_successors == table.entry_states
        probabilities, self._leave_probabilities = transitions.data, np.ones(table.num_rows)
        if is_loop.any():
            probabilities = np.where(is_loop, 0, probabilities)
            self._leave_probabilities = table.sum_by_row(probabilities) + table.exit_probabilities
            divisors = self._leave_probabilities.take(table.entry_rows)
            np.divide(probabilities, divisors, out=probabilities, where=~is_loop)
        arrays = block_offsets, order, table.row_offsets, transitions.indptr, transitions.indices
        self._structure = _Structure._make(
            [np.int32(block_sizes.size), *map(pad_array, (*arrays, probabilities))]
        )
        self._max_sweeps = max(1, _MAX_ENTRY_VISITS // (transitions.nnz + table.num_rows))

    def run(
        self, rewards: RowVector, values: StateVector, tolerances: StateVector, max_sweeps: int
    ) -> tuple[StateVector, bool]:
        """The new values, and whether each last changed by at most its tolerance and rounding."""
        tolerances = np.where(self._is_singleton, np.inf, tolerances)
        arrays = map(pad_array, (rewards / self._leave_probabilities, values, tolerances))
        result = _sweep_blocks(
            self._structure, *arrays, np.int32(min(max_sweeps, self._max_sweeps))
        )
        if not np.isfinite(result[: values.size]).all():
            return values, False
        return result[: values.size].copy(), bool(result[-1] == 0)


class _SweepState(NamedTuple):
    """`old_value` is that of the next state, read ahead so that `values` is updated in place."""

    values: Array
    old_value: Array
    changed: Array
    sweep_count: Array


@compile_for_host
def _sweep_blocks(
    structure: _Structure, rewards: Array, values: Array, tolerances: Array, max_sweeps: Array
) -> Array:
    """The values, with the number of blocks that did not converge in the last entry."""

    def read_value(values: Array, position: Array) -> Array:
        return read_entry(values, read_entry(structure.order, position))

    def update_state(position: Array, sweep: _SweepState) -> _SweepState:
        state = read_entry(structure.order, position)

        def add_entry(entry: Array, total: Array) -> Array:
            next_value = read_entry(sweep.values, read_entry(structure.successors, entry))
            return total + read_entry(structure.probabilities, entry) * next_value

        def maximise(row: Array, best: Array) -> Array:
            reward = read_entry(rewards, row)
            total = loop_over_segment(structure.entry_offsets, row, add_entry, reward)
            return jnp.maximum(best, total)

        best = loop_over_segment(structure.row_offsets, state, maximise, jnp.float64(-jnp.inf))
        tolerance = read_entry(tolerances, state) + 2 * UNIT_ROUNDOFF * jnp.abs(best)
        changed = sweep.changed | ~(jnp.abs(best - sweep.old_value) <= tolerance)
        values = write_entry(sweep.values, state, best)
        return _SweepState(values, read_value(values, position + 1), changed, sweep.sweep_count)

    def solve_block(block: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        values, failure_count = carry
        first = read_entry(structure.block_offsets, block)

        def sweep_once(sweep: _SweepState) -> _SweepState:
            old_value = read_value(sweep.values, first)
            sweep = _SweepState(sweep.values, old_value, jnp.array(False), sweep.sweep_count + 1)
            return loop_over_segment(structure.block_offsets, block, update_state, sweep)

        sweep = lax.while_loop(
            lambda sweep: sweep.changed & (sweep.sweep_count < max_sweeps),
            sweep_once,
            _SweepState(values, jnp.float64(0), jnp.array(True), jnp.int32(0)),
        )
        return sweep.values, failure_count + jnp.int32(sweep.changed)

    values, failure_count = lax.fori_loop(
        jnp.int32(0), structure.block_count, solve_block, (values, jnp.int32(0))
    )
    return write_entry(values, values.size - 1, jnp.float64(failure_count))
