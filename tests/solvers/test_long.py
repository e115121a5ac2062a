"""Long solves: stretches, progress, checkpoints and kills."""

import re
import shutil
import signal
import time
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxbellman as jb
from jaxbellman.solvers import long
from jaxbellman.solvers.fingerprint import compute_fingerprint
from tests import forms
from tests.children import child

solve_long = partial(jb.solve_long, progress=False)
SIZE, DISCOUNT = 20, 0.999
SHORTEST_STRETCHES = jb.Tuning(stretch_entries=1, stretch_seconds=1e-9)
VALUE_ITERATION = {"method": "value_iteration", "tol": 1e-6}
# Stay for -1, or pay 1 to move towards the goal, which succeeds with a probability of 0.1.
STEP = 0.1 * DISCOUNT / (1 - 0.9 * DISCOUNT)
EXACT = -(1 - STEP ** np.arange(SIZE)) / (1 - DISCOUNT)


def build_corridor(probability=0.1, cost=1.0, dtype=np.float64):
    states = np.arange(SIZE)
    transitions = np.zeros((SIZE, 2, SIZE), dtype)
    transitions[states, :, states] = 1, 1 - probability
    transitions[states, 1, states - 1] = probability
    return jb.DenseMDP(transitions, np.full((SIZE, 2), -cost, dtype), terminal=states == 0)


def assert_certified(solution):
    assert solution.converged
    assert np.abs(solution.values - EXACT).max() <= solution.error_bound + 1e-11 <= 1.0001e-6


@pytest.fixture
def path(tmp_path):
    """A checkpoint of the corridor, after 50 iterations."""
    path = tmp_path / "runs" / "corridor.npz"
    with pytest.raises(jb.ConvergenceError, match="iteration limit"):
        solve_long(
            build_corridor(), DISCOUNT, checkpoint=path, max_iterations=50, **VALUE_ITERATION
        )
    return path


def test_shortest_stretches_change_no_iterate(capsys):
    solution = jb.solve_long(
        build_corridor(), DISCOUNT, tuning=SHORTEST_STRETCHES, **VALUE_ITERATION
    )
    assert_certified(solution)
    plain = jb.solve(build_corridor(), DISCOUNT, **VALUE_ITERATION)
    assert solution.iterations == plain.iterations
    shown = re.findall(r"Iteration (\d+), error bound (\S+), \d\d:\d\d", capsys.readouterr().err)
    assert {int(iteration) for iteration, _ in shown} == set(range(1, int(plain.iterations) + 1))
    assert float(shown[-1][1]) == pytest.approx(float(solution.error_bound), rel=0.01)


def test_default_method_with_labels_and_a_temperature_in_float32(tmp_path, capsys):
    mdp = jb.SparseMDP([[[0]] * 3], np.ones((1, 3, 1), "f4"), np.float32([[0, 1, -np.inf]]))
    for _ in range(2):
        solution = solve_long(
            mdp.with_labels("s", "abc"), 0.9, temperature=1, checkpoint=tmp_path / "run"
        )
        assert solution.values.dtype == np.float32 and solution.action_of("s") == "b"
        assert solution.value_of("s") == pytest.approx(13.132617, rel=1e-5)
    assert capsys.readouterr().err == ""


def test_discount_of_one_is_saved_at_the_end(tmp_path):
    for _ in range(2):
        solution = solve_long(build_corridor(), 1, checkpoint=tmp_path / "run", **VALUE_ITERATION)
        assert_allclose(solution.values, -10 * np.arange(SIZE), atol=1e-6)
    with pytest.raises(jb.ModelError, match="discount"):
        solve_long(build_corridor(), DISCOUNT, checkpoint=tmp_path / "run")


def test_resumed_solve_continues_from_the_checkpoint(path):
    with np.load(path) as stored:
        assert stored["iterations"] == 50
    resume = partial(solve_long, build_corridor(), DISCOUNT, checkpoint=path, **VALUE_ITERATION)
    stopped = resume(max_iterations=60, strict=False)
    direct = solve_long(
        build_corridor(), DISCOUNT, max_iterations=60, strict=False, **VALUE_ITERATION
    )
    assert stopped.status == jb.Status.ITERATION_LIMIT and stopped.iterations == 60
    assert_allclose(stopped.values, direct.values, rtol=1e-9)
    assert_certified(finished := resume())
    # A finished run needs one backup, to prove its bound again.
    assert resume(max_iterations=1).iterations == finished.iterations


def until_killed(path, during_write):
    """Solve with a write after each iteration, and wait to be killed at the fifth."""
    long._WORK_PER_WRITE = 0
    savez, writes = np.savez, []

    def slow_savez(file, **arrays):
        savez(file, **arrays)
        writes.append(None)
        if len(writes) == 5:
            if during_write:
                file.truncate(file.tell() // 2)
            print("now", flush=True)
            time.sleep(600 * during_write)
        time.sleep(0.05)

    np.savez = slow_savez
    solve_long(
        build_corridor(), DISCOUNT, checkpoint=path, tuning=SHORTEST_STRETCHES, **VALUE_ITERATION
    )


@pytest.mark.parametrize("during_write", [False, True])
def test_a_killed_run_resumes(tmp_path, during_write):
    path = tmp_path / "run.npz"
    with child(until_killed, str(path), during_write) as process:
        assert "now\n" in process.stdout
        process.send_signal(signal.SIGKILL)
        assert process.wait() == -signal.SIGKILL
    with np.load(path) as stored:
        assert stored["iterations"] >= 4
    assert not during_write or len(list(tmp_path.iterdir())) == 2
    resumed = solve_long(build_corridor(), DISCOUNT, checkpoint=path, **VALUE_ITERATION)
    assert_certified(resumed)
    assert (
        resumed.iterations == solve_long(build_corridor(), DISCOUNT, **VALUE_ITERATION).iterations
    )
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("mdp", "discount", "temperature", "difference"),
    [
        (partial(build_corridor, probability=0.1 + 1e-8), DISCOUNT, None, "transitions"),
        (partial(build_corridor, cost=1 + 1e-8), DISCOUNT, None, "rewards"),
        (partial(build_corridor, dtype=np.float32), DISCOUNT, None, "precision"),
        (build_corridor, DISCOUNT + 1e-10, None, "discount"),
        (build_corridor, DISCOUNT, 1e-6, "temperature"),
        (jb.problems.forest, DISCOUNT, None, "size"),
    ],
)
def test_another_problem_is_refused(path, mdp, discount, temperature, difference):
    before = path.read_bytes()
    with pytest.raises(jb.ModelError, match=f"another problem, which differs in its {difference}"):
        solve_long(mdp(), discount, temperature=temperature, checkpoint=path)
    assert path.read_bytes() == before


def find_differences(first, second):
    first, second = (compute_fingerprint(mdp.validate(), 0.9, None) for mdp in (first, second))
    return [name for name, mark in first.items() if not mark.matches(second[name].sums)]


def test_a_fingerprint_is_the_same_in_every_form():
    arrays = forms.generate_dense_model(0)
    for form in forms.FORMS:
        assert find_differences(forms.dense(*arrays), form(*arrays)) == []
    assert find_differences(forms.dense(*arrays), jb.shard(forms.ragged(*arrays))) == []


def test_a_step_function_that_differs_at_one_pair_of_many():
    def ring(odd):
        def step(_, state, action, event):
            return jnp.where((state == odd) & (action == 1), state, state // 2), 1.0, -action

        return jb.FunctionalMDP(step, (200_000,), 2, 1, tabulate=False)

    assert find_differences(ring(-1), ring(123_456)) == ["transitions"]


def rewritten(path, save=np.savez, **changes):
    with np.load(path) as stored:
        arrays = dict(stored) | changes
    save(path, **arrays)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_text("Results, and the only copy"), "not a checkpoint"),
        (lambda path: path.write_bytes(b""), "not a checkpoint"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "not a checkpoint"),
        (lambda path: np.savez(path, values=np.zeros(SIZE)), "not a checkpoint"),
        (partial(rewritten, save=np.savez_compressed), "not a checkpoint"),
        (partial(rewritten, values=np.array([print] * SIZE)), "not a checkpoint"),
        (partial(rewritten, values=np.full(SIZE, np.nan)), "damaged"),
        (partial(rewritten, version=3), "version 3"),
    ],
)
def test_other_files_are_left_alone(path, spoil, message):
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(jb.ModelError, match=message):
        solve_long(build_corridor(), DISCOUNT, checkpoint=path)
    assert path.read_bytes() == before


def test_a_file_that_appears_during_the_run_is_left_alone(tmp_path, monkeypatch):
    path = tmp_path / "run"
    monkeypatch.setattr("tqdm.auto.tqdm.set_postfix_str", lambda *_: path.write_text("notes"))
    with pytest.raises(jb.ModelError, match="not a checkpoint"):
        solve_long(build_corridor(), DISCOUNT, checkpoint=path, **VALUE_ITERATION)
    assert path.read_text() == "notes" and list(tmp_path.iterdir()) == [path]


def test_a_stored_file_of_version_1_still_opens(tmp_path):
    """The file holds 50 iterations. It stands for users' files: never write it again."""
    path = shutil.copy(Path(__file__).with_name("checkpoint_v1.npz"), tmp_path)
    resume = partial(solve_long, build_corridor(), DISCOUNT, checkpoint=path, **VALUE_ITERATION)
    assert_array_equal(resume(max_iterations=1, strict=False).iterations, 50)
    assert_certified(resume())


def test_bad_input(tmp_path):
    with pytest.raises(jb.ModelError, match="cannot run under jit"):
        jax.grad(lambda discount: solve_long(build_corridor(), discount).values[1])(0.9)
    with pytest.raises(jb.ModelError, match="Unknown method"):
        solve_long(build_corridor(), 0.9, method="newton", checkpoint=tmp_path / "run")
    with pytest.raises(jb.ModelError, match="from 0 to 1"):
        solve_long(build_corridor(), 1.01)
    with pytest.raises(jb.ModelError, match="not a checkpoint"):
        solve_long(build_corridor(), 0.9, checkpoint=tmp_path)
    with pytest.raises(jb.ModelError, match="overflow"):
        solve_long(build_corridor(cost=1e307), DISCOUNT, **VALUE_ITERATION)
    assert not list(tmp_path.iterdir())
