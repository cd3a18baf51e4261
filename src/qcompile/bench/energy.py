"""Energy from the hardware's own counters: RAPL for CPU packages, and NVML for GPUs that this process uses."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

POWERCAP = Path("/sys/class/powercap")


@dataclass(frozen=True)
class _Counter:
    source: str
    read: Callable[[], int]
    joules_per_count: float
    wraps_at: int = 2**64


def _number(path: Path) -> int:
    return int(path.read_text())


def _rapl() -> list[_Counter]:
    """Whole packages only: the other zones are parts of one, or overlap it. Reading them often needs root."""
    counters = []
    for zone in sorted(POWERCAP.glob("intel-rapl:*")):
        with contextlib.suppress(OSError):
            if (zone / "name").read_text().startswith("package") and _number(zone / "energy_uj"):
                read = partial(_number, zone / "energy_uj")
                counters.append(_Counter("RAPL", read, 1e-6, _number(zone / "max_energy_range_uj")))
    return counters


def _nvml() -> list[_Counter]:
    try:
        import pynvml
    except ModuleNotFoundError:
        return []
    counters = []
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for gpu in map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())):
            read = partial(pynvml.nvmlDeviceGetTotalEnergyConsumption, gpu)
            if any(user.pid == os.getpid() for user in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)) and read():
                counters.append(_Counter("NVML", read, 1e-3))
    return counters


class EnergyMeter:
    """Make it after the model is loaded. Read it every few minutes at least, before a RAPL counter wraps twice."""

    def __init__(self) -> None:
        self._counters = [*_rapl(), *_nvml()]
        self._last = [counter.read() for counter in self._counters]
        self.source = " + ".join(dict.fromkeys(counter.source for counter in self._counters)) or None

    def joules_since_last_reading(self) -> float:
        before, self._last = self._last, [counter.read() for counter in self._counters]
        readings = zip(self._counters, before, self._last, strict=True)
        return sum((new - old) % counter.wraps_at * counter.joules_per_count for counter, old, new in readings)
