"""The body of each custom op in plain linalg. It compiles for any target, and defines what the op means.

Each function takes the op and its tensor operands.
"""

from collections.abc import Callable
from functools import reduce

from qcompile.compiler.mlir.builder import I32, INDEX, Code, Value
from qcompile.compiler.mlir.functions import activate
from qcompile.compiler.mlir.tensors import (
    Tensor,
    empty,
    filled,
    function_text,
    generic,
    loop_index,
    tabulate,
)
from qcompile.compiler.ops.calls import Operation
from qcompile.compiler.ops.reference_attention import cache_write, paged_attention
from qcompile.compiler.weights.codecs import weight_codec
from qcompile.compiler.weights.layout import PANEL
from qcompile.compiler.weights.numbers import round_to_fp8


def _matmul(op: Operation, rows: Tensor, weights: Tensor, experts: Tensor | None = None) -> Tensor:
    code, matrix = rows.code, op.matrix
    codec = weight_codec(matrix.format)
    zeros = filled(code, [*rows.sizes[:-1], matrix.outputs], 0.0)
    if not experts:
        dense = tabulate(code, [matrix.inputs, matrix.outputs], lambda k, n: codec.load(matrix, weights, n, k))
        return generic("...k,kn->...n", [rows, dense], zeros, lambda x, w, total: total + x * w)

    def add_product(x: Value, total: Value) -> Value:
        row, output, column = (loop_index(code, at) for at in (1, 2, 3))
        return total + x * codec.load(
            matrix, weights, experts.at(row).to(INDEX) * (matrix.panels * PANEL) + output, column
        )

    return generic("brk->brn", [rows], zeros, add_product)


def _sort_slots(op: Operation, choices: Tensor) -> Tensor:
    code, each = choices.code, choices.type.size(1)
    count = choices.sizes[0] * each
    experts = tabulate(code, [count], lambda slot: choices.at(slot // each, slot % each), I32)

    def count_earlier(own: Value, other: Value, total: Value) -> Value:
        is_earlier = (other < own) | (other.equals(own) & (loop_index(code, 1) < loop_index(code, 0)))
        return is_earlier.select(total + 1, total)

    def find_slot(place: Value, found: Value) -> Value:
        return found + place.equals(loop_index(code, 0).to(I32)).select(loop_index(code, 1).to(I32), 0)

    places = generic("i,j->i", [experts, experts], filled(code, [count], 0, I32), count_earlier)
    slots = generic("j->i", [places], filled(code, [count], 0, I32), find_slot)

    def item(kind: Value, at: Value) -> Value:
        slot = slots.at(at)
        return kind.equals(0).select(places.at(at), kind.equals(1).select(slot // each, experts.at(slot)))

    return tabulate(code, [3, count], item, I32)


def _mix_slots(op: Operation, rows: Tensor, places: Tensor, shares: Tensor) -> Tensor:
    each = shares.type.size(1)

    def mix(batch: Value, row: Value, column: Value) -> Value:
        terms = (shares.at(row, at) * rows.at(batch, places.at(row * each + at), column) for at in range(each))
        return reduce(Value.__add__, terms)

    return tabulate(rows.code, [1, shares.sizes[0], rows.type.size(-1)], mix)


def _embedding(op: Operation, tokens: Tensor, weights: Tensor) -> Tensor:
    code, matrix = tokens.code, op.matrix
    codec = weight_codec(matrix.format)

    def look_up(token: Value) -> Value:
        return codec.load(
            matrix, weights, token.to(INDEX).max(0).min(matrix.outputs - 1), loop_index(code, len(tokens.type.shape))
        )

    return generic("...->...k", [tokens], empty(code, [*tokens.sizes, matrix.inputs]), look_up)


def _rms_norm(op: Operation, rows: Tensor, weight: Tensor) -> Tensor:
    code, width = rows.code, rows.type.size(-1)
    squares = generic("...k->...", [rows], filled(code, rows.sizes[:-1], 0.0), lambda x, total: total + x * x)

    def normalize(x: Value, total: Value, factor: Value) -> Value:
        return x * (total / width + op.number("epsilon")).apply("math.rsqrt") * factor

    return generic("...k,...,k->...k", [rows, squares, weight], empty(code, rows.sizes), normalize)


def _layer_norm(op: Operation, rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    code, width = rows.code, rows.type.size(-1)
    sums = generic("...k->...", [rows], filled(code, rows.sizes[:-1], 0.0), Value.__add__)
    centred = generic("...k,...->...k", [rows, sums], empty(code, rows.sizes), lambda x, total: x - total / width)
    return _add(op, _rms_norm(op, centred, weight), bias)


def _activation(op: Operation, rows: Tensor) -> Tensor:
    return generic("...->...", [rows], empty(rows.code, rows.sizes), lambda x: activate(op.text("function"), x))


def _gated_activation(op: Operation, gate: Tensor, up: Tensor) -> Tensor:
    result = empty(gate.code, gate.sizes)
    return generic("...,...->...", [gate, up], result, lambda x, factor: activate(op.text("function"), x) * factor)


def _add(op: Operation, rows: Tensor, addend: Tensor) -> Tensor:
    equation = "...,...->..." if op.kind == "residual_add" else "...k,k->...k"
    return generic(equation, [rows, addend], empty(rows.code, rows.sizes), Value.__add__)


def _select_rows(op: Operation, rows: Tensor, chosen: Tensor) -> Tensor:
    sizes = [1, chosen.sizes[0], rows.type.size(-1)]
    return tabulate(rows.code, sizes, lambda batch, row, column: rows.at(batch, chosen.at(row), column))


def _permute_columns(op: Operation, rows: Tensor, order: Tensor) -> Tensor:
    return tabulate(rows.code, rows.sizes, lambda *index: rows.at(*index[:-1], order.at(index[-1]).to(I32)))


def _round_to_fp8(op: Operation, rows: Tensor, scale: Tensor) -> Tensor:
    return generic(
        "...->...", [rows], empty(rows.code, rows.sizes), lambda x: round_to_fp8(x / scale.at(0)) * scale.at(0)
    )


def _rotary(op: Operation, rows: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    size, turning = int(op.number("head_size")), cos.type.size(-1)

    def rotate(batch: Value, row: Value, column: Value) -> Value:
        channel, own = (column % size).min(turning - 1), rows.at(batch, row, column)
        in_first_half = channel < turning // 2
        partner = rows.at(batch, row, in_first_half.select(column + turning // 2, column - turning // 2))
        turned = in_first_half.select(-partner, partner) * sin.at(batch, row, channel)
        return (column % size < turning).select(own * cos.at(batch, row, channel) + turned, own)

    return tabulate(rows.code, rows.sizes, rotate)


def _unshared(op: Operation, tensor: Tensor) -> Tensor:
    """A copy that depends on a value which IREE cannot see through, so that it is never merged with another."""
    code = tensor.code
    one = code.value(f"util.optimization_barrier {code.constant(1, I32)} : i32", I32)
    copy = empty(code, tensor.sizes, tensor.type.element)
    return generic("...->...", [tensor], copy, lambda x: (one > 0).select(x, one.to(x.type)))


_BODIES: dict[str, Callable[..., Tensor]] = {
    "matmul": _matmul,
    "embedding": _embedding,
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
    "activation": _activation,
    "sort_slots": _sort_slots,
    "mix_slots": _mix_slots,
    "gated_activation": _gated_activation,
    "bias_add": _add,
    "residual_add": _add,
    "select_rows": _select_rows,
    "rotary": _rotary,
    "permute_columns": _permute_columns,
    "round_to_fp8": _round_to_fp8,
    "unshared": _unshared,
    "cache_write": cache_write,
    "paged_attention": paged_attention,
}


def reference_function(name: str, op: Operation) -> str:
    code = Code()
    arguments = [Tensor(code, f"%in{at}", type) for at, type in enumerate(op.operands)]
    return function_text(name, arguments, [_BODIES[op.kind](op, *arguments)], op.attribute_text)
