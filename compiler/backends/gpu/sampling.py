"""Picks each row's token, in two launches whose time hardly depends on the logits.

`chunks` gives each chunk of a row's logits a workgroup, which finds its largest. For a row that samples, it also sorts
the chunk in workgroup memory and sums its weights. What passes top-k, top-p or min-p is then a prefix of each chunk.

`pick` gives each row a workgroup, and each chunk a thread. They bisect for the logit at which a filter cuts, each by
searching its own chunk, so they read few of the logits. There are no atomics, and every sum has a fixed order.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from qcompile.compiler.backends.gpu.common.kernel import THREADS, FlatArray, GpuKernel
from qcompile.compiler.backends.gpu.common.platforms import Platform
from qcompile.compiler.mlir.builder import F32, I32, INDEX, Code, Value
from qcompile.compiler.mlir.tensors import TensorType
from qcompile.runtime.artifact.gpu_calls import FEED, LEAST_WEIGHT, NO_MASK, ROW_SETTINGS, SAMPLE, SETTING_WORDS

_ROWS = (None,)
_WORDS = TensorType((None,), I32)
_WARP = 32
_EXPONENT = 0x7F800000
_FORBIDDEN = -3.4028234e38
"""Stands for the logit of a masked token, and of the padding after the last."""
_BISECTIONS = 26
"""They narrow a cut to 1e-6 of a weight, or less. Logits that are closer count as equal."""


@dataclass(frozen=True)
class Chunks:
    vocabulary: int
    length: int

    @classmethod
    def of(cls, vocabulary: int) -> "Chunks":
        """A chunk of 2,048 fills workgroup memory. One of 1,024 sorts sooner, if `pick` has the threads for it."""
        if vocabulary > 1024 * THREADS:
            return cls(vocabulary, 2048)
        return cls(vocabulary, min(1024, max(2 * THREADS, 1 << (vocabulary - 1).bit_length())))

    @property
    def count(self) -> int:
        return math.ceil(self.vocabulary / self.length)


@dataclass(frozen=True)
class _Settings:
    """One row of `ROW_SETTINGS`."""

    temperature: Value
    top_k: Value
    top_p: Value
    log_min_p: Value
    uniform: Value
    mask_start: Value

    @classmethod
    def load(cls, table: FlatArray, row: Value) -> "_Settings":
        fields = {}
        for at, name in enumerate(ROW_SETTINGS.names or ()):
            word = table[row * SETTING_WORDS + at]
            fields[name] = word.bitcast(F32) if ROW_SETTINGS[name].kind == "f" else word
        return cls(**fields)

    def weight(self, distance: Value) -> Value:
        """Of a logit that lies this far below one of weight 1."""
        return (-(distance / self.temperature).min(80.0)).apply("math.exp")


@dataclass(frozen=True)
class _Summary:
    """Of some logits. `token` is the first with the largest, or -1 if any is not finite."""

    largest: Value
    token: Value
    smallest: Value

    @classmethod
    def load(cls, words: FlatArray, index: Value) -> "_Summary":
        return cls(words[index * 3].bitcast(F32), words[index * 3 + 1], words[index * 3 + 2].bitcast(F32))

    def store(self, words: FlatArray, index: Value) -> None:
        for at, word in enumerate([self.largest.bitcast(I32), self.token, self.smallest.bitcast(I32)]):
            words[index * 3 + at] = word

    def merge(self, other: "_Summary") -> "_Summary":
        is_better = _comes_first(other.largest, other.token, self.largest, self.token)
        token = ((self.token | other.token) < 0).select(self.token.like(-1), is_better.select(other.token, self.token))
        return _Summary(self.largest.max(other.largest), token, self.smallest.min(other.smallest))


def _comes_first(logit: Value, token: Value, other_logit: Value, other_token: Value) -> Value:
    return (logit > other_logit) | (logit.equals(other_logit) & (token < other_token))


def _merge_all(kernel: GpuKernel, own: _Summary, shared: FlatArray) -> _Summary:
    """Give every thread the summary of all threads' logits. `shared` is free again afterwards."""
    code, thread = kernel.code, kernel.thread
    levels = (kernel.threads - 1).bit_length()
    own.store(shared, thread)
    kernel.barrier()
    with code.loop(0, levels) as level:
        stride = code.index(1 << (levels - 1)) >> level
        with code.when((thread < stride) & (thread + stride < kernel.threads)):
            _Summary.load(shared, thread).merge(_Summary.load(shared, thread + stride)).store(shared, thread)
        kernel.barrier()
    merged = _Summary.load(shared, code.index(0))
    kernel.barrier()
    return merged


def _sort(kernel: GpuKernel, shared: FlatArray, length: int) -> None:
    """A bitonic sort, largest first. `shared` holds `length` logits and then their tokens."""
    code = kernel.code
    with code.loop(0, length.bit_length() - 1) as merge, code.loop(0, merge + 1) as stage:
        stride = code.index(1) << (merge - stage)
        stores = []
        for first in range(0, length // 2, kernel.threads):
            pair = kernel.thread + first
            low = pair * 2 - (pair & (stride - 1))
            high = low + stride
            logits = shared[low], shared[high]
            tokens = shared[low + length], shared[high + length]
            is_reversed = (low & (code.index(2) << merge)) > 0
            swaps = _comes_first(logits[1].bitcast(F32), tokens[1], logits[0].bitcast(F32), tokens[0]) ^ is_reversed
            for place, logit, token in zip(
                (swaps.select(high, low), swaps.select(low, high)), logits, tokens, strict=True
            ):
                stores += [(place, logit), (place + length, token)]
        for place, word in stores:  # After all the loads, so that those overlap.
            shared[place] = word
        kernel.barrier()


def chunks_kernel(name: str, platform: Platform, chunks: Chunks) -> str:
    """(logits, settings, masks) -> each chunk's (summary, sorted logits, their tokens, running sum of weights)

    A chunk's weights are relative to its own largest. Of a greedy row, only the summaries are written.
    """
    kernel = GpuKernel(name, platform, _ROWS)
    code, thread, length = kernel.code, kernel.thread, chunks.length
    logits = kernel.input_rows(chunks.vocabulary)
    table = kernel.input_rows(SETTING_WORDS, item=I32)
    masks = kernel.input(_WORDS)
    summaries = kernel.output_rows(chunks.count, 3, item=I32)
    sorted_logits = kernel.output_rows(chunks.count, length)
    sorted_tokens = kernel.output_rows(chunks.count, length, item=I32)
    running_sums = kernel.output_rows(chunks.count, length)
    shared = kernel.shared(2 * length, I32)
    chunk, row = kernel.workgroup(0), kernel.workgroup(1)
    settings = _Settings.load(table, row)

    def summary_of(token: Value) -> _Summary:
        inside = token.min(chunks.vocabulary - 1)
        logit = logits[row * chunks.vocabulary + inside]
        has_mask = settings.mask_start > NO_MASK
        word = masks[has_mask.select(settings.mask_start + inside.to(I32) // 32, 0)]
        is_allowed = ((has_mask.select(word, -1) >> inside.to(I32) % 32) & 1 > 0) & (token < chunks.vocabulary)
        is_finite = logit.bitcast(I32) & _EXPONENT < _EXPONENT
        return _Summary(
            largest=(is_allowed & is_finite).select(logit, _FORBIDDEN),
            token=is_finite.select(inside.to(I32), -1),
            smallest=(is_allowed & is_finite).select(logit, -_FORBIDDEN),
        )

    places = [thread + first for first in range(0, length, THREADS)]
    own = [summary_of(chunk * length + place) for place in places]
    merged = own[0]
    for each in own[1:]:
        merged = merged.merge(each)
    merged = _merge_all(kernel, merged, shared)
    with kernel.each(1):
        merged.store(summaries, row * chunks.count + chunk)

    with code.when(settings.temperature > 0.0):
        for place, each in zip(places, own, strict=True):
            shared[place] = each.largest.bitcast(I32)
            shared[place + length] = each.token
        kernel.barrier()
        _sort(kernel, shared, length)
        start = (row * chunks.count + chunk) * length
        for place in places:
            sorted_logits[start + place] = shared[place].bitcast(F32)
            sorted_tokens[start + place] = shared[place + length]

        # Each thread sums a run of neighbours, and then adds the runs before its own.
        run = [thread * len(places) + at for at in range(len(places))]
        sums = [code.constant(0.0, F32)]
        for place in run:
            sums.append(sums[-1] + settings.weight(merged.largest - shared[place].bitcast(F32)))
        kernel.barrier()
        shared[thread] = sums[-1].bitcast(I32)
        kernel.barrier()
        before = [sums[0]]
        with code.loop(0, thread, carry=before) as other:
            before[0] += shared[other].bitcast(F32)
        for place, total in zip(run, sums[1:], strict=True):
            running_sums[start + place] = before[0] + total
    return kernel.finish(chunks.count, kernel.host_rows())


def _search(code: Code, low: Value, high: Value, holds: Callable[[Value], Value]) -> Value:
    """The first index from `low` up to `high` at which `holds` is false, or `high`. It never asks about `high`."""
    steps = ((high - low).to(F32).bitcast(I32) >> 23).max(126) - 126  # The number of bits in the distance.
    bounds = [low, high]
    with code.loop(0, steps, carry=bounds):
        middle = ((bounds[0] + bounds[1]) >> 1).min(high - 1)
        is_after = holds(middle)
        bounds[:] = is_after.select(middle + 1, bounds[0]), is_after.select(bounds[1], middle)
    return bounds[0].min(high)


class _SortedRow:
    """A row's sorted chunks, as the thread that has one of them sees it. A count is the length of a prefix of that."""

    def __init__(
        self, kernel: GpuKernel, logits: FlatArray, running_sums: FlatArray, start: Value, largest: Value, scale: Value
    ) -> None:
        self._kernel, self._code = kernel, kernel.code
        self._logits, self._running_sums, self._start = logits, running_sums, start
        self._largest, self._scale = largest, scale

    def count_within(self, distance: Value, low: Value, high: Value) -> Value:
        """How many logits lie at most this far below the row's largest, given bounds on that count."""
        return _search(
            self._code, low, high, lambda at: self._largest - self._logits[self._start + at.to(INDEX)] <= distance
        )

    def weight(self, count: Value) -> Value:
        """Of the first `count` tokens together. The row's likeliest token has 1."""
        last = self._running_sums[self._start + (count.max(1) - 1).to(INDEX)]
        return (count > 0).select(last * self._scale, 0.0)

    def share(self, own: Value, shared: FlatArray) -> None:
        self._kernel.barrier()
        shared[self._kernel.thread] = own
        self._kernel.barrier()

    def total(self, own: Value, shared: FlatArray, *, only_before: bool = False) -> Value:
        """The sum over all threads, or over those before this one."""
        self.share(own, shared)
        sums = [self._code.constant(0.0, F32)] * 4
        with self._code.loop(0, self._kernel.threads, len(sums), carry=sums) as first:
            for at in range(len(sums)):
                term = shared[first + at]
                sums[at] += (first + at < self._kernel.thread).select(term, 0.0) if only_before else term
        return (sums[0] + sums[1]) + (sums[2] + sums[3])

    def cut(
        self, count: Value, reach: Value, measure: Callable[[Value], Value], wanted: Value, shared: FlatArray
    ) -> Value:
        """Shorten the counts to the fewest of the row's likeliest tokens whose `measure` adds up to `wanted`.

        All of `count` lie within `reach` of the largest logit. Of equal logits, the first chunks' are kept.
        """
        code = self._code
        # The cut is between the distances `near` and `far`: `kept` tokens are within one, and `possible` the other.
        state = [code.constant(0.0, F32), reach, code.constant(0, I32), count]
        with code.loop(0, _BISECTIONS, carry=state):
            near, far, kept, possible = state
            distance = (near + far) * 0.5
            within = self.count_within(distance, kept, possible)
            is_short = self.total(measure(within), shared) < wanted
            state[:] = [
                is_short.select(distance, near),
                is_short.select(far, distance),
                is_short.select(within, kept),
                is_short.select(possible, within),
            ]
        kept, possible = state[2:]
        missing = wanted - self.total(measure(kept), shared)
        missing -= self.total(measure(possible) - measure(kept), shared, only_before=True)
        return _search(code, kept, possible, lambda shorter: measure(shorter) - measure(kept) < missing)


def pick_kernel(name: str, platform: Platform, chunks: Chunks) -> str:
    """(settings, the results of `chunks_kernel`, tokens) -> tokens, written in place

    A row whose logits are not all finite gets -1.
    """
    kernel = GpuKernel(name, platform, _ROWS, threads=math.ceil(chunks.count / _WARP) * _WARP)
    code, thread = kernel.code, kernel.thread
    table = kernel.input_rows(SETTING_WORDS, item=I32)
    summaries = kernel.input_rows(chunks.count, 3, item=I32)
    sorted_logits = kernel.input_rows(chunks.count, chunks.length)
    sorted_tokens = kernel.input_rows(chunks.count, chunks.length, item=I32)
    running_sums = kernel.input_rows(chunks.count, chunks.length)
    result = kernel.input(_WORDS, updated=True)
    merging, shared = kernel.shared(3 * kernel.threads, I32), kernel.shared(kernel.threads)
    counts = kernel.shared(kernel.threads, I32)
    row = kernel.workgroup(0)
    settings = _Settings.load(table, row)
    chunk = thread.min(chunks.count - 1)
    chunk_start = (row * chunks.count + chunk) * chunks.length
    own = _Summary.load(summaries, row * chunks.count + chunk)
    whole = _merge_all(kernel, own, merging)
    with code.when(thread.equals(0) & ((settings.temperature <= 0.0) | (whole.token < 0))):
        result[row] = whole.token

    with code.when((settings.temperature > 0.0) & (whole.token > -1)):
        scale = settings.weight(whole.largest - own.largest)
        logits = _SortedRow(kernel, sorted_logits, running_sums, chunk_start, whole.largest, scale)
        none = code.constant(0, I32)
        reach = (whole.largest - whole.smallest).min(settings.temperature * -math.log(LEAST_WEIGHT)).max(0.0)
        counts[thread] = logits.count_within(reach, none, (thread < chunks.count).select(none + chunks.length, 0))
        with code.when(settings.top_k > 0):
            counts[thread] = logits.cut(
                counts[thread], reach, lambda count: count.to(F32), settings.top_k.to(F32), shared
            )
        with code.when(settings.top_p < 1.0):
            wanted = settings.top_p * logits.total(logits.weight(counts[thread]), shared)
            counts[thread] = logits.cut(counts[thread], reach, logits.weight, wanted, shared)
        count = logits.count_within(-settings.log_min_p * settings.temperature, none, counts[thread])

        # The token is in the last chunk that has any weight, and that starts at or before the drawn point.
        point = settings.uniform * logits.total(logits.weight(count), shared)
        state = [code.constant(0.0, F32), code.constant(0.0, F32), code.index(0)]
        with code.loop(0, chunks.count, carry=state) as other:
            passed, start, owner = state
            has_point = (passed <= point) & (shared[other] > 0.0)
            state[:] = passed + shared[other], has_point.select(passed, start), has_point.select(other, owner)
        _, start, owner = state
        with code.when(thread.equals(owner)):
            rank = _search(code, none, count.max(1) - 1, lambda at: logits.weight(at + 1) <= point - start)
            result[row] = sorted_tokens[chunk_start + rank.to(INDEX)]
    return kernel.finish(kernel.host_rows())


def feed_kernel(name: str, platform: Platform) -> str:
    """(tokens, the last step's chosen tokens) -> tokens, with each -1 - n replaced by the nth chosen one"""
    kernel = GpuKernel(name, platform, _ROWS)
    tokens, chosen = kernel.input_rows(item=I32), kernel.input(_WORDS)
    result = kernel.output_rows(item=I32)
    row = kernel.workgroup(0) * THREADS + kernel.thread
    with kernel.code.when(row < kernel.rows):
        token = tokens[row]
        earlier = chosen[(token ^ -1).max(0)].max(0)  # A row that failed has -1. Its sequence is about to end.
        result[row] = (token < 0).select(earlier, token)
    return kernel.finish(kernel.host_rows().ceil_div(THREADS))


def sampling_functions(platform: Platform, chunks: Chunks) -> list[str]:
    """The public functions `feed` and `sample`, with their kernels."""
    logits, settings = TensorType((None, chunks.vocabulary)), TensorType((None, SETTING_WORDS), I32)
    sorted_shape = (None, chunks.count, chunks.length)
    between = [
        TensorType((None, chunks.count, 3), I32),
        TensorType(sorted_shape),
        TensorType(sorted_shape, I32),
        TensorType(sorted_shape),
    ]
    types = ", ".join(map(str, between))
    return [
        feed_kernel("feed_tokens", platform),
        chunks_kernel("sample_chunks", platform, chunks),
        pick_kernel("sample_pick", platform, chunks),
        f"""
func.func @{FEED}(%tokens: {_WORDS}, %chosen: {_WORDS}) -> {_WORDS} {{
  %fed = call @feed_tokens(%tokens, %chosen) : ({_WORDS}, {_WORDS}) -> {_WORDS}
  return %fed : {_WORDS}
}}
func.func @{SAMPLE}(
    %logits: {logits}, %settings: {settings}, %masks: {_WORDS}, %chosen: {_WORDS} {{iree.abi.output = 0 : index}}
) -> {_WORDS} {{
  %chunks:4 = call @sample_chunks(%logits, %settings, %masks) : ({logits}, {settings}, {_WORDS}) -> ({types})
  %tokens = call @sample_pick(%settings, %chunks#0, %chunks#1, %chunks#2, %chunks#3, %chosen)
      : ({settings}, {types}, {_WORDS}) -> {_WORDS}
  return %tokens : {_WORDS}
}}
""",
    ]
