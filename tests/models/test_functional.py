"""A functional model belongs to what its step function computed when the model was built."""

import gc
import pickle
import weakref

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxbellman as jb


class Shop:
    def __init__(self, price):
        self.price = price

    def step(self, params, state, action, event):
        return state, 1.0, jnp.sum(self.price)

    def build_model(self, tabulate=False):
        return jb.FunctionalMDP(self.step, (1,), 1, 1, tabulate=tabulate)


def get_reward(mdp):
    return jb.bellman_optimality(mdp, [0], 0.5)[0]


@pytest.mark.parametrize("tabulate", [False, True])
def test_a_new_model_reads_the_current_attributes(tabulate):
    shop = Shop(1.0)
    models = [shop.build_model(tabulate)]
    shop.price = 2.0
    models.append(shop.build_model(tabulate))
    shop.price = np.array([1.0, 2.0])
    models.append(shop.build_model(tabulate))
    shop.price += 1
    models.append(shop.build_model(tabulate))
    assert_allclose(list(map(get_reward, models)), [1, 2, 3, 5])


def test_new_functions_with_one_program_share_compiled_code():
    chex.clear_trace_counter()
    compute = jax.jit(chex.assert_max_traces(get_reward, n=1))
    for price in 1.0, 2.0:
        assert compute(Shop(np.full(2, price)).build_model()) == 2 * price


def test_compiled_code_keeps_no_data_of_the_step_function():
    shop = Shop(np.ones(3))
    reference = weakref.ref(shop)
    assert get_reward(shop.build_model()) == 3
    del shop
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("tabulate", [False, True])
def test_a_closed_over_tracer_is_differentiated(tabulate):
    assert jax.jit(jax.grad(lambda x: get_reward(Shop(x**2).build_model(tabulate))))(3.0) == 6


def test_a_pickled_model_keeps_what_its_function_read():
    shop = Shop(1.0)
    mdp = shop.build_model()
    shop.price = 2.0
    assert get_reward(pickle.loads(pickle.dumps(mdp))) == 1


def test_params_are_never_truncated_to_the_traced_dtype():
    mdp = jb.FunctionalMDP(lambda x, state, *_: (state, 1.0, x), (1,), 1, 1, 3, tabulate=False)
    assert get_reward(mdp.replace(params=4)) == 4
    with pytest.raises(jb.ModelError, match="Build a new FunctionalMDP"):
        mdp.replace(params=2.5)


def test_a_python_float_in_params_does_not_underflow():
    with jax.enable_x64(False):
        mdp = jb.FunctionalMDP(lambda x, state, *_: (state, 1.0, x), (1,), 1, 1, -1e-50)
    assert mdp.table().outcome_rewards == -np.finfo(np.float32).tiny


def step_with_rare_prize(params, state, action, event):
    probabilities, prizes = params
    return state, probabilities[event], prizes[event] * (1 + action).astype(float)


@pytest.mark.parametrize(("prize", "reward"), [(1.0, 2.0), (1e30, 4.0), (-1e30, 0.0)])
def test_a_rare_last_event_counts_if_its_reward_is_large(prize, reward):
    params = np.array([1, 0, 0, 0, 0, 1e-30]), np.array([1, 0, 0, 0, 0, prize])
    mdp = jb.FunctionalMDP(step_with_rare_prize, (1,), 2, 6, params, tabulate=False)
    assert_allclose(jb.solve(mdp, 0.5, tol=1e-9).values, 2 * reward, atol=1e-9)


def test_an_event_of_probability_zero_keeps_its_derivative():
    def compute_value(probability):
        probabilities = jnp.array([1 - probability, 0, 0, 0, 0, probability])
        params = probabilities, np.array([1.0, 0, 0, 0, 0, 4])
        mdp = jb.FunctionalMDP(step_with_rare_prize, (1,), 2, 6, params, tabulate=False)
        return jb.solve(mdp, 0.5).values[0]

    assert_allclose(jax.jit(jax.grad(compute_value))(0.0), 2 * 2 * (4 - 1))
