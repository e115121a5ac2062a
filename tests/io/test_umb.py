"""Models in the exchange format of PRISM, Storm and Modest."""

import io
import json
import sys
import tarfile
from fractions import Fraction

import numpy as np
import pytest

import jaxbellman as jb
from jaxbellman.io.files import read_model_file
from jaxbellman.io.umb import initial_states

umbi = pytest.importorskip("umbi")

DOUBLE = {"type": "double", "size": 64}
RATIONAL = {"type": "rational"}


def write_umb(path, system=None, files=None, version=1):
    """State 0 moves at random to 1 (the goal) or 2 (a deadlock), or stays. None omits a file."""
    flag = {"applies-to": ["states"], "type": {"type": "bool", "size": 1}}
    rewards = {
        "r0": {"alias": "time", "applies-to": ["states", "choices", "branches"], "type": DOUBLE},
        "steps": {"applies-to": ["states"], "type": {"type": "int", "size": 64}},
    }
    counts = {"players": 1, "states": 3, "initial-states": 1, "choices": 3, "branches": 4}
    counts |= {"choice-actions": 0, "branch-actions": 0, "observations": 0}
    index = {
        "format-version": version,
        "format-revision": 0,
        "transition-system": {f"#{name}": count for name, count in counts.items()}
        | {"time": "discrete", "branch-probability-type": DOUBLE}
        | (system or {}),
        "annotations": {"rewards": rewards, "aps": {"goal": flag}},
    }
    members = {
        "index.json": json.dumps(index).encode(),
        "state-is-initial.bin": [0b100],
        "state-to-choices.bin": [0, 2, 3, 3],
        "choice-to-branches.bin": [0, 2, 3, 4],
        "branch-to-target.bin": [1, 2, 0, 1],
        "branch-to-probability.bin": [0.25, 0.75, 1, 1],
        "annotations/aps/goal/states/values.bin": [0b010],
        "annotations/rewards/r0/states/values.bin": [100.0, 200, 0],
        "annotations/rewards/r0/choices/values.bin": [10.0, 20, 30],
        "annotations/rewards/r0/branches/values.bin": [4.0, 0, 2, 3],
        "annotations/rewards/steps/states/values.bin": [-1, -2, 0],
    } | (files or {})
    with tarfile.open(path, "w:gz") as archive:
        for name, content in members.items():
            if content is None:
                continue
            content = content if isinstance(content, bytes) else np.array(content).tobytes()
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


@pytest.fixture
def path(tmp_path):
    return write_umb(tmp_path / "model.umb")


def test_rewards_on_states_choices_and_branches_add_up(path):
    table = jb.load(path, reward="time").table()
    assert table.rewards.tolist() == [111, 122, 233]
    assert table.outcome_rewards.tolist() == [114, 110, 122, 233]
    table = jb.load(path, reward="steps", terminal="goal").table()
    assert table.rewards.tolist() == [-1, -1]
    assert table.terminal.tolist() == [False, True, True]
    assert not table.terminal_values.any()


def test_initial_states_are_reported(path):
    assert initial_states(path).tolist() == [2]
    assert read_model_file(path, reach="goal").initial_states == (2,)


def test_absent_vectors_are_zero(path):
    absent = ["rewards/r0/choices", "rewards/r0/branches", "aps/goal/states"]
    files = {f"annotations/{name}/values.bin": None for name in absent}
    write_umb(path, files=files | {"state-is-initial.bin": None})
    assert jb.load(path, reward="time").table().rewards.tolist() == [100, 100, 200]
    assert not jb.load(path, reach="goal").table().terminal_values.any()
    assert not initial_states(path).size


def load_goal_model(path, choices, **options):
    """`choices[state]` lists (reward, successors of equal probability). State 1 is the goal."""
    rewards, successors = zip(*(choice for state in choices for choice in state), strict=True)
    lengths = np.array(list(map(len, successors)))
    files = {
        "state-is-initial.bin": [1],
        "state-to-choices.bin": np.cumsum([0, *map(len, choices)]),
        "choice-to-branches.bin": np.cumsum([0, *lengths]),
        "branch-to-target.bin": np.concatenate(successors),
        "branch-to-probability.bin": np.repeat(1 / lengths, lengths),
        "annotations/rewards/r0/states/values.bin": None,
        "annotations/rewards/r0/choices/values.bin": np.array(rewards, float),
        "annotations/rewards/r0/branches/values.bin": None,
    }
    counts = {"#states": len(choices), "#choices": lengths.size, "#branches": int(lengths.sum())}
    return jb.load(write_umb(path, counts, files), reward="time", terminal="goal", **options)


WAIT = [[(0, [0]), (6, [1])], [], [(0, [1])], [(0, [1])]]
SINK = [[(2, [2]), (8, [1])], [], [(0, [2])], [(0, [1])]]
DEADLOCK = [[(2, [1, 2]), (8, [1])], [], [], [(0, [1])]]
CYCLE = [[(9, [1]), (0, [0, 2])], [], [(0, [0]), (0, [3])], [(0, [2]), (5, [1])]]
CLOSED_CYCLE = [[(0, [2]), (7, [1])], [], [(0, [3])], [(0, [2])]]


@pytest.mark.parametrize(
    ("choices", "costs"),
    [
        (WAIT, [6, 0, 0, 0]),
        (SINK, [8, 0, np.inf, 0]),
        (DEADLOCK, [8, 0, np.inf, 0]),
        (CYCLE, [5, 0, 5, 5]),
        (CLOSED_CYCLE, [7, 0, np.inf, np.inf]),
    ],
)
def test_minimum_excludes_policies_that_miss_the_goal(path, choices, costs):
    solution = jb.solve(load_goal_model(path, choices, minimise=True), 1.0)
    np.testing.assert_allclose(-solution.values, costs, atol=1e-12)
    assert solution.policy[0] == 1
    if choices is CYCLE:
        assert solution.policy[2:].tolist() == [1, 1]


@pytest.mark.parametrize("choices", [WAIT, SINK, DEADLOCK, CYCLE, CLOSED_CYCLE])
def test_maximum_is_infinite_if_a_policy_misses_the_goal(path, choices):
    with pytest.raises(jb.ModelError, match=r"\+inf"):
        jb.solve(load_goal_model(path, choices), 1.0)


def test_sink_after_the_goal_leaves_the_maximum_finite(path):
    choices = [[(2, [1]), (3, [0, 1])], [(0, [2])], [(0, [2])], [(0, [1])]]
    assert jb.solve(load_goal_model(path, choices), 1.0).values[0] == pytest.approx(6)


def test_discounted_values_do_not_require_the_goal(path):
    values = jb.solve(load_goal_model(path, SINK), 0.9).values
    np.testing.assert_allclose(values, [8, 0, 0, 0], atol=1e-12)


def test_reach_gives_a_probability(path):
    values = jb.solve(jb.load(path, reach="goal"), 1.0).values
    np.testing.assert_allclose(values, [0.25, 1, 0], atol=1e-9)


def test_rational_probabilities_are_converted(path):
    quarters = [Fraction(n, 4) for n in (1, 3, 4, 4)]
    sized = umbi.binary.SizedType(umbi.datatypes.NumericPrimitiveType.RATIONAL, 128)
    files = {"branch-to-probability.bin": umbi.binary.vector_to_bytes(quarters, sized)}
    write_umb(path, {"branch-probability-type": RATIONAL}, files)
    rows = jb.load(path, reward="time").table().transitions
    assert rows.toarray()[0].tolist() == [0, 0.25, 0.75]


@pytest.mark.parametrize(("actions", "labels"), [([1, 0, 1], ("a", "b")), ([1, 1, 0], None)])
def test_action_names_are_kept_if_unique_in_each_state(path, actions, labels):
    files = {
        "actions/choices/values.bin": np.array(actions, "<u4"),
        "actions/choices/strings.bin": b"ab",
        "actions/choices/string-mapping.bin": [0, 1, 2],
    }
    mdp = jb.load(write_umb(path, {"#choice-actions": 2}, files), reward="time")
    assert (mdp.labels and mdp.labels.actions) == labels
    assert mdp.rewards[0].tolist() == ([122, 111] if labels else [111, 122])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, r"reward= must be one of .*\['time', 'steps'\]"),
        ({"reach": "gaol"}, r"reach= must be one of .*\['goal'\], not 'gaol'"),
        ({"reach": "goal", "reward": "time"}, "no rewards"),
    ],
)
def test_invalid_option_lists_valid_names(path, options, cause):
    with pytest.raises(jb.ModelError, match=cause):
        jb.load(path, **options)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"system": {"time": "stochastic", "#players": 0}}, "CTMC"),
        ({"system": {"#players": 2, "player-names": ["a", "b"]}}, "game of 2"),
        ({"system": {"#observations": 2, "observations-apply-to": "states"}}, "partially"),
        ({"system": {"branch-probability-type": {"type": "double-interval"}}}, "interval model"),
        ({"system": {"#states": 10**15}}, "index needs 8,000,000,000,000,008"),
        ({"files": {"state-to-choices.bin": [0, 3, 2, 3]}}, "do not rise"),
        ({"files": {"branch-to-target.bin": [1, 9, 0, 1]}}, "state 0, action 0 is 9"),
        ({"files": {"padding": bytes(2**26)}}, "would unpack"),
        ({"version": 2}, "UMB version 2"),
    ],
)
def test_unsupported_or_damaged_file_raises(path, change, cause):
    with pytest.raises(jb.ModelError, match=cause):
        jb.load(write_umb(path, **change), reward="time")


def test_without_umbi_the_error_names_it(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "umbi", None)
    with pytest.raises(jb.ModelError, match="pip install umbi"):
        jb.load(path)


@pytest.mark.parametrize("name", ["small-test.umb", "wlan0-2-2.umb"])
def test_samples_agree_with_umbi(data, name, monkeypatch):
    # Some releases of umbi fail on the states' variables, which are not compared.
    monkeypatch.setattr(umbi.umb.umb_to_tar.UmbDecoder, "read_valuation_files", lambda *_: None)
    expected, table = umbi.umb.read(data / "umb" / name), jb.load(data / "umb" / name).table()
    choices = len(expected.choice_to_branches) - 1
    branch_choices = np.repeat(np.arange(choices), np.diff(expected.choice_to_branches))
    rows = np.zeros((choices, table.terminal.size))
    np.add.at(rows, (branch_choices, expected.branch_to_target), expected.branch_to_probability)
    rewards = (
        expected.annotations.get("rewards", {}).get("weights", {}).get("choices", [0] * choices)
    )
    states = np.repeat(np.arange(table.terminal.size), np.diff(expected.state_to_choices))
    order = np.lexsort((expected.choice_to_choice_action or np.arange(choices), states))
    np.testing.assert_array_equal(table.states, states)
    np.testing.assert_allclose(table.transitions.toarray(), rows[order])
    np.testing.assert_allclose(table.rewards, np.array(rewards)[order])
