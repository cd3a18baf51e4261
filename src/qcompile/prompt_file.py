"""Reads a file of prompts: JSONL or a JSON array with `text` or `messages`, CSV, or one prompt a line."""

import contextlib
import json
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from qcompile.errors import InputError, located
from qcompile.files import read_text
from qcompile.records import PROMPT_KEYS, Record, find_records, numbered_lines
from qcompile.runtime.sampling.settings import Settings
from qcompile.runtime.text.prompts import Prompt

MOST_PROMPTS = 1_000_000
_TEXT_SETTINGS = {"system", "regex", "cache_salt"}


@dataclass(frozen=True)
class Entry:
    place: str
    """Where it stands, for messages."""
    record: dict[str, Any]
    """As it was written."""
    prompt: Prompt
    settings: dict[str, Any]


@dataclass(frozen=True)
class BadLine:
    record: object
    """As it was written."""
    error: str
    """Its place, and why it has no answer."""


def make_entry(place: str, record: object) -> Entry:
    record = {"text": record} if isinstance(record, str) else record
    with located(place):
        if not isinstance(record, dict):
            raise InputError(f'it holds {type(record).__name__}. Write an object such as {{"text": "..."}}')
        fields = {name.lower(): value for name, value in record.items()}
        if len(fields) < len(record):
            raise InputError("two of its keys differ only in letter case. Keep one")
        given = [name for name in PROMPT_KEYS if fields.get(name) is not None]
        if len(given) != 1 or not isinstance(fields[given[0]], str if given == ["text"] else list):
            raise InputError('it needs either "text" with a string, or "messages" with a list')
    settings = {name: value for name, value in fields.items() if name in Settings.__struct_fields__}
    return Entry(place, record, fields[given[0]], settings)


def read_prompts(path: Path) -> list[Entry]:
    """Read a file's prompts, and refuse it if any is bad."""
    return _all_good(read_prompt_lines(path))


def read_prompt_lines(path: Path) -> list[Entry | BadLine]:
    """Read a file's prompts, good and bad. It is refused only if none is good."""
    text = read_text(path)
    records = find_records(path, text, search_all_lines=True)
    if records is None:
        records = (Record(f"{path}, line {number}", line) for number, line in numbered_lines(text).items())
    lines = [_read_record(record) for record in islice(records, MOST_PROMPTS + 1)]
    if not 1 <= len(lines) <= MOST_PROMPTS:
        raise InputError(f"{path} has {'too many' if lines else 0} prompts. Give from 1 to {MOST_PROMPTS:,}")
    entries = [line for line in lines if isinstance(line, Entry)]
    if not entries:
        _all_good(lines)
    warn_of_other_keys(entries)
    return lines


def read_documents(path: Path) -> list[Entry]:
    """Each record of a file that has records, or the whole of any other."""
    text = read_text(path)
    records = find_records(path, text, search_all_lines=False)
    documents = [make_entry(str(path), text)] if records is None else _all_good(map(_read_record, records))
    if not text.strip() or not documents:
        raise InputError(f"{path} is empty. Give some text")
    return documents


def _all_good(lines: Iterable[Entry | BadLine]) -> list[Entry]:
    entries = []
    for line in lines:
        if isinstance(line, BadLine):
            raise InputError(line.error)
        entries.append(line)
    return entries


def _read_record(record: Record) -> Entry | BadLine:
    if record.problem:
        return BadLine(record.content, f"{record.place}: {record.problem}")
    content = record.content
    if record.is_row and isinstance(content, dict):
        content = {name: _cell_value(name.lower(), cell) for name, cell in content.items()}
    try:
        return make_entry(record.place, content)
    except InputError as error:
        return BadLine(content, str(error))


def _cell_value(column: str, cell: str) -> object:
    """A setting's cell holds JSON, or a spreadsheet's TRUE or FALSE. A `stop` is one string, or a list of them."""
    if column not in Settings.__struct_fields__ or column in _TEXT_SETTINGS:
        return cell
    if column != "stop" or cell.startswith('["'):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(cell.lower() if cell.isalpha() else cell)
    return cell


def warn_of_other_keys(entries: Sequence[Entry]) -> None:
    """Data sets bring their own keys, but one could also be a mistyped setting."""
    known = {*PROMPT_KEYS, *Settings.__struct_fields__, "id"}
    if others := sorted({name for entry in entries for name in entry.record if name.lower() not in known}):
        logging.getLogger("qcompile").warning(
            "these keys are no settings, and change nothing: %s", ", ".join(others[:10])
        )
