"""Completes torch-mlir's output into a module that `iree-compile` accepts as it stands."""

import io
import json
from typing import Any

from iree.compiler import ir

from qcompile.compiler.mlir.calls import FORWARD, Operation, append_text, functions, parameter_names
from qcompile.compiler.reference import reference_function
from qcompile.runtime.manifest import ENTRY_POINT, PARAMETER_SCOPE


def link_reference(linalg: str) -> tuple[str, bytes]:
    """Give each custom op its reference body, and add the entry point. Returns text and bytecode."""
    with ir.Context(), ir.Location.unknown():
        module = ir.Module.parse(linalg)
        declared = functions(module)
        forward = declared.pop(FORWARD)
        forward.attributes["sym_visibility"] = ir.StringAttr.get("private")
        bodies = [reference_function(name, Operation.of(function)) for name, function in declared.items()]
        for function in declared.values():
            function.erase()
        append_text(module, [*bodies, _entry_point(forward)])
        module.operation.verify()
        bytecode = io.BytesIO()
        module.operation.write_bytecode(bytecode)
        return str(module), bytecode.getvalue()


def _entry_point(forward: Any) -> str:
    """Loads the weights and calls `forward`, whose last arguments are also its last results: the caches.

    Those are marked as their results' storage, so that they are updated in place.
    """
    inputs, results = forward.type.inputs, forward.type.results
    globals_, loads, arguments = {}, [], []
    for at, (name, type) in enumerate(zip(parameter_names(forward), inputs, strict=True)):
        if name is None:
            result = at - len(inputs) + len(results)
            storage = f" {{iree.abi.output = {result} : index}}" if result > 0 else ""
            arguments.append(f"%in{at}: {type}{storage}")
        else:
            symbol = json.dumps(name)
            globals_[name] = (
                f'util.global private @{symbol} = #flow.parameter.named<"{PARAMETER_SCOPE}"::{symbol}> : {type}'
            )
            loads.append(f"%in{at} = util.global.load immutable @{symbol} : {type}")
    operands = ", ".join(f"%in{at}" for at in range(len(inputs)))
    returned = ", ".join(f"%out#{at}" for at in range(len(results)))
    types = ", ".join(map(str, results))
    return "\n".join(
        [
            *globals_.values(),
            f"func.func private @{FORWARD}{forward.type}",
            f"func.func @{ENTRY_POINT}({', '.join(arguments)}) -> ({types}) {{",
            *loads,
            f"%out:{len(results)} = call @{FORWARD}({operands}) : {forward.type}",
            f"return {returned} : {types}\n}}",
        ]
    )
