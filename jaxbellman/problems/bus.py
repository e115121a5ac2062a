"""Rust's (1987) problem of when to replace a bus engine."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import ArrayLike, Float

from jaxbellman._backend.tracing import get_array_namespace
from jaxbellman.errors import ModelError
from jaxbellman.models.base import MDP
from jaxbellman.models.sparse import SparseMDP
from jaxbellman.models.validation import as_array
from jaxbellman.problems.parameters import (
    Scalar,
    check_count,
    stack_scalars,
    with_standard_promotion,
)


@with_standard_promotion
def bus_engines(
    replacement_cost: Scalar = 10.075,
    maintenance_cost: Scalar = 2.293,
    increments: Float[ArrayLike, " K"] | Sequence[Scalar] = (0.3919, 0.5953, 0.0128),
    bins: int = 90,
) -> MDP:
    """Keep an engine whose maintenance cost rises with its mileage, or replace it.

    The defaults are Rust's estimates for his group 4, at discount 0.9999 and temperature 1.

    Args:
        replacement_cost: the cost of a new engine, which then runs for the month from mileage 0.
        maintenance_cost: keeping an engine in mileage bin x costs 0.001 × `maintenance_cost` × x.
        increments: (K,) probabilities that the mileage rises by 0, 1, 2, ... bins in a month.
        bins: the number of states. Mileage stops rising at the last.

    Returns:
        A `SparseMDP` with the actions "keep" and "replace".

    Example:
        >>> jb.solve(jb.problems.bus_engines(), 0.9999, temperature=1).action_of(0)
        'keep'
    """
    check_count(bins, "bins", 1)
    row = as_array(increments, "increments")
    if row.ndim != 1:
        raise ModelError(f"increments must be a list of probabilities, not of shape {row.shape}.")
    costs = stack_scalars(maintenance_cost=maintenance_cost, replacement_cost=replacement_cost)
    mileage = np.arange(bins)
    successors = np.add.outer(np.stack([mileage, 0 * mileage], axis=1), np.arange(row.size))
    probabilities = get_array_namespace(row).broadcast_to(row, successors.shape)
    features = np.stack([0.001 * mileage, np.ones(bins)], axis=1)
    rewards = -costs[None] * features
    mdp = SparseMDP(np.minimum(successors, bins - 1), probabilities, rewards)
    return mdp.with_labels(range(bins), ["keep", "replace"])
