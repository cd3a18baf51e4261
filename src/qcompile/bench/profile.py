"""Where one step's time goes, from the times that IREE's runtime records for each dispatch."""

import importlib.resources
import json
import subprocess
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from qcompile.errors import GenerationError, InputError
from qcompile.report import table
from qcompile.runtime.artifact.manifest import CPU_TARGET, ENTRY_POINT, PARAMETER_SCOPE, ModelInfo, read_language_model
from qcompile.runtime.artifact.paging import pages_for
from qcompile.runtime.devices.placement import place
from qcompile.runtime.instance import choose_threads

_BETWEEN = "(between kernels)"


@dataclass(frozen=True)
class KernelTime:
    name: str
    calls: int
    seconds: float
    """For all its calls in a step; the median over the steps."""


@dataclass(frozen=True)
class Profile:
    rows: int
    batch: int
    depth: int
    threads: int
    step_seconds: float
    kernels: list[KernelTime]

    def __str__(self) -> str:
        total = sum(kernel.seconds for kernel in self.kernels)
        lines = [
            (each.name, each.calls or "", f"{each.seconds * 1e3:.3f}", f"{each.seconds / total:.1%}")
            for each in self.kernels
        ]
        return (
            f"one step of {self.batch} x {self.rows} rows at depth {self.depth}, on {self.threads} threads: "
            f"{self.step_seconds * 1e3:.2f} ms\n\n{table([('kernel', 'calls', 'ms', 'share'), *lines])}"
        )


def profile(folder: Path, rows: int, batch: int, depth: int | None, threads: int | None, steps: int) -> Profile:
    """A step that gives `rows` new tokens to each of `batch` sequences, which hold `depth` tokens already."""
    manifest = read_language_model(folder)
    info, threads = manifest.model, choose_threads(threads)
    depth = max(0, min(256, info.longest_context - rows)) if depth is None else depth
    if depth + rows > info.longest_context:
        raise InputError(f"{depth} + {rows} tokens exceed this model's {info.longest_context}. Lower --depth or --rows")
    if not manifest.builds[0].options.cpu:
        remedy = "Use `qcompile bench`, or the GPU maker's profiler on `qcompile run`"
        raise InputError(f"profile times CPU kernels, and {folder} has no build for {CPU_TARGET}. {remedy}")
    build = place(folder, manifest, "cpu", batch * pages_for(depth + rows)).build
    with tempfile.TemporaryDirectory(prefix="qcompile-profile-") as scratch:
        recording = Path(scratch, "steps.ireeprof")
        _run_iree_tool(
            "iree-benchmark-module",
            f"--module={folder / build.vmfb}",
            f"--parameters={PARAMETER_SCOPE}={folder / build.weights}",
            f"--function={ENTRY_POINT}",
            "--device=local-task",
            f"--task_topology_group_count={threads}",
            f"--benchmark_min_time={steps + 1}x",
            "--device_profiling_mode=host-execution,executable-metadata",
            f"--device_profiling_output={recording}",
            *_inputs(info, rows, batch, depth, Path(scratch)),
        )
        exported = _run_iree_tool("iree-profile", "export", "--format=ireeperf-jsonl", "--output=-", str(recording))
    step, kernels = _summarize([json.loads(line) for line in exported.splitlines()], steps)
    return Profile(rows, batch, depth, threads, step, kernels)


def _inputs(info: ModelInfo, rows: int, batch: int, depth: int, folder: Path) -> list[str]:
    pages = batch * pages_for(depth + rows)
    arrays = [
        np.random.default_rng(0).integers(0, info.vocabulary, batch * rows),
        np.tile(np.arange(depth, depth + rows), batch),
        np.arange(batch).repeat(rows),
        np.arange(pages).reshape(batch, -1),
        np.arange(1, batch + 1) * rows - 1,
        np.array([depth + rows]),
    ]
    for at, array in enumerate(arrays):
        np.save(folder / f"{at}.npy", array.astype(np.int32))
    elements = {"float16": "f16", "float32": "f32", "int8": "i8"}
    caches = ("x".join([*map(str, each.dimensions(pages)), elements[each.dtype]]) for each in info.caches)
    return [*(f"--input=@{folder / f'{at}.npy'}" for at in range(len(arrays))), *(f"--input={it}=1" for it in caches)]


def _run_iree_tool(tool: str, *flags: str) -> str:
    command = [str(importlib.resources.files("iree._runtime_libs") / tool), *flags]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2][:300] or f"exit status {done.returncode}"
        raise GenerationError(f"{tool} failed: {cause}. Check the artifact with `qcompile run`")
    return done.stdout


def _summarize(records: list[dict[str, Any]], steps: int) -> tuple[float, list[KernelTime]]:
    names = {
        (each["executable_id"], each["function_ordinal"]): each["name"]
        for each in records
        if each["record_type"] == "executable_function"
    }
    events = [each for each in records if each["record_type"] == "host_execution_event" and each["op"] == "dispatch"]
    events.sort(key=lambda event: event["start_host_time_ns"])
    per_step = len(events) // (steps + 1)
    times: dict[str, list[float]] = defaultdict(lambda: [0.0] * steps)
    calls: dict[str, int] = defaultdict(int)
    spans = []
    for step in range(steps):
        own = events[(step + 1) * per_step : (step + 2) * per_step]  # The first step is the warm-up.
        start = covered = own[0]["start_host_time_ns"]
        for event in own:
            # Independent dispatches may overlap. Shared time counts once, for the one that started first.
            name = names[event["executable_id"], event["function_ordinal"]]
            begin, end = (max(covered, event[f"{edge}_host_time_ns"]) for edge in ("start", "end"))
            times[_BETWEEN][step] += (begin - covered) / 1e9
            times[name][step] += (end - begin) / 1e9
            calls[name] += step == 0
            covered = end
        spans.append((covered - start) / 1e9)
    kernels = [KernelTime(name, calls[name], median(seconds)) for name, seconds in times.items()]
    return median(spans), sorted(kernels, key=lambda kernel: -kernel.seconds)
