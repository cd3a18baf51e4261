"""Reads one panel of quantized weights over one group of activations, for the integer matmul.

The weights come straight from the packed matrix, or from a *stage*: scratch memory that they were unpacked into.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from qcompile.compiler.backends.cpu.isa import InstructionSet, Quads
from qcompile.compiler.backends.cpu.kernel import Buffer, CpuKernel
from qcompile.compiler.backends.cpu.winograd import add_weight_surplus
from qcompile.compiler.mlir.builder import F32, I32, Index, Type, Value
from qcompile.compiler.weights.codecs import LOW_NIBBLES, TableCodec, quantized_codec, weight_codec
from qcompile.compiler.weights.layout import PANEL, PackedMatrix, ceil_div
from qcompile.compiler.weights.numbers import FLOAT16, SIGNS_OF_BYTES
from qcompile.compiler.weights.planes import planes_of, quad_from
from qcompile.compiler.weights.sub_blocks import sub_block_factors
from qcompile.runtime.artifact.formats import WeightFormat

_SHARED_PREFETCH_WORDS = 1024
"""How far ahead a loop prefetches weights, divided among the panels that it reads together."""
INPUTS_PER_STEP = 8
"""How many inputs `Panel.codes` gives at a time."""
_INSTEAD_OF_ZERO = 2.0**-60


def multiplied_bits(format: WeightFormat) -> int:
    """Return the width of the integers that `Panel.codes` gives. A table's entries are bytes."""
    return format.bits if format.is_integer else 8


def load_scales(matrix: PackedMatrix, weights: Buffer, panel: Value, group: Value) -> Value:
    """Load a record's 16 scales as f32, as factors for what the codec's `decode_code` gives."""
    codec = quantized_codec(matrix.format)
    bits = matrix.format.scale_bits
    words = weights.load([panel, group, matrix.scale_offset], PANEL * bits // 32)
    scales = codec.scale_number.decode_bits(words.bitcast(Type(f"i{bits}")))
    return codec.times_unit(scales)


class Factors(NamedTuple):
    """A panel's scales and negated zero points, as f32."""

    scale: Value
    minus_zero_point: Value


class Panel(Protocol):
    """One panel's weights over one group of activations: `(code + minus_zero_point) * scale`.

    Each method emits loads, and returns vectors with a lane for each of the panel's 16 outputs.
    """

    def codes(self, step: Value) -> Quads:
        """Return the group's nth eight inputs, a byte each."""

    def factors(self) -> Factors:
        """Return the scales and the zero points."""


@dataclass(frozen=True, kw_only=True)
class PackedPanel:
    """A `Panel` that is read straight from the packed matrix."""

    matrix: PackedMatrix
    weights: Buffer
    panel: Value
    activation_group: Value
    activation_group_size: int
    isa: InstructionSet
    signed_bytes: bool
    """Whether 8-bit codes are given as `code - 128`."""
    panels_side_by_side: int
    """How many panels the loop reads together, and so how far on the panel is that takes this one's place."""

    @property
    def _parts(self) -> int:
        """How many groups of activations there are to a group of weights."""
        return self.matrix.format.group_size // self.activation_group_size

    @property
    def _table_codec(self) -> TableCodec | None:
        codec = weight_codec(self.matrix.format)
        return codec if isinstance(codec, TableCodec) else None

    def codes(self, step: Value) -> Quads:
        if self.matrix.format.bits == 8:
            first, second = (self._load_code_vector(step * 2 + half) for half in range(2))
            if self.signed_bytes:
                return first ^ SIGNS_OF_BYTES, second ^ SIGNS_OF_BYTES
            return first, second
        if self.matrix.format.bits != 4:
            return self._codes_from_planes(step)
        words = self._load_code_vector(step)
        first = words & LOW_NIBBLES
        second = (words >> 4) & LOW_NIBBLES
        codec = self._table_codec
        if not codec:
            return first, second
        bias = 0 if self.signed_bytes else 128
        entries = [round(value * codec.byte_steps) + bias for value in codec.values]
        return self.isa.look_up(entries, first), self.isa.look_up(entries, second)

    def factors(self) -> Factors:
        format = self.matrix.format
        self._prefetch(self.matrix.scale_offset)
        scale = load_scales(self.matrix, self.weights, self.panel, self._weight_group())
        point = self._zero_point()
        if format.sub_blocks:
            scale, point = self._of_sub_block(scale, point)
        if codec := self._table_codec:
            scale *= 1 / codec.byte_steps
        if multiplied_bits(format) == 8 and self.signed_bytes:
            point -= 128.0  # `codes` has subtracted the same.
        return Factors(scale, minus_zero_point=-point)

    def _of_sub_block(self, scale: Value, point: Value) -> tuple[Value, Value]:
        """Return a sub-block's scales and zero points, from its group's scales and its minimums or zero points."""
        matrix = self.matrix
        format = matrix.format
        sub_block = self._first_input() // format.traits.sub_block
        first_word = sub_block * matrix.multipliers_words + matrix.multipliers_offset
        self._prefetch(first_word)
        words = self._load_words(first_word, matrix.multipliers_words)
        items = words.bitcast(Type(f"i{format.traits.multiplier_bits}")).to(I32)
        scale, minimum = sub_block_factors(format, items, scale, point if format.zero_point == "float" else None)
        if minimum is None:
            return scale, point
        scale = scale.equals(0.0).select(scale.like(_INSTEAD_OF_ZERO), scale)  # Its minimum must still count.
        return scale, minimum / scale

    def _codes_from_planes(self, step: Value) -> Quads:
        planes = planes_of(self.matrix.format.bits)
        quad = self._first_input() // 4 + step * 2
        words = []
        for plane in planes:
            first_word = plane.vector_of(quad) * PANEL
            self._prefetch(first_word)
            words.append(self._load_words(first_word, PANEL))
        return quad_from(planes, words, quad), quad_from(planes, words, quad + 1)

    def _first_input(self) -> Value:
        """Return where this group of activations starts in its group of weights."""
        return self.activation_group % self._parts * self.activation_group_size

    def _weight_group(self) -> Value:
        return self.activation_group // self._parts

    def _load_words(self, first_word: Index, count: int) -> Value:
        """Load words of this group's record."""
        return self.weights.load([self.panel, self._weight_group(), first_word], count)

    def _load_code_vector(self, index: Value) -> Value:
        """Load the nth vector of 16 words, of those that hold the codes for this group of activations."""
        words_per_part = self.matrix.scale_offset // self._parts
        first_word = self.activation_group % self._parts * words_per_part + index * PANEL
        self._prefetch(first_word)
        return self._load_words(first_word, PANEL)

    def _prefetch(self, word: Index) -> None:
        """Prefetch that word of a later record.

        Near the panel's end, that is in the panel which takes its place: the next in memory is already being read.
        """
        groups = self.matrix.groups
        words = max(_SHARED_PREFETCH_WORDS // self.panels_side_by_side, self.isa.least_prefetched_words)
        distance = min(ceil_div(words, self.matrix.record_words), groups)
        ahead = self._weight_group() + distance
        skipped = (ahead < groups).select(ahead.like(0), (self.panels_side_by_side - 1) * groups)
        ahead += skipped
        if self.matrix.experts:  # The next expert in memory is seldom the next to be read.
            ends_expert = self.panel % self.matrix.panels + self.panels_side_by_side > self.matrix.panels - 1
            ahead = ends_expert.select(ahead.min(groups - 1), ahead)
        self.weights.prefetch([self.panel, ahead, word], from_memory=True)

    def _zero_point(self) -> Value:
        code = self.weights.code
        format = self.matrix.format
        if format.zero_point == "none":
            return code.constant(2 ** (multiplied_bits(format) - 1), F32 * PANEL)
        bits = format.zero_point_bits
        words = self._load_words(self.matrix.zero_point_offset, PANEL * bits // 32)
        if format.zero_point == "float":
            return FLOAT16.decode_bits(words)
        # Each lane takes the word that holds its zero point, and shifts that to the lowest bits.
        spread = words.shuffle([lane * bits // 32 for lane in range(PANEL)])
        shifts = code.vector([lane * bits % 32 for lane in range(PANEL)], I32)
        return ((spread >> shifts) & ((1 << bits) - 1)).to(F32)


# The vectors of one panel in a stage.
_STAGED_SCALE = 0
_STAGED_ZERO_POINT = 1
_STAGED_SURPLUS = 2
_FIRST_STAGED_QUAD = 3


def make_stage(kernel: CpuKernel, panels: int, group_size: int) -> Buffer:
    """Return scratch memory for that many `StagedPanel`s."""
    vectors = _FIRST_STAGED_QUAD + group_size // 4
    return kernel.scratch(panels, vectors, PANEL, element=I32)


@dataclass(frozen=True)
class StagedPanel:
    """A `Panel` unpacked to a byte per code and f32 scales, which many rows read for the price of unpacking once."""

    stage: Buffer
    index: Index
    """The index of this panel in the stage."""

    def fill(self, source: Panel, group_size: int, *, with_surplus: bool) -> None:
        """Unpack `source` into the stage, and sum its surplus if `winograd.py` is to multiply it."""
        scale, minus_zero_point = source.factors()
        self.stage.store([self.index, _STAGED_SCALE, 0], scale.bitcast(I32))
        self.stage.store([self.index, _STAGED_ZERO_POINT, 0], minus_zero_point.bitcast(I32))
        code = self.stage.code
        surplus = [code.constant(0, I32 * PANEL)] if with_surplus else []
        with code.loop(0, group_size // INPUTS_PER_STEP, carry=surplus) as step:
            quads = source.codes(step)
            for half, quad in enumerate(quads):
                self.stage.store([self.index, step * 2 + _FIRST_STAGED_QUAD + half, 0], quad)
            if with_surplus:
                surplus[0] = add_weight_surplus(surplus[0], quads)
        if with_surplus:
            self.stage.store([self.index, _STAGED_SURPLUS, 0], surplus[0])

    def surplus(self) -> Value:
        """Return the weights' surplus in Winograd's inner product."""
        return self._load(_STAGED_SURPLUS)

    def place_of_quad(self, quad: int) -> list[Index]:
        """Return where in the stage the nth four inputs start. The next four follow them."""
        return [self.index, _FIRST_STAGED_QUAD + quad, 0]

    def codes(self, step: Value) -> Quads:
        first = self._load(step * 2 + _FIRST_STAGED_QUAD)
        second = self._load(step * 2 + (_FIRST_STAGED_QUAD + 1))
        return first, second

    def factors(self) -> Factors:
        return Factors(self._load(_STAGED_SCALE).bitcast(F32), self._load(_STAGED_ZERO_POINT).bitcast(F32))

    def _load(self, vector: Index) -> Value:
        return self.stage.load([self.index, vector, 0], PANEL)
