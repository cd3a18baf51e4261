"""Each tensor-core kernel beside NumPy. A case writes a `Script`, and returns the kernels that it calls.

Shapes and tilings are given outright, so that small sizes take the paths that large models do.
"""

from functools import partial

import numpy as np

import gpu_cases
from attention_inputs import AttentionInputs
from gpu_cases import FP16, INT4, INT8, ROWS, normal, plain
from numpy_kernels import NARROW_FORMATS, SUB_BLOCK_FORMATS, activate, random_weight, rms_norm, rotary_size
from qcompile.compiler.backends.common.dispatch_groups import Heads, Output, Projection
from qcompile.compiler.backends.gpu.common.experts import expert_tiles_kernel, sort_slots_kernel
from qcompile.compiler.backends.gpu.tensor_cores.activations import pack_kernel
from qcompile.compiler.backends.gpu.tensor_cores.attention import (
    Rotation,
    attend_rows_kernel,
    attend_tiles_kernel,
    blocks_per_row,
    can_pack_result,
    counters_kernel,
)
from qcompile.compiler.backends.gpu.tensor_cores.cache import store_kernel
from qcompile.compiler.backends.gpu.tensor_cores.matmul import matmul_kernel
from qcompile.compiler.backends.gpu.tensor_cores.matvec import MatvecShape, matvec_kernel, matvec_shape
from qcompile.compiler.backends.gpu.tensor_cores.tiling import Tiling, choose_tiling
from qcompile.compiler.backends.gpu.tensor_cores.weights import operand_element
from qcompile.compiler.mlir.builder import BF16, F16
from qcompile.compiler.weights.layout import PackedMatrix
from qcompile.runtime.artifact.formats import WeightFormat
from qcompile.runtime.artifact.paging import CacheShape

TOLERANCES = {F16: 1.5e-3, BF16: 8e-3}
SMALL_MATVEC = MatvecShape(warps=2, steps_in_flight=1, passes=2, panels=2, resident_blocks=1)
SMALL_TILING = Tiling(height=8, panels=2, across=2, along=2, weight_stages=1, input_stages=3)


def format_case(format, inputs, script, platform, random, scale=1.0):
    """Multiply by one matrix. With the identity as input, the result is each weight on its own."""
    matrix = PackedMatrix(format, 41, inputs)
    packed, dense = random_weight(matrix, random, scale)
    outputs = [plain(matrix)]
    element = operand_element(matrix)
    rows = normal(random, 3, inputs)
    identity = np.eye(inputs, dtype=np.float32)
    script.expect(script.call("matvec", rows, packed), rows @ dense.T, TOLERANCES[element])
    script.expect(script.call("matmul", *script.call("pack", identity, results=2), packed), dense.T, 1e-3)
    return [
        matvec_kernel("matvec", platform, ROWS, outputs, None, SMALL_MATVEC if inputs < 256 else matvec_shape(outputs)),
        pack_kernel("pack", platform, ROWS, inputs, element, None),
        matmul_kernel("matmul", platform, ROWS, outputs, True, SMALL_TILING),
    ]


def multiply(script, platform, name, outputs, height, rows, *operands, norm=(), epsilon=None):
    """Call the kernels that a model would get for that many rows at a time. Returns them, and the results."""
    if height == 1:
        kernels = [matvec_kernel(name, platform, ROWS, outputs, epsilon, matvec_shape(outputs))]
        return kernels, script.call(name, rows, *norm, *operands, results=len(outputs))
    kernels = [
        pack_kernel(f"pack_{name}", platform, ROWS, outputs[0].projections[0].matrix.inputs, F16, epsilon),
        matmul_kernel(name, platform, ROWS, outputs, True, choose_tiling(outputs, height)),
    ]
    packed = script.call(f"pack_{name}", rows, *norm, results=2)
    return kernels, script.call(name, *packed, *operands, results=len(outputs))


def siblings_case(height, count, script, platform, random):
    """Multiply by three matrices at once, of which the first and the last share their code.

    The rows are long enough for every stage of a pipeline.
    """
    matrices = [PackedMatrix(INT4, 36, 4500), PackedMatrix(INT8, 16, 4500), PackedMatrix(INT4, 23, 4500)]
    packed, dense = zip(*(random_weight(matrix, random) for matrix in matrices), strict=True)
    rows = normal(random, count, 4500)
    kernels, results = multiply(script, platform, "siblings", list(map(plain, matrices)), height, rows, *packed)
    for found, weights in zip(results, dense, strict=True):
        script.expect(found, rows @ weights.T, TOLERANCES[F16])
    return kernels


def mlp_case(activation, width, height, count, script, platform, random):
    """Run an MLP: the norm, gate and up with biases, and the activation; then down with the residual.

    The inputs of both are far past f16's largest.
    """
    matrices = [PackedMatrix(INT4, 136, width), PackedMatrix(INT4, 136, width), PackedMatrix(INT4, width, 136)]
    (gate_packed, gate), (up_packed, up), (down_packed, down) = (random_weight(each, random) for each in matrices)
    gated = [Output(tuple(Projection(each, has_bias=True) for each in matrices[:2]), activation)]
    last = [Output((Projection(matrices[2]),), has_residual=True)]
    rows = 1e7 * normal(random, count, width)
    weight = normal(random, width)
    biases = normal(random, 2, 136)
    biases[1] *= np.where(np.arange(136) % 9, 1, 1e6).astype(np.float32)
    normed = rms_norm(rows, weight, 1e13)
    hidden = activate(activation, normed @ gate.T + biases[0]) * (normed @ up.T + biases[1])
    operands = gate_packed, up_packed, *biases
    first, found = multiply(script, platform, "gated", gated, height, rows, *operands, norm=[weight], epsilon=1e13)
    second, found = multiply(script, platform, "down", last, height, found, down_packed, rows)
    script.expect(found, hidden @ down.T + rows, TOLERANCES[F16])
    return first + second


def large_rows_case(script, platform, random):
    """Rows far outside f16's range, on either side, keep their digits."""
    matrix = PackedMatrix(INT4, 16, 128)
    packed, dense = random_weight(matrix, random)
    base = normal(random, 1, 128)
    kernels = {}
    for height in (1, 8):
        for size in (1e-20, 1e30, 0):
            kernels[height], found = multiply(
                script, platform, f"by{height}", [plain(matrix)], height, base * size, packed
            )
            script.expect(found, base * size @ dense.T, TOLERANCES[F16])
    return kernels[1] + kernels[8]


def experts_case(script, platform, random):
    """Multiply by experts with no rows, with one, and with several tiles of them."""
    one = PackedMatrix(INT4, 40, 128)
    packed, dense = zip(*(random_weight(one, random) for _ in range(6)), strict=True)
    stack = np.concatenate(packed)
    outputs = [plain(PackedMatrix(INT4, 40, 128, experts=6))]
    experts = np.repeat(np.int32([1, 2, 4]), [19, 1, 8])
    rows = normal(random, len(experts), 128)
    expected = np.einsum("rk,rnk->rn", rows, np.array(dense)[experts])
    inputs = *script.call("pack", rows, results=2), script.call("tiles", experts)
    script.expect(script.call("grouped", *inputs, stack), expected, TOLERANCES[F16])
    script.expect(script.call("each", rows[18:21], experts[18:21], stack), expected[18:21], TOLERANCES[F16])
    return [
        pack_kernel("pack", platform, ROWS, 128, F16, None),
        expert_tiles_kernel("tiles", platform, ROWS, 6, SMALL_TILING.height),
        matmul_kernel("grouped", platform, ROWS, outputs, True, SMALL_TILING),
        matvec_kernel("each", platform, ROWS, outputs, None, matvec_shape(outputs)),
    ]


def sorting_case(script, platform, random):
    """Few slots leave most threads idle, and many give each several. The last expert is never chosen."""
    for rows in (1, 150):
        choices = random.integers(0, 6, (rows, 3), np.int32)
        slots = choices.ravel().argsort(kind="stable")
        script.expect(script.call("sort", choices), np.stack([slots.argsort(), slots // 3, choices.ravel()[slots]]), 0)
    return [sort_slots_kernel("sort", platform, 3, 7)]


def attention_case(heads, lengths, script, platform, random):
    """Prefill all but each sequence's last row in one step, and then decode the last rows twice.

    They are decoded by the fused kernel, and by the kernel for few rows. Past 256 positions, both split a sequence.
    """
    # A quantized cache holds what f16 cannot, and the queries then pass f16's range too.
    imbalance = 1e7 if heads.stored.is_quantized else 1.0
    inputs = AttentionInputs(heads, lengths, random, imbalance)
    expected = inputs.expected()
    scale = inputs.scale
    last = inputs.last_rows
    earlier = np.setdiff1d(inputs.all_rows, last)

    cache, queries = script.call("store", *inputs.store_operands(earlier, inputs.unwritten_cache()), results=2)
    script.expect(script.call("tiles", queries, cache, *inputs.places(earlier), *inputs.sinks), expected[earlier], 3e-3)

    counters = script.call("counters", inputs.positions[last])
    cache, counters, found, _ = script.call(
        "fused", *inputs.store_operands(last, cache), *inputs.sinks, counters, results=4
    )
    script.expect(found, expected[last], 3e-3)

    is_packed = can_pack_result(heads)
    cache, queries = script.call("store", *inputs.store_operands(last, cache), results=2)
    counters, found, _ = script.call("rows", queries, cache, *inputs.places(last), *inputs.sinks, counters, results=3)
    script.expect(counters, np.zeros((len(last), blocks_per_row(heads))), 0)
    kernels = [
        store_kernel("store", platform, ROWS, heads, scale, rotary_size(heads)),
        attend_tiles_kernel("tiles", platform, ROWS, heads, None, False),
        counters_kernel("counters", platform, ROWS, blocks_per_row(heads)),
        attend_rows_kernel("fused", platform, ROWS, heads, Rotation(scale, rotary_size(heads)), None, False),
        attend_rows_kernel("rows", platform, ROWS, heads, None, None, is_packed),
    ]
    if not is_packed:
        script.expect(found, expected[last], 3e-3)
        return kernels
    matrix = PackedMatrix(INT4, 16, heads.queries * heads.size)
    packed, dense = random_weight(matrix, random)
    script.expect(script.call("project", found, packed), expected[last] @ dense.T, 3e-3)
    return [*kernels, matmul_kernel("project", platform, ROWS, [plain(matrix)], False, SMALL_TILING)]


_FORMATS = [
    INT4,
    INT8,
    FP16,
    WeightFormat("bf16"),
    WeightFormat("nf4", 64, scale_type="e5m3"),
    WeightFormat("int4", 32, "float"),
    WeightFormat("int4", 96, "none", "bf16"),
    WeightFormat("int8", 128, "float"),
    WeightFormat.per_row("w8a8", 203),
    WeightFormat.per_row("fp8", 203),
    WeightFormat("fp8", 128, scale_type="fp32"),
    *NARROW_FORMATS,
]
_ATTENTIONS = [
    (Heads(6, CacheShape(2, 64, "fp16")), (70, 1, 3, 18)),
    (Heads(1, CacheShape(1, 32, "fp16")), (600, 2, 258)),
    (Heads(2, CacheShape(2, 128, "fp16")), (40, 2)),
    (Heads(12, CacheShape(1, 48, "fp16"), window=50, softcap=3.0, has_sinks=True), (90, 5)),
    (Heads(1, CacheShape(1, 256, "fp16")), (20, 2)),
    (Heads(4, CacheShape(2, 32, "int8")), (70, 2)),
    (Heads(2, CacheShape(1, 128, "fp8")), (30, 2)),
]
CASES = {
    **{f"{each} x 203": partial(format_case, each, 203) for each in _FORMATS},
    **{f"{each} x 512": partial(format_case, each, 512) for each in SUB_BLOCK_FORMATS},
    "fp16 x 192": partial(format_case, FP16, 192),
    "subnormal f16 scales": partial(format_case, INT8, 128, scale=2**-9),
    "tiny f32 scales": partial(format_case, WeightFormat.per_row("w8a8", 128), 128, scale=0.7 * 2**-10),
    **{f"siblings by {height}": partial(siblings_case, height, count) for height, count in ((1, 1), (8, 5), (32, 33))},
    "siblings in prefill": partial(siblings_case, 128, 9),
    "mlp by 1": partial(mlp_case, "silu", 200, 1, 2),
    "mlp by 8": partial(mlp_case, "gelu", 202, 8, 11),
    "mlp in prefill": partial(mlp_case, "silu", 200, 128, 70),
    "large and small rows": large_rows_case,
    "experts": experts_case,
    "sorting slots": sorting_case,
    **{
        f"attention {heads.size} wide in {heads.stored.format}": partial(attention_case, heads, lengths)
        for heads, lengths in _ATTENTIONS
    },
}


def compile_case(name, target, dump_to=None):
    """Compile a case, and return its vmfb and its script. The target must have tensor cores."""
    return gpu_cases.compile_case(name, target, dump_to, CASES)
