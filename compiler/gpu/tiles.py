"""The products for many rows, which wait on arithmetic.

A workgroup goes along the inputs in steps. In each it unpacks a tile of weights and copies a tile of activations
to workgroup memory, and then every thread multiplies its part of the two.
"""

from itertools import product

from qcompile.compiler.gpu.kernel import THREADS, Array, Kernel
from qcompile.compiler.gpu.matvec import dot
from qcompile.compiler.gpu.operands import QUAD, QUADS, RUN, Weights, activation_run
from qcompile.compiler.layout import PANEL, ROW_PADDING
from qcompile.compiler.mlir.builder import F32, I32, Value

_WARP = 32


class _Tiles:
    width = ROW_PADDING
    height: int
    step: int
    """In runs."""

    def __init__(self, kernel: Kernel, rows: Array) -> None:
        self.kernel, self._rows = kernel, rows

    def multiply(self, weights: Weights, top: Value, left: Value) -> list[Value]:
        kernel, code, last = self.kernel, self.kernel.code, weights.runs - 1
        totals = [code.constant(0.0, F32)] * (self.width * self.height // THREADS)
        with code.loop(0, weights.runs, self.step, carry=totals) as first:
            with kernel.each(self.width // QUAD * self.step) as task:
                quad, run, panel = task % QUADS, task // QUADS % self.step, task // (QUADS * self.step)
                found = weights.run(left // PANEL + panel, quad, (first + run).min(last))
                self.store_weights(panel * PANEL + quad * QUAD, run, [each.weights() for each in found])
            with kernel.each(self.height * self.step) as task:
                run, down = task % self.step, task // self.step
                row = (top + down).min(kernel.rows - 1)
                inputs = activation_run(self._rows, weights.matrix.inputs, row, (first + run).min(last))
                if weights.runs % self.step:
                    inputs = [(first + run <= last).select(each, 0.0) for each in inputs]
                self.store_inputs(down, run, inputs)
            kernel.barrier()
            self.add_tile(totals)
            kernel.barrier()
        return totals

    def store_weights(self, across: Value, run: Value, quad: list[list[Value]]) -> None:
        raise NotImplementedError

    def store_inputs(self, down: Value, run: Value, inputs: list[Value]) -> None:
        raise NotImplementedError

    def add_tile(self, totals: list[Value]) -> None:
        raise NotImplementedError


class FloatTiles(_Tiles):
    """A thread has 4 rows by 4 outputs. Weights lie as `[inputs, outputs]`, and activations as `[rows, inputs]`."""

    height, step = 32, 4

    def __init__(self, kernel: Kernel, rows: Array) -> None:
        super().__init__(kernel, rows)
        self._quads, self._fours = self.width // QUAD, self.step * RUN // 4
        self._weights = kernel.shared(self.step * RUN * self._quads, F32 * QUAD)
        self._inputs = kernel.shared(self.height * self._fours, F32 * 4)
        self._top, self._quad = kernel.thread // self._quads * 4, kernel.thread % self._quads

    def places(self) -> list[tuple[Value, Value]]:
        return [(self._top + down, self._quad * QUAD + across) for down, across in product(range(4), range(QUAD))]

    def store_weights(self, across: Value, run: Value, quad: list[list[Value]]) -> None:
        for at, column in enumerate(zip(*quad, strict=True)):
            self._weights[(run * RUN + at) * self._quads + across // QUAD] = column

    def store_inputs(self, down: Value, run: Value, inputs: list[Value]) -> None:
        first = down * self._fours + run * 2
        self._inputs[first], self._inputs[first + 1] = inputs[:4], inputs[4:]

    def add_tile(self, totals: list[Value]) -> None:
        with self.kernel.code.loop(0, self._fours, carry=totals) as four:
            columns = [self._weights[(four * 4 + at) * self._quads + self._quad].scalars() for at in range(4)]
            for down in range(4):
                inputs = self._inputs[(self._top + down) * self._fours + four].scalars()
                for at, weights in enumerate(zip(*columns, strict=True), down * QUAD):
                    totals[at] = dot(weights, inputs, totals[at])


class TensorCoreTiles(_Tiles):
    """A warp has 32 rows by 32 outputs. Both tiles lie as `[2, 64, 4]` runs of f16.

    The order of the inputs is free if both sides agree. So a thread gives one whole run to two `mma`, and
    a warp loads consecutive memory.
    """

    height, step = 64, 8

    def __init__(self, kernel: Kernel, rows: Array) -> None:
        super().__init__(kernel, rows)
        self._weights, self._inputs = (kernel.shared(64 * self.step, I32 * 4) for _ in range(2))
        warp, self._lane = kernel.thread // _WARP, kernel.thread % _WARP
        self._top, self._left = warp // 2 * 32, warp % 2 * 32

    def places(self) -> list[tuple[Value, Value]]:
        top, left = self._top + self._lane % 4 * 2, self._left + self._lane // 4
        return [
            (top + (down + at % 2), left + (across + at // 2 * 8))
            for across, down, at in product((0, 16), range(0, 32, 8), range(4))
        ]

    def _store(self, tile: Array, line: Value, run: Value, numbers: list[Value]) -> None:
        words = list(map(self.kernel.platform.pack_halves, numbers[::2], numbers[1::2]))
        tile[(run // 4 * 64 + line) * 4 + run % 4] = words

    def store_weights(self, across: Value, run: Value, quad: list[list[Value]]) -> None:
        for at, row in enumerate(quad):
            self._store(self._weights, across + at, run, row)

    def store_inputs(self, down: Value, run: Value, inputs: list[Value]) -> None:
        self._store(self._inputs, down, run, inputs)

    def add_tile(self, totals: list[Value]) -> None:
        with self.kernel.code.loop(0, 2, carry=totals) as half:
            weights, inputs = (
                [tile[(half * 64 + first + line) * 4 + self._lane].scalars() for line in range(0, 32, 8)]
                for tile, first in ((self._weights, self._left), (self._inputs, self._top))
            )
            for word, across, down in product((0, 2), range(2), range(4)):
                upper, lower, at = weights[2 * across], weights[2 * across + 1], (across * 4 + down) * 4
                left = upper[word], lower[word], upper[word + 1], lower[word + 1]
                totals[at : at + 4] = self.kernel.platform.mma(left, inputs[down][word : word + 2], totals[at : at + 4])
