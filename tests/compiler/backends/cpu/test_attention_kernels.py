"""The tuned attention kernels against NumPy, on every instruction set."""

import numpy as np
import pytest

from kernel_harness import FIRST_LEVEL, SIBLINGS, Kernels
from numpy_kernels import as_stored, attention, rotary_size, rotate
from qcompile.compiler.backends.common.dispatch_groups import Heads
from qcompile.compiler.backends.cpu.attention import attend_kernel, combine_kernel, store_kernel
from qcompile.compiler.backends.cpu.isa import INSTRUCTION_SETS
from qcompile.runtime.artifact.paging import CacheShape, pages_for
from tiny import further

LENGTHS = (1100, 1, 70)
"""The first is long enough for one split to get a second segment."""
HEADS = [
    Heads(6, CacheShape(2, 64, "fp16")),
    Heads(2, CacheShape(2, 22, "fp32"), window=150, softcap=3.0),
    Heads(4, CacheShape(2, 22, "int8")),
    Heads(2, CacheShape(1, 64, "fp8")),
]


@pytest.mark.parametrize(
    ("level", "heads"),
    [
        (level, heads)
        if level == FIRST_LEVEL or (level not in SIBLINGS and heads in HEADS[::2])
        else further(level, heads)
        for level in INSTRUCTION_SETS
        for heads in HEADS
    ],
    ids=lambda each: each.stored.format if isinstance(each, Heads) else each,
)
def test_attention_over_scattered_pages(level, heads):
    leading, scale, random = (None,), 2 * heads.size**-0.5, np.random.default_rng(0)
    kernels = Kernels(
        level,
        [
            store_kernel("store", leading, heads, scale, rotary_size(heads)),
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
    angles = random.uniform(0, 6, (sum(LENGTHS), rotary_size(heads))).astype(np.float32)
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
        expected = attention(rotate(query, cos, sin)[own], *stored, scale, heads)
        np.testing.assert_allclose(together[own], expected, atol=2e-5 if format == "fp32" else 2e-3)

    last_rows = np.cumsum(LENGTHS) - 1
    np.testing.assert_array_equal(step(cache, last_rows)[1], together[last_rows])
