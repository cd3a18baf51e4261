"""The body of each custom op in plain linalg. It compiles for any target, and defines what the op means.

Each function takes the op and its tensor operands.
"""

import math
from collections.abc import Callable

from qcompile.compiler.layout import PANEL, PackedMatrix
from qcompile.compiler.mlir.builder import F16, F32, I16, I32, INDEX, Code, Value
from qcompile.compiler.mlir.calls import Operation
from qcompile.compiler.mlir.tensors import (
    Tensor,
    define_tensor,
    empty,
    filled,
    function_text,
    generic,
    loop_index,
    tabulate,
)
from qcompile.runtime.paging import KEY_RUN, PAGE_SIZE


def _field(weights: Tensor, row: Value, group: Value, offset: int, bits: int) -> Value:
    """A row's item in an array of 16 that starts at word `offset` of its record."""
    bit = row % PANEL * bits
    word = weights.at(row // PANEL, group, bit // 32 + offset)
    return (word >> (bit % 32).to(I32)) & ((1 << bits) - 1)


def _weight(matrix: PackedMatrix, weights: Tensor, row: Value, column: Value) -> Value:
    """One element of a packed matrix, as a float."""
    format = matrix.format
    if not format.is_quantized:
        return weights.at(row // PANEL, column, row % PANEL).to(F32)
    group, inside = column // format.group_size, column % format.group_size
    word = weights.at(row // PANEL, group, inside // (32 // format.bits) * PANEL + row % PANEL)
    shift = inside % 4 * 8 + inside // 4 % 2 * 4 if format.bits == 4 else inside % 4 * 8
    code = ((word >> shift.to(I32)) & ((1 << format.bits) - 1)).to(F32)
    scale = _field(weights, row, group, matrix.scale_offset, 16).to(I16).bitcast(F16).to(F32)
    if format.zero_point == "none":
        return (code - (1 << format.bits - 1)) * scale
    point = _field(weights, row, group, matrix.zero_point_offset, matrix.zero_point_bits)
    return (code - (point if format.zero_point == "int" else point.to(I16).bitcast(F16)).to(F32)) * scale


def _matmul(op: Operation, rows: Tensor, weights: Tensor) -> Tensor:
    code, matrix = rows.code, op.matrix
    dense = tabulate(code, [matrix.inputs, matrix.outputs], lambda k, n: _weight(matrix, weights, n, k))
    zeros = filled(code, [*rows.sizes[:-1], matrix.outputs], 0.0)
    return generic("...k,kn->...n", [rows, dense], zeros, lambda x, w, total: total + x * w)


def _embedding(op: Operation, tokens: Tensor, weights: Tensor) -> Tensor:
    code, matrix = tokens.code, op.matrix

    def look_up(token: Value) -> Value:
        return _weight(matrix, weights, token.to(INDEX), loop_index(code, len(tokens.type.shape)))

    return generic("...->...k", [tokens], empty(code, [*tokens.sizes, matrix.inputs]), look_up)


def _rms_norm(op: Operation, rows: Tensor, weight: Tensor) -> Tensor:
    code, width = rows.code, rows.type.size(-1)
    squares = generic("...k->...", [rows], filled(code, rows.sizes[:-1], 0.0), lambda x, total: total + x * x)

    def normalize(x: Value, total: Value, factor: Value) -> Value:
        return x * (total / width + op.number("epsilon")).apply("math.rsqrt") * factor

    return generic("...k,...,k->...k", [rows, squares, weight], empty(code, rows.sizes), normalize)


def _gated_activation(op: Operation, gate: Tensor, up: Tensor) -> Tensor:
    def activate(x: Value, factor: Value) -> Value:
        argument = x
        if op.text("function") == "gelu_tanh":
            argument = (x + x * x * x * 0.044715) * (2 * math.sqrt(2 / math.pi))
        return x / ((-argument).apply("math.exp") + 1.0) * factor

    return generic("...,...->...", [gate, up], empty(gate.code, gate.sizes), activate)


def _add(op: Operation, rows: Tensor, addend: Tensor) -> Tensor:
    equation = "...k,k->...k" if op.kind == "bias_add" else "...,...->..."
    return generic(equation, [rows, addend], empty(rows.code, rows.sizes), Value.__add__)


def _select_rows(op: Operation, rows: Tensor, chosen: Tensor) -> Tensor:
    sizes = [1, chosen.sizes[0], rows.type.size(-1)]
    return tabulate(rows.code, sizes, lambda batch, row, column: rows.at(batch, chosen.at(row), column))


def _rotary(op: Operation, rows: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    size = cos.type.size(-1)

    def rotate(batch: Value, row: Value, column: Value) -> Value:
        channel = column % size
        in_first_half = channel < size // 2
        partner = rows.at(batch, row, in_first_half.select(column + size // 2, column - size // 2))
        turned = in_first_half.select(-partner, partner) * sin.at(batch, row, channel)
        return rows.at(batch, row, column) * cos.at(batch, row, channel) + turned

    return tabulate(rows.code, rows.sizes, rotate)


def _cache_index(is_value: Value, position: Value, channel: Value, head_size: int) -> Value:
    slot = position % PAGE_SIZE
    key_index = (slot // KEY_RUN * head_size + channel) * KEY_RUN + slot % KEY_RUN
    return is_value.equals(1).select(slot * head_size + channel, key_index)


def _cache_write(
    op: Operation, cache: Tensor, key: Tensor, value: Tensor, positions: Tensor, sequences: Tensor, table: Tensor
) -> Tensor:
    code, width = cache.code, key.type.size(-1)
    size = width // cache.type.size(1)
    count = code.index(positions.sizes[0]) * (2 * width)

    def element(index: Value) -> Value:
        row, is_value, column = index // (2 * width), index // width % 2, index % width
        return is_value.equals(1).select(value.at(0, row, column), key.at(0, row, column)).to(cache.type.element)

    def coordinate(index: Value, axis: Value) -> Value:
        row, is_value, column = index // (2 * width), index // width % 2, index % width
        position = positions.at(row).to(INDEX)
        place = table.at(sequences.at(row), position // PAGE_SIZE).to(INDEX)
        others = [column // size, is_value, _cache_index(is_value, position, column % size, size)]
        for at, other in enumerate(others, 1):
            place = axis.equals(at).select(other, place)
        return place.to(I32)

    updates = tabulate(code, [count], element, cache.type.element)
    places = tabulate(code, [count, 4], coordinate, I32)
    scalar = cache.type.element
    # Upstream linalg cannot update a tensor in place at computed indices.
    text = (
        "iree_linalg_ext.scatter dimension_map = [0, 1, 2, 3] unique_indices(true) "
        f"ins({updates}, {places} : {updates.type}, {places.type}) outs({cache} : {cache.type}) {{\n"
        f"^bb0(%new: {scalar}, %old: {scalar}):\niree_linalg_ext.yield %new : {scalar}\n}} -> {cache.type}"
    )
    return define_tensor(code, text, cache.type)


def _paged_attention(
    op: Operation, query: Tensor, cache: Tensor, positions: Tensor, sequences: Tensor, table: Tensor
) -> Tensor:
    code, size = query.code, cache.type.size(-1) // PAGE_SIZE
    rows, heads = query.sizes[1], query.type.size(-1) // size
    span = code.index(table.sizes[1]) * PAGE_SIZE

    def cached(is_value: int, row: Value, head: Value, position: Value, channel: Value) -> Value:
        # Later positions may hold anything, so they read the row's own instead; their weight is zero.
        position = position.min(positions.at(row).to(INDEX))
        page = table.at(sequences.at(row), position // PAGE_SIZE)
        inside = _cache_index(code.index(is_value), position, channel, size)
        return cache.at(page, head // (heads // cache.type.size(1)), is_value, inside).to(F32)

    def add_product(_: Value, total: Value) -> Value:
        row, head, position, channel = (loop_index(code, at) for at in range(4))
        return total + query.at(0, row, head * size + channel) * cached(0, row, head, position, channel)

    def mask(score: Value, own: Value) -> Value:
        return (loop_index(code, 2) <= own.to(INDEX)).select(score * op.number("scale"), -1e30)

    def add_value(weight: Value, total: Value) -> Value:
        row, head, channel, position = (loop_index(code, at) for at in range(4))
        return total + weight * cached(1, row, head, position, channel)

    channels = filled(code, [size], 0.0)  # Only its shape matters: it gives the sum its range.
    scores = generic("d->rhp", [channels], filled(code, [rows, heads, span], 0.0), add_product)
    scores = generic("rhp,r->rhp", [scores, positions], empty(code, [rows, heads, span]), mask)
    largest = generic(
        "rhp->rh", [scores], filled(code, [rows, heads], -1e30), lambda x, m: x.apply("arith.maximumf", m)
    )
    weights = generic(
        "rhp,rh->rhp", [scores, largest], empty(code, [rows, heads, span]), lambda x, m: (x - m).apply("math.exp")
    )
    sums = generic("rhp->rh", [weights], filled(code, [rows, heads], 0.0), Value.__add__)
    mixed = generic("rhp->rhd", [weights], filled(code, [rows, heads, size], 0.0), add_value)
    return tabulate(
        code, query.sizes, lambda _, row, at: mixed.at(row, at // size, at % size) / sums.at(row, at // size)
    )


_BODIES: dict[str, Callable[..., Tensor]] = {
    "matmul": _matmul,
    "embedding": _embedding,
    "rms_norm": _rms_norm,
    "gated_activation": _gated_activation,
    "bias_add": _add,
    "residual_add": _add,
    "select_rows": _select_rows,
    "rotary": _rotary,
    "cache_write": _cache_write,
    "paged_attention": _paged_attention,
}


def reference_function(name: str, op: Operation) -> str:
    code = Code()
    arguments = [Tensor(code, f"%in{at}", type) for at, type in enumerate(op.operands)]
    return function_text(name, arguments, [_BODIES[op.kind](op, *arguments)], op.attribute_text)
