"""The product for few rows, which waits on memory. Weights are unpacked in registers, and never stored.

A workgroup takes one panel. Its threads are 4 quads by 32 slices, and a slice takes every 32nd run of inputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from qcompile.compiler.backends.common.dispatch_groups import Output
from qcompile.compiler.backends.gpu.common.kernel import THREADS, FlatArray, GpuKernel
from qcompile.compiler.backends.gpu.common.operands import QUAD, QUADS, RowRun, Weights, activation_run
from qcompile.compiler.backends.gpu.common.products import ResultBlock, Store
from qcompile.compiler.mlir.builder import F32, Value
from qcompile.compiler.weights.layout import PANEL

_SLICES = THREADS // QUADS
_SQUARES = PANEL
_FIELDS = PANEL + 1
"""A slice's sums for one row: one for each output, then that of the squared inputs."""
_RUNS_IN_FLIGHT = 4


@dataclass(frozen=True)
class Norm:
    weight: FlatArray
    epsilon: float

    def factor(self, squares: Value, width: int) -> Value:
        """From the sum of a row's squares."""
        return squares.fma(1 / width, self.epsilon).apply("math.rsqrt")


def dot(first: Sequence[Value], second: Sequence[Value], total: Value) -> Value:
    for left, right in zip(first, second, strict=True):
        total = left.fma(right, total)
    return total


def product_sum(first: Sequence[Value], second: Sequence[Value]) -> Value:
    """`dot`, from zero."""
    return dot(first[1:], second[1:], first[0] * second[0])


def _add_run(total: Value, run: RowRun, inputs: Sequence[Value], their_sum: Value) -> Value:
    if not run.scale:
        return dot(run.values, inputs, total)
    start = -run.zero_point * their_sum if run.zero_point else total.like(0.0)
    return dot(run.values, inputs, start).fma(run.scale, total)


class Matvec:
    def __init__(self, kernel: GpuKernel, rows: FlatArray, height: int, norm: Norm | None) -> None:
        self.height = height
        self._kernel = kernel
        self._rows = rows
        self._norm = norm
        self._sums = kernel.shared(_SLICES * height * _FIELDS)

    def width(self, output: Output) -> int:
        return PANEL

    def multiply(self, weights: Sequence[Weights], block: ResultBlock, store: Store) -> None:
        products = [self._product(each, block) for each in weights]
        with self._kernel.each(self.height * PANEL) as place:
            store(place // PANEL, place % PANEL, products)

    def _product(self, weights: Weights, block: ResultBlock) -> Value:
        kernel, code, width = self._kernel, self._kernel.code, weights.matrix.inputs
        slice, quad = kernel.thread // QUADS, kernel.thread % QUADS
        totals = [code.constant(0.0, F32)] * (self.height * (QUAD + 1))
        unroll = max(1, _RUNS_IN_FLIGHT // self.height)
        with code.loop(slice, weights.runs, _SLICES, carry=totals, unroll=unroll) as run:
            quad_runs = weights.run(block.first_panel, quad, run)
            for down in range(self.height):
                inputs = activation_run(self._rows, width, block.row(down), run)
                first = down * (QUAD + 1)
                if self._norm:
                    totals[first + QUAD] = dot(inputs, inputs, totals[first + QUAD])
                    inputs = list(map(Value.__mul__, inputs, activation_run(self._norm.weight, width, 0, run)))
                their_sum = reduce(Value.__add__, inputs)
                for at, row_run in enumerate(quad_runs, first):
                    totals[at] = _add_run(totals[at], row_run, inputs, their_sum)

        for down in range(self.height):
            *products, squares = totals[down * (QUAD + 1) : (down + 1) * (QUAD + 1)]
            start = (slice * self.height + down) * _FIELDS
            for at, total in enumerate(products):
                self._sums[start + quad * QUAD + at] = total
            with code.when(quad.equals(0)):
                self._sums[start + _SQUARES] = squares
        return self._add_slices(width)

    def _add_slices(self, width: int) -> Value:
        kernel, code = self._kernel, self._kernel.code
        down, across = kernel.thread // PANEL, kernel.thread % PANEL
        kernel.barrier()
        totals = [code.constant(0.0, F32)] * 2
        with code.loop(0, _SLICES, carry=totals) as slice:
            start = (slice * self.height + down.min(self.height - 1)) * _FIELDS
            totals[0] += self._sums[start + across]
            totals[1] += self._sums[start + _SQUARES]
        kernel.barrier()
        product, squares = totals
        return product * self._norm.factor(squares, width) if self._norm else product
