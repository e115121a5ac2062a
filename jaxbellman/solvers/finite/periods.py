"""The model of each period, in every form that a time-varying problem may take."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from jaxtyping import Int, PyTree

from jaxbellman._backend.kernels import read_entry
from jaxbellman._backend.programs import TracedFunction, trace_function
from jaxbellman._backend.tracing import get_array_namespace, is_traced
from jaxbellman.errors import ModelError
from jaxbellman.models.arguments import check_model, have_different_labels
from jaxbellman.models.base import MDP

type ModelsLike = MDP | Sequence[MDP] | Callable[[Any], MDP]
type Period = int | Int[Array, ""]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Periods:
    """The validated, unlabelled model of each period, as `source(period)`.

    Attributes:
        source: the model itself if it never changes, and else a function of the period.
        count: how many periods have a model, or None if that is not limited.
    """

    source: MDP | Callable[[Any], MDP]
    count: int | None = field(default=None, metadata={"static": True})

    @property
    def time_varying(self) -> bool:
        return not isinstance(self.source, MDP)

    @property
    def is_traceable(self) -> bool:
        """Whether this is a pytree of arrays, so that one compiled loop can cover all periods."""
        return isinstance(self.source, MDP | Partial)

    def get_model(self, period: Period) -> MDP:
        return self.source if isinstance(self.source, MDP) else self.source(period)

    def scan[Carry](
        self,
        step: Callable[[MDP, Carry, Any], tuple[Carry, PyTree]],
        carry: Carry,
        inputs: PyTree,
        length: int,
        reverse: bool = False,
    ) -> tuple[Carry, PyTree]:
        """`lax.scan` of `step(model, carry, inputs[period])` over the first `length` periods.

        Models that are not traceable take one call a period, so that one at a time is in memory.
        If their numbers of actions differ, outputs are padded with zeros along the last axis.
        """
        if self.is_traceable:
            # The reverse derivative recomputes each period, so it stores only the carries.
            @partial(jax.checkpoint, prevent_cse=False)
            def apply_step(carry: Carry, row: tuple[Array, PyTree]) -> tuple[Carry, PyTree]:
                return step(self.get_model(row[0]), carry, row[1])

            periods = jnp.arange(length, dtype=jnp.int32)
            return lax.scan(apply_step, carry, (periods, inputs), reverse=reverse)
        direction, outputs = -1 if reverse else 1, []
        for period in range(length)[::direction]:
            row = jax.tree.map(lambda array, period=period: array[period], inputs)
            carry, output = step(self.get_model(period), carry, row)
            outputs.append(output)
        return carry, jax.tree.map(_stack_padded, *outputs[::direction])


def _stack_padded(*rows: Array) -> Array | np.ndarray:
    xp, shape = get_array_namespace(rows), max(row.shape for row in rows)
    return xp.stack(
        [
            row
            if row.shape == shape
            else xp.pad(row, [(0, n - m) for n, m in zip(shape, row.shape, strict=True)])
            for row in rows
        ]
    )


def check_periods(models: ModelsLike, length: int) -> tuple[MDP, Periods]:
    """Return period 0's validated model with its labels, and the models of `length` periods."""
    source: Any
    count = None
    if isinstance(models, MDP) and len(models.batch_shape) == 1:
        count = _check_model_count(models.batch_shape[0])
        if models.labels and not models.labels.is_concrete and not is_traced(models.labels):
            raise ModelError("The periods differ in their state labels, or in their order.")
        first = check_model(jax.tree.map(lambda leaf: leaf[0], models))
        source = Partial(_select_model, models.drop_labels())
    elif isinstance(models, list | tuple):
        count, first = _check_model_count(len(models)), check_model(models[0])
        source = partial(_build_model, models.__getitem__, first)
    elif isinstance(models, Partial):
        first, leaves = check_model(models(0)), jax.tree.leaves(models)

        def build(leaves: list[Array], period: Array) -> MDP:
            builder = jax.tree.unflatten(jax.tree.structure(models), leaves)
            return check_model(builder(period)).drop_labels()

        # The period is weakly typed, so that arithmetic on it has the precision of a Python int's.
        source = Partial(TracedFunction.__call__, trace_function(build, leaves, 0), leaves)
    elif callable(models):
        first = check_model(models(0))
        source = partial(_build_model, models, first)
    else:
        first = check_model(models)
        source = first.drop_labels()
    return first, Periods(source if length else first.drop_labels(), count)


def _check_model_count(count: int) -> int:
    if not count:
        raise ModelError("There are 0 models. Give one model, or one for each period.")
    return count


def _select_model(stacked: MDP, period: Period) -> MDP:
    return check_model(jax.tree.map(partial(read_entry, index=period), stacked))


def _build_model(build: Callable[[int], MDP], first: MDP, period: int) -> MDP:
    try:
        model = check_model(build(period)) if period else first
    except ModelError as error:
        raise ModelError(f"In period {period}: {error}") from None
    if (model.num_states, model.dtype) != (first.num_states, first.dtype):
        raise ModelError(
            f"All periods must share their states and dtype, but period 0 has {first} and "
            f"period {period} has {model}."
        )
    if have_different_labels(model.labels, first.labels):
        raise ModelError(f"Period {period} has other labels, or another order, than period 0.")
    return model.drop_labels()


def raise_for_invalid_period(models: ModelsLike, first: MDP, length: int) -> None:
    """Build the periods of a `Partial` outside a trace, where the error names the invalid entry."""
    if isinstance(models, Partial) and not is_traced(models):
        for period in range(length):
            _build_model(models, first, period)


def check_same_periods(periods: Periods, horizon: int, time_varying: bool) -> None:
    """Check that a finite-horizon solution can belong to these models."""
    if time_varying and not periods.time_varying:
        raise ModelError(
            "The solution is that of a time-varying model, but this is the model of one period. "
            "Pass the models that were solved, or [mdp] * horizon to use this one in every period."
        )
    if time_varying and periods.count not in (None, horizon):
        raise ModelError(
            f"There are {periods.count} models, but the solution has {horizon} periods."
        )
