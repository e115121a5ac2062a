import shutil
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxbellman as jb
from jaxbellman.problems import forest, red_blue
from tests.children import child, finish

DISCOUNTS, NOISES = [0.5, 0.9, 0.99], [0.0, 0.1, 0.3, 0.5]


def compute_start_value(discount, noise):
    p = 1 - np.asarray(noise)
    return np.asarray(discount)[..., None] ** 3 * (6 * p**2 - 4 * p**3 - 1)


def build_one_state(reward=1.0):
    return jb.DenseMDP([[[1.0]]], [reward])


def build_in_numpy(reward):
    return build_one_state(float(reward))


@pytest.fixture(scope="module")
def game():
    grids = {"discount": DISCOUNTS, "noise": NOISES}
    return jb.sweep(red_blue, grids, derivatives=["discount", "noise"], block_size=5)


def test_values_and_derivatives_match_the_closed_form(game):
    discount, p = np.array(DISCOUNTS)[:, None], 1 - np.array(NOISES)
    values = compute_start_value(DISCOUNTS, NOISES)
    assert game.converged.all() and game.values.shape == (3, 4, 15)
    assert (abs(game.value_of("start") - values) <= game.error_bound + 1e-15).all()
    assert_allclose(game.derivative_of("start", "discount"), 3 * values / discount, atol=1e-9)
    assert_allclose(
        game.derivative_of("start", "noise"), -12 * discount**3 * p * (1 - p), atol=1e-9
    )


def test_the_table_has_a_labelled_row_for_each_point_and_state(game):
    frame = game.to_frame().set_index(["discount", "noise", "state"])
    assert len(frame) == 3 * 4 * 15
    row = frame.loc[0.99, 0.1, "start"]
    assert row.value == pytest.approx(0.915962256) and row.action == "red"
    assert row.d_discount == pytest.approx(3 * 0.915962256 / 0.99)
    assert (row.status, row.cause) == ("converged", "")
    assert frame.loc[0.99, 0.1, "rrb"].action is None


def test_blocks_share_one_compilation_and_new_numbers_need_none(caplog):
    def list_compilations(discounts):
        caplog.clear()
        with jax.log_compiles():
            result = jb.sweep(build_one_state(), {"discount": discounts}, block_size=7)
        assert_allclose(result.value_of(0), 1 / (1 - discounts))
        return [record.message for record in caplog.records if "Compiling" in record.message]

    assert list_compilations(np.linspace(0, 0.9, 7))
    assert list_compilations(np.linspace(0, 0.9, 20)) == []
    assert list_compilations(np.linspace(0.1, 0.8, 27)) == []


def test_a_sweep_over_the_discount_shares_one_concrete_model():
    built, seen = [], []

    def solver(mdp, discount, strict):
        seen.append(any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(mdp)))
        return jb.solve(mdp, discount, strict=strict)

    def build():
        built.append(1)
        return build_one_state()

    jb.sweep(build, {"discount": np.linspace(0, 0.9, 14)}, solver=solver, block_size=7)
    assert len(built) == 1 and seen == [False, False]


def test_blocks_shrink_to_fit_the_memory(monkeypatch):
    sizes = []

    def solver(mdp, discount):
        sizes.append(1)
        zero = 0 * discount
        return jb.Solution(np.ones(1) / (1 - discount), np.zeros(1, int), zero, zero, zero)

    grids = {"discount": np.linspace(0, 0.9, 7)}
    jb.sweep(build_one_state(), grids, solver=solver)
    assert len(sizes) == 1
    monkeypatch.setattr("jaxbellman.analysis.sweep.blocks.get_memory_limit", lambda: 100)
    jb.sweep(build_one_state(), grids, solver=solver)
    assert len(sizes) == 1 + 7


def test_failed_points_are_marked_and_the_others_kept():
    grids = {"discount": [0.99, 1.5], "noise": [0.1, 1.2]}
    result = jb.sweep(red_blue, grids, derivatives=["discount", "noise"])
    assert_array_equal(result.converged, [[True, False], [False, False]])
    assert result.value_of("start")[0, 0] == pytest.approx(0.915962256)
    assert np.isnan(result.values[~result.converged]).all()
    assert np.isnan(result.derivatives["noise"][~result.converged]).all()
    assert (result.status[~result.converged] == jb.Status.INVALID_INPUT).all()
    assert "include -0.2" in result.causes[0, 1] and "discount is 1.5" in result.causes[1, 0]
    assert result.to_frame().status.value_counts()["invalid_input"] == 3 * 15


def test_an_iteration_limit_gives_no_last_iterate():
    result = jb.sweep(forest(), {"max_iterations": [1, 100]}, discount=0.9)
    assert result.status.tolist() == [jb.Status.ITERATION_LIMIT, jb.Status.CONVERGED]
    assert np.isnan(result.values[0]).all() and "max_iterations" in result.causes[0]
    assert_allclose(result.values[1], [26.244, 29.484, 33.484])
    with pytest.raises(jb.ConvergenceError, match="Every point.*max_iterations = 1"):
        jb.sweep(forest(), {"max_iterations": [1]}, discount=0.9)


def test_discount_one_is_solved_again_outside_the_trace():
    rows = [("s", "wait", "s", 1, 0), ("s", "exit", "end", 1, 1)]
    result = jb.sweep(jb.from_outcomes(rows), {"discount": [0.5, 1]})
    assert_allclose(result.value_of("s"), [1, 1])
    assert result.actions[result.policy[1, 0]] == "exit"
    rows[0] = ("s", "loop", "s", 1, 1)
    result = jb.sweep(jb.from_outcomes(rows), {"discount": [0.5, 1]})
    assert result.status.tolist() == [jb.Status.CONVERGED, jb.Status.INFINITE_VALUE]
    assert "state 's'" in result.causes[1]


def test_untraceable_parameters_are_looped_over():
    def build(kind, size):
        if kind == "broken":
            raise KeyError(kind)
        identity = np.eye(size)[:, None]
        return jb.DenseMDP(identity, np.full(size, {"low": 1.0, "high": 2.0}[kind]))

    result = jb.sweep(build, {"kind": ["low", "broken", "high"], "size": [1, 2]}, discount=0.9)
    assert_allclose(result.value_of(0), [[10, 10], [np.nan, np.nan], [20, 20]])
    assert_allclose(result.value_of(1)[0], [np.nan, 10])
    assert result.causes[1, 0] == "KeyError: 'broken'"
    assert len(result.to_frame().query("kind == 'low'")) == 1 + 2


def test_a_numpy_builder_works_but_has_no_derivative():
    grids = {"discount": np.linspace(0, 0.9, 7), "reward": [1.0, -2.5]}
    result = jb.sweep(build_in_numpy, grids)
    assert_allclose(result.value_of(0), np.outer(1 / (1 - grids["discount"]), grids["reward"]))
    with pytest.raises(jb.ModelError, match="cannot be differentiated with respect to reward"):
        jb.sweep(build_in_numpy, grids, derivatives="reward")


def test_derivatives_by_parameters_that_are_not_swept():
    result = jb.sweep(
        build_one_state, {"tol": [None]}, discount=0.9, derivatives=["reward", "discount"]
    )
    assert_allclose([result.derivative_of(0, name) for name in result.derivatives], [[10], [100]])


def test_temperatures_include_zero():
    mdp = jb.DenseMDP(np.ones((1, 3, 1)), [[0, 1, -np.inf]])
    result = jb.sweep(mdp, {"temperature": [0, 1]}, discount=0.9)
    assert_allclose(result.value_of(0), [10, 13.132617], atol=1e-6)


def test_sweep_supports_every_solver():
    grids = {"horizon": [0, 3], "discount": [0.5, 1.0]}
    finite = jb.sweep(build_one_state(), grids, solver=jb.solve_finite)
    assert_allclose(finite.value_of(0), [[0, 0], [1.75, 3]])
    fire = np.array([0.0, 0.1])
    average = jb.sweep(forest, {"fire": fire}, solver=jb.solve_average)
    assert_allclose(average.value_of(0), 4 * (1 - fire) ** 2)
    mdp, discounts = jb.DenseMDP(np.ones((1, 2, 1)), [[1, 2]]), np.linspace(0, 0.9, 7)
    worse = jb.sweep(mdp, {"discount": discounts}, solver=jb.evaluate, policy=[0])
    assert_allclose(worse.value_of(0), 1 / (1 - discounts))


def test_a_float32_model_stays_float32_and_its_bound_holds():
    discounts = np.array([0.9, 0.999])
    mdp = jb.DenseMDP(np.ones((1, 1, 1), np.float32), np.ones(1, np.float32))
    with jax.enable_x64(False):
        result = jb.sweep(mdp, {"discount": discounts})
    assert result.values.dtype == np.float32
    assert (abs(result.value_of(0) - 1 / (1 - discounts)) <= result.error_bound).all()


def test_a_grid_named_like_a_column_keeps_both():
    frame = jb.sweep(lambda value: build_one_state(value), {"value": [2]}, discount=0.5).to_frame()
    assert (frame.value_grid[0], frame.value[0]) == (2, pytest.approx(4))


@pytest.mark.parametrize(
    ("build", "grids", "options", "message"),
    [
        (red_blue, {"nosie": [0.1]}, {"discount": 0.9}, "Did you mean 'noise'"),
        (red_blue, {"noise": [0.1]}, {}, "needs discount"),
        (red_blue, {"discount": []}, {}, "at least one value"),
        (red_blue, {"discount": 0.9}, {}, "at least one value"),
        (red_blue, {}, {}, "named grids"),
        (red_blue, {"discount": [0.9]}, {"discount": 0.9}, "both a grid and a fixed"),
        (red_blue, {"discount": [0.9]}, {"states": ["begin"]}, "no state 'begin'"),
        (red_blue, {"discount": [0.9]}, {"derivatives": "temperature"}, "needs it set to numbers"),
        (red_blue, {"discount": [0.9]}, {"block_size": 0}, "block_size"),
        (red_blue, {"discount": range(9999), "noise": range(9999)}, {}, "99,980,001 points"),
        (lambda tol: build_one_state(), {"tol": [1.0]}, {"discount": 0.9}, "Both the builder and"),
        (lambda: None, {"discount": [0.9]}, {}, "Every point.*Expected a model"),
    ],
)
def test_invalid_arguments_are_refused(build, grids, options, message):
    with pytest.raises(jb.ModelError, match=message):
        jb.sweep(build, grids, **options)


class CountingSolver:
    """A solver that counts its blocks, and is interrupted after `limit` of them."""

    def __init__(self, limit=None):
        self.calls, self.limit = 0, limit

    def __call__(self, mdp, discount, strict):
        if self.calls == self.limit:
            raise KeyboardInterrupt
        self.calls += 1
        return jb.solve(mdp, discount, strict=strict)


def test_interrupted_sweep_resumes_and_refuses_other_settings(tmp_path):
    discounts = np.linspace(0, 0.9, 21)
    run = partial(jb.sweep, grids={"discount": discounts}, block_size=7, checkpoint=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        run(build_one_state, solver=CountingSolver(limit=2))
    (tmp_path / "0123.partial").write_bytes(b"half a block")
    for expected_calls in (1, 0):
        result = run(build_one_state, solver=(solver := CountingSolver()))
        assert solver.calls == expected_calls
        assert_allclose(result.value_of(0), 1 / (1 - discounts))

    run = partial(run, solver=CountingSolver())
    with pytest.raises(jb.ModelError, match="other grids"):
        run(build_one_state, grids={"discount": discounts[::-1]})
    first = min(tmp_path.glob("block-*.npz"))
    np.savez(first, version=3)
    with pytest.raises(jb.ModelError, match="version 3"):
        run(build_one_state)
    np.savez(first, version=np.array([{}], object))
    with pytest.raises(jb.ModelError, match="is not a sweep block, or is damaged"):
        run(build_one_state)


@pytest.mark.parametrize("probability", [1e-6, 1e-20])
def test_resumed_sweep_detects_a_change_to_a_tiny_probability(tmp_path, probability):
    def run(probability):
        mdp = jb.DenseMDP(
            np.float32([[[1 - probability, probability]], [[0, 1]]]), np.float32([0, -1])
        )
        return jb.sweep(
            mdp, {"discount": [0.5]}, solver=jb.solve_finite, horizon=2, checkpoint=tmp_path
        )

    for scaled in (probability, 10 * probability):
        assert_allclose(run(scaled).value_of(0), [-scaled / 2], rtol=1e-5)


def test_resumed_sweep_solves_only_the_points_whose_model_changed(tmp_path):
    rewards, solver_calls = np.arange(1.0, 6), []

    def solver(mdp, discount):
        solver_calls.append(1)
        return jb.solve(mdp, discount)

    def run(bonus):
        def build(reward):
            return build_one_state(reward + jnp.where(reward == 2, bonus, 0))

        return jb.sweep(
            build, {"reward": rewards}, solver=solver, discount=0.5, checkpoint=tmp_path
        )

    assert_allclose(run(0).value_of(0), 2 * rewards)
    assert_allclose(run(10).value_of(0), [2, 24, 6, 8, 10])
    sizes = [np.load(path)["points"].size for path in sorted(tmp_path.iterdir())]
    assert sizes == [5, 1]
    assert_allclose(run(0).value_of(0), 2 * rewards)
    assert len(solver_calls) == 2


def test_resumed_sweep_detects_a_changed_derivative(tmp_path):
    for slope in (1.0, 3.0):
        result = jb.sweep(
            lambda x, slope=slope: build_one_state(1 + slope * x),
            {"x": [0.0]},
            discount=0.5,
            derivatives="x",
            checkpoint=tmp_path,
        )
        assert_allclose(result.derivative_of(0, "x"), [2 * slope])


PRICES = {"unit": 1.0}


def step_at_global_price(params, state, action, event):
    return state, 1.0, PRICES["unit"] * params


def build_functional(scale):
    return jb.FunctionalMDP(step_at_global_price, (1,), 1, 1, scale, tabulate=False)


def test_sweep_reads_the_current_value_of_a_global(tmp_path, monkeypatch):
    for price, block_count in [(1.0, 1), (1.0, 1), (2.0, 2)]:
        monkeypatch.setitem(PRICES, "unit", price)
        options = {"solver": jb.solve_finite, "horizon": 1, "checkpoint": tmp_path}
        result = jb.sweep(build_functional, {"scale": [1.0, 3.0]}, **options)
        assert_allclose(result.value_of(0), [price, 3 * price])
        assert len(list(tmp_path.iterdir())) == block_count


def test_version_1_block_is_only_a_warm_start(tmp_path):
    """Release 0.1 wrote the file, for a reward of 1. Never write it again."""
    shutil.copy(Path(__file__).with_name("sweep_block_v1.npz"), tmp_path / "block-00000000.npz")
    starts = []

    def solve(mdp, discount, initial_values=None):
        jax.debug.callback(starts.append, initial_values[0])
        return jb.solve(mdp, discount, initial_values=initial_values)

    solve.__qualname__ = "solve"  # The block names its solver.
    result = jb.sweep(
        build_one_state(3.0), {"discount": [0.5, 0.9]}, solver=solve, checkpoint=tmp_path
    )
    jax.effects_barrier()
    assert_allclose(sorted(starts), [2, 10])
    assert_allclose(result.value_of(0), [6, 30])


def test_tuple_label_selects_one_state():
    mdp = jb.DenseMDP(np.eye(2)[:, None], [1.0, 2]).with_labels([(1, 0), (0, 1)], ["stay"])
    result = jb.sweep(mdp, {"horizon": [1]}, solver=jb.solve_finite, states=(0, 1))
    assert result.states == ((0, 1),) and result.value_of(1).tolist() == [2]
    with pytest.raises(jb.ModelError, match="kept no state 0"):
        result.value_of(0)


def sweep_on_three_devices():
    grids = {"discount": [0.5, 0.9, 0.99, 2.0, 0.0]}
    result = jb.sweep(build_one_state(), grids, shard=True)
    assert jax.device_count() == 3
    assert result.converged.tolist() == [True, True, True, False, True]
    assert_allclose(result.value_of(0), [2, 10, 100, np.nan, 1])


def test_blocks_are_sharded_over_devices():
    with child(sweep_on_three_devices, devices=3) as process:
        finish(process)
