"""FX nodes: what is known of them, small patterns over them, and their replacement."""

import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx

aten: Any = torch.ops.aten
STORED_NAME = "stored_name"
UPDATED_BY = "updated_by"
"""On an argument: the number of the result that takes its place in memory."""
MODULE_PATH = "module_path"
_UNTAGGED = (aten.gelu.default, aten.silu.default)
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


def tensor_of(node: object) -> torch.Tensor | None:
    """A tensor without data, with the node's shape and dtype."""
    value = node.meta.get("val") if isinstance(node, Node) else None
    return value if isinstance(value, torch.Tensor) else None


def sizes(node: object) -> tuple[int | str, ...] | None:
    """The shape of a tensor, with dynamic sizes by name; None for anything else."""
    tensor = tensor_of(node)
    return None if tensor is None else tuple(int(size) if str(size).isdigit() else str(size) for size in tensor.shape)


def shape(node: object) -> tuple[int | str, ...] | None:
    """The same, for f32 only."""
    tensor = tensor_of(node)
    return sizes(node) if tensor is not None and tensor.dtype == torch.float32 else None


def argument(node: Any, name: str) -> Any:
    """By its name in the op's schema, however it was given."""
    at, declared = next((at, each) for at, each in enumerate(node.target._schema.arguments) if each.name == name)
    return node.args[at] if at < len(node.args) else node.kwargs.get(name, declared.default_value)


def is_pointwise(node: Node) -> bool:
    tags = getattr(node.target, "tags", ())
    return node.target in _UNTAGGED or (torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags)


def stored_name(node: Any) -> str:
    """The name in the weights file of a tensor of the model."""
    return str(node.meta[STORED_NAME])


def source_line(node: Node) -> tuple[str, int] | None:
    """The innermost that is not torch's own."""
    frames = re.findall(r'File "(.+?)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [(file, int(line)) for file, line in frames if not file.startswith((*torch.__path__, "<"))]
    return own[-1] if own else None


def origin(node: Node) -> str:
    """Such as "aten.sort.default in encoder.pool (net.py:12)"."""
    module, line = node.meta.get(MODULE_PATH), source_line(node)
    return f"{node.target}{f' in {module}' if module else ''}{' ({}:{})'.format(*line) if line else ''}"


def insert(before: Node, op: Any, *arguments: Any, **keywords: Any) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, arguments, keywords)
    values: Any = map_arg((arguments, keywords), lambda each: each.meta["val"])
    node.meta = before.meta | {"val": op(*values[0], **values[1])}
    return node


def replace(node: Node, op: Any, *arguments: Any) -> None:
    node.replace_all_uses_with(insert(node, op, *arguments))


@torch.no_grad()
def expand(node: Node, function: Callable[..., Any]) -> None:
    """Replaces a node with the ops that `function` calls on the same arguments."""
    inputs, graph = node.all_input_nodes, node.graph

    def call(*values: Any) -> Any:
        given: Any = map_arg((node.args, node.kwargs), dict(zip(inputs, values, strict=True)).__getitem__)
        return function(*given[0], **given[1])

    traced = make_fx(call, tracing_mode="symbolic", pre_dispatch=True)(*(each.meta["val"] for each in inputs)).graph
    copies = dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True))
    with graph.inserting_before(node):
        result = graph.graph_copy(traced, copies)
    for old, new in copies.items():
        if old.op != "placeholder":
            new.meta = node.meta | {"val": old.meta.get("val")}
    if isinstance(result, Node):
        node.replace_all_uses_with(result)
    for user in [user for user in node.users if user.target is operator.getitem]:
        user.replace_all_uses_with(result[user.args[1]])  # type: ignore[index, arg-type]
        graph.erase_node(user)
    graph.erase_node(node)
