"""Rewrites that remove work, and that bring ops next to each other so that the patterns can see them."""

from typing import Any

from torch.fx import Graph, Node, map_arg

from qcompile.compiler.graph.nodes import Name, aten, insert, is_pointwise, match, shape, sizes, stored_name, tensor_of
from qcompile.compiler.ops import definitions as ops

_RESHAPES = (
    aten.reshape.default,
    aten.flatten.using_ints,
    aten.unflatten.int,
    aten.unsqueeze.default,
    aten.squeeze.dim,
)
_COPIES = (
    *(aten.to.dtype, aten.to.dtype_layout, aten.to.device, aten._to_copy.default, aten.type_as.default),
    *(aten.contiguous.default, aten.clone.default, aten.alias.default, aten.detach.default),
    *(aten.lift_fresh_copy.default, aten.expand.default, aten.slice.Tensor, *_RESHAPES),
)
# How many leading operands of each op are rows, where a result's row depends on no other row.
_ROW_WISE = {
    **dict.fromkeys((*ops.MATMULS, ops.permute_columns, ops.round_to_fp8, ops.bias_add, ops.activation), 1),
    **dict.fromkeys((ops.rms_norm, ops.layer_norm), 1),
    **dict.fromkeys((ops.residual_add, ops.gated_activation), 2),
}


def drop_identities(graph: Graph) -> None:
    """x.to(x.dtype), x.contiguous(), x[:, 0:], dropout(x), x * 1, cat([x, nothing])  ->  x"""
    for node in list(graph.nodes):
        if node.target == aten._assert_tensor_metadata.default:
            graph.erase_node(node)
            continue
        if node.target in (aten.view.default, aten._unsafe_view.default):  # These would need the copies.
            node.target = aten.reshape.default
        source = node.args[0] if node.args else None
        if node.target == aten.cat.default:
            parts = [part for part in node.args[0] if 0 not in (sizes(part) or ())]
            source = parts[0] if len(parts) == 1 else None
        elif node.target == aten.dropout.default:
            source = source if not node.args[1] or not node.args[2] else None
        elif node.target not in _COPIES and not (
            node.target in (aten.mul.Tensor, aten.div.Tensor) and node.args[1] == 1 and not node.kwargs
        ):
            continue
        if source is not None and _same_type(node, source):
            node.replace_all_uses_with(source)
            graph.erase_node(node)


def _same_type(first: Node, second: object) -> bool:
    one, other = tensor_of(first), tensor_of(second)
    return one is not None and other is not None and (one.dtype, sizes(first)) == (other.dtype, sizes(second))


def _row_operands(node: Node) -> list[Any]:
    """The operands that are rows, if each of the result's rows follows from theirs alone."""
    if node.target in _ROW_WISE:
        return list(node.args[: _ROW_WISE[node.target]])
    rows = [each for each in node.all_input_nodes if len(sizes(each) or ()) > 1]
    leading = (shape(node) or ())[:-1]
    return rows if is_pointwise(node) and leading and all((shape(each) or ())[:-1] == leading for each in rows) else []


def _on_other_rows(node: Node, before: Node, rows: dict[Node, Node]) -> Node:
    given: Any = map_arg((node.args, node.kwargs), lambda each: rows.get(each, each))
    twin = insert(before, node.target, *given[0], **given[1])
    twin.meta = node.meta | {"val": twin.meta["val"]}
    return twin


def sink_layouts(graph: Graph) -> None:
    """linear(x.view(-1, width))  ->  linear(x).view(-1, outputs), and norm(x.transpose(1, 2)) likewise

    A layout that keeps the rows whole moves down until it meets its inverse.
    """
    for node in list(graph.nodes):
        _cancel(node)
        rows = _row_operands(node)
        if not rows or not node.users or not all(map(_keeps_rows, rows)):
            continue
        layouts = {
            (each.target == aten.reshape.default or each.args[1:], (sizes(each.args[0]) or ())[:-1]) for each in rows
        }
        if len(layouts) > 1 or (node.target in ops.MATMULS and len(sizes(rows[0].args[0]) or ()) > 3):
            continue
        moved, layout = _on_other_rows(node, node, {each: each.args[0] for each in rows}), rows[0]
        is_reshape = layout.target == aten.reshape.default
        settings = [[*layout.args[1][:-1], moved.meta["val"].shape[-1]]] if is_reshape else layout.args[1:]
        node.replace_all_uses_with(insert(node, layout.target, moved, *settings))


def _keeps_rows(node: Any) -> bool:
    if node.target not in (aten.reshape.default, aten.transpose.int):
        return False
    source, result = shape(node.args[0]) or (), shape(node) or ()
    if len(source) < 2 or not isinstance(source[-1], int) or source[-1:] != result[-1:]:
        return False
    return node.target == aten.reshape.default or all(axis % len(source) < len(source) - 1 for axis in node.args[1:])


def cancel_reshapes(graph: Graph) -> None:
    """x.view(heads).transpose(1, 2).transpose(1, 2).flatten(2)  ->  x"""
    for node in list(graph.nodes):
        _cancel(node)


def _cancel(node: Any) -> None:
    axes, source = (Name("first"), Name("second")), node
    if found := match((aten.transpose.int, (aten.transpose.int, Name("x"), *axes), *axes), node):
        node.replace_all_uses_with(found["x"])
    while source.target in _RESHAPES:
        source = source.args[0]
        if _same_type(node, source):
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
        if selection not in graph.output_node().all_input_nodes:
            continue
        narrowed = {selection}
        for node in reversed(graph.nodes):
            if _row_operands(node) and narrowed.issuperset(node.users):
                narrowed.add(node)
        rows, chosen = selection.args
        selection.replace_all_uses_with(_narrow(rows, chosen, selection, narrowed, {}))


def _narrow(node: Any, chosen: Node, before: Node, narrowed: set[Node], done: dict[Node, Node]) -> Node:
    """A node that computes only the chosen rows of `node`."""
    if node not in done:
        if node in narrowed:
            rows = {each: _narrow(each, chosen, before, narrowed, done) for each in _row_operands(node)}
            done[node] = _on_other_rows(node, before, rows)
        else:
            done[node] = insert(before, ops.select_rows, node, chosen)
    return done[node]
