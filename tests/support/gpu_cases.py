"""Each GPU kernel beside NumPy. A case writes a `Script`, and returns the kernels that it calls."""

from functools import partial

import numpy as np

from attention_inputs import AttentionInputs
from gpu_runner import Script
from kernel_harness import kernel_module
from numpy_kernels import NARROW_FORMATS, SUB_BLOCK_FORMATS, activate, random_weight, rms_norm, rotary_size
from qcompile.compiler.backends.build import compile_vmfb, iree_flags_for
from qcompile.compiler.backends.common.dispatch_groups import Heads, Output, Projection
from qcompile.compiler.backends.gpu.common.experts import expert_tiles_kernel
from qcompile.compiler.backends.gpu.matmul import matmul_kernel, matvec_kernel, merging_matvec_kernel
from qcompile.compiler.backends.gpu.portable.attention import attend_kernel, combine_kernel, store_kernel
from qcompile.compiler.backends.gpu.portable.rows import embedding_kernel, rms_norm_kernel
from qcompile.compiler.backends.gpu.subgroups.attention import (
    attends_on_subgroups,
    store_and_attend_kernel,
    subgroup_attend_kernel,
)
from qcompile.compiler.backends.gpu.subgroups.tiles import FEW_ROWS, matrix_tiles_kernel, to_halves_kernel
from qcompile.compiler.weights.layout import PackedMatrix
from qcompile.runtime.artifact.formats import WeightFormat
from qcompile.runtime.artifact.paging import CacheShape

ROWS = (None,)
"""The leading dimensions of every kernel here: any number of rows."""

# Tolerances, as shares of the largest expected value.
EXACT = 1e-5
IN_F16 = 2e-3

INT4 = WeightFormat("int4", 64, "int")
INT8 = WeightFormat("int8", 64, "int")
FP16 = WeightFormat("fp16")
NF4 = WeightFormat("nf4", 64, scale_type="e5m3")


def normal(random, *shape):
    return random.normal(size=shape).astype(np.float32)


def plain(matrix):
    """Return the output that is just the product with `matrix`: no bias, activation or residual."""
    return Output((Projection(matrix),))


def matvec_tolerance(platform):
    return IN_F16 if platform.has_half_arithmetic else EXACT


def matrix_case(format, outputs, inputs, script, platform, random, scale=1.0):
    matrix = PackedMatrix(format, outputs, inputs)
    packed, dense = random_weight(matrix, random, scale)
    products = [plain(matrix)]
    rows = normal(random, 79, inputs)
    tokens = np.int32([0, 1, outputs - 1, 18, 39])
    script.expect(script.call("lookup", tokens, packed), dense[tokens], 1e-6)
    script.expect(script.call("matvec", rows[:6], packed), rows[:6] @ dense.T, matvec_tolerance(platform))
    script.expect(script.call("matmul", rows, packed), rows @ dense.T, EXACT)
    if inputs < 1000:
        identity = np.eye(inputs, dtype=np.float32)
        script.expect(script.call("matmul", identity, packed), dense.T, EXACT)
    return [
        embedding_kernel("lookup", platform, ROWS, matrix),
        matvec_kernel("matvec", platform, ROWS, products, 4 if format in (INT4, FP16) else 1, None),
        matmul_kernel("matmul", platform, ROWS, products),
    ]


def siblings_case(script, platform, random):
    matrices = [PackedMatrix(INT4, 100, 200), PackedMatrix(INT8, 24, 200), PackedMatrix(FP16, 70, 200)]
    packed, dense = zip(*(random_weight(matrix, random) for matrix in matrices), strict=True)
    outputs = list(map(plain, matrices))
    rows = normal(random, 5, 200)
    for name, tolerance in (("matvec", matvec_tolerance(platform)), ("matmul", EXACT)):
        for found, weights in zip(script.call(name, rows, *packed, results=3), dense, strict=True):
            script.expect(found, rows @ weights.T, tolerance)
    return [matvec_kernel("matvec", platform, ROWS, outputs, 1, None), matmul_kernel("matmul", platform, ROWS, outputs)]


def mlp_case(activation, width, height, script, platform, random):
    """Run an MLP: the norm, gate and up with biases, and the activation; then down with the residual.

    `height` is the number of rows that the matvec kernels take at once. With 0, the matmul kernels run.
    """
    matrices = [PackedMatrix(INT4, 136, width), PackedMatrix(INT8, 136, width), PackedMatrix(INT4, width, 136)]
    (gate_packed, gate), (up_packed, up), (down_packed, down) = (random_weight(each, random) for each in matrices)
    gated = [Output(tuple(Projection(each, has_bias=True) for each in matrices[:2]), activation)]
    last = [Output((Projection(matrices[2]),), has_residual=True)]
    rows = normal(random, 11, width)
    weight = normal(random, width)
    biases = normal(random, 2, 136)
    normed = rms_norm(rows, weight, 0.1)
    expected = (activate(activation, normed @ gate.T + biases[0]) * (normed @ up.T + biases[1])) @ down.T + rows * 100
    if height:
        hidden = script.call("gated", rows, weight, gate_packed, up_packed, *biases)
        kernels = [
            matvec_kernel("gated", platform, ROWS, gated, height, 0.1),
            matvec_kernel("down", platform, ROWS, last, height, None),
        ]
    else:
        hidden = script.call("gated", script.call("norm", rows, weight), gate_packed, up_packed, *biases)
        kernels = [
            rms_norm_kernel("norm", platform, ROWS, width, 0.1),
            matmul_kernel("gated", platform, ROWS, gated),
            matmul_kernel("down", platform, ROWS, last),
        ]
    tolerance = matvec_tolerance(platform) if height else EXACT
    script.expect(script.call("down", hidden, down_packed, rows * 100), expected, tolerance)
    return kernels


def experts_case(script, platform, random):
    """Multiply by experts that have 0, 1, 0, 5 and 18 rows."""
    counts = [0, 1, 0, 5, 18]
    matrix = PackedMatrix(INT4, 70, 128, experts=len(counts))
    packed, dense = zip(*(random_weight(PackedMatrix(INT4, 70, 128), random) for _ in counts), strict=True)
    packed = np.concatenate(packed)
    outputs = [plain(matrix)]
    experts = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    rows = normal(random, len(experts), 128)
    expected = np.einsum("ri,roi->ro", rows, np.array(dense)[experts])
    if platform.matrix_size:
        inputs = [*script.call("halves", rows, results=2), script.call("tiles", experts)]
        script.expect(script.call("grouped", *inputs, packed), expected, IN_F16)
        return [
            expert_tiles_kernel("tiles", platform, ROWS, len(counts), FEW_ROWS.height),
            to_halves_kernel("halves", platform, ROWS, 128, None),
            matrix_tiles_kernel("grouped", platform, ROWS, outputs, FEW_ROWS),
        ]
    tolerance = matvec_tolerance(platform)
    script.expect(script.call("single", rows, experts, packed), expected, tolerance)
    script.expect(script.call("grouped", rows, script.call("tiles", experts), packed), expected, tolerance)
    return [
        expert_tiles_kernel("tiles", platform, ROWS, len(counts), 4),
        matvec_kernel("single", platform, ROWS, outputs, 1, None),
        matvec_kernel("grouped", platform, ROWS, outputs, 4, None),
    ]


def extremes_case(script, platform, random):
    """Multiply activations far outside f16's range. The largest codes times equal activations make the largest sums."""
    matrix = PackedMatrix(WeightFormat("int8", 64, "int"), 40, 2100)
    packed, dense = random_weight(matrix, random)
    kernels = [matvec_kernel("matvec", platform, ROWS, [plain(matrix)], 1, None)]
    if platform.matrix_size:
        kernels.append(to_halves_kernel("halves", platform, ROWS, matrix.inputs, None))
        kernels.append(matrix_tiles_kernel("matmul", platform, ROWS, [plain(matrix)], FEW_ROWS))
    row = normal(random, 1, matrix.inputs)
    with_outlier = row.copy()
    with_outlier[0, 77] = 3e5
    for rows in (row * 1e20, row * 1e-20, row * 0, with_outlier, np.full_like(row, 2**20 - 1)):
        script.expect(script.call("matvec", rows, packed), rows @ dense.T, 2 * IN_F16)
        if platform.matrix_size:
            halves = script.call("halves", rows, results=2)
            script.expect(script.call("matmul", *halves, packed), rows @ dense.T, IN_F16)
    return kernels


def attention_case(heads, script, platform, random, lengths=(130, 1, 70)):
    """Attend to all rows at once, and then to each sequence's last row again, in two splits."""
    inputs = AttentionInputs(heads, lengths, random)
    expected = inputs.expected()
    scale = inputs.scale
    last = inputs.last_rows
    tolerance = EXACT if heads.stored.format == "fp32" else 1e-3

    cache, queries = script.call("store", *inputs.store_operands(inputs.all_rows, inputs.unwritten_cache()), results=2)
    script.expect(
        script.call("attend", queries, cache, *inputs.places(inputs.all_rows), *inputs.sinks), expected, tolerance
    )

    cache, queries = script.call("store", *inputs.store_operands(last, cache), results=2)
    partials = script.call("split", queries, cache, *inputs.places(last), *inputs.sinks)
    script.expect(script.call("combine", partials), expected[last], tolerance)

    attend = subgroup_attend_kernel if attends_on_subgroups(platform, heads) else attend_kernel
    kernels = [
        store_kernel("store", platform, ROWS, heads, scale, rotary_size(heads)),
        attend("attend", platform, ROWS, heads, 1),
        attend("split", platform, ROWS, heads, 2),
        combine_kernel("combine", platform, ROWS, heads, 2),
    ]
    if attend is attend_kernel:
        return kernels

    # Decoding: each sequence's last two rows in turn, so that the second reads what the first has written.
    before_last = last[np.array(lengths) > 1] - 1
    earlier = np.setdiff1d(inputs.all_rows, [*before_last, *last])
    cache, _ = script.call("store", *inputs.store_operands(earlier, inputs.unwritten_cache()), results=2)
    for rows in (before_last, last):
        cache, partials = script.call("decode", *inputs.store_operands(rows, cache), *inputs.sinks, results=2)
        script.expect(script.call("combine", partials), expected[rows], tolerance)
    matrix = PackedMatrix(INT4, 24, expected.shape[1])
    packed, dense = random_weight(matrix, random)
    script.expect(script.call("merge", partials, packed), expected[last] @ dense.T, IN_F16)
    return [
        *kernels,
        store_and_attend_kernel("decode", platform, ROWS, heads, scale, rotary_size(heads), 2),
        merging_matvec_kernel("merge", platform, ROWS, [plain(matrix)], heads, 2),
    ]


FORMATS = [
    WeightFormat("int4", 32, "float"),
    WeightFormat("int4", 24, "none", "bf16"),
    WeightFormat("int8", 128, "float"),
    WeightFormat.per_row("w8a8", 200),
    WeightFormat.per_row("fp8", 200),
    NF4,
    WeightFormat("bf16"),
    WeightFormat("fp32"),
    *NARROW_FORMATS,
]
_HEADS = [
    Heads(6, CacheShape(2, 64, "fp16")),
    Heads(1, CacheShape(1, 160, "fp16")),
    Heads(8, CacheShape(1, 22, "fp32"), window=50, softcap=3.0, has_sinks=True),
    Heads(4, CacheShape(2, 20, "int8")),
    Heads(2, CacheShape(1, 64, "fp8")),
    Heads(2, CacheShape(1, 32, "int8"), window=50, softcap=3.0, has_sinks=True),
]
CASES = {
    **{f"{each.precision} 40 x 4096": partial(matrix_case, each, 40, 4096) for each in (INT4, INT8, FP16)},
    **{f"{each.precision} 100 x 203": partial(matrix_case, each, 100, 203) for each in (INT4, FP16)},
    **{f"{each} 100 x 200": partial(matrix_case, each, 100, 200) for each in FORMATS},
    **{f"{each} 40 x 512": partial(matrix_case, each, 40, 512) for each in SUB_BLOCK_FORMATS},
    "subnormal scales": partial(matrix_case, INT8, 40, 64, scale=2**-9),
    "siblings": siblings_case,
    "mlp for one row": partial(mlp_case, "silu", 200, 1),
    "mlp for few rows": partial(mlp_case, "gelu", 202, 4),
    "mlp for many rows": partial(mlp_case, "silu", 200, 0),
    **{f"attention {each.size} wide in {each.stored.format}": partial(attention_case, each) for each in _HEADS},
    "attention 128 wide and 321 deep": partial(attention_case, Heads(1, CacheShape(1, 128, "fp16")), lengths=(321, 2)),
    "experts in groups": experts_case,
    "extreme activations": extremes_case,
}


def compile_case(name, target, dump_to=None, cases=CASES):
    """Compile a case with the flags of a real build, and return its vmfb and its script."""
    script = Script()
    kernels = cases[name](script, target.platform, np.random.default_rng(0))
    vmfb = compile_vmfb(kernel_module(kernels), iree_flags_for(target), dump_to)[0]
    return vmfb, script
