"""A container's limits, from files laid out as Linux has them under Docker, Kubernetes and systemd."""

import os

import psutil
import pytest

from qcompile.runtime.devices import cgroups, cores, host

V2 = "30 24 0:26 {root} {top} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = """37 36 0:33 {root} {top}/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct
38 36 0:34 {root} {top}/cpuset ro - cgroup cgroup rw,cpuset
40 36 0:36 {root} {top}/memory ro - cgroup cgroup rw,memory"""
GIB = 2**30


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """It has 64 cores and 256 GiB."""

    def lay_out(membership, mounts, root, files):
        (tmp_path / "cgroup").write_text(membership + "\n")
        mounts = "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n" + mounts.format(root=root, top=tmp_path / "fs") + "\n"
        (tmp_path / "mountinfo").write_text(mounts)
        for name, content in files.items():
            (tmp_path / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "fs" / name).write_text(f"{content}\n")

    memory = psutil.virtual_memory()._replace(total=256 * GIB)
    monkeypatch.setattr(cgroups, "_PROC", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(cores, "_CPUS", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    return lay_out


@pytest.mark.parametrize(
    ("membership", "mounts", "root", "files", "threads", "memory"),
    [
        ("0::/", V2, "/", {"cpu.max": "250000 100000", "memory.max": 4 * GIB}, 3, 4 * GIB),
        ("0::/", V2, "/", {"cpu.max": "max 100000", "memory.max": "max"}, 64, 256 * GIB),
        (
            "0::/a.slice/b.service",
            V2,
            "/",
            {
                "a.slice/cpu.max": "50000 100000",
                "a.slice/b.service/cpu.max": "800000 100000",
                "a.slice/memory.max": GIB,
            },
            1,
            GIB,
        ),
        (
            "4:memory:/docker/1f\n3:cpuset:/docker/1f\n2:cpu,cpuacct:/docker/1f\n0::/",
            V1,
            "/docker/1f",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": 200000,
                "cpu,cpuacct/cpu.cfs_period_us": 100000,
                "memory/memory.limit_in_bytes": 2 * GIB,
            },
            2,
            2 * GIB,
        ),
        (
            "4:memory:/\n2:cpu,cpuacct:/",
            V1,
            "/",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": -1,
                "cpu,cpuacct/cpu.cfs_period_us": 100000,
                "memory/memory.limit_in_bytes": 9223372036854771712,
            },
            64,
            256 * GIB,
        ),
    ],
    ids=["container", "no limits", "a parent's limits", "version 1", "version 1 without limits"],
)
def test_defaults_follow_the_limits(machine, membership, mounts, root, files, threads, memory):
    machine(membership, mounts, root, files)
    assert (host.default_threads(), host.memory_bytes()) == (threads, memory)


def test_a_cache_past_the_limit_is_refused(machine, refusal, tiny_artifact):
    machine("0::/", V2, "/", {"memory.max": GIB})
    assert "this process may use 1.1 GB" in refusal("run", tiny_artifact, "-p", "The", "--cache-tokens", 10**7)
