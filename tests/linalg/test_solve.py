"""Each linear solver on its own, against NumPy. In a solve, the loop would hide a fault in one."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxbellman.graph.summary import summarize_graph
from jaxbellman.linalg.krylov import run_bicgstab
from jaxbellman.linalg.operator import CoordinateEntries, LatticeEntries, TransitionOperator
from jaxbellman.linalg.preconditioners.constant_mode import ConstantMode
from jaxbellman.linalg.preconditioners.direct import DenseLU, GaussJordan, PointerDoubling
from jaxbellman.linalg.preconditioners.two_level import TwoLevel
from jaxbellman.linalg.solve import LinearSystem, Stage, solve_inexact, solve_linear


def build_operator(columns, probabilities, discount=0.999):
    """Return the operator with these (S, K) entries, and I - M as a NumPy matrix."""
    size, width = columns.shape
    values, columns = discount * np.broadcast_to(probabilities, columns.shape), np.int32(columns)
    rows = np.arange(size, dtype=np.int32)[:, None]
    aggregation = summarize_graph(np.arange(size + 1) * width, columns.ravel()).aggregation
    entries = jax.tree.map(jnp.asarray, CoordinateEntries(rows, columns, values, aggregation))
    matrix = np.eye(size)
    np.subtract.at(matrix, (rows, columns), values)
    operator = TransitionOperator.from_matvec(
        lambda x: (entries.values * x[entries.columns]).sum(1), entries.values.sum(1), entries
    )
    return operator, matrix


def build_walk(size, steps, probabilities):
    return build_operator(np.clip(np.arange(size)[:, None] + steps, 0, size - 1), probabilities)


def build_grid_walk(side):
    cells = np.indices((side, side)).reshape(2, -1).T
    neighbours = np.clip(cells[:, None] + [(0, 1), (1, 0), (0, -1), (-1, 0)], 0, side - 1)
    return build_operator(neighbours @ [side, 1], 0.25)


def generate_rhs(size):
    return np.random.default_rng(0).normal(size=size)


EXACT = {
    "dense LU": (DenseLU(), lambda: build_walk(30, [-1, 0, 2], [0.5, 0.2, 0.3])),
    "Gauss-Jordan": (GaussJordan(), lambda: build_walk(30, [-1, 0, 2], [0.5, 0.2, 0.3])),
    "narrow band": (TwoLevel(5), lambda: build_walk(300, [-1, 0, 2], [0.5, 0.2, 0.3])),
    "wide band": (TwoLevel(5, bandwidth_index=1), lambda: build_walk(300, [-1, 7], [0.8, 0.2])),
    "doubling": (
        PointerDoubling(),
        lambda: build_operator(np.random.default_rng(0).integers(300, size=(300, 1)), 1.0),
    ),
}


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("name", EXACT)
def test_direct_solver_is_exact_in_one_application(name, transpose):
    preconditioner, build = EXACT[name]
    operator, matrix = build()
    rhs = generate_rhs(len(matrix))
    solve = jax.jit(lambda b: preconditioner.apply(preconditioner.init(operator), b, transpose))
    assert_allclose(solve(rhs), np.linalg.solve(matrix.T if transpose else matrix, rhs), rtol=1e-8)


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("coarse_level", ["band", "dense", "boxes"])
def test_two_level_converges_where_plain_krylov_steps_do_not(coarse_level, transpose):
    operator, matrix = build_grid_walk(40)
    if coarse_level == "boxes":
        operator = operator._replace(
            entries=LatticeEntries(1600, (40, 40), operator.entries.aggregate)
        )
    rhs, matrix = generate_rhs(1600), matrix.T if transpose else matrix

    def compute_residual(preconditioner):
        system = LinearSystem(operator, [Stage(preconditioner, 30)], transpose)
        x, _ = jax.jit(lambda b: solve_inexact(system, b, 1e-8))(rhs)
        return np.linalg.norm(matrix @ np.asarray(x) - rhs) / np.linalg.norm(rhs)

    assert compute_residual(TwoLevel(10, None if coarse_level == "band" else 200)) < 1e-6
    if coarse_level == "band":
        assert compute_residual(ConstantMode()) > 1e-3


def test_constant_mode_inverts_the_constant_vector():
    operator, _ = build_grid_walk(4)
    deflated = ConstantMode().apply(ConstantMode().init(operator), jnp.ones(16), False)
    assert_allclose(deflated, 1000)


class TestBicgstab(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_terminates_within_twice_the_number_of_distinct_eigenvalues(self):
        basis = np.random.default_rng(0).normal(size=(40, 40))
        matrix = basis @ np.diag(np.resize([1.0, 2, 5, 9], 40)) @ np.linalg.inv(basis)
        rhs = generate_rhs(40)

        @self.variant
        def solve(b):
            return run_bicgstab(lambda x: matrix @ x, lambda x: x, 0 * b, b, 1e-22, 8).solution

        chex.assert_trees_all_close(
            solve(jnp.asarray(rhs)), np.linalg.solve(matrix, rhs), atol=1e-6
        )

    def test_breakdown_returns_the_start(self):
        result = run_bicgstab(jnp.zeros_like, lambda x: x, jnp.zeros(3), jnp.ones(3), 0.0, 10)
        chex.assert_trees_all_equal(tuple(result), (np.zeros(3), np.float64(3)))


@pytest.mark.parametrize("transpose", [False, True])
def test_refinement_falls_back_on_sweeps_on_a_ring(transpose):
    operator, matrix = build_operator((np.arange(200)[:, None] + 1) % 200, 1.0)
    system, rhs = LinearSystem(operator, [], transpose), np.eye(200)[0]
    expected = np.linalg.solve(matrix.T if transpose else matrix, rhs)
    assert_allclose(jax.jit(lambda b: solve_linear(system, b))(rhs), expected, rtol=1e-9)
    assert np.isnan(jax.jit(lambda b: solve_linear(system, b, use_fallback=False))(rhs)).all()
