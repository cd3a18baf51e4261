"""The physical cores that this process may use, and which of them each worker thread runs on."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

Core = frozenset[int]
"""The logical CPUs of one physical core."""

_CPUS = Path("/sys/devices/system/cpu")
_SPEED_FILES = ("cpu_capacity", "cpufreq/cpuinfo_max_freq")
_LEAST_SPEED = 0.5
"""A core with less than this share of the fastest one's speed keeps the others waiting at each barrier."""
_WORKER_NAME = "iree-worker"
_MOST_START_SECONDS = 1.0


def _attribute(cpu: int, name: str) -> str:
    try:
        return (_CPUS / f"cpu{cpu}" / name).read_text().strip()
    except OSError:  # Each depends on the CPU's driver, and a sandbox may hide any.
        return ""


def fast_cores() -> list[Core]:
    """Return the physical cores that this process may use, but for the slow ones of a hybrid CPU."""
    if not psutil.LINUX:  # Only their number is used there.
        return [frozenset([core]) for core in range(psutil.cpu_count(logical=False) or 1)]
    cpus = sorted(os.sched_getaffinity(0))
    for name in _SPEED_FILES:
        speeds = {cpu: int(_attribute(cpu, name) or 0) for cpu in cpus}
        least = _LEAST_SPEED * max(speeds.values())
        cpus = [cpu for cpu, speed in speeds.items() if not speed or speed >= least]
    by_siblings: dict[str, set[int]] = {}
    for cpu in cpus:
        siblings = _attribute(cpu, "topology/thread_siblings_list") or str(cpu)
        by_siblings.setdefault(siblings, set()).add(cpu)
    return [frozenset(core) for core in by_siblings.values()]


def worker_cpus(workers: int) -> list[frozenset[int]]:
    """Return the CPUs that each worker may run on.

    With a worker for each fast core, each is pinned to its own. Fewer share them all, since another process might
    choose the same ones.
    """
    cores = fast_cores()
    if workers == len(cores):
        return cores
    shared = frozenset().union(*cores) if workers < len(cores) else frozenset(os.sched_getaffinity(0))
    return [shared] * workers


@contextlib.contextmanager
def placing_workers(count: int) -> Iterator[None]:
    """Put the workers that IREE starts in the block on their CPUs. Left alone, they would even ignore `taskset`."""
    if not psutil.LINUX:
        yield
        return
    earlier = _thread_ids()
    yield
    deadline = time.monotonic() + _MOST_START_SECONDS
    started = sorted(_thread_ids() - earlier)
    workers = [thread for thread in started if _is_ready_worker(thread, deadline)]
    for worker, cpus in zip(workers, worker_cpus(count), strict=False):
        with contextlib.suppress(OSError):  # A sandbox may forbid it.
            os.sched_setaffinity(worker, cpus)


@contextlib.contextmanager
def giving_way_to_workers() -> Iterator[None]:
    """Keep this thread from taking a worker's core when it wakes. Wait for IREE's CPU device in this block.

    A worker wakes the waiting thread before it has quite finished, and that thread then spins until it has. If it has
    taken that very worker's core, it spins for a whole time slice, which is a fifth of a small model's step.
    Linux lets no thread of the batch policy preempt another.
    """
    is_changed = False
    try:
        with contextlib.suppress(OSError):  # A sandbox may forbid it.
            if psutil.LINUX and os.sched_getscheduler(0) == os.SCHED_OTHER:
                is_changed = True
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        yield
    finally:
        if is_changed:
            with contextlib.suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _thread_ids() -> set[int]:
    return {thread.id for thread in psutil.Process().threads()}


def _is_ready_worker(thread_id: int, deadline: float) -> bool:
    """Wait until a new thread sleeps, and tell if it is a worker. One sets its name and its own CPUs as it starts."""
    try:
        thread = psutil.Process(thread_id)
        while thread.status() != psutil.STATUS_SLEEPING and time.monotonic() < deadline:
            time.sleep(0.0002)
        return bool(thread.name().startswith(_WORKER_NAME))
    except psutil.NoSuchProcess:
        return False
