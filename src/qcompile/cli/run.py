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

import qcompile
from qcompile.cli.compile import FILE, PRECISION
from qcompile.errors import InputError, located

if TYPE_CHECKING:
    from qcompile.prompt_file import Entry
    from qcompile.runtime.instance import Instance
    from qcompile.runtime.model import Stream

threads_option = click.option("--threads", type=int, metavar="N", help="[default: one per physical core]")
device_option = click.option(
    "--device", metavar="DEVICE", help="cpu, cuda, vulkan, or one such as cuda:1.  [default: the best one present]"
)


@click.command("run")
@click.argument("artifact_or_model")
@click.option("-p", "--prompt", metavar="TEXT", help="[default: standard input]")
@click.option("--prompts", type=FILE, metavar="FILE", help="JSONL with `text`, or one prompt a line. Prints JSONL.")
@click.option("-n", "--max-new-tokens", type=int, help="[default: 256]")
@click.option("--raw", is_flag=True, help="Continue the text as it is, without the chat template.")
@click.option("--system", metavar="TEXT", help="A system prompt.")
@click.option("--temperature", type=float, help="0 is greedy. This and the next four default to the model's.")
@click.option("--top-k", type=int, help="0 is off.")
@click.option("--top-p", type=float, help="1 is off.")
@click.option("--min-p", type=float, help="0 is off.")
@click.option("--repetition-penalty", type=float, help="1 is off.")
@click.option("--seed", type=int, help="Makes sampling repeatable.")
@click.option("--stop", metavar="TEXT", multiple=True, help="End before this text. Repeatable.")
@click.option("--context", type=int, help="Tokens of prompt and answer.  [default: the model's, at most 4096]")
@click.option("--cache-tokens", type=int, help="The KV cache that --prompts share.  [default: the context]")
@threads_option
@device_option
@click.option("--precision", type=PRECISION, help="If a model is given: what to compile it to.  [default: int4]")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object at the end, instead of streaming.")
def run_command(
    artifact_or_model: str,
    prompt: str | None,
    prompts: Path | None,
    context: int | None,
    cache_tokens: int | None,
    threads: int | None,
    device: str | None,
    precision: str | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Generate text from an artifact. Given a model, compile it first."""
    from qcompile.prompt_file import read_prompts
    from qcompile.runtime.instance import Instance
    from qcompile.runtime.model import Model
    from qcompile.runtime.settings import make_settings

    def load() -> Instance:
        return Instance(_artifact(artifact_or_model, precision, device), threads, context, cache_tokens, device)

    # Bad input is reported before a compile, not after it.
    make_settings(settings)
    if prompts and prompt is not None:
        raise click.UsageError("give either -p or --prompts")
    if prompts:
        entries = read_prompts(prompts)
        _answer_all(load(), entries, settings)
    else:
        prompt = _standard_input() if prompt is None else prompt
        _answer(Model(load()).stream(prompt, **settings), as_json)


def _answer(stream: Stream, as_json: bool) -> None:
    for piece in stream:
        if not as_json:
            click.echo(piece.encode(), nl=False)
    result = stream.result
    click.echo(json.dumps(dataclasses.asdict(result)) if as_json else "")
    timings = result.timings
    click.echo(
        f"time to first token {timings.time_to_first_token_s * 1000:.0f} ms; "
        f"prefill {timings.prefill_tokens_per_s:.1f} tokens/s ({result.prompt_tokens} tokens); "
        f"decode {timings.decode_tokens_per_s:.1f} tokens/s ({len(result.tokens)} tokens); "
        f"finish reason: {result.finish_reason}",
        err=True,
    )


def _answer_all(instance: Instance, entries: list[Entry], settings: dict[str, Any]) -> None:
    from tqdm import tqdm

    jobs = []
    for entry in entries:
        with located(entry.place):
            jobs.append(instance.jobs.generation(entry.prompt, settings, entry.settings))
    start, tokens = time.perf_counter(), 0
    finished = tqdm(instance.engine.finish(jobs), total=len(jobs), unit=" prompts", mininterval=1)
    for job, entry in zip(finished, entries, strict=True):
        result = job.result()
        tokens += len(result.tokens)
        with tqdm.external_write_mode() if sys.stdout.isatty() else contextlib.nullcontext():
            click.echo(json.dumps({"input": entry.record} | dataclasses.asdict(result)))
    click.echo(f"{tokens} new tokens at {tokens / (time.perf_counter() - start):.1f} tokens/s", err=True)


def _artifact(name: str, precision: str | None, device: str | None) -> Path:
    from qcompile.runtime.manifest import CPU_TARGET, MANIFEST
    from qcompile.runtime.placement import parse_device

    path = Path(name).expanduser()
    # A path under artifacts/ that does not exist is a mistyped artifact, although it looks like a hub id.
    is_artifact = (path / MANIFEST).exists() or any(path.glob("*.vmfb")) or path.parts[:1] == ("artifacts",)
    if not is_artifact or (path / "config.json").exists():
        return qcompile.compile(name, precision, CPU_TARGET if device is None else parse_device(device)[0])
    if precision:
        raise InputError(f"{name} is already compiled, so --precision does not apply. Drop it, or give the model")
    return path


def _standard_input() -> str:
    from qcompile.runtime.prompts import LONGEST_PROMPT

    if sys.stdin.isatty():
        raise click.UsageError("no prompt. Give one with -p TEXT, or on standard input")
    try:
        text = io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig").read(LONGEST_PROMPT + 2)
    except UnicodeDecodeError as error:
        raise InputError("standard input is not UTF-8 text. Convert it to UTF-8") from error
    return text.removesuffix("\n")  # `echo TEXT |` means the same as `-p TEXT`.
