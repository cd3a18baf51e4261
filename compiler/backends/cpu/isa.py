"""The instruction sets that have tuned kernels: a vector width, tile shapes and a dot product each."""

from collections.abc import Sequence
from dataclasses import dataclass

from qcompile.compiler.mlir.builder import I8, I16, I32, I64, Code, Value, concatenate
from qcompile.compiler.weights.layout import PANEL

Quads = tuple[Value, Value]
"""Eight consecutive inputs, as two runs of four bytes."""


class Dot:
    """Exact integer dot products of a tile of activation rows with panels of weight codes.

    The running sums are a flat list, so that a loop can carry them.
    """

    signed_bytes = False
    """Whether 8-bit codes must be given as `code - 128`."""
    longest_run: int | None = None
    """How many inputs may be added before `finish`, if there is a limit."""

    def __init__(self, code: Code, lanes: int, bits: int, rows: int, panels: int) -> None:
        self.code, self.lanes, self.bits, self.rows, self.panels = code, lanes, bits, rows, panels

    def start(self) -> list[Value]:
        count = self.rows * self.panels * PANEL // self.lanes
        return [self.code.constant(0, I32 * self.lanes)] * count

    def add(self, sums: list[Value], weights: Sequence[Quads], activations: Sequence[Quads]) -> None:
        """Add eight inputs. Weights are a vector of 16 words per panel, and activations a word per row."""
        for half in range(2):
            vectors = [part.bitcast(I8) for quads in weights for part in quads[half].split(self.lanes)]
            for row, quads in enumerate(activations):
                repeated = quads[half].broadcast(self.lanes).bitcast(I8)
                for at, vector in enumerate(vectors, row * len(vectors)):
                    sums[at] = self.multiply_add(sums[at], vector, repeated)

    def multiply_add(self, total: Value, weights: Value, activations: Value) -> Value:
        raise NotImplementedError

    def finish(self, sums: list[Value]) -> list[Value]:
        """One vector of 16 integers per row and panel, row by row."""
        step = PANEL // self.lanes
        return [concatenate(sums[at : at + step]) for at in range(0, len(sums), step)]


class Vnni(Dot):
    def multiply_add(self, total: Value, weights: Value, activations: Value) -> Value:
        name = f"x86.avx512.vpdpbusd.{32 * self.lanes}"
        return self.code.intrinsic(name, total.type, total, weights, activations)


class Avx2(Dot):
    """`vpmaddubsw` adds pairs of products in 16 bits, and saturates.

    With 4-bit codes eight such results fit in 16 bits, so they are widened once per 32 inputs. With 8-bit
    codes a pair fits only if the codes are signed, so their signs move to the activations.
    """

    signed_bytes = True
    longest_run = 32

    def multiply_add(self, total: Value, weights: Value, activations: Value) -> Value:
        if self.bits == 4:
            return (total.bitcast(I16) + self._pairs(weights, activations)).bitcast(I32)
        signed = self.code.intrinsic("x86.avx2.psign.b", weights.type, activations, weights)
        return total + self._widen(self._pairs(weights.apply("math.absi"), signed))

    def finish(self, sums: list[Value]) -> list[Value]:
        return super().finish([self._widen(total.bitcast(I16)) for total in sums] if self.bits == 4 else sums)

    def _pairs(self, unsigned: Value, signed: Value) -> Value:
        return self.code.intrinsic("x86.avx2.pmadd.ub.sw", I16 * 16, unsigned, signed)

    def _widen(self, pairs: Value) -> Value:
        return self.code.intrinsic("x86.avx2.pmadd.wd", I32 * 8, pairs, pairs.like(1))


class Sdot(Dot):
    signed_bytes = True

    def multiply_add(self, total: Value, weights: Value, activations: Value) -> Value:
        return self.code.intrinsic("aarch64.neon.sdot.v4i32.v16i8", total.type, total, weights, activations)


class Smmla(Sdot):
    """`smmla` multiplies two rows by two outputs over eight inputs. A single row uses `sdot`."""

    def add(self, sums: list[Value], weights: Sequence[Quads], activations: Sequence[Quads]) -> None:
        if self.rows == 1:
            super().add(sums, weights, activations)
            return
        output_pairs = [
            first.shuffle([at, PANEL + at, at + 1, PANEL + at + 1], second).bitcast(I8)
            for first, second in weights
            for at in range(0, PANEL, 2)
        ]
        for pair in range(self.rows // 2):
            words = [word.broadcast(1) for quads in activations[2 * pair : 2 * pair + 2] for word in quads]
            rows = concatenate(words).bitcast(I8)
            for at, outputs in enumerate(output_pairs, pair * len(output_pairs)):
                name = "aarch64.neon.smmla.v4i32.v16i8"
                sums[at] = self.code.intrinsic(name, I32 * 4, sums[at], rows, outputs)

    def finish(self, sums: list[Value]) -> list[Value]:
        if self.rows == 1:
            return super().finish(sums)
        per_pair = 2 * len(sums) // self.rows
        by_row = [
            sums[at].bitcast(I64).shuffle([row, row + 2], sums[at + 1].bitcast(I64)).bitcast(I32)
            for first in range(0, len(sums), per_pair)
            for row in range(2)
            for at in range(first, first + per_pair, 2)
        ]
        return super().finish(by_row)


@dataclass(frozen=True)
class InstructionSet:
    lanes: int
    """32-bit lanes in a register."""
    dot: type[Dot]
    matmul_tiles: dict[int, int]
    """Panels per tile for each number of rows, tallest first, chosen to fit the registers."""
    staged_tile: tuple[int, int]
    """Rows and panels per tile when there are more rows than that."""
    attention_heights: tuple[int, ...]
    """Queries per tile, tallest first."""
    attention_width: int
    """Positions or value channels per tile."""
    byte_shuffle: str
    """The intrinsic that looks each byte up in a table of 16."""

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        """Replace each byte of some words by that entry of the table."""
        entries = indices.code.vector(list(table) * (self.lanes // 4), I8)
        parts = (part.bitcast(I8) for part in indices.split(self.lanes))
        found = [indices.code.intrinsic(self.byte_shuffle, entries.type, entries, part) for part in parts]
        return concatenate([part.bitcast(I32) for part in found])


_TILES_16_REGISTERS = {4: 1, 2: 2, 1: 4}
_TILES_NEON = {4: 1, 2: 2, 1: 2}
_PSHUFB_512, _PSHUFB, _TBL = "x86.avx512.pshuf.b.512", "x86.avx2.pshuf.b", "aarch64.neon.tbl1.v16i8"

INSTRUCTION_SETS = {
    "avx512-vnni": InstructionSet(16, Vnni, {8: 2, 4: 4, 2: 4, 1: 4}, (4, 4), (6, 4, 3, 2, 1), 64, _PSHUFB_512),
    "avx-vnni": InstructionSet(8, Vnni, _TILES_16_REGISTERS, (4, 1), (6, 3, 2, 1), 16, _PSHUFB),
    "avx2": InstructionSet(8, Avx2, _TILES_16_REGISTERS, (4, 1), (6, 3, 2, 1), 16, _PSHUFB),
    "arm-i8mm": InstructionSet(4, Smmla, _TILES_NEON, (4, 1), (6, 3, 2, 1), 16, _TBL),
    "arm-dotprod": InstructionSet(4, Sdot, _TILES_NEON, (4, 1), (6, 3, 2, 1), 16, _TBL),
}
