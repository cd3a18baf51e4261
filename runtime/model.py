"""A loaded artifact."""

import logging
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from qcompile.errors import ArtifactError, InputError
from qcompile.runtime import host
from qcompile.runtime.compatibility import runnable_build
from qcompile.runtime.device import CompiledStep, cache_bytes
from qcompile.runtime.engine import Engine, Job
from qcompile.runtime.jobs import Generation, Result, Scoring
from qcompile.runtime.manifest import read_manifest
from qcompile.runtime.paging import pages_for
from qcompile.runtime.prompts import Prompt, PromptEncoder
from qcompile.runtime.sampling import Logits
from qcompile.runtime.settings import make_settings

DEFAULT_CONTEXT = 4096
MOST_THREADS = 64  # IREE's limit for one queue.


def _count(name: str, value: object, most: int, limit: str) -> int:
    if not isinstance(value, int) or not 1 <= value <= most:
        raise InputError(f"{name} must be a whole number from 1 to {most} ({limit}), not {value!r}")
    return value


class Stream(Iterator[str]):
    """Pieces of text as they are made. After the last one, `result` holds the whole answer."""

    def __init__(self, engine: Engine, job: Generation) -> None:
        self._job = job
        self._pieces = _pieces(engine, job)

    def __next__(self) -> str:
        return next(self._pieces)

    def close(self) -> None:
        """Stop generating. Dropping the stream does the same."""
        self._pieces.close()

    @property
    def result(self) -> Result:
        if not self._job.done:
            raise InputError("the stream has not ended. Read it to its end, or close it, before using `result`")
        return self._job.result()


def _steps(engine: Engine, job: Job) -> Generator[None]:
    """Run the engine until `job` is done, pausing after each step. Other jobs advance too."""
    engine.add(job)
    try:
        while not job.done:
            engine.step()
            yield
    finally:
        engine.cancel(job)
    if job.error:
        raise job.error


def _pieces(engine: Engine, job: Generation) -> Generator[str]:
    for _ in _steps(engine, job):
        while job.unread:
            yield job.unread.popleft()


class Model:
    """Made by `qcompile.load`. Several threads or streams may use one at once; they share its steps."""

    def __init__(self, folder: Path, threads: int | None = None, context: int | None = None) -> None:
        self._manifest = manifest = read_manifest(folder)
        build = runnable_build(folder, manifest)
        info = manifest.model
        threads = min(host.default_threads(), MOST_THREADS) if threads is None else threads
        context = min(info.context, DEFAULT_CONTEXT) if context is None else context
        self.threads = _count("threads", threads, MOST_THREADS, "IREE's limit")
        self.context = _count("context", context, info.longest_context, "this model's longest")

        pages = pages_for(self.context)
        needed, memory = cache_bytes(info.caches, pages), psutil.virtual_memory().total
        if needed > memory:
            raise InputError(
                f"a context of {context} needs a KV cache of {needed / 1e9:.1f} GB, and this machine has "
                f"{memory / 1e9:.1f} GB. Choose a smaller context"
            )
        self._encoder = PromptEncoder(folder, manifest)
        try:
            step = CompiledStep(folder / build.vmfb, folder / build.weights, info.caches, pages, context, threads)
        except (RuntimeError, ValueError, IndexError) as error:
            cause = str(error).partition("\n")[0][:200]
            raise ArtifactError(
                f"IREE cannot load {folder} ({cause}). Run `{manifest.compile_command(folder)}`"
            ) from error
        self._engine = Engine(step, pages)
        for note in build.notes:
            logging.getLogger("qcompile").warning("%s", note)

    def generate(self, prompt: Prompt, max_new_tokens: int | None = None, **settings: Any) -> Result:
        """Answer text or chat messages, or continue token ids. docs/api.md lists the settings."""
        stream = self.stream(prompt, max_new_tokens, **settings)
        for _ in stream:
            pass
        return stream.result

    def stream(self, prompt: Prompt, max_new_tokens: int | None = None, **settings: Any) -> Stream:
        """Like `generate`, but yields the text piece by piece."""
        return Stream(self._engine, self._generation(prompt, settings | {"max_new_tokens": max_new_tokens}))

    def logits(self, token_ids: Sequence[int]) -> Logits:
        """The logits after each token, as `[tokens, vocabulary]`."""
        tokens = self._encoder.checked(token_ids)
        self._check_length(len(tokens), self.context)
        job = Scoring(tokens, self._manifest.model.vocabulary)
        for _ in _steps(self._engine, job):
            pass
        return job.logits

    def _generation(self, prompt: Prompt, *given: dict[str, Any]) -> Generation:
        settings = make_settings(self._manifest.text.sampling, *given)
        if settings.stop and not self._encoder.tokenizer:
            raise InputError("this model was compiled without a tokenizer, so it cannot look for stop strings")
        encoded = self._encoder.encode(prompt, settings.raw, settings.system)
        self._check_length(len(encoded.tokens), self.context - 1)
        return Generation(encoded, settings, self.context, self._manifest.text.eos_ids, self._encoder.tokenizer)

    def _check_length(self, length: int, most: int) -> None:
        if not 1 <= length <= most:
            remedy = "Shorten it, or raise the context (--context)" if length else "It is empty: give some text"
            raise InputError(
                f"the prompt has {length} tokens, and a context of {self.context} takes 1 to {most}. {remedy}"
            )
