"""Small numbers in 32-bit words, the first in the lowest bits."""

from collections.abc import Sequence
from functools import reduce

from qcompile.compiler.backends.gpu.common.platforms import Platform
from qcompile.compiler.mlir.builder import F16, F32, I32, Value
from qcompile.compiler.weights.layout import E5M3_SHIFT
from qcompile.compiler.weights.numbers import FP8_UNIT, ROUNDING_OFFSET, round_to_fp8

BITS = {"uint4": 4, "uint8": 8, "int8": 8, "fp8": 8, "e5m3": 8, "fp16": 16, "bf16": 16, "fp32": 32}
"""fp8 is read and written in `FP8_UNIT`s."""

_SIGNS = 0x80808080 - 2**32


def as_halves(word: Value) -> Value:
    """The word as a vector of two f16."""
    return word.broadcast(1).bitcast(F16)


def as_word(halves: Value) -> Value:
    return halves.bitcast(I32).lane(0)


def power_of_two_below(largest: Value, bits: int) -> tuple[Value, Value]:
    """Return the power of two that brings `largest` just under `2**bits`, and its inverse. `bits` is at least 2."""
    exponent = (largest.max(2.0**-100).bitcast(I32) >> 23) - (bits - 1)
    return ((exponent.like(254) - exponent) << 23).bitcast(F32), (exponent << 23).bitcast(F32)


def _unsigned(word: Value, bits: int, offset: int = 0) -> list[Value]:
    """Each field becomes the low bits of a float's mantissa, since a GPU converts integers slowly."""
    numbers = []
    for half in (word, word >> 16):
        for shift in range(0, 16, bits):
            exponent = 23 - shift
            number = (half & ((1 << bits) - 1 << shift)) | (127 + exponent << 23)
            numbers.append(number.bitcast(F32) - float(2**exponent + offset))
    return numbers


def _bytes_as_halves(platform: Platform, even: Value, odd: Value) -> list[Value]:
    return [each for pair in zip(platform.halves(even), platform.halves(odd), strict=True) for each in pair]


def unpack(platform: Platform, word: Value, kind: str) -> list[Value]:
    match kind:
        case "uint4" | "uint8":
            return _unsigned(word, BITS[kind])
        case "int8":
            return _unsigned(word ^ _SIGNS, 8, offset=128)
        case "fp8":
            sides = (((side & 0x00800080) << 8) | ((side & 0x007F007F) << 7) for side in (word, word >> 8))
            return _bytes_as_halves(platform, *sides)
        case "e5m3":
            return _bytes_as_halves(platform, *((side & 0x00FF00FF) << E5M3_SHIFT for side in (word, word >> 8)))
        case "fp16":
            return platform.halves(word)
        case "bf16":
            return [(word << 16).bitcast(F32), (word & -0x10000).bitcast(F32)]
    return [word.bitcast(F32)]


def pack(platform: Platform, numbers: Sequence[Value], kind: str) -> Value:
    """The nearest numbers of a KV cache's format."""
    if kind == "fp32":
        return numbers[0].bitcast(I32)
    if kind == "fp16":
        return platform.pack_halves(*numbers)
    if kind == "int8":
        codes = [(number + ROUNDING_OFFSET).bitcast(I32) & 0xFF for number in numbers]
    else:
        rounded = (round_to_fp8(number * FP8_UNIT) * (1 / FP8_UNIT) for number in numbers)
        halves = (platform.pack_halves(number, number) for number in rounded)
        codes = [((half >> 7) & 0x7F) | ((half >> 8) & 0x80) for half in halves]
    return reduce(Value.__or__, (code << 8 * at for at, code in enumerate(codes)))
