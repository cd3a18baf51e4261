"""The kit for a machine with a GPU and no compiler, cut down to one case and the tiny model's shape."""

import json
import subprocess
import sys

import numpy as np

import gpu_kit
from qcompile.compiler.gpu.targets import GpuTarget
from qcompile.runtime.manifest import read_manifest


def test_the_kit_checks_values_and_then_times(tiny_model, gpu_artifact, gpu_of, cuda_arch, tmp_path):
    gpu, kit = gpu_of("cuda"), tmp_path / "kit"
    gpu_kit.pack_runner(kit)
    gpu_kit.pack_cases(kit / "cases", ["choice among 1000"], [GpuTarget("cuda", cuda_arch)])
    gpu_kit.pack_tiny_model(kit / "tiny", tiny_model, gpu_artifact)
    gpu_kit.pack_without_matrices(kit / "shape", gpu_artifact)
    for name in ("torch", "transformers", "brevitas", "torch_mlir"):
        (kit / f"{name}.py").write_text("raise ImportError")
    command = [sys.executable, kit / "run.py", "--device=cuda", "--prompt-tokens=20", "--new-tokens=3", "--runs=1"]

    done = subprocess.run([*command, "--json"], capture_output=True, text=True)
    assert done.stderr.count("ok  ") == 4, done.stderr
    report = json.loads(done.stdout)
    assert (report["device"], report["hardware"]["gpu"], report["new_tokens"]) == (gpu.name, gpu.model, 3)
    assert report["device_memory_bytes"] > sum(layer.bytes for layer in read_manifest(gpu_artifact).model.layers)

    expected = dict(np.load(kit / "tiny/expected.npz"))
    np.savez(kit / "tiny/expected", **expected | {"logits": expected["logits"] * 1.01})
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "3 checks gave wrong values" in done.stderr and not done.stdout
