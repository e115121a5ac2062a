"""What the constructors accept, what they refuse, and what the input means."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from scipy import sparse

import jaxbellman as jb
from jaxbellman.models.entries import Entries, from_entries
from tests.forms import FORMS, dense, generate_dense_model

TRANSITIONS, REWARDS = generate_dense_model(0)


def replace_entry(array, index, entry):
    array = np.array(array)
    array[index] = entry
    return array


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("row", "value"),
    [([0.45, 0.9, 0.45], "1.8"), ([1.2, -0.2, 0], "-0.2"), ([np.nan, 1, 0], "nan")],
)
def test_a_row_that_is_no_distribution_is_refused(form, row, value):
    with pytest.raises(jb.ModelError, match=f"state 2.*action 1.*{value}"):
        form(replace_entry(TRANSITIONS, (2, 1), [*row, 0, 0, 0]), REWARDS)


@pytest.mark.parametrize("form", FORMS)
def test_invalid_rewards_are_refused(form):
    for reward in (np.nan, np.inf):
        with pytest.raises(jb.ModelError, match=f"state 2.*action 1.*is {reward}"):
            form(TRANSITIONS, replace_entry(REWARDS, (2, 1), reward))
    with pytest.raises(jb.ModelError, match="No action is available at state 4"):
        form(TRANSITIONS, replace_entry(REWARDS, 4, -np.inf))


@pytest.mark.parametrize("successor", [3, -1])
def test_a_successor_out_of_range_is_refused(successor):
    successors = replace_entry(np.zeros((3, 1, 1), int), 1, successor)
    with pytest.raises(jb.ModelError, match=f"state 1, action 0 is {successor}"):
        jb.SparseMDP(successors, np.ones((3, 1, 1)), np.zeros(3))
    with pytest.raises(jb.ModelError, match=rf"action 0, event 1.*leads to \({successor},\)"):
        jb.FunctionalMDP(lambda _, s, a, e: (e * successor, 0.5, 0.0), (3,), 1, 2)
    with pytest.raises(jb.ModelError, match=f"x = 1, z = 0.*action 0 is {successor}"):
        jb.FactoredMDP([[1.0]], np.zeros((3, 1, 1)), next_state=successors)


MDP = dense(TRANSITIONS, REWARDS)
INVALID_CALLS = {
    "axis order.*from_mdptoolbox": lambda: jb.DenseMDP(TRANSITIONS.transpose(1, 0, 2), REWARDS),
    "rewards must have shape": lambda: jb.DenseMDP(TRANSITIONS, REWARDS.T),
    "rectangular": lambda: jb.DenseMDP([[[1]], [[1, 0]]], [0, 0]),
    "not indices": lambda: jb.DenseMDP(TRANSITIONS, REWARDS, terminal=[0, 1, 2, 3, 4, 5]),
    "both list state 0, action 0": lambda: jb.from_pairs([0, 0], [0, 0], [[1], [1]], [0, 0]),
    "state 'a', action 'go' sum to 0.5": lambda: jb.from_outcomes([("a", "go", "b", 0.5, 0)]),
    "discount is 1.01": lambda: jb.solve(MDP, 1.01),
    "discount is nan": lambda: jb.solve(MDP, np.nan),
    "discount at state 3 is -1": lambda: jb.solve(MDP, replace_entry(np.zeros(6), 3, -1)),
    "temperature is -1": lambda: jb.solve(MDP, 0.9, temperature=-1),
    "Unknown method": lambda: jb.solve(MDP, 0.9, method="newton"),
    "state 0, action 2, which is unavailable": lambda: jb.evaluate(MDP, np.full(6, 2), 0.9),
    "state 0 is action 3": lambda: jb.evaluate(MDP, np.full(6, 3), 0.9),
    "GB.*SparseMDP": lambda: jb.DenseMDP(np.broadcast_to(1e-6, (10**6, 4, 10**6)), np.zeros(10**6)),
    "states.*coarser": lambda: jb.FunctionalMDP(lambda *_: None, (1000,) * 4, 2, 2),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_error_messages_name_the_cause(message):
    with pytest.raises(jb.ModelError, match=message):
        INVALID_CALLS[message]()


def test_lists_integers_and_rounded_rows_are_accepted():
    assert jb.q_values(jb.DenseMDP([[[1]]], [1]), [10], 0.9) == 10
    tenths = jb.DenseMDP(np.full((10, 1, 10), 0.1), [1] * 10)
    np.testing.assert_allclose(jb.q_values(tenths, [10] * 10, 0.9), 10)
    thirds = jb.DenseMDP(np.full((3, 1, 3), 1 / 3, np.float32), [1, 1, 1])
    assert thirds.dtype == np.float32


def test_a_row_near_one_is_rescaled():
    solution = jb.solve(dense(TRANSITIONS * (1 + 9e-5), np.ones((6, 3))), 0.9999)
    np.testing.assert_allclose(solution.values, 1e4)


def test_only_rewards_per_state_count_at_a_terminal_state():
    terminal, values = np.arange(6) == 5, np.arange(6.0)
    for rewards, terminal_value in (
        (np.full(6, 7.0), 7),
        (np.full((6, 3), 7.0), 0),
        (np.full((6, 3, 6), 7.0), 0),
    ):
        mdp = jb.DenseMDP(TRANSITIONS, rewards, terminal=terminal)
        expected = np.where(terminal, terminal_value, 7 + 0.5 * (TRANSITIONS @ values).max(1))
        np.testing.assert_allclose(jb.bellman_optimality(mdp, values, 0.5), expected)


def test_outcomes_are_read_by_label():
    mdp = jb.from_outcomes(
        [
            ("home", "stay", "home", 1.0, 0.1),
            ("home", "bet", ("end", 1), 0.5, 10),
            ("home", "bet", ("end", 1), 0.5, -4),
        ]
    )
    solution = jb.solve(mdp, 0.9)
    assert solution.action_of("home") == "bet"
    np.testing.assert_allclose([solution.value_of("home"), solution.value_of(("end", 1))], [3, 0])


def test_memory_follows_the_non_zeros():
    size = 200_000
    rows = sparse.vstack([np.full((1, size), 1 / size), sparse.eye(size, format="csr")[1:]])
    mdp = jb.from_pairs(np.arange(size), np.zeros(size, int), rows, np.arange(size) > 0)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(mdp)) < 100 * size
    values = jb.solve(mdp, 0.9).values
    np.testing.assert_allclose(values[:2], [9 * (size - 1) / (size - 0.9), 10])


def test_a_list_too_long_for_32_bit_indices_is_refused():
    pairs = np.broadcast_to(np.int8(0), 2**31)
    entries = Entries(pairs[:1], pairs[:1], pairs, pairs, pairs, np.zeros(1))
    with pytest.raises(jb.ModelError, match="2,147,483,648 transitions.*32 bits"):
        from_entries(entries, np.zeros(1, bool), np.float32)


def test_a_traced_number_in_many_outcomes_gives_a_short_program():
    def build(rate):
        stay = 1 - rate
        rows = [(s, 0, t, p, 1.0) for s in range(500) for t, p in ((s, stay), (0, rate))]
        return jb.from_outcomes(rows).probabilities

    assert len(jax.make_jaxpr(build)(0.25).eqns) < 200
    np.testing.assert_array_equal(jax.jit(build)(0.25), np.tile([0.75, 0.25], (500, 1, 1)))


def test_a_factored_model_equals_its_table():
    random = np.random.default_rng(0)
    chain, next_state = np.array([[0.8, 0.2], [0.4, 0.6]]), random.integers(3, size=(3, 2, 3))
    table = np.einsum("xzay,zw->xzayw", np.eye(3)[next_state], chain).reshape(6, 3, 6)
    mdp, values = (
        jb.FactoredMDP(chain, REWARDS.reshape(3, 2, 3), next_state=next_state),
        random.random(6),
    )
    np.testing.assert_allclose(jb.q_values(mdp, values, 0.9), REWARDS + 0.9 * table @ values)
    np.testing.assert_allclose(mdp.table().transitions.toarray(), table[-np.inf < REWARDS])


def test_importing_changes_no_setting_and_loads_no_extras():
    code = """
import sys, jax
before = dict(jax.config.values)
from jaxbellman import *
assert all(jax.config.values[key] == value for key, value in before.items())
assert not {"pandas", "matplotlib", "typer", "pydantic", "rich", "tqdm", "scipy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_many_actions_are_searched_in_blocks():
    random = np.random.default_rng(0)
    rewards = random.integers(3, size=(210, 2, 200)) - np.where(np.arange(200) < 135, np.inf, 0)
    rewards[::2] = random.integers(3, size=(105, 2, 200))
    chain, values = np.array([[0.5, 0.5], [0.25, 0.75]]), random.integers(2, size=420) * 1.0
    q = (rewards + 0.5 * chain @ values.reshape(210, 2)[:200].T).reshape(420, 200)
    for mdp in (whole := jb.FactoredMDP(chain, rewards), jb.shard(whole)):
        np.testing.assert_array_equal(jb.greedy_policy(mdp, values, 0.5), q.argmax(1))
        np.testing.assert_array_equal(jb.bellman_optimality(mdp, values, 0.5), q.max(1))
