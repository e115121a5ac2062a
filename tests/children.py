"""Running a function of a test module in a process of its own, with its own number of devices."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def child(function, *arguments, devices=1):
    """Start `function(*arguments)` with float64 on. The process ends with the block."""
    # Traffic between children stays on loopback, whatever proxy the machine has.
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    env |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices), "JAX_ENABLE_X64": "1"}
    code = f"from {function.__module__} import {function.__name__} as f; f(*{arguments!r})"
    with subprocess.Popen(
        [sys.executable, "-u", "-c", code],
        cwd=Path(__file__).parents[1],
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process):
    """Wait for a child to succeed, and give its output."""
    output, _ = process.communicate(timeout=900)
    assert process.returncode == 0, output
    return output
