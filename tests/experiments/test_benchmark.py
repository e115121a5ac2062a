"""A scaled-down run of the benchmark, which checks results and not times."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from experiments.benchmark.contenders import jaxbellman, quantecon
from experiments.benchmark.workloads import compute_error, get_workloads

SMALL_WORKLOADS = get_workloads(None, scale=0.02)


def test_command_writes_tables_json_and_chart(tmp_path):
    options = "finite", "--scale", "0.02", "--peers", sys.executable, "--output", tmp_path
    command = [sys.executable, "-m", "experiments.benchmark", *options]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
    (row,) = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert [run["error"] <= 1e-6 for run in row["ours"] + row["peers"]] == [True, True]
    assert "QuantEcon (backward induction)" in (tmp_path / "tables.md").read_text("utf-8")
    assert (tmp_path / "ratios.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["savings", "epidemic-shuffled", "slips"])
def test_jaxbellman_and_quantecon_solve_the_same_model(name):
    workload, model = SMALL_WORKLOADS[name], SMALL_WORKLOADS[name].model()
    actual, expected = (
        contender.prepare_call(workload, model, "PI")() for contender in (jaxbellman, quantecon)
    )
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6)
    assert (
        compute_error(workload, model, actual)
        <= 1e-6
        < compute_error(workload, model, actual + 2e-6)
    )
