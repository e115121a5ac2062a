"""The built-in methods. For a hard maximum, Newton's method is policy iteration."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxbellman._backend.arrays import get_unit_roundoff
from jaxbellman.linalg.solve import LinearSystem, run_sweeps, solve_inexact
from jaxbellman.operators import linearise_backup
from jaxbellman.solvers.linear import build_system
from jaxbellman.solvers.loop import Method, SolverState, Update, compute_value_iteration_update
from jaxbellman.solvers.problem import Problem

_MAX_FORCING = 0.1
_MAX_SETBACK = 8
_MAX_USEFUL_REDUCTION = 0.01
_MAX_UNDAMPED_COMPLEMENT = 2.0**-15
_INITIAL_DAMPING = 2.0**-7
_MIN_DAMPING = 2.0**-12
_MAX_DAMPING = 2.0**-4


def _build_greedy_system(problem: Problem, state: SolverState, weights: Array) -> LinearSystem:
    remainder, actions = state.iterate.remainder, state.iterate.actions
    chain = linearise_backup(problem.mdp, remainder, problem.discount, problem.temperature, actions)
    return build_system(problem.plan, chain, weights)


@dataclass(frozen=True)
class ValueIteration:
    """V <- B(V)."""

    def init(self, problem: Problem) -> None:
        return None

    def step(self, problem: Problem, state: SolverState) -> Update:
        return compute_value_iteration_update(state)


@dataclass(frozen=True)
class ModifiedPolicyIteration:
    """Sweeps of the greedy policy from the lower bound, from which convergence is monotone."""

    sweep_count: int = 20

    def init(self, problem: Problem) -> None:
        return None

    def step(self, problem: Problem, state: SolverState) -> Update:
        iterate = state.iterate
        shift = jnp.where(problem.is_undiscounted | state.is_local, iterate.shift, iterate.low)
        residual = iterate.residual - (1 - problem.weights) * shift
        system = _build_greedy_system(problem, state, problem.weights)
        return Update(run_sweeps(system, residual, residual, self.sweep_count), shift)


class Newton(NamedTuple):
    """Evaluates the greedy policy: as far as rounding allows, or as the next backup can use.

    Its state is a damping of the weights. At a long horizon, a poor policy makes the linear system
    nearly singular: Krylov steps fail, and the values get a span that takes many steps to remove.
    So the horizon of the evaluations starts short and grows, and a failure shortens it again.
    """

    is_exact: bool = False

    def init(self, problem: Problem) -> Array:
        is_long = 1 - problem.contraction_modulus < _MAX_UNDAMPED_COMPLEMENT
        has_krylov = any(stage.max_steps for stage in problem.plan.stages)
        is_damped = is_long & ~problem.is_undiscounted & (has_krylov and not self.is_exact)
        return jnp.where(is_damped, _INITIAL_DAMPING, jnp.zeros_like(problem.tol))

    def step(self, problem: Problem, state: SolverState) -> Update:
        iterate, damping = state.iterate, state.method_state
        reduction = 0 if self.is_exact else _compute_forcing_term(problem, state)
        reduction = jnp.maximum(reduction, 16 * get_unit_roundoff(damping.dtype)).astype(
            damping.dtype
        )
        weights = problem.damped_weights * (1 - damping)
        # A constant costs nothing to solve for: first what the bounds prove, then the mean.
        has_constant_mode = problem.has_uniform_weights & ~problem.is_undiscounted
        shift = jnp.where(has_constant_mode, jnp.clip(0, iterate.low, iterate.high), 0)
        rhs = iterate.residual - (1 - problem.weights) * shift
        # Local residuals belong to a few states. Their mean, times the horizon, would swamp them.
        mean = jnp.where(has_constant_mode & ~state.is_local, jnp.mean(rhs), 0)
        shift, rhs = shift + mean / (1 - weights[0]), rhs - mean
        system = _build_greedy_system(problem, state, weights)
        increment, achieved = solve_inexact(system, rhs, reduction, deflate=~state.is_local)
        bounded = jnp.clip(increment, iterate.low - shift, iterate.high - shift)
        increment = jnp.where(problem.is_undiscounted, increment, bounded)

        if not system.stages:
            needs_stages = ~(achieved <= jnp.maximum(reduction, jnp.sqrt(reduction) / 4))
            return Update(increment, shift, damping, needs_full_plan=needs_stages)
        # The error is the residual times the horizon, which may mislead the next improvement.
        useful = jnp.where(state.policy_stable, 1, 1 - jnp.max(weights))
        useful = jnp.minimum(useful, _MAX_USEFUL_REDUCTION)
        has_failed = ~(achieved <= jnp.maximum(2 * reduction, useful))
        raised = jnp.clip(8 * damping, _MIN_DAMPING, _MAX_DAMPING)
        is_fast = state.policy_stable | (8 * iterate.half_span < state.previous_half_span)
        is_fast &= jnp.isfinite(state.previous_half_span)
        lowered = damping / jnp.where(is_fast, 64, 2).astype(damping.dtype)
        return Update(increment, shift, jnp.where(has_failed, raised, lowered))


def _compute_forcing_term(problem: Problem, state: SolverState) -> Array:
    """Return that of Eisenstat and Walker (1996), or what `tol` needs once a policy is stable."""
    half_span = state.iterate.half_span
    forcing = jnp.minimum(_MAX_FORCING, (half_span / state.previous_half_span) ** 2)
    forcing = jnp.where(jnp.isfinite(state.previous_half_span), forcing, _MAX_FORCING)
    # Loose solves can cycle among poor policies, which shows as a half span far above its best.
    forcing *= jnp.minimum(1, _MAX_SETBACK * state.best_half_span / half_span)
    if problem.temperature is None:
        forcing = jnp.where(state.policy_stable, 0, forcing)
    tol = jnp.where(problem.is_undiscounted | state.is_local, 0, problem.tol)
    needed = 0.1 * jnp.maximum(tol, state.iterate.resolution) / half_span
    return jnp.maximum(forcing, jnp.minimum(needed, _MAX_FORCING))


METHODS: dict[str | None, Method] = {
    None: Newton(),
    "value_iteration": ValueIteration(),
    "policy_iteration": Newton(is_exact=True),
    "modified_policy_iteration": ModifiedPolicyIteration(),
}
