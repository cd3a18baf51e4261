"""Each GPU kernel against NumPy. All are compiled, and then run if there is a device."""

import pytest

from gpu_cases import CASES, compile_case
from gpu_runner import run_script
from kernel_harness import validate_spirv
from qcompile.compiler.gpu.targets import ANY_GPU, GpuTarget

ON_CUDA = ("x 4096", "mlp", "64 wide in fp16")
"""Every kernel. The other formats and shapes are the same source as on Vulkan."""
RARE = ("groups of 24", "groups of 128", "fp32 100", "bf16 100", "160 wide")


def cases():
    for name in CASES:
        marks = pytest.mark.exhaustive if any(part in name for part in RARE) else []
        yield pytest.param("vulkan", False, name, marks=marks, id=f"vulkan-{name}")
        for has_tensor_cores, usual in ((True, ON_CUDA), (False, ["for many rows"])):
            marks = [] if any(part in name for part in usual) else pytest.mark.exhaustive
            yield pytest.param(
                "cuda", has_tensor_cores, name, marks=marks, id=f"cuda{'-mma' * has_tensor_cores}-{name}"
            )


@pytest.mark.parametrize(("target", "has_tensor_cores", "name"), list(cases()))
def test_kernel(gpu_of, cuda_arch, tmp_path, target, has_tensor_cores, name):
    vmfb, script = compile_case(name, GpuTarget(target, cuda_arch if has_tensor_cores else ANY_GPU[target]), tmp_path)
    if target == "vulkan":
        validate_spirv(tmp_path)
    assert script.checks
    run_script(gpu_of(target).open(), vmfb, script)
