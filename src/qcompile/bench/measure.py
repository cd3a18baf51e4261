"""Times one plan, in a process of its own so that its load time and peak memory are its alone."""

import logging
import multiprocessing
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Protocol

from qcompile.bench import machine
from qcompile.bench.energy import EnergyMeter
from qcompile.bench.samples import Run, Samples
from qcompile.bench.workload import BenchmarkPlan
from qcompile.errors import GenerationError
from qcompile.runtime.artifact.paging import PAGE_SIZE, cache_bytes
from qcompile.runtime.devices.gpu_memory import GpuMemory
from qcompile.runtime.devices.gpus import find_gpus
from qcompile.runtime.devices.placement import parse_device
from qcompile.runtime.engine.job_maker import JobMaker
from qcompile.runtime.engine.jobs import Generation
from qcompile.runtime.instance import Instance

_METER_INTERVAL_S = 10


class Subject(Protocol):
    """Something that runs a model."""

    jobs: JobMaker
    load_s: float
    size_bytes: int
    device_memory_bytes: int | None
    """The weights and the KV cache that it holds on its device."""

    def begin(self, jobs: Sequence[Generation]) -> None:
        """Forget the last batch, and take this one."""

    def feed(self, jobs: Sequence[Generation]) -> None:
        """Bring each job to its horizon. One that has no token left there receives its logits."""

    def decode(self, jobs: Sequence[Generation]) -> None:
        """Give each unfinished job at least one more token."""

    def bytes_read(self, lengths: Sequence[int]) -> int:
        """By one decode step of sequences this long, or 0 if that is not known."""


class _Artifact:
    def __init__(self, plan: BenchmarkPlan) -> None:
        start = time.perf_counter()
        instance = Instance(plan.folder, plan.threads, plan.context, plan.cache_tokens, plan.device, plan.draft)
        self._instance = instance
        self.load_s = time.perf_counter() - start
        self.jobs, self.size_bytes = instance.jobs, sum(instance.manifest.files.values())
        info, readers = instance.manifest.model, instance.build.layer_kernels
        self._weight_bytes = sum(
            layer.bytes * info.experts_per_token // layer.experts if layer.experts else layer.bytes
            for layer in info.layers
            if readers[layer.name] != "lookup"
        )
        self._caches = [
            (cache_bytes([cache], 1) // PAGE_SIZE, window)
            for cache, window in zip(info.caches, info.windows, strict=True)
        ]
        cache = cache_bytes(info.caches, instance.engine.pool.capacity)
        self.device_memory_bytes: int | None = instance.manifest.files[instance.build.weights] + cache

    def begin(self, jobs: Sequence[Generation]) -> None:
        for job in jobs:
            self._instance.engine.add(job)

    def feed(self, jobs: Sequence[Generation]) -> None:
        while any(not job.done and job.unfed for job in jobs):
            self._instance.engine.step()
        _raise_errors(jobs)

    def decode(self, jobs: Sequence[Generation]) -> None:
        lengths = [len(job.tokens) for job in jobs]
        while any(not job.done and len(job.tokens) == length for job, length in zip(jobs, lengths, strict=True)):
            self._instance.engine.step()
        _raise_errors(jobs)

    def bytes_read(self, lengths: Sequence[int]) -> int:
        return self._weight_bytes + sum(
            size * min(each, window or each) for size, window in self._caches for each in lengths
        )


def _raise_errors(jobs: Sequence[Generation]) -> None:
    for job in jobs:
        if job.error:
            raise job.error


def _time_decoding(subject: Subject, jobs: Sequence[Generation], meter: EnergyMeter, run: Run) -> None:
    """The clock never stops between steps, since a GPU is by then running the next."""
    lengths_by_step = []
    last_step = last_reading = time.perf_counter()
    while lengths := [len(job.tokens) for job in jobs if not job.done]:
        for job in jobs:
            job.horizon = len(job.tokens) + 1  # Room for one step to be queued ahead, as in `generate`.
        subject.decode(jobs)
        now = time.perf_counter()
        run.step_s.append(now - last_step)
        lengths_by_step.append(lengths)
        last_step = now
        if now - last_reading > _METER_INTERVAL_S:
            run.joules += meter.joules_since_last_reading()
            last_reading = now
    run.joules += meter.joules_since_last_reading()
    run.decode_bytes = sum(map(subject.bytes_read, lengths_by_step))


def _time_batch(subject: Subject, jobs: Sequence[Generation], depth: int, meter: EnergyMeter) -> Run:
    """All prompts first and then all answers, so that neither rate has a share of the other's work."""

    def feed(depth: int | None = None) -> float:
        for job in jobs:
            job.horizon = len(job.tokens) if depth is None else depth
        start = time.perf_counter()
        subject.feed(jobs)
        return time.perf_counter() - start

    subject.begin(jobs)
    if depth:
        feed(depth)
    run = Run(prompt_tokens=sum(len(job.tokens) - depth for job in jobs))
    meter.joules_since_last_reading()
    start = time.perf_counter()
    run.prefill_s = feed()
    run.joules = meter.joules_since_last_reading()
    _time_decoding(subject, jobs, meter, run)
    run.decode_s, run.decoded_tokens = sum(run.step_s), sum(len(job.result().tokens) - 1 for job in jobs)
    run.first_token_s = [job.first_token_at - start for job in jobs]
    run.request_s = [job.last_token_at - start for job in jobs]
    return run


def _measure(plan: BenchmarkPlan, baseline: str | None) -> Samples:
    logging.basicConfig(format="warning: %(message)s")
    subject: Subject
    if baseline:
        from qcompile.bench.baseline import Baseline

        subject = Baseline(plan, baseline)
    else:
        subject = _Artifact(plan)
    meter = EnergyMeter()
    _time_batch(subject, plan.batches(subject.jobs)[0], plan.depth, meter)  # The warm-up.
    runs = [
        sum((_time_batch(subject, jobs, plan.depth, meter) for jobs in plan.batches(subject.jobs)), Run())
        for _ in range(plan.runs)
    ]
    memory = machine.peak_ram(), subject.device_memory_bytes
    sizes = subject.load_s, subject.size_bytes
    del subject  # The GPU may have no room for both.
    return Samples(runs, *sizes, *memory, _bandwidth(plan), meter.source)


def _bandwidth(plan: BenchmarkPlan) -> float:
    target, index = parse_device(plan.device or "cpu")
    if index is None:
        return machine.read_bandwidth(plan.threads)
    gpu = find_gpus(target)[index]
    return machine.gpu_bandwidth(GpuMemory(gpu.open()), gpu.memory_bytes)


def measure(plan: BenchmarkPlan, baseline: str | None = None) -> Samples:
    """The artifact, or, given a baseline's precision, its source model in transformers."""
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(_measure, plan, baseline).result()
    except BrokenProcessPool as error:
        raise GenerationError(
            "the measuring process was killed, most likely for lack of memory. Lower --batch, or drop --baseline"
        ) from error
