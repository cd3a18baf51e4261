"""Registers the custom ops with torch, so that an exported graph can hold them. There they only have shapes."""

from collections.abc import Mapping, Sequence

import torch
from torch._ops import OpOverload

from qcompile.compiler.ops.op import TORCH_OPS, AnyOp, Argument, Op

_defined: dict[type[AnyOp], OpOverload] = {}


def _schema_type(argument: Argument) -> str:
    if argument.setting_type:
        return argument.setting_type.__name__
    return "Tensor?" if argument.is_optional else "Tensor"


def torch_op(definition: type[AnyOp]) -> OpOverload:
    """Return the torch op of a definition, which is the target of its FX nodes."""
    if definition not in _defined:
        _defined[definition] = _define(definition)
    return _defined[definition]


def _define(definition: type[AnyOp]) -> OpOverload:
    """Add an op to `torch.ops`, with a schema from its fields and a fake kernel from its shape rule."""

    def fake_result(*arguments: object) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        op = definition(*arguments)
        dtype = getattr(torch, op.result_dtype) if op.result_dtype else None
        result: torch.Tensor = op.first_operand.new_empty(op.result_shape(), dtype=dtype)
        if op.result_count == 1:
            return result
        return result, torch.empty_like(getattr(op, str(op.updated_operand)))

    name = f"{definition.namespace}::{definition.name}"
    schema = ", ".join(f"{_schema_type(argument)} {argument.name}" for argument in definition.arguments())
    results = "Tensor" if definition.result_count == 1 else "(Tensor, Tensor)"
    torch.library.define(name, f"({schema}) -> {results}")
    torch.library.register_fake(name, fake_result)
    namespace = getattr(torch.ops, str(definition.namespace))
    overload: OpOverload = getattr(namespace, definition.name).default
    return overload


def torch_arguments(op: AnyOp) -> list[object]:
    """Return an op's arguments in the order in which its torch op takes them."""
    return [getattr(op, argument.name) for argument in op.arguments()]


def trace(op: Op[torch.Tensor]) -> torch.Tensor:
    """Call a custom op in code that is being exported, which adds it to the graph."""
    result: torch.Tensor = torch_op(type(op))(*torch_arguments(op))
    return result


def definition_of(target: object) -> type[AnyOp] | None:
    """Return the definition of an FX node's target, or None if that is no custom op."""
    if not isinstance(target, OpOverload):
        return None
    return TORCH_OPS.get(target._schema.name.replace("::", "."))


def run_target(target: object, arguments: Sequence[object], keywords: Mapping[str, object]) -> object:
    """Run an FX node's target on real tensors, whether it is a custom op or one of torch's."""
    if definition := definition_of(target):
        return definition(*arguments, **keywords).compute()
    assert callable(target)
    return target(*arguments, **keywords)


# Defined on import, since torch refuses a second definition and two compiling threads could race for the first.
for _definition in TORCH_OPS.values():
    torch_op(_definition)
