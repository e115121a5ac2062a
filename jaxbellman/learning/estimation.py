"""`estimate`: maximum likelihood for the parameters of a model, from observed choices."""

import operator
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import KeyPath, Partial, keystr
from jaxtyping import ArrayLike, Float, PyTree
lazy import optax

from jaxbellman._backend.arrays import get_unit_roundoff
from jaxbellman._backend.memory import check_memory
from jaxbellman._backend.programs import trace_function
from jaxbellman._backend.tracing import get_array_namespace, is_traced
from jaxbellman.errors import ConvergenceError, ModelError
from jaxbellman.learning.likelihood import Coefficient, ModelFamily
from jaxbellman.learning.observations import Observations, count_choices
from jaxbellman.learning.result import Estimate
from jaxbellman.models.arguments import check_discount, check_max_iterations, check_nonnegative
from jaxbellman.models.base import MDP
from jaxbellman.models.validation import Checks, as_array, infer_float_dtype
from jaxbellman.solvers.infinite import solve
from jaxbellman.solvers.status import Status
lazy from jaxbellman.learning.fit import maximize_likelihood


def estimate(
    build: Callable[[PyTree], MDP],
    initial_params: PyTree,
    states: Observations,
    actions: Observations,
    discount: Coefficient,
    *,
    temperature: Coefficient = 1.0,
    optimizer: optax.GradientTransformation | None = None,
    weights: Float[ArrayLike, "*N"] | None = None,
    labelled: bool | None = None,
    standard_errors: bool = True,
    tol: Float[ArrayLike, ""] | None = None,
    max_iterations: int | None = 1000,
    strict: bool = True,
) -> Estimate:
    """Find the parameters under whose logit policy the observed actions are most likely.

    `build` is traced at every call, so it sees the current values of whatever it reads. A call
    compiles nothing if the traced program and `optimizer` are those of an earlier call.

    Args:
        build: a traceable function from parameters to a model of any form.
        initial_params: any pytree of numbers.
        states, actions: (N,) labels or indices, one per observation. Indices may have any shape.
            Observations at terminal states are ignored.
        discount, temperature: as in `solve`, or functions of the parameters, to estimate them.
        optimizer: any Optax optimiser, which receives the mean negative log-likelihood. The
            default is L-BFGS, on parameters rescaled by their information.
        weights: (N,) how many times each observation counts. Those of weight 0 are ignored.
        labelled: true reads the observations as `jb.Label` would, and false as `jb.Index` would.
            Needed only if they fit both readings, and the readings differ.
        standard_errors: if false, no (P, P) matrix is formed, which suits a large network. The
            parameters are then not rescaled, and their distance from the optimum is estimated.
        tol: the distance allowed from the optimum, in standard errors. The default is 4e-7 in
            float64 and 1e-3 in float32. Rounding may relax it, up to the parameters' fourth digit.
        max_iterations: a limit on the optimiser's steps.
        strict: if false, a fit that does not converge returns its last iterate.

    Returns:
        An `Estimate`, whose `params` and standard errors have the structure of `initial_params`.

    Raises:
        ModelError: for invalid input, such as an unknown state or an unavailable action.
        ConvergenceError: if no maximum is reached. Under `jit` or `vmap` nothing is raised: the
            failed member has NaN estimates, and a `status` that says why.

    Example:
        >>> def build(costs):
        ...     return jb.problems.bus_engines(costs[0], costs[1])
        >>> mileage, replaced, months = [20, 20, 70, 70], [0, 1, 0, 1], [900, 1, 60, 4]
        >>> fit = jb.estimate(build, jnp.zeros(2), mileage, replaced, 0.99, weights=months)
        >>> bool(fit.converged)
        True
    """
    if not callable(build):
        raise ModelError(f"build must be a function of the parameters, not {build!r}.")
    if optimizer is not None and not hasattr(optimizer, "update"):
        raise ModelError("optimizer must be an Optax optimiser, such as optax.adam(0.1).")
    checks = Checks()
    params = _check_params(checks, initial_params)
    family = ModelFamily(build, discount, temperature)
    mdp, initial_discount, initial_temperature = family.instantiate(params)
    checks.labels = mdp.labels
    initial_discount = check_discount(checks, mdp, initial_discount)
    initial_temperature = _check_positive(checks, initial_temperature, "temperature")
    counts = count_choices(checks, mdp, states, actions, weights, labelled)
    tol = None if tol is None else _check_positive(checks, tol, "tol")
    iteration_limit = check_max_iterations(2**31 - 1 if max_iterations is None else max_iterations)

    leaves = jax.tree.leaves(params)
    size, dtype = sum(leaf.size for leaf in leaves), leaves[0].dtype
    if standard_errors:
        check_memory(
            size * (4 * counts.size + 12 * size) * dtype.itemsize,
            f"The information on {size:,} parameters",
            "Pass standard_errors=False.",
        )
    traced_family = ModelFamily(
        _trace_callable(build, params),
        _trace_callable(discount, params) if callable(discount) else initial_discount,
        _trace_callable(temperature, params) if callable(temperature) else initial_temperature,
    )
    result = maximize_likelihood(
        traced_family,
        params,
        counts,
        tol,
        iteration_limit,
        checks.valid,
        optimizer=optimizer,
        standard_errors=standard_errors,
        unit_roundoff=max(get_unit_roundoff(dtype), get_unit_roundoff(mdp.dtype)),
    )
    if is_traced(result.status):
        return _mask_failure(result, strict)
    if result.status == Status.INVALID_INPUT.value:
        solve(mdp, initial_discount, temperature=initial_temperature)  # Raises if this failed.
        raise ModelError("The likelihood or its gradient is not finite at initial_params.")
    if strict and not result.converged:
        raise ConvergenceError(_describe_failure(result))
    return result


def _check_params(checks: Checks, params: PyTree) -> PyTree:
    """Return the same pytree, with finite arrays of one floating dtype."""
    dtype = infer_float_dtype(*jax.tree.leaves(params))

    def check_leaf(path: KeyPath, leaf: ArrayLike) -> Array:
        name = f"initial_params{keystr(path)}"
        array = as_array(leaf, name)
        is_finite = get_array_namespace(array).isfinite(array)
        checks.require(is_finite, lambda *i: f"{name} holds {array[i]}. It must be finite.")
        return jnp.asarray(array.astype(dtype))

    params = jax.tree.map_with_path(check_leaf, params)
    if not any(leaf.size for leaf in jax.tree.leaves(params)):
        raise ModelError("initial_params holds no number to estimate.")
    return params


def _check_positive(checks: Checks, value: ArrayLike | None, name: str) -> ArrayLike:
    checked = check_nonnegative(checks, value, name)
    checks.require(checked is not None and checked > 0, lambda: f"{name} must be above 0.")
    return cast(ArrayLike, checked)


def _trace_callable(function: Callable[[PyTree], object], params: PyTree) -> Partial:
    """Return `function` as a pytree that `jit` keys on its program, not on its identity.

    The arguments of a `Partial` stay inputs, so that a new Python scalar compiles nothing.
    """
    bound, tree = jax.tree.flatten(function if isinstance(function, Partial) else Partial(function))
    traced = trace_function(
        lambda bound, params: jax.tree.unflatten(tree, bound)(params), bound, params
    )
    return Partial(operator.call, traced, bound)


def _mask_failure(result: Estimate, strict: bool) -> Estimate:
    """Under a trace, give a failed member NaN for each float, and false for `identified`."""
    is_usable = result.converged if strict else result.status != Status.INVALID_INPUT.value

    def mask_leaf(array: Array) -> Array:
        if jnp.issubdtype(array.dtype, jnp.integer):
            return array
        return jnp.where(is_usable, array, False if array.dtype == bool else jnp.nan)

    return jax.tree.map(mask_leaf, result)


def _describe_failure(result: Estimate) -> str:
    if result.status == Status.ITERATION_LIMIT.value:
        advice = "It reached the iteration limit. Raise max_iterations"
    else:
        advice = "No step improves on a point that is not a maximum. Change initial_params"
        advice += ", use float64" if result.log_likelihood.dtype == np.float32 else ""
    return (
        f"The fit stopped after {int(result.iterations)} steps. {advice}, raise tol, keep the "
        "model valid for all parameters (with exp or sigmoid, say), or pass strict=False to get "
        "the last iterate."
    )
