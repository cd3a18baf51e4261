"""The options of the commands that load a model and generate from it."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import click

import qcompile
from qcompile.cli.parameters import PRECISION, option_group
from qcompile.errors import InputError, compiler_needed, require
from qcompile.files import parse_json_object

GenerationSettings = dict[str, Any]
"""Keywords for `Model.generate`. None stands for a flag that was not given."""

threads_option = click.option("--threads", type=int, metavar="N", help="[default: one per physical core]")
device_option = click.option(
    "--device", metavar="DEVICE", help="cpu, cuda, vulkan, or one such as cuda:1.  [default: the best one present]"
)
image_option = click.option(
    "--image", "images", metavar="FILE", multiple=True, help="A picture for the model to look at. Repeatable."
)
speculate_option = click.option(
    "--speculate/--no-speculate", default=True, help="Speculative decoding. It changes only the speed."
)
thinking_options = (
    click.option("--reasoning-effort", metavar="LEVEL", help="none, low, medium or high, if the model can think."),
    click.option(
        "--chat-template-kwargs",
        metavar="JSON",
        callback=lambda _context, _option, text: text and parse_json_object(text, "--chat-template-kwargs"),
        help="Variables for the chat template, as a JSON object.",
    ),
)
sampling_options = option_group(
    click.option("--system", metavar="TEXT", help="A system prompt."),
    click.option("--temperature", type=float, help="0 is greedy. This and the next four default to the model's."),
    click.option("--top-k", type=int, help="0 is off."),
    click.option("--top-p", type=float, help="1 is off."),
    click.option("--min-p", type=float, help="0 is off."),
    click.option("--repetition-penalty", type=float, help="1 is off."),
    click.option("--seed", type=int, help="Makes sampling repeatable."),
    click.option("--stop", metavar="TEXT", multiple=True, help="End before this text. Repeatable."),
    *thinking_options,
)
cluster_options = option_group(
    click.option("--ray", "cluster", metavar="ADDRESS", help="Run on this Ray cluster. local starts one here."),
    click.option(
        "--replicas", type=click.IntRange(1), metavar="N", help="Copies of the model there.  [default: one per node]"
    ),
)
loading_options = option_group(
    click.argument("artifact_or_model"),
    click.option("--draft", metavar="ARTIFACT", help="A smaller model with the same tokenizer, for draft tokens."),
    speculate_option,
    click.option("--context", type=int, help="Tokens of prompt and answer.  [default: the model's, at most 4096]"),
    click.option("--cache-tokens", type=int, help="The KV cache that all sequences share.  [default: the context]"),
    threads_option,
    device_option,
    click.option("--precision", type=PRECISION, help="If a model is given: what to compile it to.  [default: int4]"),
)


@dataclass(frozen=True)
class ModelLoader:
    """The values of the options that say which model to load, and how."""

    artifact_or_model: str
    precision: str | None
    draft: str | None
    context: int | None
    cache_tokens: int | None
    threads: int | None
    device: str | None

    def compiled(self) -> ModelLoader:
        """Compile the model and any draft model unless they are artifacts, and return a loader of their folders."""
        draft = str(find_artifact(self.draft, None, self.device).absolute()) if self.draft else None
        artifact = find_artifact(self.artifact_or_model, self.precision, self.device)
        return replace(self, artifact_or_model=str(artifact.absolute()), precision=None, draft=draft)

    def load(self) -> qcompile.Model:
        """Load the model and any draft model, and first compile those that are not artifacts."""
        draft = find_artifact(self.draft, None, self.device) if self.draft else None
        return self._load(find_artifact(self.artifact_or_model, self.precision, self.device, "generate"), draft)

    def load_compiled(self) -> qcompile.Model:
        """Load what `compiled` has found, on this machine or another."""
        return self._load(Path(self.artifact_or_model), self.draft)

    def _load(self, artifact: Path, draft: Path | str | None) -> qcompile.Model:
        return qcompile.load(
            artifact,
            threads=self.threads,
            context=self.context,
            cache_tokens=self.cache_tokens,
            device=self.device,
            draft=draft,
            kind=qcompile.Model,
        )


def check_cluster_options(cluster: str | None, replicas: int | None) -> None:
    if replicas and not cluster:
        raise click.UsageError("--replicas is for a Ray cluster. Add --ray ADDRESS, or drop it")
    if cluster:
        require(["ray"], "--ray", extra="ray")


def split_options(options: Mapping[str, Any]) -> tuple[ModelLoader, GenerationSettings]:
    """Split a command's options in two. The settings are checked now, and not after a compile."""
    from qcompile.runtime.sampling.constraints import grammar_of
    from qcompile.runtime.sampling.settings import make_settings

    settings = dict(options)
    loading = {field.name: settings.pop(field.name) for field in fields(ModelLoader)}
    loader = ModelLoader(**loading)
    grammar_of(make_settings(settings))
    if loader.draft and not settings["speculate"]:
        raise click.UsageError("--draft is for speculation. Drop it, or --no-speculate")
    return loader, settings


def named_artifact(name: str) -> Path | None:
    """Return the artifact that `name` is the folder of, or the name of in the store. None means that it is a model."""
    from qcompile import model_store
    from qcompile.runtime.artifact.manifest import MANIFEST

    path = Path(name).expanduser()
    if (path / "config.json").exists():
        return None
    # A path under artifacts/ that does not exist is a mistyped artifact, although it looks like a hub id.
    if (path / MANIFEST).exists() or any(path.glob("*.vmfb")) or path.parts[:1] == ("artifacts",):
        return path
    stored = [] if path.exists() else model_store.named(name)
    if len(stored) > 1:
        raise InputError(f"several artifacts are named {name}. Choose from {', '.join(each.name for each in stored)}")
    return stored[0].folder if stored else None


def find_artifact(name: str, precision: str | None, device: str | None, task: str | None = None) -> Path:
    """Return the artifact that `name` is, or else that of the model that it is, which is compiled if need be.

    Without a `task`, a model is compiled for its own.
    """
    from qcompile import model_store
    from qcompile.runtime.artifact.manifest import CPU_TARGET
    from qcompile.runtime.devices.placement import parse_device

    if artifact := named_artifact(name):
        if precision:
            raise InputError(f"{name} is already compiled, so --precision does not apply. Drop it, or give the model")
        return artifact
    target = CPU_TARGET if device is None else parse_device(device)[0]
    if not importlib.util.find_spec("torch"):  # Without the compiler, whatever the store has must do.
        for stored in model_store.made_from(name):
            recipe = stored.manifest.recipe if stored.manifest else None
            if recipe and precision in (None, recipe.precision) and task in (None, recipe.task):
                return stored.folder
    with compiler_needed():
        from qcompile.compiler.options.build_options import BuildRequest
        from qcompile.compiler.options.compile_options import CompileOptions
        from qcompile.compiler.options.recipe_options import RecipeOptions
        from qcompile.compiler.pipelines.driver import ensure_artifact

        store = model_store.folder_for(name)
        recipe_options = RecipeOptions(precision, task=task)
        options = CompileOptions(recipe=recipe_options, build=BuildRequest(target=target), store=store)
        return ensure_artifact(name, options)
