"""Attention on subgroups, over the cache that `portable/attention.py` lays out.

A cluster takes four positions of a page, and 16 clusters take the page. Its threads share out the channels: they load
all their keys and values at once, add up the scores by shuffles, and keep a running softmax of the cluster's own. So
the loop over pages has no barrier. At the end, the clusters' results are merged in workgroup memory.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

from qcompile.compiler.backends.common.dispatch_groups import Heads
from qcompile.compiler.backends.gpu.common.kernel import THREADS, FlatArray, GpuKernel
from qcompile.compiler.backends.gpu.common.operands import RUN
from qcompile.compiler.backends.gpu.common.platforms import Platform
from qcompile.compiler.backends.gpu.portable.attention import KEYS, MASKED, VALUES, PortableCache, rotated
from qcompile.compiler.backends.gpu.portable.matvec import dot, product_sum
from qcompile.compiler.backends.gpu.subgroups.clusters import (
    CLUSTER,
    WIDE_WORKGROUP,
    across_array,
    across_lanes,
    largest_magnitude,
)
from qcompile.compiler.mlir.builder import F32, I32, Value
from qcompile.compiler.mlir.functions import plain_exp, soft_capped
from qcompile.compiler.mlir.tensors import Shape, TensorType
from qcompile.compiler.weights.codecs import cache_codec
from qcompile.runtime.artifact.paging import PAGE_SIZE

_SLOTS = 4
"""The positions of a page that a cluster takes."""
_THREADS_PER_PAGE = PAGE_SIZE // _SLOTS * CLUSTER
_MOST_HEADS = 4
_MOST_CHANNELS = 256
"""The most channels that a workgroup's heads may have together. The queries and the sums then take 64 registers."""
_LARGEST_HEAD_IN_WIDE_WORKGROUP = 128
"""The limit that keeps the sums of all clusters within workgroup memory."""
_MOST_WORDS_PER_LOAD = 4
_SPLIT_FIELDS = 2
"""The floats that follow a head's channels in a split's result: its largest score and its total weight."""
_WORKGROUPS_TO_FILL_A_CARD = 128


def attends_on_subgroups(platform: Platform, heads: Heads) -> bool:
    """Whether these kernels can be used. Each thread of a cluster must get the same number of whole words."""
    fills_clusters = heads.size * cache_codec(heads.stored).bits % (32 * CLUSTER) == 0
    return platform.has_subgroups and fills_clusters and heads.size <= _MOST_CHANNELS


def useful_splits(heads: Heads) -> int:
    """Return how many splits fill a card with one row. More would only add to the work of combining them."""
    return max(2, _WORKGROUPS_TO_FILL_A_CARD // heads.queries)


def subgroup_attend_kernel(
    name: str, platform: Platform, leading: Shape, heads: Heads, splits: int, bias: TensorType | None = None
) -> str:
    """Generate attention on subgroups. It can stand in for the portable `attend_kernel`.

    Operands: scaled queries, cache, positions, sequences, page table, [bias].
    Result: `[rows, query heads * head size]`, or with several splits `[rows, splits, query heads, head size + 2]`.

    A workgroup has one row, one split, and a few heads that share their keys.
    """
    head_count = _heads_per_workgroup(heads)
    kernel = GpuKernel(name, platform, leading, _threads(heads, splits))
    row = kernel.workgroup(1)
    first_head = kernel.workgroup(0) * head_count
    scaled_queries = kernel.input_rows(heads.queries, heads.size)
    cache = PortableCache(kernel, heads, row, first_head // heads.shared)
    attention = _Attention(kernel, heads, cache, splits, bias=kernel.input(bias) if bias else None)

    start = (row * heads.queries + first_head) * heads.size
    queries = [attention.read_query(scaled_queries, start + head * heads.size) for head in range(head_count)]
    softmaxes = attention.over_pages(queries, end=cache.position + 1)
    attention.write(softmaxes, first_head)
    return kernel.finish(heads.queries // head_count, kernel.host_rows(), splits)


def store_and_attend_kernel(
    name: str, platform: Platform, leading: Shape, heads: Heads, scale: float, rotary: int, splits: int
) -> str:
    """Generate the rotation, the cache write and attention as one kernel. No two rows may be of one sequence.

    Operands: query, key, value; if `rotary`, cos and sin; cache, positions, sequences, page table.
    Results: the cache, and the result of `subgroup_attend_kernel`.

    A workgroup has one head. It reads only earlier positions from the cache, and rounds the row's own key and value
    by itself, so it does not wait for the workgroup that stores them.
    """
    kernel = GpuKernel(name, platform, leading, _threads(heads, splits))
    size = heads.size
    head = kernel.workgroup(0)
    row = kernel.workgroup(1)
    split = kernel.workgroup(2)
    query = kernel.input_rows(heads.queries * size)
    key = kernel.input_rows(heads.kv * size)
    value = kernel.input_rows(heads.kv * size)
    angles = [kernel.input_rows(rotary), kernel.input_rows(rotary)] if rotary else []
    cache = PortableCache(kernel, heads, row, head // heads.shared, updated=True)
    attention = _Attention(kernel, heads, cache, splits, bias=None)

    new_query = kernel.shared(size)
    new_key = kernel.shared(size)
    new_value = kernel.shared(size)
    with kernel.each(size) as channel:
        query_index = (row * heads.queries + head) * size + channel
        new_query[channel] = rotated(query, query_index, size, angles, row) * scale
        key_index = (row * heads.kv + head // heads.shared) * size + channel
        new_key[channel] = rotated(key, key_index, size, angles, row)
        new_value[channel] = value[key_index]
    kernel.barrier()

    query_channels = attention.read_query(new_query, kernel.code.index(0))
    (softmax,) = attention.over_pages([query_channels], end=cache.position)

    # One cluster of each query head counts the row's own position, and one of each key head stores it.
    is_first_cluster = split.equals(0) & (kernel.thread < CLUSTER)
    is_storing = is_first_cluster & (head % heads.shared).equals(0)
    key_channels = attention.store(KEYS, new_key, is_storing)
    value_channels = attention.store(VALUES, new_value, is_storing)
    score = is_first_cluster.select(attention.score(query_channels, key_channels, scale=None), MASKED)
    softmax = softmax.add(scores=[score], values=[value_channels], scales=[None])
    attention.write([softmax], head)
    return kernel.finish(heads.queries, kernel.host_rows(), splits)


def merged_runs(kernel: GpuKernel, heads: Heads, splits: int) -> Callable[[Value, Value], list[Value]]:
    """Declare the splits' results as an operand. Return a function that gives a run of attention's result in a row."""
    pairs = kernel.input_rows(splits, heads.queries, heads.size + _SPLIT_FIELDS, item=F32 * 2)
    pairs_per_head = (heads.size + _SPLIT_FIELDS) // 2
    pairs_per_run = RUN // 2
    runs_per_head = heads.size // RUN

    def read(row: Value, run: Value) -> list[Value]:
        head = run // runs_per_head
        starts = [((row * splits + split) * heads.queries + head) * pairs_per_head for split in range(splits)]
        scores = []
        totals = []
        for start in starts:
            score, total = pairs[start + heads.size // 2].scalars()
            scores.append(score)
            totals.append(total)
        largest = reduce(Value.max, scores)
        shares = [plain_exp(score - largest) for score in scores]
        zero = largest.like(0.0)
        inverse_total = zero.like(1.0) / dot(totals, shares, zero)

        first_pair = run % runs_per_head * pairs_per_run
        by_split = []
        for start in starts:
            sums = []
            for pair in range(pairs_per_run):
                sums += pairs[start + first_pair + pair].scalars()
            by_split.append(sums)
        return [dot(channel, shares, zero) * inverse_total for channel in zip(*by_split, strict=True)]

    return read


def _heads_per_workgroup(heads: Heads) -> int:
    """Return the most query heads that fit in the registers, and divide those of a key head evenly."""
    most = min(_MOST_HEADS, _MOST_CHANNELS // heads.size)
    return max(count for count in range(1, most + 1) if heads.shared % count == 0)


def _threads(heads: Heads, splits: int) -> int:
    """Return the size of a workgroup. Splits mean few rows, which need the most loads in flight."""
    if splits > 1 and heads.size <= _LARGEST_HEAD_IN_WIDE_WORKGROUP:
        return WIDE_WORKGROUP
    return THREADS


@dataclass(frozen=True)
class _Softmax:
    """One head's sums over the positions so far, each weighted by `exp(score - largest)`."""

    largest: Value
    total: Value
    """The sum of the weights."""
    channels: list[Value]
    """The weighted sums of the values, in this thread's channels."""

    def as_state(self) -> list[Value]:
        """Return the fields as a list, for a loop to carry."""
        return [self.largest, self.total, *self.channels]

    def add(self, scores: list[Value], values: list[list[Value]], scales: list[Value | None]) -> "_Softmax":
        """Return the sums with a few more positions. Each has a score, a value, and if that is quantized a scale."""
        largest = reduce(Value.max, scores, self.largest)
        decay = plain_exp(self.largest - largest)
        total = self.total * decay
        channels = [channel * decay for channel in self.channels]
        for score, value, scale in zip(scores, values, scales, strict=True):
            is_masked = score < MASKED / 2
            weight = is_masked.select(score.like(0.0), plain_exp(score - largest))
            total += weight
            if scale:
                weight *= scale
            channels = [number.fma(weight, channel) for number, channel in zip(value, channels, strict=True)]
        return _Softmax(largest=largest, total=total, channels=channels)


def _softmaxes_in(state: list[Value], count: int) -> list[_Softmax]:
    """Split what a loop carries into that many softmaxes."""
    size = len(state) // count
    softmaxes = []
    for start in range(0, len(state), size):
        largest, total, *channels = state[start : start + size]
        softmaxes.append(_Softmax(largest=largest, total=total, channels=channels))
    return softmaxes


class _Attention:
    """Emits the steps that both kernels share. The second axis of the grid is the row, and the third the split."""

    def __init__(
        self, kernel: GpuKernel, heads: Heads, cache: PortableCache, splits: int, bias: FlatArray | None
    ) -> None:
        self._kernel = kernel
        self._heads = heads
        self._cache = cache
        self._splits = splits
        self._bias = bias
        self._sinks = kernel.input(heads.sinks) if heads.sinks else None
        self._lane = kernel.thread % CLUSTER
        # A load takes one word of four keys, or a *span* of neighbouring words of one value.
        self._span = math.gcd(cache.words // CLUSTER, _MOST_WORDS_PER_LOAD)
        self._keys = kernel.view(cache.memory, I32 * _SLOTS)
        self._values = kernel.view(cache.memory, I32 * self._span) if self._span > 1 else cache.memory

        key_words = [self._lane + first for first in range(0, cache.words, CLUSTER)]
        value_words = []
        for first in range(0, cache.words, CLUSTER * self._span):
            value_words += [self._lane * self._span + (first + offset) for offset in range(self._span)]
        self._own_words = {KEYS: key_words, VALUES: value_words}
        """The numbers of the words that this thread takes of each key, and of each value."""

    def read_query(self, array: FlatArray, start: Value) -> list[Value]:
        """Load those channels of the query at `start` that this thread has of each key."""
        return [array[start + channel] for channel in self._own_channels(KEYS)]

    def _own_channels(self, side: int) -> list[Value]:
        """Return the numbers of this thread's channels, in keys or in values."""
        per_word = self._cache.channels_per_word
        return [word * per_word + offset for word in self._own_words[side] for offset in range(per_word)]

    def _unpack(self, words: list[Value]) -> list[Value]:
        return self._cache.codec.unpack_words(words, self._kernel.platform.halves)

    def score(self, query: list[Value], key: list[Value], scale: Value | None) -> Value:
        """Return the score of a query and a key, whose channels the cluster shares. A quantized key has a scale."""
        score = across_lanes(self._kernel, product_sum(query, key), operator.add)
        if scale:
            score *= scale
        return soft_capped(score, self._heads.softcap)

    def over_pages(self, queries: list[list[Value]], end: Value) -> list[_Softmax]:
        """Loop over the pages. Return each query's sums over this cluster's share of the positions before `end`."""
        kernel = self._kernel
        code = kernel.code
        window = self._heads.window
        first_seen = (self._cache.position + 1).max(window) - window if window else code.index(0)
        # The splits take turns at the pages. A wide workgroup takes several of its split's at once.
        pages_at_once = kernel.threads // _THREADS_PER_PAGE
        first_page_of_split = first_seen // PAGE_SIZE + kernel.workgroup(2)
        first_page = first_page_of_split + kernel.thread // _THREADS_PER_PAGE * self._splits

        masked = code.constant(MASKED, F32)
        zero = code.constant(0.0, F32)
        empty = _Softmax(largest=masked, total=zero, channels=[zero] * len(queries[0]))
        state = empty.as_state() * len(queries)
        with code.loop(first_page, end.ceil_div(PAGE_SIZE), self._splits * pages_at_once, carry=state) as page:
            updated = self._add_page(_softmaxes_in(state, len(queries)), queries, page, first_seen, end)
            state[:] = [field for softmax in updated for field in softmax.as_state()]
        return _softmaxes_in(state, len(queries))

    def _add_page(
        self, softmaxes: list[_Softmax], queries: list[list[Value]], page: Value, first_seen: Value, end: Value
    ) -> list[_Softmax]:
        """Return each query's sums, with this cluster's four positions of a page added."""
        first_slot = self._kernel.thread % _THREADS_PER_PAGE // CLUSTER * _SLOTS
        positions = [page * PAGE_SIZE + first_slot + offset for offset in range(_SLOTS)]
        # Later slots may hold anything. Such a key's score is masked, but such a value must not be read.
        slots = [position.min(end - 1) % PAGE_SIZE for position in positions]
        key_start = self._cache.start(page, KEYS)
        value_start = self._cache.start(page, VALUES)
        key_words = self._load_keys(key_start, first_slot)
        value_words = [self._load_value(value_start, slot) for slot in slots]
        key_scales = [self._load_scale(key_start, slot) for slot in slots]
        value_scales = [self._load_scale(value_start, slot) for slot in slots]

        keys = [self._unpack(words) for words in key_words]
        values = [self._unpack(words) for words in value_words]
        updated = []
        for softmax, query in zip(softmaxes, queries, strict=True):
            scores = []
            for key, scale, position in zip(keys, key_scales, positions, strict=True):
                score = self.score(query, key, scale)
                if self._bias:
                    score += self._bias[self._kernel.workgroup(1) * self._bias.shape[2] + position.min(end - 1)]
                is_seen = (first_seen <= position) & (position < end)
                scores.append(is_seen.select(score, MASKED))
            updated.append(softmax.add(scores, values, value_scales))
        return updated

    def _load_keys(self, start: Value, first_slot: Value) -> list[list[Value]]:
        """Load this thread's words of four neighbouring keys, and return them key by key."""
        by_word = []
        for word in self._own_words[KEYS]:
            index = start + self._cache.word_index(KEYS, first_slot, word)
            by_word.append(self._keys[index // _SLOTS].scalars())
        return [list(key) for key in zip(*by_word, strict=True)]

    def _load_value(self, start: Value, slot: Value) -> list[Value]:
        """Load this thread's words of one value."""
        words = []
        for first_word in self._own_words[VALUES][:: self._span]:
            index = start + self._cache.word_index(VALUES, slot, first_word)
            words += self._values[index // self._span].scalars()
        return words

    def _load_scale(self, start: Value, slot: Value) -> Value | None:
        """Load the scale of one key or value, if the cache is quantized."""
        if not self._heads.stored.is_quantized:
            return None
        return self._cache.memory[start + self._cache.scale_index(slot)].bitcast(F32)

    def store(self, side: int, source: FlatArray, condition: Value) -> list[Value]:
        """Write the row's key or value to the cache if `condition` holds. Return this thread's channels, as stored."""
        kernel = self._kernel
        cache = self._cache
        numbers = [source[channel] for channel in self._own_channels(side)]
        scale = None
        if self._heads.stored.is_quantized:
            scale = cache.codec.scale_for(across_lanes(kernel, largest_magnitude(numbers), Value.max))
            numbers = [number / scale for number in numbers]
        words = []
        for first in range(0, len(numbers), cache.channels_per_word):
            in_word = numbers[first : first + cache.channels_per_word]
            words.append(cache.codec.pack_word(in_word, kernel.platform.pack_halves))

        with kernel.code.when(condition):
            start = cache.start(cache.position // PAGE_SIZE, side)
            slot = cache.position % PAGE_SIZE
            for index, word in zip(self._own_words[side], words, strict=True):
                cache.memory[start + cache.word_index(side, slot, index)] = word
            if scale:
                with kernel.code.when(self._lane.equals(0)):
                    cache.memory[start + cache.scale_index(slot)] = scale.bitcast(I32)
        rounded = self._unpack(words)
        return [number * scale for number in rounded] if scale else rounded

    def _with_sink(self, softmax: _Softmax, head: Value) -> _Softmax:
        """Add the head's sink, if it has one, in the first cluster of the first split."""
        if not self._sinks:
            return softmax
        is_first_cluster = self._kernel.workgroup(2).equals(0) & (self._kernel.thread < CLUSTER)
        score = is_first_cluster.select(self._sinks[head], MASKED)
        return softmax.add(scores=[score], values=[[score.like(0.0)] * len(softmax.channels)], scales=[None])

    def write(self, softmaxes: list[_Softmax], first_head: Value) -> None:
        """Merge the clusters' sums, and write them as the kernel's last result.

        With several splits they are not normalized, as whatever combines the splits does that.
        """
        kernel = self._kernel
        heads = self._heads
        is_split = self._splits > 1
        if is_split:
            width = heads.size + _SPLIT_FIELDS
            result = kernel.output_rows(self._splits, heads.queries, width)
        else:
            width = heads.size
            result = kernel.output_rows(heads.queries * width)
        clusters = kernel.threads // CLUSTER
        cluster = kernel.thread // CLUSTER
        stride = heads.size + 1  # Spreads the clusters over the banks.
        scores = kernel.shared(clusters)
        totals = kernel.shared(clusters)
        channels = kernel.shared(clusters * stride)

        for head, own in enumerate(softmaxes):
            softmax = self._with_sink(own, first_head + head)
            # Each cluster rescales its sums to the largest score of all.
            with kernel.code.when(self._lane.equals(0)):
                scores[cluster] = softmax.largest
            kernel.barrier()
            largest = across_array(kernel, scores, 0, clusters, Value.max)
            share = plain_exp(softmax.largest - largest)
            with kernel.code.when(self._lane.equals(0)):
                totals[cluster] = softmax.total * share
            for channel, number in zip(self._own_channels(VALUES), softmax.channels, strict=True):
                channels[cluster * stride + channel] = number * share
            kernel.barrier()

            # Then a thread adds up one channel of all clusters.
            total = across_array(kernel, totals, 0, clusters, operator.add)
            row_and_split = kernel.workgroup(1) * self._splits + kernel.workgroup(2)
            start = (row_and_split * heads.queries + first_head + head) * width
            with kernel.each(heads.size) as channel:
                merged = reduce(operator.add, (channels[channel + other * stride] for other in range(clusters)))
                result[start + channel] = merged if is_split else merged / total.max(1e-30)
            if is_split:
                with kernel.each(1):
                    result[start + heads.size] = largest
                    result[start + heads.size + 1] = total
