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

_RUNS_PER_STEP = 4
_QUADS_ACROSS = ROW_PADDING // QUAD
"""The number of quads across a block."""
_INPUTS_PER_ITEM = 4
"""The activations lie in workgroup memory as vectors of this many."""
_ITEMS_PER_RUN = RUN // _INPUTS_PER_ITEM
_ITEMS_PER_STEP = _RUNS_PER_STEP * _ITEMS_PER_RUN
_ROWS_PER_THREAD = 4


class FloatTiles:
    """A `Product` whose blocks have 32 rows by 64 outputs. A thread has accumulators for 4 rows by 4 outputs.

    In workgroup memory, weights lie as `[inputs, outputs]`, and activations as `[rows, inputs]`.
    """

    height = 32

    def __init__(self, kernel: GpuKernel, rows: FlatArray) -> None:
        self._kernel = kernel
        self._rows = rows
        self._weight_tile = kernel.shared(_RUNS_PER_STEP * RUN * _QUADS_ACROSS, F32 * QUAD)
        self._activation_tile = kernel.shared(self.height * _ITEMS_PER_STEP, F32 * _INPUTS_PER_ITEM)
        self._own_top = kernel.thread // _QUADS_ACROSS * _ROWS_PER_THREAD
        self._own_quad = kernel.thread % _QUADS_ACROSS

    def width(self, output: Output) -> int:
        return ROW_PADDING

    def multiply(self, weights: Sequence[Weights], block: ResultBlock, store: Store) -> None:
        products = [self._product(projection, block) for projection in weights]
        for down in range(_ROWS_PER_THREAD):
            for across in range(QUAD):
                sums = [product[down * QUAD + across] for product in products]
                store(self._own_top + down, self._own_quad * QUAD + across, sums)

    def _product(self, weights: Weights, block: ResultBlock) -> list[Value]:
        """Return this thread's 4 x 4 products with one projection, row by row."""
        kernel = self._kernel
        totals = [kernel.code.constant(0.0, F32)] * (_ROWS_PER_THREAD * QUAD)
        with kernel.code.loop(0, weights.runs, step=_RUNS_PER_STEP, carry=totals) as first_run:
            self._unpack_weights(weights, block, first_run)
            self._copy_activations(weights, block, first_run)
            kernel.barrier()
            self._add_tile(totals)
            kernel.barrier()
        return totals

    def _unpack_weights(self, weights: Weights, block: ResultBlock, first_run: Value) -> None:
        """Fill the tile of weights, a run of a quad to a thread. Past the last run, it repeats that one."""
        with self._kernel.each(_QUADS_ACROSS * _RUNS_PER_STEP) as task:
            quad = task % QUADS
            run = task // QUADS % _RUNS_PER_STEP
            panel = task // (QUADS * _RUNS_PER_STEP)
            row_runs = weights.run(block.first_panel + panel, quad, (first_run + run).min(weights.runs - 1))
            quad_weights = [row_run.weights() for row_run in row_runs]
            for input in range(RUN):
                index = (run * RUN + input) * _QUADS_ACROSS + panel * QUADS + quad
                self._weight_tile[index] = [row_weights[input] for row_weights in quad_weights]

    def _copy_activations(self, weights: Weights, block: ResultBlock, first_run: Value) -> None:
        """Fill the tile of activations, a run of a row to a thread. Past the last run, they are zero."""
        last_run = weights.runs - 1
        with self._kernel.each(self.height * _RUNS_PER_STEP) as task:
            down = task // _RUNS_PER_STEP
            run = task % _RUNS_PER_STEP
            row = block.row(down)
            inputs = activation_run(self._rows, weights.matrix.inputs, row, (first_run + run).min(last_run))
            if weights.runs % _RUNS_PER_STEP:
                is_inside = first_run + run <= last_run
                inputs = [is_inside.select(input, 0.0) for input in inputs]
            first_item = down * _ITEMS_PER_STEP + run * _ITEMS_PER_RUN
            self._activation_tile[first_item] = inputs[:_INPUTS_PER_ITEM]
            self._activation_tile[first_item + 1] = inputs[_INPUTS_PER_ITEM:]

    def _add_tile(self, totals: list[Value]) -> None:
        """Add this thread's part of the product of the two tiles to `totals`."""
        with self._kernel.code.loop(0, _ITEMS_PER_STEP, carry=totals) as item:
            weights_by_input = []
            for input in range(_INPUTS_PER_ITEM):
                index = (item * _INPUTS_PER_ITEM + input) * _QUADS_ACROSS + self._own_quad
                weights_by_input.append(self._weight_tile[index].scalars())
            for down in range(_ROWS_PER_THREAD):
                inputs = self._activation_tile[(self._own_top + down) * _ITEMS_PER_STEP + item].scalars()
                for across in range(QUAD):
                    weights = [input_weights[across] for input_weights in weights_by_input]
                    totals[down * QUAD + across] = dot(weights, inputs, totals[down * QUAD + across])
