"""Models stored as an (S, A, S') tensor."""

from collections.abc import Callable, Mapping
from typing import Any

import chex
import numpy as np
from jax import Array
from jaxtyping import Float, Int, PRNGKeyArray
lazy from scipy.sparse import csr_array

from jaxbellman._backend.arrays import compute_sums, take
from jaxbellman._backend.kernels import matvec
from jaxbellman._backend.memory import check_memory
from jaxbellman._backend.platform import matmul
from jaxbellman.errors import ModelError
from jaxbellman.linalg.operator import DenseEntries
from jaxbellman.models.base import MDP, Policy, TermFunction
from jaxbellman.models.choice import select_actions
from jaxbellman.models.fields import Fields
from jaxbellman.models.sampling import Sampler, sample_index
from jaxbellman.models.structure import Layout, ModelStructure
from jaxbellman.models.tabular import check_table
from jaxbellman.models.validation import ArrayInput, Checks, as_numbers, infer_float_dtype


class DenseMDP(MDP):
    """A model given by `transitions[s, a, s']`.

    Args:
        transitions: (S, A, S') probabilities.
        rewards: (S,), (S, A) or (S, A, S'). A reward of -inf marks an unavailable action.
        mask: (S, A), true where an action is available.
        terminal: (S,), true where the process ends.

    Raises:
        ModelError: for invalid concrete input.

    Example:
        >>> jb.DenseMDP([[[0.5, 0.5]], [[0.0, 1.0]]], rewards=[1.0, 0.0]).num_states
        2
    """

    parameter_fields = ("transitions",)
    _arrays = ("row_scale", "outcome_rewards", *MDP._arrays)
    _has_accurate_row_sums = True

    # The tensor is never normalized, so that validation under `jit` does not copy it.
    transitions: Float[Array, "S A S"]
    row_scale: Float[Array, "S A"] | None = None  # 1 / row sum, or None for normalized rows

    def __init__(
        self,
        transitions: ArrayInput,
        rewards: ArrayInput,
        *,
        mask: ArrayInput | None = None,
        terminal: ArrayInput | None = None,
    ) -> None:
        super().__init__(rewards, mask=mask, terminal=terminal, transitions=transitions)

    def _build(self, checks: Checks, **arguments: Any) -> tuple[Fields, Fields]:
        transitions = arguments.pop("transitions")
        dtype = infer_float_dtype(transitions, arguments["rewards"])
        # Only the model's own leaf is known to have no NaN at an unavailable action.
        copy = not arguments.pop("is_leaf", False)
        shape = (transitions := as_numbers(transitions, "transitions", dtype)).shape
        if len(shape) != 3 or shape[0] != shape[2]:
            hint = " For the axis order (A, S, S'), use from_mdptoolbox."
            raise ModelError(
                f"transitions must have the axis order (S, A, S'), but the shape is {shape}."
                + (hint if len(shape) == 3 and shape[1] == shape[2] else "")
            )
        advice = "Use a SparseMDP, from_pairs, a FactoredMDP or a FunctionalMDP."
        check_memory(transitions.size * dtype.itemsize, f"A dense model of shape {shape}", advice)
        table = check_table(checks, shape, dtype, transitions, **arguments, copy=copy)
        row_scale, rounding = table.rows.compute_scales()
        derived = {"row_scale": row_scale, "rounding": table.derived["rounding"] + rounding}
        return table.inputs | {"transitions": table.rows.stored}, table.derived | derived

    def _get_arguments(self, checks: Checks, changes: Mapping[str, Any]) -> Fields:
        return super()._get_arguments(checks, changes) | {"is_leaf": "transitions" not in changes}

    @property
    def structure(self) -> ModelStructure:
        shape, dtype = self.transitions.shape, self.transitions.dtype
        return ModelStructure(shape[-3], shape[-2], dtype, Layout.DENSE, shape[-1], True)

    def compute_expected_values(self, values: Float[Array, " S"]) -> Float[Array, "S A"]:
        chex.assert_shape(values, self.transitions.shape[-1:])
        products = matvec(self.transitions.reshape(-1, values.size), values)
        products = products.reshape(self.transitions.shape[:2])
        return products if self.row_scale is None else products * self.row_scale

    def restrict(self, policy: Policy) -> DenseMDP:
        fields = self._restrict_fields(policy)
        if policy.ndim == 2:
            weights = policy if self.row_scale is None else policy * self.row_scale
            rows = matmul(weights[:, None], self.transitions)
            return self._from_validated_fields(transitions=rows, **fields)
        rows = select_actions(self.transitions, policy)[:, None]
        # Scaling the rows here would turn their copy into a slower loop.
        row_scale = (
            None if self.row_scale is None else select_actions(self.row_scale, policy)[:, None]
        )
        return self._from_validated_fields(transitions=rows, row_scale=row_scale, **fields)

    def select_pairs(self, pairs: Int[Array, " N"]) -> Callable[[Array], Float[Array, " N"]]:
        """The map from values to the expected values of the pairs with flat indices s × A + a."""
        rows = take(self.transitions.reshape(-1, self.transitions.shape[-1]), pairs)
        scale = 1 if self.row_scale is None else take(self.row_scale.ravel(), pairs)
        return lambda values: scale * matmul(rows, values)

    def sum_over_outcomes(  # type: ignore[override]
        self,
        compute_terms: TermFunction,
        values: Float[Array, " S"],
        state_values: Float[Array, " S"] | None = None,
    ) -> tuple[Float[Array, "S A"], ...]:
        state_values = values if state_values is None else state_values
        terms = compute_terms(self.transitions, values[None, None], state_values[:, None, None])
        return compute_sums(terms)

    def describe_entries(self, action_weights: Float[Array, "S 1"]) -> DenseEntries:
        weights = action_weights if self.row_scale is None else action_weights * self.row_scale
        return DenseEntries(weights[:, 0], self.transitions[:, 0])

    def build_sampler(self) -> Sampler:
        def sample(state: Array, action: Array, key: PRNGKeyArray) -> tuple[Array, Array]:
            successor = sample_index(self.transitions[state, action], key)
            if self.outcome_rewards is None:
                return successor, self.rewards[state, action]
            return successor, self.outcome_rewards[state, action, successor]

        return sample

    @property
    def _mixed_row_length(self) -> int:
        return self.transitions.shape[-1]

    def _export_rows(self, states: np.ndarray, actions: np.ndarray) -> csr_array:
        rows = csr_array(np.asarray(self.transitions)[states, actions])
        if self.row_scale is not None:
            scales = np.repeat(np.asarray(self.row_scale)[states, actions], np.diff(rows.indptr))
            rows.data = np.maximum(rows.data * scales, np.finfo(self.dtype).tiny)
        return rows

    def _list_outcomes(
        self, states: np.ndarray, actions: np.ndarray
    ) -> tuple[csr_array, np.ndarray] | None:
        if self.outcome_rewards is None:
            return None
        rows = self._export_rows(states, actions)
        pairs = np.repeat(np.arange(states.size), np.diff(rows.indptr))
        return rows, np.asarray(self.outcome_rewards)[states[pairs], actions[pairs], rows.indices]
