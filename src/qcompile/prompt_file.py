"""Reads a file of prompts: JSONL or a JSON array with `text` or `messages`, CSV, Parquet, or one prompt a line."""

import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from qcompile.errors import InputError, located
from qcompile.files import JsonObject, read_text
from qcompile.records import PROMPT_KEYS, Record, find_records, stream_records
from qcompile.runtime.sampling.settings import Settings
from qcompile.runtime.text.prompts import Prompt

MOST_PROMPTS = 1_000_000
"""The most that are read into memory together."""
_LINES_READ_AHEAD = 10_000
_TEXT_SETTINGS = {"system", "regex", "cache_salt", "reasoning_effort"}


@dataclass(frozen=True)
class Entry:
    """One usable prompt of a file."""

    place: str
    """The file and the position in it, for messages."""
    record: JsonObject
    """The record as it was written."""
    prompt: Prompt
    settings: JsonObject
    """The sampling settings among the record's keys, with names in lower case."""


@dataclass(frozen=True)
class BadLine:
    """A record that holds no usable prompt."""

    record: object
    """The record as it was written."""
    error: str
    """A message that gives its place, and why it has no answer."""


Line = Entry | BadLine


def make_entry(place: str, record: object) -> Entry:
    """Check a record, which is a string or an object, and split it into its prompt and its settings."""
    if isinstance(record, str):
        record = {"text": record}
    with located(place):
        if not isinstance(record, dict):
            raise InputError(f'it holds {type(record).__name__}. Write an object such as {{"text": "..."}}')
        fields = {name.lower(): value for name, value in record.items()}
        if len(fields) < len(record):
            raise InputError("two of its keys differ only in letter case. Keep one")
        prompt = _prompt_of(fields)
    settings = {name: value for name, value in fields.items() if name in Settings.__struct_fields__}
    return Entry(place=place, record=record, prompt=prompt, settings=settings)


def _prompt_of(fields: JsonObject) -> Prompt:
    text = fields.get("text")
    messages = fields.get("messages")
    if isinstance(text, str) and messages is None:
        return text
    if isinstance(messages, list) and text is None:
        return messages
    raise InputError('it needs either "text" with a string, or "messages" with a list')


def read_prompts(path: Path) -> list[Entry]:
    """Read a file's prompts, and refuse it if any is bad."""
    entries = list(all_good(islice(PromptLines(path), MOST_PROMPTS + 1)))
    if len(entries) > MOST_PROMPTS:
        raise InputError(f"{path} has too many prompts. Give from 1 to {MOST_PROMPTS:,}")
    return entries


class PromptLines:
    """A file's prompts, good and bad, to be iterated over once. The first ones are read now, to refuse a bad file."""

    def __init__(self, path: Path) -> None:
        lines = map(_read_record, stream_records(path))
        first_lines = list(islice(lines, _LINES_READ_AHEAD))
        self.count = len(first_lines) if len(first_lines) < _LINES_READ_AHEAD else None
        """How many there are, if that is known."""
        if not first_lines:
            raise InputError(f"{path} has 0 prompts. Give at least one")
        entries = [line for line in first_lines if isinstance(line, Entry)]
        if self.count and not entries:
            next(all_good(first_lines))  # Raises the first line's error.
        warn_of_other_keys(entries)
        self._lines = chain(first_lines, lines)

    def __iter__(self) -> Iterator[Line]:
        return self._lines


def read_documents(path: Path) -> list[Entry]:
    """Read text for calibration or evaluation: each record of a file that has records, or the whole of any other."""
    text = read_text(path)
    records = find_records(path, text, search_all_lines=False)
    lines = [make_entry(str(path), text)] if records is None else map(_read_record, records)
    documents = list(all_good(lines))
    if not text.strip() or not documents:
        raise InputError(f"{path} is empty. Give some text")
    return documents


def all_good(lines: Iterable[Line]) -> Iterator[Entry]:
    """Yield the entries, until a bad line raises its error."""
    for line in lines:
        if isinstance(line, BadLine):
            raise InputError(line.error)
        yield line


def _read_record(record: Record) -> Line:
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
    """Convert a CSV cell to its column's type.

    A setting's cell holds JSON, or a spreadsheet's TRUE or FALSE. A `stop` is one string, or a list of them.
    """
    if column not in Settings.__struct_fields__ or column in _TEXT_SETTINGS:
        return cell
    if column == "stop" and not cell.startswith('["'):
        return cell
    json_text = cell.lower() if cell.isalpha() else cell
    try:
        return json.loads(json_text)
    except (ValueError, RecursionError):
        return cell


def warn_of_other_keys(entries: Sequence[Entry]) -> None:
    """Warn of keys that mean nothing here. Data sets bring their own, but one could also be a mistyped setting."""
    known = {*PROMPT_KEYS, *Settings.__struct_fields__, "id"}
    keys = {name for entry in entries for name in entry.record}
    unknown = sorted(name for name in keys if name.lower() not in known)
    if unknown:
        shown = ", ".join(unknown[:10])
        logging.getLogger("qcompile").warning("these keys are no settings, and change nothing: %s", shown)
