"""Names the usual routers of a mixture of experts: the top k of some logits, with a softmax before or after."""

import operator
from typing import Literal

from torch.fx import Graph, Node

from qcompile.compiler.graph.nodes import argument, aten, find_ops, insert_op, operand, replace_with_op, shape
from qcompile.compiler.graph.patterns import Name, match
from qcompile.compiler.ops.experts import ChooseExperts, ExpertShares, SortSlots
from qcompile.compiler.passes.fusion.cleanup import CASTS

_VALUES = Name("values")


def fuse_router(graph: Graph) -> None:
    """topk(softmax(logits)), softmax(topk(logits))  ->  expert_shares(logits, choose_experts(logits))

    Dividing the top k of a softmax by their sum gives the softmax of the top k.
    """
    for sort in find_ops(graph, SortSlots).values():
        indices = operand(sort.choices) if sort.choices.target in CASTS else None
        bound = match((operator.getitem, Name("top"), 1), indices)
        if not bound or not _is_top_of_each_row(bound["top"]):
            continue
        top: Node = bound["top"]
        scores = operand(top)
        users = [user for values in top.users if values.args[1] == 0 for user in (values, *values.users)]
        if _is_softmax_of_each_row(scores):
            renormalized = [user for user in users if _divides_by_sum(user)]
            shares = renormalized or users[:1]
            _replace(top, operand(scores), sort.choices, shares, "chosen" if renormalized else "all")
        elif softmaxes := [user for user in users if _is_softmax_of_each_row(user)]:
            _replace(top, scores, sort.choices, softmaxes, "chosen")


def _replace(top: Node, logits: Node, choices: Node, shares: list[Node], among: Literal["chosen", "all"]) -> None:
    chosen = insert_op(top, ChooseExperts(logits, count=argument(top, "k")))
    choices.replace_all_uses_with(chosen)
    for node in shares:
        replace_with_op(node, ExpertShares(logits, chosen, among))


def _is_along_rows(node: Node) -> bool:
    """Return whether an op with a `dim` works on each row of a matrix of f32."""
    return len(shape(operand(node)) or ()) == 2 and argument(node, "dim") in (1, -1)


def _is_top_of_each_row(node: Node) -> bool:
    return node.target == aten.topk.default and _is_along_rows(node) and bool(argument(node, "largest"))


def _is_softmax_of_each_row(node: Node) -> bool:
    return node.target == aten.softmax.int and _is_along_rows(node) and shape(node) is not None


def _divides_by_sum(node: Node) -> bool:
    total = (aten.sum.dim_IntList, _VALUES, [-1], True)
    return match((aten.div.Tensor, _VALUES, total), node) is not None
