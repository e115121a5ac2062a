"""Times one solver on one workload, in a process of its own, and prints a JSON line a setting."""

import faulthandler
import json
import os
import sys
from importlib import import_module
from pathlib import Path
from statistics import median
from time import perf_counter

from experiments.benchmark.workloads import compute_error, get_workloads

# The timeout of a setting's first call is the base plus the factor times the best peer's time.
_TIMEOUT_BASE_SECONDS, _TIMEOUT_FACTOR = 6.0, 1.5


def main(name, solver, data, scale, skip_count, best_seconds):
    """Measure the settings after the first `skip_count`, given the best peer's time so far."""
    # Solvers print to stdout, so redirect it and keep the original descriptor for results.
    results = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    workload = get_workloads(data and Path(data), scale)[name]
    model, contender = workload.model(), import_module(f"experiments.benchmark.contenders.{solver}")
    for setting in contender.list_settings(workload, model)[skip_count:]:
        print(json.dumps({"setting": setting}), file=results)
        measurements = _measure_setting(
            contender, workload, model, setting, best_seconds, solver != "jaxbellman"
        )
        # An inaccurate result counts as the best time only if no peer's result is accurate.
        measurements["near"] = measurements["error"] < 1000 * workload.tol
        print(json.dumps(measurements), file=results)
        best_seconds = (
            min(best_seconds, measurements["seconds"]) if measurements["near"] else best_seconds
        )


def _measure_setting(contender, workload, model, setting, best_seconds, is_peer):
    run, construction_seconds = _time_call(contender.prepare_call, workload, model, setting)
    if best_seconds < float("inf"):
        faulthandler.dump_traceback_later(
            _TIMEOUT_BASE_SECONDS + _TIMEOUT_FACTOR * best_seconds, exit=True
        )
    result, first_call_seconds = _time_call(run)
    faulthandler.cancel_dump_traceback_later()
    times, solve_bytes = [first_call_seconds] if is_peer and first_call_seconds > 10 else [], 0
    while _needs_more_runs(times, best_seconds):
        if getattr(contender, "SINGLE_USE", False):
            run = contender.prepare_call(workload, model, setting)
        Path("/proc/self/clear_refs").write_text("5")
        initial_bytes = _read_memory_bytes("VmRSS")
        times.append(_time_call(run)[1])
        solve_bytes = max(solve_bytes, _read_memory_bytes("VmHWM") - initial_bytes)
    return {
        "seconds": median(times),
        "runs": len(times),
        "construction": construction_seconds,
        "first": first_call_seconds,
        "peak_bytes": _read_memory_bytes("VmHWM"),
        "solve_bytes": solve_bytes,
        "error": float(compute_error(workload, model, result)),
    }


def _needs_more_runs(times, best_seconds):
    """Require five runs and 0.5 s in total, or one run if it is slow or twice the best time."""
    if times and (min(times) > 10 or min(times) > 2 * best_seconds):
        return False
    return len(times) < 5 or (sum(times) < 0.5 and len(times) < 500)


def _time_call(function, *arguments):
    start = perf_counter()
    return function(*arguments), perf_counter() - start


def _read_memory_bytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
