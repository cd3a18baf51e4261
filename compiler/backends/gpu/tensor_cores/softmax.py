"""A warp's running softmax over the KV cache, with both of its products on the tensor cores.

The cache is `mma`'s left operand, 16 positions at a time, and a *tile* of 8 queries is its right one. So the few
query heads that share a key head fill a tile in decode, and rows fill several in prefill. Lane 4g + t gets the scores
of queries 2t and 2t + 1, which are called its *columns*. Scores are in base 2: a weight is `2 ** (score - largest)`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from qcompile.compiler.backends.common.dispatch_groups import Heads
from qcompile.compiler.backends.gpu.common.kernel import FlatArray
from qcompile.compiler.backends.gpu.common.operands import RUN
from qcompile.compiler.backends.gpu.tensor_cores import ptx
from qcompile.compiler.backends.gpu.tensor_cores.activations import f16_scale, running_max_magnitude
from qcompile.compiler.backends.gpu.tensor_cores.cache import KEYS, QUERY_ITEM, VALUES, ChannelShare, TensorCoreCache
from qcompile.compiler.backends.gpu.tensor_cores.warps import QUAD_LANES, WarpKernel
from qcompile.compiler.backends.gpu.tensor_cores.weights import pair_halves
from qcompile.compiler.mlir.builder import F32, INDEX, Value
from qcompile.compiler.mlir.functions import soft_capped
from qcompile.runtime.artifact.paging import PAGE_SIZE

TILE = 8
"""The queries in a tile."""
POSITIONS = 16
"""The positions that a warp adds at a time."""
LARGEST_NARROW_HEAD = 128
"""The limit past which a head leaves no registers for a second tile, or for loading keys and values together."""
MASKED = -1e30
"""The score of a position that a query does not see."""
PARTIAL_ITEM = F32 * 2
"""The type in which partial results pass through shared memory."""

_COLUMNS = 2
_QUADS = ptx.WARP // QUAD_LANES
_WITHIN_QUAD = (1, 2)
_ACROSS_QUADS = (4, 8, 16)
_VALUE_POSITIONS = (0, 1, 8, 9)
"""The positions whose values lane 4g + t holds in `mma`'s left operand, counted from 2t."""

# Where the parts of a tile's state start. Within each, the lane's two columns alternate.
_LARGEST = 0
_TOTAL = 2
_SUMS = 4


@dataclass(frozen=True)
class QueryTile:
    """A lane's part of a tile of queries."""

    pairs: list[Value]
    """The lane's channels of query g, as pairs of f16."""
    scales: list[Value]
    """The scales of the lane's two columns."""


@dataclass(frozen=True)
class Column:
    """What a lane needs to mask the scores of one of its columns."""

    row: Value
    last_seen: Value
    """The last position that the query sees, or -1 if it belongs to another sequence."""


@dataclass(frozen=True)
class Partial:
    """Eight channels (a run) of one query's result, over some of the positions, and not yet normalized."""

    largest: Value
    """The score that has a weight of 1."""
    total: Value
    """The sum of the weights."""
    sums: list[Value]
    """The weighted sums of the values."""

    @classmethod
    def from_state(cls, state: Sequence[Value]) -> "Partial":
        return cls(largest=state[0], total=state[1], sums=list(state[2:]))

    def as_state(self) -> list[Value]:
        """Return the fields as a list, for a loop to carry."""
        return [self.largest, self.total, *self.sums]


def partial_floats(heads: Heads) -> int:
    """Return the size of a query's partial result in memory: its sums, its largest score, its total, and padding."""
    return heads.size + 4


def partial_items(heads: Heads) -> int:
    """Return the size of a query's partial result in `PARTIAL_ITEM`s."""
    return partial_floats(heads) // PARTIAL_ITEM.lanes


def merge(partials: Sequence[Partial]) -> Partial:
    """Combine partial results over different positions, by rescaling each to the largest score of all."""
    largest = partials[0].largest
    for partial in partials[1:]:
        largest = largest.apply("arith.maxnumf", partial.largest)
    total = largest.like(0.0)
    sums = [total] * RUN
    for partial in partials:
        share = ptx.exp2(partial.largest - largest)
        total = partial.total.fma(share, total)
        sums = [own.fma(share, so_far) for own, so_far in zip(partial.sums, sums, strict=True)]
    return Partial(largest=largest, total=total, sums=sums)


def read_partial(memory: FlatArray, heads: Heads, query: Value, run: Value) -> Partial:
    """Load a run of a partial result that `RunningSoftmax.write` has stored."""
    items_in_run = RUN // PARTIAL_ITEM.lanes
    start = query * partial_items(heads)
    largest, total = memory[start + heads.size // PARTIAL_ITEM.lanes].scalars()
    sums = []
    for item in range(items_in_run):
        sums += memory[start + run * items_in_run + item].scalars()
    return Partial(largest=largest, total=total, sums=sums)


class RunningSoftmax:
    """Emits a warp's attention: `add_queries` for each tile, then `add_positions` in a loop, and last `write`."""

    def __init__(
        self, kernel: WarpKernel, heads: Heads, cache: TensorCoreCache, bias: FlatArray | None, tiles: int
    ) -> None:
        self._kernel = kernel
        self._heads = heads
        self._cache = cache
        self._bias = bias
        self._key_share = ChannelShare(cache=heads.stored, lanes=QUAD_LANES, lane=kernel.in_quad)
        self._value_share = ChannelShare(cache=heads.stored, lanes=_QUADS, lane=kernel.quad)
        self._tiles: list[QueryTile] = []
        self._state_per_tile = _SUMS + _COLUMNS * heads.size // _QUADS
        largest_scores = [kernel.code.constant(MASKED, F32)] * _COLUMNS
        totals_and_sums = kernel.zeros(self._state_per_tile - _COLUMNS)
        self.state = (largest_scores + totals_and_sums) * tiles
        """What a loop must carry. For each tile: its columns' largest scores, their total weights, and the sums."""

    def add_queries(self, queries: FlatArray, query: Value) -> None:
        """Read the next tile from an array `[queries, head size]`. `query` is that of the lane's quad."""
        kernel = self._kernel
        per_item = QUERY_ITEM.lanes
        start = query * (self._heads.size // per_item) + self._key_share.first_channel() // per_item
        numbers = []
        for channel in self._key_share.channels[::per_item]:
            numbers += queries[start + channel // per_item].scalars()

        largest = ptx.warp_reduce("maxnumf", running_max_magnitude(numbers, kernel.zero()), _WITHIN_QUAD)
        scale, inverse_scale = f16_scale(largest)
        numbers = [number * inverse_scale for number in numbers]
        scales = []
        for column in range(_COLUMNS):
            its_quad = kernel.in_quad * _COLUMNS + column
            scales.append(ptx.from_lane(scale, its_quad * QUAD_LANES))
        pairs = [ptx.pack_pair(even, odd) for even, odd in zip(numbers[::2], numbers[1::2], strict=True)]
        self._tiles.append(QueryTile(pairs=pairs, scales=scales))

    def first_seen(self, position: Value) -> Value:
        """Return the first position that a query's window holds, rounded down to where `add_positions` may start."""
        window = self._heads.window
        if not window:
            return position.like(0)
        return ((position + 1).max(window) - window) & -POSITIONS

    def add_positions(self, sequence: Value, first: Value, newest: Value, columns: Sequence[Sequence[Column]]) -> None:
        """Add the 16 positions from `first` on to the state. `columns` has the lane's two for each tile.

        The cache may hold anything past `newest`, so that position is read in the place of later ones.
        """
        kernel = self._kernel
        cache = self._cache
        page = cache.page_of(sequence, first)
        positions = [first + kernel.quad + offset for offset in (0, POSITIONS // 2)]  # Those that the lane scores.
        slots = [position.min(newest) % PAGE_SIZE for position in positions]
        is_narrow = self._heads.size <= LARGEST_NARROW_HEAD

        upper_key, lower_key = (cache.load(page, KEYS, slot, self._key_share) for slot in slots)
        values = self._load_values(page, first, newest) if is_narrow else []
        key_scales = [cache.load_scale(page, KEYS, slot) for slot in slots]
        value_scales = [cache.load_scale(page, VALUES, slot) for slot in slots]
        ptx.sync_warp(kernel.code)
        products = self._multiply_keys(cache.pairs(upper_key), cache.pairs(lower_key))
        if not is_narrow:
            values = self._load_values(page, first, newest)

        weights = []
        for tile, queries in enumerate(self._tiles):
            by_column = []
            for parity, column in enumerate(columns[tile]):
                scores = []
                column_products = products[tile][parity::_COLUMNS]
                for product, scale, position in zip(column_products, key_scales, positions, strict=True):
                    scores.append(self._score(product * queries.scales[parity], scale, position, column))
                by_column.append(self._weigh(tile, parity, scores, value_scales))
            # The weights lie as `mma`'s sums do. Transposed, they are a right operand.
            weights.append([ptx.transpose(ptx.pack_pair(even, odd)) for even, odd in zip(*by_column, strict=True)])
        self._add_values([cache.pairs(words) for words in values], weights)

    def _load_values(self, page: Value, first: Value, newest: Value) -> list[list[Value]]:
        """Start the loads for the lane's share of the values at its four positions."""
        values = []
        for offset in _VALUE_POSITIONS:
            position = first + self._kernel.in_quad * 2 + offset
            values.append(self._cache.load(page, VALUES, position.min(newest) % PAGE_SIZE, self._value_share))
        return values

    def _multiply_keys(self, upper: list[Value], lower: list[Value]) -> list[list[Value]]:
        """Return each tile's four products with the keys, of which the lane has those at positions g and g + 8."""
        products = [self._kernel.zeros(ptx.MMA_SUMS) for _ in self._tiles]
        for pair in range(0, len(upper), 2):
            left = [upper[pair], lower[pair], upper[pair + 1], lower[pair + 1]]
            for tile, queries in enumerate(self._tiles):
                products[tile] = ptx.mma(left, queries.pairs[pair : pair + 2], products[tile])
        return products

    def _score(self, product: Value, key_scale: Value | None, position: Value, column: Column) -> Value:
        """Turn the product of a query and a key into a score in base 2: scaled, capped, biased and masked."""
        if key_scale:
            product *= key_scale
        score = soft_capped(product, self._heads.softcap, ptx.exp, ptx.divide)
        if self._bias:
            safe_position = position.min(column.last_seen.max(0))
            score += self._bias[column.row.to(INDEX) * self._bias.shape[2] + safe_position.to(INDEX)]
        is_seen = position <= column.last_seen
        if self._heads.window:
            is_seen &= position + self._heads.window > column.last_seen
        return is_seen.select(score * ptx.LOG2_E, MASKED)

    def _weigh(self, tile: int, column: int, scores: list[Value], value_scales: list[Value | None]) -> list[Value]:
        """Update a column's state, and return its weights for the values as they are stored.

        A quantized value's scale counts as part of its score, so that the weights stay within f16's range.
        """
        state = self.state
        start = tile * self._state_per_tile + column
        end = (tile + 1) * self._state_per_tile
        stored_scores = []
        for score, scale in zip(scores, value_scales, strict=True):
            stored_scores.append(score + ptx.log2(scale) if scale else score)

        largest = stored_scores[0].apply("arith.maxnumf", stored_scores[1])
        largest = ptx.warp_reduce("maxnumf", largest, _ACROSS_QUADS)
        largest = largest.apply("arith.maxnumf", state[start + _LARGEST])
        decay = ptx.exp2(state[start + _LARGEST] - largest)
        state[start + _LARGEST] = largest
        for index in range(start + _TOTAL, end, _COLUMNS):
            state[index] *= decay

        weights = [_weight(score, largest) for score in scores]
        state[start + _TOTAL] += weights[0] + weights[1]
        if self._heads.stored.is_quantized:
            return [_weight(score, largest) for score in stored_scores]
        return weights

    def _add_values(self, values: list[list[Value]], weights: list[list[Value]]) -> None:
        """Add the weighted values to each tile's sums. Two neighbouring channels are rows g and g + 8 of an operand."""
        for pair, by_position in enumerate(zip(*values, strict=True)):
            left = []
            for first, second in (by_position[:2], by_position[2:]):
                left += [pair_halves(first, second, channel) for channel in range(2)]
            for tile, right in enumerate(weights):
                start = tile * self._state_per_tile + _SUMS + pair * ptx.MMA_SUMS
                accumulators = slice(start, start + ptx.MMA_SUMS)
                self.state[accumulators] = ptx.mma(left, right, self.state[accumulators])

    def write(self, memory: FlatArray, first_query: Value, queries: int) -> None:
        """Store the partial results of the warp's first so many queries, in an array of `PARTIAL_ITEM`s."""
        kernel = self._kernel
        share = self._value_share
        per_item = PARTIAL_ITEM.lanes
        for tile in range(len(self._tiles)):
            tile_state = self.state[tile * self._state_per_tile : (tile + 1) * self._state_per_tile]
            for column in range(_COLUMNS):
                largest, lane_total, *sums = tile_state[column::_COLUMNS]
                total = ptx.warp_reduce("addf", lane_total, _ACROSS_QUADS)
                query = kernel.in_quad * _COLUMNS + (tile * TILE + column)
                start = (first_query + query) * partial_items(self._heads)
                with kernel.code.when(query < queries):
                    for first in range(0, len(sums), per_item):
                        index = start + share.first_channel() // per_item + share.channels[first] // per_item
                        memory[index] = sums[first : first + per_item]
                    with kernel.code.when(kernel.quad.equals(0)):
                        memory[start + self._heads.size // per_item] = [largest, total]


def _weight(score: Value, largest: Value) -> Value:
    """Return a score's weight. That of a masked one is 0, even if all scores so far are masked."""
    return (score < MASKED / 2).select(score.like(0.0), ptx.exp2(score - largest))
