"""How a row's logits are cut into chunks, and the summary that is made of each."""

import math
from dataclasses import dataclass

from qcompile.compiler.backends.gpu.common.kernel import THREADS, FlatArray, GpuKernel
from qcompile.compiler.mlir.builder import F32, I32, Value

SUMMARY_WORDS = 3

_SHORTEST_CHUNK = 2 * THREADS
"""The sort gives each thread at least one pair."""
_USUAL_CHUNK = 1024
_LONGEST_CHUNK = 2048
"""The length at which a chunk's logits and tokens fill workgroup memory."""


@dataclass(frozen=True)
class Chunks:
    """A vocabulary, cut into chunks of `length` tokens. That is a power of two, so the last may have padding."""

    vocabulary: int
    length: int

    @classmethod
    def of(cls, vocabulary: int) -> "Chunks":
        """Choose the length. Shorter chunks sort sooner, but `pick_kernel` needs a thread for each."""
        if vocabulary > _USUAL_CHUNK * THREADS:
            return cls(vocabulary=vocabulary, length=_LONGEST_CHUNK)
        next_power_of_two = 1 << (vocabulary - 1).bit_length()
        return cls(vocabulary=vocabulary, length=min(_USUAL_CHUNK, max(_SHORTEST_CHUNK, next_power_of_two)))

    @property
    def count(self) -> int:
        return math.ceil(self.vocabulary / self.length)


@dataclass(frozen=True)
class Summary:
    """The extremes of some logits."""

    largest: Value
    token: Value
    """The first token that has the largest logit, or -1 if any logit is not finite."""
    smallest: Value

    @classmethod
    def load(cls, words: FlatArray, index: Value) -> "Summary":
        return cls(
            largest=words[index * SUMMARY_WORDS].bitcast(F32),
            token=words[index * SUMMARY_WORDS + 1],
            smallest=words[index * SUMMARY_WORDS + 2].bitcast(F32),
        )

    def store(self, words: FlatArray, index: Value) -> None:
        fields = [self.largest.bitcast(I32), self.token, self.smallest.bitcast(I32)]
        for offset, word in enumerate(fields):
            words[index * SUMMARY_WORDS + offset] = word

    def merge(self, other: "Summary") -> "Summary":
        """Return the summary of both sets of logits."""
        other_is_better = comes_first(other.largest, other.token, self.largest, self.token)
        either_failed = (self.token | other.token) < 0
        token = either_failed.select(self.token.like(-1), other_is_better.select(other.token, self.token))
        return Summary(largest=self.largest.max(other.largest), token=token, smallest=self.smallest.min(other.smallest))


def comes_first(logit: Value, token: Value, other_logit: Value, other_token: Value) -> Value:
    """Whether a token ranks before another: by the larger logit, and then by the lower number."""
    return (logit > other_logit) | (logit.equals(other_logit) & (token < other_token))


def merge_in_workgroup(kernel: GpuKernel, own: Summary, shared: FlatArray) -> Summary:
    """Give every thread the summary of all threads' logits, by a tree in `shared`, which is free again afterwards."""
    code = kernel.code
    thread = kernel.thread
    levels = (kernel.threads - 1).bit_length()
    own.store(shared, thread)
    kernel.barrier()
    with code.loop(0, levels) as level:
        stride = code.index(1 << (levels - 1)) >> level
        with code.when((thread < stride) & (thread + stride < kernel.threads)):
            first = Summary.load(shared, thread)
            second = Summary.load(shared, thread + stride)
            first.merge(second).store(shared, thread)
        kernel.barrier()
    merged = Summary.load(shared, code.index(0))
    kernel.barrier()
    return merged
