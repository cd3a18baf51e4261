"""Decides which int4 matrices get eight bits, and gives them those."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import msgspec

from qcompile.compiler.graph.nodes import stored_name
from qcompile.compiler.graph.skeleton import Skeleton
from qcompile.compiler.ops import definitions as ops
from qcompile.compiler.quantization.links import Link
from qcompile.compiler.weights.layout import PackedMatrix, ceil_div
from qcompile.errors import InputError

_BIT_WIDTH_OPERAND = 4
_ARCHIVE_BYTES, _ARCHIVE_BYTES_PER_ENTRY = 8192, 256  # At most, for its index and alignment.


def narrow_matrices(skeleton: Skeleton) -> dict[str, PackedMatrix]:
    """The int4 matrices whose precision the user did not choose, except for experts."""
    matrices = skeleton.matrices.items()
    narrow = ((name, each) for name, each in matrices if each.format.precision == "int4" and not each.experts)
    return {name: each for name, each in narrow if name not in skeleton.pinned}


def _widened(matrix: PackedMatrix) -> PackedMatrix:
    return replace(matrix, format=msgspec.structs.replace(matrix.format, precision="int8"))


def usually_sensitive(links: Sequence[Link]) -> set[str]:
    """The values of the first third of the blocks, and the last block's way through its gate."""
    values, gates = ([link for link in links if link.kind == kind] for kind in ("value", "gate"))
    early = {link.sources[0] for link in values[: ceil_div(len(values), 3)]}
    return early | {name for link in gates[-1:] for name in (link.sources[0], *link.sinks)}


def spare_bytes(skeleton: Skeleton, bits_per_weight: float) -> float:
    used = _ARCHIVE_BYTES + sum(each.bytes + _ARCHIVE_BYTES_PER_ENTRY for each in skeleton.stored.values())
    if (spare := bits_per_weight * skeleton.parameter_count / 8 - used) < 0:
        least = ceil_div(800 * used, skeleton.parameter_count) / 100
        raise InputError(
            f"--bits-per-weight {bits_per_weight:g} is too few: this recipe needs at least {least:.2f}. "
            "Raise it, or use --lm-head int4 or a larger --group-size"
        )
    return spare


def best_value(matrices: Mapping[str, PackedMatrix], errors: Mapping[str, float], spare: float) -> set[str]:
    """Spends `spare` bytes where they remove the most error."""
    costs = {name: _widened(matrix).bytes - matrix.bytes for name, matrix in matrices.items()}
    chosen = set()
    for name in sorted(costs, key=lambda name: -errors[name] / costs[name]):
        if costs[name] <= spare:
            chosen.add(name)
            spare -= costs[name]
    return chosen


def widen(skeleton: Skeleton, names: Collection[str]) -> None:
    """The logical tensors of int4 and int8 are alike, so in the graph only the bit width changes."""
    chosen = {name: _widened(matrix) for name, matrix in narrow_matrices(skeleton).items() if name in names}
    for name, matrix in chosen.items():
        skeleton.stored[name] = replace(skeleton.stored[name], matrix=matrix)
    for node in skeleton.graph.find_nodes(op="call_function", target=ops.quantized_matmul):
        if stored_name(node.args[1]) in chosen:
            node.update_arg(_BIT_WIDTH_OPERAND, 8)
