"""The household of Aiyagari (1994)."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import ArrayLike, Float

from jaxbellman._backend.tracing import get_array_namespace
from jaxbellman.models.base import MDP
from jaxbellman.models.factored import FactoredMDP
from jaxbellman.models.validation import as_array
from jaxbellman.problems.parameters import Scalar, with_standard_promotion


@with_standard_promotion
def aiyagari(
    interest: Scalar = 0.03,
    wage: Scalar = 0.956,
    assets: int | Float[ArrayLike, " X"] = 200,
    incomes: Float[ArrayLike, " Z"] | Sequence[Scalar] = (0.1, 1.0),
    income_chain: Float[ArrayLike, "Z Z"] | Sequence[Sequence[Scalar]] = ((0.9, 0.1), (0.1, 0.9)),
) -> MDP:
    """Choose the next assets a', and earn log(wage × z + (1 + interest) × a - a').

    Args:
        interest: the net return on assets.
        wage: the factor on income z.
        assets: (X,) asset levels, or how many to space evenly from 1e-10 to 20.
        incomes: (Z,) levels of z.
        income_chain: (Z, Z) transition probabilities of z.

    Returns:
        A `FactoredMDP` with X × Z states and X actions.

    Example:
        >>> jb.problems.aiyagari(interest=0.02).num_states
        400
    """
    levels = as_array(assets, "assets")
    levels = levels if levels.ndim else np.linspace(1e-10, 20, levels)
    cash = wage * as_array(incomes, "incomes")[None] + (1 + interest) * levels[:, None]
    consumption = cash[..., None] - levels[None, None]
    xp, feasible = get_array_namespace(consumption), consumption > 0
    return FactoredMDP(income_chain, xp.log(xp.where(feasible, consumption, 1)), mask=feasible)
