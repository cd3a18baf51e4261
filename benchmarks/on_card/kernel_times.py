"""The time of each CUDA kernel in a step, from CUPTI through torch's profiler."""

import json
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

from on_card.generation import Timer
from on_card.workloads import MeasurementError, Workload
from qcompile.files import JsonObject
from qcompile.report import table

_DEVICE_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset")
_MOST_STEPS = 32


class NoProfilerError(MeasurementError):
    """Nothing is wrong with the kernels, but this machine cannot time them."""


class Profiler:
    """Traces the kernels of a workload.

    CUPTI slows every launch once it is attached. So nothing else is timed in a process that has one of these.
    """

    def __init__(self, artifact: Path, device: str, workloads: Sequence[Workload]) -> None:
        # Attaching CUPTI a second time can crash a process that has CUDA graphs.
        os.environ.update(TEARDOWN_CUPTI="0", DISABLE_CUPTI_LAZY_REINIT="1")
        try:
            from torch import profiler
        except ImportError as error:
            raise NoProfilerError("each kernel's time needs torch, built for CUDA, which is not installed") from error
        if profiler.ProfilerActivity.CUDA not in profiler.supported_activities():
            raise NoProfilerError("each kernel's time needs torch, built for CUDA, and this one finds no card")
        self._profiler = profiler
        self._trace(lambda: None)  # CUPTI must be there before any graph is built.
        self._timer = Timer(artifact, device, workloads)

    def kernels(self, workload: Workload) -> list[JsonObject]:
        steps = min(workload.decode_steps, _MOST_STEPS) or 1
        lengths = [steps] * workload.sequences
        prompts = self._timer.fresh_prompts(workload)
        self._timer.generate(workload, prompts, lengths)
        # The prefix cache now holds these prompts, so that a second run of them has only decode steps.
        if not workload.decode_steps:
            prompts = self._timer.fresh_prompts(workload)
        results = []
        events = self._trace(lambda: results.extend(self._timer.generate(workload, prompts, lengths)))
        if workload.decode_steps and any(each.cached_tokens < each.prompt_tokens - 1 for each in results):
            raise MeasurementError("the prefix cache lost a prompt, so the trace has more than decode steps")
        return summarize(events, steps)

    def _trace(self, run: Callable[[], object]) -> list[JsonObject]:
        with self._profiler.profile(activities=[self._profiler.ProfilerActivity.CUDA]) as profile:
            run()
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "trace.json")
            profile.export_chrome_trace(str(path))
            return json.loads(path.read_text())["traceEvents"]


def summarize(events: Sequence[JsonObject], steps: int) -> list[JsonObject]:
    """Return one entry for each kernel or kind of copy in a Chrome trace, with the costliest first."""
    launches = defaultdict(list)
    for event in events:
        if event.get("cat") in _DEVICE_CATEGORIES:
            launches[event["name"]].append(event)
    if not launches:
        raise MeasurementError("the profiler saw no kernel. CUPTI may lack permission, or be older than the driver")
    kernels = [_kernel_entry(name, launches[name], steps) for name in launches]
    return sorted(kernels, key=lambda kernel: -kernel["us_per_step"])


def _kernel_entry(name: str, launches: Sequence[JsonObject], steps: int) -> JsonObject:
    durations_us = [launch["dur"] for launch in launches]
    configuration = launches[0].get("args", {})
    return {
        "name": name,
        "launches_per_step": len(launches) / steps,
        "median_us": median(durations_us),
        "us_per_step": sum(durations_us) / steps,
        "grid": configuration.get("grid"),
        "block": configuration.get("block"),
        "registers": configuration.get("registers per thread"),
    }


def _dimensions(sizes: Sequence[int] | None) -> str:
    return "x".join(str(size) for size in sizes or ())


def as_text(profile: JsonObject) -> str:
    kernels = profile["kernels"]
    step_us = profile["step_us"]
    busy_us = sum(kernel["us_per_step"] for kernel in kernels)
    launches = sum(kernel["launches_per_step"] for kernel in kernels)
    heading = f"{profile['workload']}: a step takes {step_us:.0f} us, and its {launches:.0f} launches {busy_us:.0f} us"
    rows = [["kernel", "launches", "us each", "us a step", "of the step", "grid", "block", "registers"]]
    rows += [
        [
            kernel["name"][:48],
            f"{kernel['launches_per_step']:.3g}",
            f"{kernel['median_us']:.1f}",
            f"{kernel['us_per_step']:.1f}",
            f"{kernel['us_per_step'] / step_us:.1%}",
            _dimensions(kernel["grid"]),
            _dimensions(kernel["block"]),
            kernel["registers"] or "",
        ]
        for kernel in kernels
    ]
    return f"{heading}\n{table(rows)}"
