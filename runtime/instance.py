"""A loaded artifact: its engine, and the checks that a job passes before it may enter."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from qcompile.errors import ArtifactError, InputError
from qcompile.runtime import host
from qcompile.runtime.compatibility import runnable_build
from qcompile.runtime.device import CompiledStep, cache_bytes
from qcompile.runtime.engine import Engine
from qcompile.runtime.jobs import Generation, Scoring
from qcompile.runtime.manifest import Manifest, read_manifest
from qcompile.runtime.paging import PAGE_SIZE, CacheShape, pages_for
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


def check_cache_fits(caches: Sequence[CacheShape], pages: int) -> None:
    needed, memory = cache_bytes(caches, pages), psutil.virtual_memory().total
    if needed > memory:
        raise InputError(
            f"a KV cache of {pages * PAGE_SIZE} tokens needs {needed / 1e9:.1f} GB, and this machine has "
            f"{memory / 1e9:.1f} GB. Choose a smaller context, or fewer sequences at once"
        )


class JobMaker:
    """Turns prompts and settings into jobs that fit the model and the context."""

    def __init__(self, folder: Path, manifest: Manifest, context: int | None) -> None:
        self._manifest = manifest
        context = min(manifest.model.context, DEFAULT_CONTEXT) if context is None else context
        self.context = _count("context", context, manifest.model.longest_context, "this model's longest")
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
    def __init__(self, folder: Path, threads: int | None, context: int | None, cache_tokens: int | None) -> None:
        self.manifest = manifest = read_manifest(folder)
        self.build = build = runnable_build(folder, manifest)
        self.threads = choose_threads(threads)
        self.jobs = JobMaker(folder, manifest, context)
        caches, context = manifest.model.caches, self.jobs.context
        if cache_tokens is not None and (not isinstance(cache_tokens, int) or cache_tokens < context):
            raise InputError(f"the cache must hold at least the context's {context} tokens, not {cache_tokens!r}")
        pages = pages_for(cache_tokens or context)
        check_cache_fits(caches, pages)
        try:
            self.step = CompiledStep(folder / build.vmfb, folder / build.weights, caches, pages, context, self.threads)
        except (RuntimeError, ValueError, IndexError) as error:
            cause, remedy = str(error).partition("\n")[0][:200], manifest.compile_command(folder)
            raise ArtifactError(f"IREE cannot load {folder} ({cause}). Run `{remedy}`") from error
        self.engine = Engine(self.step, pages)
        for note in build.notes:
            logging.getLogger("qcompile").warning("%s", note)
