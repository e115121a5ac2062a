"""What the three solution types share."""

import chex
import jax
import numpy as np
import pytest

import jaxbellman as jb


def build_model(rewards):
    mdp = jb.DenseMDP(np.ones((1, 2, 1)), rewards)
    return mdp.with_labels([("site", np.int64(1))], ["left", None])


def test_action_of_a_batch_gives_every_member():
    rewards = np.array([[[1.0, 0]], [[0, 1]], [[np.nan, 0]]])
    batch = jax.vmap(lambda rewards: jb.solve_finite(build_model(rewards), 2))(rewards)
    assert batch.action_of(("site", 1), period=1).tolist() == ["left", None, -1]
    np.testing.assert_array_equal(batch.value_of(0), [2, 2, np.nan])


@pytest.mark.parametrize(
    ("solve", "field", "expected"),
    [
        (lambda mdp: jb.solve(mdp, 0.5), "values", [6]),
        (lambda mdp: jb.solve_finite(mdp, 1), "values", [[3], [0]]),
        (jb.solve_average, "gain", [3]),
    ],
)
def test_exported_solution_survives_serialization(solve, field, expected):
    pytest.importorskip("flatbuffers")
    rewards = np.array([[3.0, 1]])
    exported = jax.export.export(jax.jit(lambda rewards: solve(build_model(rewards))))(rewards)
    solution = jax.export.deserialize(exported.serialize()).call(rewards)
    chex.assert_trees_all_close(getattr(solution, field), np.array(expected, float))
    assert solution.converged and solution.action_of(("site", 1)) == "left"
