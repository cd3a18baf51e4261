"""The second launch of sampling, which applies top-k, top-p and min-p to a row's sorted chunks, and draws a token.

A thread has one chunk. Its *count* is how many of that chunk's first tokens are still in the draw.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from qcompile.compiler.backends.gpu.common.kernel import FlatArray, GpuKernel
from qcompile.compiler.backends.gpu.common.platforms import Platform
from qcompile.compiler.backends.gpu.sampling.chunks import SUMMARY_WORDS, Chunks, Summary, merge_in_workgroup
from qcompile.compiler.backends.gpu.sampling.settings import RowSettings
from qcompile.compiler.mlir.builder import F32, I32, INDEX, Code, Value
from qcompile.compiler.mlir.tensors import TensorType
from qcompile.runtime.artifact.gpu_calls import LEAST_WEIGHT, SETTING_WORDS

_WARP = 32
_MANTISSA_BITS = 23
_EXPONENT_OF_ONE_HALF = 126
_BISECTIONS = 26
"""This many narrow a cut to 1e-6 of a weight, or less. Logits that are closer count as equal."""


def pick_kernel(name: str, platform: Platform, chunks: Chunks) -> str:
    """Generate the kernel in which a workgroup picks one row's token. A row whose logits are not all finite gets -1.

    Operands: settings `[rows, 6]`, the four results of `chunks_kernel`, and an array for the tokens.
    Result: that array, with a token for each row written in place.
    """
    kernel = GpuKernel(name, platform, leading=(None,), threads=math.ceil(chunks.count / _WARP) * _WARP)
    code = kernel.code
    thread = kernel.thread
    settings_table = kernel.input_rows(SETTING_WORDS, item=I32)
    summaries = kernel.input_rows(chunks.count, SUMMARY_WORDS, item=I32)
    sorted_logits = kernel.input_rows(chunks.count, chunks.length)
    sorted_tokens = kernel.input_rows(chunks.count, chunks.length, item=I32)
    running_sums = kernel.input_rows(chunks.count, chunks.length)
    result = kernel.input(TensorType((None,), I32), updated=True)
    shared_summaries = kernel.shared(SUMMARY_WORDS * kernel.threads, I32)
    shared_terms = kernel.shared(kernel.threads)
    counts = kernel.shared(kernel.threads, I32)

    row = kernel.workgroup(0)
    settings = RowSettings.load(settings_table, row)
    chunk = thread.min(chunks.count - 1)  # Spare threads repeat the last chunk, with a count of 0.
    chunk_start = (row * chunks.count + chunk) * chunks.length
    own = Summary.load(summaries, row * chunks.count + chunk)
    whole = merge_in_workgroup(kernel, own, shared_summaries)
    with code.when(thread.equals(0) & ((settings.temperature <= 0.0) | (whole.token < 0))):
        result[row] = whole.token

    with code.when((settings.temperature > 0.0) & (whole.token > -1)):
        sorted_chunk = _SortedChunk(
            kernel=kernel,
            logits=sorted_logits,
            running_sums=running_sums,
            start=chunk_start,
            row_largest=whole.largest,
            scale=settings.weight(whole.largest - own.largest),
            terms=shared_terms,
        )
        zero = code.constant(0, I32)
        count = _apply_filters(sorted_chunk, chunks, settings, whole, counts, zero)

        point = settings.uniform * sorted_chunk.total(sorted_chunk.weight(count))
        owner, weight_before = _find_chunk(code, shared_terms, chunks.count, point)
        with code.when(thread.equals(owner)):

            def ends_by_the_point(rank: Value) -> Value:
                return sorted_chunk.weight(rank + 1) <= point - weight_before

            rank = _search(code, zero, count.max(1) - 1, ends_by_the_point)
            result[row] = sorted_tokens[chunk_start + rank.to(INDEX)]
    return kernel.finish(kernel.host_rows())


@dataclass(frozen=True)
class _SortedChunk:
    """A thread's chunk of a row. Every thread of the workgroup must reach `total` and `cut`, which have barriers."""

    kernel: GpuKernel
    logits: FlatArray
    running_sums: FlatArray
    start: Value
    """Where the chunk starts in those two arrays."""
    row_largest: Value
    scale: Value
    """The weight of the chunk's largest logit, beside the row's."""
    terms: FlatArray
    """Workgroup memory, in which `total` leaves each thread's term."""

    def count_within(self, distance: Value, low: Value, high: Value) -> Value:
        """Return how many of the chunk's logits lie at most this far below the row's largest, given bounds on that."""

        def is_within(rank: Value) -> Value:
            return self.row_largest - self.logits[self.start + rank.to(INDEX)] <= distance

        return _search(self.kernel.code, low, high, is_within)

    def weight(self, count: Value) -> Value:
        """Return the weight of the chunk's first `count` tokens together. The row's likeliest token has 1."""
        running_sum = self.running_sums[self.start + (count.max(1) - 1).to(INDEX)]
        return (count > 0).select(running_sum * self.scale, 0.0)

    def total(self, own: Value, *, only_before: bool = False) -> Value:
        """Return the sum of `own` over all threads, or over those before this one."""
        kernel = self.kernel
        kernel.barrier()
        self.terms[kernel.thread] = own
        kernel.barrier()
        sums = [kernel.code.constant(0.0, F32)] * 4
        with kernel.code.loop(0, kernel.threads, len(sums), carry=sums) as first:
            for offset in range(len(sums)):
                term = self.terms[first + offset]
                if only_before:
                    term = (first + offset < kernel.thread).select(term, 0.0)
                sums[offset] += term
        return (sums[0] + sums[1]) + (sums[2] + sums[3])

    def cut(self, count: Value, reach: Value, measure: Callable[[Value], Value], wanted: Value) -> Value:
        """Shorten the counts to the fewest of the row's likeliest tokens whose `measure` adds up to `wanted`.

        All of `count` lie within `reach` of the largest logit. Of equal logits, the first chunks' are kept.
        """
        code = self.kernel.code
        # The cut is between the distances `near` and `far`: `kept` tokens are within one, and `possible` the other.
        state = [code.constant(0.0, F32), reach, code.constant(0, I32), count]
        with code.loop(0, _BISECTIONS, carry=state):
            near, far, kept, possible = state
            distance = (near + far) * 0.5
            within = self.count_within(distance, low=kept, high=possible)
            is_short = self.total(measure(within)) < wanted
            state[:] = [
                is_short.select(distance, near),
                is_short.select(far, distance),
                is_short.select(within, kept),
                is_short.select(possible, within),
            ]
        _, _, kept, possible = state

        # The tokens between the two count as equal. This chunk gives what the chunks before it leave missing.
        missing = wanted - self.total(measure(kept))
        missing -= self.total(measure(possible) - measure(kept), only_before=True)
        return _search(code, kept, possible, lambda shorter: measure(shorter) - measure(kept) < missing)


def _apply_filters(
    chunk: _SortedChunk, chunks: Chunks, settings: RowSettings, whole: Summary, counts: FlatArray, zero: Value
) -> Value:
    """Return this thread's count after top-k, top-p and min-p. It passes through `counts`, out of each branch."""
    code = chunk.kernel.code
    thread = chunk.kernel.thread
    spread = whole.largest - whole.smallest
    reach = spread.min(settings.temperature * -math.log(LEAST_WEIGHT)).max(0.0)
    length = (thread < chunks.count).select(zero + chunks.length, 0)
    counts[thread] = chunk.count_within(reach, low=zero, high=length)
    with code.when(settings.top_k > 0):
        count = counts[thread]
        counts[thread] = chunk.cut(count, reach, measure=lambda tokens: tokens.to(F32), wanted=settings.top_k.to(F32))
    with code.when(settings.top_p < 1.0):
        wanted = settings.top_p * chunk.total(chunk.weight(counts[thread]))
        counts[thread] = chunk.cut(counts[thread], reach, measure=chunk.weight, wanted=wanted)
    min_p_distance = -settings.log_min_p * settings.temperature
    return chunk.count_within(min_p_distance, low=zero, high=counts[thread])


def _find_chunk(code: Code, weights: FlatArray, chunk_count: int, point: Value) -> tuple[Value, Value]:
    """Return the chunk that holds the drawn point, and the weight of all chunks before it.

    It is the last chunk that has any weight, and that starts at or before the point.
    """
    state = [code.constant(0.0, F32), code.constant(0.0, F32), code.index(0)]
    with code.loop(0, chunk_count, carry=state) as chunk:
        passed, weight_before, owner = state
        has_point = (passed <= point) & (weights[chunk] > 0.0)
        state[:] = [
            passed + weights[chunk],
            has_point.select(passed, weight_before),
            has_point.select(chunk, owner),
        ]
    _, weight_before, owner = state
    return owner, weight_before


def _search(code: Code, low: Value, high: Value, holds: Callable[[Value], Value]) -> Value:
    """Bisect for the first index from `low` on at which `holds` is false, or `high`. It never asks about `high`."""
    exponent = (high - low).to(F32).bitcast(I32) >> _MANTISSA_BITS
    bits_in_distance = exponent.max(_EXPONENT_OF_ONE_HALF) - _EXPONENT_OF_ONE_HALF
    bounds = [low, high]
    with code.loop(0, bits_in_distance, carry=bounds):
        lower, upper = bounds
        middle = ((lower + upper) >> 1).min(high - 1)
        is_after = holds(middle)
        bounds[:] = [is_after.select(middle + 1, lower), is_after.select(upper, middle)]
    return bounds[0].min(high)
