"""Gives the attention of any module to the kernels that were made for a KV cache."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import Graph, Node

from qcompile.compiler.graph.nodes import arguments, aten, expand, shape, sizes
from qcompile.compiler.ops.attention import MASKED, CacheWrite
from qcompile.compiler.ops.in_torch import trace
from qcompile.runtime.artifact.paging import PAGE_SIZE, CacheShape

_LOWEST_BIAS = MASKED / 4
"""The lowest bias that hides no position.

The kernels take a score below half of `MASKED` as hidden, some after they multiply it by log2(e).
"""


def fuse_dense_attention(graph: Graph) -> None:
    """scaled_dot_product_attention(q, k, v)  ->  paged_attention(q, cache_write(new cache, k, v))

    This needs as many keys as queries, and a mask that is the same for all heads.
    """
    for node in graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default):
        if _suits_paged_attention(node):
            expand(node, _paged)


def _suits_paged_attention(node: Node) -> bool:
    given = arguments(node)
    query = shape(given["query"]) or ()
    key = shape(given["key"]) or ()
    if len(query) != 4 or len(key) != 4 or key != shape(given["value"]) or given["dropout_p"]:
        return False
    batch, heads, length, head_size = query
    kv_heads = key[1]
    mask_heads = (sizes(given["attn_mask"]) or ())[-3:-2]
    is_static = all(isinstance(size, int) for size in (heads, kv_heads, head_size))
    return key == (batch, kv_heads, length, head_size) and is_static and mask_heads in ((), (1,))


def additive(mask: Tensor) -> Tensor:
    """Return a mask as a bias for the scores, in which `MASKED` hides a position.

    As in torch, only False and -inf hide one. A row whose scores all get the lowest float sees every position alike.
    """
    if mask.dtype == torch.bool:
        return (mask.float() - 1) * -MASKED
    bias = mask.float()
    return bias.clamp_min(_LOWEST_BIAS).masked_fill(bias < torch.finfo(torch.float32).min, MASKED)


def _as_rows(heads: Tensor) -> Tensor:
    """Turn `[batch, heads, positions, channels]` into rows with all heads side by side."""
    return heads.transpose(1, 2).flatten(2)


def _paged(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    **_: object,
) -> Tensor:
    """Spell scaled_dot_product_attention with a cache of its own, in which each item of the batch is a sequence."""
    batch, heads, length, head_size = query.shape
    cache_shape = CacheShape(heads=key.shape[1], head_size=head_size, format="fp32")
    pages = (length + PAGE_SIZE - 1) // PAGE_SIZE
    steps = torch.arange(length, dtype=torch.int32)
    items = torch.arange(batch, dtype=torch.int32)
    step_row = steps[None]
    item_column = items[:, None]
    positions = step_row.expand(batch, length).flatten()
    sequences = item_column.expand(batch, length).flatten()
    page_table = items[:, None] * pages + torch.arange(pages, dtype=torch.int32)
    queries = _as_rows(query)
    keys = _as_rows(key)
    values = _as_rows(value)
    write = CacheWrite(
        cache=torch.zeros(cache_shape.dimensions(batch * pages)),
        key=keys,
        value=values,
        positions=positions,
        sequences=sequences,
        page_table=page_table,
        heads=cache_shape.heads,
        head_size=head_size,
        format=cache_shape.format,
    )
    if scale is None:
        scale = head_size**-0.5
    attention = write.attention(queries, cache=trace(write), scale=scale)
    if attn_mask is not None:
        mask = attn_mask[:, 0] if attn_mask.ndim == 4 else attn_mask
        bias = additive(mask).expand(batch, length, length)
        bias = torch.nn.functional.pad(bias, (0, PAGE_SIZE))  # The kernels read whole pages.
        attention = replace(attention, bias=bias)
    if not is_causal:  # Every row sees as far as the last one.
        attention = replace(attention, positions=torch.full_like(positions, length - 1))
    return torch.unflatten(trace(attention), 2, (heads, head_size)).transpose(1, 2)
