"""A substochastic matrix M as a linear operator, with an optional description of its entries."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxbellman._backend.arrays import scatter_add, take
from jaxbellman._backend.kernels import read_entry
from jaxbellman.linalg.band import BandLayout

type LinearMap = Callable[[Array], Array]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Aggregation:
    """A partition of the rows into `count` aggregates of neighbours, numbered along a band.

    The matrix between aggregates has the bandwidth `layout.bandwidths[bandwidth_index]`.
    """

    indices: Int[Array, " S"]
    count: Int[Array, ""]
    bandwidth_index: Int[Array, ""]
    layout: BandLayout = field(metadata={"static": True})


class AggregatedEntries(NamedTuple):
    """The entries of M with each index replaced by its aggregate, and the (S,) diagonal of M."""

    rows: Array
    columns: Array
    values: Array
    diagonal: Array


class DenseEntries(NamedTuple):
    """M = diag(`weights`) `matrix`."""

    weights: Float[Array, " S"]
    matrix: Float[Array, "S S"]

    def to_dense(self) -> Array:
        return self.weights[:, None] * self.matrix


class CoordinateEntries(NamedTuple):
    """M as entries of one broadcast shape: (N,), or (S, K) with `rows` counting the first axis."""

    rows: Array
    columns: Array
    values: Array
    aggregation: Aggregation

    def rmatvec(self, vector: Array) -> Array:
        # JAX would transpose a sum of K gathers into K scatters, each to a vector of its own.
        terms = self.values * take(vector, self.rows)
        return scatter_add(vector.size, self.columns.ravel(), terms.ravel())

    def to_dense(self) -> Array:
        """Build M from (S, K) entries, without a scatter, so that a kernel can."""
        size, width = self.columns.shape
        indices = jnp.arange(size, dtype=self.columns.dtype)[None]

        def add_column(k: Array, matrix: Array) -> Array:
            matches = read_entry(self.columns.T, k)[:, None] == indices
            return matrix + jnp.where(matches, read_entry(self.values.T, k)[:, None], 0)

        return lax.fori_loop(0, width, add_column, jnp.zeros((size, size), self.values.dtype))

    def get_aggregation(self, max_count: int | None) -> Aggregation:
        """Return the aggregation, with consecutive aggregates merged to leave `max_count`."""
        if max_count is None:
            return self.aggregation
        indices, count = self.aggregation.indices, self.aggregation.count
        run_length = (count - 1) // max_count + 1
        return _build_dense_aggregation(
            indices // run_length, (count - 1) // run_length + 1, min(max_count, indices.size)
        )

    def aggregate(self, aggregation: Aggregation) -> AggregatedEntries:
        rows, columns, values = (array.ravel() for array in jnp.broadcast_arrays(*self[:3]))
        indices = aggregation.indices
        diagonal = scatter_add(indices.size, rows, jnp.where(rows == columns, values, 0))
        return AggregatedEntries(take(indices, rows), take(indices, columns), values, diagonal)


class LatticeEntries(NamedTuple):
    """M is not stored. Its `size` rows lie on a lattice whose leading axes have this `shape`.

    Most transitions on a lattice are short, so an aggregate is a box.
    """

    size: int
    shape: tuple[int, ...]
    aggregate: Callable[[Aggregation], AggregatedEntries]

    def get_aggregation(self, max_count: int) -> Aggregation:
        """Partition the lattice into at most `max_count` boxes that are close to cubes."""
        counts = [1] * len(self.shape)
        while True:
            axis = max(range(len(counts)), key=lambda axis: self.shape[axis] / counts[axis])
            next_count = prod(counts) // counts[axis] * (counts[axis] + 1)
            if counts[axis] == self.shape[axis] or next_count > max_count:
                break
            counts[axis] += 1
        boxes = jnp.zeros(1, jnp.int32)
        for length, count in zip(self.shape, counts, strict=True):
            side, longer_count = divmod(length, count)
            position = jnp.arange(length, dtype=jnp.int32)
            # The first `longer_count` boxes along the axis are longer by 1.
            box = jnp.maximum(position // (side + 1), (position - longer_count) // side)
            boxes = (boxes[:, None] * count + box[None]).ravel()
        indices = jnp.repeat(boxes, self.size // boxes.size)
        return _build_dense_aggregation(indices, jnp.int32(prod(counts)), prod(counts))


def _build_dense_aggregation(indices: Array, count: Array, max_count: int) -> Aggregation:
    return Aggregation(indices, count, jnp.int32(0), BandLayout((max_count,), max_count**2))


type Entries = DenseEntries | CoordinateEntries | LatticeEntries


class TransitionOperator(NamedTuple):
    """A non-negative matrix M whose rows sum to at most 1.

    Attributes:
        matvec: x -> M x.
        rmatvec: y -> Mᵀ y.
        row_sums: M 1.
        entries: what preconditioners can know of M beyond those maps.
    """

    matvec: LinearMap
    rmatvec: LinearMap
    row_sums: Float[Array, " S"]
    entries: Entries | None = None

    @classmethod
    def from_matvec(
        cls, matvec: LinearMap, row_sums: Array, entries: Entries | None = None
    ) -> TransitionOperator:
        """Build the operator, with the transpose that the entries offer or else that of JAX."""
        if isinstance(entries, CoordinateEntries):
            return cls(matvec, entries.rmatvec, row_sums, entries)
        return cls(matvec, transpose_map(matvec, row_sums), row_sums, entries)

    def apply(self, vector: Array, transpose: bool = False) -> Array:
        return self.rmatvec(vector) if transpose else self.matvec(vector)


def transpose_map(linear_map: LinearMap, example: Array) -> LinearMap:
    """Return the transpose of a linear map on vectors like `example`."""
    return lambda vector: jax.vjp(linear_map, jnp.zeros_like(example))[1](vector)[0]
