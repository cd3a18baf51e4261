"""Causal attention over the paged KV cache, as three kernels: store, attend, combine.

A page has the size that `runtime/artifact/paging.py` gives it, in an order that suits a GPU. Its keys are
`[words, 64]` and its values `[64, words]`, where a word holds neighbouring channels of one position. So threads read
consecutive words in both, and no two rows write to the same word. A *slot* is a position's place in its page.

A sequence's pages are dealt in turn to splits, each with a running softmax, so that one row fills many workgroups.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from qcompile.compiler.backends.common.dispatch_groups import Heads
from qcompile.compiler.backends.gpu.common.kernel import FlatArray, GpuKernel
from qcompile.compiler.backends.gpu.common.platforms import Platform
from qcompile.compiler.backends.gpu.portable.matvec import dot
from qcompile.compiler.mlir.builder import F32, I32, INDEX, Index, Value
from qcompile.compiler.mlir.functions import soft_capped
from qcompile.compiler.mlir.tensors import Shape, TensorType
from qcompile.compiler.weights.codecs import cache_codec
from qcompile.runtime.artifact.paging import PAGE_SIZE, CacheShape

MASKED = -1e30
"""The score of a position that a query may not see."""

# The two halves of a page.
KEYS = 0
VALUES = 1

_MOST_SHARED_HEADS = 4
_WORDS_IN_FLIGHT = 8
_SOFTMAX_FIELDS = 2
"""A split's result for one head has the largest score and the sum of weights after its channels."""


def fills_words(cache: CacheShape) -> bool:
    """Whether a head's cached key is a whole number of 32-bit words, as these kernels need."""
    return cache.head_size * cache_codec(cache).bits % 32 == 0


class PortableCache:
    """One row's view of one key head in the cache, as 32-bit words.

    It declares these operands: the cache, positions, sequences and the page table.
    """

    def __init__(self, kernel: GpuKernel, heads: Heads, row: Value, head: Value, *, updated: bool = False) -> None:
        self._heads = heads
        self._head = head
        self.codec = cache_codec(heads.stored)
        self.channels_per_word = 32 // self.codec.bits
        self.words = heads.size // self.channels_per_word
        """The number of words in one key or value."""
        self.memory = kernel.input(heads.cache, I32, updated=updated)
        positions = kernel.input(TensorType((None,), I32))
        sequences = kernel.input(TensorType((None,), I32))
        self._page_table = kernel.input(TensorType((None, None), I32))
        self.position = positions[row].to(INDEX)
        """The row's position in its sequence."""
        self._first_table_entry = sequences[row].to(INDEX) * self._page_table.shape[1]

    def start(self, page: Value, half: int) -> Value:
        """Return the index in `memory` at which the keys or the values of the sequence's nth page start."""
        stored_page = self._page_table[self._first_table_entry + page].to(INDEX)
        words_per_half = self._heads.stored.width // self.channels_per_word
        return ((stored_page * self._heads.kv + self._head) * 2 + half) * words_per_half

    def word_index(self, half: int, slot: Value, word: Value) -> Value:
        """Return where the nth word of a slot's key or value lies, counted from `start`."""
        if half == KEYS:
            return word * PAGE_SIZE + slot
        return slot * self.words + word

    def scale_index(self, slot: Value) -> Value:
        """Return where a slot's scale lies in a quantized cache, counted from `start`."""
        return slot + PAGE_SIZE * self.words

    def scaled(self, number: Value, start: Value, slot: Value) -> Value:
        """Return `number` times the scale of a slot's key or value, if the cache is quantized."""
        if not self._heads.stored.is_quantized:
            return number
        return number * self.memory[start + self.scale_index(slot)].bitcast(F32)


def rotated(source: FlatArray, index: Value, size: int, angles: Sequence[FlatArray], row: Value) -> Value:
    """Load `source[index]`, one channel of a head of `size` channels, and apply the rotary embedding to it.

    `angles` are cos and sin, each `[rows, rotary]`, or empty if nothing is rotated.
    """
    if not angles:
        return source[index]
    rotary = angles[0].shape[-1]
    assert isinstance(rotary, int)
    channel = (index % size).min(rotary - 1)
    cos, sin = (table[row * rotary + channel] for table in angles)
    in_first_half = channel < rotary // 2
    partner = source[in_first_half.select(index + rotary // 2, index - rotary // 2)]
    own = source[index]
    signed_partner = in_first_half.select(-partner, partner)
    turned = own.fma(cos, signed_partner * sin)
    if rotary == size:
        return turned
    is_rotated = index % size < rotary
    return is_rotated.select(turned, source[index])


def store_kernel(name: str, platform: Platform, leading: Shape, heads: Heads, scale: float, rotary: int) -> str:
    """Return a kernel that rotates the first `rotary` channels of queries and keys, and caches keys and values.

    Operands: queries, keys and values, each `[rows, its heads * size]`; unless `rotary` is 0, cos and sin, each
    `[rows, rotary]`; then those of `PortableCache`.
    Results: the cache, updated in place; and the queries times `scale`, `[rows, heads, size]`.

    A workgroup has one row's key head, with its query heads.
    """
    kernel = GpuKernel(name, platform, leading)
    size = heads.size
    head = kernel.workgroup(0)
    row = kernel.workgroup(1)
    queries = kernel.input_rows(heads.queries * size)
    keys = kernel.input_rows(heads.kv * size)
    values = kernel.input_rows(heads.kv * size)
    angles = [kernel.input_rows(rotary), kernel.input_rows(rotary)] if rotary else []
    cache = PortableCache(kernel, heads, row, head, updated=True)
    scaled_queries = kernel.output_rows(heads.queries, size)
    key_and_value = kernel.shared(2 * size)

    head_start = (row * heads.kv + head) * size
    with kernel.each(heads.shared * size) as offset:
        index = head_start * heads.shared + offset
        scaled_queries[index] = rotated(queries, index, size, angles, row) * scale
    with kernel.each(size) as channel:
        key_and_value[channel] = rotated(keys, head_start + channel, size, angles, row)
        key_and_value[channel + size] = values[head_start + channel]
    kernel.barrier()
    _write_to_cache(kernel, heads, cache, key_and_value)
    return kernel.finish(heads.kv, kernel.host_rows())


def _write_to_cache(kernel: GpuKernel, heads: Heads, cache: PortableCache, key_and_value: FlatArray) -> None:
    """Encode the row's key and value, which follow each other in workgroup memory, a word of each to a thread."""
    code = kernel.code
    per_word = cache.channels_per_word
    slot = cache.position % PAGE_SIZE
    with kernel.each(cache.words) as word:
        for half in (KEYS, VALUES):
            start = cache.start(cache.position // PAGE_SIZE, half)
            first_channel = half * heads.size
            numbers = [key_and_value[word * per_word + (first_channel + offset)] for offset in range(per_word)]
            if heads.stored.is_quantized:
                largest = [code.constant(0.0, F32)]
                with code.loop(first_channel, first_channel + heads.size, carry=largest) as channel:
                    largest[0] = largest[0].max(key_and_value[channel].apply("math.absf"))
                scale = cache.codec.scale_for(largest[0])
                numbers = [number / scale for number in numbers]
                with code.when(word.equals(0)):
                    cache.memory[start + cache.scale_index(slot)] = scale.bitcast(I32)
            packed = cache.codec.pack_word(numbers, kernel.platform.pack_halves)
            cache.memory[start + cache.word_index(half, slot, word)] = packed


def _heads_per_workgroup(heads: Heads) -> int:
    """Return how many query heads read their key head together."""
    return max(count for count in range(1, _MOST_SHARED_HEADS + 1) if heads.shared % count == 0)


class _Softmax(NamedTuple):
    """One head's softmax over the positions so far, as one thread holds it."""

    largest_score: Value
    weight_sum: Value
    channels: list[Value]
    """The weighted sums of the values, for the channels in this thread's words."""


class _Attend:
    """Writes the kernel of `attend_kernel`.

    A workgroup has one row, one split, and a few query heads that share their keys. It has a thread for each slot.
    For each page, a thread first scores one position, and then sums its own words of the values over all positions.
    """

    def __init__(self, kernel: GpuKernel, heads: Heads, splits: int, bias: TensorType | None) -> None:
        """Declare the operands, the result and the workgroup memory."""
        self._kernel = kernel
        self._code = kernel.code
        self._heads = heads
        self._splits = splits
        self._head_count = _heads_per_workgroup(heads)
        self._first_head = kernel.workgroup(0) * self._head_count
        self._row = kernel.workgroup(1)
        self._split = kernel.workgroup(2)

        self._all_queries = kernel.input_rows(heads.queries, heads.size)
        self._cache = PortableCache(kernel, heads, self._row, head=self._first_head // heads.shared)
        self._bias = kernel.input(bias) if bias else None
        self._sinks = kernel.input(heads.sinks) if heads.sinks else None
        if splits > 1:
            self._result = kernel.output_rows(splits, heads.queries, heads.size + _SOFTMAX_FIELDS)
        else:
            self._result = kernel.output_rows(heads.queries * heads.size)

        self._queries = kernel.shared(self._head_count * heads.size)
        self._scores = kernel.shared(self._head_count * PAGE_SIZE)
        self._weights = kernel.shared(self._head_count * PAGE_SIZE)
        self._own_words = [kernel.thread + first for first in range(0, self._cache.words, kernel.threads)]
        """The words of a value that this thread sums. The last may lie past the value's end."""
        self._sums_per_head = 1 + len(self._own_words) * self._cache.channels_per_word
        """How many sums a thread has for each head: that of the weights, and then one for each of its channels."""

    def emit(self) -> None:
        """Emit the kernel's body."""
        heads = self._heads
        with self._kernel.each(self._head_count * heads.size) as offset:
            first_query = self._row * heads.queries + self._first_head
            self._queries[offset] = self._all_queries[first_query * heads.size + offset]
        self._kernel.barrier()
        for head, softmax in enumerate(self._attend_pages()):
            place = (self._row * self._splits + self._split) * heads.queries + self._first_head + head
            self._write(place, softmax)

    def _attend_pages(self) -> list[_Softmax]:
        """Return each head's softmax over this split's pages."""
        code = self._code
        count = self._head_count
        position = self._cache.position
        window = self._heads.window

        # The loop carries each head's largest score, and then each head's sums.
        state = [code.constant(MASKED, F32)] * count
        state += [code.constant(0.0, F32)] * (count * self._sums_per_head)
        if self._sinks:  # The first split starts with them.
            is_first = self._split.equals(0)
            for head in range(count):
                state[head] = is_first.select(self._sinks[self._first_head + head], MASKED)
                state[count + head * self._sums_per_head] = is_first.select(code.constant(1.0, F32), 0.0)
        first_visible = (position + 1).max(window) - window if window else code.index(0)
        first_page = first_visible // PAGE_SIZE + self._split
        with code.loop(first_page, position // PAGE_SIZE + 1, step=self._splits, carry=state) as page:
            old_largest = state[:count]
            old_sums = state[count:]
            filled = (position + 1 - page * PAGE_SIZE).min(PAGE_SIZE)
            scores = self._score(page, filled, first_visible)
            largest = self._weigh(scores, old_largest)
            decays = [(old - new).apply("math.exp") for old, new in zip(old_largest, largest, strict=True)]
            sums = [old * decays[index // self._sums_per_head] for index, old in enumerate(old_sums)]
            self._add_values(page, filled, sums)
            state[:] = largest + sums

        softmaxes = []
        for head in range(count):
            first = count + head * self._sums_per_head
            weight_sum, *channels = state[first : first + self._sums_per_head]
            softmaxes.append(_Softmax(largest_score=state[head], weight_sum=weight_sum, channels=channels))
        return softmaxes

    def _score(self, page: Value, filled: Value, first_visible: Value) -> list[Value]:
        """Return each head's score for this thread's slot of a page, of which the row sees the first `filled`."""
        thread = self._kernel.thread
        cache = self._cache
        start = cache.start(page, KEYS)
        slot = thread.min(filled - 1)  # Later slots may hold anything.
        scores = [self._code.constant(0.0, F32)] * self._head_count
        with self._code.loop(0, cache.words, carry=scores, unroll=_WORDS_IN_FLIGHT) as word:
            key = self._load_channels(start + cache.word_index(KEYS, slot, word))
            first_channel = word * len(key)
            for head in range(self._head_count):
                head_start = head * self._heads.size
                query = [self._queries[first_channel + (head_start + offset)] for offset in range(len(key))]
                scores[head] = dot(query, key, scores[head])
        scores = [soft_capped(cache.scaled(score, start, slot), self._heads.softcap) for score in scores]
        position = page * PAGE_SIZE + slot
        if self._bias:
            bias = self._bias
            scores = [score + bias[self._kernel.workgroup(1) * bias.shape[2] + position] for score in scores]
        is_visible = (thread < filled) & (first_visible <= position)
        return [is_visible.select(score, MASKED) for score in scores]

    def _weigh(self, scores: list[Value], old_largest: list[Value]) -> list[Value]:
        """Write the weight of this thread's slot to `_weights`, and return each head's new largest score."""
        kernel = self._kernel
        for head, score in enumerate(scores):
            self._scores[kernel.thread + head * PAGE_SIZE] = score
        kernel.barrier()
        largest = old_largest[:]
        with self._code.loop(0, PAGE_SIZE, carry=largest) as slot:
            for head in range(self._head_count):
                largest[head] = largest[head].max(self._scores[slot + head * PAGE_SIZE])
        for head, score in enumerate(scores):
            is_masked = score < MASKED / 2
            weight = is_masked.select(score.like(0.0), (score - largest[head]).apply("math.exp"))
            self._weights[kernel.thread + head * PAGE_SIZE] = weight
        kernel.barrier()
        return largest

    def _add_values(self, page: Value, filled: Value, sums: list[Value]) -> None:
        """Add the weights and the weighted values of a page's first `filled` slots to each head's `sums`."""
        cache = self._cache
        start = cache.start(page, VALUES)
        with self._code.loop(0, filled, carry=sums, unroll=_WORDS_IN_FLIGHT) as slot:
            values = []
            for word in self._own_words:
                values += self._load_channels(start + cache.word_index(VALUES, slot, word.min(cache.words - 1)))
            for head in range(self._head_count):
                weight = self._weights[slot + head * PAGE_SIZE]
                first = head * self._sums_per_head
                sums[first] += weight
                scaled_weight = cache.scaled(weight, start, slot)
                for index, value in enumerate(values, start=first + 1):
                    sums[index] = value.fma(scaled_weight, sums[index])

    def _load_channels(self, index: Value) -> list[Value]:
        """Load one word of the cache, and return its channels as f32, without a quantized cache's scale."""
        return self._cache.codec.unpack_word(self._cache.memory[index], self._kernel.platform.halves)

    def _write(self, place: Value, softmax: _Softmax) -> None:
        """Write this thread's channels of the result's nth head, counted through all rows and splits."""
        size = self._heads.size
        per_word = self._cache.channels_per_word
        is_partial = self._splits > 1
        start = place * (size + _SOFTMAX_FIELDS if is_partial else size)
        for index, word in enumerate(self._own_words):
            with self._code.when(word < self._cache.words):
                for offset in range(per_word):
                    channel = softmax.channels[index * per_word + offset]
                    if not is_partial:
                        channel /= softmax.weight_sum.max(1e-30)
                    self._result[start + word * per_word + offset] = channel
        if is_partial:
            with self._kernel.each(1):
                self._result[start + size] = softmax.largest_score
                self._result[start + size + 1] = softmax.weight_sum


def attend_kernel(
    name: str, platform: Platform, leading: Shape, heads: Heads, splits: int, bias: TensorType | None = None
) -> str:
    """Return a kernel that attends to the cache, with a softmax for each split.

    Operands: the queries from `store_kernel`; those of `PortableCache`; and, given its type, a bias for the scores,
    `[sequences, rows of each, positions]`.
    Result: with one split, attention's, `[rows, heads * size]`. With more, `[rows, splits, heads, size + 2]` for
    `combine_kernel`: the weighted sum of values, the largest score and the sum of weights.
    """
    kernel = GpuKernel(name, platform, leading, threads=PAGE_SIZE)
    _Attend(kernel, heads, splits, bias).emit()
    return kernel.finish(heads.queries // _heads_per_workgroup(heads), kernel.host_rows(), splits)


def combine_kernel(name: str, platform: Platform, leading: Shape, heads: Heads, splits: int) -> str:
    """Return a kernel that merges the splits' softmaxes. A workgroup has one head of one row.

    Operand: the splits' results from `attend_kernel`. Result: attention's, `[rows, heads * size]`.
    """
    kernel = GpuKernel(name, platform, leading)
    size = heads.size
    partial_size = size + _SOFTMAX_FIELDS
    head = kernel.workgroup(0)
    row = kernel.workgroup(1)
    partials = kernel.input_rows(splits, heads.queries, partial_size)
    result = kernel.output_rows(heads.queries * size)
    starts = [((row * splits + split) * heads.queries + head) * partial_size for split in range(splits)]

    def from_each_split(field: Index) -> list[Value]:
        return [partials[start + field] for start in starts]

    with kernel.each(size) as channel:
        largest_scores = from_each_split(size)
        zero = kernel.code.constant(0.0, F32)
        largest = reduce(Value.max, largest_scores)
        decays = [(score - largest).apply("math.exp") for score in largest_scores]
        value_sum = dot(from_each_split(channel), decays, zero)
        weight_sum = dot(from_each_split(size + 1), decays, zero)
        result[(row * heads.queries + head) * size + channel] = value_sum / weight_sum
    return kernel.finish(heads.queries, kernel.host_rows())
