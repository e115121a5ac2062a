"""Time jaxbellman and its peers on the same models, and write a table, JSON and a chart."""

import argparse
import json
import math
import subprocess
import sys
from pathlib import Path

from tqdm import tqdm

from experiments.benchmark import report
from experiments.benchmark.contenders import PEERS
from experiments.benchmark.workloads import get_workloads
from experiments.common import create_output_directory


def main():
    parser = argparse.ArgumentParser("python -m experiments.benchmark", description=__doc__)
    parser.add_argument("names", nargs="*", help="workloads to run; all by default")
    parser.add_argument("--peers", help="the Python executable of the peers' environment")
    parser.add_argument("--also", help="a second Python executable, to time another JAX")
    parser.add_argument("--data", help="the directory that contains qvbs/")
    parser.add_argument("--scale", type=float, default=1, help="a factor on the model sizes")
    parser.add_argument("--output", type=Path, help="a new directory for the results")
    options = parser.parse_args()
    workloads = get_workloads(options.data and Path(options.data), options.scale)
    if unknown := set(options.names) - set(workloads):
        parser.error(f"no workload {', '.join(unknown)}; choose from {', '.join(workloads)}")
    output_directory, rows = create_output_directory("benchmark", options.output, False), []
    for name in tqdm(options.names or workloads, unit="workload", disable=None):
        rows.append(_run_workload(name, workloads[name], options))
        (output_directory / "results.json").write_text(
            json.dumps({"version": 1, "rows": rows}, indent=1)
        )
    print(table := report.format_tables(rows))
    (output_directory / "tables.md").write_text(table, encoding="utf-8")
    report.plot_ratios(rows).savefig(output_directory / "ratios.png", dpi=110)


def _run_workload(name, workload, options):
    task = {"name": name, "data": options.data, "scale": options.scale}
    executables = filter(None, (sys.executable, options.also))
    own_runs = [
        run for python in executables for run in _run_solver(python, task, "jaxbellman", [])
    ]
    peer_runs = []
    for solver in PEERS[workload.kind] if options.peers else ():
        peer_runs += _run_solver(options.peers, task, solver, peer_runs)
    metadata = {key: getattr(workload, key) for key in ("title", "target", "headline", "tol")}
    return {"name": name, **metadata, "ours": own_runs, "peers": peer_runs}


def _run_solver(python, task, solver, competing_runs):
    """Return a record for each setting. After a timeout or failure, a new worker resumes."""
    runs = []
    while True:
        best_seconds = min(
            (run["seconds"] for run in competing_runs + runs if run.get("near")), default=math.inf
        )
        request = json.dumps(
            task | {"solver": solver, "skip_count": len(runs), "best_seconds": best_seconds}
        )
        command = [python, "-m", "experiments.benchmark.worker", request]
        process = subprocess.run(command, capture_output=True, text=True)
        records = [json.loads(record) for record in process.stdout.splitlines()]
        for record in records:
            if "setting" in record:
                runs.append({"solver": solver})
            runs[-1] |= record
        if process.returncode == 0:
            return runs
        if solver == "jaxbellman" or len(records) % 2 == 0:
            sys.exit(f"{solver} failed on {task['name']}:\n{process.stderr}")
        timed_out = "Timeout (" in process.stderr
        runs[-1]["failure"] = "stopped as too slow" if timed_out else process.stderr.strip()[-200:]


if __name__ == "__main__":
    main()
