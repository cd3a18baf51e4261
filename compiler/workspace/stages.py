"""Announces and times the stages of a compile, and keeps the IR between them if asked to."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from qcompile.errors import InputError, choice

STOPS = ("export", "fuse", "torch", "linalg", "compiled")
"""The stages that `--stop-after` can name."""


class Stopped(Exception):
    """Ends a compile once the stage that `--stop-after` names is done. `path` has that stage's IR."""

    def __init__(self, path: Path) -> None:
        self.path = path


@dataclass
class Stages:
    """The log, the timings and the IR dumps of one compile. `with stages("name"):` is one stage."""

    prefix: str = ""
    """The text in front of each stage's name in the log."""
    dumps: Path | None = None
    """The folder for the IR, or None to keep no IR."""
    stop_after: str | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    """How long each finished stage took."""
    _dump_count: int = 0

    @classmethod
    def asked(cls, dump_passes: str | os.PathLike[str] | None, stop_after: str | None) -> "Stages":
        """Check the values of `--dump-passes` and `--stop-after`, and return stages that follow them."""
        dumps = None if dump_passes is None else Path(dump_passes).expanduser()
        if dumps and dumps.exists() and not dumps.is_dir():
            raise InputError(f"--dump-passes takes a folder, and {dumps} is a file. Name another")
        if stop_after is not None:
            stop_after = choice("--stop-after", stop_after, STOPS)
        return cls(dumps=dumps, stop_after=stop_after)

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        logging.getLogger("qcompile").info("%s%s ...", self.prefix, name)
        start = time.perf_counter()
        yield
        self.seconds[name] = time.perf_counter() - start

    def next_dump(self, name: str) -> Path | None:
        """Return the numbered path for the next dump, or None if no IR is kept."""
        if not self.dumps:
            return None
        self.dumps.mkdir(parents=True, exist_ok=True)
        self._dump_count += 1
        return self.dumps / f"{self._dump_count:02}-{name}"

    def dump(self, name: str, text: Callable[[], str]) -> None:
        """Write `text()` as the next dump if IR is kept, and raise `Stopped` if the compile is to end with it."""
        path = self.next_dump(name)
        if not path:
            return
        path.write_text(text(), encoding="utf-8")
        stage = name.partition(".")[0]
        if stage == self.stop_after:
            raise Stopped(path)
