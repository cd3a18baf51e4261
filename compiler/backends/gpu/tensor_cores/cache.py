"""The KV cache as the tensor-core kernels keep it, and the kernel that writes it.

A page has the size that `runtime/artifact/paging.py` gives it. Its keys and its values both lie as `[64, head_size]`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from qcompile.compiler.backends.common.dispatch_groups import Heads
from qcompile.compiler.backends.gpu.common.kernel import FlatArray
from qcompile.compiler.backends.gpu.common.operands import PAIR_OF_1024
from qcompile.compiler.backends.gpu.common.platforms import Platform
from qcompile.compiler.backends.gpu.tensor_cores import ptx
from qcompile.compiler.backends.gpu.tensor_cores.activations import running_max_magnitude
from qcompile.compiler.backends.gpu.tensor_cores.warps import WarpKernel
from qcompile.compiler.backends.gpu.tensor_cores.weights import fp8_pair
from qcompile.compiler.mlir.builder import F32, I32, I64, INDEX, Value
from qcompile.compiler.mlir.tensors import Shape, TensorType
from qcompile.compiler.weights.codecs import cache_codec
from qcompile.compiler.weights.numbers import E4M3, FLOAT16, INT8, SIGNS_OF_BYTES, CacheCodec
from qcompile.runtime.artifact.paging import PAGE_SIZE, SCALE_BYTES, CacheShape

# The two *sides* of a page.
KEYS = 0
VALUES = 1

LARGEST_HEAD = 256
QUERY_ITEM = F32 * 4
"""The type in which scaled queries are stored and loaded."""

_PAIR_OF_1152 = 0x64806480
"""1024 + 128, in both halves of a word."""
_STORE_WARPS = 4
_WIDEST_LOAD_BYTES = 16


def _int8_pairs(word: Value) -> list[Value]:
    """Convert four signed bytes to two pairs of f16, by putting each one plus 128 into the mantissa of 1024."""
    unsigned = word ^ SIGNS_OF_BYTES
    pairs = []
    for selector in (0x5150, 0x5352):
        raised = ptx.pick_bytes(unsigned, PAIR_OF_1024, selector)
        pairs.append(ptx.subtract_pairs(raised, _PAIR_OF_1152))
    return pairs


def _fp8_pairs(word: Value) -> list[Value]:
    """Convert four e4m3 to two pairs of f16, by way of the pairs' high bytes."""
    return [fp8_pair(ptx.pick_bytes(word, 0, selector)) for selector in (0x1404, 0x3424)]


_PAIR_DECODERS: dict[CacheCodec, Callable[[Value], list[Value]]] = {
    FLOAT16: lambda word: [word],
    INT8: _int8_pairs,
    E4M3: _fp8_pairs,
}
"""How a loaded word becomes pairs of f16, for each codec that these kernels read. fp32 would lose its digits."""


def has_pair_decoder(cache: CacheShape) -> bool:
    """Whether the tensor-core kernels can decode a cache's format."""
    return cache_codec(cache) in _PAIR_DECODERS


def cache_suits_tensor_cores(cache: CacheShape) -> bool:
    """Whether the tensor-core kernels can read a cache. Each of 8 lanes must take whole words of a head."""
    multiple = 32 if cache.is_quantized else 16
    return has_pair_decoder(cache) and cache.head_size % multiple == 0 and cache.head_size <= LARGEST_HEAD


@dataclass(frozen=True)
class ChannelShare:
    """The channels of a head that one of several lanes reads. The lanes take turns at *pieces*, each a single load."""

    cache: CacheShape
    lanes: int
    lane: Value

    @property
    def piece(self) -> int:
        """The channels in a piece: the largest power of two that divides a lane's share, up to 16 bytes."""
        channels = self.cache.head_size // self.lanes
        return math.gcd(channels, _WIDEST_LOAD_BYTES // self.cache.item_bytes)

    @property
    def piece_starts(self) -> range:
        """Where the lane's pieces start, counted from its first channel."""
        return range(0, self.cache.head_size, self.lanes * self.piece)

    @property
    def channels(self) -> list[int]:
        """The lane's channels in the order in which it holds them, counted from its first."""
        return [start + offset for start in self.piece_starts for offset in range(self.piece)]

    def first_channel(self) -> Value:
        """Emit the number of the lane's first channel."""
        return self.lane * self.piece


class TensorCoreCache:
    """One key head's view of the KV cache. It declares the operands: cache, positions, sequences, page table."""

    def __init__(self, kernel: WarpKernel, heads: Heads, head: Value, *, updated: bool = False) -> None:
        self.shape = heads.stored
        self._kernel = kernel
        self._head = head
        self._codec = cache_codec(self.shape)
        self._item_bytes = self.shape.item_bytes
        self._side_bytes = self.shape.width * self._item_bytes
        self._address = ptx.address_of(kernel.input(heads.cache, I32, updated=updated))
        self.positions = kernel.input(TensorType((None,), I32))
        self.sequences = kernel.input(TensorType((None,), I32))
        self._table = kernel.input(TensorType((None, None), I32))

    def page_of(self, sequence: Value, position: Value) -> Value:
        """Return the address of this head's part of the page that holds a position."""
        table_row = sequence.to(INDEX) * self._table.shape[1]
        page = self._table[table_row + (position // PAGE_SIZE).to(INDEX)]
        heads_before = page.to(I64) * self.shape.heads + self._head.to(I64)
        return ptx.advance(self._address, heads_before, 2 * self._side_bytes)

    def load(self, page: Value, side: int, slot: Value, share: ChannelShare) -> list[Value]:
        """Start the loads for a lane's share of one key or value. `slot` is its position within the page."""
        address = ptx.advance(page, slot * self.shape.head_size + share.first_channel(), self._item_bytes)
        words = []
        for start in share.piece_starts:
            offset = side * self._side_bytes + start * self._item_bytes
            words += ptx.load(address, share.piece * self._item_bytes, offset)
        return words

    def load_scale(self, page: Value, side: int, slot: Value) -> Value | None:
        """Start the load for the scale of one key or value, if the cache is quantized."""
        if not self.shape.is_quantized:
            return None
        address = ptx.advance(page, slot, SCALE_BYTES)
        return ptx.load(address, SCALE_BYTES, self._scale_offset(side), F32)[0]

    def _scale_offset(self, side: int) -> int:
        return side * self._side_bytes + self.shape.scale_offset

    def pairs(self, words: list[Value]) -> list[Value]:
        """Decode loaded words into pairs of f16, which in a quantized cache still lack their scale."""
        decode = _PAIR_DECODERS[self._codec]
        return [pair for word in words for pair in decode(word)]

    def write(self, row: Value, side: int, read_channel: Callable[[Value], Value]) -> None:
        """Make one warp write a row's key or value, of which `read_channel` gives any channel. Lanes take words."""
        kernel = self._kernel
        size = self.shape.head_size
        per_word = ptx.WORD_BYTES // self._item_bytes
        position = self.positions[row]
        page = self.page_of(self.sequences[row], position)
        slot = position % PAGE_SIZE

        first_channels = [kernel.lane * per_word + start for start in range(0, size, ptx.WARP * per_word)]
        numbers_by_word = []
        for first in first_channels:
            # A lane past the end of the head reads the last word again, and stores nothing.
            numbers_by_word.append([read_channel(first.min(size - per_word) + offset) for offset in range(per_word)])
        if self.shape.is_quantized:
            numbers_by_word = self._apply_and_store_scale(page, side, slot, numbers_by_word)
        for first, numbers in zip(first_channels, numbers_by_word, strict=True):
            address = ptx.advance(page, slot * size + first, self._item_bytes)
            word = self._codec.pack_word(numbers, kernel.platform.pack_halves)
            ptx.store(address, [word], condition=first < size, offset=side * self._side_bytes)

    def _apply_and_store_scale(
        self, page: Value, side: int, slot: Value, numbers_by_word: list[list[Value]]
    ) -> list[list[Value]]:
        """Choose and store the scale of the warp's key or value. Return the lane's numbers, divided by it."""
        largest = self._kernel.zero()
        for numbers in numbers_by_word:
            largest = running_max_magnitude(numbers, largest)
        scale = self._codec.scale_for(ptx.warp_reduce("maxnumf", largest))
        scaled = []
        for numbers in numbers_by_word:
            scaled.append([number / scale for number in numbers])
        address = ptx.advance(page, slot, SCALE_BYTES)
        ptx.store(address, [scale], condition=self._kernel.lane.equals(0), offset=self._scale_offset(side))
        return scaled


class Projections:
    """The rows' new queries, keys and values. It declares the operands: query, key, value, [cos, sin].

    The first `rotary` channels of queries and keys are rotated, and queries are multiplied by `scale`.
    """

    def __init__(self, kernel: WarpKernel, heads: Heads, scale: float, rotary: int) -> None:
        self._kernel = kernel
        self._heads = heads
        self._scale = scale
        self._rotary = rotary
        self._query = kernel.input_rows(heads.queries * heads.size)
        self._key = kernel.input_rows(heads.kv * heads.size)
        self._value = kernel.input_rows(heads.kv * heads.size)
        if rotary:
            self._cos = kernel.input_rows(rotary)
            self._sin = kernel.input_rows(rotary)

    def store(self, cache: TensorCoreCache, row: Value, head: Value) -> None:
        """Make the first warp write a row's key to the cache, and the second its value."""
        kernel = self._kernel
        start = (row * self._heads.kv + head) * self._heads.size
        with kernel.code.when(kernel.warp.equals(KEYS)):
            cache.write(row, KEYS, lambda channel: self._rotated(self._key, row, start, channel))
        with kernel.code.when(kernel.warp.equals(VALUES)):
            cache.write(row, VALUES, lambda channel: self._value[start + channel])

    def copy_queries(self, row: Value, first_head: Value, heads: int, target: FlatArray, target_start: Value) -> None:
        """Make the warps that `store` leaves idle rotate and scale some heads' queries, into `QUERY_ITEM`s."""
        kernel = self._kernel
        size = self._heads.size
        per_item = QUERY_ITEM.lanes
        items = heads * size // per_item
        storing_threads = 2 * ptx.WARP
        with (
            kernel.code.when(kernel.thread > storing_threads - 1),
            kernel.code.loop(kernel.thread - storing_threads, items, kernel.threads - storing_threads) as item,
        ):
            head = item.to(I32) * per_item // size
            first_channel = item.to(I32) * per_item % size
            start = (row * self._heads.queries + first_head + head) * size
            numbers = []
            for offset in range(per_item):
                numbers.append(self._rotated(self._query, row, start, first_channel + offset) * self._scale)
            target[target_start + item.to(I32)] = numbers

    def _rotated(self, source: FlatArray, row: Value, start: Value, channel: Value) -> Value:
        """Load a channel of the head at `start`, and apply the rotary embedding to it."""
        number = source[start + channel]
        if not self._rotary:
            return number
        half = self._rotary // 2
        safe_channel = channel.min(self._rotary - 1)
        cos = self._cos[row * self._rotary + safe_channel]
        sin = self._sin[row * self._rotary + safe_channel]
        in_first_half = safe_channel < half
        partner = source[start + in_first_half.select(safe_channel + half, safe_channel - half)]
        rotated = number.fma(cos, in_first_half.select(-partner, partner) * sin)
        if self._rotary == self._heads.size:
            return rotated
        return (channel < self._rotary).select(rotated, number)


def store_kernel(name: str, platform: Platform, leading: Shape, heads: Heads, scale: float, rotary: int) -> str:
    """Generate the kernel that rotates queries and keys, and writes keys and values into the cache in place.

    Operands: query, key, value; if `rotary`, cos and sin; cache, positions, sequences, page table.
    Results: the cache, and the scaled queries `[rows, query heads, head size]`.

    A block has one row and one key head.
    """
    kernel = WarpKernel(name, platform, leading, _STORE_WARPS)
    row = kernel.block(0) // heads.kv
    key_head = kernel.block(0) % heads.kv
    projections = Projections(kernel, heads, scale, rotary)
    cache = TensorCoreCache(kernel, heads, key_head, updated=True)
    queries = kernel.output_rows(heads.queries, heads.size, item=QUERY_ITEM)

    projections.store(cache, row, key_head)
    first_item = kernel.block(0) * (heads.shared * heads.size // QUERY_ITEM.lanes)
    projections.copy_queries(row, key_head * heads.shared, heads.shared, queries, first_item)
    return kernel.finish(kernel.host_rows() * heads.kv)
