"""The settings that `start_processes` produces. JAX's runtime is mocked, so no socket is opened."""

import os
from unittest.mock import Mock

import jax
import pytest
from jax._src import distributed

import jaxbellman as jb
from jaxbellman._backend import processes

SLURM = {
    "SLURM_JOB_ID": "3",
    "SLURM_STEP_NODELIST": "node[1-4]",
    "SLURM_STEP_NUM_NODES": "4",
    "SLURM_NTASKS": "8",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "1",
}
SINGLE_NODE = SLURM | {"SLURM_STEP_NODELIST": "node1", "SLURM_STEP_NUM_NODES": "1"}
PORT, ADDRESS = {"JAX_COORDINATOR_PORT": "7001"}, {"JAX_COORDINATOR_ADDRESS": "node2:7002"}
BIND_ADDRESS = {"JAX_COORDINATOR_BIND_ADDRESS": "127.0.0.2:7000"}


@pytest.fixture
def runtime(monkeypatch):
    """JAX's own argument resolution, with mocks for its service, client and configuration."""
    runtime = Mock()
    monkeypatch.setattr(distributed, "global_state", distributed.State())
    monkeypatch.setattr(distributed, "_jax", runtime)
    monkeypatch.setattr(distributed.config, "update", runtime.update_config)
    monkeypatch.setattr(distributed.xla_bridge, "backends_are_initialized", lambda: False)
    monkeypatch.setattr(processes, "_bind_cpu_collectives", runtime.bind_cpu_collectives)
    return runtime


@pytest.mark.parametrize(
    ("arguments", "environment", "address", "bind_address"),
    [
        ((), SLURM, "node1:61443", "[::]:61443"),
        ((), SLURM | PORT, "node1:7001", "[::]:7001"),
        ((), SINGLE_NODE, "127.0.0.1:61443", "127.0.0.1:61443"),
        ((), SINGLE_NODE | PORT, "127.0.0.1:7001", "127.0.0.1:7001"),
        ((), SINGLE_NODE | ADDRESS, "node2:7002", "[::]:7002"),
        (("node3:7000", 8, 0), SLURM | ADDRESS, "node3:7000", "[::]:7000"),
        (("127.0.0.1:7000", 8, 0), SINGLE_NODE | BIND_ADDRESS, "127.0.0.1:7000", "127.0.0.2:7000"),
    ],
)
def test_slurm_task_gets_the_configured_address_and_one_gpu(
    monkeypatch, runtime, arguments, environment, address, bind_address
):
    monkeypatch.setattr(os, "environ", environment)
    jb.start_processes(*arguments)
    assert runtime.get_distributed_runtime_client.call_args.args == (address, 0)
    assert runtime.get_distributed_runtime_service.call_args.args == (bind_address, 8)
    runtime.update_config.assert_any_call("jax_cuda_visible_devices", "1")
    assert runtime.bind_cpu_collectives.called == address.startswith("127.0.0.1")


def test_address_variable_replaces_the_coordinator_argument(monkeypatch, runtime):
    monkeypatch.setattr(os, "environ", ADDRESS)
    jb.start_processes(num_processes=2, process_id=1, cluster_detection_method="deactivate")
    assert runtime.get_distributed_runtime_client.call_args.args == ("node2:7002", 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((), "srun"), (("127.0.0.1", 2, 0), "host:port"), (("node1:7000", 2, 2), "process_id=2")],
)
def test_invalid_arguments_raise_model_error(monkeypatch, runtime, arguments, message):
    monkeypatch.setattr(os, "environ", {})
    with pytest.raises(jb.ModelError, match=message):
        jb.start_processes(*arguments, cluster_detection_method="deactivate")
    assert not jax.distributed.is_initialized()
