"""From the linalg IR to a vmfb. It needs no source model, so `rebuild` runs it too."""

import json
from pathlib import Path

from iree.compiler import ir

from qcompile.compiler.cpu.isa import INSTRUCTION_SETS
from qcompile.compiler.cpu.matmul import TUNED_GROUP_STEP
from qcompile.compiler.cpu.schedule import use_tuned_kernels
from qcompile.compiler.mlir.call_graph import CallGraph
from qcompile.compiler.targets import CPU_LEVELS
from qcompile.compiler.tools import run_tool
from qcompile.runtime.manifest import Build, BuildOptions

WEIGHTS = "weights.irpa"
EXECUTABLES = "ir/executables"
_VMFB, _COMPILED_IR = "model.vmfb", "ir/compiled.mlir"

IREE_FLAGS = (
    # Left to itself, IREE may dequantize the reference path's weights once at load, into a float copy.
    "--iree-opt-const-expr-hoisting=false",
    "--iree-opt-const-eval=false",
    # The input is verified as it is parsed. Doing so again after every pass takes a third of IREE's time.
    "--verify=false",
)


def build_vmfb(linalg: str, options: BuildOptions, folder: Path) -> Build:
    with ir.Context(), ir.Location.unknown():
        graph = CallGraph(ir.Module.parse(linalg))
        notes = _choose_kernels(graph, options)
        compiled = str(graph.module)
        matrices, tuned, generated = graph.matrix_readers(), graph.launches(), graph.generated_ops()
    (folder / _COMPILED_IR).write_text(compiled, encoding="utf-8")

    statistics = folder / "statistics.json"
    outputs = [
        f"-o={folder / _VMFB}",
        "--iree-scheduling-dump-statistics-format=json",
        f"--iree-scheduling-dump-statistics-file={statistics}",
    ]
    if options.dump_executables:
        outputs += [
            f"--iree-hal-dump-executable-{kind}-to={folder / EXECUTABLES}" for kind in ("sources", "intermediates")
        ]
    overridden = {flag.partition("=")[0] for flag in options.iree_flags}
    defaults = [flag for flag in IREE_FLAGS if flag.partition("=")[0] not in overridden]
    flags = [*CPU_LEVELS[options.cpu].iree_flags, *defaults, *options.iree_flags]
    run_tool("iree-compile", compiled, flags, outputs)
    dispatches = json.loads(statistics.read_bytes())["stream-aggregate"]["execution"]["dispatch-count"]
    statistics.unlink()
    return Build(options, _VMFB, WEIGHTS, _COMPILED_IR, dispatches, matrices, dict(tuned), dict(generated), notes)


def _choose_kernels(graph: CallGraph, options: BuildOptions) -> list[str]:
    """Returns what the user should know about anything that stays on the reference path."""
    if options.kernels == "reference":
        return []
    if options.cpu not in INSTRUCTION_SETS:
        return [
            f"{options.cpu} has no tuned kernels (they need AVX2 or Arm dot-product): "
            "every layer uses the much slower reference path"
        ]
    use_tuned_kernels(graph, INSTRUCTION_SETS[options.cpu])
    if missed := list(graph.matrix_readers().values()).count("reference"):
        need = f"tuned kernels need a group size that is a multiple of {TUNED_GROUP_STEP}"
        return [f"{missed} layers use the much slower reference path: {need}"]
    return []
