"""A model is an ordinary pytree: results follow its leaves, whatever has changed them."""

import copy
import pickle

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxbellman as jb
from tests.forms import ALL_FORMS, dense, functional, generate_factored_model, ragged, sparse

TRANSITIONS, REWARDS = generate_factored_model(0)
FINITE_REWARDS = np.where(np.isinf(REWARDS), 0, REWARDS)
VALUES = np.linspace(-1, 2, 6)
TERMINAL = np.arange(6) == 5
MASK = np.isfinite(REWARDS)

compute_q_values = jax.jit(lambda mdp: jb.q_values(mdp, VALUES, 0.9))


def compute_expected_q_values(rewards=REWARDS):
    return rewards + 0.9 * TRANSITIONS @ VALUES


def scale_floats(mdp, factor):
    return jax.tree.map(lambda x: x * factor if eqx.is_inexact_array(x) else x, mdp)


@pytest.mark.parametrize("form", ALL_FORMS)
def test_scaled_leaves_are_normalized_or_refused(form):
    mdp = form(TRANSITIONS, REWARDS)
    nearly_equal, invalid = scale_floats(mdp, 1 - 5e-5), scale_floats(mdp, 0.9)
    expected = compute_expected_q_values(REWARDS * (1 - 5e-5))
    assert_allclose(jb.q_values(nearly_equal, VALUES, 0.9), expected, rtol=1e-13)
    assert_allclose(compute_q_values(nearly_equal), expected, rtol=1e-13)
    with pytest.raises(jb.ModelError, match="sum to 0.9"):
        jb.solve(invalid, 0.9)
    assert np.isnan(compute_q_values(invalid)).all()


@pytest.mark.parametrize("form", ALL_FORMS)
def test_invalid_traced_input_stays_invalid_after_flattening(form):
    build = jax.jit(form)
    for arguments in (TRANSITIONS * 0.9, REWARDS), (TRANSITIONS, REWARDS * np.nan):
        with pytest.raises(jb.ModelError):
            build(*arguments).validate()


@pytest.mark.parametrize("form", [sparse, ragged])
@pytest.mark.parametrize("corrupt", [lambda x: x + 1000, lambda x: -x - 1])
def test_corrupt_indices_are_invalid_and_corrupt_hints_are_clipped(form, corrupt):
    mdp = form(TRANSITIONS, REWARDS)
    bad_successors = eqx.tree_at(lambda m: m.successors, mdp, replace_fn=corrupt)
    assert np.isnan(compute_q_values(bad_successors)).all()
    with pytest.raises(jb.ModelError, match="integer from 0 to 5"):
        bad_successors.validate()
    bad_hints = eqx.tree_at(lambda m: m.graph, mdp, jax.tree.map(corrupt, mdp.graph))
    validated = jax.jit(jb.MDP.validate)(bad_hints)
    assert validated.is_valid
    for indices in validated.graph.order, validated.graph.aggregation.indices:
        assert 0 <= indices.min() <= indices.max() < 6


def test_unsorted_pairs_are_invalid():
    mdp = eqx.tree_at(lambda m: m.actions, ragged(TRANSITIONS, REWARDS), replace_fn=jnp.flip)
    assert np.isnan(compute_q_values(mdp)).all()


@pytest.mark.parametrize("sign", [0.0, np.nan])
def test_a_flag_without_a_sign_is_invalid(sign):
    mdp = eqx.tree_at(lambda m: m.terminal_sign, dense(TRANSITIONS, REWARDS), jnp.full(6, sign))
    assert np.isnan(compute_q_values(mdp)).all()
    with pytest.raises(jb.ModelError, match=r"terminal_sign\[0\]"):
        mdp.validate()


def test_adamw_updates_a_model_with_terminal_states_and_a_mask():
    def compute_loss(mdp):
        return jb.solve(mdp, 0.9).values.sum()

    def compute_loss_of_arrays(transitions, rewards):
        return compute_loss(jb.DenseMDP(transitions, rewards, mask=MASK, terminal=TERMINAL))

    transitions = 0.5 * TRANSITIONS + 0.5 / 6
    mdp = jb.DenseMDP(transitions, FINITE_REWARDS, mask=MASK, terminal=TERMINAL)
    differentiate = jax.jit(jax.value_and_grad(compute_loss))
    differentiate_arrays = jax.jit(jax.value_and_grad(compute_loss_of_arrays, (0, 1)))
    optimizer = optax.adamw(1e-5, weight_decay=0.1)
    initial_loss, gradient = differentiate(mdp)
    with jax.numpy_dtype_promotion("standard"):  # Optax raises a float to an integer power.
        updates, _ = optimizer.update(gradient, optimizer.init(mdp), mdp)
    updated = optax.apply_updates(mdp, updates)

    loss, gradient = differentiate(updated)
    expected = differentiate_arrays(updated.transitions, updated.rewards)
    assert loss < initial_loss
    actual = loss, (gradient.transitions, gradient.rewards)
    chex.assert_trees_all_close(actual, expected, rtol=1e-10, atol=1e-10)
    assert_array_equal(updated.terminal, TERMINAL)


@pytest.mark.parametrize(("rewards", "terminal_value"), [(np.arange(6.0), 6), (FINITE_REWARDS, 0)])
def test_edited_rewards_count_at_terminal_states_only_if_they_were_per_state(
    rewards, terminal_value
):
    mdp = jb.DenseMDP(TRANSITIONS, rewards, terminal=TERMINAL)
    expected = compute_expected_q_values(rewards.reshape(6, -1) + 1)
    expected[5] = terminal_value
    edited = eqx.tree_at(lambda m: m.rewards, mdp, mdp.rewards + 1)
    assert_allclose(compute_q_values(edited), expected)
    assert_allclose(jb.q_values(mdp.replace(rewards=mdp.rewards + 1), VALUES, 0.9), expected)


@pytest.mark.parametrize("form", ALL_FORMS)
def test_replace_returns_a_checked_copy(form):
    def replace_rewards(rewards):
        if form is functional:
            return mdp.replace(params=(TRANSITIONS, rewards))
        return mdp.replace(rewards=rewards)

    mdp = form(TRANSITIONS, REWARDS)
    expected = compute_expected_q_values(2 * REWARDS)
    assert_allclose(jb.q_values(replace_rewards(2 * REWARDS), VALUES, 0.9), expected)
    assert_allclose(compute_q_values(jax.jit(replace_rewards)(2 * REWARDS)), expected)
    assert_allclose(mdp.rewards, REWARDS)
    with pytest.raises(jb.ModelError, match="is nan"):
        replace_rewards(REWARDS * np.nan)
    with pytest.raises(jb.ModelError, match="Unknown argument 'discount'"):
        mdp.replace(discount=0.9)


@pytest.mark.parametrize("form", [dense, sparse, ragged])
def test_replace_changes_flags_and_terminal_values(form):
    mask = MASK & (np.arange(3) > 0)
    mdp = form(TRANSITIONS, REWARDS).replace(mask=mask, terminal=TERMINAL)
    mdp = mdp.with_terminal_values(np.full(6, 7.0))
    expected = np.where(mask, compute_expected_q_values(), -np.inf)
    expected[5] = 7
    assert_allclose(compute_q_values(mdp), expected)
    assert_array_equal(mdp.table().terminal_values, 7 * TERMINAL)
    assert_array_equal(jb.greedy_policy(mdp, VALUES, 0.9), expected.argmax(1))
    with pytest.raises(jb.ModelError, match="enables state 5.*Pass rewards"):
        mdp.replace(terminal=None)


@pytest.mark.parametrize("form", ALL_FORMS)
def test_negation_keeps_unavailable_actions(form):
    negated = form(TRANSITIONS, REWARDS).negate_rewards()
    expected = compute_expected_q_values(np.where(MASK, -REWARDS, -np.inf))
    assert_allclose(jb.q_values(negated, VALUES, 0.9), expected)
    assert_allclose(compute_q_values(negated), expected)


def test_negation_includes_terminal_values():
    mdp = jb.DenseMDP(TRANSITIONS, np.arange(6.0), terminal=TERMINAL).negate_rewards()
    assert_array_equal(compute_q_values(mdp)[5], -5)


@pytest.mark.parametrize("form", ALL_FORMS)
def test_attributes_of_a_stack(form):
    members = form(TRANSITIONS, REWARDS), form(TRANSITIONS, 2 * REWARDS)
    stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *members)
    assert (stack.num_states, stack.num_actions, stack.dtype) == (6, 3, np.float64)
    assert_allclose(stack.rewards, [REWARDS, 2 * REWARDS])
    assert_array_equal(stack.mask, [MASK, MASK])
    assert_array_equal(stack.terminal, np.zeros((2, 6), bool), strict=True)


@pytest.mark.parametrize("form", ALL_FORMS)
@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda mdp: pickle.loads(pickle.dumps(mdp))]
)
def test_a_model_can_be_copied_and_pickled(form, duplicate):
    mdp = form(TRANSITIONS, REWARDS).with_labels("abcdef", "xyz")
    for original in mdp, jax.tree.map(jnp.copy, mdp):
        result = duplicate(original)
        assert result.labels == mdp.labels
        assert_allclose(jb.q_values(result, VALUES, 0.9), compute_expected_q_values())


@pytest.mark.parametrize("form", ALL_FORMS)
def test_a_model_shares_no_memory_with_its_arguments(form):
    transitions, rewards = TRANSITIONS.copy(), REWARDS.copy()
    mdp = form(transitions, rewards)
    transitions[:], rewards[:] = 0, 0
    assert_allclose(compute_q_values(mdp), compute_expected_q_values())


def test_a_model_is_immutable():
    with pytest.raises(AttributeError, match="replace"):
        dense(TRANSITIONS, REWARDS).transitions = TRANSITIONS


def test_a_closed_over_model_is_not_validated_again():
    mdp = dense(TRANSITIONS, REWARDS)
    assert not jax.make_jaxpr(lambda: mdp.validate().rounding)().eqns


def test_validating_a_dense_argument_does_not_copy_its_table():
    mdp = jb.DenseMDP(np.full((256, 4, 256), 1 / 256, np.float32), np.zeros(256, np.float32))
    program = jax.jit(lambda mdp, values: jb.q_values(mdp, values, 0.9))
    memory = program.lower(mdp, np.zeros(256, np.float32)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < mdp.transitions.nbytes / 10
