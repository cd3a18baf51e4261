"""Takes a CPU build through IREE's early phases with its kernels' bodies set aside.

Up to the phase `stream`, IREE works only on the host's program. Yet scores of its passes walk every kernel, on one
thread, which is a quarter of its time for a small model. So a call stands in for each body meanwhile::

    %rows = stream.binding.subspan %binding        %rows = stream.binding.subspan %binding
    scf.if %has_tasks {                            func.call @matmul_body(%rows, %has_tasks)
      ...
    }
"""

from collections.abc import Sequence

from iree.compiler import ir

from qcompile.compiler.backends.cpu.kernel import ENDS_IN_TASKS
from qcompile.compiler.mlir.bindings import IrFunction, IrModule, IrOperation
from qcompile.compiler.mlir.contexts import new_context
from qcompile.compiler.workspace.tools import run_tool

HOST_PHASE = "stream"
"""The last phase of IREE's that needs no kernel's body."""


def through_host_phases(source: str, flags: Sequence[str], outputs: Sequence[str]) -> str:
    """Return the IR after `HOST_PHASE`, with whole kernels."""
    with new_context(ir), ir.Location.unknown():
        original = ir.Module.parse(source)
        shelf = ir.Module.create()
        for kernel in _kernels(original):
            _shelve_body(kernel, shelf)
        host_flags = [*flags, f"--compile-to={HOST_PHASE}"]
        scheduled = ir.Module.parse(run_tool("iree-compile", _text(original), host_flags, outputs))
        shelved = ir.SymbolTable(shelf.operation)
        for kernel in _kernels(scheduled):
            _put_back(shelved[_stand_in_name(kernel)], kernel)
        return _text(scheduled)


def _kernels(module: IrModule) -> list[IrFunction]:
    """Return the kernels' functions that end in a loop over tasks."""
    executables = [op for op in _ops(module.operation) if op.operation.name == "stream.executable"]
    inner_modules = [op for each in executables for op in _ops(each) if op.operation.name == "builtin.module"]
    return [op for inner in inner_modules for op in _ops(inner) if ENDS_IN_TASKS in op.attributes]


def _ops(owner: IrOperation) -> list[IrOperation]:
    return list(owner.regions[0].blocks[0].operations)


def _stand_in_name(kernel: IrFunction) -> str:
    return f"{kernel.attributes['sym_name'].value}_body"


def _shelve_body(kernel: IrFunction, shelf: IrModule) -> None:
    """Move a kernel's body into a function of `shelf`. The kernel is left with a call to it, and its declaration."""
    *prologue, body, _return = _ops(kernel)
    inputs = [argument for argument in kernel.regions[0].blocks[0].arguments if argument.type == ir.IndexType.get()]
    inputs += [result for op in prologue for result in op.results]
    types = [value.type for value in inputs]
    name = _stand_in_name(kernel)
    signature = {
        "sym_name": ir.StringAttr.get(name),
        "sym_visibility": ir.StringAttr.get("private"),
        "function_type": ir.TypeAttr.get(ir.FunctionType.get(types, [])),
    }
    with ir.InsertionPoint(kernel.parent.regions[0].blocks[0]):
        ir.Operation.create("func.func", attributes=signature, regions=1)
    with ir.InsertionPoint(body):
        call = ir.Operation.create("func.call", operands=inputs, attributes={"callee": ir.FlatSymbolRefAttr.get(name)})
    with ir.InsertionPoint(shelf.body):
        block = ir.Operation.create("func.func", attributes=signature, regions=1).regions[0].blocks.append(*types)
    block.append(body)
    staying = [call.operation, *(op.operation for op in prologue)]
    for value, argument in zip(inputs, block.arguments, strict=True):
        value.replace_all_uses_except(argument, staying)


def _put_back(shelved: IrFunction, kernel: IrFunction) -> None:
    """Replace the call in a kernel by the body that it stands for, and drop the declaration."""
    call = _ops(kernel)[-2]
    block = shelved.regions[0].blocks[0]
    for argument, value in zip(block.arguments, call.operands, strict=True):
        argument.replace_all_uses_with(value)
    block.operations[0].move_before(call)
    call.erase()
    ir.SymbolTable(kernel.parent)[_stand_in_name(kernel)].erase()


def _text(module: IrModule) -> str:
    return str(module.operation.get_asm(assume_verified=True))
