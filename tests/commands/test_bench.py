"""What `bench` and `profile` count, compute and write. No test here depends on how fast anything is."""

import csv
import dataclasses
import json
import os
import shutil
import sys
import types

import pytest

from qcompile.bench import energy, measure
from qcompile.bench.baseline import Baseline
from qcompile.bench.profile import _summarize
from qcompile.bench.samples import Run, Samples, figures
from qcompile.bench.workload import Workload
from qcompile.prompt_file import make_entry
from qcompile.runtime.artifact.manifest import read_manifest
from tiny import expected_logits

SMALL = ["--prompt-tokens", 20, "--new-tokens", 5, "--runs", 2]
WORKLOAD = Workload(prompt_tokens=20, new_tokens=5, depth=70, batch=3, threads=1, runs=1)


def test_json_for_one_artifact(cli, tiny_artifact):
    flags = ["--depth", 70, "--batch", 3, "--threads", 1, "--tag", "first", "--json"]
    report = json.loads(cli("bench", tiny_artifact, *SMALL, *flags).stdout)
    conditions = [report[key] for key in ("prompt_tokens", "new_tokens", "depth", "batch", "threads", "runs", "tag")]
    assert conditions == [60, 15, 70, 3, 1, 2, "first"]
    for phase in ("prefill", "decode"):
        assert (
            0 < report[f"{phase}_spread"]["min"] <= report[f"{phase}_tokens_per_s"] <= report[f"{phase}_spread"]["max"]
        )
    files = [path for path in tiny_artifact.rglob("*") if path.is_file() and path.name != "manifest.json"]
    assert report["size_bytes"] == sum(path.stat().st_size for path in files)
    cache = 3 * 128 * 2 * (2 * 2 * 32 * 2)  # Sequences, tokens, layers, bytes for a token's keys and values.
    assert report["device_memory_bytes"] == (tiny_artifact / "weights.irpa").stat().st_size + cache
    assert report["hardware"]["logical_cores"] == os.cpu_count() and "iree-base-runtime" in report["versions"]


def test_prefill_and_decode_are_timed_apart(tiny_artifact):
    manifest = read_manifest(tiny_artifact)
    plan = WORKLOAD.plan(tiny_artifact, manifest)
    subject, positions = measure._Artifact(plan), []
    engine = subject._instance.engine
    pick = engine._model.pick
    engine._model.pick = lambda batch, choices: (positions.append(batch.positions), pick(batch, choices))[1]
    run = measure._time_batch(subject, plan.batches(subject.jobs)[0], plan.depth, energy.EnergyMeter())
    assert positions == [[*range(70)] * 3, [*range(70, 90)] * 3, *([at] * 3 for at in range(90, 94))]
    assert (run.prompt_tokens, run.decoded_tokens, len(run.step_s)) == (60, 12, 4)
    weights = sum(layer.bytes for layer in manifest.model.layers if "embed" not in layer.name)
    assert run.decode_bytes == 4 * weights + 3 * (91 + 92 + 93 + 94) * 512


def test_figures():
    runs = [Run(100, seconds, 9, 3.0, 6 * 10**9, 40.0, [seconds], [seconds + 3], [0.5]) for seconds in (1.0, 2.0, 4.0)]
    found = figures(Samples(runs, 0.1, 1, 2, 3, 8e9, "RAPL"))
    assert (found["prefill_tokens_per_s"], found["prefill_spread"]["min"], found["decode_tokens_per_s"]) == (50, 25, 3)
    assert found["latency_s"] == pytest.approx({"mean": 16 / 3, "p50": 5, "p95": 6.8})
    assert (found["decode_gb_per_s"], found["bandwidth_share"]) == (2, 0.25)
    assert found["energy"] == {"source": "RAPL", "joules": 40, "mean_watts": 7.5, "joules_per_million_tokens": 4e6}
    unknown = figures(Samples(runs, 0.1, 1, 2, 3, 8e9, None))["energy"]
    assert set(unknown.values()) == {"not available", None}


def test_rapl_counts_each_package_once_and_across_a_wrap(tmp_path, monkeypatch):
    monkeypatch.setattr(energy, "POWERCAP", tmp_path)
    assert energy.EnergyMeter().source is None

    def zone(number, name, microjoules):
        folder = tmp_path / f"intel-rapl:{number}"
        folder.mkdir(exist_ok=True)
        for file, value in {"name": name, "energy_uj": microjoules, "max_energy_range_uj": 10**7}.items():
            (folder / file).write_text(f"{value}\n")

    for arguments in [("0", "package-0", 9 * 10**6), ("0:0", "core", 1), ("1", "package-1", 10**6), ("2", "psys", 1)]:
        zone(*arguments)
    meter = energy.EnergyMeter()
    for arguments in [("0", "package-0", 10**6), ("0:0", "core", 10**6), ("1", "package-1", 4 * 10**6)]:
        zone(*arguments)
    assert (meter.source, meter.joules_since_last_reading()) == ("RAPL", pytest.approx(5))


def test_nvml_counts_only_the_gpus_in_use(tmp_path, monkeypatch):
    millijoules = [1000, 1000]
    nvml = types.SimpleNamespace(
        NVMLError=LookupError,
        nvmlInit=lambda: None,
        nvmlDeviceGetCount=lambda: 2,
        nvmlDeviceGetHandleByIndex=int,
        nvmlDeviceGetComputeRunningProcesses=lambda gpu: [types.SimpleNamespace(pid=os.getpid() + gpu)],
        nvmlDeviceGetTotalEnergyConsumption=millijoules.__getitem__,
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.setattr(energy, "POWERCAP", tmp_path)
    meter = energy.EnergyMeter()
    millijoules[:] = 3500, 9000
    assert (meter.source, meter.joules_since_last_reading()) == ("NVML", 2.5)


def test_a_comparison_in_each_format_keeps_names_as_text(cli, tiny_artifact, tmp_path):
    other = shutil.copytree(tiny_artifact, tmp_path / r"=a|b $\x$")
    printed = cli("bench", tiny_artifact, other, *SMALL, "--tag", "@tag", "-o", "out.CSV", "--plot", "out.svg").stdout
    assert printed.splitlines()[2].split(maxsplit=1) == ["tiny", other.name]
    rows = list(csv.DictReader((tmp_path / "out.CSV").read_text().splitlines()))
    assert [(row["name"], row["tag"]) for row in rows] == [("tiny", "'@tag"), (f"'{other.name}", "'@tag")]
    assert f"{float(rows[1]['decode_tokens_per_s']):.1f} (" in printed
    assert other.name in (tmp_path / "out.svg").read_text()

    cli("bench", other, *SMALL, "--new-tokens", 1, "-o", "out.md")
    markdown = (tmp_path / "out.md").read_text()
    assert r"|  | =a\|b \$\\x\$ |" in markdown and "| decode tokens/s (min to max) | not available |" in markdown


def test_a_suite_has_results_by_category_and_reuses_them(cli, tiny, tiny_artifact, tmp_path):
    (tmp_path / "code.txt").write_text("def f():\nclass A:\n")
    short = {"prompts": ["What is it?", {"text": "Why?", "max_new_tokens": 2}], "max_new_tokens": 6, "ignore_eos": True}
    suite = {"seed": 3, "runs": 2, "categories": {"short": short, "code": {"prompts": "code.txt", "raw": True}}}

    def bench(*flags):
        (tmp_path / "suite.json").write_text(json.dumps(suite))
        printed = cli("bench", tiny_artifact, "--suite", "suite.json", "--new-tokens", 4, "--json", *flags)
        return json.loads(printed.stdout), printed.stderr.count("measuring")

    first, measured = bench()
    code = sum(each.prompt_tokens for each in tiny.generate(["def f():", "class A:"], 1, raw=True))
    assert (first["categories"]["short"]["new_tokens"], first["categories"]["code"]["prompt_tokens"]) == (8, code)
    assert first["new_tokens"] == sum(each["new_tokens"] for each in first["categories"].values())
    assert (measured, first["runs"], first["seed"]) == (2, 2, 3)
    assert bench() == (first, 0)
    short["temperature"] = 0.5
    changed, measured = bench()
    assert measured == 1 and changed["categories"]["code"] == first["categories"]["code"]
    assert bench("--force")[1] == 2


@pytest.mark.parametrize(
    ("suite", "cause"),
    [
        ('{\n"categories": {,}}', "line 2"),
        ('{"categories": {}}', "is no suite"),
        ('{"categories": {"a": {"prompts": []}}}', "category 'a': it needs"),
        ('{"categories": {"a": {"prompts": ["x"], "temprature": 1}}}', "category 'a': unknown setting"),
        ('{"categories": {"a": {"prompts": ["x", 4]}}}', "category 'a', prompt 2"),
    ],
)
def test_a_bad_suite(refusal, tiny_artifact, tmp_path, suite, cause):
    (tmp_path / "suite.json").write_text(suite)
    assert cause in refusal("bench", tiny_artifact, "--suite", "suite.json")


def test_what_cannot_work_is_refused_before_measuring(refusal, tiny_artifact):
    assert "takes 2048 tokens" in refusal("bench", tiny_artifact, "--depth", 2000)
    assert "End its name in .json or .csv or .md" in refusal("bench", tiny_artifact, "-o", "out.xlsx")
    assert "cannot write" in refusal("bench", tiny_artifact, "--plot", "missing/out.png")
    assert "also an input" in refusal("bench", tiny_artifact, "-o", tiny_artifact / "manifest.json")
    assert "not an artifact" in refusal("bench", tiny_artifact, "missing")
    assert "exceed this model's 2048" in refusal("profile", tiny_artifact, "--depth", 2048)


@pytest.mark.exhaustive
def test_the_baseline_is_reported_beside_the_artifact(cli, tiny_model, tiny_artifact):
    baseline = json.loads(cli("bench", tiny_artifact, *SMALL, "--baseline", "bf16", "--json").stdout)["baseline"]
    assert (baseline["precision"], baseline["prompt_tokens"], baseline["new_tokens"]) == ("bf16", 20, 5)
    assert baseline["size_bytes"] == (tiny_model / "model.safetensors").stat().st_size


def test_the_baseline_answers_a_ragged_batch_as_transformers_does(tiny_model, tiny_artifact):
    records = [{"text": "An object is", "max_new_tokens": 2}, {"text": "The", "max_new_tokens": 6}]
    workload = dataclasses.replace(WORKLOAD, depth=0, prompts=[make_entry("", each) for each in records])
    plan = workload.plan(tiny_artifact, read_manifest(tiny_artifact))
    baseline = Baseline(plan, "fp32")
    (jobs,) = plan.batches(baseline.jobs)
    measure._time_batch(baseline, jobs, 0, energy.EnergyMeter())
    for job in jobs:
        new = job.result().tokens
        assert new == expected_logits(tiny_model, job.tokens[:-1]).argmax(-1)[-len(new) :].tolist()


def test_profile_sees_each_launch_of_each_kernel(cli, tiny_artifact):
    report = json.loads(cli("profile", tiny_artifact, "--rows", 3, "--batch", 2, "--json").stdout)
    calls, build = {each["name"]: each["calls"] for each in report["kernels"]}, read_manifest(tiny_artifact).builds[0]
    assert sum(calls.values()) == build.dispatches
    assert all(calls[name] == count for name, count in build.tuned_kernels.items() if "matmul" in name)
    assert "attend" in cli("profile", tiny_artifact).stdout


def test_profile_counts_overlapping_time_once():
    def record(kind, function, **fields):
        return {"record_type": kind, "executable_id": 1, "function_ordinal": function, "op": "dispatch", **fields}

    records = [record("executable_function", at, name=name) for at, name in enumerate("ab")]
    for step in (0, 100):
        for function, start, end in [(0, 0, 10), (1, 4, 15), (0, 17, 20)]:
            times = {"start_host_time_ns": (step + start) * 10**9, "end_host_time_ns": (step + end) * 10**9}
            records.append(record("host_execution_event", function, **times))
    step, kernels = _summarize(records, steps=1)
    assert step == 20
    assert list(map(dataclasses.astuple, kernels)) == [("a", 2, 13), ("b", 1, 5), ("(between kernels)", 0, 2)]
