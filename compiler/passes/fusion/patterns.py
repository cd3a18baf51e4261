"""Each function replaces one structure of ATen ops with a custom op."""

from typing import Any

from torch.fx import Graph, Node

from qcompile.compiler.graph.nodes import Name, argument, aten, insert, match, matches, replace, shape
from qcompile.compiler.ops import definitions as ops

_X = Name("x")
_TO_THE_END = 2**63 - 1


def fuse_rms_norm(graph: Graph) -> None:
    """weight * (x * rsqrt(mean(x ** 2) + epsilon))  ->  rms_norm(x, weight, epsilon)"""
    variance = (aten.mean.dim, (aten.pow.Tensor_Scalar, _X, 2), [-1], True)
    normalized = (aten.mul.Tensor, _X, (aten.rsqrt.default, (aten.add.Tensor, variance, Name("epsilon"))))
    for node, found in matches(graph, (aten.mul.Tensor, Name("weight"), normalized)):
        rows = shape(found["x"])
        if rows and len(rows) > 1 and shape(found["weight"]) == rows[-1:] and isinstance(found["epsilon"], float):
            replace(node, ops.rms_norm, found["x"], found["weight"], found["epsilon"])


def fuse_layer_norm(graph: Graph) -> None:
    """torch's layer_norm and rms_norm over the last dimension  ->  ours, which always have their weights"""
    for node in list(graph.nodes):
        if node.target not in (aten.layer_norm.default, aten.rms_norm.default):
            continue
        rows, dimensions, weight, epsilon = (
            argument(node, name) for name in ("input", "normalized_shape", "weight", "eps")
        )
        if len(shape(rows) or ()) < 2 or len(dimensions) != 1 or not isinstance(dimensions[0], int):
            continue
        weight = weight or insert(node, aten.new_ones.default, rows, dimensions)
        if node.target == aten.rms_norm.default:
            replace(node, ops.rms_norm, rows, weight, 2.0**-23 if epsilon is None else float(epsilon))
        else:
            bias = argument(node, "bias") or insert(node, aten.new_zeros.default, rows, dimensions)
            replace(node, ops.layer_norm, rows, weight, bias, float(epsilon))


def fuse_rotary(graph: Graph) -> None:
    """x * cos + cat(-second_half(x), first_half(x)) * sin, on the way to attention  ->  rotary(rows, cos, sin)

    x is each head, or its first channels if the others are then put back.
    """
    heads_last = (aten.transpose.int, Name("result"), 1, 2)
    flattenings = (aten.flatten.using_ints, heads_last, 2), (aten.reshape.default, heads_last, Name("sizes"))
    for node, found in (each for pattern in flattenings for each in matches(graph, pattern)):
        joined = match((aten.cat.default, Name("parts"), -1), found["result"])
        turned, *kept = joined["parts"] if joined else [found["result"]]
        if not (rotation := _rotation(turned)):
            continue
        heads, cos, sin = rotation
        if kept:
            start = match((aten.slice.Tensor, _X, 3, 0, Name("width")), heads)
            if not start or [match((aten.slice.Tensor, _X, 3, Name("width"), _TO_THE_END), each) for each in kept] != [
                start
            ]:
                continue
            heads = start["x"]
        rows = insert(node, aten.flatten.using_ints, insert(node, aten.transpose.int, heads, 1, 2), 2)
        if shape(rows) == shape(node):
            replace(node, ops.rotary, rows, cos, sin, heads.meta["val"].shape[3])


def _rotation(node: Node) -> tuple[Any, Node, Node] | None:
    """x, cos and sin"""
    first = (aten.slice.Tensor, _X, 3, 0, Name("half"))
    second = (aten.slice.Tensor, _X, 3, Name("half"), _TO_THE_END)
    cos, sin = ((aten.unsqueeze.default, Name(name), 1) for name in ("cos", "sin"))
    turned = (aten.cat.default, Name("halves"), -1)
    found = match((aten.add.Tensor, (aten.mul.Tensor, _X, cos), (aten.mul.Tensor, turned, sin)), node)
    heads = found and shape(found["x"])
    if not found or not heads or len(heads) != 4 or len(found["halves"]) != 2 or not isinstance(heads[3], int):
        return None
    halves = match((aten.neg.default, second), found["halves"][0]), match(first, found["halves"][1])
    is_rotation = halves[0] == halves[1] == {"x": found["x"], "half": heads[3] / 2}
    fits = shape(found["cos"]) == shape(found["sin"]) == (heads[0], *heads[2:])
    return (found["x"], found["cos"], found["sin"]) if is_rotation and fits else None


def fuse_residual_add(graph: Graph) -> None:
    """residual + linear(x)  ->  residual_add(linear(x), residual)"""
    for node, _ in matches(graph, (aten.add.Tensor, Name("left"), Name("right"))):
        if not shape(node) or any(shape(term) != shape(node) for term in node.args):
            continue
        linear = [term for term in node.all_input_nodes if term.target in (*ops.MATMULS, ops.bias_add)]
        if linear:
            residual = node.args[0] if node.args[1] is linear[-1] else node.args[1]
            replace(node, ops.residual_add, linear[-1], residual)
