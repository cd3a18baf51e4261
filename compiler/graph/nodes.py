"""FX nodes: their arguments by name, what is known of their values, and their replacement."""

import operator
import re
from collections.abc import Callable
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_aggregate

from qcompile.compiler.ops.in_torch import definition_of, torch_arguments, torch_op
from qcompile.compiler.ops.op import AnyOp, OpType

TorchOp: TypeAlias = Any
"""An FX node's target, such as `aten.add.Tensor`. torch makes these at run time, so they have no static types."""
NodeArgument: TypeAlias = Any
"""An argument of an FX node: a node, a constant, or a list of those. The op's schema says which."""
Sizes = tuple[int | str, ...]
"""A shape, with dynamic sizes by name."""

aten: TorchOp = torch.ops.aten

# The keys that this compiler adds to a node's `meta`.
STORED_NAME = "stored_name"
"""An argument's name in the weights file."""
UPDATED_BY = "updated_by"
"""The number of the result that takes an argument's place in memory."""
MODULE_PATH = "module_path"
"""The module of the model that a node comes from."""

_UNTAGGED_POINTWISE = (aten.gelu.default, aten.silu.default)
"""Ops that `is_pointwise` accepts whether or not torch tags them so."""


def arguments(node: Node) -> dict[str, NodeArgument]:
    """Return all of a node's arguments by their names in its op's schema, with defaults for those that it omits."""
    target: TorchOp = node.target
    schema = target._schema.arguments
    defaults = {declared.name: declared.default_value for declared in schema}
    positional = dict(zip(defaults, node.args, strict=False))
    return defaults | positional | dict(node.kwargs)


def argument(node: Node, name: str) -> NodeArgument:
    """Return one argument by its name in the op's schema, however it was given. ATen calls most first ones "self"."""
    return arguments(node)[name]


def operand(node: Node, name: str = "self") -> Node:
    """Return an argument that is always a tensor."""
    tensor: Node = argument(node, name)
    return tensor


def is_op(node: object, *definitions: type[AnyOp]) -> bool:
    """Return whether a node calls one of these custom ops. A base class such as `Matmul` stands for all its ops."""
    definition = definition_of(node.target) if isinstance(node, Node) else None
    return definition is not None and issubclass(definition, definitions)


def as_op(node: object, definition: type[OpType]) -> OpType | None:
    """Return a node's arguments as the fields of a custom op, or None if it does not call that op."""
    if not isinstance(node, Node):
        return None
    called = definition_of(node.target)
    if called is None or not issubclass(called, definition):
        return None
    return called(*node.args, **node.kwargs)


def find_ops(graph: Graph, definition: type[OpType]) -> dict[Node, OpType]:
    """Return the nodes that call a custom op, in the graph's order, each with its arguments as they are now."""
    ops = {node: as_op(node, definition) for node in graph.nodes}
    return {node: op for node, op in ops.items() if op is not None}


def set_argument(node: Node, name: str, value: NodeArgument) -> None:
    """Change an argument that the node was given."""
    if name in node.kwargs:
        node.update_kwarg(name, value)
    else:
        node.update_arg(list(arguments(node)).index(name), value)


def tensor_of(node: object) -> torch.Tensor | None:
    """Return a tensor without data that has the node's shape and dtype, or None if the node gives no tensor."""
    value = node.meta.get("val") if isinstance(node, Node) else None
    return value if isinstance(value, torch.Tensor) else None


def sizes(node: object) -> Sizes | None:
    """Return the shape of a node's tensor, or None if it gives no tensor."""
    tensor = tensor_of(node)
    if tensor is None:
        return None
    return tuple(int(size) if str(size).isdigit() else str(size) for size in tensor.shape)


def shape(node: object) -> Sizes | None:
    """Return the shape of a node's tensor if that is in f32, as the custom ops need, and otherwise None."""
    tensor = tensor_of(node)
    return sizes(node) if tensor is not None and tensor.dtype == torch.float32 else None


def is_pointwise(node: Node) -> bool:
    """Return whether each element of the result follows from the same element of the operands alone."""
    if node.target in _UNTAGGED_POINTWISE:
        return True
    tags = getattr(node.target, "tags", ())
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags


def stored_name(node: NodeArgument) -> str:
    """Return the name in the weights file of a tensor of the model."""
    return str(node.meta[STORED_NAME])


def source_line(node: Node) -> tuple[str, int] | None:
    """Return the file and line of the innermost call that made a node, outside torch's own code."""
    frames = re.findall(r'File "(.+?)", line (\d+)', node.meta.get("stack_trace") or "")
    outside = [(file, int(line)) for file, line in frames if not file.startswith((*torch.__path__, "<"))]
    return outside[-1] if outside else None


def origin(node: Node) -> str:
    """Describe a node for a message, as in "aten.sort.default in encoder.pool (net.py:12)"."""
    text = str(node.target)
    if module := node.meta.get(MODULE_PATH):
        text += f" in {module}"
    if place := source_line(node):
        file, line = place
        text += f" ({file}:{line})"
    return text


def map_inputs(node: Node, change: Callable[[Node], object]) -> tuple[list[NodeArgument], dict[str, NodeArgument]]:
    """Return a node's positional and keyword arguments, with `change` applied to each node among them."""
    positional, keywords = map_arg((node.args, node.kwargs), change)  # type: ignore[arg-type]
    return list(positional), dict(keywords)


_results: WeakKeyDictionary[Graph, dict[tuple[TorchOp, str], object]] = WeakKeyDictionary()
"""The result, without data, of each call that has been inserted into a graph."""


def insert(before: Node, target: TorchOp, *positional: NodeArgument, **keywords: NodeArgument) -> Node:
    """Add a call ahead of `before`, with that node's module and source line."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, positional, keywords)
    values, keyword_values = map_inputs(node, lambda source: source.meta["val"])
    # Each block repeats the same calls, and torch takes milliseconds to work out a symbolic shape.
    results = _results.setdefault(before.graph, {})
    call = (target, repr(map_aggregate((values, keyword_values), _form)))
    if call not in results:
        results[call] = target(*values, **keyword_values)
    node.meta = before.meta | {"val": results[call]}
    return node


def _form(value: NodeArgument) -> NodeArgument:
    """Return all of an argument on which a result's shape and dtype can depend."""
    return (value.shape, value.stride(), value.dtype) if isinstance(value, torch.Tensor) else value


def insert_op(before: Node, op: AnyOp) -> Node:
    """Add a custom op ahead of `before`."""
    return insert(before, torch_op(type(op)), *torch_arguments(op))


def replace_with_op(node: Node, op: AnyOp) -> None:
    """Have a node's users take a custom op's result instead."""
    node.replace_all_uses_with(insert_op(node, op))


@torch.no_grad()
def expand(node: Node, function: Callable[..., object]) -> None:
    """Replace a node with the ops that `function` calls on the same arguments."""
    graph = node.graph
    inputs = node.all_input_nodes

    def call(*values: object) -> object:
        value_of = dict(zip(inputs, values, strict=True))
        positional, keywords = map_inputs(node, lambda source: value_of[source])
        return function(*positional, **keywords)

    examples = [source.meta["val"] for source in inputs]
    traced = make_fx(call, tracing_mode="symbolic", pre_dispatch=True)(*examples).graph
    copies = dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True))
    with graph.inserting_before(node):
        result: NodeArgument = graph.graph_copy(traced, copies)
    for original, copy in copies.items():
        if original.op != "placeholder":
            copy.meta = node.meta | {"val": original.meta.get("val")}
    if isinstance(result, Node):
        node.replace_all_uses_with(result)
    items = [user for user in node.users if user.target is operator.getitem]  # An op with several results has these.
    for item in items:
        item.replace_all_uses_with(result[_item_number(item)])
        graph.erase_node(item)
    graph.erase_node(node)


def _item_number(getitem: Node) -> NodeArgument:
    """Return which of an op's results a `getitem` node picks."""
    _, number = getitem.args  # Python's operators have no schema.
    return number
