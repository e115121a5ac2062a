"""Rounding counts against exact arithmetic, underflow, and input in narrow dtypes."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxbellman as jb
from tests.forms import ALL_FORMS, FORMS, dense, generate_factored_model, ragged, sparse

UNIT, TINY = 2.0**-24, float(np.finfo(np.float32).tiny)


@pytest.mark.parametrize("form", [dense, sparse, ragged])
@pytest.mark.parametrize("validate", [jb.MDP.validate, jax.jit(jb.MDP.validate)])
def test_float32_counts_bound_the_errors_against_float64_input(form, validate):
    random = np.random.default_rng(0)
    weights = random.random((300, 1, 300))
    exact = weights / weights.sum(-1, keepdims=True)
    rewards, values = 1 + random.random(exact.shape), np.float32(1 + random.random(300))
    with jax.enable_x64(False):
        mdp = validate(form(exact * (1 + 9e-5), rewards))
        products = np.asarray(mdp.compute_expected_values(jnp.asarray(values)), float)
        stored, expected_rewards = mdp.table().transitions.toarray(), np.asarray(mdp.rewards, float)
    terms, reward_terms, cancelled, entry_terms = map(float, mdp.rounding)
    assert abs(products - exact @ values).max() <= terms * UNIT * values.max()
    assert_allclose(expected_rewards, (exact * rewards).sum(-1), rtol=reward_terms * UNIT)
    assert reward_terms < 7.1
    assert cancelled < 1e-5
    assert entry_terms <= 2
    # The export normalizes a dense row, which adds one rounding.
    ratios = stored.astype(float) / exact[:, 0]
    assert np.ptp(ratios, axis=1).max() <= 2 * (entry_terms + (form is dense)) * UNIT


@pytest.mark.parametrize("form", [dense, sparse, ragged])
def test_a_mixture_of_actions_counts_a_rounding_for_each_entry_of_its_row(form):
    transitions = np.kron(np.eye(10), np.full(10, 0.1))[None].repeat(100, axis=0)
    mdp = form(np.float32(transitions), np.zeros((100, 10), np.float32)).validate()
    chain = jax.jit(type(mdp).restrict)(mdp, np.full((100, 10), 0.1, np.float32))
    assert chain.rounding.terms >= 100


def test_the_host_averages_float32_rewards_with_one_rounding():
    with jax.enable_x64(False):
        mdp = jb.SparseMDP([[[0, 0]]], [[[0.5, 0.5]]], [[[1e6 + 0.2, -1e6]]]).validate()
    reward_terms, cancelled = map(float, mdp.rounding[1:3])
    error_bound = reward_terms * UNIT * (0.1 + cancelled)
    assert abs(float(mdp.rewards[0, 0]) - 0.1) <= error_bound < 1e-8


def test_a_traced_row_of_100_000_float32_entries_is_valid():
    size = 100_000
    build = jax.jit(lambda row: jb.SparseMDP(np.zeros(row.shape, int), row, jnp.float32([0])))
    assert jax.jit(jb.MDP.validate)(build(jnp.full((1, 1, size), 1 / size, jnp.float32))).is_valid


@pytest.mark.parametrize("form", FORMS)
def test_numbers_that_would_underflow_are_stored_as_tiny(form):
    transitions = np.array([[[1, 1e-50]], [[0, 1]]])
    with jax.enable_x64(False):
        table = form(transitions, np.array([[1e-38], [-1e-60]])).table()
    assert_array_equal(table.transitions.toarray(), [[1, TINY], [0, 1]])
    assert_array_equal(table.rewards, [TINY, -TINY])


@pytest.mark.parametrize("reward", [1e39, -1e39])
def test_a_reward_that_overflows_is_refused(reward):
    with jax.enable_x64(False), pytest.raises(jb.ModelError, match="finite in float32"):
        jb.DenseMDP([[[1], [1]]], [[0, reward]])


@pytest.mark.parametrize("form", ALL_FORMS)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_the_row_tolerance_follows_the_dtype_of_the_input(form, dtype):
    transitions, rewards = generate_factored_model(1)
    narrow, rewards = transitions.astype(dtype), np.float32(rewards)
    totals = narrow.astype(float).sum(-1, keepdims=True)
    assert abs(totals - 1).max() > 1e-4
    expected = (narrow.astype(float) / totals)[np.isfinite(rewards)]
    for build in form, jax.jit(form):
        mdp = jax.tree.map(jnp.copy, build(narrow, rewards))
        assert_allclose(mdp.table().transitions.toarray(), expected, rtol=1e-6)
    with pytest.raises(jb.ModelError, match="sum to"):
        form(narrow.astype(np.float32) * np.float32(1.001), rewards)


@pytest.mark.parametrize("form", FORMS)
def test_traced_probabilities_and_rewards_may_be_integers(form):
    transitions = np.eye(2, dtype=int)[:, None]
    assert_array_equal(jax.jit(form)(transitions, 3 * transitions).rewards, [[3], [3]])


def test_indices_may_be_whole_floats():
    mdp = jb.SparseMDP([[[1.0]], [[0.0]]], np.ones((2, 1, 1)), [0, 0])
    assert_array_equal(mdp.table().transitions.toarray(), [[0, 1], [1, 0]])
    assert jb.from_pairs([0.0], [2.0], [[1]], [0]).num_actions == 3
    assert (
        jb.FactoredMDP([[1]], np.zeros((1, 1, 2)), next_state=np.zeros((1, 1, 2))).num_states == 1
    )
    with pytest.raises(jb.ModelError, match="state 0, action 0 is 0.5"):
        jb.SparseMDP([[[0.5]]], [[[1]]], [0])
    with pytest.raises(jb.ModelError, match="one entry is 0.5"):
        jb.from_pairs([0.5], [0], [[1]], [0])
    is_valid = jax.jit(lambda x: jb.SparseMDP(x, [[[1]]], [0]).validate().is_valid)
    assert is_valid(np.zeros((1, 1, 1))) and not is_valid(np.full((1, 1, 1), 0.5))


def test_uint8_successors_can_address_256_states():
    successors, values = np.arange(256, dtype=np.uint8)[::-1], np.arange(256.0)

    @jax.jit
    def compute_q_values(successors):
        def step(_, state, action, event):
            return successors[state], 1.0, 0.0

        models = (
            jb.SparseMDP(successors[:, None, None], np.ones((256, 1, 1)), np.zeros(256)),
            jb.FactoredMDP([[1]], np.zeros((256, 1, 1)), next_state=successors[:, None, None]),
            jb.FunctionalMDP(step, (256,), 1, 1, tabulate=False),
        )
        return [jb.q_values(mdp, values, 1.0)[:, 0] for mdp in models]

    assert_array_equal(compute_q_values(successors), [values[::-1]] * 3)


def test_a_factored_maximum_is_exact_when_an_earlier_block_ties():
    rewards = np.ones((200, 1, 200))
    rewards[..., 199] += 3 * 2.0**-52
    solution = jb.solve_finite(jb.FactoredMDP(np.ones((1, 1)), rewards), 1)
    error = abs(Fraction(float(solution.values[0, 0])) - Fraction(rewards.max()))
    assert error <= Fraction(float(solution.error_bound))
    assert_array_equal(solution.values[0], rewards.max())
