"""The certificate in float32, at values of 0, and beside large penalties."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

import jaxbellman as jb
from tests.forms import FORMS, dense, generate_dense_model
from tests.references import compute_optimal_values


@pytest.fixture
def float32():
    with jax.enable_x64(False):
        yield


def compute_reference(transitions, rewards, discount):
    transitions = transitions.astype(float)
    transitions /= transitions.sum(-1, keepdims=True)
    return compute_optimal_values(transitions, rewards.astype(float), discount)


@pytest.mark.parametrize("discount", [[0.999] * 2, np.full(2, 0.999), np.array(0.999)])
def test_bound_covers_the_rounding_of_an_array_discount(float32, discount):
    mdp = jb.DenseMDP(np.full((2, 1, 2), 0.5), np.ones((2, 1)))
    solution = jb.solve(mdp, discount, tol=1e-3, strict=False)
    assert np.abs(np.float64(solution.values) - 1000).max() <= solution.error_bound < 0.1


def test_bound_covers_rewards_that_underflow(float32):
    solve = jax.jit(lambda rewards: jb.solve(dense(np.ones((1, 1, 1)), rewards), 0.9, strict=False))
    solution = solve(np.float32([[1e-38]]))
    assert abs(float(solution.values[0]) - 1e-37) <= float(solution.error_bound) < 1e-30


@pytest.mark.parametrize("size", [32, 256])
def test_softmax_rows_are_certified_in_float32(float32, size):
    random, identity = np.random.default_rng(0), np.eye(size)
    solve = jax.jit(lambda transitions, rewards: jb.solve(dense(transitions, rewards), 0.999))
    for logit in (8, 15, 20):
        for likely in (identity[:, None], identity[random.integers(size, size=(size, 3))]):
            transitions = np.float32(
                softmax(random.normal(size=(size, 3, size)) + logit * likely, -1)
            )
            rewards = np.float32(random.normal(size=(size, 3)))
            solution, expected = (
                solve(transitions, rewards),
                compute_reference(transitions, rewards, 0.999),
            )
            assert np.abs(solution.values - expected).max() <= solution.error_bound
            assert solution.error_bound <= 1e-3 * np.abs(expected).max()


def test_long_dense_rows_with_a_terminal_state_are_certified_in_float32(float32):
    random, terminal = np.random.default_rng(0), np.arange(2048) == 0
    transitions = np.float32(softmax(random.normal(size=(2048, 2, 2048)), -1))
    rewards = np.float32(random.random((2048, 2)) * ~terminal[:, None])
    solution = jb.solve(jb.DenseMDP(transitions, rewards, terminal=terminal), 0.999)
    expected = compute_reference(transitions, rewards, 0.999 * ~terminal)
    assert np.abs(solution.values - expected).max() <= solution.error_bound


def test_network_with_near_deterministic_transitions_trains(float32, standard_promotion):
    size, keys = 256, jax.random.split(jax.random.key(0), 4)
    features, target = jax.random.normal(keys[0], (size, 8)), jax.random.normal(keys[1], (size,))
    likely = jax.nn.one_hot(jax.random.randint(keys[2], (size, 2), 0, size), size)
    network = eqx.nn.MLP(8, 2 * (size + 1), 16, 1, key=keys[3])
    optimizer = optax.adam(1e-2)

    def compute_loss(network):
        outputs = jax.vmap(network)(features).reshape(size, 2, size + 1)
        mdp = jb.DenseMDP(jax.nn.softmax(outputs[..., 1:] + 20 * likely), outputs[..., 0])
        return jnp.mean((jb.solve(mdp, 0.999).values / 1000 - 1 - 0.01 * target) ** 2)

    @eqx.filter_jit
    def train_step(network, state):
        loss, gradients = eqx.filter_value_and_grad(compute_loss)(network)
        updates, state = optimizer.update(gradients, state)
        return eqx.apply_updates(network, updates), state, loss

    state, losses = optimizer.init(eqx.filter(network, eqx.is_array)), []
    for _ in range(500):
        network, state, loss = train_step(network, state)
        losses.append(float(loss))
    assert np.isfinite(losses).all() and losses[-1] < losses[0] / 10


@pytest.mark.parametrize("discount", [0.999, 0.99999])
def test_short_episodes_are_certified_at_any_discount_in_float32(float32, discount):
    transitions, terminal = np.float32(generate_dense_model(0)[0]), np.arange(6) == 3
    rewards, policy = np.float32(np.eye(6, 3)), np.full((6, 3), 1 / 3)
    mdp = jb.DenseMDP(transitions, rewards, terminal=terminal)
    chain = (transitions / transitions.sum(-1, keepdims=True, dtype=float)).mean(1, keepdims=True)
    expected = compute_reference(chain, rewards.mean(1, float, keepdims=True), discount * ~terminal)
    for evaluate in (jb.evaluate, jax.jit(jb.evaluate)):
        solution = evaluate(mdp, policy, discount)
        assert np.abs(solution.values - expected).max() <= solution.error_bound < 2e-3


def test_values_of_zero_are_certified(float32):
    mixed = jb.evaluate(jb.DenseMDP([[[1.0], [1.0]]], [[1.0, -1.0]]), [[0.5, 0.5]], 0.9)
    assert abs(mixed.values[0]) <= mixed.error_bound < 1e-4
    kl_control = dense(
        np.float32(generate_dense_model(0)[0]), np.full((6, 3), -np.log(3), np.float32)
    )
    assert_allclose(jb.solve(kl_control, 0.999, temperature=1.0).values, 0, atol=1e-3)
    assert abs(jb.fixed_point(lambda x: 0.999 * x, 1.0).value) < 1e-7


@pytest.mark.parametrize(("use_x64", "penalty"), [(False, -1e6), (False, -1e30), (True, -1e20)])
def test_avoidable_pit_leaves_the_other_states_unchanged(use_x64, penalty):
    with jax.enable_x64(True):
        table = jb.problems.grid_world(exits={"-": -100}).table()
        transitions, rewards = (
            np.zeros((11, 4, 11)),
            np.repeat(table.terminal_values[:, None], 4, 1),
        )
        transitions[table.states, table.actions] = table.transitions.toarray()
        rewards[table.states, table.actions] = table.rewards
    expected = compute_optimal_values(transitions, rewards, 0.99)
    policy, is_ordinary = (rewards + 0.99 * transitions @ expected).argmax(1), ~table.terminal
    with jax.enable_x64(use_x64):
        mdp = jb.problems.grid_world(exits={"-": penalty})
        for method in (None, "policy_iteration"):
            solution = jb.solve(mdp, 0.99, method=method)
            assert solution.value_of((2, 0)) == pytest.approx(0.6333, abs=1e-4)
            assert_allclose(solution.values[is_ordinary], expected[is_ordinary], atol=1e-4)
            assert_array_equal(solution.policy[is_ordinary], policy[is_ordinary])
        assert_array_equal(jb.greedy_policy(mdp, solution.values, 0.99), solution.policy)


@pytest.mark.parametrize("form", FORMS)
def test_unreachable_penalty_leaves_the_other_states_unchanged(float32, form):
    transitions, rewards = (np.float32(array) for array in generate_dense_model(0, size=5))
    expected = compute_reference(transitions, rewards, 0.99)
    transitions = np.pad(transitions, ((0, 1), (0, 0), (0, 1)))
    transitions[5, :, 5], rewards = 1, np.pad(rewards, ((0, 1), (0, 0)), constant_values=-1e9)
    assert_allclose(jb.solve(form(transitions, rewards), 0.99).values[:5], expected, rtol=1e-4)


def test_unconverged_values_lie_within_what_the_rewards_allow():
    random = np.random.default_rng(0)
    mdp = dense(np.eye(6)[random.integers(6, size=(6, 3))], random.random((6, 3)))
    for method in (None, "policy_iteration"):
        for limit in (1, 2, 5):
            values = jb.solve(mdp, 0.99, method=method, max_iterations=limit, strict=False).values
            assert values.min() >= 0 and values.max() <= 100
