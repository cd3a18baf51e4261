"""Rewrites that remove work, and that bring ops next to each other so that the patterns can see them."""

from torch.fx import Graph, Node

from qcompile.compiler.graph.nodes import (
    NodeArgument,
    Sizes,
    argument,
    as_op,
    aten,
    insert,
    is_op,
    is_pointwise,
    map_inputs,
    operand,
    shape,
    sizes,
    stored_name,
    tensor_of,
)
from qcompile.compiler.graph.patterns import Name, match
from qcompile.compiler.ops.in_torch import definition_of
from qcompile.compiler.ops.matrices import Matmul
from qcompile.compiler.ops.rows import PermuteColumns, RoundToFp8

_RESHAPES = (
    aten.reshape.default,
    aten.flatten.using_ints,
    aten.unflatten.int,
    aten.unsqueeze.default,
    aten.squeeze.dim,
)
CASTS = (aten.to.dtype, aten.to.dtype_layout, aten.to.device, aten._to_copy.default, aten.type_as.default)
_COPIES = (
    aten.contiguous.default,
    aten.clone.default,
    aten.alias.default,
    aten.detach.default,
    aten.lift_fresh_copy.default,
    aten.expand.default,
    aten.slice.Tensor,
    *CASTS,
    *_RESHAPES,
)
"""The ops that change nothing if their result has the shape and dtype of their operand."""


def drop_identities(graph: Graph) -> None:
    """x.to(x.dtype), x.contiguous(), x[:, 0:], dropout(x), x * 1, cat([x, nothing])  ->  x"""
    for node in list(graph.nodes):
        if node.target == aten._assert_tensor_metadata.default:
            graph.erase_node(node)
            continue
        if node.target in (aten.view.default, aten._unsafe_view.default):  # A view could need a copy that is dropped.
            node.target = aten.reshape.default
        source = _copied_tensor(node)
        if source is not None and _same_type(node, source):
            node.replace_all_uses_with(source)
            graph.erase_node(node)


def _copied_tensor(node: Node) -> Node | None:
    """Return the tensor that a node leaves unchanged, provided that the result has its shape and dtype."""
    if node.target in _COPIES:
        return operand(node)
    if node.target == aten.cat.default:
        parts: list[Node] = [part for part in argument(node, "tensors") if 0 not in (sizes(part) or ())]
        return parts[0] if len(parts) == 1 else None
    if node.target == aten.dropout.default:
        is_active = argument(node, "p") and argument(node, "train")
        return None if is_active else operand(node, "input")
    if node.target in (aten.mul.Tensor, aten.div.Tensor) and argument(node, "other") == 1 and not node.kwargs:
        return operand(node)
    return None


def _same_type(first: Node, second: object) -> bool:
    """Return whether both give tensors of one shape and dtype."""
    one = tensor_of(first)
    other = tensor_of(second)
    return one is not None and other is not None and one.dtype == other.dtype and sizes(first) == sizes(second)


def row_operands(node: Node) -> list[Node]:
    """Return the operands that are rows, if each of the result's rows follows from theirs alone. Otherwise none."""
    if definition := definition_of(node.target):
        return [operand(node, name) for name in definition.row_operands]
    leading = (shape(node) or ())[:-1]
    if not leading or not is_pointwise(node):
        return []
    rows = [source for source in node.all_input_nodes if len(sizes(source) or ()) > 1]
    return rows if all((shape(source) or ())[:-1] == leading for source in rows) else []


def on_other_rows(node: Node, before: Node, rows: dict[Node, Node]) -> Node:
    """Add a copy of `node` whose operands are replaced as `rows` says."""
    positional, keywords = map_inputs(node, lambda source: rows.get(source, source))
    copy = insert(before, node.target, *positional, **keywords)
    copy.meta = node.meta | {"val": copy.meta["val"]}
    return copy


def sink_layouts(graph: Graph) -> None:
    """linear(x.view(-1, width))  ->  linear(x).view(-1, outputs), and norm(x.transpose(1, 2)) likewise

    A layout that keeps the rows whole moves down until it meets its inverse.
    """
    for node in list(graph.nodes):
        _cancel(node)
        layouts = row_operands(node)
        if not layouts or not node.users or not all(map(_keeps_rows, layouts)):
            continue
        sources = {layout: operand(layout) for layout in layouts}
        kinds = {(_swapped_axes(layout), _leading_sizes(source)) for layout, source in sources.items()}
        if len(kinds) > 1:  # All operands must be laid out alike.
            continue
        layout = layouts[0]
        if is_op(node, Matmul) and len(_leading_sizes(sources[layout])) > 2:  # A matmul takes at most three axes.
            continue
        moved = on_other_rows(node, node, sources)
        if layout.target == aten.reshape.default:
            new_shape = [*argument(layout, "shape")[:-1], moved.meta["val"].shape[-1]]
            sunk = insert(node, aten.reshape.default, moved, new_shape)
        else:
            sunk = insert(node, aten.transpose.int, moved, *_swapped_axes(layout))
        node.replace_all_uses_with(sunk)


def _leading_sizes(node: Node) -> Sizes:
    return (sizes(node) or ())[:-1]


def _swapped_axes(layout: Node) -> tuple[NodeArgument, ...]:
    """Return the two axes of a transpose, or none for a reshape."""
    return (argument(layout, "dim0"), argument(layout, "dim1")) if layout.target == aten.transpose.int else ()


def _keeps_rows(node: Node) -> bool:
    """Return whether a node is a reshape or a transpose that leaves the last axis alone."""
    if node.target not in (aten.reshape.default, aten.transpose.int):
        return False
    source = shape(operand(node)) or ()
    result = shape(node) or ()
    if len(source) < 2 or not isinstance(source[-1], int) or source[-1:] != result[-1:]:
        return False
    return all(axis % len(source) < len(source) - 1 for axis in _swapped_axes(node))


def cancel_reshapes(graph: Graph) -> None:
    """x.view(heads).transpose(1, 2).transpose(1, 2).flatten(2)  ->  x"""
    for node in list(graph.nodes):
        _cancel(node)


def _cancel(node: Node) -> None:
    """Bypass a transpose or a chain of reshapes that ends in the layout from which it started."""
    axes = (Name("first"), Name("second"))
    if bound := match((aten.transpose.int, (aten.transpose.int, Name("x"), *axes), *axes), node):
        node.replace_all_uses_with(bound["x"])
    source = node
    while source.target in _RESHAPES:
        source = operand(source)
        if _same_type(node, source):
            node.replace_all_uses_with(source)
            break


def share_prepared_inputs(graph: Graph) -> None:
    """q(permute(x)), k(permute(x))  ->  y = permute(x); q(y), k(y), and the same for round_to_fp8

    Equal orders are stored as one tensor. A scale follows from the rows alone, so it is equal for equal rows.
    """
    earliest: dict[tuple[Node, str | None], Node] = {}
    for node in graph.nodes:
        if permutation := as_op(node, PermuteColumns):
            first = earliest.setdefault((permutation.rows, stored_name(permutation.order)), node)
        elif rounding := as_op(node, RoundToFp8):
            first = earliest.setdefault((rounding.rows, None), node)
        else:
            continue
        if first is not node:
            node.replace_all_uses_with(first)
