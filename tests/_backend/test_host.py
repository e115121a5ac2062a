"""The host kernels need neither JAX's CPU backend nor float64, and can be interrupted."""

import signal
import time

import jax
import numpy as np
from jax.extend.backend import register_backend_factory
from jaxlib import xla_client

import jaxbellman as jb
from tests.children import child, finish


def solve_without_cpu_backend():
    register_backend_factory("accelerator", xla_client.make_cpu_client, experimental=False)
    jax.config.update("jax_platforms", "accelerator")
    jax.config.update("jax_enable_x64", False)
    lake = jb.problems.grid_world("SFFF\nFHFH\nFFFH\nHFFG", slip=2 / 3, step_reward=0)
    solution = jb.solve(lake, 1)
    assert solution.values.dtype == np.float32
    assert abs(float(solution.values[0]) - 14 / 17) <= solution.error_bound
    try:
        jax.devices("cpu")
    except RuntimeError:
        return
    raise AssertionError("The CPU backend is available.")


def test_total_reward_is_solved_without_cpu_backend():
    with child(solve_without_cpu_backend) as process:
        finish(process)


def solve_lake_repeatedly():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    cells = np.where(np.random.default_rng(0).random((200, 200)) < 0.1, "H", ".")
    cells[-1, -1] = "G"
    lake = jb.problems.grid_world(["".join(row) for row in cells], step_reward=0)
    jb.solve(lake, 1, max_iterations=1, strict=False)
    print("started")
    while True:
        jb.solve(lake, 1)


def test_interrupt_stops_host_solve():
    with child(solve_lake_repeatedly) as process:
        while "started" not in (line := process.stdout.readline()):
            assert line, "The process ended before it started to solve."
        time.sleep(1)
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate(timeout=10)[0]
