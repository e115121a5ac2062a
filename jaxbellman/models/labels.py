"""Labels of states and actions."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxbellman.errors import ModelError


@jax.tree_util.register_static
class Labels:
    """The labels of a model's states and actions, in index order. A pytree without leaves."""

    def __init__(self, states: Iterable[Hashable], actions: Iterable[Hashable]) -> None:
        self._states, self.actions = tuple(states), tuple(actions)

    @property
    def states(self) -> tuple[Hashable, ...]:
        return self._states

    @property
    def is_concrete(self) -> bool:
        """Whether `states` can be read."""
        return True

    def get_state_index(self, label: Hashable) -> int | Int[Array, "..."]:
        if label not in self._state_indices:
            raise ModelError(f"The model has no state {label!r}.")
        return self._state_indices[label]

    @cached_property
    def _state_indices(self) -> dict[Hashable, int]:
        return {label: index for index, label in enumerate(self.states)}

    @cached_property
    def _hash(self) -> int:
        return hash((self.states, self.actions))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Labels):
            return NotImplemented
        return self is other or (self.states, self.actions) == (other.states, other.actions)


@jax.tree_util.register_pytree_node_class
class CoordinateLabels(Labels):
    """Labels that are tuples of integers, stored as a pytree leaf.

    Models that differ only in `coordinates` have one tree structure. They can be stacked, they
    share compiled code, and each member of a batch keeps its own labels.
    """

    def __init__(self, coordinates: Any, actions: Iterable[Hashable]) -> None:
        self.coordinates, self.actions = coordinates, tuple(actions)

    @property
    def is_concrete(self) -> bool:
        return self._shared_coordinates is not None

    @cached_property
    def states(self) -> tuple[Hashable, ...]:
        if self._shared_coordinates is None:
            raise ModelError(
                "The state labels are traced, or differ between the members of a batch. Read "
                "them outside jit, from one member: jax.tree.map(lambda x: x[0], batch)."
            )
        return tuple(zip(*self._shared_coordinates.T.tolist(), strict=True))

    def get_state_index(self, label: Hashable) -> int | Int[Array, "..."]:
        """Return the index of `label`: one for each batch member, and S where it is absent."""
        if self.is_concrete:
            return super().get_state_index(label)
        target, (state_count, rank) = np.asarray(label), self.coordinates.shape[-2:]
        if target.shape != (rank,) or target.dtype.kind not in "iu":
            raise ModelError(f"The model has no state {label!r}.")
        target = np.broadcast_to(target.astype(self.coordinates.dtype), self.coordinates.shape)
        matches = jnp.all(self.coordinates == target, axis=-1)
        return jnp.where(matches.any(axis=-1), matches.argmax(axis=-1), state_count)

    @cached_property
    def _shared_coordinates(self) -> np.ndarray | None:
        """The (S, rank) coordinates, if they are concrete and equal in all batch members."""
        if isinstance(self.coordinates, jax.core.Tracer | jax.ShapeDtypeStruct):
            return None
        members = np.asarray(self.coordinates).reshape(-1, *self.coordinates.shape[-2:])
        return members[0] if (members == members[0]).all() else None

    def tree_flatten(self) -> tuple[tuple[Any], _CoordinateMetadata]:
        origin = self if isinstance(self.coordinates, np.ndarray) else None
        return (self.coordinates,), _CoordinateMetadata(self.actions, origin)

    @classmethod
    def tree_unflatten(cls, metadata: _CoordinateMetadata, leaves: Any) -> CoordinateLabels:
        (coordinates,), origin = leaves, metadata.origin
        # `jax.eval_shape` of a builder keeps the labels that the builder computed on the host.
        is_abstract = isinstance(coordinates, jax.ShapeDtypeStruct)
        if origin and is_abstract and coordinates.shape == origin.coordinates.shape:
            return origin
        return cls(coordinates, metadata.actions)


@dataclass(frozen=True)
class _CoordinateMetadata:
    actions: tuple[Hashable, ...]
    origin: CoordinateLabels | None = field(default=None, compare=False, repr=False)


def format_state(labels: Labels | None, state: int, action: int | None = None) -> str:
    """Format a state, or a state and an action, for an error message."""
    state_label = labels.states[state] if labels and labels.is_concrete else int(state)
    if action is None:
        return f"state {state_label!r}"
    return f"state {state_label!r}, action {labels.actions[action] if labels else int(action)!r}"
