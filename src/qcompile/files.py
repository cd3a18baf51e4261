"""Reads the text files that users give, as their editors save them, and writes results."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO, TypeAlias

from qcompile.errors import InputError

LARGEST_TEXT_FILE = 256 * 2**20

JsonValue: TypeAlias = Any
"""Whatever `json.loads` returns and `json.dumps` takes."""
JsonObject: TypeAlias = dict[str, JsonValue]


@contextmanager
def opened_text(path: Path) -> Iterator[TextIO]:
    """Open a UTF-8 file, with or without a byte-order mark, and with any line ending. Only read it in the block."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        shown = error.object[max(0, error.start - 20) : error.end]
        raise InputError(f"{path} is not UTF-8 text (at {shown!r}). Save it as UTF-8") from error


def read_text(path: Path) -> str:
    """Read the whole of a file that `opened_text` can open."""
    with opened_text(path) as file:
        if path.stat().st_size > LARGEST_TEXT_FILE:
            raise InputError(f"{path} is larger than the limit of {LARGEST_TEXT_FILE >> 20} MiB. Split it")
        return file.read()


def read_json_object(path: Path) -> JsonObject:
    return parse_json_object(read_text(path), str(path))


def read_optional_json(path: Path) -> JsonObject:
    """Read a JSON object, which is empty if there is no such file."""
    return read_json_object(path) if path.is_file() else {}


def parse_json_object(text: str, origin: str) -> JsonObject:
    """Parse text that must hold a JSON object. `origin` names its source in messages."""
    try:
        content = json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{origin} is not valid JSON ({error}). Repair it, or get it again") from error
    if not isinstance(content, dict):
        raise InputError(f"{origin} must hold a JSON object, not {type(content).__name__}")
    return content


def write_whole(path: Path, content: bytes) -> None:
    """Replace a file's content atomically, so that a full disk or a kill leaves the file as it was."""
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
