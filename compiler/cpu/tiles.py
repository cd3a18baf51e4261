"""The inner loops of a matmul: some rows of activations times a block of panels, a register tile at a time.

Each output has its own lane and is summed input by input, or group by group, whatever the tile's shape.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from qcompile.compiler.cpu.isa import InstructionSet
from qcompile.compiler.cpu.kernel import Buffer, tiles
from qcompile.compiler.cpu.panels import PackedPanel, Panel, StagedPanel, activation_group_size
from qcompile.compiler.layout import PANEL, PackedMatrix, ceil_div
from qcompile.compiler.mlir.builder import F32, Code, Index, Value


@dataclass(frozen=True)
class Block:
    """`panels` panels from `first_panel`, times `count` rows from `top`, into `products[side]`."""

    isa: InstructionSet
    matrix: PackedMatrix
    weights: Buffer
    first_panel: Value
    panels: int
    activations: Buffer
    top: Value
    count: Value
    products: Buffer
    side: int

    @property
    def _code(self) -> Code:
        return self.weights.code

    @property
    def _group_size(self) -> int:
        return activation_group_size(self.matrix.format)

    @property
    def _groups(self) -> int:
        return ceil_div(self.matrix.inputs, self._group_size)

    def multiply(self, stage: Buffer) -> None:
        code, done = self._code, self._code.index(0)
        if self.panels == 1:  # A slice, which has hardly any rows.
            self._multiply_directly(done, {1: 1})
            return
        if self.matrix.format.is_quantized:
            many = self.count > max(self.isa.matmul_tiles)
            done = many.select(self.count - self.count % self.isa.staged_tile[0], 0)
            with code.when(many):
                self._multiply_staged(stage, done)
        self._multiply_directly(done, self.isa.matmul_tiles)

    def _places(self, row: Value, height: int, panel: Value, width: int) -> list[list[Index]]:
        """Where a tile's results go, row by row."""
        return [[self.side, row + down, (panel + across) * PANEL] for down in range(height) for across in range(width)]

    def _packed(self, panel: Value, group: Value) -> Panel:
        return PackedPanel(self.matrix, self.weights, self.first_panel + panel, group, self.isa.dot.signed_bytes)

    def _multiply_directly(self, first: Value, widths: dict[int, int]) -> None:
        """For few rows, which wait on memory: weights stream through the registers, and the totals stay there."""
        code = self._code
        for height, row in tiles(code, first, self.count, list(widths)):
            width = widths[height]
            with code.loop(0, self.panels, width) as panel:
                rows = [self.top + row + down for down in range(height)]
                panels = [panel + across for across in range(width)]
                totals = [code.constant(0.0, F32 * PANEL)] * (height * width)
                if self.matrix.format.is_quantized:
                    with code.loop(0, self._groups, carry=totals) as group:
                        terms = self._terms(rows, [self._packed(each, group) for each in panels], group)
                        totals[:] = [dot.fma(scale, total) for (dot, scale), total in zip(terms, totals, strict=True)]
                else:
                    with code.loop(0, self.matrix.inputs, carry=totals) as column:
                        self._add_column(totals, rows, panels, column)
                for place, total in zip(self._places(row, height, panel, width), totals, strict=True):
                    self.products.store(place, total)

    def _multiply_staged(self, stage: Buffer, count: Value) -> None:
        """For many rows, which wait on arithmetic: each group of weights is unpacked once for all of them."""
        code, (height, width) = self._code, self.isa.staged_tile
        with code.loop(0, count) as row:
            self.products.store([self.side, row, 0], code.constant(0.0, F32 * (self.panels * PANEL)))
        with code.loop(0, self._groups) as group:
            with code.loop(0, self.panels) as panel:
                StagedPanel(stage, panel).fill(self._packed(panel, group), self._group_size)
            with code.loop(0, self.panels, width) as panel, code.loop(0, count, height) as row:
                rows = [self.top + row + down for down in range(height)]
                for each in rows:  # The next tile's rows lie too far apart for the hardware to guess.
                    for word in (0, self._group_size // 4):
                        self.activations.prefetch([each + height, group, word])
                terms = self._terms(rows, [StagedPanel(stage, panel + across) for across in range(width)], group)
                for place, (dot, scale) in zip(self._places(row, height, panel, width), terms, strict=True):
                    self.products.store(place, dot.fma(scale, self.products.load(place, PANEL)))

    def _add_column(self, totals: list[Value], rows: Sequence[Value], panels: Sequence[Value], column: Value) -> None:
        weights = [self.weights.load([self.first_panel + panel, column, 0], PANEL).to(F32) for panel in panels]
        for index, row in enumerate(rows):
            activation = self.activations.load([row, column])
            for at, weight in enumerate(weights, index * len(weights)):
                totals[at] = weight.fma(activation, totals[at])

    def _terms(self, rows: Sequence[Value], panels: Sequence[Panel], group: Value) -> Iterator[tuple[Value, Value]]:
        """For each result, `dot(codes, activations) - zero_point * sum(activations)` and both scales' product."""
        dots = iter(self._dots(rows, panels, group))
        factors = [(panel.scale(), panel.minus_zero_point()) for panel in panels]
        for row in rows:
            row_scale, row_sum = (
                self.activations.load([row, group, self._group_size // 4 + field]).bitcast(F32) for field in range(2)
            )
            for scale, minus_zero_point in factors:
                yield minus_zero_point.fma(row_sum, next(dots).to(F32)), scale * row_scale

    def _dots(self, rows: Sequence[Value], panels: Sequence[Panel], group: Value) -> list[Value]:
        code, bits = self._code, self.matrix.format.bits
        dot = self.isa.dot(code, self.isa.lanes, bits, len(rows), len(panels))
        run = dot.longest_run or self._group_size
        dots: list[Value] = []
        for start in range(0, self._group_size, run):
            sums = dot.start()
            with code.loop(start // 8, (start + run) // 8, carry=sums) as step:
                words = [[self.activations.load([row, group, step * 2 + half]) for half in range(2)] for row in rows]
                dot.add(sums, [panel.codes(step) for panel in panels], [(first, second) for first, second in words])
            finished = dot.finish(sums)
            dots = [old + new for old, new in zip(dots, finished, strict=True)] if dots else finished
        return dots
