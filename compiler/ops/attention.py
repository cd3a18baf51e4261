"""The two ops on the paged KV cache. `runtime/artifact/paging.py` has the cache's layout.

Rows are numbered through all the batch. `positions` and `sequences` have an item for each row, and row s of
`page_table` lists the pages of sequence s. `heads` counts the heads of keys.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import msgspec

from qcompile.compiler.mlir.builder import F32, I8, I32, INDEX, Value
from qcompile.compiler.mlir.functions import soft_capped
from qcompile.compiler.mlir.tensors import Tensor, empty, filled, generic, loop_index, scatter, tabulate
from qcompile.compiler.ops.op import Op, Setting, T
from qcompile.compiler.weights.codecs import cache_codec
from qcompile.runtime.artifact.paging import KEY_RUN, PAGE_SIZE, SCALE_BYTES, CacheFormat, CacheShape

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
        """Write into an empty cache of floats, in a layout that only `PagedAttention.compute` needs to know."""
        import torch

        pages = self.page_table[self.sequences, self.positions // PAGE_SIZE]
        vectors = torch.stack([self.key.flatten(0, 1), self.value.flatten(0, 1)], 1)
        cache = vectors.new_zeros(int(self.page_table.max()) + 1, PAGE_SIZE, *vectors.shape[1:])
        cache[pages, self.positions % PAGE_SIZE] = vectors
        return cache

    def reference_body(self: CacheWrite[Tensor]) -> Tensor:
        """Emit a list of all elements to write, a list of their places in the cache, and a scatter.

        A *vector* is one head's key or value in one row. Its *items* are its channels, then the bytes of any scale.
        """
        code = self.cache.code
        shape = self.cache_shape
        codec = cache_codec(shape)
        size = self.head_size
        items = shape.width // PAGE_SIZE
        vectors = code.index(self.positions.sizes[0]) * (2 * self.heads)
        count = vectors * items

        def locate(vector: Value) -> tuple[Value, Value, Value]:
            """Return a vector's row, its head, and whether it is a value."""
            return vector // (2 * self.heads), vector // 2 % self.heads, vector % 2

        def given(vector: Value, channel: Value) -> Value:
            """Load one channel of a vector from the operands."""
            row, head, is_value = locate(vector)
            wants_value = is_value.equals(1)
            value = _in_row(self.value, row, head * size + channel)
            key = _in_row(self.key, row, head * size + channel)
            return wants_value.select(value, key)

        if shape.is_quantized:
            magnitudes = tabulate(code, [vectors, size], lambda *index: given(*index).apply("math.absf"))
            largest = generic("vd->v", [magnitudes], filled(code, [vectors], 0.0), _maximum)

        def element(index: Value) -> Value:
            """Return an item as the cache stores it."""
            vector = index // items
            item = index % items
            number = given(vector, item.min(size - 1))
            if not shape.is_quantized:
                return codec.encode(number)
            scale = codec.scale_for(largest.at(vector))
            scale_bits = scale.bitcast(I32)
            shift = ((item.max(size) - size) * 8).to(I32)
            scale_byte = (scale_bits >> shift).to(I8)
            return (item < size).select(codec.encode(number / scale), scale_byte)

        def coordinate(index: Value, axis: Value) -> Value:
            """Return an item's index on one axis of the cache: page, head, key or value, and place in the page."""
            row, head, is_value = locate(index // items)
            item = index % items
            position = self.positions.at(row).to(INDEX)
            scale_index = position % PAGE_SIZE * SCALE_BYTES + item + (shape.scale_offset - size)
            inside = (item < size).select(_index_in_page(is_value, position, item, size), scale_index)
            place = self.page_table.at(self.sequences.at(row), position // PAGE_SIZE).to(INDEX)
            for later_axis, later_place in enumerate([head, is_value, inside], 1):
                place = axis.equals(later_axis).select(later_place, place)
            return place.to(I32)

        updates = tabulate(code, [count], element, self.cache.type.element)
        places = tabulate(code, [count, 4], coordinate, I32)
        return scatter(updates, places, self.cache)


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
    """The number of latest positions that a row sees, or 0 for all."""
    softcap: float
    """The soft cap of the scores, or 0 for none."""
    bias: T | None = None
    """`[batch, rows, positions]`, added to the scores of every head."""
    sinks: T | None = None
    """For each query head, the score of one more position, whose value is zero."""

    @property
    def settings(self) -> dict[str, Setting]:
        """Also says if there are sinks, since the linalg IR leaves out an absent bias before them."""
        return super().settings | ({} if self.sinks is None else {"has_sinks": 1})

    @classmethod
    def from_call(cls, operands: Sequence[T], settings: Mapping[str, Setting]) -> Self:
        if "has_sinks" not in settings:
            return super().from_call(operands, settings)
        *others, sinks = operands
        return replace(super().from_call(others, settings), sinks=sinks)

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
        scores = scores.where(is_seen, -torch.inf)
        if self.sinks is not None:
            scores = torch.cat([scores, self.sinks[:, None, None].expand(-1, len(positions), 1)], -1)
        weights = scores.softmax(-1)[..., :length]
        weights = weights.where(is_seen, 0.0)  # A row that sees nothing gives zeros.
        return (weights @ values).transpose(0, 1).flatten(1)

    def reference_body(self: PagedAttention[Tensor]) -> Tensor:
        """Emit the scores of every position that the page table spans, a masked softmax, and the sum of the values.

        The subscripts are r for rows, h for query heads, p for positions and d for channels.
        """
        query = self.query
        code = query.code
        size = self.head_size
        rows = self.positions.sizes[0]
        heads = query.type.size(-1) // size
        span = code.index(self.page_table.sizes[1]) * PAGE_SIZE

        def add_product(_: Value, total: Value) -> Value:
            row, head, position, channel = (loop_index(code, axis) for axis in range(4))
            element = _in_row(query, row, head * size + channel)
            return total + element * self._cached(row, head, position, channel, is_value=False)

        def mask(score: Value, own_position: Value) -> Value:
            position = loop_index(code, 2)
            is_seen = position <= own_position.to(INDEX)
            score = soft_capped(score * self.scale, self.softcap)
            if self.bias:
                score = score + _in_row(self.bias, loop_index(code, 0), position)
            if self.window:
                is_seen = is_seen & (position + self.window > own_position.to(INDEX))
            return is_seen.select(score, MASKED)

        def weigh(score: Value, largest: Value) -> Value:
            return (score < MASKED / 2).select(score.like(0.0), (score - largest).apply("math.exp"))

        def add_value(weight: Value, total: Value) -> Value:
            row, head, channel, position = (loop_index(code, axis) for axis in range(4))
            return total + weight * self._cached(row, head, position, channel, is_value=True)

        def average(batch: Value, row: Value, column: Value) -> Value:
            row = batch * query.sizes[1] + row
            head = column // size
            weight_sum = sums.at(row, head)
            if self.sinks:
                weight_sum += (self.sinks.at(head) - largest.at(row, head)).apply("math.exp")
            return mixed.at(row, head, column % size) / weight_sum.max(1e-30)

        channels = filled(code, [size], 0.0)  # Only its shape matters: it gives the sum its range.
        scores = generic("d->rhp", [channels], filled(code, [rows, heads, span], 0.0), add_product)
        scores = generic("rhp,r->rhp", [scores, self.positions], empty(code, [rows, heads, span]), mask)
        largest = generic("rhp->rh", [scores], filled(code, [rows, heads], MASKED), _maximum)
        weights = generic("rhp,rh->rhp", [scores, largest], empty(code, [rows, heads, span]), weigh)
        sums = generic("rhp->rh", [weights], filled(code, [rows, heads], 0.0), Value.__add__)
        mixed = generic("rhp->rhd", [weights], filled(code, [rows, heads, size], 0.0), add_value)
        return tabulate(code, query.sizes, average)

    def _cached(
        self: PagedAttention[Tensor], row: Value, head: Value, position: Value, channel: Value, *, is_value: bool
    ) -> Value:
        """Emit the load of one channel of the key or value that a row's query head sees at a position."""
        code = self.cache.code
        shape = self.cache_shape
        queries_per_key = self.query.type.size(-1) // self.head_size // self.heads
        # Positions that the row does not see may hold anything, so they read its own instead; their weight is zero.
        own_position = self.positions.at(row).to(INDEX)
        position = position.min(own_position)
        if self.window:
            position = (position + self.window > own_position).select(position, own_position)
        page = self.page_table.at(self.sequences.at(row), position // PAGE_SIZE)
        kv_head = head // queries_per_key
        half = code.index(int(is_value))
        stored = self.cache.at(page, kv_head, half, _index_in_page(half, position, channel, self.head_size))
        number = cache_codec(shape).decode(stored)
        if not shape.is_quantized:
            return number
        first_byte = position % PAGE_SIZE * SCALE_BYTES + shape.scale_offset
        scale_bits = code.constant(0, I32)
        for byte in range(SCALE_BYTES):
            scale_bits |= (self.cache.at(page, kv_head, half, first_byte + byte).to(I32) & 0xFF) << 8 * byte
        return number * scale_bits.bitcast(F32)


def _maximum(first: Value, second: Value) -> Value:
    return first.apply("arith.maximumf", second)


def _in_row(rows: Tensor, row: Value, column: Value) -> Value:
    """Emit the load of an element, with rows numbered through all the batch."""
    batch, length = rows.sizes[:2]
    return rows.at(0, row, column) if batch == 1 else rows.at(row // length, row % length, column)


def _index_in_page(is_value: Value, position: Value, channel: Value, head_size: int) -> Value:
    """Emit the index of a channel among one head's keys or values in a page. Keys are interleaved in runs."""
    slot = position % PAGE_SIZE
    key_index = (slot // KEY_RUN * head_size + channel) * KEY_RUN + slot % KEY_RUN
    return is_value.equals(1).select(slot * head_size + channel, key_index)
