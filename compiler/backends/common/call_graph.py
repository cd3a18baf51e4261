"""The calls of a linalg module's `forward` function, for a target to inspect and replace."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cmp_to_key
from typing import Any, TypeAlias

from iree.compiler import ir

from qcompile.compiler.ops.calls import OP_ATTRIBUTE, Operation, append_text, functions, parameter_names
from qcompile.runtime.artifact.manifest import FORWARD

IrValue: TypeAlias = Any
"""A value of MLIR's Python bindings, which have no types."""

LOOKUP = "lookup"
"""How an embedding reads its matrix. A tuned kernel for that has a name that starts so."""


@dataclass(frozen=True)
class OpCall:
    """A call to a custom op's reference function."""

    operation: Any
    op: Operation = field(compare=False)

    @property
    def operands(self) -> list[Any]:
        return list(self.operation.operands)

    @property
    def result(self) -> Any:
        return self.operation.result

    def comes_after(self, value: Any) -> bool:
        """Whether the value exists by the time of this call."""
        return isinstance(value.owner, ir.Block) or bool(value.owner.operation.is_before_in_block(self.operation))


@cmp_to_key
def _program_order(first: Any, second: Any) -> int:
    return -1 if first.is_before_in_block(second) else 1


class CallGraph:
    def __init__(self, module: Any, name: str = FORWARD) -> None:
        self.module = module
        defined = functions(module)
        self.function = defined[name]
        self._block = self.function.regions[0].blocks[0]
        self._ops = {name: Operation.of(each) for name, each in defined.items() if OP_ATTRIBUTE in each.attributes}
        self._kernels: dict[tuple[object, ...], Any] = {}
        self.location = ir.Location.unknown()
        """For the launches that are added next."""
        self._matrices = {call.operands[1] for call in self.calls() if "outputs" in call.op.settings}

    def copy(self, name: str) -> "CallGraph":
        """The same calls in a new function, which shares its kernels with this one."""
        function = self.function.operation.clone(ir.InsertionPoint(self.module.body))
        function.attributes["sym_name"] = ir.StringAttr.get(name)
        graph = CallGraph(self.module, name)
        graph._kernels = self._kernels
        return graph

    def _call(self, operation: Any) -> OpCall | None:
        callee = _callee(operation)
        return OpCall(operation.operation, self._ops[callee]) if callee in self._ops else None

    def calls(self) -> list[OpCall]:
        return [call for operation in self._block.operations if (call := self._call(operation))]

    def users(self, value: Any) -> list[OpCall | None]:
        """The calls that use `value`, in program order, then None for each other use."""
        users = [self._call(use.owner) for use in value.uses]
        calls = sorted(filter(None, users), key=lambda call: _program_order(call.operation))
        return [*calls, *[None] * (len(users) - len(calls))]

    def only_user(self, value: Any, kind: str) -> OpCall | None:
        users = self.users(value)
        return users[0] if len(users) == 1 and users[0] and users[0].op.kind == kind else None

    def producer(self, value: Any, kind: str) -> OpCall | None:
        call = None if isinstance(value.owner, ir.Block) else self._call(value.owner)
        return call if call and call.op.kind == kind else None

    def launch(
        self, label: str, generate: Callable[..., str], arguments: tuple[object, ...], operands: Sequence[Any]
    ) -> list[Any]:
        """Call the function that `generate(name, *arguments)` writes, as soon as its operands exist."""
        key = (label, repr(arguments))
        if key not in self._kernels:
            twins = sum(other == label for other, _ in self._kernels)
            name = f"{label}_{twins + 1}" if twins else label
            append_text(self.module, [generate(name, *arguments)])
            self._kernels[key] = functions(self.module)[name]
        kernel = self._kernels[key]
        owners = [value.owner.operation for value in operands if not isinstance(value.owner, ir.Block)]
        if owners:
            place = ir.InsertionPoint.after(max(owners, key=_program_order))
        else:
            place = ir.InsertionPoint.at_block_begin(self._block)
        callee = {"callee": ir.FlatSymbolRefAttr.get(kernel.sym_name.value)}
        with place:
            operands = [_cast(value, type) for value, type in zip(operands, kernel.type.inputs, strict=True)]
            return list(
                ir.Operation.create("func.call", kernel.type.results, operands, callee, loc=self.location).results
            )

    def remove_dead_calls(self) -> None:
        for call in reversed(self.calls()):
            if not list(call.result.uses):
                call.operation.erase()

    def launches(self) -> Counter[str]:
        """How often each tuned kernel is called."""
        callees = (_callee(operation) for operation in self._block.operations)
        return Counter(callee for callee in callees if callee and callee not in self._ops)

    def generated_ops(self) -> Counter[str]:
        """What is left to IREE's code generation: custom ops by kind, and all other linalg ops."""
        others = (op.operation.name for op in self._block.operations if op.operation.name.startswith("linalg."))
        return Counter([*(call.op.kind for call in self.calls()), *others])

    def matrix_readers(self) -> dict[str, str]:
        """The kernel that reads each weight matrix: a tuned one, or "reference", or "lookup" for an embedding."""
        readers: dict[str, str] = {}
        for name, argument in zip(parameter_names(self.function), self._block.arguments, strict=True):
            for use in argument.uses:
                if name is None or argument not in self._matrices:
                    continue
                call = self._call(use.owner)
                if (call and call.op.kind == "embedding") or _callee(use.owner).startswith(LOOKUP):
                    readers.setdefault(name, LOOKUP)
                else:
                    readers[name] = "reference" if call else _callee(use.owner)
        return readers


def _cast(value: Any, type: Any) -> Any:
    """A kernel may leave open a size that the graph knows."""
    return value if value.type == type else ir.Operation.create("tensor.cast", [type], [value]).result


def _callee(operation: Any) -> str:
    return str(operation.attributes["callee"].value) if operation.operation.name == "func.call" else ""
