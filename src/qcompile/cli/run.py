"""`qcompile run`."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import json
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from qcompile.cli.compile import FILE
from qcompile.cli.loading import loading_options, sampling_options, split_options
from qcompile.errors import InputError
from qcompile.files import parse_json_object, read_json_object

if TYPE_CHECKING:
    from qcompile.prompt_file import BadLine, Entry
    from qcompile.runtime.engine.jobs import Result
    from qcompile.runtime.instance import Instance
    from qcompile.runtime.model import Stream


@click.command("run")
@click.option("-p", "--prompt", metavar="TEXT", help="[default: standard input]")
@click.option("--prompts", type=FILE, metavar="FILE", help="JSONL, JSON or CSV with `text`, or one prompt a line.")
@click.option("-n", "--max-new-tokens", type=int, help="[default: 256]")
@click.option("--raw", is_flag=True, help="Continue the text as it is, without the chat template.")
@sampling_options
@click.option("--json-schema", metavar="FILE", help="Answer in JSON of this schema: a file, or the JSON itself.")
@click.option("--regex", metavar="PATTERN", help="Answer with text that matches this.")
@loading_options
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object at the end, instead of streaming.")
def run_command(
    prompt: str | None, prompts: Path | None, json_schema: str | None, as_json: bool, **options: Any
) -> None:
    """Generate text from an artifact. Given a model, compile it first."""
    from qcompile.prompt_file import read_prompt_lines
    from qcompile.runtime.model import Model

    load, settings = split_options(options | {"json_schema": None if json_schema is None else _schema(json_schema)})
    if prompts and prompt is not None:
        raise click.UsageError("give either -p or --prompts")
    if prompts:
        lines = read_prompt_lines(prompts)
        _answer_all(load(), lines, settings)
    else:
        prompt = _standard_input() if prompt is None else prompt
        _answer(Model(load()).stream(prompt, **settings), as_json)


def _schema(given: str) -> dict[str, Any]:
    is_json = given.lstrip().startswith("{")
    return parse_json_object(given, "--json-schema") if is_json else read_json_object(Path(given).expanduser())


def _answer(stream: Stream, as_json: bool) -> None:
    for piece in stream:
        if not as_json:
            click.echo(piece.encode(), nl=False)
    result = stream.result
    click.echo(json.dumps(dataclasses.asdict(result)) if as_json else "")
    click.echo(summary(result), err=True)


def summary(result: Result) -> str:
    timings = result.timings
    return (
        f"time to first token {timings.time_to_first_token_s * 1000:.0f} ms; "
        f"prefill {timings.prefill_tokens_per_s:.1f} tokens/s ({result.prompt_tokens} tokens"
        + (f", {result.cached_tokens} of them cached); " if result.cached_tokens else "); ")
        + f"decode {timings.decode_tokens_per_s:.1f} tokens/s ({len(result.tokens)} tokens"
        + (
            f", {result.accepted_tokens} of {result.guessed_tokens} guesses right); "
            if result.guessed_tokens
            else "); "
        )
        + f"finish reason: {result.finish_reason}"
    )


def _answer_all(instance: Instance, lines: list[Entry | BadLine], settings: dict[str, Any]) -> None:
    from tqdm import tqdm

    from qcompile.answering import answer_in_order

    instance.jobs.settings(settings)  # A bad flag is no line's fault.
    start = time.perf_counter()
    tokens = failures = 0
    first_error = None
    outcomes = tqdm(answer_in_order(instance, lines, settings), total=len(lines), unit=" prompts", mininterval=1)
    for outcome, line in zip(outcomes, lines, strict=True):
        if isinstance(outcome, str):
            failures += 1
            first_error = first_error or outcome
            fields = {"error": outcome}
        else:
            tokens += len(outcome.tokens)
            fields = dataclasses.asdict(outcome)
        with tqdm.external_write_mode() if sys.stdout.isatty() else contextlib.nullcontext():
            click.echo(json.dumps({"input": line.record} | fields))
    click.echo(f"{tokens} new tokens at {tokens / (time.perf_counter() - start):.1f} tokens/s", err=True)
    if failures:
        raise InputError(f"{failures} of {len(lines)} prompts got no answer. The first is {first_error}")


def _standard_input() -> str:
    from qcompile.runtime.text.prompts import LONGEST_PROMPT

    if sys.stdin.isatty():
        raise click.UsageError("no prompt. Give one with -p TEXT, or on standard input")
    try:
        text = io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig").read(LONGEST_PROMPT + 2)
    except UnicodeDecodeError as error:
        raise InputError("standard input is not UTF-8 text. Convert it to UTF-8") from error
    return text.removesuffix("\n")  # `echo TEXT |` means the same as `-p TEXT`.
