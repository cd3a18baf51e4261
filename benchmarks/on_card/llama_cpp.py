"""Times llama.cpp with its own tools: all layers on the card, with flash attention."""

import json
import math
import os
import subprocess
from pathlib import Path
from statistics import median

import click

from on_card.workloads import REPEATS, MeasurementError, Workload
from qcompile.files import JsonObject

BENCH = "llama-bench"
BATCHED_BENCH = "llama-batched-bench"
_MICRO_BATCHES = (512, 2048)
"""llama.cpp's default micro-batch, and the size that is often faster for a long prompt. The faster counts."""
_CONTEXT_PADDING = 256


class LlamaCpp:
    """llama.cpp's benchmark tools, in the folder of its binaries."""

    def __init__(self, folder: Path, timeout_s: float) -> None:
        self._folder = folder.resolve()
        self._timeout_s = timeout_s
        self.facts: JsonObject = {}
        """What llama-bench has said of its build and its device."""

    def require_tool_for(self, workload: Workload) -> None:
        tool = BATCHED_BENCH if workload.sequences > 1 else BENCH
        if not os.access(self._folder / tool, os.X_OK):
            raise click.ClickException(f"{self._folder} has no {tool}. Build that target, and name its bin folder")

    def tokens_per_s(self, gguf: Path, workload: Workload) -> float:
        try:
            return self._batch(gguf, workload) if workload.sequences > 1 else self._one_sequence(gguf, workload)
        except (KeyError, json.JSONDecodeError) as error:
            raise MeasurementError(f"this llama.cpp prints its results in another format ({error!r})") from error

    def _one_sequence(self, gguf: Path, workload: Workload) -> float:
        if workload.decode_steps:
            flags = {"-p": 0, "-n": workload.decode_steps, "-d": workload.prompt_tokens}
        else:
            sizes = _MICRO_BATCHES if workload.prompt_tokens > _MICRO_BATCHES[0] else _MICRO_BATCHES[:1]
            flags = {"-p": workload.prompt_tokens, "-n": 0, "-ub": ",".join(map(str, sizes))}
        tests = self._run(BENCH, gguf, flags | {"-fa": 1, "-r": REPEATS, "-o": "jsonl"})
        self.facts = {key: tests[0][key] for key in ("build_commit", "backends", "gpu_info")}
        return max(median(test["samples_ts"]) for test in tests)

    def _batch(self, gguf: Path, workload: Workload) -> float:
        """Time several sequences. The tool's own warm-up has only one, so the first of these runs is dropped."""
        length = workload.prompt_tokens + workload.decode_steps
        padded_length = math.ceil(length / _CONTEXT_PADDING) * _CONTEXT_PADDING
        flags = {
            "-c": workload.sequences * padded_length,
            "-npp": workload.prompt_tokens,
            "-ntg": workload.decode_steps,
            "-npl": ",".join([str(workload.sequences)] * (1 + REPEATS)),
            "-fa": "on",
            "--output-format": "jsonl",
        }
        tests = self._run(BATCHED_BENCH, gguf, flags)
        return median(test["speed_tg"] for test in tests[-REPEATS:])

    def _run(self, tool: str, gguf: Path, flags: dict[str, object]) -> list[JsonObject]:
        command = [str(self._folder / tool), "-m", str(gguf), "-ngl", "999"]
        for flag, value in flags.items():
            command += [flag, str(value)]
        try:
            done = subprocess.run(
                command, env=self._environment(), capture_output=True, errors="replace", timeout=self._timeout_s
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise MeasurementError(str(error)) from error
        lines = [line for line in done.stdout.splitlines() if line.startswith("{")]
        if done.returncode or not lines:
            cause = " ".join(done.stderr.strip().splitlines()[-3:])
            raise MeasurementError(f"`{' '.join(command)}` gave no result (status {done.returncode}): {cause}")
        return list(map(json.loads, lines))

    def _environment(self) -> dict[str, str]:
        """Let llama.cpp find the libraries beside it, and show it one card, or it would split the model among all."""
        libraries = os.pathsep.join(filter(None, [str(self._folder), os.environ.get("LD_LIBRARY_PATH")]))
        first_card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        inherited = {name: value for name, value in os.environ.items() if name != "OMP_WAIT_POLICY"}  # The compiler's.
        return inherited | {"LD_LIBRARY_PATH": libraries, "CUDA_VISIBLE_DEVICES": first_card}
