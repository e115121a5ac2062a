"""The experiments, their configs and their output directories."""

import json
import tomllib
from pathlib import Path

import numpy as np
import pytest

import jaxbellman as jb
from experiments import (
    bus_engines,
    convergence,
    grid_equations,
    inverse_rl,
    planning_layer,
    sine_fixed_point,
)
from experiments.common import parse_arguments

CONFIGS = Path(__file__).parents[2] / "configs"
HEADER = "group,bus_id,period,state,decision,usage"


def run_experiment(experiment, output_directory, *flags):
    name = experiment.__name__.rpartition(".")[2]
    experiment.main(
        [str(CONFIGS / f"{name}.toml"), "--output", str(output_directory), *map(str, flags)]
    )
    assert (output_directory / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    return json.loads((output_directory / "results.json").read_text("utf-8"))["results"]


def test_bus_estimates_match_rusts_table_ix(data, tmp_path):
    results = run_experiment(
        bus_engines, tmp_path, "--data", data / "rust1987.csv", "--bootstrap", 3
    )
    fixed, full = results["increments fixed"], results["full likelihood"]
    np.testing.assert_allclose(results["increments"], np.array([1682, 2555, 55]) / 4292)
    np.testing.assert_allclose(fixed["costs"], [10.0749422, 2.2930930], rtol=0, atol=1e-6)
    assert fixed["log-likelihood"] == pytest.approx(-163.5842837, abs=1e-7)
    assert np.round(fixed["Hessian errors"], 3).tolist() == [1.351, 0.554]
    # The maximum has θ = 2.29305, halfway between two of the printed digits.
    np.testing.assert_allclose(full["costs"], [10.0750, 2.2930], rtol=0, atol=6e-5)
    assert np.round(full["score errors"], 3).tolist() == [1.582, 0.639]
    assert round(full["log-likelihood"], 3) == -3304.155


def test_simulated_records_recover_the_true_costs():
    config = bus_engines.Config(buses=2000)
    fit, increments = bus_engines.fit_two_step(
        bus_engines.simulate_records(config), config.discount
    )
    assert (np.abs(fit.params - np.array(config.true_costs)) < 3 * fit.standard_errors).all()
    assert (fit.standard_errors < 0.2).all()
    np.testing.assert_allclose(increments, [0.3919, 0.5953, 0.0128], atol=0.005)


def test_bus_model_has_the_expected_table():
    table = jb.problems.bus_engines(7, 2, [0.25, 0.75], bins=3).table()
    np.testing.assert_allclose(table.rewards, [0, -7, -0.002, -7, -0.004, -7])
    new = [0.25, 0.75, 0]
    expected = [new, new, [0, 0.25, 0.75], new, [0, 0, 1], new]
    np.testing.assert_array_equal(table.transitions.toarray(), expected)


def test_the_grid_experiment_matches_sutton_and_barto(tmp_path):
    results = run_experiment(grid_equations, tmp_path)
    rows = [results[name]["values"][0] for name in ("expectation", "optimality")]
    assert np.round(rows, 1).tolist() == [[3.3, 8.8, 4.4, 5.3, 1.5], [22, 24.4, 22, 19.4, 17.5]]


def test_the_sine_experiment_stops_far_from_zero(tmp_path):
    results = run_experiment(sine_fixed_point, tmp_path)
    assert results["step"] <= 1e-6 and results["x"] == pytest.approx(0.018, abs=5e-4)


def test_every_method_of_the_convergence_experiment_reaches_rounding_error(tmp_path):
    results = run_experiment(convergence, tmp_path, "--side", "3")
    assert len(results) == 4
    assert all(row["error"] <= row["error_bound"] < 1e-9 for row in results.values())


def test_records_in_spreadsheet_format_are_read(tmp_path):
    text = "\ufeffBuses\r\n\r\nGroup;Bus ID;Period;State;Decision;Usage\r\n4;7;0;0;0;\r\n;;\r\n"
    (path := tmp_path / "buses.csv").write_bytes(f"{text}4;7;1;2,0; 1;2\r\n3;8;1;0;0;0".encode())
    assert np.ravel(bus_engines.read_records(path, [4])).tolist() == [7, 2, 1, 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{HEADER}\n4,7,1,90,0,1", "Line 2: state is '90'"),
        (f"{HEADER}\n4,7,1,3,0", "Line 2: usage is ''"),
        (f"{HEADER}\n4,7,1,3,0,1,5", "Line 2 has 7 cells"),
        (f"{HEADER}\n4,7,1,3,0,1\n4,7,1,3,0,1", "Line 3 repeats"),
        (f"{HEADER}\n3,7,1,3,0,1", "no records of group 4"),
        ("state,decision\n1,0", "header"),
    ],
)
def test_invalid_records_raise_with_the_line_number(tmp_path, text, message):
    (path := tmp_path / "buses.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        bus_engines.read_records(path, [4])


def test_inverse_rl_recovers_the_rewards(tmp_path):
    results = run_experiment(
        inverse_rl, tmp_path, "--layout", ".~G\n.,.", "--demonstrations", 20, 5000
    )
    errors = np.abs(np.subtract(results["learned rewards"], [-0.1, -0.6, -0.1, -0.3, -0.1]))
    assert (errors < 4 * np.array(results["standard errors"])).all() and errors.max() < 0.05
    assert results["fits"][-1]["regret"] < 1e-9 < results["expert's regret"]


def test_the_planner_learns_more_than_the_network_alone(tmp_path):
    flags = "--rooms 4 --steps 100 --channels 8 --training-mazes 100 --test-mazes 16"
    scores = run_experiment(planning_layer, tmp_path, *flags.split())["unseen mazes"]
    assert scores["with planner"]["reaches goal"] > 0.9 > scores["without planner"]["reaches goal"]


@pytest.mark.parametrize("experiment", [bus_engines, inverse_rl, planning_layer])
def test_each_config_file_states_the_defaults(experiment):
    text = (CONFIGS / f"{experiment.__name__.rpartition('.')[2]}.toml").read_text("utf-8")
    assert experiment.Config(**tomllib.loads(text)) == experiment.Config()


def test_earlier_results_are_kept_without_overwrite(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def get_directory(*flags):
        return parse_arguments("study", bus_engines.Config, flags)[1]

    (get_directory() / "results.json").touch()
    assert get_directory() == Path("results/study-2")
    assert get_directory("--overwrite") == Path("results/study")
    with pytest.raises(SystemExit):
        get_directory("--output", "results/study")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("discuont = 0.9", "mean 'discount'"),
        ("discount = 2", "discount has the value 2"),
        ("=", "line 1"),
    ],
)
def test_invalid_config_exits_with_a_message(tmp_path, capsys, text, message):
    (path := tmp_path / "study.toml").write_text(text)
    with pytest.raises(SystemExit):
        parse_arguments("study", bus_engines.Config, [str(path), "--output", str(tmp_path / "out")])
    assert message in capsys.readouterr().err
