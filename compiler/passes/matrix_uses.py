"""Finds where a graph multiplies by, or looks up in, a matrix of weights, however its code spells that."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from qcompile.compiler.graph import nodes
from qcompile.compiler.graph.nodes import aten, expand, sizes
from qcompile.compiler.graph.skeleton import Skeleton
from qcompile.compiler.ops import definitions as ops
from qcompile.compiler.sources.parameters import Parameter
from qcompile.errors import ModelError

_TRANSPOSES = (aten.t.default, aten.transpose.int, aten.permute.default, aten.numpy_T.default, aten.mT.default)
_VIEWS = (aten.slice.Tensor, aten.flatten.using_ints, *_TRANSPOSES)


@dataclass(frozen=True)
class MatrixProduct:
    node: Node
    operand: Any
    weight: Parameter
    """As `[outputs, inputs]`, or a stack of such."""
    argument: Node
    """The graph's argument that the weights come from."""
    bias: Any = None

    @property
    def is_lookup(self) -> bool:
        return bool(self.node.target == aten.embedding.default)


def find_products(skeleton: Skeleton) -> Iterator[MatrixProduct]:
    for node in skeleton.graph.find_nodes(op="call_function", target=aten.conv2d.default):
        if skeleton.parameter(node.args[1]) and _cuts_patches(*node.args, **node.kwargs):
            expand(node, _patch_product)
    for node in list(skeleton.graph.nodes):
        target, arguments, bias, is_transposed = node.target, node.args, None, False
        if target == aten.linear.default:
            (operand, weight), bias = arguments[:2], nodes.argument(node, "bias")
        elif target == aten.addmm.default and not node.kwargs:
            (bias, operand, weight), is_transposed = arguments, True
        elif target in (aten.matmul.default, aten.mm.default):
            (operand, weight), is_transposed = arguments, True
        elif target == aten.embedding.default:
            weight, operand = arguments[:2]
        elif target == ops.expert_matmul:
            operand, weight = arguments[:2]
        else:
            continue
        is_matrix = len(sizes(weight) or ()) == (3 if target == ops.expert_matmul else 2)
        if is_matrix and (found := _weights(skeleton, weight, is_transposed)):
            yield MatrixProduct(node, operand, *found, bias)


def _weights(skeleton: Skeleton, node: Any, is_transposed: bool) -> tuple[Parameter, Node] | None:
    """Looks through the views of a stored tensor. Two different matrices never get the same name."""
    if _swaps_last_two(node):
        return _weights(skeleton, node.args[0], not is_transposed)
    views: list[Node] = []
    while node.target in _VIEWS and node.all_input_nodes == [node.args[0]]:
        views.insert(0, node)
        node = node.args[0]
    if not (parameter := skeleton.parameter(node)):
        return None
    if parameter.imported and (is_transposed or views):
        raise ModelError(f"{parameter.name} is quantized, and not used as a plain linear layer. Use the original model")
    if not parameter.dtype.is_floating_point or parameter.is_constant:
        return None
    for view in views:
        # A convolution's weight keeps its name as a matrix.
        keeps_name = len(views) == 1 and view.target == aten.flatten.using_ints and view.args[1:] == (1,)
        change = partial(_apply, view.target, view.args[1:], view.kwargs)
        parameter = parameter.derived("" if keeps_name else _spelling(view), change)
    if is_transposed:
        parameter = replace(parameter.derived("", lambda tensor: tensor.mT), is_transposed=not parameter.is_transposed)
    return parameter, node


def _spelling(view: Any) -> str:
    """A view as Python would write it, such as `[:,0:32:2]` or `.flatten(0,1)`."""
    if view.target != aten.slice.Tensor:
        arguments = [nodes.argument(view, each.name) for each in view.target._schema.arguments[1:]]
        return f".{view.target.overloadpacket.__name__}({','.join(map(str, arguments))})".replace(" ", "")
    axis, start, end, step = (nodes.argument(view, name) for name in ("dim", "start", "end", "step"))
    skipped = ":," * (axis % view.meta["val"].ndim)
    return f"[{skipped}{start}:{end}]" if step == 1 else f"[{skipped}{start}:{end}:{step}]"


def _apply(op: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], tensor: Tensor) -> Tensor:
    result: Tensor = op(tensor, *arguments, **keywords)
    return result


def _swaps_last_two(node: Any) -> bool:
    if node.target not in _TRANSPOSES:
        return False
    probe = torch.empty(list(range(2, 2 + node.meta["val"].ndim)), device="meta")
    return bool(node.target(probe, *node.args[1:]).shape == probe.mT.shape)


def _cuts_patches(
    image: Node,
    weight: Node,
    bias: Any = None,
    stride: Any = (1, 1),
    padding: Any = (),
    spacing: Any = (),
    groups: int = 1,
) -> bool:
    """A convolution whose windows tile the image, as at the start of a vision transformer."""
    pixels, window = (sizes(image) or ())[2:], (sizes(weight) or ())[2:]
    tiles = len(pixels) == 2 and all(
        isinstance(each, int) and each % int(size) == 0 for each, size in zip(pixels, window, strict=True)
    )
    return tiles and tuple(stride) == window != (1, 1) and not any(padding) and set(spacing) <= {1} and groups == 1


def _patch_product(image: Tensor, weight: Tensor, bias: Tensor | None = None, *_: Any) -> Tensor:
    columns = torch.unflatten(image, 3, (-1, weight.shape[3]))
    patches = torch.unflatten(columns, 2, (-1, weight.shape[2])).permute(0, 2, 4, 1, 3, 5)
    found = torch.nn.functional.linear(patches.flatten(3).flatten(1, 2), weight.flatten(1), bias)
    return torch.unflatten(found.transpose(1, 2), 2, patches.shape[1:3])
