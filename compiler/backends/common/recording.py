"""Makes a module's public functions record their kernels, and leaves it to the runtime to run them.

As IREE compiles it, a function allocates its temporaries, records a command buffer, submits it and waits. On a CPU that
recording is a tenth of a small model's step. On CUDA each allocation blocks the host, and a command buffer is a graph
only if it has no binding table, in which case IREE's compiler uses it once. So this rewrites IREE's own IR, after the
phase `hal`::

    func @step(%tokens, ...)                         func @step(%tokens, ..., %commands)
      %memory = hal.device.queue.alloca %size          %memory = call @reserve0(%size)
      %commands = hal.command_buffer.create
      hal.command_buffer.dispatch %commands            hal.command_buffer.dispatch %commands
      hal.device.queue.execute %commands
      hal.fence.await

A function's temporaries and results then lie in memory that it keeps, and that all its recordings share.
"""

from collections.abc import Sequence
from pathlib import Path

import iree.runtime as rt
from iree.compiler import ir

from qcompile.compiler.mlir.bindings import IrOperation, IrType, IrValue
from qcompile.compiler.mlir.builder import comma_separated
from qcompile.compiler.mlir.contexts import new_context
from qcompile.compiler.ops.calls import append_text
from qcompile.compiler.workspace.tools import run_tool
from qcompile.runtime.artifact.conventions import BARRIER, LIMIT_LOGITS, REUSABLE_COMMANDS, SUBSPAN, recorder_of

RECORDS_COMMANDS = "qcompile.records_commands"
"""The attribute on an entry point with which a module asks for the rewrite."""
ALSO_RUNS = "qcompile.also_runs"
"""The attribute with which it also asks that its functions can still be called as before, as IREE's tools do."""

_ALLOCATE = "hal.device.queue.alloca"
_CREATE = "hal.command_buffer.create"
_BARRIER = "hal.command_buffer.execution_barrier"
_AWAIT = "hal.fence.await"
_SUBMISSION = (
    "hal.command_buffer.finalize",
    "hal.device.queue.execute",
    "hal.device.queue.dealloca",
    "hal.fence.create",
    "hal.fence.join",
    _AWAIT,
)
"""The ops that submit a command buffer, wait for it and clean up. The rewrite removes them."""
_NEEDS_THE_HOST = (
    "hal.device.queue.",
    "hal.fence.",
    "hal.allocator.",
    "hal.buffer.load",
    "hal.buffer.store",
    "util.call",
)
"""The prefixes of ops that a recording would not repeat. Any that the rewrite does not remove rules it out."""
_COMMANDS = tuple(f"hal.command_buffer.{kind}" for kind in ("dispatch", "copy_buffer", "fill_buffer", "update_buffer"))
_MOST_COMMANDS_BETWEEN_BARRIERS = 32
"""IREE's limit in a CUDA graph."""
_MOST_SPARE_BYTES = 64 << 20

_DEVICE = """
  %first = arith.constant 0 : index
  %device = hal.devices.get %first : !hal.device
  %any_queue = arith.constant -1 : i64
"""
"""The lines that define `%device` and `%any_queue`."""
_HELPERS = f"""
util.func public @{REUSABLE_COMMANDS}() -> !hal.command_buffer {{
  {_DEVICE}
  %commands = {_CREATE} device(%device : !hal.device) mode("None") categories("Transfer|Dispatch")
      affinity(%any_queue) : !hal.command_buffer
  util.return %commands : !hal.command_buffer
}}
util.func public @{BARRIER}(%commands: !hal.command_buffer) {{
  {_BARRIER}<%commands : !hal.command_buffer>
      source("Dispatch|Transfer|CommandRetire") target("CommandIssue|Dispatch|Transfer") flags("None")
  util.return
}}
util.func public @{SUBSPAN}(%buffer: !hal.buffer, %offset: index, %length: index) -> !hal.buffer {{
  %part = hal.buffer.subspan<%buffer : !hal.buffer>[%offset, %length] : !hal.buffer
  util.return %part : !hal.buffer
}}
"""
"""The public functions that stand in for the parts of IREE's API that its Python bindings lack."""


def _reserve_function(name: str) -> str:
    """Return the IR of a function that takes a size, and gives a buffer of at least that size.

    The buffer is the last call's if that is large enough. Earlier recordings keep an outgrown buffer alive, so each
    new one has room to spare.
    """
    return f"""
util.global private mutable @{name}_buffer : !hal.buffer
util.global private mutable @{name}_capacity = 0 : index
util.func private @{name}(%size: index) -> !hal.buffer {{
  %capacity = util.global.load @{name}_capacity : index
  %fits = arith.cmpi ult, %size, %capacity : index
  cf.cond_br %fits, ^done, ^grow
^grow:
  {_DEVICE}
  %most_margin = arith.constant {_MOST_SPARE_BYTES} : index
  %alignment = arith.constant 256 : index
  %margin = arith.minui %size, %most_margin : index
  %padded = arith.addi %size, %alignment : index
  %wanted = arith.addi %padded, %margin : index
  %grown = util.align %wanted, %alignment : index
  %allocator = hal.device.allocator<%device : !hal.device> : !hal.allocator
  %type = hal.memory_type<"DeviceLocal"> : i32
  %usage = hal.buffer_usage<"Transfer|DispatchStorage"> : i32
  %new = hal.allocator.allocate<%allocator : !hal.allocator> affinity(%any_queue) type(%type) usage(%usage)
      : !hal.buffer{{%grown}}
  util.global.store %new, @{name}_buffer : !hal.buffer
  util.global.store %grown, @{name}_capacity : index
  cf.br ^done
^done:
  %buffer = util.global.load @{name}_buffer : !hal.buffer
  util.return %buffer : !hal.buffer
}}
"""


def _running_function(name: str, type: IrType) -> str:
    """Return the IR of a function of that name and type, which records into a new command buffer and runs it."""
    arguments = [f"%argument{number}" for number in range(len(type.inputs))]
    declared = comma_separated(f"{argument}: {kind}" for argument, kind in zip(arguments, type.inputs, strict=True))
    results = comma_separated(f"%results#{number}" for number in range(len(type.results)))
    result_types = comma_separated(type.results)
    recorder_inputs = comma_separated([*type.inputs, "!hal.command_buffer"])
    return f"""
util.func private @{recorder_of(name)}({recorder_inputs}) -> ({result_types})
util.func public @{name}({declared}) -> ({result_types}) {{
  {_DEVICE}
  %commands = {_CREATE} device(%device : !hal.device) mode("OneShot") categories("Transfer|Dispatch")
      affinity(%any_queue) : !hal.command_buffer
  %results:{len(type.results)} = util.call @{recorder_of(name)}({comma_separated([*arguments, "%commands"])})
      : ({recorder_inputs}) -> ({result_types})
  hal.command_buffer.finalize<%commands : !hal.command_buffer>
  %at_once = util.null : !hal.fence
  %done = hal.fence.create device(%device : !hal.device) flags("None") : !hal.fence
  hal.device.queue.execute<%device : !hal.device> affinity(%any_queue) wait(%at_once) signal(%done)
      commands(%commands) flags("None")
  %forever = arith.constant -1 : i32
  %status = {_AWAIT} until([%done]) timeout_millis(%forever) flags("None") : i32
  util.status.check_ok %status, "the step failed"
  util.return {results} : {result_types}
}}
"""


def compile_to_record(
    source: str, flags: Sequence[str], outputs: Sequence[str], vmfb: Path, *, also_runs: bool
) -> None:
    """Run `iree-compile` in two halves, with the rewrite between them. `outputs` are flags for the first half."""
    first_half = ["--iree-hal-indirect-command-buffers=false", *flags, "--compile-to=hal"]
    hal = run_tool("iree-compile", source, first_half, outputs)
    rewritten = _rewritten(hal, also_runs=also_runs)
    run_tool("iree-compile", rewritten, [*flags, "--compile-from=hal"], [f"-o={vmfb}"])


def records_commands(vmfb: bytes) -> bool:
    """Whether a compiled module has had the rewrite, which not every module allows."""
    module = rt.VmModule.copy_buffer(rt.VmInstance(), vmfb)
    return REUSABLE_COMMANDS in module.function_names


def _rewritten(hal: str, *, also_runs: bool) -> str:
    """Return the rewritten IR, or the same if some function needs the host between its kernels."""
    with new_context(ir), ir.Location.unknown():
        module = ir.Module.parse(hal)
        top_level = [op.operation for op in module.body.operations]
        public_functions = [op for op in top_level if _is_entry_point(op)]
        if not all(_can_be_recorded(function) for function in public_functions):
            return hal
        for op in top_level:
            if op.name in ("util.func", "util.initializer"):
                _limit_concurrency(op)
        added_functions = [_HELPERS]
        for function in public_functions:
            name = function.attributes["sym_name"].value
            type = ir.FunctionType(function.attributes["function_type"].value)
            reserve_names = _record(function)
            added_functions += [_reserve_function(name) for name in reserve_names]
            if also_runs:
                function.attributes["sym_name"] = ir.StringAttr.get(recorder_of(name))
                added_functions.append(_running_function(name, type))
        append_text(module, added_functions)
        return str(module)


def _operations(function: IrOperation) -> list[IrOperation]:
    """Return the ops of a function's body, but not those nested in them."""
    return [op.operation for block in function.regions[0].blocks for op in block.operations]


def _is_entry_point(op: IrOperation) -> bool:
    is_public_function = op.name == "util.func" and "iree.abi.stub" in op.attributes
    return is_public_function and op.attributes["sym_name"].value != LIMIT_LOGITS


def _can_be_recorded(function: IrOperation) -> bool:
    """Whether a function would have no control flow after the rewrite, and nothing that needs the host."""
    remaining = [op for op in _operations(function) if op.name not in (_ALLOCATE, *_SUBMISSION)]
    has_control_flow = len(function.regions[0].blocks) != 1 or any(op.regions for op in remaining)
    needs_the_host = any(op.name.startswith(_NEEDS_THE_HOST) for op in remaining)
    return not has_control_flow and not needs_the_host


def _limit_concurrency(function: IrOperation) -> None:
    """Add a barrier wherever too many commands follow the last one. It is a copy of the function's first."""
    operations = _operations(function)
    barrier = next((op for op in operations if op.name == _BARRIER), None)
    if barrier is None:
        return
    since_barrier = 0
    for op in operations:
        if op.name in (_BARRIER, _CREATE):
            since_barrier = 0
        elif op.name in _COMMANDS:
            if since_barrier == _MOST_COMMANDS_BETWEEN_BARRIERS:
                command_buffer = op.operands[0]
                added_barrier = barrier.clone(ir.InsertionPoint(op))
                added_barrier.operands[0] = command_buffer
                since_barrier = 0
            since_barrier += 1


def _record(function: IrOperation) -> list[str]:
    """Rewrite one function. Return the names of the functions that it now calls for memory."""
    function_name = function.attributes["sym_name"].value
    commands = _add_argument(function, ir.Type.parse("!hal.command_buffer"))
    reserve_names: list[str] = []
    obsolete = []
    for op in _operations(function):
        if op.name in (_ALLOCATE, _CREATE, *_SUBMISSION):
            obsolete.append(op)
        if op.name == _ALLOCATE:
            reserve_name = f"{function_name}_reserve{len(reserve_names)}"
            reserve_names.append(reserve_name)
            op.result.replace_all_uses_with(_call_in_place_of(op, reserve_name))
        elif op.name == _CREATE:
            op.result.replace_all_uses_with(commands)
        elif op.name == _AWAIT:
            obsolete += [use.owner.operation for use in op.result.uses]  # The check of its status.
    for op in reversed(obsolete):
        op.erase()
    return reserve_names


def _call_in_place_of(allocation: IrOperation, reserve_name: str) -> IrValue:
    """Insert a call that reserves as much memory as an allocation asks for, and return its buffer."""
    *_, size = allocation.operands
    call = ir.Operation.create(
        "util.call",
        results=[allocation.result.type],
        operands=[size],
        attributes={"callee": ir.FlatSymbolRefAttr.get(reserve_name)},
        ip=ir.InsertionPoint(allocation),
    )
    return call.result


def _add_argument(function: IrOperation, type: IrType) -> IrValue:
    """Give a function one more, last argument, and drop the attributes that describe its old ones."""
    old_type = ir.FunctionType(function.attributes["function_type"].value)
    new_type = ir.FunctionType.get([*old_type.inputs, type], old_type.results)
    function.attributes["function_type"] = ir.TypeAttr.get(new_type)
    for outdated in ("arg_attrs", "iree.reflection"):
        if outdated in function.attributes:
            del function.attributes[outdated]
    return function.regions[0].blocks[0].add_argument(type, ir.Location.unknown())
