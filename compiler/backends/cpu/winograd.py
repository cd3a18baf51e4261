"""Winograd's inner product (1968), which trades every second multiplication for two additions::

    (a0 + w1) * (a1 + w0) = (a0 * w0 + a1 * w1) + a0 * a1 + w0 * w1

The last two terms are the *surplus* of the activations and that of the weights. Each is summed once for many tiles,
and is taken off where the accumulators start. So the dot products are exact.

It pays on Zen 4 and 5, where two of the four vector pipes can add but not multiply. Each factor must fit in a byte, so
the weights have at most 4 bits, and the activations are in the paired form. `vpdpbusd` takes the first factor as
unsigned, so 128 is added to it, and is counted in both surpluses.
"""

from collections.abc import Sequence

from qcompile.compiler.backends.cpu.isa import Quads
from qcompile.compiler.backends.cpu.vector_math import sum_of_lanes
from qcompile.compiler.mlir.builder import I8, Value
from qcompile.compiler.weights.layout import PANEL
from qcompile.compiler.weights.numbers import SIGNS_OF_BYTES


def activation_surplus(codes: Value) -> Value:
    """Return the surplus of a group of activations. It and the codes are floats, which hold them exactly."""
    lanes = range(codes.type.lanes)
    first_quads = codes.shuffle([lane for lane in lanes if lane % 8 < 4])
    second_quads = codes.shuffle([lane for lane in lanes if lane % 8 >= 4])
    return sum_of_lanes((first_quads + 128.0) * second_quads)


def add_weight_surplus(surplus: Value, weights: Quads) -> Value:
    """Return a panel's surplus, with that of eight more inputs."""
    first, second = weights
    return _multiply_add(surplus, (second ^ SIGNS_OF_BYTES).bitcast(I8), first.bitcast(I8))


def start_sums(row_starts: Sequence[Value], weight_surpluses: Sequence[Value]) -> list[Value]:
    """Return a tile's accumulators, row by row. A row's start is its negated surplus."""
    sums = []
    for start in row_starts:
        for panel, surplus in enumerate(weight_surpluses):
            sums.append(start.broadcast(PANEL) - surplus if _is_paired(panel) else surplus.like(0))
    return sums


def add_products(sums: list[Value], weights: Sequence[Quads], activations: Sequence[Quads]) -> None:
    """Add the products of eight inputs to a tile's accumulators, as `Dot.add` does."""
    for row, row_quads in enumerate(activations):
        first_activations, second_activations = (quad.broadcast(PANEL).bitcast(I8) for quad in row_quads)
        for panel, (first_weights, second_weights) in enumerate(weights):
            index = row * len(weights) + panel
            if _is_paired(panel):
                unsigned = first_activations + (second_weights ^ SIGNS_OF_BYTES).bitcast(I8)
                signed = second_activations + first_weights.bitcast(I8)
                sums[index] = _multiply_add(sums[index], unsigned, signed)
            else:
                sums[index] = _multiply_add(sums[index], first_weights.bitcast(I8), first_activations)
                sums[index] = _multiply_add(sums[index], second_weights.bitcast(I8), second_activations)


def _is_paired(panel: int) -> bool:
    """Whether a tile's nth panel takes Winograd's product. With every second one, all four pipes are busy."""
    return panel % 2 == 1


def _multiply_add(total: Value, unsigned: Value, signed: Value) -> Value:
    return total.code.intrinsic("x86.avx512.vpdpbusd.512", total.type, total, unsigned, signed)
