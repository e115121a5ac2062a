"""The results of the solvers, and what they share."""

import ast
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, dataclass_transform

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxbellman.errors import ModelError
from jaxbellman.models.arguments import StateLike, check_count, get_index
from jaxbellman.models.labels import CoordinateLabels, Labels
from jaxbellman.solvers.status import Status


class BaseSolution:
    """Methods common to every solution. Under `vmap`, each array has leading batch axes."""

    # Subclasses declare these as fields, each in its own order.
    policy: Array
    status: Array
    labels: Labels | None

    @property
    def converged(self) -> Bool[Array, "..."]:
        """Whether `status` is `Status.CONVERGED`."""
        return self.status == Status.CONVERGED.value

    @property
    def horizon(self) -> int | None:
        """The number of periods, or None if there is no limit."""
        return None

    def get_policy(self) -> Array:
        """Return the policy that was solved for: `probabilities` if it has them, else `policy`."""
        probabilities = getattr(self, "probabilities", None)
        return self.policy if probabilities is None else probabilities

    def action_of(self, state: StateLike) -> Hashable | np.ndarray:
        """Return the label, or index, of the action in `policy` at `state`.

        A failed solve gives -1. A batch gives a NumPy array with one action for each member.
        """
        return self._get_action_labels(self._select_state(self.policy, state))

    def _select_state(self, array: Array, state: StateLike) -> Array:
        index = get_index(state, self.labels, array.shape[-1])
        if isinstance(index, np.ndarray):
            return array[..., int(index)]
        # A traced index is not checked, and labels that differ within a batch give one a member.
        index = jnp.expand_dims(index, range(index.ndim, array.ndim))
        return jnp.take_along_axis(array, index, -1, "fill", wrap_negative_indices=False)[..., 0]

    def _get_action_labels(self, actions: Array) -> Hashable | np.ndarray:
        indices = np.maximum(np.asarray(actions), -1)
        if not self.labels:
            return indices if indices.ndim else int(indices)
        return np.fromiter([*self.labels.actions, -1], object)[indices]


def _register_serialization[T](
    cls: type[T],
    to_literal: Callable[[Any], object] = tuple,
    from_literal: Callable[[Any], object] = tuple,
) -> type[T]:
    """Let `jax.export` serialize the static part of a pytree node, as a Python literal."""

    def serialize(metadata: object) -> bytes:
        with np.printoptions(legacy="1.25"):  # NumPy scalars then print as Python's do.
            text = repr(to_literal(metadata))
        try:
            ast.literal_eval(text)
        except ValueError, SyntaxError:
            raise ModelError(
                "To be serialized, labels must be text, numbers, None or tuples of those."
            ) from None
        return text.encode()

    return jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"jaxbellman.{cls.__name__}",
        serialize_auxdata=serialize,
        deserialize_auxdata=lambda data: from_literal(ast.literal_eval(data.decode())),
    )


_register_serialization(Labels, attrgetter("states", "actions"), lambda names: Labels(*names))
_register_serialization(
    CoordinateLabels,
    attrgetter("actions"),
    lambda actions: CoordinateLabels(None, actions).tree_flatten()[1],
)


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def register_solution[T](cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass and a pytree that `jax.export` can serialize."""
    return _register_serialization(jax.tree_util.register_dataclass(dataclass(frozen=True)(cls)))


@register_solution
class Solution(BaseSolution):
    """The result of `solve` or `evaluate`. Every function that takes a policy accepts it.

    Attributes:
        values: (S,) values.
        policy: (S,) greedy actions; for a stochastic policy, the most likely ones.
        error_bound: a bound on the largest error of `values`, rounding included.
        status: a `Status`, as an integer.
        iterations: the number of Bellman backups of the whole model.
        labels: the model's labels.
        probabilities: the (S, A) policy if it is stochastic, and else None.
        temperature: the temperature of the solve, or None.
    """

    values: Float[Array, "*batch S"]
    policy: Int[Array, "*batch S"]
    error_bound: Float[Array, "*batch"]
    status: Int[Array, "*batch"]
    iterations: Int[Array, "*batch"]
    labels: Labels | None = None
    probabilities: Float[Array, "*batch S A"] | None = None
    temperature: Float[Array, "*batch"] | None = None

    def value_of(self, state: StateLike) -> Float[Array, "*batch"]:
        """Return the value of `state`, which is a label or an index."""
        return self._select_state(self.values, state)


@register_solution
class FiniteSolution(BaseSolution):
    """The result of `solve_finite`.

    Attributes:
        values: (H + 1, S) values from each period on. The last row holds the terminal values.
        policy: (H, S) greedy actions.
        error_bound: a bound on the largest error in any period, rounding included.
        status: a `Status`, as an integer.
        labels: the model's labels.
        probabilities: the (H, S, A) softmax policy of a solve at a temperature, and else None.
        temperature: the temperature of the solve, or None.
        time_varying: whether the solve was given one model for each period.
    """

    values: Float[Array, "*batch H+1 S"]
    policy: Int[Array, "*batch H S"]
    error_bound: Float[Array, "*batch"]
    status: Int[Array, "*batch"]
    labels: Labels | None = None
    probabilities: Float[Array, "*batch H S A"] | None = None
    temperature: Float[Array, "*batch"] | None = None
    time_varying: bool = field(default=False, metadata={"static": True})

    @property
    def horizon(self) -> int:
        """The number of periods, H."""
        return self.policy.shape[-2]

    def value_of(self, state: StateLike, period: int = 0) -> Float[Array, "*batch"]:
        """Return the value of `state`, a label or an index, from `period` (0 to H) on."""
        return self._select_state(_select_period(self.values, period), state)

    def action_of(self, state: StateLike, period: int = 0) -> Hashable | np.ndarray:
        """Return the label, or index, of the action in `policy` at `state` in `period`.

        A failed solve gives -1. A batch gives a NumPy array with one action for each member.
        """
        actions = self._select_state(_select_period(self.policy, period), state)
        return self._get_action_labels(actions)


@register_solution
class AverageSolution(BaseSolution):
    """The result of `solve_average`.

    Attributes:
        gain: (S,) long-run reward per step, from each state.
        bias: (S,) total by which the rewards exceed the gain. It has no error bound.
        policy: (S,) actions that earn the gain.
        error_bound: a bound on the largest error of `gain`, rounding included.
        status: a `Status`, as an integer.
        iterations: the number of Bellman backups of the whole model.
        labels: the model's labels.
    """

    gain: Float[Array, "*batch S"]
    bias: Float[Array, "*batch S"]
    policy: Int[Array, "*batch S"]
    error_bound: Float[Array, "*batch"]
    status: Int[Array, "*batch"]
    iterations: Int[Array, "*batch"]
    labels: Labels | None = None

    def gain_of(self, state: StateLike) -> Float[Array, "*batch"]:
        """Return the gain of `state`, which is a label or an index."""
        return self._select_state(self.gain, state)


def _select_period(array: Array, period: int) -> Array:
    if (period := check_count(period, "period")) >= array.shape[-2]:
        raise ModelError(f"The period is {period}. It must be below {array.shape[-2]}.")
    return array[..., period, :]
