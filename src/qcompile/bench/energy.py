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

    def joules_between(self, old: int, new: int) -> float:
        """Convert two readings to energy. The counter may have wrapped once between them."""
        counts = (new - old) % self.wraps_at
        return counts * self.joules_per_count


def _read_number(path: Path) -> int:
    return int(path.read_text())


def _rapl_counters() -> list[_Counter]:
    """Find the counters of whole CPU packages. Reading them often needs root.

    The other zones are parts of a package, or overlap it.
    """
    counters = []
    for zone in sorted(POWERCAP.glob("intel-rapl:*")):
        with contextlib.suppress(OSError):
            is_package = (zone / "name").read_text().startswith("package")
            read = partial(_read_number, zone / "energy_uj")
            if is_package and read():
                wraps_at = _read_number(zone / "max_energy_range_uj")
                counters.append(_Counter(source="RAPL", read=read, joules_per_count=1e-6, wraps_at=wraps_at))
    return counters


def _nvml_counters() -> list[_Counter]:
    """Find the counters of the NVIDIA GPUs that this process uses."""
    try:
        import pynvml
    except ModuleNotFoundError:
        return []
    counters = []
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            gpu = pynvml.nvmlDeviceGetHandleByIndex(index)
            read = partial(pynvml.nvmlDeviceGetTotalEnergyConsumption, gpu)
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)
            is_in_use = any(process.pid == os.getpid() for process in processes)
            if is_in_use and read():
                counters.append(_Counter(source="NVML", read=read, joules_per_count=1e-3))
    return counters


class EnergyMeter:
    """Adds up every energy counter that can be read.

    Make it after the model is loaded. Read it every few minutes at least, before a RAPL counter wraps twice.
    """

    def __init__(self) -> None:
        self._counters = [*_rapl_counters(), *_nvml_counters()]
        self._last_counts = self._read()
        sources = dict.fromkeys(counter.source for counter in self._counters)
        self.source = " + ".join(sources) or None
        """The kinds of counter, such as "RAPL + NVML", or None if there is none."""

    def _read(self) -> list[int]:
        return [counter.read() for counter in self._counters]

    def joules_since_last_reading(self) -> float:
        previous_counts = self._last_counts
        self._last_counts = self._read()
        readings = zip(self._counters, previous_counts, self._last_counts, strict=True)
        return sum(counter.joules_between(old, new) for counter, old, new in readings)
