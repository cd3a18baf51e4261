"""Measures the goals in alternating rounds, and reports each as a median with its range."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import median

import click

from on_card.generation import Timer
from on_card.kernel_times import NoProfilerError, Profiler
from on_card.llama_cpp import LlamaCpp
from on_card.weights import random_artifact, random_gguf
from on_card.worker import Worker
from on_card.workloads import CUDA, LLAMA_CPP, VULKAN, Goal, Measurement, MeasurementError, Workload
from qcompile.files import JsonObject
from qcompile.report import table

_DEVICES = {CUDA: "cuda:0", VULKAN: "vulkan"}


class Comparison:
    """Times every measurement that the rows' goals need. Without `llama_cpp`, only our side is measured."""

    def __init__(
        self, rows: Mapping[str, list[Goal]], shapes: Path, work: Path, llama_cpp: LlamaCpp | None, timeout_s: float
    ) -> None:
        self._rows = rows
        self._llama_cpp = llama_cpp
        self._timeout_s = timeout_s
        self._rates: dict[Measurement, list[float]] = {}
        """The tokens a second of each measurement, in each round so far."""
        for goal in chain.from_iterable(rows.values()):
            for measurement in (goal.subject, goal.baseline):
                if measurement and (llama_cpp or measurement.engine != LLAMA_CPP):
                    self._rates[measurement] = []
        self.failures: dict[str, str] = {}
        self._engines: dict[str, JsonObject] = {}
        self._profiles: list[JsonObject] = []
        self._notes: list[str] = []

        theirs = [each.workload for each in self._rates if each.engine == LLAMA_CPP]
        for workload in theirs:
            llama_cpp.require_tool_for(workload)
        self._ggufs = {workload.shape: random_gguf(shapes / workload.shape, work) for workload in theirs}
        ours = dict.fromkeys((each.engine, each.workload.shape) for each in self._rates if each.engine != LLAMA_CPP)
        self._artifacts = {shape: random_artifact(shapes / shape, work) for _, shape in ours}
        self._timers = {(engine, shape): self._worker(Timer, engine, shape) for engine, shape in ours}

    def _workloads(self, engine: str, shape: str) -> list[Workload]:
        return [each.workload for each in self._rates if (each.engine, each.workload.shape) == (engine, shape)]

    def _worker(self, kind: type[Timer | Profiler], engine: str, shape: str) -> Worker:
        make = partial(kind, self._artifacts[shape], _DEVICES[engine], self._workloads(engine, shape))
        return Worker(make, self._timeout_s)

    def run_round(self, number: int) -> None:
        """Take each measurement once.

        Every other round goes backwards, so that a drift in the card's clock favours neither side.
        """
        order = list(self._rates)
        if number % 2 == 0:
            order.reverse()
        for measurement in order:
            if str(measurement) in self.failures:
                continue
            try:
                rate = self._measure(measurement)
            except MeasurementError as error:
                self.failures[str(measurement)] = str(error)
                click.echo(f"round {number}, {measurement}: FAILED: {error}", err=True)
            else:
                self._rates[measurement].append(rate)
                click.echo(f"round {number}, {measurement}: {rate:.1f} tokens/s", err=True)

    def _measure(self, measurement: Measurement) -> float:
        workload = measurement.workload
        if measurement.engine == LLAMA_CPP:
            rate = self._llama_cpp.tokens_per_s(self._ggufs[workload.shape], workload)
            self._engines[LLAMA_CPP] = self._llama_cpp.facts
            return rate
        timer = self._timers[measurement.engine, workload.shape]
        self._engines[measurement.engine] = timer.call("facts")
        return timer.call("tokens_per_s", workload)

    def close(self) -> None:
        for timer in self._timers.values():
            timer.close()

    def profile(self) -> None:
        """Time the kernels of each workload that was measured on CUDA."""
        for shape in self._artifacts:
            profiler = self._worker(Profiler, CUDA, shape)
            try:
                for workload in self._workloads(CUDA, shape):
                    self._profile_one(profiler, workload)
            except NoProfilerError as error:
                self._notes.append(str(error))
                return
            finally:
                profiler.close()

    def _profile_one(self, profiler: Worker, workload: Workload) -> None:
        rates = self._rates[Measurement(CUDA, workload)]
        if not rates:
            return
        try:
            kernels = profiler.call("kernels", workload)
        except NoProfilerError:
            raise
        except MeasurementError as error:
            self.failures[f"the kernels of {workload}"] = str(error)
            return
        tokens = workload.sequences if workload.decode_steps else workload.prompt_tokens
        step_us = tokens / median(rates) * 1e6
        self._profiles.append({"workload": str(workload), "step_us": step_us, "kernels": kernels})

    def report(self) -> JsonObject:
        verdicts = []
        for row, goals in self._rows.items():
            verdicts += [{"row": row} | judge(goal, self._rates) for goal in goals]
        return {
            "engines": self._engines,
            "goals": verdicts,
            "profiles": self._profiles,
            "failures": self.failures,
            "notes": [*_mismatches(self._engines), *self._notes],
        }


def _mismatches(engines: Mapping[str, JsonObject]) -> Iterator[str]:
    """Yield each reason why a ratio may not mean what it seems to."""
    peer = engines.get(LLAMA_CPP)
    if peer and not ("CUDA" in peer["backends"] and peer["gpu_info"]):
        yield f"llama.cpp did not run on a CUDA card (its backends: {peer['backends']})"
    if CUDA in engines and VULKAN in engines and engines[CUDA]["gpu"] != engines[VULKAN]["gpu"]:
        yield "CUDA and Vulkan ran on different devices"


def judge(goal: Goal, rates: Mapping[Measurement, Sequence[float]]) -> JsonObject:
    """Compare a goal with the measured rates, taking each ratio within one round.

    Without one round that has both sides, the result and `is_met` are None.
    """
    ours = list(rates.get(goal.subject, ()))
    if goal.baseline:
        theirs = list(rates.get(goal.baseline, ()))
        results = [our_rate / their_rate for our_rate, their_rate in zip(ours, theirs, strict=False)]
    else:
        theirs = []
        results = ours
    return {
        "workload": str(goal.subject.workload),
        "engine": goal.subject.engine,
        "tokens_per_s": ours,
        "baseline": goal.baseline_name or None,
        "baseline_tokens_per_s": theirs,
        "result": {"median": median(results), "min": min(results), "max": max(results)} if results else None,
        "goal": goal.least,
        "is_met": median(results) >= goal.least if results else None,
    }


def as_text(report: JsonObject) -> str:
    engines = []
    for name, facts in report["engines"].items():
        if facts:
            known = [str(value) for value in facts.values() if value]
            engines.append(f"{name}: {', '.join(known)}")
    rows = [["row", "workload", "tokens/s", "against", "its tokens/s", "result (range)", "goal", "met"]]
    rows += map(_goal_cells, report["goals"])
    return "\n".join([*engines, "", table(rows)])


def _goal_cells(goal: JsonObject) -> list[str]:
    def rate(rates: Sequence[float]) -> str:
        return f"{median(rates):.1f}" if rates else ""

    pattern = "{median:.2f}x ({min:.2f} to {max:.2f})" if goal["baseline"] else "{median:.1f} ({min:.1f} to {max:.1f})"
    return [
        goal["row"],
        goal["workload"],
        rate(goal["tokens_per_s"]),
        goal["baseline"] or "",
        rate(goal["baseline_tokens_per_s"]),
        pattern.format(**goal["result"]) if goal["result"] else "not measured",
        f"{goal['goal']:g}" + ("x" if goal["baseline"] else " tokens/s"),
        {True: "yes", False: "NO", None: ""}[goal["is_met"]],
    ]
