"""The inner loops of a matmul: some rows of activations times a block of panels, a register tile at a time.

Each output has its own lane and is summed input by input, or group by group, whatever the tile's shape.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from qcompile.compiler.backends.cpu.isa import InstructionSet
from qcompile.compiler.backends.cpu.kernel import Buffer, tiles
from qcompile.compiler.backends.cpu.panels import (
    PREFETCH_WORDS,
    PackedPanel,
    Panel,
    StagedPanel,
    load_scales,
    multiplied_bits,
)
from qcompile.compiler.mlir.builder import F32, I8, Code, Index, Value
from qcompile.compiler.weights.codecs import weight_codec
from qcompile.compiler.weights.layout import PANEL, PackedMatrix, ceil_div

_MOST_UNSTAGED_ROWS = 8


@dataclass(frozen=True)
class PanelBlock:
    """`panels` panels from `first_panel`, times `count` rows from `top`, into `products[side]`."""

    isa: InstructionSet
    matrix: PackedMatrix
    weights: Buffer
    first_panel: Value
    panels: int
    activations: Buffer
    group_size: int
    """Of the activations, or 0 if they are floats."""
    top: Value
    count: Value
    products: Buffer
    side: int

    @property
    def _code(self) -> Code:
        return self.weights.code

    @property
    def _groups(self) -> int:
        return ceil_div(self.matrix.inputs, self.group_size)

    def multiply(self, stage: Buffer) -> None:
        code, done = self._code, self._code.index(0)
        if self.panels == 1:  # A slice, which has hardly any rows.
            self._multiply_directly(done, {1: 1})
            return
        if self.group_size:
            many = self.count > _MOST_UNSTAGED_ROWS
            done = many.select(self.count - self.count % self.isa.staged_tile[0], 0)
            with code.when(many):
                self._multiply_staged(stage, done)
        self._multiply_directly(done, self.isa.matmul_tiles)

    def _places(self, row: Value, height: int, panel: Value, width: int) -> list[list[Index]]:
        """Where a tile's results go, row by row."""
        return [[self.side, row + down, (panel + across) * PANEL] for down in range(height) for across in range(width)]

    def _packed(self, panel: Value, group: Value, stride: int) -> Panel:
        place = self.first_panel + panel, group, self.group_size
        return PackedPanel(self.matrix, self.weights, *place, self.isa, stride)

    def _multiply_directly(self, first: Value, widths: dict[int, int]) -> None:
        """For few rows, which wait on memory: weights stream through the registers, and the totals stay there."""
        code = self._code
        for height, row in tiles(code, first, self.count, list(widths)):
            width = widths[height]
            with code.loop(0, self.panels, width) as panel:
                rows = [self.top + row + down for down in range(height)]
                panels = [panel + across for across in range(width)]
                totals = [code.constant(0.0, F32 * PANEL)] * (height * width)
                if self.group_size:
                    with code.loop(0, self._groups, carry=totals) as group:
                        terms = self._terms(rows, [self._packed(each, group, width) for each in panels], group)
                        totals[:] = [dot.fma(scale, total) for (dot, scale), total in zip(terms, totals, strict=True)]
                elif self.matrix.format.is_quantized:
                    with code.loop(0, self.matrix.groups, carry=totals) as group:
                        self._add_minifloat_group(totals, rows, [self.first_panel + each for each in panels], group)
                else:
                    with code.loop(0, self.matrix.inputs, carry=totals) as column:
                        weights = [self.weights.load([self.first_panel + each, column, 0], PANEL) for each in panels]
                        self._add_column(totals, rows, [each.to(F32) for each in weights], column)
                for place, total in zip(self._places(row, height, panel, width), totals, strict=True):
                    self.products.store(place, total)

    def _multiply_staged(self, stage: Buffer, count: Value) -> None:
        """For many rows, which wait on arithmetic: each group of weights is unpacked once for all of them."""
        code, (height, width) = self._code, self.isa.staged_tile
        with code.loop(0, count) as row:
            self.products.store([self.side, row, 0], code.constant(0.0, F32 * (self.panels * PANEL)))
        with code.loop(0, self._groups) as group:
            with code.loop(0, self.panels) as panel:
                StagedPanel(stage, panel).fill(self._packed(panel, group, self.panels), self.group_size)
            with code.loop(0, self.panels, width) as panel, code.loop(0, count, height) as row:
                rows = [self.top + row + down for down in range(height)]
                for each in rows:  # The next tile's rows lie too far apart for the hardware to guess.
                    for word in (0, self.group_size // 4):
                        self.activations.prefetch([each + height, group, word])
                terms = self._terms(rows, [StagedPanel(stage, panel + across) for across in range(width)], group)
                for place, (dot, scale) in zip(self._places(row, height, panel, width), terms, strict=True):
                    self.products.store(place, dot.fma(scale, self.products.load(place, PANEL)))

    def _add_minifloat_group(
        self, totals: list[Value], rows: Sequence[Value], panels: Sequence[Value], group: Value
    ) -> None:
        """Add one group's products, for codes that are 8-bit floats."""
        code = self._code
        size = self.matrix.format.group_size
        number = weight_codec(self.matrix.format).column_number
        assert number
        step = math.gcd(self.isa.lanes // 8 or 1, size, self.matrix.inputs)
        words = PANEL // 4
        sums = [code.constant(0.0, F32 * PANEL)] * len(totals)
        with code.loop(0, (code.index(self.matrix.inputs) - group * size).min(size), step, carry=sums) as inside:
            columns = []
            for panel in panels:
                self.weights.prefetch([panel, group, inside * words + PREFETCH_WORDS])
                codes = self.weights.load([panel, group, inside * words], step * words).bitcast(I8)
                columns.append(number.decode(codes).split(PANEL))
            for offset, weights in enumerate(zip(*columns, strict=True)):
                self._add_column(sums, rows, weights, group * size + inside + offset)
        scales = [load_scales(self.matrix, self.weights, panel, group) for panel in panels] * len(rows)
        totals[:] = [each.fma(scale, total) for each, scale, total in zip(sums, scales, totals, strict=True)]

    def _add_column(self, totals: list[Value], rows: Sequence[Value], weights: Sequence[Value], column: Value) -> None:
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
                self.activations.load([row, group, self.group_size // 4 + field]).bitcast(F32) for field in range(2)
            )
            for scale, minus_zero_point in factors:
                yield minus_zero_point.fma(row_sum, next(dots).to(F32)), scale * row_scale

    def _dots(self, rows: Sequence[Value], panels: Sequence[Panel], group: Value) -> list[Value]:
        code, bits = self._code, multiplied_bits(self.matrix.format)
        dot = self.isa.dot(code, self.isa.lanes, bits, len(rows), len(panels))
        run = dot.longest_run or self.group_size
        dots: list[Value] = []
        for start in range(0, self.group_size, run):
            sums = dot.start()
            with code.loop(start // 8, (start + run) // 8, carry=sums) as step:
                words = [[self.activations.load([row, group, step * 2 + half]) for half in range(2)] for row in rows]
                dot.add(sums, [panel.codes(step) for panel in panels], [(first, second) for first, second in words])
            finished = dot.finish(sums)
            dots = [old + new for old, new in zip(dots, finished, strict=True)] if dots else finished
        return dots
