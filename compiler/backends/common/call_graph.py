"""The calls of a linalg module's `forward` function, for a target to inspect and replace."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cmp_to_key
from typing import Generic, NamedTuple, TypeVar

from iree.compiler import ir

from qcompile.compiler.mlir.bindings import IrFunction, IrModule, IrOperation, IrType, IrValue
from qcompile.compiler.ops.calls import (
    OP_ATTRIBUTE,
    OpFunction,
    append_text,
    functions,
    parameter_names,
    updated_results,
)
from qcompile.compiler.ops.matrices import PackedEmbedding, PackedMatmul
from qcompile.compiler.ops.op import AnyOp, OpType
from qcompile.runtime.artifact.manifest import FORWARD

LOOKUP = "lookup"
"""The label of an embedding's tuned kernel, and what `matrix_readers` calls any embedding."""

_CalledOp = TypeVar("_CalledOp", bound=AnyOp, covariant=True)


@dataclass(frozen=True)
class OpCall(Generic[_CalledOp]):
    """A call to a custom op's reference function."""

    operation: IrOperation
    types: _CalledOp = field(compare=False)
    """The op with the `TensorType` of each operand, as in `call.types.rows.shape`."""

    @property
    def op(self) -> _CalledOp:
        """The op with the value that each operand has now, as in `call.op.rows`."""
        return self.types.with_operands(list(self.operation.operands))

    @property
    def result(self) -> IrValue:
        """The first result. Only a recurrent op has another."""
        return self.operation.results[0]

    def replace_with_stateful(self, results: Sequence[IrValue]) -> None:
        """Have a recurrent op's users take a kernel's results, which are its state and then its rows."""
        for own, replacement in zip(self.operation.results, reversed(results), strict=True):
            own.replace_all_uses_with(replacement)

    def comes_after(self, value: IrValue) -> bool:
        """Return whether `value` is defined before this call."""
        return isinstance(value.owner, ir.Block) or bool(value.owner.operation.is_before_in_block(self.operation))


AnyCall = OpCall[AnyOp]


class Columns(NamedTuple):
    """Where some rows lie within wider ones."""

    row_width: int
    start: int


def widest_rows(rows: IrValue) -> tuple[IrValue, Columns]:
    """Return the rows that `rows` are neighbouring columns of, and where. That may be all of themselves."""
    slicing = None if isinstance(rows.owner, ir.Block) else rows.owner.operation
    if slicing is not None and slicing.name == "tensor.extract_slice":
        source = slicing.operands[0]
        *row_offsets, start = slicing.attributes["static_offsets"]
        has_same_rows = not any(row_offsets) and source.type.shape[:-1] == rows.type.shape[:-1]
        # A dynamic size could stand for fewer rows, unless it is asked of the source itself.
        sizes = [size.owner.operation for size in slicing.operands[1:]]
        has_all_rows = all(size.name == "tensor.dim" and size.operands[0] == source for size in sizes)
        is_dense = set(slicing.attributes["static_strides"]) == {1} and not source.type.is_dynamic_dim(len(row_offsets))
        if has_same_rows and has_all_rows and is_dense and start >= 0:
            return source, Columns(row_width=source.type.shape[-1], start=start)
    return rows, Columns(row_width=rows.type.shape[-1], start=0)


def as_call(call: AnyCall | None, definition: type[OpType]) -> OpCall[OpType] | None:
    """Return `call` if it is one of that op, and otherwise None."""
    if call is None or not isinstance(call.types, definition):
        return None
    return OpCall(call.operation, call.types)


@cmp_to_key
def _program_order(first: IrOperation, second: IrOperation) -> int:
    """The key that sorts the operations of one block."""
    return -1 if first.is_before_in_block(second) else 1


class CallGraph:
    """One function's calls of custom ops, and the kernels that are launched in their place.

    A call of an op that the user has edited is not an `OpCall`, so no scheduler sees it.
    """

    def __init__(self, module: IrModule, name: str = FORWARD) -> None:
        self.module = module
        defined = functions(module)
        self.function = defined[name]
        self.location = ir.Location.unknown()
        """The location of the launches that are added next."""
        self._block = self.function.regions[0].blocks[0]
        self._declared = {
            name: OpFunction.of(function) for name, function in defined.items() if OP_ATTRIBUTE in function.attributes
        }
        self._ops = {name: declared.op() for name, declared in self._declared.items() if declared.is_defined}
        self._kernels: dict[tuple[str, str], IrFunction] = {}
        self._matrices = self._packed_matrices()

    @property
    def has_state(self) -> bool:
        """Whether this is a language model's step, and not a module."""
        return any(result is not None for result in updated_results(self.function))

    @property
    def most_experts(self) -> int:
        """The most experts that any layer has."""
        return max((op.matrix.experts for op in self._ops.values() if isinstance(op, PackedMatmul)), default=0)

    def copy(self, name: str) -> "CallGraph":
        """Return the same calls in a new function, which shares its kernels with this one."""
        function = self.function.operation.clone(ir.InsertionPoint(self.module.body))
        function.attributes["sym_name"] = ir.StringAttr.get(name)
        graph = CallGraph(self.module, name)
        graph._kernels = self._kernels
        return graph

    def _reference_calls(self) -> list[IrOperation]:
        """Return the calls of custom ops, edited ones included."""
        return [operation.operation for operation in self._block.operations if _callee(operation) in self._declared]

    def _packed_matrices(self) -> set[IrValue]:
        """Return the arguments that hold matrices. Matmuls and embeddings, edited or not, take them in one place."""
        place = PackedMatmul.operand_names().index("weights")
        readers = (call for call in self._reference_calls() if "outputs" in self._declared[_callee(call)].attribute)
        return {call.operands[place] for call in readers}

    def _call(self, operation: IrOperation) -> AnyCall | None:
        op = self._ops.get(_callee(operation))
        return OpCall(operation.operation, op) if op else None

    def calls(self) -> list[AnyCall]:
        """Return the calls of custom ops, in program order."""
        return [call for operation in self._block.operations if (call := self._call(operation))]

    def calls_of(self, definition: type[OpType]) -> list[OpCall[OpType]]:
        """Return the calls of one op, in program order."""
        return [match for call in self.calls() if (match := as_call(call, definition))]

    def users(self, value: IrValue, definition: type[OpType]) -> list[OpCall[OpType]]:
        """Return the calls of one op that use `value`, in program order, and once for each use."""
        calls = (as_call(self._call(use.owner), definition) for use in value.uses)
        return sorted(filter(None, calls), key=lambda call: _program_order(call.operation))

    def has_only_users(self, value: IrValue, definition: type[AnyOp]) -> bool:
        """Return whether nothing but calls of that op uses `value`."""
        return len(self.users(value, definition)) == len(list(value.uses))

    def only_user(self, value: IrValue, definition: type[OpType]) -> OpCall[OpType] | None:
        """Return the user of `value`, if it has just one and that is a call of this op."""
        uses = list(value.uses)
        return as_call(self._call(uses[0].owner), definition) if len(uses) == 1 else None

    def producer(self, value: IrValue, definition: type[OpType]) -> OpCall[OpType] | None:
        """Return the call whose result is `value`, if that is a call of this op."""
        if isinstance(value.owner, ir.Block):  # It is an argument of the function.
            return None
        return as_call(self._call(value.owner), definition)

    def launch(
        self, label: str, generate: Callable[..., str], arguments: tuple[object, ...], operands: Sequence[IrValue]
    ) -> list[IrValue]:
        """Add a call of the kernel that `generate(name, *arguments)` writes, and return its results.

        The call goes right after the last of its operands is defined. The kernel's name starts with `label`.
        """
        kernel = self._kernel(label, generate, arguments)
        producers = [value.owner.operation for value in operands if not isinstance(value.owner, ir.Block)]
        if producers:
            place = ir.InsertionPoint.after(max(producers, key=_program_order))
        else:
            place = ir.InsertionPoint.at_block_begin(self._block)
        callee = {"callee": ir.FlatSymbolRefAttr.get(kernel.sym_name.value)}
        with place:
            operands = [_cast(value, type) for value, type in zip(operands, kernel.type.inputs, strict=True)]
            call = ir.Operation.create(
                "func.call", results=kernel.type.results, operands=operands, attributes=callee, loc=self.location
            )
        return list(call.results)

    def _kernel(self, label: str, generate: Callable[..., str], arguments: tuple[object, ...]) -> IrFunction:
        """Generate a kernel, once for these arguments. Later ones with the same label get a number after it."""
        key = (label, repr(arguments))
        if key not in self._kernels:
            namesakes = sum(other == label for other, _ in self._kernels)
            name = f"{label}_{namesakes + 1}" if namesakes else label
            append_text(self.module, [generate(name, *arguments)])
            self._kernels[key] = functions(self.module)[name]
        return self._kernels[key]

    def remove_dead_calls(self) -> None:
        """Erase the calls of custom ops whose results are unused, since kernels have taken their place."""
        for call in reversed(self._reference_calls()):
            if not any(list(result.uses) for result in call.results):
                call.erase()

    def launches(self) -> Counter[str]:
        """Count the calls of each tuned kernel."""
        callees = (_callee(operation) for operation in self._block.operations)
        return Counter(callee for callee in callees if callee and callee not in self._declared)

    def generated_ops(self) -> Counter[str]:
        """Count what is left to IREE's code generation: custom ops by kind, and all other linalg ops."""
        kinds = [self._declared[_callee(call)].kind for call in self._reference_calls()]
        others = [op.operation.name for op in self._block.operations if op.operation.name.startswith("linalg.")]
        return Counter(kinds + others)

    def matrix_readers(self) -> dict[str, str]:
        """Return the kernel that reads each weight matrix: a tuned one, "reference", or "lookup" for an embedding."""
        readers: dict[str, str] = {}
        for name, argument in zip(parameter_names(self.function), self._block.arguments, strict=True):
            if name is None or argument not in self._matrices:
                continue
            for use in argument.uses:
                callee = _callee(use.owner)
                if isinstance(self._ops.get(callee), PackedEmbedding) or callee.startswith(LOOKUP):
                    readers.setdefault(name, LOOKUP)
                else:
                    readers[name] = "reference" if callee in self._declared else callee
        return readers


def _cast(value: IrValue, type: IrType) -> IrValue:
    """Cast a value to a kernel's type for it, which may leave open a size that the graph knows."""
    if value.type == type:
        return value
    return ir.Operation.create("tensor.cast", results=[type], operands=[value]).result


def _callee(operation: IrOperation) -> str:
    """Return the name of the function that an operation calls, or "" if it is no call."""
    return str(operation.attributes["callee"].value) if operation.operation.name == "func.call" else ""
