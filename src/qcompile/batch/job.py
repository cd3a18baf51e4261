"""Writes a batch's answers as they come, to standard output or to a file that can be resumed."""

import contextlib
import json
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import click
import filelock
from tqdm import tqdm

from qcompile.errors import InputError
from qcompile.files import JsonObject
from qcompile.prompt_file import Line, PromptLines

Answerer = Callable[[Iterator[Line]], Iterator[JsonObject]]
"""Gives a line of the output for each line of the input, in order."""


@dataclass
class _Tally:
    """Counts the lines of the output, and those without an answer."""

    lines: int = 0
    errors: int = 0
    first_error: str = ""

    def add(self, answer: JsonObject) -> None:
        self.lines += 1
        if "error" in answer:
            self.errors += 1
            self.first_error = self.first_error or answer["error"]


def run_batch(prompts: PromptLines, start: Callable[[], Answerer], output: Path | None, resumes: bool) -> None:
    """Answer the prompts with what `start` loads. If the job `resumes`, those that `output` has are skipped."""
    lines = iter(prompts)
    tally = _Tally()
    with _only_writer(output, resumes) if output else contextlib.nullcontext() as file:
        if output and file:
            _skip_answered(output, file, lines, tally)
        answer_all = start()
        began = time.perf_counter()
        tokens = 0
        for answer in tqdm(answer_all(lines), total=prompts.count, initial=tally.lines, unit=" prompts", mininterval=1):
            _write(json.dumps(answer), file)
            tally.add(answer)
            tokens += len(answer.get("tokens", ()))
    click.echo(f"{tokens} new tokens at {tokens / (time.perf_counter() - began):.1f} tokens/s", err=True)
    if tally.errors:
        raise InputError(f"{tally.errors} of {tally.lines} prompts got no answer. The first is {tally.first_error}")


@contextlib.contextmanager
def _only_writer(path: Path, resumes: bool) -> Iterator[BinaryIO]:
    """Open the output for reading and appending, unless that could lose or double an answer."""
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}. Name a file in a folder that exists")
    try:
        with filelock.FileLock(path.with_name(f".{path.name}.lock"), timeout=0), path.open("a+b") as file:
            if file.tell() and not resumes:
                raise InputError(f"{path} is not empty. Add --resume to go on with it, or choose another -o")
            yield file
    except filelock.Timeout as error:
        raise InputError(f"another job is writing {path}. Wait for it, or choose another -o") from error


def _skip_answered(path: Path, file: BinaryIO, lines: Iterator[Line], tally: _Tally) -> None:
    """Take from `lines` those whose answers the file has, and cut off a last answer that was not written whole."""
    file.seek(0)
    for written in file:
        if not written.endswith(b"\n") and b'{"input": '.startswith(written[:10]):
            file.truncate(file.tell() - len(written))
            break
        line = next(lines, None)
        try:
            answer = json.loads(written)
            is_its_answer = line is not None and json.dumps(answer["input"]) == json.dumps(line.record)
        except (ValueError, KeyError, TypeError, RecursionError):
            is_its_answer = False
        if not is_its_answer:
            cause = f"line {tally.lines + 1} of {path} is not the answer to prompt {tally.lines + 1}"
            raise InputError(f"{cause}. Resume with the same prompts, or choose another -o")
        tally.add(answer)


def _write(text: str, file: BinaryIO | None) -> None:
    if file:
        file.write(text.encode() + b"\n")
        file.flush()
    else:
        with tqdm.external_write_mode() if sys.stdout.isatty() else contextlib.nullcontext():
            click.echo(text)
