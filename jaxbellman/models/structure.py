"""What a model says about itself, from which solvers select a plan."""

from enum import StrEnum
from typing import NamedTuple

import numpy as np


class Layout(StrEnum):
    """How the transitions are stored, and so what the model offers beyond the base interface."""

    DENSE = "dense"  # `DenseEntries`, and `select_pairs`
    PADDED = "padded"  # (S, K) `CoordinateEntries`, and the `SweepableModel` protocol
    COORDINATES = "coordinates"  # (N,) `CoordinateEntries`
    LATTICE = "lattice"  # `LatticeEntries`
    OPAQUE = "opaque"  # Nothing


class ModelStructure(NamedTuple):
    """The static description of a model. It is hashable, and holds no array.

    Attributes:
        row_width: the mean number of entries that a product reads for one pair.
        has_outcomes: whether the model implements `sum_over_outcomes`.
        lattice_shape: the leading axes of the states, for `Layout.LATTICE`.
    """

    num_states: int
    num_actions: int
    dtype: np.dtype
    layout: Layout = Layout.OPAQUE
    row_width: int = 1
    has_outcomes: bool = False
    lattice_shape: tuple[int, ...] = ()
