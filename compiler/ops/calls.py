"""Custom ops in the linalg IR. Each is a call to a function whose `qcompile.op` attribute says what it is.

That attribute and the function's type are all that is needed to choose a kernel, so the linalg IR alone
can be built again for another CPU.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
from iree.compiler import ir

from qcompile.compiler.mlir.builder import Type
from qcompile.compiler.mlir.tensors import TensorType
from qcompile.compiler.weights.layout import PackedMatrix
from qcompile.runtime.artifact.formats import WeightFormat
from qcompile.runtime.artifact.paging import CacheShape

OP_ATTRIBUTE = "qcompile.op"
PARAMETER_ATTRIBUTE = "qcompile.parameter"
RESULT_ATTRIBUTE = "qcompile.result"
"""On an argument: the result that takes its place in memory."""
EDITED = "edited_"
"""Starts the kind of an op whose body the user has changed. No tuned kernel takes its place."""

Setting = str | int | float


@dataclass(frozen=True)
class Operation:
    settings: Mapping[str, Setting]
    operands: tuple[TensorType, ...]

    @classmethod
    def of(cls, function: Any) -> "Operation":
        settings = {entry.name: entry.attr.value for entry in ir.DictAttr(function.attributes[OP_ATTRIBUTE])}
        return cls(settings, tuple(map(tensor_type, function.type.inputs)))

    def text(self, name: str) -> str:
        return str(self.settings[name])

    def number(self, name: str) -> float:
        return float(self.settings[name])

    @property
    def kind(self) -> str:
        return self.text("kind")

    @property
    def matrix(self) -> PackedMatrix:
        """The weights of a matmul or an embedding."""
        format = msgspec.convert(self.settings, WeightFormat)
        return PackedMatrix(
            format, int(self.settings["outputs"]), int(self.settings["inputs"]), int(self.settings.get("experts", 0))
        )

    @property
    def cache(self) -> CacheShape:
        """The KV cache of an op that writes or reads one."""
        return msgspec.convert(self.settings, CacheShape)

    @property
    def attribute_text(self) -> str:
        return f"{OP_ATTRIBUTE} = {dictionary_text(self.settings)}"


def dictionary_text(settings: Mapping[str, Setting]) -> str:
    items = (
        f"{name} = {value:.17e}" if isinstance(value, float) else f"{name} = {json.dumps(value)}"
        for name, value in settings.items()
    )
    return f"{{{', '.join(items)}}}"


def tensor_type(type: Any) -> TensorType:
    tensor = ir.RankedTensorType(type)
    shape = tuple(None if tensor.is_dynamic_dim(axis) else size for axis, size in enumerate(tensor.shape))
    return TensorType(shape, Type(str(tensor.element_type)))


def functions(module: Any) -> dict[str, Any]:
    return {op.sym_name.value: op for op in module.body.operations if op.operation.name == "func.func"}


def _marked(forward: Any, attribute: str) -> list[Any]:
    if "arg_attrs" not in forward.attributes:  # MLIR drops the list if it has no marks.
        return [None] * len(forward.type.inputs)
    return [marks[attribute].value if attribute in marks else None for marks in forward.attributes["arg_attrs"]]


def parameter_names(forward: Any) -> list[str | None]:
    """For each argument, its name in the weights file, or None if the caller gives it."""
    return _marked(forward, PARAMETER_ATTRIBUTE)


def updated_results(forward: Any) -> list[int | None]:
    """For each argument, the result that is written over it, if one is."""
    return _marked(forward, RESULT_ATTRIBUTE)


def append_text(module: Any, pieces: Iterable[str]) -> None:
    """Parse top-level ops and move them into `module`. A symbol that it already has is not added again."""
    parsed = ir.Module.parse("\n".join(pieces), module.context)
    existing = ir.SymbolTable(module.operation)
    for op in list(parsed.body.operations):
        if "sym_name" not in op.attributes or op.attributes["sym_name"].value not in existing:
            module.body.append(op)
