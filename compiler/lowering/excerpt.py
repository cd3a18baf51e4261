"""One block of an artifact's IR, picked by the ops' locations."""

import io
import re
from types import ModuleType

from qcompile.compiler.mlir.bindings import IrContext, IrOperation
from qcompile.errors import InputError
from qcompile.runtime.artifact.manifest import FORWARD


def block_ir(text: str, stage: str, number: int) -> str:
    """Return a block's ops, and then the functions and kernels that they call."""
    ir, context = _bindings(stage)
    with context:
        module = ir.Module.parse(text)
        symbols = {op.attributes["sym_name"].value: op for op in module.body.operations if "sym_name" in op.attributes}
        lines = []
        callees = []
        blocks = set()
        for name, function in symbols.items():
            if not name.startswith(FORWARD):
                continue
            lines.append(f"// in @{name}")
            state = ir.AsmState(function.operation, use_local_scope=True)
            for op in function.regions[0].blocks[0].operations:
                block = _block_number(op)
                if block is not None:
                    blocks.add(block)
                if block == number:
                    printed = io.StringIO()
                    op.operation.print(state, file=printed)
                    lines.append(f"{printed.getvalue()} {op.location}")
                    callees += [op.attributes["callee"].value] if "callee" in op.attributes else []
        if number not in blocks:
            known = f"Its blocks are {min(blocks)} to {max(blocks)}" if blocks else "It has none: drop --layer"
            raise InputError(f"this IR has no block {number}. {known}")
        for callee in dict.fromkeys(callees):
            called = [symbols[name] for name in (callee, f"{callee}_kernel") if name in symbols]
            lines += [f"\n{symbol.operation.get_asm(use_local_scope=True)}" for symbol in called]
        return "\n".join(lines)


def _bindings(stage: str) -> tuple[ModuleType, IrContext]:
    """Return the MLIR bindings that can parse a stage's IR, IREE's or torch-mlir's, and a context of theirs."""
    if stage != "torch":
        from iree.compiler import ir

        return ir, ir.Context()
    from torch_mlir import ir as torch_ir
    from torch_mlir.dialects import torch

    context = torch_ir.Context()
    torch.register_dialect(context)
    return torch_ir, context


def _block_number(op: IrOperation) -> int | None:
    """Return the first number in the path of the module that an op comes from."""
    module_path = str(getattr(op.location, "name_str", ""))
    number = re.search(r"(?:^|\.)(\d+)(?:\.|$)", module_path)
    return int(number[1]) if number else None
