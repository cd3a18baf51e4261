"""Reads a file of prompts: JSONL with `text` or `messages`, or plain text with one prompt a line."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qcompile.errors import InputError, located
from qcompile.files import read_text
from qcompile.runtime.prompts import Prompt
from qcompile.runtime.settings import Settings

MOST_PROMPTS = 1_000_000
_JSONL_SUFFIXES = (".jsonl", ".ndjson", ".json")
_PROMPT_KEYS = {"text", "messages"}


@dataclass(frozen=True)
class Entry:
    place: str
    """Where it stands, for messages."""
    record: dict[str, Any]
    """As it was written."""
    prompt: Prompt
    settings: dict[str, Any]


def make_entry(place: str, record: object) -> Entry:
    record = {"text": record} if isinstance(record, str) else record
    with located(place):
        if not isinstance(record, dict):
            raise InputError(f'it holds {type(record).__name__}. Write an object such as {{"text": "..."}}')
        fields = {name.lower(): value for name, value in record.items()}
        if len(fields) < len(record):
            raise InputError("two of its keys differ only in letter case. Keep one")
        given = [name for name in _PROMPT_KEYS if fields.get(name) is not None]
        if len(given) != 1 or not isinstance(fields[given[0]], str if given == ["text"] else list):
            raise InputError('it needs either "text" with a string, or "messages" with a list')
    settings = {name: value for name, value in fields.items() if name in Settings.__struct_fields__}
    return Entry(place, record, fields[given[0]], settings)


def read_prompts(path: Path) -> list[Entry]:
    lines = _lines(read_text(path))
    if not 1 <= len(lines) <= MOST_PROMPTS:
        raise InputError(f"{path} has {len(lines)} prompts. Give from 1 to {MOST_PROMPTS:,}, one a line")
    entries = _entries(path, lines, path.suffix.lower() in _JSONL_SUFFIXES or any(map(_is_record, lines.values())))
    warn_of_other_keys(entries)
    return entries


def read_documents(path: Path) -> list[Entry]:
    """Each line of a JSONL file, or the whole of any other."""
    text = read_text(path)
    if not (lines := _lines(text)):
        raise InputError(f"{path} is empty. Give some text")
    if path.suffix.lower() in _JSONL_SUFFIXES or _is_record(next(iter(lines.values()))):
        return _entries(path, lines, is_jsonl=True)
    return [make_entry(str(path), text)]


def _lines(text: str) -> dict[int, str]:
    # Not `splitlines`, which also splits at characters that a JSON string may hold.
    return {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}


def _entries(path: Path, lines: dict[int, str], is_jsonl: bool) -> list[Entry]:
    entries = []
    for number, line in lines.items():
        place = f"{path}, line {number}"
        try:
            entries.append(make_entry(place, json.loads(line) if is_jsonl else line))
        except (json.JSONDecodeError, RecursionError) as error:
            cause = getattr(error, "msg", "nested too deeply")
            raise InputError(f"{place}: it is not valid JSON ({cause}). JSONL has one object a line") from error
    return entries


def _is_record(line: str) -> bool:
    try:
        return line.lstrip().startswith("{") and not _PROMPT_KEYS.isdisjoint(map(str.lower, json.loads(line)))
    except (json.JSONDecodeError, RecursionError):
        return False


def warn_of_other_keys(entries: Sequence[Entry]) -> None:
    """Data sets bring their own keys, but one could also be a mistyped setting."""
    known = {*_PROMPT_KEYS, *Settings.__struct_fields__, "id"}
    if others := sorted({name for entry in entries for name in entry.record if name.lower() not in known}):
        logging.getLogger("qcompile").warning(
            "these keys are no settings, and change nothing: %s", ", ".join(others[:10])
        )
