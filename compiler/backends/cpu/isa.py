"""The instruction sets that have tuned kernels: a vector width, tile shapes and a dot product each."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from qcompile.compiler.mlir.builder import I8, I16, I32, I64, Code, Value, concatenate
from qcompile.compiler.weights.activation_groups import FLOATS, RowForm, activation_group_size
from qcompile.compiler.weights.layout import PANEL
from qcompile.runtime.artifact.formats import WeightFormat

Quads = tuple[Value, Value]
"""Eight consecutive inputs of a byte each, as two *quads*. A quad fills a 32-bit word."""

PREFETCH_WORDS = 640
"""How far ahead of its loads a kernel usually prefetches weights."""
LONG_RUN = 64
"""How many inputs `Avx2` can add in 16 bits, if their 4-bit codes are centred."""


class Centring(NamedTuple):
    """How a dot product in 16 bits comes to multiply by `code - middle_code`, which keeps its sums small.

    Each run's sums start from `-middle_code` times the sum of their activations. They may wrap on the way.
    """

    run_length: int
    """How many inputs it takes between `start` and `finish`."""
    middle_code: int


def centring_of(form: RowForm) -> Centring:
    """Return the centring whose starts lie in rows of that form: for bytes if they are bounded, else for 4 bits."""
    return Centring(run_length=16, middle_code=128) if form.is_bounded else Centring(LONG_RUN, middle_code=8)


class Dot(ABC):
    """Emits exact integer dot products for a tile: `rows` rows of activations by `panels` panels of weight codes.

    Call `start`, then `add` for every eight inputs, then `finish`. The accumulators are a flat list of registers of
    `lanes` i32 each, so that a loop can carry them. `bits` is the width of the codes, from 2 to 6, or 8.
    """

    signed_bytes = False
    """Whether 8-bit codes must be given as `code - 128`."""

    def __init__(self, code: Code, *, lanes: int, bits: int, rows: int, panels: int, group_size: int) -> None:
        self.code = code
        self.lanes = lanes
        self.bits = bits
        self.rows = rows
        self.panels = panels
        self.group_size = group_size

    @property
    def centring(self) -> Centring | None:
        """The centring that it needs, through the words that `start` takes."""
        return None

    @property
    def run_length(self) -> int:
        """How many inputs may be added before `finish`."""
        return self.group_size

    def start(self, words: Sequence[Value]) -> list[Value]:
        """Return the tile's accumulators. Every lane of a row's starts as that row's word."""
        registers = self.panels * PANEL // self.lanes
        return [word.broadcast(self.lanes) for word in words for _ in range(registers)]

    def add(self, sums: list[Value], weights: Sequence[Quads], activations: Sequence[Quads]) -> None:
        """Add the products of eight inputs to `sums`.

        `weights` has an item for each panel, whose quads are vectors of 16 words. `activations` has one for each row,
        whose quads are single words.
        """
        for half in range(2):
            weight_registers = []
            for panel in weights:
                weight_registers += [register.bitcast(I8) for register in panel[half].split(self.lanes)]
            for row, quads in enumerate(activations):
                repeated = quads[half].broadcast(self.lanes).bitcast(I8)
                for index, register in enumerate(weight_registers, start=row * len(weight_registers)):
                    sums[index] = self.multiply_add(sums[index], register, repeated)

    @abstractmethod
    def multiply_add(self, total: Value, weights: Value, activations: Value) -> Value:
        """Return `total` plus, in each 32-bit lane, the dot product of four weights and four activations."""

    def finish(self, sums: list[Value]) -> list[Value]:
        """Return the dot products: a vector of 16 i32 for each row and panel, row by row."""
        per_panel = PANEL // self.lanes
        return [concatenate(sums[first : first + per_panel]) for first in range(0, len(sums), per_panel)]


class Vnni(Dot):
    """Uses x86's `vpdpbusd`, which multiplies unsigned bytes by signed ones, at 256 or 512 bits."""

    def multiply_add(self, total: Value, weights: Value, activations: Value) -> Value:
        name = f"x86.avx512.vpdpbusd.{32 * self.lanes}"
        return self.code.intrinsic(name, total.type, total, weights, activations)


class Avx2(Dot):
    """Uses x86's `vpmaddubsw`, which adds pairs of products in 16 bits, and saturates.

    With 4-bit codes eight such results fit in 16 bits, or sixteen if the codes are centred, before they are widened.
    Sixteen of narrower codes do too. The sums may wrap on the way. With 5 or 6 bits, two results fit. With 8-bit
    codes a pair fits only if the codes are signed, so their signs move to the activations.
    """

    signed_bytes = True

    @property
    def centring(self) -> Centring | None:
        return centring_of(RowForm()) if self.bits == 4 and self.group_size >= LONG_RUN else None

    @property
    def run_length(self) -> int:
        if self.bits > 4:
            return self.group_size
        return min(self.group_size, LONG_RUN if self.centring or self.bits < 4 else LONG_RUN // 2)

    @property
    def _has_narrow_sums(self) -> bool:
        return self.bits <= 4

    def add(self, sums: list[Value], weights: Sequence[Quads], activations: Sequence[Quads]) -> None:
        if self._has_narrow_sums or self.bits == 8:
            super().add(sums, weights, activations)
            return
        registers: list[Quads] = []
        for first, second in weights:
            registers += zip(first.split(self.lanes), second.split(self.lanes), strict=True)
        for row, quads in enumerate(activations):
            first_activations, second_activations = (quad.broadcast(self.lanes).bitcast(I8) for quad in quads)
            for index, (first, second) in enumerate(registers, start=row * len(registers)):
                pairs = self._multiply_pairs(first.bitcast(I8), first_activations)
                pairs += self._multiply_pairs(second.bitcast(I8), second_activations)
                sums[index] += self._widen(pairs)

    def multiply_add(self, total: Value, weights: Value, activations: Value) -> Value:
        if self._has_narrow_sums:
            narrow_total = total.bitcast(I16) + self._multiply_pairs(weights, activations)
            return narrow_total.bitcast(I32)
        signed_activations = self.code.intrinsic("x86.avx2.psign.b", weights.type, activations, weights)
        magnitudes = weights.apply("math.absi")
        return total + self._widen(self._multiply_pairs(magnitudes, signed_activations))

    def finish(self, sums: list[Value]) -> list[Value]:
        if self._has_narrow_sums:
            sums = [self._widen(total.bitcast(I16)) for total in sums]
        return super().finish(sums)

    def _multiply_pairs(self, unsigned: Value, signed: Value) -> Value:
        """Multiply bytes, and add neighbouring products into i16."""
        return self.code.intrinsic("x86.avx2.pmadd.ub.sw", I16 * 16, unsigned, signed)

    def _widen(self, pairs: Value) -> Value:
        """Add neighbouring i16 into i32."""
        return self.code.intrinsic("x86.avx2.pmadd.wd", I32 * 8, pairs, pairs.like(1))


class BoundedAvx2(Avx2):
    """Multiplies 8-bit codes in half the instructions of `Avx2`, given activations in the bounded form.

    Their bounds keep a pair of products from saturating, and let four pairs, centred, be added in 16 bits.
    """

    signed_bytes = False

    @property
    def centring(self) -> Centring:
        return centring_of(RowForm(is_bounded=True))

    @property
    def run_length(self) -> int:
        return self.centring.run_length

    @property
    def _has_narrow_sums(self) -> bool:
        return True


class Sdot(Dot):
    """Uses Arm's `sdot`, which multiplies signed bytes by signed ones."""

    signed_bytes = True

    def multiply_add(self, total: Value, weights: Value, activations: Value) -> Value:
        return self.code.intrinsic("aarch64.neon.sdot.v4i32.v16i8", total.type, total, weights, activations)


class Smmla(Sdot):
    """Uses Arm's `smmla`, which multiplies two rows by two outputs over eight inputs. A single row uses `sdot`.

    So an accumulator is a 2 x 2 square: two outputs of the upper row, and then the same two of the lower row.
    """

    def add(self, sums: list[Value], weights: Sequence[Quads], activations: Sequence[Quads]) -> None:
        if self.rows == 1:
            super().add(sums, weights, activations)
            return
        output_pairs = []
        for first_quads, second_quads in weights:
            for output in range(0, PANEL, 2):
                both_outputs = [output, PANEL + output, output + 1, PANEL + output + 1]
                output_pairs.append(first_quads.shuffle(both_outputs, second_quads).bitcast(I8))
        for pair in range(self.rows // 2):
            words = [*activations[2 * pair], *activations[2 * pair + 1]]
            row_pair = concatenate([word.broadcast(1) for word in words]).bitcast(I8)
            for index, output_pair in enumerate(output_pairs, start=pair * len(output_pairs)):
                name = "aarch64.neon.smmla.v4i32.v16i8"
                sums[index] = self.code.intrinsic(name, I32 * 4, sums[index], row_pair, output_pair)

    def finish(self, sums: list[Value]) -> list[Value]:
        if self.rows == 1:
            return super().finish(sums)
        squares_per_row_pair = 2 * len(sums) // self.rows
        by_row = []
        for first in range(0, len(sums), squares_per_row_pair):
            for row in range(2):
                for square in range(first, first + squares_per_row_pair, 2):
                    # A row of a square is one i64, so two squares side by side give four outputs of each row.
                    left = sums[square].bitcast(I64)
                    right = sums[square + 1].bitcast(I64)
                    by_row.append(left.shuffle([row, row + 2], right).bitcast(I32))
        return super().finish(by_row)


class MatmulTile(NamedTuple):
    """The part of a matmul's result whose accumulators are in registers together."""

    rows: int
    panels: int


@dataclass(frozen=True, kw_only=True)
class InstructionSet:
    """All that the kernel generators know about a CPU. The tiles are chosen to fit its registers."""

    lanes: int
    """The number of 32-bit lanes in a register."""
    dot: type[Dot]
    matmul_tiles: dict[int, int]
    """The panels of a matmul's tile, for each number of rows that it can have: tallest first, and ending in 1."""
    odd_heights: tuple[int, ...] = ()
    """More numbers of rows, for tiles of one panel. They spare a pass over the weights, and take time to compile."""
    single_stream_heights: tuple[int, ...] = ()
    """The numbers of rows whose tiles read one panel of integers at a time, however long the panels are."""
    staged_tile: MatmulTile
    """The tile for many rows, whose weights are first unpacked into a stage."""
    attention_heights: tuple[int, ...]
    """The numbers of queries that a tile of attention can have: tallest first, and ending in 1."""
    attention_width: int
    """The number of positions, or of value channels, in the tallest tile of attention."""
    byte_shuffle: str
    """The intrinsic that looks each byte up in a table of 16."""
    least_prefetched_words: int = PREFETCH_WORDS
    """The fewest words that are prefetched ahead in each panel, however many a loop reads together."""
    has_tiles: bool = False
    """Whether many rows are multiplied by AMX, where the system permits it."""
    bounded_dot: type[Dot] | None = None
    """A faster dot product for 8-bit codes, which needs activations in the bounded form."""
    pairs_inputs: bool = False
    """Whether staged codes of up to 4 bits are multiplied as in `winograd.py`."""

    def input_form(self, *formats: WeightFormat) -> RowForm:
        """Return the form in which matrices of these formats can share their rows."""
        group_size = activation_group_size(*formats)
        if not group_size:
            return FLOATS
        return RowForm(
            group_size,
            is_bounded=self.bounded_dot is not None and all(format.bits == 8 for format in formats),
            is_paired=any(self.can_pair(format) for format in formats),
        )

    def can_pair(self, format: WeightFormat) -> bool:
        """Whether many rows of this format are multiplied as in `winograd.py`. Its rows are then in the paired form."""
        return self.pairs_inputs and format.is_integer and format.bits <= 4

    def dot_for(self, form: RowForm) -> type[Dot]:
        """Return the dot product for rows in that form."""
        return self.bounded_dot if form.is_bounded and self.bounded_dot else self.dot

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        """Replace each byte in a vector of words by that entry of a table of 16."""
        code = indices.code
        entries = code.vector(list(table) * (self.lanes // 4), I8)  # Each 128 bits of a register have their own copy.
        found = []
        for register in indices.split(self.lanes):
            found.append(code.intrinsic(self.byte_shuffle, entries.type, entries, register.bitcast(I8)))
        return concatenate([register.bitcast(I32) for register in found])


def _x86_256_bits(dot: type[Dot]) -> InstructionSet:
    """Return an instruction set with 16 registers of 256 bits."""
    return InstructionSet(
        lanes=8,
        dot=dot,
        matmul_tiles={4: 1, 2: 2, 1: 4},
        odd_heights=(5, 3),
        staged_tile=MatmulTile(rows=6, panels=1),
        attention_heights=(6, 3, 2, 1),
        attention_width=16,
        byte_shuffle="x86.avx2.pshuf.b",
        least_prefetched_words=0,
    )


def _neon(dot: type[Dot]) -> InstructionSet:
    """Return an instruction set with 32 registers of 128 bits."""
    return InstructionSet(
        lanes=4,
        dot=dot,
        matmul_tiles={4: 1, 2: 2, 1: 2},
        staged_tile=MatmulTile(rows=4, panels=1),
        attention_heights=(6, 3, 2, 1),
        attention_width=16,
        byte_shuffle="aarch64.neon.tbl1.v16i8",
    )


_AVX512_VNNI = InstructionSet(
    lanes=16,
    dot=Vnni,
    matmul_tiles={8: 2, 4: 4, 2: 4, 1: 4},
    staged_tile=MatmulTile(rows=4, panels=4),
    attention_heights=(6, 4, 3, 2, 1),
    attention_width=64,
    byte_shuffle="x86.avx512.pshuf.b.512",
)

INSTRUCTION_SETS = {
    "avx512-vnni": _AVX512_VNNI,
    "avx512-zen": replace(_AVX512_VNNI, pairs_inputs=True, single_stream_heights=(4, 2, 1)),
    "amx": replace(_AVX512_VNNI, has_tiles=True),
    "avx-vnni": _x86_256_bits(Vnni),
    "avx2": replace(_x86_256_bits(Avx2), bounded_dot=BoundedAvx2),
    "arm-i8mm": _neon(Smmla),
    "arm-dotprod": _neon(Sdot),
}
"""The instruction set of each level in `targets.py` that has tuned kernels."""
