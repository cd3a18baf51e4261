"""The kit for a machine with a GPU and no compiler, cut down to one case and the tiny model's shape."""

import dataclasses
import json
import os
import pickle
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median

import gguf
import numpy as np
import pytest
import torch

import gpu_kit
import llama_cpp_stand_in as stand_in
import qcompile
from on_card import comparison, kernel_times
from on_card.checks import EXPECTED
from on_card.generation import Timer
from on_card.llama_cpp import LlamaCpp
from on_card.weights import random_artifact, random_gguf
from on_card.worker import Worker
from on_card.workloads import LARGE, SMALL, MeasurementError, Workload, goals_by_row
from qcompile.runtime.artifact.manifest import read_manifest
from tiers import exhaustive


@pytest.fixture(scope="module")
def kit(tiny_model, gpu_artifact, tmp_path_factory):
    kit = tmp_path_factory.mktemp("kit")
    cases = [case for case in gpu_kit.find_cases() if case.name == "gpu: subnormal scales"]
    gpu_kit.pack_runner(kit)
    gpu_kit.pack_cases(kit / "cases", cases, read_manifest(gpu_artifact).build_options)
    gpu_kit.pack_tiny_model(kit / "tiny", tiny_model, gpu_artifact, prompt_lengths=(3, 18), rows=18)
    for shape in (LARGE, SMALL):
        gpu_kit.pack_shape(kit / "shapes" / shape, gpu_artifact)
    for name in ("torch", "transformers", "brevitas", "torch_mlir"):
        (kit / f"{name}.py").write_text("raise ImportError")
    return kit


def run(kit, *arguments, status=0, **environment):
    command = [sys.executable, kit / "run.py", *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cuda", exhaustive("vulkan")])
def test_check_runs_each_build(kit, gpu_artifact, gpu_of, target):
    gpu = gpu_of(target)
    builds = [each for each in read_manifest(gpu_artifact).build_options if each.target == target]
    output = run(kit, "check", "--device", target).stdout
    assert all(f"{target}-{build.architecture} " in output for build in builds)
    builds_run = output.count(f" on {gpu.name} ")
    assert builds_run == len(builds) - output.count("is left out") > 0
    assert output.count("subnormal scales ... ok") == builds_run
    assert f"all {9 * builds_run} checks passed" in output


def test_check_goes_on_after_wrong_values(kit, gpu_of, tmp_path):
    gpu_of("cuda")
    kit = shutil.copytree(kit, tmp_path / "kit")
    expected = pickle.loads((kit / "tiny" / EXPECTED).read_bytes())
    answer = expected.answers[0]
    swapped = dataclasses.replace(answer, prompt=answer.prompt[::-1])
    wrong = dataclasses.replace(expected, logits=expected.logits * 1.02, answers=[swapped])
    (kit / "tiny" / EXPECTED).write_bytes(pickle.dumps(wrong))
    done = run(kit, "check", "--device=cuda", "--only=steps of 11", "--only=greedy", "--only=subnormal", status=1)
    assert done.stdout.count("FAILED") == 2 * done.stdout.count("... ok") > 0
    assert "logits in steps of 11" in done.stderr and "a greedy answer" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("hazards", "status"), [(0, 0), (2, 1)])
def test_sanitize_runs_the_checks_under_both_tools(kit, gpu_of, tmp_path, hazards, status):
    gpu_of("cuda")
    (tmp_path / "compute-sanitizer").write_text(
        '#!/bin/sh\ntool=$2\nwhile [ "${1#--}" != "$1" ]; do shift 2; done\n"$@" || exit\n'
        '[ $tool = memcheck ] && echo "========= ERROR SUMMARY: 0 errors" ||\n'
        f'echo "========= RACECHECK SUMMARY: {hazards} hazards displayed (0 errors, {hazards} warnings)"\n'
    )
    (tmp_path / "compute-sanitizer").chmod(0o755)
    done = run(kit, "sanitize", "--only=subnormal", status=status, PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert done.stdout.count("checks passed") == 2 and "memcheck: clean" in done.stdout
    assert ("failed under racecheck" in done.stderr) == bool(hazards)


def test_a_real_model_arrives_in_parts(kit, gpu_artifact, gpu_of, tmp_path, monkeypatch):
    """Its reference here is the same artifact on the GPU, since the CPU's reference path would need a compile."""
    load = partial(qcompile.load, gpu_artifact, device=gpu_of("cuda").name)
    monkeypatch.setattr(qcompile, "load", lambda *_, **__: load())
    monkeypatch.setattr(gpu_kit, "PART_BYTES", 200_000)
    gpu_kit.pack_real_model(tmp_path / "parts", gpu_artifact, gpu_artifact, new_tokens=3)
    output = run(kit, "real", tmp_path / "parts", "--device=cuda", "--only=question", "--only=steps of 40").stdout
    assert repr(load().generate(gpu_kit.QUESTION, 3, ignore_eos=True).text) in output and "worst error" in output

    (tmp_path / "parts/part-002").unlink()
    assert "missing or damaged" in run(kit, "real", tmp_path / "parts", status=1).stderr


@pytest.mark.slow
@pytest.mark.parametrize("rows", [["decode", "prefill-512"], exhaustive(list(goals_by_row()))], ids=["two", "all"])
def test_compare(kit, gpu_of, tmp_path, rows):
    gpu = gpu_of("cuda")
    peer = stand_in.install(tmp_path / "bin")
    options = ["--rounds=2", "--shorten=128", "--work", tmp_path, "-o", tmp_path / "report.json"]
    done = run(kit, "compare", peer, *options, *(f"--row={row}" for row in rows))

    report = json.loads((tmp_path / "report.json").read_text())
    assert list(dict.fromkeys(goal["row"] for goal in report["goals"])) == rows
    assert all(len(goal["tokens_per_s"]) == 2 and goal["is_met"] is not None for goal in report["goals"])
    decode = report["goals"][1]
    assert decode["baseline_tokens_per_s"] == [stand_in.DECODE] * 2
    assert decode["result"]["median"] == pytest.approx(median(decode["tokens_per_s"]) / stand_in.DECODE)
    assert f"{decode['result']['median']:.2f}x (" in done.stdout and gpu.model in done.stdout
    assert "did not run on a CUDA card" in done.stdout and "needs torch" in done.stdout

    order = [line.split(", ", 1)[1].rpartition(":")[0] for line in done.stderr.splitlines() if line.startswith("round")]
    assert order == order[::-1]


def test_a_failure_of_llama_cpp_leaves_our_figures(kit, gpu_of, tmp_path):
    gpu_of("cuda")
    peer = stand_in.install(tmp_path / "bin")
    (peer / "llama-bench").write_text("#!/bin/sh\necho 'out of memory' >&2; exit 1")
    options = ["--row=decode", "--rounds=1", "--shorten=128", "--no-kernels", "--work", tmp_path]
    done = run(kit, "compare", peer, *options, status=1)
    assert done.stdout.count("not measured") == 1 and "430 tokens/s" in done.stdout and "out of memory" in done.stderr

    (peer / "llama-batched-bench").unlink()
    assert "has no llama-batched-bench" in run(kit, "compare", peer, "--work", tmp_path, status=1).stderr


@pytest.mark.exhaustive
def test_bench(kit, gpu_of, tmp_path):
    options = ["--device=cuda", "--prompt-tokens=20", "--new-tokens=3", "--runs=1", "--json"]
    gpu = gpu_of("cuda")
    report = json.loads(run(kit, "bench", "--work", tmp_path, *options).stdout)
    assert (report["device"], report["new_tokens"]) == (gpu.name, 3)


def test_llama_cpp_gets_its_faster_micro_batch_and_room_for_a_batch(tmp_path):
    peer = LlamaCpp(stand_in.install(tmp_path / "bin"), timeout_s=60)
    (tmp_path / "model.gguf").touch()
    rate = partial(peer.tokens_per_s, tmp_path / "model.gguf")
    assert rate(Workload(LARGE, 2048)) == stand_in.PREFILL[2048]
    assert rate(Workload(LARGE, 256, decode_steps=128, sequences=32)) == stand_in.BATCH


def test_the_gguf_has_the_artifacts_matrices(kit, tmp_path):
    layers = read_manifest(kit / "shapes" / LARGE).model.layers
    tensors = gguf.GGUFReader(random_gguf(kit / "shapes" / LARGE, tmp_path)).tensors
    matrices = [tensor for tensor in tensors if len(tensor.shape) == 2]
    assert [tuple(each.shape) for each in matrices] == [(layer.inputs, layer.outputs) for layer in layers]
    assert [each.name for each in matrices if each.tensor_type.name != "Q4_0"] == ["output.weight"]
    assert all(np.isfinite(gguf.dequantize(each.data, each.tensor_type)).all() for each in tensors)


def test_a_ratio_is_taken_within_each_round():
    _, goal = goals_by_row()["decode"]
    verdict = comparison.judge(goal, {goal.subject: [100, 260, 400], goal.baseline: [50, 250, 320]})
    assert (verdict["result"], verdict["is_met"]) == ({"median": 1.25, "min": 1.04, "max": 2}, False)
    assert comparison.judge(goal, {goal.subject: [130], goal.baseline: [100]})["is_met"] is True
    assert comparison.judge(goal, {goal.subject: [130]})["is_met"] is None


def test_a_batch_is_timed_while_all_of_it_decodes(kit, tmp_path, monkeypatch):
    """On the CPU, with a clock that counts steps. Its prompts take several steps, and none is cached or drafted."""
    workload = Workload(LARGE, 100, decode_steps=5, sequences=8)
    timer = Timer(random_artifact(kit / "shapes" / LARGE, tmp_path), "cpu", [workload])
    engine = timer._model._instance.engine
    plan = engine.scheduler.plan
    steps = []

    def recorded_plan(rows):
        steps.append(plan(rows))
        return steps[-1]

    monkeypatch.setattr(engine.scheduler, "plan", recorded_plan)
    monkeypatch.setattr(time, "perf_counter", lambda: float(len(steps)))
    assert timer.tokens_per_s(workload) == 8
    assert sum([rows for _, rows in step] == [1] * 8 for step in steps) >= 4 * 5
    assert timer.tokens_per_s(Workload(LARGE, 512)) == pytest.approx(256, abs=1)
    assert all(job.reused <= 1 and not job.drafted for step in steps for job, _ in step)


def test_each_kernels_time_is_given_for_one_step(kit, tmp_path, monkeypatch):
    """The profiler is a stand-in, to which each row of a step is one launch of 10 us."""
    workload = Workload(LARGE, 70, decode_steps=4, sequences=2)
    events = []

    class Profile:
        def __init__(self, activities):
            events[:] = [{"ph": "X", "cat": "cuda_driver", "name": "cuLaunchKernel", "dur": 99}]

        def __enter__(self):
            return self

        def __exit__(self, *error):
            events.append({"ph": "X", "cat": "gpu_memcpy", "name": "Memcpy DtoH", "dur": 4, "args": {"bytes": 4}})

        def export_chrome_trace(self, path):
            Path(path).write_text(json.dumps({"traceEvents": events}))

    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(torch.profiler, "profile", Profile)
    monkeypatch.setattr(torch.profiler, "supported_activities", lambda: {torch.profiler.ProfilerActivity.CUDA})
    profiler = kernel_times.Profiler(random_artifact(kit / "shapes" / LARGE, tmp_path), "cpu", [workload])
    scheduler = profiler._timer._model._instance.engine.scheduler
    plan = scheduler.plan

    def traced_plan(rows):
        planned = plan(rows)
        launch = {"grid": [8, 1, 1], "block": [512, 1, 1], "registers per thread": 40}
        events.extend([{"cat": "kernel", "name": "row", "dur": 10, "args": launch}] * sum(n for _, n in planned))
        return planned

    monkeypatch.setattr(scheduler, "plan", traced_plan)
    text = kernel_times.as_text({"workload": "two", "step_us": 40, "kernels": profiler.kernels(workload)})
    assert "a step takes 40 us, and its 2 launches 21 us" in text
    assert text.splitlines()[2].split() == ["row", "2", "10.0", "20.0", "50.0%", "8x1x1", "512x1x1", "40"]


def test_a_worker_outlives_a_crash_and_a_hang():
    worker = Worker(partial(__import__, "os"), timeout_s=60)
    with pytest.raises(MeasurementError, match="crashed"):
        worker.call("_exit", 1)
    assert worker.call("getpid") != os.getpid()
    worker.close()
    with pytest.raises(MeasurementError, match="Raise --timeout"):
        Worker(partial(__import__, "time"), timeout_s=0.1).call("sleep", 60)


def test_a_worker_that_cannot_start_does_not_try_again(tmp_path):
    worker = Worker((tmp_path / "model").read_bytes, timeout_s=60)
    for _ in range(2):
        with pytest.raises(MeasurementError, match="FileNotFoundError"):
            worker.call("hex")
        (tmp_path / "model").touch()
