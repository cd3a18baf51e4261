"""Splits a file's text into records: the lines of JSONL, the items of a JSON array, or the rows of CSV."""

import csv
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from qcompile.errors import InputError
from qcompile.files import LARGEST_TEXT_FILE

PROMPT_KEYS = {"text", "messages"}
_TELLING_KEYS = {*PROMPT_KEYS, "prompt"}
"""A line with one of these is meant as a record or a header, even if it turns out to be a bad one."""
_DELIMITERS = ",;\t|"


class Record(NamedTuple):
    place: str
    """Where it stands, for messages."""
    content: object
    problem: str | None = None
    """Why it could not be parsed."""
    is_row: bool = False
    """It is a row of CSV, so all its values are strings."""


def numbered_lines(text: str) -> dict[int, str]:
    """Those that are not blank."""
    # Not `splitlines`, which also splits at characters that a JSON string may hold.
    return {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}


def find_records(path: Path, text: str, search_all_lines: bool) -> Iterator[Record] | None:
    """Tell the format by the file's name or else by its content. None for plain text."""
    suffix = path.suffix.lower()
    lines = numbered_lines(text)
    first = next(iter(lines.values()), "")
    if suffix in (".csv", ".tsv") or _is_header(first):
        return _csv_rows(path, text, first)

    is_json = suffix in (".json", ".jsonl", ".ndjson")
    whole = _parsed(text)
    if isinstance(whole, list) and (is_json or all(isinstance(item, str | dict) for item in whole)):
        return (Record(f"{path}, item {number}", item) for number, item in enumerate(whole, 1))
    if isinstance(whole, dict) and len(lines) > 1 and (is_json or _has_prompt_key(whole)):
        return iter([Record(str(path), whole)])
    if first.strip() in ("[", "{") and is_json:
        return iter([_json_record(str(path), text)])  # It spans lines and is broken, so none of it can be trusted.

    searched = lines.values() if search_all_lines else [first]
    if is_json or any(_has_prompt_key(_parsed(line)) for line in searched) or _are_objects(list(lines.values())):
        return (_json_record(f"{path}, line {number}", line) for number, line in lines.items())
    return None


def _parsed(text: str) -> object:
    """An array or an object, or None."""
    try:
        return json.loads(text) if text.lstrip().startswith(("{", "[")) else None
    except (ValueError, RecursionError):
        return None


def _has_prompt_key(content: object) -> bool:
    return isinstance(content, dict) and not _TELLING_KEYS.isdisjoint(map(str.lower, content))


def _are_objects(lines: list[str]) -> bool:
    return len(lines) > 1 and all(isinstance(_parsed(line), dict) for line in lines)


def _json_record(place: str, text: str) -> Record:
    try:
        return Record(place, json.loads(text))
    except RecursionError:
        cause = "nested too deeply"
    except json.JSONDecodeError as error:
        cause = f"{error.msg}, in line {error.lineno}" if "\n" in text else error.msg
    except ValueError:
        cause = "a number is too long"
    return Record(place, text[:200], f"it is not valid JSON ({cause}). Give one array, or one object a line")


def _column_names(header: str, delimiter: str) -> list[str]:
    return [name.strip().strip('"').lower() for name in header.split(delimiter)]


def _is_header(line: str) -> bool:
    for delimiter in _DELIMITERS:
        names = _column_names(line, delimiter)
        if len(names) > 1 and all(map(str.isidentifier, filter(None, names))) and {*names} & {*_TELLING_KEYS, "id"}:
            return True
    return False


def _csv_rows(path: Path, text: str, header: str) -> Iterator[Record]:
    delimiters = ("\t" if path.suffix.lower() == ".tsv" else "") + _DELIMITERS
    delimiter = next((each for each in delimiters if "text" in _column_names(header, each)), None)
    if delimiter is None:
        raise InputError(
            f"{path} is CSV, but its first line ({header[:60]!r}) names no column `text`. "
            "Start with a header, and give the column of prompts that name"
        )
    csv.field_size_limit(LARGEST_TEXT_FILE)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = (row for row in reader if any(cell.strip() for cell in row))
    try:
        names = [name.strip() for name in next(rows)]
        if len(set(filter(None, names))) < len(list(filter(None, names))):
            raise InputError(f"{path} is CSV with two columns of one name. Rename one")
        for row in rows:
            place = f"{path}, line {reader.line_num}"
            if any(row[len(names) :]):
                problem = f"this CSV row has {len(row)} cells, and the header {len(names)}. Put its text in quotes"
                yield Record(place, row, problem)
            else:
                cells = {name: cell for name, cell in zip(names, row, strict=False) if name and cell}
                yield Record(place, cells, is_row=True)
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: it is not valid CSV ({error}). Check its quotes") from error
