from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy.special import logsumexp

import jaxbellman as jb
from tests.forms import FORMS, dense, generate_dense_model, sparse

HORIZON = 5


def build_inventory():
    """Puterman's stock of 0 to 3."""
    transitions, rewards = np.zeros((4, 4, 4)), np.full((4, 4), -np.inf)
    for stock in range(4):
        for order in range(4 - stock):
            stock_after_order = stock + order
            rewards[stock, order] = -(4 + 2 * order) * (order > 0) - stock_after_order
            for demand, probability in enumerate((0.25, 0.5, 0.25)):
                transitions[stock, order, max(stock_after_order - demand, 0)] += probability
                rewards[stock, order] += probability * 8 * min(stock_after_order, demand)
    return transitions, rewards


def compute_reference(periods, discount, terminal_values, temperature=0):
    values = [terminal_values]
    for transitions, rewards in reversed(periods):
        q = rewards + np.reshape(discount, (-1, 1)) * (transitions @ values[0])
        values.insert(0, temperature * logsumexp(q / temperature, 1) if temperature else q.max(1))
    return np.array(values)


@pytest.mark.parametrize("form", FORMS)
def test_puterman_inventory_matches_published_values(form):
    solution = jb.solve_finite(form(*build_inventory()), 3)
    assert solution.converged and solution.values.shape == (4, 4)
    error = np.abs(solution.values[0] - np.array([67, 129, 194, 227]) / 16).max()
    assert error <= solution.error_bound < 1e-11
    assert solution.policy.tolist() == [[3, 0, 0, 0], [2, 0, 0, 0], [0, 0, 0, 0]]


def test_a_long_horizon_reaches_the_aiyagari_values():
    values = jb.solve_finite(jb.problems.aiyagari(), 600, 0.96).values
    np.testing.assert_allclose(values[0, :2], [-29.50513151, -17.34495236], atol=1e-7)


def test_labels_select_values_and_actions_by_period():
    solution = jb.solve_finite(jb.problems.red_blue(), 4, 0.99)
    assert solution.value_of("start") == pytest.approx(0.915962256, abs=1e-12)
    assert solution.value_of("start", 1) == 0 and solution.value_of("bbb", 3) == -1
    assert solution.action_of("b", 1) == "red"
    with pytest.raises(jb.ModelError, match="period is 4"):
        solution.action_of("b", 4)


@pytest.mark.parametrize("temperature", [0.0, 0.3, 1e6])
def test_soft_with_terminal_values_and_a_discount_per_state(temperature):
    model, terminal_values, discount = (
        generate_dense_model(1),
        np.arange(6.0),
        np.linspace(0.5, 1, 6),
    )
    options = {"terminal_values": terminal_values, "temperature": temperature}
    solution = jb.solve_finite(sparse(*model), HORIZON, discount, **options)
    expected = compute_reference([model] * HORIZON, discount, terminal_values, temperature)
    np.testing.assert_allclose(solution.values, expected, rtol=1e-13, atol=1e-13)


def build_seasonal_model(transitions, rewards, period):
    return dense(jnp.asarray(transitions)[period], jnp.asarray(rewards)[period])


@pytest.mark.parametrize("given", ["stacked", "partial", "list", "function"])
def test_time_varying_models_match_reference(given):
    periods = [generate_dense_model(seed) for seed in range(HORIZON)]
    stacked = [np.stack(part) for part in zip(*periods, strict=True)]
    models = {
        "stacked": lambda: jax.vmap(dense)(*stacked),
        "partial": lambda: Partial(build_seasonal_model, *stacked),
        "list": lambda: [(dense, sparse)[t % 2](*model) for t, model in enumerate(periods)],
        "function": lambda: lambda period: dense(*periods[period]),
    }[given]()
    solution = jb.solve_finite(models, HORIZON, 0.9)
    np.testing.assert_allclose(
        solution.values, compute_reference(periods, 0.9, np.zeros(6)), atol=1e-13
    )


def test_zero_horizon_returns_terminal_values():
    mdp = dense(*generate_dense_model(0))
    for given in (mdp, lambda period: mdp):
        solution = jb.solve_finite(given, 0, terminal_values=range(6))
        assert solution.values.tolist() == [[0, 1, 2, 3, 4, 5]] and solution.policy.shape == (0, 6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_bound_holds_against_exact_fractions(dtype):
    exact = np.vectorize(lambda x: Fraction(float(x)), otypes=[object])
    for seed, discount in enumerate([0.0, 0.3, 0.9, 0.99999, 1.0, 1.0]):
        transitions, rewards = generate_dense_model(seed)
        rewards = (np.nan_to_num(rewards, neginf=-9) + 50 * (seed % 2)) * 10.0 ** (4 * seed - 12)
        transitions, rewards = transitions.astype(dtype), rewards.astype(dtype)
        solution = jb.solve_finite(dense(transitions, rewards), 12, discount)
        rows = exact(transitions) / exact(transitions).sum(-1, keepdims=True)
        expected = compute_reference(
            [(rows, exact(rewards))] * 12, Fraction(discount), exact(np.zeros(6))
        )
        assert solution.values.dtype == dtype
        assert np.abs(exact(solution.values) - expected).max() <= float(solution.error_bound)


def test_float32_converges_over_two_thousand_periods_on_dense_rows():
    random = np.random.default_rng(0)
    model = random.dirichlet(np.ones(50), (50, 2)), random.random((50, 2))
    solution = jb.solve_finite(dense(*(part.astype(np.float32) for part in model)), 2000)
    error = np.abs(
        np.asarray(solution.values) - compute_reference([model] * 2000, 1, np.zeros(50))
    ).max()
    assert error <= float(solution.error_bound)


def test_derivatives_of_a_geometric_sum():
    def compute_value(point):
        mdp = jb.DenseMDP(np.ones((1, 1, 1)), point[:1])
        return jb.solve_finite(mdp, 3, point[1], terminal_values=point[2:]).values[0, 0]

    def compute_closed_form(point):
        reward, discount, terminal_values = point
        return reward * (1 + discount + discount**2) + discount**3 * terminal_values

    point = jnp.array([2.0, 0.9, 5.0])
    for derivative in (jax.grad, jax.hessian):
        np.testing.assert_allclose(
            *(jax.jit(derivative(f))(point) for f in (compute_value, compute_closed_form))
        )


@pytest.mark.parametrize("form", FORMS)
def test_soft_gradients_match_differences(form):
    (transitions, rewards), (other, _) = generate_dense_model(2), generate_dense_model(3)

    def build_arrays(x):
        return transitions + x * (other - transitions), rewards + x * np.arange(3.0)[None]

    def compute_value(x):
        return jb.solve_finite(form(*build_arrays(x)), HORIZON, 0.9, temperature=x).values.sum()

    sums = [
        compute_reference([build_arrays(x)] * HORIZON, 0.9, np.zeros(6), x).sum()
        for x in (0.4999, 0.5001)
    ]
    assert jax.jit(jax.grad(compute_value))(0.5) == pytest.approx(np.diff(sums)[0] / 2e-4, rel=1e-6)


def test_the_derivative_follows_the_policy_at_a_tie():
    def compute_value(rewards):
        return jb.solve_finite(jb.DenseMDP(np.ones((1, 2, 1)), rewards), 3).values[0, 0]

    assert jax.jit(jax.grad(compute_value))(jnp.ones((1, 2))).tolist() == [[3, 0]]


def test_failed_batch_member_does_not_affect_others():
    def solve(scale, discount):
        return jb.solve_finite(jb.DenseMDP(np.ones((1, 1, 1)), scale[None]), 3, discount)

    discounts = jnp.array([0.5, 1.01, jnp.nan])
    batch = jax.jit(jax.vmap(solve, (None, 0)))
    solutions = batch(jnp.float64(1), discounts)
    assert solutions.status.tolist() == [0, jb.Status.INVALID_INPUT, jb.Status.INVALID_INPUT]
    assert np.isnan(solutions.values[1:]).all() and (solutions.policy[1:] == -1).all()
    derivatives = jax.jit(jax.jacrev(lambda scale: batch(scale, discounts).values[:, 0, 0]))(1.0)
    np.testing.assert_allclose(derivatives, [1.75, np.nan, np.nan])


def test_eager_failures_raise():
    transitions, rewards = generate_dense_model(0)
    with pytest.raises(jb.ModelError, match="overflow"):
        jb.solve_finite(dense(transitions, np.full((6, 3), 1e308)), 12)
    with pytest.raises(jb.ConvergenceError, match="Rounding in float64"):
        jb.solve_finite(dense(transitions, rewards), 12, tol=1e-20)
    solution = jb.solve_finite(dense(transitions, rewards), 12, tol=1e-20, strict=False)
    assert not solution.converged and np.isfinite(solution.values).all()


def test_invalid_input_is_refused():
    mdp = dense(*generate_dense_model(0))
    for arguments, message in [
        ((mdp, -1), "horizon is -1"),
        ((mdp, 2.5), "horizon is 2.5"),
        ((mdp, 2, 1.01), "discount is 1.01"),
        (([mdp] * 3, 2), "3 models for 2 periods"),
        (([mdp, dense(*build_inventory())], 2), "period 1 has DenseMDP.4 states"),
        (([mdp, None], 2), "In period 1: Expected a model"),
        ((np.zeros(3), 2), "Expected a model"),
        ((mdp, 2**31 - 2), "GB"),
    ]:
        with pytest.raises(jb.ModelError, match=message):
            jb.solve_finite(*arguments)
    with pytest.raises(jb.ModelError, match="terminal_values at state 0 is nan"):
        jb.solve_finite(mdp, 2, terminal_values=np.full(6, np.nan))


def test_new_numbers_and_new_builders_compile_nothing(caplog):
    def solve_all(seed):
        mdp, table = dense(*generate_dense_model(seed)), np.full(HORIZON, float(seed))
        jb.solve_finite(mdp, 12, 1 / seed)
        jb.solve_finite(lambda period: mdp, HORIZON, 1 / seed)
        builder = Partial(lambda period: build_one_state(jnp.asarray(table)[period]))
        assert jb.solve_finite(builder, HORIZON).values[0, 0] == HORIZON * seed

    solve_all(1)
    with jax.log_compiles():
        solve_all(2)
    assert not [record for record in caplog.records if "Compiling" in record.message]


def build_one_state(reward):
    return jb.DenseMDP(np.ones((1, 1, 1)), jnp.reshape(reward, (1, 1)))


def test_partial_builder_reads_current_values():
    prices = {"unit": 1.0}
    builder = Partial(lambda period: build_one_state(prices["unit"] * (1 + period)))
    assert jb.solve_finite(builder, 2).values[0, 0] == 3
    prices["unit"] = 2.0
    assert jb.solve_finite(builder, 2).values[0, 0] == 6


def test_traced_period_has_the_precision_of_a_python_integer():
    solution = jb.solve_finite(Partial(lambda period: build_one_state(period / 30)), 60)
    assert abs(solution.values[0, 0] - 59) <= solution.error_bound < 1e-11


def test_invalid_period_of_a_partial_is_named():
    builder = Partial(lambda period: build_one_state(jnp.sqrt(1.0 - period)))
    with pytest.raises(jb.ModelError, match="In period 2.*nan"):
        jb.solve_finite(builder, 3)


def test_bound_holds_for_near_ties_in_a_factored_model():
    rewards = np.ones((200, 1, 200))
    rewards[..., 199] += 3 * 2.0**-52
    solution = jb.solve_finite(jb.FactoredMDP(np.ones((1, 1)), rewards), 1)
    assert np.abs(solution.values[0] - rewards.max()).max() <= solution.error_bound


def test_bound_allows_for_a_discount_that_jit_rounds():
    with jax.enable_x64(False):
        mdp = jb.DenseMDP(np.full((2, 1, 2), 0.5), np.ones((2, 1)))
        solution = jb.solve_finite(mdp, 3000, [0.999, 0.999], strict=False)
    exact = (1 - 0.999**3000) / 0.001
    assert np.abs(np.asarray(solution.values[0], float) - exact).max() <= float(
        solution.error_bound
    )


def test_huge_terminal_value_at_an_unreachable_state_spoils_no_other_state():
    transitions, rewards = generate_dense_model(0)
    transitions[..., 0] += transitions[..., 5]
    transitions[..., 5], terminal_values = 0, np.array([0, 0, 0, 0, 0, -1e9])
    transitions[5] = np.eye(6)[5]
    expected = compute_reference([(transitions, rewards)] * HORIZON, 1, terminal_values)
    q = rewards + np.einsum("sat,ht->hsa", transitions, expected[1:])
    mdp = dense(transitions.astype(np.float32), rewards.astype(np.float32))
    solution = jb.solve_finite(mdp, HORIZON, terminal_values=terminal_values)
    np.testing.assert_allclose(solution.values[:, :5], expected[:, :5], atol=1e-5)
    np.testing.assert_array_equal(solution.policy[:, :5], q.argmax(-1)[:, :5])
    flags = jb.optimal_actions(mdp, solution, 1.0)
    np.testing.assert_array_equal(flags[:, :5], (q == q.max(-1, keepdims=True))[:, :5])


def test_zero_values_converge():
    regularized = jb.DenseMDP(np.ones((1, 2, 1)), np.log([[0.25, 0.75]]))
    solution = jb.solve_finite(regularized, 3, temperature=1.0)
    assert np.abs(solution.values).max() <= solution.error_bound < 1e-12
    np.testing.assert_allclose(solution.probabilities, np.tile([0.25, 0.75], (3, 1, 1)))
    fair_bet = jb.from_outcomes([(0, "bet", 0, 0.5, 1), (0, "bet", 0, 0.5, -1)])
    assert not jb.solve_finite(fair_bet, 3).values.any()


def test_softmax_policy_is_padded_where_a_period_has_fewer_actions():
    models = [build_one_state(0.0), jb.DenseMDP(np.ones((1, 2, 1)), np.zeros((1, 2)))]
    solution = jb.solve_finite(models, 2, temperature=1.0)
    np.testing.assert_allclose(solution.probabilities, [[[1, 0]], [[0.5, 0.5]]])


def test_stacked_periods_must_share_their_state_labels():
    mazes = jb.problems.grid_world([".#G", "..."]), jb.problems.grid_world(["..G", "#.."])
    with pytest.raises(jb.ModelError, match="differ in their state labels"):
        jb.solve_finite(jax.tree.map(lambda *leaves: jnp.stack(leaves), *mazes), 2)
