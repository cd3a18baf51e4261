"""Checks the files that a long command is to write, before it starts."""

import os
from collections.abc import Collection
from pathlib import Path

from qcompile.errors import InputError, require


def check_destination(path: Path, suffixes: Collection[str], inputs: Collection[Path | None]) -> None:
    """Refuse a file of an unknown format, one that cannot be written, and one that is among the `inputs`."""
    if path.suffix.lower() not in suffixes:
        raise InputError(f"cannot tell the format of {path}. End its name in {' or '.join(suffixes)}")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write {path}. Name a file in a folder that exists and is writable")
    if path.resolve() in [each.resolve() for each in inputs if each]:
        raise InputError(f"{path} is also an input. Choose another name")


def check_plot(path: Path, inputs: Collection[Path | None]) -> None:
    """Refuse a file that `--plot` could not draw."""
    check_destination(path, (".png", ".svg", ".pdf"), inputs)
    require(["matplotlib"], "--plot")
