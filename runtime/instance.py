"""A loaded artifact: its device, its engine, and any draft model."""

import logging
from functools import partial
from pathlib import Path

from qcompile.errors import InputError
from qcompile.runtime.artifact.conventions import RECORDS, RUNS_AND_CHOOSES
from qcompile.runtime.artifact.images import TOWER
from qcompile.runtime.artifact.integrity import load_one_version
from qcompile.runtime.artifact.manifest import Manifest, read_language_model
from qcompile.runtime.artifact.state_sizes import choose_context, longest_window, state_sizes
from qcompile.runtime.artifact.step import WINDOW_PAGES, StateSizes
from qcompile.runtime.devices.host import choose_threads as choose_threads
from qcompile.runtime.devices.placement import Placement, explained_loading, place
from qcompile.runtime.engine.draft import Draft
from qcompile.runtime.engine.fairness import Fairness
from qcompile.runtime.engine.job_maker import JobMaker
from qcompile.runtime.engine.loop import Engine, StepLimits
from qcompile.runtime.engine.picking import PickingEngine
from qcompile.runtime.engine.queueing import QueueingEngine
from qcompile.runtime.engine.rolling_state import RollingState
from qcompile.runtime.images.tower import Tower
from qcompile.runtime.module import Module
from qcompile.runtime.runners.blocking_gpu import BlockingGpuStep
from qcompile.runtime.runners.cpu import CpuStep
from qcompile.runtime.runners.gpu import MOST_ROWS, GpuStep
from qcompile.runtime.text.prompts import PromptEncoder

_log = logging.getLogger("qcompile")


def shared_vocabulary(folder: Path, manifest: Manifest, draft: Path, draft_manifest: Manifest) -> int:
    """Return how many logits a model and its draft model have in common. Refuse a draft with other tokens."""
    size = manifest.model.vocabulary
    draft_size = draft_manifest.model.vocabulary
    tokenizer = PromptEncoder(folder, manifest).tokenizer
    draft_tokenizer = PromptEncoder(draft, draft_manifest).tokenizer
    if tokenizer and draft_tokenizer:
        is_shared = tokenizer.get_vocab() == draft_tokenizer.get_vocab()
    else:
        is_shared = size == draft_size
    if not is_shared:
        raise InputError(
            f"the draft {draft} has another vocabulary than {folder}. Use a smaller model with the same tokenizer"
        )
    return min(size, draft_size)


def _step_limits(placement: Placement) -> StepLimits:
    """Return a GPU's larger limits if it can use them, and else a CPU's.

    Large steps need tuned kernels: the reference path's temporaries grow with rows times context.
    """
    build = placement.build
    if not placement.gpu:
        return StepLimits(measures_costs=bool(build.tuned_kernels) and not build.has_reference_op("matmul"))
    if placement.gpu.is_software or build.calling_convention == RUNS_AND_CHOOSES:
        return StepLimits()
    if build.has_reference_op("matmul") or build.has_reference_op("paged_attention"):
        return StepLimits()
    return StepLimits(rows=MOST_ROWS, rows_worth_a_step=16, fairness=Fairness(shared_rows=128))


class Instance:
    """A language model's artifact, loaded on a device. None for an option picks its default."""

    def __init__(
        self,
        folder: Path,
        threads: int | None,
        context: int | None,
        cache_tokens: int | None,
        device: str | None = None,
        draft: Path | None = None,
    ) -> None:
        load_one_version(
            folder,
            lambda: self._open(folder, threads=threads, context=context, cache_tokens=cache_tokens, device=device),
        )
        if draft:
            self.engine.draft = self._load_draft(folder, draft, cache_tokens or self.jobs.context, device)
        for note in self.placement.notes(folder):
            _log.warning("%s", note)

    def _open(
        self, folder: Path, *, threads: int | None, context: int | None, cache_tokens: int | None, device: str | None
    ) -> None:
        self.manifest = read_language_model(folder)
        self.threads = choose_threads(threads)
        context = choose_context(self.manifest, context)
        if cache_tokens is not None and (not isinstance(cache_tokens, int) or cache_tokens < context):
            raise InputError(f"the cache must hold at least the context's {context} tokens, not {cache_tokens!r}")
        sizes = state_sizes(self.manifest, context, cache_tokens or context)
        self.sizes = sizes
        self.placement: Placement = place(folder, self.manifest, device, sizes)
        self.build = self.placement.build
        self.jobs: JobMaker = JobMaker(folder, self.manifest, context)
        with explained_loading(folder, self.manifest, self.placement, sizes):
            self.step = self._load_step(folder, sizes, context)
        self.engine: Engine = self._make_engine(sizes)
        if images := self.jobs.encoder.images:
            tower = Module(folder / TOWER, threads=self.threads, device=self.placement.device)
            self.jobs.tower = Tower(tower, images)

    def _load_step(self, folder: Path, sizes: StateSizes, context: int) -> CpuStep | GpuStep | BlockingGpuStep:
        step = self.manifest.step
        assert step
        build = self.build
        gpu = self.placement.gpu
        if not gpu:
            return CpuStep(threads=self.threads, folder=folder, build=build, step=step, sizes=sizes, context=context)
        runner = GpuStep if build.calling_convention == RECORDS else BlockingGpuStep
        return runner(gpu=gpu, folder=folder, build=build, step=step, sizes=sizes, context=context)

    def _make_engine(self, sizes: StateSizes) -> Engine:
        limits = _step_limits(self.placement)
        window = longest_window(self.manifest)
        rolling = RollingState(
            slots=sizes.slots,
            window_pages=sizes.window_pages if window and sizes.window_pages < sizes.pages else 0,
            window=window,
            copy_window_page=partial(self.step.copy_page, unit=WINDOW_PAGES),
        )
        if isinstance(self.step, GpuStep):
            return QueueingEngine(self.step, sizes.pages, limits, rolling)
        if isinstance(self.step, CpuStep) and self.step.can_pick:
            return PickingEngine(self.step, sizes.pages, limits, rolling)
        if isinstance(self.step, BlockingGpuStep) and self.build.calling_convention == RUNS_AND_CHOOSES:
            return Engine(self.step, sizes.pages, self.step.choose, limits, rolling)
        return Engine(self.step, sizes.pages, limits=limits, rolling=rolling)

    def _load_draft(self, folder: Path, draft: Path, cache_tokens: int, device: str | None) -> Draft:
        manifest = read_language_model(draft)
        vocabulary = shared_vocabulary(folder, self.manifest, draft, manifest)
        context = min(self.jobs.context, manifest.model.longest_context)
        if context < self.jobs.context:
            _log.warning("the draft %s proposes no draft tokens past a context of %d", draft, context)
        instance = Instance(draft, threads=self.threads, context=context, cache_tokens=cache_tokens, device=device)
        limit_logits = instance.step.limit_logits if isinstance(instance.step, CpuStep) else None
        return Draft(instance.engine, context, vocabulary, self.engine.step_times, limit_logits)
