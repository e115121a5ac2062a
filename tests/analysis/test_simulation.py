import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy.special import logsumexp, softmax

import jaxbellman as jb
from jaxbellman.models.mixture import Mixture
from tests.forms import FORMS, dense, generate_dense_model

KEY = jax.random.key(0)


def assert_follows(episodes, transitions, policy):
    """Counts of (state, action, next state) are within five standard errors of their means."""
    counts = np.zeros(transitions.shape)
    np.add.at(counts, (episodes.states[:, :-1], episodes.actions, episodes.states[:, 1:]), 1)
    expected = counts.sum((1, 2), keepdims=True) * policy[..., None] * transitions
    assert (np.abs(counts - expected) <= 5 * np.sqrt(expected)).all()


@pytest.mark.parametrize("form", FORMS)
def test_steps_follow_the_model_and_the_policy(form):
    (transitions, rewards), policy = generate_dense_model(0), np.tile([0.3, 0.7, 0], (6, 1))
    episodes = jb.simulate(form(transitions, rewards), policy, KEY, 20, episodes=2000)
    assert_follows(episodes, transitions, policy)
    np.testing.assert_allclose(episodes.rewards, rewards[episodes.states[:, :-1], episodes.actions])
    assert (episodes.length == 20).all() and not episodes.terminated.any()


@pytest.mark.parametrize("next_state", [None, np.arange(12).reshape(3, 2, 2) % 3])
def test_factored_model_follows_its_chain(next_state):
    chain, actions = np.array([[0.9, 0.1], [0.4, 0.6]]), np.array([1, 0, 0, 1, 1, 0])
    mdp = jb.FactoredMDP(chain, np.zeros((3, 2, 2)), next_state=next_state)
    post_decision = np.broadcast_to(np.arange(2), (3, 2, 2)) if next_state is None else next_state
    transitions = np.eye(3)[post_decision][..., None] * chain[:, None, None]
    episodes = jb.simulate(mdp, actions, KEY, 20, episodes=2000)
    assert_follows(episodes, transitions.reshape(6, 2, 6), np.eye(2)[actions])


def test_default_sampler_follows_the_model():
    transitions, rewards = generate_dense_model(0)
    mdp = Mixture.from_policy(dense(transitions, rewards).validate(), jnp.eye(3)[np.ones(6, int)])
    episodes = jb.simulate(mdp, np.zeros(6, int), KEY, 20, episodes=2000)
    assert_follows(episodes, transitions[:, 1:2], np.ones((6, 1)))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_impossible_successor_is_never_drawn(form, dtype):
    transitions = np.array([[[0.5, 0.49999, 0]], [[0, 0.5, 0.5]], [[0, 1, 0]]], dtype)
    mdp = form(transitions, np.zeros((3, 1), dtype))
    episodes = jb.simulate(mdp, np.zeros(3, int), KEY, 1, 0, episodes=20_000)
    assert np.unique(episodes.states[:, 1]).tolist() == [0, 1]


def test_rewards_are_those_of_the_sampled_outcomes():
    mdp = jb.from_outcomes([("in", "go", "in", 0.8, 10), ("in", "go", "in", 0.2, 6)])
    rewards = np.asarray(jb.simulate(mdp, ["go"], KEY, 1, episodes=10_000).rewards)
    assert np.unique(rewards).tolist() == [6, 10]
    assert rewards.mean() == pytest.approx(9.2, abs=0.08)


def test_soft_finite_solution_follows_its_softmax_policy_in_each_period():
    rewards = np.array([[0.0, 1], [2, 0]])
    mdp = jb.DenseMDP(np.eye(2)[None].repeat(2, 0), rewards)
    solution = jb.solve_finite(mdp, 2, temperature=1.0)
    first = softmax(rewards[0] + logsumexp(rewards, axis=1))
    actions = np.asarray(jb.simulate(mdp, solution, KEY, 2, 0, episodes=10_000).actions)
    second = first @ softmax(rewards, axis=1)
    np.testing.assert_allclose(actions.mean(axis=0), [first[1], second[1]], atol=0.02)


def build_survival_model(period):
    """State 0 earns 1, and dies with probability period / 4. Death is terminal, and worth -1."""
    risk = jnp.asarray(period / 4)
    transitions = jnp.array([[[1 - risk, risk]], [[0, 1]]])
    return jb.DenseMDP(transitions, np.array([1.0, -1]), terminal=[False, True])


@pytest.mark.parametrize(
    "build_models",
    [
        lambda: jax.vmap(build_survival_model)(np.arange(3.0)),
        lambda: Partial(build_survival_model),
        lambda: [build_survival_model(period) for period in range(3)],
        lambda: build_survival_model,
    ],
)
def test_time_varying_models(build_models):
    models = build_models()
    solution = jb.solve_finite(models, 3, terminal_values=[5, -2])
    episodes = jb.simulate(models, solution, KEY, 3, 0, episodes=20_000)
    returns, counts = np.unique(episodes.returns(), return_counts=True)
    # Death in period 1 earns 2 - 1, death in period 2 earns 3 - 2, and survival earns 3 + 5.
    assert returns.tolist() == [1, 8]
    assert counts[1] / 20_000 == pytest.approx(3 / 8, abs=0.015)
    assert solution.value_of(0) == pytest.approx(5 / 8 + 8 * 3 / 8)
    with pytest.raises(jb.ModelError, match="time-varying"):
        jb.simulate(build_survival_model(0), solution, KEY, 3)


def test_action_that_is_unavailable_in_a_later_period_is_refused():
    models = [jb.DenseMDP(np.ones((1, 2, 1)), [[0, reward]]) for reward in (1, -np.inf)]
    with pytest.raises(jb.ModelError, match="In period 1.*unavailable action"):
        jb.simulate(models, [1], KEY, 2)
    with pytest.raises(jb.ModelError, match="2 models for 3 steps"):
        jb.simulate(models, [0], KEY, 3)


def test_zero_steps_and_zero_episodes():
    mdp = build_survival_model(0)
    assert jb.simulate(mdp, [0, 0], KEY, 0, 1).returns() == -1
    assert jb.simulate(mdp, [0, 0], KEY, 2, episodes=0).states.shape == (0, 3)


def test_episodes_end_at_terminal_states_and_earn_the_value():
    game = jb.problems.red_blue()
    episodes = jb.simulate(game, np.zeros(15, int), KEY, 5, "start", episodes=40_000)
    assert (episodes.length == 3).all() and episodes.terminated.all()
    assert (episodes.actions[:, 3:] == -1).all()
    assert (episodes.states[:, 3] == episodes.states[:, 5]).all()
    returns = np.asarray(episodes.returns(0.99))
    assert returns.mean() == pytest.approx(0.915962256, abs=4 * returns.std() / 200)
    np.testing.assert_allclose(episodes.returns(np.full(15, 0.99)), returns)


def test_a_finite_horizon_policy_changes_with_the_period():
    forest = jb.problems.forest(fire=0.0, wait_reward=1, cut_reward=5)
    episode = jb.simulate(forest, jb.solve_finite(forest, 4), KEY, 4, 2)
    assert episode.actions.tolist() == [1, 0, 0, 1] and episode.returns() == 10


def test_functional_model_is_simulated_without_a_table():
    def step(params, state, action, event):
        return (state + event) % 100, 1 / 4, -action

    mdp = jb.FunctionalMDP(step, (100, 100, 100), 2, 4, tabulate=False)
    episode = jb.simulate(mdp, np.ones(10**6, int), KEY, 30, 0)
    assert (episode.states % 10101 == 0).all() and episode.returns() == -30


def test_invalid_input_raises_or_fails_one_batch_member():
    mdp, policy = dense(*generate_dense_model(0)), np.zeros(6, int)
    for arguments, message in [
        ((policy, 0, 5), "key must be"),
        ((policy, jax.random.split(KEY), 5), "key must be one"),
        ((policy, KEY, -1), "steps is -1"),
        ((policy + 2, KEY, 5), "state 0, action 2, which is unavailable"),
    ]:
        with pytest.raises(jb.ModelError, match=message):
            jb.simulate(mdp, *arguments)
    episodes = jax.vmap(lambda start: jb.simulate(mdp, policy, KEY, 2, start))(jnp.array([4, 6]))
    assert episodes.states[:, 0].tolist() == [4, -1]
    assert np.isnan(episodes.returns()).tolist() == [False, True]
