"""Attention's partial results, one for each split of a sequence's positions, and how they are merged.

The positions are cut into segments, and the segments dealt in turn to the splits. So one row of one head is enough work
for several cores. The worker that finishes a head's last split merges them all, always in the same order.
"""

from dataclasses import dataclass

from qcompile.compiler.backends.common.dispatch_groups import Heads
from qcompile.compiler.backends.cpu.activations import RowWriter, copy_columns
from qcompile.compiler.backends.cpu.cache import FLOATS_PER_CACHE_LINE
from qcompile.compiler.backends.cpu.kernel import CpuKernel
from qcompile.compiler.backends.cpu.vector_math import LOG2_E, exp2
from qcompile.compiler.mlir.builder import F32, Index, Value
from qcompile.compiler.weights.activation_groups import RowForm
from qcompile.runtime.artifact.paging import PAGE_SIZE

SPLITS = 8
SEGMENT = 2 * PAGE_SIZE
"""The number of positions in a segment."""
MASKED = -1e30
"""The score of a position that a query may not see."""


def splits_up_to(position: Value) -> Value:
    """Return how many splits have any of the positions up to this one."""
    return (position // SEGMENT + 1).min(SPLITS)


@dataclass(frozen=True)
class Query:
    """One of the queries that share a key head, in one split."""

    kv_head: Value
    index: Value
    """Its place among them, counted head by head through all rows."""
    split: Value


class Partials:
    """Declares any sinks, and attention's results: the partial ones, the merged rows, and those quantized if asked.

    A query's partial result is the weighted sum of values, the largest score, the sum of weights, and padding.
    """

    def __init__(self, kernel: CpuKernel, heads: Heads, form: RowForm) -> None:
        self._code = kernel.code
        self._heads = heads
        self._sinks = kernel.input(heads.sinks) if heads.sinks else None
        self.largest_score = heads.size
        """The column of the largest score."""
        self.weight_sum = heads.size + 1
        """The column of the sum of weights."""
        self._partials = kernel.output_planes(heads.kv * SPLITS, heads.shared, heads.size + FLOATS_PER_CACHE_LINE)
        self._merged = kernel.output_rows(heads.queries * heads.size)
        self._quantized = RowWriter(kernel, self._merged.width, form) if form.group_size else None

    def load(self, query: Query, column: Index, lanes: int = 0) -> Value:
        return self._partials.load([query.kv_head * SPLITS + query.split, query.index, column], lanes)

    def store(self, query: Query, column: Index, value: Value) -> None:
        self._partials.store([query.kv_head * SPLITS + query.split, query.index, column], value)

    def clear(self, query: Query) -> None:
        """Set a query's partial result to that of no positions."""
        self.store(query, 0, self._code.constant(0.0, F32 * self._heads.size))
        self.store(query, self.largest_score, self._code.constant(MASKED, F32))
        self.store(query, self.weight_sum, self._code.constant(0.0, F32))

    def merge(self, row: Value, kv_head: Value, splits: Value) -> None:
        """Write the results of the row's queries that share a key head, from that many splits."""
        first_head = kv_head * self._heads.shared
        end_head = first_head + self._heads.shared
        size = self._heads.size
        with self._code.loop(first_head, end_head) as head:
            index = row * self._heads.shared + head - first_head
            self._merged.store([row, head * size], self._merged_query(kv_head, head, index, splits))
        if self._quantized:
            copy_columns(self._merged, self._quantized, row, first_head * size, end_head * size)

    def _merged_query(self, kv_head: Value, head: Value, index: Value, splits: Value) -> Value:
        code = self._code
        size = self._heads.size
        largest = [code.constant(MASKED, F32)]
        with code.loop(0, splits, carry=largest) as split:
            largest[0] = self.load(Query(kv_head, index, split), self.largest_score).max(largest[0])

        sums = [code.constant(0.0, F32 * size), code.constant(0.0, F32)]
        with code.loop(0, splits, carry=sums) as split:
            query = Query(kv_head, index, split)
            decay = exp2(self.load(query, self.largest_score) - largest[0])
            sums[0] = self.load(query, 0, size).fma(decay, sums[0])
            sums[1] = self.load(query, self.weight_sum).fma(decay, sums[1])
        value_sum, weight_sum = sums
        if self._sinks:
            weight_sum += exp2((self._sinks.load([head]) * LOG2_E - largest[0]).min(126.0))
        return value_sum * (weight_sum.like(1.0) / weight_sum.max(1e-30))
