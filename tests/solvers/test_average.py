"""`solve_average`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxbellman as jb
from experiments.benchmark import families
from tests import forms
from tests import references_undiscounted as reference


def assert_certified(solution, expected):
    assert solution.converged
    assert (
        np.max(np.abs(np.asarray(solution.gain, float) - expected))
        <= float(solution.error_bound) + 1e-15
    )


def build_two_states(up, down, rewards=(1.0, 0.0), form=forms.dense):
    """State 0 moves to 1 with probability `up`, and state 1 to 0 with probability `down`."""
    transitions = jnp.array([[[1.0 - up, up]], [[down, 1.0 - down]]])
    return form(transitions, jnp.array(rewards)[:, None])


def build_fork(probability, rewards):
    """State 0 moves to state 1 with this probability, and otherwise into the cycle of 2 and 3."""
    transitions = (
        jnp.eye(4)[np.array([0, 1, 3, 2])]
        .at[0]
        .set(jnp.array([0, probability, 1 - probability, 0]))
    )
    return jb.DenseMDP(transitions[:, None], rewards)


def test_puterman_inventory_matches_published_gain():
    rows = []
    for stock, order, demand in np.ndindex(4, 4, 3):
        if (held := stock + order) <= 3:
            reward = 8 * min(held, demand) - held - (4 + 2 * order) * (order > 0)
            rows.append((stock, order, max(held - demand, 0), (0.25, 0.5, 0.25)[demand], reward))
    solution = jb.solve_average(jb.from_outcomes(rows))
    assert_certified(solution, 97 / 44)
    assert [solution.action_of(stock) for stock in range(4)] == [3, 0, 0, 0]
    assert solution.gain_of(2) == solution.gain[0]


def test_reservoir_whose_poor_policies_are_multichain():
    """Unguarded Newton steps near discount 1 diverge here. NumPy checks the optimality equation."""
    depth, weather = 1000, np.random.default_rng(1).dirichlet(np.ones(5), 5) * 0.4 + 0.6 * np.eye(5)
    level, inflow, release = np.ogrid[:depth, :5, :6]
    rewards = np.sqrt(np.minimum(release, level + inflow) + 0.1) * (1 + level / depth)
    rewards = (rewards - 3 * (level > 0.9 * depth)).reshape(-1, 6)
    successors = np.clip(level + inflow - release, 0, depth - 1)[..., None] * 5 + np.arange(5)
    probabilities = np.broadcast_to(weather[:, None], successors.shape).reshape(-1, 6, 5)
    model = families.Sparse(successors.reshape(-1, 6, 5), probabilities, rewards)

    solution = jax.jit(jb.solve_average)(jb.SparseMDP(model.successors, probabilities, rewards))
    assert solution.converged and solution.iterations < 100
    bias = np.asarray(solution.bias)
    assert_allclose(
        (rewards + model.compute_expected_values(bias)).max(1) - bias, solution.gain, rtol=1e-10
    )


def test_forest_gain_and_iteration_limit():
    forest = jb.problems.forest()
    assert_certified(jb.solve_average(forest), 3.24)
    with pytest.raises(jb.ConvergenceError, match="iteration limit"):
        jb.solve_average(forest, max_iterations=1)
    solution = jb.solve_average(forest, max_iterations=1, strict=False)
    assert not solution.converged and abs(solution.gain[0] - 3.24) <= solution.error_bound < 3
    with pytest.raises(jb.ModelError, match="tol"):
        jb.solve_average(forest, tol=-1)


@pytest.mark.parametrize("form", forms.FORMS)
def test_periodic_and_disconnected_chains(form):
    solution = jb.solve_average(build_two_states(1, 1, form=form))
    assert_certified(solution, 0.5)
    assert_allclose(solution.bias, [0.25, -0.25])
    assert_certified(jb.solve_average(build_two_states(0, 0, (0.0, 1.0), form)), [0, 1])


def test_factored_model_gain():
    # Action a leads to x = a, and only x = z earns. z stays put with probability 0.9.
    rewards = np.broadcast_to(np.eye(2)[:, :, None], (2, 2, 2))
    assert_certified(jb.solve_average(jb.FactoredMDP([[0.9, 0.1], [0.1, 0.9]], rewards)), 0.9)


def test_terminal_states_have_zero_gain():
    mdp = jb.DenseMDP([[[0.5, 0.5]], [[0, 1]]], [-1.0, 5], terminal=[False, True])
    solution = jb.solve_average(mdp)
    assert_certified(solution, 0)
    assert_allclose(solution.bias, [3, 5])


def test_failed_batch_members_do_not_affect_others():
    ups = jnp.array([0.25, 1, 1.5, 0])
    solution = jax.jit(jax.vmap(lambda up: jb.solve_average(build_two_states(up, up))))(ups)
    assert_allclose(solution.gain[:, 0], [0.5, 0.5, np.nan, np.nan])
    assert solution.status.tolist()[2:] == [jb.Status.INVALID_INPUT, jb.Status.NEEDS_GRAPH_ANALYSIS]


def test_concrete_model_inside_jit_gets_graph_analysis():
    mdp = build_two_states(0, 0, (0.0, 1.0))
    assert_allclose(jax.jit(lambda x: x * jb.solve_average(mdp).gain)(2.0), [0, 2], atol=1e-15)


def test_derivatives_against_closed_forms():
    def compute_solution(x):
        solution = jb.solve_average(build_two_states(x[0], x[1], (x[2], 0.0)))
        return jnp.array([solution.gain[1], solution.bias[0]])

    def compute_closed_form(x):
        up, down, reward = x
        return reward * jnp.array([down / (up + down), up / (up + down) ** 2])

    x = jnp.array([0.3, 0.1, 2.0])
    assert_allclose(
        jax.jit(jax.jacrev(compute_solution))(x), jax.jacrev(compute_closed_form)(x), rtol=1e-10
    )
    second = jax.jit(jax.jacfwd(jax.jacfwd(lambda x: compute_solution(x)[0])))(x)
    assert_allclose(second, jax.hessian(compute_closed_form)(x)[0], atol=1e-10)


def test_derivatives_with_several_classes():
    def compute_solution(x):
        solution = jb.solve_average(build_fork(x[0], x[1:]))
        return jnp.array([solution.gain[0], solution.gain[2], solution.bias[0]])

    def compute_closed_form(x):
        probability, first, absorbing, a, b = x
        gain = probability * absorbing + (1 - probability) * (a + b) / 2
        return jnp.array([gain, (a + b) / 2, first - gain + (1 - probability) * (a - b) / 4])

    for x in jnp.array([[0.25, 7, 3, 1, 0], [0.25, 7, 1, 2, 0]]):
        assert_allclose(compute_solution(x), compute_closed_form(x))
        assert_allclose(
            jax.jacrev(compute_solution)(x), jax.jacrev(compute_closed_form)(x), atol=1e-10
        )


def test_traced_multichain_derivative_is_nan():
    gradient = jax.jit(jax.grad(lambda r: jb.solve_average(build_two_states(0, 0, r)).gain[0]))
    assert np.isnan(gradient(jnp.ones(2))).all()


def test_slowly_mixing_queue_takes_few_iterations():
    queue = families.build_queue(2000)
    solution = jb.solve_average(jb.SparseMDP(queue.successors, queue.probabilities, queue.rewards))
    bias = np.asarray(solution.bias)
    rates = (queue.rewards + queue.compute_expected_values(bias)).max(axis=1) - bias
    assert_allclose(rates, solution.gain, atol=1e-9)
    assert solution.iterations < 30


@pytest.mark.parametrize("seed", range(24))
def test_random_models_against_exact_fractions(seed):
    scale = 2.0 ** (seed % 7 * 10 - 30)
    model = reference.generate_model(seed, scale=scale, terminal_probability=seed % 2 / 5)
    exact = reference.compute_optimal_gain(model)
    for dtype in np.float64, np.float32:
        mdp = jb.DenseMDP(model[0].astype(dtype), model[1].astype(dtype), terminal=model[2])
        solution = jb.solve_average(mdp)
        gain, bias = reference.compute_gain_and_bias(model, np.asarray(solution.policy))
        assert solution.gain.dtype == dtype and np.all(gain == exact)
        assert reference.compute_max_error(solution.gain, exact) <= float(solution.error_bound)
        assert reference.compute_max_error(solution.bias, bias) <= 1e4 * np.finfo(dtype).eps * scale


def test_random_models_against_a_linear_program():
    for seed in range(20):
        model = reference.generate_model(seed, size=40, terminal_probability=seed % 2 / 10)
        solution = jb.solve_average(jb.DenseMDP(*model[:2], terminal=model[2]))
        assert_allclose(solution.gain, reference.compute_gain_by_linear_program(model), atol=1e-7)


@pytest.mark.parametrize(
    ("dtype", "coupling"), [(np.float64, 1e-5), (np.float64, 1e-10), (np.float32, 1e-5)]
)
def test_nearly_decomposable_chain(dtype, coupling):
    stay = 1 - coupling
    rows = [
        [stay, coupling, 0, 0],
        [stay, 0, coupling, 0],
        [0, coupling, 0, stay],
        [0, 0, coupling, stay],
    ]
    mdp = jb.DenseMDP(np.array(rows, dtype)[:, None], np.array([0, 0, 1, 1], dtype))
    assert_certified(jb.solve_average(mdp), 0.5)


def test_long_chain_with_a_distant_reward_takes_few_iterations():
    """If moving right succeeds with probability 0.7, the last state has frequency 4/7."""
    size = 2000
    successors = np.clip(np.arange(size)[:, None, None] + np.array([[-1, 1]] * 2), 0, size - 1)
    rewards = np.zeros((size, 2))
    rewards[0, 0], rewards[-1, 1] = 0.1, 1
    for right, gain in ([0.3, 0.7], 4 / 7), ([0, 1], 1):
        rows = np.broadcast_to([[1, 0], right], successors.shape).astype(float)
        solution = jb.solve_average(jb.SparseMDP(successors, rows, rewards))
        assert_certified(solution, gain)
        assert solution.iterations < 100


@pytest.mark.parametrize(("dtype", "penalty"), [(np.float64, -1e20), (np.float32, -1e9)])
def test_avoidable_penalty_does_not_hide_the_best_gain(dtype, penalty):
    # State 0 stays for 1 or alternates with state 1 for a mean of 1.5. State 2 is transient.
    transitions = np.eye(4, dtype=dtype)[[[0, 1], [0, 2], [0, 0], [2, 0]]]
    rewards = np.array([[1, 0], [3, 0], [penalty, penalty], [0, 0]], dtype)
    solution = jb.solve_average(jb.DenseMDP(transitions, rewards))
    assert_certified(solution, 1.5)
    assert solution.error_bound < 1e-3 and solution.policy.tolist() == [1, 0, 0, 1]
