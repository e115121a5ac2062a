"""Jack's car rental, from Sutton and Barto."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.scipy.stats import poisson
from jaxtyping import Array, Float, Int

from jaxbellman.models.base import MDP
from jaxbellman.models.functional import FunctionalMDP
from jaxbellman.problems.parameters import Scalar, check_count, with_standard_promotion


class _Site(NamedTuple):
    """For each morning stock: the distribution of the evening stock, and the expected rentals."""

    transitions: Float[Array, "N N"]
    rentals: Float[Array, " N"]


class _Parameters(NamedTuple):
    first: _Site
    second: _Site
    moves: Int[Array, " A"]
    price: Scalar
    move_cost: Scalar


@with_standard_promotion
def car_rental(
    max_cars: int = 20,
    max_move: int = 5,
    requests: Sequence[Scalar] = (3.0, 4.0),
    returns: Sequence[Scalar] = (3.0, 2.0),
    price: Scalar = 10.0,
    move_cost: Scalar = 2.0,
) -> MDP:
    """Move cars overnight between two sites with Poisson requests and returns.

    Args:
        max_cars: the capacity of each site.
        max_move: the largest number of cars moved in a night.
        requests: the mean daily requests at the two sites.
        returns: the mean daily returns at the two sites.
        price: the reward for a rental.
        move_cost: the cost of moving a car.

    Returns:
        A model whose states are labelled by the cars at each site, and whose actions are labelled
        by the net move from the first site.

    Example:
        >>> jb.problems.car_rental(max_cars=5).num_states
        36
    """
    check_count(max_cars, "max_cars", 0)
    check_count(max_move, "max_move", 0)
    size, moves = max_cars + 1, range(-max_move, max_move + 1)
    first, second = (_build_site(size, *rates) for rates in zip(requests, returns, strict=True))
    params = _Parameters(first, second, jnp.array(moves), price, move_cost)
    mdp = FunctionalMDP(_step, (size, size), len(moves), size**2, params)
    return mdp.with_labels([divmod(state, size) for state in range(size**2)], moves)


def _build_site(size: int, request_rate: Scalar, return_rate: Scalar) -> _Site:
    before, after = jnp.arange(size)[:, None], jnp.arange(size)[None]

    def compute_capped_pmf(rate: Scalar, count: Array, cap: Array) -> Array:
        """P(min(X, cap) = count) for a Poisson variable X, where count <= cap."""
        return jnp.where(count == cap, 1 - poisson.cdf(count - 1, rate), poisson.pmf(count, rate))

    renting = compute_capped_pmf(request_rate, before - after, before)
    returning = compute_capped_pmf(return_rate, after - before, size - 1 - before)
    transitions = (renting[..., None] * returning[None]).sum(axis=1)
    return _Site(transitions, (renting * (before - after)).sum(axis=1))


@with_standard_promotion
def _step(
    params: _Parameters, state: Int[Array, " 2"], action: Int[Array, ""], event: Int[Array, ""]
) -> tuple[Array, Array, Array]:
    """An event is the evening stock at both sites."""
    size, move = len(params.first.rentals), params.moves[action]
    first, second = jnp.clip(state[0] - move, 0, size - 1), jnp.clip(state[1] + move, 0, size - 1)
    evening = jnp.stack(jnp.divmod(event, size))
    rentals = params.first.rentals[first] + params.second.rentals[second]
    reward = params.price * rentals - params.move_cost * abs(move)
    feasible = (move <= state[0]) & (-move <= state[1])
    probability = params.first.transitions[first, evening[0]]
    probability *= params.second.transitions[second, evening[1]]
    return evening, probability, jnp.where(feasible, reward, -jnp.inf)
