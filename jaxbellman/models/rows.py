"""Sums over rows of outcomes: totals, normalization and expected rewards, with rounding counts.

Concrete rows are summed on the host in float64. Traced float32 terms are split into two parts, so
that the error of a sum does not grow with the length of the row.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int, Real, Shaped

from jaxbellman._backend.arrays import compute_sums, get_unit_roundoff, scatter_add, take
from jaxbellman._backend.tracing import get_array_namespace, is_traced
from jaxbellman.linalg.summation import get_quantum, split_terms
from jaxbellman.models.rounding import (
    CAST_TERMS,
    CheckedArray,
    Rounding,
    allocate_aligned,
    cast_floats,
    clamp_underflow,
    compute_cancellation,
)

type _Count = Float[Array, ""] | float
type _Scan = tuple[Float[CheckedArray, "..."], Float[CheckedArray, "*N"], _Count]

# Concrete rows whose sums are within this many roundings of 1 are not normalized.
MAX_SUM_DEVIATION = 4
# The host makes all passes over a block of this many entries while it is in the cache.
_BLOCK_ENTRIES = 2**16
# Float32 multiples of this number add exactly, up to a sum of 4.
_PROBABILITY_QUANTUM = 2.0**-22


class RowLayout(ABC):
    """How the entries of an array are grouped into rows."""

    @abstractmethod
    def sum(self, terms: Float[CheckedArray, "..."]) -> Float[CheckedArray, "*N"]: ...

    @abstractmethod
    def any(self, flags: Bool[CheckedArray, "..."]) -> Bool[CheckedArray, "*N"]: ...

    @abstractmethod
    def expand(self, per_row: Shaped[CheckedArray, "*N"]) -> Shaped[CheckedArray, "..."]:
        """One number for each row, in a shape that broadcasts against the entries."""

    @abstractmethod
    def get_row(self, entries: np.ndarray, index: tuple[int, ...]) -> np.ndarray: ...

    @abstractmethod
    def get_max_length(self, entries: CheckedArray) -> int: ...

    @abstractmethod
    def scan(self, rows: Real[CheckedArray, "..."], dtype: DTypeLike) -> _Scan:
        """A copy in `dtype`, the row sums, and the largest number of nonzeros in a row.

        The sum of a row with a negative entry is above 2.
        """


class PaddedLayout(RowLayout):
    """A row is the last axis."""

    def sum(self, terms: CheckedArray) -> CheckedArray:
        # On short rows, `einsum` is several times as fast as `sum`.
        return terms.sum(-1) if is_traced(terms) else np.einsum("...k->...", terms, dtype=float)

    def any(self, flags: CheckedArray) -> CheckedArray:
        if is_traced(flags) or flags.any():
            return flags.any(-1)
        return np.zeros(flags.shape[:-1], bool)

    def expand(self, per_row: CheckedArray) -> CheckedArray:
        return per_row[..., None]

    def get_row(self, entries: np.ndarray, index: tuple[int, ...]) -> np.ndarray:
        return entries[index]

    def get_max_length(self, entries: CheckedArray) -> int:
        return entries.shape[-1]

    def scan(self, rows: CheckedArray, dtype: DTypeLike) -> _Scan:
        if is_traced(rows):
            stored = jnp.asarray(rows, dtype)
            totals, counts = _sum_and_count(stored)
            return stored, totals, jnp.max(lax.stop_gradient(counts))
        return _scan_on_host(np.asarray(rows), dtype)


PADDED = PaddedLayout()


@dataclass(frozen=True, eq=False)
class SegmentLayout(RowLayout):
    """Entry i belongs to row `row_indices[i]`, and no row has more than `max_length` entries."""

    row_indices: Int[CheckedArray, " E"]
    row_count: int
    max_length: int

    def sum(self, terms: CheckedArray) -> CheckedArray:
        if is_traced(terms, self.row_indices):
            return scatter_add(self.row_count, jnp.asarray(self.row_indices), jnp.asarray(terms))
        return np.bincount(self.row_indices, terms, self.row_count).astype(float, copy=False)

    def any(self, flags: CheckedArray) -> CheckedArray:
        return self.sum(flags.astype(np.int32)) > 0

    def expand(self, per_row: CheckedArray) -> CheckedArray:
        if is_traced(per_row, self.row_indices):
            return take(jnp.asarray(per_row), self.row_indices)
        return per_row[self.row_indices]

    def get_row(self, entries: np.ndarray, index: tuple[int, ...]) -> np.ndarray:
        return entries[np.asarray(self.row_indices) == index[0]]

    def get_max_length(self, entries: CheckedArray) -> int:
        return self.max_length

    def scan(self, rows: CheckedArray, dtype: DTypeLike) -> _Scan:
        stored = cast_floats(rows, dtype)
        if is_traced(rows, self.row_indices):
            stored = jnp.asarray(stored)
            parts = list(map(self.sum, _split_probabilities(stored)))
            return stored, sum(parts[1:], parts[0]), float(self.max_length)
        totals = self.sum(np.where(stored < 0, np.inf, rows.astype(float)))
        return stored, totals, float(self.max_length)


def _scan_on_host(rows: Real[np.ndarray, "*N K"], dtype: DTypeLike) -> _Scan:
    stored, totals = allocate_aligned(rows.shape, dtype), np.empty(rows.shape[:-1])
    arrays: tuple[np.ndarray, ...] = (
        (rows, stored, totals) if totals.ndim else (rows[None], stored[None], totals[None])
    )
    step, nonzero_count = max(_BLOCK_ENTRIES // max(arrays[0][0].size, 1), 1), 0
    with np.errstate(all="ignore"):
        for start in range(0, len(arrays[0]), step):
            source, block, sums = (array[start : start + step] for array in arrays)
            source = source if source.dtype.kind == "f" else source.astype(float)
            block[...], sums[...] = (
                source,
                np.einsum("...k->...", source, dtype=float, casting="unsafe"),
            )
            if (minimum := block.min()) >= np.finfo(block.dtype).tiny:
                nonzero_count = rows.shape[-1]
                continue
            clamp_underflow(block, source)
            if not minimum > 0 and (is_negative := block < 0).any():
                sums[is_negative.any(-1)] = np.inf
            if nonzero_count < rows.shape[-1]:
                counts = np.einsum("...k->...", block != 0, dtype=np.int32)
                nonzero_count = max(nonzero_count, int(counts.max()))
    return stored, totals, float(nonzero_count)


def _split_probabilities(rows: Float[Array, "*N"]) -> tuple[Float[Array, "*N"], ...]:
    """Parts whose row sums add up to the total, which a negative entry raises above 2."""
    rows = jnp.where(rows < 0, 3 - rows, rows)
    if rows.dtype != np.float32:
        return (rows,)
    return split_terms(rows, jnp.asarray(_PROBABILITY_QUANTUM, rows.dtype))


@jax.custom_jvp
def _sum_and_count(rows: Float[Array, "*N K"]) -> tuple[Float[Array, "*N"], Float[Array, "*N"]]:
    """Row sums and nonzero counts, in one fused pass."""
    operands = (rows != 0).astype(rows.dtype), *_split_probabilities(rows)
    counts, total, *remainders = compute_sums(operands)
    return sum(remainders, total), counts


@_sum_and_count.defjvp
def _differentiate_sum_and_count(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    totals, counts = _sum_and_count(*primals)
    return (totals, counts), (tangents[0].sum(-1), jnp.zeros_like(counts))


def count_sum_roundings(length: _Count, dtype: DTypeLike, traced: bool) -> _Count:
    """The error of a sum of `length` terms here, in roundings of the sum of their magnitudes."""
    unit = get_unit_roundoff(dtype)
    if not traced or dtype != np.float32:
        return length * (get_unit_roundoff(np.float64) / unit)
    growth = 2 * unit * length
    return 1 + length * (min(growth, 1) if isinstance(growth, float) else jnp.minimum(growth, 1))


class CheckedRows(NamedTuple):
    """Rows of probabilities, as `Checks.check_rows` returns them.

    Attributes:
        stored: the user's rows in the model's dtype, normalized only if theirs was 16 bits wide.
        totals: the sums of the user's rows, and 1 for those that are not distributions.
        stored_totals: the same for `stored`.
        is_proper: whether each row is a distribution.
        nonzero_count: the largest number of nonzeros in a row.
    """

    stored: Float[CheckedArray, "..."]
    totals: Float[CheckedArray, "*N"]
    stored_totals: Float[CheckedArray, "*N"]
    is_proper: Bool[CheckedArray, "*N"]
    nonzero_count: _Count
    layout: RowLayout

    @property
    def total_terms(self) -> _Count:
        """The roundings in a row sum."""
        return count_sum_roundings(self.nonzero_count, self.stored.dtype, is_traced(self.totals))

    def compute_scales(self) -> tuple[Float[CheckedArray, "*N"], Rounding]:
        """The factors that normalize products with `stored`, and the counts of such a product."""
        scales = get_array_namespace(self.totals).where(self.is_proper, 1 / self.stored_totals, 0)
        terms = self.nonzero_count + self.total_terms + (CAST_TERMS + 2)
        return scales.astype(self.stored.dtype), Rounding(terms, entry_terms=CAST_TERMS)

    def normalize(self) -> tuple[Float[CheckedArray, "..."], Rounding]:
        """Rows that sum to 1, and the counts of a product with them."""
        scales, rounding = self.compute_scales()
        if is_traced(scales):
            return self.stored * self.layout.expand(scales), rounding + Rounding(entry_terms=1)
        unit = get_unit_roundoff(self.stored.dtype)
        extremes = self.stored_totals.min(initial=1), self.stored_totals.max(initial=1)
        deviation = float(max(1 - extremes[0], extremes[1] - 1)) / unit
        if deviation <= MAX_SUM_DEVIATION:
            return self.stored, rounding + Rounding(deviation - 2)
        rows = allocate_aligned(self.stored.shape, self.stored.dtype)
        np.multiply(self.stored, self.layout.expand(scales), out=rows)
        clamp_underflow(rows, self.stored)
        return rows, rounding + Rounding(entry_terms=1)


def find_unavailable_rows(
    layout: RowLayout, probabilities: Real[CheckedArray, "..."], rewards: Real[CheckedArray, "..."]
) -> Bool[CheckedArray, "*N"]:
    """The rows with a reward of -inf on an outcome that can occur, or on all of their outcomes."""
    is_excluded = rewards == -np.inf
    has_excluded = layout.any(is_excluded)
    if not is_traced(has_excluded) and not has_excluded.any():
        return has_excluded
    return layout.any(is_excluded & (probabilities > 0)) | has_excluded & ~layout.any(~is_excluded)


def compute_expected_rewards(
    rows: CheckedRows,
    probabilities: Real[CheckedArray, "..."],
    rewards: Real[CheckedArray, "..."],
    is_used: Bool[CheckedArray, "*N"],
    were_cast: bool,
) -> tuple[Float[CheckedArray, "*N"], Rounding]:
    """Each used row's expected reward, in the dtype of `rows`, and its counts.

    Args:
        rows: the result of checking `probabilities`.
        probabilities, rewards: one number for each outcome, as the user gave them.
        is_used: whether each row is used. The others have an expected reward of 0.
        were_cast: whether these numbers are the user's only to within a cast.
    """
    layout, dtype = rows.layout, rows.stored.dtype
    traced = is_traced(inputs := (probabilities, rewards, is_used, rows.totals))
    xp, totals = get_array_namespace(inputs), rows.totals
    if traced:
        were_cast = were_cast or not is_traced(probabilities) or not is_traced(rewards)
        probabilities, rewards, totals = (
            cast_floats(x, dtype) for x in (probabilities, rewards, totals)
        )
    else:
        probabilities, rewards = np.asarray(probabilities, float), np.asarray(rewards, float)
    # A finite reward at a probability of 0 counts, for the derivative in that probability.
    is_counted = layout.expand(is_used & rows.is_proper) & (
        (probabilities > 0) | xp.isfinite(rewards)
    )
    with np.errstate(all="ignore"):
        if traced or not is_counted.all():
            probabilities, rewards = (xp.where(is_counted, x, 0) for x in (probabilities, rewards))
        products = probabilities * rewards
        magnitudes = layout.sum(xp.abs(products))
        if traced and dtype == np.float32:
            quanta = jnp.asarray(layout.expand(get_quantum(jnp.asarray(magnitudes))))
            multiples, remainders = split_terms(jnp.asarray(products), quanta)
            sums = layout.sum(multiples) + layout.sum(remainders)
        else:
            sums = layout.sum(products)
        means = sums / totals
        cancelled = compute_cancellation(means, magnitudes / totals)
    # The casts move a reward by one rounding, and a normalized probability by two.
    terms = 2 * count_sum_roundings(rows.nonzero_count, dtype, traced) + 3 * CAST_TERMS * were_cast
    terms += 2 if traced or dtype != np.float32 else 2.0**-28
    if traced:
        return means, Rounding(0.0, terms, lax.stop_gradient(cancelled))
    # The final cast is relative to the mean alone, so cancellation does not amplify it.
    return cast_floats(means, dtype), Rounding(
        0.0, terms + 1, float(cancelled) * terms / (terms + 1)
    )
