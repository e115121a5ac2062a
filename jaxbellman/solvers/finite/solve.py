"""`solve_finite`: the optimal total reward over a given number of periods."""

from dataclasses import replace

from jaxtyping import ArrayLike, Float

from jaxbellman._backend.memory import check_memory
from jaxbellman._backend.tracing import is_traced
from jaxbellman.errors import ModelError
from jaxbellman.models.arguments import (
    Discount,
    Vector,
    check_count,
    check_discount,
    check_nonnegative,
    check_values,
)
from jaxbellman.models.validation import Checks
from jaxbellman.solvers.finite.induction import (
    InductionOptions,
    run_compiled_induction,
    run_induction,
)
from jaxbellman.solvers.finite.periods import ModelsLike, check_periods, raise_for_invalid_period
from jaxbellman.solvers.result import FiniteSolution
from jaxbellman.solvers.status import Status, raise_on_failure


def solve_finite(
    mdp: ModelsLike,
    horizon: int,
    discount: Discount = 1.0,
    *,
    terminal_values: Vector | None = None,
    temperature: Float[ArrayLike, ""] | None = None,
    tol: Float[ArrayLike, ""] | None = None,
    strict: bool = True,
) -> FiniteSolution:
    """Solve a problem of H periods by backward induction, with a bound on the error.

    Args:
        mdp: one model for all periods, or one for each. Those may be stacked along a leading axis,
            as `jax.vmap(build)` gives them, or come from a `jax.tree_util.Partial` of the period.
            Both run as one compiled loop. They may also come from a list or a plain function of
            the period, and then differ in form and actions; `jit` compiles each of these periods.
        horizon: H, which may be 0.
        discount: a scalar or (S,) discount from 0 to 1.
        terminal_values: (S,) values after the last period, by default 0. A terminal state of the
            model has its own value in every period before that.
        temperature: replaces the maximum by a log-sum-exp. 0 is the hard problem.
        tol: the largest error allowed. The default is 1e-8 in float64 and 1e-3 in float32, times
            the largest value or reward collected.
        strict: if false, values whose error bound exceeds `tol` are still returned.

    Returns:
        (H + 1, S) `values`, an (H, S) `policy` and, at a temperature, (H, S, A) `probabilities`.

    Raises:
        ModelError: for invalid input, or values that overflow.
        ConvergenceError: if rounding exceeds `tol`. Under `jit` or `vmap` nothing is raised: the
            failed member has NaN values, and its `status` gives the reason.

    Example:
        >>> plan = jb.solve_finite(jb.problems.forest(), 10, terminal_values=[0, 1, 2])
        >>> plan.action_of(1, period=9)
        'wait'
    """
    horizon = check_count(horizon, "horizon")
    first, periods = check_periods(mdp, horizon)
    if periods.count not in (None, horizon):
        raise ModelError(
            f"There are {periods.count} models for {horizon} periods. Give one model, or one for "
            "each period. To solve a batch of models, use jax.vmap."
        )
    floats_per_state = 1 if temperature is None else 1 + first.num_actions
    check_memory(
        (horizon + 1) * first.num_states * (floats_per_state * first.dtype.itemsize + 4),
        f"A solution for {horizon:,} periods of {first.num_states:,} states",
        "Solve a shorter horizon, and pass its first values as terminal_values.",
    )
    checks = Checks(first.labels)
    if terminal_values is not None:
        terminal_values = check_values(checks, first, terminal_values, "terminal_values")
    options = InductionOptions(
        check_discount(checks, first, discount),
        check_nonnegative(checks, temperature, "temperature"),
        check_nonnegative(checks, tol, "tol"),
        terminal_values,
        None if checks.valid is True else checks.valid,
    )
    run = run_compiled_induction if periods.is_traceable else run_induction
    solution = run(horizon, strict, periods, options)
    if not is_traced(solution.status) and int(solution.status) == Status.INVALID_INPUT:
        raise_for_invalid_period(mdp, first, horizon)
    raise_on_failure(solution, strict)
    return replace(solution, labels=first.labels, time_varying=periods.time_varying)
