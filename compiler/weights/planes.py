"""Codes of 2 to 8 bits, stored as *planes* of 1, 2, 4 or 8 bits, so that unpacking is only shifts and masks.

A *quad* is four neighbouring inputs of a row, with a byte each in a 32-bit word. A plane of n bits packs `8 / n` quads
into a word, the first in the lowest bits of each byte. A *vector* is such a word for each row of a panel. Every 32
inputs have the vectors of their low plane, and then those of their high plane.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from qcompile.compiler.mlir.builder import I32, Value

CHUNK = 32
"""How many inputs fill a whole number of words in every plane."""
_QUADS_IN_CHUNK = CHUNK // 4
_EACH_BYTE = 0x01010101
_PLANE_WIDTHS = {2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}


@dataclass(frozen=True)
class Plane:
    """Some neighbouring bits of each code."""

    bits: int
    first_bit: int
    code_bits: int

    @property
    def mask(self) -> int:
        """The lowest `bits` of each byte."""
        return ((1 << self.bits) - 1) * _EACH_BYTE

    def vector_of(self, quad: Value) -> Value:
        """Emit the number of the vector that holds a group's nth quad."""
        return quad // _QUADS_IN_CHUNK * self.code_bits + quad % _QUADS_IN_CHUNK * self.bits // 8 + self.first_bit

    def part_of(self, word: Value, quad: Value) -> Value:
        """Emit this plane's bits of that quad, in their place in the codes."""
        part = (word >> (quad * self.bits % 8).to(I32)) & self.mask
        return part << self.first_bit if self.first_bit else part


def planes_of(bits: int) -> list[Plane]:
    """Return the planes of codes that wide, the lowest first."""
    widths = _PLANE_WIDTHS[bits]
    return [Plane(bits=width, first_bit=sum(widths[:index]), code_bits=bits) for index, width in enumerate(widths)]


def quad_from(planes: Sequence[Plane], words: Sequence[Value], quad: Value) -> Value:
    """Emit a group's nth quad, given the word of each plane that holds it. The words may be vectors."""
    return reduce(Value.__or__, (plane.part_of(word, quad) for plane, word in zip(planes, words, strict=True)))


def run_from(planes: Sequence[Plane], words: Sequence[Value], first_quad: Value) -> list[Value]:
    """Emit two quads as codes of 4 or 8 bits would have them: in one word, or in two."""
    first, second = (quad_from(planes, words, first_quad + half) for half in range(2))
    return [first | (second << 4)] if planes[0].code_bits <= 4 else [first, second]


def pack_planes(codes: NDArray[np.uint8], bits: int) -> NDArray[np.int32]:
    """Pack the codes along the last axis into words."""
    quads = np.ascontiguousarray(codes).view(np.uint32)
    leading = quads.shape[:-1]
    planes = planes_of(bits)
    packed = []
    for plane in planes:
        part = quads if len(planes) == 1 else (quads >> plane.first_bit) & plane.mask
        per_word = 8 // plane.bits
        words = reduce(np.bitwise_or, (part[..., index::per_word] << (index * plane.bits) for index in range(per_word)))
        packed.append(words.reshape(*leading, -1, 1 if len(planes) == 1 else plane.bits))
    return np.concatenate(packed, axis=-1).reshape(*leading, -1).view(np.int32)


def unpack_planes(packed: NDArray[np.int32], bits: int) -> NDArray[np.uint8]:
    """Undo `pack_planes`."""
    leading = packed.shape[:-1]
    planes = planes_of(bits)
    chunks = packed.view(np.uint32).reshape(*leading, -1, 1 if len(planes) == 1 else bits)
    parts = []
    for plane in planes:
        words = chunks[..., plane.first_bit : plane.first_bit + plane.bits, None]
        quads = (words >> np.arange(0, 8, plane.bits, dtype=np.uint32)) & plane.mask
        parts.append(quads.reshape(*leading, -1) << plane.first_bit)
    codes: NDArray[np.uint8] = reduce(np.bitwise_or, parts).view(np.uint8)
    return codes
