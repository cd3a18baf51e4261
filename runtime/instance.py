"""A loaded artifact: its device, its engine, and any draft model."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qcompile.errors import ArtifactError, InputError
from qcompile.runtime.artifact.gpu_calls import RECORDS, RUNS_AND_CHOOSES
from qcompile.runtime.artifact.integrity import load_one_version
from qcompile.runtime.artifact.manifest import Manifest, read_language_model
from qcompile.runtime.artifact.paging import pages_for
from qcompile.runtime.devices import host
from qcompile.runtime.devices.gpus import cause_of
from qcompile.runtime.devices.placement import Placement, device_failure, place
from qcompile.runtime.engine.draft import Draft
from qcompile.runtime.engine.fairness import Fairness
from qcompile.runtime.engine.job_maker import JobMaker
from qcompile.runtime.engine.loop import Engine, StepLimits
from qcompile.runtime.engine.queueing import QueueingEngine
from qcompile.runtime.runners.blocking_gpu import BlockingGpuStep
from qcompile.runtime.runners.cpu import CpuStep
from qcompile.runtime.runners.gpu import MOST_ROWS, GpuStep
from qcompile.runtime.text.prompts import PromptEncoder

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


def shared_vocabulary(folder: Path, manifest: Manifest, draft: Path, draft_manifest: Manifest) -> int:
    sizes = manifest.model.vocabulary, draft_manifest.model.vocabulary
    own, other = PromptEncoder(folder, manifest).tokenizer, PromptEncoder(draft, draft_manifest).tokenizer
    if own.get_vocab() != other.get_vocab() if own and other else sizes[0] != sizes[1]:
        raise InputError(
            f"the draft {draft} has another vocabulary than {folder}. Use a smaller model with the same tokenizer"
        )
    return min(sizes)


def _limits(placement: Placement) -> StepLimits:
    """A GPU's large steps need tuned kernels: the reference path's temporaries grow with rows times context."""
    build, gpu = placement.build, placement.gpu
    if not gpu or gpu.is_software or build.calling_convention == RUNS_AND_CHOOSES:
        return StepLimits()
    if any(kind.endswith(("matmul", "paged_attention")) for kind in build.generated_ops):
        return StepLimits()
    return StepLimits(rows=MOST_ROWS, rows_worth_a_step=16, fairness=Fairness(shared_rows=128))


class Instance:
    def __init__(
        self,
        folder: Path,
        threads: int | None,
        context: int | None,
        cache_tokens: int | None,
        device: str | None = None,
        draft: Path | None = None,
    ) -> None:
        load_one_version(folder, lambda: self._open(folder, threads, context, cache_tokens, device))
        if draft:
            self.engine.draft = self._load_draft(folder, draft, cache_tokens or self.jobs.context, device)
        for note in self.placement.notes(folder):
            logging.getLogger("qcompile").warning("%s", note)

    def _open(
        self, folder: Path, threads: int | None, context: int | None, cache_tokens: int | None, device: str | None
    ) -> None:
        self.manifest = manifest = read_language_model(folder)
        self.threads = choose_threads(threads)
        context = choose_context(manifest, context)
        if cache_tokens is not None and (not isinstance(cache_tokens, int) or cache_tokens < context):
            raise InputError(f"the cache must hold at least the context's {context} tokens, not {cache_tokens!r}")
        pages = pages_for(cache_tokens or context)
        self.placement: Placement = place(folder, manifest, device, pages)
        self.build = self.placement.build
        self.jobs: JobMaker = JobMaker(folder, manifest, context)
        self.step = self._load(folder, pages)
        self.engine: Engine = self._make_engine(pages)

    def _make_engine(self, pages: int) -> Engine:
        step, limits = self.step, _limits(self.placement)
        if isinstance(step, GpuStep):
            return QueueingEngine(step, pages, limits)
        if isinstance(step, BlockingGpuStep) and self.build.calling_convention == RUNS_AND_CHOOSES:
            return Engine(step, pages, step.choose, limits)
        return Engine(step, pages, limits=limits)

    def _load_draft(self, folder: Path, draft: Path, cache_tokens: int, device: str | None) -> Draft:
        manifest = read_language_model(draft)
        vocabulary = shared_vocabulary(folder, self.manifest, draft, manifest)
        context = min(self.jobs.context, manifest.model.longest_context)
        if context < self.jobs.context:
            logging.getLogger("qcompile").warning("the draft %s makes no guesses past %d tokens", draft, context)
        return Draft(Instance(draft, self.threads, context, cache_tokens, device).engine, context, vocabulary)

    def _load(self, folder: Path, pages: int) -> CpuStep | GpuStep | BlockingGpuStep:
        step = self.manifest.step
        assert step
        build = self.build
        gpu = self.placement.gpu
        context = self.jobs.context
        with explained_loading(folder, self.manifest, self.placement, pages):
            if not gpu:
                return CpuStep(threads=self.threads, folder=folder, build=build, step=step, pages=pages, context=context)
            runner = GpuStep if build.calling_convention == RECORDS else BlockingGpuStep
            return runner(gpu=gpu, folder=folder, build=build, step=step, pages=pages, context=context)


@contextmanager
def explained_loading(folder: Path, manifest: Manifest, placement: Placement, pages: int) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, IndexError) as error:
        if placement.gpu and (failure := device_failure(error, manifest, placement, pages)):
            raise failure from error
        remedy = manifest.compile_command(folder)
        raise ArtifactError(f"IREE cannot load {folder} ({cause_of(error)}). Run `{remedy}`") from error
