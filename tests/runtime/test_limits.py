import os
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from rlfleet.runtime import limits
from rlfleet.runtime.limits import ContainerMemory

V1_NO_LIMIT = 9223372036854771712


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Lays out /proc/self/cgroup and cgroup files on a machine of 8 cores and 10,000 free bytes."""
    monkeypatch.setattr(limits, "_PROC_SELF", tmp_path)
    monkeypatch.setattr(limits, "_CGROUP_ROOT", tmp_path / "fs")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(limits.psutil, "virtual_memory", lambda: SimpleNamespace(available=10_000))

    def lay_out(membership, files):
        (tmp_path / "cgroup").write_text(membership)
        for name, content in files.items():
            path = tmp_path / "fs" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{content}\n")

    return lay_out


@pytest.mark.parametrize(
    ("membership", "files", "cores", "threads"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 8, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 2.5, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 0.5, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 8, 8),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3, 3),
        ("1:cpu,cpuacct:/\n0::/", {"cpu/cpu.cfs_quota_us": 40, "cpu/cpu.cfs_period_us": 10}, 4, 4),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 10}, 8, 8),
    ],
)
def test_cpus_are_the_least_of_affinity_and_quotas(machine, membership, files, cores, threads):
    machine(membership, files)
    assert (limits.cpu_limit(), limits.usable_cpus()) == (cores, threads)


def test_a_system_without_proc_or_affinity_falls_back_to_the_machine(machine, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity")
    monkeypatch.setattr(os, "cpu_count", lambda: 6)
    assert limits.usable_cpus() == 6
    assert limits.container_memory() is None
    assert limits.available_memory() == 10_000
    assert limits.process_usage().memory_bytes > 1_000_000


def test_v2_working_set_leaves_out_inactive_cache(machine):
    stat = "active_file 50\ninactive_file 200\nfile_mapped 20"
    machine("0::/", {"memory.current": 700, "memory.max": 2000, "memory.stat": stat})
    assert limits.container_memory() == ContainerMemory(500, 2000)
    assert limits.available_memory() == 1530, "active cache that no program maps is free too"


def test_siblings_use_up_a_parents_limit(machine):
    parent = {"pod/memory.current": 900, "pod/memory.max": 1000}
    machine("0::/pod/own", parent | {"pod/own/memory.current": 100, "pod/own/memory.max": "max"})
    assert limits.container_memory() == ContainerMemory(100, 1000)
    assert limits.available_memory() == 100


def test_v1_container_that_is_told_the_hosts_path(machine):
    files = {
        "memory/memory.usage_in_bytes": 700,
        "memory/memory.limit_in_bytes": V1_NO_LIMIT,
        "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 200\n"
        "hierarchical_memory_limit 3000",
    }
    machine("4:memory:/docker/abc\n0::/", files)
    assert limits.container_memory() == ContainerMemory(500, 3000)


def test_v1_without_a_limit(machine):
    files = {"memory/memory.usage_in_bytes": 700, "memory/memory.limit_in_bytes": V1_NO_LIMIT}
    machine("4:memory:/", files)
    assert limits.container_memory() == ContainerMemory(700, None)


@pytest.mark.parametrize(("limit", "available"), [(1_000_000, 10_000), (600, 0)])
def test_available_memory_is_between_zero_and_the_machines(machine, limit, available):
    machine("0::/", {"memory.current": 700, "memory.max": limit})
    assert limits.available_memory() == available


def test_cpu_seconds_count_work():
    before = limits.process_usage().cpu_seconds
    until = time.process_time() + 0.05
    while time.process_time() < until:
        pass
    assert limits.process_usage().cpu_seconds >= before + 0.05


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux carries the peak over exec")
def test_the_peak_outlasts_a_free_but_not_an_exec():
    report = (
        "from rlfleet.runtime.limits import process_usage; usage = process_usage();"
        "print(usage.memory_bytes, usage.peak_memory_bytes, flush=True)"
    )
    script = (
        f"import os, sys; b'x' * int(2e8); {report};"
        f"os.execv(sys.executable, [sys.executable, '-c', {report!r}])"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    memory, peak, _, peak_after_exec = map(int, output.split())
    assert memory < 150e6
    assert peak > 200e6
    assert peak_after_exec < 150e6
