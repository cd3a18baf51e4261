"""Rewrites that bring the code around recurrent ops into the form of rows, so that nothing is copied for them.

Such code is written for convolutions, with its channels first, and cuts one matmul's result into many parts.
"""

import operator

import torch
from torch import Tensor
from torch.fx import Graph, Node

from qcompile.compiler.graph.nodes import (
    TorchOp,
    argument,
    arguments,
    aten,
    find_ops,
    insert,
    is_pointwise,
    map_inputs,
    operand,
    set_argument,
    sizes,
)
from qcompile.compiler.graph.skeleton import Skeleton
from qcompile.compiler.ops.recurrent import RecurrentOp
from qcompile.compiler.passes.fusion.cleanup import cancel_reshapes, drop_identities
from qcompile.compiler.sources.parameters import Parameter

_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default, aten.chunk.default, aten.tensor_split.indices)
_FOLDED = (
    aten.t.default,
    aten.squeeze.dim,
    aten.select.int,
    aten.neg.default,
    aten.exp.default,
    aten.repeat_interleave.self_int,
)
"""The ops that recurrent layers apply to their own weights."""


def prepare_recurrent_ops(skeleton: Skeleton) -> None:
    """Run all the rewrites below, if the graph has a recurrent op."""
    graph = skeleton.graph
    if not find_ops(graph, RecurrentOp):
        return
    for rewrite in (_splits_to_slices, drop_identities, _sink_transposes, cancel_reshapes, _read_columns_in_place):
        rewrite(graph)
        graph.eliminate_dead_code()
    _fold_weights(skeleton)


def _splits_to_slices(graph: Graph) -> None:
    """x.split([2, 3])[1]  ->  x[2:5]"""
    for node in graph.find_nodes(op="call_function", target=operator.getitem):
        split, index = node.args
        if not isinstance(split, Node) or split.target not in _SPLITS or not isinstance(index, int):
            continue
        axis = argument(split, "dim")
        lengths = [part.shape[axis] for part in split.meta["val"]]
        if sizes(node) == sizes(operand(split)):
            node.replace_all_uses_with(operand(split))
        elif all(isinstance(length, int) for length in lengths):
            start = sum(lengths[:index])
            part = insert(node, aten.slice.Tensor, operand(split), axis, start, start + lengths[index])
            node.replace_all_uses_with(part)


def _untransposed(node: Node) -> Node | None:
    """Return x, if the node is x with the last two of its three axes swapped."""
    if node.target != aten.transpose.int or len(sizes(node) or ()) != 3:
        return None
    return operand(node) if {argument(node, "dim0") % 3, argument(node, "dim1") % 3} == {1, 2} else None


def _sink_transposes(graph: Graph) -> None:
    """f(x.mT)  ->  f(x).mT for a slice or a pointwise f, matrix @ x.mT  ->  linear(x, matrix).mT, and x.mT.mT  ->  x"""
    for node in list(graph.nodes):
        sources = {source: _untransposed(source) for source in node.all_input_nodes}
        transposed = _untransposed(node)
        if transposed and (original := _untransposed(transposed)):
            node.replace_all_uses_with(original)
        elif any(sources.values()) and (rows := _on_rows(node, sources)):
            node.replace_all_uses_with(insert(node, aten.transpose.int, rows, 1, 2))


def _on_rows(node: Node, sources: dict[Node, Node | None]) -> Node | None:
    """Insert what computes a node's transpose from the `sources` of its transposed operands, if anything can."""
    if node.target == aten.slice.Tensor and argument(node, "dim") % 3 == 1:
        given = arguments(node)
        return insert(node, aten.slice.Tensor, sources[operand(node)], 2, given["start"], given["end"], given["step"])
    if node.target == aten.matmul.default and len(sizes(operand(node)) or ()) == 2:
        return insert(node, aten.linear.default, sources[operand(node, "other")], operand(node))
    if is_pointwise(node) and all(sources.values()):
        positional, keywords = map_inputs(node, sources.get)
        return insert(node, node.target, *positional, **keywords)
    return None


def _read_columns_in_place(graph: Graph) -> None:
    """scan(query=x[..., 64:128])  ->  scan(query=x, query_start=64)"""
    for node, op in find_ops(graph, RecurrentOp).items():
        for name in op.sliced_operands:
            while _takes_columns(part := operand(node, name)):
                set_argument(node, name, operand(part))
                set_argument(node, f"{name}_start", argument(node, f"{name}_start") + argument(part, "start"))


def _takes_columns(node: Node) -> bool:
    if node.target != aten.slice.Tensor:
        return False
    given = arguments(node)
    return given["dim"] % 3 == 2 and given["step"] == 1 and isinstance(given["start"], int) and given["start"] >= 0


def _fold_weights(skeleton: Skeleton) -> None:
    """Store -exp(A_log), a convolution's transposed taps and the like, which each step would otherwise compute."""
    for node in list(skeleton.graph.nodes):
        weight = skeleton.parameter(operand(node)) if node.target in _FOLDED else None
        if weight and weight.dtype == torch.float32 and not weight.imported and _is_foldable(node):
            node.replace_all_uses_with(skeleton.store(_folded(weight, node), operand(node)))
    skeleton.prune()


def _is_foldable(node: Node) -> bool:
    """Whether a node takes nothing but one weight, and is no view of a matrix that a matmul reads."""
    is_factor = any(user.target in (aten.matmul.default, aten.mm.default, aten.addmm.default) for user in node.users)
    return len(node.all_input_nodes) == 1 and not is_factor


def _folded(weight: Parameter, node: Node) -> Parameter:
    target: TorchOp = node.target
    _, *settings = node.args

    def change(tensor: Tensor) -> Tensor:
        result: Tensor = target(tensor.float(), *settings)
        return result

    spelling = f".{target.overloadpacket.__name__}({','.join(map(str, settings))})"
    return weight.derived(spelling, change)
