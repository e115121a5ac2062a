"""A misspelled successor must not become a terminal state, in a table or in `from_outcomes`."""

import csv
from itertools import product

import numpy as np
import pytest

import jaxbellman as jb


def build_rows(states, successor):
    """A cycle through `states`, of which the last can also move to `successor`."""
    cycle = zip(states, [*states[1:], states[0]], strict=True)
    return [(source, "go", target, 1, 1) for source, target in cycle] + [
        (states[-1], "stop", successor, 1, 1)
    ]


def load_rows(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(
            [("state", "action", "next_state", "probability", "reward"), *rows]
        )
    return jb.load(path)


@pytest.mark.parametrize(
    ("states", "typo"),
    [
        (["1.5", "0.5"], "1.50"),
        (["2", "1"], "02"),
        (["2", "1"], "+2"),
        ([2, 1], "2.00000"),
        ([0.3, 0.2], 0.1 + 0.2),
        ([0.3, 0.2], float(np.float32(0.3))),
        ([0.0, 0.5], 0.1 + 0.2 - 0.3),
        ([(0.3, "a"), (0.3, "b")], (0.1 + 0.2, "a")),
        ([(0, 1), (1, 0)], "(np.int64(0), np.int64(1))"),
        ([(0, 1), (1, 0)], "[0,1]"),
        (["s1", "s2"], "S01"),
        (["worn", "new"], "wo\u200brn"),
        (["worn", "new"], "wron"),
        (["worn", "new"], "worn."),
        (["worn", "work"], "wornn"),
        (["broken", "new"], "brokn"),
        (["low stock", "full"], "low_stock"),
        (["café", "bar"], "cafe"),
        ([("worn", 2), ("new", 2)], ("wron", 2)),
    ],
)
def test_misspelled_successor_raises_unless_declared_terminal(tmp_path, states, typo):
    rows, path = build_rows(states, typo), tmp_path / "model.csv"
    with pytest.raises(jb.ModelError, match=r"Row 2: .*terminal=\[") as error:
        jb.from_outcomes(rows)
    assert f"{typo!r} has no rows and resembles {states[0]!r}" in str(error.value)
    with pytest.raises(jb.ModelError, match="Line 4: .* resembles .*,terminal,,,0") as error:
        load_rows(path, rows)
    assert str(states[0]) in str(error.value)
    assert jb.from_outcomes(rows, terminal=[typo]).terminal.tolist() == [False, False, True]
    declared = load_rows(path, [*rows, (typo, "terminal", "", "", 0)])
    assert declared.terminal.tolist() == [False, False, True]


def list_sequences(alphabet, max_length):
    return ["".join(item) for n in range(max_length) for item in product(alphabet, repeat=n + 1)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("states", "terminal"),
    [
        (["rr", "rb"], "rrr"),
        (list_sequences("rb", 4), "rrbrb"),
        (list_sequences("abc", 4), "abcab"),
        (["start", *list_sequences("01", 2)], "010"),
        (["s1", "s2"], "s10"),
        (["state12", "state1"], "state21"),
        (["roomA", "hall"], "roomB"),
        (["new", "old"], "sold"),
        (["s", "t"], "s'"),
        ([(1, 2), (0, 0)], (2, 1)),
        ([0.1, 0.2], 0.21),
        (["x1", "x-1.5"], "x-2"),
        ([1, "start"], -1),
        (["id 1000001", "start"], "id 1000002"),
    ],
)
def test_systematic_labels_are_inferred_terminal(tmp_path, states, terminal):
    rows = build_rows(states, terminal)
    for mdp in jb.from_outcomes(rows), load_rows(tmp_path / "model.csv", rows):
        assert np.flatnonzero(mdp.terminal).tolist() == [len(states)]


def test_short_word_with_one_edit_warns_or_raises_if_its_state_is_never_entered():
    with pytest.warns(UserWarning, match="'fail' has no transitions.*'fair'"):
        assert jb.from_outcomes(build_rows(["good", "fair"], "fail")).terminal[2]
    with pytest.raises(jb.ModelError, match="'worm' has no rows and resembles 'worn'"):
        jb.from_outcomes([("new", "run", "worm", 1, 0), ("worn", "run", "worn", 1, 0)])
