"""Discounted problems with known answers, on every form and by every method."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbellman as jb
from tests.forms import FORMS, dense, generate_dense_model
from tests.references import compute_exact_values, compute_optimal_values

METHODS = [None, "value_iteration", "policy_iteration", "modified_policy_iteration"]


def pad_model(transitions, rewards):
    """A small model with idle states and unavailable actions added, so that all share a shape."""
    transitions, rewards = np.asarray(transitions, float), np.asarray(rewards, float)
    size, actions = rewards.shape
    full, expected_rewards = np.repeat(np.eye(6)[:, None], 3, axis=1), np.full((6, 3), -np.inf)
    full[:size, :actions], expected_rewards[size:, 0] = (
        np.pad(transitions, ((0, 0), (0, 0), (0, 6 - size))),
        0,
    )
    expected_rewards[:size, :actions] = rewards
    return full, expected_rewards


PUTERMAN = pad_model([[[0.5, 0.5], [0, 1]], [[0, 1], [0, 1]]], [[5, 10], [-1, -np.inf]])
FOREST = pad_model(
    [[[0.1, 0.9, 0], [1, 0, 0]], [[0.1, 0, 0.9], [1, 0, 0]], [[0.1, 0, 0.9], [1, 0, 0]]],
    [[0, 0], [0, 1], [4, 2]],
)
SPLITS = [[0.1, 0.9, 0], [0.3, 0.7, 0], [1 / 3, 2 / 3, 0]]
TIES = pad_model([[[1, 0, 0]] * 3, [[0, 1, 0]] * 3, SPLITS], [[1] * 3, [1] * 3, [0] * 3])
RANDOM = generate_dense_model(0)
CASES = [
    (PUTERMAN, 0.95, [-60 / 7, -20], [0, 0]),
    (PUTERMAN, 0.9, [1, -10], [1, 0]),
    (FOREST, 0.9, [26.244, 29.484, 33.484], [0, 0, 0]),
    (TIES, 0.99, [100, 100, 99], [0, 0, 0]),
    ((RANDOM[0], np.ones((6, 3))), 0.9, [10] * 6, [0] * 6),
    ((RANDOM[0], np.zeros((6, 3))), 0.9, [0] * 6, [0] * 6),
    (RANDOM, 0.0, RANDOM[1].max(1), RANDOM[1].argmax(1)),
]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("form", FORMS)
def test_values_and_policy_match_known_answers(form, method):
    for model, discount, values, policy in CASES:
        solution = jb.solve(form(*model), discount, method=method)
        assert solution.converged
        np.testing.assert_allclose(solution.values[: len(values)], values, rtol=0, atol=1e-9)
        np.testing.assert_array_equal(solution.policy[: len(policy)], policy)


@pytest.mark.parametrize("form", FORMS)
def test_a_discount_for_each_state(form):
    discounts = np.array([0.0, 0.5, 0.9, 0.99, 0.999, 0.3])
    solution = jb.solve(form(*RANDOM), discounts)
    np.testing.assert_allclose(
        solution.values, compute_optimal_values(*RANDOM, discounts), atol=1e-9
    )


@pytest.mark.parametrize("form", FORMS)
def test_evaluate_matches_a_linear_solve(form):
    transitions, rewards = RANDOM
    probabilities = np.isfinite(rewards) * np.arange(1.0, 4)
    probabilities /= probabilities.sum(1, keepdims=True)
    actions = np.array([0, 1, 2, 0, 1, 2])
    for policy, weights in ((actions, np.eye(3)[actions]), (probabilities, probabilities)):
        chain = np.einsum("sa,sat->st", weights, transitions)
        expected_rewards = (weights * np.nan_to_num(rewards, neginf=0)).sum(1)
        expected = np.linalg.solve(np.eye(6) - 0.9 * chain, expected_rewards)
        mdp = form(*RANDOM)
        np.testing.assert_allclose(jb.evaluate(mdp, policy, 0.9).values, expected, atol=1e-12)
        np.testing.assert_allclose(jb.bellman_expectation(mdp, policy, expected, 0.9), expected)


@pytest.mark.parametrize("form", FORMS)
def test_operators_match_their_formulas(form):
    (transitions, rewards), values = RANDOM, np.arange(6.0)
    q, mdp = rewards + 0.9 * transitions @ values, form(*RANDOM)
    np.testing.assert_allclose(jb.q_values(mdp, values, 0.9), q)
    np.testing.assert_allclose(jb.bellman_optimality(mdp, values, 0.9), q.max(1))
    np.testing.assert_array_equal(jb.greedy_policy(mdp, values, 0.9), q.argmax(1))


def test_sutton_and_barto_grid_matches_the_book():
    cells = np.indices((5, 5)).reshape(2, -1).T
    moved = cells[:, None] + np.array([(-1, 0), (1, 0), (0, -1), (0, 1)])
    inside = ((moved >= 0) & (moved < 5)).all(-1)
    successors, rewards = np.where(inside, moved @ [5, 1], np.arange(25)[:, None]), inside - 1.0
    successors[[1, 3]], rewards[[1, 3]] = [[21], [13]], [[10], [5]]
    mdp = jb.SparseMDP(successors[..., None], np.ones((25, 4, 1)), rewards)
    uniform = jb.evaluate(mdp, np.full((25, 4), 0.25), 0.9).values
    np.testing.assert_allclose(uniform[:5], [3.3, 8.8, 4.4, 5.3, 1.5], atol=0.05)
    optimal = jb.solve(mdp, 0.9).values
    np.testing.assert_allclose(optimal[:5], [22.0, 24.4, 22.0, 19.4, 17.5], atol=0.05)


def test_ties_go_to_the_lowest_action_in_float32():
    solution = jb.solve(dense(*(array.astype(np.float32) for array in TIES)), 0.99)
    assert solution.values.dtype == np.float32
    assert abs(solution.values[2] - 99) <= solution.error_bound < 0.1
    assert solution.policy[2] == 0


def test_float32_does_not_freeze_short_of_the_answer():
    mdp = jb.DenseMDP(np.ones((1, 1, 1), np.float32), np.ones(1, np.float32))
    solution = jb.solve(mdp, 0.999)
    assert abs(float(solution.values[0]) - 1000) <= solution.error_bound <= 1


@pytest.mark.parametrize("method", METHODS[:2])
def test_iteration_limit_fails_with_a_true_bound(method):
    mdp = dense(*FOREST)
    with pytest.raises(jb.ConvergenceError, match="Raise max_iterations"):
        jb.solve(mdp, 0.9, max_iterations=1, method=method)
    last = jb.solve(mdp, 0.9, max_iterations=1, method=method, strict=False)
    assert not last.converged and last.status == jb.Status.ITERATION_LIMIT
    assert (
        np.abs(last.values - compute_exact_values(*FOREST, 0.9).astype(float)).max()
        <= last.error_bound
    )


def test_a_tolerance_below_rounding_fails():
    with pytest.raises(jb.ConvergenceError, match="raise tol"):
        jb.solve(dense(*RANDOM), 0.99, tol=1e-20)


def test_a_warm_start_at_the_answer_takes_one_backup():
    mdp, values = jb.problems.grid_world(), jb.solve(jb.problems.grid_world(), 0.99).values
    assert jb.solve(mdp, 0.99, initial_values=values, tol=1e-9).iterations == 1


@pytest.mark.parametrize("form", FORMS[:2])
def test_failed_member_does_not_affect_the_others(form):
    def compute_first_value(discount, scale):
        solution = jb.solve(form(scale * RANDOM[0], RANDOM[1]), discount)
        return solution.values[0], solution.status

    batch = jnp.array([0.9, 1.01, 0.9, 0.5]), jnp.array([1.0, 1.0, 2.0, 1.0])
    (values, status), gradients = jax.jit(
        jax.vmap(jax.value_and_grad(compute_first_value, has_aux=True))
    )(*batch)
    np.testing.assert_array_equal(status, [0, jb.Status.INVALID_INPUT, jb.Status.INVALID_INPUT, 0])
    np.testing.assert_array_equal(np.isnan([values, gradients]), [[False, True, True, False]] * 2)
    expected = [compute_optimal_values(*RANDOM, discount)[0] for discount in (0.9, 0.5)]
    np.testing.assert_allclose(values[::3], expected)


def test_new_numbers_compile_nothing(caplog):
    def solve(seed):
        options = {"temperature": 0.1 * seed, "tol": 1e-6 * seed, "max_iterations": 100 + seed}
        return [
            jb.solve(form(*generate_dense_model(seed)), 1 / (1 + seed), **options)
            for form in FORMS[:2]
        ]

    solve(1)
    with jax.log_compiles():
        assert all(solution.converged for solution in solve(2))
    assert not [record for record in caplog.records if "ompil" in record.getMessage()]


def test_a_solve_never_calls_the_host():
    exported = jax.export.export(jax.jit(lambda d: jb.solve(dense(*FOREST), d).values))(0.9)
    assert "callback" not in exported.mlir_module()
