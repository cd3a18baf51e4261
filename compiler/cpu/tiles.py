"""The inner loops of a matmul: a few rows of activations times a few panels of weights, over all inputs.

Each output has its own lane and is summed input by input, or group by group, whatever the tile's shape.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from qcompile.compiler.cpu.isa import Dot, InstructionSet, Quads
from qcompile.compiler.cpu.kernel import Buffer
from qcompile.compiler.layout import PANEL, SCALE_WORDS, PackedMatrix
from qcompile.compiler.mlir.builder import F16, F32, I32, Value

_PREFETCH_BYTES = 1024
_LOW_NIBBLES = 0x0F0F0F0F
_SIGN_BITS = 0x80808080 - 2**32


@dataclass(frozen=True)
class Tile:
    isa: InstructionSet
    matrix: PackedMatrix
    weights: Buffer
    activations: Buffer
    rows: Sequence[Value]
    panels: Sequence[Value]

    def multiply(self) -> list[Value]:
        """One vector of 16 results per row and panel, row by row."""
        code = self.weights.code
        totals = [code.constant(0.0, F32 * PANEL)] * (len(self.rows) * len(self.panels))
        if self.matrix.format.is_quantized:
            with code.loop(0, self.matrix.groups, carry=totals) as group:
                self._add_group(totals, group)
        else:
            with code.loop(0, self.matrix.inputs, carry=totals) as column:
                self._add_column(totals, column)
        return totals

    def _add_column(self, totals: list[Value], column: Value) -> None:
        weights = [self.weights.load([panel, column, 0], PANEL).to(F32) for panel in self.panels]
        for index, row in enumerate(self.rows):
            activation = self.activations.load([row, column])
            for at, weight in enumerate(weights, index * len(weights)):
                totals[at] = weight.fma(activation, totals[at])

    def _add_group(self, totals: list[Value], group: Value) -> None:
        """total += (dot(codes, activations) - zero_point * sum(activations)) * both scales"""
        format = self.matrix.format
        dot = self.isa.dot(group.code, self.isa.lanes, format.bits, len(self.rows), len(self.panels))
        dots = self._dots(dot, group)
        for index, panel in enumerate(self.panels):
            scale = self.weights.load([panel, group, self.matrix.scale_offset], SCALE_WORDS)
            scale = scale.bitcast(F16).to(F32)
            minus_zero_point = -self._zero_point(dot, panel, group)
            for row, at in zip(self.rows, range(index, len(totals), len(self.panels)), strict=True):
                row_scale, row_sum = (
                    self.activations.load([row, group, format.group_size // 4 + field]).bitcast(F32)
                    for field in range(2)
                )
                centred = minus_zero_point.fma(row_sum, dots[at].to(F32))
                totals[at] = centred.fma(scale * row_scale, totals[at])

    def _dots(self, dot: Dot, group: Value) -> list[Value]:
        format, code = self.matrix.format, group.code
        run = (dot.longest_run if format.bits == 4 else None) or format.group_size
        dots: list[Value] = []
        for start in range(0, format.group_size, run):
            sums = dot.start()
            with code.loop(start // 8, (start + run) // 8, carry=sums) as step:
                weights = [self._codes(dot, panel, group, step) for panel in self.panels]
                activations = [
                    (self.activations.load([row, group, step * 2]), self.activations.load([row, group, step * 2 + 1]))
                    for row in self.rows
                ]
                dot.add(sums, weights, activations)
            finished = dot.finish(sums)
            dots = [old + new for old, new in zip(dots, finished, strict=True)] if dots else finished
        return dots

    def _codes(self, dot: Dot, panel: Value, group: Value, step: Value) -> Quads:
        """Eight inputs of a panel's rows, a byte each."""
        if self.matrix.format.bits == 4:
            words = self._vector(panel, group, step)
            return words & _LOW_NIBBLES, (words >> 4) & _LOW_NIBBLES
        first, second = (self._vector(panel, group, step * 2 + half) for half in range(2))
        return (first ^ _SIGN_BITS, second ^ _SIGN_BITS) if dot.signed_bytes else (first, second)

    def _vector(self, panel: Value, group: Value, index: Value) -> Value:
        self.weights.prefetch([panel, group, index * PANEL + _PREFETCH_BYTES // 4])
        return self.weights.load([panel, group, index * PANEL], PANEL)

    def _zero_point(self, dot: Dot, panel: Value, group: Value) -> Value:
        format, bits = self.matrix.format, self.matrix.zero_point_bits
        if format.zero_point == "none":
            point = group.code.constant(2 ** (format.bits - 1), F32 * PANEL)
        else:
            words = self.weights.load([panel, group, self.matrix.zero_point_offset], PANEL * bits // 32)
            if format.zero_point == "float":
                point = words.bitcast(F16).to(F32)
            else:
                spread = words.shuffle([lane * bits // 32 for lane in range(PANEL)])
                shifts = group.code.vector([lane * bits % 32 for lane in range(PANEL)], I32)
                point = ((spread >> shifts) & (2**bits - 1)).to(F32)
        return point - 128.0 if format.bits == 8 and dot.signed_bytes else point
