"""Derivatives of the solution of V = B(V), by the implicit function theorem."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxbellman.linalg.implicit import attach_implicit_derivative
from jaxbellman.linalg.solve import solve_linear
from jaxbellman.models.base import MDP
from jaxbellman.operators import compute_backup_at, compute_log_policy, linearise_backup
from jaxbellman.solvers.execution import Planner, map_members
from jaxbellman.solvers.linear import build_system
from jaxbellman.solvers.problem import cast_numbers
from jaxbellman.solvers.selection import SolvePlan
from jaxbellman.solvers.warm_starts.dense import build_shared_system


class _Equation(NamedTuple):
    mdp: MDP
    discount: Array
    temperature: Array | None
    policy: Array
    accuracy: Array
    is_stopped: Array | None


def attach_derivatives(
    planner: Planner,
    mdp: MDP,
    discount: ArrayLike,
    temperature: ArrayLike | None,
    values: Array,
    policy: Array,
    is_usable: Array,
    accuracy: ArrayLike = 0.0,
    is_stopped: Array | None = None,
) -> Array:
    """Return the solution with its derivatives, which are NaN where it is not usable.

    An unusable solution has the values 0. A stopped state is worth 0, whatever the parameters.
    """
    discount, temperature, accuracy = cast_numbers((discount, temperature, accuracy), mdp)
    discount = discount if is_stopped is None else jnp.where(is_stopped, 0, discount)
    equation = _Equation(mdp, discount, temperature, policy, accuracy, is_stopped)

    def solve(transpose: bool, equation: _Equation, values: Array, rhs: Array) -> Array:
        return planner.run(partial(_solve_batch, transpose), equation, values, rhs)

    values = jnp.where(is_usable, values, 0)
    return attach_implicit_derivative(_apply_equation, solve, equation, values, is_usable)


def _apply_equation(equation: _Equation, values: Array) -> Array:
    mdp, discount, temperature, policy, _, is_stopped = equation
    backup = compute_backup_at(mdp, values, discount, temperature, policy)
    return backup if is_stopped is None else jnp.where(is_stopped, 0, backup)


def _solve_batch(
    transpose: bool, plan: SolvePlan, equation: _Equation, values: Array, rhs: Array
) -> Array:
    """Solve each member's system, after sweeps that a batch of dense models shares."""
    if not plan.shares_products:
        return map_members(partial(_solve_member, transpose), plan, equation, values, rhs)
    mdp, discount, temperature, policy, accuracy, _ = equation
    if temperature is not None:
        policy = jnp.exp(compute_log_policy(mdp, values, discount, temperature))
    weights = mdp.compute_discount_weights(discount)
    system, is_usable = build_shared_system(plan, mdp, weights, policy, transpose)
    shared = solve_linear(system, jnp.where(is_usable, rhs, 0), accuracy, use_fallback=False)

    def solve_unless_solved(plan: SolvePlan, shared: Array, *arguments: Array) -> Array:
        solve = partial(_solve_member, transpose, plan)
        return lax.cond(jnp.isfinite(shared).all(), lambda *_: shared, solve, *arguments)

    shared = jnp.where(is_usable, shared, jnp.nan)
    return map_members(solve_unless_solved, plan, shared, equation, values, rhs)


def _solve_member(
    transpose: bool, plan: SolvePlan, equation: _Equation, values: Array, rhs: Array
) -> Array:
    mdp, discount, temperature, policy, accuracy, _ = equation
    chain = linearise_backup(mdp, values, discount, temperature, policy)
    system = build_system(plan, chain, mdp.compute_discount_weights(discount), transpose)
    return solve_linear(system, rhs, accuracy)
