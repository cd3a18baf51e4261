"""Float functions of vectors. Each has one fixed order of operations, so equal inputs give equal bits."""

import math
from collections.abc import Callable

from qcompile.compiler.mlir.builder import F32, I32, Value
from qcompile.compiler.weights.numbers import ROUNDING_OFFSET

LOG2_E = math.log2(math.e)


def fold(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine all lanes by halves. Their number is a power of two."""
    while vector.type.lanes > 1:
        vector = combine(*vector.split(vector.type.lanes // 2))
    return vector.lane(0)


def largest_magnitude(vector: Value) -> Value:
    lanes = vector.type.lanes
    if lanes & (lanes - 1):
        vector = vector.shuffle([lane % lanes for lane in range(1 << lanes.bit_length())])
    return fold(vector.apply("math.absf"), Value.max)


def exp2(power: Value) -> Value:
    """2 ** power, within 3e-7 for powers up to 127. Exactly 1 at 0, and exactly 0 from -127 down."""
    power = (power < -127.0).select(power.like(-127.0), power)  # Unlike max(), this keeps a NaN.
    rounded = power + ROUNDING_OFFSET
    fraction = power - (rounded - ROUNDING_OFFSET)
    *lower, highest = (math.log(2) ** order / math.factorial(order) for order in range(7))
    series = power.like(highest)
    for coefficient in reversed(lower):
        series = series.fma(fraction, coefficient)
    return series * ((rounded.bitcast(I32) + 127) << 23).bitcast(F32)


def exp(power: Value) -> Value:
    """It stops growing at 2 ** 126."""
    return exp2((power * LOG2_E).min(126.0))
