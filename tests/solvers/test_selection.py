"""Plans, and extending them from outside the package."""

from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxbellman as jb
from experiments.benchmark import families
from experiments.benchmark.contenders.jaxbellman import build_mdp
from jaxbellman.linalg.solve import Stage
from tests.forms import dense, generate_dense_model
from tests.references import compute_optimal_values

MODEL = generate_dense_model(0)
EXPECTED = compute_optimal_values(*MODEL, 0.9)


@pytest.mark.parametrize(
    ("build", "cpu", "accelerator"),
    [
        (lambda: families.build_dense_random(6, 2), "GaussJordan.*one native function", "DenseLU"),
        (lambda: families.build_dense_random(256, 4), "promising pairs.*DenseLU", "promising"),
        (lambda: families.build_maze(20), "Gauss-Seidel.*TwoLevel", "blocks of backups"),
        (lambda: families.build_sparse_random(200, 2, 1), "PointerDoubling", "PointerDoubling"),
        (lambda: families.build_sparse_random(1500, 4, 4), "only if sweeps are slow", "shallow"),
        (lambda: families.build_savings(50, 2), "ConstantMode", "ConstantMode"),
    ],
)
def test_explanation_names_the_stages(build, cpu, accelerator):
    mdp = build_mdp(build())
    for platform, pattern in (("cpu", cpu), ("accelerator", accelerator)):
        text = str(jb.explain_solve(mdp, 0.9, platform=platform))
        assert all(part in text for part in pattern.split(".*")), text


def test_batch_runs_sequentially_on_a_cpu_and_side_by_side_on_an_accelerator():
    mdp = build_mdp(families.build_maze(20))
    cpu, other = (
        jb.explain_solve(mdp, 0.9, batch_size=64, platform=x) for x in ("cpu", "accelerator")
    )
    assert (cpu.block_size, cpu.lane_count, other.block_size, other.lane_count) == (1, 8, 64, 1)


@dataclass(frozen=True)
class Momentum:
    """Value iteration with a momentum term."""

    weight: float

    def init(self, problem):
        return jnp.zeros_like(problem.weights)

    def step(self, problem, state):
        increment = state.iterate.residual + self.weight * state.method_state
        return jb.Update(increment, method_state=increment)


def test_custom_method_gets_the_certificate_batches_and_derivatives():
    def compute_mean(discount, method):
        solution = jb.solve(dense(*MODEL), discount, method=method)
        return solution.values.mean(), solution

    batch = jax.vmap(jax.grad(compute_mean, has_aux=True), (0, None))
    slopes, solutions = batch(jnp.array([0.5, 0.9]), Momentum(0.2))
    assert np.abs(solutions.values[1] - EXPECTED).max() <= solutions.error_bound[1] + 1e-14 < 1e-9
    above, below = (compute_optimal_values(*MODEL, 0.9 + h).mean() for h in (1e-6, -1e-6))
    assert slopes[1] == pytest.approx((above - below) / 2e-6, rel=1e-6)


@pytest.mark.parametrize("weight", [-3.0, np.nan])
def test_divergent_method_cannot_change_the_result(weight):
    solution = jb.solve(dense(*MODEL), 0.9, method=Momentum(weight), tol=1e-8)
    assert np.abs(solution.values - EXPECTED).max() <= solution.error_bound


@dataclass(frozen=True)
class MatrixInverse:
    def init(self, operator):
        size = operator.row_sums.size
        return jnp.linalg.inv(jnp.eye(size) - jax.jacfwd(operator.matvec)(jnp.zeros(size)))

    def apply(self, state, residual, transpose):
        return (state.T if transpose else state) @ residual


def select_inverse(structure, platform, tuning):
    return ((Stage(MatrixInverse()),), "it is small") if structure.model.num_states < 500 else None


def test_custom_preconditioner_takes_one_class_and_one_rule():
    states, rewards = np.arange(300), np.random.default_rng(0).random((300, 1, 2))
    successors = (states[:, None, None] + [1, 2]) % 300
    ring = jb.FactoredMDP([[1.0]], rewards, next_state=successors)
    tuning = jb.Tuning(preconditioner_rules=(select_inverse,))
    assert "MatrixInverse, because it is small" in str(jb.explain_solve(ring, 0.999, tuning=tuning))
    solution = jb.solve(ring, 0.999, tuning=tuning)
    expected = compute_optimal_values(np.eye(300)[successors[:, 0]], rewards[:, 0], 0.999)
    assert_allclose(solution.values, expected, rtol=1e-11)
    assert solution.iterations < 10


def test_optional_arguments_compile_nothing(count_compilations):
    for mdp in (dense(*MODEL), build_mdp(families.build_maze(12))):
        values = jb.solve(mdp, 0.9).values
        options = {"tol": 1e-6, "initial_values": values, "max_iterations": 50}
        assert count_compilations(lambda m=mdp, o=options: jb.solve(m, 0.8, **o)) == 0


def test_new_numbers_are_traced_once():
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(1)
    def solve(mdp, discount):
        return jb.solve(mdp, discount).values

    for seed, discount in enumerate([0.5, 0.9]):
        expected = compute_optimal_values(*generate_dense_model(seed), discount)
        chex.assert_trees_all_close(solve(dense(*generate_dense_model(seed)), discount), expected)
