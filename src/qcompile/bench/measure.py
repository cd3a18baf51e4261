"""Times one plan, in a process of its own so that its load time and peak memory are its alone."""

import logging
import multiprocessing
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import NamedTuple, Protocol

from qcompile.bench import machine
from qcompile.bench.energy import EnergyMeter
from qcompile.bench.samples import Run, Samples
from qcompile.bench.workload import BenchmarkPlan
from qcompile.errors import GenerationError
from qcompile.runtime.artifact.manifest import Build, Manifest
from qcompile.runtime.artifact.paging import PAGE_SIZE, cache_bytes
from qcompile.runtime.artifact.step import SLOTS
from qcompile.runtime.devices.gpu_memory import GpuMemory
from qcompile.runtime.devices.gpus import find_gpus
from qcompile.runtime.devices.placement import parse_device
from qcompile.runtime.engine.job_maker import JobMaker
from qcompile.runtime.engine.jobs import Generation
from qcompile.runtime.instance import Instance

_METER_INTERVAL_S = 10


class Subject(Protocol):
    """The thing being timed: an artifact, or its source model in transformers."""

    jobs: JobMaker
    load_s: float
    size_bytes: int
    device_memory_bytes: int | None
    """The size of the weights and the KV cache that it holds on its device."""

    def begin(self, jobs: Sequence[Generation]) -> None:
        """Forget the last batch, and take this one."""

    def feed(self, jobs: Sequence[Generation]) -> None:
        """Bring each job to its horizon. One that has no token left there receives its logits."""

    def decode(self, jobs: Sequence[Generation]) -> None:
        """Give each unfinished job at least one more token."""

    def bytes_read(self, lengths: Sequence[int]) -> int:
        """Return the bytes that one decode step reads for sequences this long, or 0 if that is not known."""


class _LayerCache(NamedTuple):
    """The KV cache of one layer."""

    bytes_per_token: int
    window: int
    """The most tokens that attention reads with a sliding window, or 0 without one."""


def _weight_bytes_per_step(manifest: Manifest, build: Build) -> int:
    """Count the weights that one token reads: no embedding table, and only the experts that it is routed to."""
    total = 0
    for layer in manifest.model.layers:
        if build.layer_kernels[layer.name] == "lookup":
            continue
        if layer.experts:
            total += layer.bytes * manifest.model.experts_per_token // layer.experts
        else:
            total += layer.bytes
    return total


class _Artifact:
    """The `Subject` that runs a compiled artifact."""

    def __init__(self, plan: BenchmarkPlan) -> None:
        start = time.perf_counter()
        instance = Instance(
            plan.folder,
            threads=plan.threads,
            context=plan.context,
            cache_tokens=plan.cache_tokens,
            device=plan.device,
            draft=plan.draft,
        )
        self.load_s = time.perf_counter() - start

        manifest = instance.manifest
        self._instance = instance
        self.jobs = instance.jobs
        self.size_bytes = sum(manifest.files.values())
        state_bytes = manifest.state_bytes(instance.sizes)
        self.device_memory_bytes: int | None = manifest.files[instance.build.weights] + state_bytes
        self._weight_bytes = _weight_bytes_per_step(manifest, instance.build)
        self._slot_bytes = manifest.step.bytes_per(SLOTS) if manifest.step else 0
        self._caches = [
            _LayerCache(bytes_per_token=cache_bytes([cache], 1) // PAGE_SIZE, window=window)
            for cache, window in zip(manifest.model.caches, manifest.model.windows, strict=True)
        ]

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
        total = self._weight_bytes + self._slot_bytes * len(lengths)
        for cache in self._caches:
            tokens = sum(min(length, cache.window or length) for length in lengths)
            total += cache.bytes_per_token * tokens
        return total


def _raise_errors(jobs: Sequence[Generation]) -> None:
    for job in jobs:
        if job.error:
            raise job.error


def _time_decoding(subject: Subject, jobs: Sequence[Generation], meter: EnergyMeter, run: Run) -> None:
    """Decode until every job is done, and add the steps' times, energy and bytes to `run`.

    The clock never stops between steps, since a GPU is by then running the next.
    """
    lengths_by_step = []
    last_step = time.perf_counter()
    last_reading = last_step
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


def _time_feeding(subject: Subject, jobs: Sequence[Generation], horizon: int | None = None) -> float:
    """Feed each prompt up to `horizon`, or else to its end, and return the seconds that it took."""
    for job in jobs:
        job.horizon = len(job.tokens) if horizon is None else horizon
    start = time.perf_counter()
    subject.feed(jobs)
    return time.perf_counter() - start


def _time_batch(subject: Subject, jobs: Sequence[Generation], depth: int, meter: EnergyMeter) -> Run:
    """Time one batch, after filling the KV cache with each prompt's first `depth` tokens.

    All prompts run first and then all answers, so that neither rate has a share of the other's work.
    """
    subject.begin(jobs)
    if depth:
        _time_feeding(subject, jobs, horizon=depth)
    run = Run(prompt_tokens=sum(len(job.tokens) - depth for job in jobs))

    meter.joules_since_last_reading()  # Discards the energy used so far.
    start = time.perf_counter()
    run.prefill_s = _time_feeding(subject, jobs)
    run.joules = meter.joules_since_last_reading()
    _time_decoding(subject, jobs, meter, run)

    run.decode_s = sum(run.step_s)
    run.decoded_tokens = sum(len(job.result().tokens) - 1 for job in jobs)
    run.first_token_s = [job.first_token_at - start for job in jobs]
    run.request_s = [job.last_token_at - start for job in jobs]
    return run


def _time_run(subject: Subject, plan: BenchmarkPlan, meter: EnergyMeter) -> Run:
    """Time one pass over all the plan's prompts."""
    run = Run()
    for jobs in plan.batches(subject.jobs):
        run += _time_batch(subject, jobs, plan.depth, meter)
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
    runs = [_time_run(subject, plan, meter) for _ in range(plan.runs)]

    peak_ram_bytes = machine.peak_ram()
    load_s = subject.load_s
    size_bytes = subject.size_bytes
    device_memory_bytes = subject.device_memory_bytes
    del subject  # The GPU may have no room for both the model and the buffers that measure its bandwidth.
    return Samples(
        runs=runs,
        load_s=load_s,
        size_bytes=size_bytes,
        peak_ram_bytes=peak_ram_bytes,
        device_memory_bytes=device_memory_bytes,
        bandwidth_bytes_per_s=_bandwidth(plan),
        energy_source=meter.source,
    )


def _bandwidth(plan: BenchmarkPlan) -> float:
    """Measure the memory bandwidth of the plan's device, in bytes a second."""
    target, index = parse_device(plan.device or "cpu")
    if index is None:
        return machine.read_bandwidth(plan.threads)
    gpu = find_gpus(target)[index]
    return machine.gpu_bandwidth(GpuMemory(gpu.open()), gpu.memory_bytes)


def measure(plan: BenchmarkPlan, baseline: str | None = None) -> Samples:
    """Time the plan's artifact, or, given a baseline's precision, its source model in transformers."""
    try:
        with ProcessPoolExecutor(max_workers=1, mp_context=multiprocessing.get_context("spawn")) as process:
            return process.submit(_measure, plan, baseline).result()
    except BrokenProcessPool as error:
        raise GenerationError(
            "the measuring process was killed, most likely for lack of memory. Lower --batch, or drop --baseline"
        ) from error
