"""The rewrite that makes a compiled function record its kernels, on small modules."""

import numpy as np
import pytest

from qcompile.compiler.backends.build import compile_vmfb, iree_flags_for
from qcompile.compiler.backends.common.recording import RECORDS_COMMANDS, records_commands
from qcompile.compiler.backends.gpu.targets import ANY_GPU, GpuTarget
from qcompile.runtime.devices.gpu_memory import GpuMemory
from qcompile.runtime.devices.program import Program

VECTOR = "tensor<?xf32>"


def compiled(target, results, body):
    source = f"func.func @step(%x: {VECTOR}) -> ({results}) attributes {{{RECORDS_COMMANDS}}} {{\n{body}\n}}"
    return compile_vmfb(source, iree_flags_for(GpuTarget(target, ANY_GPU[target])), None)[0]


def recorded(program, view, *results):
    commands = program.reusable_commands()
    views = program("step", [view, commands], *results)
    commands.end()
    return commands, views


@pytest.mark.parametrize("target", ANY_GPU)
def test_a_recording_runs_again_after_its_function_has_outgrown_its_memory(gpu_of, target):
    vmfb = compiled(target, VECTOR, f"%y = arith.mulf %x, %x : {VECTOR}\nreturn %y : {VECTOR}")
    device = gpu_of(target).open(with_graphs=True)
    memory, program = GpuMemory(device), Program(device, vmfb)
    inputs = [memory.view_of(np.zeros(size, np.float32)) for size in (3, 5000)]
    recordings = [recorded(program, view, 0) for view in inputs]
    for start in (1, 2):
        for view, (commands, (result,)) in zip(inputs, recordings, strict=True):
            numbers = np.arange(view.shape[0], dtype=np.float32) + start
            memory.write([(view.get_buffer(), numbers)])
            memory.submit(commands)
            np.testing.assert_array_equal(memory.read(result), numbers**2)


def test_a_graph_can_hold_many_independent_commands(gpu_of):
    """IREE takes only 32 between two barriers."""
    count, item = 40, "tensor<1xf32>"
    slices = "".join(
        f"%y{at} = flow.tensor.slice %x[%at{at} for %at1] : {VECTOR}{{%size}} -> {item}\n" for at in range(count)
    )
    indices = "".join(f"%at{at} = arith.constant {at} : index\n" for at in range(count))
    names, types = ", ".join(f"%y{at}" for at in range(count)), ", ".join([item] * count)
    vmfb = compiled("cuda", types, f"{indices}%size = tensor.dim %x, %at0 : {VECTOR}\n{slices}return {names} : {types}")
    device = gpu_of("cuda").open(with_graphs=True)
    memory, program = GpuMemory(device), Program(device, vmfb)
    commands, results = recorded(program, memory.view_of(np.arange(count, dtype=np.float32)), *range(count))
    memory.submit(commands)
    assert [memory.read(each).item() for each in results] == list(range(count))


def test_a_function_that_reads_a_result_on_the_host_is_left_alone():
    body = f"""
      %first = arith.constant 0 : index
      %y = arith.mulf %x, %x : {VECTOR}
      %number = tensor.extract %y[%first] : {VECTOR}
      return %number : f32"""
    assert not records_commands(compiled("cuda", "f32", body))
