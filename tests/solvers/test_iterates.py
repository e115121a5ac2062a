"""`record_iterations`, against the textbook algorithms written in NumPy."""

import chex
import jax
import numpy as np
import pytest

import jaxbellman as jb
from tests.references import as_fractions, compute_exact_values

RNG = np.random.default_rng(0)
TRANSITIONS, REWARDS = RNG.dirichlet(np.full(4, 0.3), (4, 3)), RNG.random((4, 3))
STATES, DISCOUNT = np.arange(4), 0.99


def compute_reference_iterates(sweep_count, count):
    """Modified policy iteration. 1 sweep is value iteration, and None is policy iteration."""
    values, policies = [np.zeros(4)], []
    for _ in range(count + 1):
        policies.append(np.argmax(REWARDS + DISCOUNT * TRANSITIONS @ values[-1], axis=1))
        matrix, rewards = TRANSITIONS[STATES, policies[-1]], REWARDS[STATES, policies[-1]]
        current = (
            values[-1] if sweep_count else np.linalg.solve(np.eye(4) - DISCOUNT * matrix, rewards)
        )
        for _ in range(sweep_count or 0):
            current = rewards + DISCOUNT * matrix @ current
        values.append(current)
    return np.array(values[:-1]), np.array(policies)


OPTIMAL_VALUES = compute_exact_values(TRANSITIONS, REWARDS, DISCOUNT)


@pytest.mark.parametrize(
    ("method", "sweep_count"),
    [("value_iteration", 1), ("modified_policy_iteration", 20), ("policy_iteration", None)],
)
def test_iterates_policies_and_bounds_are_the_textbooks(method, sweep_count):
    record = jb.record_iterations(jb.DenseMDP(TRANSITIONS, REWARDS), DISCOUNT, method, 5)
    values, policies = compute_reference_iterates(sweep_count, 5)
    np.testing.assert_allclose(record.values, values, atol=1e-10)
    np.testing.assert_array_equal(record.policies, policies)
    backups = (REWARDS + DISCOUNT * np.einsum("sat,kt->ksa", TRANSITIONS, values)).max(axis=-1)
    residuals = np.abs(backups - values).max(axis=1)
    np.testing.assert_allclose(record.error_bounds, residuals / (1 - DISCOUNT), atol=1e-9)
    errors = np.abs(as_fractions(np.asarray(record.values)) - OPTIMAL_VALUES).max(axis=1)
    assert (errors <= as_fractions(np.asarray(record.error_bounds))).all()


def test_bound_covers_an_iterate_frozen_by_rounding():
    """In float32, value iteration stops short of 1000 with a residual of exactly 0."""
    mdp = jb.DenseMDP(np.ones((1, 1, 1), np.float32), np.ones((1, 1), np.float32))
    record = jb.record_iterations(mdp, 0.999, "value_iteration", 1, initial_values=[999.99])
    chex.assert_trees_all_equal(record.values[0], record.values[1])
    assert 1000 - float(record.values[1, 0]) <= record.error_bounds[1] < 0.1


def test_traces_with_the_expected_shapes_under_vmap():
    def record(discount):
        return jb.record_iterations(
            jb.DenseMDP(TRANSITIONS, REWARDS), discount, "value_iteration", 2
        )

    shapes = jax.eval_shape(jax.vmap(record), np.array([0.5, 0.9]))
    chex.assert_shape([shapes.values, shapes.policies], (2, 3, 4))


def test_policy_iteration_raises_on_an_improper_policy():
    """At discount 1, the greedy action for V = 0 stays for -1 rather than exit for -5."""
    transitions = [[[1.0, 0.0], [0.0, 1.0]], [[0.0, 1.0], [0.0, 1.0]]]
    mdp = jb.DenseMDP(transitions, [[-1.0, -5.0], [0.0, 0.0]], terminal=[False, True])
    with pytest.raises(jb.ConvergenceError, match="initial_values"):
        jb.record_iterations(mdp, 1.0, "policy_iteration", 2)
    record = jb.record_iterations(mdp, 1.0, "policy_iteration", 2, initial_values=[-9.0, 0.0])
    np.testing.assert_allclose(record.values[:, 0], [-9, -5, -5])
    np.testing.assert_allclose(record.error_bounds, [4, 0, 0], atol=1e-9)


@pytest.mark.parametrize(
    ("method", "count", "message"),
    [("newton", 1, "Unknown method 'newton'"), ("value_iteration", -1, "count is -1")],
)
def test_invalid_arguments_raise(method, count, message):
    with pytest.raises(jb.ModelError, match=message):
        jb.record_iterations(jb.DenseMDP(TRANSITIONS, REWARDS), DISCOUNT, method, count)
