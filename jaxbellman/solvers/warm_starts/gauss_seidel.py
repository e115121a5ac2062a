"""A warm start for models with a goal: update states in place, nearest to the goal first.

A backup or a policy improvement propagates the goal's value by about one step. A sweep in this
order propagates it along every path that never moves away. Values converge from the goal outwards,
so in a deep model a sweep covers only a window that slides behind that front.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbellman._backend.arrays import get_unit_roundoff
from jaxbellman._backend.batching import run_kernel_in_lanes
from jaxbellman._backend.kernels import read_entry, write_entry
from jaxbellman.linalg.softmax import compute_soft_maximum
from jaxbellman.solvers.problem import Problem
from jaxbellman.solvers.warm_starts.sweepable import SweepInputs

# After the work of `sweep_depth` whole sweeps, more follow while the change falls by this ratio.
_MAX_CHANGE_RATIO = 0.93
# The least window, in units of the states that one sweep propagates a value across.
_WINDOW_STRIDES = 8
# An error falls by a factor of e about this many times before it is negligible.
_E_FOLDS = 25


def run_gauss_seidel(problem: Problem) -> Array:
    """Run Gauss-Seidel sweeps until the change falls too slowly, and return the values."""
    return run_kernel_in_lanes(
        _run_sweeps,
        SweepInputs.from_problem(problem),
        lambda batch_size: problem.plan.select_for_batch(batch_size).lane_count,
    )


class _Pass(NamedTuple):
    """Part of a sweep. Positions are floats, so that lanes are vectorised with the values."""

    values: Array
    total_change: Array
    first_changed: Array
    next_old_value: Array


class _Window(NamedTuple):
    values: Array
    front: Array
    sweep_count: Array
    whole_sweeps: Array
    total_change: Array
    should_continue: Array


def _update_state(inputs: SweepInputs, state: Array, values: Array, old: Array) -> Array:
    rewards, compute_expected_values = inputs.model.read_state(state)
    q = rewards + read_entry(inputs.weights, state)[None] * compute_expected_values(values)
    if inputs.temperatures is None:
        best = jnp.max(q, 0)
    else:
        best = compute_soft_maximum(q, read_entry(inputs.temperatures, state))
    # Fused with the write that follows, the lanes would not be vectorised.
    return lax.optimization_barrier(old + read_entry(inputs.gains, state) * (best - old))


def _run_sweeps(inputs: SweepInputs) -> Array:
    order, reaching_count, depth, _ = inputs.model.graph
    lanes = jax.eval_shape(_update_state, inputs, depth, inputs.start, inputs.start[0]).shape
    lanes = jnp.broadcast_shapes(lanes, inputs.min_change.shape, inputs.discount_complement.shape)
    start = jnp.broadcast_to(inputs.start, (len(inputs.start), *lanes))
    dtype, stride = start.dtype, reaching_count // (depth + 1) + 1

    # XLA copies an array that a step reads before writing to it, so the last step reads `old`.
    def update(position: Array, sweep: _Pass) -> _Pass:
        state, old = read_entry(order, position), sweep.next_old_value
        values = write_entry(sweep.values, state, _update_state(inputs, state, sweep.values, old))
        change = jnp.abs(read_entry(values, state) - old)
        threshold = jnp.maximum(inputs.min_change, 4 * get_unit_roundoff(dtype) * jnp.abs(old))
        changed = jnp.where(change > threshold, position.astype(dtype), jnp.inf)
        first_changed = jnp.where(changed < sweep.first_changed, changed, sweep.first_changed)
        next_old_value = read_entry(values, read_entry(order, position + 1))
        return _Pass(values, sweep.total_change + change, first_changed, next_old_value)

    def sweep_window(low: Array, high: Array, window: _Window) -> _Window:
        # The window reaches back, in case converged states change again, and follows the front.
        first = jnp.maximum(window.front - stride, low)
        last = jnp.maximum(window.front + _WINDOW_STRIDES * stride, window.sweep_count * stride)
        last = jnp.minimum(last, high)
        zero, old = jnp.zeros(lanes, dtype), read_entry(window.values, read_entry(order, first))
        sweep = _Pass(window.values, zero, zero + last.astype(dtype), old)
        sweep = lax.fori_loop(first, last, update, sweep)
        front = jnp.min(sweep.first_changed).astype(last.dtype)
        work = window.whole_sweeps + (last - first).astype(dtype) / reaching_count.astype(dtype)
        # Lanes make a member's sweep cheaper, by about the square root of their number.
        has_budget = work <= depth.astype(dtype) * zero.size**0.5
        is_fast = jnp.any(sweep.total_change < _MAX_CHANGE_RATIO * window.total_change)
        count = jnp.minimum(window.sweep_count + 1, depth + 1)
        should_continue = (has_budget | is_fast) & (front < high)
        return _Window(sweep.values, front, count, work, sweep.total_change, should_continue)

    def sweep_part(part: Array, values: Array) -> Array:
        low = jnp.where(part == 0, reaching_count, 0)
        high = jnp.where(part == 0, len(values), reaching_count)
        unknown = jnp.full(lanes, jnp.inf, dtype)
        window = _Window(values, low, jnp.int32(0), jnp.zeros((), dtype), unknown, low < high)
        step = partial(sweep_window, low, high)
        return lax.while_loop(lambda window: window.should_continue, step, window).values

    # States that reach no goal converge only by discounting. If they are few they are part 0,
    # which saves Newton steps on the whole model.
    work = (len(start) / reaching_count.astype(dtype) - 1) * _E_FOLDS
    are_few = jnp.any(work <= depth.astype(dtype) * inputs.discount_complement)
    return lax.fori_loop(jnp.where(are_few, 0, 1), 2, sweep_part, start)
