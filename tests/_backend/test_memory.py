"""The memory check under cgroup and resource limits."""

import sys

import jax
import psutil
import pytest

import jaxbellman as jb
from jaxbellman._backend import memory
from tests.children import child, finish


@pytest.mark.parametrize(
    ("memberships", "files", "expected"),
    [
        ("0::/", {"memory.max": "2000"}, [2000]),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": "3000"}, [3000]),
        ("1:cpu:/other\n4:memory:/job\n0::/", {"memory/job/memory.limit_in_bytes": "40"}, [40]),
        ("4:memory:/docker/1f", {"memory/memory.limit_in_bytes": "5000"}, [5000]),
        (None, {}, []),
    ],
    ids=["v2 container", "v2 ancestor", "v1", "v1 container", "no cgroups"],
)
def test_cgroup_limits_are_read_from_every_level(tmp_path, memberships, files, expected):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    if memberships:
        contents["proc/self/cgroup"] = memberships
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(memory.read_cgroup_limits(tmp_path)) == expected


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="cgroups limit host memory only")
def test_array_above_the_cgroup_limit_is_refused(monkeypatch):
    monkeypatch.setattr(memory, "read_cgroup_limits", lambda: [2**63, 10**9])
    memory.check_memory(4 * 10**8, "The array", "")
    with pytest.raises(jb.ModelError, match=r"takes 0\.6 GB.*limit is 1\.0 GB"):
        memory.check_memory(6 * 10**8, "The array", "")


def solve_under_address_space_limit():
    mdp, process = jb.problems.forest(), psutil.Process()
    jax.device_put(0.0).block_until_ready()
    limit = process.memory_info().vms + 2**29
    process.rlimit(psutil.RLIMIT_AS, (limit, limit))
    # 0.36 GB, of which two copies are below the limit but above the unmapped remainder.
    with pytest.raises(jb.ModelError, match="memory limit is 0"):
        jb.solve_finite(mdp, 10**7)


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
def test_horizon_above_the_address_space_limit_is_refused():
    with child(solve_under_address_space_limit) as process:
        finish(process)
