"""Splits a file's text into records: the lines of JSONL, the items of a JSON array, or the rows of CSV or Parquet."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple, TextIO

from qcompile.errors import InputError, first_line, require
from qcompile.files import LARGEST_TEXT_FILE, opened_text

PROMPT_KEYS = {"text", "messages"}
_RECORD_KEYS = {*PROMPT_KEYS, "prompt"}
"""A line with one of these is meant as a record or a header, even if it turns out to be a bad one."""
_DELIMITERS = ",;\t|"
_HEAD = 2**24
"""How many characters of a file tell its format."""
_PARQUET_ROWS_AT_ONCE = 1024


class Record(NamedTuple):
    """One line, item or row of a file, parsed but not yet checked."""

    place: str
    """The file and the position in it, for messages."""
    content: object
    problem: str | None = None
    """The reason that it could not be parsed, if so."""
    is_row: bool = False
    """Whether it is a row of CSV, so that all its values are strings."""


def _numbered_lines(text: str, rest: Iterable[str] = ()) -> Iterator[tuple[int, str]]:
    """Yield the lines of `text` and then of the `rest` that are not blank, each after its number from 1."""
    # Not `splitlines`, which also splits at characters that a JSON string may hold.
    numbered = enumerate(chain(io.StringIO(text), rest), 1)
    return ((number, line.removesuffix("\n")) for number, line in numbered if line.strip())


def stream_records(path: Path) -> Iterator[Record]:
    """Yield a file's records, or the lines of plain text. Only a JSON array is read whole."""
    if path.suffix.lower() == ".parquet":
        yield from _parquet_rows(path)
        return
    with opened_text(path) as file:
        text = file.read(_HEAD) + _next_line(path, file)
        if re.match(r'\s*(\[\s*["{]|\{\s*\n)', text):
            text += file.read(LARGEST_TEXT_FILE)
            if len(text) > LARGEST_TEXT_FILE:
                raise InputError(f"{path} is JSON of over {LARGEST_TEXT_FILE >> 20} MiB. Write it as JSONL")
        rest = iter(lambda: _next_line(path, file), "")
        records = find_records(path, text, search_all_lines=True, rest=rest)
        yield from records or (Record(f"{path}, line {number}", line) for number, line in _numbered_lines(text, rest))


def _next_line(path: Path, file: TextIO) -> str:
    line = file.readline(LARGEST_TEXT_FILE)
    if len(line) == LARGEST_TEXT_FILE:
        raise InputError(f"{path} has a line of over {LARGEST_TEXT_FILE >> 20} MiB. Give one prompt a line")
    return line


def _parquet_rows(path: Path) -> Iterator[Record]:
    """Yield each row without its empty cells. What JSON lacks, such as a date, becomes text."""
    require(["pyarrow"], "a Parquet file")
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(_PARQUET_ROWS_AT_ONCE)
        for number, row in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
            cells = {name: cell for name, cell in row.items() if cell is not None}
            yield Record(f"{path}, row {number}", json.loads(json.dumps(cells, default=str)))
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"cannot read {path} as Parquet ({first_line(error)}). Write or copy it again") from error


def find_records(path: Path, text: str, search_all_lines: bool, rest: Iterable[str] = ()) -> Iterator[Record] | None:
    """Return a file's records, or None if it is plain text.

    The format is told by the file's name, or else by its content. One line with a prompt's key makes it JSONL:
    any line if `search_all_lines`, or else only the first. The `rest` has the lines after `text`, and is not searched.
    """
    suffix = path.suffix.lower()
    lines = [line for _, line in _numbered_lines(text)]
    top_line = lines[0] if lines else ""
    if suffix in (".csv", ".tsv") or _is_header(top_line):
        return _csv_rows(path, chain(io.StringIO(text), rest), top_line)

    has_json_suffix = suffix in (".json", ".jsonl", ".ndjson")
    document = _parsed(text)
    if isinstance(document, list) and (has_json_suffix or all(isinstance(item, str | dict) for item in document)):
        return (Record(f"{path}, item {number}", item) for number, item in enumerate(document, 1))
    if isinstance(document, dict) and len(lines) > 1 and (has_json_suffix or _has_prompt_key(document)):
        return iter([Record(str(path), document)])
    if top_line.strip() in ("[", "{") and has_json_suffix:
        # The JSON spans lines and is broken, so none of it can be trusted.
        return iter([_json_record(str(path), text)])

    searched_lines = lines if search_all_lines else [top_line]
    is_jsonl = has_json_suffix or any(_has_prompt_key(_parsed(line)) for line in searched_lines) or _are_objects(lines)
    if is_jsonl:
        return (_json_record(f"{path}, line {number}", line) for number, line in _numbered_lines(text, rest))
    return None


def _parsed(text: str) -> object:
    """Return the JSON array or object that `text` holds, or None."""
    if not text.lstrip().startswith(("{", "[")):
        return None
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _has_prompt_key(content: object) -> bool:
    return isinstance(content, dict) and not _RECORD_KEYS.isdisjoint(map(str.lower, content))


def _are_objects(lines: Collection[str]) -> bool:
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
    problem = f"it is not valid JSON ({cause}). Give one array, or one object a line"
    return Record(place, content=text[:200], problem=problem)


def _column_names(header: str, delimiter: str) -> list[str]:
    return [name.strip().strip('"').lower() for name in header.split(delimiter)]


def _is_header(line: str) -> bool:
    """Tell whether a line looks like the header of a CSV file of prompts."""
    for delimiter in _DELIMITERS:
        names = _column_names(line, delimiter)
        are_identifiers = all(name.isidentifier() for name in names if name)
        has_known_name = any(name in _RECORD_KEYS or name == "id" for name in names)
        if len(names) > 1 and are_identifiers and has_known_name:
            return True
    return False


def _find_delimiter(path: Path, header: str) -> str:
    """Return the first delimiter with which the header has a column `text`."""
    delimiters = _DELIMITERS
    if path.suffix.lower() == ".tsv":
        delimiters = "\t" + delimiters
    for delimiter in delimiters:
        if "text" in _column_names(header, delimiter):
            return delimiter
    raise InputError(
        f"{path} is CSV, but its first line ({header[:60]!r}) names no column `text`. "
        "Start with a header, and give the column of prompts that name"
    )


def _csv_rows(path: Path, lines: Iterable[str], header: str) -> Iterator[Record]:
    delimiter = _find_delimiter(path, header)
    csv.field_size_limit(LARGEST_TEXT_FILE)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = (row for row in reader if any(cell.strip() for cell in row))
    try:
        names = [name.strip() for name in next(rows)]
        given_names = [name for name in names if name]
        if len(set(given_names)) < len(given_names):
            raise InputError(f"{path} is CSV with two columns of one name. Rename one")
        for row in rows:
            place = f"{path}, line {reader.line_num}"
            extra_cells = row[len(names) :]
            if any(extra_cells):
                problem = f"this CSV row has {len(row)} cells, and the header {len(names)}. Put its text in quotes"
                yield Record(place, content=row, problem=problem)
            else:
                cells = {name: cell for name, cell in zip(names, row, strict=False) if name and cell}
                yield Record(place, content=cells, is_row=True)
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: it is not valid CSV ({error}). Check its quotes") from error
