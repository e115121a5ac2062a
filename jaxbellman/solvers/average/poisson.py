"""Derivatives of a chain's gain and bias, through Poisson's equation.

With M the unweighted mean over each recurrent class, y = r + P y - M y has one solution on those
classes, and M y is their gain. Transient states follow by a solve of total reward.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxbellman._backend.arrays import compute_max_norm, get_unit_roundoff, scatter_add, take
from jaxbellman.linalg.implicit import attach_implicit_derivative
from jaxbellman.linalg.solve import run_sweeps, solve_inexact
from jaxbellman.models.base import MDP
from jaxbellman.solvers.average.relative import get_min_discount_complement
from jaxbellman.solvers.execution import Planner, map_members
from jaxbellman.solvers.linear import build_system, solve_chain
from jaxbellman.solvers.selection import SolvePlan

_FALLBACK_SWEEPS = 512
_MAX_STALLED_ROUNDS = 4


class Anchor(NamedTuple):
    """The point at which derivatives are taken.

    Attributes:
        second_order: relative values of the chain with the bias as its reward.
        classes: each state's recurrent class or -1. None assumes one class, or none but the
            terminal states, and gives NaN derivatives if that is not so.
    """

    gain: ArrayLike
    bias: ArrayLike
    second_order: ArrayLike
    classes: ArrayLike | None = None


class _Equation(NamedTuple):
    chain: MDP
    classes: Array | None
    rewards: Array

    @property
    def recurrent_mask(self) -> Array:
        mask = lax.stop_gradient(self.chain.nonterminal_mask)
        return mask if self.classes is None else jnp.where(self.classes >= 0, mask, 0)

    @property
    def transient_mask(self) -> Array:
        return lax.stop_gradient(self.chain.nonterminal_mask) - self.recurrent_mask

    def compute_class_means(self, y: Array) -> Array:
        mask = self.recurrent_mask
        if self.classes is None:
            return jnp.mean(y) * jnp.min(mask)
        classes = jnp.maximum(self.classes, 0)
        counts = jnp.maximum(scatter_add(y.size, classes, mask), 1)
        return mask * take(scatter_add(y.size, classes, mask * y) / counts, classes)


def compute_variations(chain: MDP, anchor: Anchor, is_valid: Array) -> tuple[Array, Array]:
    """Return two arrays of zeros whose derivatives are those of the chain's gain and bias."""
    gain, bias, second_order = (jnp.asarray(array) for array in anchor[:3])
    classes = None if anchor.classes is None else jnp.asarray(anchor.classes)
    equation = _Equation(chain, classes, chain.rewards[:, 0])
    compute_means = equation.compute_class_means
    level = gain - compute_means(bias)

    def attach_recurrent(rewards: Array, y: Array) -> Array:
        parameters = equation._replace(rewards=rewards)
        return attach_implicit_derivative(_apply_poisson, _solve_poisson, parameters, y, is_valid)

    y = attach_recurrent(equation.rewards, bias + level)
    second = attach_recurrent(y, second_order - compute_means(second_order) + level)
    new_gain, new_bias = compute_means(y), y - compute_means(second)
    if classes is not None:

        def attach_transient(recurrent: Array, transient: ArrayLike, x: Array) -> Array:
            parameters = equation._replace(rewards=jnp.where(classes < 0, transient, recurrent))
            return attach_implicit_derivative(_apply_total, _solve_total, parameters, x, is_valid)

        new_gain = attach_transient(new_gain, 0, gain)
        new_bias = attach_transient(new_bias, equation.rewards - new_gain, bias)
    return _remove_primal(new_gain, gain), _remove_primal(new_bias, bias)


def _remove_primal(array: Array, example: Array) -> Array:
    return jnp.broadcast_to(array - lax.stop_gradient(array), example.shape)


def _apply_poisson(equation: _Equation, y: Array) -> Array:
    expected = equation.chain.compute_expected_values(y)[:, 0]
    return equation.rewards + equation.recurrent_mask * expected - equation.compute_class_means(y)


def _solve_poisson(transpose: bool, equation: _Equation, _: Array, rhs: Array) -> Array:
    def solve(plan: SolvePlan, equation: _Equation, rhs: Array) -> Array:
        if not transpose or equation.classes is not None:
            return _refine_poisson(plan, transpose, equation, rhs)
        # With a second recurrent class, `rhs` may have many solutions, but a generic one has none.
        generic = jnp.where(
            jnp.any(rhs != 0), jnp.cos(jnp.arange(rhs.size, dtype=rhs.dtype) ** 2), 0
        )
        y, probe = lax.map(
            partial(_refine_poisson, plan, True, equation), jnp.stack([rhs, generic])
        )
        return y + 0 * probe

    return Planner.from_model(equation.chain).run(partial(map_members, solve), equation, rhs)


class _RefinementState(NamedTuple):
    solution: Array
    residual: Array
    best_residual: Array
    stalled_rounds: Array


def _refine_poisson(plan: SolvePlan, transpose: bool, equation: _Equation, rhs: Array) -> Array:
    """Correct y by discounted solves while its residual falls. A failure gives NaN."""
    complement, mask = get_min_discount_complement(rhs.dtype), equation.recurrent_mask
    exact = build_system(plan, equation.chain, mask, transpose)
    damped = build_system(plan, equation.chain, (1 - complement) * mask, transpose)
    scale = compute_max_norm(rhs)
    rhs = rhs / jnp.where(scale > 0, scale, 1)

    def deflate(x: Array) -> Array:
        return x - (1 - complement) * equation.compute_class_means(x)

    def correct(state: _RefinementState) -> _RefinementState:
        source = deflate(state.residual) if transpose else state.residual
        # Krylov steps can stall on a long drift, which plain sweeps are certain to remove.
        sweep_count = _FALLBACK_SWEEPS * state.stalled_rounds**3
        step = run_sweeps(damped, source, jnp.zeros_like(rhs), sweep_count)
        reduction = jnp.full_like(scale, 16 * complement)
        step += solve_inexact(damped, source - damped.apply_matrix(step), reduction)[0]
        y = state.solution + (step if transpose else deflate(step))
        residual = rhs - exact.apply_matrix(y) - equation.compute_class_means(y)
        has_improved = compute_max_norm(residual) < 0.8 * state.best_residual
        best = jnp.where(has_improved, compute_max_norm(residual), state.best_residual)
        return _RefinementState(
            y, residual, best, jnp.where(has_improved, 0, state.stalled_rounds + 1)
        )

    def is_within(state: _RefinementState, rounding_count: float) -> Array:
        unit = get_unit_roundoff(rhs.dtype)
        tolerance = rounding_count * unit * (1 + compute_max_norm(state.solution))
        return jnp.all(jnp.abs(state.residual) <= jnp.minimum(tolerance, 1e-3))

    def should_continue(state: _RefinementState) -> Array:
        return ~is_within(state, 4) & (state.stalled_rounds < _MAX_STALLED_ROUNDS)

    start = _RefinementState(jnp.zeros_like(rhs), rhs, jnp.full_like(scale, jnp.inf), jnp.int32(0))
    state = lax.while_loop(should_continue, correct, start)
    return jnp.where(is_within(state, 64 + rhs.size**0.5), scale * state.solution, jnp.nan)


def _apply_total(equation: _Equation, x: Array) -> Array:
    expected = equation.chain.compute_expected_values(x)[:, 0]
    return equation.rewards + equation.transient_mask * expected


def _solve_total(transpose: bool, equation: _Equation, _: Array, rhs: Array) -> Array:
    return solve_chain(equation.chain, equation.transient_mask, rhs, transpose)
