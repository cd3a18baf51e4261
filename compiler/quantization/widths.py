"""Decides which matrices get more bits than the recipe's precision, as int4's get int8, and gives them those."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import msgspec

from qcompile.compiler.graph.nodes import find_ops, set_argument, stored_name
from qcompile.compiler.graph.skeleton import Skeleton
from qcompile.compiler.ops.matrices import QuantizedMatmul
from qcompile.compiler.quantization.links import Link
from qcompile.compiler.weights.layout import PackedMatrix, ceil_div
from qcompile.errors import InputError

# The most that the weights file takes for its index and for alignment.
_ARCHIVE_BYTES = 8192
_ARCHIVE_BYTES_PER_ENTRY = 256


def narrow_matrices(skeleton: Skeleton) -> dict[str, PackedMatrix]:
    """Return the matrices that may be widened: not experts, and not those whose precision the user chose."""
    return {
        name: matrix
        for name, matrix in skeleton.matrices.items()
        if matrix.format.traits.widens_to and not matrix.experts and name not in skeleton.pinned
    }


def _widened(matrix: PackedMatrix) -> PackedMatrix:
    format = msgspec.structs.replace(matrix.format, precision=matrix.format.traits.widens_to)
    return replace(matrix, format=format)


def usually_sensitive(links: Sequence[Link]) -> set[str]:
    """Return the value projections of the first third of the blocks, and the last block's up and down projections."""
    values = [link for link in links if link.kind == "value"]
    gates = [link for link in links if link.kind == "gate" and not link.has_experts]
    names = {link.sources[0] for link in values[: ceil_div(len(values), 3)]}
    if gates:
        names.add(gates[-1].sources[0])
        names.update(gates[-1].sinks)
    return names


def spare_bytes(skeleton: Skeleton, bits_per_weight: float) -> float:
    """Return how much the weights file may still grow within the budget."""
    used = _ARCHIVE_BYTES + sum(entry.bytes + _ARCHIVE_BYTES_PER_ENTRY for entry in skeleton.stored.values())
    spare = bits_per_weight * skeleton.parameter_count / 8 - used
    if spare < 0:
        least = ceil_div(800 * used, skeleton.parameter_count) / 100
        raise InputError(
            f"--bits-per-weight {bits_per_weight:g} is too few: this recipe needs at least {least:.2f}. "
            "Raise it, or use --lm-head int4 or a larger --group-size"
        )
    return spare


def best_value(matrices: Mapping[str, PackedMatrix], errors: Mapping[str, float], spare: float) -> set[str]:
    """Choose the matrices to widen, so that `spare` bytes remove the most error."""
    costs = {name: _widened(matrix).bytes - matrix.bytes for name, matrix in matrices.items()}
    chosen = set()
    for name in sorted(costs, key=lambda name: -errors[name] / costs[name]):
        if costs[name] <= spare:
            chosen.add(name)
            spare -= costs[name]
    return chosen


def widen(skeleton: Skeleton, names: Collection[str]) -> None:
    """Widen those matrices. All integer formats have the same logical tensors, so only a matmul's bit width changes."""
    chosen = {name: _widened(matrix) for name, matrix in narrow_matrices(skeleton).items() if name in names}
    for name, matrix in chosen.items():
        skeleton.stored[name] = replace(skeleton.stored[name], matrix=matrix)
    for node, matmul in find_ops(skeleton.graph, QuantizedMatmul).items():
        if widened := chosen.get(stored_name(matmul.rhs)):
            set_argument(node, "bit_width", widened.format.bits)
