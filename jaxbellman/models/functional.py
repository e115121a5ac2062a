"""Models given by a step function, and evaluated for a block of states at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from math import prod
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int, PRNGKeyArray, PyTree
lazy from scipy.sparse import csr_array

from jaxbellman._backend.arrays import compute_sums, get_unit_roundoff, scatter_add, take
from jaxbellman._backend.memory import check_memory
from jaxbellman._backend.meshes import run_per_device
from jaxbellman._backend.platform import prevent_fusion
from jaxbellman._backend.tracing import evaluate_if_concrete, is_traced
from jaxbellman.errors import ModelError
from jaxbellman.linalg.operator import (
    AggregatedEntries,
    Aggregation,
    LatticeEntries,
    TransitionOperator,
)
from jaxbellman.models.base import MDP, Discount, Policy, TermFunction
from jaxbellman.models.choice import find_first_maximum
from jaxbellman.models.fields import Fields, copy_parameters, merge_changes
from jaxbellman.models.rounding import Rounding
from jaxbellman.models.sampling import Sampler, sample_index
from jaxbellman.models.sparse import build_csr_rows
from jaxbellman.models.steps import (
    Dynamics,
    Outcomes,
    StepFunction,
    find_available_pairs,
    trace_step,
)
from jaxbellman.models.structure import Layout, ModelStructure
from jaxbellman.models.tabulated import tabulate_outcomes
from jaxbellman.models.validation import MAX_INDEX, ArrayInput, Checks, as_flags, encode_flags

# The pairs whose running sums stay in the cache, and the events that one pass adds to them.
_BLOCK_PAIRS = 2**15
_UNROLLED_EVENTS = 4
# The outcomes that are listed at once, and the most that are tabulated by default.
_BLOCK_OUTCOMES = 2**19
_MAX_TABULATED_OUTCOMES = 2**24
# The total probability of the events that the search's linear solves may skip.
_RARE_PROBABILITY = 1e-5
# The vectors of length S that a solve holds.
WORKING_VECTORS = 12


class FunctionalMDP(MDP):
    """A model with no table: memory is a few vectors of length S, and one block.

    If a table of merged successors is small, the result is that `SparseMDP`. The constructor traces
    `step`, so later changes to what the function reads affect only new models.

    Args:
        step: `step(params, state, action, event)` returns `(next_state, probability, reward)`.
            A reward of -inf marks an unavailable action.
        state_shape: a state is a vector of integers within this shape, numbered in row-major order.
        num_actions, num_events: actions and events are integers from 0.
        params: any pytree of arrays.
        terminal: (S,), true where the process ends, with value 0.
        tabulate: whether to build the table. By default, its size decides.

    Raises:
        ModelError: for invalid concrete input.

    Example:
        >>> def step(price, stock, order, demand):
        ...     sold = jnp.minimum(stock[0] + order, demand)
        ...     return jnp.minimum(stock + order - sold, 9), 0.25, price * sold - order
        >>> jb.FunctionalMDP(step, (10,), num_actions=3, num_events=4, params=2.0).num_states
        10
    """

    _input_arrays = ("params", "dynamics", "terminal_sign", "labels")
    _input_static = ()
    _arrays = (
        *("params", "dynamics", "policy_actions", "bonus"),
        *("significant_event_count", "common_event_count", *MDP._arrays[1:]),
    )
    _static = ("is_truncated",)

    params: PyTree
    dynamics: Dynamics
    policy_actions: Int[Array, " S"] | None = None  # Set once restricted to a policy
    bonus: Float[Array, " S"] | None = None
    # Together, the events after these many weigh less than a rounding, or `_RARE_PROBABILITY`.
    significant_event_count: Float[Array, ""]
    common_event_count: Float[Array, ""]
    is_truncated: bool  # Whether backups stop at `significant_event_count`

    def __new__(  # type: ignore[misc]
        cls,
        step: StepFunction,
        state_shape: int | Sequence[int],
        num_actions: int,
        num_events: int,
        params: PyTree = None,
        *,
        terminal: ArrayInput | None = None,
        tabulate: bool | None = None,
    ) -> MDP:
        sizes = [*np.ravel(state_shape).tolist(), num_actions, num_events]
        if len(sizes) < 3 or not all(isinstance(n, int | np.integer) and n > 0 for n in sizes):
            raise ModelError("state_shape, num_actions and num_events must be positive integers.")
        *shape, num_actions, num_events = map(int, sizes)
        state_count, advice = prod(shape), "Use a coarser state, or more machines."
        if state_count > MAX_INDEX:
            raise ModelError(f"The model has {state_count:,} states, above 2³¹ - 1. {advice}")
        params = copy_parameters(params)
        step_program = trace_step(step, params, len(shape))
        dynamics = Dynamics(step_program, tuple(shape), num_actions, num_events)
        byte_count = state_count * WORKING_VECTORS * dynamics.dtype.itemsize
        check_memory(byte_count, f"A solve of {state_count:,} states", advice)
        mdp = object.__new__(cls)._initialize(
            Checks(), params=params, dynamics=dynamics, terminal=terminal
        )
        if tabulate is None:
            tabulate = state_count * num_actions * num_events <= _MAX_TABULATED_OUTCOMES
        if not tabulate:
            return mdp
        return tabulate_outcomes(mdp.validate()._list_all_outcomes(), terminal, dynamics.dtype)

    def __init__(self, *arguments: object, **options: object) -> None:
        """`__new__` builds the model, because it may return another form."""

    def _build(self, checks: Checks, **arguments: Any) -> tuple[Fields, Fields]:
        dynamics, params = copy_parameters((arguments["dynamics"], arguments["params"]))
        dynamics.check_params(params)
        terminal = as_flags(arguments["terminal"], (dynamics.num_states,), "terminal", False)
        inputs = {"params": params, "dynamics": dynamics}
        derived = dict.fromkeys(self._arrays) | inputs | {"is_truncated": False}
        derived["nonterminal_mask"] = (~terminal).astype(dynamics.dtype)
        with evaluate_if_concrete(derived):
            survey = _survey_outcomes(FunctionalMDP._from_validated_fields(**derived))
        state = survey.first_invalid_state
        checks.require(
            (state if is_traced(state) else int(state)) == dynamics.num_states,
            lambda: dynamics.describe_invalid_state(params, int(state)),
        )
        inputs |= {"terminal_sign": encode_flags(terminal, dynamics.dtype)}
        return inputs, derived | survey._asdict()

    def _get_arguments(self, checks: Checks, changes: Mapping[str, Any]) -> Fields:
        terminal = checks.decode_flags(self.terminal_sign, "terminal_sign")
        arguments = merge_changes(checks, {"params": self.params, "terminal": terminal}, changes)
        return arguments | {"dynamics": self.dynamics}

    @property
    def num_actions(self) -> int:
        return self.dynamics.num_actions if self.policy_actions is None else 1

    @property
    def structure(self) -> ModelStructure:
        return super().structure._replace(
            layout=Layout.LATTICE,
            row_width=self.dynamics.num_events,
            has_outcomes=True,
            lattice_shape=self.dynamics.state_shape,
        )

    def compute_expected_values(self, values: Float[Array, " S"]) -> Float[Array, "S A"]:
        def compute_block(states: Array) -> Array:
            weights = jnp.ones(states.shape, self.dtype)
            expected = self._average_events(states, weights, values, with_rewards=False)
            return jnp.where(expected > -jnp.inf, expected, 0)

        return self._map_blocks(compute_block)

    def compute_q_values(
        self, values: Float[Array, " S"], discount: Discount
    ) -> Float[Array, "S A"]:
        weights = self.compute_discount_weights(discount)
        return self._map_blocks(partial(self._compute_q_block, values, weights))

    def compute_greedy_values(
        self, values: Float[Array, " S"], discount: Discount, tie_scale: Array | float = 0.0
    ) -> tuple[Float[Array, " S"], Int[Array, " S"]]:
        compute_q = partial(self._compute_q_block, values, self.compute_discount_weights(discount))
        return self._map_blocks(lambda states: find_first_maximum(compute_q(states), tie_scale))

    def compute_policy_values(
        self, values: Float[Array, " S"], discount: Discount, actions: Int[Array, " S"]
    ) -> Float[Array, " S"]:
        return self.restrict(actions).compute_q_values(values, discount)[:, 0]

    def restrict(self, policy: Policy) -> MDP:
        if self.policy_actions is not None:
            return self
        if policy.ndim == 2:
            return super().restrict(policy)
        return self._replace(policy_actions=policy, labels=None)

    def truncate_rare_events(self) -> Self:
        return self._replace(is_truncated=True)

    def add_state_rewards(self, bonus: Float[Array, " S"]) -> MDP:
        return self._replace(bonus=bonus if self.bonus is None else self.bonus + bonus)

    def build_policy_operator(self, weights: Float[Array, " S"]) -> TransitionOperator:
        # A step of the search need not be exact, so it skips what is negligible beside 1 - γ.
        # Derivatives use the model that is not truncated, which ignores the event count.
        can_skip = 1 - jnp.max(weights) >= 50 * _RARE_PROBABILITY
        count = jnp.where(can_skip, self.common_event_count, self.significant_event_count)
        return MDP.build_policy_operator(self._replace(significant_event_count=count), weights)

    def sum_over_outcomes(
        self,
        compute_terms: TermFunction,
        values: Float[Array, " S"],
        action_weights: Float[Array, "S A"] | None = None,
    ) -> tuple[Float[Array, "S A"], ...]:
        def sum_block(states: Array, outcomes: Outcomes) -> tuple[Array, ...]:
            probabilities = _clear_invalid(outcomes.probabilities)
            if action_weights is not None:
                totals = probabilities.sum(axis=0)
                scales = take(action_weights, states).T / jnp.where(totals > 0.5, totals, 1)
                probabilities *= scales[None]
            next_values = take(values, jnp.maximum(outcomes.successors, 0))
            terms = compute_terms(probabilities, next_values, take(values, states)[None, None])
            return tuple(sums.T for sums in compute_sums(terms, axis=0))

        return self._map_outcomes(sum_block)

    def describe_entries(self, action_weights: Float[Array, "S A"]) -> LatticeEntries:
        aggregate = partial(self._aggregate_entries, action_weights.T)
        return LatticeEntries(self.num_states, self.dynamics.state_shape, aggregate)

    def build_sampler(self) -> Sampler:
        def sample(state: Array, action: Array, key: PRNGKeyArray) -> tuple[Array, Array]:
            action = action if self.policy_actions is None else self.policy_actions[state]
            pair = jnp.int32(state)[None], jnp.int32(action)[None, None]
            outcomes = self.dynamics.compute_outcomes(self.params, *pair)
            successors, probabilities, rewards = (array[:, 0, 0] for array in outcomes)
            event = sample_index(probabilities, key)
            reward = jnp.where(self.nonterminal_mask[state] > 0, rewards[event], 0)
            return successors[event], reward if self.bonus is None else reward + self.bonus[state]

        return sample

    def _compute_rewards(self) -> Float[Array, "S A"]:
        return self.compute_q_values(jnp.zeros_like(self.nonterminal_mask), 0)

    def _negate_fields(self) -> Fields:
        dynamics = replace(self.dynamics, is_negated=not self.dynamics.is_negated)
        return {"dynamics": dynamics} | ({} if self.bonus is None else {"bonus": -self.bonus})

    def _export_rows(self, states: np.ndarray, actions: np.ndarray) -> csr_array:
        return self._list_outcomes(states, actions)[0]

    def _list_outcomes(
        self, states: np.ndarray, actions: np.ndarray
    ) -> tuple[csr_array, np.ndarray]:
        outcomes = (np.asarray(array)[states, actions] for array in self._list_all_outcomes())
        successors, probabilities, rewards = outcomes
        probabilities = probabilities.astype(float)
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        if self.bonus is not None:
            rewards += np.asarray(self.bonus)[states, None]
        rows = build_csr_rows(successors, probabilities.astype(self.dtype), self.num_states)
        return rows, rewards.ravel()

    def _list_all_outcomes(self) -> Outcomes:
        """The (S, A, E) outcomes, with probabilities in the dtype that `step` returns."""
        shape = self.num_states, self.num_actions, self.dynamics.num_events
        byte_count = prod(shape) * (4 + 2 * self.dtype.itemsize)
        check_memory(byte_count, f"A table of shape {shape}", "Keep it as a FunctionalMDP.")
        with evaluate_if_concrete(self):
            return _list_outcomes(self.drop_labels())

    @property
    def _block_size(self) -> int:
        return max(_BLOCK_PAIRS // self.num_actions, 1)

    def _map_blocks[Result](self, compute: Callable[[Array], Result]) -> Result:
        """Concatenate `compute(states)` over all states. Every pass over the model calls this."""
        return map_state_blocks(compute, 0, self.num_states, self._block_size, self.num_states)

    def _get_actions(self, states: Int[Array, " N"]) -> Int[Array, "A #N"]:
        if self.policy_actions is None:
            return jnp.arange(self.num_actions, dtype=jnp.int32)[:, None]
        return take(self.policy_actions, states)[None]

    def _compute_q_block(
        self, values: Float[Array, " S"], weights: Float[Array, " S"], states: Int[Array, " N"]
    ) -> Float[Array, "N A"]:
        q = self._average_events(states, take(weights, states), values, with_rewards=True)
        q = jnp.where(take(self.nonterminal_mask, states)[:, None] > 0, q, 0)
        return q if self.bonus is None else q + take(self.bonus, states)[:, None]

    def _average_events(
        self,
        states: Int[Array, " N"],
        weights: Float[Array, " N"],
        values: Float[Array, " S"],
        with_rewards: bool,
    ) -> Float[Array, "N A"]:
        """The means over events of reward + weight × next value, or -inf where unavailable."""

        def average_pair(coordinates: Array, weight: Array, action: Array) -> Array:
            def add_event(sums: _EventSums, event: Array) -> _EventSums:
                clipped = jnp.minimum(event, self.dynamics.num_events - 1)
                outcome = self.dynamics.compute_outcome(self.params, coordinates, action, clipped)
                probability = _clear_invalid(outcome.probabilities, event == clipped)
                value = weight * take(values, prevent_fusion(jnp.maximum(outcome.successors, 0)))
                if not with_rewards:
                    return _EventSums(sums.total + probability * value, sums.mass + probability)
                reward = prevent_fusion(outcome.rewards)
                exclusion = jnp.where((reward == -jnp.inf) & (probability > 0), -jnp.inf, 0)
                value += jnp.where(jnp.abs(reward) < jnp.inf, reward, 0)
                term = probability * value + exclusion
                return _EventSums(sums.total + term, sums.mass + probability)

            zero = jnp.zeros((), self.dtype)
            total, mass = self._fold_events(add_event, _EventSums(zero, zero))
            is_available = (mass > 0.5) & (total > -jnp.inf) if with_rewards else mass > 0.5
            mean = jnp.where(is_available, total, 0) / jnp.where(is_available, mass, 1)
            return jnp.where(is_available, mean, -jnp.inf)

        return self.dynamics.map_pairs(average_pair, states, weights, self._get_actions(states)).T

    def _fold_events(
        self, add_event: Callable[[_EventSums, Array], _EventSums], sums: _EventSums
    ) -> _EventSums:
        """Fold over the events in unrolled groups, of which the last may run past the end."""
        group_size = min(_UNROLLED_EVENTS, self.dynamics.num_events) if self.num_actions > 1 else 1
        count: Array | int = self.dynamics.num_events
        if self.is_truncated:
            count = self.significant_event_count.astype(jnp.int32)

        @partial(jax.checkpoint, prevent_cse=False)
        def add_group(group: Array, sums: _EventSums) -> _EventSums:
            events = (jnp.int32(group * group_size + k) for k in range(group_size))
            return reduce(add_event, events, sums)

        return lax.fori_loop(0, -(-count // group_size), add_group, sums)

    def _map_outcomes[Result](self, compute: Callable[[Array, Outcomes], Result]) -> Result:
        """Concatenate `compute(states, outcomes)` over blocks small enough to list all events."""
        block_size = max(_BLOCK_OUTCOMES // (self.num_actions * self.dynamics.num_events), 1)

        def compute_block(states: Array) -> Result:
            actions = self._get_actions(states)
            return compute(states, self.dynamics.compute_outcomes(self.params, states, actions))

        def split_block(states: Array) -> Result:
            size = states.size
            return map_state_blocks(
                lambda i: compute_block(take(states, i)), 0, size, block_size, size
            )

        return self._map_blocks(split_block)

    def _aggregate_entries(
        self, action_weights: Float[Array, "A S"], aggregation: Aggregation
    ) -> AggregatedEntries:
        """The weighted transitions between aggregates, and from each state to itself."""
        indices, (count,) = aggregation.indices, aggregation.layout.bandwidths
        dynamics, states = self.dynamics, jnp.arange(self.num_states, dtype=jnp.int32)

        def add_event(event: Array, sums: AggregatedEntries) -> AggregatedEntries:
            def compute_pair(coordinates: Array, _: None, action: Array) -> Outcomes:
                return dynamics.compute_outcome(self.params, coordinates, action, event)

            outcomes = dynamics.map_pairs(compute_pair, states, None, self._get_actions(states))
            successors, probabilities, _ = outcomes
            is_positive = (probabilities > 0) & (action_weights > 0)
            flows = jnp.where(is_positive, action_weights * probabilities, 0)
            bins = indices[None] * count + take(indices, jnp.maximum(successors, 0))
            self_loops = jnp.sum(jnp.where(successors == states[None], flows, 0), axis=0)
            values = sums.values + scatter_add(count**2, bins, flows)
            return sums._replace(values=values, diagonal=sums.diagonal + self_loops)

        rows, columns = jnp.divmod(jnp.arange(count**2, dtype=jnp.int32), count)
        zeros = jnp.zeros(count**2, self.dtype), jnp.zeros(self.num_states, self.dtype)
        events = jnp.int32(0), jnp.int32(dynamics.num_events)
        return lax.fori_loop(*events, add_event, AggregatedEntries(rows, columns, *zeros))


class _EventSums(NamedTuple):
    total: Float[Array, ""]
    mass: Float[Array, ""]


class _Survey(NamedTuple):
    first_invalid_state: Int[Array, ""]  # S if there is none
    rounding: Rounding
    significant_event_count: Float[Array, ""]
    common_event_count: Float[Array, ""]


def map_state_blocks[Result](
    compute: Callable[[Array], Result], first: Array | int, count: int, block_size: int, limit: int
) -> Result:
    """Concatenate `compute(states)` over `count` states from `first`, clipped below `limit`.

    The derivative recomputes each block, and so stores none.
    """
    block_count = -(-count // block_size)
    block_size = -(-count // block_count)

    @partial(jax.checkpoint, prevent_cse=False)
    def compute_block(offset: Array) -> Result:
        start = jnp.int32(first) + offset
        # The minimum comes before the sum, which could overflow.
        offsets = jnp.minimum(jnp.arange(block_size, dtype=jnp.int32), limit - 1 - start)
        return compute(start + offsets)

    blocks = lax.map(compute_block, jnp.arange(block_count, dtype=jnp.int32) * block_size)
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:])[:count], blocks)


def _clear_invalid(probabilities: Array, is_listed: Array | bool = True) -> Array:
    """An unavailable pair may hold anything, and must leave no NaN in a derivative."""
    return jnp.where((probabilities >= 0) & (probabilities < 2) & is_listed, probabilities, 0)


@jax.jit
@run_per_device
def _survey_outcomes(mdp: FunctionalMDP) -> _Survey:
    """Check every outcome, and count the roundings and the events that matter."""
    mdp, event_count = lax.stop_gradient(mdp), mdp.dynamics.num_events
    counts = jnp.arange(1, event_count + 1, dtype=jnp.int32)[:, None, None]
    negligible = get_unit_roundoff(mdp.dtype) / event_count

    def survey_block(states: Array, outcomes: Outcomes) -> tuple[Array, ...]:
        _, probabilities, rewards = outcomes
        is_nonterminal = take(mdp.nonterminal_mask, states) > 0
        is_used = find_available_pairs(outcomes) & is_nonterminal[None]
        is_invalid = mdp.dynamics.find_invalid_pairs(outcomes).any(axis=0) | ~is_used.any(axis=0)
        can_occur = is_used[None] & (probabilities > 0)
        products = jnp.where(can_occur, probabilities * rewards, 0)
        magnitudes = jnp.abs(products).sum(axis=0)
        is_significant = (probabilities > negligible) | (
            probabilities * jnp.abs(rewards) > negligible * magnitudes[None]
        )
        by_pair = (
            jnp.sum(can_occur, axis=0),
            magnitudes - jnp.abs(products.sum(axis=0)),
            jnp.where(is_significant, counts, 0).max(axis=0),
            jnp.where(probabilities > _RARE_PROBABILITY / event_count, counts, 0).max(axis=0),
        )
        return is_invalid & is_nonterminal, *(array.max(axis=0) for array in by_pair)

    is_invalid, *by_state = mdp._map_outcomes(survey_block)
    nonzero_count, cancelled, *event_counts = (x.max().astype(mdp.dtype) for x in by_state)
    terms = 2 * nonzero_count + 6
    first_invalid = jnp.where(is_invalid.any(), jnp.argmax(is_invalid), mdp.num_states)
    return _Survey(first_invalid, Rounding(terms, terms, cancelled, 0 * terms), *event_counts)


@jax.jit
@run_per_device
def _list_outcomes(mdp: FunctionalMDP) -> Outcomes:
    def list_block(states: Array, outcomes: Outcomes) -> Outcomes:
        successors, probabilities, rewards = outcomes
        # An event that cannot occur may lead anywhere.
        is_ignored = (successors < 0) & (probabilities == 0)
        successors = jnp.where(is_ignored, states[None, None], successors)
        probabilities = probabilities.astype(mdp.dynamics.probability_dtype)
        return Outcomes(successors.T, probabilities.T, rewards.T)

    return mdp._map_outcomes(list_block)
