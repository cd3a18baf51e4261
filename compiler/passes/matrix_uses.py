"""Finds where a graph multiplies by, or looks up in, a matrix of weights, however its code spells that."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from qcompile.compiler.graph.nodes import TorchOp, arguments, as_op, aten, expand, is_op, operand, sizes
from qcompile.compiler.graph.skeleton import Skeleton
from qcompile.compiler.ops.matrices import ExpertMatmul
from qcompile.compiler.sources.parameters import Codes, Parameter, StackedCodes
from qcompile.errors import ModelError

_TRANSPOSES = (aten.t.default, aten.transpose.int, aten.permute.default, aten.numpy_T.default, aten.mT.default)
_VIEWS = (aten.slice.Tensor, aten.flatten.using_ints, *_TRANSPOSES)


@dataclass(frozen=True)
class MatrixProduct:
    """A node that multiplies by a matrix of weights, or looks up its rows."""

    node: Node
    operand: Node
    """The rows, or the tokens."""
    weight: Parameter
    """The matrix as `[outputs, inputs]`, or a stack of such."""
    argument: Node
    """The graph's argument that the weights come from."""
    bias: Node | None = None

    @property
    def is_lookup(self) -> bool:
        return bool(self.node.target == aten.embedding.default)


class _Factors(NamedTuple):
    """The operands of a product or a lookup, whose weight may or may not be stored."""

    operand: Node
    weight: Node
    bias: Node | None = None
    is_transposed: bool = False
    """Whether the op takes its weight as `[inputs, outputs]`."""


def find_products(skeleton: Skeleton) -> Iterator[MatrixProduct]:
    """Yield the products with stored matrices, in order. A convolution that cuts patches is first made into one."""
    for node in skeleton.graph.find_nodes(op="call_function", target=aten.conv2d.default):
        if skeleton.parameter(operand(node, "weight")) and cuts_patches(node):
            expand(node, _patch_product)
    for node in list(skeleton.graph.nodes):
        factors = _factors(node)
        rank = 3 if is_op(node, ExpertMatmul) else 2
        if factors is None or len(sizes(factors.weight) or ()) != rank:
            continue
        if stored := _stored_matrix(skeleton, factors.weight, factors.is_transposed):
            weight, argument = stored
            yield MatrixProduct(node=node, operand=factors.operand, weight=weight, argument=argument, bias=factors.bias)


def _factors(node: Node) -> _Factors | None:
    """Return the roles of a node's operands, if it is a product or a lookup."""
    if node.target == aten.linear.default:
        return _Factors(operand=operand(node, "input"), weight=operand(node, "weight"), bias=arguments(node)["bias"])
    if node.target == aten.addmm.default and not node.kwargs:
        return _Factors(
            operand=operand(node, "mat1"), weight=operand(node, "mat2"), bias=operand(node), is_transposed=True
        )
    if node.target == aten.matmul.default:
        return _Factors(operand=operand(node), weight=operand(node, "other"), is_transposed=True)
    if node.target == aten.mm.default:
        return _Factors(operand=operand(node), weight=operand(node, "mat2"), is_transposed=True)
    if node.target == aten.embedding.default:
        return _Factors(operand=operand(node, "indices"), weight=operand(node, "weight"))
    matmul = as_op(node, ExpertMatmul)
    if matmul:
        return _Factors(operand=matmul.lhs, weight=matmul.rhs)
    return None


def _stored_matrix(skeleton: Skeleton, node: Node, is_transposed: bool) -> tuple[Parameter, Node] | None:
    """Return the matrix that `node` is a view of, and the graph's argument that holds it.

    Two different matrices never get the same name.
    """
    if _swaps_last_two(node):
        return _stored_matrix(skeleton, operand(node), not is_transposed)
    views: list[Node] = []
    while node.target in _VIEWS and node.all_input_nodes == [operand(node)]:
        views.insert(0, node)
        node = operand(node)
    parameter = skeleton.parameter(node)
    if parameter is None:
        return None
    if parameter.imported:
        parameter = replace(parameter, imported=_viewed_codes(parameter, views, is_transposed))
    if not parameter.dtype.is_floating_point or parameter.is_constant:
        return None
    for view in views:
        # A convolution's weight keeps its name as a matrix.
        keeps_name = len(views) == 1 and _spelling(view) == ".flatten(1,-1)"
        parameter = parameter.derived("" if keeps_name else _spelling(view), _as_function(view))
    if is_transposed:
        transposed = parameter.derived("", lambda tensor: tensor.mT)
        parameter = replace(transposed, is_transposed=not parameter.is_transposed)
    return parameter, node


def _viewed_codes(parameter: Parameter, views: list[Node], is_transposed: bool) -> Codes | StackedCodes | None:
    """Return the codes that a view of an imported matrix has. Only a stack of experts can be cut, by its outputs."""
    codes = parameter.imported
    if not views and is_transposed == (isinstance(codes, StackedCodes) and codes.is_transposed):
        return codes
    if isinstance(codes, StackedCodes) and not (is_transposed or codes.is_transposed) and len(views) == 1:
        given = arguments(views[0])
        if views[0].target == aten.slice.Tensor and given["dim"] == 1:
            return codes.outputs(slice(given["start"], given["end"], given["step"]))
    raise ModelError(f"{parameter.name} is quantized, and not used as a plain linear layer. Use the original model")


def _spelling(view: Node) -> str:
    """Return a view as Python would write it, such as `[:,0:32:2]` or `.flatten(0,1)`."""
    target: TorchOp = view.target
    given = arguments(view)
    if target != aten.slice.Tensor:
        settings = ",".join(str(value) for name, value in given.items() if name != "self")
        return f".{target.overloadpacket.__name__}({settings})".replace(" ", "")
    skipped = ":," * (given["dim"] % view.meta["val"].ndim)
    step = "" if given["step"] == 1 else f":{given['step']}"
    return f"[{skipped}{given['start']}:{given['end']}{step}]"


def _as_function(view: Node) -> Callable[[Tensor], Tensor]:
    """Return a function that takes the same view of any tensor. It outlives the node."""
    target: TorchOp = view.target
    settings = {name: value for name, value in arguments(view).items() if name != "self"}
    return lambda tensor: target(tensor, **settings)


def _swaps_last_two(node: Node) -> bool:
    """Return whether a node transposes the last two axes and no others, by trying it on sizes that all differ."""
    if node.target not in _TRANSPOSES:
        return False
    probe = torch.empty(list(range(2, 2 + node.meta["val"].ndim)), device="meta")
    return _as_function(node)(probe).shape == probe.mT.shape


def cuts_patches(convolution: Node) -> bool:
    """Return whether a convolution's windows tile the image, as at the start of a vision transformer."""
    given = arguments(convolution)
    pixels = (sizes(given["input"]) or ())[2:]
    window = (sizes(given["weight"]) or ())[2:]
    if len(pixels) != 2 or window == (1, 1) or tuple(given["stride"]) != window:
        return False
    divides = (isinstance(side, int) and side % int(size) == 0 for side, size in zip(pixels, window, strict=True))
    return all(divides) and not any(given["padding"]) and set(given["dilation"]) <= {1} and given["groups"] == 1


def _patch_product(image: Tensor, weight: Tensor, bias: Tensor | None = None, *_: object) -> Tensor:
    """Spell a convolution whose windows tile the image as a linear layer on its patches."""
    columns = torch.unflatten(image, 3, (-1, weight.shape[3]))
    patches = torch.unflatten(columns, 2, (-1, weight.shape[2])).permute(0, 2, 4, 1, 3, 5)
    rows = patches.flatten(3).flatten(1, 2)  # `[batch, patches, channels * height * width]`
    product = torch.nn.functional.linear(rows, weight.flatten(1), bias)
    return torch.unflatten(product.transpose(1, 2), 2, patches.shape[1:3])
