"""`solve` and `evaluate`: the total reward over an unlimited horizon, discounted or not."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Float, Int

from jaxbellman._backend.meshes import run_per_device
from jaxbellman._backend.platform import Platform
from jaxbellman._backend.tracing import evaluate_if_concrete, get_concrete_values, is_eager
from jaxbellman.errors import ModelError
from jaxbellman.models.arguments import (
    Discount,
    PolicyLike,
    Vector,
    check_discount,
    check_max_iterations,
    check_model,
    check_nonnegative,
    check_policy,
    check_values,
)
from jaxbellman.models.base import MDP
from jaxbellman.models.rounding import Rounding
from jaxbellman.models.validation import Checks
from jaxbellman.operators import Temperature
from jaxbellman.solvers.discounted import Request, solve_compiled
from jaxbellman.solvers.execution import Planner
from jaxbellman.solvers.loop import Method
from jaxbellman.solvers.methods import METHODS
from jaxbellman.solvers.problem import MAX_ITERATIONS, NO_TOLERANCE, Options
from jaxbellman.solvers.result import Solution
from jaxbellman.solvers.selection import SolvePlan, Tuning
from jaxbellman.solvers.status import raise_on_failure
from jaxbellman.solvers.total.solve import solve_undiscounted


def solve(
    mdp: MDP,
    discount: Discount,
    *,
    temperature: Temperature | None = None,
    method: str | Method | None = None,
    tol: Float[ArrayLike, ""] | None = None,
    max_iterations: Int[ArrayLike, ""] | None = None,
    initial_values: Vector | None = None,
    strict: bool = True,
    tuning: Tuning | None = None,
) -> Solution:
    """Solve the Bellman optimality equation, with a bound on the error.

    Args:
        mdp: a model of any form.
        discount: from 0 to 1, as a scalar or (S,). At 1 the values are total rewards, and a model
            that is not traced may have cycles of zero reward.
        temperature: replaces the maximum by a log-sum-exp. 0 is the hard problem.
        method: "value_iteration", "policy_iteration", "modified_policy_iteration", or an instance
            of `Method`. The default is faster than those three.
        tol: the largest error allowed in the values. Without it the solver goes as far as the
            dtype allows, and must reach a relative error of 1e-8 in float64 or 1e-3 in float32.
        max_iterations: a limit on the number of backups.
        initial_values: (S,) values to start from, such as the solution of a similar problem.
        strict: if false, a solve that misses its accuracy returns its last iterate and bound.
        tuning: replaces the thresholds by which the plan is selected. See `explain_solve`.

    Returns:
        A `Solution` with (S,) differentiable `values`, an (S,) `policy` and an `error_bound`.

    Raises:
        ModelError: for invalid input or an infinite value.
        ConvergenceError: if the accuracy is not reached. Under `jit` or `vmap` nothing is raised:
            the failed member has NaN values and gradients, and a `status` that says why.

    Example:
        >>> solution = jb.solve(jb.problems.forest(), 0.9)
        >>> round(float(solution.values[0]), 3), solution.action_of(0)
        (26.244, 'wait')
    """
    mdp = check_model(mdp)
    arguments = Arguments(temperature, method, tol, max_iterations, initial_values, strict, tuning)
    checks = Checks(mdp.labels)
    return solve_request(checks, check_request(checks, mdp, discount, arguments))


def evaluate(
    mdp: MDP,
    policy: PolicyLike,
    discount: Discount,
    *,
    temperature: Temperature | None = None,
    method: str | Method | None = None,
    tol: Float[ArrayLike, ""] | None = None,
    max_iterations: Int[ArrayLike, ""] | None = None,
    initial_values: Vector | None = None,
    strict: bool = True,
    tuning: Tuning | None = None,
) -> Solution:
    """Solve the Bellman expectation equation of a policy, with a bound on the error.

    Args:
        policy: (S,) actions or action labels, (S, A) probabilities, or a solution.
        temperature: each step also earns this times the entropy of the policy.
        mdp, discount, method, tol, max_iterations, initial_values, strict, tuning: as for `solve`.

    Returns:
        A `Solution` with the policy's (S,) `values`, which are differentiable in (S, A)
        probabilities too. It raises as `solve` does.

    Example:
        >>> always_cut = jb.evaluate(jb.problems.forest(), ["cut", "cut", "cut"], 0.9)
        >>> round(float(always_cut.values[2]), 3)
        2.0
    """
    mdp = check_model(mdp)
    checks = Checks(mdp.labels)
    checked = check_policy(checks, mdp, policy)
    entropy_weight = check_nonnegative(checks, temperature, "temperature")
    with evaluate_if_concrete(mdp, checked, entropy_weight):
        chain = _restrict_model(mdp.drop_labels(), checked, entropy_weight)
    arguments = Arguments(None, method, tol, max_iterations, initial_values, strict, tuning)
    solution = solve_request(checks, check_request(checks, chain, discount, arguments))
    return _attach_policy(solution, checked, entropy_weight)


def explain_solve(
    mdp: MDP,
    discount: Discount,
    *,
    batch_size: int = 1,
    platform: Platform | str | None = None,
    **options: object,
) -> SolvePlan:
    """Return the plan that `solve` selects for these arguments, without solving.

    Args:
        mdp, discount, **options: the arguments of `solve`.
        batch_size: the number of members, if the solve is under `jax.vmap`.
        platform: "cpu" or "accelerator". The default is that of JAX's default device.

    Returns:
        A `SolvePlan`, which prints as its stages and the reason for each.

    Example:
        >>> plan = jb.explain_solve(jb.problems.forest(), 0.9, platform="cpu")
        >>> plan.is_single_kernel
        True
    """
    mdp = check_model(mdp)
    planner = check_request(Checks(mdp.labels), mdp, discount, Arguments(**options)).planner  # type: ignore[arg-type]
    if is_eager() and batch_size == 1:
        planner = planner.replace_facts(attempt=0)
    return planner.select(None if platform is None else Platform(platform), batch_size)


class Arguments(NamedTuple):
    """The unchecked options of `solve`."""

    temperature: Temperature | None = None
    method: str | Method | None = None
    tol: Float[ArrayLike, ""] | None = None
    max_iterations: Int[ArrayLike, ""] | None = None
    initial_values: Vector | None = None
    strict: bool = True
    tuning: Tuning | None = None


def check_request(checks: Checks, mdp: MDP, discount: Discount, arguments: Arguments) -> Request:
    """Check the arguments for a validated model, and describe the problem to the planner."""
    method, method_name = _check_method(arguments.method)
    if not isinstance(arguments.tuning, Tuning | None):
        raise ModelError(f"tuning must be a jb.Tuning, not {type(arguments.tuning).__name__}.")
    initial_values = arguments.initial_values
    if initial_values is not None:
        initial_values = check_values(checks, mdp, initial_values, "initial_values")
    tol = check_nonnegative(checks, arguments.tol, "tol")
    max_iterations = check_max_iterations(arguments.max_iterations)
    options = Options(
        check_discount(checks, mdp, discount),
        check_nonnegative(checks, arguments.temperature, "temperature"),
        NO_TOLERANCE if tol is None else tol,
        MAX_ITERATIONS if max_iterations is None else max_iterations,
        None if checks.valid is True else checks.valid,
    )
    is_eager_call = is_eager()
    planner = Planner.from_model(
        mdp,
        arguments.tuning,
        is_soft=options.temperature is not None,
        may_be_undiscounted=_may_be_undiscounted(options.discount, mdp),
        may_terminate=is_eager_call or _may_terminate(mdp),
        has_tolerance=tol is not None and not is_eager_call,
        method_name=method_name,
    )
    return Request(planner, method, arguments.strict, mdp.drop_labels(), options, initial_values)


def solve_request(checks: Checks, request: Request) -> Solution:
    """Solve by the graph where that is needed and possible, and else by the compiled search."""
    solution = None
    if request.planner.structure.may_be_undiscounted:
        solution = solve_undiscounted(checks.labels, request)
    solution = solution or solve_compiled(request)
    raise_on_failure(solution, request.strict)
    return replace(solution, labels=checks.labels) if checks.labels else solution


def _may_be_undiscounted(discount: ArrayLike, mdp: MDP) -> bool:
    """A discount just below 1 may round to 1 in the model's dtype."""
    if not isinstance(discount, float):
        if (concrete := get_concrete_values(discount)) is None:
            return True
        discount = float(np.max(np.asarray(concrete)))
    return discount > 1 - 1e-7 and bool(mdp.dtype.type(discount) >= 1)


def _may_terminate(mdp: MDP) -> bool:
    mask = get_concrete_values(mdp.nonterminal_mask)
    return mask is None or not np.asarray(mask).all()


def _check_method(method: str | Method | None) -> tuple[Method, str | None]:
    if method is None or (isinstance(method, str) and method in METHODS):
        return METHODS[method], method
    if not isinstance(method, Method) or isinstance(method, type):
        names = ", ".join(repr(name) for name in METHODS if name)
        raise ModelError(
            f"Unknown method {method!r}. Omit it, choose from {names}, or pass an object with "
            "`init` and `step`."
        )
    if type(method).__hash__ is None:
        raise ModelError(f"The method {method!r} must be hashable, as a frozen dataclass is.")
    return method, "custom"


@jax.jit
@run_per_device
def _restrict_model(mdp: MDP, policy: Array, temperature: Array | None) -> MDP:
    """Return the one-action model of a policy, with its entropy added to the rewards."""
    chain = mdp.restrict(policy)
    if policy.ndim == 1 or temperature is None:
        return chain
    temperature = temperature.astype(mdp.dtype)
    bonus = -temperature * jnp.sum(policy * jnp.log(jnp.where(policy > 0, policy, 1)), axis=1)
    rounding = chain.rounding + Rounding(cancelled=2 * jnp.max(bonus) + temperature)
    return chain.add_state_rewards(bonus)._replace(rounding=rounding)


def _attach_policy(
    solution: Solution, policy: ArrayLike, temperature: ArrayLike | None
) -> Solution:
    """Replace the one action of the restricted model by the policy that was evaluated."""
    actions, probabilities = _mask_failed_policy(solution.policy, policy)
    temperature = None if temperature is None else jnp.asarray(temperature, solution.values.dtype)
    return replace(solution, policy=actions, probabilities=probabilities, temperature=temperature)


@jax.jit
def _mask_failed_policy(chain_policy: Array, policy: Array) -> tuple[Array, Array | None]:
    has_failed = chain_policy < 0
    if policy.ndim == 1:
        return jnp.where(has_failed, -1, policy), None
    actions = jnp.where(has_failed, -1, jnp.argmax(policy, axis=1).astype(jnp.int32))
    return actions, jnp.where(has_failed[:, None], jnp.nan, policy)
