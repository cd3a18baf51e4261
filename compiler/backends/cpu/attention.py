"""Causal attention over the paged KV cache, as three kernels: store, attend, combine.

A sequence's positions are cut into segments, and the segments dealt in turn to `_SPLITS` splits. Each split
keeps a running softmax, page by page, and the splits are then added in order. So one row of one head is
enough work for several cores, memory does not grow with the context, and a result depends on nothing but
its own query, position and keys.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from qcompile.compiler.backends.common.dispatch_groups import Heads
from qcompile.compiler.backends.cpu.activations import ROWS_PER_TASK, RowWriter
from qcompile.compiler.backends.cpu.isa import InstructionSet
from qcompile.compiler.backends.cpu.kernel import Buffer, CpuKernel, tiles
from qcompile.compiler.backends.cpu.vector_math import LOG2_E, exp, exp2, fold, largest_magnitude
from qcompile.compiler.mlir.builder import F32, I8, I32, INDEX, Code, Index, Value, concatenate
from qcompile.compiler.mlir.functions import soft_capped
from qcompile.compiler.mlir.tensors import Shape, TensorType
from qcompile.compiler.weights.codecs import cache_codec
from qcompile.runtime.artifact.paging import KEY_RUN, PAGE_SIZE, SCALE_BYTES

_SPLITS = 8
_SEGMENT = 2 * PAGE_SIZE
_QUERIES_PER_TASK = 48
_LINE_BITS = 512
_MASKED = -1e30
_KEYS, _VALUES = 0, 1


def _key_index(heads: Heads, slot: Value, channel: Value) -> Value:
    return (slot // KEY_RUN * heads.size + channel) * KEY_RUN + slot % KEY_RUN


def _partial_shape(heads: Heads) -> tuple[int, int, int]:
    """Per split and head: the weighted sum of values, the largest score, the sum of weights, padding."""
    return _SPLITS, heads.queries, heads.size + 16


class _Pages:
    """The operands that say where each row belongs."""

    def __init__(self, kernel: CpuKernel) -> None:
        self.positions = kernel.input(TensorType((None,), I32))
        self.sequences = kernel.input(TensorType((None,), I32))
        self.table = kernel.input(TensorType((None, None), I32))

    def position(self, row: Value) -> Value:
        return self.positions.load([row]).to(INDEX)

    def page(self, row: Value, position: Value) -> Value:
        return self.table.load([self.sequences.load([row]), position // PAGE_SIZE]).to(INDEX)


def store_kernel(name: str, leading: Shape, heads: Heads, scale: float, rotary: int) -> str:
    """(query, key, value, [cos, sin,] cache, positions, sequences, page table) -> (cache, scaled queries)

    Rotates the first `rotary` channels of queries and keys, and writes keys and values into the cache in place.
    """
    kernel = CpuKernel(name, leading)
    code, size = kernel.code, heads.size
    query, key, value = (kernel.input_rows(count * size) for count in (heads.queries, heads.kv, heads.kv))
    angles = [kernel.input_rows(rotary) for _ in range(2 if rotary else 0)]
    cache = kernel.input(heads.cache, updated=True)
    pages = _Pages(kernel)
    queries = kernel.output_rows(heads.queries, size)
    column = kernel.scratch(size, element=cache.element)

    def rotated(source: Buffer, row: Value, head: Value) -> Value:
        vector = source.load([row, head * size], size)
        if not rotary:
            return vector
        cos, sin = (angle.load([row, 0], rotary) for angle in angles)
        front = vector.shuffle(range(rotary))
        first, second = front.split(rotary // 2)
        front = front.fma(cos, concatenate([-second, first]) * sin)
        return front if rotary == size else concatenate([front, vector.shuffle(range(rotary, size))])

    def encoded(vector: Value, half: list[Index], slot: Value) -> Value:
        codec = cache_codec(heads.stored)
        if not heads.stored.is_quantized:
            return codec.encode(vector)
        step = codec.scale_for(largest_magnitude(vector))
        cache.store([*half, slot * SCALE_BYTES + heads.stored.scale_offset], step.broadcast(1).bitcast(I8))
        return codec.encode(vector / step)

    with kernel.tasks(heads.kv, PAGE_SIZE) as task, code.loop(task.first, task.end) as row:
        head, position = task.part, pages.position(row)
        page, slot = pages.page(row, position), position % PAGE_SIZE
        for source, count in ((query, heads.shared), (key, 1), (value, 1)):
            with code.loop(head * count * size, (head + 1) * count * size, _LINE_BITS // F32.bits) as channel:
                source.prefetch([row + 2, channel])
        next_row = (row + 1).min(task.end - 1)
        next_position = pages.position(next_row)
        next_page = pages.page(next_row, next_position)
        with code.loop(0, size, _LINE_BITS // cache.element.bits // KEY_RUN) as channel:
            cache.prefetch([next_page, head, _KEYS, _key_index(heads, next_position % PAGE_SIZE, channel)])
        values = encoded(value.load([row, head * size], size), [page, head, _VALUES], slot)
        cache.store([page, head, _VALUES, slot * size], values)
        column.store([0], encoded(rotated(key, row, head), [page, head, _KEYS], slot))
        with code.loop(0, size) as channel:
            cache.store([page, head, _KEYS, _key_index(heads, slot, channel)], column.load([channel]))
        with code.loop(head * heads.shared, (head + 1) * heads.shared) as query_head:
            queries.store([row, query_head, 0], rotated(query, row, query_head) * (scale * LOG2_E))
    return kernel.finish()


@dataclass(frozen=True)
class _Query:
    row: Value
    head: Value


class _Attend:
    """(scaled queries, cache, positions, sequences, page table, [bias]) -> each split's partial result

    Neighbouring rows of one sequence, and the heads that share a key head, read each page together.
    """

    def __init__(self, name: str, isa: InstructionSet, leading: Shape, heads: Heads, bias: TensorType | None) -> None:
        self.kernel = kernel = CpuKernel(name, leading)
        self.code: Code = kernel.code
        self.isa, self.heads = isa, heads
        self.queries = kernel.input_rows(heads.queries, heads.size)
        self.cache = kernel.input(heads.cache)
        self.pages = _Pages(kernel)
        self.bias = kernel.input(bias) if bias else None
        self.partials = kernel.output_rows(*_partial_shape(heads))
        self.weights = kernel.scratch(max(isa.attention_heights), PAGE_SIZE)
        self.decays = kernel.scratch(max(isa.attention_heights))

        rows = max(1, _QUERIES_PER_TASK // heads.shared)
        with kernel.tasks(_SPLITS * heads.kv, rows, uneven=True) as task:
            self.split, self.kv_head = task.part // heads.kv, task.part % heads.kv
            done = [task.first]
            with self.code.loop(task.first, task.end, carry=done) as row:
                run_end, last_position = self._run(row, task.end)
                with self.code.when(row.equals(done[0]) & (self.split * _SEGMENT <= last_position)):
                    self._attend_run(row, run_end, last_position)
                done[0] = run_end

    def _run(self, row: Value, end: Value) -> list[Value]:
        """Where the rows of `row`'s sequence end, and the highest position among them."""
        sequence = self.pages.sequences.load([row])
        state = [row + 1, self.pages.position(row)]
        with self.code.loop(row + 1, end, carry=state) as other:
            run_end, last = state
            joins = other.equals(run_end) & self.pages.sequences.load([other]).equals(sequence)
            state[:] = (joins.select(other + 1, run_end), joins.select(last.max(self.pages.position(other)), last))
        return state

    def _query(self, index: Value) -> _Query:
        return _Query(index // self.heads.shared, self.kv_head * self.heads.shared + index % self.heads.shared)

    def _partial(self, query: _Query, column: Index) -> list[Index]:
        return [query.row, self.split, query.head, column]

    def _attend_run(self, row: Value, run_end: Value, last_position: Value) -> None:
        code, size = self.code, self.heads.size
        first, end = row * self.heads.shared, run_end * self.heads.shared
        with code.loop(first, end) as index:
            query = self._query(index)
            for channel in range(0, size, _LINE_BITS // F32.bits):  # Rows lie too far apart for the hardware to guess.
                self.queries.prefetch([query.row, query.head, channel])
            self.partials.store(self._partial(query, 0), code.constant(0.0, F32 * size))
            self.partials.store(self._partial(query, size), code.constant(_MASKED, F32))
            self.partials.store(self._partial(query, size + 1), code.constant(0.0, F32))
        with (
            code.loop(self.split * _SEGMENT, last_position + 1, _SPLITS * _SEGMENT) as segment,
            code.loop(segment, (segment + _SEGMENT).min(last_position + 1), PAGE_SIZE) as start,
        ):
            page = self.pages.page(row, start)
            following = self._following_page(row, run_end, last_position, start)
            for height, index in tiles(code, first, end, self.isa.attention_heights):
                queries = [self._query(index + offset) for offset in range(height)]
                positions = [self.pages.position(query.row) for query in queries]
                visible = reduce(Value.max, positions) + 1 - start
                is_needed = visible > 0
                if self.heads.window:
                    is_needed &= reduce(Value.min, positions) < start + (PAGE_SIZE - 1 + self.heads.window)
                with code.when(is_needed):
                    self._score(queries, page, visible.min(PAGE_SIZE))
                    with code.loop(0, height) as offset:
                        self._soften(self._query(index + offset), offset, page, start)
                    self._mix(queries, page, following, visible.min(PAGE_SIZE))

    def _following_page(self, row: Value, run_end: Value, last_position: Value, start: Value) -> Value:
        """The page that this task will most likely read next."""
        later = start + PAGE_SIZE
        later = (later % _SEGMENT).equals(0).select(later + (_SPLITS - 1) * _SEGMENT, later)
        other = (later <= last_position).select(row, run_end.min(self.kernel.rows - 1))
        later = (later <= last_position).select(later, self.split * _SEGMENT)
        return self.pages.page(other, later.min(self.pages.position(other)))

    def _prefetch(self, height: int, page: Value, half: int, done: Value, count: int) -> None:
        """The `count` keys or values after the first `done`, counted over two streams where they fill both."""
        if height == max(self.isa.attention_heights):  # A full tile waits on arithmetic instead.
            return
        line, size = _LINE_BITS // self.cache.element.bits, self.heads.stored.scale_offset
        streams = 2 if count >= 2 * line else 1
        for start in range(0, size, size // streams):
            for at in range(start, start + count // streams, line):
                self.cache.prefetch([page, self.kv_head, half, done // streams + at])

    def _load(self, place: Sequence[Index], lanes: int) -> Value:
        return cache_codec(self.heads.stored).decode(self.cache.load(place, lanes))

    def _scaled(self, per_position: Value, page: Value, half: int) -> Value:
        """A quantized cache's scales are applied to the scores and the weights, of which there are fewer."""
        if not self.heads.stored.is_quantized:
            return per_position
        place: list[Index] = [page, self.kv_head, half, self.heads.stored.scale_offset]
        return per_position * self.cache.load(place, PAGE_SIZE * SCALE_BYTES).bitcast(F32)

    def _tile_width(self, height: int) -> int:
        """Fewer queries leave registers for wider tiles."""
        spare = max(self.isa.attention_heights) // height
        return min(PAGE_SIZE, self.isa.attention_width << (spare.bit_length() - 1))

    def _score(self, queries: Sequence[_Query], page: Value, filled: Value) -> None:
        code, width = self.code, self._tile_width(len(queries))
        with code.loop(0, filled, width) as slot:
            # Runs that no query can see are not fetched: the last one that is stands in for them.
            runs = [
                (slot + at).min(filled - 1) // KEY_RUN * KEY_RUN * self.heads.size for at in range(0, width, KEY_RUN)
            ]
            scores = [code.constant(0.0, F32 * width)] * len(queries)
            with code.loop(0, self.heads.size, carry=scores) as channel:
                places = ((page, self.kv_head, _KEYS, run + channel * KEY_RUN) for run in runs)
                keys = concatenate([self._load(place, KEY_RUN) for place in places])
                self._prefetch(len(queries), page, _VALUES, slot * self.heads.size + channel * width, width)
                for at, query in enumerate(queries):
                    scores[at] = keys.fma(self.queries.load([query.row, query.head, channel]), scores[at])
            for at, score in enumerate(scores):
                self.weights.store([at, slot], score)

    def _soften(self, query: _Query, at: Value, page: Value, start: Value) -> None:
        """Turn one query's scores into weights, and note how much its earlier pages now shrink."""
        size = self.heads.size
        slots, own = self.code.vector(range(PAGE_SIZE)), (self.pages.position(query.row) - start).to(I32)
        visible = (slots <= own) & (slots > own - self.heads.window) if self.heads.window else slots <= own
        scores = self._scaled(self.weights.load([at, 0], PAGE_SIZE), page, _KEYS)
        scores = soft_capped(scores, self.heads.softcap * LOG2_E, exp)
        if self.bias:
            length = self.bias.sizes[1]
            scores = self.bias.load([query.row // length, query.row % length, start], PAGE_SIZE).fma(LOG2_E, scores)
        scores = visible.select(scores, _MASKED)
        old_largest, old_sum = (self.partials.load(self._partial(query, size + field)) for field in range(2))
        largest = fold(scores, Value.max).max(old_largest)
        weights, decay = exp2(scores - largest), exp2(old_largest - largest)
        if self.heads.window or self.bias:  # It may have seen nothing yet.
            weights = (scores < _MASKED / 2).select(weights.like(0.0), weights)
        self.weights.store([at, 0], self._scaled(weights, page, _VALUES))
        self.decays.store([at], decay)
        self.partials.store(self._partial(query, size), largest)
        self.partials.store(self._partial(query, size + 1), old_sum.fma(decay, fold(weights, Value.__add__)))

    def _mix(self, queries: Sequence[_Query], page: Value, following: Value, filled: Value) -> None:
        size, width = self.heads.size, self._tile_width(len(queries))
        if size >= width:
            with self.code.loop(0, size - size % width, width) as channel:
                self._mix_channels(queries, page, following, filled, channel, width)
        if size % width:
            self._mix_channels(queries, page, following, filled, size - size % width, size % width)

    def _mix_channels(
        self, queries: Sequence[_Query], page: Value, following: Value, filled: Value, channel: Index, width: int
    ) -> None:
        totals = [
            self.partials.load(self._partial(query, channel), width) * self.decays.load([at])
            for at, query in enumerate(queries)
        ]
        # Slots past `filled` hold whatever was there before, and zero times NaN is not zero.
        with self.code.loop(0, filled, carry=totals) as slot:
            values = self._load([page, self.kv_head, _VALUES, slot * self.heads.size + channel], width)
            self._prefetch(len(queries), following, _KEYS, slot * width + self.code.index(channel) * PAGE_SIZE, width)
            for at in range(len(queries)):
                totals[at] = values.fma(self.weights.load([at, slot]), totals[at])
        for query, total in zip(queries, totals, strict=True):
            self.partials.store(self._partial(query, channel), total)


def attend_kernel(name: str, isa: InstructionSet, leading: Shape, heads: Heads, bias: TensorType | None = None) -> str:
    return _Attend(name, isa, leading, heads, bias).kernel.finish()


def combine_kernel(name: str, leading: Shape, heads: Heads, group_size: int) -> str:
    """(partial results, positions) -> attention's result, and then its quantized form if there is a group size"""
    kernel = CpuKernel(name, leading)
    code, size = kernel.code, heads.size
    partials = kernel.input_rows(*_partial_shape(heads))
    positions = kernel.input(TensorType((None,), I32))
    result = kernel.output_rows(heads.queries * size)
    writer = RowWriter(kernel, result.width, group_size) if group_size else None

    with kernel.tasks(1, ROWS_PER_TASK) as task, code.loop(task.first, task.end) as row:
        splits = (positions.load([row]).to(INDEX) // _SEGMENT + 1).min(_SPLITS)
        with code.loop(0, heads.queries) as head:
            largest = [code.constant(_MASKED, F32)]
            with code.loop(0, splits, carry=largest) as split:
                largest[0] = partials.load([row, split, head, size]).max(largest[0])
            sums = [code.constant(0.0, F32 * size), code.constant(0.0, F32)]
            with code.loop(0, splits, carry=sums) as split:
                share = exp2(partials.load([row, split, head, size]) - largest[0])
                sums[0] = partials.load([row, split, head, 0], size).fma(share, sums[0])
                sums[1] = partials.load([row, split, head, size + 1]).fma(share, sums[1])
            result.store([row, head * size], sums[0] * (sums[1].like(1.0) / sums[1].max(1e-30)))
        if writer:
            writer.copy_row(row, result)
    return kernel.finish()
