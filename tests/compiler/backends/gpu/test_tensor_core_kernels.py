"""Each tensor-core kernel against NumPy, on a card if there is one and else on the emulator."""

import pytest

from gpu_runner import run_script
from kernel_harness import spilled_bytes
from qcompile.compiler.backends.gpu.targets import GpuTarget
from tensor_core_cases import CASES, compile_case
from tiers import exhaustive, slow

FURTHER = (
    *("groups of 128", "subnormal", "fp16 x 192", "groups of 224", "siblings by 8", "siblings in prefill"),
    *("int2", "int5", "int6", "q2_k", "q3_k", "q4_k", "q6_k", "iq4_xs"),
    *("256 wide", "128 wide in fp16"),
)
"""The other cases take the same code with other sizes."""


def kernel_case(name):
    if any(part in name for part in FURTHER):
        return exhaustive(name)
    return name if name.startswith(("int4, groups of 64", "mlp")) else slow(name)


@pytest.mark.parametrize("name", [kernel_case(name) for name in CASES])
def test_kernel(gpu_of, cuda_arch, tmp_path, name):
    target = GpuTarget("cuda", cuda_arch)
    if not target.platform.has_tensor_cores:
        pytest.skip("this card has no tensor cores")
    vmfb, script = compile_case(name, target, tmp_path)
    assert not spilled_bytes(tmp_path, "sm_80")
    assert script.checks
    run_script(gpu_of("cuda").open(), vmfb, script)
