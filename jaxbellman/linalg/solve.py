"""Solving x = b + M x for a `TransitionOperator` M: sweeps first, then preconditioned stages."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import chex
import jax.numpy as jnp
from jax import Array, lax

from jaxbellman._backend.arrays import compute_max_norm, get_unit_roundoff
from jaxbellman.linalg.krylov import Approximation, run_bicgstab
from jaxbellman.linalg.operator import TransitionOperator
from jaxbellman.linalg.preconditioners import Preconditioner
from jaxbellman.linalg.preconditioners.constant_mode import ConstantMode

# Sweeps continue while each multiplies the squared residual by at most this.
_MAX_SWEEP_RATIO = 0.6
_MAX_FALLBACK_SWEEPS = 2.0**22


class Stage(NamedTuple):
    """At most `max_steps` preconditioned Krylov steps, or a direct solve if `max_steps` is None.

    A stage, and the `init` of its preconditioner, run only if the earlier ones were insufficient.
    """

    preconditioner: Preconditioner
    max_steps: int | None = None


class LinearSystem(NamedTuple):
    """The equation x = b + M x, or x = b + Mᵀ x, and the stages that follow plain sweeps."""

    operator: TransitionOperator
    stages: Sequence[Stage]
    transpose: bool = False

    def propagate(self, x: Array) -> Array:
        return self.operator.apply(x, self.transpose)

    def apply_matrix(self, x: Array) -> Array:
        return x - self.propagate(x)


def run_sweeps(system: LinearSystem, rhs: Array, start: Array, count: int | Array) -> Array:
    """Apply x <- rhs + M x, `count` times. This converges whenever the powers of M vanish."""
    return lax.fori_loop(0, count, lambda _, x: rhs + system.propagate(x), start)


def solve_inexact(
    system: LinearSystem, rhs: Array, reduction: Array, deflate: Array | bool = True
) -> tuple[Array, Array]:
    """Try to multiply the residual of x = 0 by `reduction`. The caller checks the result.

    Args:
        deflate: whether the sweeps solve for the constant mode, where M has one.

    Returns:
        x, and the reduction achieved in the 2-norm, by recurrence. A direct solve reports 0.
    """
    chex.assert_equal_shape([rhs, system.operator.row_sums])
    chex.assert_type(rhs, system.operator.row_sums.dtype)
    scale = compute_max_norm(rhs)
    rhs = rhs / jnp.where(scale > 0, scale, 1)
    initial = jnp.sum(rhs * rhs)
    tolerance = reduction**2 * initial

    def run_stage(stage: Stage, start: Approximation) -> Approximation:
        state = stage.preconditioner.init(system.operator)
        residual = rhs - system.apply_matrix(start.solution)

        def precondition(vector: Array) -> Array:
            return stage.preconditioner.apply(state, vector, system.transpose)

        if stage.max_steps is None:
            return Approximation(start.solution + precondition(residual), jnp.zeros_like(scale))
        arguments = start.solution, residual, tolerance, stage.max_steps
        return run_bicgstab(system.apply_matrix, precondition, *arguments)

    result = _run_deflated_sweeps(system, rhs, initial, tolerance, deflate)
    for stage in system.stages:
        is_needed = result.squared_residual > tolerance
        result = lax.cond(is_needed, partial(run_stage, stage), lambda result: result, result)
    achieved = jnp.sqrt(result.squared_residual / jnp.maximum(initial, 1))
    return scale * result.solution, achieved


class _SweepState(NamedTuple):
    solution: Array
    residual: Array
    squared_residual: Array
    max_squared_residual: Array


def _run_deflated_sweeps(
    system: LinearSystem, rhs: Array, initial: Array, tolerance: Array, deflate: Array | bool
) -> Approximation:
    """Sweep while that is fast, and solve for the constant mode at each sweep."""
    mode_gain = jnp.where(deflate, ConstantMode().init(system.operator), 0)

    def sweep(state: _SweepState) -> _SweepState:
        shift = mode_gain * jnp.mean(state.residual)
        update = state.residual + shift
        if system.transpose:
            residual = system.propagate(update) - shift
        else:
            residual = system.propagate(state.residual) - shift / (1 + mode_gain)
        squared = jnp.sum(residual * residual)
        limit = _MAX_SWEEP_RATIO * jnp.minimum(state.squared_residual, state.max_squared_residual)
        limit = jnp.where(state.max_squared_residual < jnp.inf, limit, squared)
        return _SweepState(state.solution + update, residual, squared, limit)

    def should_continue(state: _SweepState) -> Array:
        # The margin allows one slow sweep, since the constant mode is removed one sweep late.
        is_fast = state.squared_residual <= state.max_squared_residual / _MAX_SWEEP_RATIO**2
        return (state.squared_residual > tolerance) & is_fast

    # The first transposed sweep corrects the total, and may raise the residual to do so.
    limit = jnp.full_like(initial, jnp.inf) if system.transpose else initial
    start = _SweepState(jnp.zeros_like(rhs), rhs, initial, limit)
    state = lax.while_loop(should_continue, sweep, start)
    return Approximation(state.solution, state.squared_residual)


class _RefinementState(NamedTuple):
    solution: Array
    residual: Array
    sweep_count: Array
    converged: Array


def solve_linear(
    system: LinearSystem, rhs: Array, accuracy: Array | float = 0.0, *, use_fallback: bool = True
) -> Array:
    """Solve to a relative `accuracy`, or as far as rounding allows. A failure gives NaN.

    This is iterative refinement of `solve_inexact` against the true residual. After a round that
    does not halve the residual, the number of plain sweeps in a round doubles. Without
    `use_fallback`, the solve fails at such a round.
    """
    # M contracts in the maximum norm, and its transpose in the sum norm.
    norm = partial(jnp.linalg.norm, ord=1 if system.transpose else jnp.inf)
    scale, unit = compute_max_norm(rhs), get_unit_roundoff(rhs.dtype)
    rhs = rhs / jnp.where(scale > 0, scale, 1)
    horizon = 1 / (1 - jnp.max(system.operator.row_sums))
    max_sweeps = jnp.minimum(64 * horizon, _MAX_FALLBACK_SWEEPS) if use_fallback else 0

    def compute_tolerance(x: Array, rounding_count: float) -> Array:
        return accuracy * norm(rhs) + rounding_count * unit * norm(x)

    def refine(state: _RefinementState) -> _RefinementState:
        before = norm(state.residual)
        reduction = jnp.clip(compute_tolerance(state.solution, 2) / before / 2, 64 * unit, 0.1)
        x = state.solution + solve_inexact(system, state.residual, reduction)[0]
        # The last sweep gives the residual, so that the product is compiled once.
        x, swept = lax.fori_loop(
            0, state.sweep_count + 1, lambda _, x: (x[1], rhs + system.propagate(x[1])), (x, x)
        )
        after = norm(swept - x)
        is_slow = after > before / 2
        tolerances = compute_tolerance(x, 64 + rhs.size**0.5), compute_tolerance(x, 8)
        sweep_count = jnp.where(is_slow, 2 * state.sweep_count + 16, state.sweep_count)
        return _RefinementState(x, swept - x, sweep_count, after <= jnp.where(is_slow, *tolerances))

    def should_continue(state: _RefinementState) -> Array:
        has_budget = state.sweep_count.astype(rhs.dtype) <= max_sweeps
        return ~state.converged & has_budget & jnp.isfinite(norm(state.residual))

    start = _RefinementState(jnp.zeros_like(rhs), rhs, jnp.int32(0), scale == 0)
    state = lax.while_loop(should_continue, refine, start)
    return jnp.where(state.converged, scale * state.solution, jnp.nan)
