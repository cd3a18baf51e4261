"""One codec for each weight format.

A weight codec packs a matrix, decodes it in NumPy, and emits the load of one weight. That load is all that the
reference bodies and the portable GPU kernels need, so a new codec runs on every target. The tuned kernels have faster
decodes, which they choose by the codec's class and properties. `layout.py` has the geometry that all the codecs share.

A KV format is a number type, so its codec is in `numbers.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from qcompile.compiler.mlir.builder import BF16, F32, I8, I16, I32, Index, Type, Value
from qcompile.compiler.weights.layout import PANEL, PackedMatrix, QuantizedWeight, from_panels, to_panels
from qcompile.compiler.weights.numbers import (
    CACHE_CODECS,
    E4M3,
    FLOAT16,
    FLOAT_CODECS,
    SCALE_CODECS,
    CacheCodec,
    Floats,
    NumberCodec,
    Stored,
)
from qcompile.compiler.weights.planes import pack_planes, planes_of, quad_from, unpack_planes
from qcompile.compiler.weights.sub_blocks import split_multipliers, sub_block_factors
from qcompile.runtime.artifact.formats import PRECISIONS, Precision, WeightFormat
from qcompile.runtime.artifact.paging import CacheShape

Codes = NDArray[np.uint8]
Words = NDArray[np.int32]

LOW_NIBBLES = 0x0F0F0F0F


class PackedTensor(Protocol):
    """A packed matrix in generated code, with the type that `PackedMatrix.type` gives."""

    def at(self, *indices: Index) -> Value:
        """Emit the load of one element."""


class WeightCodec(ABC):
    """Packs and decodes the matrices of one format."""

    def __init__(self, format: WeightFormat) -> None:
        self.format = format

    @property
    def has_tuned_kernels(self) -> bool:
        """Whether the tuned kernels' own decodes can read it. A subclass that changes the layout must return False.

        If not, a CPU uses the reference body, and a GPU's kernels call `load` for each weight.
        """
        return False

    @property
    def column_number(self) -> NumberCodec | None:
        """The number type, if each weight is a float of some width and they lie as `[inputs, 16]`."""
        return None

    @property
    def fits_f16(self) -> bool:
        """Whether a kernel may multiply it in f16, where fp32 would lose its digits and bf16 its range."""
        return self.column_number is None or self.column_number.element not in (F32, BF16)

    @abstractmethod
    def to_numpy(self, packed: Stored, matrix: PackedMatrix) -> Floats:
        """Return the `[outputs, inputs]` weights that a packed matrix's bytes stand for."""

    @abstractmethod
    def load(self, matrix: PackedMatrix, weights: PackedTensor, row: Value, column: Value) -> Value:
        """Emit the load of one weight from a packed matrix, as an f32."""


class FloatCodec(WeightCodec):
    """Weights that are not quantized: `[panels, inputs, 16]` in their own type."""

    @property
    def has_tuned_kernels(self) -> bool:
        return True

    @property
    def column_number(self) -> NumberCodec:
        return FLOAT_CODECS[self.format.precision]

    def pack(self, rows: Floats) -> Stored:
        """Pack `[rows, inputs]`. A weight that is too large for the type becomes an infinity."""
        return to_panels(self.column_number.from_numpy(rows))

    def to_numpy(self, packed: Stored, matrix: PackedMatrix) -> Floats:
        panels = self.column_number.to_numpy(packed).reshape(matrix.panels, matrix.inputs, PANEL)
        return from_panels(panels, matrix.outputs)

    def load(self, matrix: PackedMatrix, weights: PackedTensor, row: Value, column: Value) -> Value:
        return self.column_number.decode(weights.at(row // PANEL, column, row % PANEL))


@dataclass(frozen=True)
class RowRecord:
    """Emits loads of one row's items in one record of a packed matrix."""

    weights: PackedTensor
    row: Value
    group: Value

    def word(self, vector: Value) -> Value:
        """Load the row's word of the nth vector of codes."""
        return self.weights.at(self.row // PANEL, self.group, vector * PANEL + self.row % PANEL)

    def item(self, offset: Index, bits: int) -> Value:
        """Load the row's item, as an i32, from an array of 16 that starts at word `offset` of the record."""
        bit = self.row % PANEL * bits
        word = self.weights.at(self.row // PANEL, self.group, bit // 32 + offset)
        if bits == 32:
            return word
        return (word >> (bit % 32).to(I32)) & ((1 << bits) - 1)


class QuantizedCodec(WeightCodec):
    """A code for each weight and a scale for each group: `weight = scale * (values[code] - zero_point)`.

    A subclass says what a code stands for, in `values` and `decode_code`. One whose codes lie otherwise also overrides
    `pack_codes`, `unpack_codes` and `load_code`.

    A record holds, in little-endian 32-bit words:

    codes
        `group_size * bits / 32` vectors of 16 words, where word r belongs to row r. `planes.py` has their bits. At 8
        bits, the bytes of vector v's words are inputs 4v..4v+3. At 4 bits their low nibbles are inputs 8v..8v+3, and
        their high nibbles 8v+4..8v+7.
    scales
        16 of the format's scale type.
    zero points
        16 f16 if they are floats, or 16 nibbles or bytes (first row in the lowest bits) if integers; none if symmetric.
    multipliers
        16 items for each sub-block, if the format has those. `sub_blocks.py` says what they mean.
    """

    values: Sequence[float]
    """What each code stands for."""
    unit = 1.0
    """`decode_code` gives a code's value divided by this."""

    @property
    def scale_number(self) -> NumberCodec:
        return SCALE_CODECS[self.format.scale_type]

    @property
    def largest(self) -> float:
        """The value that a group's largest magnitude is rounded to, if no zero point is stored."""
        return max(abs(value) for value in self.values)

    def pack(self, weight: QuantizedWeight) -> Words:
        """Pack rows into `[panels, groups, record_words]`."""
        codes = self.pack_codes(weight.codes)
        fields = [codes.reshape(*codes.shape[:2], -1), to_panels(self.scale_number.from_numpy(weight.scale))]
        if self.format.zero_point == "float":
            fields.append(to_panels(FLOAT16.from_numpy(weight.zero_point)))
        elif self.format.zero_point == "int":
            points = to_panels(weight.zero_point.astype(np.uint8))
            fields.append(_pack_fields(points, self.format.field_bits))
        if weight.multipliers is not None:
            fields.append(to_panels(weight.multipliers).reshape(*codes.shape[:2], -1))
        return np.concatenate([field.view(np.int32) for field in fields], axis=-1)

    def unpack(self, packed: Stored, matrix: PackedMatrix) -> QuantizedWeight:
        """Undo `pack`."""
        format = self.format
        records = packed.view(np.int32).reshape(matrix.panels, matrix.groups, matrix.record_words)
        offsets = [matrix.scale_offset, matrix.zero_point_offset, matrix.multipliers_offset]
        code_words, scale_words, point_words, multiplier_words = np.split(records, offsets, -1)
        scales = self.scale_number.to_numpy(scale_words)
        if format.zero_point == "none":
            points = np.full_like(scales, format.implied_zero_point)
        elif format.zero_point == "float":
            points = FLOAT16.to_numpy(point_words)
        else:
            points = _unpack_fields(point_words.view(np.uint8), format.field_bits).astype(np.float32)
        multipliers = None
        if format.sub_blocks:
            items = multiplier_words.view(f"u{format.traits.multiplier_bits // 8}")
            multipliers = from_panels(items.reshape(*items.shape[:2], -1, PANEL), matrix.outputs)
        return QuantizedWeight(
            codes=self.unpack_codes(code_words, matrix.outputs),
            scale=from_panels(scales, matrix.outputs),
            zero_point=from_panels(points, matrix.outputs),
            multipliers=multipliers,
        )

    def pack_codes(self, codes: Codes) -> Stored:
        """Arrange `[rows, groups, group_size]` codes as `[panels, groups, ...]`."""
        return to_panels(pack_planes(codes, self.format.bits))

    def unpack_codes(self, words: Words, rows: int) -> Codes:
        """Undo `pack_codes`, given the words of each record's codes."""
        return unpack_planes(from_panels(words.reshape(*words.shape[:2], -1, PANEL), rows), self.format.bits)

    def to_numpy(self, packed: Stored, matrix: PackedMatrix) -> Floats:
        weight = self.unpack(packed, matrix)
        values = np.array(self.values, np.float32)[weight.codes]
        scale = weight.scale[..., None]
        zero_point = weight.zero_point[..., None]
        groups: Floats
        if weight.multipliers is None:
            groups = (values - zero_point) * scale
        else:
            of_scale, of_minimum = split_multipliers(self.format, weight.multipliers)
            centred = values.reshape(*of_scale.shape, -1) - self.sub_block_centre
            groups = centred * (scale * of_scale)[..., None] - (zero_point * of_minimum)[..., None]
        return groups.reshape(matrix.outputs, -1)[:, : matrix.inputs]

    @property
    def sub_block_centre(self) -> int:
        """What a format with sub-blocks subtracts from each value, which is nothing if it has minimums."""
        return self.format.implied_zero_point if self.format.zero_point == "none" else 0

    def load(self, matrix: PackedMatrix, weights: PackedTensor, row: Value, column: Value) -> Value:
        format = self.format
        record = RowRecord(weights, row, group=column // format.group_size)
        input_in_group = column % format.group_size
        scale_bits = record.item(matrix.scale_offset, format.scale_bits)
        scale = self.scale_number.decode_bits(scale_bits.to(Type(f"i{format.scale_bits}")))
        value = self.decode_code(self.load_code(record, input_in_group))
        zero_point = self._load_zero_point(matrix, record)
        if format.sub_blocks:
            offset = input_in_group // format.traits.sub_block * matrix.multipliers_words + matrix.multipliers_offset
            item = record.item(offset, format.traits.multiplier_bits)
            scale, minimum = sub_block_factors(format, item, scale, zero_point)
            return value * scale - minimum if minimum else (value - self.sub_block_centre) * scale
        if format.is_integer:
            value -= zero_point or format.implied_zero_point
        return value * self.times_unit(scale)

    def load_code(self, record: RowRecord, input: Value) -> Value:
        """Emit the load of the code of a group's nth input, as an i32."""
        bits = self.format.bits
        if bits in (4, 8):
            shift = input % 4 * 8
            if bits == 4:
                shift += input // 4 % 2 * 4
            return (record.word(input // (32 // bits)) >> shift.to(I32)) & ((1 << bits) - 1)
        planes = planes_of(bits)
        words = [record.word(plane.vector_of(input // 4)) for plane in planes]
        return (quad_from(planes, words, input // 4) >> (input % 4 * 8).to(I32)) & 0xFF

    @abstractmethod
    def decode_code(self, code: Value) -> Value:
        """Emit the conversion of a code, an i32, to the f32 that it stands for, in `unit`s."""

    def times_unit(self, scale: Value) -> Value:
        """Emit the factor that turns decoded codes into weights, from their group's stored scale."""
        return scale if self.unit == 1 else scale * self.unit

    def _load_zero_point(self, matrix: PackedMatrix, record: RowRecord) -> Value | None:
        if self.format.zero_point == "none":
            return None
        point = record.item(matrix.zero_point_offset, self.format.zero_point_bits)
        if self.format.zero_point == "float":
            return FLOAT16.decode_bits(point.to(I16))
        return point.to(F32)


class IntegerCodec(QuantizedCodec):
    """A code stands for itself, as an unsigned integer."""

    def __init__(self, format: WeightFormat) -> None:
        super().__init__(format)
        self.values = range(1 << format.bits)

    @property
    def has_tuned_kernels(self) -> bool:
        return True

    @property
    def largest(self) -> float:
        return self.format.implied_zero_point - 1

    def decode_code(self, code: Value) -> Value:
        return code.to(F32)


class TableCodec(QuantizedCodec):
    """A code is an index into `values`, which a subclass gives."""

    @property
    def has_tuned_kernels(self) -> bool:
        return self.format.bits == 4

    @property
    def byte_steps(self) -> float:
        """The CPU multiplies signed bytes, so it rounds each of `values` to a multiple of one over this."""
        return 127 / self.largest

    def decode_code(self, code: Value) -> Value:
        index = code.to(F32)
        value = index.like(self.values[0])
        for position, entry in enumerate(self.values[1:], 1):
            value = index.equals(position).select(index.like(entry), value)
        return value


class Nf4Codec(TableCodec):
    """The quantiles of a normal distribution (Dettmers et al., "QLoRA", 2023).

    As multiples of 1/127, on the CPU, they have 0.5% more squared error.
    """

    values = (
        *(-1.0, -0.6961928010, -0.5250730515, -0.3949174881, -0.2844413817, -0.1847734302, -0.0910500363, 0.0),
        *(0.0795802996, 0.1609302014, 0.2461123019, 0.3379152417, 0.4407098293, 0.5626170039, 0.7229568362, 1.0),
    )


class Mxfp4Codec(TableCodec):
    """A code is an e2m1, as in the Open Compute Project's MXFP4. Its scales are powers of two."""

    values = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)

    @property
    def byte_steps(self) -> float:
        return 2.0


class Iq4Codec(TableCodec):
    """The table of GGUF's IQ4_NL and IQ4_XS."""

    values = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class Fp8Codec(QuantizedCodec):
    """A code is an e4m3. Codes are multiplied as floats, so they lie as floats do: `[group_size, 16]` bytes."""

    values = E4M3.to_numpy(np.arange(256, dtype=np.uint8)).tolist()
    unit = E4M3.unit

    @property
    def has_tuned_kernels(self) -> bool:
        return True

    @property
    def column_number(self) -> NumberCodec:
        return E4M3

    @property
    def largest(self) -> float:
        return E4M3.largest

    def pack_codes(self, codes: Codes) -> Stored:
        return to_panels(codes)

    def unpack_codes(self, words: Words, rows: int) -> Codes:
        return from_panels(words.view(np.uint8).reshape(*words.shape[:2], -1, PANEL), rows)

    def load_code(self, record: RowRecord, input: Value) -> Value:
        return record.item(input * (PANEL // 4), bits=8)

    def decode_code(self, code: Value) -> Value:
        return E4M3.decode(code.to(I8))


QUANTIZED_CODECS: dict[Precision, type[QuantizedCodec]] = {
    **{name: IntegerCodec for name, traits in PRECISIONS.items() if traits.kind == "integer"},
    "iq4_nl": Iq4Codec,
    "iq4_xs": Iq4Codec,
    "fp8": Fp8Codec,
    "nf4": Nf4Codec,
    "mxfp4": Mxfp4Codec,
}


def weight_codec(format: WeightFormat) -> WeightCodec:
    """Return the codec of any weight format."""
    return quantized_codec(format) if format.is_quantized else FloatCodec(format)


def quantized_codec(format: WeightFormat) -> QuantizedCodec:
    """Return the codec of a format that is known to be quantized."""
    return QUANTIZED_CODECS[format.precision](format)


def cache_codec(cache: CacheShape) -> CacheCodec:
    """Return the codec of a KV cache's keys and values."""
    return CACHE_CODECS[cache.format]


def _pack_fields(fields: Codes, bits: int) -> Codes:
    """Pack fields of 1, 2, 4 or 8 bits into bytes along the last axis, the first in the lowest bits."""
    per_byte = 8 // bits
    packed = fields[..., ::per_byte].copy()
    for index in range(1, per_byte):
        packed |= fields[..., index::per_byte] << (index * bits)
    return packed


def _unpack_fields(packed: Codes, bits: int) -> Codes:
    """Undo `_pack_fields`."""
    single_bits = np.unpackbits(packed, axis=-1, bitorder="little").reshape(*packed.shape[:-1], -1, bits)
    return np.packbits(single_bits, axis=-1, bitorder="little")[..., 0]
