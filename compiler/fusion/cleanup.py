"""Rewrites that remove work, and that bring ops next to each other so that the patterns can see them."""

from typing import Any

from torch.fx import Graph, Node

from qcompile.compiler import ops
from qcompile.compiler.fusion.matching import Name, aten, insert, matches, shape, stored_name

_COPIES = (aten.to.dtype, aten.to.dtype_layout, aten.to.device, aten.contiguous.default, aten.alias.default)
_RESHAPES = (aten.view.default, aten.reshape.default, aten.flatten.using_ints, aten.unflatten.int)
# How many leading operands of each op are rows, where a result's row depends on no other row.
_ROW_WISE = {
    **dict.fromkeys(ops.MATMULS, 1),
    ops.permute_columns: 1,
    ops.round_to_fp8: 1,
    ops.bias_add: 1,
    ops.rms_norm: 1,
    ops.residual_add: 2,
    ops.gated_activation: 2,
}


def drop_identities(graph: Graph) -> None:
    """x.to(x.dtype), x.contiguous(), x[:, 0:]  ->  x"""
    for node in list(graph.nodes):
        if node.target == aten._assert_tensor_metadata.default:
            graph.erase_node(node)
        elif node.target in (*_COPIES, aten.slice.Tensor) and shape(node) and shape(node) == shape(node.args[0]):
            node.replace_all_uses_with(node.args[0])


def cancel_reshapes(graph: Graph) -> None:
    """x.view(heads).transpose(1, 2).transpose(1, 2).flatten(2)  ->  x"""
    axes = Name("first"), Name("second")
    for node, found in matches(graph, (aten.transpose.int, (aten.transpose.int, Name("x"), *axes), *axes)):
        node.replace_all_uses_with(found["x"])
    for node in graph.nodes:
        source = node
        while source.target in _RESHAPES:
            source = source.args[0]
            if shape(node) and shape(source) == shape(node):
                node.replace_all_uses_with(source)
                break


def share_prepared_inputs(graph: Graph) -> None:
    """q(permute(x)), k(permute(x))  ->  y = permute(x); q(y), k(y), and the same for round_to_fp8

    Equal orders are stored as one tensor. A scale follows from the rows alone, so it is equal for equal rows.
    """
    first: dict[tuple[object, ...], Node] = {}
    for node in graph.nodes:
        if node.target in (ops.permute_columns, ops.round_to_fp8):
            order = stored_name(node.args[1]) if node.target == ops.permute_columns else None
            if (twin := first.setdefault((node.target, node.args[0], order), node)) is not node:
                node.replace_all_uses_with(twin)


def hoist_row_selection(graph: Graph) -> None:
    """select_rows(head(mlp(x)))  ->  head(mlp(select_rows(x)))

    After the last attention, only the rows that need logits are computed at all.
    """
    for selection in graph.find_nodes(op="call_function", target=ops.select_rows):
        narrowed = {selection}
        for node in reversed(graph.nodes):
            if node.target in _ROW_WISE and narrowed.issuperset(node.users):
                narrowed.add(node)
        rows, chosen = selection.args
        selection.replace_all_uses_with(_narrow(rows, chosen, selection, narrowed, {}))


def _narrow(node: Any, chosen: Node, before: Node, narrowed: set[Node], done: dict[Node, Node]) -> Node:
    """A node that computes only the chosen rows of `node`."""
    if node not in done:
        if node in narrowed:
            count = _ROW_WISE[node.target]
            rows = [_narrow(operand, chosen, before, narrowed, done) for operand in node.args[:count]]
            done[node] = insert(before, node.target, *rows, *node.args[count:])
        else:
            done[node] = insert(before, ops.select_rows, node, chosen)
    return done[node]
