"""Models whose rows are too uneven to pad."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int, PRNGKeyArray, Shaped
lazy from scipy.sparse import csr_array

from jaxbellman._backend.arrays import scatter_add, take
from jaxbellman._backend.tracing import get_array_namespace, is_traced
from jaxbellman.errors import ModelError
from jaxbellman.graph.rows import compute_offsets
from jaxbellman.graph.summary import GraphSummary, summarize_graph
from jaxbellman.linalg.operator import CoordinateEntries
from jaxbellman.models.base import MDP, Discount, Policy, TermFunction
from jaxbellman.models.choice import compute_tie_threshold
from jaxbellman.models.fields import Fields, merge_changes
from jaxbellman.models.rounding import CAST_TERMS, CheckedArray, Rounding, cast_floats
from jaxbellman.models.rows import (
    SegmentLayout,
    compute_expected_rewards,
    find_unavailable_rows,
)
from jaxbellman.models.sampling import (
    Sampler,
    accumulate_weights,
    compute_weights,
    sample_by_rejection,
)
from jaxbellman.models.structure import Layout, ModelStructure
from jaxbellman.models.tabular import check_terminal_values, read_terminal_values
from jaxbellman.models.validation import (
    Checks,
    as_array,
    as_flags,
    as_numbers,
    encode_flags,
    infer_float_dtype,
)

_INDEX_FIELDS = ("states", "actions", "pairs", "successors")


class PairsMDP(MDP):
    """A model with uneven rows, stored as flat lists of L pairs and of their E entries.

    `from_pairs` and `from_outcomes` build it. Pairs are sorted by state and then by action, and
    entries by pair. Entry i gives pair `pairs[i]` the successor `successors[i]`. Every state has a
    pair: the first one of a terminal state has action 0, and the state's value as its reward.

    Attributes:
        width: the number of actions.
        max_row_length: a bound on the number of entries of one pair.
        max_policy_entries: a bound on the number of entries that a deterministic policy selects.
    """

    _input_arrays = (
        *(*_INDEX_FIELDS, "probabilities", "pair_rewards", "outcome_rewards"),
        *("terminal_values", "terminal_sign", "graph", "labels"),
    )
    _arrays = (
        *(*_INDEX_FIELDS, "probabilities", "pair_rewards", "outcome_rewards"),
        *("graph", "nonterminal_mask", "rounding", "labels"),
    )
    _input_static = _static = ("width", "max_row_length", "max_policy_entries")
    _has_accurate_row_sums = True

    states: Int[Array, " L"]
    actions: Int[Array, " L"]
    pair_rewards: Float[Array, " L"]
    pairs: Int[Array, " E"]
    successors: Int[Array, " E"]
    probabilities: Float[Array, " E"]
    terminal_values: Float[Array, " S"] | None
    graph: GraphSummary
    width: int
    max_row_length: int
    max_policy_entries: int | None

    def _build(self, checks: Checks, **arguments: Any) -> tuple[Fields, Fields]:
        per_outcome = arguments["outcome_rewards"] is not None
        reward_name = "outcome_rewards" if per_outcome else "pair_rewards"
        dtype = arguments.pop(
            "dtype", infer_float_dtype(arguments["probabilities"], arguments[reward_name])
        )
        terminal, (width, *_) = arguments["terminal"], arguments["sizes"]
        inputs, indices = _check_indices(checks, arguments, terminal.size, width)
        states, actions, pairs, _ = indices.values()
        probabilities = _as_vector(arguments, "probabilities", pairs.size)
        rewards = _as_vector(arguments, reward_name, (pairs if per_outcome else states).size)
        probabilities, rewards = (as_numbers(x, "", dtype) for x in (probabilities, rewards))
        inputs |= _summarize_indices(checks, indices, terminal.size, arguments)
        by_pair = SegmentLayout(pairs, states.size, inputs["max_row_length"])
        by_state = SegmentLayout(states, terminal.size, width)

        def describe_pair(pair: int) -> str:
            return checks.format_state(states[pair], actions[pair])

        is_terminal = by_state.expand(terminal)
        is_unavailable = (
            find_unavailable_rows(by_pair, probabilities, rewards)
            if per_outcome
            else rewards == -np.inf
        )
        is_used = ~is_unavailable & ~is_terminal
        rows = checks.check_rows(probabilities, is_used, dtype, describe_pair, by_pair)
        expected = stored = cast_floats(rewards, dtype)
        rounding = Rounding(reward_terms=CAST_TERMS)
        if per_outcome:
            expected, rounding = compute_expected_rewards(
                rows, probabilities, rewards, is_used, checks.from_leaves
            )
            # A row that was set to zeros must stay unavailable when the leaves are checked again.
            is_cleared = by_pair.expand(is_unavailable & ~rows.is_proper)
            stored = get_array_namespace(is_cleared, stored).where(is_cleared, -np.inf, stored)
        expected = checks.check_rewards(expected, is_used, describe_pair)
        checks.require_action(by_state.any(is_used) | terminal)

        values = check_terminal_values(checks, arguments["terminal_values"], terminal, dtype)
        xp = get_array_namespace(expected, values, is_terminal)
        holds_value = is_terminal & (xp.diff(states, prepend=np.int32(-1)) > 0)
        probabilities, row_rounding = rows.normalize()
        inputs |= {"pair_rewards": None, "outcome_rewards": None, reward_name: stored}
        inputs |= {
            "probabilities": rows.stored,
            "terminal_values": None if arguments["terminal_values"] is None else values,
            "terminal_sign": encode_flags(terminal, dtype),
        }
        return inputs, indices | {
            "actions": get_array_namespace(holds_value, actions).where(holds_value, 0, actions),
            "probabilities": probabilities,
            "pair_rewards": xp.where(holds_value, by_state.expand(values), expected),
            "nonterminal_mask": (~terminal).astype(dtype),
            "rounding": rounding + row_rounding,
        }

    def _get_arguments(self, checks: Checks, changes: Mapping[str, Any]) -> Fields:
        """`rewards` and `mask` are tables, of which only the listed pairs are read."""
        names = "probabilities", "pair_rewards", "outcome_rewards", "terminal_values"
        arguments = {name: self.__dict__[name] for name in names} | {"rewards": None, "mask": None}
        arguments["terminal"] = checks.decode_flags(self.terminal_sign, "terminal_sign")
        arguments = merge_changes(checks, arguments, changes)
        terminal = as_flags(arguments["terminal"], self._shape[:1], "terminal", default=False)
        if "pair_rewards" in changes or "rewards" in changes:
            arguments["outcome_rewards"] = None
        if (table := arguments.pop("rewards")) is not None:
            if (table := as_array(table, "rewards")).shape not in (self._shape[:1], self._shape):
                raise ModelError(
                    f"rewards must have shape {self._shape[:1]} or {self._shape}, not "
                    f"{table.shape}."
                )
            has_values = table.ndim == 1 or self.terminal_values is not None
            if has_values and "terminal_values" not in changes:
                arguments["terminal_values"] = read_terminal_values(table)
            arguments["pair_rewards"] = _gather(table, *(self.states, self.actions)[: table.ndim])
        if (mask := arguments.pop("mask")) is not None:
            mask = _gather(as_flags(mask, self._shape, "mask", True), self.states, self.actions)
            name = "pair_rewards" if arguments["outcome_rewards"] is None else "outcome_rewards"
            mask = mask if name == "pair_rewards" else _gather(mask, self.pairs)
            rewards = _as_vector(arguments, name, mask.size)
            arguments[name] = get_array_namespace(mask, rewards).where(mask, rewards, -np.inf)
        arguments |= {name: self.__dict__[name] for name in (*_INDEX_FIELDS, "graph")}
        sizes = self.width, self.max_row_length, self.max_policy_entries
        return arguments | {"terminal": terminal, "sizes": sizes}

    @property
    def num_actions(self) -> int:
        return self.width

    @property
    def structure(self) -> ModelStructure:
        width = self.successors.size // (self.num_states * self.num_actions) + 1
        return super().structure._replace(
            layout=Layout.COORDINATES, row_width=width, has_outcomes=True
        )

    def compute_expected_values(self, values: Float[Array, " S"]) -> Float[Array, "S A"]:
        return self._scatter_pairs(self._compute_pair_expectations(values))

    def compute_greedy_values(
        self, values: Float[Array, " S"], discount: Discount, tie_scale: Array | float = 0.0
    ) -> tuple[Float[Array, " S"], Int[Array, " S"]]:
        q = self._compute_pair_q_values(values, discount)
        best = jax.ops.segment_max(q, self.states, self.num_states, indices_are_sorted=True)
        is_below = q < take(compute_tie_threshold(best, tie_scale), self.states)
        tied = jnp.where(is_below, self.width - 1, self.actions)
        return best, jax.ops.segment_min(tied, self.states, best.size, indices_are_sorted=True)

    def compute_policy_values(
        self, values: Float[Array, " S"], discount: Discount, actions: Int[Array, " S"]
    ) -> Float[Array, " S"]:
        q = self._compute_pair_q_values(values, discount)
        return self._average_pairs(q, self._get_pair_weights(actions))

    def restrict(self, policy: Policy) -> PairsMDP:
        weights = self._get_pair_weights(policy)
        rewards = self._average_pairs(self.pair_rewards, weights)
        is_listed = scatter_add(self.num_states, self.states, weights) > 0
        selected: Array | slice = slice(None)
        if policy.ndim == 1 and self.max_policy_entries and self.width > 1:
            # The selected entries come first. Others pad the list, with a weight of 0.
            is_selected = take(weights, self.pairs) > 0
            counts = jnp.cumsum(is_selected, dtype=jnp.int32)
            entries = jnp.arange(is_selected.size, dtype=jnp.int32)
            targets = jnp.where(is_selected, counts - 1, counts[-1] + (entries - counts))
            selected = jnp.zeros(self.max_policy_entries, jnp.int32)
            selected = selected.at[targets].set(entries, mode="drop")
        pairs = self.pairs[selected]
        return self._replace(
            states=jnp.arange(self.num_states, dtype=jnp.int32),
            actions=jnp.zeros(self.num_states, jnp.int32),
            pair_rewards=jnp.where(is_listed, rewards, -jnp.inf),
            outcome_rewards=None,
            pairs=take(self.states, pairs),
            successors=self.successors[selected],
            probabilities=self.probabilities[selected] * take(weights, pairs),
            rounding=self._restrict_rounding(policy),
            width=1,
            labels=None,
        )

    def add_state_rewards(self, bonus: Float[Array, " S"]) -> PairsMDP:
        rewards = self.pair_rewards + take(jnp.asarray(bonus), self.states)
        return self._replace(pair_rewards=rewards, outcome_rewards=None)

    def sum_over_outcomes(  # type: ignore[override]
        self,
        compute_terms: TermFunction,
        values: Float[Array, " S"],
        state_values: Float[Array, " S"] | None = None,
    ) -> tuple[Float[Array, "S A"], ...]:
        state_values = values if state_values is None else state_values
        state_values = take(take(state_values, self.states), self.pairs)
        terms = compute_terms(self.probabilities, take(values, self.successors), state_values)
        sums = (scatter_add(self.states.size, self.pairs, term) for term in terms)
        return tuple(map(self._scatter_pairs, sums))

    def sum_over_actions(
        self, compute_terms: Callable[..., Float[Array, "N C"]], values: Float[Array, " S"]
    ) -> Float[Array, "S C"]:
        mask = take(self.nonterminal_mask, self.states)
        terms = compute_terms(
            self.actions, self.pair_rewards, self._compute_pair_expectations(values), mask
        )
        return jax.ops.segment_sum(terms, self.states, self.num_states, indices_are_sorted=True)

    def describe_entries(self, action_weights: Float[Array, "S 1"]) -> CoordinateEntries:
        rows = self.pairs if self.states.size == self.num_states else take(self.states, self.pairs)
        values = take(action_weights[:, 0], rows) * self.probabilities
        return CoordinateEntries(rows, self.successors, values, self.graph.aggregation)

    def build_sampler(self) -> Sampler:
        def find_offsets(rows: Array, count: int) -> Array:
            return jnp.searchsorted(rows, jnp.arange(count + 1, dtype=jnp.int32)).astype(jnp.int32)

        pair_offsets = find_offsets(self.states, self.num_states)
        entry_offsets = find_offsets(self.pairs, self.states.size)
        weights = compute_weights(lax.stop_gradient(self.probabilities), self.pairs.size)
        # The appended entry serves pairs that have none.
        weights, successors = (jnp.pad(x, (0, 1)) for x in (weights, self.successors))
        preceding = jnp.pad(accumulate_weights(weights), (1, 0))

        def sample(state: Array, action: Array, key: PRNGKeyArray) -> tuple[Array, Array]:
            pair = _bisect(
                lambda pair: self.actions[pair] >= jnp.int32(action),
                pair_offsets[state],
                pair_offsets[state + 1] - 1,
            )
            start, stop = entry_offsets[pair], entry_offsets[pair + 1]

            def propose(level: Array) -> tuple[Array, Array]:
                entry = _bisect(lambda i: preceding[i + 1] - preceding[start] > level, start, stop)
                return entry, weights[entry]

            entry = sample_by_rejection(propose, preceding[stop] - preceding[start], key)
            if self.outcome_rewards is None:
                return successors[entry], self.pair_rewards[pair]
            return successors[entry], self.outcome_rewards.at[entry].get(mode="clip")

        return sample

    def _compute_rewards(self) -> Float[Array, "S A"]:
        is_available = self.pair_rewards != -jnp.inf
        table = self._scatter_pairs(jnp.where(is_available, self.pair_rewards, 0))
        counts = self._scatter_pairs(is_available.astype(jnp.int32))
        table = jnp.where(counts > 0, table, -jnp.inf)
        return jnp.where(self.terminal[:, None], table[:, :1], table)

    def _list_pairs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        states, rewards = np.asarray(self.states), np.asarray(self.pair_rewards)
        is_terminal, is_available = (
            np.asarray(self.nonterminal_mask)[states] == 0,
            rewards > -np.inf,
        )
        values = np.zeros(self.num_states, self.dtype)
        values[states[is_terminal & is_available]] = rewards[is_terminal & is_available]
        pairs = np.flatnonzero(~is_terminal & is_available)
        return states[pairs], np.asarray(self.actions)[pairs], rewards[pairs], values

    @property
    def _mixed_row_length(self) -> int:
        return self.width * self.max_row_length

    def _export_rows(self, states: np.ndarray, actions: np.ndarray) -> csr_array:
        return self._select_entries(states, actions)[0]

    def _list_outcomes(
        self, states: np.ndarray, actions: np.ndarray
    ) -> tuple[csr_array, np.ndarray] | None:
        if self.outcome_rewards is None:
            return None
        rows, entries = self._select_entries(states, actions)
        return rows, np.asarray(self.outcome_rewards)[entries]

    def _select_entries(
        self, states: np.ndarray, actions: np.ndarray
    ) -> tuple[csr_array, Int[np.ndarray, " N"]]:
        """The unmerged rows of these pairs, and the indices of their entries."""
        keys = np.asarray(self.states, np.int64) * self.width + np.asarray(self.actions)
        selected = np.searchsorted(keys, states.astype(np.int64) * self.width + actions)
        pairs = np.asarray(self.pairs)
        lengths = np.bincount(pairs, minlength=keys.size)
        offsets = compute_offsets(lengths[selected])
        shifts = compute_offsets(lengths)[selected].astype(np.int64) - offsets[:-1]
        # The entries of a restricted model are not sorted.
        entries = np.argsort(pairs, kind="stable")
        entries = entries[np.arange(offsets[-1]) + np.repeat(shifts, lengths[selected])]
        data = np.asarray(self.probabilities)[entries], np.asarray(self.successors)[entries]
        return csr_array((*data, offsets), (states.size, self.num_states)), entries

    def _compute_pair_expectations(self, values: Float[Array, " S"]) -> Float[Array, " L"]:
        terms = self.probabilities * take(values, self.successors)
        return scatter_add(self.states.size, self.pairs, terms)

    def _compute_pair_q_values(
        self, values: Float[Array, " S"], discount: Discount
    ) -> Float[Array, " L"]:
        weights = take(self.compute_discount_weights(discount), self.states)
        return self.pair_rewards + weights * self._compute_pair_expectations(values)

    def _scatter_pairs(self, per_pair: Shaped[Array, " L"]) -> Shaped[Array, "S A"]:
        """A table with zeros at unlisted pairs. The padding of a shard repeats one pair."""
        if self.width == 1 and per_pair.size == self.num_states:
            return per_pair[:, None]
        return jnp.zeros(self._shape, per_pair.dtype).at[self.states, self.actions].add(per_pair)

    def _get_pair_weights(self, policy: Policy) -> Float[Array, " L"]:
        """The probability that the policy gives to each pair."""
        if policy.ndim == 1:
            actions = jnp.where(self.terminal, 0, policy.astype(jnp.int32))
            return (take(actions, self.states) == self.actions).astype(self.dtype)
        weights = take(policy, (self.states, self.actions))
        is_first = (self.actions == 0).astype(self.dtype)
        return jnp.where(take(self.terminal, self.states), is_first, weights)

    def _average_pairs(
        self, per_pair: Float[Array, " L"], weights: Float[Array, " L"]
    ) -> Float[Array, " S"]:
        terms = weights * jnp.where(jnp.isinf(per_pair) & (weights == 0), 0, per_pair)
        return scatter_add(self.num_states, self.states, terms)


def _as_vector(arguments: Fields, name: str, length: int) -> CheckedArray:
    vector = as_array(arguments[name], name)
    if vector.shape != (length,):
        raise ModelError(f"{name} must have shape ({length},), not {vector.shape}.")
    return vector


def _gather(table: CheckedArray, *indices: Array) -> CheckedArray:
    """`table[indices]`, with indices that have not been checked yet."""
    xp = get_array_namespace(table, indices)
    clipped = (
        xp.clip(xp.asarray(index).astype(np.int32), 0, size - 1)
        for index, size in zip(indices, table.shape, strict=True)
    )
    return xp.asarray(table)[*clipped]


def _check_indices(
    checks: Checks, arguments: Fields, state_count: int, width: int
) -> tuple[Fields, Fields]:
    """The index lists as leaves, and as lists that are safe to gather with."""
    pair_count, entry_count = np.size(arguments["states"]), np.size(arguments["pairs"])
    lengths = pair_count, pair_count, entry_count, entry_count
    bounds = state_count, width, pair_count, state_count
    inputs, indices = {}, {}
    for name, length, bound in zip(_INDEX_FIELDS, lengths, bounds, strict=True):
        inputs[name], indices[name] = checks.check_indices(
            _as_vector(arguments, name, length), bound, True, lambda i, name=name: f"{name}[{i}]"
        )
    xp = get_array_namespace(indices)
    state_steps, action_steps, pair_steps = (xp.diff(indices[x]) for x in _INDEX_FIELDS[:3])
    checks.require(
        (state_steps == 1) | (state_steps == 0) & (action_steps > 0),
        lambda i: f"Pairs {i} and {i + 1} are not in order, or skip a state.",
    )
    checks.require(
        (indices["states"][0] == 0) & (indices["states"][-1] == state_count - 1),
        lambda: f"The pairs must run from state 0 to state {state_count - 1}.",
    )
    checks.require(pair_steps >= 0, lambda i: f"Entries {i} and {i + 1} are not in order.")
    return inputs, indices


def _summarize_indices(
    checks: Checks, indices: Fields, state_count: int, arguments: Fields
) -> Fields:
    """The graph summary and the static sizes: computed if concrete, and otherwise checked."""
    states, pairs = indices["states"], indices["pairs"]
    width, *bounds = arguments["sizes"]
    if is_traced(indices):
        lengths = scatter_add(states.size, pairs, jnp.ones(pairs.size, jnp.int32))
        longest = jax.ops.segment_max(lengths, states, state_count)
        checks.require((longest.max() <= bounds[0]) & (longest.sum() <= bounds[1]), str)
        graph = arguments["graph"].clip_indices()
    else:
        max_lengths = np.zeros(state_count, np.intp)
        np.maximum.at(max_lengths, states, np.bincount(pairs, minlength=states.size))
        bounds = [int(max_lengths.max()), int(max_lengths.sum())]
        offsets = compute_offsets(np.bincount(states[pairs], minlength=state_count))
        graph = summarize_graph(offsets, indices["successors"])
    return {"graph": graph} | dict(zip(PairsMDP._static, (width, *bounds), strict=True))


def _bisect(
    predicate: Callable[[Array], Bool[Array, ""]], low: Int[Array, ""], high: Int[Array, ""]
) -> Int[Array, ""]:
    """The first index from `low` at which a monotone `predicate` holds, or else `high`."""

    def halve(interval: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = interval
        holds = predicate(middle := low + (high - low) // 2)
        return jnp.where(holds, low, middle + 1), jnp.where(holds, middle, high)

    return lax.while_loop(lambda interval: interval[0] < interval[1], halve, (low, high))[0]
