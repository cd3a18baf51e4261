"""`qcompile embed` and `qcompile rerank`."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import click

import qcompile
from qcompile.cli.loading import device_option, find_artifact, threads_option
from qcompile.cli.parameters import PATH, PRECISION, option_group
from qcompile.cli.run import standard_input
from qcompile.errors import InputError

if TYPE_CHECKING:
    from qcompile.prompt_file import Entry

_TEXTS_AT_ONCE = 4096

_encoder_options = option_group(
    click.argument("artifact_or_model"),
    click.argument("texts", nargs=-1),
    click.option("--texts", "file", type=PATH, metavar="FILE", help="JSONL, JSON or CSV with `text`, or one a line."),
    threads_option,
    device_option,
    click.option("--precision", type=PRECISION, help="If a model is given: what to compile it to.  [default: int8]"),
)


@click.command("embed")
@_encoder_options
@click.option("--prompt-name", metavar="NAME", help="One of the model's own prompts, such as query.")
@click.option("--prompt", metavar="TEXT", help="A text to put before each.")
@click.option("--dimensions", type=click.IntRange(1), metavar="N", help="Cut each vector to so many.")
def embed_command(
    artifact_or_model: str,
    texts: tuple[str, ...],
    file: Path | None,
    threads: int | None,
    device: str | None,
    precision: str | None,
    prompt_name: str | None,
    prompt: str | None,
    dimensions: int | None,
) -> None:
    """Print a line of JSON with the embedding of each of the TEXTS, or of standard input."""
    entries = _entries(texts, file)
    artifact = find_artifact(artifact_or_model, precision, device, "embed")
    encoder = qcompile.load(artifact, threads, device=device, kind=qcompile.Encoder)
    while some := list(islice(entries, _TEXTS_AT_ONCE)):
        vectors = encoder.embed(map(_text_of, some), prompt_name=prompt_name, prompt=prompt, dimensions=dimensions)
        for entry, vector in zip(some, vectors, strict=True):
            click.echo(json.dumps({"input": entry.record, "embedding": vector.tolist()}))


@click.command("rerank")
@_encoder_options
@click.option("-q", "--query", required=True, metavar="TEXT")
def rerank_command(
    artifact_or_model: str,
    texts: tuple[str, ...],
    file: Path | None,
    threads: int | None,
    device: str | None,
    precision: str | None,
    query: str,
) -> None:
    """Print a line of JSON with each of the TEXTS and its score for the query, the most relevant first."""
    entries = list(_entries(texts, file))
    artifact = find_artifact(artifact_or_model, precision, device, "rerank")
    scores = qcompile.load(artifact, threads, device=device, kind=qcompile.Encoder).rerank(
        query, map(_text_of, entries)
    )
    for index in (-scores).argsort(kind="stable").tolist():
        click.echo(json.dumps({"input": entries[index].record, "index": index, "score": scores.item(index)}))


def _entries(texts: tuple[str, ...], file: Path | None) -> Iterator[Entry]:
    from qcompile.prompt_file import PromptLines, all_good, make_entry

    if texts and file:
        raise click.UsageError("give either TEXTS or --texts")
    if file:
        return all_good(PromptLines(file))
    texts = texts or (standard_input("no text. Give some as arguments, with --texts FILE, or on standard input"),)
    return (make_entry(f"text {number}", text) for number, text in enumerate(texts, 1))


def _text_of(entry: Entry) -> str:
    if not isinstance(entry.prompt, str):
        raise InputError(f'{entry.place}: it has messages. Give a "text"')
    return entry.prompt
