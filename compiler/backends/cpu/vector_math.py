"""Float functions of vectors. Each has one fixed order of operations, so equal inputs give equal bits."""

import math
from collections.abc import Callable

from qcompile.compiler.mlir.builder import F32, I32, Value
from qcompile.compiler.weights.numbers import ROUNDING_OFFSET

LOG2_E = math.log2(math.e)

_EXPONENT_BIAS = 127
_MANTISSA_BITS = 23
_EXP2_SERIES = [math.log(2) ** order / math.factorial(order) for order in range(7)]
"""The first coefficients of the Taylor series of `2 ** x`."""


def fold_to(vector: Value, lanes: int, combine: Callable[[Value, Value], Value]) -> Value:
    """Shorten a vector by combining its halves again and again. Its lanes must be a power of two."""
    while vector.type.lanes > lanes:
        low, high = vector.split(vector.type.lanes // 2)
        vector = combine(low, high)
    return vector


def fold(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Reduce a vector to a scalar, as `fold_to` does."""
    return fold_to(vector, 1, combine).lane(0)


def sum_of_lanes(vector: Value) -> Value:
    """Add up a vector whose lanes are a power of two."""
    return fold(vector, Value.__add__)


def largest_magnitude(vector: Value) -> Value:
    """Return the largest absolute value in a vector of any length."""
    lanes = vector.type.lanes
    if lanes.bit_count() > 1:  # Repeat lanes up to the next power of two.
        vector = vector.shuffle([lane % lanes for lane in range(1 << lanes.bit_length())])
    return fold(vector.apply("math.absf"), Value.max)


def hadamard(vector: Value, block: int) -> Value:
    """Apply `Hadamard` to each `block` neighbouring lanes."""
    lanes = range(vector.type.lanes)
    for bit in range(block.bit_length() - 1):
        distance = 1 << bit
        signs = vector.code.vector([-1 if lane & distance else 1 for lane in lanes]).to(F32)
        vector = vector.fma(signs, vector.shuffle([lane ^ distance for lane in lanes]))
    return vector * (1 / math.sqrt(block))


def exp2(power: Value) -> Value:
    """Return `2 ** power`, within 3e-7 for powers up to 127. It is exactly 1 at 0, and exactly 0 from -127 down."""
    power = (power < -127.0).select(power.like(-127.0), power)  # Unlike max(), this keeps a NaN.
    rounded = power + ROUNDING_OFFSET  # Its low bits are now the nearest integer.
    fraction = power - (rounded - ROUNDING_OFFSET)
    two_to_the_fraction = power.like(_EXP2_SERIES[-1])
    for coefficient in reversed(_EXP2_SERIES[:-1]):
        two_to_the_fraction = two_to_the_fraction.fma(fraction, coefficient)
    exponent_field = (rounded.bitcast(I32) + _EXPONENT_BIAS) << _MANTISSA_BITS
    return two_to_the_fraction * exponent_field.bitcast(F32)


def exp(power: Value) -> Value:
    """Return `e ** power`, or `2 ** 126` if that is smaller."""
    return exp2((power * LOG2_E).min(126.0))
