"""Reads one panel of quantized weights over one group of activations, from the packed matrix or from a stage."""

import math
from dataclasses import dataclass
from typing import Protocol

from qcompile.compiler.backends.cpu.isa import InstructionSet, Quads
from qcompile.compiler.backends.cpu.kernel import Buffer, CpuKernel
from qcompile.compiler.mlir.builder import F32, I32, Index, Type, Value
from qcompile.compiler.weights.codecs import LOW_NIBBLES, IntegerCodec, TableCodec, quantized_codec, weight_codec
from qcompile.compiler.weights.layout import PANEL, PackedMatrix, ceil_div
from qcompile.compiler.weights.numbers import FLOAT16, SIGNS_OF_BYTES
from qcompile.runtime.artifact.formats import WeightFormat

PREFETCH_WORDS = 512
_FEWEST_ACTIVATIONS_TO_A_SCALE = 32
_MOST_ACTIVATIONS_TO_A_SCALE = 128


def takes_integers(format: WeightFormat) -> bool:
    """Whether the kernels multiply this format as integers, with activations quantized to match."""
    return isinstance(weight_codec(format), IntegerCodec | TableCodec)


def multiplied_bits(format: WeightFormat) -> int:
    """Return the width of the integers that `Panel.codes` gives. A table's entries are bytes."""
    return format.bits if format.is_integer else 8


def activation_group_size(*formats: WeightFormat) -> int:
    """Return how many activations share a scale for matrices that read the same ones, or 0 if they stay floats.

    Beside 8-bit weights in groups their rounding is most of the error, so there the fewest do.
    """
    if not all(takes_integers(format) for format in formats):
        return 0
    if all(format.bits == 8 and format.traits.takes_group_size for format in formats):
        return _FEWEST_ACTIVATIONS_TO_A_SCALE
    return math.gcd(_MOST_ACTIVATIONS_TO_A_SCALE, *(format.group_size for format in formats))


def load_scales(matrix: PackedMatrix, weights: Buffer, panel: Value, group: Value) -> Value:
    """Load a record's 16 scales as f32, as factors for what the codec's `decode_code` gives."""
    codec = quantized_codec(matrix.format)
    bits = matrix.format.scale_bits
    words = weights.load([panel, group, matrix.scale_offset], PANEL * bits // 32)
    scales = codec.scale_number.decode_bits(words.bitcast(Type(f"i{bits}")))
    return codec.times_unit(scales)


class Panel(Protocol):
    """One panel's weights over one group of activations: `(code + minus_zero_point) * scale`."""

    def codes(self, step: Value) -> Quads:
        """Return the group's nth eight inputs, a byte each."""

    def scale(self) -> Value: ...

    def minus_zero_point(self) -> Value: ...


@dataclass(frozen=True)
class PackedPanel:
    """A `Panel` that is read straight from the packed matrix."""

    matrix: PackedMatrix
    weights: Buffer
    panel: Value
    activation_group: Value
    activation_group_size: int
    isa: InstructionSet
    stride: int
    """How many panels are read side by side."""

    @property
    def _parts(self) -> int:
        """How many groups of activations there are to a group of weights."""
        return self.matrix.format.group_size // self.activation_group_size

    @property
    def _table(self) -> TableCodec | None:
        codec = weight_codec(self.matrix.format)
        return codec if isinstance(codec, TableCodec) else None

    def _place(self, word: Index) -> list[Index]:
        return [self.panel, self.activation_group // self._parts, word]

    def _prefetch(self, word: Index) -> None:
        """Prefetch that word of a later record.

        Near the panel's end, that is in the panel which takes its turn: the next in memory is already being read.
        """
        groups = self.matrix.groups
        distance = min(ceil_div(PREFETCH_WORDS, self.matrix.record_words), groups)
        ahead = self.activation_group // self._parts + distance
        skipped = (ahead < groups).select(ahead.like(0), (self.stride - 1) * groups)
        self.weights.prefetch([self.panel, ahead + skipped, word])

    def _vector(self, index: Value) -> Value:
        words_per_part = self.matrix.scale_offset // self._parts
        word = self.activation_group % self._parts * words_per_part + index * PANEL
        self._prefetch(word)
        return self.weights.load(self._place(word), PANEL)

    def codes(self, step: Value) -> Quads:
        is_signed = self.isa.dot.signed_bytes
        if self.matrix.format.bits == 8:
            first, second = (self._vector(step * 2 + half) for half in range(2))
            if is_signed:
                return first ^ SIGNS_OF_BYTES, second ^ SIGNS_OF_BYTES
            return first, second
        words = self._vector(step)
        first = words & LOW_NIBBLES
        second = (words >> 4) & LOW_NIBBLES
        if table := self._table:
            bias = 0 if is_signed else 128
            entries = [round(value * table.byte_steps) + bias for value in table.values]
            return self.isa.look_up(entries, first), self.isa.look_up(entries, second)
        return first, second

    def scale(self) -> Value:
        self._prefetch(self.matrix.scale_offset)
        scale = load_scales(self.matrix, self.weights, self.panel, self.activation_group // self._parts)
        if table := self._table:
            return scale * (1 / table.byte_steps)
        return scale

    def minus_zero_point(self) -> Value:
        point = self._zero_point()
        if multiplied_bits(self.matrix.format) == 8 and self.isa.dot.signed_bytes:
            point -= 128.0
        return -point

    def _zero_point(self) -> Value:
        code = self.weights.code
        format = self.matrix.format
        if format.zero_point == "none":
            return code.constant(2 ** (multiplied_bits(format) - 1), F32 * PANEL)
        bits = format.zero_point_bits
        words = self.weights.load(self._place(self.matrix.zero_point_offset), PANEL * bits // 32)
        if format.zero_point == "float":
            return FLOAT16.decode_bits(words)
        spread = words.shuffle([lane * bits // 32 for lane in range(PANEL)])
        shifts = code.vector([lane * bits % 32 for lane in range(PANEL)], I32)
        return ((spread >> shifts) & ((1 << bits) - 1)).to(F32)


def make_stage(kernel: CpuKernel, panels: int, group_size: int) -> Buffer:
    """Return scratch memory for that many `StagedPanel`s."""
    return kernel.scratch(panels, group_size // 4 + 2, PANEL, element=I32)


@dataclass(frozen=True)
class StagedPanel:
    """A `Panel` unpacked to a byte per code and f32 scales, which many rows read for the price of unpacking once."""

    stage: Buffer
    slot: Index

    def fill(self, source: Panel, group_size: int) -> None:
        for field, value in enumerate([source.scale(), source.minus_zero_point()]):
            self.stage.store([self.slot, field, 0], value.bitcast(I32))
        with self.stage.code.loop(0, group_size // 8) as step:
            for half, quad in enumerate(source.codes(step)):
                self.stage.store([self.slot, step * 2 + 2 + half, 0], quad)

    def _vector(self, index: Index) -> Value:
        return self.stage.load([self.slot, index, 0], PANEL)

    def codes(self, step: Value) -> Quads:
        return self._vector(step * 2 + 2), self._vector(step * 2 + 3)

    def scale(self) -> Value:
        return self._vector(0).bitcast(F32)

    def minus_zero_point(self) -> Value:
        return self._vector(1).bitcast(F32)
