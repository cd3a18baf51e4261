"""The bodies of the two ops on the KV cache, in plain linalg. `runtime/artifact/paging.py` has the cache's layout."""

from qcompile.compiler.mlir.builder import F32, I8, I32, INDEX, Value
from qcompile.compiler.mlir.functions import soft_capped
from qcompile.compiler.mlir.tensors import Tensor, define_tensor, empty, filled, generic, loop_index, tabulate
from qcompile.compiler.ops.calls import Operation
from qcompile.compiler.weights.codecs import cache_codec
from qcompile.runtime.artifact.paging import KEY_RUN, PAGE_SIZE, SCALE_BYTES


def _maximum(first: Value, second: Value) -> Value:
    return first.apply("arith.maximumf", second)


def _in_row(rows: Tensor, row: Value, column: Value) -> Value:
    """Rows are numbered through all the batch."""
    batch, length = rows.sizes[:2]
    return rows.at(0, row, column) if batch == 1 else rows.at(row // length, row % length, column)


def _cache_index(is_value: Value, position: Value, channel: Value, head_size: int) -> Value:
    slot = position % PAGE_SIZE
    key_index = (slot // KEY_RUN * head_size + channel) * KEY_RUN + slot % KEY_RUN
    return is_value.equals(1).select(slot * head_size + channel, key_index)


def cache_write(
    op: Operation, cache: Tensor, key: Tensor, value: Tensor, positions: Tensor, sequences: Tensor, table: Tensor
) -> Tensor:
    code, shape, size = cache.code, op.cache, op.cache.head_size
    codec = cache_codec(shape)
    items = shape.width // PAGE_SIZE  # Of one key or value: its channels, then the bytes of any scale.
    vectors = code.index(positions.sizes[0]) * (2 * shape.heads)
    count = vectors * items

    def locate(vector: Value) -> tuple[Value, Value, Value]:
        return vector // (2 * shape.heads), vector // 2 % shape.heads, vector % 2

    def given(vector: Value, channel: Value) -> Value:
        row, head, is_value = locate(vector)
        return is_value.equals(1).select(*(_in_row(each, row, head * size + channel) for each in (value, key)))

    if shape.is_quantized:
        magnitudes = tabulate(code, [vectors, size], lambda *index: given(*index).apply("math.absf"))
        largest = generic("vd->v", [magnitudes], filled(code, [vectors], 0.0), _maximum)

    def element(index: Value) -> Value:
        vector, item = index // items, index % items
        number = given(vector, item.min(size - 1))
        if not shape.is_quantized:
            return codec.encode(number)
        step = codec.scale_for(largest.at(vector))
        scale_byte = (step.bitcast(I32) >> ((item.max(size) - size) * 8).to(I32)).to(I8)
        return (item < size).select(codec.encode(number / step), scale_byte)

    def coordinate(index: Value, axis: Value) -> Value:
        (row, head, is_value), item = locate(index // items), index % items
        position = positions.at(row).to(INDEX)
        scale_index = position % PAGE_SIZE * SCALE_BYTES + item + (shape.scale_offset - size)
        inside = (item < size).select(_cache_index(is_value, position, item, size), scale_index)
        place = table.at(sequences.at(row), position // PAGE_SIZE).to(INDEX)
        for at, other in enumerate([head, is_value, inside], 1):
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


def paged_attention(
    op: Operation,
    query: Tensor,
    cache: Tensor,
    positions: Tensor,
    sequences: Tensor,
    table: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    code, shape, size = query.code, op.cache, op.cache.head_size
    rows, heads = positions.sizes[0], query.type.size(-1) // size
    span = code.index(table.sizes[1]) * PAGE_SIZE

    def cached(is_value: int, row: Value, head: Value, position: Value, channel: Value) -> Value:
        # Later positions may hold anything, so they read the row's own instead; their weight is zero.
        position = position.min(positions.at(row).to(INDEX))
        half = table.at(sequences.at(row), position // PAGE_SIZE), head // (heads // shape.heads), code.index(is_value)
        number = cache_codec(shape).decode(cache.at(*half, _cache_index(half[2], position, channel, size)))
        if not shape.is_quantized:
            return number
        first, bits = position % PAGE_SIZE * SCALE_BYTES + shape.scale_offset, code.constant(0, I32)
        for byte in range(SCALE_BYTES):
            bits |= (cache.at(*half, first + byte).to(I32) & 0xFF) << 8 * byte
        return number * bits.bitcast(F32)

    def add_product(_: Value, total: Value) -> Value:
        row, head, position, channel = (loop_index(code, at) for at in range(4))
        return total + _in_row(query, row, head * size + channel) * cached(0, row, head, position, channel)

    def mask(score: Value, own: Value) -> Value:
        position, window = loop_index(code, 2), int(op.number("window"))
        is_seen = position <= own.to(INDEX)
        score = soft_capped(score * op.number("scale"), op.number("softcap"))
        score = score + _in_row(bias, loop_index(code, 0), position) if bias else score
        return (is_seen & (position + window > own.to(INDEX)) if window else is_seen).select(score, -1e30)

    def weigh(score: Value, largest: Value) -> Value:
        return (score < -5e29).select(score.like(0.0), (score - largest).apply("math.exp"))

    def average(batch: Value, row: Value, at: Value) -> Value:
        row = batch * query.sizes[1] + row
        return mixed.at(row, at // size, at % size) / sums.at(row, at // size).max(1e-30)

    def add_value(weight: Value, total: Value) -> Value:
        row, head, channel, position = (loop_index(code, at) for at in range(4))
        return total + weight * cached(1, row, head, position, channel)

    channels = filled(code, [size], 0.0)  # Only its shape matters: it gives the sum its range.
    scores = generic("d->rhp", [channels], filled(code, [rows, heads, span], 0.0), add_product)
    scores = generic("rhp,r->rhp", [scores, positions], empty(code, [rows, heads, span]), mask)
    largest = generic("rhp->rh", [scores], filled(code, [rows, heads], -1e30), _maximum)
    weights = generic("rhp,rh->rhp", [scores, largest], empty(code, [rows, heads, span]), weigh)
    sums = generic("rhp->rh", [weights], filled(code, [rows, heads], 0.0), Value.__add__)
    mixed = generic("rhp->rhd", [weights], filled(code, [rows, heads, size], 0.0), add_value)
    return tabulate(code, query.sizes, average)
