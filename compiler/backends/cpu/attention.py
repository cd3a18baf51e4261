"""Causal attention over the paged KV cache, which `cache.py` has written.

Each split (see `splits.py`) keeps a running softmax, page by page. So memory does not grow with the context, and a
result depends on nothing but its own query, position and keys.

Scores are in base 2: a position's weight is `2 ** (score - largest score)`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from qcompile.compiler.backends.common.dispatch_groups import Heads
from qcompile.compiler.backends.cpu.cache import CACHE_LINE_BITS, FLOATS_PER_CACHE_LINE, KEYS, VALUES, RowPlaces
from qcompile.compiler.backends.cpu.isa import InstructionSet
from qcompile.compiler.backends.cpu.kernel import CpuKernel, tiles
from qcompile.compiler.backends.cpu.splits import MASKED, SEGMENT, SPLITS, Partials, Query, splits_up_to
from qcompile.compiler.backends.cpu.tasks import Task, TaskGrid
from qcompile.compiler.backends.cpu.vector_math import LOG2_E, exp, exp2, fold, sum_of_lanes
from qcompile.compiler.mlir.builder import F32, I32, Index, Value, concatenate
from qcompile.compiler.mlir.functions import soft_capped
from qcompile.compiler.mlir.tensors import Shape, TensorType
from qcompile.compiler.weights.activation_groups import RowForm
from qcompile.compiler.weights.codecs import cache_codec
from qcompile.runtime.artifact.paging import KEY_RUN, PAGE_SIZE, SCALE_BYTES

_QUERIES_PER_TASK = 48


@dataclass(frozen=True)
class _Run:
    """Neighbouring rows of one sequence, from `first` up to `end`."""

    first: Value
    end: Value
    last_position: Value
    """The highest position among them."""


@dataclass(frozen=True)
class _Upcoming:
    """The keys or values that are to be read soon: the first `elements` of one half of a page."""

    page: Value
    half: int
    elements: Value


class _Attend:
    """Writes the kernel of `attend_kernel`. A task has one key head for some rows. A slice has one split.

    The rows of a run, and the heads that share the key head, read each page together, a tile of queries at a time.
    For each page and tile it scores the keys, turns the scores into weights, and adds the weighted values.
    """

    # These are the task's, and are set inside the loop over tasks.
    _kv_head: Value
    _end_row: Value
    _first_split: Value
    _end_split: Value
    _split: Value

    def __init__(
        self,
        kernel: CpuKernel,
        isa: InstructionSet,
        heads: Heads,
        form: RowForm,
        bias: TensorType | None,
    ) -> None:
        """Declare the operands, the result and the scratch memory."""
        self._kernel = kernel
        self._code = kernel.code
        self._isa = isa
        self._heads = heads
        self._tallest_tile = max(isa.attention_heights)
        self._queries = kernel.input_planes(heads.kv, heads.shared, heads.size)
        self._finished_splits = kernel.input_rows(heads.kv, element=I32, updated=True)
        self._cache = kernel.input(heads.cache)
        self._places = RowPlaces(kernel)
        self._bias = kernel.input(bias) if bias else None
        self._partials = Partials(kernel, heads, form)
        self._weights = kernel.scratch(self._tallest_tile, PAGE_SIZE)
        """The scores of each query of a tile in one page, which are then replaced by their weights."""
        self._decays = kernel.scratch(self._tallest_tile)
        """The factor, for each query of a tile, that rescales its earlier pages to the new largest score."""

    def emit(self) -> None:
        """Emit the kernel's body."""
        code = self._code
        heads = self._heads
        most_rows = max(1, _QUERIES_PER_TASK // heads.shared)
        with self._kernel.tasks(TaskGrid(parts=heads.kv, most_rows=most_rows, slices=SPLITS, uneven=True)) as task:
            last_position = [code.index(0)]
            with code.loop(task.first, task.end, carry=last_position) as row:
                last_position[0] = last_position[0].max(self._places.position(row))
            used_splits = splits_up_to(last_position[0])
            self._kv_head = task.part
            self._end_row = task.end
            self._first_split = task.slice
            self._end_split = task.is_slice.select(task.slice + 1, used_splits)
            with code.when(self._first_split < used_splits):
                self._attend_rows(task)
                self._merge_if_last(task, used_splits)

    def _attend_rows(self, task: Task) -> None:
        """Compute the partial results of the task's rows, for the splits that each run reaches."""
        code = self._code
        with code.loop(task.first, task.end) as row:
            earlier_sequence = self._places.sequence((row - 1).max(task.first))
            continues_run = (row > task.first) & self._places.sequence(row).equals(earlier_sequence)
            with code.when(continues_run.equals(0)):
                run = self._run_from(row, task)
                with code.loop(self._first_split, self._end_split.min(splits_up_to(run.last_position))) as split:
                    self._split = split
                    self._attend_run(run)

    def _merge_if_last(self, task: Task, used_splits: Value) -> None:
        """Count the task's splits as finished, and merge its rows if no other task is still at work on them."""
        own_splits = (self._end_split - self._first_split).to(I32)
        finished = self._finished_splits.fetch_add([task.first, self._kv_head], own_splits) + own_splits
        with self._code.when(finished.equals(used_splits.to(I32))), self._code.loop(task.first, task.end) as row:
            self._partials.merge(row, self._kv_head, splits_up_to(self._places.position(row)))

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

    def _query(self, index: Value) -> Query:
        return Query(self._kv_head, index, self._split)

    def _row(self, query: Query) -> Value:
        return query.index // self._heads.shared

    def _attend_run(self, run: _Run) -> None:
        """Compute the partial results of a run's queries, over each page of this split."""
        code = self._code
        first_query = run.first * self._heads.shared
        end_query = run.end * self._heads.shared
        with code.loop(first_query, end_query) as index:
            for channel in range(0, self._heads.size, FLOATS_PER_CACHE_LINE):
                self._queries.prefetch([self._kv_head, index, channel])
            self._partials.clear(self._query(index))
        with (
            code.loop(self._split * SEGMENT, run.last_position + 1, step=SPLITS * SEGMENT) as segment,
            code.loop(segment, (segment + SEGMENT).min(run.last_position + 1), step=PAGE_SIZE) as page_start,
        ):
            page = self._places.page(run.first, page_start)
            next_keys = self._next_keys(run, page_start)
            for height, index in tiles(code, first_query, end_query, self._isa.attention_heights):
                self._attend_tile(index, height, page, page_start, next_keys)

    def _next_keys(self, run: _Run, page_start: Value) -> _Upcoming:
        """Return the keys that this task will most likely read next: in this split, or the next, or the next run."""
        position = page_start + PAGE_SIZE
        leaves_segment = (position % SEGMENT).equals(0)
        position = leaves_segment.select(position + (SPLITS - 1) * SEGMENT, position)
        goes_to_next_split = (position > run.last_position) & (self._split + 1 < self._end_split)
        position = goes_to_next_split.select((self._split + 1) * SEGMENT, position)
        is_in_this_run = position <= run.last_position
        row = is_in_this_run.select(run.first, run.end.min(self._kernel.rows - 1))
        position = is_in_this_run.select(position, self._first_split * SEGMENT)
        last_position = is_in_this_run.select(run.last_position, self._places.position(row))
        position = position.min(last_position)
        has_any = is_in_this_run | (run.end < self._end_row)
        runs_of_keys = has_any.select((last_position - position) // KEY_RUN + 1, 0)
        return _Upcoming(self._places.page(row, position), KEYS, runs_of_keys * KEY_RUN * self._heads.size)

    def _attend_tile(
        self, first_query: Value, height: int, page: Value, page_start: Value, next_keys: _Upcoming
    ) -> None:
        """Add one page, whose first position is `page_start`, to the partial results of `height` queries."""
        window = self._heads.window
        queries = [self._query(first_query + down) for down in range(height)]
        positions = [self._places.position(self._row(query)) for query in queries]
        visible_positions = reduce(Value.max, positions) + 1 - page_start
        is_needed = visible_positions > 0
        if window:
            is_needed &= reduce(Value.min, positions) < page_start + (PAGE_SIZE - 1 + window)
        with self._code.when(is_needed):
            filled = visible_positions.min(PAGE_SIZE)
            self._score(queries, page, filled)
            with self._code.loop(0, height) as down:
                self._update_softmax(self._query(first_query + down), down, page, page_start)
            self._add_values(queries, page, next_keys, filled)

    def _score(self, queries: Sequence[Query], page: Value, filled: Value) -> None:
        """Write each query's dot products with the page's first `filled` keys into `_weights`."""
        code = self._code
        size = self._heads.size
        width = self._tile_width(len(queries))
        values = _Upcoming(page, VALUES, filled * size)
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
                self._prefetch(len(queries), values, done=first_slot * size + channel * width, count=width)
                for down, query in enumerate(queries):
                    scores[down] = keys.fma(self._queries.load([self._kv_head, query.index, channel]), scores[down])
            for down, score in enumerate(scores):
                self._weights.store([down, first_slot], score)

    def _update_softmax(self, query: Query, down: Value, page: Value, page_start: Value) -> None:
        """Turn the scores of the tile's nth query into weights, and note how much its earlier pages now shrink."""
        scores = self._masked_scores(query, down, page, page_start)
        partials = self._partials
        old_largest = partials.load(query, partials.largest_score)
        old_sum = partials.load(query, partials.weight_sum)
        largest = fold(scores, Value.max).max(old_largest)
        weights = exp2(scores - largest)
        decay = exp2(old_largest - largest)
        if self._heads.window or self._bias:  # If all so far were masked, the largest is too, and would weigh 1.
            weights = (scores < MASKED / 2).select(weights.like(0.0), weights)
        self._weights.store([down, 0], self._times_cache_scales(weights, page, VALUES))
        self._decays.store([down], decay)
        partials.store(query, partials.largest_score, largest)
        partials.store(query, partials.weight_sum, old_sum.fma(decay, sum_of_lanes(weights)))

    def _masked_scores(self, query: Query, down: Value, page: Value, page_start: Value) -> Value:
        """Return the scores of the tile's nth query, after the soft cap, the bias and the causal mask."""
        heads = self._heads
        slots = self._code.vector(range(PAGE_SIZE))
        own_slot = (self._places.position(self._row(query)) - page_start).to(I32)
        is_visible = slots <= own_slot
        if heads.window:
            is_visible &= slots > own_slot - heads.window
        scores = self._times_cache_scales(self._weights.load([down, 0], PAGE_SIZE), page, KEYS)
        scores = soft_capped(scores, heads.softcap * LOG2_E, exp)
        if self._bias:
            length = self._bias.sizes[1]
            row = self._row(query)
            bias = self._bias.load([row // length, row % length, page_start], PAGE_SIZE)
            scores = bias.fma(LOG2_E, scores)
        return is_visible.select(scores, MASKED)

    def _add_values(self, queries: Sequence[Query], page: Value, next_keys: _Upcoming, filled: Value) -> None:
        """Add the page's first `filled` values, times `_weights`, to the queries' partial results."""
        width = self._tile_width(len(queries))
        leftover = self._heads.size % width
        in_whole_tiles = self._heads.size - leftover
        if in_whole_tiles:
            with self._code.loop(0, in_whole_tiles, step=width) as channel:
                self._add_channels(queries, page, next_keys, filled, first_channel=channel, width=width)
        if leftover:
            self._add_channels(queries, page, next_keys, filled, first_channel=in_whole_tiles, width=leftover)

    def _add_channels(
        self,
        queries: Sequence[Query],
        page: Value,
        next_keys: _Upcoming,
        filled: Value,
        first_channel: Index,
        width: int,
    ) -> None:
        """Do the work of `_add_values` for `width` channels."""
        totals = []
        for down, query in enumerate(queries):
            earlier_pages = self._partials.load(query, first_channel, width)
            totals.append(earlier_pages * self._decays.load([down]))
        # Slots past `filled` hold whatever was there before, and zero times NaN is not zero.
        with self._code.loop(0, filled, carry=totals) as slot:
            values = self._load_cached(page, VALUES, slot * self._heads.size + first_channel, width)
            done = slot * width + self._code.index(first_channel) * PAGE_SIZE
            self._prefetch(len(queries), next_keys, done=done, count=width)
            for down in range(len(queries)):
                totals[down] = values.fma(self._weights.load([down, slot]), totals[down])
        for query, total in zip(queries, totals, strict=True):
            self._partials.store(query, first_channel, total)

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

    def _prefetch(self, height: int, upcoming: _Upcoming, *, done: Value, count: int) -> None:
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
                element = (done // streams + offset).min(upcoming.elements)
                self._cache.prefetch([upcoming.page, self._kv_head, upcoming.half, element], from_memory=True)


def attend_kernel(
    name: str,
    isa: InstructionSet,
    leading: Shape,
    heads: Heads,
    form: RowForm,
    bias: TensorType | None = None,
) -> str:
    """Return a kernel that attends to the cache.

    Operands: the queries and the counts of finished splits, from a `CacheStore`; the cache; positions, sequences and
    the page table; and, given its type, a bias for the scores, `[sequences, rows of each, positions]`.
    Results: the counts and the partial results, both of no further use; attention's, `[rows, heads * size]`; and,
    unless the `form` is floats, the same rows in that form. A group must not span two key heads.
    """
    kernel = CpuKernel(name, leading)
    _Attend(kernel, isa, heads, form, bias).emit()
    return kernel.finish()
