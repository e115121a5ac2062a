"""Memory limits, and the check that refuses an oversized array before it is allocated."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import jax
lazy import psutil

from jaxbellman.errors import ModelError

_MAX_UNCHECKED_BYTES = 2**28


def get_memory_limit() -> int:
    """Return the capacity of the default device in bytes, independent of its current usage.

    For a CPU, that is the minimum of the physical memory, the cgroup limits that Docker and Slurm
    set, and the resource limits that `ulimit -v` and `ulimit -d` set.
    """
    statistics = jax.local_devices()[0].memory_stats() or {}
    if statistics.get("bytes_limit"):
        return statistics["bytes_limit"]
    resource_limits = [limit for limit, _ in _get_resource_limits()]
    return min([psutil.virtual_memory().total, *read_cgroup_limits(), *resource_limits])


def check_memory(byte_count: int, description: str, advice: str) -> None:
    """Raise `ModelError` unless `byte_count` fits twice: construction holds one working copy."""
    if byte_count <= _MAX_UNCHECKED_BYTES:
        return
    limit = get_memory_limit()
    if jax.local_devices()[0].platform == "cpu":
        # Resource limits count address space, of which JAX's threads alone reserve gigabytes.
        limit = min([limit, *(max(total - used, 0) for total, used in _get_resource_limits())])
    if 2 * byte_count > limit:
        raise ModelError(
            f"{description} takes {byte_count / 1e9:,.1f} GB, and twice that to build, but the "
            f"memory limit is {limit / 1e9:,.1f} GB. {advice}"
        )


def read_cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """Yield the memory limits in bytes of this process's cgroup (v1 or v2) and of its ancestors.

    A container may mount its own cgroup as the top directory, so missing levels are skipped.
    """
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        file_name = "memory.limit_in_bytes" if controllers else "memory.max"
        cgroup = Path(path.lstrip("/"))
        for level in (cgroup, *cgroup.parents):
            # An unlimited v2 cgroup holds "max".
            with suppress(OSError, ValueError):
                yield int((root / "sys/fs/cgroup" / controllers / level / file_name).read_text())


def _get_resource_limits() -> list[tuple[int, int]]:
    """Return (limit, usage) in bytes for each finite limit on address space or data size."""
    if not hasattr(psutil, "RLIMIT_AS"):
        return []
    process = psutil.Process()
    usage = process.memory_info()
    resources = (psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)
    limits = [(process.rlimit(resource)[0], used) for resource, used in resources]
    return [(limit, used) for limit, used in limits if limit != psutil.RLIM_INFINITY]
