"""The limits that a container or a service manager sets on this process, in cgroups of version 1 or 2."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROC = Path("/proc/self")


def cpu_limit() -> int | None:
    """Return how many cores' worth of time this process may use, rounded up, or None if it has no limit."""
    quotas = []
    for folder in _folders("cpu"):
        quota_and_period = _words(folder / "cpu.max")
        if not quota_and_period:  # Version 1 has a file for each.
            quota_and_period = _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if quota_and_period and quota_and_period[0].isdigit():  # No limit is "max", or -1.
            quota, period = map(int, quota_and_period)
            quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)


def memory_limit() -> int | None:
    """Return how many bytes of memory this process may use, or None if it has no limit."""
    limits: list[int] = []
    for folder in _folders("memory"):
        words = _words(folder / "memory.max") + _words(folder / "memory.limit_in_bytes")
        limits += [int(word) for word in words if word.isdigit()]
    return min(limits, default=None)


def _text(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:  # A controller has only its own files, and a sandbox may hide any.
        return ""


def _words(file: Path) -> list[str]:
    return _text(file).split()


def _own_cgroups(controller: str) -> dict[str, PurePosixPath]:
    """Return this process's cgroup in each version's hierarchy, by the type of that version's file system."""
    cgroups = {}
    for line in _text(_PROC / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            cgroups["cgroup2"] = PurePosixPath(path)
        elif controller in controllers.split(","):
            cgroups["cgroup"] = PurePosixPath(path)
    return cgroups


def _folders(controller: str) -> Iterator[Path]:
    """Yield this process's cgroups and their ancestors, as far up as they are mounted. The tightest limit holds."""
    cgroups = _own_cgroups(controller)
    for line in _text(_PROC / "mountinfo").splitlines():
        mount, _, file_system = line.partition(" - ")
        kind, *_, options = file_system.split()
        has_controller = kind == "cgroup2" or controller in options.split(",")
        if kind not in cgroups or not has_controller:
            continue
        root, mount_point = mount.split()[3:5]
        if cgroups[kind].is_relative_to(root):
            inside = cgroups[kind].relative_to(root)
            for path in (inside, *inside.parents):
                yield Path(mount_point, path)
