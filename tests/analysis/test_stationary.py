"""`stationary_distribution`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbellman as jb
from jaxbellman.analysis.chains import search_recurrent_classes
from jaxbellman.graph.components import find_recurrent_classes
from tests.forms import FORMS, generate_dense_model

FIRST_ACTION = np.zeros(6, int)


def build_chain(transitions, dtype=float, **options):
    """A one-action model on six states. States with no row here move to state 0."""
    rows = [transitions.get(state, {0: 1}) for state in range(6)]
    table = [[[row.get(state, 0.0) for state in range(6)]] for row in rows]
    return jb.DenseMDP(jnp.asarray(table, dtype), np.zeros(6, dtype), **options)


def compute_limit_matrix(matrix):
    """The limit of the lazy chain's powers, which is that of the chain's averages."""
    matrix = (np.eye(len(matrix)) + matrix) / 2
    for _ in range(40):
        matrix = matrix @ matrix
        matrix /= matrix.sum(1, keepdims=True)
    return matrix


@pytest.mark.parametrize("form", FORMS[2:])
def test_distribution_in_each_form(form):
    transitions, rewards = generate_dense_model(0)
    distribution = jb.stationary_distribution(form(transitions, rewards), FIRST_ACTION + 1)
    np.testing.assert_allclose(distribution, compute_limit_matrix(transitions[:, 1])[0], atol=1e-13)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_periodic_chain(dtype):
    distribution = jb.stationary_distribution(
        build_chain({0: {1: 1}, 1: {2: 1}}, dtype), FIRST_ACTION
    )
    assert distribution.dtype == dtype
    np.testing.assert_allclose(distribution, [1 / 3, 1 / 3, 1 / 3, 0, 0, 0], rtol=1e-6)


def test_several_classes_require_initial():
    mdp = build_chain({1: {2: 1}, 2: {1: 1}, 3: {0: 0.1, 1: 0.3, 3: 0.6}})
    with pytest.raises(jb.ModelError, match="2 recurrent classes.*state 0 and state 1.*initial"):
        jb.stationary_distribution(mdp, FIRST_ACTION)
    assert np.isnan(jax.jit(jb.stationary_distribution)(mdp, FIRST_ACTION)).all()
    distribution = jb.stationary_distribution(mdp, FIRST_ACTION, 3)
    np.testing.assert_allclose(distribution, [0.25, 0.375, 0.375, 0, 0, 0], atol=1e-14)


def test_random_chains_with_host_and_traced_class_search():
    random, search = np.random.default_rng(0), jax.jit(search_recurrent_classes)
    for _ in range(60):
        matrix = np.zeros((6, 6))
        for weight in (0.7, 0.3):
            matrix[range(6), np.clip(range(6) + random.integers(-1, 3, 6), 0, 5) % 5] += weight
        terminal, start = random.random(6) < 0.2, random.dirichlet(np.ones(6))
        mdp = jb.DenseMDP(matrix[:, None], np.zeros(6), terminal=terminal)
        limit = compute_limit_matrix(np.where(terminal[:, None], np.eye(6), matrix))
        np.testing.assert_allclose(
            jb.stationary_distribution(mdp, FIRST_ACTION, start), start @ limit, atol=1e-12
        )
        recurrent = np.diag(limit) > 1e-9
        for classes in (
            find_recurrent_classes(mdp.validate().table()),
            np.asarray(search(mdp.validate(), random.random(6))),
        ):
            together = (classes[:, None] == classes) & (classes >= 0)
            assert (together == (limit > 1e-9) & recurrent[:, None]).all()


def test_long_queue_with_underflowing_tail():
    states = np.arange(3000)
    successors = np.clip(states[:, None, None] + [-1, 1], 0, 2999)
    mdp = jb.SparseMDP(successors, np.broadcast_to([0.4, 0.6], successors.shape), 0 * states)
    distribution = jb.stationary_distribution(mdp, 0 * states)
    np.testing.assert_allclose(distribution[::-1], (2 / 3) ** states / 3, atol=1e-13)


def test_derivatives_of_frequencies_and_absorption():
    def compute_frequency(x):
        transitions = {0: {0: 1 - x, 1: x}, 1: {0: 0.5, 1: 0.5}, 2: {2: 1}, 3: {0: x, 2: 1 - x}}
        return jb.stationary_distribution(build_chain(transitions), FIRST_ACTION, 3)[1]

    def compute_closed_form(x):
        return x * x / (x + 0.5)

    both = [
        jax.jit(jax.jacfwd(jax.value_and_grad(f)))(0.2)
        for f in (compute_frequency, compute_closed_form)
    ]
    np.testing.assert_allclose(*both)


def test_aiyagari_mean_assets():
    mdp = jb.problems.aiyagari()
    distribution = jb.stationary_distribution(mdp, jb.solve_finite(mdp, 600, 0.96).policy[0])
    assets = distribution.reshape(200, 2).sum(1) @ np.linspace(1e-10, 20, 200)
    assert assets == pytest.approx(5.460458, abs=1e-6)


def test_newtons_method_finds_aiyagari_equilibrium():
    levels = np.linspace(1e-10, 20, 40)

    def build_market(interest):
        capital = (0.33 / (interest + 0.05)) ** (1 / 0.67)
        return capital, jb.problems.aiyagari(interest, 0.67 * capital**0.33, levels)

    def compute_excess_supply(interest):
        capital, mdp = build_market(interest)
        values = jb.solve_finite(mdp, 500, 0.96, temperature=0.05).values[0]
        policy = jb.action_probabilities(mdp, values, 0.96, 0.05)
        return jb.stationary_distribution(mdp, policy) @ levels.repeat(2) - capital, policy

    step, interest = (
        jax.jit(partial(jax.jvp, compute_excess_supply, has_aux=True)),
        jnp.float64(0.03),
    )
    for _ in range(5):
        gap, slope, policy = step((interest,), (1.0,))
        interest -= gap / slope
    matrix = np.asarray(policy)[:, :, None] * np.tile([[0.9, 0.1], [0.1, 0.9]], (40, 1))[:, None]
    supply = compute_limit_matrix(matrix.reshape(80, 80))[0] @ levels.repeat(2)
    assert (
        supply == pytest.approx(build_market(float(interest))[0], abs=1e-8)
        and 0 < interest < 1 / 0.96 - 1
    )


def build_coupled_pairs(coupling):
    """Two pairs of states. Crossing between them takes two transitions of this probability."""
    stay = 1 - coupling
    rows = {0: stay, 1: coupling}, {0: stay, 2: coupling}, {1: coupling, 3: stay}
    return dict(enumerate([*rows, {2: coupling, 3: stay}]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("coupling", [1e-5, 1e-12])
def test_nearly_decomposable_chain_has_small_relative_errors(dtype, coupling):
    mdp = build_chain(build_coupled_pairs(coupling), dtype)
    expected = np.array([1 - coupling, coupling, coupling, 1 - coupling, 0, 0]) / 2
    for function in jb.stationary_distribution, jax.jit(jb.stationary_distribution):
        np.testing.assert_allclose(
            function(mdp, FIRST_ACTION), expected, rtol=16 * np.finfo(dtype).eps
        )


def test_nearly_decomposable_chain_has_derivatives():
    def compute_frequency(coupling):
        return jb.stationary_distribution(build_chain(build_coupled_pairs(coupling)), FIRST_ACTION)[
            0
        ]

    assert jax.grad(compute_frequency)(1e-5) == pytest.approx(-0.5, rel=1e-8)


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_double_well_satisfies_detailed_balance(transform):
    size = 200
    states = np.arange(size)
    up = np.where(states < 90, 0.3, 0.7)
    successors = np.clip(states[:, None, None] + [-1, 1], 0, size - 1)
    mdp = jb.SparseMDP(successors, np.stack([1 - up, up], -1)[:, None], 0 * up)
    expected = np.cumprod(np.append(1, up[:-1] / (1 - up[1:])))
    distribution = transform(jb.stationary_distribution)(mdp, 0 * states)
    np.testing.assert_allclose(distribution, expected / expected.sum(), rtol=1e-11)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_only_float32_is_advised_to_use_float64(dtype):
    with pytest.raises(jb.ConvergenceError, match="tol") as error:
        jb.stationary_distribution(build_chain({}, dtype), FIRST_ACTION, tol=1e-30)
    assert ("Use float64" in str(error.value)) == (dtype == np.float32)
