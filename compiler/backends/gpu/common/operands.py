"""Reads weights and activations in *runs* of 8 inputs.

A thread takes a *quad*: four neighbouring rows of a panel. So four threads read a panel's 16 words side by side,
and threads with consecutive runs read consecutive memory. `layout.py` has the layout.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from qcompile.compiler.backends.gpu.common.kernel import FlatArray, GpuKernel
from qcompile.compiler.backends.gpu.common.platforms import Platform
from qcompile.compiler.backends.gpu.common.words import as_halves, unpack
from qcompile.compiler.mlir.builder import F32, I32, Index, Value
from qcompile.compiler.weights.layout import NF4_VALUES, PANEL, PackedMatrix, ceil_div
from qcompile.compiler.weights.numbers import FP8_UNIT

RUN, QUAD = 8, 4
QUADS = PANEL // QUAD
_NIBBLE_OF_INPUT = (0, 2, 4, 6, 1, 3, 5, 7)
PAIRS = ((0, 2), (1, 3), (4, 6), (5, 7))
"""The inputs of a run that share a word of f16. One mask takes such a pair of codes from the weights."""
_1024, _64 = 0x64006400, 0x54005400
"""As pairs of f16."""


def activation_run(rows: FlatArray, width: int, row: Index, run: Value) -> list[Value]:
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


def pack_run(platform: Platform, numbers: Sequence[Value]) -> list[Value]:
    """A run's 8 numbers as four words of f16."""
    return [platform.pack_halves(numbers[low], numbers[high]) for low, high in PAIRS]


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
    """Loading and decoding are separate, so that a kernel can issue many loads before it waits for any."""

    def __init__(self, kernel: GpuKernel, matrix: PackedMatrix) -> None:
        self.matrix = matrix
        self.runs = ceil_div(matrix.inputs, RUN)
        self.runs_per_group = ceil_div(matrix.format.group_size, RUN) if matrix.format.is_quantized else self.runs
        self.run_words = QUAD * RUN * matrix.format.bits // 32
        self.group_words = 0
        """How many words `load_run` and `load_group` give."""
        if matrix.format.is_quantized:
            self.group_words = sum(
                ceil_div(QUAD * bits, 32) for bits in (matrix.format.scale_bits, matrix.zero_point_bits)
            )
        self._platform = kernel.platform
        self._code = kernel.code
        self._pairs = kernel.input(matrix.type, I32 * 2)  # A record is aligned to two words, and no more.
        self._words = kernel.view(self._pairs, I32)
        if matrix.format.precision == "nf4":
            self._table = kernel.shared(len(NF4_VALUES))
            with kernel.each(1):
                for at, entry in enumerate(NF4_VALUES):
                    self._table[at] = kernel.code.constant(entry, F32)
            kernel.barrier()

    @property
    def has_half_codes(self) -> bool:
        """Whether `half_codes` can be used: the platform has f16, and zero points are whole numbers."""
        format = self.matrix.format
        return self._platform.has_half_arithmetic and format.is_integer and format.zero_point != "float"

    def run(self, panel: Value, quad: Value, run: Value) -> list[RowRun]:
        """One for each row of the quad. Past the last input, values are finite but meaningless."""
        return self.decode(self.load_group(panel, quad, run), self.load_run(panel, quad, run), quad)

    def load_run(self, panel: Value, quad: Value, run: Value, later: int = 0) -> list[Value]:
        """The words with the quad's codes or floats, in the run that is `later` after this one in the same group.

        Loads that differ only in `later` share the work on their addresses.
        """
        matrix, format = self.matrix, self.matrix.format
        if not format.is_quantized:
            start = panel * (matrix.inputs * PANEL * format.bits // 32)
            return self._load_floats(start, quad, run, later, matrix.inputs)
        record = self._record(panel, run)
        run %= self.runs_per_group
        if format.precision == "fp8":
            return self._load_floats(record, quad, run, later, format.group_size)
        vectors = format.bits // 4
        start = record + run * (vectors * PANEL)
        return [word for at in range(vectors) for word in self._load(start, (later * vectors + at) * PANEL, quad, 32)]

    def load_group(self, panel: Value, quad: Value, run: Value) -> list[Value]:
        """The words with the scales and then the zero points of the group that the run is in."""
        matrix = self.matrix
        if not matrix.format.is_quantized:
            return []
        record = self._record(panel, run)
        words = self._load(record, matrix.scale_offset, quad, matrix.format.scale_bits)
        if matrix.zero_point_bits:
            words += self._load(record, matrix.zero_point_offset, quad, matrix.zero_point_bits)
        return words

    def decode(self, group: list[Value], words: list[Value], quad: Value) -> list[RowRun]:
        """From what `load_group` and `load_run` gave."""
        return list(map(RowRun, self.values(words), self.scales(group), self.zero_points(group, quad)))

    def values(self, words: list[Value]) -> list[list[Value]]:
        """Each row's 8 codes or floats, as f32."""
        format = self.matrix.format
        if format.precision == "nf4":
            return [[self._table[(word >> 4 * nibble) & 15] for nibble in _NIBBLE_OF_INPUT] for word in words]
        if not format.is_integer:
            numbers = self._unpack(words, format.precision)
            return [numbers[row::QUAD] for row in range(QUAD)]
        rows = [self._unpack(words[row::QUAD], f"uint{format.bits}") for row in range(QUAD)]
        return [[row[nibble] for nibble in _NIBBLE_OF_INPUT] for row in rows] if format.bits == 4 else rows

    def scales(self, group: list[Value]) -> Sequence[Value | None]:
        format = self.matrix.format
        if not format.is_quantized:
            return [None] * QUAD
        scales = self._unpack(group[: QUAD * format.scale_bits // 32], format.scale_type)
        return [scale * FP8_UNIT for scale in scales] if format.precision == "fp8" else scales

    def zero_points(self, group: list[Value], quad: Value) -> Sequence[Value | None]:
        format = self.matrix.format
        if not format.is_integer:
            return [None] * QUAD
        if format.zero_point == "float":
            return self._unpack(group[-2:], "fp16")
        return self._unpack([self._zero_point_word(group, quad)], f"uint{format.bits}")[:QUAD]

    def half_codes(self, group: list[Value], words: list[Value], quad: Value) -> list[list[Value]]:
        """Each row's codes minus their zero point, as four pairs of f16 in the order of `PAIRS`.

        A mask puts a code into the mantissa of 1024 or 64, where a unit in the last place is 1 or a sixteenth.
        Subtracting the same number plus the zero point is exact.
        """
        bits = self.matrix.format.bits
        points = self._zero_point_word(group, quad)
        rows = []
        for row in range(QUAD):
            both = ((points >> row * bits) & (2**bits - 1)) * 0x00010001
            sides = [side for word in words[row::QUAD] for side in (word, word >> 8)]
            mask = (2**bits - 1) * 0x00010001
            pairs = [as_halves((side & mask) | _1024) - as_halves(both | _1024) for side in sides]
            if bits == 4:
                pairs += [as_halves((side & mask << 4) | _64) - as_halves((both << 4) | _64) for side in sides]
            rows.append(pairs)
        return rows

    def _zero_point_word(self, group: list[Value], quad: Value) -> Value:
        """The quad's whole zero points, from the lowest bits on."""
        format = self.matrix.format
        if format.zero_point == "none":
            return self._code.constant(0x8888 if format.bits == 4 else 0x80808080 - 2**32, I32)
        return group[-1] >> (quad % 2 * 16).to(I32) if format.bits == 4 else group[-1]

    def _record(self, panel: Value, run: Value) -> Value:
        return (panel * self.matrix.groups + run // self.runs_per_group) * self.matrix.record_words

    def _unpack(self, words: list[Value], kind: str) -> list[Value]:
        return [number for word in words for number in unpack(self._platform, word, kind)]

    def _load_floats(self, start: Value, quad: Value, run: Value, later: int, inputs: int) -> list[Value]:
        """From an array `[inputs, 16]`."""
        bits = self.matrix.format.bits
        stride = PANEL * bits // 32
        words = []
        for at in range(RUN):
            offset = later * RUN + at
            if at < (inputs % RUN or RUN):
                words += self._load(start + run * (RUN * stride), offset * stride, quad, bits)
            else:
                words += self._load(start + (run * RUN + offset).min(inputs - 1) * stride, 0, quad, bits)
        return words

    def _load(self, start: Value, offset: int, quad: Value, bits: int) -> list[Value]:
        """The words with the quad's part of an array of 16 items that starts at word `start + offset`."""
        if QUAD * bits <= 32:
            return [self._words[start + quad * (QUAD * bits) // 32 + offset]]
        pairs = QUAD * bits // 64
        first = start // 2 + quad * pairs
        return [word for at in range(pairs) for word in self._pairs[first + (offset // 2 + at)].scalars()]
