"""`solve_average`: the long-run average reward per step."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import ArrayLike, Bool, Float, Int

from jaxbellman._backend.arrays import compute_max_norm, get_default_accuracy, get_unit_roundoff
from jaxbellman._backend.meshes import run_per_device
from jaxbellman._backend.tracing import evaluate_if_concrete, get_concrete_values, is_traced
from jaxbellman.models.arguments import check_max_iterations, check_model, check_nonnegative
from jaxbellman.models.base import MDP
from jaxbellman.models.table import TransitionTable
from jaxbellman.models.validation import Checks
from jaxbellman.solvers.average.poisson import Anchor, compute_variations
from jaxbellman.solvers.average.relative import IterationLimits, find_relative_values
from jaxbellman.solvers.execution import Planner
from jaxbellman.solvers.result import AverageSolution
from jaxbellman.solvers.status import Status, compute_status, raise_on_failure
lazy from jaxbellman.graph.components import find_recurrent_classes
lazy from jaxbellman.solvers.average.multichain import solve_multichain

_MAX_ITERATIONS = 100_000

type Tolerance = Float[ArrayLike, ""] | None


class _Candidate(NamedTuple):
    """A result before its status is decided. `reason` is the status if the bound is too large."""

    anchor: Anchor
    policy: Int[ArrayLike, " S"]
    error_bound: Float[ArrayLike, ""]
    reason: Int[ArrayLike, ""]
    iterations: Int[ArrayLike, ""]


class _Outcome(NamedTuple):
    """A solution, whether it may be returned, the candidate behind it, and its policy's rewards."""

    solution: AverageSolution
    usable: Bool[Array, ""]
    candidate: _Candidate
    rewards: Float[Array, " S"]


def solve_average(
    mdp: MDP,
    *,
    tol: Tolerance = None,
    max_iterations: Int[ArrayLike, ""] | None = None,
    strict: bool = True,
) -> AverageSolution:
    """Maximise the long-run average reward per step (the gain), with a bound on its error.

    The model may be periodic, and the gain may differ between states. A terminal state has a gain
    of 0, and its value as its bias.

    Args:
        mdp: a model of any form. If it is traced by `jit` or `vmap` and the gain differs between
            states, the status is `NEEDS_GRAPH_ANALYSIS`.
        tol: the largest error allowed in the gain. Without it the solver goes as far as the dtype
            allows, and must reach 1e-8 in float64, or 1e-3 in float32, of the policy's largest
            reward.
        max_iterations: a limit on the number of backups.
        strict: if false, a solve that misses its accuracy returns its last iterate and bound.

    Returns:
        An `AverageSolution` with (S,) `gain`, `bias` and `policy`, and an `error_bound` on the
        gain. The gain and the bias are differentiable.

    Raises:
        ModelError: for invalid input.
        ConvergenceError: if the accuracy is not reached. Under `jit` or `vmap` nothing is raised:
            the failed member has NaN values and gradients, and a `status` that says why.

    Example:
        >>> solution = jb.solve_average(jb.problems.forest())
        >>> round(float(solution.gain[0]), 2), solution.action_of(2)
        (3.24, 'wait')
    """
    mdp = check_model(mdp)
    checks, unlabelled = Checks(mdp.labels), mdp.drop_labels()
    tol, limit = check_nonnegative(checks, tol, "tol"), check_max_iterations(max_iterations)
    limit = _MAX_ITERATIONS if limit is None else limit
    arguments = unlabelled, tol, limit, checks.valid
    planner = Planner.from_model(unlabelled)
    if (concrete := get_concrete_values(arguments)) is None or not concrete[-1]:
        operands = unlabelled, tol, IterationLimits(limit, limit), checks.valid
        outcome, _ = _solve_compiled(planner, strict, *lax.stop_gradient(operands))
    else:
        with evaluate_if_concrete(), np.errstate(all="ignore"):
            outcome = _solve_concrete(planner, strict, is_traced(unlabelled), *concrete[:3])
    if is_traced(unlabelled):
        solution = _attach_derivatives(unlabelled, outcome)
    else:
        solution = _stage_solution(outcome.solution)
    raise_on_failure(solution, strict)
    return replace(solution, labels=mdp.labels) if mdp.labels else solution


@partial(jax.jit, static_argnums=(0, 1))
@run_per_device
def _solve_compiled(
    planner: Planner, strict: bool, mdp: MDP, tol: Tolerance, limits: IterationLimits, valid: Array
) -> tuple[_Outcome, Bool[Array, ""]]:
    """The outcome, and whether one constant centred the bias, as it does for a single class."""
    valid &= mdp.is_valid
    target = jnp.asarray(0 if tol is None else tol, mdp.dtype)
    limit = jnp.where(valid, jnp.int32(limits.total), 0)
    limits = IterationLimits(limit, jnp.int32(limits.stalled))
    best, second = find_relative_values(planner, mdp, target, limits)
    has_terminal = jnp.any(mdp.terminal)
    bias = best.values - jnp.where(has_terminal, 0, second.gain)
    anchor = Anchor(jnp.full_like(bias, best.gain), bias, second.values)
    at_rounding = best.half_span <= jnp.minimum(best.rounding_error_bound, best.best_half_span)
    reason = jnp.where(at_rounding, Status.LOW_PRECISION.value, Status.NEEDS_GRAPH_ANALYSIS.value)
    reason = jnp.where(best.iterations >= limit, Status.ITERATION_LIMIT.value, reason)
    candidate = _Candidate(
        anchor, best.actions, best.half_span + best.rounding_error_bound, reason, best.iterations
    )
    is_centred = ~has_terminal & (
        second.half_span <= jnp.maximum(target, 2 * second.rounding_error_bound)
    )
    return _build_outcome(strict, mdp, tol, valid, candidate), is_centred


@partial(jax.jit, static_argnums=0)
@run_per_device
def _build_outcome(
    strict: bool, mdp: MDP, tol: Tolerance, valid: Array, candidate: _Candidate
) -> _Outcome:
    anchor, policy, bound, reason, iterations = jax.tree.map(jnp.asarray, candidate)
    rewards = mdp.compute_policy_values(jnp.zeros_like(mdp.nonterminal_mask), 0, policy)
    is_finite = jnp.isfinite(anchor.gain + anchor.bias).all()
    scale = jnp.where(is_finite, compute_max_norm(rewards) + mdp.rounding.cancelled, jnp.inf)
    bound += 2 * get_unit_roundoff(mdp.dtype) * (bound + compute_max_norm(anchor.gain))
    status, usable = compute_status(scale, bound, reason, tol, strict, valid)
    solution = AverageSolution(
        jnp.where(usable, anchor.gain, jnp.nan),
        jnp.where(usable, anchor.bias, jnp.nan),
        jnp.where(usable, policy, -1),
        jnp.where(valid & ~jnp.isnan(bound), bound, jnp.inf),
        status,
        iterations,
    )
    return _Outcome(solution, usable, candidate, rewards)


def _solve_concrete(
    planner: Planner,
    strict: bool,
    needs_derivatives: bool,
    mdp: MDP,
    tol: Tolerance,
    max_iterations: int,
) -> _Outcome:
    """Try the compiled solver, and continue on the host unless its result is complete."""
    limit = int(max_iterations)
    plan = planner.select()
    limits = IterationLimits(limit, limit)
    if plan.has_cheap_table:
        total = min(limit, plan.tuning.average_trial_iterations)
        limits = IterationLimits(total, plan.tuning.trial_iterations)
    outcome, is_centred = _solve_compiled(planner, strict, mdp, tol, limits, True)
    status, spent = int(outcome.solution.status), int(outcome.solution.iterations)
    if status == Status.INVALID_INPUT or (status == Status.ITERATION_LIMIT and spent >= limit):
        return outcome

    def compute_target(gain: np.ndarray, rewards: np.ndarray) -> float:
        # The median, since one large penalty at a rare state must not set the accuracy.
        magnitudes = np.sort(abs(rewards[rewards != 0]))
        typical = magnitudes[(magnitudes.size - 1) // 2] if magnitudes.size else 0.0
        scale = max(abs(gain).max(), typical)
        return (
            get_default_accuracy(mdp.dtype) * scale / 2
            if tol is None
            else np.asarray(tol).item() / 2
        )

    gain, bound = np.asarray(outcome.solution.gain), float(outcome.solution.error_bound)
    if status == Status.CONVERGED and (
        tol is not None or bound <= 2 * compute_target(gain, np.asarray(outcome.rewards))
    ):
        if is_centred and not needs_derivatives:
            return outcome
        chain = TransitionTable.from_model(_restrict_model(mdp, outcome.solution.policy))
        classes = find_recurrent_classes(chain)
        if np.unique(classes[classes >= 0]).size + chain.exit_probabilities.any() == 1:
            return outcome

    table, actions = TransitionTable.from_model(mdp), np.asarray(outcome.candidate.policy)
    policy = table.argmax_by_state(1.0 * (table.actions == actions[table.states]))
    result = solve_multichain(table, policy, compute_target, limit - spent)
    gain, bias, second_order = (array.astype(mdp.dtype) for array in result.evaluation[:3])
    # Subnormal numbers become 0 in XLA.
    bound = result.error_bound + (np.finfo(mdp.dtype).tiny if result.error_bound else 0)
    candidate = _Candidate(
        Anchor(gain, bias, second_order, result.evaluation.classes.astype(np.int32)),
        table.actions[result.policy],
        np.asarray(bound, mdp.dtype),
        np.int32(Status.LOW_PRECISION if result.finished else Status.ITERATION_LIMIT),
        np.int32(spent + result.iterations),
    )
    return _build_outcome(strict, mdp, tol, True, candidate)


@jax.jit
def _restrict_model(mdp: MDP, policy: Int[Array, " S"]) -> MDP:
    return mdp.restrict(jnp.maximum(policy, 0))


@jax.jit
def _stage_solution(solution: AverageSolution) -> AverageSolution:
    """Inside a caller's `jit` the status becomes a tracer, so that a failure does not raise."""
    return solution


@jax.jit
@run_per_device
def _attach_derivatives(mdp: MDP, outcome: _Outcome) -> AverageSolution:
    solution, usable = outcome.solution, outcome.usable
    anchor = jax.tree.map(lambda array: jnp.where(usable, array, 0), outcome.candidate.anchor)
    gain, bias = compute_variations(_restrict_model(mdp, solution.policy), anchor, usable)
    return replace(solution, gain=solution.gain + gain, bias=solution.bias + bias)
