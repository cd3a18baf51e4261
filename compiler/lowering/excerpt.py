"""Picks one transformer block out of an artifact's IR, by the ops' locations."""

import io
import re
from collections.abc import Iterable
from types import ModuleType

from qcompile.compiler.mlir.bindings import IrContext, IrFunction, IrOperation
from qcompile.compiler.mlir.contexts import new_context
from qcompile.errors import InputError
from qcompile.runtime.artifact.manifest import FORWARD


def block_ir(text: str, stage: str, number: int) -> str:
    """Return a block's ops, and then the functions and kernels that they call."""
    ir, context = _bindings(stage)
    with context:
        module = ir.Module.parse(text)
        symbols = {op.attributes["sym_name"].value: op for op in module.body.operations if "sym_name" in op.attributes}
        forwards = {name: function for name, function in symbols.items() if name.startswith(FORWARD)}
        _check_block_exists(number, forwards.values())

        lines = []
        callees = []
        for name, function in forwards.items():
            lines.append(f"// in @{name}")
            state = ir.AsmState(function.operation, use_local_scope=True)  # It numbers the values as in the whole.
            for op in _body(function):
                if _block_number(op) != number:
                    continue
                printed = io.StringIO()
                op.operation.print(state, file=printed)
                lines.append(f"{printed.getvalue()} {op.location}")
                if "callee" in op.attributes:
                    callees.append(op.attributes["callee"].value)

        for callee in dict.fromkeys(callees):
            called = [symbols[name] for name in (callee, f"{callee}_kernel") if name in symbols]
            lines += [f"\n{symbol.operation.get_asm(use_local_scope=True)}" for symbol in called]
        return "\n".join(lines)


def _body(function: IrFunction) -> list[IrOperation]:
    return list(function.regions[0].blocks[0].operations)


def _check_block_exists(number: int, forwards: Iterable[IrFunction]) -> None:
    numbers = (_block_number(op) for function in forwards for op in _body(function))
    blocks = {block for block in numbers if block is not None}
    if number not in blocks:
        known = f"Its blocks are {min(blocks)} to {max(blocks)}" if blocks else "It has none: drop --layer"
        raise InputError(f"this IR has no block {number}. {known}")


def _bindings(stage: str) -> tuple[ModuleType, IrContext]:
    """Return the MLIR bindings that can parse a stage's IR, IREE's or torch-mlir's, and a context of theirs."""
    if stage != "torch":
        from iree.compiler import ir

        return ir, new_context(ir)
    from torch_mlir import ir as torch_ir
    from torch_mlir.dialects import torch

    context = new_context(torch_ir)
    torch.register_dialect(context)
    return torch_ir, context


def _block_number(op: IrOperation) -> int | None:
    """Return the first number in the path of the module that an op comes from."""
    module_path = str(getattr(op.location, "name_str", ""))
    number = re.search(r"(?:^|\.)(\d+)(?:\.|$)", module_path)
    return int(number[1]) if number else None
