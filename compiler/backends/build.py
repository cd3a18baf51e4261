"""From the linalg IR to a vmfb for each build. It needs no source model, so `rebuild` runs it too."""

import re
import tempfile
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import msgspec
from iree.compiler import ir, passmanager

from qcompile.compiler.backends.common.call_graph import CallGraph
from qcompile.compiler.backends.cpu.isa import INSTRUCTION_SETS
from qcompile.compiler.backends.cpu.matmul import TUNED_GROUP_STEP
from qcompile.compiler.backends.cpu.schedule import use_tuned_kernels
from qcompile.compiler.backends.cpu.targets import CPU_LEVELS, CpuLevel
from qcompile.compiler.backends.gpu.entry_points import add_entry_points
from qcompile.compiler.backends.gpu.memory_model import with_vulkan_memory_model
from qcompile.compiler.backends.gpu.recording import RECORDS_COMMANDS, compile_to_record, records_commands
from qcompile.compiler.backends.gpu.subgroups.notes import missed_subgroups
from qcompile.compiler.backends.gpu.targets import GpuTarget, uses_cooperative_matrices, vulkan_features
from qcompile.compiler.backends.gpu.tensor_cores.schedule import missed_tensor_cores
from qcompile.compiler.backends.gpu.variants import most_rows, use_gpu_kernels, use_tiled_kernels
from qcompile.compiler.mlir.text import located_text
from qcompile.compiler.ops.calls import EDITED, functions, updated_results
from qcompile.compiler.workspace.stages import Stages
from qcompile.compiler.workspace.tools import run_tool
from qcompile.runtime.artifact.gpu_calls import RECORDS, RUNS
from qcompile.runtime.artifact.manifest import ANY_ROWS, ENTRY_POINT, PREFILL_ENTRY_POINT, Build, BuildOptions
from qcompile.runtime.devices import host

WEIGHTS = "weights.irpa"
EXECUTABLES = "ir/executables"
_AFTER_CODEGEN = "executable-targets"

IREE_FLAGS = (
    # Left to itself, IREE may dequantize the reference path's weights once at load, into a float copy.
    "--iree-opt-const-expr-hoisting=false",
    "--iree-opt-const-eval=false",
    # The input is verified as it is parsed. Doing so again after every pass takes a third of IREE's time.
    "--verify=false",
)


def build_vmfbs(linalg: str, builds: Sequence[BuildOptions], folder: Path, stages: Stages) -> list[Build]:
    """Write each build's files into `folder`. IREE compiles them side by side."""
    with ThreadPoolExecutor(max_workers=host.default_threads()) as pool:
        pending = []
        for options in builds:
            suffix = _file_suffix(options, builds)
            build, compiled = _choose_kernels(linalg, options, suffix)
            stages.dump(f"compiled{suffix}.mlir", partial(str, compiled))
            (folder / build.compiled_ir).write_text(compiled, encoding="utf-8")
            flags = _iree_flags(options, phases=stages.next_dump(f"iree{suffix}"))
            dump_to = folder / EXECUTABLES / suffix.removeprefix(".") if options.dump_executables else None
            pending.append((build, pool.submit(compile_vmfb, compiled, flags, dump_to)))
        return [_write_vmfb(build, folder, *job.result()) for build, job in pending]


def _file_suffix(options: BuildOptions, builds: Sequence[BuildOptions]) -> str:
    """As much of the target and the architecture as tells this build from the others."""
    if len(builds) == 1:
        return ""
    if sum(each.target == options.target for each in builds) == 1:
        return f".{options.target}"
    return f".{options.target}-{options.architecture}"


def _choose_kernels(linalg: str, options: BuildOptions, suffix: str) -> tuple[Build, str]:
    """Return the build's description, but for what only IREE can tell, and the IR to compile."""
    with ir.Context(), ir.Location.unknown():
        module = ir.Module.parse(linalg)
        graphs, notes = (_for_cpu if options.cpu else _for_gpu)(CallGraph(module), options)
        graph = next(iter(graphs.values()))
        if edited := sum(count for kind, count in graph.generated_ops().items() if kind.startswith(EDITED)):
            notes.append(f"{edited} ops with an edited body are compiled as written, without the tuned kernels")
        limits = most_rows(GpuTarget(options.target, options.architecture).platform) if len(graphs) > 1 else {}
        build = Build(
            options=options,
            vmfb=f"model{suffix}.vmfb",
            weights=WEIGHTS,
            compiled_ir=f"ir/compiled{suffix}.mlir",
            dispatches=0,
            layer_kernels=graph.matrix_readers(),
            tuned_kernels=dict(graph.launches()),
            generated_ops=dict(graph.generated_ops()),
            notes=notes,
            prefill_kernels=dict(graphs[PREFILL_ENTRY_POINT].launches()) if PREFILL_ENTRY_POINT in graphs else {},
            entry_points={name: limits.get(name, ANY_ROWS) for name in graphs},
            calling_convention=RECORDS if RECORDS_COMMANDS in functions(module)[ENTRY_POINT].attributes else RUNS,
        )
        passmanager.PassManager.parse("builtin.module(symbol-dce)").run(module.operation)
        return build, located_text(module)


def iree_flags_for(target: CpuLevel | GpuTarget) -> list[str]:
    """Return every flag that a build for `target` gives `iree-compile`, unless the user overrides some."""
    return [*target.iree_flags, *IREE_FLAGS]


def _iree_flags(options: BuildOptions, phases: Path | None) -> list[str]:
    target = CPU_LEVELS[options.cpu] if options.cpu else GpuTarget(options.target, options.architecture)
    overridden = {flag.partition("=")[0] for flag in options.iree_flags}
    flags = [flag for flag in iree_flags_for(target) if flag.partition("=")[0] not in overridden]
    if phases:
        flags.append(f"--dump-compilation-phases-to={phases}")
    return [*flags, *options.iree_flags]


def _write_vmfb(build: Build, folder: Path, code: bytes, dispatches: Counter[str]) -> Build:
    """Also completes the build's description."""
    (folder / build.vmfb).write_bytes(code)
    if build.calling_convention == RECORDS and not records_commands(code):
        note = (
            f"on {build.options.target}, this model's step is not one command buffer: "
            "steps are not queued or replayed, and the host picks each token"
        )
        build = msgspec.structs.replace(build, calling_convention=RUNS, notes=[*build.notes, note])
    return msgspec.structs.replace(
        build,
        dispatches=dispatches[next(iter(build.entry_points))],
        vulkan_features=vulkan_features(code, build.options.architecture) if build.options.target == "vulkan" else [],
    )


def compile_vmfb(source: str, flags: Sequence[str], dump_to: Path | None) -> tuple[bytes, Counter[str]]:
    """Also gives the number of dispatches in each entry point."""
    with tempfile.TemporaryDirectory(prefix="qcompile-") as scratch:
        vmfb, statistics = Path(scratch, "model.vmfb"), Path(scratch, "statistics.csv")
        outputs = [f"--iree-scheduling-dump-statistics-file={statistics}"]
        outputs += ["--iree-scheduling-dump-statistics-format=csv"]
        outputs += [
            f"--iree-hal-dump-executable-{kind}-to={dump_to}"
            for kind in ("sources", "intermediates", "binaries")
            if dump_to
        ]
        wants_recording = RECORDS_COMMANDS in source
        if uses_cooperative_matrices(flags):
            generated = run_tool("iree-compile", source, [*flags, f"--compile-to={_AFTER_CODEGEN}"], outputs)
            source = with_vulkan_memory_model(generated)
            flags = [*flags, f"--compile-from={_AFTER_CODEGEN}"]
        if wants_recording:
            compile_to_record(source, flags, outputs, vmfb)
        else:
            run_tool("iree-compile", source, flags, [*outputs, f"-o={vmfb}"])
        return vmfb.read_bytes(), _dispatches(statistics.read_text(encoding="utf-8"))


def _dispatches(statistics: str) -> Counter[str]:
    """IREE lists each command buffer under the name of its function."""
    counts: Counter[str] = Counter()
    for function, commands in re.findall(r"func @(\w+) >(.*?)\n\n", statistics, re.DOTALL):
        counts[function] += commands.count(',"dispatch",')
    return counts


def _for_cpu(graph: CallGraph, options: BuildOptions) -> tuple[dict[str, CallGraph], list[str]]:
    """The calls behind each entry point, first those for one row; and notes on what stays on the reference path."""
    notes = []
    if options.kernels == "tuned" and options.cpu not in INSTRUCTION_SETS:
        notes.append(
            f"{options.cpu} has no tuned kernels (they need AVX2 or Arm dot-product): "
            "every layer uses the much slower reference path"
        )
    elif options.kernels == "tuned":
        use_tuned_kernels(graph, INSTRUCTION_SETS[options.cpu])
        if missed := graph.generated_ops()["matmul"]:
            need = f"tuned kernels need a group size that is a multiple of {TUNED_GROUP_STEP}"
            notes.append(f"{missed} layers use the much slower reference path: {need}")
    return {ENTRY_POINT: graph}, notes


def _for_gpu(graph: CallGraph, options: BuildOptions) -> tuple[dict[str, CallGraph], list[str]]:
    platform = GpuTarget(options.target, options.architecture).platform
    notes = []
    if options.kernels == "tuned":
        notes = missed_tensor_cores(graph) if platform.has_tensor_cores else missed_subgroups(graph, platform)
    graphs, has_caches = {ENTRY_POINT: graph}, any(each is not None for each in updated_results(graph.function))
    if has_caches:
        graphs = use_gpu_kernels(graph, platform) if options.kernels == "tuned" else graphs
        add_entry_points(graphs, platform)
    elif options.kernels == "tuned":
        use_tiled_kernels(graph, platform)
    if options.kernels == "tuned" and (missed := graphs[ENTRY_POINT].generated_ops()["paged_attention"]):
        need = "the tuned kernels need a head whose cached keys fill whole 32-bit words"
        notes.append(f"on {options.target}, {missed} attention layers use the much slower reference path: {need}")
    return graphs, notes
