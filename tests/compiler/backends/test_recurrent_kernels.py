"""The recurrent ops' kernels and reference bodies against NumPy, on every instruction set and kind of GPU."""

import numpy as np
import pytest

from gpu_runner import Script, run_script
from kernel_harness import FIRST_LEVEL, Kernels, kernel_module, spilled_bytes, validate_spirv
from qcompile.compiler.backends.build import compile_vmfb, iree_flags_for
from qcompile.compiler.backends.cpu import recurrent as on_cpu
from qcompile.compiler.backends.cpu.isa import INSTRUCTION_SETS
from qcompile.compiler.backends.gpu.portable import recurrent as on_gpu
from qcompile.compiler.backends.gpu.targets import GpuTarget
from qcompile.compiler.ops.calls import OpFunction, op_attribute
from recurrences import OPS, case_of
from tiers import exhaustive

CASES = {name.replace(" ", "_"): case_of(name) for name in OPS}


def check(kernels, name, state_result):
    case = CASES[name]
    state = case.unwritten_state
    for operands, expected in case.steps:
        results = kernels(name, *(state if each is None else each for each in operands), results=2)
        state = results.pop(state_result)
        np.testing.assert_allclose(results[0], expected, atol=2e-5 * abs(expected).max(), err_msg=name)


@pytest.mark.parametrize("level", [level if level == FIRST_LEVEL else exhaustive(level) for level in INSTRUCTION_SETS])
def test_on_cpus(level):
    texts = [
        on_cpu.convolution_kernel(name, case.types)
        if "convolution" in name
        else on_cpu.scan_kernel(name, INSTRUCTION_SETS[level], case.types)
        for name, case in CASES.items()
    ]
    kernels = Kernels(level, texts)
    for name in CASES:
        check(kernels, name, state_result=0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CASES)
def test_the_reference_bodies(name):
    types = CASES[name].types
    body = OpFunction(op_attribute(types), tuple(types.operands)).with_reference_body(name)
    check(Kernels(FIRST_LEVEL, [body]), name, state_result=1)


@pytest.mark.parametrize("target", [GpuTarget("vulkan", "generic"), exhaustive(GpuTarget("cuda", "sm_80"))], ids=str)
def test_on_gpus(gpu_of, tmp_path, target):
    script = Script()
    texts = []
    for name, case in CASES.items():
        generate = on_gpu.convolution_kernel if "convolution" in name else on_gpu.scan_kernel
        texts.append(generate(name, target.platform, case.types))
        state = case.unwritten_state
        for operands, expected in case.steps:
            state, rows = script.call(name, *(state if each is None else each for each in operands), results=2)
            script.expect(rows, expected, 2e-5)
    vmfb, _ = compile_vmfb(kernel_module(texts), iree_flags_for(target), tmp_path)
    if target.name == "vulkan":
        validate_spirv(tmp_path)
    else:
        assert not spilled_bytes(tmp_path, target.architecture)
    run_script(gpu_of(target.name).open(), vmfb, script)
