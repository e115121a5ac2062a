"""Derivatives of the solution, against closed forms and against a differentiated dense solve."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbellman as jb
from tests.forms import FORMS, dense, generate_dense_model
from tests.references import compute_optimal_values


def solve_one_state(reward, discount):
    return jb.solve(jb.DenseMDP([[[1.0]]], reward * jnp.ones(1)), discount).values[0]


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("inner", [jax.jacfwd, jax.jacrev])
def test_one_state_in_every_order_of_modes(outer, inner):
    def slopes(discount):
        both = inner(solve_one_state, (0, 1))(1.0, discount)
        return both[1], both

    curvature, both = jax.jit(outer(slopes, has_aux=True))(0.9)
    np.testing.assert_allclose([*both, curvature], [10, 100, 2000])


def test_a_second_derivative_inside_a_scan():
    def total(discount):
        return jax.lax.map(
            lambda reward: solve_one_state(reward, discount), jnp.array([1.0, 2.0])
        ).sum()

    np.testing.assert_allclose(jax.jit(jax.hessian(total))(0.9), 6000)


def test_red_blue_gradient_matches_the_closed_form():
    def start(success, discount):
        return jb.solve(jb.problems.red_blue(noise=1 - success), discount).value_of("start")

    def closed_form(success, discount):
        return discount**3 * (6 * success**2 - 4 * success**3 - 1)

    points = jnp.array([0.6, 0.9, 1.0]), jnp.array([0.5, 0.99, 0.9])
    found, expected = (
        jax.vmap(jax.value_and_grad(f, (0, 1)))(*points) for f in (start, closed_form)
    )
    np.testing.assert_allclose(jax.tree.leaves(found), jax.tree.leaves(expected), atol=1e-12)


@pytest.mark.parametrize("form", FORMS)
def test_against_a_differentiated_dense_solve(form):
    transitions, rewards = generate_dense_model(3)
    q = rewards + 0.95 * transitions @ compute_optimal_values(transitions, rewards, 0.95)
    chosen, weights = (np.arange(6), q.argmax(1)), np.arange(6.0) - 2

    def reference(transitions, rewards, discount):
        chain = transitions[chosen] / transitions[chosen].sum(1, keepdims=True)
        return weights @ jnp.linalg.solve(jnp.eye(6) - discount * chain, rewards[chosen])

    def loss(transitions, rewards, discount, scale):
        return scale * weights @ jb.solve(form(transitions, rewards), discount).values

    expected = jax.grad(reference, (0, 1, 2))(transitions, rewards, 0.95)
    gradient = jax.jit(jax.grad(loss, (0, 1, 2)))
    for scale in (1.0, 1e-20, 0.0):
        for found, reference_gradient in zip(
            gradient(transitions, rewards, 0.95, scale), expected, strict=True
        ):
            np.testing.assert_allclose(
                found, scale * reference_gradient, rtol=0, atol=scale * 1e-10
            )


def test_ring_gradient_matches_the_closed_form():
    successors = (np.arange(200)[:, None, None] + 1) % 200

    def first(rewards, discount):
        return jb.solve(jb.SparseMDP(successors, np.ones((200, 1, 1)), rewards), discount).values[0]

    value, (visits, slope) = jax.jit(jax.value_and_grad(first, (0, 1)))(np.eye(200)[0], 0.999)
    cycle_value = 1 / (1 - 0.999**200)
    np.testing.assert_allclose(
        [value, slope], [cycle_value, 200 * 0.999**199 * cycle_value**2], rtol=1e-10
    )
    np.testing.assert_allclose(visits, cycle_value * 0.999 ** np.arange(200), rtol=1e-10)


def test_an_unavailable_entry_has_no_effect():
    transitions, rewards = generate_dense_model(3)
    mask = rewards > -np.inf

    def total(transitions, rewards):
        return jb.solve(jb.DenseMDP(transitions, rewards, mask=mask), 0.9).values.sum()

    both = jax.jit(jax.value_and_grad(total, (0, 1)))
    with_nans = both(
        np.where(mask[..., None], transitions, np.nan), np.where(mask, rewards, np.nan)
    )
    for found, clean in zip(
        *map(jax.tree.leaves, (with_nans, both(transitions, rewards))), strict=True
    ):
        assert np.isfinite(found).all()
        np.testing.assert_allclose(found, clean, atol=1e-12)


def test_a_step_function_may_close_over_a_parameter():
    def value(reward):
        mdp = jb.FunctionalMDP(lambda _, s, a, e: (s, 1.0, reward**2), (1,), 1, 1, tabulate=False)
        return jb.solve(mdp, 0.9).values[0]

    np.testing.assert_allclose(jax.jit(jax.grad(value))(3.0), 60)


def test_a_failed_solve_has_no_gradient():
    def total(discount):
        return jb.solve(dense(*generate_dense_model(3)), discount, tol=1e-30).values.sum()

    assert np.isnan(jax.jit(jax.grad(total))(0.9))
