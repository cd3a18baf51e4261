"""More cases like those of `gpu_cases.py`, for targets with cooperative matrices."""

from functools import partial

import numpy as np

import gpu_cases
from gpu_cases import FORMATS, FP16, IN_F16, INT4, INT8, ROWS, normal, plain
from numpy_kernels import SUB_BLOCK_FORMATS, activate, random_weight, rms_norm
from qcompile.compiler.backends.common.dispatch_groups import Output, Projection
from qcompile.compiler.backends.gpu.subgroups.tiles import FEW_ROWS, MANY_ROWS, matrix_tiles_kernel, to_halves_kernel
from qcompile.compiler.weights.layout import PackedMatrix


def on_matrices_case(format, inputs, shape, script, platform, random):
    """Multiply by one matrix. With the identity as input, the result is the weights."""
    matrix = PackedMatrix(format, 150, inputs)
    packed, dense = random_weight(matrix, random)
    for rows in (normal(random, shape.height + 3, inputs), np.eye(inputs, dtype=np.float32)[-20:]):
        script.expect(script.call("matmul", *script.call("halves", rows, results=2), packed), rows @ dense.T, IN_F16)
    return [
        to_halves_kernel("halves", platform, ROWS, inputs, None),
        matrix_tiles_kernel("matmul", platform, ROWS, [plain(matrix)], shape),
    ]


def gated_on_matrices_case(shape, script, platform, random):
    """Run the norm; then gate and up with biases, the activation and the residual."""
    matrices = [PackedMatrix(INT4, 136, 330), PackedMatrix(INT8, 136, 330)]
    packed, (gate, up) = zip(*(random_weight(each, random) for each in matrices), strict=True)
    gated = [Output(tuple(Projection(each, has_bias=True) for each in matrices), "silu", has_residual=True)]
    rows = normal(random, 19, 330)
    weight = normal(random, 330)
    biases = normal(random, 2, 136)
    normed = rms_norm(rows, weight, 0.1)
    residual = 100 * normal(random, 19, 136)
    expected = activate("silu", normed @ gate.T + biases[0]) * (normed @ up.T + biases[1]) + residual
    halves = script.call("halves", rows, weight, results=2)
    script.expect(script.call("gated", *halves, *packed, *biases, residual), expected, IN_F16)
    return [
        to_halves_kernel("halves", platform, ROWS, 330, 0.1),
        matrix_tiles_kernel("gated", platform, ROWS, gated, shape),
    ]


_SHAPES = {"few": FEW_ROWS, "many": MANY_ROWS}
_MATRICES = [(INT4, 2048), (FP16, 203), *((each, 200) for each in FORMATS if each.precision not in ("fp32", "bf16"))]
_MATRICES += [(each, 512) for each in SUB_BLOCK_FORMATS]
CASES = {
    **{
        f"{format} x {inputs} for {rows} rows": partial(on_matrices_case, format, inputs, shape)
        for format, inputs in _MATRICES
        for rows, shape in _SHAPES.items()
    },
    **{f"gate for {rows} rows": partial(gated_on_matrices_case, shape) for rows, shape in _SHAPES.items()},
}
compile_case = partial(gpu_cases.compile_case, cases=CASES)
