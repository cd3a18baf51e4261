"""Moves the choice of the rows that need logits up from the head, as far as the last layer that mixes rows."""

from torch.fx import Graph, Node

from qcompile.compiler.graph.nodes import as_op, find_ops, insert_op, is_op, operand, sizes
from qcompile.compiler.ops.experts import MixSlots
from qcompile.compiler.ops.rows import SelectRows
from qcompile.compiler.passes.fusion.cleanup import on_other_rows, row_operands


def hoist_row_selection(graph: Graph) -> None:
    """select_rows(head(mlp(x)))  ->  head(mlp(select_rows(x)))

    After the last attention, only the rows that need logits are computed at all.
    """
    for selection, op in find_ops(graph, SelectRows).items():
        if selection not in graph.output_node().all_input_nodes:
            continue
        narrowed: dict[Node, list[Node]] = {selection: []}
        for node in reversed(graph.nodes):
            if node not in narrowed and narrowed.keys() >= node.users.keys():
                narrowed |= _per_row_inputs(node)
        selection.replace_all_uses_with(_narrow(op.rows, op.chosen, before=selection, narrowed=narrowed, done={}))


def _per_row_inputs(node: Node) -> dict[Node, list[Node]]:
    """Return the nodes that can run on fewer rows along with this one, each with its inputs that then shrink."""
    if mix := as_op(node, MixSlots):
        gather = mix.rows
        while gather.all_input_nodes and not is_op(gather, SelectRows):
            gather = gather.all_input_nodes[0]
        return _between(operand(gather, "rows"), node) if is_op(gather, SelectRows) else {}
    rows = row_operands(node)
    return {node: rows} if rows else {}


def _between(source: Node, result: Node) -> dict[Node, list[Node]]:
    """Return the nodes of a router and its experts, or none if they have any other rows as input, or another output."""
    inside: dict[Node, list[Node]] = {}
    pending = [result]
    while pending:
        node = pending.pop()
        if node < source:
            return {}
        if node is not source and node not in inside:
            inside[node] = [each for each in node.all_input_nodes if not _has_fixed_shape(each)]
            pending += inside[node]
    is_closed = all(inside.keys() >= node.users.keys() for node in inside if node is not result)
    return inside if is_closed else {}


def _has_fixed_shape(node: Node) -> bool:
    shape = sizes(node)
    return shape is not None and all(isinstance(size, int) for size in shape)


def _narrow(node: Node, chosen: Node, before: Node, narrowed: dict[Node, list[Node]], done: dict[Node, Node]) -> Node:
    """Return a node that computes only the chosen rows of `node`. `done` has those that were made so far."""
    if node not in done:
        if node in narrowed:
            rows = {source: _narrow(source, chosen, before, narrowed, done) for source in narrowed[node]}
            done[node] = on_other_rows(node, before, rows)
        else:
            done[node] = insert_op(before, SelectRows(rows=node, chosen=chosen))
    return done[node]
