"""`qcompile run`."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import itertools
import json
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from qcompile.cli.loading import (
    GenerationSettings,
    ModelLoader,
    check_cluster_options,
    cluster_options,
    image_option,
    loading_options,
    sampling_options,
    split_options,
)
from qcompile.cli.parameters import PATH
from qcompile.errors import InputError
from qcompile.files import JsonObject, parse_json_object, read_json_object

if TYPE_CHECKING:
    from qcompile import Result, Stream
    from qcompile.batch.job import Answerer
    from qcompile.runtime.text.prompts import Prompt


@click.command("run")
@click.option("-p", "--prompt", metavar="TEXT", help="[default: standard input]")
@image_option
@click.option("--prompts", type=PATH, metavar="FILE", help="JSONL, JSON, CSV or Parquet with `text`, or one a line.")
@click.option("-o", "--output", type=PATH, metavar="FILE", help="For their answers.  [default: standard output]")
@click.option("--resume", is_flag=True, help="Keep the answers that this file has, and go on after them.")
@click.option("-n", "--max-new-tokens", type=int, help="[default: 256]")
@click.option("--raw", is_flag=True, help="Continue the text as it is, without the chat template.")
@sampling_options
@click.option("--json-schema", metavar="FILE", help="Answer in JSON of this schema: a file, or the JSON itself.")
@click.option("--regex", metavar="PATTERN", help="Answer with text that matches this.")
@loading_options
@cluster_options
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object at the end, instead of streaming.")
def run_command(
    prompt: str | None,
    images: tuple[str, ...],
    prompts: Path | None,
    output: Path | None,
    resume: bool,
    json_schema: str | None,
    cluster: str | None,
    replicas: int | None,
    as_json: bool,
    **options: object,
) -> None:
    """Generate text from an artifact. Given a model, compile it first."""
    options["json_schema"] = None if json_schema is None else _schema(json_schema)
    loader, settings = split_options(options)
    if prompts and prompt is not None:
        raise click.UsageError("give either -p or --prompts")
    if prompts and images:
        raise click.UsageError("--image goes with one prompt. In a file, give each its own in its messages")
    if (output or cluster) and not prompts:
        raise click.UsageError("-o and --ray are for a file of prompts. Add --prompts FILE")
    if resume and not output:
        raise click.UsageError("--resume goes on with a file of answers. Name it with -o")
    check_cluster_options(cluster, replicas)
    if prompts:
        from qcompile.batch.job import run_batch
        from qcompile.prompt_file import PromptLines

        with contextlib.ExitStack() as cleanup:
            start = partial(_answerer, loader, settings, cluster, replicas, cleanup)
            run_batch(PromptLines(prompts), start, output, resume)
    else:
        if prompt is None:
            prompt = standard_input("no prompt. Give one with -p TEXT, or on standard input")
        question = _with_images(prompt, images)
        _answer(loader.load().stream(question, **settings), as_json)


def _with_images(text: str, images: tuple[str, ...]) -> Prompt:
    from qcompile.runtime.images.pictures import Picture
    from qcompile.runtime.text.parts import with_pictures

    return [{"role": "user", "content": with_pictures(text, list(map(Picture.of, images)))}] if images else text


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


def _answerer(
    loader: ModelLoader,
    settings: GenerationSettings,
    cluster: str | None,
    replicas: int | None,
    cleanup: contextlib.ExitStack,
) -> Answerer:
    """Load the model here or on the cluster, and return the function that answers a prompt file with it."""
    if not cluster:
        from qcompile.batch.answers import answer_lines

        return partial(answer_lines, loader.load(), settings=settings)
    from qcompile.cluster.batch import answer_on_cluster
    from qcompile.cluster.connection import connected, plan_replicas

    loader = loader.compiled()
    cleanup.enter_context(connected(cluster))
    planned = plan_replicas([Path(loader.artifact_or_model)], replicas, loader.threads, loader.device)
    load = dataclasses.replace(loader, threads=planned.threads).load_compiled
    return partial(answer_on_cluster, load, settings, planned)


def standard_input(if_terminal: str) -> str:
    """Read the text that is piped in, or else fail with that message."""
    from qcompile.runtime.text.prompts import LONGEST_PROMPT

    if sys.stdin.isatty():
        raise click.UsageError(if_terminal)
    try:
        text = io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig").read(LONGEST_PROMPT + 2)
    except UnicodeDecodeError as error:
        raise InputError("standard input is not UTF-8 text. Convert it to UTF-8") from error
    return text.removesuffix("\n")  # `echo TEXT |` means the same as `-p TEXT`.
