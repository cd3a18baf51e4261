"""The tuned attention kernels against NumPy, on every instruction set."""

import numpy as np
import pytest

from attention_inputs import AttentionInputs
from kernel_harness import FIRST_LEVEL, SIBLINGS, Kernels
from numpy_kernels import rotary_size
from qcompile.compiler.backends.common.dispatch_groups import Heads
from qcompile.compiler.backends.cpu.attention import attend_kernel
from qcompile.compiler.backends.cpu.cache import CacheStore, store_kernel
from qcompile.compiler.backends.cpu.isa import INSTRUCTION_SETS
from qcompile.compiler.weights.activation_groups import FLOATS
from qcompile.runtime.artifact.paging import CacheShape
from tiers import exhaustive

LENGTHS = (1100, 1, 70)
"""The first is long enough for one split to get a second segment."""
HEADS = [
    Heads(6, CacheShape(2, 64, "fp16")),
    Heads(2, CacheShape(2, 22, "fp32"), window=150, softcap=3.0, has_sinks=True),
    Heads(4, CacheShape(2, 22, "int8")),
    Heads(2, CacheShape(1, 64, "fp8")),
]


@pytest.mark.parametrize(
    ("level", "heads"),
    [
        (level, heads)
        if level == FIRST_LEVEL or (level not in SIBLINGS and heads in HEADS[::2])
        else exhaustive(level, heads)
        for level in INSTRUCTION_SETS
        for heads in HEADS
    ],
    ids=lambda each: each.stored.format if isinstance(each, Heads) else each,
)
def test_attention_over_scattered_pages(level, heads):
    leading = (None,)
    inputs = AttentionInputs(heads, LENGTHS, np.random.default_rng(0))
    kernels = Kernels(
        level,
        [
            store_kernel("store", leading, CacheStore(heads, inputs.scale, rotary_size(heads))),
            attend_kernel("attend", INSTRUCTION_SETS[level], leading, heads, FLOATS),
        ],
    )

    def step(cache, rows):
        cache, queries, counts = kernels("store", *inputs.store_operands(rows, cache), results=3)
        *_, attended = kernels("attend", queries, counts, cache, *inputs.places(rows), *inputs.sinks, results=3)
        return cache, attended

    cache, together = step(inputs.unwritten_cache(), inputs.all_rows)
    tolerance = 2e-5 if heads.stored.format == "fp32" else 2e-3
    np.testing.assert_allclose(together, inputs.expected(), atol=tolerance)

    _, decoded = step(cache, inputs.last_rows)
    np.testing.assert_array_equal(decoded, together[inputs.last_rows])
