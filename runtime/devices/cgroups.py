"""The limits that a container or a service manager sets on this process, in cgroups of version 1 or 2."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROC = Path("/proc/self")


def cpu_limit() -> int | None:
    """How many cores' worth of time it may use, rounded up."""
    quotas = []
    for folder in _folders("cpu"):
        quota_and_period = _words(folder / "cpu.max") or [
            *_words(folder / "cpu.cfs_quota_us"),
            *_words(folder / "cpu.cfs_period_us"),
        ]
        if quota_and_period and quota_and_period[0].isdigit():  # No limit is "max", or -1.
            quota, period = map(int, quota_and_period)
            quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)


def memory_limit() -> int | None:
    """In bytes."""
    files = (folder / name for folder in _folders("memory") for name in ("memory.max", "memory.limit_in_bytes"))
    return min((int(word) for file in files for word in _words(file) if word.isdigit()), default=None)


def _text(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:  # A controller has only its own files, and a sandbox may hide any.
        return ""


def _words(file: Path) -> list[str]:
    return _text(file).split()


def _folders(controller: str) -> Iterator[Path]:
    """This process's cgroups and their ancestors, as far up as they are mounted. The tightest limit holds."""
    own = {}
    for line in _text(_PROC / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _text(_PROC / "mountinfo").splitlines():
        mount, _, file_system = line.partition(" - ")
        kind, *_, options = file_system.split()
        if kind not in own or (kind == "cgroup" and controller not in options.split(",")):
            continue
        root, mount_point = mount.split()[3:5]
        if own[kind].is_relative_to(root):
            inside = own[kind].relative_to(root)
            yield from (Path(mount_point, each) for each in (inside, *inside.parents))
