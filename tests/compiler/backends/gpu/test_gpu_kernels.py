"""Each portable GPU kernel against NumPy. All are compiled, and then run if there is a device."""

import os

import pytest

import coopmat_cases
import gpu_cases
from gpu_runner import run_script
from kernel_harness import validate_spirv
from qcompile.compiler.backends.gpu.targets import GpuTarget
from qcompile.runtime.artifact.vulkan_levels import VULKAN_LEVELS

USUAL = {
    "generic": (
        *("int8 40 x", "fp16 40 x", "int4 100 x", "w8a8", "fp8, ", "subnormal", "siblings", "mlp"),
        *("64 wide", "22 wide", "20 wide"),
    ),
    "subgroups": ("int4 40 x", "fp16 100 x", "int4, groups of 32", "q3_k", "nf4", "32 wide", "321 deep", "experts"),
    "sm_60": ("int4 40 x", "64 wide in fp16"),
    "coopmat8": ("extreme", "x 2048 for few", "gate for many", "nf4, groups of 64 x 200 for many"),
    "coopmat": ("gate for many",),
}
"""Parts of the names of the cases that every run has. Between them they have every kernel and every format."""


def cases():
    for architecture, usual in USUAL.items():
        names = list(gpu_cases.CASES)
        if architecture.startswith("coopmat"):  # Its other kernels are those of "subgroups".
            names = ["extreme activations", "experts in groups", *coopmat_cases.CASES]
        for name in names:
            marks = [] if any(part in name for part in usual) else pytest.mark.exhaustive
            yield pytest.param(architecture, name, marks=marks, id=f"{architecture}-{name}")


@pytest.mark.parametrize(("architecture", "name"), list(cases()))
def test_kernel(gpu_of, tmp_path, architecture, name):
    target = GpuTarget("vulkan" if architecture in VULKAN_LEVELS else "cuda", architecture)
    vmfb, script = (gpu_cases if name in gpu_cases.CASES else coopmat_cases).compile_case(name, target, tmp_path)
    if target.name == "vulkan":
        validate_spirv(tmp_path)
    assert script.checks
    gpu = gpu_of(target.name)
    if missing := [need for need in VULKAN_LEVELS.get(architecture, ()) if not gpu.features.get(need)]:
        is_needed = architecture == "coopmat8" and os.environ.get("QCOMPILE_TEST_NEEDS_MATRICES")
        (pytest.fail if is_needed else pytest.skip)(f"compiled, but {gpu.model} lacks {', '.join(missing)}")
    run_script(gpu.open(), vmfb, script)
