"""`optimal_actions`: the actions that a solution's error cannot rule out."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import ArrayLike, Bool, Float, Int

from jaxbellman._backend.arrays import compute_max_norm, get_default_accuracy, get_unit_roundoff
from jaxbellman._backend.meshes import run_per_device
from jaxbellman.analysis.arguments import create_checks
from jaxbellman.errors import ModelError
from jaxbellman.models.arguments import (
    Discount,
    check_discount,
    check_model,
    check_nonnegative,
    have_different_labels,
)
from jaxbellman.models.base import MDP
from jaxbellman.solvers.certificate import bound_backup_error
from jaxbellman.solvers.finite.periods import (
    ModelsLike,
    Periods,
    check_periods,
    check_same_periods,
)
from jaxbellman.solvers.result import FiniteSolution, Solution

_MAX_REFINEMENTS = 20_000
# Refinement stops at intervals this wide, as a fraction of the default accuracy at each pair.
_TARGET_WIDTH = 1 / 32


def optimal_actions(
    mdp: ModelsLike,
    solution: Solution | FiniteSolution,
    discount: Discount,
    *,
    tol: Float[ArrayLike, ""] | None = 0.0,
) -> Bool[Array, "*H S A"]:
    """Flag every optimal action, and only those that may be optimal.

    An action is excluded when its Q-value is further below the best than the error of the values
    that it leads to can explain. A solution at a positive temperature takes every available action
    with some probability, so all of those are flagged. At discount 1, a policy made of flagged
    actions is optimal only if it also terminates.

    Args:
        mdp: the model that was solved, or the models of a time-varying problem.
        solution: the result of `solve` or `solve_finite`.
        discount: the scalar or (S,) discount of that solve.
        tol: also flag the actions that lose no more than this.

    Returns:
        (S, A) flags, or (H, S, A) for a finite horizon. Terminal states, states worth -inf and
        failed solutions have no flag set.

    Example:
        >>> forest = jb.problems.forest()
        >>> jb.optimal_actions(forest, jb.solve(forest, 0.9), 0.9)[0].tolist()
        [True, False]
    """
    if isinstance(solution, FiniteSolution):
        mdp, periods = check_periods(mdp, horizon := solution.values.shape[-2] - 1)
        check_same_periods(periods, horizon, solution.time_varying)
        if periods.count is not None and periods.count < horizon:
            raise ModelError(f"There are {periods.count} models for {horizon} periods.")
    else:
        mdp = check_model(mdp)
    is_solution = isinstance(solution, Solution | FiniteSolution)
    if not is_solution or solution.values.shape[-1:] != (mdp.num_states,):
        raise ModelError(f"solution must be the result of a solve of {mdp.num_states} states.")
    if jnp.ndim(solution.error_bound):
        raise ModelError("This is a batch of solutions. Apply the function to it with jax.vmap.")
    if have_different_labels(solution.labels, mdp.labels):
        raise ModelError("The solution and the model differ in their labels, or in their order.")
    checks = create_checks(mdp)
    options = _Options(
        check_discount(checks, mdp, discount),
        check_nonnegative(checks, 0.0 if tol is None else tol, "tol"),
        solution.error_bound,
        0.0 if solution.temperature is None else solution.temperature,
        checks.valid,
    )
    if isinstance(solution, Solution):
        return _flag_stationary(mdp.drop_labels(), solution.values, options)
    flag = _flag_periods_compiled if periods.is_traceable else _flag_periods
    return jnp.asarray(flag(periods, solution.values, options))


class _Options(NamedTuple):
    """Scalars, and a scalar or (S,) discount. `_cast_options` makes them arrays."""

    discount: Any
    tol: Any
    error_bound: Any
    temperature: Any
    is_valid: Any


class _QIntervals(NamedTuple):
    """Intervals that contain the optimal Q-values, and the size of the terms behind each."""

    lower: Float[Array, "S A"]
    upper: Float[Array, "S A"]
    magnitude: Float[Array, "S A"]

    def get_flags(self, tol: Array) -> Bool[Array, "S A"]:
        threshold = jnp.max(self.lower, axis=1, keepdims=True) - tol
        return (self.upper >= threshold) & (self.upper > -jnp.inf)

    def bound_errors(self, values: Array, errors: Array) -> Float[Array, " S"]:
        """Tighten the bound on |values - V*|, since V* lies between the maxima of the ends."""
        distance = jnp.maximum(self.upper.max(axis=1) - values, values - self.lower.max(axis=1))
        return jnp.fmin(errors, distance * (1 + 4 * get_unit_roundoff(values.dtype)))


def _cast_options(options: _Options, mdp: MDP) -> _Options:
    *numbers, is_valid = lax.stop_gradient(options)
    return _Options._make([*(jnp.asarray(x).astype(mdp.dtype) for x in numbers), is_valid])


def _bound_q_values(mdp: MDP, values: Array, errors: Array, discount: Array) -> _QIntervals:
    """Bound Q* from next values whose (S,) errors are bounded."""
    # Without discounting, a state may be worth -inf, and then so is each pair that can reach it.
    is_dead_end, weights = values == -jnp.inf, mdp.compute_discount_weights(discount)
    values, errors = jnp.where(is_dead_end, 0, values), jnp.where(is_dead_end, 0, errors)
    risk = weights[:, None] * mdp.compute_expected_values(is_dead_end.astype(mdp.dtype))
    q = jnp.where(risk > 0, -jnp.inf, mdp.compute_q_values(values, discount))
    available_q = jnp.where(q > -jnp.inf, q, 0)
    scale = weights[:, None] * mdp.compute_expected_values(jnp.abs(values) + errors)
    radius = weights[:, None] * mdp.compute_expected_values(errors)
    # The factor 2 covers the discount's rounding, and that of the radius and the two ends.
    radius += 2 * bound_backup_error(mdp, scale, available_q)
    return _QIntervals(q - radius, q + radius, jnp.abs(available_q) + scale)


def _finalize_flags(mdp: MDP, intervals: _QIntervals, options: _Options) -> Array:
    flags = intervals.get_flags(jnp.where(options.temperature > 0, jnp.inf, options.tol))
    return flags & options.is_valid & mdp.is_valid & ~mdp.terminal[:, None]


def _is_refinable(values: Array, options: _Options) -> Array:
    """Whether the bound reflects rounding at the largest value, and not a loose `tol`."""
    accuracy = get_default_accuracy(values.dtype) * compute_max_norm(
        jnp.where(jnp.isinf(values), 0, values)
    )
    return (options.error_bound <= accuracy) & (options.temperature == 0)


class _Refinement(NamedTuple):
    errors: Float[Array, " S"]
    flags: Bool[Array, "S A"]
    should_continue: Bool[Array, ""]
    iteration: Int[Array, ""]


@jax.jit
@run_per_device
def _flag_stationary(mdp: MDP, values: Array, options: _Options) -> Array:
    """Iterate on the error bound of each state, which the global bound can far exceed."""
    mdp, values = lax.stop_gradient((mdp, values.astype(mdp.dtype)))
    options = _cast_options(options, mdp)
    min_decrease = jnp.maximum((1 - jnp.max(options.discount)) / 4, 1e-4)

    def refine(state: _Refinement) -> _Refinement:
        intervals = _bound_q_values(mdp, values, state.errors, options.discount)
        errors = intervals.bound_errors(values, state.errors)
        flags = _finalize_flags(mdp, intervals, options)
        max_width = _TARGET_WIDTH * get_default_accuracy(mdp.dtype) * intervals.magnitude
        is_wide = flags & (intervals.upper - intervals.lower > max_width)
        is_undecided = jnp.any(is_wide.any(axis=1) & (jnp.count_nonzero(flags, axis=1) > 1))
        is_improving = jnp.any(errors < (1 - min_decrease) * state.errors)
        should_continue = is_undecided & is_improving & _is_refinable(values, options)
        should_continue &= state.iteration < _MAX_REFINEMENTS
        return _Refinement(errors, flags, should_continue, state.iteration + 1)

    errors = jnp.full_like(values, options.error_bound)
    flags = jnp.zeros((mdp.num_states, mdp.num_actions), bool)
    state = _Refinement(errors, flags, jnp.bool_(True), jnp.int32(0))
    return lax.while_loop(lambda state: state.should_continue, refine, state).flags


def _flag_periods(periods: Periods, values: Array, options: _Options) -> Array:
    """Carry the error bound of each state from the last period to the first."""
    first = periods.get_model(0)
    values, options = lax.stop_gradient(values).astype(first.dtype), _cast_options(options, first)
    errors = get_unit_roundoff(first.dtype) * jnp.abs(values[-1])
    errors = jnp.where(_is_refinable(values, options), errors, options.error_bound)
    step = partial(_flag_period, options)
    return periods.scan(step, errors, (values[:-1], values[1:]), len(values) - 1, reverse=True)[1]


_flag_periods_compiled = jax.jit(run_per_device(_flag_periods))


@jax.jit
def _flag_period(
    options: _Options, mdp: MDP, next_errors: Array, rows: tuple[Array, Array]
) -> tuple[Array, Array]:
    values, next_values = rows
    intervals = _bound_q_values(lax.stop_gradient(mdp), next_values, next_errors, options.discount)
    errors = intervals.bound_errors(values, options.error_bound)
    return errors, _finalize_flags(mdp, intervals, options)
