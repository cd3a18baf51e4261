"""Small patterns over FX nodes, and the replacement of what they match."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

aten: Any = torch.ops.aten
STORED_NAME = "stored_name"
_COMMUTATIVE = (aten.add.Tensor, aten.mul.Tensor)


@dataclass(frozen=True)
class Name:
    """Matches anything, but the same thing wherever it appears."""

    name: str


Pattern = tuple[Any, ...] | Name | object
"""`(op, *argument patterns)`, a `Name`, or a literal."""


def _bindings(pattern: Pattern, subject: object, bound: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if isinstance(pattern, Name):
        if bound.get(pattern.name, subject) == subject:
            yield bound | {pattern.name: subject}
    elif not isinstance(pattern, tuple):
        if pattern == subject:
            yield bound
    elif isinstance(subject, Node) and subject.target == pattern[0] and not subject.kwargs:
        orders = [subject.args, subject.args[::-1]] if subject.target in _COMMUTATIVE else [subject.args]
        for arguments in orders:
            yield from _all_bindings(pattern[1:], arguments, bound)


def _all_bindings(
    patterns: tuple[Pattern, ...], subjects: tuple[object, ...], bound: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    if not patterns and not subjects:
        yield bound
    elif len(patterns) == len(subjects):
        for extended in _bindings(patterns[0], subjects[0], bound):
            yield from _all_bindings(patterns[1:], subjects[1:], extended)


def match(pattern: Pattern, subject: object) -> dict[str, Any] | None:
    return next(_bindings(pattern, subject, {}), None)


def matches(graph: Graph, pattern: Pattern) -> Iterator[tuple[Node, dict[str, Any]]]:
    for node in list(graph.nodes):
        if (bound := match(pattern, node)) is not None:
            yield node, bound


def shape(node: object) -> tuple[int | str, ...] | None:
    """The shape of an f32 tensor, with dynamic sizes by name; None for anything else."""
    value = node.meta.get("val") if isinstance(node, Node) else None
    if not isinstance(value, torch.Tensor) or value.dtype != torch.float32:
        return None
    return tuple(size if isinstance(size, int) else str(size) for size in value.shape)


def stored_name(node: Any) -> str:
    """The name in the weights file of a tensor of the model."""
    return str(node.meta[STORED_NAME])


def insert(before: Node, op: Any, *arguments: Any) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, arguments)
    node.meta = before.meta | {"val": op(*map_arg(arguments, lambda argument: argument.meta["val"]))}
    return node


def replace(node: Node, op: Any, *arguments: Any) -> None:
    node.replace_all_uses_with(insert(node, op, *arguments))
