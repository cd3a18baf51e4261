"""Spells out, in simpler ops, the ATen ops that torch-mlir or IREE would not take."""

import operator
from collections.abc import Callable
from functools import cache, partial, reduce

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions
from torch.fx import Graph, Node

from qcompile.compiler.graph.nodes import TorchOp, argument, arguments, aten, expand, insert, operand, origin, sizes
from qcompile.compiler.graph.patterns import Name, matches
from qcompile.compiler.ops.attention import MASKED
from qcompile.compiler.passes.fusion.attention import additive
from qcompile.errors import CompileError, first_line

_Spelling = Callable[..., object]
"""Takes an op's arguments, and computes its result with other ops."""

_MOST_RANKED = 1024
"""The longest axis whose top k are found by rank."""
_MOST_SELECTED = 4
"""The most tensors that are stacked by selects, which read them all for each."""
_MOST_ROUNDS = 8
"""A spelling may use ops that need one in turn."""
_OPPOSITES: dict[TorchOp, TorchOp] = {
    operator.eq: operator.ne,
    operator.ne: operator.eq,
    operator.lt: operator.ge,
    operator.gt: operator.le,
}
_SYNONYMS: dict[TorchOp, _Spelling] = {
    aten.__and__.Tensor: torch.bitwise_and,
    aten.__or__.Tensor: torch.bitwise_or,
    aten.__xor__.Tensor: torch.bitwise_xor,
    aten.multiply.Tensor: torch.mul,
    aten.divide.Tensor: torch.div,
    aten.subtract.Tensor: torch.sub,
    aten.concat.default: torch.cat,
    aten.concatenate.default: torch.cat,
}


def _repeat_heads(heads: Tensor, times: int) -> Tensor:
    """Repeat each head of `[..., heads, positions, channels]`, with its copies next to each other."""
    return heads.unsqueeze(-3).expand(*heads.shape[:-2], times, -1, -1).flatten(-4, -3)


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
    """Spell scaled_dot_product_attention as two matmuls and a softmax, in f32."""
    if enable_gqa:
        shared = query.shape[-3] // key.shape[-3]
        key = _repeat_heads(key, shared)
        value = _repeat_heads(value, shared)
    scores = query.float() @ key.float().transpose(-1, -2)
    if scale is None:
        scale = query.shape[-1] ** -0.5
    scores = scores * scale
    if is_causal:
        attn_mask = torch.arange(key.shape[-2]) <= torch.arange(query.shape[-2])[:, None]
    if attn_mask is not None:
        scores = scores + additive(attn_mask)
    weights = scores.softmax(-1)
    if attn_mask is not None:  # A row that may see nothing gives zeros.
        weights = weights * (additive(attn_mask) > MASKED).float()
    return (weights @ value.float()).to(query.dtype)


def _topk(
    scores: Tensor, count: int, dim: int = -1, largest: bool = True, *_: object, **__: object
) -> tuple[Tensor, Tensor]:
    """Find the top k by each score's rank. That is quadratic, and needs no sort."""
    scores = scores.transpose(dim, -1)
    numbers = torch.arange(scores.shape[-1])
    ranked = scores.unsqueeze(-1)
    others = scores.unsqueeze(-2)
    is_better = others > ranked if largest else others < ranked
    wins_tie = (others == ranked) & (numbers < numbers[:, None])
    ranks = (is_better | wins_tie).float().sum(-1)
    is_chosen = ranks.unsqueeze(-2) == torch.arange(count)[:, None].float()
    float_numbers = numbers.float()
    values = torch.where(is_chosen, others, 0).sum(-1)
    indices = torch.where(is_chosen, float_numbers, 0).sum(-1)
    return values.transpose(dim, -1), indices.long().transpose(dim, -1)


def _fill_where(tensor: Tensor, masks: list[Tensor], value: Tensor | None = None, accumulate: bool = False) -> Tensor:
    """Spell `tensor[mask] = value`. Any other use of a mask as an index is refused."""
    if value is None or len(masks) > 1 or value.ndim > tensor.ndim - masks[0].ndim:
        raise ValueError("a mask picks a number of items that is known only at run time")
    (mask,) = masks
    new_axes = [None] * (tensor.ndim - mask.ndim)
    mask = mask[(..., *new_axes)]
    return torch.where(mask, tensor + value if accumulate else value, tensor)


def _split(tensor: Tensor, lengths: list[int], dim: int = 0) -> list[Tensor]:
    """Spell a split as slices."""
    parts = range(len(lengths))
    return [aten.slice.Tensor(tensor, dim, sum(lengths[:part]), sum(lengths[: part + 1])) for part in parts]


def _stack(tensors: list[Tensor], dim: int = 0) -> Tensor:
    """Spell a stack along a new first axis as selects. IREE cannot give its concat the static sizes of one row."""
    numbers = torch.arange(len(tensors)).reshape(-1, *[1] * tensors[0].ndim)
    stacked = tensors[0]
    for number, tensor in enumerate(tensors[1:], 1):
        stacked = torch.where(numbers == number, tensor, stacked)
    return stacked


def _batch_norm(
    batch: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, _: float, epsilon: float
) -> tuple[Tensor]:
    """Normalize as in eval mode. The op's other two results are only for training."""
    channels = [-1, *[1] * (batch.ndim - 2)]
    scale = (variance.float() + epsilon).rsqrt()
    if weight is not None:
        scale = scale * weight.float()
    result = (batch.float() - mean.float().reshape(channels)) * scale.reshape(channels)
    if bias is not None:
        result = result + bias.float().reshape(channels)
    return (result.to(batch.dtype),)


@cache
def _torch_spellings() -> dict[TorchOp, _Spelling]:
    return dict(core_aten_decompositions())


def _own_spelling(node: Node) -> _Spelling | None:
    """Return our spelling of an op, if it needs one whether or not torch-mlir knows it."""
    target: TorchOp = node.target
    if target == aten.scaled_dot_product_attention.default:
        return _attention
    if target == aten._native_batch_norm_legit_no_training.default:
        return _batch_norm
    if target in _SYNONYMS:
        return _SYNONYMS[target]
    if target in (aten.index_put.default, aten.index.Tensor):
        dtypes = [index.meta["val"].dtype for index in argument(node, "indices") if index]
        if torch.bool in dtypes:  # torch-mlir would take a mask's values for indices.
            return _fill_where
    if target.overloadpacket in (aten.scatter, aten.scatter_add, aten.scatter_reduce) and argument(node, "dim") < 0:
        # torch-mlir crashes on a negative dimension.
        return lambda tensor, dim, *others, **named: target(tensor, dim % tensor.ndim, *others, **named)
    if target == aten.topk.default:
        scores_shape = sizes(operand(node)) or ()
        length = scores_shape[argument(node, "dim")]
        return _topk if isinstance(length, int) and length <= _MOST_RANKED else None
    if target == aten.stack.default and argument(node, "dim") == 0:
        return _stack if 1 < len(argument(node, "tensors")) <= _MOST_SELECTED else None
    if target in (aten.split.Tensor, aten.split_with_sizes.default, aten.chunk.default):
        dim = argument(node, "dim")
        lengths = [part.shape[dim] for part in node.meta["val"]]
        return lambda tensor, *_, **__: _split(tensor, lengths, dim)
    return None


def _torch_spelling(target: TorchOp) -> _Spelling | None:
    """Return torch's own spelling of an op: its core ATen decomposition, or else its composite implementation."""
    if target in _torch_spellings():
        return _torch_spellings()[target]
    return target.decompose if target._can_decompose() else None


def _is_random(node: Node) -> bool:
    target: TorchOp = node.target
    if target == aten.scaled_dot_product_attention.default:
        return bool(argument(node, "dropout_p"))
    is_training = bool(arguments(node).get("train", True))
    return is_training and torch.Tag.nondeterministic_seeded in target.tags


def _respell_size_arithmetic(graph: Graph) -> None:
    """not a < b  ->  a >= b, and a % b  ->  a - a // b * b. These come from the checks of sizes."""
    for node in graph.find_nodes(op="call_function", target=torch.sym_not):
        (test,) = node.all_input_nodes
        if test.target in _OPPOSITES:
            node.target = _OPPOSITES[test.target]
            node.args = test.args
    for node in graph.find_nodes(op="call_function", target=operator.mod):
        dividend, divisor = node.args  # Python's operators have no schema.
        quotient = insert(node, operator.floordiv, dividend, divisor)
        multiple = insert(node, operator.mul, quotient, divisor)
        node.replace_all_uses_with(insert(node, operator.sub, dividend, multiple))


def _respell_mean_of_stack(graph: Graph) -> None:
    """stack([a, b]).mean(0)  ->  (a + b) / 2. Vulkan cannot vectorize a sum over the selects of `_stack`."""
    for node, bound in matches(graph, (aten.mean.dim, (aten.stack.default, Name("terms")), [0])):
        total = reduce(partial(insert, node, aten.add.Tensor), bound["terms"])
        node.replace_all_uses_with(insert(node, aten.div.Tensor, total, len(bound["terms"])))


def decompose(graph: Graph, is_known: Callable[[Node], bool]) -> None:
    """Spell out ops until all can be lowered. `is_known` says whether torch-mlir has a node's op."""
    _respell_size_arithmetic(graph)
    _respell_mean_of_stack(graph)
    for _ in range(_MOST_ROUNDS):
        changed = False
        for node in list(graph.nodes):
            if getattr(node.target, "namespace", "") not in ("aten", "prims") or node._erased:
                continue
            if _is_random(node):
                raise CompileError(f"{origin(node)} draws random numbers. Give them as an argument, or call eval()")
            spelling = _own_spelling(node)
            if not spelling and not is_known(node):
                spelling = _torch_spelling(node.target)
            if spelling:
                _expand(node, spelling)
                changed = True
        if not changed:
            break
    graph.eliminate_dead_code()


def _expand(node: Node, spelling: _Spelling) -> None:
    try:
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            expand(node, spelling)
    except Exception as error:  # torch's decompositions raise errors of all kinds.
        raise CompileError(f"cannot lower {origin(node)}: {first_line(error)}. Write it with other ops") from error
