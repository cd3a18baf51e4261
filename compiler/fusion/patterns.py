"""Each function replaces one structure of ATen ops with a custom op."""

from torch.fx import Graph

from qcompile.compiler import ops
from qcompile.compiler.fusion.matching import Name, aten, match, matches, replace, shape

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


def fuse_gated_activation(graph: Graph) -> None:
    """silu(gate) * up  ->  gated_activation(gate, up, "silu"), and the same for GELU in its tanh form"""
    for node in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        if not shape(node) or any(shape(factor) != shape(node) for factor in node.args):
            continue
        for activated, up in (node.args, node.args[::-1]):
            is_gelu = activated.target == aten.gelu.default and activated.kwargs == {"approximate": "tanh"}
            if is_gelu or activated.target == aten.silu.default:
                replace(node, ops.gated_activation, activated.args[0], up, "gelu_tanh" if is_gelu else "silu")
                break


def fuse_rotary(graph: Graph) -> None:
    """x * cos + cat(-second_half(x), first_half(x)) * sin, on heads split from rows  ->  rotary(rows, cos, sin)"""
    first = (aten.slice.Tensor, _X, 3, 0, Name("half"))
    second = (aten.slice.Tensor, _X, 3, Name("half"), _TO_THE_END)
    cos, sin = ((aten.unsqueeze.default, Name(name), 1) for name in ("cos", "sin"))
    turned = (aten.cat.default, Name("halves"), -1)
    rotated = (aten.add.Tensor, (aten.mul.Tensor, _X, cos), (aten.mul.Tensor, turned, sin))
    split = (aten.transpose.int, (aten.view.default, Name("rows"), Name("heads")), 1, 2)

    for node, found in matches(graph, (aten.flatten.using_ints, (aten.transpose.int, rotated, 1, 2), 2)):
        source, heads = match(split, found["x"]), shape(found["x"])
        if not source or not heads or shape(source["rows"]) != shape(node) or len(found["halves"]) != 2:
            continue
        halves = match((aten.neg.default, second), found["halves"][0]), match(first, found["halves"][1])
        if halves[0] == halves[1] == {"x": found["x"], "half": int(heads[3]) / 2} and shape(found["cos"]) == shape(
            found["sin"]
        ) == (1, *heads[2:]):
            replace(node, ops.rotary, source["rows"], found["cos"], found["sin"])


def fuse_residual_add(graph: Graph) -> None:
    """residual + linear(x)  ->  residual_add(linear(x), residual)"""
    for node, _ in matches(graph, (aten.add.Tensor, Name("left"), Name("right"))):
        if not shape(node) or any(shape(term) != shape(node) for term in node.args):
            continue
        linear = [term for term in node.all_input_nodes if term.target in (*ops.MATMULS, ops.bias_add)]
        if linear:
            residual = node.args[0] if node.args[1] is linear[-1] else node.args[1]
            replace(node, ops.residual_add, linear[-1], residual)
