"""Attention over the paged KV cache: one kernel for decode and few rows, and one for prefill."""

from dataclasses import dataclass

from qcompile.compiler.backends.common.dispatch_groups import Heads
from qcompile.compiler.backends.gpu.common.kernel import FlatArray, GpuKernel
from qcompile.compiler.backends.gpu.common.operands import RUN
from qcompile.compiler.backends.gpu.common.platforms import Platform
from qcompile.compiler.backends.gpu.tensor_cores import activations, ptx
from qcompile.compiler.backends.gpu.tensor_cores.activations import RUN_ITEM
from qcompile.compiler.backends.gpu.tensor_cores.cache import Projections, TensorCoreCache
from qcompile.compiler.backends.gpu.tensor_cores.softmax import (
    LARGEST_NARROW_HEAD,
    MASKED,
    POSITIONS,
    TILE,
    Column,
    Partial,
    RunningSoftmax,
    merge,
    partial_floats,
    read_partial,
)
from qcompile.compiler.backends.gpu.tensor_cores.warps import MULTIPROCESSORS, WarpKernel
from qcompile.compiler.mlir.builder import F16, F32, I32, INDEX, Value
from qcompile.compiler.mlir.tensors import Shape, TensorType

_MOST_UNSPLIT = 256
"""Up to this many positions, reading on takes less time than merging splits."""
_MOST_SPLITS = 16
_PREFILL_WARPS = 4


@dataclass(frozen=True)
class Rotation:
    scale: float
    channels: int


class _Output:
    """Declares the result: f32 rows, or packed ones for a matmul.

    Packed rows need no scale, since a mean of f16 values is within f16's range.
    """

    def __init__(self, kernel: WarpKernel, heads: Heads, is_packed: bool) -> None:
        width = heads.queries * heads.size
        self._kernel = kernel
        self._heads = heads
        self._is_packed = is_packed
        self._rows = (
            kernel.output_rows(width // 2, item=RUN_ITEM) if is_packed else kernel.output_rows(width, item=F32 * 4)
        )

    def write(self, row: Value, head: Value, run: Value, whole: Partial) -> None:
        factor = whole.total.like(1.0) / whole.total.apply("arith.maximumf", 1e-35)
        numbers = [number * factor for number in whole.sums]
        run += head * (self._heads.size // RUN)
        if self._is_packed:
            activations.write_run(self._kernel, self._rows, row, run, activations.pack_run(numbers, F16))
            return
        start = row.to(INDEX) * (self._heads.queries * self._heads.size // 4) + run.to(INDEX) * 2
        self._rows[start] = numbers[:4]
        self._rows[start + 1] = numbers[4:]


def can_pack_result(heads: Heads) -> bool:
    return heads.cache.element == F16 and heads.queries * heads.size % activations.STEP == 0


def _heads_per_block(heads: Heads) -> int:
    return max(count for count in range(1, TILE + 1) if heads.shared % count == 0)


def blocks_per_row(heads: Heads) -> int:
    """In each split."""
    return heads.queries // _heads_per_block(heads)


def counters_kernel(name: str, platform: Platform, leading: Shape, count: int) -> str:
    """(positions) -> that many zeros for each row. Attention leaves them zero, so all layers use the same."""
    kernel = GpuKernel(name, platform, leading)
    kernel.input_rows(item=I32)
    counters = kernel.output_rows(count, item=I32)
    with kernel.each(count) as at:
        counters[kernel.workgroup(0) * count + at] = kernel.code.constant(0, I32)
    return kernel.finish(kernel.host_rows())


def attend_rows_kernel(
    name: str,
    platform: Platform,
    leading: Shape,
    heads: Heads,
    rotation: Rotation | None,
    bias: TensorType | None,
    is_packed: bool,
) -> str:
    """(scaled queries, cache, positions, sequences, page table, [bias,] counters) -> (counters, result, scratch)

    Given a rotation, it does `store_kernel`'s work too. It then takes query, key, value, [cos, sin] in place of the
    scaled queries, and its first result is the cache. No two rows may then be of the same sequence.
    """
    warps, resident_blocks = _row_blocks(heads, is_one_row=rotation is not None)
    kernel = WarpKernel(name, platform, leading, warps, resident_blocks)
    attend = _AttendRow(kernel, heads, rotation, bias, is_packed, resident_blocks)
    with kernel.code.when(attend.split < attend.splits):
        attend.compute()
    return kernel.finish(blocks_per_row(heads), attend.launched_splits, kernel.host_rows())


def _row_blocks(heads: Heads, *, is_one_row: bool) -> tuple[int, int]:
    """A block's warps, and how many blocks have the registers to share a multiprocessor.

    One row has few blocks, so they are large.
    """
    if heads.size <= LARGEST_NARROW_HEAD // 2:
        return (8, 2) if is_one_row else (4, 4)
    return (8, 1) if is_one_row or heads.size > LARGEST_NARROW_HEAD else (4, 3)


class _AttendRow:
    """A block has one row, query heads that share their keys, and one *split*: a stretch of the sequence.

    Its warps take turns at 16 positions. Of several splits, the one that ends last merges them all.
    """

    def __init__(
        self,
        kernel: WarpKernel,
        heads: Heads,
        rotation: Rotation | None,
        bias: TensorType | None,
        is_packed: bool,
        resident_blocks: int,
    ) -> None:
        self._kernel = kernel
        self._heads = heads
        self._count = _heads_per_block(heads)
        self._first_head = kernel.block(0) * self._count
        self.split = kernel.block(1)
        self._row = kernel.block(2)

        self._queries = (
            Projections(kernel, heads, rotation.scale, rotation.channels)
            if rotation
            else kernel.input_rows(heads.queries, heads.size, item=F32 * 4)
        )
        blocks = blocks_per_row(heads)
        room = max(1, MULTIPROCESSORS * resident_blocks // blocks)
        self._most_splits = min(room, _MOST_SPLITS)
        self.launched_splits = (kernel.host.index(room) // kernel.host_rows()).max(1).min(_MOST_SPLITS)
        self._cache = TensorCoreCache(kernel, heads, self._first_head // heads.shared, updated=rotation is not None)
        self._softmax = RunningSoftmax(kernel, heads, self._cache, kernel.input(bias) if bias else None, tiles=1)
        self._counters = ptx.address_of(kernel.input(TensorType((None, blocks), I32), updated=True))
        self._output = _Output(kernel, heads, is_packed)
        self._scratch = ptx.address_of(kernel.output_rows(self._most_splits, heads.queries, partial_floats(heads)))

        self._position = self._cache.positions[self._row]
        self._first = self._softmax.first_seen(self._position)
        seen = self._position + 1 - self._first
        allowed = kernel.pass_size(self.launched_splits).to(I32)
        self._stride = kernel.warps * POSITIONS
        self._stretch = (seen > _MOST_UNSPLIT).select(
            seen.ceil_div(allowed * self._stride) * self._stride, _MOST_UNSPLIT
        )
        self.splits = seen.ceil_div(self._stretch)

    def compute(self) -> None:
        kernel, heads, softmax = self._kernel, self._heads, self._softmax
        self._read_queries()
        start = self._first + self.split * self._stretch
        end = (start + self._stretch).min(self._position + 1)
        columns = [[Column(self._row, self._position)] * 2]
        sequence = self._cache.sequences[self._row]
        with kernel.code.loop(
            start + kernel.warp * POSITIONS, end, self._stride, carry=softmax.state, unroll=1
        ) as first:
            softmax.add_positions(sequence, first.to(I32), self._position, columns)

        by_warp = kernel.shared(kernel.warps * self._count * partial_floats(heads) // 2, F32 * 2)
        softmax.write(by_warp, kernel.warp * self._count, self._count)
        kernel.barrier()
        runs = heads.size // RUN
        is_merging = kernel.thread_number < self._count * runs
        query, run = kernel.thread_number // runs, kernel.thread_number % runs
        with kernel.code.when(is_merging):
            merged = merge(
                [read_partial(by_warp, heads, query + warp * self._count, run) for warp in range(kernel.warps)]
            )
            with kernel.code.when(self.splits.equals(1)):
                self._output.write(self._row, self._first_head + query, run, merged)
            with kernel.code.when(self.splits > 1):
                self._publish(merged, query, run)
        with kernel.code.when(self.splits > 1):
            is_last = self._is_last_to_end()
            with kernel.code.when(is_last & is_merging):
                ptx.fence(kernel.code)
                self._output.write(self._row, self._first_head + query, run, self._merge_splits(query, run))

    def _read_queries(self) -> None:
        kernel, heads = self._kernel, self._heads
        own = kernel.quad.min(self._count - 1)
        if isinstance(self._queries, FlatArray):
            self._softmax.add_queries(self._queries, self._row * heads.queries + self._first_head + own)
            return
        with kernel.code.when((self.split + 1).equals(self.splits)):  # Only the last split reads the new position.
            self._queries.store(self._cache, self._row, self._first_head // heads.shared)
        queries = kernel.shared(self._count * heads.size // 4, F32 * 4)
        self._queries.copy_queries(self._row, self._first_head, self._count, queries, kernel.integer(0))
        kernel.barrier()
        self._softmax.add_queries(queries, own)

    def _record(self, split: Value, query: Value) -> Value:
        """The address of a split's partial result."""
        place = (self._row * self._most_splits + split) * self._heads.queries + self._first_head + query
        return ptx.advance(self._scratch, place, 4 * partial_floats(self._heads))

    def _publish(self, partial: Partial, query: Value, run: Value) -> None:
        record = self._record(self.split, query)
        for at in (0, 4):
            ptx.store(ptx.advance(record, run, 4 * RUN), partial.sums[at : at + 4], offset=4 * at)
        ptx.store(record, [partial.largest, partial.total], run.equals(0), 4 * self._heads.size)
        ptx.fence(self._kernel.code)

    def _is_last_to_end(self) -> Value:
        kernel = self._kernel
        earlier = kernel.shared(1, I32)
        kernel.barrier()
        with kernel.code.when(kernel.thread.equals(0)):
            counter = ptx.advance(self._counters, self._row * blocks_per_row(self._heads) + kernel.block(0), 4)
            ptx.fence(kernel.code)
            earlier[0] = ptx.count_arrival(counter, self.splits - 1)
            ptx.fence(kernel.code)
        kernel.barrier()
        return (earlier[0] + 1).equals(self.splits)

    def _merge_splits(self, query: Value, run: Value) -> Partial:
        """Always in the same order, whichever block does it. A few splits' loads are in flight at a time."""
        kernel, together = self._kernel, min(self._most_splits, 4)
        state = [kernel.code.constant(MASKED, F32), *kernel.zeros(1 + RUN)]
        with kernel.code.loop(0, self.splits, together, carry=state, unroll=1) as first:
            partials = [self._read_split(first.to(I32) + at, query, run) for at in range(together)]
            merged = merge([Partial(state[0], state[1], state[2:]), *partials])
            state[:] = merged.largest, merged.total, *merged.sums
        return Partial(state[0], state[1], state[2:])

    def _read_split(self, split: Value, query: Value, run: Value) -> Partial:
        record = self._record(split.min(self.splits - 1), query)
        how: ptx.Loading = "from other blocks"
        largest, total = ptx.load(record, 8, 4 * self._heads.size, F32, how)
        sums = [each for at in (0, 16) for each in ptx.load(ptx.advance(record, run, 4 * RUN), 16, at, F32, how)]
        total, *sums = ((split < self.splits).select(number, 0.0) for number in (total, *sums))
        return Partial(largest, total, sums)


def attend_tiles_kernel(
    name: str, platform: Platform, leading: Shape, heads: Heads, bias: TensorType | None, is_packed: bool
) -> str:
    """(scaled queries, cache, positions, sequences, page table, [bias]) -> result

    A key head's queries are numbered through its query heads and then through the rows. A warp takes a few tiles of
    them, and goes through each sequence that they are of. A block's warps read much the same pages, through L1.
    """
    kernel = WarpKernel(name, platform, leading, _PREFILL_WARPS)
    tiles = 2 if heads.size <= LARGEST_NARROW_HEAD else 1
    count = tiles * TILE
    key_head = kernel.block(0) % heads.kv
    queries = kernel.input_rows(heads.queries, heads.size, item=F32 * 4)
    cache = TensorCoreCache(kernel, heads, key_head)
    softmax = RunningSoftmax(kernel, heads, cache, kernel.input(bias) if bias else None, tiles)
    output = _Output(kernel, heads, is_packed)

    all_queries = kernel.row_count * heads.shared
    last_block = (all_queries - 1) // (_PREFILL_WARPS * count)
    # The last rows see the most positions, so they start first.
    first_query = ((last_block - kernel.block(0) // heads.kv) * _PREFILL_WARPS + kernel.warp) * count

    def row_of(query: Value) -> Value:
        return (first_query + query).min(all_queries - 1) // heads.shared

    def head_of(query: Value) -> Value:
        return key_head * heads.shared + (first_query + query) % heads.shared

    by_warp = kernel.shared(_PREFILL_WARPS * count * partial_floats(heads) // 2, F32 * 2)
    with kernel.code.when(first_query < all_queries):
        for tile in range(tiles):
            own = kernel.quad + tile * TILE
            softmax.add_queries(queries, row_of(own) * heads.queries + head_of(own))
        column_rows = [[row_of(kernel.in_quad * 2 + (tile * TILE + at)) for at in range(2)] for tile in range(tiles)]
        _attend_each_sequence(kernel, cache, softmax, row_of(kernel.lane % count), column_rows)

        softmax.write(by_warp, kernel.warp * count, count)
        ptx.sync_warp(kernel.code)
        runs = heads.size // RUN
        with kernel.code.loop(kernel.lane, (all_queries - first_query).min(count) * runs, ptx.WARP) as index:
            query, run = index.to(I32) // runs, index.to(I32) % runs
            whole = read_partial(by_warp, heads, kernel.warp * count + query, run)
            output.write(row_of(query), head_of(query), run, whole)
    return kernel.finish((kernel.host_rows() * heads.shared).ceil_div(_PREFILL_WARPS * count) * heads.kv)


def _attend_each_sequence(
    kernel: WarpKernel, cache: TensorCoreCache, softmax: RunningSoftmax, lane_row: Value, column_rows: list[list[Value]]
) -> None:
    """The first query of each sequence leads a loop over its positions, in which other sequences' are masked."""
    lane_sequence, lane_position = cache.sequences[lane_row], cache.positions[lane_row]
    with kernel.code.loop(0, len(column_rows) * TILE, carry=softmax.state, unroll=1) as index:
        query = index.to(I32)
        sequence = ptx.from_lane(lane_sequence, query)
        is_alike = lane_sequence.equals(sequence)
        is_leader = ptx.warp_extreme("min", is_alike.select(kernel.lane, ptx.WARP)).equals(query)
        newest = ptx.warp_extreme("max", is_alike.select(lane_position, 0))
        oldest = ptx.warp_extreme("min", is_alike.select(lane_position, newest))
        columns = [
            [Column(row, cache.sequences[row].equals(sequence).select(cache.positions[row], -1)) for row in rows]
            for rows in column_rows
        ]
        end = is_leader.select(newest + 1, 0)
        with kernel.code.loop(softmax.first_seen(oldest), end, POSITIONS, carry=softmax.state, unroll=1) as first:
            softmax.add_positions(sequence, first.to(I32), newest, columns)
