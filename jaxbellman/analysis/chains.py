"""A policy's Markov chain: which states it reaches, and how often it visits them.

A chain is a one-action model, which continues from state s with probability `weights[s]`.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxbellman.linalg.implicit import attach_implicit_derivative
from jaxbellman.models.base import MDP
from jaxbellman.solvers.linear import solve_chain

type StateArray = Float[Array, " S"]
type StateMask = Bool[Array, " S"]


def propagate_values(chain: MDP, weights: StateArray, values: StateArray) -> StateArray:
    """The expected values after one step."""
    return weights * chain.compute_expected_values(values)[:, 0]


def propagate_mass(chain: MDP, weights: StateArray, mass: StateArray) -> StateArray:
    """The distribution of the mass after one step."""
    return jax.vjp(partial(propagate_values, chain, weights), jnp.zeros_like(mass))[1](mass)[0]


class _VisitEquation(NamedTuple):
    chain: MDP
    weights: StateArray
    sources: StateArray
    accuracy: Float[Array, ""]


def compute_visits(
    chain: MDP, weights: StateArray, sources: StateArray, accuracy: Array | float = 0.0
) -> StateArray:
    """The expected visits to each state by mass that enters at `sources`. A failure gives NaN."""
    chex.assert_shape([weights, sources], (chain.num_states,))
    equation = _VisitEquation(chain, weights, sources, jnp.asarray(accuracy, chain.dtype))
    frozen = lax.stop_gradient(equation)
    visits = _solve_equation(False, frozen, None, frozen.sources)
    solved = jnp.isfinite(visits).all()
    visits = jnp.where(solved, jnp.maximum(visits, 0), 0)
    visits = attach_implicit_derivative(_apply_equation, _solve_equation, equation, visits, solved)
    return visits + jnp.where(solved, 0, jnp.nan).astype(visits.dtype)


def _apply_equation(equation: _VisitEquation, visits: StateArray) -> StateArray:
    return equation.sources + propagate_mass(equation.chain, equation.weights, visits)


def _solve_equation(
    transposed: bool, equation: _VisitEquation, _: StateArray | None, rhs: StateArray
) -> StateArray:
    return solve_chain(equation.chain, equation.weights, rhs, not transposed, equation.accuracy)


def find_reachable(
    propagate: Callable[[MDP, StateArray, StateArray], StateArray],
    chain: MDP,
    weights: StateArray,
    seeds: StateMask,
) -> StateMask:
    """The states that `seeds` reach (`propagate_mass`), or that reach them (`propagate_values`)."""
    chain, weights = lax.stop_gradient((chain, weights))

    def expand(sets: tuple[StateMask, StateMask]) -> tuple[StateMask, StateMask]:
        reached, _ = sets
        return reached | (propagate(chain, weights, reached.astype(chain.dtype)) > 0), reached

    def can_expand(sets: tuple[StateMask, StateMask]) -> Array:
        reached, previous = sets
        return jnp.any(reached != previous) & ~jnp.all(reached)

    return lax.while_loop(can_expand, expand, (seeds, jnp.zeros_like(seeds)))[0]


class _ClassSearch(NamedTuple):
    classes: Int[Array, " S"]
    classified: StateMask
    candidates: StateMask


def search_recurrent_classes(chain: MDP, priorities: StateArray) -> Int[Array, " S"]:
    """`find_recurrent_classes` in traced code, at one product for each step across the graph.

    States of high priority are tried first, which affects only the speed.
    """
    states, weights = jnp.arange(chain.num_states, dtype=jnp.int32), chain.nonterminal_mask

    def classify_next(search: _ClassSearch) -> _ClassSearch:
        state = jnp.argmax(jnp.where(search.candidates, priorities, -1)).astype(jnp.int32)
        descendants = find_reachable(propagate_mass, chain, weights, states == state)
        ancestors = find_reachable(propagate_values, chain, weights, states == state)
        # An ancestor is transient, unless it is in the state's own closed class.
        downstream, classified = descendants & ~ancestors, search.classified | ancestors
        return _ClassSearch(
            jnp.where(descendants & ~downstream.any(), state, search.classes),
            classified,
            jnp.where((downstream & ~classified).any(), downstream, True) & ~classified,
        )

    classified = find_reachable(propagate_values, chain, weights, chain.terminal)
    initial = _ClassSearch(jnp.where(chain.terminal, states, -1), classified, ~classified)
    return lax.while_loop(lambda search: search.candidates.any(), classify_next, initial).classes
