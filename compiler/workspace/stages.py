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


class Stopped(Exception):
    """The stage that the caller asked for is done, and `path` has its IR."""

    def __init__(self, path: Path) -> None:
        self.path = path


@dataclass
class Stages:
    """`with stages("name"):` is one stage."""

    prefix: str = ""
    dumps: Path | None = None
    stop_after: str | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    _dumped: int = 0

    @classmethod
    def asked(cls, dump_passes: str | os.PathLike[str] | None, stop_after: str | None) -> "Stages":
        dumps = None if dump_passes is None else Path(dump_passes).expanduser()
        if dumps and dumps.exists() and not dumps.is_dir():
            raise InputError(f"--dump-passes takes a folder, and {dumps} is a file. Name another")
        return cls(dumps=dumps, stop_after=None if stop_after is None else choice("--stop-after", stop_after, STOPS))

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        logging.getLogger("qcompile").info("%s%s ...", self.prefix, name)
        start = time.perf_counter()
        yield
        self.seconds[name] = time.perf_counter() - start

    def next_dump(self, name: str) -> Path | None:
        if not self.dumps:
            return None
        self.dumps.mkdir(parents=True, exist_ok=True)
        self._dumped += 1
        return self.dumps / f"{self._dumped:02}-{name}"

    def dump(self, name: str, text: Callable[[], str]) -> None:
        if path := self.next_dump(name):
            path.write_text(text(), encoding="utf-8")
            if name.partition(".")[0] == self.stop_after:
                raise Stopped(path)
