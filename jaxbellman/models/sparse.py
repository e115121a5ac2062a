"""Models stored as (S, A, K) lists of successors."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int, PRNGKeyArray
lazy from scipy.sparse import csr_array

from jaxbellman._backend.arrays import compute_sums, take
from jaxbellman._backend.kernels import read_entry
from jaxbellman._backend.memory import check_memory
from jaxbellman._backend.tracing import is_traced
from jaxbellman.errors import ModelError
from jaxbellman.graph.rows import compute_offsets
from jaxbellman.graph.summary import GraphSummary, build_trivial_summary, summarize_graph
from jaxbellman.linalg.operator import CoordinateEntries
from jaxbellman.models.base import MDP, Policy, TermFunction
from jaxbellman.models.choice import select_actions
from jaxbellman.models.fields import Fields
from jaxbellman.models.rounding import CheckedArray
from jaxbellman.models.sampling import Sampler, sample_index
from jaxbellman.models.structure import Layout, ModelStructure
from jaxbellman.models.tabular import check_table
from jaxbellman.models.validation import ArrayInput, Checks, as_array, as_numbers, infer_float_dtype

# Up to this many successors, a sum of column gathers is several times as fast as a reduction.
_MAX_UNROLLED_WIDTH = 16


class SparseMDP(MDP):
    """A model in which each action has K possible successors.

    Args:
        successors: (S, A, K) next states. The probabilities of a repeated one add up.
        probabilities: (S, A, K). Pad short rows with zeros.
        rewards: (S,), (S, A) or (S, A, K). A reward of -inf marks an unavailable action.
        mask: (S, A), true where an action is available.
        terminal: (S,), true where the process ends.

    Raises:
        ModelError: for invalid concrete input.

    Example:
        >>> jb.SparseMDP([[[1]], [[0]]], [[[1.0]], [[1.0]]], rewards=[1.0, 0.0]).num_states
        2
    """

    parameter_fields = ("successors", "probabilities")
    _input_arrays = ("graph", *MDP._input_arrays)
    _arrays = ("graph", "outcome_rewards", *MDP._arrays)
    _has_accurate_row_sums = True

    successors: Int[Array, "S A K"]
    probabilities: Float[Array, "S A K"]
    graph: GraphSummary

    def __init__(
        self,
        successors: ArrayInput,
        probabilities: ArrayInput,
        rewards: ArrayInput,
        *,
        mask: ArrayInput | None = None,
        terminal: ArrayInput | None = None,
    ) -> None:
        rows = {"successors": successors, "probabilities": probabilities}
        super().__init__(rewards, mask=mask, terminal=terminal, **rows)

    def _build(self, checks: Checks, **arguments: Any) -> tuple[Fields, Fields]:
        dtype = arguments.pop(
            "dtype", infer_float_dtype(arguments["probabilities"], arguments["rewards"])
        )
        successors = as_array(arguments.pop("successors"), "successors")
        probabilities = as_numbers(arguments.pop("probabilities"), "probabilities", dtype)
        graph, shape = arguments.pop("graph", None), probabilities.shape
        if successors.ndim != 3 or successors.shape != shape:
            raise ModelError(
                "successors and probabilities must share one shape (S, A, K), "
                f"not {successors.shape} and {shape}."
            )
        byte_count = probabilities.size * (dtype.itemsize + 4)
        check_memory(byte_count, f"A sparse model of shape {shape}", "Use a FunctionalMDP.")
        table = check_table(checks, shape, dtype, probabilities, **arguments)
        stored_successors, successors = checks.check_indices(
            successors,
            shape[0],
            table.is_used[..., None],
            lambda state, action, _: f"A successor at {checks.format_state(state, action)}",
        )
        probabilities, rounding = table.rows.normalize()
        if not is_traced(successors):
            is_nonterminal = table.derived["nonterminal_mask"] > 0
            graph = _summarize_successors(successors, probabilities, table.is_used, is_nonterminal)
        elif graph is None or np.shape(graph.order) != shape[:1]:
            graph = build_trivial_summary(shape[0], successors.size)
        else:
            graph = graph.clip_indices()
        inputs = {"successors": stored_successors, "probabilities": table.rows.stored}
        derived = {"successors": successors, "probabilities": probabilities}
        derived["rounding"] = table.derived["rounding"] + rounding
        return table.inputs | inputs | {"graph": graph}, table.derived | derived

    def _get_arguments(self, checks: Checks, changes: Mapping[str, Any]) -> Fields:
        graph = None if "successors" in changes else self.graph
        return super()._get_arguments(checks, changes) | {"graph": graph}

    @property
    def structure(self) -> ModelStructure:
        width = self.successors.shape[-1]
        return super().structure._replace(layout=Layout.PADDED, row_width=width, has_outcomes=True)

    def compute_expected_values(self, values: Float[Array, " S"]) -> Float[Array, "S A"]:
        return compute_weighted_sum(self.probabilities, self.successors, values)

    def restrict(self, policy: Policy) -> SparseMDP:
        if policy.ndim == 1:
            rows = (
                select_actions(self.successors, policy),
                select_actions(self.probabilities, policy),
            )
        else:
            rows = self.successors, self.probabilities * policy[..., None]
        successors, probabilities = (row.reshape(self.num_states, 1, -1) for row in rows)
        return SparseMDP._from_validated_fields(
            successors=successors,
            probabilities=probabilities,
            graph=self.graph,
            **self._restrict_fields(policy),
        )

    def sum_over_outcomes(  # type: ignore[override]
        self,
        compute_terms: TermFunction,
        values: Float[Array, " S"],
        state_values: Float[Array, " S"] | None = None,
    ) -> tuple[Float[Array, "S A"], ...]:
        state_values = values if state_values is None else state_values
        next_values = take(values, self.successors)
        terms = compute_terms(self.probabilities, next_values, state_values[:, None, None])
        return compute_sums(terms)

    def describe_entries(self, action_weights: Float[Array, "S 1"]) -> CoordinateEntries:
        states = jnp.arange(self.num_states, dtype=jnp.int32)[:, None]
        values = action_weights * self.probabilities[:, 0]
        return CoordinateEntries(states, self.successors[:, 0], values, self.graph.aggregation)

    def read_state(
        self, state: Int[Array, ""]
    ) -> tuple[Float[Array, " A"], Callable[[Array], Float[Array, " A"]]]:
        """One state's rewards, and the map from values to its expected next values."""
        rows = read_entry(self.probabilities, state), read_entry(self.successors, state)
        return read_entry(self.rewards, state), partial(compute_weighted_sum, *rows)

    def compute_self_loop_probabilities(self) -> Float[Array, " S"]:
        """Each state's smallest self-loop probability among its available actions."""
        is_loop = self.successors == jnp.arange(self.num_states, dtype=jnp.int32)[:, None, None]
        probabilities = jnp.sum(jnp.where(is_loop, self.probabilities, 0), axis=-1)
        return jnp.min(jnp.where(self.mask, probabilities, 1), axis=-1)

    def build_sampler(self) -> Sampler:
        def sample(state: Array, action: Array, key: PRNGKeyArray) -> tuple[Array, Array]:
            outcome = state, action, sample_index(self.probabilities[state, action], key)
            if self.outcome_rewards is None:
                return self.successors[outcome], self.rewards[state, action]
            return self.successors[outcome], self.outcome_rewards[outcome]

        return sample

    @property
    def _mixed_row_length(self) -> int:
        return self.num_actions * self.successors.shape[-1]

    def _export_rows(self, states: np.ndarray, actions: np.ndarray) -> csr_array:
        pairs, width = states * self.num_actions + actions, self.successors.shape[-1]
        tables = (np.asarray(x).reshape(-1, width) for x in (self.successors, self.probabilities))
        successors, probabilities = (table.take(pairs, axis=0) for table in tables)
        return build_csr_rows(successors, probabilities, self.num_states)

    def _list_outcomes(
        self, states: np.ndarray, actions: np.ndarray
    ) -> tuple[csr_array, np.ndarray] | None:
        if self.outcome_rewards is None:
            return None
        rewards = np.asarray(self.outcome_rewards)[states, actions]
        return self._export_rows(states, actions), rewards.ravel()


def compute_weighted_sum(probabilities: Array, successors: Array, values: Array) -> Array:
    """Σₖ probabilities[..., k] × values[successors[..., k]]. Both may end in a batch axis."""
    width, axis = successors.shape[-1], successors.ndim - 1
    if width > _MAX_UNROLLED_WIDTH:
        return jnp.sum(probabilities * take(values, successors), axis=axis)
    columns = [lax.index_in_dim(probabilities, k, axis, keepdims=False) for k in range(width)]
    terms = [column * take(values, successors[..., k]) for k, column in enumerate(columns)]
    return sum(terms[1:], terms[0])


def build_csr_rows(
    successors: Int[np.ndarray, "R K"], probabilities: Float[np.ndarray, "R K"], state_count: int
) -> csr_array:
    """A CSR array that keeps the order, the repeats and the zeros of padded rows."""
    row_count, width = successors.shape
    offsets = compute_offsets(np.full(row_count, width))
    return csr_array((probabilities.ravel(), successors.ravel(), offsets), (row_count, state_count))


def _summarize_successors(
    successors: Int[CheckedArray, "S A K"],
    probabilities: Float[CheckedArray, "S A K"],
    is_used: Bool[CheckedArray, "S A"],
    is_nonterminal: Bool[CheckedArray, " S"],
) -> GraphSummary:
    """Summarize the graph in which each transition that is known not to occur is a self-loop."""
    states = np.arange(len(successors), dtype=np.int32)[:, None, None]
    for can_occur in probabilities, is_used[..., None], is_nonterminal[:, None, None]:
        if not is_traced(can_occur) and not can_occur.min() > 0:
            successors = np.where(can_occur, successors, states)
    offsets = compute_offsets(np.full(states.size, successors[0].size))
    return summarize_graph(offsets, np.ravel(successors))
