"""One block of an artifact's IR, picked by the ops' locations."""

import io
import re
from typing import Any

from qcompile.errors import InputError
from qcompile.runtime.artifact.manifest import FORWARD


def block_ir(text: str, stage: str, number: int) -> str:
    """Its ops, and then the functions and kernels that they call. A block's number is the first in a module's path."""
    ir, context = _bindings(stage)
    with context:
        module, lines, callees, blocks = ir.Module.parse(text), [], [], set()
        symbols = {op.attributes["sym_name"].value: op for op in module.body.operations if "sym_name" in op.attributes}
        for name, function in ((name, op) for name, op in symbols.items() if name.startswith(FORWARD)):
            lines.append(f"// in @{name}")
            state = ir.AsmState(function.operation, use_local_scope=True)
            for op in function.regions[0].blocks[0].operations:
                block = re.search(r"(?:^|\.)(\d+)(?:\.|$)", _module_path(op.location))
                blocks |= {int(block[1])} if block else set()
                if block and int(block[1]) == number:
                    lines.append(f"{_printed(op, state)} {op.location}")
                    callees += [op.attributes["callee"].value] if "callee" in op.attributes else []
        if number not in blocks:
            known = f"Its blocks are {min(blocks)} to {max(blocks)}" if blocks else "It has none: drop --layer"
            raise InputError(f"this IR has no block {number}. {known}")
        called = (name for callee in dict.fromkeys(callees) for name in (callee, f"{callee}_kernel") if name in symbols)
        return "\n".join([*lines, *(f"\n{symbols[name].operation.get_asm(use_local_scope=True)}" for name in called)])


def _bindings(stage: str) -> tuple[Any, Any]:
    if stage != "torch":
        from iree.compiler import ir

        return ir, ir.Context()
    from torch_mlir import ir as torch_ir
    from torch_mlir.dialects import torch

    torch.register_dialect(context := torch_ir.Context())
    return torch_ir, context


def _module_path(location: Any) -> str:
    return str(getattr(location, "name_str", ""))


def _printed(op: Any, state: Any) -> str:
    op.operation.print(state, file=(text := io.StringIO()))
    return text.getvalue()
