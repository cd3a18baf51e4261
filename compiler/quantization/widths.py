"""Decides how many bits each matrix gets: by a rule of thumb, or within a budget by its measured sensitivity."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import replace

import msgspec

from qcompile.compiler.graph.nodes import find_ops, set_argument, stored_name
from qcompile.compiler.graph.skeleton import Skeleton
from qcompile.compiler.ops.matrices import QuantizedEmbedding, QuantizedMatmul
from qcompile.compiler.quantization.links import Link
from qcompile.compiler.weights.layout import PackedMatrix, ceil_div
from qcompile.errors import InputError
from qcompile.runtime.artifact.formats import PRECISIONS, Precision, WeightFormat
from qcompile.runtime.artifact.recipe import Recipe

# The most that the weights file takes for its index and for alignment.
_ARCHIVE_BYTES = 8192
_ARCHIVE_BYTES_PER_ENTRY = 256
_INTEGERS = ("int2", "int3", "int4", "int5", "int6", "int8")


def _at_precision(matrix: PackedMatrix, precision: Precision) -> PackedMatrix:
    scale_type = PRECISIONS[precision].scale_type
    return replace(matrix, format=msgspec.structs.replace(matrix.format, precision=precision, scale_type=scale_type))


def _choices(matrix: PackedMatrix) -> list[PackedMatrix]:
    """Return the matrix at each width that its groups allow, narrowest first.

    With a scale of one byte, int4 has 9% more squared error. The bytes that this saves remove 16% elsewhere.
    """
    choices = [
        _at_precision(matrix, name) for name in _INTEGERS if PRECISIONS[name].fits_group(matrix.format.group_size)
    ]
    return [
        replace(choice, format=msgspec.structs.replace(choice.format, scale_type="e5m3"))
        if choice.format.bits == 4
        else choice
        for choice in choices
    ]


def widened_by_rule(skeleton: Skeleton, links: Sequence[Link]) -> dict[str, PackedMatrix]:
    """Widen the matrices that usually add the most error: value projections, and the last block's up and down."""
    names = {link.sources[0] for link in links if link.kind == "value"}
    gates = [link for link in links if link.kind == "gate" and not link.has_experts]
    if gates:
        names.update(gates[-1].sources[:1], gates[-1].sinks)

    widened = {}
    for name, matrix in skeleton.matrices.items():
        wider = matrix.format.traits.widens_to
        if wider and name in names and name not in skeleton.pinned:
            fits = PRECISIONS[wider].fits_group(matrix.format.group_size)
            widened[name] = _at_precision(matrix, wider if fits else "int8")
    return widened


def free_matrices(skeleton: Skeleton, recipe: Recipe) -> dict[str, PackedMatrix]:
    """Return the matrices whose width is for the compiler to choose: the integer ones that no option has set."""
    is_set = skeleton.pinned | (skeleton.ends if recipe.lm_head else set())
    return {
        name: matrix
        for name, matrix in skeleton.matrices.items()
        if matrix.format.precision in _INTEGERS and name not in is_set
    }


def bytes_for(matrices: Mapping[str, PackedMatrix], skeleton: Skeleton, recipe: Recipe) -> float:
    """Return how many bytes these matrices may take together, and refuse a budget that they cannot meet.

    Where the recipe names no size, they keep the one that they have.
    """
    present = sum(matrix.bytes for matrix in matrices.values())
    whole = recipe.size or (recipe.bits_per_weight or 0) * skeleton.parameter_count / 8
    if not whole:
        return present
    used = _ARCHIVE_BYTES + sum(entry.bytes + _ARCHIVE_BYTES_PER_ENTRY for entry in skeleton.stored.values())
    others = used - present
    least = others + sum(_choices(matrix)[0].bytes for matrix in matrices.values())
    if whole >= least:
        return whole - others
    if recipe.size:
        cause = f"--size is too small: this recipe needs at least {ceil_div(least, 10**4) / 100:g}MB"
    else:
        bits = ceil_div(800 * least, skeleton.parameter_count) / 100
        cause = f"--bits-per-weight {recipe.bits_per_weight:g} is too few: this recipe needs at least {bits:.2f}"
    raise InputError(f"{cause}. Raise it, or use a larger --group-size")


def _squared_step(format: WeightFormat) -> float:
    """Return the square of a rounding step as a part of its group's range. A matrix's error is in proportion."""
    return 1 / ((1 << format.bits) - 1) ** 2


def least_error(
    matrices: Mapping[str, PackedMatrix], errors: Mapping[str, float], budget: float
) -> dict[str, PackedMatrix]:
    """Choose each matrix's width, so that they have the least error in `budget` bytes.

    `errors` has the KL divergence that each adds as it is. All start from the narrowest width, and the step up that
    removes the most error for its bytes comes next.
    """
    ladders = {name: _choices(matrix) for name, matrix in matrices.items()}
    spare = budget - sum(ladder[0].bytes for ladder in ladders.values())

    def next_step(name: str) -> tuple[float, int, str]:
        narrow, wide = ladders[name][:2]
        gain = (_squared_step(narrow.format) - _squared_step(wide.format)) / _squared_step(matrices[name].format)
        cost = wide.bytes - narrow.bytes
        return -errors[name] * gain / cost, cost, name

    steps = sorted(map(next_step, ladders))
    while steps:
        _, cost, name = heapq.heappop(steps)
        if cost <= spare:
            spare -= cost
            del ladders[name][0]
            if len(ladders[name]) > 1:
                heapq.heappush(steps, next_step(name))
    return {name: ladder[0] for name, ladder in ladders.items()}


def set_widths(skeleton: Skeleton, chosen: Mapping[str, PackedMatrix]) -> None:
    """Give matrices other integer formats. Those all have the same logical tensors, so only a bit width changes."""
    for name, matrix in chosen.items():
        skeleton.stored[name] = replace(skeleton.stored[name], matrix=matrix)
    uses = find_ops(skeleton.graph, QuantizedMatmul) | find_ops(skeleton.graph, QuantizedEmbedding)
    for node, use in uses.items():
        if changed := chosen.get(stored_name(use.rhs)):
            set_argument(node, "bit_width", changed.format.bits)
