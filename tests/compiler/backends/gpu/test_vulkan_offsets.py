"""IREE packs a function's temporaries into one buffer, and must pass each kernel their true offsets."""

import numpy as np

from gpu_runner import Script, run_script
from qcompile.compiler.backends.build import compile_vmfb, iree_flags_for
from qcompile.compiler.backends.gpu.common.kernel import GpuKernel
from qcompile.compiler.backends.gpu.targets import GpuTarget

TARGET = GpuTarget("vulkan", "generic")
MAIN = """
func.func @main(%rows: tensor<?x64xf32>) -> tensor<?xf32> {
  %both:2 = call @split(%rows) : (tensor<?x64xf32>) -> (tensor<?x3xf32>, tensor<?x64xf32>)
  %sums = call @add(%both#0, %both#1) : (tensor<?x3xf32>, tensor<?x64xf32>) -> tensor<?xf32>
  return %sums : tensor<?xf32>
}
"""


def test_a_tensor_after_one_with_short_rows(gpu_of):
    """With rows of under 64 bytes, IREE's bound on the next offset is a multiple of 2^32."""
    split = GpuKernel("split", TARGET.platform, (None,))
    rows, short, long, row = split.input_rows(64), split.output_rows(3), split.output_rows(64), split.workgroup(0)
    with split.each(1):
        short[row * 3] = rows[row * 64]
        long[row * 64] = rows[row * 64 + 1]
    add = GpuKernel("add", TARGET.platform, (None,))
    short, long, sums, row = add.input_rows(3), add.input_rows(64), add.output_rows(), add.workgroup(0)
    with add.each(1):
        sums[row] = short[row * 3] + long[row * 64]
    source = split.finish(split.host_rows()) + add.finish(add.host_rows()) + MAIN

    script, numbers = Script(), np.random.default_rng(0).normal(size=(7, 64)).astype(np.float32)
    script.expect(script.call("main", numbers), numbers[:, 0] + numbers[:, 1], 0)
    run_script(gpu_of("vulkan").open(), compile_vmfb(source, iree_flags_for(TARGET), None)[0], script)
