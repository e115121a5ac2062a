"""`stationary_distribution`: the long-run fraction of time in each state.

Each recurrent class gets an anchor. The visits between two returns to it are proportional to the
class's stationary distribution, whether the chain is periodic or not, and solve a linear system
in which the anchors are terminal. GTH elimination solves it for a small chain, and for a larger
one that is too ill-conditioned for the iterative solver.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import ArrayLike, Bool, Float, Int

from jaxbellman._backend.arrays import get_default_accuracy, get_unit_roundoff, scatter_add
from jaxbellman._backend.batching import call_with_sequential_vmap
from jaxbellman._backend.meshes import run_per_device
from jaxbellman._backend.tracing import get_concrete_values, is_traced
from jaxbellman.analysis.arguments import InitialLike, check_process
from jaxbellman.analysis.chains import (
    StateArray,
    StateMask,
    compute_visits,
    propagate_mass,
    propagate_values,
    search_recurrent_classes,
)
from jaxbellman.errors import ConvergenceError, ModelError
from jaxbellman.linalg.explicit import attach_derivative, set_nan_unless, substitute_unless
from jaxbellman.linalg.gth import SparseFactors, solve_dense_transposed
from jaxbellman.models.arguments import PolicyLike, check_nonnegative
from jaxbellman.models.base import MDP
from jaxbellman.models.structure import Layout
from jaxbellman.models.table import TransitionTable
from jaxbellman.solvers.execution import Planner
lazy from jaxbellman.graph.components import find_recurrent_classes

_PRIORITY_ACCURACY = 1e-3
# Reverse-mode differentiation of the elimination stores S³ numbers.
_MAX_DIRECT_STATES = 64
_MAX_TRACED_FALLBACK_STATES = 1024

type Tolerance = Float[ArrayLike, ""] | None
type Visits = Float[Array, "3 S"]


def stationary_distribution(
    mdp: MDP, policy: PolicyLike, initial: InitialLike = None, *, tol: Tolerance = None
) -> Float[Array, " S"]:
    """Compute the long-run fraction of time in each state. A terminal state is absorbing.

    Derivatives hold the recurrent classes fixed. A deterministic policy does not depend smoothly on
    the rewards, so for a smooth equilibrium pass the solution at a small temperature.

    Args:
        mdp: a model of any form.
        policy: (S,) actions, (S, A) probabilities, or a solution.
        initial: a state, or (S,) probabilities. It is needed, and used, only if the chain has
            several recurrent classes.
        tol: the estimated total error allowed; by default 1e-8 in float64 and 1e-3 in float32.

    Returns:
        (S,) probabilities.

    Raises:
        ModelError: for invalid input, or several recurrent classes and no `initial`.
        ConvergenceError: if the estimated error exceeds `tol`. Under `jit` or `vmap` both give NaN
            instead.

    Example:
        >>> distribution = jb.stationary_distribution(jb.problems.forest(), [0, 0, 0])
        >>> [round(probability, 2) for probability in distribution.tolist()]
        [0.1, 0.09, 0.81]
    """
    checks, model, actions, start = check_process(mdp, policy, initial)
    tol = check_nonnegative(checks, tol, "tol")
    chain, weights, sources = _build_discounted_chain(model, actions, checks.valid)
    frozen, classes = lax.stop_gradient(chain) if is_traced(chain) else chain, None
    if not is_traced(frozen) and _can_export(frozen):
        classes = find_recurrent_classes(frozen.table(outcomes=False)).astype(np.int32)
    priorities = _count_visits(frozen, weights, sources, _PRIORITY_ACCURACY)
    problem = _place_anchors(chain, classes, priorities, start, initial is not None, checks.valid)
    if initial is None and not is_traced(problem.anchors) and np.sum(problem.anchors) > 1:
        anchors = np.flatnonzero(problem.anchors).tolist()
        raise ModelError(
            f"The chain has {len(anchors)} recurrent classes, such as those of "
            f"{checks.format_state(anchors[0])} and {checks.format_state(anchors[1])}, so the "
            "distribution depends on the initial state. Pass initial."
        )
    visits = _count_visits(chain, problem.weights, problem.sources, 0.0)
    is_direct = chain.num_states <= _MAX_DIRECT_STATES
    distribution, accurate = _normalise_visits(is_direct, chain, problem, visits, tol)
    if not is_direct and (is_traced(accurate) or not accurate):
        distribution, accurate = _retry_by_elimination(chain, problem, tol, distribution, accurate)
    if is_traced(accurate) or accurate:
        return distribution
    advice = "Use float64 (jax_enable_x64), or raise" if chain.dtype == np.float32 else "Raise"
    raise ConvergenceError(
        f"The estimated rounding error of the distribution in {chain.dtype} exceeds tol. "
        f"{advice} tol."
    )


def _can_export(chain: MDP) -> bool:
    """Whether the chain's table is small, or no larger than what the chain already stores."""
    is_implicit = chain.structure.layout in (Layout.LATTICE, Layout.OPAQUE)
    return not is_implicit or Planner.from_model(chain).select().has_cheap_table


class _CycleProblem(NamedTuple):
    """A chain that terminates at its anchors, and three sources of mass to propagate through it.

    Attributes:
        labels: each state's class. A transient state has the label of some class.
        sources: one step from each anchor; a probe, distributed over each class as rounding errors
            are; and the initial distribution, if there are several classes.
        valid: whether the input is valid and determines the distribution.
    """

    anchors: StateMask
    recurrent: StateMask
    labels: Int[Array, " S"]
    weights: StateArray
    sources: Visits
    valid: Bool[Array, ""]


@jax.jit
def _build_discounted_chain(mdp: MDP, policy: Array, valid: Array) -> tuple[MDP, Array, Visits]:
    """The chain, and a slightly discounted problem whose solution shows the frequent states."""
    weights = mdp.compute_discount_weights(1 - get_unit_roundoff(mdp.dtype) ** 0.5)
    # Three sources, as in `_CycleProblem`, so that an eager call compiles `_count_visits` once.
    sources = jnp.zeros((3, mdp.num_states), mdp.dtype).at[0].set(1)
    return mdp.restrict(policy), jnp.where(valid, weights, 0), sources


@jax.jit
@run_per_device
def _count_visits(chain: MDP, weights: StateArray, sources: Visits, accuracy: Array) -> Visits:
    if chain.num_states <= _MAX_DIRECT_STATES:
        return _eliminate_dense(chain, weights, sources)
    return jax.vmap(compute_visits, (None, None, 0, None))(chain, weights, sources, accuracy)


def _eliminate_dense(chain: MDP, weights: StateArray, sources: Visits) -> Visits:
    identity = jnp.eye(chain.num_states, dtype=chain.dtype)
    rates = lax.map(partial(propagate_values, chain, weights), identity).T
    return solve_dense_transposed(rates, 1 - weights, sources)


@jax.jit
@run_per_device
def _place_anchors(
    chain: MDP,
    classes: Int[Array, " S"] | None,
    discounted_visits: Visits,
    initial: StateArray,
    has_initial: Array,
    valid: Array,
) -> _CycleProblem:
    """Anchor each class at its most frequent state, so that its cycles are short."""
    size, priorities = chain.num_states, jnp.nan_to_num(discounted_visits[0])
    states = jnp.arange(size, dtype=jnp.int32)
    classes = search_recurrent_classes(chain, priorities) if classes is None else classes
    recurrent, labels = classes >= 0, jnp.where(classes >= 0, classes, classes.max())
    is_best = recurrent & (priorities == jax.ops.segment_max(priorities, classes, size)[labels])
    anchors = states == jax.ops.segment_min(jnp.where(is_best, states, size), labels, size)[labels]
    is_multichain = anchors.sum() > 1
    valid &= has_initial | ~is_multichain
    weights = chain.compute_discount_weights(valid.astype(chain.dtype))
    first_step = propagate_mass(chain, weights, anchors.astype(chain.dtype))
    first_step += chain.terminal.astype(chain.dtype)
    members = recurrent.astype(chain.dtype)
    probe = members / _sum_by_class(labels, members)
    sources = jnp.stack([first_step, probe, jnp.where(is_multichain, initial, 0)])
    return _CycleProblem(anchors, recurrent, labels, jnp.where(anchors, 0, weights), sources, valid)


@partial(jax.jit, static_argnums=0)
@run_per_device
def _normalise_visits(
    is_direct: bool, chain: MDP, problem: _CycleProblem, visits: Visits, tol: Tolerance
) -> tuple[StateArray, Bool[Array, ""]]:
    """The distribution, and whether its estimated error is within `tol`."""
    sum_by_class, unit = partial(_sum_by_class, problem.labels), get_unit_roundoff(chain.dtype)
    members = problem.recurrent.astype(chain.dtype)
    solved = jnp.isfinite(visits).all() & jnp.all(sum_by_class(visits[0] * members) > 0)
    cycles, response, arrivals = substitute_unless(solved, visits, 1)
    distribution = attach_derivative(cycles, cycles * members)
    distribution /= sum_by_class(distribution)

    # Several classes divide the initial mass as it first enters them.
    is_multichain, transient_visits = solved & (problem.anchors.sum() > 1), arrivals * (1 - members)
    absorbed = members * (
        problem.sources[2] + propagate_mass(chain, problem.weights, transient_visits)
    )
    total = jnp.where(is_multichain, absorbed.sum(), 1)
    if is_direct:
        condition = chain.num_states**0.5
    else:
        deviations = jnp.abs(response - distribution * sum_by_class(response))
        condition = sum_by_class(deviations).max() + transient_visits.sum()
    error = unit * condition + jnp.abs(total - 1)
    class_weights = sum_by_class(absorbed) / jnp.where(total > 0, total, 1)
    distribution *= jnp.where(is_multichain, class_weights, 1)
    tol = get_default_accuracy(chain.dtype) if tol is None else tol
    accurate = problem.valid & solved & (error <= jnp.asarray(tol, chain.dtype))
    return set_nan_unless(accurate, distribution), accurate


def _retry_by_elimination(
    chain: MDP, problem: _CycleProblem, tol: Tolerance, distribution: StateArray, accurate: Array
) -> tuple[StateArray, Bool[Array, ""]]:
    """Replace an inaccurate distribution. The replacement keeps its NaN derivatives."""
    visits: Array | np.ndarray
    if (concrete := get_concrete_values((chain, problem))) is not None:
        chain, problem = concrete
        visits = _eliminate_sparse(chain, problem)
    elif chain.num_states <= _MAX_TRACED_FALLBACK_STATES:
        chain, problem = lax.stop_gradient((chain, problem))
        visits = call_with_sequential_vmap(_eliminate_unless, accurate, chain, problem)
    else:
        return distribution, accurate
    fallback, recovered = _normalise_visits(True, chain, problem, visits, tol)
    result = attach_derivative(distribution, jnp.where(accurate, distribution, fallback))
    return result, accurate | recovered


def _eliminate_unless(skip: Array, chain: MDP, problem: _CycleProblem) -> Visits:
    eliminate = partial(_eliminate_dense, chain, problem.weights)
    return lax.cond(skip | ~problem.valid, jnp.zeros_like, eliminate, problem.sources)


def _eliminate_sparse(chain: MDP, problem: _CycleProblem) -> Float[np.ndarray, "3 S"]:
    with np.errstate(all="ignore"):
        table = TransitionTable.from_model(chain, np.asarray(problem.weights))
        factors = SparseFactors.from_rates(table.transitions, table.exit_probabilities)
        sources = np.asarray(problem.sources, float)
        if factors is None:
            return np.full(sources.shape, np.nan, chain.dtype)
        visits = np.stack([factors.solve(source, transposed=True) for source in sources])
        # Beyond this many visits, a probability that underflowed could decide the result.
        limits = np.finfo(chain.dtype)
        return np.where(visits < limits.eps / limits.tiny, visits, np.nan).astype(chain.dtype)


def _sum_by_class(labels: Int[Array, " S"], terms: StateArray) -> StateArray:
    """For each state, the sum of the terms over its class."""
    return scatter_add(terms.size, labels, terms)[labels]
