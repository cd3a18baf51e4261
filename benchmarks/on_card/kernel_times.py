"""The time of each CUDA kernel in a step, from CUPTI through torch's profiler."""

import json
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from on_card.generation import Timer
from on_card.workloads import MeasurementError, Workload
from qcompile.report import table

_DEVICE_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset")
_MOST_STEPS = 32


class NoProfilerError(MeasurementError):
    """Nothing is wrong with the kernels, but this machine cannot time them."""


class Profiler:
    """CUPTI slows every launch once it is attached. So nothing else is timed in a process that has one of these."""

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

    def kernels(self, workload: Workload) -> list[dict[str, Any]]:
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

    def _trace(self, run: Callable[[], object]) -> list[dict[str, Any]]:
        with self._profiler.profile(activities=[self._profiler.ProfilerActivity.CUDA]) as profile:
            run()
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "trace.json")
            profile.export_chrome_trace(str(path))
            return json.loads(path.read_text())["traceEvents"]


def summarize(events: Sequence[dict[str, Any]], steps: int) -> list[dict[str, Any]]:
    """One entry for each kernel or kind of copy in a Chrome trace, with the costliest first."""
    launches = defaultdict(list)
    for event in events:
        if event.get("cat") in _DEVICE_CATEGORIES:
            launches[event["name"]].append(event)
    if not launches:
        raise MeasurementError("the profiler saw no kernel. CUPTI may lack permission, or be older than the driver")
    kernels = [
        {
            "name": name,
            "launches_per_step": len(own) / steps,
            "median_us": median(event["dur"] for event in own),
            "us_per_step": sum(event["dur"] for event in own) / steps,
            "grid": own[0].get("args", {}).get("grid"),
            "block": own[0].get("args", {}).get("block"),
            "registers": own[0].get("args", {}).get("registers per thread"),
        }
        for name, own in launches.items()
    ]
    return sorted(kernels, key=lambda kernel: -kernel["us_per_step"])


def as_text(profile: dict[str, Any]) -> str:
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
            *("x".join(map(str, kernel[key] or ())) for key in ("grid", "block")),
            kernel["registers"] or "",
        ]
        for kernel in kernels
    ]
    return f"{heading}\n{table(rows)}"
