"""Spells out, in simpler ops, the ATen ops that torch-mlir or IREE would not take."""

import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions
from torch.fx import Graph, Node

from qcompile.compiler.graph.nodes import argument, aten, expand, insert, origin, replace, sizes
from qcompile.compiler.passes.fusion.attention import MASKED, additive
from qcompile.errors import CompileError, first_line

_MOST_RANKED = 1024
_DEEPEST = 8
_OPPOSITES = {operator.eq: operator.ne, operator.ne: operator.eq, operator.lt: operator.ge, operator.gt: operator.le}
_SYNONYMS: dict[Any, Callable[..., Any]] = {
    aten.__and__.Tensor: torch.bitwise_and,
    aten.__or__.Tensor: torch.bitwise_or,
    aten.__xor__.Tensor: torch.bitwise_xor,
    aten.multiply.Tensor: torch.mul,
    aten.divide.Tensor: torch.div,
    aten.subtract.Tensor: torch.sub,
    aten.concat.default: torch.cat,
    aten.concatenate.default: torch.cat,
}


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        shared = query.shape[-3] // key.shape[-3]
        key, value = (
            each.unsqueeze(-3).expand(*each.shape[:-2], shared, -1, -1).flatten(-4, -3) for each in (key, value)
        )
    scores = query.float() @ key.float().transpose(-1, -2) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.arange(key.shape[-2]) <= torch.arange(query.shape[-2])[:, None]
    weights = (scores if attn_mask is None else scores + additive(attn_mask)).softmax(-1)
    if attn_mask is not None:  # A row that may see nothing gives zeros.
        weights = weights * (additive(attn_mask) > MASKED).float()
    return (weights @ value.float()).to(query.dtype)


def _topk(scores: Tensor, count: int, dim: int = -1, largest: bool = True, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
    """By each score's rank. That is quadratic, and needs no sort."""
    scores = scores.transpose(dim, -1)
    numbers, own, others = torch.arange(scores.shape[-1]), scores.unsqueeze(-1), scores.unsqueeze(-2)
    is_ahead = (others > own if largest else others < own) | ((others == own) & (numbers < numbers[:, None]))
    is_chosen = is_ahead.float().sum(-1).unsqueeze(-2) == torch.arange(count)[:, None].float()
    values, indices = (torch.where(is_chosen, each, 0).sum(-1) for each in (others, numbers.float()))
    return values.transpose(dim, -1), indices.long().transpose(dim, -1)


def _fill_where(tensor: Tensor, masks: list[Tensor], value: Tensor | None = None, accumulate: bool = False) -> Tensor:
    if value is None or len(masks) > 1 or value.ndim > tensor.ndim - masks[0].ndim:
        raise ValueError("a mask picks a number of items that is known only at run time")
    mask = masks[0][(..., *[None] * (tensor.ndim - masks[0].ndim))]
    return torch.where(mask, tensor + value if accumulate else value, tensor)


def _split(tensor: Tensor, lengths: list[int], dim: int = 0) -> list[Tensor]:
    return [aten.slice.Tensor(tensor, dim, sum(lengths[:at]), sum(lengths[: at + 1])) for at in range(len(lengths))]


def _batch_norm(
    batch: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, _: float, epsilon: float
) -> tuple[Tensor]:
    """In eval mode. The op's other two results are only for training."""
    channels = [-1, *[1] * (batch.ndim - 2)]
    scale = (variance.float() + epsilon).rsqrt()
    if weight is not None:
        scale = scale * weight.float()
    result = (batch.float() - mean.float().reshape(channels)) * scale.reshape(channels)
    if bias is not None:
        result = result + bias.float().reshape(channels)
    return (result.to(batch.dtype),)


@cache
def _core() -> dict[Any, Callable[..., Any]]:
    return dict(core_aten_decompositions())


def _own_spelling(node: Any) -> Callable[..., Any] | None:
    if node.target == aten.scaled_dot_product_attention.default:
        return _attention
    if node.target == aten._native_batch_norm_legit_no_training.default:
        return _batch_norm
    if node.target in _SYNONYMS:
        return _SYNONYMS[node.target]
    if node.target in (aten.index_put.default, aten.index.Tensor):
        kinds = [each.meta["val"].dtype for each in node.args[1] if each]
        if torch.bool in kinds:  # torch-mlir would take a mask's values for indices.
            return _fill_where
    if node.target.overloadpacket in (aten.scatter, aten.scatter_add, aten.scatter_reduce) and node.args[1] < 0:
        # torch-mlir crashes on a negative dimension.
        return lambda tensor, dim, *others, **named: node.target(tensor, dim % tensor.ndim, *others, **named)
    if node.target == aten.topk.default:
        length = (sizes(node.args[0]) or ())[argument(node, "dim")]
        return _topk if isinstance(length, int) and length <= _MOST_RANKED else None
    if node.target in (aten.split.Tensor, aten.split_with_sizes.default, aten.chunk.default):
        dim = argument(node, "dim")
        return lambda tensor, *_, **__: _split(tensor, [part.shape[dim] for part in node.meta["val"]], dim)
    return None


def _is_random(node: Any) -> bool:
    if node.target == aten.scaled_dot_product_attention.default:
        return bool(argument(node, "dropout_p"))
    if any(each.name == "train" for each in node.target._schema.arguments) and not argument(node, "train"):
        return False
    return torch.Tag.nondeterministic_seeded in node.target.tags


def decompose(graph: Graph, is_known: Callable[[Node], bool]) -> None:
    """`is_known` says whether torch-mlir has a node's op."""
    for node in graph.find_nodes(op="call_function", target=torch.sym_not):  # In the checks of sizes.
        if (test := node.args[0]).target in _OPPOSITES:
            node.target, node.args = _OPPOSITES[test.target], test.args
    for node in graph.find_nodes(op="call_function", target=operator.mod):
        multiple = insert(node, operator.mul, insert(node, operator.floordiv, *node.args), node.args[1])
        replace(node, operator.sub, node.args[0], multiple)
    for _ in range(_DEEPEST):
        changed = False
        for node in list(graph.nodes):
            if getattr(node.target, "namespace", "") not in ("aten", "prims") or node._erased:
                continue
            if _is_random(node):
                raise CompileError(f"{origin(node)} draws random numbers. Give them as an argument, or call eval()")
            spelling = _own_spelling(node)
            if not spelling and not is_known(node):
                spelling = _core().get(node.target) or (node.target._can_decompose() and node.target.decompose)
            if spelling:
                _expand(node, spelling)
                changed = True
        if not changed:
            break
    graph.eliminate_dead_code()


def _expand(node: Node, spelling: Callable[..., Any]) -> None:
    try:
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            expand(node, spelling)
    except Exception as error:  # torch's decompositions raise errors of all kinds.
        raise CompileError(f"cannot lower {origin(node)}: {first_line(error)}. Write it with other ops") from error
