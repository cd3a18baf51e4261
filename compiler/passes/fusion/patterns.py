"""Each function replaces one structure of ATen ops with a custom op."""

from typing import NamedTuple

from torch.fx import Graph, Node

from qcompile.compiler.graph.nodes import arguments, aten, insert, insert_op, is_op, operand, replace_with_op, shape
from qcompile.compiler.graph.patterns import Name, Pattern, match, matches
from qcompile.compiler.ops.experts import MixSlots
from qcompile.compiler.ops.matrices import Matmul
from qcompile.compiler.ops.rows import BiasAdd, LayerNorm, ResidualAdd, RmsNorm, Rotary, ScaledResidualAdd

_X = Name("x")
_TO_THE_END = 2**63 - 1
"""The end that torch.export gives a slice such as `x[4:]`."""
_LINEAR_OPS = (Matmul, BiasAdd, MixSlots)
"""The ops whose kernels can add a residual."""
_F32_EPSILON = 2.0**-23
"""The epsilon of torch's rms_norm when it is given none."""


def fuse_rms_norm(graph: Graph) -> None:
    """weight * (x * rsqrt(mean(x ** 2) + epsilon))  ->  rms_norm(x, weight, epsilon)

    A norm by groups has a reshape before its weight. With one group it is a plain one, and with more it gets ones.
    """
    variance = (aten.add.Tensor, (aten.mean.dim, (aten.pow.Tensor_Scalar, _X, 2), [-1], True), Name("epsilon"))
    for factor in ((aten.rsqrt.default, variance), (aten.pow.Tensor_Scalar, variance, -0.5)):
        normalized = (aten.mul.Tensor, _X, factor)
        for node, bound in matches(graph, (aten.mul.Tensor, Name("weight"), normalized)):
            rows = shape(bound["x"]) or ()
            if len(rows) > 1 and shape(bound["weight"]) == rows[-1:] and isinstance(bound["epsilon"], float):
                replace_with_op(node, RmsNorm(rows=bound["x"], weight=bound["weight"], epsilon=bound["epsilon"]))
        regrouped = (aten.reshape.default, normalized, Name("sizes"))
        for node, bound in matches(graph, (aten.mul.Tensor, Name("weight"), regrouped)):
            _fuse_norm_by_groups(node, groups=bound["x"], weight=bound["weight"], epsilon=bound["epsilon"])


def _fuse_norm_by_groups(node: Node, groups: Node, weight: Node, epsilon: object) -> None:
    rows = operand(groups) if groups.target == aten.reshape.default else None
    group_size = (shape(groups) or ())[-1:]
    if rows is None or not shape(node) or shape(rows) != shape(node) or not isinstance(epsilon, float):
        return
    if shape(weight) == group_size:
        replace_with_op(node, RmsNorm(rows=rows, weight=weight, epsilon=epsilon))
    elif isinstance(group_size[0], int) and (shape(groups) or ())[:-2] == (shape(rows) or ())[:-1]:
        ones = insert(node, aten.new_ones.default, groups, list(group_size))
        normalized = insert_op(node, RmsNorm(rows=groups, weight=ones, epsilon=epsilon))
        joined = insert(node, aten.flatten.using_ints, normalized, -2)
        node.replace_all_uses_with(insert(node, aten.mul.Tensor, joined, weight))


def fuse_layer_norm(graph: Graph) -> None:
    """torch's layer_norm and rms_norm over the last dimension  ->  ours, which always have their weights"""
    for node in list(graph.nodes):
        if node.target not in (aten.layer_norm.default, aten.rms_norm.default):
            continue
        given = arguments(node)
        rows = given["input"]
        dimensions = given["normalized_shape"]
        if len(shape(rows) or ()) < 2 or len(dimensions) != 1 or not isinstance(dimensions[0], int):
            continue
        epsilon = _F32_EPSILON if given["eps"] is None else float(given["eps"])
        weight = given["weight"] or insert(node, aten.new_ones.default, rows, dimensions)
        if node.target == aten.rms_norm.default:
            replace_with_op(node, RmsNorm(rows=rows, weight=weight, epsilon=epsilon))
        else:
            bias = given["bias"] or insert(node, aten.new_zeros.default, rows, dimensions)
            replace_with_op(node, LayerNorm(rows=rows, weight=weight, bias=bias, epsilon=epsilon))


class _Rotation(NamedTuple):
    """The operands of a rotary embedding."""

    heads: Node
    """The tensor that is rotated, as `[batch, heads, rows, channels]`."""
    cos: Node
    sin: Node


def fuse_rotary(graph: Graph) -> None:
    """x * cos + cat(-second_half(x), first_half(x)) * sin, on the way to attention  ->  rotary(rows, cos, sin)

    x is each head, or its first channels if the others are then put back.
    """
    heads_last = (aten.transpose.int, Name("heads"), 1, 2)
    flattenings = [(aten.flatten.using_ints, heads_last, 2), (aten.reshape.default, heads_last, Name("sizes"))]
    for flattening in flattenings:
        for node, bound in matches(graph, flattening):
            rotation = _rotation_of_heads(bound["heads"])
            if rotation is None:
                continue
            transposed = insert(node, aten.transpose.int, rotation.heads, 1, 2)
            rows = insert(node, aten.flatten.using_ints, transposed, 2)
            if shape(rows) == shape(node):
                head_size = rotation.heads.meta["val"].shape[3]
                replace_with_op(node, Rotary(rows=rows, cos=rotation.cos, sin=rotation.sin, head_size=head_size))


def _channels(start: Pattern, end: Pattern) -> Pattern:
    """Return the pattern of `x[:, :, :, start:end]`."""
    return aten.slice.Tensor, _X, 3, start, end


def _rotation_of_heads(node: Node) -> _Rotation | None:
    """Match a rotation of all of each head's channels, or of its first ones with the others joined on unchanged."""
    joined = match((aten.cat.default, Name("parts"), -1), node)
    rotated, *kept = joined["parts"] if joined else [node]
    rotation = _rotation(rotated)
    if rotation is None or not kept:
        return rotation
    first_channels = match(_channels(0, Name("width")), rotation.heads)
    other_channels = [match(_channels(Name("width"), _TO_THE_END), part) for part in kept]
    if not first_channels or other_channels != [first_channels]:
        return None
    return rotation._replace(heads=first_channels["x"])


def _rotation(node: Node) -> _Rotation | None:
    """Match x * cos + cat(-second_half(x), first_half(x)) * sin."""
    cosine_term = (aten.mul.Tensor, _X, (aten.unsqueeze.default, Name("cos"), 1))
    sine_term = (aten.mul.Tensor, (aten.cat.default, Name("halves"), -1), (aten.unsqueeze.default, Name("sin"), 1))
    bound = match((aten.add.Tensor, cosine_term, sine_term), node)
    if not bound:
        return None
    heads_shape = shape(bound["x"]) or ()
    if len(heads_shape) != 4 or len(bound["halves"]) != 2:
        return None
    batch, _heads, rows, channels = heads_shape
    if not isinstance(channels, int):
        return None
    negated, unchanged = bound["halves"]
    second_half = match((aten.neg.default, _channels(Name("half"), _TO_THE_END)), negated)
    first_half = match(_channels(0, Name("half")), unchanged)
    is_rotation = second_half == first_half == {"x": bound["x"], "half": channels / 2}
    angles_fit = shape(bound["cos"]) == shape(bound["sin"]) == (batch, rows, channels)
    if not is_rotation or not angles_fit:
        return None
    return _Rotation(heads=bound["x"], cos=bound["cos"], sin=bound["sin"])


def fuse_residual_add(graph: Graph) -> None:
    """residual + linear(x)  ->  residual_add(linear(x), residual), and likewise if a number multiplies linear(x)"""
    scaled = (aten.mul.Tensor, Name("linear"), Name("factor"))
    for node, bound in matches(graph, (aten.add.Tensor, Name("residual"), scaled)):
        linear, residual, factor = bound["linear"], bound["residual"], bound["factor"]
        has_one_shape = shape(node) and shape(node) == shape(linear) == shape(residual)
        if has_one_shape and is_op(linear, *_LINEAR_OPS) and isinstance(factor, float):
            replace_with_op(node, ScaledResidualAdd(rows=linear, residual=residual, factor=factor))
    graph.eliminate_dead_code()
    for node, bound in matches(graph, (aten.add.Tensor, Name("left"), Name("right"))):
        if not shape(node) or any(shape(term) != shape(node) for term in bound.values()):
            continue
        linear_terms = [term for term in node.all_input_nodes if is_op(term, *_LINEAR_OPS)]
        if linear_terms:
            linear = linear_terms[-1]
            residual = bound["left"] if bound["right"] is linear else bound["right"]
            replace_with_op(node, ResidualAdd(rows=linear, residual=residual))


FIRST_PATTERNS = (fuse_rms_norm, fuse_layer_norm)
"""The rewrites that run first, in order, while the graph is still spelt as in the model. A new pattern goes here."""
