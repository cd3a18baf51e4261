"""Custom ops in the linalg IR. Each is a call to a function whose `qcompile.op` attribute says what it is.

That attribute and the function's type are all that is needed to choose a kernel, so the linalg IR alone
can be built again for another CPU.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from iree.compiler import ir

from qcompile.compiler.mlir.bindings import IrFunction, IrModule, IrType
from qcompile.compiler.mlir.builder import Code, Type
from qcompile.compiler.mlir.tensors import Tensor, TensorType, function_text
from qcompile.compiler.ops.op import LINALG_OPS, AnyOp, Op, Setting

OP_ATTRIBUTE = "qcompile.op"
PARAMETER_ATTRIBUTE = "qcompile.parameter"
"""Marks an argument with its name in the weights file."""
RESULT_ATTRIBUTE = "qcompile.result"
"""Marks an argument with the number of the result that takes its place in memory."""
EDITED = "edited_"
"""The prefix of the kind of an op whose body the user has changed. No tuned kernel takes its place."""


def op_attribute(op: AnyOp) -> dict[str, Setting]:
    """Return the entries of the `qcompile.op` attribute for an op."""
    return {"kind": op.name, **op.settings}


@dataclass(frozen=True)
class OpFunction:
    """What the function of a custom op declares. Unlike an `Op`, it can describe one that the user has edited."""

    attribute: Mapping[str, Setting]
    operand_types: tuple[TensorType, ...]

    @classmethod
    def of(cls, function: IrFunction) -> "OpFunction":
        """Read the declaration of a function that has the `qcompile.op` attribute."""
        attribute = {entry.name: entry.attr.value for entry in ir.DictAttr(function.attributes[OP_ATTRIBUTE])}
        return cls(attribute=attribute, operand_types=tuple(map(tensor_type, function.type.inputs)))

    @property
    def kind(self) -> str:
        return str(self.attribute["kind"])

    @property
    def is_defined(self) -> bool:
        """Whether its kind names a definition, which an edited op's does not."""
        return self.kind in LINALG_OPS

    def op(self) -> Op[TensorType]:
        """Return the op, with the types of its operands."""
        return LINALG_OPS[self.kind].from_call(self.operand_types, self.attribute)

    def with_reference_body(self, name: str) -> str:
        """Return the text of a function called `name` that computes the op in plain linalg."""
        code = Code()
        operands = [Tensor(code, f"%in{number}", type) for number, type in enumerate(self.operand_types)]
        result = LINALG_OPS[self.kind].from_call(operands, self.attribute).reference_body()
        results = result if isinstance(result, tuple) else [result]
        return function_text(name, operands, results, f"{OP_ATTRIBUTE} = {dictionary_text(self.attribute)}")


def dictionary_text(entries: Mapping[str, Setting]) -> str:
    """Return the text of a dictionary attribute, with floats to the last bit."""
    items = ", ".join(f"{name} = {_setting_text(value)}" for name, value in entries.items())
    return f"{{{items}}}"


def _setting_text(value: Setting) -> str:
    return f"{value:.17e}" if isinstance(value, float) else json.dumps(value)


def tensor_type(type: IrType) -> TensorType:
    """Convert a tensor type of the bindings to ours, in which a dynamic size is None."""
    tensor = ir.RankedTensorType(type)
    shape = tuple(None if tensor.is_dynamic_dim(axis) else size for axis, size in enumerate(tensor.shape))
    return TensorType(shape, Type(str(tensor.element_type)))


def functions(module: IrModule) -> dict[str, IrFunction]:
    """Return a module's functions by name."""
    return {op.sym_name.value: op for op in module.body.operations if op.operation.name == "func.func"}


def _argument_marks(forward: IrFunction, attribute: str) -> list[Setting | None]:
    """Return the value of one attribute for each argument, or None for an argument without it."""
    if "arg_attrs" not in forward.attributes:  # MLIR drops the list if it has no marks.
        return [None] * len(forward.type.inputs)
    return [marks[attribute].value if attribute in marks else None for marks in forward.attributes["arg_attrs"]]


def parameter_names(forward: IrFunction) -> list[str | None]:
    """Return each argument's name in the weights file, or None for one that the caller gives."""
    return [None if mark is None else str(mark) for mark in _argument_marks(forward, PARAMETER_ATTRIBUTE)]


def updated_results(forward: IrFunction) -> list[int | None]:
    """Return for each argument the number of the result that is written over it, or None if there is none."""
    return [None if mark is None else int(mark) for mark in _argument_marks(forward, RESULT_ATTRIBUTE)]


def append_text(module: IrModule, pieces: Iterable[str]) -> None:
    """Parse top-level ops and move them into `module`. A symbol that it already has is not added again."""
    parsed = ir.Module.parse("\n".join(pieces), module.context)
    existing = ir.SymbolTable(module.operation)
    for op in list(parsed.body.operations):
        if "sym_name" not in op.attributes or op.attributes["sym_name"].value not in existing:
            module.body.append(op)
