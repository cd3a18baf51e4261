"""The two ops on the paged KV cache. `runtime/artifact/paging.py` has the cache's layout.

Rows are numbered through all the batch. `positions` and `sequences` have an item for each row, and row s of
`page_table` lists the pages of sequence s. `heads` counts the heads of keys.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import msgspec

from qcompile.compiler.mlir.tensors import Tensor
from qcompile.compiler.ops.op import Op, T
from qcompile.runtime.artifact.paging import PAGE_SIZE, CacheFormat, CacheShape

if TYPE_CHECKING:
    import torch

MASKED = -1e30
"""The score of a position that a row may not see. Any score below half of this counts as such."""


class CacheOp(Op[T]):
    """An op whose settings describe a KV cache."""

    @property
    def cache_shape(self) -> CacheShape:
        return msgspec.convert(self.settings, CacheShape)


@dataclass(frozen=True)
class CacheWrite(CacheOp[T], name="cache_write"):
    """Store each row's key and value at its position in its sequence, and return the cache."""

    cache: T
    key: T
    value: T
    positions: T
    sequences: T
    page_table: T
    heads: int
    head_size: int
    format: CacheFormat

    updated_operand = "cache"

    def attention(
        self, query: T, cache: T, *, scale: float, window: int = 0, softcap: float = 0.0
    ) -> PagedAttention[T]:
        """Return the attention of the same rows to `cache`, which is this op's result."""
        return PagedAttention(
            query=query,
            cache=cache,
            positions=self.positions,
            sequences=self.sequences,
            page_table=self.page_table,
            heads=self.heads,
            head_size=self.head_size,
            format=self.format,
            scale=scale,
            window=window,
            softcap=softcap,
        )

    def compute(self: CacheWrite[torch.Tensor]) -> torch.Tensor:
        """Start from an empty cache. It is in floats here, and in a layout that only `PagedAttention` need know."""
        import torch

        pages = self.page_table[self.sequences, self.positions // PAGE_SIZE]
        vectors = torch.stack([self.key.flatten(0, 1), self.value.flatten(0, 1)], 1)
        cache = vectors.new_zeros(int(self.page_table.max()) + 1, PAGE_SIZE, *vectors.shape[1:])
        cache[pages, self.positions % PAGE_SIZE] = vectors
        return cache

    def reference_body(self: CacheWrite[Tensor]) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class PagedAttention(CacheOp[T], name="paged_attention"):
    """Attend from each row to the cached positions of its sequence, up to its own."""

    query: T
    cache: T
    positions: T
    sequences: T
    page_table: T
    heads: int
    head_size: int
    format: CacheFormat
    scale: float
    window: int
    """A row sees only the last so many positions, unless this is 0."""
    softcap: float
    """0 for none."""
    bias: T | None = None
    """`[batch, rows, positions]`, added to the scores of every head."""

    def compute(self: PagedAttention[torch.Tensor]) -> torch.Tensor:
        import torch

        result = torch.empty_like(self.query.flatten(0, 1))
        for sequence, pages in enumerate(self.page_table):
            rows = self.sequences == sequence
            if rows.any():
                result[rows] = self._attend(rows, self.cache[pages].flatten(0, 1))
        return result.reshape(self.query.shape)

    def _attend(self: PagedAttention[torch.Tensor], rows: torch.Tensor, cached: torch.Tensor) -> torch.Tensor:
        """Compute the rows of one sequence, from its `[positions, 2, channels]` of keys and values."""
        import torch

        def by_head(vectors: torch.Tensor) -> torch.Tensor:
            return torch.unflatten(vectors, 1, (-1, self.head_size)).transpose(0, 1)

        positions = self.positions[rows]
        length = int(positions.max()) + 1
        queries = by_head(self.query.flatten(0, 1)[rows])
        keys = by_head(cached[:length, 0]).repeat_interleave(len(queries) // self.heads, 0)
        values = by_head(cached[:length, 1]).repeat_interleave(len(queries) // self.heads, 0)

        distance = positions[:, None] - torch.arange(length)
        is_seen = (distance >= 0) & (distance < (self.window or length))
        scores = queries @ keys.mT * self.scale
        if self.softcap:
            scores = self.softcap * (scores / self.softcap).tanh()
        if self.bias is not None:
            bias = self.bias.flatten(0, 1)[rows, :length]
            is_seen &= bias > MASKED / 2
            scores = scores + bias
        weights = scores.where(is_seen, -torch.inf).softmax(-1)
        weights = weights.where(is_seen, 0.0)  # A row that sees nothing gives zeros.
        return (weights @ values).transpose(0, 1).flatten(1)

    def reference_body(self: PagedAttention[Tensor]) -> Tensor:
        raise NotImplementedError
