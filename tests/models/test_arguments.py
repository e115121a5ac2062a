"""Labels, indices and policies mean the same in every function."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxbellman as jb
from jaxbellman.models.arguments import get_indices
from jaxbellman.models.labels import Labels

KEY = jax.random.key(0)
# State i moves to i + 1, and the last state is terminal. Action a earns 10ⁱ (a + 1).
CHAIN = jb.DenseMDP(
    np.eye(3)[[[1, 1], [2, 2], [2, 2]]], [[1.0, 2], [10, 20], [0, 0]], terminal=[0, 0, 1]
)
NUMBERED = CHAIN.with_labels([1, 2, 3], [1, 0])
NAMED = CHAIN.with_labels(["new", "worn", "end"], ["low", "high"])


def compute_rewards(mdp, policy):
    return jb.bellman_expectation(mdp, policy, np.zeros(3), 0.5).tolist()


@pytest.mark.parametrize(
    ("mdp", "state", "index"),
    [
        (NUMBERED, 1, 0),
        (NUMBERED, np.int64(2), 1),
        (NUMBERED, 2.0, 1),
        (NUMBERED, jb.Index(1), 1),
        (NUMBERED, jb.Label(jnp.array(1)), 0),
        (NAMED, "worn", 1),
        (NAMED, 1, 1),
        (NAMED, np.float32(1), 1),
        (CHAIN.with_labels([(0, 1), (1, 0), None], "ab"), (1, 0), 1),
    ],
)
def test_every_function_selects_the_same_state(mdp, state, index):
    solution = jb.solve_finite(mdp, 1)
    assert solution.value_of(state) == [2, 20][index]
    assert jb.simulate(mdp, jb.Index([0, 0, 0]), KEY, 1, state).states[0] == index
    assert jb.occupancy(mdp, solution, 0.0, state).tolist() == np.eye(3)[index].tolist()
    result = jb.sweep(mdp, {"horizon": [1]}, solver=jb.solve_finite, states=[state])
    assert result.values.tolist() == [result.value_of(state).tolist()] == [[[2, 20][index]]]


def test_ambiguous_numbers_are_refused():
    for call in (
        lambda: jb.solve_finite(NUMBERED, 1).value_of(jnp.array(1)),
        lambda: compute_rewards(NUMBERED, [0, 1, 0]),
        lambda: jax.vmap(lambda s: jb.occupancy(NUMBERED, np.ones((3, 2)) / 2, 0, s))(np.arange(2)),
    ):
        with pytest.raises(jb.ModelError, match=r"labels or indices.*jb\.Label.*jb\.Index"):
            call()
    with pytest.raises(jb.ModelError, match="no state 0"):
        jb.solve_finite(NUMBERED, 1).value_of(0)


@pytest.mark.parametrize(
    ("given", "expected"),
    [([1, 3], [0, 2]), ([0, 1], [0, 1]), (jb.Label([2, 7]), [1, -1]), (jb.Index([2, 3]), [2, -1])],
)
def test_arrays_are_read_in_the_only_way_that_fits(given, expected):
    assert get_indices(given, Labels([1, 2, 3], []), 3, "state").tolist() == expected


def test_traced_labels_and_narrow_integers():
    convert = jax.jit(lambda given: get_indices(given, Labels([3, 1, 2], []), 3, "state"))
    assert convert(jb.Label(np.array([1, 3, 0]))).tolist() == [1, 0, -1]
    assert jax.jit(lambda x: get_indices(x, None, 256, "state"))(np.uint8(255)) == 255


@pytest.mark.parametrize(
    ("mdp", "policy"),
    [
        (CHAIN, [1.0, 0.0, np.nan]),
        (CHAIN, np.array([True, False, False])),
        (CHAIN, [[0, 1], [1, 0], [0, 0]]),
        (NAMED, ["high", "low", None]),
        (NAMED, np.array(["high", "low", "low"])),
        (NAMED, {"worn": "low", "new": "high"}),
        (NAMED, pd.Series({"worn": "low", "new": "high"})),
        (NUMBERED, jb.Label([0, 1, 1])),
        (NUMBERED, jb.Index([1, 0, 0])),
        (NUMBERED, {1: 0, 2: 1}),
        (CHAIN.with_labels("abc", [(0, 1), (1, 0)]), [(1, 0), (0, 1), (0, 1)]),
    ],
)
def test_policy_formats(mdp, policy):
    assert compute_rewards(mdp, policy) == [2, 10, 0]


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ([0.5, 0, 0], "state 'new' is action 0.5"),
        (["high", "lwo", None], "state 'worn' is action 'lwo'"),
        ({"new": "high"}, "no action for state 'worn'"),
        ([0, 0], r"shape \(3,\)"),
    ],
)
def test_invalid_policies_are_refused(policy, message):
    with pytest.raises(jb.ModelError, match=message):
        compute_rewards(NAMED, policy)


def test_any_solution_is_a_policy():
    for solution in (jb.solve_average(NUMBERED), jb.solve_finite(NUMBERED, 2)):
        values = jb.evaluate(NUMBERED, solution, 0.5).values
        np.testing.assert_allclose(values, [12, 20, 0], atol=1e-12)


def test_unsuitable_solutions_are_refused():
    forest = jb.problems.forest(fire=0.0, wait_reward=1, cut_reward=5)
    with pytest.raises(jb.ModelError, match="Select a period"):
        compute_rewards(forest, jb.solve_finite(forest, 4))
    with pytest.raises(jb.ModelError, match="differ in their labels"):
        compute_rewards(NAMED, jb.solve_finite(NUMBERED, 2))
