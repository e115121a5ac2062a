"""The search for the values of an infinite-horizon problem: start, advance, and conclude.

A traced solve compiles the three together. An eager one calls `advance_search` in stretches.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxbellman._backend.arrays import compute_max_norm, select_tree
from jaxbellman.models.base import MDP
from jaxbellman.operators import aggregate_actions, compute_backup
from jaxbellman.solvers import certificate
from jaxbellman.solvers.loop import (
    Method,
    SolverState,
    create_state,
    is_running,
    restart_state,
    run_loop,
)
from jaxbellman.solvers.problem import Iterate, Problem
from jaxbellman.solvers.selection import WarmStart
from jaxbellman.solvers.status import Status, compute_status
from jaxbellman.solvers.warm_starts.dense import run_dense_sweeps
from jaxbellman.solvers.warm_starts.gauss_seidel import run_gauss_seidel
from jaxbellman.solvers.warm_starts.jacobi import run_jacobi

_BONUS_GROWTH = 16
# Initial values replace the sweeps from a goal if their residual is this fraction of that of 0.
_MAX_INITIAL_RESIDUAL = 0.25


class InitialValues(NamedTuple):
    """`is_given` is None if the values are known to be given, and else a traced flag."""

    values: ArrayLike
    is_given: ArrayLike | None = None


class Proof(NamedTuple):
    """A bound that follows the length of an episode, where 1 / (1 - γ) is infinite or too large.

    Solve 0 finds the values. Solve 1 has a bonus on each reward, and solve 2 has a larger one if
    rounding outweighs the first.

    Attributes:
        candidate: the result of solve 0.
        discounted: the iterate with the ordinary bound, which is kept if the proof does no better.
            It is None, as is `ignores_discounting`, if the plan proves bounds only at discount 1.
    """

    solve_index: Array
    candidate: Iterate
    bonus: Array
    discounted: Iterate | None = None
    ignores_discounting: Array | None = None


class SearchState(NamedTuple):
    solver: SolverState
    proof: Proof | None
    is_running: Array


class SearchResult(NamedTuple):
    """`scale` is what the default accuracy refers to, and `reason` the status if it is missed."""

    values: Array
    policy: Array
    error_bound: Array
    scale: Array
    reason: Array
    iterations: Array


def start_search(problem: Problem, method: Method, initial: InitialValues | None) -> SearchState:
    """Return the state after the plan's warm start."""
    mdp, warm_start = problem.mdp, problem.plan.warm_start
    values = jnp.zeros_like(problem.weights)
    if warm_start in (WarmStart.REWARDS, WarmStart.GAUSS_SEIDEL, WarmStart.JACOBI):
        values = jnp.max(mdp.rewards, axis=1)
    values = _select_start(initial, mdp, lambda given: given, values)
    if warm_start in (WarmStart.GAUSS_SEIDEL, WarmStart.JACOBI):
        values = _sweep_from_goal(problem, initial, values)
    state = create_state(problem, method, values)
    if warm_start in (WarmStart.DENSE_SWEEPS, WarmStart.SHORTLIST):
        compute_q_values = partial(mdp.compute_q_values, discount=problem.discount)
        q_values = _select_start(initial, mdp, compute_q_values, mdp.rewards)
        state = run_dense_sweeps(problem, state, q_values)
    return SearchState(state, None, is_running(problem, state) | problem.is_undiscounted)


def _select_start(
    initial: InitialValues | None, mdp: MDP, compute: Callable[[Array], Array], default: Array
) -> Array:
    """Return `compute(initial values)` if they are given, and else `default`."""
    if initial is None:
        return default
    given = jnp.asarray(initial.values).astype(mdp.dtype)
    if initial.is_given is None:
        return compute(given)
    return lax.cond(initial.is_given, compute, lambda _: default, given)


def _sweep_from_goal(problem: Problem, initial: InitialValues | None, values: Array) -> Array:
    mdp, plan = problem.mdp, problem.plan
    sweep = run_gauss_seidel if plan.warm_start is WarmStart.GAUSS_SEIDEL else run_jacobi
    if initial is None and plan.structure.graph:
        return sweep(problem)

    def is_poor(given: Array) -> Array:
        backup = compute_backup(mdp, given, problem.discount, problem.temperature)[0]
        rewards = aggregate_actions(mdp, mdp.rewards, problem.temperature)[0]
        return jnp.sum(jnp.abs(backup - given) - _MAX_INITIAL_RESIDUAL * jnp.abs(rewards)) > 0

    has_goal = mdp.graph.reaching_count > 0  # type: ignore[attr-defined]
    should_sweep = has_goal & _select_start(initial, mdp, is_poor, jnp.array(True))
    return lax.cond(should_sweep, sweep, lambda _: values, problem)


def advance_search(
    problem: Problem, method: Method, search: SearchState, pause_at: Array | None = None
) -> SearchState:
    """Iterate until the search ends, needs the full plan, or has made `pause_at` iterations."""

    def is_unpaused(state: SolverState) -> ArrayLike:
        return True if pause_at is None else state.iterations < pause_at

    if not problem.plan.has_proof:
        state = run_loop(problem, method, search.solver, should_continue=is_unpaused)
        return SearchState(state, None, is_running(problem, state))

    def run_solve(search: SearchState) -> SearchState:
        assert search.proof is not None
        proof = search.proof
        posed = problem
        if proof.ignores_discounting is not None:
            posed = problem._replace(ignores_discounting=proof.ignores_discounting)

        def is_unproven(state: SolverState) -> Array:
            is_proven = certificate.is_valid_supersolution(
                proof.candidate, state.iterate, proof.bonus
            )
            return (proof.solve_index == 0) | state.needs_backup | ~is_proven

        state = run_loop(
            posed, method, search.solver, proof.bonus, lambda x: is_unproven(x) & is_unpaused(x)
        )
        continues = is_running(posed, state) & is_unproven(state)
        may_restart = ~continues & is_unproven(state) & (state.iterations < problem.max_iterations)
        proof, restarts = _select_next_solve(posed, proof, state, may_restart)
        return SearchState(restart_state(state, restarts), proof, continues | restarts)

    if search.proof is None:
        iterate, zero = search.solver.iterate, jnp.zeros_like(problem.tol)
        proof = Proof(jnp.int32(0), iterate, zero)
        if problem.plan.has_compensated_backup:
            proof = proof._replace(discounted=iterate, ignores_discounting=jnp.array(False))
        search = SearchState(search.solver, proof, jnp.array(True))
    return lax.while_loop(lambda x: x.is_running & is_unpaused(x.solver), run_solve, search)


def _select_next_solve(
    problem: Problem, proof: Proof, state: SolverState, may_restart: Array
) -> tuple[Proof, Array]:
    """Return the proof after a solve has stopped, and whether another solve follows."""
    index, iterate = proof.solve_index, state.iterate
    advances = may_restart & problem.is_undiscounted
    advances &= (index == 0) | ((index == 1) & state.finished)
    candidate = select_tree(index == 0, iterate, proof.candidate)
    bonus = jnp.where(index == 0, certificate.compute_bonus(candidate), _BONUS_GROWTH * proof.bonus)
    proof = proof._replace(
        solve_index=index + advances.astype(jnp.int32),
        candidate=candidate,
        bonus=jnp.where(advances, bonus, proof.bonus),
    )
    if proof.ignores_discounting is None:
        return proof, advances
    values, bound = certificate.compute_error_bound(problem, iterate)
    scale = compute_max_norm(values) + iterate.reward_scale
    status = compute_status(scale, bound, Status.LOW_PRECISION, problem.tol, strict=True)[0]
    switches = may_restart & ~problem.is_undiscounted & state.finished
    switches &= (status == Status.LOW_PRECISION.value) & jnp.any(problem.mdp.terminal)
    proof = proof._replace(
        discounted=select_tree(proof.ignores_discounting, proof.discounted, iterate),
        ignores_discounting=proof.ignores_discounting | switches,
    )
    return proof, switches | advances


def conclude_search(problem: Problem, search: SearchState, strict: bool) -> SearchResult:
    """Return the values of the last iterate, with their error bound."""
    state, proof = search.solver, search.proof
    iterate = state.iterate if proof is None or proof.discounted is None else proof.discounted
    values, bound = certificate.compute_error_bound(problem, iterate)
    reason = jnp.int32(Status.LOW_PRECISION)
    if proof is not None:
        proven = certificate.compute_undiscounted_error_bound(
            proof.candidate, state.iterate, proof.bonus
        )
        is_better = problem.is_undiscounted
        if proof.ignores_discounting is not None:
            is_better |= proof.ignores_discounting & (proven[1] < bound)
        values, bound = select_tree(is_better, proven, (values, bound))
        iterate = select_tree(is_better, proof.candidate, iterate)
        is_unproven = problem.is_undiscounted & ~jnp.isfinite(bound)
        reason = jnp.where(is_unproven, Status.NEEDS_GRAPH_ANALYSIS.value, reason)
    if not strict:
        clipped = certificate.clip_to_reward_range(problem, values, bound)
        values, bound = select_tree(state.finished, (values, bound), clipped)
    is_unfinished = ~state.finished | ~jnp.isfinite(bound)
    is_at_limit = is_unfinished & (state.iterations >= problem.max_iterations)
    reason = jnp.where(is_at_limit, Status.ITERATION_LIMIT.value, reason)
    scale = compute_max_norm(values) + iterate.reward_scale
    return SearchResult(values, iterate.actions, bound, scale, reason, state.iterations)
