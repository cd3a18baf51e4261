"""Loading, rebuilding and inspecting an artifact."""

import json
import subprocess

import numpy as np
import pytest

import qcompile
from kernel_harness import FIRST_LEVEL, host_runs
from qcompile.compiler.backends.cpu.isa import INSTRUCTION_SETS
from qcompile.compiler.backends.cpu.targets import cpu_level
from qcompile.compiler.workspace.tools import tool_path
from qcompile.runtime.artifact.manifest import read_manifest
from qcompile.runtime.devices import host
from tiny import edit_json, random_tokens, worst_error

TOKENS = random_tokens(80)
ACTIVATION_ROUNDING = 0.08
"""What 8-bit activations cost the tuned path, at the tiny model's worst position."""


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("iree_version", "2.9.0", "built with IREE 2.9.0"),
        ("cpu_features", ["future-vectors"], "this CPU lacks future-vectors"),
        ("architecture", "riscv64", "built for riscv64"),
    ],
)
def test_a_mismatch_names_the_rebuild_command(refusal, artifact_copy, field, value, cause):
    edit_json(artifact_copy / "manifest.json", lambda whole: whole["builds"][0]["options"].update({field: value}))
    message = refusal("run", artifact_copy, "-p", "The")
    assert cause in message and f"qcompile rebuild {artifact_copy}" in message


def test_a_later_format_is_refused(refusal, artifact_copy):
    edit_json(artifact_copy / "manifest.json", lambda manifest: manifest.update(format_version=99))
    assert "format version 99" in refusal("run", artifact_copy, "-p", "The")


@pytest.mark.parametrize("name", ["weights.irpa", "model.vmfb", "tokenizer.json", "manifest.json"])
def test_a_truncated_file_is_named(refusal, artifact_copy, name):
    (artifact_copy / name).write_bytes((artifact_copy / name).read_bytes()[:1000])
    message = refusal("run", artifact_copy, "-p", "The")
    assert name in message and "`qcompile " in message


@pytest.mark.parametrize("name", ["weights.irpa", "model.vmfb", "tokenizer.json"])
def test_a_file_of_zeros_is_refused(refusal, artifact_copy, name):
    (artifact_copy / name).write_bytes(bytes((artifact_copy / name).stat().st_size))
    remedy = "`qcompile rebuild " if name == "model.vmfb" else "`qcompile compile "
    assert remedy in refusal("run", artifact_copy, "-p", "The")


@pytest.mark.exhaustive
@pytest.mark.parametrize("level", INSTRUCTION_SETS)
def test_rebuild_moves_an_artifact_to_another_cpu(cli, refusal, artifact_copy, level):
    edit_json(artifact_copy / "manifest.json", lambda manifest: manifest["source"].update(model="/gone"))
    weights = (artifact_copy / "weights.irpa").read_bytes()
    cli("rebuild", artifact_copy, "--target-cpu", "generic")
    reference = qcompile.load(artifact_copy).logits(TOKENS)
    assert f"tuned for {level}" in cli("rebuild", artifact_copy, "--target-cpu", level).stderr
    assert (artifact_copy / "weights.irpa").read_bytes() == weights
    if host_runs(level):
        logits = qcompile.load(artifact_copy).logits(TOKENS)
        assert worst_error(logits, reference) < ACTIVATION_ROUNDING
        if not INSTRUCTION_SETS[level].pairs_inputs:  # All other levels round their activations alike.
            cli("rebuild", artifact_copy, "--target-cpu", FIRST_LEVEL)
            assert worst_error(logits, qcompile.load(artifact_copy).logits(TOKENS)) < 0.03
    else:
        assert "qcompile rebuild" in refusal("run", artifact_copy, "-p", "The")


@pytest.mark.slow
def test_any_other_cpu_gets_the_reference_path_and_is_told(cli, tiny, artifact_copy):
    assert "has no tuned kernels" in cli("rebuild", artifact_copy, "--target-cpu", "generic").stderr
    assert "reference path" in cli("run", artifact_copy, "-p", "The", "-n", 2).stderr
    assert worst_error(qcompile.load(artifact_copy).logits(TOKENS), tiny.logits(TOKENS)) < ACTIVATION_ROUNDING


def test_a_build_for_zen_needs_no_more_than_vnni(monkeypatch):
    flags = "avx avx2 bmi1 bmi2 f16c fma abm movbe avx512bw avx512cd avx512dq avx512f avx512vl avx512_vnni"
    monkeypatch.setattr(host, "architecture", lambda: "x86_64")
    monkeypatch.setattr(host, "cpuinfo", lambda: {"flags": f"{flags} sse4a"})
    assert cpu_level("host").name == "avx512-zen"
    assert cpu_level("host").features == cpu_level("avx512-vnni").features


def test_the_best_level_follows_the_hosts_features(monkeypatch):
    monkeypatch.setattr(host, "architecture", lambda: "aarch64")
    for features, level in [("fp asimd", "aarch64"), ("asimddp", "arm-dotprod"), ("asimddp i8mm", "arm-i8mm")]:
        monkeypatch.setattr(host, "cpuinfo", lambda features=features: {"Features": features})
        assert cpu_level("host").name == level
    named = [
        cpu_level(name).name
        for name in ("sapphirerapids", "znver5", "znver4", "tigerlake", "alderlake", "haswell", "nehalem")
    ]
    assert named == ["amx", "avx512-zen", "avx512-zen", "avx512-vnni", "avx-vnni", "avx2", "x86-64"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["ir/linalg.mlir", "ir/linalg.mlirbc"])
def test_the_linalg_ir_compiles_as_it_stands_and_runs_with_the_weights(tiny, artifact_copy, name):
    vmfb = artifact_copy / "model.vmfb"
    flags = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]
    flags.append("--iree-llvmcpu-target-cpu=host")
    subprocess.run([tool_path("iree-compile"), artifact_copy / name, *flags, "-o", vmfb], check=True)
    edit_json(artifact_copy / "manifest.json", lambda whole: whole["files"].update({vmfb.name: vmfb.stat().st_size}))
    edit_json(artifact_copy / "manifest.json", lambda whole: whole["checksums"].pop(vmfb.name))
    assert worst_error(qcompile.load(artifact_copy).logits(TOKENS), tiny.logits(TOKENS)) < ACTIVATION_ROUNDING


def test_no_weights_are_in_the_ir(tiny_artifact):
    for path in (tiny_artifact / "ir").glob("*.mlir"):
        assert not any(mark in path.read_text() for mark in ("dense_resource", 'dense<"0x'))


def test_the_cache_is_updated_in_place(tiny_artifact):
    model = qcompile.load(tiny_artifact, context=128)
    memory = np.frombuffer(model._instance.step.state_memory["cache1"], np.float16)
    model.logits(TOKENS[:3])
    assert np.count_nonzero(memory) == 3 * 2 * 2 * 32  # Tokens, heads, key and value, channels.


@pytest.mark.exhaustive
def test_dump_executables(cli, artifact_copy):
    cli("rebuild", artifact_copy, "--dump-executables")
    dumped = [path.name for path in (artifact_copy / "ir/executables").iterdir()]
    assert any("matmul_int4" in name and name.endswith(".mlir") for name in dumped)
    assert any(name.endswith(".s") for name in dumped)


def test_inspect(cli, tiny_artifact):
    report = json.loads(cli("inspect", tiny_artifact, "--json").stdout)
    kernels = {layer["name"]: (layer["precision"], layer["kernel"]) for layer in report["layers"]}
    assert kernels["model.layers.0.mlp.down_proj.weight"] == ("int4", "matmul_int4_192x128_residual_norm_start")
    assert kernels["lm_head.weight"] == ("int8", "matmul_int8_128x512")
    assert report["sizes"]["weights_bytes"] == (tiny_artifact / "weights.irpa").stat().st_size

    text = cli("inspect", tiny_artifact).stdout
    assert "int4, groups of 64" in text and f"{read_manifest(tiny_artifact).builds[0].dispatches} a step" in text
    for stage, mark in [("torch", "torch.operator"), ("linalg", "linalg.generic"), ("compiled", "flow.dispatch")]:
        assert mark in cli("inspect", tiny_artifact, "--ir", stage).stdout
