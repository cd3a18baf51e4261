"""A warp's running softmax over the KV cache, with both of its products on the tensor cores.

The cache is `mma`'s left operand, 16 positions at a time, and a *tile* of 8 queries is its right one. So the few
query heads that share a key head fill a tile in decode, and rows fill several in prefill. Scores are powers of 2.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from qcompile.compiler.backends.common.dispatch_groups import Heads
from qcompile.compiler.backends.gpu.common.kernel import FlatArray
from qcompile.compiler.backends.gpu.common.operands import RUN
from qcompile.compiler.backends.gpu.tensor_cores import ptx
from qcompile.compiler.backends.gpu.tensor_cores.activations import largest_magnitude, scale_for
from qcompile.compiler.backends.gpu.tensor_cores.cache import KEYS, VALUES, Share, TensorCoreCache
from qcompile.compiler.backends.gpu.tensor_cores.warps import WarpKernel
from qcompile.compiler.backends.gpu.tensor_cores.weights import pair_halves
from qcompile.compiler.mlir.builder import F32, INDEX, Value
from qcompile.compiler.mlir.functions import soft_capped
from qcompile.runtime.artifact.paging import PAGE_SIZE

TILE = 8
POSITIONS = 16
LARGEST_NARROW_HEAD = 128
"""A wider head leaves no registers for a second tile, or for loading keys and values together."""

MASKED = -1e30
_ACROSS_QUADS = (4, 8, 16)


@dataclass(frozen=True)
class QueryTile:
    pairs: list[Value]
    """Of the query with the number of this lane's quad."""
    scales: list[Value]
    """Of queries 2t and 2t + 1, whose scores lane 4g + t gets. Call those the lane's *columns*."""


@dataclass(frozen=True)
class Column:
    row: Value
    last_seen: Value
    """A position, or -1 if the query belongs to another sequence."""


@dataclass(frozen=True)
class Partial:
    """A run of one query's result, over some of the positions."""

    largest: Value
    """The score that has a weight of 1."""
    total: Value
    sums: list[Value]


def partial_floats(heads: Heads) -> int:
    """In memory, a query's sums are followed by its largest score, its total weight, and padding."""
    return heads.size + 4


def merge(partials: Sequence[Partial]) -> Partial:
    largest = partials[0].largest
    for partial in partials[1:]:
        largest = largest.apply("arith.maxnumf", partial.largest)
    merged = [largest.like(0.0)] * (1 + RUN)
    for partial in partials:
        share = ptx.exp2(partial.largest - largest)
        merged = [own.fma(share, so_far) for own, so_far in zip([partial.total, *partial.sums], merged, strict=True)]
    return Partial(largest, total=merged[0], sums=merged[1:])


def read_partial(memory: FlatArray, heads: Heads, query: Value, run: Value) -> Partial:
    """From an array of float pairs."""
    start = query * (partial_floats(heads) // 2)
    largest, total = memory[start + heads.size // 2].scalars()
    sums = [number for at in range(RUN // 2) for number in memory[start + run * (RUN // 2) + at].scalars()]
    return Partial(largest, total, sums)


class RunningSoftmax:
    def __init__(
        self, kernel: WarpKernel, heads: Heads, cache: TensorCoreCache, bias: FlatArray | None, tiles: int
    ) -> None:
        self._kernel = kernel
        self._heads = heads
        self._cache = cache
        self._bias = bias
        self._key_share = Share(heads.stored, 4, kernel.in_quad)
        self._value_share = Share(heads.stored, 8, kernel.quad)
        self._tiles: list[QueryTile] = []
        self._tile_state = 4 + heads.size // 4
        self.state = ([kernel.code.constant(MASKED, F32)] * 2 + kernel.zeros(self._tile_state - 2)) * tiles
        """What a loop must carry. For each tile: its columns' largest scores, their total weights, and the sums."""

    def add_queries(self, queries: FlatArray, query: Value) -> None:
        """Read the next tile from `[queries, head_size]` floats in fours. `query` is that of the lane's quad."""
        kernel, share = self._kernel, self._key_share
        start = query * (self._heads.size // 4) + share.first_channel // 4
        numbers = [number for channel in share.channels[::4] for number in queries[start + channel // 4].scalars()]
        scale, shrink = scale_for(ptx.across_lanes("maxnumf", largest_magnitude(numbers, *kernel.zeros(1)), (1, 2)))
        numbers = [number * shrink for number in numbers]
        scales = [ptx.from_lane(scale, (kernel.in_quad * 2 + column) * 4) for column in range(2)]
        self._tiles.append(QueryTile(list(map(ptx.pack_pair, numbers[::2], numbers[1::2])), scales))

    def first_seen(self, position: Value) -> Value:
        """Rounded down to where `add_positions` may start."""
        window = self._heads.window
        return ((position + 1).max(window) - window) & -POSITIONS if window else position.like(0)

    def add_positions(self, sequence: Value, first: Value, newest: Value, columns: Sequence[Sequence[Column]]) -> None:
        """Add 16 positions. The cache may hold anything past `newest`, so that one is read in their place."""
        kernel, cache = self._kernel, self._cache
        page = cache.page_of(sequence, first)
        positions = [first + kernel.quad + 8 * half for half in range(2)]
        slots = [position.min(newest) % PAGE_SIZE for position in positions]

        def load_values() -> list[list[Value]]:
            own = (first + kernel.in_quad * 2 + at for at in (0, 1, 8, 9))
            return [cache.load(page, VALUES, each.min(newest) % PAGE_SIZE, self._value_share) for each in own]

        keys = [cache.load(page, KEYS, slot, self._key_share) for slot in slots]
        values = load_values() if self._heads.size <= LARGEST_NARROW_HEAD else None
        key_scales, value_scales = ([cache.load_scale(page, side, slot) for slot in slots] for side in (KEYS, VALUES))
        ptx.sync_warp(kernel.code)
        products = self._multiply_keys(*map(cache.pairs, keys))
        if values is None:
            values = load_values()

        weights = []
        for number, tile in enumerate(self._tiles):
            by_column = []
            for at, column in enumerate(columns[number]):
                scores = [
                    self._score(product * tile.scales[at], scale, position, column)
                    for product, scale, position in zip(products[number][at::2], key_scales, positions, strict=True)
                ]
                by_column.append(self._weigh(number, at, scores, value_scales))
            weights.append([ptx.transpose(pairs) for pairs in map(ptx.pack_pair, *by_column)])
        self._add_values(list(map(cache.pairs, values)), weights)

    def _multiply_keys(self, upper: list[Value], lower: list[Value]) -> list[list[Value]]:
        products = [self._kernel.zeros(4) for _ in self._tiles]
        for at in range(0, len(upper), 2):
            left = upper[at], lower[at], upper[at + 1], lower[at + 1]
            for number, tile in enumerate(self._tiles):
                products[number] = ptx.mma(left, tile.pairs[at : at + 2], products[number])
        return products

    def _score(self, product: Value, key_scale: Value | None, position: Value, column: Column) -> Value:
        score = soft_capped(product * key_scale if key_scale else product, self._heads.softcap, ptx.exp, ptx.divide)
        if self._bias:
            seen = position.min(column.last_seen.max(0))
            score += self._bias[column.row.to(INDEX) * self._bias.shape[2] + seen.to(INDEX)]
        is_seen = position <= column.last_seen
        if self._heads.window:
            is_seen &= position + self._heads.window > column.last_seen
        return is_seen.select(score * ptx.LOG2_E, MASKED)

    def _weigh(self, tile: int, column: int, scores: list[Value], value_scales: list[Value | None]) -> list[Value]:
        """Update a column's state, and return its weights for the values as they are stored.

        A quantized value's scale counts as part of its score, so that the weights stay within f16's range.
        """
        state, start = self.state, tile * self._tile_state + column
        raised = [
            score + ptx.log2(scale) if scale else score for score, scale in zip(scores, value_scales, strict=True)
        ]
        largest = ptx.across_lanes("maxnumf", raised[0].apply("arith.maxnumf", raised[1]), _ACROSS_QUADS)
        largest = largest.apply("arith.maxnumf", state[start])
        decay = ptx.exp2(state[start] - largest)
        state[start] = largest
        for at in range(start + 2, (tile + 1) * self._tile_state, 2):
            state[at] *= decay

        def weight(score: Value) -> Value:
            return (score < MASKED / 2).select(score.like(0.0), ptx.exp2(score - largest))

        weights = list(map(weight, scores))
        state[start + 2] += weights[0] + weights[1]
        return list(map(weight, raised)) if self._heads.stored.is_quantized else weights

    def _add_values(self, values: list[list[Value]], weights: list[list[Value]]) -> None:
        """Two neighbouring channels are rows g and g + 8 of a left operand."""
        for pair, words in enumerate(zip(*values, strict=True)):
            left = [pair_halves(words[at], words[at + 1], channel) for at in (0, 2) for channel in range(2)]
            for tile, right in enumerate(weights):
                start = tile * self._tile_state + 4 + 4 * pair
                self.state[start : start + 4] = ptx.mma(left, right, self.state[start : start + 4])

    def write(self, memory: FlatArray, first_query: Value, queries: int) -> None:
        """Write the first so many queries' partial results to an array of float pairs."""
        kernel, share = self._kernel, self._value_share
        for tile in range(len(self._tiles)):
            for column in range(2):
                largest, total, *sums = self.state[tile * self._tile_state :][column : self._tile_state : 2]
                total = ptx.across_lanes("addf", total, _ACROSS_QUADS)
                query = kernel.in_quad * 2 + (tile * TILE + column)
                start = (first_query + query) * (partial_floats(self._heads) // 2)
                with kernel.code.when(query < queries):
                    for at, channel in enumerate(share.channels[::2]):
                        memory[start + share.first_channel // 2 + channel // 2] = sums[2 * at : 2 * at + 2]
                    with kernel.code.when(kernel.quad.equals(0)):
                        memory[start + self._heads.size // 2] = [largest, total]
