"""The options of the commands that load a model and generate from it."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import qcompile
from qcompile.cli.compile import PRECISION
from qcompile.errors import InputError

if TYPE_CHECKING:
    from qcompile.runtime.instance import Instance

Decorator = Callable[[Callable[..., None]], Callable[..., None]]
_LOADING = ("artifact_or_model", "precision", "draft", "context", "cache_tokens", "threads", "device")


def _together(*options: Decorator) -> Decorator:
    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


threads_option = click.option("--threads", type=int, metavar="N", help="[default: one per physical core]")
device_option = click.option(
    "--device", metavar="DEVICE", help="cpu, cuda, vulkan, or one such as cuda:1.  [default: the best one present]"
)
speculate_option = click.option(
    "--speculate/--no-speculate", default=True, help="Guess tokens ahead. It changes only the speed."
)
sampling_options = _together(
    click.option("--system", metavar="TEXT", help="A system prompt."),
    click.option("--temperature", type=float, help="0 is greedy. This and the next four default to the model's."),
    click.option("--top-k", type=int, help="0 is off."),
    click.option("--top-p", type=float, help="1 is off."),
    click.option("--min-p", type=float, help="0 is off."),
    click.option("--repetition-penalty", type=float, help="1 is off."),
    click.option("--seed", type=int, help="Makes sampling repeatable."),
    click.option("--stop", metavar="TEXT", multiple=True, help="End before this text. Repeatable."),
)
loading_options = _together(
    click.argument("artifact_or_model"),
    click.option("--draft", metavar="ARTIFACT", help="A smaller model with the same tokenizer, to guess tokens ahead."),
    speculate_option,
    click.option("--context", type=int, help="Tokens of prompt and answer.  [default: the model's, at most 4096]"),
    click.option("--cache-tokens", type=int, help="The KV cache that all sequences share.  [default: the context]"),
    threads_option,
    device_option,
    click.option("--precision", type=PRECISION, help="If a model is given: what to compile it to.  [default: int4]"),
)


def split_options(options: dict[str, Any]) -> tuple[Callable[[], Instance], dict[str, Any]]:
    """What loads the model, and the generation settings. Those are checked now, and not after a compile."""
    from qcompile.runtime.instance import Instance
    from qcompile.runtime.sampling.constraints import grammar_of
    from qcompile.runtime.sampling.settings import make_settings

    settings = {name: value for name, value in options.items() if name not in _LOADING}
    name, precision, draft, context, cache_tokens, threads, device = (options[each] for each in _LOADING)
    grammar_of(make_settings(settings))
    if draft and not settings["speculate"]:
        raise click.UsageError("--draft is for speculation. Drop it, or --no-speculate")

    def load() -> Instance:
        guesser = draft and _artifact(draft, None, device)
        return Instance(_artifact(name, precision, device), threads, context, cache_tokens, device, guesser)

    return load, settings


def _artifact(name: str, precision: str | None, device: str | None) -> Path:
    from qcompile.runtime.artifact.manifest import CPU_TARGET, MANIFEST
    from qcompile.runtime.devices.placement import parse_device

    path = Path(name).expanduser()
    # A path under artifacts/ that does not exist is a mistyped artifact, although it looks like a hub id.
    is_artifact = (path / MANIFEST).exists() or any(path.glob("*.vmfb")) or path.parts[:1] == ("artifacts",)
    if not is_artifact or (path / "config.json").exists():
        return qcompile.compile(name, precision, CPU_TARGET if device is None else parse_device(device)[0])
    if precision:
        raise InputError(f"{name} is already compiled, so --precision does not apply. Drop it, or give the model")
    return path
