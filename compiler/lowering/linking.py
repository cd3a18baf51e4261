"""Completes torch-mlir's output into a module that `iree-compile` accepts as it stands."""

import io
import json
from collections.abc import Mapping
from typing import Any

from iree.compiler import ir

from qcompile.compiler.mlir.tensors import TensorType
from qcompile.compiler.mlir.text import located_text, place_of
from qcompile.compiler.ops.calls import Operation, append_text, functions, parameter_names, tensor_type, updated_results
from qcompile.compiler.ops.reference import reference_function
from qcompile.errors import CompileError
from qcompile.runtime.artifact.manifest import ENTRY_POINT, FORWARD, PARAMETER_SCOPE


def link_reference(linalg: str) -> tuple[str, bytes]:
    """Give each custom op its reference body, and add the entry point. Returns text and bytecode."""
    with ir.Context(), ir.Location.unknown():
        try:
            module = ir.Module.parse(linalg)
        except ir.MLIRError as error:
            first = error.error_diagnostics[0]
            raise CompileError(
                f"IREE rejects an op{place_of(first.location)}: {first.message}. Write it with other ops"
            ) from error
        declared = functions(module)
        forward = declared.pop(FORWARD)
        forward.attributes["sym_visibility"] = ir.StringAttr.get("private")
        operations = {name: Operation.of(function) for name, function in declared.items()}
        operations |= _unshare_destinations(forward, operations)
        bodies = [reference_function(name, op) for name, op in operations.items()]
        for function in declared.values():
            function.erase()
        append_text(module, [*bodies, entry_point(ENTRY_POINT, forward)])
        return verified(module)


def _unshare_destinations(forward: Any, operations: Mapping[str, Operation]) -> dict[str, Operation]:
    """Gives each op that writes in place a copy of its own, except of an argument. Returns the functions that copy.

    IREE merges equal tensors, such as two of zeros, and then lets two such ops write into the same memory.
    """
    names: dict[TensorType, str] = {}
    for op in [each.operation for each in forward.regions[0].blocks[0].operations]:
        for at in _destinations(op, operations):
            type = op.operands[at].type
            callee = {
                "callee": ir.FlatSymbolRefAttr.get(names.setdefault(tensor_type(type), f"copy{len(names)}_unshared"))
            }
            call = ir.Operation.create(
                "func.call", [type], [op.operands[at]], callee, loc=op.location, ip=ir.InsertionPoint(op)
            )
            op.operands[at] = call.result
    return {name: Operation({"kind": "unshared"}, (type,)) for type, name in names.items()}


def _destinations(op: Any, operations: Mapping[str, Operation]) -> list[int]:
    places = []
    if op.name == "func.call" and operations[op.attributes["callee"].value].kind == "cache_write":
        places = [0]
    elif op.name.startswith("tm_tensor."):
        places = list(range(len(op.operands)))[-len(op.results) :]
    elif op.name == "tensor.insert_slice":  # A concatenation fills a new tensor, and needs no copy.
        maker = getattr(op.operands[1].owner, "name", "")
        places = [] if maker in ("tensor.empty", "linalg.fill", "tensor.insert_slice") else [1]
    return [at for at in places if not isinstance(op.operands[at].owner, ir.Block) and op.operands[at].type.rank]


def verified(module: Any) -> tuple[str, bytes]:
    """Its text and its bytecode."""
    module.operation.verify()
    bytecode = io.BytesIO()
    module.operation.write_bytecode(bytecode)
    return located_text(module), bytecode.getvalue()


def entry_point(name: str, forward: Any, *, is_static: bool = False) -> str:
    """Loads the weights and calls `forward`.

    The caches are marked as their results' storage, so that they are updated in place.
    If `is_static`, every size that may vary is 1.
    """

    def exposed(type: Any) -> TensorType:
        tensor = tensor_type(type)
        return TensorType(tuple(size or 1 for size in tensor.shape), tensor.element) if is_static else tensor

    inputs, results = forward.type.inputs, list(forward.type.results)
    globals_, body, arguments = {}, [], []
    for at, (parameter, result, type) in enumerate(
        zip(parameter_names(forward), updated_results(forward), inputs, strict=True)
    ):
        if parameter is None:
            storage = f" {{iree.abi.output = {result} : index}}" if result is not None else ""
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
    for at, (value, type) in enumerate(zip(found, results, strict=True)):
        body.append(f"%result{at} = tensor.cast {value} : {type} to {exposed(type)}")
    returned, types = (
        ", ".join(f"%result{at}" for at in range(len(results))),
        ", ".join(map(str, map(exposed, results))),
    )
    return "\n".join(
        [
            *globals_.values(),
            f"func.func private @{forward.sym_name.value}{forward.type}",
            f"func.func @{name}({', '.join(arguments)}) -> ({types}) {{",
            *body,
            f"return {returned} : {types}\n}}",
        ]
    )
