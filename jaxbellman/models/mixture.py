"""A policy on a model that has no table whose rows could be selected or mixed."""

import jax
import numpy as np
from jax import Array
from jaxtyping import Float
lazy from scipy.sparse import csr_array

from jaxbellman.linalg.operator import Entries
from jaxbellman.models.base import MDP, Policy, TermFunction
from jaxbellman.models.structure import ModelStructure


class Mixture(MDP):
    """The validated one-action model that takes the actions of `model` with `action_weights`."""

    _arrays = ("model", "action_weights", *MDP._arrays)
    model: MDP
    action_weights: Float[Array, "S A"]

    @classmethod
    def from_policy(cls, model: MDP, policy: Policy) -> Mixture:
        weights = policy
        if policy.ndim == 1:
            weights = jax.nn.one_hot(policy, model.num_actions, dtype=model.dtype)
        return cls._from_validated_fields(
            model=model, action_weights=weights, **model._restrict_fields(policy)
        )

    @property
    def structure(self) -> ModelStructure:
        inner = self.model.structure
        return inner._replace(num_actions=1, row_width=inner.row_width * inner.num_actions)

    def compute_expected_values(self, values: Float[Array, " S"]) -> Float[Array, "S 1"]:
        expected = self.model.compute_expected_values(values)
        return (self.action_weights * expected).sum(axis=1, keepdims=True)

    def restrict(self, policy: Policy) -> Mixture:
        return self

    def sum_over_outcomes(  # type: ignore[override]
        self,
        compute_terms: TermFunction,
        values: Float[Array, " S"],
        **options: Array,
    ) -> tuple[Float[Array, "S 1"], ...]:
        sums = self.model.sum_over_outcomes(compute_terms, values, self.action_weights, **options)
        return tuple(by_action.sum(axis=1, keepdims=True) for by_action in sums)

    def describe_entries(self, action_weights: Float[Array, "S 1"]) -> Entries | None:
        return self.model.describe_entries(action_weights * self.action_weights)

    def _export_rows(self, states: np.ndarray, actions: np.ndarray) -> csr_array:
        weights = np.asarray(self.action_weights)[states]
        rows, actions = np.nonzero(weights)
        entries = weights[rows, actions], (rows, np.arange(rows.size))
        return csr_array(entries, (states.size, rows.size)) @ self.model._export_rows(
            states[rows], actions
        )
