"""What the sweeps of a sparse model with a goal share."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from jaxbellman._backend.arrays import get_unit_roundoff, scatter_add
from jaxbellman.graph.summary import GraphSummary
from jaxbellman.solvers.problem import Problem


class SweepableModel(Protocol):
    """A model whose states can be backed up one at a time."""

    graph: GraphSummary

    def read_state(self, state: Array) -> tuple[Array, Callable[[Array], Array]]: ...

    def compute_self_loop_probabilities(self) -> Array: ...


class SweepInputs(NamedTuple):
    """An update of a state is scaled by `gains`, and negligible below `min_change`."""

    model: SweepableModel
    start: Array
    weights: Array
    gains: Array
    temperatures: Array | None
    min_change: Array
    discount_complement: Array

    @classmethod
    def from_problem(cls, problem: Problem) -> SweepInputs:
        mdp, weights = problem.mdp, problem.damped_weights
        model: SweepableModel = mdp  # type: ignore[assignment]
        # From a lower bound, a state prefers the neighbours that are already updated.
        episode_length = 8 * model.graph.sweep_depth.astype(mdp.dtype) + 8
        horizons = jnp.where(problem.is_undiscounted, episode_length, 1 / (1 - weights))
        totals = jnp.max(mdp.rewards, axis=1) * jnp.where(mdp.terminal, 1, horizons)
        # Where the sweeps do not arrive, a slope makes the greedy policy head for the goal.
        ranks = jnp.arange(mdp.num_states, dtype=mdp.dtype) / mdp.num_states
        ranks = scatter_add(mdp.num_states, model.graph.order, ranks)
        slope = get_unit_roundoff(mdp.dtype) ** 0.25 * jnp.abs(jnp.min(totals))
        start = jnp.min(totals) - slope * ranks
        # Solving for the self-loop settles an absorbing goal in one update.
        gains = 1 / (1 - weights * model.compute_self_loop_probabilities())
        temperature, complement = problem.temperature, 1 - problem.contraction_modulus
        temperatures = None if temperature is None else temperature * mdp.nonterminal_mask
        min_change = jnp.maximum(problem.tol, 0) * complement / 2
        return cls(model, start, problem.weights, gains, temperatures, min_change, complement)
