"""Compiles the linalg IR to a vmfb for each build. It needs no source model, so `rebuild` runs it too."""

import re
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
from iree.compiler import ir, passmanager

from qcompile.compiler.backends.common.call_graph import CallGraph
from qcompile.compiler.backends.common.recording import ALSO_RUNS, RECORDS_COMMANDS, compile_to_record, records_commands
from qcompile.compiler.backends.cpu.hollowing import HOST_PHASE, through_host_phases
from qcompile.compiler.backends.cpu.isa import INSTRUCTION_SETS
from qcompile.compiler.backends.cpu.kernel import ENDS_IN_TASKS
from qcompile.compiler.backends.cpu.matmul import TUNED_GROUP_STEP
from qcompile.compiler.backends.cpu.schedule import use_tuned_kernels
from qcompile.compiler.backends.cpu.targets import CPU_LEVELS, CpuLevel
from qcompile.compiler.backends.gpu.entry_points import add_entry_points
from qcompile.compiler.backends.gpu.memory_model import with_vulkan_memory_model
from qcompile.compiler.backends.gpu.subgroups.notes import missed_subgroups
from qcompile.compiler.backends.gpu.targets import GpuTarget, uses_cooperative_matrices, vulkan_features
from qcompile.compiler.backends.gpu.tensor_cores.schedule import missed_tensor_cores
from qcompile.compiler.backends.gpu.variants import most_rows, use_gpu_kernels, use_tiled_kernels
from qcompile.compiler.mlir.bindings import IrFunction
from qcompile.compiler.mlir.contexts import new_context
from qcompile.compiler.mlir.text import located_text
from qcompile.compiler.ops.calls import EDITED, functions
from qcompile.compiler.ops.rows import Hadamard
from qcompile.compiler.workspace.stages import Stages
from qcompile.compiler.workspace.tools import run_tool
from qcompile.runtime.artifact.conventions import RECORDS, RUNS, RUNS_OR_RECORDS
from qcompile.runtime.artifact.manifest import ANY_ROWS, ENTRY_POINT, PREFILL_ENTRY_POINT, Build, BuildOptions
from qcompile.runtime.devices import host

WEIGHTS = "weights.irpa"
EXECUTABLES = "ir/executables"
_AFTER_CODEGEN = "executable-targets"
_DUMP_PHASES = "--dump-compilation-phases-to"
_DUMPED_KINDS = ("sources", "intermediates", "binaries")

IREE_FLAGS = (
    # Left to itself, IREE may dequantize the reference path's weights once at load, into a float copy.
    "--iree-opt-const-expr-hoisting=false",
    "--iree-opt-const-eval=false",
    # The input is verified as it is parsed. Doing so again after every pass takes a third of IREE's time.
    "--verify=false",
)


class _Schedule(NamedTuple):
    """The kernels that a backend has chosen."""

    graphs: dict[str, CallGraph]
    """The calls behind each entry point, first those for the fewest rows."""
    notes: list[str]
    """What stays on the reference path, and why."""


def build_vmfbs(
    linalg: str,
    builds: Sequence[BuildOptions],
    folder: Path,
    stages: Stages,
    meanwhile: Callable[[], None] | None = None,
) -> list[Build]:
    """Write each build's files into `folder`. IREE compiles them side by side, while this thread calls `meanwhile`."""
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

        if meanwhile:
            meanwhile()
        finished = []
        for build, future in pending:
            vmfb, dispatches = future.result()
            (folder / build.vmfb).write_bytes(vmfb)
            finished.append(_completed(build, vmfb, dispatches))
        return finished


def _file_suffix(options: BuildOptions, builds: Sequence[BuildOptions]) -> str:
    """Return as much of the target and the architecture as tells this build from the others."""
    if len(builds) == 1:
        return ""
    if sum(other.target == options.target for other in builds) == 1:
        return f".{options.target}"
    return f".{options.target}-{options.architecture}"


def _choose_kernels(linalg: str, options: BuildOptions, suffix: str) -> tuple[Build, str]:
    """Return the build's description, but for what only IREE can tell, and the IR to compile."""
    with new_context(ir), ir.Location.unknown():
        module = ir.Module.parse(linalg)
        schedule = _schedule_for_cpu if options.cpu else _schedule_for_gpu
        graphs, notes = schedule(CallGraph(module), options)
        smallest = next(iter(graphs.values()))
        generated_ops = dict(smallest.generated_ops())
        edited = sum(count for kind, count in generated_ops.items() if kind.startswith(EDITED))
        if edited:
            notes.append(f"{edited} ops with an edited body are compiled as written, without the tuned kernels")
        row_limits = most_rows(_gpu_target(options).platform) if len(graphs) > 1 else {}
        prefill = graphs.get(PREFILL_ENTRY_POINT)
        build = Build(
            options=options,
            vmfb=f"model{suffix}.vmfb",
            weights=WEIGHTS,
            compiled_ir=f"ir/compiled{suffix}.mlir",
            dispatches=0,
            layer_kernels=smallest.matrix_readers(),
            tuned_kernels=dict(smallest.launches()),
            generated_ops=generated_ops,
            notes=notes,
            prefill_kernels={} if prefill is None else dict(prefill.launches()),
            entry_points={name: row_limits.get(name, ANY_ROWS) for name in graphs},
            calling_convention=_wanted_convention(functions(module)[ENTRY_POINT]),
        )
        passmanager.PassManager.parse("builtin.module(symbol-dce)").run(module.operation)
        return build, located_text(module)


def _wanted_convention(entry_point: IrFunction) -> int:
    if RECORDS_COMMANDS not in entry_point.attributes:
        return RUNS
    return RUNS_OR_RECORDS if ALSO_RUNS in entry_point.attributes else RECORDS


def _gpu_target(options: BuildOptions) -> GpuTarget:
    return GpuTarget(options.target, options.architecture)


def _schedule_for_cpu(graph: CallGraph, options: BuildOptions) -> _Schedule:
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
    if graph.has_state:
        for wish in (RECORDS_COMMANDS, ALSO_RUNS):
            functions(graph.module)[ENTRY_POINT].attributes[wish] = ir.UnitAttr.get()
    return _Schedule({ENTRY_POINT: graph}, notes)


def _schedule_for_gpu(graph: CallGraph, options: BuildOptions) -> _Schedule:
    platform = _gpu_target(options).platform
    graphs = {ENTRY_POINT: graph}
    if options.kernels != "tuned":
        if graph.has_state:
            add_entry_points(graphs, platform)
        return _Schedule(graphs, notes=[])

    notes = missed_tensor_cores(graph) if platform.has_tensor_cores else missed_subgroups(graph, platform)
    if graph.calls_of(Hadamard):
        notes.append(f"on {options.target}, each rotation is a launch of its own. --method gptq decodes faster")
    if graph.has_state:
        graphs = use_gpu_kernels(graph, platform)
        add_entry_points(graphs, platform)
    else:
        use_tiled_kernels(graph, platform)
    if missed := graphs[ENTRY_POINT].generated_ops()["paged_attention"]:
        need = "the tuned kernels need a head whose cached keys fill whole 32-bit words"
        notes.append(f"on {options.target}, {missed} attention layers use the much slower reference path: {need}")
    return _Schedule(graphs, notes)


def iree_flags_for(target: CpuLevel | GpuTarget) -> list[str]:
    """Return every flag that a build for `target` gives `iree-compile`, unless the user overrides some."""
    return [*target.iree_flags, *IREE_FLAGS]


def _iree_flags(options: BuildOptions, phases: Path | None) -> list[str]:
    """Return the target's flags and the user's, which override them. IREE dumps its phases into `phases`."""
    target = CPU_LEVELS[options.cpu] if options.cpu else _gpu_target(options)
    overridden = {flag.partition("=")[0] for flag in options.iree_flags}
    flags = [flag for flag in iree_flags_for(target) if flag.partition("=")[0] not in overridden]
    if phases:
        flags.append(f"{_DUMP_PHASES}={phases}")
    return [*flags, *options.iree_flags]


def compile_vmfb(source: str, flags: Sequence[str], dump_to: Path | None) -> tuple[bytes, Counter[str]]:
    """Compile IR with IREE. Return the vmfb, and the number of dispatches in each entry point.

    Each executable's source, intermediate files and binary are written into `dump_to`, if it is given.
    """
    with tempfile.TemporaryDirectory(prefix="qcompile-") as scratch:
        vmfb = Path(scratch, "model.vmfb")
        statistics = Path(scratch, "statistics.csv")
        outputs = [
            f"--iree-scheduling-dump-statistics-file={statistics}",
            "--iree-scheduling-dump-statistics-format=csv",
        ]
        if dump_to:
            outputs += [f"--iree-hal-dump-executable-{kind}-to={dump_to}" for kind in _DUMPED_KINDS]
        wants_recording = RECORDS_COMMANDS in source  # IREE's first phases drop these attributes.
        also_runs = ALSO_RUNS in source
        dumps_phases = any(flag.startswith(_DUMP_PHASES) for flag in flags)
        if ENDS_IN_TASKS in source and not dumps_phases:  # Dumps should show whole kernels.
            source = through_host_phases(source, flags, outputs)
            flags = [*flags, f"--compile-from={HOST_PHASE}"]
        if uses_cooperative_matrices(flags):
            generated = run_tool("iree-compile", source, [*flags, f"--compile-to={_AFTER_CODEGEN}"], outputs)
            source = with_vulkan_memory_model(generated)
            flags = [*flags, f"--compile-from={_AFTER_CODEGEN}"]
        if wants_recording:
            compile_to_record(source, flags, outputs, vmfb, also_runs=also_runs)
        else:
            run_tool("iree-compile", source, flags, [*outputs, f"-o={vmfb}"])
        return vmfb.read_bytes(), _count_dispatches(statistics.read_text(encoding="utf-8"))


def _count_dispatches(statistics: str) -> Counter[str]:
    """Count each function's dispatches in IREE's statistics, which list each command buffer under its function."""
    counts: Counter[str] = Counter()
    for function, commands in re.findall(r"func @(\w+) >(.*?)\n\n", statistics, re.DOTALL):
        counts[function] += commands.count(',"dispatch",')
    return counts


def _completed(build: Build, vmfb: bytes, dispatches: Counter[str]) -> Build:
    """Add to a build's description what only IREE's output can tell."""
    options = build.options
    if build.calling_convention != RUNS and not records_commands(vmfb):
        loss = "not replayed" if options.cpu else "not queued or replayed, and the host picks each token"
        note = f"on {options.target}, this model's step is not one command buffer: steps are {loss}"
        build = msgspec.structs.replace(build, calling_convention=RUNS, notes=[*build.notes, note])
    return msgspec.structs.replace(
        build,
        dispatches=dispatches[build.entry_point_for(rows=1)],
        vulkan_features=vulkan_features(vmfb, options.architecture) if options.target == "vulkan" else [],
    )
