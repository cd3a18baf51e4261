"""Completes torch-mlir's output into a module that `iree-compile` accepts as it stands."""

import io
import json
from collections.abc import Mapping

from iree.compiler import ir

from qcompile.compiler.mlir.bindings import IrFunction, IrModule, IrOperation, IrType, IrValue
from qcompile.compiler.mlir.contexts import new_context
from qcompile.compiler.mlir.tensors import TensorType
from qcompile.compiler.mlir.text import located_text, place_of
from qcompile.compiler.ops.attention import CacheWrite
from qcompile.compiler.ops.calls import (
    OpFunction,
    append_text,
    functions,
    op_attribute,
    parameter_names,
    tensor_type,
    updated_results,
)
from qcompile.compiler.ops.rows import Unshared
from qcompile.errors import CompileError
from qcompile.runtime.artifact.manifest import ENTRY_POINT, FORWARD, PARAMETER_SCOPE

_SLICE_DESTINATION = 1
"""The number of the operand that `tensor.insert_slice` writes into."""


def link_reference(linalg: str) -> tuple[str, bytes]:
    """Give each custom op its reference body, and add the entry point. Return text and bytecode."""
    with new_context(ir), ir.Location.unknown():
        try:
            module = ir.Module.parse(linalg)
        except ir.MLIRError as error:
            first = error.error_diagnostics[0]
            raise CompileError(
                f"IREE rejects an op{place_of(first.location)}: {first.message}. Write it with other ops"
            ) from error
        declarations = functions(module)
        forward = declarations.pop(FORWARD)
        forward.attributes["sym_visibility"] = ir.StringAttr.get("private")
        ops = {name: OpFunction.of(function) for name, function in declarations.items()}
        ops |= _unshare_destinations(forward, ops)
        bodies = [op.with_reference_body(name) for name, op in ops.items()]
        for function in declarations.values():
            function.erase()
        append_text(module, [*bodies, entry_point(ENTRY_POINT, forward)])
        return verified(module)


def _unshare_destinations(forward: IrFunction, ops: Mapping[str, OpFunction]) -> dict[str, OpFunction]:
    """Give each op that writes in place its own copy of the destination, and return the functions that copy.

    Arguments, scalars and a cache that an earlier layer has written are not copied.
    Without the copies, IREE merges equal tensors, such as two of zeros, and lets two ops write into the same memory.
    """
    names: dict[TensorType, str] = {}
    for operation in [op.operation for op in forward.regions[0].blocks[0].operations]:
        operands = operation.operands
        for number in _destinations(operation, ops):
            destination = operands[number]
            if (
                isinstance(destination.owner, ir.Block)
                or not destination.type.rank
                or _is_written_cache(destination, ops)
            ):
                continue
            name = names.setdefault(tensor_type(destination.type), f"copy{len(names)}_unshared")
            copy = ir.Operation.create(
                "func.call",
                results=[destination.type],
                operands=[destination],
                attributes={"callee": ir.FlatSymbolRefAttr.get(name)},
                loc=operation.location,
                ip=ir.InsertionPoint(operation),
            )
            operands[number] = copy.result
    return {
        name: OpFunction(attribute=op_attribute(Unshared(type)), operand_types=(type,)) for type, name in names.items()
    }


def _is_written_cache(value: IrValue, ops: Mapping[str, OpFunction]) -> bool:
    producer = value.owner.operation
    return producer.name == "func.call" and ops[producer.attributes["callee"].value].kind == CacheWrite.name


def _destinations(operation: IrOperation, ops: Mapping[str, OpFunction]) -> list[int]:
    """Return the numbers of the operands that an operation writes into."""
    operands = list(operation.operands)
    if operation.name == "func.call":
        op = ops[operation.attributes["callee"].value].op()
        return [op.operand_names().index(op.updated_operand)] if op.updated_operand else []
    if operation.name.startswith("tm_tensor."):  # Its last operands are the destinations, one for each result.
        return list(range(len(operands)))[-len(operation.results) :]
    if operation.name == "tensor.insert_slice":  # A concatenation fills a new tensor, and needs no copy.
        producer = getattr(operands[_SLICE_DESTINATION].owner, "name", "")
        return [] if producer in ("tensor.empty", "linalg.fill", "tensor.insert_slice") else [_SLICE_DESTINATION]
    return []


def verified(module: IrModule) -> tuple[str, bytes]:
    """Verify a module, and return its text and its bytecode."""
    module.operation.verify()
    bytecode = io.BytesIO()
    module.operation.write_bytecode(bytecode)
    return located_text(module), bytecode.getvalue()


def entry_point(name: str, forward: IrFunction, *, is_static: bool = False) -> str:
    """Return the text of a public function that loads the weights and calls `forward`.

    The caches are marked as their results' storage, so that they are updated in place.
    If `is_static`, every size that may vary is 1.
    """

    def exposed(type: IrType) -> TensorType:
        """Return the type that the public function declares for one of `forward`'s."""
        tensor = tensor_type(type)
        if not is_static:
            return tensor
        return TensorType(tuple(size or 1 for size in tensor.shape), tensor.element)

    weights = {}
    arguments = []
    body = []
    inputs = zip(forward.type.inputs, parameter_names(forward), updated_results(forward), strict=True)
    for number, (type, parameter, result) in enumerate(inputs):
        if parameter is None:
            storage = f" {{iree.abi.output = {result} : index}}" if result is not None else ""
            arguments.append(f"%given{number}: {exposed(type)}{storage}")
            body.append(f"%in{number} = tensor.cast %given{number} : {exposed(type)} to {type}")
        else:
            symbol = json.dumps(parameter)
            entry = f'#flow.parameter.named<"{PARAMETER_SCOPE}"::{symbol}>'
            weights[parameter] = f"util.global private @{symbol} = {entry} : {type}"
            body.append(f"%in{number} = util.global.load immutable @{symbol} : {type}")

    callee = forward.sym_name.value
    results = list(forward.type.results)
    operands = ", ".join(f"%in{number}" for number in range(len(forward.type.inputs)))
    body.append(f"%out:{len(results)} = call @{callee}({operands}) : {forward.type}")
    for number, type in enumerate(results):
        body.append(f"%result{number} = tensor.cast %out#{number} : {type} to {exposed(type)}")
    returned = ", ".join(f"%result{number}" for number in range(len(results)))
    types = ", ".join(str(exposed(type)) for type in results)
    return "\n".join(
        [
            *weights.values(),
            f"func.func private @{callee}{forward.type}",
            f"func.func @{name}({', '.join(arguments)}) -> ({types}) {{",
            *body,
            f"return {returned} : {types}\n}}",
        ]
    )
