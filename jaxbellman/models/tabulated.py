"""The table of a step function, in which events with one successor are merged for speed."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int, PRNGKeyArray
lazy from scipy.sparse import csr_array

from jaxbellman._backend.arrays import get_unit_roundoff
from jaxbellman._backend.tracing import get_array_namespace, is_traced
from jaxbellman.errors import ModelError
from jaxbellman.models.base import MDP
from jaxbellman.models.fields import Fields, copy_parameters, negate_available
from jaxbellman.models.rounding import CheckedArray, Rounding, cast_floats
from jaxbellman.models.rows import count_sum_roundings
from jaxbellman.models.sampling import Sampler, sample_index
from jaxbellman.models.sparse import SparseMDP, build_csr_rows
from jaxbellman.models.steps import Outcomes
from jaxbellman.models.tabular import check_table
from jaxbellman.models.validation import ArrayInput, Checks

# The merged width is a multiple of this, so that new parameters rarely give new shapes.
_WIDTH_STEP = 8


class Events(NamedTuple):
    """The events behind merged rows: each one's column, its weight within it, and its reward."""

    columns: Int[CheckedArray, "S A E"]
    weights: Float[CheckedArray, "S A E"]
    rewards: Float[CheckedArray, "S A E"]


class TabulatedMDP(SparseMDP):
    """A sparse model that keeps the rewards of merged events, to sample and export them.

    The table alone defines the transitions and the expected rewards. If it is changed, the events
    keep their weights within each column, and their rewards shift to the new expected reward.

    Attributes:
        merge_rounding: the error of the table against the step function.
    """

    _input_arrays = ("events", "merge_rounding", *SparseMDP._input_arrays)
    _arrays = ("events", *SparseMDP._arrays)

    events: Events | None
    merge_rounding: Rounding

    def _build(self, checks: Checks, **arguments: Any) -> tuple[Fields, Fields]:
        events, rounding = arguments.pop("events"), arguments.pop("merge_rounding")
        inputs, derived = super()._build(checks, **arguments)
        dtype, shape = derived["nonterminal_mask"].dtype, inputs["successors"].shape[:2]
        if events is not None and any(np.shape(array)[:2] != shape for array in events):
            raise ModelError(f"The events of a tabulated model must have the leading axes {shape}.")
        xp = get_array_namespace(rounding)
        rounding = Rounding(*(abs(xp.asarray(count, dtype)) for count in rounding))
        checks.require(xp.isfinite(sum(rounding)), lambda: "merge_rounding must be finite.")
        if checks.from_leaves:
            events = copy_parameters(events, dtype)
        counts = lax.stop_gradient(rounding) if is_traced(rounding) else rounding
        derived["rounding"] = derived["rounding"].astype(dtype) + counts
        return inputs | {"events": events, "merge_rounding": rounding}, derived

    def _get_arguments(self, checks: Checks, changes: Mapping[str, Any]) -> Fields:
        events = None if "rewards" in changes else self.events
        arguments = super()._get_arguments(checks, changes)
        return arguments | {"events": events, "merge_rounding": self.merge_rounding}

    def build_sampler(self) -> Sampler:
        if self.events is None:
            return super().build_sampler()

        def sample(state: Array, action: Array, key: PRNGKeyArray) -> tuple[Array, Array]:
            successors, probabilities, rewards = self._expand_pair(state, action)
            outcome = sample_index(probabilities, key)
            return successors[outcome], rewards[outcome]

        return sample

    def _negate_fields(self) -> Fields:
        fields = super()._negate_fields()
        if self.events is not None:
            fields["events"] = self.events._replace(rewards=negate_available(self.events.rewards))
        return fields

    def _list_outcomes(
        self, states: np.ndarray, actions: np.ndarray
    ) -> tuple[csr_array, np.ndarray] | None:
        if self.events is None:
            return super()._list_outcomes(states, actions)
        successors, probabilities, rewards = map(np.array, _expand_pairs(self, states, actions))
        return build_csr_rows(successors, probabilities, self.num_states), rewards.ravel()

    def _expand_pair(self, state: Array, action: Array) -> Outcomes:
        """One outcome for each event, and one for each column in which no event has weight."""
        assert self.events is not None
        columns, weights, rewards = (jnp.asarray(x)[state, action] for x in self.events)
        merged, expected = self.probabilities[state, action], self.rewards[state, action]
        columns = jnp.clip(columns.astype(jnp.int32), 0, merged.size - 1)
        is_usable = (weights > 0) & jnp.isfinite(weights) & jnp.isfinite(rewards)
        weights, rewards = (jnp.where(is_usable, array, 0) for array in (weights, rewards))
        totals = jnp.zeros_like(merged).at[columns].add(weights)
        shares = weights / jnp.where(totals > 0, totals, 1)[columns]
        probabilities = jnp.append(shares * merged[columns], jnp.where(totals > 0, 0, merged))
        rewards = jnp.append(rewards, jnp.full_like(merged, expected))
        shift = expected - jnp.sum(probabilities * rewards)
        tolerance = 4 * rewards.size * get_unit_roundoff(self.dtype)
        is_changed = abs(shift) > tolerance * jnp.sum(probabilities * abs(rewards))
        successors = self.successors[state, action]
        successors = jnp.append(successors[columns], successors)
        return Outcomes(successors, probabilities, rewards + jnp.where(is_changed, shift, 0))


_expand_pairs = jax.jit(jax.vmap(TabulatedMDP._expand_pair, (None, 0, 0)))


def tabulate_outcomes(outcomes: Outcomes, terminal: ArrayInput | None, dtype: np.dtype) -> MDP:
    """The sparse model of (S, A, E) outcomes, with merged rows if they are concrete and shorter."""
    shape = outcomes.successors.shape
    if is_traced(outcomes, terminal) or shape[2] <= _WIDTH_STEP:
        return SparseMDP(*outcomes, terminal=terminal)
    successors, probabilities, rewards = map(np.asarray, outcomes)
    order, sorted_successors, columns = _sort_events(successors, probabilities > 0)
    width = -(-(int(columns[..., -1].max()) + 1) // _WIDTH_STEP) * _WIDTH_STEP
    if width >= shape[2]:
        return SparseMDP(*outcomes, terminal=terminal)

    table = check_table(Checks(), shape, dtype, probabilities, rewards, terminal=terminal)
    weights, rewards = (np.take(array, order) for array in (table.rows.stored, rewards))
    pair_offsets = np.arange(shape[0] * shape[1]).reshape(*shape[:2], 1) * width
    bins, merged_shape = (pair_offsets + columns).ravel(), (*shape[:2], width)
    merged = np.bincount(bins, weights.ravel(), pair_offsets.size * width).reshape(merged_shape)
    successors = np.empty(merged_shape, np.int32)
    successors[:] = np.arange(shape[0])[:, None, None]
    successors.ravel()[bins] = sorted_successors.ravel()
    terms = 1 + count_sum_roundings(table.rows.nonzero_count, dtype, traced=False)
    return object.__new__(TabulatedMDP)._initialize(
        Checks(),
        successors=successors,
        probabilities=cast_floats(merged, dtype),
        rewards=table.derived["rewards"],
        terminal=terminal,
        events=Events(columns, weights, rewards),
        merge_rounding=table.derived["rounding"] + Rounding(terms, entry_terms=terms),
    )


def _sort_events(
    successors: Int[np.ndarray, "S A E"], can_occur: np.ndarray
) -> tuple[Int[np.ndarray, "S A E"], Int[np.ndarray, "S A E"], Int[np.ndarray, "S A E"]]:
    """The flat indices that sort each row by successor, those successors, and their ranks."""
    event_count = successors.shape[2]
    # An event that cannot occur joins one that can, and so needs no column of its own.
    fallback = np.take_along_axis(successors, can_occur.argmax(axis=2)[..., None], axis=2)
    keys = np.where(can_occur, successors, fallback).astype(np.int64) << 32
    keys |= np.arange(event_count)
    keys.sort()
    sorted_successors = (keys >> 32).astype(np.int32)
    keys &= 2**32 - 1
    keys += np.arange(0, keys.size, event_count).reshape(*keys.shape[:2], 1)
    is_new = np.diff(sorted_successors, prepend=sorted_successors[..., :1]) != 0
    return keys, sorted_successors, np.cumsum(is_new, axis=2, dtype=np.int32)
