"""Gives the attention of any module to the kernels that were made for a KV cache."""

from typing import Any

import msgspec
import torch
from torch import Tensor
from torch.fx import Graph

from qcompile.compiler.graph.nodes import argument, aten, expand, shape, sizes
from qcompile.compiler.ops import definitions as ops
from qcompile.runtime.artifact.paging import PAGE_SIZE, CacheShape

MASKED = -1e30
_LOWEST_BIAS = MASKED / 4
"""The kernels take a score below half of `MASKED` as hidden, some after they multiply it by log2(e)."""


def fuse_dense_attention(graph: Graph) -> None:
    """scaled_dot_product_attention(q, k, v)  ->  paged_attention(q, cache_write(new cache, k, v))

    For as many keys as queries, and a mask that is the same for all heads.
    """
    for node in graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default):
        query, key, value = (shape(each) or () for each in node.args[:3])
        mask = sizes(argument(node, "attn_mask")) or ()
        fits = len(query) == 4 and key == value and key[:1] + key[2:] == query[:1] + query[2:]
        fits = fits and not argument(node, "dropout_p")
        if fits and all(isinstance(each, int) for each in (*query[1::2], key[1])) and mask[-3:-2] in ((), (1,)):
            expand(node, _paged)


def additive(mask: Tensor) -> Tensor:
    """A mask as a bias for the scores, in which `MASKED` hides a position.

    As in torch, only False and -inf hide one. A row whose scores all get the lowest float sees every position alike.
    """
    if mask.dtype == torch.bool:
        return (mask.float() - 1) * -MASKED
    bias = mask.float()
    return bias.clamp_min(_LOWEST_BIAS).masked_fill(bias < torch.finfo(torch.float32).min, MASKED)


def _paged(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    **_: Any,
) -> Tensor:
    batch, heads, length, size = query.shape
    stored, pages = CacheShape(key.shape[1], size, "fp32"), (length + PAGE_SIZE - 1) // PAGE_SIZE
    steps, numbers = (torch.arange(count, dtype=torch.int32) for count in (length, batch))
    positions, sequences = (each.expand(batch, length).flatten() for each in (steps[None], numbers[:, None]))
    table = numbers[:, None] * pages + torch.arange(pages, dtype=torch.int32)
    places = sequences, table, *msgspec.structs.astuple(stored)
    queries, keys, values = (each.transpose(1, 2).flatten(2) for each in (query, key, value))
    cache = ops.cache_write(torch.zeros(stored.dimensions(batch * pages)), keys, values, positions, *places)
    bias = None
    if attn_mask is not None:
        bias = additive(attn_mask[:, 0] if attn_mask.ndim == 4 else attn_mask).expand(batch, length, length)
        bias = torch.nn.functional.pad(bias, (0, PAGE_SIZE))  # The kernels read whole pages.
    last_seen = positions if is_causal else torch.full_like(positions, length - 1)
    mixed: Tensor = ops.paged_attention(
        queries, cache, last_seen, *places, size**-0.5 if scale is None else scale, 0, 0.0, bias
    )
    return torch.unflatten(mixed, 2, (heads, size)).transpose(1, 2)
