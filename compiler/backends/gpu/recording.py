"""Makes a module's public functions record their kernels, and leaves it to the runtime to run them.

As IREE compiles it, a function allocates its temporaries, records a command buffer, submits it and waits. On CUDA each
allocation blocks the host, and a command buffer is a graph only if it has no binding table, in which case IREE's
compiler uses it once. So this rewrites IREE's own IR, after the phase `hal`::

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
from typing import Any

import iree.runtime as rt
from iree.compiler import ir

from qcompile.compiler.ops.calls import append_text
from qcompile.compiler.workspace.tools import run_tool
from qcompile.runtime.artifact.gpu_calls import BARRIER, REUSABLE_COMMANDS, SUBSPAN

RECORDS_COMMANDS = "qcompile.records_commands"
"""With this attribute on its entry point, a module asks for the rewrite."""

_ALLOCATE = "hal.device.queue.alloca"
_CREATE = "hal.command_buffer.create"
_BARRIER = "hal.command_buffer.execution_barrier"
_SUBMISSION = (
    "hal.command_buffer.finalize",
    "hal.device.queue.execute",
    "hal.device.queue.dealloca",
    "hal.fence.create",
    "hal.fence.join",
    "hal.fence.await",
)
_NEEDS_THE_HOST = ("hal.device.queue.", "hal.fence.", "hal.allocator.", "hal.buffer.load", "hal.buffer.store")
_COMMANDS = tuple(f"hal.command_buffer.{kind}" for kind in ("dispatch", "copy_buffer", "fill_buffer", "update_buffer"))
_MOST_COMMANDS_BETWEEN_BARRIERS = 32
"""IREE's limit in a CUDA graph."""
_MOST_SPARE_BYTES = 64 << 20

_DEVICE = """
  %first = arith.constant 0 : index
  %device = hal.devices.get %first : !hal.device
  %any_queue = arith.constant -1 : i64
"""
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


def _reserve_function(name: str) -> str:
    """(size) -> a buffer of at least that size. It is the last call's if that is large enough.

    Earlier recordings keep an outgrown buffer alive, so each new one has room to spare.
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


def compile_to_record(source: str, flags: Sequence[str], outputs: Sequence[str], vmfb: Path) -> None:
    """Run `iree-compile` in two halves, with the rewrite between them. `outputs` are flags for the first half."""
    first_half = ["--iree-hal-indirect-command-buffers=false", *flags, "--compile-to=hal"]
    hal = run_tool("iree-compile", source, first_half, outputs)
    run_tool("iree-compile", _rewritten(hal), [*flags, "--compile-from=hal"], [f"-o={vmfb}"])


def records_commands(vmfb: bytes) -> bool:
    """Whether the rewrite could be made."""
    return REUSABLE_COMMANDS in rt.VmModule.copy_buffer(rt.VmInstance(), vmfb).function_names


def _rewritten(hal: str) -> str:
    """Return the rewritten IR, or the same if some function needs the host between its kernels."""
    with ir.Context(), ir.Location.unknown():
        module = ir.Module.parse(hal)
        top_level = [each.operation for each in module.body.operations]
        functions = [each for each in top_level if each.name == "util.func" and "iree.abi.stub" in each.attributes]
        if not all(map(_can_be_recorded, functions)):
            return hal
        for each in top_level:
            if each.name in ("util.func", "util.initializer"):
                _limit_concurrency(each)
        reserve_names = [name for function in functions for name in _record(function)]
        append_text(module, [_HELPERS, *map(_reserve_function, reserve_names)])
        return str(module)


def _operations(function: Any) -> list[Any]:
    return [each.operation for block in function.regions[0].blocks for each in block.operations]


def _can_be_recorded(function: Any) -> bool:
    others = [op for op in _operations(function) if op.name not in (_ALLOCATE, *_SUBMISSION)]
    is_straight = len(function.regions[0].blocks) == 1 and not any(op.regions for op in others)
    return is_straight and not any(op.name.startswith((*_NEEDS_THE_HOST, "util.call")) for op in others)


def _limit_concurrency(function: Any) -> None:
    """Add a barrier wherever too many commands follow the last one."""
    operations = _operations(function)
    barrier = next((op for op in operations if op.name == _BARRIER), None)
    count = 0
    for op in operations:
        if op.name in (_BARRIER, _CREATE):
            count = 0
        elif barrier and op.name in _COMMANDS:
            if count == _MOST_COMMANDS_BETWEEN_BARRIERS:
                barrier.clone(ir.InsertionPoint(op)).operands[0] = op.operands[0]
                count = 0
            count += 1


def _record(function: Any) -> list[str]:
    """Rewrite one function. Returns the names of the functions that it now calls for memory."""
    commands = _add_argument(function, ir.Type.parse("!hal.command_buffer"))
    reserve_names: list[str] = []
    obsolete = []
    for op in _operations(function):
        if op.name == _ALLOCATE:
            reserve_names.append(f"{function.attributes['sym_name'].value}_reserve{len(reserve_names)}")
            call = ir.Operation.create(
                "util.call",
                results=[op.result.type],
                operands=[op.operands[len(op.operands) - 1]],
                attributes={"callee": ir.FlatSymbolRefAttr.get(reserve_names[-1])},
                ip=ir.InsertionPoint(op),
            )
            op.result.replace_all_uses_with(call.result)
        elif op.name == _CREATE:
            op.result.replace_all_uses_with(commands)
        if op.name in (_ALLOCATE, _CREATE, *_SUBMISSION):
            obsolete.append(op)
        if op.name == "hal.fence.await":
            obsolete += [use.owner.operation for use in op.result.uses]  # The check of its status.
    for op in reversed(obsolete):
        op.erase()
    return reserve_names


def _add_argument(function: Any, type: Any) -> Any:
    old = ir.FunctionType(function.attributes["function_type"].value)
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get([*old.inputs, type], old.results))
    for outdated in ("arg_attrs", "iree.reflection"):
        if outdated in function.attributes:
            del function.attributes[outdated]
    return function.regions[0].blocks[0].add_argument(type, ir.Location.unknown())
