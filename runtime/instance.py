"""A loaded artifact: its engine, and the checks that a job passes before it may enter."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from qcompile.errors import ArtifactError, InputError
from qcompile.runtime import host
from qcompile.runtime.cpu_step import CpuStep
from qcompile.runtime.engine import Engine
from qcompile.runtime.gpu_step import GpuStep
from qcompile.runtime.gpus import cause_of
from qcompile.runtime.jobs import Generation, Scoring
from qcompile.runtime.manifest import Manifest, read_language_model
from qcompile.runtime.paging import pages_for
from qcompile.runtime.placement import Placement, device_failure, place
from qcompile.runtime.prompts import Prompt, PromptEncoder
from qcompile.runtime.settings import make_settings

DEFAULT_CONTEXT = 4096
MOST_THREADS = 256  # IREE's limit for one queue.


def _count(name: str, value: object, most: int, limit: str) -> int:
    if not isinstance(value, int) or not 1 <= value <= most:
        raise InputError(f"{name} must be a whole number from 1 to {most} ({limit}), not {value!r}")
    return value


def choose_threads(threads: int | None) -> int:
    threads = min(host.default_threads(), MOST_THREADS) if threads is None else threads
    return _count("threads", threads, MOST_THREADS, "IREE's limit")


def choose_context(manifest: Manifest, context: int | None) -> int:
    context = min(manifest.model.context, DEFAULT_CONTEXT) if context is None else context
    return _count("context", context, manifest.model.longest_context, "this model's longest")


class JobMaker:
    """Turns prompts and settings into jobs that fit the model and the context."""

    def __init__(self, folder: Path, manifest: Manifest, context: int | None) -> None:
        self._manifest = manifest
        self.context = choose_context(manifest, context)
        self.encoder = PromptEncoder(folder, manifest)

    def generation(self, prompt: Prompt, *given: Mapping[str, Any]) -> Generation:
        """Later settings override earlier ones, and those the model's."""
        settings = make_settings(self._manifest.text.sampling, *given)
        if settings.stop and not self.encoder.tokenizer:
            raise InputError("this model was compiled without a tokenizer, so it cannot look for stop strings")
        encoded = self.encoder.encode(prompt, settings.raw, settings.system)
        self._check_length(len(encoded.tokens), self.context - 1)
        return Generation(encoded, settings, self.context, self._manifest.text.eos_ids, self.encoder.tokenizer)

    def scoring(self, token_ids: Sequence[int]) -> Scoring:
        tokens = self.encoder.checked(token_ids)
        self._check_length(len(tokens), self.context)
        return Scoring(tokens, self._manifest.model.vocabulary)

    def _check_length(self, length: int, most: int) -> None:
        if not 1 <= length <= most:
            remedy = "Shorten it, or raise the context (--context)" if length else "It is empty: give some text"
            raise InputError(
                f"the prompt has {length} tokens, and a context of {self.context} takes 1 to {most}. {remedy}"
            )


class Instance:
    def __init__(
        self,
        folder: Path,
        threads: int | None,
        context: int | None,
        cache_tokens: int | None,
        device: str | None = None,
    ) -> None:
        self.manifest = manifest = read_language_model(folder)
        self.threads = choose_threads(threads)
        context = choose_context(manifest, context)
        if cache_tokens is not None and (not isinstance(cache_tokens, int) or cache_tokens < context):
            raise InputError(f"the cache must hold at least the context's {context} tokens, not {cache_tokens!r}")
        pages = pages_for(cache_tokens or context)
        self.placement = place(folder, manifest, device, pages)
        self.build, self.jobs = self.placement.build, JobMaker(folder, manifest, context)
        self.step = step = self._load(folder, pages)
        self.engine = Engine(step, pages, step.choose if isinstance(step, GpuStep) else None)
        for note in self.placement.notes(folder):
            logging.getLogger("qcompile").warning("%s", note)

    def _load(self, folder: Path, pages: int) -> CpuStep | GpuStep:
        manifest, build, gpu = self.manifest, self.build, self.placement.gpu
        model = folder / build.vmfb, folder / build.weights, manifest.model.caches, pages, self.jobs.context
        with explained_loading(folder, manifest, self.placement, pages):
            return GpuStep(gpu.open(), *model) if gpu else CpuStep(self.threads, *model)


@contextmanager
def explained_loading(folder: Path, manifest: Manifest, placement: Placement, pages: int) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, IndexError) as error:
        if placement.gpu and (failure := device_failure(error, manifest, placement, pages)):
            raise failure from error
        remedy = manifest.compile_command(folder)
        raise ArtifactError(f"IREE cannot load {folder} ({cause_of(error)}). Run `{remedy}`") from error
