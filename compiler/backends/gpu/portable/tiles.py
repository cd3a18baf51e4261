"""The product for many rows in f32, which waits on arithmetic.

A workgroup goes along the inputs in steps. In each it unpacks a tile of weights and copies a tile of activations
to workgroup memory, and then every thread multiplies its part of the two.
"""

from collections.abc import Sequence

from qcompile.compiler.backends.common.dispatch_groups import Output
from qcompile.compiler.backends.gpu.common.kernel import FlatArray, GpuKernel
from qcompile.compiler.backends.gpu.common.operands import QUAD, QUADS, RUN, Weights, activation_run
from qcompile.compiler.backends.gpu.common.products import ResultBlock, Store
from qcompile.compiler.backends.gpu.portable.matvec import dot
from qcompile.compiler.mlir.builder import F32, Value
from qcompile.compiler.weights.layout import ROW_PADDING

_STEP = 4
"""In runs."""
_QUADS_ACROSS = ROW_PADDING // QUAD
_FOURS_ALONG = _STEP * RUN // 4
_ROWS_OF_A_THREAD = 4


class FloatTiles:
    """A thread has 4 rows by 4 outputs. Weights lie as `[inputs, outputs]`, and activations as `[rows, inputs]`."""

    height = 32

    def __init__(self, kernel: GpuKernel, rows: FlatArray) -> None:
        self._kernel = kernel
        self._rows = rows
        self._weights = kernel.shared(_STEP * RUN * _QUADS_ACROSS, F32 * QUAD)
        self._inputs = kernel.shared(self.height * _FOURS_ALONG, F32 * 4)
        self._top = kernel.thread // _QUADS_ACROSS * _ROWS_OF_A_THREAD
        self._quad = kernel.thread % _QUADS_ACROSS

    def width(self, output: Output) -> int:
        return ROW_PADDING

    def multiply(self, weights: Sequence[Weights], block: ResultBlock, store: Store) -> None:
        products = [self._product(each, block) for each in weights]
        for at, sides in enumerate(zip(*products, strict=True)):
            store(self._top + at // QUAD, self._quad * QUAD + at % QUAD, sides)

    def _product(self, weights: Weights, block: ResultBlock) -> list[Value]:
        kernel = self._kernel
        totals = [kernel.code.constant(0.0, F32)] * (_ROWS_OF_A_THREAD * QUAD)
        with kernel.code.loop(0, weights.runs, _STEP, carry=totals) as first_run:
            self._store_weights(weights, block, first_run)
            self._store_inputs(weights, block, first_run)
            kernel.barrier()
            self._add_tile(totals)
            kernel.barrier()
        return totals

    def _store_weights(self, weights: Weights, block: ResultBlock, first_run: Value) -> None:
        with self._kernel.each(_QUADS_ACROSS * _STEP) as task:
            quad, run, panel = task % QUADS, task // QUADS % _STEP, task // (QUADS * _STEP)
            rows = weights.run(block.first_panel + panel, quad, (first_run + run).min(weights.runs - 1))
            for at, column in enumerate(zip(*(row.weights() for row in rows), strict=True)):
                self._weights[(run * RUN + at) * _QUADS_ACROSS + panel * QUADS + quad] = column

    def _store_inputs(self, weights: Weights, block: ResultBlock, first_run: Value) -> None:
        last = weights.runs - 1
        with self._kernel.each(self.height * _STEP) as task:
            down, run = task // _STEP, task % _STEP
            inputs = activation_run(self._rows, weights.matrix.inputs, block.row(down), (first_run + run).min(last))
            if weights.runs % _STEP:
                inputs = [(first_run + run <= last).select(each, 0.0) for each in inputs]
            first = down * _FOURS_ALONG + run * 2
            self._inputs[first] = inputs[:4]
            self._inputs[first + 1] = inputs[4:]

    def _add_tile(self, totals: list[Value]) -> None:
        with self._kernel.code.loop(0, _FOURS_ALONG, carry=totals) as four:
            columns = [self._weights[(four * 4 + at) * _QUADS_ACROSS + self._quad].scalars() for at in range(4)]
            for down in range(_ROWS_OF_A_THREAD):
                inputs = self._inputs[(self._top + down) * _FOURS_ALONG + four].scalars()
                for at, weights in enumerate(zip(*columns, strict=True), down * QUAD):
                    totals[at] = dot(weights, inputs, totals[at])
