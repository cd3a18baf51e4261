"""What this machine's CPU can do."""

import os
import platform
from functools import cache
from pathlib import Path

import psutil

from qcompile.errors import QcompileError
from qcompile.runtime.devices import cgroups

_CPUINFO = Path("/proc/cpuinfo")
_LLVM_NAMES = {"abm": "lzcnt", "asimddp": "dotprod", "avx512_vnni": "avx512vnni", "avx_vnni": "avxvnni", "bmi1": "bmi"}


def architecture() -> str:
    return platform.machine()


@cache
def cpuinfo() -> dict[str, str]:
    if not _CPUINFO.exists():
        raise QcompileError(f"cannot read the CPU's features from {_CPUINFO}: qcompile needs Linux")
    fields = (line.partition(":") for line in _CPUINFO.read_text().split("\n\n")[0].splitlines())
    return {name.strip(): value.strip() for name, _, value in fields}


def model() -> str:
    return cpuinfo().get("model name", architecture())


def cpu_features() -> frozenset[str]:
    """By LLVM's names."""
    flags = cpuinfo().get("flags") or cpuinfo().get("Features", "")
    return frozenset(_LLVM_NAMES.get(flag, flag) for flag in flags.split())


def default_threads() -> int:
    """One per physical core that this process may use. More threads than its cgroup has time for would stall."""
    allowed = len(os.sched_getaffinity(0))
    return min(allowed, psutil.cpu_count(logical=False) or allowed, cgroups.cpu_limit() or allowed)


def memory_bytes() -> int:
    """The most that this process may use."""
    total: int = psutil.virtual_memory().total
    return min(total, cgroups.memory_limit() or total)
