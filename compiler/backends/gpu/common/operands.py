"""Reads weights and activations in *runs* of 8 inputs.

A thread takes a *quad*: four neighbouring rows of a panel. So four threads read a panel's 16 words side by side,
and threads with consecutive runs read consecutive memory. `compiler/weights/` has the layout.
"""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from qcompile.compiler.backends.gpu.common.kernel import FlatArray, GpuKernel
from qcompile.compiler.backends.gpu.common.platforms import Platform
from qcompile.compiler.backends.gpu.common.words import as_halves
from qcompile.compiler.mlir.builder import F32, I32, Index, Value
from qcompile.compiler.weights.codecs import QuantizedCodec, TableCodec, quantized_codec, weight_codec
from qcompile.compiler.weights.layout import PANEL, PackedMatrix, ceil_div
from qcompile.compiler.weights.numbers import FLOAT16, unpack_unsigned
from qcompile.compiler.weights.planes import planes_of, run_from
from qcompile.compiler.weights.sub_blocks import sub_block_factors

RUN = 8
QUAD = 4
QUADS = PANEL // QUAD
"""The number of quads in a panel."""
_NIBBLE_OF_INPUT = (0, 2, 4, 6, 1, 3, 5, 7)
"""The nibble of a word that holds each input of a run, with 4-bit codes."""
PAIRS = ((0, 2), (1, 3), (4, 6), (5, 7))
"""The inputs of a run that share a word of f16. One mask takes such a pair of codes from the weights."""
BOTH_HALVES = 0x00010001
"""Multiplying 16 bits by this repeats them in both halves of a word."""
PAIR_OF_1024 = 0x6400 * BOTH_HALVES
"""Two f16 whose last bit counts 1. A small integer becomes a float by landing in one."""
PAIR_OF_64 = 0x5400 * BOTH_HALVES
"""The same for an integer that lies four bits higher."""


def activation_run(rows: FlatArray, width: int, row: Index, run: Value) -> list[Value]:
    """Load a run of one row's activations. Inputs past the end of the row are zero."""
    lanes = rows.item.lanes or 1
    items_per_row = width // lanes
    items_per_run = RUN // lanes
    row_start = rows.code.index(row) * items_per_row
    numbers = []
    for item in range(items_per_run):
        index = run * items_per_run + item
        if item * lanes < _inputs_in_last_run(width):
            numbers += rows[row_start + index].scalars()
        else:
            clamped = rows[row_start + index.min(items_per_row - 1)].scalars()
            numbers += [(index < items_per_row).select(number, 0.0) for number in clamped]
    return numbers


def _inputs_in_last_run(inputs: int) -> int:
    """Return how many inputs a row's last run has. Loads of those need no bounds check in any run."""
    return inputs % RUN or RUN


def pack_run(platform: Platform, numbers: Sequence[Value]) -> list[Value]:
    """Pack a run's 8 numbers into four words of f16."""
    return [platform.pack_halves(numbers[low], numbers[high]) for low, high in PAIRS]


@dataclass(frozen=True)
class RowRun:
    """Eight weights of one row: `(value - zero_point) * scale`."""

    values: list[Value]
    scale: Value | None = None
    zero_point: Value | None = None

    def weights(self) -> list[Value]:
        """Return the eight weights, as f32."""
        centred = [value - self.zero_point for value in self.values] if self.zero_point else self.values
        return [value * self.scale for value in centred] if self.scale else centred


class Weights(ABC):
    """Reads a packed matrix, a run of a quad at a time. `declare_weights` makes one.

    Loading and decoding are separate, so that a kernel can issue many loads before it waits for any.
    """

    run_words: int
    """How many words `load_run` gives."""
    group_words = 0
    """How many words `load_group` gives."""

    def __init__(self, matrix: PackedMatrix) -> None:
        self.matrix = matrix
        self.runs = ceil_div(matrix.inputs, RUN)
        """The number of runs in a row."""
        self.runs_per_group = self.runs
        """How many runs share what `load_group` gives."""

    @property
    def has_half_codes(self) -> bool:
        """Whether `half_codes` can be used."""
        return False

    def run(self, panel: Value, quad: Value, run: Value) -> list[RowRun]:
        """Load and decode a run of each row of the quad. Past the last input, values are finite but meaningless."""
        return self.decode(self.load_group(panel, quad, run), self.load_run(panel, quad, run), quad)

    def decode(self, group: list[Value], words: list[Value], quad: Value) -> list[RowRun]:
        """Decode what `load_group` and `load_run` gave, into a run of each row."""
        values = self.values(words)
        scales = self.scales(group)
        zero_points = self.zero_points(group, quad)
        return [RowRun(values=values[row], scale=scales[row], zero_point=zero_points[row]) for row in range(QUAD)]

    @abstractmethod
    def load_run(self, panel: Value, quad: Value, run: Value, later: int = 0) -> list[Value]:
        """Load the words with the quad's codes or floats, in the run that is `later` after this one in its group.

        Loads that differ only in `later` share the work on their addresses.
        """

    def load_group(self, panel: Value, quad: Value, run: Value) -> list[Value]:
        """Load the words with the scales and then the zero points of the group that the run is in."""
        return []

    @abstractmethod
    def values(self, words: list[Value]) -> list[list[Value]]:
        """Return each row's 8 codes or floats, as f32."""

    def scales(self, group: list[Value]) -> Sequence[Value | None]:
        """Return the factor for each row's `values`, if they need one."""
        return [None] * QUAD

    def zero_points(self, group: list[Value], quad: Value) -> Sequence[Value | None]:
        """Return the zero point of each row's `values` as an f32, if they have one."""
        return [None] * QUAD

    def half_codes(self, group: list[Value], words: list[Value], quad: Value) -> list[list[Value]]:
        """Return each row's codes minus their zero point, as four pairs of f16 in the order of `PAIRS`."""
        raise NotImplementedError


def declare_weights(kernel: GpuKernel, matrix: PackedMatrix) -> Weights:
    """Declare a packed matrix as the kernel's next operand, and return its reader."""
    if not weight_codec(matrix.format).has_tuned_kernels:
        return _CodecWeights(kernel, matrix)
    return _SubBlockWeights(kernel, matrix) if matrix.format.sub_blocks else _TunedWeights(kernel, matrix)


class _CodecWeights(Weights):
    """Reads any quantized format, slowly, with its codec's load of one weight. Its words are finished f32 weights."""

    run_words = QUAD * RUN

    def __init__(self, kernel: GpuKernel, matrix: PackedMatrix) -> None:
        super().__init__(matrix)
        self._codec = weight_codec(matrix.format)
        self._words = kernel.input(matrix.type)

    def at(self, *indices: Index) -> Value:
        """Load one word of one record, for the codec."""
        panel, group, word = map(self._words.code.index, indices)
        return self._words[(panel * self.matrix.groups + group) * self.matrix.record_words + word]

    def load_run(self, panel: Value, quad: Value, run: Value, later: int = 0) -> list[Value]:
        first_row = panel * PANEL + quad * QUAD
        first_input = (run + later) * RUN
        words = []
        for row in range(QUAD):
            for input in range(RUN):
                column = (first_input + input).min(self.matrix.inputs - 1)
                words.append(self._codec.load(self.matrix, self, first_row + row, column).bitcast(I32))
        return words

    def values(self, words: list[Value]) -> list[list[Value]]:
        weights = [word.bitcast(F32) for word in words]
        return [weights[row * RUN : (row + 1) * RUN] for row in range(QUAD)]


class _TunedWeights(Weights):
    """Reads floats, integers, tables of 16 and 8-bit floats, a whole word of them at a time."""

    def __init__(self, kernel: GpuKernel, matrix: PackedMatrix) -> None:
        super().__init__(matrix)
        format = matrix.format
        self._planes = planes_of(format.bits) if format.is_integer and format.bits != format.field_bits else []
        self.run_words = QUAD * len(self._planes) + 1 if self._planes else QUAD * RUN * format.bits // 32
        if format.is_quantized:
            self.runs_per_group = ceil_div(format.group_size, RUN)
            self.group_words = ceil_div(QUAD * format.scale_bits, 32) + ceil_div(QUAD * format.zero_point_bits, 32)
        self._format = format
        self._codec = weight_codec(format)
        self._platform = kernel.platform
        self._code = kernel.code
        self._pairs = kernel.input(matrix.type, I32 * 2)  # A record is aligned to two words, and no more.
        self._words = kernel.view(self._pairs, I32)
        self._table = _shared_table(kernel, self._codec.values) if isinstance(self._codec, TableCodec) else None

    @property
    def has_half_codes(self) -> bool:
        """Whether the platform has f16, and codes and zero points are whole numbers."""
        return self._platform.has_half_arithmetic and self._format.is_integer and self._format.zero_point != "float"

    def load_run(self, panel: Value, quad: Value, run: Value, later: int = 0) -> list[Value]:
        format = self._format
        if not format.is_quantized:
            start = panel * (self.matrix.inputs * PANEL * format.bits // 32)
            return self._load_columns(start, quad, run, later, self.matrix.inputs)
        record = self._record(panel, run)
        run %= self.runs_per_group
        if self._codec.column_number:
            return self._load_columns(record, quad, run, later, format.group_size)
        if self._planes:  # The last word says where the run lies in the others.
            first_quad = (run + later) * 2
            starts = [record + plane.vector_of(first_quad) * PANEL for plane in self._planes]
            return [word for start in starts for word in self._load(start, 0, quad, bits=32)] + [first_quad.to(I32)]
        vectors = format.bits // 4
        start = record + run * (vectors * PANEL)
        words = []
        for vector in range(vectors):
            words += self._load(start, (later * vectors + vector) * PANEL, quad, bits=32)
        return words

    def load_group(self, panel: Value, quad: Value, run: Value) -> list[Value]:
        format = self._format
        if not format.is_quantized:
            return []
        record = self._record(panel, run)
        words = self._load(record, self.matrix.scale_offset, quad, format.scale_bits)
        if format.zero_point_bits:
            words += self._load(record, self.matrix.zero_point_offset, quad, format.zero_point_bits)
        return words

    def values(self, words: list[Value]) -> list[list[Value]]:
        if self._table:
            return [_look_up(self._table, word) for word in words]
        if self._codec.column_number:
            numbers = self._codec.column_number.unpack_words(words, self._platform.halves)
            return [numbers[row::QUAD] for row in range(QUAD)]
        return [self._integer_codes(self._words_of_row(words, row)) for row in range(QUAD)]

    def scales(self, group: list[Value]) -> Sequence[Value | None]:
        codec = self._codec
        if not isinstance(codec, QuantizedCodec):
            return [None] * QUAD
        words = group[: QUAD * self._format.scale_bits // 32]
        scales = codec.scale_number.unpack_words(words, self._platform.halves)
        return [codec.times_unit(scale) for scale in scales]

    def zero_points(self, group: list[Value], quad: Value) -> Sequence[Value | None]:
        if not self._format.is_integer:
            return [None] * QUAD
        if self._format.zero_point == "float":
            return self.float_zero_points(group)
        return unpack_unsigned(self._zero_point_word(group, quad), self._format.field_bits)[:QUAD]

    def float_zero_points(self, group: list[Value]) -> list[Value]:
        return FLOAT16.unpack_words(group[-2:], self._platform.halves)

    def load_multipliers(self, panel: Value, quad: Value, run: Value, later: int) -> list[Value]:
        """Load the words with the quad's multipliers, for the sub-block of a run."""
        traits = self._format.traits
        sub_block = (run % self.runs_per_group + later) // (traits.sub_block // RUN)
        start = self._record(panel, run) + sub_block * self.matrix.multipliers_words
        return self._load(start, self.matrix.multipliers_offset, quad, traits.multiplier_bits)

    def half_codes(self, group: list[Value], words: list[Value], quad: Value) -> list[list[Value]]:
        # A mask puts a code into the mantissa of 1024 or 64, where a unit in the last place is 1 or a sixteenth.
        # Subtracting the same number plus the zero point is exact.
        bits = self._format.field_bits
        largest_code = 2**bits - 1
        mask = largest_code * BOTH_HALVES
        points = self._zero_point_word(group, quad)
        rows = []
        for row in range(QUAD):
            point = ((points >> (row * bits)) & largest_code) * BOTH_HALVES
            byte_pairs = []  # The mask sees a word's even bytes, and after a shift its odd ones.
            for word in self._words_of_row(words, row):
                byte_pairs += [word, word >> 8]
            pairs = []
            for byte_pair in byte_pairs:
                low_codes = as_halves((byte_pair & mask) | PAIR_OF_1024)
                pairs.append(low_codes - as_halves(point | PAIR_OF_1024))
            if bits == 4:
                for byte_pair in byte_pairs:
                    high_codes = as_halves((byte_pair & (mask << 4)) | PAIR_OF_64)
                    pairs.append(high_codes - as_halves((point << 4) | PAIR_OF_64))
            rows.append(pairs)
        return rows

    def _words_of_row(self, words: list[Value], row: int) -> list[Value]:
        """Return one row's run of integers, as nibbles in a word or as bytes in two."""
        if not self._planes:
            return words[row::QUAD]
        *plane_words, first_quad = words
        return run_from(self._planes, plane_words[row::QUAD], first_quad)

    def _integer_codes(self, words: list[Value]) -> list[Value]:
        """Return the 8 codes in one row's words, in the order of their inputs."""
        bits = self._format.field_bits
        codes = [code for word in words for code in unpack_unsigned(word, bits)]
        return [codes[nibble] for nibble in _NIBBLE_OF_INPUT] if bits == 4 else codes

    def _zero_point_word(self, group: list[Value], quad: Value) -> Value:
        """Return a word with the quad's whole zero points, from the lowest bits on."""
        has_nibbles = self._format.field_bits == 4
        if self._format.zero_point == "none":
            points = self._format.implied_zero_point * (0x1111 if has_nibbles else 0x01010101)
            return self._code.constant(ctypes.c_int32(points).value, I32)
        if has_nibbles:
            return group[-1] >> (quad % 2 * 16).to(I32)
        return group[-1]

    def _record(self, panel: Value, run: Value) -> Value:
        """Return the first word of the record that holds a run."""
        return (panel * self.matrix.groups + run // self.runs_per_group) * self.matrix.record_words

    def _load_columns(self, start: Value, quad: Value, run: Value, later: int, inputs: int) -> list[Value]:
        """Load the quad's run from an array `[inputs, 16]` that starts at word `start`."""
        bits = self._format.bits
        stride = PANEL * bits // 32
        words = []
        for input in range(RUN):
            offset = later * RUN + input
            if input < _inputs_in_last_run(inputs):
                words += self._load(start + run * (RUN * stride), offset * stride, quad, bits)
            else:
                clamped = (run * RUN + offset).min(inputs - 1)
                words += self._load(start + clamped * stride, 0, quad, bits)
        return words

    def _load(self, start: Value, offset: int, quad: Value, bits: int) -> list[Value]:
        """Load the words with the quad's part of an array of 16 items that starts at word `start + offset`."""
        if QUAD * bits <= 32:
            return [self._words[start + quad * (QUAD * bits) // 32 + offset]]
        pairs = QUAD * bits // 64
        first = start // 2 + quad * pairs
        words = []
        for pair in range(pairs):
            words += self._pairs[first + (offset // 2 + pair)].scalars()
        return words


class _SubBlockWeights(Weights):
    """Reads a format with sub-blocks. A run's words bring its own scales and minimums, and its values are finished."""

    def __init__(self, kernel: GpuKernel, matrix: PackedMatrix) -> None:
        super().__init__(matrix)
        self._groups = _TunedWeights(kernel, matrix)
        self._item_bits = matrix.format.traits.multiplier_bits
        self.runs_per_group = self._groups.runs_per_group
        self.run_words = self._groups.run_words + self._groups.group_words + QUAD * self._item_bits // 32

    def load_run(self, panel: Value, quad: Value, run: Value, later: int = 0) -> list[Value]:
        groups = self._groups
        words = groups.load_run(panel, quad, run, later) + groups.load_group(panel, quad, run)
        return words + groups.load_multipliers(panel, quad, run, later)

    def values(self, words: list[Value]) -> list[list[Value]]:
        format = self.matrix.format
        remaining = iter(words)
        values = self._groups.values(list(islice(remaining, self._groups.run_words)))
        group = list(islice(remaining, self._groups.group_words))
        items = [word >> shift for word in remaining for shift in range(0, 32, self._item_bits)]
        minimums = self._groups.float_zero_points(group) if format.zero_point == "float" else [None] * QUAD
        centre = float(quantized_codec(format).sub_block_centre)
        rows = []
        for row, item, scale, minimum in zip(values, items, self._groups.scales(group), minimums, strict=True):
            assert scale
            own_scale, own_minimum = sub_block_factors(format, item, scale, minimum)
            offset = -own_minimum if own_minimum else own_scale * -centre
            rows.append([value.fma(own_scale, offset) for value in row])
        return rows


def _shared_table(kernel: GpuKernel, values: Sequence[float]) -> FlatArray:
    """Write a codec's table into shared memory."""
    table = kernel.shared(len(values))
    with kernel.each(1):
        for code, value in enumerate(values):
            table[code] = kernel.code.constant(value, F32)
    kernel.barrier()
    return table


def _look_up(table: FlatArray, word: Value) -> list[Value]:
    """Return the table's entries for a word's 8 nibbles, in the order of their inputs."""
    return [table[(word >> (4 * nibble)) & 15] for nibble in _NIBBLE_OF_INPUT]
