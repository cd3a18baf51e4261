"""`qcompile run`."""

import dataclasses
import io
import json
import sys
from pathlib import Path
from typing import Any

import click

import qcompile
from qcompile.cli.compile import PRECISION, options
from qcompile.errors import InputError

load_options = options(
    click.option("--context", type=int, help="Tokens of prompt and answer.  [default: the model's, at most 4096]"),
    click.option("--threads", type=int, help="[default: one per physical core]"),
)


@click.command("run")
@click.argument("artifact_or_model")
@click.option("-p", "--prompt", metavar="TEXT", help="[default: standard input]")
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
@load_options
@click.option("--precision", type=PRECISION, help="If a model is given: what to compile it to.  [default: int4]")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object at the end, instead of streaming.")
def run_command(
    artifact_or_model: str,
    prompt: str | None,
    context: int | None,
    threads: int | None,
    precision: str | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Generate text from an artifact. Given a model, compile it first."""
    from qcompile.runtime.settings import make_settings

    make_settings(settings)  # A bad value is reported before a compile, not after it.
    prompt = _standard_input() if prompt is None else prompt
    model = qcompile.load(_artifact(artifact_or_model, precision), threads, context)
    stream = model.stream(prompt, **settings)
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


def _artifact(name: str, precision: str | None) -> Path:
    from qcompile.runtime.manifest import MANIFEST

    path = Path(name).expanduser()
    # A path under artifacts/ that does not exist is a mistyped artifact, although it looks like a hub id.
    is_artifact = (path / MANIFEST).exists() or any(path.glob("*.vmfb")) or path.parts[:1] == ("artifacts",)
    if not is_artifact or (path / "config.json").exists():
        return qcompile.compile(name, precision or "int4")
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
