"""Completes torch-mlir's output into a module that `iree-compile` accepts as it stands."""

import io
import json
from typing import Any

from iree.compiler import ir

from qcompile.compiler.mlir.calls import FORWARD, Operation, append_text, functions, parameter_names, tensor_type
from qcompile.compiler.mlir.tensors import TensorType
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
        append_text(module, [*bodies, entry_point(ENTRY_POINT, forward)])
        module.operation.verify()
        bytecode = io.BytesIO()
        module.operation.write_bytecode(bytecode)
        return str(module), bytecode.getvalue()


def entry_point(name: str, forward: Any, choose: Any = None, *, is_static: bool = False) -> str:
    """Loads the weights and calls `forward`, whose last arguments are also its last results: the caches.

    Those are marked as their results' storage, so that they are updated in place. What `choose` makes of the logits
    is one more result. If `is_static`, every size that may vary is 1.
    """

    def exposed(type: Any) -> TensorType:
        tensor = tensor_type(type)
        return TensorType(tuple(size or 1 for size in tensor.shape), tensor.element) if is_static else tensor

    inputs, results = forward.type.inputs, list(forward.type.results)
    globals_, body, arguments = {}, [], []
    for at, (parameter, type) in enumerate(zip(parameter_names(forward), inputs, strict=True)):
        if parameter is None:
            result = at - len(inputs) + len(results)
            storage = f" {{iree.abi.output = {result} : index}}" if result > 0 else ""
            arguments.append(f"%given{at}: {exposed(type)}{storage}")
            body.append(f"%in{at} = tensor.cast %given{at} : {exposed(type)} to {type}")
        else:
            symbol = json.dumps(parameter)
            globals_[parameter] = (
                f'util.global private @{symbol} = #flow.parameter.named<"{PARAMETER_SCOPE}"::{symbol}> : {type}'
            )
            body.append(f"%in{at} = util.global.load immutable @{symbol} : {type}")
    operands, found = ", ".join(f"%in{at}" for at in range(len(inputs))), [f"%out#{at}" for at in range(len(results))]
    body.append(f"%out:{len(results)} = call @{forward.sym_name.value}({operands}) : {forward.type}")
    if choose:
        body.append(f"%chosen = call @{choose.sym_name.value}(%out#0) : {choose.type}")
        found, results = [*found, "%chosen"], [*results, *choose.type.results]
    for at, (value, type) in enumerate(zip(found, results, strict=True)):
        body.append(f"%result{at} = tensor.cast {value} : {type} to {exposed(type)}")
    returned, types = (
        ", ".join(f"%result{at}" for at in range(len(results))),
        ", ".join(map(str, map(exposed, results))),
    )
    return "\n".join(
        [
            *globals_.values(),
            *(f"func.func private @{each.sym_name.value}{each.type}" for each in (forward, choose) if each),
            f"func.func @{name}({', '.join(arguments)}) -> ({types}) {{",
            *body,
            f"return {returned} : {types}\n}}",
        ]
    )
