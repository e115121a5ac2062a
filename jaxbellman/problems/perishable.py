"""The perishable stock problem of De Moor, Gijsbrechts and Boute (2022)."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
lazy from scipy.special import gammaincc

from jaxbellman.errors import ModelError
from jaxbellman.models.base import MDP
from jaxbellman.models.functional import FunctionalMDP
from jaxbellman.problems.parameters import Scalar, check_count, with_standard_promotion


def perishable_stock(
    life: int = 2,
    lead_time: int = 1,
    issue: str = "fifo",
    max_order: int = 10,
    max_demand: int = 100,
    order_cost: Scalar = 3.0,
    shortage_cost: Scalar = 5.0,
    waste_cost: Scalar = 7.0,
    holding_cost: Scalar = 1.0,
) -> MDP:
    """Order goods that arrive after `lead_time` periods and keep for `life`.

    Args:
        life: the number of periods before a unit expires.
        lead_time: the number of periods before an order arrives.
        issue: "fifo" serves demand from the oldest stock, and "lifo" from the freshest.
        max_order: the largest order.
        max_demand: the cap on demand, which is Gamma(4, 1) rounded to an integer.
        order_cost: the cost of a unit ordered.
        shortage_cost: the cost of a unit of unmet demand.
        waste_cost: the cost of an expired unit.
        holding_cost: the cost of a unit kept for the next period.

    Returns:
        A model whose state lists the orders in transit, newest first, and then the stock, freshest
        first.

    Example:
        >>> jb.problems.perishable_stock().num_states
        121
    """
    check_count(life, "life", 1)
    check_count(lead_time, "lead_time", 1)
    if issue.lower() not in ("fifo", "lifo"):
        raise ModelError(f"issue is {issue!r}. It must be 'fifo' or 'lifo'.")
    survival = gammaincc(4, np.maximum(np.arange(max_demand + 1) - 0.5, 0))
    params = -np.diff(survival, append=0), (order_cost, shortage_cost, waste_cost, holding_cost)
    state_shape = (max_order + 1,) * (lead_time - 1 + life)
    step = partial(_step, life, issue.lower() == "fifo")
    return FunctionalMDP(step, state_shape, max_order + 1, max_demand + 1, params)


@with_standard_promotion
def _step(
    life: int,
    oldest_first: bool,
    params: tuple[Float[Array, " D"], tuple[Array, ...]],
    state: Int[Array, " N"],
    order: Int[Array, ""],
    demand: Int[Array, ""],
) -> tuple[Array, Array, Array]:
    demand_probabilities, (order_cost, shortage_cost, waste_cost, holding_cost) = params
    in_transit, stock, unmet = list(state)[:-life], list(state)[-life:], demand
    for age in reversed(range(life)) if oldest_first else range(life):
        served = jnp.minimum(stock[age], unmet)
        stock[age], unmet = stock[age] - served, unmet - served
    *unexpired, expired = stock
    cost = order_cost * order + shortage_cost * unmet + waste_cost * expired
    cost += holding_cost * sum(unexpired)
    return jnp.stack([order, *in_transit, *unexpired]), demand_probabilities[demand], -cost
