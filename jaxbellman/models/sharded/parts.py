"""One device's part of a table model: consecutive states, whose successors may be any state.

A part is a validated model of the same form, without `rounding`, which the whole model holds. Its
methods take values for all states, and return results for its own.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Int, Shaped

from jaxbellman._backend.devices import RowPartition, slice_rows
from jaxbellman._backend.tracing import get_array_namespace, is_traced
from jaxbellman.errors import ModelError
from jaxbellman.models.base import MDP
from jaxbellman.models.dense import DenseMDP
from jaxbellman.models.factored import FactoredMDP
from jaxbellman.models.pairs import PairsMDP
from jaxbellman.models.rounding import Rounding
from jaxbellman.models.sparse import SparseMDP
from jaxbellman.models.tabular import check_table
from jaxbellman.models.tabulated import TabulatedMDP
from jaxbellman.models.validation import ArrayInput, Checks, as_array, infer_float_dtype

type Start = int | Int[Array, ""]

# For each form, its fields with one row a state, and those that every part holds in full.
_FIELDS: dict[type[MDP], tuple[tuple[str, ...], tuple[str, ...]]] = {
    DenseMDP: (("transitions", "row_scale", "outcome_rewards"), ()),
    TabulatedMDP: (("successors", "probabilities", "outcome_rewards", "events"), ()),
    SparseMDP: (("successors", "probabilities", "outcome_rewards"), ()),
    FactoredMDP: (("post_decision_indices",), ("exogenous",)),
}


class PartShape(NamedTuple):
    """The sizes that all parts share. Only a `PairsMDP` has pair and entry counts."""

    state_count: int
    pair_count: int = 0
    entry_count: int = 0


def compute_part_shape(mdp: MDP, partition: RowPartition) -> PartShape:
    """Return the smallest shape in which every part of the validated `mdp` fits."""
    if not isinstance(mdp, PairsMDP):
        return PartShape(partition.shard_size)
    if is_traced(mdp.states, mdp.pairs):
        raise ModelError("Shard a model with uneven rows before it is passed to jit or vmap.")
    state_ranges = np.array([partition.starts, partition.starts + partition.shard_size])
    pair_ranges = np.searchsorted(np.asarray(mdp.states), state_ranges)
    entry_ranges = np.searchsorted(np.asarray(mdp.pairs), pair_ranges)
    counts = (int(np.max(stops - starts)) + 1 for starts, stops in (pair_ranges, entry_ranges))
    return PartShape(partition.shard_size, *counts)


def extract_part(mdp: MDP, shape: PartShape, start: Start) -> MDP:
    """Return the part of the validated `mdp` whose first state is `start`."""
    if isinstance(mdp, PairsMDP):
        return _extract_pairs(mdp, shape, start)
    form = next((form for form in _FIELDS if isinstance(mdp, form)), None)
    if form is None:
        raise ModelError(f"A {type(mdp).__name__} cannot be sharded.")
    by_state, shared = _FIELDS[form]
    fields = {name: getattr(mdp, name) for name in shared}
    for name in (*by_state, "rewards", "nonterminal_mask"):
        fields[name] = jax.tree.map(
            lambda array: slice_rows(array, start, shape.state_count), getattr(mdp, name)
        )
    return _create_part(form, **fields)


def _create_part(form: type[MDP], **fields: object) -> MDP:
    return form._from_validated_fields(**(dict.fromkeys(form._arrays + form._static) | fields))


def _extract_pairs(mdp: PairsMDP, shape: PartShape, start: Start) -> MDP:
    """Pad the lists to `shape` with pairs of one extra terminal state, which is unreachable."""
    xp, stop = get_array_namespace(mdp, start), start + shape.state_count
    pair_range = xp.searchsorted(xp.asarray(mdp.states), xp.asarray([start, stop], np.int32))
    pair_range = pair_range.astype(np.int32)
    entry_range = xp.searchsorted(xp.asarray(mdp.pairs), pair_range).astype(np.int32)

    def slice_padded(
        array: Shaped[Array, " N"], bounds: Int[Array, " 2"], count: int, padding: ArrayLike = 0
    ) -> Shaped[Array, " count"]:
        offsets = np.arange(count, dtype=np.int32)
        sliced = xp.take(xp.asarray(array), bounds[0] + offsets, mode="clip")
        return xp.where(offsets < bounds[1] - bounds[0], sliced, padding).astype(array.dtype)

    by_pair, by_entry = (pair_range, shape.pair_count), (entry_range, shape.entry_count)
    last_pair = pair_range[0] + shape.pair_count - 1
    return _create_part(
        PairsMDP,
        states=slice_padded(mdp.states, *by_pair, stop) - start,
        actions=slice_padded(mdp.actions, *by_pair),
        pair_rewards=slice_padded(mdp.pair_rewards, *by_pair),
        pairs=slice_padded(mdp.pairs, *by_entry, last_pair) - pair_range[0],
        successors=slice_padded(mdp.successors, *by_entry),
        probabilities=slice_padded(mdp.probabilities, *by_entry),
        outcome_rewards=jax.tree.map(lambda x: slice_padded(x, *by_entry), mdp.outcome_rewards),
        nonterminal_mask=xp.pad(slice_rows(mdp.nonterminal_mask, start, shape.state_count), (0, 1)),
        width=mdp.width,
        max_row_length=mdp.max_row_length,
    )


class _PartChecks(Checks):
    """Checks that name a state by its index in the whole model."""

    def __init__(self, start: int) -> None:
        super().__init__()
        self.start = start

    def format_state(self, state: int, action: int | None = None) -> str:
        return super().format_state(self.start + state, action)


def build_part(
    arguments: Mapping[str, ArrayInput], start: int, row_count: int, state_count: int
) -> tuple[MDP, Rounding]:
    """Check the `arguments` of a dense or sparse model for `row_count` states from `start`."""
    names = set(arguments) - {"mask", "terminal"} if isinstance(arguments, Mapping) else None
    if names not in ({"transitions", "rewards"}, {"successors", "probabilities", "rewards"}):
        raise ModelError("rows must return a dict of the arguments of DenseMDP or of SparseMDP.")
    is_dense, checks = "transitions" in arguments, _PartChecks(start)
    name = "transitions" if is_dense else "probabilities"
    rows, rewards = as_array(arguments[name], name), arguments["rewards"]
    if rows.ndim != 3 or len(rows) != row_count or (is_dense and rows.shape[2] != state_count):
        shape = f"({row_count}, A, {state_count if is_dense else 'K'})"
        raise ModelError(
            f"{name} for {row_count} states must have shape {shape}, not {rows.shape}."
        )
    dtype = infer_float_dtype(arguments[name], rewards)
    mask, terminal = arguments.get("mask"), arguments.get("terminal")
    table = check_table(checks, rows.shape, dtype, rows, rewards, mask, terminal)
    fields = table.derived | {"outcome_rewards": table.inputs["outcome_rewards"]}
    if is_dense:
        fields[name], (fields["row_scale"], rounding) = (
            table.rows.stored,
            table.rows.compute_scales(),
        )
    else:
        if (successors := as_array(arguments["successors"], "successors")).shape != rows.shape:
            raise ModelError(f"successors must have shape {rows.shape}, not {successors.shape}.")
        _, fields["successors"] = checks.check_indices(
            successors,
            state_count,
            table.is_used[..., None],
            lambda state, action, _: f"A successor at {checks.format_state(state, action)}",
        )
        fields[name], rounding = table.rows.normalize()
    rounding = (fields.pop("rounding") + rounding).astype(dtype)
    terms = get_array_namespace(rounding, checks.valid).where(checks.valid, rounding.terms, np.nan)
    return _create_part(DenseMDP if is_dense else SparseMDP, **fields), rounding._replace(
        terms=terms
    )
