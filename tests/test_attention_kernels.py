"""The tuned attention kernels against NumPy, on every instruction set."""

import ml_dtypes
import numpy as np
import pytest

from kernel_harness import Kernels
from qcompile.compiler.cpu.attention import Heads, attend_kernel, combine_kernel, store_kernel
from qcompile.compiler.cpu.isa import INSTRUCTION_SETS
from qcompile.runtime.paging import CacheShape, pages_for

LENGTHS = (1100, 1, 70)
"""The first is long enough for one split to get a second segment."""
HEADS = [
    Heads(6, CacheShape(2, 64, "fp16")),
    Heads(2, CacheShape(2, 22, "fp32")),
    Heads(4, CacheShape(2, 22, "int8")),
    Heads(2, CacheShape(1, 64, "fp8")),
]


def as_stored(rows, format):
    if format not in ("int8", "fp8"):
        return rows.astype(format.replace("fp", "float"))
    step = np.abs(rows).max(-1, keepdims=True) / (127 if format == "int8" else 448)
    return (np.rint(rows / step) if format == "int8" else (rows / step).astype(ml_dtypes.float8_e4m3fn)) * step


def rotate(rows, cos, sin):
    first, second = np.split(rows, 2, axis=-1)
    return rows * cos[:, None] + np.concatenate([-second, first], axis=-1) * sin[:, None]


def attention(query, key, value, scale):
    key, value = (each.repeat(query.shape[1] // each.shape[1], axis=1).astype(float) for each in (key, value))
    scores = query.transpose(1, 0, 2) @ key.transpose(1, 2, 0) * scale
    weights = np.exp(scores - scores.max(-1, keepdims=True)) * np.tri(len(query))
    mixed = weights / weights.sum(-1, keepdims=True) @ value.transpose(1, 0, 2)
    return mixed.transpose(1, 0, 2).reshape(len(query), -1)


@pytest.mark.parametrize("level", INSTRUCTION_SETS)
@pytest.mark.parametrize("heads", HEADS, ids=lambda heads: heads.stored.format)
def test_attention_over_scattered_pages(level, heads):
    leading, scale, random = (None,), 2 * heads.size**-0.5, np.random.default_rng(0)
    kernels = Kernels(
        level,
        [
            store_kernel("store", leading, heads, scale, True),
            attend_kernel("attend", INSTRUCTION_SETS[level], leading, heads),
            combine_kernel("combine", leading, heads, 0),
        ],
    )
    sequences = np.repeat(np.arange(len(LENGTHS), dtype=np.int32), LENGTHS)
    positions = np.concatenate([np.arange(length, dtype=np.int32) for length in LENGTHS])
    pages = len(LENGTHS) * pages_for(max(LENGTHS))
    table = random.permutation(pages).astype(np.int32).reshape(len(LENGTHS), -1)
    query, key, value = (
        random.normal(size=(sum(LENGTHS), count, heads.size)).astype(np.float32)
        for count in (heads.queries, heads.kv, heads.kv)
    )
    angles = random.uniform(0, 6, (sum(LENGTHS), heads.size)).astype(np.float32)
    cos, sin = np.cos(angles), np.sin(angles)
    format = heads.stored.format

    def step(cache, rows):
        places = positions[rows], sequences[rows], table
        operands = (each[rows].reshape(len(rows), -1) for each in (query, key, value, cos, sin))
        cache, queries = kernels("store", *operands, cache, *places, results=2)
        return cache, kernels("combine", kernels("attend", queries, cache, *places), positions[rows])

    # Memory that no row has written may hold anything.
    empty = np.full(heads.stored.dimensions(pages), -1 if heads.stored.is_quantized else np.nan, heads.stored.dtype)
    cache, together = step(empty, np.arange(sum(LENGTHS)))
    for sequence in range(len(LENGTHS)):
        own = sequences == sequence
        stored = as_stored(rotate(key, cos, sin)[own], format), as_stored(value[own], format)
        expected = attention(rotate(query, cos, sin)[own], *stored, scale)
        np.testing.assert_allclose(together[own], expected, atol=2e-5 if format == "fp32" else 2e-3)

    last_rows = np.cumsum(LENGTHS) - 1
    np.testing.assert_array_equal(step(cache, last_rows)[1], together[last_rows])
