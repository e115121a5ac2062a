"""Models large enough for each stage of the default method, checked by a NumPy residual."""

import signal
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.linalg import spsolve
from scipy.special import logsumexp

import jaxbellman as jb
from experiments.benchmark import arrays, families
from experiments.benchmark.contenders.jaxbellman import build_mdp
from tests.children import child
from tests.references import compute_optimal_values


def convert_to_dense(model):
    return arrays.Dense(
        model.to_matrix().toarray().reshape(*model.rewards.shape, -1), model.rewards
    )


MODELS = {
    "shortlist": lambda: families.build_dense_random(256, 4),
    "dense factorisation": lambda: convert_to_dense(families.build_tandem(16)),
    "sweeps": lambda: families.build_sparse_random(1500, 4, 4),
    "gauss-seidel": lambda: families.build_maze(40).shuffle_states(),
    "coarse level": lambda: families.build_tandem(60).shuffle_states(),
    "band": lambda: families.build_queue(3000).shuffle_states(),
}


def check_discounts(model, discounts, mdp=None, tuning=None):
    """Values within 1e-6, and the gradient of their mean in the discount."""

    def mean(discount, mdp):
        solution = jb.solve(mdp, discount, tol=1e-6, tuning=tuning)
        return solution.values.mean(), solution

    batch = jax.jit(jax.vmap(jax.grad(mean, has_aux=True), (0, None)))
    slopes, solutions = batch(jnp.array(discounts), mdp or build_mdp(model))
    assert solutions.iterations.max() < 60
    size, actions = model.rewards.shape
    for i, discount in enumerate(discounts):
        values, policy = np.asarray(solutions.values[i]), np.asarray(solutions.policy[i])
        residual = (model.rewards + discount * model.compute_expected_values(values)).max(
            1
        ) - values
        assert np.abs(residual).max() / (1 - discount) <= 1.01e-6
        chain = model.to_matrix()[np.arange(size) * actions + policy]
        slope = spsolve((sparse.eye(size) - discount * chain).tocsc(), chain @ values).mean()
        np.testing.assert_allclose(slopes[i], slope, rtol=1e-6)


@pytest.mark.parametrize("name", MODELS)
def test_batch_of_discounts_has_right_values_and_gradients(name):
    check_discounts(MODELS[name](), [0.5, 0.99, 0.999])


@pytest.mark.parametrize(("temperature", "repeats"), [(None, 1), (0.2, 1), (None, 6)])
def test_nested_batches_share_simd_lanes(temperature, repeats):
    """Two nested batches. The inner fills no whole number of lanes, and has a bad member."""
    model, slips, discounts = (
        families.build_maze(12),
        np.linspace(0, 0.4, 11),
        np.array([0.9, 0.999]),
    )
    slips[3] = 1.5

    def values(slip, discount):
        rows = jnp.tile(jnp.stack([1 - slip, slip / 2, slip / 2]), repeats) / repeats
        successors = np.tile(model.successors, repeats)
        mdp = jb.SparseMDP(successors, jnp.broadcast_to(rows, successors.shape), model.rewards)
        return jb.solve(mdp, discount, temperature=temperature).values

    batch = np.array(jax.vmap(jax.vmap(values, (0, None)), (None, 0))(slips, discounts))
    assert np.isnan(batch[:, 3]).all()
    for i, j in np.argwhere(np.broadcast_to(slips < 1, batch.shape[:2])):
        q = model.rewards + discounts[i] * families.replace_slip(
            model, slips[j]
        ).compute_expected_values(batch[i, j])
        best = temperature * logsumexp(q / temperature, 1) if temperature else q.max(1)
        np.testing.assert_allclose(best, batch[i, j], rtol=0, atol=1e-10)


def test_long_factored_model_converges():
    """The derivative is a transposed solve, which the groups must precondition too."""
    chain, (x, z, move) = np.array([[0.9, 0.1], [0.2, 0.8]]), np.ogrid[:3000, :2, :2]
    following, rewards = np.clip(x + 2 * z - 1 + move, 0, 2999), -np.abs(x - 900) / 900 - move + z
    mdp = jb.FactoredMDP(chain, rewards, next_state=following)
    rows = np.broadcast_to(chain[:, None], (3000, 2, 2, 2)).reshape(-1, 2, 2)
    successors = 2 * following.reshape(-1, 2, 1) + np.arange(2)
    model = arrays.Sparse(successors, rows, rewards.reshape(-1, 2))
    check_discounts(model, [0.995], mdp)
    soft = np.asarray(jb.solve(mdp, 0.995, temperature=1.0).values)
    q = model.rewards + 0.995 * model.compute_expected_values(soft)
    np.testing.assert_allclose(logsumexp(q, axis=1), soft, rtol=0, atol=1e-9)


def test_long_functional_model_converges():
    model, side = families.build_tandem(101), 101
    successors, probabilities, rewards = map(
        jnp.asarray, (model.successors, model.probabilities, model.rewards)
    )

    def step(_, state, action, event):
        at = state[0] * side + state[1], action
        return (
            jnp.stack(jnp.divmod(successors[*at, event], side)),
            probabilities[*at, event],
            rewards[at],
        )

    mdp = jb.FunctionalMDP(step, (side, side), *successors.shape[1:], tabulate=False)
    check_discounts(model, [0.999], mdp)


def test_batch_members_may_have_different_graphs():
    models = [families.build_maze(12).shuffle_states(seed) for seed in range(3)]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *map(build_mdp, models))
    batch = np.array(jax.vmap(lambda mdp: jb.solve(mdp, 0.99).values)(stacked))
    for model, values in zip(models, batch, strict=True):
        best = (model.rewards + 0.99 * model.compute_expected_values(values)).max(1)
        np.testing.assert_allclose(best, values, rtol=0, atol=1e-11)


def test_loose_inner_solves_do_not_cycle():
    mdp = build_mdp(families.build_inventory(20_000).shuffle_states())
    assert jb.solve(mdp, 0.995, tol=1e-6).iterations < 15


@pytest.mark.parametrize("name", ["gauss-seidel", "coarse level"])
def test_accelerator_plan_on_any_platform(name):
    tuning = jb.Tuning(platform="accelerator")
    check_discounts(MODELS[name](), [0.5, 0.99, 0.999], tuning=tuning)


def test_batch_members_may_have_different_policies():
    model, random = MODELS["shortlist"](), np.random.default_rng(0)
    rewards = random.random((3, *model.rewards.shape))

    def mean(rewards):
        values = jb.solve(jb.DenseMDP(model.transitions, rewards), 0.99).values
        return values.mean(), values

    visits, values = jax.jit(jax.vmap(jax.grad(mean, has_aux=True)))(rewards)
    q = rewards + 0.99 * np.einsum("sat,bt->bsa", model.transitions, values)
    np.testing.assert_allclose(q.max(-1), values, rtol=1e-13)
    np.testing.assert_allclose((visits * rewards).sum((1, 2)), values.mean(1), rtol=1e-11)


@pytest.mark.parametrize("name", ["shortlist", "sweeps"])
def test_a_sweep_does_not_copy_the_model_for_each_member(name):
    mdp = build_mdp(MODELS[name]())
    sweep = jax.jit(jax.vmap(lambda mdp, discount: jb.solve(mdp, discount).values, (None, 0)))
    memory = sweep.lower(mdp, jnp.linspace(0.5, 0.99, 64)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 16 * memory.argument_size_in_bytes


def test_near_ties_do_not_prolong_the_solve():
    mdp = jb.problems.grid_world("\n".join(["." * 150] * 149 + ["." * 149 + "G"]), slip=0.2)
    solution = jb.solve(mdp, 0.99, initial_values=np.zeros(mdp.num_states))
    assert solution.iterations < 80 and solution.error_bound < 1e-10


@pytest.mark.parametrize(("width", "max_iterations"), [(1, 10), (2, 10), (0, 100)])
def test_ring_takes_about_as_many_steps_as_policy_iteration(width, max_iterations):
    successors = (np.arange(1000)[:, None] + [1, 2]) % 1000
    rewards = np.random.default_rng(0).random((1000, 2))
    if width:
        padded = np.repeat(successors[..., None], width, -1)
        mdp = jb.SparseMDP(padded, np.full(padded.shape, 1 / width), rewards)
    else:
        mdp = jb.FactoredMDP([[1.0]], rewards[:, None], next_state=successors[:, None])
    solution = jb.solve(mdp, 0.999, max_iterations=max_iterations)
    expected = compute_optimal_values(np.eye(1000)[successors], rewards, 0.999)
    np.testing.assert_allclose(solution.values, expected, rtol=1e-11)


def build_corridor(size):
    """Action 0, which ties go to, leads away from the terminal state 0."""
    states = np.arange(size)
    successors = np.clip(states[:, None, None] + np.array([[1, -1], [-1, 1]]), 0, size - 1)
    probabilities = np.broadcast_to([0.9, 0.1], successors.shape)
    return jb.SparseMDP(successors, probabilities, -np.ones((size, 2)), terminal=states == 0)


def test_poor_initial_values_cost_no_iterations_on_a_long_corridor():
    mdp = build_corridor(20_000)
    cold, zeros = (jb.solve(mdp, 0.9999, initial_values=x) for x in (None, np.zeros(20_000)))
    assert zeros.iterations == cold.iterations < 20 and np.all(cold.policy[1:-1] == 1)


def test_discount_near_one_costs_few_more_iterations_on_a_torus():
    cells = np.indices((150, 150)).reshape(2, -1).T
    neighbours = (cells[:, None] + [(1, 0), (0, 1), (-1, 0), (0, -1)]) % 150 @ [150, 1]
    successors = neighbours[:, (np.arange(4)[:, None] + [0, 1, -1]) % 4]
    rewards = np.random.default_rng(0).random((len(cells), 4))
    mdp = jb.SparseMDP(successors, np.broadcast_to([0.8, 0.1, 0.1], successors.shape), rewards)
    assert jb.solve(mdp, 1 - 1e-7).iterations < 2 * jb.solve(mdp, 0.999).iterations


def run_endless_solve():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores SIGINT.
    mdp = build_corridor(200_000)
    jb.solve(mdp, 0.5, method="value_iteration")
    print("compiled")
    jb.solve(mdp, 0.999999, method="value_iteration")


def test_interrupt_stops_an_eager_solve():
    with child(run_endless_solve) as process:
        while "compiled" not in (line := process.stdout.readline()):
            assert line
        time.sleep(0.5)
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate(timeout=60)[0]
