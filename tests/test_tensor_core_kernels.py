"""Each tensor-core kernel against NumPy, on a card if there is one and else on the emulator."""

import pytest

from gpu_runner import run_script
from qcompile.compiler.gpu.targets import GpuTarget
from tensor_core_cases import CASES, compile_case


@pytest.mark.parametrize("name", CASES)
def test_kernel(gpu_of, cuda_arch, name):
    target = GpuTarget("cuda", cuda_arch)
    if not target.platform.has_tensor_cores:
        pytest.skip("this card has no tensor cores")
    vmfb, script = compile_case(name, target)
    assert script.checks
    run_script(gpu_of("cuda").open(), vmfb, script)
