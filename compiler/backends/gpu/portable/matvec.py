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
_SUMS_PER_ROW = PANEL + 1
"""How many sums a slice has for one row: one for each output, and then that of the squared inputs."""
_SUM_OF_SQUARES = PANEL
_ACCUMULATORS_PER_ROW = QUAD + 1
"""How many of those sums one thread has."""
_RUNS_IN_FLIGHT = 4


@dataclass(frozen=True)
class Norm:
    """An RMS norm. A kernel multiplies a row's inputs by `weight`, and the row or its products by `factor`."""

    weight: FlatArray
    epsilon: float

    def factor(self, squares: Value, width: int) -> Value:
        """Return one over a row's root mean square, given the sum of its `width` squares."""
        return squares.fma(1 / width, self.epsilon).apply("math.rsqrt")


def dot(first: Sequence[Value], second: Sequence[Value], total: Value) -> Value:
    """Return `total` plus the dot product of two lists, added in order."""
    for left, right in zip(first, second, strict=True):
        total = left.fma(right, total)
    return total


def product_sum(first: Sequence[Value], second: Sequence[Value]) -> Value:
    """Return the dot product of two lists, added in order."""
    return dot(first[1:], second[1:], first[0] * second[0])


def _add_run(total: Value, run: RowRun, inputs: Sequence[Value], input_sum: Value) -> Value:
    """Return `total` plus a run's weights times its inputs. The scale and the zero point are applied once for all."""
    if not run.scale:
        return dot(run.values, inputs, total)
    correction = -run.zero_point * input_sum if run.zero_point else total.like(0.0)
    return dot(run.values, inputs, correction).fma(run.scale, total)


class Matvec:
    """A `Product` whose blocks have `height` rows by one panel. It applies `norm` to the rows, if there is one."""

    def __init__(self, kernel: GpuKernel, rows: FlatArray, height: int, norm: Norm | None) -> None:
        self.height = height
        self._kernel = kernel
        self._rows = rows
        self._norm = norm
        self._slice_sums = kernel.shared(_SLICES * height * _SUMS_PER_ROW)

    def width(self, output: Output) -> int:
        return PANEL

    def multiply(self, weights: Sequence[Weights], block: ResultBlock, store: Store) -> None:
        products = [self._product(projection, block) for projection in weights]
        with self._kernel.each(self.height * PANEL) as place:
            store(place // PANEL, place % PANEL, products)

    def _product(self, weights: Weights, block: ResultBlock) -> Value:
        """Return the block's product with one projection. Thread n gets its nth number, counted row by row."""
        slice = self._kernel.thread // QUADS
        quad = self._kernel.thread % QUADS
        totals = self._multiply_slice(weights, block, slice, quad)
        self._share_totals(totals, slice, quad)
        return self._add_slices(weights.matrix.inputs)

    def _multiply_slice(self, weights: Weights, block: ResultBlock, slice: Value, quad: Value) -> list[Value]:
        """Return this thread's accumulators: for each row, the quad's products and then the sum of squares."""
        code = self._kernel.code
        width = weights.matrix.inputs
        totals = [code.constant(0.0, F32)] * (self.height * _ACCUMULATORS_PER_ROW)
        unroll = max(1, _RUNS_IN_FLIGHT // self.height)
        with code.loop(slice, weights.runs, step=_SLICES, carry=totals, unroll=unroll) as run:
            row_runs = weights.run(block.first_panel, quad, run)
            for down in range(self.height):
                inputs = activation_run(self._rows, width, block.row(down), run)
                first = down * _ACCUMULATORS_PER_ROW
                if self._norm:
                    totals[first + QUAD] = dot(inputs, inputs, totals[first + QUAD])
                    factors = activation_run(self._norm.weight, width, row=0, run=run)
                    inputs = [input * factor for input, factor in zip(inputs, factors, strict=True)]
                input_sum = reduce(Value.__add__, inputs)
                for index, row_run in enumerate(row_runs, start=first):
                    totals[index] = _add_run(totals[index], row_run, inputs, input_sum)
        return totals

    def _share_totals(self, totals: list[Value], slice: Value, quad: Value) -> None:
        """Write this thread's accumulators to workgroup memory."""
        for down in range(self.height):
            first = down * _ACCUMULATORS_PER_ROW
            start = (slice * self.height + down) * _SUMS_PER_ROW
            for across in range(QUAD):
                self._slice_sums[start + quad * QUAD + across] = totals[first + across]
            with self._kernel.code.when(quad.equals(0)):  # All four threads of a slice have the same squares.
                self._slice_sums[start + _SUM_OF_SQUARES] = totals[first + QUAD]

    def _add_slices(self, width: int) -> Value:
        """Return the sum over all slices of this thread's number of the block, times the norm's factor."""
        kernel = self._kernel
        down = kernel.thread // PANEL
        across = kernel.thread % PANEL
        kernel.barrier()
        totals = [kernel.code.constant(0.0, F32)] * 2
        with kernel.code.loop(0, _SLICES, carry=totals) as slice:
            start = (slice * self.height + down.min(self.height - 1)) * _SUMS_PER_ROW
            totals[0] += self._slice_sums[start + across]
            totals[1] += self._slice_sums[start + _SUM_OF_SQUARES]
        kernel.barrier()
        product, squares = totals
        return product * self._norm.factor(squares, width) if self._norm else product
