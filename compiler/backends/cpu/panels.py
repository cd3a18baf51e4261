"""Reads one panel of quantized weights over one group of activations, from the packed matrix or from a stage."""

import math
from dataclasses import dataclass
from typing import Protocol

from qcompile.compiler.backends.cpu.isa import InstructionSet, Quads
from qcompile.compiler.backends.cpu.kernel import Buffer, CpuKernel
from qcompile.compiler.mlir.builder import F16, F32, I32, Index, Type, Value
from qcompile.compiler.weights.layout import NF4_VALUES, PANEL, PackedMatrix, ceil_div
from qcompile.compiler.weights.numbers import decode_scale
from qcompile.runtime.artifact.formats import WeightFormat

PREFETCH_WORDS = 512
_LOW_NIBBLES = 0x0F0F0F0F
_SIGN_BITS = 0x80808080 - 2**32
_NF4_UNIT = 127
"""NF4's values are multiplied as the nearest multiples of 1/127, which adds 0.5% to their squared error."""


def takes_integers(format: WeightFormat) -> bool:
    return format.is_integer or format.precision == "nf4"


def multiplied_bits(format: WeightFormat) -> int:
    """The width of the integers that `Panel.codes` gives."""
    return 4 if format.precision == "int4" else 8


def activation_group_size(*formats: WeightFormat) -> int:
    """How many activations share a scale for matrices that read the same ones, or 0 if they stay floats.

    Beside int8 weights their rounding is most of the error, so there the fewest do.
    """
    if not all(map(takes_integers, formats)):
        return 0
    if all(format.precision == "int8" for format in formats):
        return 32
    return math.gcd(128, *(format.group_size for format in formats))


def load_scales(matrix: PackedMatrix, weights: Buffer, panel: Value, group: Value) -> Value:
    format = matrix.format
    words = weights.load([panel, group, matrix.scale_offset], PANEL * format.scale_bits // 32)
    return decode_scale(words.bitcast(Type(f"i{format.scale_bits}")), format.scale_type)


class Panel(Protocol):
    def codes(self, step: Value) -> Quads:
        """The group's nth eight inputs, a byte each."""

    def scale(self) -> Value: ...

    def minus_zero_point(self) -> Value: ...


@dataclass(frozen=True)
class PackedPanel:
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
        """Groups of activations per group of weights."""
        return self.matrix.format.group_size // self.activation_group_size

    def _place(self, word: Index) -> list[Index]:
        return [self.panel, self.activation_group // self._parts, word]

    def _prefetch(self, word: Index) -> None:
        """Near the panel's end, from the one that takes its turn: the next in memory is already being read."""
        groups = self.matrix.groups
        ahead = self.activation_group // self._parts + min(ceil_div(PREFETCH_WORDS, self.matrix.record_words), groups)
        skipped = (ahead < groups).select(ahead.like(0), (self.stride - 1) * groups)
        self.weights.prefetch([self.panel, ahead + skipped, word])

    def _vector(self, index: Value) -> Value:
        word = self.activation_group % self._parts * (self.matrix.scale_offset // self._parts) + index * PANEL
        self._prefetch(word)
        return self.weights.load(self._place(word), PANEL)

    def codes(self, step: Value) -> Quads:
        format, signed = self.matrix.format, self.isa.dot.signed_bytes
        if format.bits == 8:
            first, second = (self._vector(step * 2 + half) for half in range(2))
            return (first ^ _SIGN_BITS, second ^ _SIGN_BITS) if signed else (first, second)
        words = self._vector(step)
        first, second = words & _LOW_NIBBLES, (words >> 4) & _LOW_NIBBLES
        if format.precision == "nf4":
            table = [round(value * _NF4_UNIT) + (0 if signed else 128) for value in NF4_VALUES]
            return self.isa.look_up(table, first), self.isa.look_up(table, second)
        return first, second

    def scale(self) -> Value:
        self._prefetch(self.matrix.scale_offset)
        scale = load_scales(self.matrix, self.weights, self.panel, self.activation_group // self._parts)
        return scale * (1 / _NF4_UNIT) if self.matrix.format.precision == "nf4" else scale

    def minus_zero_point(self) -> Value:
        code, format, bits = self.weights.code, self.matrix.format, self.matrix.zero_point_bits
        if format.zero_point == "none":
            point = code.constant(2 ** (multiplied_bits(format) - 1), F32 * PANEL)
        else:
            words = self.weights.load(self._place(self.matrix.zero_point_offset), PANEL * bits // 32)
            if format.zero_point == "float":
                point = words.bitcast(F16).to(F32)
            else:
                spread = words.shuffle([lane * bits // 32 for lane in range(PANEL)])
                shifts = code.vector([lane * bits % 32 for lane in range(PANEL)], I32)
                point = ((spread >> shifts) & (2**bits - 1)).to(F32)
        return -(point - 128.0 if multiplied_bits(format) == 8 and self.isa.dot.signed_bytes else point)


def make_stage(kernel: CpuKernel, panels: int, group_size: int) -> Buffer:
    """Room for some `StagedPanel`s."""
    return kernel.scratch(panels, group_size // 4 + 2, PANEL, element=I32)


@dataclass(frozen=True)
class StagedPanel:
    """A copy with a byte per code and f32 scales, which many rows read for the price of unpacking it once."""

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
