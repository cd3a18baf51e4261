"""An artifact is its own cache, and is never left half written."""

import contextlib
import errno
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import qcompile
from qcompile.compiler.options import recipe_options
from qcompile.compiler.pipelines import driver, language_model
from qcompile.compiler.sources import model_source
from qcompile.compiler.workspace import store
from qcompile.runtime.artifact.manifest import read_manifest
from tiny import edit_json, edit_weights, random_tokens


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def start_compile(model, output, *flags):
    command = [sys.executable, "-m", "qcompile", model, "-o", output, *flags]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.fixture
def no_compiling(monkeypatch):
    monkeypatch.setattr(driver, "_compile", lambda *_: None)
    monkeypatch.setattr(driver, "seal", lambda *_: None)
    monkeypatch.setattr(store, "staged", contextlib.nullcontext)


def test_the_same_command_changes_nothing(cli, tiny_model, artifact_copy):
    before = (artifact_copy / "model.vmfb").stat()
    assert "up to date" in cli(tiny_model, "-o", artifact_copy).stderr
    assert (artifact_copy / "model.vmfb").stat().st_ino == before.st_ino


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--group-size", 32], "group size changed from 64 to 32"),
        (["--symmetric"], "zero point changed from int to none"),
        (["--target-cpu", "x86-64"], "cpu changed from"),
        (["--iree-flag=--iree-opt-level=O1"], "iree flags changed"),
        (["--force"], "--force was given"),
    ],
)
def test_a_changed_option_rebuilds_and_says_why(cli, tiny_model, artifact_copy, no_compiling, flags, reason):
    assert f"rebuilding {artifact_copy}: {reason}" in cli(tiny_model, "-o", artifact_copy, *flags).stderr


def test_another_compiler_or_a_damaged_file_rebuilds(cli, tiny_model, artifact_copy, no_compiling):
    (artifact_copy / "weights.irpa").write_bytes(b"short")
    assert "weights.irpa has 5 bytes" in cli(tiny_model, "-o", artifact_copy).stderr
    edit_json(artifact_copy / "manifest.json", lambda manifest: manifest["versions"].update(qcompile="0.0.1"))
    assert "qcompile's version changed from 0.0.1" in cli(tiny_model, "-o", artifact_copy).stderr


@pytest.mark.slow
def test_changed_weights_rebuild_and_the_users_files_stay(cli, model_copy):
    artifact, tokens = Path(cli(model_copy).stdout.strip()), random_tokens(4)
    assert artifact == Path("artifacts/model-int4-llvm-cpu")
    (artifact / "notes.txt").write_text("mine")
    in_use = qcompile.load(artifact)
    before = in_use.logits(tokens)

    edit_weights(model_copy, lambda tensors: tensors["model.norm.weight"].mul_(2))
    assert "model.safetensors changed" in cli(model_copy).stderr
    assert (qcompile.load(artifact).logits(tokens) == 2 * before).all()
    assert (in_use.logits(tokens) == before).all()
    assert (artifact / "notes.txt").read_text() == "mine"


def test_each_option_has_its_own_default_folder(cli, tiny_model, tmp_path, monkeypatch, no_compiling):
    monkeypatch.setattr(driver, "report", lambda *_: None)
    monkeypatch.setattr(model_source.HubModel, "fetch", lambda _: tiny_model)
    (tmp_path / "template").write_text("{{ messages }}")
    variants = [
        [],
        ["--precision", "INT8"],
        ["--group-size", 32],
        ["--symmetric"],
        ["--zero-point", "float"],
        ["--lm-head", "int4"],
        ["--target-cpu", "avx2"],
        ["--target-cpu", "neoverse-n1"],
        ["--kernels", "reference"],
        ["--iree-flag=--a"],
        ["--iree-flag=--b"],
        ["--chat-template", "template"],
        ["--method", "gptq"],
        ["--method", "gptq", "--calibration", "template"],
        ["--layer", "mlp=int8"],
        ["--layer", "mlp=fp8"],
        ["--bits-per-weight", 5],
        ["--precision", "fp8"],
        ["--precision", "fp8", "--activations", "fp8"],
        ["--kv-cache", "int8"],
    ]
    names = [cli(tiny_model, *flags).stdout.strip() for flags in variants]
    assert len(set(names)) == len(names)
    assert names[7] == "artifacts/tiny-int4-llvm-cpu-arm-dotprod"
    assert cli("llama-7b", "--revision", "refs/pr/1").stdout == "artifacts/llama-7b-int4-llvm-cpu-rev-refs-pr-1\n"


@pytest.mark.parametrize("name", ["thesis.txt", "manifest.json"])
def test_a_folder_that_is_not_an_artifact_is_left_alone(refusal, tiny_model, tmp_path, name):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / name).write_text("{}")
    assert "not an artifact" in refusal(tiny_model, "-o", "mine", "--force")
    assert contents(tmp_path) == {Path("mine", name): b"{}"}


def test_a_full_disk_keeps_the_old_artifact(refusal, tiny_model, artifact_copy, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = contents(artifact_copy)
    monkeypatch.setattr(language_model, "export_step", fail)
    assert "No space left on device" in refusal(tiny_model, "-o", artifact_copy, "--force")
    assert contents(artifact_copy) == before
    assert [path for path in artifact_copy.parent.iterdir() if path.is_dir()] == [artifact_copy]


@pytest.mark.exhaustive
def test_a_killed_compile_keeps_the_old_artifact_and_two_at_once_make_one(tiny_model, artifact_copy):
    before, staging = contents(artifact_copy), store._sibling(artifact_copy, "new")
    with start_compile(tiny_model, artifact_copy, "--precision", "fp32") as killed:
        while killed.poll() is None and not (staging / "weights.irpa").exists():
            time.sleep(0.01)
        killed.kill()
    assert staging.exists() and contents(artifact_copy) == before

    racers = [start_compile(tiny_model, artifact_copy, "--precision", "fp32") for _ in range(2)]
    messages = "".join(racer.communicate()[1] for racer in racers)
    assert [racer.returncode for racer in racers] == [0, 0]
    assert messages.count("rebuilding") == messages.count("up to date") == 1
    assert read_manifest(artifact_copy).recipe.precision == "fp32" and not staging.exists()
    assert qcompile.load(artifact_copy).generate("The", 3, ignore_eos=True).finish_reason == "length"


def test_a_failed_stage_prints_a_command_that_fails_the_same_way(cli, artifact_copy):
    before = contents(artifact_copy)
    message = cli("rebuild", artifact_copy, "--iree-flag=--no-such-flag", status=1).stderr
    again = subprocess.run(message.splitlines()[-1], shell=True, capture_output=True, text=True)
    assert again.returncode and "no-such-flag" in again.stderr
    kept = Path(message.split()[-1]).parent
    assert "flow.dispatch" in (kept / "input.mlir").read_text()
    shutil.rmtree(kept)
    assert contents(artifact_copy) == before


def test_the_manifest_records_source_recipe_and_builds(tiny_model, tiny_artifact):
    manifest = json.loads((tiny_artifact / "manifest.json").read_text())
    assert (manifest["format_version"], manifest["source"]["model"]) == (2, str(tiny_model))
    assert manifest["recipe"] == {
        "precision": "int4",
        "group_size": 64,
        "zero_point": "int",
        "lm_head": "int8",
        "kv_cache": "fp16",
        "method": "rtn",
        "task": "generate",
        "layers": [],
        **dict.fromkeys(["calibration", "bits_per_weight", "activations", "imported", "chat_template", "lora", "size"]),
    }
    assert [build["options"]["target"] for build in manifest["builds"]] == ["llvm-cpu"]
    assert manifest["versions"] == recipe_options.compiler_versions()
    assert {*manifest["files"], "manifest.json"} == set(map(str, contents(tiny_artifact)))
