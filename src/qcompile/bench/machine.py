"""Readings of the machine: what it is, its memory's speed, and this process's peak memory."""

import contextlib
import platform
import re
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from qcompile.runtime.devices import host
from qcompile.runtime.devices.gpu_memory import GpuMemory
from qcompile.version import __version__

_BANDWIDTH_BYTES = 2**30  # More than any CPU's caches.


def hardware() -> dict[str, Any]:
    return {
        "cpu": host.model(),
        "architecture": host.architecture(),
        "physical_cores": psutil.cpu_count(logical=False),
        "logical_cores": psutil.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "system": platform.platform(),
    }


def versions(*others: str) -> dict[str, str]:
    found = {"qcompile": __version__, "python": platform.python_version()}
    for package in ("iree-base-runtime", "numpy", *others):
        with contextlib.suppress(PackageNotFoundError):
            found[package] = version(package)
    return found


def read_bandwidth(threads: int) -> float:
    """Bytes a second when each thread reads its own array from end to end; the best of five passes."""
    length = min(_BANDWIDTH_BYTES, psutil.virtual_memory().available // 2, host.memory_bytes() // 4) // 4 // threads
    with ThreadPoolExecutor(threads) as pool:
        # The pages differ from each other, so that a hypervisor cannot merge them.
        arrays = list(pool.map(lambda seed: np.random.default_rng(seed).random(length, np.float32), range(threads)))
        seconds = []
        for _ in range(5):
            start = time.perf_counter()
            list(pool.map(np.max, arrays))
            seconds.append(time.perf_counter() - start)
    return 4 * length * threads / min(seconds)


def gpu_bandwidth(memory: GpuMemory, capacity: int) -> float:
    """Bytes read and written a second when the GPU copies a buffer; the best of five passes."""
    size = min(_BANDWIDTH_BYTES, capacity // 32) // 256 * 256
    source, target, seconds = memory.allocate(size), memory.allocate(size), []
    for _ in range(5):
        start = time.perf_counter()
        memory.copy(source, target)
        seconds.append(time.perf_counter() - start)
    return 2 * size / min(seconds)


def peak_ram() -> int:
    """Mapped weights count. `getrusage` would also count the parent that started this process."""
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024
