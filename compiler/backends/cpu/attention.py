"""Causal attention over the paged KV cache, as three kernels: store (in `cache.py`), attend and combine.

A sequence's positions are cut into segments, and the segments dealt in turn to `_SPLITS` splits. Each split
keeps a running softmax, page by page, and the splits are then added in order. So one row of one head is
enough work for several cores, memory does not grow with the context, and a result depends on nothing but
its own query, position and keys.

Scores are in base 2: a position's weight is `2 ** (score - largest score)`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from qcompile.compiler.backends.common.dispatch_groups import Heads
from qcompile.compiler.backends.cpu.activations import ROWS_PER_TASK, RowWriter
from qcompile.compiler.backends.cpu.cache import CACHE_LINE_BITS, FLOATS_PER_CACHE_LINE, KEYS, VALUES, RowPlaces
from qcompile.compiler.backends.cpu.isa import InstructionSet
from qcompile.compiler.backends.cpu.kernel import CpuKernel, tiles
from qcompile.compiler.backends.cpu.tasks import Task
from qcompile.compiler.backends.cpu.vector_math import LOG2_E, exp, exp2, fold, sum_of_lanes
from qcompile.compiler.mlir.builder import F32, I32, INDEX, Index, Value, concatenate
from qcompile.compiler.mlir.functions import soft_capped
from qcompile.compiler.mlir.tensors import Shape, TensorType
from qcompile.compiler.weights.codecs import cache_codec
from qcompile.runtime.artifact.paging import KEY_RUN, PAGE_SIZE, SCALE_BYTES

_SPLITS = 8
_SEGMENT = 2 * PAGE_SIZE
"""The number of positions in a segment."""
_QUERIES_PER_TASK = 48
_MASKED = -1e30
"""The score of a position that a query may not see."""

# In a partial result, these follow the head's channels.
_LARGEST_SCORE = 0
_WEIGHT_SUM = 1


def _partial_shape(heads: Heads) -> tuple[int, int, int]:
    """Return the shape of one row's partial results.

    Each split and head has the weighted sum of values, the largest score, the sum of weights, and padding.
    """
    return _SPLITS, heads.queries, heads.size + FLOATS_PER_CACHE_LINE


@dataclass(frozen=True)
class _Query:
    """One query head of one row."""

    row: Value
    head: Value


@dataclass(frozen=True)
class _Run:
    """Neighbouring rows of one sequence, from `first` up to `end`."""

    first: Value
    end: Value
    last_position: Value
    """The highest position among them."""


class _Attend:
    """Writes the kernel of `attend_kernel`. A task has one split of one key head, for some rows.

    The rows of a run, and the heads that share the key head, read each page together, a tile of queries at a time.
    For each page and tile it scores the keys, turns the scores into weights, and adds the weighted values.
    """

    # These are the task's, and are set inside the loop over tasks.
    _split: Value
    _kv_head: Value

    def __init__(self, kernel: CpuKernel, isa: InstructionSet, heads: Heads, bias: TensorType | None) -> None:
        """Declare the operands, the result and the scratch memory."""
        self._kernel = kernel
        self._code = kernel.code
        self._isa = isa
        self._heads = heads
        self._tallest_tile = max(isa.attention_heights)
        self._queries = kernel.input_rows(heads.queries, heads.size)
        self._cache = kernel.input(heads.cache)
        self._places = RowPlaces(kernel)
        self._bias = kernel.input(bias) if bias else None
        self._partials = kernel.output_rows(*_partial_shape(heads))
        self._weights = kernel.scratch(self._tallest_tile, PAGE_SIZE)
        """The scores of each query of a tile in one page, which are then replaced by their weights."""
        self._decays = kernel.scratch(self._tallest_tile)
        """The factor, for each query of a tile, that rescales its earlier pages to the new largest score."""

    def emit(self) -> None:
        """Emit the kernel's body."""
        heads = self._heads
        most_rows = max(1, _QUERIES_PER_TASK // heads.shared)
        with self._kernel.tasks(parts=_SPLITS * heads.kv, most_rows=most_rows, uneven=True) as task:
            self._split = task.part // heads.kv
            self._kv_head = task.part % heads.kv
            next_run_start = [task.first]
            with self._code.loop(task.first, task.end, carry=next_run_start) as row:
                run = self._run_from(row, task)
                starts_a_run = row.equals(next_run_start[0])
                reaches_split = self._split * _SEGMENT <= run.last_position
                with self._code.when(starts_a_run & reaches_split):
                    self._attend_run(run)
                next_run_start[0] = run.end

    def _run_from(self, row: Value, task: Task) -> _Run:
        """Find the task's rows, from `row` on, that are in its sequence without a break."""
        sequence = self._places.sequence(row)
        state = [row + 1, self._places.position(row)]
        with self._code.loop(row + 1, task.end, carry=state) as later_row:
            end, last_position = state
            joins = later_row.equals(end) & self._places.sequence(later_row).equals(sequence)
            end = joins.select(later_row + 1, end)
            last_position = joins.select(last_position.max(self._places.position(later_row)), last_position)
            state[:] = [end, last_position]
        end, last_position = state
        return _Run(first=row, end=end, last_position=last_position)

    def _query(self, index: Value) -> _Query:
        """Return the key head's nth query, counted head by head through all rows."""
        shared = self._heads.shared
        return _Query(row=index // shared, head=self._kv_head * shared + index % shared)

    def _partial(self, query: _Query, column: Index) -> list[Index]:
        """Return the indices of one number of a query's partial result."""
        return [query.row, self._split, query.head, column]

    def _attend_run(self, run: _Run) -> None:
        """Compute the partial results of a run's queries, over each page of this split."""
        code = self._code
        first_query = run.first * self._heads.shared
        end_query = run.end * self._heads.shared
        with code.loop(first_query, end_query) as index:
            self._start_query(self._query(index))
        with (
            code.loop(self._split * _SEGMENT, run.last_position + 1, step=_SPLITS * _SEGMENT) as segment,
            code.loop(segment, (segment + _SEGMENT).min(run.last_position + 1), step=PAGE_SIZE) as page_start,
        ):
            page = self._places.page(run.first, page_start)
            next_page = self._next_page(run, page_start)
            for height, index in tiles(code, first_query, end_query, self._isa.attention_heights):
                self._attend_tile(index, height, page, page_start, next_page)

    def _start_query(self, query: _Query) -> None:
        """Prefetch a query, and set its partial result to that of no positions."""
        code = self._code
        size = self._heads.size
        for channel in range(0, size, FLOATS_PER_CACHE_LINE):  # Rows lie too far apart for the CPU to guess.
            self._queries.prefetch([query.row, query.head, channel])
        self._partials.store(self._partial(query, 0), code.constant(0.0, F32 * size))
        self._partials.store(self._partial(query, size + _LARGEST_SCORE), code.constant(_MASKED, F32))
        self._partials.store(self._partial(query, size + _WEIGHT_SUM), code.constant(0.0, F32))

    def _next_page(self, run: _Run, page_start: Value) -> Value:
        """Return the page that this task will most likely read next: the split's next, or its first in the next run."""
        position = page_start + PAGE_SIZE
        leaves_segment = (position % _SEGMENT).equals(0)
        position = leaves_segment.select(position + (_SPLITS - 1) * _SEGMENT, position)
        is_in_this_run = position <= run.last_position
        row = is_in_this_run.select(run.first, run.end.min(self._kernel.rows - 1))
        position = is_in_this_run.select(position, self._split * _SEGMENT)
        return self._places.page(row, position.min(self._places.position(row)))

    def _attend_tile(self, first_query: Value, height: int, page: Value, page_start: Value, next_page: Value) -> None:
        """Add one page, whose first position is `page_start`, to the partial results of `height` queries."""
        window = self._heads.window
        queries = [self._query(first_query + down) for down in range(height)]
        positions = [self._places.position(query.row) for query in queries]
        visible_positions = reduce(Value.max, positions) + 1 - page_start
        is_needed = visible_positions > 0
        if window:
            is_needed &= reduce(Value.min, positions) < page_start + (PAGE_SIZE - 1 + window)
        with self._code.when(is_needed):
            filled = visible_positions.min(PAGE_SIZE)
            self._score(queries, page, filled)
            with self._code.loop(0, height) as down:
                self._update_softmax(self._query(first_query + down), down, page, page_start)
            self._add_values(queries, page, next_page, filled)

    def _score(self, queries: Sequence[_Query], page: Value, filled: Value) -> None:
        """Write each query's dot products with the page's first `filled` keys into `_weights`."""
        code = self._code
        size = self._heads.size
        width = self._tile_width(len(queries))
        with code.loop(0, filled, step=width) as first_slot:
            run_starts = []
            for offset in range(0, width, KEY_RUN):
                # Runs of keys that no query can see are not fetched: the last one that is stands in for them.
                slot = (first_slot + offset).min(filled - 1)
                run_starts.append(slot // KEY_RUN * KEY_RUN * size)
            scores = [code.constant(0.0, F32 * width)] * len(queries)
            with code.loop(0, size, carry=scores) as channel:
                key_runs = [self._load_cached(page, KEYS, start + channel * KEY_RUN, KEY_RUN) for start in run_starts]
                keys = concatenate(key_runs)
                self._prefetch(len(queries), page, VALUES, done=first_slot * size + channel * width, count=width)
                for down, query in enumerate(queries):
                    scores[down] = keys.fma(self._queries.load([query.row, query.head, channel]), scores[down])
            for down, score in enumerate(scores):
                self._weights.store([down, first_slot], score)

    def _update_softmax(self, query: _Query, down: Value, page: Value, page_start: Value) -> None:
        """Turn the scores of the tile's nth query into weights, and note how much its earlier pages now shrink."""
        scores = self._masked_scores(query, down, page, page_start)
        largest_place = self._partial(query, self._heads.size + _LARGEST_SCORE)
        sum_place = self._partial(query, self._heads.size + _WEIGHT_SUM)
        old_largest = self._partials.load(largest_place)
        old_sum = self._partials.load(sum_place)
        largest = fold(scores, Value.max).max(old_largest)
        weights = exp2(scores - largest)
        decay = exp2(old_largest - largest)
        if self._heads.window or self._bias:  # If all so far were masked, the largest is too, and would weigh 1.
            weights = (scores < _MASKED / 2).select(weights.like(0.0), weights)
        self._weights.store([down, 0], self._times_cache_scales(weights, page, VALUES))
        self._decays.store([down], decay)
        self._partials.store(largest_place, largest)
        self._partials.store(sum_place, old_sum.fma(decay, sum_of_lanes(weights)))

    def _masked_scores(self, query: _Query, down: Value, page: Value, page_start: Value) -> Value:
        """Return the scores of the tile's nth query, after the soft cap, the bias and the causal mask."""
        heads = self._heads
        slots = self._code.vector(range(PAGE_SIZE))
        own_slot = (self._places.position(query.row) - page_start).to(I32)
        is_visible = slots <= own_slot
        if heads.window:
            is_visible &= slots > own_slot - heads.window
        scores = self._times_cache_scales(self._weights.load([down, 0], PAGE_SIZE), page, KEYS)
        scores = soft_capped(scores, heads.softcap * LOG2_E, exp)
        if self._bias:
            length = self._bias.sizes[1]
            bias = self._bias.load([query.row // length, query.row % length, page_start], PAGE_SIZE)
            scores = bias.fma(LOG2_E, scores)
        return is_visible.select(scores, _MASKED)

    def _add_values(self, queries: Sequence[_Query], page: Value, next_page: Value, filled: Value) -> None:
        """Add the page's first `filled` values, times `_weights`, to the queries' partial results."""
        width = self._tile_width(len(queries))
        leftover = self._heads.size % width
        in_whole_tiles = self._heads.size - leftover
        if in_whole_tiles:
            with self._code.loop(0, in_whole_tiles, step=width) as channel:
                self._add_channels(queries, page, next_page, filled, first_channel=channel, width=width)
        if leftover:
            self._add_channels(queries, page, next_page, filled, first_channel=in_whole_tiles, width=leftover)

    def _add_channels(
        self, queries: Sequence[_Query], page: Value, next_page: Value, filled: Value, first_channel: Index, width: int
    ) -> None:
        """Do the work of `_add_values` for `width` channels."""
        totals = []
        for down, query in enumerate(queries):
            earlier_pages = self._partials.load(self._partial(query, first_channel), width)
            totals.append(earlier_pages * self._decays.load([down]))
        # Slots past `filled` hold whatever was there before, and zero times NaN is not zero.
        with self._code.loop(0, filled, carry=totals) as slot:
            values = self._load_cached(page, VALUES, slot * self._heads.size + first_channel, width)
            done = slot * width + self._code.index(first_channel) * PAGE_SIZE
            self._prefetch(len(queries), next_page, KEYS, done=done, count=width)
            for down in range(len(queries)):
                totals[down] = values.fma(self._weights.load([down, slot]), totals[down])
        for query, total in zip(queries, totals, strict=True):
            self._partials.store(self._partial(query, first_channel), total)

    def _tile_width(self, height: int) -> int:
        """Return the positions or channels of a tile of that many queries. Fewer leave registers for a wider one."""
        spare = self._tallest_tile // height
        doublings = spare.bit_length() - 1
        return min(PAGE_SIZE, self._isa.attention_width << doublings)

    def _load_cached(self, page: Value, half: int, index: Value, lanes: int) -> Value:
        """Load part of a page's keys or values as f32, without a quantized cache's scales."""
        stored = self._cache.load([page, self._kv_head, half, index], lanes)
        return cache_codec(self._heads.stored).decode(stored)

    def _times_cache_scales(self, per_position: Value, page: Value, half: int) -> Value:
        """Apply a quantized cache's scales to a page's scores or weights, which are fewer than its keys or values."""
        shape = self._heads.stored
        if not shape.is_quantized:
            return per_position
        scale_bytes = self._cache.load([page, self._kv_head, half, shape.scale_offset], PAGE_SIZE * SCALE_BYTES)
        return per_position * scale_bytes.bitcast(F32)

    def _prefetch(self, height: int, page: Value, half: int, *, done: Value, count: int) -> None:
        """Prefetch `count` more elements of a page's keys or values, after the `done` that earlier calls covered.

        If that is two cache lines or more, they are taken from two streams: one from the start and one from the middle.
        """
        if height == self._tallest_tile:  # A full tile waits on arithmetic, not on memory.
            return
        per_line = CACHE_LINE_BITS // self._cache.element.bits
        elements = self._heads.stored.scale_offset
        streams = 2 if count >= 2 * per_line else 1
        for stream_start in range(0, elements, elements // streams):
            for offset in range(stream_start, stream_start + count // streams, per_line):
                self._cache.prefetch([page, self._kv_head, half, done // streams + offset])


def attend_kernel(name: str, isa: InstructionSet, leading: Shape, heads: Heads, bias: TensorType | None = None) -> str:
    """Return a kernel that attends to the cache, with a softmax for each split.

    Operands: the queries from `store_kernel`; the cache; positions, sequences and the page table; and, given its type,
    a bias for the scores, `[sequences, rows of each, positions]`.
    Result: each row's partial results, for `combine_kernel`. Splits that a row's position does not reach may be unset.
    """
    kernel = CpuKernel(name, leading)
    _Attend(kernel, isa, heads, bias).emit()
    return kernel.finish()


def combine_kernel(name: str, leading: Shape, heads: Heads, group_size: int) -> str:
    """Return a kernel that merges the splits' softmaxes.

    Operands: the partial results from `attend_kernel`, and the positions.
    Results: attention's, `[rows, heads * size]`; and, unless `group_size` is 0, the same rows quantized.
    """
    kernel = CpuKernel(name, leading)
    code = kernel.code
    size = heads.size
    partials = kernel.input_rows(*_partial_shape(heads))
    positions = kernel.input(TensorType((None,), I32))
    result = kernel.output_rows(heads.queries * size)
    quantized = RowWriter(kernel, result.width, group_size) if group_size else None

    with kernel.tasks(most_rows=ROWS_PER_TASK) as task, code.loop(task.first, task.end) as row:
        position = positions.load([row]).to(INDEX)
        used_splits = (position // _SEGMENT + 1).min(_SPLITS)
        with code.loop(0, heads.queries) as head:
            largest = [code.constant(_MASKED, F32)]
            with code.loop(0, used_splits, carry=largest) as split:
                largest[0] = partials.load([row, split, head, size + _LARGEST_SCORE]).max(largest[0])

            sums = [code.constant(0.0, F32 * size), code.constant(0.0, F32)]
            with code.loop(0, used_splits, carry=sums) as split:
                value_sum, weight_sum = sums
                decay = exp2(partials.load([row, split, head, size + _LARGEST_SCORE]) - largest[0])
                value_sum = partials.load([row, split, head, 0], size).fma(decay, value_sum)
                weight_sum = partials.load([row, split, head, size + _WEIGHT_SUM]).fma(decay, weight_sum)
                sums[:] = [value_sum, weight_sum]
            value_sum, weight_sum = sums

            column = head * size
            inverse = weight_sum.like(1.0) / weight_sum.max(1e-30)
            result.store([row, column], value_sum * inverse)
        if quantized:
            quantized.copy_row(row, result)
    return kernel.finish()
