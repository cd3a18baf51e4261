"""Causal attention over the paged KV cache, as three kernels: store, attend, combine.

A page has the size that `runtime/artifact/paging.py` gives it, in an order that suits a GPU. Its keys are
`[words, 64]` and its values `[64, words]`, where a word holds neighbouring channels of one position. So threads read
consecutive words in both, and no two rows write to the same word.

A sequence's pages are dealt in turn to splits, each with a running softmax, so that one row fills many workgroups.
"""

from collections.abc import Sequence
from functools import reduce

from qcompile.compiler.backends.common.dispatch_groups import Heads
from qcompile.compiler.backends.gpu.common.kernel import FlatArray, GpuKernel
from qcompile.compiler.backends.gpu.common.platforms import Platform
from qcompile.compiler.backends.gpu.portable.matvec import dot
from qcompile.compiler.mlir.builder import F32, I32, INDEX, Value
from qcompile.compiler.mlir.functions import soft_capped
from qcompile.compiler.mlir.tensors import Shape, TensorType
from qcompile.compiler.weights.codecs import cache_codec
from qcompile.runtime.artifact.paging import PAGE_SIZE, CacheShape

MASKED = -1e30
KEYS, VALUES = 0, 1
_MOST_SHARED_HEADS = 4
_WORDS_IN_FLIGHT = 8


def fills_words(cache: CacheShape) -> bool:
    return cache.head_size * cache_codec(cache).bits % 32 == 0


class PortableCache:
    """Declares the operands: cache, positions, sequences, page table. It is one row's view of one key head."""

    def __init__(self, kernel: GpuKernel, heads: Heads, row: Value, head: Value, *, updated: bool = False) -> None:
        self._heads, self._head = heads, head
        self.codec = cache_codec(heads.stored)
        self.channels_per_word = 32 // self.codec.bits
        self.words = heads.size // self.channels_per_word
        self.memory = kernel.input(heads.cache, I32, updated=updated)
        positions, sequences = (kernel.input(TensorType((None,), I32)) for _ in range(2))
        self._table = kernel.input(TensorType((None, None), I32))
        self.position = positions[row].to(INDEX)
        self._first_page = sequences[row].to(INDEX) * self._table.shape[1]

    def start(self, page: Value, half: int) -> Value:
        """Of the keys or the values in the sequence's nth page."""
        stored = self._table[self._first_page + page].to(INDEX)
        return ((stored * self._heads.kv + self._head) * 2 + half) * (
            self._heads.stored.width // self.channels_per_word
        )

    def word_index(self, half: int, slot: Value, word: Value) -> Value:
        return word * PAGE_SIZE + slot if half == KEYS else slot * self.words + word

    def scale_index(self, slot: Value) -> Value:
        return slot + PAGE_SIZE * self.words

    def scaled(self, number: Value, start: Value, slot: Value) -> Value:
        if not self._heads.stored.is_quantized:
            return number
        return number * self.memory[start + self.scale_index(slot)].bitcast(F32)


def rotated(source: FlatArray, index: Value, size: int, angles: Sequence[FlatArray], row: Value) -> Value:
    """One channel of a head of that size, after the rotary embedding. `angles` are cos and sin, or none."""
    if not angles:
        return source[index]
    rotary = angles[0].shape[-1]
    assert isinstance(rotary, int)
    channel = (index % size).min(rotary - 1)
    cos, sin = (angle[row * rotary + channel] for angle in angles)
    in_first_half = channel < rotary // 2
    partner = source[in_first_half.select(index + rotary // 2, index - rotary // 2)]
    turned = source[index].fma(cos, in_first_half.select(-partner, partner) * sin)
    return turned if rotary == size else (index % size < rotary).select(turned, source[index])


def store_kernel(name: str, platform: Platform, leading: Shape, heads: Heads, scale: float, rotary: int) -> str:
    """(query, key, value, [cos, sin,] cache, positions, sequences, page table) -> (cache, scaled queries)

    Rotates the first `rotary` channels of queries and keys, and writes keys and values into the cache in place.
    """
    kernel = GpuKernel(name, platform, leading)
    code, size, head, row = kernel.code, heads.size, kernel.workgroup(0), kernel.workgroup(1)
    query, key, value = (kernel.input_rows(count * size) for count in (heads.queries, heads.kv, heads.kv))
    angles = [kernel.input_rows(rotary) for _ in range(2 if rotary else 0)]
    cache = PortableCache(kernel, heads, row, head, updated=True)
    queries, fresh = kernel.output_rows(heads.queries, size), kernel.shared(2 * size)

    first = (row * heads.kv + head) * size
    with kernel.each(heads.shared * size) as at:
        queries[first * heads.shared + at] = rotated(query, first * heads.shared + at, size, angles, row) * scale
    with kernel.each(size) as channel:
        fresh[channel] = rotated(key, first + channel, size, angles, row)
        fresh[channel + size] = value[first + channel]
    kernel.barrier()

    slot, count = cache.position % PAGE_SIZE, cache.channels_per_word
    with kernel.each(cache.words) as word:
        for half in (KEYS, VALUES):
            start = cache.start(cache.position // PAGE_SIZE, half)
            numbers = [fresh[word * count + (half * size + at)] for at in range(count)]
            if heads.stored.is_quantized:
                largest = [code.constant(0.0, F32)]
                with code.loop(half * size, (half + 1) * size, carry=largest) as channel:
                    largest[0] = largest[0].max(fresh[channel].apply("math.absf"))
                step = cache.codec.scale_for(largest[0])
                numbers = [number / step for number in numbers]
                with code.when(word.equals(0)):
                    cache.memory[start + cache.scale_index(slot)] = step.bitcast(I32)
            packed = cache.codec.pack_word(numbers, platform.pack_halves)
            cache.memory[start + cache.word_index(half, slot, word)] = packed
    return kernel.finish(heads.kv, kernel.host_rows())


class _Attend:
    """A workgroup has one row, one split, and a few query heads that share their keys.

    For each page, a thread first scores one position, and then sums one word of the values over all positions.
    """

    def __init__(
        self, name: str, platform: Platform, leading: Shape, heads: Heads, splits: int, bias: TensorType | None
    ) -> None:
        self.kernel = kernel = GpuKernel(name, platform, leading, threads=PAGE_SIZE)
        self.heads, self.splits, code, size = heads, splits, kernel.code, heads.size
        self.count = count = max(each for each in range(1, _MOST_SHARED_HEADS + 1) if heads.shared % each == 0)
        first_head, row, split = kernel.workgroup(0) * count, kernel.workgroup(1), kernel.workgroup(2)
        given = kernel.input_rows(heads.queries, size)
        self.cache = cache = PortableCache(kernel, heads, row, first_head // heads.shared)
        self.bias = kernel.input(bias) if bias else None
        result = kernel.output_rows(*([splits, heads.queries, size + 2] if splits > 1 else [heads.queries * size]))
        self.queries, self.scores, self.weights = (kernel.shared(count * each) for each in (size, PAGE_SIZE, PAGE_SIZE))
        self.own_words = [kernel.thread + at for at in range(0, cache.words, PAGE_SIZE)]
        with kernel.each(count * size) as at:
            self.queries[at] = given[(row * heads.queries + first_head) * size + at]
        kernel.barrier()

        # Each head's largest score, then for each head the sum of its weights and this thread's channels.
        self.fields = 1 + len(self.own_words) * cache.channels_per_word
        state = [code.constant(MASKED, F32)] * count + [code.constant(0.0, F32)] * (count * self.fields)
        self.first_seen = (cache.position + 1).max(heads.window) - heads.window if heads.window else code.index(0)
        with code.loop(
            self.first_seen // PAGE_SIZE + split, cache.position // PAGE_SIZE + 1, splits, carry=state
        ) as page:
            filled = (cache.position + 1 - page * PAGE_SIZE).min(PAGE_SIZE)
            largest = self._weigh(self._score(page, filled), state[:count])
            decays = [(old - new).apply("math.exp") for old, new in zip(state, largest, strict=False)]
            sums = [each * decays[at // self.fields] for at, each in enumerate(state[count:])]
            self._add_values(page, filled, sums)
            state[:] = largest + sums
        for head in range(count):
            own = state[count + head * self.fields :][: self.fields]
            self._write(result, (row * splits + split) * heads.queries + first_head + head, state[head], *own)

    def _score(self, page: Value, filled: Value) -> list[Value]:
        kernel, cache, size = self.kernel, self.cache, self.heads.size
        start, slot = cache.start(page, KEYS), kernel.thread.min(filled - 1)  # Later slots may hold anything.
        scores = [kernel.code.constant(0.0, F32)] * self.count
        with kernel.code.loop(0, cache.words, carry=scores, unroll=_WORDS_IN_FLIGHT) as word:
            key = self._channels(start + cache.word_index(KEYS, slot, word))
            for head in range(self.count):
                query = [self.queries[word * len(key) + (head * size + at)] for at in range(len(key))]
                scores[head] = dot(query, key, scores[head])
        scores = [soft_capped(cache.scaled(score, start, slot), self.heads.softcap) for score in scores]
        position = page * PAGE_SIZE + slot
        if self.bias:
            scores = [score + self.bias[kernel.workgroup(1) * self.bias.shape[2] + position] for score in scores]
        return [((kernel.thread < filled) & (self.first_seen <= position)).select(score, MASKED) for score in scores]

    def _weigh(self, scores: list[Value], so_far: list[Value]) -> list[Value]:
        """Leaves each position's weight in `weights`, and returns each head's largest score."""
        kernel, largest = self.kernel, so_far[:]
        for head, score in enumerate(scores):
            self.scores[kernel.thread + head * PAGE_SIZE] = score
        kernel.barrier()
        with kernel.code.loop(0, PAGE_SIZE, carry=largest) as slot:
            largest[:] = [old.max(self.scores[slot + head * PAGE_SIZE]) for head, old in enumerate(largest)]
        for head, score in enumerate(scores):
            self.weights[kernel.thread + head * PAGE_SIZE] = (score < MASKED / 2).select(
                score.like(0.0), (score - largest[head]).apply("math.exp")
            )
        kernel.barrier()
        return largest

    def _add_values(self, page: Value, filled: Value, sums: list[Value]) -> None:
        cache, start = self.cache, self.cache.start(page, VALUES)
        with self.kernel.code.loop(0, filled, carry=sums, unroll=_WORDS_IN_FLIGHT) as slot:
            indices = (cache.word_index(VALUES, slot, word.min(cache.words - 1)) for word in self.own_words)
            values = [channel for index in indices for channel in self._channels(start + index)]
            for head in range(self.count):
                weight, first = self.weights[slot + head * PAGE_SIZE], head * self.fields
                sums[first] += weight
                weight = cache.scaled(weight, start, slot)
                for at, value in enumerate(values, first + 1):
                    sums[at] = value.fma(weight, sums[at])

    def _channels(self, index: Value) -> list[Value]:
        return self.cache.codec.unpack_word(self.cache.memory[index], self.kernel.platform.halves)

    def _write(self, result: FlatArray, place: Value, largest: Value, total: Value, *channels: Value) -> None:
        kernel, size, count = self.kernel, self.heads.size, self.cache.channels_per_word
        start = place * (size + 2 if self.splits > 1 else size)
        for at, word in enumerate(self.own_words):
            with kernel.code.when(word < self.cache.words):
                for offset, channel in enumerate(channels[at * count : (at + 1) * count]):
                    result[start + word * count + offset] = channel if self.splits > 1 else channel / total.max(1e-30)
        if self.splits > 1:
            with kernel.each(1):
                result[start + size], result[start + size + 1] = largest, total


def attend_kernel(
    name: str, platform: Platform, leading: Shape, heads: Heads, splits: int, bias: TensorType | None = None
) -> str:
    """(scaled queries, cache, positions, sequences, page table, [bias]) -> attention's result, if there is one split

    With more, it gives for each split and head the weighted sum of values, the largest score and the sum of weights.
    """
    attend = _Attend(name, platform, leading, heads, splits, bias)
    return attend.kernel.finish(heads.queries // attend.count, attend.kernel.host_rows(), splits)


def combine_kernel(name: str, platform: Platform, leading: Shape, heads: Heads, splits: int) -> str:
    """(the splits' results) -> attention's result"""
    kernel = GpuKernel(name, platform, leading)
    size, head, row = heads.size, kernel.workgroup(0), kernel.workgroup(1)
    partials, result = kernel.input_rows(splits, heads.queries, size + 2), kernel.output_rows(heads.queries * size)
    starts = [((row * splits + split) * heads.queries + head) * (size + 2) for split in range(splits)]
    with kernel.each(size) as channel:
        scores, zero = [partials[start + size] for start in starts], kernel.code.constant(0.0, F32)
        largest = reduce(Value.max, scores)
        shares = [(score - largest).apply("math.exp") for score in scores]
        mixed, total = (dot([partials[start + at] for start in starts], shares, zero) for at in (channel, size + 1))
        result[(row * heads.queries + head) * size + channel] = mixed / total
    return kernel.finish(heads.queries, kernel.host_rows())
