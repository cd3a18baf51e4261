"""What this machine's CPU can do."""

import platform
from functools import cache
from pathlib import Path

import psutil

from qcompile.errors import InputError, QcompileError
from qcompile.runtime.devices import amx, cgroups, cores

MOST_THREADS = 256
"""IREE's limit for one queue."""

AMX_FEATURES = ("amx-int8", "amx-tile")
_AMX_FLAGS = ("amx_int8", "amx_tile")
"""Kernels for AMX ask Linux for its registers, so no other system may run them."""

_CPUINFO = Path("/proc/cpuinfo")
_LINUX_NAMES = {"amd64": "x86_64", "arm64": "aarch64"}
_LLVM_NAMES = {
    "abm": "lzcnt",
    "amx_int8": "amx-int8",
    "amx_tile": "amx-tile",
    "asimddp": "dotprod",
    "avx512_vnni": "avx512vnni",
    "avx_vnni": "avxvnni",
    "bmi1": "bmi",
}
"""The CPU features that LLVM names differently from Linux."""


def architecture() -> str:
    """Return the CPU's architecture, such as x86_64 or aarch64."""
    machine = platform.machine().lower()
    return _LINUX_NAMES.get(machine, machine)


@cache
def cpuinfo() -> dict[str, str]:
    """Return the fields of the first processor in /proc/cpuinfo, or on another system its name and its flags."""
    if not psutil.LINUX:
        import archspec.cpu

        family = archspec.cpu.host()
        return {"model name": family.name, "flags": " ".join(family.features.difference(_AMX_FLAGS))}
    if not _CPUINFO.exists():
        raise QcompileError(f"cannot read the CPU's features from {_CPUINFO}. Mount /proc")
    first_processor = _CPUINFO.read_text().split("\n\n")[0]
    fields = (line.partition(":") for line in first_processor.splitlines())
    return {name.strip(): value.strip() for name, _, value in fields}


def model() -> str:
    """Return the CPU's product name, or its architecture if Linux gives none."""
    return cpuinfo().get("model name", architecture())


def cpu_features() -> frozenset[str]:
    """Return the CPU's instruction set extensions, by LLVM's names."""
    flags = cpuinfo().get("flags") or cpuinfo().get("Features", "")
    features = frozenset(_LLVM_NAMES.get(flag, flag) for flag in flags.split())
    if features.issuperset(AMX_FEATURES) and amx.is_faulty():
        return features.difference(AMX_FEATURES)
    return features


def usable_features() -> frozenset[str]:
    """Return `cpu_features`, without AMX if the system gives no permission for it."""
    features = cpu_features()
    if features.issuperset(AMX_FEATURES) and amx.is_refused():
        return features.difference(AMX_FEATURES)
    return features


def default_threads() -> int:
    """Count the fast cores that this process may use. More threads than its cgroup has time for would stall."""
    count = len(cores.fast_cores())
    return min(count, cgroups.cpu_limit() or count)


def choose_threads(threads: int | None) -> int:
    """Return the checked number of threads, or the default for None."""
    if threads is None:
        return min(default_threads(), MOST_THREADS)
    if not isinstance(threads, int) or not 1 <= threads <= MOST_THREADS:
        raise InputError(f"threads must be a whole number from 1 to {MOST_THREADS} (IREE's limit), not {threads!r}")
    return threads


def memory_bytes() -> int:
    """Return the most memory that this process may use."""
    total: int = psutil.virtual_memory().total
    return min(total, cgroups.memory_limit() or total)
