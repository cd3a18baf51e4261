"""Reads weights and activations in *runs* of 8 inputs.

A thread takes a *quad*: four neighbouring rows of a panel. So four threads read a panel's 16 words side by side,
and threads with consecutive runs read consecutive memory. `layout.py` has the layout.
"""

from dataclasses import dataclass

from qcompile.compiler.gpu.kernel import Array, Kernel
from qcompile.compiler.gpu.words import BITS, unpack
from qcompile.compiler.layout import NF4_VALUES, PANEL, PackedMatrix, ceil_div
from qcompile.compiler.mlir.builder import F32, I32, Index, Value
from qcompile.compiler.mlir.numbers import FP8_UNIT

RUN, QUAD = 8, 4
QUADS = PANEL // QUAD
_NIBBLE_OF_INPUT = (0, 2, 4, 6, 1, 3, 5, 7)


def activation_run(rows: Array, width: int, row: Index, run: Value) -> list[Value]:
    """Inputs past the end of the row are zero."""
    lanes = rows.item.lanes or 1
    items, start = width // lanes, rows.code.index(row) * (width // lanes)
    numbers = []
    for at in range(RUN // lanes):
        index = run * (RUN // lanes) + at
        if at * lanes < (width % RUN or RUN):
            numbers += rows[start + index].scalars()
        else:
            numbers += [(index < items).select(each, 0.0) for each in rows[start + index.min(items - 1)].scalars()]
    return numbers


@dataclass(frozen=True)
class RowRun:
    """Eight weights of one row: `(value - zero_point) * scale`."""

    values: list[Value]
    scale: Value | None = None
    zero_point: Value | None = None

    def weights(self) -> list[Value]:
        centred = [value - self.zero_point for value in self.values] if self.zero_point else self.values
        return [value * self.scale for value in centred] if self.scale else centred


class Weights:
    def __init__(self, kernel: Kernel, matrix: PackedMatrix) -> None:
        self.matrix, self._platform, self._code = matrix, kernel.platform, kernel.code
        self.runs = ceil_div(matrix.inputs, RUN)
        self._pairs = kernel.input(matrix.type, I32 * 2)  # A record is aligned to two words, and no more.
        if matrix.format.precision == "nf4":
            self._table = kernel.shared(len(NF4_VALUES))
            with kernel.each(1):
                for at, entry in enumerate(NF4_VALUES):
                    self._table[at] = kernel.code.constant(entry, F32)
            kernel.barrier()

    def run(self, panel: Value, quad: Value, run: Value) -> list[RowRun]:
        """One for each row of the quad. Past the last input, values are finite but meaningless."""
        matrix, format = self.matrix, self.matrix.format
        if not format.is_quantized:
            start = panel * (matrix.inputs * PANEL * format.bits // 32)
            return list(map(RowRun, self._floats(start, quad, run, matrix.inputs)))

        runs_per_group = ceil_div(format.group_size, RUN)
        record, run = (panel * matrix.groups + run // runs_per_group) * matrix.record_words, run % runs_per_group
        scales = self._numbers(record + matrix.scale_offset, quad, format.scale_type)
        if format.precision == "fp8":
            rows = self._floats(record, quad, run, format.group_size)
            return [RowRun(row, scale * FP8_UNIT) for row, scale in zip(rows, scales, strict=True)]
        vectors = format.bits // 4
        words = zip(
            *(self._words(record + (run * vectors + at) * PANEL, quad, 32) for at in range(vectors)), strict=True
        )
        rows = list(map(self._codes, words))
        if format.precision == "nf4":
            return list(map(RowRun, rows, scales))
        if format.zero_point == "none":
            points = [self._code.constant(2 ** (format.bits - 1), F32)] * QUAD
        else:
            kind = "fp16" if format.zero_point == "float" else f"uint{format.bits}"
            points = self._numbers(record + matrix.zero_point_offset, quad, kind)
        return list(map(RowRun, rows, scales, points))

    def _codes(self, words: tuple[Value, ...]) -> list[Value]:
        format = self.matrix.format
        if format.precision == "nf4":
            return [self._table[(words[0] >> 4 * nibble) & 15] for nibble in _NIBBLE_OF_INPUT]
        codes = [code for word in words for code in unpack(self._platform, word, f"uint{format.bits}")]
        return [codes[nibble] for nibble in _NIBBLE_OF_INPUT] if format.bits == 4 else codes

    def _floats(self, start: Value, quad: Value, run: Value, inputs: int) -> list[list[Value]]:
        """From an array `[inputs, 16]`."""
        format, columns = self.matrix.format, []
        for at in range(RUN):
            column = run * RUN + at if at < (inputs % RUN or RUN) else (run * RUN + at).min(inputs - 1)
            columns.append(self._numbers(start + column * (PANEL * format.bits // 32), quad, format.precision))
        return [list(row) for row in zip(*columns, strict=True)]

    def _numbers(self, start: Value, quad: Value, kind: str) -> list[Value]:
        words = self._words(start, quad, BITS[kind])
        return [number for word in words for number in unpack(self._platform, word, kind)][:QUAD]

    def _words(self, start: Value, quad: Value, bits: int) -> list[Value]:
        """The quad's part of an array of 16 items that starts at word `start`."""
        bit = quad * (QUAD * bits)
        first = start // 2 + bit // 64
        words = [word for at in range(ceil_div(QUAD * bits, 64)) for word in self._pairs[first + at].scalars()]
        if QUAD * bits >= 64:
            return words
        return [(bit % 64 < 32).select(*words) >> (bit % 32).to(I32)]
