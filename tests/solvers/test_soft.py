"""The entropy-regularised Bellman equation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp, softmax

import jaxbellman as jb
from tests.forms import FORMS, generate_dense_model

TRANSITIONS, REWARDS = generate_dense_model(0)
TEMPERATURES = [0.0, 1e-30, 1e-12, 1e-6, 1e-2, 1.0, 1e3, 1e6]
DISCOUNT = 0.9


def compute_reference(temperature, rewards=REWARDS, discount=DISCOUNT):
    """Values and probabilities, by plain iteration in NumPy."""
    values = np.zeros(len(rewards))
    for _ in range(400):
        q = rewards + discount * TRANSITIONS @ values
        values = temperature * logsumexp(q / temperature, axis=1) if temperature else q.max(1)
    return values, softmax((q - q.max(1, keepdims=True)) / (temperature or 1e-30), axis=1)


def probabilities(mdp, discount, temperature):
    values = jb.solve(mdp, discount, temperature=temperature).values
    return jb.action_probabilities(mdp, values, discount, temperature)


@pytest.mark.parametrize(
    ("form", "dtype"), [*((form, np.float64) for form in FORMS), (FORMS[1], np.float32)]
)
def test_every_temperature_is_certified(form, dtype):
    mdp = form(TRANSITIONS.astype(dtype), REWARDS.astype(dtype))
    allowance = 1e-14 if dtype == np.float64 else 2e-7  # The reference's rounding, and the inputs'.
    for temperature in TEMPERATURES:
        values, policy = compute_reference(temperature)
        solution = jb.solve(mdp, DISCOUNT, temperature=temperature)
        size = np.abs(values).max()
        assert solution.values.dtype == dtype
        assert (
            np.abs(np.asarray(solution.values) - values).max()
            <= float(solution.error_bound) + allowance * size
        )
        backed_up = jb.bellman_optimality(mdp, values, DISCOUNT, temperature)
        np.testing.assert_allclose(backed_up, values, atol=10 * allowance * size, rtol=0)
        found = jb.action_probabilities(mdp, solution.values, DISCOUNT, temperature)
        np.testing.assert_allclose(found, policy, atol=1000 * allowance)
        assert found[0, -1] == 0


@pytest.mark.parametrize("method", ["value_iteration", "modified_policy_iteration"])
def test_iteration_limit_keeps_a_true_bound(method):
    mdp = jb.DenseMDP(TRANSITIONS, REWARDS)
    for limit in (1, 2, 5, 1000):
        options = {"method": method, "max_iterations": limit, "strict": False}
        solution = jb.solve(mdp, DISCOUNT, temperature=1.0, **options)
        assert (
            np.abs(solution.values - compute_reference(1.0)[0]).max()
            <= solution.error_bound + 1e-13
        )
    assert solution.converged


@pytest.mark.parametrize("form", FORMS)
def test_one_state_with_an_unavailable_action(form):
    def value(rewards):
        return jb.solve(form(np.ones((1, 3, 1)), rewards), 0.9, temperature=1.0).values[0]

    found, gradient = jax.jit(jax.value_and_grad(value))(jnp.array([[0, 1, -jnp.inf]]))
    assert found == pytest.approx(13.132617, abs=1e-6)
    np.testing.assert_allclose(gradient[0], [2.689414, 7.310586, 0], atol=1e-6)


def test_a_terminal_state_collects_no_entropy():
    transitions = np.broadcast_to(np.eye(6)[-1], (6, 3, 6))
    mdp = jb.DenseMDP(transitions, np.arange(6.0), terminal=np.arange(6) == 5)
    for temperature in TEMPERATURES:
        values = jb.solve(mdp, DISCOUNT, temperature=temperature).values
        assert values[5] == 5
        assert values[0] == pytest.approx(DISCOUNT * 5 + temperature * np.log(3), rel=1e-12)
        rows = jb.action_probabilities(mdp, values, DISCOUNT, temperature).sum(axis=1)
        np.testing.assert_allclose(rows, 1)


def test_a_sweep_from_zero_has_finite_and_right_derivatives():
    def first(rewards, discount, temperature):
        return probabilities(jb.DenseMDP(TRANSITIONS, rewards), discount, temperature)[0, 0]

    sweep = jax.jit(jax.vmap(jax.value_and_grad(first, (0, 1, 2)), (None, None, 0)))
    found, slopes = sweep(REWARDS, DISCOUNT, np.array(TEMPERATURES))
    np.testing.assert_allclose(
        found, [compute_reference(t)[1][0, 0] for t in TEMPERATURES], atol=1e-11
    )
    assert all(np.isfinite(slope).all() for slope in slopes)
    assert not slopes[0][:, 0, -1].any()

    warm, bump = TEMPERATURES.index(1.0), np.arange(18).reshape(6, 3) == 4
    expected = [
        (change(1e-5)[1][0, 0] - change(-1e-5)[1][0, 0]) / 2e-5
        for change in (
            lambda h: compute_reference(1.0, rewards=REWARDS + h * bump),
            lambda h: compute_reference(1.0, discount=DISCOUNT + h),
            lambda h: compute_reference(1.0 + h),
        )
    ]
    found = slopes[0][warm, 1, 1], slopes[1][warm], slopes[2][warm]
    np.testing.assert_allclose(found, expected, atol=1e-8)


def test_first_and_second_derivatives_in_the_temperature():
    """With one state, dV/dτ is the entropy over 1 - γ, and d²V/dτ² is Var(r) / τ³ over that."""
    mdp = jb.DenseMDP(np.ones((1, 3, 1)), [[0, 1, -np.inf]])
    slope = jax.grad(lambda t: jb.solve(mdp, 0.9, temperature=t).values[0])
    both = jax.jit(lambda t: jax.jvp(slope, (t,), (1.0,)))
    for temperature in (0.05, 1.0, 100.0):
        p = softmax(np.array([0, 1]) / temperature)
        expected = -10 * p @ np.log(p), 10 * p.prod() / temperature**3
        np.testing.assert_allclose(both(temperature), expected, rtol=1e-6)
    np.testing.assert_allclose([both(0.0), both(1e-6)], 0, atol=1e-6)


def test_logarithms_stay_accurate_where_probabilities_underflow():
    mdp = jb.DenseMDP(np.ones((1, 3, 1)), [[0, 1, -np.inf]])
    logarithms = jb.log_action_probabilities(mdp, [0.0], 0.9, 1e-6)
    np.testing.assert_allclose(logarithms[0], [-1e6, 0, -np.inf])


def test_the_logit_policy_attains_the_soft_values():
    mdp = jb.DenseMDP(TRANSITIONS, REWARDS)
    values, policy = compute_reference(1.0)
    np.testing.assert_allclose(jb.evaluate(mdp, policy, DISCOUNT, temperature=1.0).values, values)


@pytest.mark.parametrize("temperature", [-1.0, np.nan, np.inf, [1.0, 2.0]])
def test_a_bad_temperature_is_named(temperature):
    with pytest.raises(jb.ModelError, match="temperature"):
        jb.solve(jb.DenseMDP(TRANSITIONS, REWARDS), DISCOUNT, temperature=temperature)
