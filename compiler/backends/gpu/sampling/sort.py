"""The first launch of sampling, which summarizes and sorts each chunk of each row's logits."""

from functools import reduce

from qcompile.compiler.backends.gpu.common.kernel import THREADS, FlatArray, GpuKernel
from qcompile.compiler.backends.gpu.common.platforms import Platform
from qcompile.compiler.backends.gpu.sampling.chunks import (
    SUMMARY_WORDS,
    Chunks,
    Summary,
    comes_first,
    merge_in_workgroup,
)
from qcompile.compiler.backends.gpu.sampling.settings import RowSettings
from qcompile.compiler.mlir.builder import F32, I32, Value
from qcompile.compiler.mlir.tensors import TensorType
from qcompile.runtime.artifact.gpu_calls import NO_MASK, SETTING_WORDS

_EXPONENT_MASK = 0x7F800000
_TOKENS_PER_MASK_WORD = 32
_FORBIDDEN = -3.4028234e38
"""The logit that a masked token gets, as does the padding after the last."""


def chunks_kernel(name: str, platform: Platform, chunks: Chunks) -> str:
    """Generate the kernel in which a workgroup summarizes one chunk of one row, and sorts it if the row samples.

    Operands: logits `[rows, vocabulary]`, settings `[rows, 6]`, and the words of all masks.
    Results: summaries `[rows, chunks, 3]`; then the sorted logits, their tokens, and the running sums of their weights,
    each `[rows, chunks, length]`.

    A chunk's weights are relative to its own largest logit. Of a greedy row, only the summaries are written.
    """
    kernel = GpuKernel(name, platform, leading=(None,))
    length = chunks.length
    logits = kernel.input_rows(chunks.vocabulary)
    settings_table = kernel.input_rows(SETTING_WORDS, item=I32)
    masks = kernel.input(TensorType((None,), I32))
    summaries = kernel.output_rows(chunks.count, SUMMARY_WORDS, item=I32)
    sorted_logits = kernel.output_rows(chunks.count, length)
    sorted_tokens = kernel.output_rows(chunks.count, length, item=I32)
    running_sums = kernel.output_rows(chunks.count, length)
    shared = kernel.shared(2 * length, I32)
    chunk = kernel.workgroup(0)
    row = kernel.workgroup(1)
    settings = RowSettings.load(settings_table, row)

    def summary_of(token: Value) -> Summary:
        """Return the summary of one token, which may be masked, or be padding."""
        safe_token = token.min(chunks.vocabulary - 1)
        logit = logits[row * chunks.vocabulary + safe_token]
        is_allowed = _mask_allows(masks, settings, safe_token) & (token < chunks.vocabulary)
        is_finite = (logit.bitcast(I32) & _EXPONENT_MASK) < _EXPONENT_MASK
        return Summary(
            largest=(is_allowed & is_finite).select(logit, _FORBIDDEN),
            token=is_finite.select(safe_token.to(I32), -1),
            smallest=(is_allowed & is_finite).select(logit, -_FORBIDDEN),
        )

    own_places = [kernel.thread + first for first in range(0, length, THREADS)]
    own_tokens = [summary_of(chunk * length + place) for place in own_places]
    summary = merge_in_workgroup(kernel, reduce(Summary.merge, own_tokens), shared)
    with kernel.each(1):
        summary.store(summaries, row * chunks.count + chunk)

    with kernel.code.when(settings.temperature > 0.0):
        for place, own in zip(own_places, own_tokens, strict=True):
            shared[place] = own.largest.bitcast(I32)
            shared[place + length] = own.token
        kernel.barrier()
        _sort(kernel, shared, length)
        start = (row * chunks.count + chunk) * length
        for place in own_places:
            sorted_logits[start + place] = shared[place].bitcast(F32)
            sorted_tokens[start + place] = shared[place + length]
        _write_running_sums(kernel, shared, length, settings, summary.largest, running_sums, start)
    return kernel.finish(chunks.count, kernel.host_rows())


def _mask_allows(masks: FlatArray, settings: RowSettings, token: Value) -> Value:
    """Whether a token's bit is set in the row's mask, or the row has no mask."""
    has_mask = settings.mask_start > NO_MASK
    index = has_mask.select(settings.mask_start + token.to(I32) // _TOKENS_PER_MASK_WORD, 0)
    word = has_mask.select(masks[index], -1)
    bit = (word >> (token.to(I32) % _TOKENS_PER_MASK_WORD)) & 1
    return bit > 0


def _sort(kernel: GpuKernel, shared: FlatArray, length: int) -> None:
    """Emit a bitonic sort, largest first. `shared` holds `length` logits and then their tokens."""
    code = kernel.code
    merges = length.bit_length() - 1
    with code.loop(0, merges) as merge, code.loop(0, merge + 1) as stage:
        stride = code.index(1) << (merge - stage)
        stores = []
        for first_pair in range(0, length // 2, kernel.threads):
            pair = kernel.thread + first_pair
            low = pair * 2 - (pair & (stride - 1))
            high = low + stride
            low_logit = shared[low]
            high_logit = shared[high]
            low_token = shared[low + length]
            high_token = shared[high + length]
            is_reversed = (low & (code.index(2) << merge)) > 0
            high_comes_first = comes_first(high_logit.bitcast(F32), high_token, low_logit.bitcast(F32), low_token)
            swaps = high_comes_first ^ is_reversed
            low_goes_to = swaps.select(high, low)
            high_goes_to = swaps.select(low, high)
            stores += [(low_goes_to, low_logit), (low_goes_to + length, low_token)]
            stores += [(high_goes_to, high_logit), (high_goes_to + length, high_token)]
        for place, word in stores:  # After all the loads, so that those overlap.
            shared[place] = word
        kernel.barrier()


def _write_running_sums(
    kernel: GpuKernel,
    shared: FlatArray,
    length: int,
    settings: RowSettings,
    largest: Value,
    running_sums: FlatArray,
    start: Value,
) -> None:
    """Write the running sums of the weights of the sorted logits in `shared`, which it overwrites.

    Each thread sums a stretch of neighbours, and then adds the totals of the stretches before its own.
    """
    per_thread = length // THREADS
    places = [kernel.thread * per_thread + offset for offset in range(per_thread)]
    zero = kernel.code.constant(0.0, F32)
    total = zero
    sums_in_stretch = []
    for place in places:
        total += settings.weight(largest - shared[place].bitcast(F32))
        sums_in_stretch.append(total)
    kernel.barrier()
    shared[kernel.thread] = total.bitcast(I32)
    kernel.barrier()

    before = [zero]
    with kernel.code.loop(0, kernel.thread, carry=before) as earlier_thread:
        before[0] += shared[earlier_thread].bitcast(F32)
    for place, sum_in_stretch in zip(places, sums_in_stretch, strict=True):
        running_sums[start + place] = before[0] + sum_in_stretch
