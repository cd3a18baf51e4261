"""The small integers by which each *sub-block* of a group multiplies the group's scale and minimum, as in GGUF.

In such a format `weight = scale * multiplier * value - minimum * other_multiplier`. Without minimums a sub-block has
one signed byte. With them it has two unsigned numbers in 8 or 16 bits, the scale's in the lower half.
"""

import numpy as np
from numpy.typing import NDArray

from qcompile.compiler.mlir.builder import F32, Value
from qcompile.compiler.weights.numbers import Floats
from qcompile.runtime.artifact.formats import WeightFormat


def join_multipliers(
    format: WeightFormat, of_scale: NDArray[np.integer], of_minimum: NDArray[np.integer]
) -> np.ndarray:
    """Return the items of a format with minimums."""
    bits = format.traits.multiplier_bits
    return (of_scale | (of_minimum.astype(np.uint16) << bits // 2)).astype(f"u{bits // 8}")


def split_multipliers(format: WeightFormat, items: NDArray[np.integer]) -> tuple[Floats, Floats]:
    """Return the multipliers of the scale and of the minimum."""
    if format.zero_point == "none":
        return items.view(np.int8).astype(np.float32), np.zeros(items.shape, np.float32)
    half = format.traits.multiplier_bits // 2
    return (items & (1 << half) - 1).astype(np.float32), (items >> half).astype(np.float32)


def sub_block_factors(
    format: WeightFormat, item: Value, scale: Value, minimum: Value | None
) -> tuple[Value, Value | None]:
    """Emit a sub-block's own scale and minimum, from its group's. Its item is in the low bits of i32s."""
    if minimum is None:
        return scale * (item << 24).apply("arith.shrsi", 24).to(F32), None
    half = format.traits.multiplier_bits // 2
    of_scale, of_minimum = (((item >> shift) & (1 << half) - 1).to(F32) for shift in (0, half))
    return scale * of_scale, minimum * of_minimum
