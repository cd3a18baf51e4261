"""Attention over the paged KV cache: one kernel for decode and few rows, and one for prefill."""

import math
from dataclasses import dataclass

from qcompile.compiler.backends.common.dispatch_groups import Heads
from qcompile.compiler.backends.gpu.common.kernel import FlatArray, GpuKernel
from qcompile.compiler.backends.gpu.common.operands import RUN
from qcompile.compiler.backends.gpu.common.platforms import Platform
from qcompile.compiler.backends.gpu.tensor_cores import activations, ptx
from qcompile.compiler.backends.gpu.tensor_cores.activations import RUN_ITEM
from qcompile.compiler.backends.gpu.tensor_cores.cache import QUERY_ITEM, Projections, TensorCoreCache
from qcompile.compiler.backends.gpu.tensor_cores.softmax import (
    LARGEST_NARROW_HEAD,
    MASKED,
    PARTIAL_ITEM,
    POSITIONS,
    TILE,
    Column,
    Partial,
    RunningSoftmax,
    merge,
    partial_floats,
    partial_items,
    read_partial,
)
from qcompile.compiler.backends.gpu.tensor_cores.warps import MULTIPROCESSORS, WarpKernel
from qcompile.compiler.mlir.builder import F16, F32, I32, INDEX, Value
from qcompile.compiler.mlir.tensors import Shape, TensorType

_MOST_UNSPLIT = 256
"""Up to this many positions, reading on takes less time than merging splits."""
_MOST_SPLITS = 16
_SPLITS_IN_FLIGHT = 4
_PREFILL_WARPS = 4
_FLOATS_AT_ONCE = 4
"""The floats that the widest load or store moves, which is half a run."""


@dataclass(frozen=True)
class Rotation:
    """What is done to new queries and keys before attention."""

    scale: float
    """The factor for the queries."""
    channels: int
    """How many of each head's channels are rotated."""


@dataclass(frozen=True)
class _Occupancy:
    warps: int
    resident_blocks: int
    """How many blocks have the registers to share a multiprocessor."""


class _Output:
    """Attention's result, which it declares: f32 rows, or packed ones for a matmul.

    Packed rows need no scale, since a mean of f16 values is within f16's range.
    """

    def __init__(self, kernel: WarpKernel, heads: Heads, sinks: FlatArray | None, is_packed: bool) -> None:
        self._kernel = kernel
        self._sinks = sinks
        self._heads = heads
        self._is_packed = is_packed
        self._width = heads.queries * heads.size
        if is_packed:
            self._rows = kernel.output_rows(self._width // 2, item=RUN_ITEM)
        else:
            self._rows = kernel.output_rows(self._width, item=F32 * _FLOATS_AT_ONCE)

    def write(self, row: Value, head: Value, run: Value, whole: Partial) -> None:
        """Normalize and store a run of one head's result, which must cover all its positions."""
        if self._sinks:
            one = whole.total.like(1.0)
            sink = Partial(largest=self._sinks[head] * math.log2(math.e), total=one, sums=[one.like(0.0)] * RUN)
            whole = merge([whole, sink])
        factor = whole.total.like(1.0) / whole.total.apply("arith.maximumf", 1e-35)
        numbers = [number * factor for number in whole.sums]
        run_in_row = run + head * (self._heads.size // RUN)
        if self._is_packed:
            activations.write_run(self._kernel, self._rows, row, run_in_row, activations.pack_run(numbers, F16))
            return
        start = row.to(INDEX) * (self._width // _FLOATS_AT_ONCE) + run_in_row.to(INDEX) * (RUN // _FLOATS_AT_ONCE)
        self._rows[start] = numbers[:_FLOATS_AT_ONCE]
        self._rows[start + 1] = numbers[_FLOATS_AT_ONCE:]


def can_pack_result(heads: Heads) -> bool:
    """Whether attention can write packed rows: its values must be f16, and a row must need no padding."""
    return heads.cache.element == F16 and heads.queries * heads.size % activations.STEP == 0


def _heads_per_block(heads: Heads) -> int:
    """Return the most query heads that fit in a tile, and divide those of a key head evenly."""
    return max(count for count in range(1, TILE + 1) if heads.shared % count == 0)


def blocks_per_row(heads: Heads) -> int:
    """Return how many blocks of `attend_rows_kernel` a row has in each split."""
    return heads.queries // _heads_per_block(heads)


def counters_kernel(name: str, platform: Platform, leading: Shape, count: int) -> str:
    """Generate the kernel that zeroes the counters with which `attend_rows_kernel` finds the last split to end.

    Operand: positions, only for their number. Result: zeros `[rows, count]`.

    Attention leaves the counters zero, so all layers use the same ones.
    """
    kernel = GpuKernel(name, platform, leading)
    kernel.input_rows(item=I32)
    counters = kernel.output_rows(count, item=I32)
    with kernel.each(count) as counter:
        counters[kernel.workgroup(0) * count + counter] = kernel.code.constant(0, I32)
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
    """Generate attention for decode and few rows, in which each row has blocks of its own.

    Operands: scaled queries, cache, positions, sequences, page table, [bias,] [sinks,] counters.
    Results: the counters, attention's result, and scratch memory for the splits.

    Given a rotation, it does `store_kernel`'s work too. It then takes query, key, value, [cos, sin] in place of the
    scaled queries, and its first result is the cache. No two rows may then be of the same sequence.
    """
    occupancy = _row_occupancy(heads, is_one_row=rotation is not None)
    kernel = WarpKernel(name, platform, leading, warps=occupancy.warps, resident_blocks=occupancy.resident_blocks)
    attend = _AttendRow(kernel, heads, rotation, bias, is_packed, occupancy.resident_blocks)
    with kernel.code.when(attend.split < attend.splits):
        attend.compute()
    return kernel.finish(blocks_per_row(heads), attend.launched_splits, kernel.host_rows())


def _row_occupancy(heads: Heads, *, is_one_row: bool) -> _Occupancy:
    """Choose the size of a block. One row has few blocks, so they are large. A wider head needs more registers."""
    is_small_head = heads.size <= LARGEST_NARROW_HEAD // 2
    if is_one_row or heads.size > LARGEST_NARROW_HEAD:
        return _Occupancy(warps=8, resident_blocks=2 if is_small_head else 1)
    return _Occupancy(warps=4, resident_blocks=4 if is_small_head else 3)


class _AttendRow:
    """Emits the body of `attend_rows_kernel`.

    A block has one row, query heads that share their keys, and one *split*: a stretch of the sequence.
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
        self._head_count = _heads_per_block(heads)
        self._first_head = kernel.block(0) * self._head_count
        self.split = kernel.block(1)
        self._row = kernel.block(2)

        blocks = blocks_per_row(heads)
        splits_to_fill_the_card = max(1, MULTIPROCESSORS * resident_blocks // blocks)
        self._most_splits = min(splits_to_fill_the_card, _MOST_SPLITS)

        self._queries: Projections | FlatArray
        if rotation:
            self._queries = Projections(kernel, heads, rotation.scale, rotation.channels)
        else:
            self._queries = kernel.input_rows(heads.queries, heads.size, item=QUERY_ITEM)
        splits_per_row = kernel.host.index(splits_to_fill_the_card) // kernel.host_rows()
        self.launched_splits = splits_per_row.max(1).min(_MOST_SPLITS)
        """How many splits the host launches for each row, not knowing the lengths of their sequences."""
        self._cache = TensorCoreCache(kernel, heads, self._first_head // heads.shared, updated=rotation is not None)
        self._softmax = RunningSoftmax(kernel, heads, self._cache, kernel.input(bias) if bias else None, tiles=1)
        sinks = kernel.input(heads.sinks) if heads.sinks else None
        self._counters = ptx.address_of(kernel.input(TensorType((None, blocks), I32), updated=True))
        self._output = _Output(kernel, heads, sinks, is_packed)
        self._scratch = ptx.address_of(kernel.output_rows(self._most_splits, heads.queries, partial_floats(heads)))

        self._position = self._cache.positions[self._row]
        self._first_seen = self._softmax.first_seen(self._position)
        seen_positions = self._position + 1 - self._first_seen
        launched_splits = kernel.pass_size(self.launched_splits).to(I32)
        self._stride = kernel.warps * POSITIONS
        is_long = seen_positions > _MOST_UNSPLIT
        strides_per_split = seen_positions.ceil_div(launched_splits * self._stride)
        self._split_length = is_long.select(strides_per_split * self._stride, _MOST_UNSPLIT)
        self.splits = seen_positions.ceil_div(self._split_length)
        """How many of the launched splits this row needs."""

    def compute(self) -> None:
        """Emit all of a block's work."""
        self._read_queries()
        self._attend_split()
        self._merge_and_write()

    def _read_queries(self) -> None:
        """Give the softmax its tile. With a rotation, first write the row's key and value to the cache."""
        kernel = self._kernel
        heads = self._heads
        quad_head = kernel.quad.min(self._head_count - 1)
        if isinstance(self._queries, FlatArray):
            self._softmax.add_queries(self._queries, self._row * heads.queries + self._first_head + quad_head)
            return
        with kernel.code.when((self.split + 1).equals(self.splits)):  # Only the last split reads the new position.
            self._queries.store(self._cache, self._row, self._first_head // heads.shared)
        queries = kernel.shared(self._head_count * heads.size // QUERY_ITEM.lanes, QUERY_ITEM)
        self._queries.copy_queries(self._row, self._first_head, self._head_count, queries, kernel.integer(0))
        kernel.barrier()
        self._softmax.add_queries(queries, quad_head)

    def _attend_split(self) -> None:
        """Emit the loop over this warp's share of the split's positions."""
        kernel = self._kernel
        start = self._first_seen + self.split * self._split_length
        end = (start + self._split_length).min(self._position + 1)
        column = Column(row=self._row, last_seen=self._position)
        sequence = self._cache.sequences[self._row]
        warp_start = start + kernel.warp * POSITIONS
        with kernel.code.loop(warp_start, end, self._stride, carry=self._softmax.state, unroll=1) as first:
            self._softmax.add_positions(sequence, first.to(I32), newest=self._position, columns=[[column, column]])

    def _merge_and_write(self) -> None:
        """Merge the warps' partial results, and then the splits'. A thread takes one run of one query."""
        kernel = self._kernel
        heads = self._heads
        by_warp = kernel.shared(kernel.warps * self._head_count * partial_items(heads), PARTIAL_ITEM)
        self._softmax.write(by_warp, first_query=kernel.warp * self._head_count, queries=self._head_count)
        kernel.barrier()

        runs = heads.size // RUN
        is_merging = kernel.thread_number < self._head_count * runs
        query = kernel.thread_number // runs
        run = kernel.thread_number % runs
        with kernel.code.when(is_merging):
            warps = range(kernel.warps)
            merged = merge([read_partial(by_warp, heads, query + warp * self._head_count, run) for warp in warps])
            with kernel.code.when(self.splits.equals(1)):
                self._output.write(self._row, self._first_head + query, run, merged)
            with kernel.code.when(self.splits > 1):
                self._publish(merged, query, run)

        with kernel.code.when(self.splits > 1):
            is_last = self._is_last_to_end()
            with kernel.code.when(is_last & is_merging):
                ptx.fence(kernel.code)
                self._output.write(self._row, self._first_head + query, run, self._merge_splits(query, run))

    def _partial_address(self, split: Value, query: Value) -> Value:
        """Return the address of a split's partial result for a query, in the scratch memory."""
        index = (self._row * self._most_splits + split) * self._heads.queries + self._first_head + query
        return ptx.advance(self._scratch, index, partial_floats(self._heads) * ptx.WORD_BYTES)

    def _publish(self, partial: Partial, query: Value, run: Value) -> None:
        """Store a run of this split's partial result where the other splits' blocks can read it."""
        address = self._partial_address(self.split, query)
        for first in range(0, RUN, _FLOATS_AT_ONCE):
            run_address = ptx.advance(address, run, RUN * ptx.WORD_BYTES)
            ptx.store(run_address, partial.sums[first : first + _FLOATS_AT_ONCE], offset=first * ptx.WORD_BYTES)
        after_sums = self._heads.size * ptx.WORD_BYTES
        ptx.store(address, [partial.largest, partial.total], condition=run.equals(0), offset=after_sums)
        ptx.fence(self._kernel.code)

    def _is_last_to_end(self) -> Value:
        """Count this split as ended, and return whether all the others had ended before it."""
        kernel = self._kernel
        ended_before = kernel.shared(1, I32)
        kernel.barrier()
        with kernel.code.when(kernel.thread.equals(0)):
            index = self._row * blocks_per_row(self._heads) + kernel.block(0)
            counter = ptx.advance(self._counters, index, ptx.WORD_BYTES)
            ptx.fence(kernel.code)
            ended_before[0] = ptx.count_arrival(counter, last=self.splits - 1)
            ptx.fence(kernel.code)
        kernel.barrier()
        return (ended_before[0] + 1).equals(self.splits)

    def _merge_splits(self, query: Value, run: Value) -> Partial:
        """Merge a run of all splits' partial results, always in the same order, whichever block does it."""
        kernel = self._kernel
        in_flight = min(self._most_splits, _SPLITS_IN_FLIGHT)
        masked = kernel.code.constant(MASKED, F32)
        zero = kernel.zero()
        state = Partial(largest=masked, total=zero, sums=[zero] * RUN).as_state()
        with kernel.code.loop(0, self.splits, in_flight, carry=state, unroll=1) as first:
            partials = [self._read_split(first.to(I32) + later, query, run) for later in range(in_flight)]
            state[:] = merge([Partial.from_state(state), *partials]).as_state()
        return Partial.from_state(state)

    def _read_split(self, split: Value, query: Value, run: Value) -> Partial:
        """Load a run of what a split has published. Past the last split, it has no weight."""
        address = self._partial_address(split.min(self.splits - 1), query)
        largest, total = _load_published(address, first=self._heads.size, count=2)
        sums = []
        for first in range(0, RUN, _FLOATS_AT_ONCE):
            run_address = ptx.advance(address, run, RUN * ptx.WORD_BYTES)
            sums += _load_published(run_address, first, count=_FLOATS_AT_ONCE)

        def if_split_exists(number: Value) -> Value:
            return (split < self.splits).select(number, 0.0)

        return Partial(largest=largest, total=if_split_exists(total), sums=[if_split_exists(number) for number in sums])


def _load_published(address: Value, first: int, count: int) -> list[Value]:
    """Load `count` floats that another block has written, starting `first` floats after the address."""
    return ptx.load(address, count * ptx.WORD_BYTES, offset=first * ptx.WORD_BYTES, type=F32, how="from other blocks")


def attend_tiles_kernel(
    name: str, platform: Platform, leading: Shape, heads: Heads, bias: TensorType | None, is_packed: bool
) -> str:
    """Generate attention for prefill, in which the queries of several rows share their loads of keys and values.

    Operands: scaled queries, cache, positions, sequences, page table, [bias,] [sinks].
    Result: `[rows, query heads * head size]`, as f32 or packed.

    A key head's queries are numbered through its query heads and then through the rows. A warp takes a few tiles of
    them, and goes through each sequence that they are of. A block's warps read much the same pages, through L1.
    """
    kernel = WarpKernel(name, platform, leading, _PREFILL_WARPS)
    tiles = 2 if heads.size <= LARGEST_NARROW_HEAD else 1
    warp_queries = tiles * TILE
    block_queries = _PREFILL_WARPS * warp_queries
    key_head = kernel.block(0) % heads.kv
    queries = kernel.input_rows(heads.queries, heads.size, item=QUERY_ITEM)
    cache = TensorCoreCache(kernel, heads, key_head)
    softmax = RunningSoftmax(kernel, heads, cache, bias=kernel.input(bias) if bias else None, tiles=tiles)
    output = _Output(kernel, heads, kernel.input(heads.sinks) if heads.sinks else None, is_packed)

    all_queries = kernel.row_count * heads.shared
    last_block = (all_queries - 1) // block_queries
    # The last rows see the most positions, so they start first.
    block = last_block - kernel.block(0) // heads.kv
    first_query = (block * _PREFILL_WARPS + kernel.warp) * warp_queries

    def row_of(query: Value) -> Value:
        return (first_query + query).min(all_queries - 1) // heads.shared

    def head_of(query: Value) -> Value:
        return key_head * heads.shared + (first_query + query) % heads.shared

    by_warp = kernel.shared(block_queries * partial_items(heads), PARTIAL_ITEM)
    with kernel.code.when(first_query < all_queries):
        for tile in range(tiles):
            quad_query = kernel.quad + tile * TILE
            softmax.add_queries(queries, row_of(quad_query) * heads.queries + head_of(quad_query))
        column_rows = []
        for tile in range(tiles):
            column_rows.append([row_of(kernel.in_quad * 2 + (tile * TILE + column)) for column in range(2)])
        _attend_each_sequence(kernel, cache, softmax, row_of(kernel.lane % warp_queries), column_rows)

        # The results pass through shared memory, so that a lane can write whole runs.
        softmax.write(by_warp, first_query=kernel.warp * warp_queries, queries=warp_queries)
        ptx.sync_warp(kernel.code)
        runs = heads.size // RUN
        existing_queries = (all_queries - first_query).min(warp_queries)
        with kernel.code.loop(kernel.lane, existing_queries * runs, ptx.WARP) as index:
            query = index.to(I32) // runs
            run = index.to(I32) % runs
            whole = read_partial(by_warp, heads, kernel.warp * warp_queries + query, run)
            output.write(row_of(query), head_of(query), run, whole)
    blocks_per_key_head = (kernel.host_rows() * heads.shared).ceil_div(block_queries)
    return kernel.finish(blocks_per_key_head * heads.kv)


def _attend_each_sequence(
    kernel: WarpKernel, cache: TensorCoreCache, softmax: RunningSoftmax, lane_row: Value, column_rows: list[list[Value]]
) -> None:
    """Emit the loops over the sequences that a warp's queries belong to, and over each one's positions.

    The first query of each sequence leads a loop over its positions, in which other sequences' queries are masked.
    In lane n, `lane_row` is the row of query n. `column_rows` has the rows of the lane's two columns in each tile.
    """
    lane_sequence = cache.sequences[lane_row]
    lane_position = cache.positions[lane_row]
    with kernel.code.loop(0, len(column_rows) * TILE, carry=softmax.state, unroll=1) as index:
        query = index.to(I32)
        sequence = ptx.from_lane(lane_sequence, query)
        in_sequence = lane_sequence.equals(sequence)
        is_leader = ptx.warp_extreme("min", in_sequence.select(kernel.lane, ptx.WARP)).equals(query)
        newest = ptx.warp_extreme("max", in_sequence.select(lane_position, 0))
        oldest = ptx.warp_extreme("min", in_sequence.select(lane_position, newest))
        columns = []
        for rows in column_rows:
            columns.append([_column_in(sequence, row, cache) for row in rows])
        end = is_leader.select(newest + 1, 0)
        with kernel.code.loop(softmax.first_seen(oldest), end, POSITIONS, carry=softmax.state, unroll=1) as first:
            softmax.add_positions(sequence, first.to(I32), newest, columns)


def _column_in(sequence: Value, row: Value, cache: TensorCoreCache) -> Column:
    """Return what a row's query sees of a sequence, which is nothing unless the sequence is its own."""
    is_own = cache.sequences[row].equals(sequence)
    return Column(row=row, last_seen=is_own.select(cache.positions[row], -1))
