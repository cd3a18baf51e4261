"""Turns a module's convolutions into linear layers, so that they run on the tuned matmul.

An image `[batch, channels, height, width]` is held as *rows*, `[batch, pixels, channels]`, from one convolution to the
next. Each window's rows are gathered side by side (im2col), and a batch norm that follows goes into the weights.
"""

import math
import operator
from dataclasses import replace

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Node

from qcompile.compiler.graph.nodes import arguments, aten, insert, is_pointwise, operand, shape, sizes
from qcompile.compiler.graph.skeleton import Skeleton
from qcompile.compiler.passes.fusion.cleanup import drop_identities, on_other_rows
from qcompile.compiler.passes.matrix_uses import cuts_patches
from qcompile.compiler.sources.parameters import Parameter

_BATCH_NORMS = (aten.batch_norm.default, aten._native_batch_norm_legit_no_training.default)
_FEWEST_OUTPUTS = 16
"""A narrower layer would not fill one panel of the matmul."""


def convolutions_as_matmuls(skeleton: Skeleton) -> None:
    """batch_norm(conv2d(image))  ->  as_image(linear(windows(as_rows(image))))

    It takes the convolutions in f32 with stored weights, one group and a static height and width.
    """
    drop_identities(skeleton.graph)
    rows_of: dict[Node, Node] = {}
    for node in list(skeleton.graph.nodes):
        operands = node.all_input_nodes
        if node.target == aten.conv2d.default and _is_plain(skeleton, node):
            replaced, rows = _as_linear(skeleton, node, rows_of)
        elif (
            operands and all(each in rows_of and shape(each) == shape(node) for each in operands) and is_pointwise(node)
        ):
            replaced, rows = node, on_other_rows(node, node, rows_of)
        else:
            continue
        columns = insert(node, aten.transpose.int, rows, 1, 2)
        image = insert(node, aten.unflatten.int, columns, 2, list(node.meta["val"].shape[2:]))
        replaced.replace_all_uses_with(image)
        rows_of[image] = rows
    skeleton.prune()


def _is_plain(skeleton: Skeleton, convolution: Node) -> bool:
    given = arguments(convolution)
    weight = skeleton.parameter(given["weight"])
    image = sizes(given["input"]) or ()
    if not weight or weight.is_constant or weight.dtype != torch.float32 or weight.shape[0] < _FEWEST_OUTPUTS:
        return False
    is_static = len(image) == 4 and all(isinstance(size, int) for size in image[1:])
    has_stored_bias = given["bias"] is None or skeleton.parameter(given["bias"]) is not None
    return is_static and has_stored_bias and given["groups"] == 1 and not cuts_patches(convolution)


def _as_linear(skeleton: Skeleton, convolution: Node, rows_of: dict[Node, Node]) -> tuple[Node, Node]:
    """Insert the linear layer. Return the node that it stands for, which may be a batch norm's, and its rows."""
    image = operand(convolution, "input")
    if image not in rows_of:
        columns = insert(convolution, aten.flatten.using_ints, image, 2)
        rows_of[image] = insert(convolution, aten.transpose.int, columns, 1, 2)
    rows = _windows(skeleton, convolution, rows_of[image])
    replaced, matrix, bias = _folded(skeleton, convolution)
    beside = operand(convolution, "weight")
    skeleton.convolutions[matrix.name] = image.meta["val"].shape[1]
    stored_bias = skeleton.store(bias, beside) if bias else None
    return replaced, insert(convolution, aten.linear.default, rows, skeleton.store(matrix, beside), stored_bias)


def _windows(skeleton: Skeleton, convolution: Node, rows: Node) -> Node:
    """Insert what gathers the rows of each window into one."""
    given = arguments(convolution)
    _, channels, height, width = given["input"].meta["val"].shape
    window = given["weight"].meta["val"].shape[2:]
    numbers = torch.arange(1, height * width + 1, dtype=torch.float64).view(1, 1, height, width)
    settings = {name: tuple(given[name] * 2)[:2] for name in ("dilation", "padding", "stride")}
    chosen = torch.nn.functional.unfold(numbers, window, **settings)[0].T.flatten().int() - 1
    if torch.equal(chosen, torch.arange(height * width).int()) and window.numel() == 1:
        return rows
    if (chosen < 0).any():  # Padding reads a row of zeros after the last.
        with enable_python_dispatcher():  # Without it, a dynamic batch would get the example's size.
            rows = insert(convolution, aten.constant_pad_nd.default, rows, [0, 0, 0, 1])
        chosen = chosen.where(chosen >= 0, height * width)
    indices = skeleton.store(Parameter.of(f"{convolution.name}.windows", chosen, is_constant=True), given["weight"])
    gathered = insert(convolution, aten.index_select.default, rows, 1, indices)
    return insert(
        convolution, aten.reshape.default, gathered, [-1, len(chosen) // window.numel(), window.numel() * channels]
    )


def _folded(skeleton: Skeleton, convolution: Node) -> tuple[Node, Parameter, Parameter | None]:
    """Return the last node that a matrix and a bias can stand for, and those two."""

    def values(node: Node | None, default: float) -> Tensor:
        parameter = skeleton.parameter(node)
        return parameter.values() if parameter else torch.full(convolution.meta["val"].shape[1:2], default)

    given = arguments(convolution)
    weight = skeleton.parameter(given["weight"])
    assert weight
    replaced = convolution
    factors = values(None, 1.0)
    bias = values(given["bias"], 0.0)
    if found := _batch_norm_after(skeleton, convolution):
        norm, replaced = found
        of_norm = arguments(norm)
        factors = values(of_norm["weight"], 1.0) * (values(of_norm["running_var"], 1.0) + of_norm["eps"]).rsqrt()
        bias = (bias - values(of_norm["running_mean"], 0.0)) * factors + values(of_norm["bias"], 0.0)

    def read_matrix() -> Tensor:
        return weight.read().permute(0, 2, 3, 1).flatten(1) * factors[:, None]

    name = f"{weight.name}:{convolution.name}"  # One weight may serve twice, before different norms.
    matrix = replace(weight, name=name, shape=(len(factors), math.prod(weight.shape[1:])), source=read_matrix)
    has_bias = found or given["bias"] is not None
    return replaced, matrix, Parameter.of(f"{name}.bias", bias) if has_bias else None


def _batch_norm_after(skeleton: Skeleton, convolution: Node) -> tuple[Node, Node] | None:
    """Return the batch norm in eval mode that alone reads the convolution, and the node with its result."""
    if len(convolution.users) != 1:
        return None
    (norm,) = convolution.users
    if norm.target not in _BATCH_NORMS or arguments(norm).get("training"):
        return None
    if not all(skeleton.parameter(node) for node in norm.all_input_nodes[1:]):
        return None
    if norm.target == aten.batch_norm.default:
        return norm, norm
    results = [user for user in norm.users if user.target is operator.getitem and user.users]
    return (norm, results[0]) if len(results) == 1 and results[0].args[1:] == (0,) else None
