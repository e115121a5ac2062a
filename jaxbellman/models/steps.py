"""A user's step function: tracing it, evaluating it on blocks of pairs, and checking its output."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import ArrayLike, Bool, Float, Int, PyTree

from jaxbellman._backend.programs import TracedFunction, trace_function
from jaxbellman._backend.tracing import get_concrete_values
from jaxbellman.errors import ModelError
from jaxbellman.models.validation import (
    describe_invalid_row,
    describe_row,
    get_row_tolerance,
    infer_float_dtype,
    is_distribution,
)

# (params, state, action, event) -> (next state, probability, reward)
type StepFunction = Callable[
    [PyTree, Int[Array, " D"], Int[Array, ""], Int[Array, ""]],
    tuple[ArrayLike, ArrayLike, ArrayLike],
]


class Outcomes(NamedTuple):
    """The outcomes of events. A successor is a flat index, or -1 outside the state space."""

    successors: Int[Array, "*N"]
    probabilities: Float[Array, "*N"]
    rewards: Float[Array, "*N"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Dynamics:
    """A traced step function, and the ranges of its arguments."""

    step: TracedFunction
    state_shape: tuple[int, ...] = field(metadata={"static": True})
    num_actions: int = field(metadata={"static": True})
    num_events: int = field(metadata={"static": True})
    is_negated: bool = field(default=False, metadata={"static": True})

    @property
    def num_states(self) -> int:
        return prod(self.state_shape)

    @property
    def dtype(self) -> np.dtype:
        return infer_float_dtype(*self.step.output_shapes[1:])

    @property
    def probability_dtype(self) -> np.dtype:
        """The dtype that `step` computes probabilities in, if that is a floating one."""
        output = self.step.output_shapes[1]
        is_typed = jnp.issubdtype(output.dtype, jnp.floating) and not output.weak_type
        return output.dtype if is_typed else self.dtype

    def check_params(self, params: PyTree) -> None:
        """Raise unless `params` can stand for the arrays that the step was traced with."""
        expected = self.step.program.input_tree.children()[0]
        if (structure := jax.tree.structure(params)) != expected:
            raise ModelError(f"params must have the structure {expected}, not {structure}.")
        leaves = jax.tree.leaves((self.step.constants, params))
        for given, traced in zip(
            map(jax.typeof, leaves), self.step.program.jaxpr.in_avals, strict=False
        ):
            is_exact = given.dtype == traced.dtype or (
                jnp.issubdtype(traced.dtype, jnp.floating)
                and (given.weak_type or given.dtype.kind != "f" or given.dtype < traced.dtype)
                or given.dtype.kind == traced.dtype.kind == "i"
            )
            if given.shape != traced.shape or not is_exact:
                raise ModelError(
                    f"step was traced with an array of {traced.str_short()}, which is now "
                    f"{given.str_short()}. Build a new FunctionalMDP."
                )

    def get_coordinates(self, state: Int[Array, ""]) -> Int[Array, " D"]:
        strides = [prod(self.state_shape[axis + 1 :]) for axis in range(len(self.state_shape))]
        return jnp.stack(
            [
                lax.rem(lax.div(state, jnp.int32(stride)), jnp.int32(size))
                for stride, size in zip(strides, self.state_shape, strict=True)
            ]
        )

    def compute_outcome(
        self, params: PyTree, coordinates: Int[Array, " D"], action: Array, event: Array
    ) -> Outcomes:
        """One step, with a flat successor and numbers in `dtype`."""
        next_state, *numbers = self.step(params, coordinates, action, event)
        # A narrow dtype could not hold the size of an axis.
        next_state = next_state.reshape(-1).astype(f"int{max(8 * next_state.itemsize, 32)}")
        index, is_inside = jnp.int32(0), jnp.array(True)
        for axis, size in enumerate(self.state_shape):
            index = index * size + next_state[axis].astype(jnp.int32)
            is_inside &= (next_state[axis] >= 0) & (next_state[axis] < size)
        probability, reward = (number.reshape(()).astype(self.dtype) for number in numbers)
        if self.is_negated:
            reward = jnp.where(jnp.isinf(reward), reward, 0 - reward)
        return Outcomes(jnp.where(is_inside, index, -1), probability, reward)

    def map_pairs[Result](
        self,
        function: Callable[[Array, PyTree, Array], Result],
        states: Int[Array, " N"],
        per_state: PyTree,
        per_pair: Int[Array, "A #N"],
    ) -> Result:
        """(A, N) results of `function(coordinates, per_state entry, action)`.

        `vmap` computes only once what does not depend on the action, or on the state.
        """
        action_axis = None if per_pair.shape[1] == 1 else 0
        coordinates = jax.vmap(self.get_coordinates, out_axes=1)(states)
        mapped = jax.vmap(jax.vmap(function, (1, 0, action_axis)), (None, None, 0))
        return mapped(coordinates, per_state, per_pair[:, 0] if action_axis is None else per_pair)

    def compute_outcomes(
        self, params: PyTree, states: Int[Array, " N"], actions: Int[Array, "A #N"]
    ) -> Outcomes:
        """The (E, A, N) outcomes of all events."""

        def compute_event(event: Array) -> Outcomes:
            def compute_pair(coordinates: Array, _: None, action: Array) -> Outcomes:
                return self.compute_outcome(params, coordinates, action, event)

            return self.map_pairs(compute_pair, states, None, actions)

        return jax.vmap(compute_event)(jnp.arange(self.num_events, dtype=jnp.int32))

    def find_invalid_pairs(self, outcomes: Outcomes) -> Bool[Array, "A N"]:
        """The available pairs with a bad distribution, successor or reward."""
        successors, probabilities, rewards = outcomes
        is_invalid = (probabilities > 0) & ((successors < 0) | ~jnp.isfinite(rewards))
        tolerance = get_row_tolerance(self.probability_dtype, self.num_events)
        is_proper = is_distribution(probabilities.sum(0), probabilities.min(0), tolerance)
        return find_available_pairs(outcomes) & (~is_proper | jnp.any(is_invalid, axis=0))

    def describe_invalid_state(self, params: PyTree, state: int) -> str:
        """The error message for a state that failed its checks."""
        dynamics, params = get_concrete_values((self, params))
        actions = jnp.arange(self.num_actions, dtype=jnp.int32)
        outcomes = dynamics.compute_outcomes(params, jnp.int32([state]), actions[:, None])
        coordinates = self.get_coordinates(jnp.int32(state))
        location = f"state {state} {tuple(coordinates.tolist())}"
        if not find_available_pairs(outcomes).any():
            return f"No action is available at {location}: every reward is -inf."
        action = int(jnp.argmax(self.find_invalid_pairs(outcomes)))
        successors, probabilities, rewards = (np.asarray(x)[:, action, 0] for x in outcomes)
        location += f", action {action}"
        for event, probability in enumerate(probabilities):
            if not probability >= 0:
                return describe_invalid_row(f"{location}, event {event}", np.nan, probability)
            if probability > 0 and successors[event] < 0:
                next_state = dynamics.step(params, coordinates, actions[action], jnp.int32(event))
                return (
                    f"At {location}, event {event}, the step leads to "
                    f"{tuple(np.ravel(next_state[0]).tolist())}, outside the state shape "
                    f"{self.state_shape}."
                )
            if probability > 0 and not np.isfinite(reward := rewards[event]):
                return f"The reward at {location}, event {event} is {reward}. It must be finite."
        return describe_row(f"{location}, events 0 to {self.num_events - 1},", probabilities)


def find_available_pairs(outcomes: Outcomes) -> Bool[Array, "A N"]:
    """A pair is unavailable if an event that can occur, or every event, has a reward of -inf."""
    is_excluded = outcomes.rewards == -jnp.inf
    can_occur = outcomes.probabilities > 0
    return ~(jnp.any(is_excluded & can_occur, axis=0) | jnp.all(is_excluded, axis=0))


def trace_step(step: StepFunction, params: PyTree, rank: int) -> TracedFunction:
    """Trace `step` with what it reads now, for states of `rank` integers, and check its outputs."""

    def call_step(*arguments: PyTree) -> tuple[Array, ...]:
        result = step(*arguments)
        if not isinstance(result, tuple | list) or len(result) != 3:
            raise ModelError("step must return (next_state, probability, reward).")
        return tuple(map(jnp.asarray, result))

    scalar = jax.ShapeDtypeStruct((), jnp.int32)
    traced = trace_function(call_step, params, scalar.update(shape=(rank,)), scalar, scalar)
    next_state, *numbers = traced.output_shapes
    if next_state.size != rank or not jnp.issubdtype(next_state.dtype, jnp.integer):
        raise ModelError(f"step must return a next state of {rank} integers, not {next_state}.")
    if any(number.size != 1 for number in numbers):
        raise ModelError(f"step must return a scalar probability and reward, not {numbers}.")
    return traced
