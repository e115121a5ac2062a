"""Round trips through `save` and `load`, and their errors."""

import io
import json
import zipfile
from collections import namedtuple
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest

import jaxbellman as jb
from tests.forms import FORMS, functional, generate_dense_model, ragged

SUFFIXES = [".npz", ".csv", ".tsv", ".xlsx"]


def build_factored(transitions, rewards):
    next_state = np.arange(18).reshape(3, 2, 3) ** 2 % 3
    chain = np.array([[0.25, 0.75], [0.5, 0.5]], rewards.dtype)
    return jb.FactoredMDP(chain, rewards.reshape(3, 2, 3), next_state=next_state)


def build_savings(transitions, rewards):
    return jb.FactoredMDP(np.eye(2, dtype=rewards.dtype), rewards.reshape(3, 2, 3))


def get_arrays(mdp):
    table = mdp.table()
    names = "states", "actions", "rewards", "terminal", "terminal_values"
    arrays = {name: getattr(table, name) for name in names} | {"P": table.transitions.toarray()}
    return {name: array.astype(float) for name, array in arrays.items()}


def assert_round_trip(mdp, path):
    jb.save(mdp, path)
    copy = jb.load(path)
    assert (copy.num_states, copy.num_actions) == (mdp.num_states, mdp.num_actions)
    for name in "states", "actions", "transitions", "rewards", "terminal", "terminal_values":
        ours, theirs = getattr(copy.table(), name), getattr(mdp.table(), name)
        ours, theirs = (x.toarray() if hasattr(x, "nnz") else x for x in (ours, theirs))
        np.testing.assert_allclose(ours, theirs, rtol=8 * np.finfo(mdp.dtype).eps)
    return copy


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("form", [*FORMS, build_factored, build_savings])
def test_every_form_round_trips(tmp_path, form, dtype):
    mdp = form(*(array.astype(dtype) for array in generate_dense_model(0)))
    copy = assert_round_trip(mdp, tmp_path / "model.npz")
    assert (copy.dtype, copy.labels) == (dtype, None)
    assert type(copy) is type(mdp) or form in (functional, ragged)
    for suffix in SUFFIXES[1:]:
        assert_round_trip(mdp, tmp_path / f"model{suffix}")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_ragged_model_is_not_padded(tmp_path, suffix):
    rows = np.eye(200)
    rows[0] = 1 / 200
    terminal = np.arange(200) == 7
    mdp = jb.from_pairs(np.arange(200), np.zeros(200, int), rows, np.ones(200), terminal=terminal)
    mdp = mdp.with_terminal_values(2.5 * terminal)
    assert (
        type(assert_round_trip(mdp, tmp_path / f"model{suffix}")) is type(mdp) is not jb.SparseMDP
    )


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("terminal_value", [0, -4.5])
def test_terminal_values_unused_actions_and_order_are_preserved(tmp_path, suffix, terminal_value):
    # The first state is terminal and unreachable, and actions 0 and 3 are missing in the next.
    transitions = np.broadcast_to(np.eye(4)[[3, 2, 1, 1]], (4, 4, 4))
    mask = np.array([[1, 1, 1, 0], [0, 1, 1, 0], [1, 1, 0, 0], [1, 1, 1, 0]])
    mdp = jb.DenseMDP(transitions, [terminal_value, 1, 2, 0], mask=mask, terminal=[1, 0, 0, 1])
    assert_round_trip(mdp, tmp_path / f"model{suffix}")
    mdp = mdp.with_labels("wxyz", "abcd")
    assert assert_round_trip(mdp, tmp_path / f"model{suffix}").labels == mdp.labels


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    "labels",
    [
        ("NA", "007", "赤"),
        ("=SUM(A1)", "'=1", "-x"),
        ("+1", "@", "-5"),
        ("x;=1+1", "x;'=1", "＝1,@"),
        (("a", "-x"), ("a", -1), ("b;", "=")),
        ("worn", "new", "wron"),
        (0.3, 1.5, 0.1 + 0.2),
        ("1", "2", "3"),
        (1, "1", None),
        (-7, 10**20, 3),
        (0.5, -1e-7, 2.0),
        ((0, 1), (-1, ("a", 2.5)), ()),
        (" a", "", "two\r\nlines\x00"),
        ('say "a", b', "a;b\\", "#N/A"),
        ("a", "b", "A"),
        ("e\u0301", "é", "terminal"),
        (True, False, "=x"),
        (np.int64(4), np.str_("s"), namedtuple("Cell", "row column")(np.int32(1), 2)),
    ],
)
def test_labels_round_trip(tmp_path, suffix, labels):
    transitions = np.broadcast_to(np.eye(3), (3, 3, 3))
    mdp = jb.DenseMDP(transitions, np.ones((3, 3)), terminal=[0, 0, 1]).with_labels(labels, labels)
    assert assert_round_trip(mdp, tmp_path / f"model{suffix}").labels == mdp.labels


def test_version_1_archive_loads():
    mdp = jb.load(Path(__file__).with_name("red_blue_version_1.npz"))
    solution = jb.solve(mdp, 0.99)
    assert solution.value_of("start") == pytest.approx(0.915962256)
    assert solution.action_of("start") == "red"


@pytest.mark.parametrize("form", ["dense", "pairs", "factored"])
def test_version_1_archive_of_each_form_loads(tmp_path, form):
    rewards, terminal = np.array([[3.0], [7.0]]), {"terminal": [False, True]}
    arrays = {
        "dense": {"transitions": [[[0.25, 0.75]], [[0, 0]]], "rewards": rewards},
        "pairs": {"states": [0], "actions": [0], "rewards": [3.0], "num_actions": 1}
        | {"data": [0.25, 0.75], "indices": [0, 1], "indptr": [0, 2]},
        "factored": {"exogenous": [[0.25, 0.75], [0, 1]], "rewards": rewards[None]},
    }[form] | ({} if form == "factored" else terminal | {"terminal_values": [0, 7.0]})
    np.savez(tmp_path / "model.npz", **arrays, **encode_header(form=form))
    mdp = jb.load(tmp_path / "model.npz")
    assert mdp.rewards.tolist() == [[3], [7]]
    assert mdp.table().transitions.toarray()[0].tolist() == [0.25, 0.75]


def list_outcomes(mdp):
    table = mdp.table()
    matrix = table.transitions
    columns = table.entry_states, matrix.indices, table.outcome_rewards, matrix.data
    return sorted(zip(*(column.tolist() for column in columns), strict=True))


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("form", ["dense", "sparse", "pairs"])
def test_rewards_per_outcome_round_trip(tmp_path, suffix, form):
    expected = [(0, 0, 10, 0.75), (0, 1, 6, 0.25)]
    if form == "dense":
        transitions, rewards = np.tile([0.75, 0.25], (2, 2, 1)), np.tile([10.0, 6], (2, 2, 1))
        mdp = jb.DenseMDP(transitions, rewards, mask=[[1, 0], [1, 1]], terminal=[0, 1])
    else:
        expected = [(0, 0, 6, 0.25), (0, 0, 10, 0.75)]
        if form == "pairs":
            expected += [(1, state, state, 1 / 256) for state in range(256)]
        mdp = jb.from_outcomes([(s, 0, successor, p, r) for s, successor, r, p in expected])
        assert isinstance(mdp, jb.SparseMDP) == (form == "sparse")
    assert list_outcomes(assert_round_trip(mdp, tmp_path / f"model{suffix}")) == expected


@pytest.mark.parametrize("suffix", [".npz", ".csv"])
def test_save_validates_changed_leaves(tmp_path, suffix):
    mdp, path = jb.DenseMDP(np.ones((1, 1, 1)), np.ones((1, 1))), tmp_path / f"model{suffix}"
    with pytest.raises(jb.ModelError, match="sum to 0.9"):
        jb.save(eqx.tree_at(lambda m: m.transitions, mdp, 0.9 * mdp.transitions), path)
    jb.save(eqx.tree_at(lambda m: m.rewards, mdp, 5 * mdp.rewards), path)
    assert jb.load(path).rewards.tolist() == [[5]]


def test_invalid_save_raises_and_writes_nothing(tmp_path):
    mdp, path = jb.problems.forest(), tmp_path / "model.npz"
    for cause, attempt in {
        "cannot be saved: a file holds": lambda: jb.save(
            mdp.with_labels([object(), 1, 2], "ab"), path
        ),
        "inside jit": lambda: jax.eval_shape(lambda mdp: jb.save(mdp, path), mdp),
        "batch": lambda: jb.save(jax.tree.map(lambda x: np.stack([x, x]), mdp), path),
        "sum to 0": lambda: jb.save(jax.jit(jb.DenseMDP)(np.zeros((1, 1, 1)), np.ones(1)), path),
        "must end in .npz": lambda: jb.save(mdp, tmp_path / "model.umb"),
        "does not exist": lambda: jb.save(mdp, tmp_path / "nowhere" / "model.npz"),
    }.items():
        with pytest.raises(jb.ModelError, match=cause):
            attempt()
    assert not list(tmp_path.iterdir())


def test_interrupted_save_preserves_existing_file(tmp_path, monkeypatch):
    def interrupted(file, **arrays):
        file.write(b"half")
        raise KeyboardInterrupt

    path = tmp_path / "model.npz"
    jb.save(jb.problems.forest(), path)
    monkeypatch.setattr(np, "savez", interrupted)
    with pytest.raises(KeyboardInterrupt):
        jb.save(jb.problems.forest(5), path)
    assert jb.load(path).num_states == 3
    assert list(tmp_path.iterdir()) == [path]


def encode_header(**fields):
    fields = {"version": 1, "form": "dense", "labels": None} | fields
    return {"jaxbellman": np.frombuffer(json.dumps(fields).encode(), np.uint8)}


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        (encode_header(version=3), "format version 3, and this release reads versions 1 to 2"),
        ({"P": np.eye(2)}, r"\['P'\], but was not written by save"),
        (encode_header() | {"transitions": np.array([print])}, "allow_pickle"),
        (encode_header() | {"transitions": np.full((1, 1, 1), 2), "rewards": [0]}, "sum to 2"),
        (encode_header() | {"rewards": [0]}, "transitions"),
    ],
)
def test_invalid_archive_raises(tmp_path, arrays, cause):
    np.savez(tmp_path / "model.npz", **arrays)
    with pytest.raises(jb.ModelError, match=cause):
        jb.load(tmp_path / "model.npz")


def test_oversized_declared_shape_raises(tmp_path):
    np.savez(path := tmp_path / "model.npz", **encode_header())
    declared = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**3, 10**6)}
    np.lib.format.write_array_header_1_0(member := io.BytesIO(), declared)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("transitions.npy", member.getvalue())
    with pytest.raises(jb.ModelError, match="model.npz"):
        jb.load(path)


def test_excessive_compression_ratio_raises(tmp_path):
    np.savez_compressed(path := tmp_path / "model.npz", zeros=np.zeros(2**26, np.uint8))
    for suffix in (".npz", ".xlsx"):
        path = path.rename(path.with_suffix(suffix))
        with pytest.raises(jb.ModelError, match="would unpack to 67,108,992"):
            jb.load(path)


@pytest.mark.parametrize("suffix", [".npz", ".xlsx", ".umb", ".csv"])
def test_error_names_missing_or_damaged_file(tmp_path, suffix):
    path = tmp_path / f"model{suffix}"
    with pytest.raises(jb.ModelError, match=f"model{suffix}. There is no such file"):
        jb.load(path)
    jb.save(jb.problems.forest(), tmp_path / "valid.npz")
    for content in (b"", b"\x89PNG\r\n", (tmp_path / "valid.npz").read_bytes()[:-40]):
        path.write_bytes(content)
        with pytest.raises(jb.ModelError, match=f"Cannot read .*model{suffix}"):
            jb.load(path)


def test_unknown_format_or_option_raises(tmp_path):
    (tmp_path / "model.xls").touch()
    with pytest.raises(jb.ModelError, match="ends in .csv"):
        jb.load(tmp_path / "model.xls")
    jb.save(jb.problems.forest(), tmp_path / "model.csv")
    with pytest.raises(jb.ModelError, match="terminal= does not apply to a .csv"):
        jb.load(tmp_path / "model.csv", terminal="goal")
