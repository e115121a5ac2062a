"""Initialization of a multi-process run, and collective operations on host data."""

import os
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
lazy from jax._src import distributed, xla_bridge
lazy from jax.experimental.multihost_utils import broadcast_one_to_all, process_allgather
lazy from jaxlib import _jax, xla_client

from jaxbellman.errors import ModelError

_LOOPBACK_HOST = re.compile(r"localhost|127(\.\d+){3}|\[::1\]", re.IGNORECASE)
_MAX_MESSAGE_BYTES = 2048


def start_processes(
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    **options: Any,
) -> None:
    """Connect this process to the others. Call it in each, before any other use of JAX.

    `jax.distributed.initialize` takes omitted arguments from its environment variables or from
    the cluster manager, and under `srun` assigns one GPU to each task. In addition, if all
    processes share a machine, the coordinator and the CPU collectives bind to loopback only.

    Args:
        coordinator: "host:port", on which process 0 listens.
        num_processes: the number of processes.
        process_id: the index of this process, from 0.
        **options: passed to `jax.distributed.initialize`, such as `local_device_ids`.

    Raises:
        ModelError: if an argument is invalid, or is omitted and cannot be detected.

    Example:
        >>> jb.start_processes()  # under srun  # doctest: +SKIP
        >>> jb.start_processes("node1:7777", 4, process_id)  # doctest: +SKIP
    """
    coordinator = coordinator or _get_default_coordinator()
    host, _, port = (coordinator or "").rpartition(":")
    if coordinator and not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise ModelError(f"coordinator is {coordinator!r}. It must be 'host:port'.")
    is_loopback = _LOOPBACK_HOST.fullmatch(host)
    if is_loopback and "JAX_COORDINATOR_BIND_ADDRESS" not in os.environ:
        options.setdefault("coordinator_bind_address", coordinator)
    try:
        jax.distributed.initialize(coordinator, num_processes, process_id, **options)
    except ValueError as error:
        raise ModelError(
            f"{error} Give coordinator, num_processes and process_id, or start under srun."
        ) from error
    if is_loopback and jax.config.values["jax_cpu_collectives_implementation"] == "gloo":
        _bind_cpu_collectives(host.strip("[]"))


def _get_default_coordinator() -> str | None:
    """Return the configured address, loopback for a single-node Slurm step, or else None."""
    if address := os.environ.get("JAX_COORDINATOR_ADDRESS"):
        return address
    if os.environ.get("SLURM_STEP_NUM_NODES") != "1":
        return None
    # The default is the port that JAX derives from the job, so that jobs on a node do not collide.
    port = os.environ.get("JAX_COORDINATOR_PORT") or 61440 + int(os.environ["SLURM_JOB_ID"]) % 4096
    return f"127.0.0.1:{port}"


def _bind_cpu_collectives(host: str) -> None:
    """Bind Gloo to `host`. It defaults to the external address, and JAX has no option for it."""

    def create_client() -> xla_client.Client:
        client = distributed.global_state.client
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(client, hostname=host))

    xla_bridge.register_backend_factory("cpu", create_client, priority=0, fail_quietly=False)


def is_multi_process(mesh: Mesh | None) -> bool:
    """Return whether `mesh` contains devices of other processes."""
    return mesh is not None and mesh.is_multi_process


def is_primary_process(mesh: Mesh | None) -> bool:
    """Return whether this process writes the files and reports the progress of work on `mesh`."""
    return not is_multi_process(mesh) or jax.process_index() == 0


def broadcast_from_primary[Tree](mesh: Mesh | None, arrays: Tree) -> Tree:
    """Return the primary process's `arrays`, whose shapes must be equal in all processes."""
    return broadcast_one_to_all(arrays) if is_multi_process(mesh) else arrays


def gather_messages(mesh: Mesh | None, message: str) -> list[str]:
    """Return the `message` of each process, truncated to `_MAX_MESSAGE_BYTES` in transit."""
    if not is_multi_process(mesh):
        return [message]
    padded = message.encode()[:_MAX_MESSAGE_BYTES].ljust(_MAX_MESSAGE_BYTES)
    with jax.core.eval_context():
        gathered = process_allgather(np.frombuffer(padded, np.uint8))
    return [row.tobytes().decode(errors="replace").rstrip() for row in gathered]


def run_collectively[Result](mesh: Mesh | None, function: Callable[[], Result]) -> Result:
    """Call `function`. An exception in one process is raised in all, which prevents a deadlock."""
    try:
        result = function()
    except Exception as error:
        gather_messages(mesh, f"{type(error).__name__}: {error}")
        raise
    for process_id, failure in enumerate(gather_messages(mesh, "")):
        if failure:
            raise ModelError(f"Process {process_id} failed with {failure}")
    return result
