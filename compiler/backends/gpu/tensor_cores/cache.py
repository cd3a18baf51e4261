"""The KV cache as the tensor-core kernels keep it, and the kernel that writes it.

A page has the size that `runtime/artifact/paging.py` gives it. Its keys and its values both lie as `[64, head_size]`.
"""

from collections.abc import Callable
from dataclasses import dataclass

from qcompile.compiler.backends.common.dispatch_groups import Heads
from qcompile.compiler.backends.gpu.common.kernel import FlatArray
from qcompile.compiler.backends.gpu.common.operands import PAIR_OF_1024
from qcompile.compiler.backends.gpu.common.platforms import Platform
from qcompile.compiler.backends.gpu.tensor_cores import ptx
from qcompile.compiler.backends.gpu.tensor_cores.activations import largest_magnitude
from qcompile.compiler.backends.gpu.tensor_cores.warps import WarpKernel
from qcompile.compiler.backends.gpu.tensor_cores.weights import fp8_pair
from qcompile.compiler.mlir.builder import F32, I32, I64, INDEX, Value
from qcompile.compiler.mlir.tensors import Shape, TensorType
from qcompile.compiler.weights.codecs import cache_codec
from qcompile.compiler.weights.numbers import E4M3, FLOAT16, INT8, SIGNS_OF_BYTES, CacheCodec
from qcompile.runtime.artifact.paging import PAGE_SIZE, SCALE_BYTES, CacheShape

KEYS = 0
VALUES = 1
LARGEST_HEAD = 256

_PAIR_OF_1152 = 0x64806480
"""1024 + 128."""
_STORE_WARPS = 4


def _int8_pairs(word: Value) -> list[Value]:
    unsigned = word ^ SIGNS_OF_BYTES
    pairs = []
    for selector in (0x5150, 0x5352):
        raised = ptx.pick_bytes(unsigned, PAIR_OF_1024, selector)
        pairs.append(ptx.subtract_pairs(raised, _PAIR_OF_1152))
    return pairs


def _fp8_pairs(word: Value) -> list[Value]:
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
class Share:
    """The channels of a head that one of several lanes reads: every so many pieces, each a single load."""

    cache: CacheShape
    lanes: int
    lane: Value

    @property
    def piece(self) -> int:
        """In channels."""
        own = self.cache.head_size // self.lanes
        return min(own & -own, 16 if self.cache.is_quantized else 8)

    @property
    def piece_starts(self) -> range:
        """Counted from the lane's first channel."""
        return range(0, self.cache.head_size, self.lanes * self.piece)

    @property
    def first_channel(self) -> Value:
        return self.lane * self.piece

    @property
    def channels(self) -> list[int]:
        """Counted from the lane's first, in the order in which it holds them."""
        return [start + at for start in self.piece_starts for at in range(self.piece)]


class TensorCoreCache:
    """Declares the operands: cache, positions, sequences, page table. It is the view of one key head."""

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
        """The address of the page that holds a position."""
        page = self._table[sequence.to(INDEX) * self._table.shape[1] + (position // PAGE_SIZE).to(INDEX)]
        return ptx.advance(self._address, page.to(I64) * self.shape.heads + self._head.to(I64), 2 * self._side_bytes)

    def load(self, page: Value, side: int, slot: Value, share: Share) -> list[Value]:
        """Start the loads for a lane's share of one key or value."""
        address = ptx.advance(page, slot * self.shape.head_size + share.first_channel, self._item_bytes)
        size = share.piece * self._item_bytes
        offsets = (side * self._side_bytes + start * self._item_bytes for start in share.piece_starts)
        return [word for offset in offsets for word in ptx.load(address, size, offset)]

    def load_scale(self, page: Value, side: int, slot: Value) -> Value | None:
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
        """One warp writes a row's key or value."""
        kernel, size = self._kernel, self.shape.head_size
        per_word = 4 // self._item_bytes
        position = self.positions[row]
        page, slot = self.page_of(self.sequences[row], position), position % PAGE_SIZE
        firsts = [kernel.lane * per_word + start for start in range(0, size, ptx.WARP * per_word)]
        words = [[read_channel(first.min(size - per_word) + at) for at in range(per_word)] for first in firsts]
        if self.shape.is_quantized:
            largest = largest_magnitude([number for numbers in words for number in numbers], *kernel.zeros(1))
            step = self._codec.scale_for(ptx.across_lanes("maxnumf", largest))
            words = [[number / step for number in numbers] for numbers in words]
            ptx.store(ptx.advance(page, slot, SCALE_BYTES), [step], kernel.lane.equals(0), self._scale_offset(side))
        for first, numbers in zip(firsts, words, strict=True):
            address = ptx.advance(page, slot * size + first, self._item_bytes)
            word = self._codec.pack_word(numbers, kernel.platform.pack_halves)
            ptx.store(address, [word], first < size, side * self._side_bytes)


class Projections:
    """Declares the operands: query, key, value, [cos, sin]. The first `rotary` channels of a head are rotated."""

    def __init__(self, kernel: WarpKernel, heads: Heads, scale: float, rotary: int) -> None:
        self._kernel = kernel
        self._heads = heads
        self._scale = scale
        self._rotary = rotary
        self._query = kernel.input_rows(heads.queries * heads.size)
        self._key = kernel.input_rows(heads.kv * heads.size)
        self._value = kernel.input_rows(heads.kv * heads.size)
        self._angles = [kernel.input_rows(rotary) for _ in range(2 if rotary else 0)]

    def store(self, cache: TensorCoreCache, row: Value, head: Value) -> None:
        """The first warp writes the row's key, and the second its value."""
        kernel = self._kernel
        start = (row * self._heads.kv + head) * self._heads.size
        with kernel.code.when(kernel.warp.equals(KEYS)):
            cache.write(row, KEYS, lambda channel: self._rotated(self._key, row, start, channel))
        with kernel.code.when(kernel.warp.equals(VALUES)):
            cache.write(row, VALUES, lambda channel: self._value[start + channel])

    def copy_queries(self, row: Value, first_head: Value, heads: int, target: FlatArray, target_start: Value) -> None:
        """The other warps meanwhile rotate and scale the queries, into an array of floats in fours."""
        kernel, size = self._kernel, self._heads.size
        busy = 2 * ptx.WARP
        with (
            kernel.code.when(kernel.thread > busy - 1),
            kernel.code.loop(kernel.thread - busy, heads * size // 4, kernel.threads - busy) as index,
        ):
            head, channel = index.to(I32) * 4 // size, index.to(I32) * 4 % size
            start = (row * self._heads.queries + first_head + head) * size
            four = [self._rotated(self._query, row, start, channel + at) * self._scale for at in range(4)]
            target[target_start + index.to(I32)] = four

    def _rotated(self, source: FlatArray, row: Value, start: Value, channel: Value) -> Value:
        own, rotary = source[start + channel], self._rotary
        if not rotary:
            return own
        turning = channel.min(rotary - 1)
        cos, sin = (angles[row * rotary + turning] for angles in self._angles)
        in_first_half = turning < rotary // 2
        partner = source[start + in_first_half.select(turning + rotary // 2, turning - rotary // 2)]
        turned = own.fma(cos, in_first_half.select(-partner, partner) * sin)
        return turned if rotary == self._heads.size else (channel < rotary).select(turned, own)


def store_kernel(name: str, platform: Platform, leading: Shape, heads: Heads, scale: float, rotary: int) -> str:
    """(query, key, value, [cos, sin,] cache, positions, sequences, page table) -> (cache, scaled queries)"""
    kernel = WarpKernel(name, platform, leading, _STORE_WARPS)
    row, head = kernel.block(0) // heads.kv, kernel.block(0) % heads.kv
    projections = Projections(kernel, heads, scale, rotary)
    cache = TensorCoreCache(kernel, heads, head, updated=True)
    queries = kernel.output_rows(heads.queries, heads.size, item=F32 * 4)
    projections.store(cache, row, head)
    start = kernel.block(0) * (heads.shared * heads.size // 4)
    projections.copy_queries(row, head * heads.shared, heads.shared, queries, start)
    return kernel.finish(kernel.host_rows() * heads.kv)
