import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbellman as jb
from tests.forms import FORMS, dense, generate_dense_model

FIRST_ACTION = np.zeros(6, int)
MIXED_POLICY = np.tile([0.3, 0.7, 0], (6, 1))


def build_chain(moves, dtype=float, **options):
    """A one-action model on six states. States with no row here move to state 0."""
    rows = [moves.get(state, {0: 1}) for state in range(6)]
    table = [[[row.get(state, 0.0) for state in range(6)]] for row in rows]
    return jb.DenseMDP(jnp.asarray(table, dtype), np.zeros(6, dtype), **options)


@pytest.mark.parametrize("form", FORMS)
def test_occupancy_is_a_row_of_the_inverse(form):
    transitions, rewards = generate_dense_model(0)
    matrix = np.einsum("sa,sat->st", MIXED_POLICY, transitions)
    expected = np.linalg.inv(np.eye(6) - 0.9 * matrix)[2]
    pairs = jb.occupancy(form(transitions, rewards), MIXED_POLICY, 0.9, 2, per_action=True)
    np.testing.assert_allclose(pairs, expected[:, None] * MIXED_POLICY, atol=1e-12)


def test_rewards_weighted_by_occupancy_give_the_value():
    game = jb.problems.red_blue()
    counts = jb.occupancy(game, np.zeros(15, int), 0.99, "start")
    assert counts @ game.rewards[:, 0] == pytest.approx(0.915962256, abs=1e-12)


def test_occupancy_without_discounting():
    mdp = build_chain({1: {1: 0.75, 0: 0.25}, 2: {3: 1}, 3: {2: 1}}, terminal=np.arange(6) == 0)
    np.testing.assert_allclose(
        jb.occupancy(mdp, FIRST_ACTION, 1.0, 1), [1, 4, 0, 0, 0, 0], atol=1e-13
    )
    with pytest.raises(jb.ModelError, match="reaches state 2 and then never ends"):
        jb.occupancy(mdp, FIRST_ACTION, 1.0)


def test_occupancy_derivatives_and_failed_members():
    def count_visits(discount):
        return jb.occupancy(build_chain({}), FIRST_ACTION, discount).sum()

    both = jax.jit(jax.vmap(jax.value_and_grad(jax.grad(count_visits))))(jnp.array([0.9, 1.0, 1.5]))
    np.testing.assert_allclose(both, [[100, np.nan, np.nan], [2000, np.nan, np.nan]])


def test_invalid_initial_states_are_refused():
    mdp = dense(*generate_dense_model(0))
    for initial, message in [
        (6, "initial state is 6"),
        (-1, "initial state is -1"),
        (0.5, "initial state is 0.5"),
        (np.ones(6), "sum to 6"),
        ([0, 1], r"shape \(6,\)"),
    ]:
        with pytest.raises(jb.ModelError, match=message):
            jb.occupancy(mdp, FIRST_ACTION, 0.9, initial)
