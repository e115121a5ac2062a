"""Rewards per outcome, sampling, and sums over outcomes."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxbellman as jb
from jaxbellman.models.sampling import sample_index
from tests.forms import ALL_FORMS, FORMS, generate_factored_model, ragged

TRANSITIONS, REWARDS = generate_factored_model(0)
OUTCOME_REWARDS = np.arange(TRANSITIONS.size, dtype=float).reshape(TRANSITIONS.shape)
SAMPLE_COUNT = 20_000


@jax.jit(static_argnums=(1, 2))
def draw_samples(mdp, state, action):
    sample = mdp.validate().build_sampler()
    keys = jax.random.split(jax.random.key(0), SAMPLE_COUNT)
    return jax.vmap(sample, (None, None, 0))(jnp.int32(state), jnp.int32(action), keys)


def assert_frequencies(samples, probabilities):
    frequencies = np.bincount(samples, minlength=len(probabilities)) / len(samples)
    deviations = np.sqrt(probabilities * (1 - probabilities) / len(samples))
    assert np.all(abs(frequencies - probabilities) <= 5 * deviations)


@pytest.mark.parametrize("form", ALL_FORMS)
def test_samples_follow_the_row(form):
    successors, rewards = draw_samples(form(TRANSITIONS, REWARDS), 4, 2)
    assert_frequencies(successors, TRANSITIONS[4, 2])
    assert_array_equal(rewards, REWARDS[4, 2])


@pytest.mark.parametrize("form", FORMS)
def test_outcome_rewards_are_averaged_exported_and_sampled(form):
    mdp = form(TRANSITIONS, OUTCOME_REWARDS)
    assert_allclose(mdp.rewards, (TRANSITIONS * OUTCOME_REWARDS).sum(-1))
    table = mdp.table()
    assert_allclose(table.transitions.data, TRANSITIONS[TRANSITIONS > 0])
    assert_array_equal(table.outcome_rewards, OUTCOME_REWARDS[TRANSITIONS > 0])
    successors, rewards = draw_samples(mdp, 4, 2)
    assert_array_equal(rewards, OUTCOME_REWARDS[4, 2, successors])


def test_outcomes_with_one_successor_keep_their_rewards():
    mdp = jb.from_outcomes([("a", "go", "a", 0.8, 10), ("a", "go", "a", 0.2, 6)])
    assert_array_equal(mdp.table().outcome_rewards, [10, 6])
    assert_array_equal(mdp.negate_rewards().table().outcome_rewards, [-10, -6])
    assert_allclose(mdp.table(outcomes=False).transitions.data, [1])
    assert_frequencies(np.asarray(draw_samples(mdp, 0, 0)[1]) == 10, np.array([0.2, 0.8]))


def test_a_tabulated_step_function_keeps_the_rewards_of_merged_events():
    def step(_, state, action, event):
        return event % 2, (event + 1).astype(float) / 210, event

    mdp, probabilities = jb.FunctionalMDP(step, (2,), 1, 20), np.arange(1, 21) / 210
    assert mdp.successors.shape[-1] < 20
    assert_allclose(mdp.rewards, probabilities @ np.arange(20))
    successors, rewards = map(np.asarray, draw_samples(mdp, 0, 0))
    assert_array_equal(successors, rewards % 2)
    assert_frequencies(rewards.astype(int), probabilities)
    assert_array_equal(np.unique(mdp.negate_rewards().table().outcome_rewards), np.arange(-19, 1))

    table = eqx.tree_at(lambda m: m.rewards, mdp, mdp.rewards + 100).table()
    assert_allclose(np.sort(table.outcome_rewards), np.arange(100, 120).repeat(2))
    assert mdp.replace(rewards=np.zeros((2, 1))).table().outcome_rewards is None


@pytest.mark.parametrize("form", FORMS)
def test_a_reward_of_minus_infinity_excludes_a_row_that_is_no_distribution(form):
    transitions, rewards = TRANSITIONS.copy(), OUTCOME_REWARDS.copy()
    transitions[0, 0], rewards[0, 0] = 0, -np.inf
    transitions[1, 0], rewards[1, 0, 0] = 0.5, -np.inf
    mdp = jax.tree.map(jnp.copy, form(transitions, rewards))
    assert_array_equal(np.argwhere(~mdp.mask), [[0, 0], [1, 0]])


@pytest.mark.parametrize("probability", [1e-12, 1e-15])
def test_a_tiny_float32_probability_gets_its_share_of_the_random_bits(probability, monkeypatch):
    """It has one of about 2³² levels, at which it is accepted 2³² times as often."""

    def draw(level_fraction, test_fraction):
        fractions = [int(x * 2**64) for x in (level_fraction, 0.5, test_fraction)]
        words = np.array([[x >> 32 for x in fractions], [x % 2**32 for x in fractions]], np.uint32)
        monkeypatch.setattr(jax.random, "bits", lambda *_: jnp.asarray(words))
        return sample_index(jnp.float32([probability, 1]), jax.random.key(0))

    level_width, acceptance = 2.0**-32, probability * 2**32
    assert draw(0.99 * level_width, 0.99 * acceptance) == 0
    assert draw(0.99 * level_width, 1.01 * acceptance) == 1
    assert draw(1.01 * level_width, 0) == 1


def test_a_long_uneven_row_is_sampled_without_padding():
    row = np.random.default_rng(0).dirichlet(np.ones(300)).astype(np.float32)
    transitions = np.eye(300, dtype=np.float32)[:, None].copy()
    transitions[7] = row
    mdp = ragged(transitions, np.zeros((300, 1), np.float32))
    assert_frequencies(draw_samples(mdp, 7, 0)[0] // 30, row.reshape(10, 30).sum(1))


@pytest.mark.parametrize("form", ALL_FORMS)
def test_sums_over_outcomes(form):
    def compute_terms(probabilities, next_values, state_values):
        return probabilities, probabilities * abs(next_values - state_values)

    @jax.jit
    def compute_sums(mdp, values):
        models = mdp, mdp.restrict(jnp.asarray(policy))
        return [model.sum_over_outcomes(compute_terms, values) for model in models]

    values, is_available = np.arange(6.0) ** 2, np.isfinite(REWARDS)
    policy = is_available / is_available.sum(1, keepdims=True)
    whole, mixed = compute_sums(form(TRANSITIONS, REWARDS).validate(), values)
    expected = (TRANSITIONS * abs(values - values[:, None, None])).sum(-1)
    assert_allclose(whole, [np.ones((6, 3)), expected])
    assert_allclose(np.squeeze(mixed), [np.ones(6), (policy * expected).sum(1)])
