"""Shows where one step's time goes, from the times that IREE's runtime records for each dispatch."""

import importlib.resources
import json
import subprocess
import tempfile
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import NamedTuple, TypedDict

import numpy as np

from qcompile.errors import GenerationError, InputError
from qcompile.report import table
from qcompile.runtime.artifact.manifest import CPU_TARGET, ENTRY_POINT, PARAMETER_SCOPE, read_language_model
from qcompile.runtime.artifact.paging import pages_for
from qcompile.runtime.artifact.step import IMAGE_ROWS, LAST_POSITIONS, NO_IMAGE, NO_SLOT, StateSizes, StepDescription
from qcompile.runtime.devices.host import choose_threads
from qcompile.runtime.devices.placement import place

_BETWEEN = "(between kernels)"
_DEFAULT_DEPTH = 256
_IREE_ELEMENTS = {
    "int8": "i8",
    "uint8": "i8",
    "int16": "i16",
    "int32": "i32",
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "f32",
}


@dataclass(frozen=True)
class KernelTime:
    """One kernel's share of a step."""

    name: str
    calls: int
    seconds: float
    """The time of all its calls in a step; the median over the steps."""


@dataclass(frozen=True)
class Profile:
    """The time of a step, and of each of its kernels, slowest first."""

    rows: int
    batch: int
    depth: int
    threads: int
    step_seconds: float
    kernels: list[KernelTime]

    def __str__(self) -> str:
        total = sum(kernel.seconds for kernel in self.kernels)
        lines = [
            (kernel.name, kernel.calls or "", f"{kernel.seconds * 1e3:.3f}", f"{kernel.seconds / total:.1%}")
            for kernel in self.kernels
        ]
        return (
            f"one step of {self.batch} x {self.rows} rows at depth {self.depth}, on {self.threads} threads: "
            f"{self.step_seconds * 1e3:.2f} ms\n\n{table([('kernel', 'calls', 'ms', 'share'), *lines])}"
        )


class _ProfilerRecord(TypedDict, total=False):
    """The keys that we read in a line from `iree-profile`. Which of them it has depends on its `record_type`."""

    record_type: str
    executable_id: int
    function_ordinal: int
    name: str
    op: str
    start_host_time_ns: int
    end_host_time_ns: int


class _Dispatch(NamedTuple):
    kernel: str
    start_ns: int
    end_ns: int


def profile(folder: Path, rows: int, batch: int, depth: int | None, threads: int | None, steps: int) -> Profile:
    """Time a step that gives `rows` new tokens to each of `batch` sequences, which hold `depth` tokens already."""
    manifest = read_language_model(folder)
    assert manifest.step
    threads = choose_threads(threads)
    longest = manifest.model.longest_context
    if depth is None:
        depth = max(0, min(_DEFAULT_DEPTH, longest - rows))
    if depth + rows > longest:
        raise InputError(f"{depth} + {rows} tokens exceed this model's {longest}. Lower --depth or --rows")
    if not manifest.builds[0].options.cpu:
        remedy = "Use `qcompile bench`, or the GPU maker's profiler on `qcompile run`"
        raise InputError(f"profile times CPU kernels, and {folder} has no build for {CPU_TARGET}. {remedy}")
    pages = batch * pages_for(depth + rows)
    sizes = StateSizes(pages=pages, window_pages=pages, slots=2 * batch)
    build = place(folder, manifest, "cpu", sizes).build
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
            *_input_flags(manifest.step, sizes, Path(scratch), rows=rows, batch=batch, depth=depth),
        )
        exported = _run_iree_tool("iree-profile", "export", "--format=ireeperf-jsonl", "--output=-", str(recording))
    records = [json.loads(line) for line in exported.splitlines()]
    step_seconds, kernels = _summarize(records, steps)
    return Profile(rows=rows, batch=batch, depth=depth, threads=threads, step_seconds=step_seconds, kernels=kernels)


def _input_flags(
    step: StepDescription, sizes: StateSizes, scratch: Path, *, rows: int, batch: int, depth: int
) -> list[str]:
    """Return an `--input` for each argument of the step: a file in `scratch` for an input, and ones for state."""
    sequences = np.arange(batch).repeat(rows)
    page_table = np.arange(sizes.pages).reshape(batch, -1)
    targets = np.full(batch * rows, NO_SLOT)
    targets[rows - 1 :: rows] = np.arange(batch) + (batch if rows > 1 else 0)
    arrays = {
        "tokens": np.random.default_rng(0).integers(0, step.vocabulary, batch * rows),
        "positions": np.tile(np.arange(depth, depth + rows), batch),
        "sequences": sequences,
        "page_table": page_table,
        "window_table": page_table,
        "slots": np.stack([sequences * rows, (sequences + 1) * rows, sequences, targets], axis=1),
        "logit_rows": np.arange(1, batch + 1) * rows - 1,
        "context": np.array([depth + rows]),
        IMAGE_ROWS: np.full((batch * rows, step.image_width), NO_IMAGE),
    }
    arrays[LAST_POSITIONS] = arrays["positions"]
    flags = []
    for spec in step.inputs:
        path = scratch / f"{spec.name}.npy"
        np.save(path, arrays[spec.name].astype(spec.dtype))
        flags.append(f"--input=@{path}")
    for state in step.state:
        dimensions = "".join(f"{size}x" for size in state.shape_with(sizes))
        flags.append(f"--input={dimensions}{_IREE_ELEMENTS[state.dtype]}=1")
    return flags


def _run_iree_tool(tool: str, *flags: str) -> str:
    command = [str(importlib.resources.files("iree._runtime_libs") / tool), *flags]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        cause = last_line[:300] or f"exit status {done.returncode}"
        raise GenerationError(f"{tool} failed: {cause}. Check the artifact with `qcompile run`")
    return done.stdout


def _dispatches(records: Sequence[_ProfilerRecord]) -> list[_Dispatch]:
    """Return the dispatches among the profiler's records, in the order in which they started."""
    kernel_names = {
        (record["executable_id"], record["function_ordinal"]): record["name"]
        for record in records
        if record["record_type"] == "executable_function"
    }
    dispatches = [
        _Dispatch(
            kernel=kernel_names[record["executable_id"], record["function_ordinal"]],
            start_ns=record["start_host_time_ns"],
            end_ns=record["end_host_time_ns"],
        )
        for record in records
        if record["record_type"] == "host_execution_event" and record["op"] == "dispatch"
    ]
    return sorted(dispatches, key=lambda dispatch: dispatch.start_ns)


def _summarize(records: Sequence[_ProfilerRecord], steps: int) -> tuple[float, list[KernelTime]]:
    """Return a step's median time and its kernels' times, from the records of a warm-up and `steps` more steps."""
    dispatches = _dispatches(records)
    per_step = len(dispatches) // (steps + 1)
    seconds: dict[str, list[float]] = defaultdict(lambda: [0.0] * steps)
    calls = Counter(dispatch.kernel for dispatch in dispatches[per_step : 2 * per_step])
    step_seconds = []
    for step in range(steps):
        first = (step + 1) * per_step
        step_start = dispatches[first].start_ns
        counted_until = step_start
        for dispatch in dispatches[first : first + per_step]:
            # Independent dispatches may overlap. Shared time counts once, for the one that started first.
            start = max(counted_until, dispatch.start_ns)
            end = max(counted_until, dispatch.end_ns)
            seconds[_BETWEEN][step] += (start - counted_until) / 1e9
            seconds[dispatch.kernel][step] += (end - start) / 1e9
            counted_until = end
        step_seconds.append((counted_until - step_start) / 1e9)
    kernels = [KernelTime(name=name, calls=calls[name], seconds=median(times)) for name, times in seconds.items()]
    return median(step_seconds), sorted(kernels, key=lambda kernel: -kernel.seconds)
