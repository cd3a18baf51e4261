"""Attention on subgroups, over the cache that `gpu/attention.py` lays out.

A cluster takes four positions of a page, and 16 clusters take the page. Its threads share out the channels: they load
all their keys and values at once, add up the scores by shuffles, and keep a running softmax of the cluster's own. So
the loop over pages has no barrier. At the end, the clusters' results are merged in workgroup memory.
"""

import math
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
"""The positions that a cluster takes."""
_THREADS_PER_PAGE = PAGE_SIZE // _SLOTS * CLUSTER
_MOST_CHANNELS = 256
"""Of all the heads of a workgroup. The queries and the sums then take 64 registers."""
_WORKGROUPS_TO_FILL_A_CARD = 128


def attends_on_subgroups(platform: Platform, heads: Heads) -> bool:
    """Each thread of a cluster must get the same number of whole words."""
    fills_clusters = heads.size * cache_codec(heads.stored).bits % (32 * CLUSTER) == 0
    return platform.has_subgroups and fills_clusters and heads.size <= _MOST_CHANNELS


def useful_splits(heads: Heads) -> int:
    """For one row. More would only add to the work of combining them."""
    return max(2, _WORKGROUPS_TO_FILL_A_CARD // heads.queries)


def subgroup_attend_kernel(
    name: str, platform: Platform, leading: Shape, heads: Heads, splits: int, bias: TensorType | None = None
) -> str:
    """The same as `attend_kernel`. A workgroup has one row, one split, and a few heads that share their keys."""
    count = max(each for each in (1, 2, 3, 4) if heads.shared % each == 0 and each * heads.size <= _MOST_CHANNELS)
    kernel = GpuKernel(name, platform, leading, _threads(heads, splits))
    row = kernel.workgroup(1)
    first_head = kernel.workgroup(0) * count
    given = kernel.input_rows(heads.queries, heads.size)
    cache = PortableCache(kernel, heads, row, first_head // heads.shared)
    attention = _Attention(kernel, heads, cache, splits, kernel.input(bias) if bias else None)
    start = (row * heads.queries + first_head) * heads.size
    queries = [attention.key_channels(given, start + head * heads.size) for head in range(count)]
    attention.write(attention.over_pages(queries, cache.position + 1), first_head)
    return kernel.finish(heads.queries // count, kernel.host_rows(), splits)


def store_and_attend_kernel(
    name: str, platform: Platform, leading: Shape, heads: Heads, scale: float, rotary: int, splits: int
) -> str:
    """The operands of `store_kernel` -> (cache, the result of `attend_kernel`)

    No two rows may be of one sequence. A workgroup has one head. It reads only earlier positions from the cache,
    and rounds the row's own key and value by itself, so it does not wait for the workgroup that stores them.
    """
    kernel = GpuKernel(name, platform, leading, _threads(heads, splits))
    size = heads.size
    head, row, split = (kernel.workgroup(axis) for axis in range(3))
    query, key, value = (kernel.input_rows(count * size) for count in (heads.queries, heads.kv, heads.kv))
    angles = [kernel.input_rows(rotary) for _ in range(2 if rotary else 0)]
    cache = PortableCache(kernel, heads, row, head // heads.shared, updated=True)
    attention = _Attention(kernel, heads, cache, splits, None)

    own_query, own_key, own_value = (kernel.shared(size) for _ in range(3))
    with kernel.each(size) as channel:
        own_query[channel] = rotated(query, (row * heads.queries + head) * size + channel, size, angles, row) * scale
        index = (row * heads.kv + head // heads.shared) * size + channel
        own_key[channel] = rotated(key, index, size, angles, row)
        own_value[channel] = value[index]
    kernel.barrier()

    queries = attention.key_channels(own_query, kernel.code.index(0))
    (softmax,) = attention.over_pages([queries], cache.position)
    is_first_cluster = split.equals(0) & (kernel.thread < CLUSTER)
    stores = is_first_cluster & (head % heads.shared).equals(0)
    keys = attention.store(KEYS, own_key, stores)
    values = attention.store(VALUES, own_value, stores)
    score = is_first_cluster.select(attention.score(queries, keys, None), MASKED)
    attention.write([softmax.add([score], [values], [None])], head)
    return kernel.finish(heads.queries, kernel.host_rows(), splits)


def merged_runs(kernel: GpuKernel, heads: Heads, splits: int) -> Callable[[Value, Value], list[Value]]:
    """Declare the splits' results as an operand. Return a function that gives a run of attention's result in a row."""
    pairs = kernel.input_rows(splits, heads.queries, heads.size + 2, item=F32 * 2)
    runs_per_head = heads.size // RUN

    def read(row: Value, run: Value) -> list[Value]:
        head = run // runs_per_head
        starts = [((row * splits + split) * heads.queries + head) * (heads.size // 2 + 1) for split in range(splits)]
        scores, totals = zip(*(pairs[start + heads.size // 2].scalars() for start in starts), strict=True)
        largest = reduce(Value.max, scores)
        shares = [plain_exp(score - largest) for score in scores]
        zero = largest.like(0.0)
        inverse = zero.like(1.0) / dot(totals, shares, zero)
        first = run % runs_per_head * (RUN // 2)
        parts = [[each for at in range(RUN // 2) for each in pairs[start + first + at].scalars()] for start in starts]
        return [dot(channel, shares, zero) * inverse for channel in zip(*parts, strict=True)]

    return read


def _threads(heads: Heads, splits: int) -> int:
    """Splits mean few rows, which need the most loads in flight. The merge must fit in workgroup memory."""
    return WIDE_WORKGROUP if splits > 1 and heads.size <= 128 else THREADS


@dataclass(frozen=True)
class _Softmax:
    """One head's sums over the positions so far, each weighted by `exp(score - largest)`."""

    largest: Value
    total: Value
    channels: list[Value]

    @property
    def fields(self) -> list[Value]:
        return [self.largest, self.total, *self.channels]

    def add(self, scores: list[Value], values: list[list[Value]], scales: list[Value | None]) -> "_Softmax":
        """With a few more positions. A quantized value has a scale."""
        largest = reduce(Value.max, scores, self.largest)
        decay = plain_exp(self.largest - largest)
        total = self.total * decay
        channels = [channel * decay for channel in self.channels]
        for score, value, scale in zip(scores, values, scales, strict=True):
            weight = (score < MASKED / 2).select(score.like(0.0), plain_exp(score - largest))
            total += weight
            weight = weight * scale if scale else weight
            channels = [each.fma(weight, channel) for each, channel in zip(value, channels, strict=True)]
        return _Softmax(largest, total, channels)


class _Attention:
    def __init__(
        self, kernel: GpuKernel, heads: Heads, cache: PortableCache, splits: int, bias: FlatArray | None
    ) -> None:
        self._kernel = kernel
        self._heads = heads
        self._cache = cache
        self._splits = splits
        self._bias = bias
        self._lane = kernel.thread % CLUSTER
        # A load takes one word of four keys, or a few neighbouring words of one value.
        self._span = math.gcd(cache.words // CLUSTER, 4)
        self._keys = kernel.view(cache.memory, I32 * _SLOTS)
        self._values = kernel.view(cache.memory, I32 * self._span) if self._span > 1 else cache.memory
        self._words = {
            KEYS: [self._lane + first for first in range(0, cache.words, CLUSTER)],
            VALUES: [
                self._lane * self._span + (first + at)
                for first in range(0, cache.words, CLUSTER * self._span)
                for at in range(self._span)
            ],
        }
        """This thread's words of each key and of each value."""

    def key_channels(self, array: FlatArray, start: Value) -> list[Value]:
        """The channels of a head that this thread has of each key."""
        return [array[start + channel] for channel in self._channels(KEYS)]

    def _channels(self, half: int) -> list[Value]:
        count = self._cache.channels_per_word
        return [word * count + at for word in self._words[half] for at in range(count)]

    def _unpack(self, words: list[Value]) -> list[Value]:
        return self._cache.codec.unpack_words(words, self._kernel.platform.halves)

    def score(self, query: list[Value], key: list[Value], scale: Value | None) -> Value:
        score = across_lanes(self._kernel, product_sum(query, key), Value.__add__)
        return soft_capped(score * scale if scale else score, self._heads.softcap)

    def over_pages(self, queries: list[list[Value]], end: Value) -> list[_Softmax]:
        """This cluster's share of the positions before `end`, for each query."""
        kernel, code, window = self._kernel, self._kernel.code, self._heads.window
        first_seen = (self._cache.position + 1).max(window) - window if window else code.index(0)
        pages_at_once = kernel.threads // _THREADS_PER_PAGE
        first_page = first_seen // PAGE_SIZE + kernel.workgroup(2) + kernel.thread // _THREADS_PER_PAGE * self._splits
        empty = [code.constant(MASKED, F32)] + [code.constant(0.0, F32)] * (1 + len(queries[0]))
        state = empty * len(queries)

        def softmaxes() -> list[_Softmax]:
            starts = range(0, len(state), len(empty))
            return [_Softmax(state[at], state[at + 1], state[at + 2 : at + len(empty)]) for at in starts]

        with code.loop(first_page, end.ceil_div(PAGE_SIZE), self._splits * pages_at_once, carry=state) as page:
            updated = self._add_page(softmaxes(), queries, page, first_seen, end)
            state[:] = [field for softmax in updated for field in softmax.fields]
        return softmaxes()

    def _add_page(
        self, softmaxes: list[_Softmax], queries: list[list[Value]], page: Value, first_seen: Value, end: Value
    ) -> list[_Softmax]:
        cache = self._cache
        first_slot = self._kernel.thread % _THREADS_PER_PAGE // CLUSTER * _SLOTS
        positions = [page * PAGE_SIZE + first_slot + at for at in range(_SLOTS)]
        # Later slots may hold anything. Such a key's score is masked, but such a value must not be read.
        slots = [position.min(end - 1) % PAGE_SIZE for position in positions]
        key_start, value_start = (cache.start(page, half) for half in (KEYS, VALUES))
        key_words = [
            self._keys[(key_start + cache.word_index(KEYS, first_slot, word)) // _SLOTS].scalars()
            for word in self._words[KEYS]
        ]
        value_words = [self._load_value(value_start, slot) for slot in slots]
        key_scales = [self._scale(key_start, slot) for slot in slots]
        value_scales = [self._scale(value_start, slot) for slot in slots]

        keys = [self._unpack(list(words)) for words in zip(*key_words, strict=True)]
        values = list(map(self._unpack, value_words))
        updated = []
        for softmax, query in zip(softmaxes, queries, strict=True):
            scores = []
            for key, scale, position in zip(keys, key_scales, positions, strict=True):
                score = self.score(query, key, scale)
                if self._bias:
                    score += self._bias[self._kernel.workgroup(1) * self._bias.shape[2] + position.min(end - 1)]
                scores.append(((first_seen <= position) & (position < end)).select(score, MASKED))
            updated.append(softmax.add(scores, values, value_scales))
        return updated

    def _load_value(self, start: Value, slot: Value) -> list[Value]:
        indices = (start + self._cache.word_index(VALUES, slot, word) for word in self._words[VALUES][:: self._span])
        return [word for index in indices for word in self._values[index // self._span].scalars()]

    def _scale(self, start: Value, slot: Value) -> Value | None:
        if not self._heads.stored.is_quantized:
            return None
        return self._cache.memory[start + self._cache.scale_index(slot)].bitcast(F32)

    def store(self, half: int, source: FlatArray, condition: Value) -> list[Value]:
        """Write the row's key or value to the cache if `condition` holds. Return this thread's channels, as stored."""
        kernel, cache, stored = self._kernel, self._cache, self._heads.stored
        numbers = [source[channel] for channel in self._channels(half)]
        step = None
        if stored.is_quantized:
            step = cache.codec.scale_for(across_lanes(kernel, largest_magnitude(numbers), Value.max))
            numbers = [number / step for number in numbers]
        count = cache.channels_per_word
        words = [
            cache.codec.pack_word(numbers[at : at + count], kernel.platform.pack_halves)
            for at in range(0, len(numbers), count)
        ]
        with kernel.code.when(condition):
            start = cache.start(cache.position // PAGE_SIZE, half)
            slot = cache.position % PAGE_SIZE
            for index, word in zip(self._words[half], words, strict=True):
                cache.memory[start + cache.word_index(half, slot, index)] = word
            if step:
                with kernel.code.when(self._lane.equals(0)):
                    cache.memory[start + cache.scale_index(slot)] = step.bitcast(I32)
        return [number * step if step else number for number in self._unpack(words)]

    def write(self, softmaxes: list[_Softmax], first_head: Value) -> None:
        """Merge the clusters' sums, and write them as the kernel's last result."""
        kernel, heads, splits = self._kernel, self._heads, self._splits
        width = heads.size + 2 if splits > 1 else heads.size
        result = kernel.output_rows(*([splits, heads.queries, width] if splits > 1 else [heads.queries * width]))
        clusters = kernel.threads // CLUSTER
        cluster = kernel.thread // CLUSTER
        stride = heads.size + 1  # Spreads the clusters over the banks.
        scores, totals, channels = (kernel.shared(clusters * each) for each in (1, 1, stride))
        for at, softmax in enumerate(softmaxes):
            with kernel.code.when(self._lane.equals(0)):
                scores[cluster] = softmax.largest
            kernel.barrier()
            largest = across_array(kernel, scores, 0, clusters, Value.max)
            share = plain_exp(softmax.largest - largest)
            with kernel.code.when(self._lane.equals(0)):
                totals[cluster] = softmax.total * share
            for channel, number in zip(self._channels(VALUES), softmax.channels, strict=True):
                channels[cluster * stride + channel] = number * share
            kernel.barrier()

            total = across_array(kernel, totals, 0, clusters, Value.__add__)
            start = ((kernel.workgroup(1) * splits + kernel.workgroup(2)) * heads.queries + first_head + at) * width
            with kernel.each(heads.size) as channel:
                mixed = reduce(Value.__add__, (channels[channel + each * stride] for each in range(clusters)))
                result[start + channel] = mixed if splits > 1 else mixed / total.max(1e-30)
            if splits > 1:
                with kernel.each(1):
                    result[start + heads.size] = largest
                    result[start + heads.size + 1] = total
