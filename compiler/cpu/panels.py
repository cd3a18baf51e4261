"""Reads one panel of quantized weights over one group of activations, from the packed matrix or from a stage."""

from dataclasses import dataclass
from typing import Protocol

from qcompile.compiler.cpu.isa import Quads
from qcompile.compiler.cpu.kernel import Buffer, Kernel
from qcompile.compiler.layout import PANEL, SCALE_WORDS, PackedMatrix
from qcompile.compiler.mlir.builder import F16, F32, I32, Index, Value
from qcompile.runtime.formats import WeightFormat

_PREFETCH_WORDS = 512
_LOW_NIBBLES = 0x0F0F0F0F
_SIGN_BITS = 0x80808080 - 2**32


def activation_group_size(format: WeightFormat) -> int:
    """Activations that share a scale. Beside 8-bit weights their rounding is most of the error, so fewer do."""
    return 32 if format.precision == "int8" else format.group_size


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
    signed_bytes: bool

    @property
    def _parts(self) -> int:
        """Groups of activations per group of weights."""
        return self.matrix.format.group_size // activation_group_size(self.matrix.format)

    def _place(self, word: Index) -> list[Index]:
        return [self.panel, self.activation_group // self._parts, word]

    def _vector(self, index: Value) -> Value:
        word = self.activation_group % self._parts * (self.matrix.scale_offset // self._parts) + index * PANEL
        self.weights.prefetch(self._place(word + _PREFETCH_WORDS))
        return self.weights.load(self._place(word), PANEL)

    def codes(self, step: Value) -> Quads:
        if self.matrix.format.bits == 4:
            words = self._vector(step)
            return words & _LOW_NIBBLES, (words >> 4) & _LOW_NIBBLES
        first, second = (self._vector(step * 2 + half) for half in range(2))
        return (first ^ _SIGN_BITS, second ^ _SIGN_BITS) if self.signed_bytes else (first, second)

    def scale(self) -> Value:
        self.weights.prefetch(self._place(self.matrix.scale_offset + _PREFETCH_WORDS))
        return self.weights.load(self._place(self.matrix.scale_offset), SCALE_WORDS).bitcast(F16).to(F32)

    def minus_zero_point(self) -> Value:
        code, format, bits = self.weights.code, self.matrix.format, self.matrix.zero_point_bits
        if format.zero_point == "none":
            point = code.constant(2 ** (format.bits - 1), F32 * PANEL)
        else:
            words = self.weights.load(self._place(self.matrix.zero_point_offset), PANEL * bits // 32)
            if format.zero_point == "float":
                point = words.bitcast(F16).to(F32)
            else:
                spread = words.shuffle([lane * bits // 32 for lane in range(PANEL)])
                shifts = code.vector([lane * bits % 32 for lane in range(PANEL)], I32)
                point = ((spread >> shifts) & (2**bits - 1)).to(F32)
        return -(point - 128.0 if format.bits == 8 and self.signed_bytes else point)


def make_stage(kernel: Kernel, panels: int, group_size: int) -> Buffer:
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
