import errno
import io
import subprocess
import sys
import tomllib
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import sparse
from typer.testing import CliRunner

import jaxbellman as jb
from jaxbellman.cli import main
from jaxbellman.cli.app import app
from jaxbellman.cli.config import Config
from jaxbellman.io.tables import write_table
from tests.io.test_umb import write_umb

CONFIGS = Path(__file__).parents[2] / "configs"
RED_BLUE = CONFIGS / "red_blue.toml"
# Puterman's two states, the second of which has one action.
TABLE = """state,action,next_state,probability,reward
{0},{2},{0},0.5,5
{0},{2},{1},0.5,5
{0},leave,{1},1,10
{1},{2},{1},1,-1
"""
BUILDER = """
import jaxbellman as jb
from pathlib import Path

def build(reward=1.0, kind="plain"):
    if kind == "last" and Path("interrupt").exists():
        raise KeyboardInterrupt
    return jb.DenseMDP([[[1.0]]], [reward / {"zero": 0}.get(kind, 1)])
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("model.csv").write_text(TABLE.format("low", "high", "stay"))
    Path("mine.py").write_text(BUILDER)


def run_command(command_line, *extra_arguments, exit_code=0, figures=False):
    arguments = [*command_line.split(), *map(str, extra_arguments)]
    figure_flags = [] if figures or arguments[0] == "problems" else ["--no-figures"]
    result = CliRunner().invoke(app, arguments + figure_flags, catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


def read_results(name, file="values.csv"):
    return pd.read_csv(Path("results", name, file), keep_default_na=False, na_values=[""])


def test_label_outside_the_stdout_encoding_is_escaped(monkeypatch):
    Path("m.csv").write_text("state,action,next_state,probability,reward\n赤,stay,赤,1,1\n")
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    monkeypatch.setattr(
        sys, "argv", ["jaxbellman", "solve", "m.csv", "--discount", "0.5", "--no-figures"]
    )
    with pytest.raises(SystemExit, match="0"):
        main()
    assert rb"\u8d64" in terminal.buffer.getvalue()
    assert read_results("m").state[0] == "赤"


def test_solve_prints_before_it_imports_pandas_or_matplotlib():
    script = (
        "import sys, jaxbellman.cli.single as single, jaxbellman.cli as cli\n"
        "resolve_settings = single.resolve_settings\n"
        "def check_imports(*arguments):\n"
        "    assert not {'pandas', 'matplotlib', 'optax'} & sys.modules.keys()\n"
        "    return resolve_settings(*arguments)\n"
        "single.resolve_settings = check_imports\n"
        "cli.main()"
    )
    command = [sys.executable, "-c", script, "solve", RED_BLUE]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "V(start) = 0.915962" in output and "Error bound: " in output
    assert ["b", "0.607662", "red"] in [line.split() for line in output.splitlines()]
    values = read_results("red_blue")
    assert abs(values.value[0] - 0.915962256) <= values.error_bound[0] < 1e-9
    assert Path("results/red_blue/values.png").stat().st_size > 1000


def test_every_key_has_a_flag_that_overrides_the_config():
    flags = CliRunner().invoke(app, ["sweep", "-h"], env={"COLUMNS": "200"}).output
    flags += CliRunner().invoke(app, ["solve", "-h"], env={"COLUMNS": "200"}).output
    for key in Config.model_fields.keys() - {"format", "versions"}:
        assert f"--{key.replace('_', '-')[:4]}" in flags
    assert "V(start) = 0.125000" in run_command("solve --discount 0.5 --param noise=0", RED_BLUE)


def test_earlier_results_are_kept_and_the_resolved_config_runs_again():
    run_command("solve model.csv --discount 0.95")
    assert "earlier results" in run_command("solve model.csv --discount 0")
    assert_allclose(read_results("model").value, [-60 / 7, -20])
    assert_allclose(read_results("model/run-2").value, [10, -1])
    resolved = tomllib.loads(Path("results/model/resolved.toml").read_text())
    assert resolved["format"] == 1 and {"jax", "jaxbellman"} <= resolved["versions"].keys()
    Path("results/model/run-2/notes.txt").write_text("mine")
    run_command("solve results/model/resolved.toml --output results/model/run-2 --overwrite")
    assert_allclose(read_results("model/run-2").value, [-60 / 7, -20])
    assert Path("results/model/run-2/notes.txt").read_text() == "mine"


def test_failed_solve_exits_with_3_and_replaces_nothing():
    run_command("solve forest --discount 0.9")
    output = run_command("solve forest --discount 0.9 --max-iterations 1 --overwrite", exit_code=3)
    assert "max_iterations" in output and "strict" not in output
    assert_allclose(read_results("forest").value, [26.244, 29.484, 33.484])


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir() if path.is_file()}


def test_overwrite_replaces_results_and_removes_stale_ones():
    run_command("solve model.csv --discount 0.95")
    Path("results/model/values.png").write_bytes(b"earlier figure")
    run_command("solve model.csv --discount 0 --overwrite")
    assert_allclose(read_results("model").value, [10, -1])
    assert {path.name for path in Path("results/model").iterdir()} == {
        "values.csv",
        "resolved.toml",
    }


def test_failed_table_write_keeps_the_earlier_results():
    resource = pytest.importorskip("resource")
    run_command("solve model.csv --discount 0.95")
    earlier, limits = read_files("results/model"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (16, limits[1]))
    try:
        output = run_command("solve model.csv --discount 0.5 --overwrite", exit_code=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large" in output and "No earlier file was changed" in output
    assert read_files("results/model") == earlier and not Path("results/model/run-2").exists()


def test_failed_figure_write_keeps_the_earlier_and_the_new_tables(monkeypatch):
    def raise_disk_full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    run_command("solve model.csv --discount 0.95")
    earlier = read_files("results/model")
    monkeypatch.setattr(Figure, "savefig", raise_disk_full)
    output = run_command("solve model.csv --discount 0 --overwrite", exit_code=2, figures=True)
    assert read_files("results/model") == earlier and "run-2" in output
    assert read_files("results/model/run-2").keys() == {"values.csv", "resolved.toml"}
    assert_allclose(read_results("model/run-2").value, [10, -1])


@pytest.mark.parametrize(
    "command_line",
    [
        "evaluate model.csv --discount 0.95 --policy results/model/values.csv",
        "evaluate model.csv --discount 0.95 --policy link.csv",
        "solve results/model/resolved.toml",
        "solve results/model/sweep.csv --discount 0.95",
        "solve mine.py:build --discount 0.9 --param kind=results/model/values.csv",
    ],
)
def test_overwrite_never_replaces_an_input(command_line):
    run_command("solve model.csv --discount 0.95")
    Path("results/model/sweep.csv").write_text(Path("model.csv").read_text())
    Path("link.csv").symlink_to("results/model/values.csv")
    earlier = read_files("results/model")
    assert "is an input" in run_command(f"{command_line} --output results/model --overwrite")
    assert read_files("results/model") == earlier and len(read_results("model/run-2"))


def test_resolved_config_keeps_the_order_of_the_grids():
    run_command("sweep mine.py:build --discount 0.9 --grid reward=1:2:1 --grid kind=a")
    resolved = tomllib.loads(Path("results/build-sweep/resolved.toml").read_text("utf-8"))
    grid_range = {"start": 1, "stop": 2, "count": 1, "log": False}
    assert list(resolved["grids"].items()) == [("reward", grid_range), ("kind", ["a"])]


def test_resolved_config_round_trips_any_parameter():
    run_command("solve mine.py:build --discount 0.9 --param", 'kind="a\\"\\r\\n\\u007f赤"')
    resolved = tomllib.loads(Path("results/build/resolved.toml").read_text("utf-8"))
    assert resolved["parameters"] == {"reward": 1.0, "kind": 'a"\r\n\x7f赤'}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('problem = "forest"\ndiscuont = 0.9', "Did you mean 'discount'?"),
        ('problem = "forest"\ndiscount = 0.9\nminimize = true', "Did you mean 'minimise'?"),
        ('problem = "redblue"\ndiscount = 0.9', "Did you mean 'red_blue'?"),
        ('problem = "forest"\ndiscount = 0.9\nparameters = {fier = 0}', "Did you mean 'fire'?"),
        ('problem = "forest"\ndiscount = 0.9\nparameters = {fire = "x"}', "could not be built"),
        ('problem = "forest"\ndiscount = 0.9\nparameters = {tol = 1}', "above the heading"),
        ('problem = "red_blue"\ndiscount = 0.9\nstates = ["strat"]', "Did you mean 'start'?"),
        ('problem = "forest"\ndiscount = "high"', "discount has the value 'high'"),
        ('problem = "forest"\ndiscount = true', "discount has the value True"),
        ('problem = "forest"\ndiscount = 1.01', "less than or equal to 1"),
        ('problem = "forest"\ndiscount = 0,9', "line 2"),
        ('problem = "forest"', "No discount is set"),
        ('problem = "forest"\ncriterion = "finite"', "No horizon is set"),
        ('problem = "forest"\ncriterion = "average"\ndiscount = 0.9', "does not apply"),
        ('problem = "forest"\nmodel = "model.csv"', "not problem and model"),
        ('problem = "forest"\ndiscount = 0.9\noutput = "mine.py/out"', "Cannot write results"),
        ("format = 2", "has format 2"),
        ('model = "missing.csv"\ndiscount = 0.9', "no such file"),
        ('gymnasium = "FrozenLakes-v1"\ndiscount = 0.9', "FrozenLake`"),
        ('builder = "mine.py:biuld"\ndiscount = 0.9', "Did you mean 'build'?"),
        ('builder = "gone.py:build"\ndiscount = 0.9', "gone.py: No such file"),
        ('builder = "mine.py:Path"\ndiscount = 0.9', "must return a model"),
        (
            'builder = "mine.py:build"\ndiscount = 0.9\nparameters = {kind = "zero"}',
            "mine.py, line 8: ZeroDivisionError",
        ),
    ],
)
def test_invalid_config_exits_with_2(config, message):
    Path("run.toml").write_text(config)
    assert message in run_command("solve run.toml", exit_code=2)
    assert not Path("results").exists()


def test_paths_are_relative_to_a_config_with_bom_and_crlf():
    Path("study").mkdir()
    Path("mine.py").rename("study/mine.py")
    text = 'builder = "mine.py:build"\r\ndiscount = 0.9\r\n[parameters]\r\nreward = 2\r\n'
    Path("study/run.toml").write_bytes(text.encode("utf-8-sig"))
    assert "V(0) = 20.000000" in run_command("solve study/run.toml")


def test_labels_are_escaped_on_screen_and_in_csv():
    Path("model.csv").write_text(TABLE.format("=1+1", "[bold]:smile:\x1b[2J", "@go"))
    output = run_command("solve model.csv --discount 0.95")
    assert "[bold]:smile:\\x1b[2J" in output and "\x1b" not in output
    assert read_results("model").state[0] == "'=1+1"
    run_command("evaluate model.csv --discount 0.95 --policy results/model/values.csv")
    assert_allclose(read_results("model-evaluate").value, [-60 / 7, -20])


def test_costs_are_minimised():
    run_command("solve model.csv --discount 0.5 --minimise")
    assert_allclose(read_results("model").cost, [6, -2])
    assert read_results("model").action.tolist() == ["stay", "stay"]
    run_command("solve model.csv --discount 0 --minimise --temperature 2 --overwrite")
    assert_allclose(read_results("model").cost, [-2 * np.logaddexp(-2.5, -5), -1])
    run_command("solve model.csv --horizon 1 --terminal-values 100,1 --minimise --overwrite")
    assert_allclose(read_results("model").cost, [11, 0, 100, 1])
    assert read_results("model").action[0] == "leave"
    assert "V(start) = -0.915962" in run_command("solve --minimise", RED_BLUE)


def test_negation_keeps_unavailable_actions_in_forms_without_a_table():
    def step(params, state, action, event):
        return state, 1.0, jnp.array([1.0, 2.0, -jnp.inf])[action]

    functional = jb.FunctionalMDP(step, (1,), 3, 1, tabulate=False)
    assert_allclose(functional.negate_rewards().rewards, [[-1, -2, -np.inf]])
    rewards = [1.0, -np.inf, 3.0]
    pairs = jb.from_pairs([0, 0, 0], [0, 1, 20_000], sparse.csr_array(np.ones((3, 1))), rewards)
    assert_allclose(pairs.negate_rewards().rewards[0, [0, 1, 2, -1]], [-1, -np.inf, -np.inf, -3])


def test_inferred_terminal_states_are_listed_once():
    rows = "a,go,won,0.5,1\na,go,lost,0.5,0\n"
    Path("game.csv").write_text(f"state,action,next_state,probability,reward\n{rows}")
    output = run_command("solve game.csv --discount 0.5")
    assert output.count("Read as terminal") == 1 and "'won', 'lost'" in output
    assert "Read as terminal" not in run_command("solve model.csv --discount 0.5")


def write_goal_model(path):
    """The initial state 2 waits for 0, or reaches the goal 1 for 6. State 0 earns 1 for ever."""
    pytest.importorskip("umbi")
    files = {
        "state-to-choices.bin": [0, 1, 1, 3],
        "choice-to-branches.bin": [0, 1, 2, 3],
        "branch-to-target.bin": [0, 2, 1],
        "branch-to-probability.bin": [1.0, 1, 1],
        "annotations/rewards/r0/states/values.bin": [0.0, 0, 0],
        "annotations/rewards/r0/choices/values.bin": [1.0, 0, 6],
        "annotations/rewards/r0/branches/values.bin": [0.0, 0, 0],
    }
    write_umb(path, {"#branches": 3}, files)
    return f"{path} --param reward=time --param terminal=goal --minimise"


def test_umb_minimum_excludes_policies_that_miss_the_goal_and_reports_the_initial_state():
    source = write_goal_model("goal.umb")
    output = run_command(f"solve {source} --discount 1", figures=True)
    assert "V(2) = 6.000000" in output and "The cost is inf at 1 of the states" in output
    assert_allclose(read_results("goal").cost, [np.inf, 0, 6])
    assert "V(2) = 0.000000" in run_command(f"solve {source} --discount 0.5")
    assert "V(0) = 2.000000" in run_command(f"solve {source} --discount 0.5 --state 0")


def test_umb_sweep_excludes_policies_that_miss_the_goal_only_at_discount_1():
    output = run_command(
        f"sweep {write_goal_model('goal.umb')} --grid discount=0.5,1 --no-progress", figures=True
    )
    assert output.split()[:2] == ["discount", "V(2)"]
    frame = read_results("goal-sweep", "sweep.csv")
    assert_allclose(frame.cost, [2, 0, 0, np.inf, 0, 6], atol=frame.error_bound.max())


def test_dead_end_is_printed_and_saved_as_minus_infinity():
    rows = "start,safe,goal,1,-4\nstart,risky,trap,1,0\ntrap,safe,trap,1,-1\n"
    Path("trap.csv").write_text(f"state,action,next_state,probability,reward\n{rows}")
    output = run_command("solve trap.csv --discount 1", figures=True)
    assert "V(start) = -4.000000" in output and "The value is -inf at 1 of the states" in output
    values = read_results("trap").set_index("state").value
    assert values.to_dict() == {"start": -4, "trap": -np.inf, "goal": 0}


def test_evaluate_reads_numeric_action_labels_as_labels():
    rows = "a,1,a,1,10\na,0,a,1,20\n"
    Path("numeric.csv").write_text(f"state,action,next_state,probability,reward\n{rows}")
    Path("policy.csv").write_text("state,action\na,1\n")
    assert "V(a) = 20.000000" in run_command(
        "evaluate numeric.csv --discount 0.5 --policy policy.csv"
    )


def test_average_criterion_prints_the_gain():
    Path("run.toml").write_text('problem = "forest"\ndiscount = 0.9')
    assert "gain(0) = 3.240000" in run_command("solve run.toml --criterion average")


def test_a_large_result_is_summarised():
    output = run_command("solve forest --param ages=100 --horizon 1")
    assert "Showing 15 of 100 states" in output and len(read_results("forest")) == 2 * 100


def test_solve_writes_its_checkpoint():
    assert "V(0) = 10.000000" in run_command(
        "solve mine.py:build --discount 0.9 --checkpoint saved.npz"
    )
    assert Path("saved.npz").exists()


@pytest.mark.parametrize(
    "text",
    [
        "state,action,probability\nlow,stay,0.5\nlow,leave,0.5\nhigh,stay,1\n",
        "\ufeffMy policy;;\r\nProbability;ACTION; State\r\n0,5;stay;low\r\n;;\r\n50%;Leave;low\r\n"
        "1;stay;high\r\n",
    ],
)
def test_policy_files_and_the_uniform_policy_are_evaluated(text):
    Path("policy.csv").write_bytes(text.encode())
    rows = {"state": ["low", "low", "high"], "action": ["stay", "leave", "stay"]}
    write_table(pd.DataFrame(rows | {"probability": [0.5, 0.5, 1]}), "policy.xlsx")
    for policy in ("policy.csv", "policy.xlsx", "uniform"):
        run_command("evaluate model.csv --discount 0.5 --overwrite --policy", policy)
        # V = 7.5 + 0.5 (V / 4 - 1.5)
        assert_allclose(read_results("model-evaluate").value, [54 / 7, -2])
    assert "V(low) = 8.625000" in run_command("evaluate model.csv --horizon 2 --policy policy.csv")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("state,action\nlow,stay", "no action for state 'high'"),
        ("state,action\nlow,stya\nhigh,stay", "Line 2: Unknown action 'stya'. Did you mean 'stay'"),
        ("state,action\nlow,stay\nlow,leave\nhigh,stay", "Lines 2 and 3 both list state 'low'"),
        ("state,action\nlow,stay\nhigh,leave", "state 'high', action 'leave', which is unavail"),
        ("state,action,probability\nlow,stay,0.4\nhigh,stay,1", "sum to 0.4"),
        ("state,action,probability\nlow,stay,0,5\nhigh,stay,1", "Line 2 has 4 cells"),
        ("state,action,prob\nlow,stay,0.4\nhigh,stay,1", "column prob"),
        ("low,stay\nhigh,stay", "header with state, action"),
    ],
)
def test_invalid_policy_file_exits_with_2(text, message):
    Path("policy.csv").write_text(text)
    assert message in run_command(
        "evaluate model.csv --discount 0.5 --policy policy.csv", exit_code=2
    )


def test_problems_are_listed():
    output = run_command("problems")
    assert all(name in output for name in ("red_blue", "bus_engines", "noise=0.1"))
    assert "Grid" not in output.split()
    assert "Did you mean 'forest'" in run_command("problems forrest", exit_code=2)


def test_red_blue_sweep_matches_the_closed_form():
    grid_flags = "--grid discount=0.5:0.99:4 --grid noise=0:0.5:3 --block-size 4"
    run_command(f"sweep {grid_flags}", CONFIGS / "red_blue_sweep.toml", figures=True)
    frame = read_results("red_blue_sweep", "sweep.csv")
    p, discount_cubed = 1 - frame.noise, frame.discount**3
    assert len(frame) == 4 * 3
    assert_allclose(frame.value, discount_cubed * (6 * p**2 - 4 * p**3 - 1), atol=1e-9)
    assert_allclose(frame.d_noise, -12 * discount_cubed * p * (1 - p), atol=1e-9)
    assert len([*Path("results/red_blue_sweep").glob("*.png")]) == 3


def test_frozen_lake_sweep_finds_values_and_breakpoints():
    run_command("sweep --grid discount=0.5:0.99:8", CONFIGS / "frozen_lake.toml", figures=True)
    frame = read_results("frozen_lake-sweep", "sweep.csv").query("state == 0")
    assert frame.value.iloc[-1] == pytest.approx(0.542026, abs=1e-6)
    assert frame.action.nunique() > 1 and 0 in set(
        read_results("frozen_lake-sweep", "breakpoints.csv").state
    )


def test_grid_world_config_gives_the_shortest_path_value():
    run_command("solve --param slip=0 --discount 1", CONFIGS / "grid_world.toml", figures=True)
    assert read_results("grid_world").value[0] == pytest.approx(1 - 11 * 0.02)


def test_sweep_reports_breakpoints_and_failed_points():
    output = run_command("sweep model.csv --grid discount=0.5,0.95,2 --breakpoints", exit_code=3)
    assert "Failed at discount = 2" in output and "0.909091" in output
    frame = read_results("model-sweep", "sweep.csv").query("state == 'low'")
    assert_allclose(frame.value, [9, -60 / 7, np.nan])
    (change,) = read_results("model-sweep", "breakpoints.csv").itertuples()
    assert (change.state, change.action_below, change.action_above) == ("low", "leave", "stay")


def test_an_interrupted_sweep_resumes_unless_its_model_was_edited():
    command = "sweep mine.py:build --discount 0.9 --grid kind=first,second,last --minimise"
    Path("interrupt").touch()
    run_command(command, exit_code=130)
    (checkpoint,) = Path("results/build-sweep").iterdir()
    assert len([*checkpoint.glob("*.npz")]) == 2
    Path("interrupt").unlink()

    Path("mine.py").write_text(BUILDER.replace("1.0, kind", "3.0, kind"))
    assert "Resuming" not in run_command(command)
    assert_allclose(read_results("build-sweep", "sweep.csv").cost, 30)
    Path("mine.py").write_text(BUILDER)
    assert "Resuming" in run_command(command)
    assert_allclose(read_results("build-sweep/run-2", "sweep.csv").cost, 10)
    assert not checkpoint.exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--discount 0.9", "needs a grid"),
        ("--grid discount", "NAME=VALUE"),
        ("--grid discount=0:1", "start:stop:count"),
        ("--grid discount=0:1:1e12", "grids.discount.count"),
        ("--grid discount=0:1:5:log", "above 0"),
        ("--grid discount=0.9 --grid fier=0,1", "Did you mean 'fire'"),
        ("--grid fire=0,1 --discount 0.9 --breakpoints", "discount alone"),
    ],
)
def test_invalid_sweep_exits_with_2(flags, message):
    assert message in run_command(f"sweep forest {flags}", exit_code=2)
