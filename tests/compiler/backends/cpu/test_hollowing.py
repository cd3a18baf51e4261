"""IREE generates the same code from kernels whose bodies skip its early phases."""

from kernel_harness import kernel_module
from qcompile.compiler.backends.build import iree_flags_for
from qcompile.compiler.backends.cpu import hollowing
from qcompile.compiler.backends.cpu.activations import quantize_kernel
from qcompile.compiler.backends.cpu.norms import rms_norm_kernel
from qcompile.compiler.backends.cpu.targets import CPU_LEVELS
from qcompile.compiler.weights.activation_groups import RowForm
from qcompile.compiler.workspace.tools import run_tool


def test_the_early_phases_see_no_body_and_the_code_is_the_same(monkeypatch):
    kernels = [quantize_kernel("quantize", (None,), 200, RowForm(64)), rms_norm_kernel("norm", (None,), 200, 0.1)]
    source = kernel_module(kernels)
    flags = iree_flags_for(CPU_LEVELS["avx2"])
    seen = []

    def watched_tool(tool, text, *arguments):
        seen.append(text)
        return run_tool(tool, text, *arguments)

    monkeypatch.setattr(hollowing, "run_tool", watched_tool)
    scheduled = hollowing.through_host_phases(source, flags, outputs=[])
    assert ["scf.for" in text for text in (source, *seen, scheduled)] == [True, False, True]

    flags.append("--compile-to=hal")  # That IR holds the linked machine code.
    resumed = run_tool("iree-compile", scheduled, [*flags, f"--compile-from={hollowing.HOST_PHASE}"])
    assert resumed == run_tool("iree-compile", source, flags)
