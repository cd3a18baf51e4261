"""Readings of the machine: what it is, its memory's speed, and this process's peak memory."""

import contextlib
import platform
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import NDArray

from qcompile.files import JsonObject
from qcompile.runtime.devices import host
from qcompile.runtime.devices.gpu_memory import GpuMemory
from qcompile.version import __version__

_BANDWIDTH_BYTES = 2**30  # More than any CPU's caches.
_BANDWIDTH_PASSES = 5


def hardware() -> JsonObject:
    """Describe the CPU, the memory and the operating system."""
    return {
        "cpu": host.model(),
        "architecture": host.architecture(),
        "physical_cores": psutil.cpu_count(logical=False),
        "logical_cores": psutil.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "system": platform.platform(),
    }


def versions(*other_packages: str) -> dict[str, str]:
    """Return the versions of qcompile, Python, the runtime's packages, and any of the others that are installed."""
    by_name = {"qcompile": __version__, "python": platform.python_version()}
    for package in ("iree-base-runtime", "numpy", *other_packages):
        with contextlib.suppress(PackageNotFoundError):
            by_name[package] = version(package)
    return by_name


def _best_seconds(one_pass: Callable[[], object]) -> float:
    seconds = []
    for _ in range(_BANDWIDTH_PASSES):
        start = time.perf_counter()
        one_pass()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def read_bandwidth(threads: int) -> float:
    """Measure the bytes read a second when each thread reads its own array from end to end, in the best pass."""
    total_bytes = min(_BANDWIDTH_BYTES, psutil.virtual_memory().available // 2, host.memory_bytes() // 4)
    item_bytes = np.dtype(np.float32).itemsize
    length = total_bytes // item_bytes // threads

    def random_array(seed: int) -> NDArray[np.float32]:
        # The pages differ from each other, so that a hypervisor cannot merge them.
        return np.random.default_rng(seed).random(length, np.float32)

    with ThreadPoolExecutor(threads) as pool:
        arrays = list(pool.map(random_array, range(threads)))
        seconds = _best_seconds(lambda: list(pool.map(np.max, arrays)))
    return item_bytes * length * threads / seconds


def gpu_bandwidth(memory: GpuMemory, capacity: int) -> float:
    """Measure the bytes read and written a second when the GPU copies a buffer, in the best pass."""
    size = min(_BANDWIDTH_BYTES, capacity // 32) // 256 * 256
    source = memory.allocate(size)
    target = memory.allocate(size)
    return 2 * size / _best_seconds(lambda: memory.copy(source, target))


def peak_ram() -> int:
    """Return this process's peak resident memory in bytes, mapped weights included.

    `getrusage` would also count the parent that started this process.
    """
    if not psutil.LINUX:  # macOS keeps no peak.
        memory = psutil.Process().memory_info()
        return int(getattr(memory, "peak_wset", memory.rss))
    status = Path("/proc/self/status").read_text()
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", status)
    return int(kibibytes) * 1024
