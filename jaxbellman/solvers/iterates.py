"""The iterates of the textbook methods, for study. `solve` returns a better estimate than these."""

from dataclasses import dataclass
from functools import partial
from typing import Literal, get_args

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jaxbellman._backend.arrays import get_unit_roundoff
from jaxbellman._backend.meshes import run_per_device
from jaxbellman._backend.tracing import is_traced
from jaxbellman.errors import ConvergenceError, ModelError
from jaxbellman.models.arguments import (
    Discount,
    Vector,
    check_count,
    check_discount,
    check_model,
    check_values,
)
from jaxbellman.models.base import MDP
from jaxbellman.models.validation import Checks
from jaxbellman.operators import bellman_expectation, bellman_optimality, greedy_policy
from jaxbellman.solvers.infinite import evaluate, solve

type TextbookMethod = Literal["value_iteration", "modified_policy_iteration", "policy_iteration"]
TEXTBOOK_METHODS: tuple[TextbookMethod, ...] = get_args(TextbookMethod.__value__)
EVALUATION_SWEEPS = 20


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class IterationRecord:
    """The result of `record_iterations`. Row k belongs to the values after k iterations.

    Attributes:
        values: (count + 1, S) iterates, beginning with the initial values.
        policies: (count + 1, S) actions that are greedy for each iterate.
        error_bounds: (count + 1,) bounds on max|values - V*|, rounding included.
    """

    values: Float[Array, "N S"]
    policies: Int[Array, "N S"]
    error_bounds: Float[Array, " N"]


def record_iterations(
    mdp: MDP,
    discount: Discount,
    method: TextbookMethod,
    count: int,
    *,
    initial_values: Vector | None = None,
    evaluation_sweeps: int = EVALUATION_SWEEPS,
) -> IterationRecord:
    """Run a textbook method for `count` iterations, with no acceleration, and keep every iterate.

    With π greedy for V, value iteration sets V to B*(V), modified policy iteration applies Bπ
    `evaluation_sweeps` times, and policy iteration sets V to the value of π.

    The bound is the textbook's max|B*(V) - V| / (1 - γ). That formula ignores rounding and needs
    γ < 1, so the bound is never below the distance to `solve`'s values plus their own bound.

    Args:
        mdp: a model of any form.
        discount: a number from 0 to 1, or (S,) of them.
        method: "value_iteration", "modified_policy_iteration" or "policy_iteration".
        count: the number of iterations, which is static under `jit`.
        initial_values: (S,) values to start from. The default is 0.
        evaluation_sweeps: the applications of Bπ per iteration of modified policy iteration.

    Returns:
        An `IterationRecord` with `count + 1` rows.

    Raises:
        ModelError: for invalid input.
        ConvergenceError: if an iterate is not finite, as when policy iteration at discount 1 meets
            a policy that never terminates. Under a trace, those rows have a bound of inf.

    Example:
        >>> record = jb.record_iterations(jb.problems.forest(), 0.9, "value_iteration", 1)
        >>> record.values.tolist()
        [[0.0, 0.0, 0.0], [0.0, 1.0, 4.0]]
    """
    mdp = check_model(mdp)
    checks = Checks(mdp.labels)
    if method not in TEXTBOOK_METHODS:
        raise ModelError(f"Unknown method {method!r}. Choose from {', '.join(TEXTBOOK_METHODS)}.")
    count, evaluation_sweeps = (
        check_count(count, "count"),
        check_count(evaluation_sweeps, "evaluation_sweeps"),
    )
    if not evaluation_sweeps:
        raise ModelError("evaluation_sweeps is 0. It must be at least 1.")
    discount = check_discount(checks, mdp, discount)
    if initial_values is None:
        initial_values = np.zeros(mdp.num_states)
    initial_values = check_values(checks, mdp, initial_values, "initial_values")
    reference = solve(mdp, discount, strict=False)
    arguments = discount, initial_values, reference.values, reference.error_bound
    record = compute_iterates(mdp.drop_labels(), *arguments, method, count, evaluation_sweeps)
    if not is_traced(record.values) and not (is_finite := np.isfinite(record.values).all(1)).all():
        raise ConvergenceError(
            f"Iterate {np.argmin(is_finite)} of {method} is not finite. At discount 1, pass "
            "initial_values whose greedy policy terminates."
        )
    return record


@partial(jax.jit, static_argnames=("method", "count", "evaluation_sweeps"))
@run_per_device
def compute_iterates(
    mdp: MDP,
    discount: Discount,
    initial_values: Vector,
    reference_values: Array,
    reference_bound: Array,
    method: TextbookMethod,
    count: int,
    evaluation_sweeps: int = EVALUATION_SWEEPS,
) -> IterationRecord:
    """`record_iterations` for checked arguments, given V* to within `reference_bound`."""
    chex.assert_shape([initial_values, reference_values], (mdp.num_states,))
    modulus = jnp.max(jnp.asarray(discount, mdp.dtype))

    def iterate(values: Array, _: None) -> tuple[Array, IterationRecord]:
        policy = greedy_policy(mdp, values, discount)
        next_values = backup = bellman_optimality(mdp, values, discount)
        if method == "policy_iteration":
            evaluation = evaluate(mdp, policy, discount, strict=False)
            next_values = jnp.where(evaluation.error_bound < jnp.inf, evaluation.values, jnp.nan)
        elif method == "modified_policy_iteration":
            next_values = lax.fori_loop(
                1,
                evaluation_sweeps,
                lambda _, values: bellman_expectation(mdp, policy, values, discount),
                backup,
            )
        residual_bound = jnp.where(modulus < 1, jnp.abs(backup - values).max() / (1 - modulus), 0)
        distance = jnp.abs(values - reference_values).max() + reference_bound
        bound = jnp.maximum(residual_bound, distance * (1 + 4 * get_unit_roundoff(mdp.dtype)))
        is_defined = ~jnp.isnan(backup).any() & ~jnp.isnan(reference_values).any()
        return next_values, IterationRecord(values, policy, jnp.where(is_defined, bound, jnp.inf))

    return lax.scan(iterate, jnp.asarray(initial_values, mdp.dtype), length=count + 1)[1]
