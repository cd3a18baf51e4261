"""`qcompile run`."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import itertools
import json
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from qcompile.cli.loading import GenerationSettings, loading_options, sampling_options, split_options
from qcompile.cli.parameters import PATH
from qcompile.errors import InputError, QcompileError
from qcompile.files import JsonObject, parse_json_object, read_json_object

if TYPE_CHECKING:
    from qcompile import Model, Result, Stream
    from qcompile.prompt_file import BadLine, Entry


@click.command("run")
@click.option("-p", "--prompt", metavar="TEXT", help="[default: standard input]")
@click.option("--prompts", type=PATH, metavar="FILE", help="JSONL, JSON or CSV with `text`, or one prompt a line.")
@click.option("-n", "--max-new-tokens", type=int, help="[default: 256]")
@click.option("--raw", is_flag=True, help="Continue the text as it is, without the chat template.")
@sampling_options
@click.option("--json-schema", metavar="FILE", help="Answer in JSON of this schema: a file, or the JSON itself.")
@click.option("--regex", metavar="PATTERN", help="Answer with text that matches this.")
@loading_options
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object at the end, instead of streaming.")
def run_command(
    prompt: str | None, prompts: Path | None, json_schema: str | None, as_json: bool, **options: object
) -> None:
    """Generate text from an artifact. Given a model, compile it first."""
    from qcompile.prompt_file import read_prompt_lines

    options["json_schema"] = None if json_schema is None else _schema(json_schema)
    loader, settings = split_options(options)
    if prompts and prompt is not None:
        raise click.UsageError("give either -p or --prompts")
    if prompts:
        lines = read_prompt_lines(prompts)
        _answer_all(loader.load(), lines, settings)
    else:
        prompt = _standard_input() if prompt is None else prompt
        stream = loader.load().stream(prompt, **settings)
        _answer(stream, as_json)


def _schema(json_or_file: str) -> JsonObject:
    if json_or_file.lstrip().startswith("{"):
        return parse_json_object(json_or_file, "--json-schema")
    return read_json_object(Path(json_or_file).expanduser())


def print_stream(stream: Stream) -> None:
    """Print an answer as it is made. Its reasoning goes to standard error, dimmed on a terminal."""
    for is_reasoning, pieces in itertools.groupby(stream.with_reasoning(), key=lambda piece: piece[1]):
        for text, _ in pieces:
            shown = click.style(text, dim=True) if is_reasoning and sys.stderr.isatty() else text
            click.echo(shown.encode(), nl=False, err=is_reasoning)
        if is_reasoning:
            click.echo("\n", err=True)


def _answer(stream: Stream, as_json: bool) -> None:
    if as_json:
        for _ in stream:
            pass
        click.echo(json.dumps(dataclasses.asdict(stream.result)))
    else:
        print_stream(stream)
        click.echo()
    click.echo(summary(stream.result), err=True)


def summary(result: Result) -> str:
    """Describe an answer's speed in one line."""
    prefilled = f"{result.prompt_tokens} tokens"
    if result.cached_tokens:
        prefilled += f", {result.cached_tokens} of them cached"
    decoded = f"{len(result.tokens)} tokens"
    if result.guessed_tokens:
        decoded += f", {result.accepted_tokens} of {result.guessed_tokens} draft tokens accepted"
    timings = result.timings
    return (
        f"time to first token {timings.time_to_first_token_s * 1000:.0f} ms; "
        f"prefill {timings.prefill_tokens_per_s:.1f} tokens/s ({prefilled}); "
        f"decode {timings.decode_tokens_per_s:.1f} tokens/s ({decoded}); "
        f"finish reason: {result.finish_reason}"
    )


def _answer_all(model: Model, lines: Sequence[Entry | BadLine], settings: GenerationSettings) -> None:
    """Print a line of JSON for each line of a prompt file, in order."""
    from tqdm import tqdm

    from qcompile.prompt_file import Entry

    requests = ({"prompt": line.prompt, **line.settings} for line in lines if isinstance(line, Entry))
    outcomes = model.generate_iter(requests, **settings)
    start = time.perf_counter()
    tokens = 0
    errors = []
    answers = tqdm(_answers(lines, outcomes), total=len(lines), unit=" prompts", mininterval=1)
    for answer, line in zip(answers, lines, strict=True):
        if isinstance(answer, str):
            errors.append(answer)
            fields = {"error": answer}
        else:
            tokens += len(answer.tokens)
            fields = dataclasses.asdict(answer)
        with tqdm.external_write_mode() if sys.stdout.isatty() else contextlib.nullcontext():
            click.echo(json.dumps({"input": line.record} | fields))
    seconds = time.perf_counter() - start
    click.echo(f"{tokens} new tokens at {tokens / seconds:.1f} tokens/s", err=True)
    if errors:
        raise InputError(f"{len(errors)} of {len(lines)} prompts got no answer. The first is {errors[0]}")


def _answers(lines: Sequence[Entry | BadLine], outcomes: Iterator[Result | QcompileError]) -> Iterator[Result | str]:
    """Yield each line's result, or the message of its error. Only the good lines have `outcomes`."""
    from qcompile.prompt_file import BadLine

    for line in lines:
        if isinstance(line, BadLine):
            yield line.error
            continue
        outcome = next(outcomes)
        yield f"{line.place}: {outcome}" if isinstance(outcome, QcompileError) else outcome


def _standard_input() -> str:
    from qcompile.runtime.text.prompts import LONGEST_PROMPT

    if sys.stdin.isatty():
        raise click.UsageError("no prompt. Give one with -p TEXT, or on standard input")
    try:
        text = io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig").read(LONGEST_PROMPT + 2)
    except UnicodeDecodeError as error:
        raise InputError("standard input is not UTF-8 text. Convert it to UTF-8") from error
    return text.removesuffix("\n")  # `echo TEXT |` means the same as `-p TEXT`.
