"""The tuned matmul and norm kernels against NumPy, on every instruction set."""

from dataclasses import replace
from functools import partial

import ml_dtypes
import numpy as np
import pytest

import numpy_kernels
from kernel_harness import FIRST_LEVEL, LEVELS, SIBLINGS, Kernels
from numpy_kernels import activate, rms_norm
from qcompile.compiler.backends.common.dispatch_groups import Output, Projection
from qcompile.compiler.backends.cpu.activations import quantize_kernel, round_to_fp8_kernel
from qcompile.compiler.backends.cpu.endings import NextNorm
from qcompile.compiler.backends.cpu.isa import INSTRUCTION_SETS
from qcompile.compiler.backends.cpu.matmul import matmul_kernel
from qcompile.compiler.backends.cpu.norms import norm_start_kernel
from qcompile.compiler.weights.activation_groups import RowForm
from qcompile.compiler.weights.codecs import Nf4Codec
from qcompile.compiler.weights.layout import PackedMatrix
from qcompile.runtime.artifact.formats import WeightFormat
from tiers import exhaustive

INT4, INT8 = WeightFormat("int4", 64, "int"), WeightFormat("int8", 64, "int")
OUTPUTS, INPUTS, ROWS = 100, 200, (None,)
NF4 = WeightFormat("nf4", 64, scale_type="e5m3")
FORMATS = [
    INT4,
    WeightFormat("int4", 32, "float"),
    WeightFormat("int4", 128, "none"),
    INT8,
    WeightFormat("int8", 32, "none"),
    WeightFormat("int8", 128, "float"),
    WeightFormat("int4", 256, "int", "bf16"),
    WeightFormat.per_row("w8a8", INPUTS),
    WeightFormat.per_row("fp8", INPUTS),
    WeightFormat("fp8", 32, scale_type="bf16"),
    NF4,
    WeightFormat("fp16"),
]
MORE_FORMATS = [*numpy_kernels.NARROW_FORMATS, *numpy_kernels.SUB_BLOCK_FORMATS]
"""A compile of a GGUF file with every type takes these through the first level in each run."""


random_weight = partial(numpy_kernels.random_weight, nf4_values=np.rint(np.array(Nf4Codec.values) * 127) / 127)
"""A CPU multiplies nf4 as int8."""


def bounded_scale(groups):
    """The least scale at which a pair's magnitudes add up to 127, and those behind one 16-bit sum to 248."""
    pairs = np.abs(groups).reshape(*groups.shape[:2], -1, 4, 2, 2).sum(-1)  # Runs, their quads, and halves of a quad.
    return np.maximum(pairs.max((2, 3, 4)) / 127, pairs.sum(3).max((2, 3)) / 248)[..., None]


def paired_scale(groups):
    """Of both signs, the scale nearest to 0 at which every code is from -128 to 112."""
    positive, negative = (np.maximum(side / -128, side / 112).max(-1, keepdims=True) for side in (groups, -groups))
    return np.where(positive <= negative, positive, -negative)


def rounded(rows, form):
    """Rows as a matmul sees them: in int8, with a scale for each group."""
    if not form.group_size:
        return rows
    padded = np.pad(rows, ((0, 0), (0, -rows.shape[1] % form.group_size)))
    groups = padded.reshape(len(rows), -1, form.group_size).astype(np.float64)
    if form.is_paired:
        scale = paired_scale(groups)
    elif form.is_bounded:
        scale = bounded_scale(groups)
    else:
        scale = np.abs(groups).max(-1, keepdims=True) / 127
    scale[scale == 0] = 1
    return (np.rint(groups / scale) * scale).reshape(len(rows), -1)[:, : rows.shape[1]]


def int4_form(level, group_size=64):
    return INSTRUCTION_SETS[level].input_form(WeightFormat("int4", group_size, "int"))


def assert_close(found, expected, tolerance):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def plain_matmul(level, matrix, bounded=False):
    isa = INSTRUCTION_SETS[level] if bounded else replace(INSTRUCTION_SETS[level], bounded_dot=None)
    form = isa.input_form(matrix.format)
    texts = [matmul_kernel("matmul", isa, ROWS, [Output((Projection(matrix),))])]
    if not form.group_size:
        return partial(Kernels(level, texts), "matmul")
    kernels = Kernels(level, [*texts, quantize_kernel("quantize", ROWS, matrix.inputs, form)])
    return lambda rows, packed: kernels("matmul", kernels("quantize", rows), packed)


@pytest.fixture(params=LEVELS)
def level(request):
    return request.param


on_the_first_level = pytest.mark.parametrize(
    "level", [each if each == FIRST_LEVEL else exhaustive(each) for each in INSTRUCTION_SETS]
)


def matmul_cases():
    """A format is the same code on every level: each runs on the first that this CPU has, and the main ones on all."""
    for level in INSTRUCTION_SETS:
        for format in FORMATS + MORE_FORMATS:
            usual = level == FIRST_LEVEL and format in FORMATS
            usual |= format in (INT4, INT8) or (format == NF4 and level not in SIBLINGS)
            usual |= level == "avx2" and format.precision in ("int3", "q6_k") and format.group_size != 128
            usual &= level != "amx"  # test_amx.py has its usual cases.
            usual &= level != "avx512-zen" or format == INT4  # Wider codes take the kernels of avx512-vnni.
            yield pytest.param(level, format, marks=[] if usual else pytest.mark.exhaustive, id=f"{level}-{format}")


@pytest.mark.parametrize(("level", "format"), list(matmul_cases()))
def test_matmul(level, format):
    inputs = 2 * format.group_size if format.sub_blocks else INPUTS
    random = np.random.default_rng(0)
    matrix = PackedMatrix(format, OUTPUTS, inputs)
    form = replace(INSTRUCTION_SETS[level].input_form(format), is_bounded=False)
    multiply = plain_matmul(level, matrix)
    packed, dense = random_weight(matrix, random)

    # 79 rows are two tasks, the second with a short last tile. Rows of equal extremes would saturate a 16-bit sum.
    rows = random.normal(size=(79, inputs)).astype(np.float32)
    rows[0], rows[1], rows[2] = 3, -3, 0
    product = multiply(rows, packed)
    assert_close(product, rounded(rows, form) @ dense.T, 1e-5)
    assert_close(multiply(np.eye(inputs, dtype=np.float32), packed), dense.T, 1e-5)
    for count in (1, 3, 7, 8, 9):
        np.testing.assert_array_equal(multiply(rows[5 : 5 + count], packed), product[5 : 5 + count])

    rows[0, 70], rows[1, 199] = np.nan, np.inf  # Rounding to int8 must not hide these.
    for count in (3, 12):
        assert np.isfinite(multiply(rows[:count], packed)).sum(axis=1).tolist()[:3] == [0, 0, OUTPUTS]


@pytest.mark.parametrize("format", [INT8, exhaustive(WeightFormat.per_row("w8a8", INPUTS))], ids=str)
def test_bounded_rows_overflow_no_16_bit_sum(format):
    random, matrix = np.random.default_rng(0), PackedMatrix(format, OUTPUTS, INPUTS)
    multiply = plain_matmul("avx2", matrix, bounded=True)
    packed, dense = random_weight(matrix, random)  # Its first two outputs have the extreme codes throughout.

    # Magnitudes of one sign make the largest sums, and sparse rows the largest pairs.
    magnitudes = random.uniform(1, 2, (40, INPUTS)) * (random.random((40, INPUTS)) < np.linspace(0.02, 1, 40)[:, None])
    rows = np.concatenate([magnitudes, -magnitudes, random.normal(size=(9, INPUTS))], dtype=np.float32)
    product = multiply(rows, packed)
    assert_close(product, rounded(rows, INSTRUCTION_SETS["avx2"].input_form(format)) @ dense.T, 1e-5)
    for count in (1, 3, 8):
        np.testing.assert_array_equal(multiply(rows[35 : 35 + count], packed), product[35 : 35 + count])

    constant = np.full((1, INPUTS), 3, np.float32)
    constant[:, -8:] = 0  # They share their run with padding.
    assert_close(multiply(constant, packed), constant @ dense.T, 1e-5)

    rows[0, 70], rows[1, 199] = np.nan, np.inf
    assert np.isfinite(multiply(rows[:3], packed)).sum(axis=1).tolist() == [0, 0, OUTPUTS]


@pytest.mark.parametrize(
    "format", [WeightFormat("int4", 128, "none"), exhaustive(WeightFormat("int3", 32, "int"))], ids=str
)
def test_paired_rows_overflow_no_byte(format):
    random, matrix = np.random.default_rng(0), PackedMatrix(format, OUTPUTS, INPUTS)
    multiply = plain_matmul("avx512-zen", matrix)
    packed, dense = random_weight(matrix, random)

    # Every value is at one end of the range or near it, with either sign as the larger.
    sides = random.uniform(0.8, 1, (2, 32, 1))
    rows = np.where(random.random((32, INPUTS)) < 0.5, sides[0], -sides[1]).astype(np.float32)
    product = multiply(rows, packed)
    assert_close(product, rounded(rows, RowForm(format.group_size, is_paired=True)) @ dense.T, 1e-5)
    np.testing.assert_array_equal(multiply(rows[:8], packed), product[:8])  # So few take the plain dot product.


def test_a_large_matrix_takes_any_number_of_rows_in_tiles_of_odd_heights():
    random, matrix = np.random.default_rng(0), PackedMatrix(INT4, 1024, 1024)
    multiply = plain_matmul("avx2", matrix)
    packed, dense = random_weight(matrix, random)
    rows = random.normal(size=(18, 1024)).astype(np.float32)
    product = multiply(rows, packed)
    assert_close(product, rounded(rows, RowForm(64)) @ dense.T, 1e-5)
    for count in range(1, 18):
        np.testing.assert_array_equal(multiply(rows[:count], packed), product[:count])


@on_the_first_level
def test_wide_matrix_gets_tall_tasks(level):
    """With up to 18 workers, 300 rows of 16,000 outputs are tasks of 256 rows and of 44."""
    random, matrix = np.random.default_rng(3), PackedMatrix(INT4, 16000, 128)
    multiply, (packed, dense) = plain_matmul(level, matrix), random_weight(matrix, random)
    rows = random.normal(size=(300, 128)).astype(np.float32)
    product = multiply(rows, packed)
    assert_close(product, rounded(rows, int4_form(level)) @ dense.T, 1e-5)
    np.testing.assert_array_equal(multiply(rows[250:261], packed), product[250:261])


@on_the_first_level
def test_siblings_of_different_formats_share_their_input(level):
    random, matrices = np.random.default_rng(2), [PackedMatrix(each, OUTPUTS, INPUTS) for each in (INT4, INT8, NF4)]
    outputs = [Output((Projection(matrix),)) for matrix in matrices]
    quantize = quantize_kernel("q", ROWS, INPUTS, int4_form(level))
    texts = [matmul_kernel("matmul", INSTRUCTION_SETS[level], ROWS, outputs), quantize]
    kernels, rows = Kernels(level, texts), random.normal(size=(13, INPUTS)).astype(np.float32)
    packed, dense = zip(*(random_weight(matrix, random) for matrix in matrices), strict=True)
    for found, weights in zip(kernels("matmul", kernels("q", rows), *packed, results=3), dense, strict=True):
        assert_close(found, rounded(rows, int4_form(level)) @ weights.T, 1e-5)


@on_the_first_level
def test_each_row_gets_its_own_expert(level):
    """Runs of any length, experts without rows, and runs that cross a task's 256 rows."""
    random = np.random.default_rng(4)
    stack = PackedMatrix(INT4, 1000, 128, experts=6)
    weights = [random_weight(replace(stack, experts=0), random) for _ in range(stack.experts)]
    packed = np.concatenate([packed for packed, _ in weights])
    dense = np.stack([dense for _, dense in weights])
    matmul = matmul_kernel("matmul", INSTRUCTION_SETS[level], ROWS, [Output((Projection(stack),))])
    kernels = Kernels(level, [matmul, quantize_kernel("quantize", ROWS, 128, int4_form(level))])
    all_counts = [[0, 0, 0, 0, 0, 1], [1] * 6, [0, 600, 0, 0, 0, 0], [255, 1, 1, 0, 255, 3]]
    all_counts += random.integers(0, 40, (5, 6)).tolist()
    for counts in all_counts:
        experts = np.repeat(np.arange(6, dtype=np.int32), counts)
        rows = random.normal(size=(len(experts), 128)).astype(np.float32)
        found = kernels("matmul", kernels("quantize", rows), experts, packed)
        by_every_expert = rounded(rows, int4_form(level)) @ dense.transpose(0, 2, 1)
        assert_close(found, by_every_expert[experts, np.arange(len(rows))], 1e-5)


def test_rounding_to_fp8_at_every_value_and_tie(level):
    exact = np.arange(127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    ties = (exact[1:] + exact[:-1]) / 2
    row = np.concatenate([exact, ties, ties * 1.001, ties * 0.999, [500, np.inf, np.nan]], dtype=np.float32)
    rows = np.stack([row, -row])
    found = Kernels(level, [round_to_fp8_kernel("round", ROWS, len(row))])("round", rows / 4, np.float32([0.25]))
    np.testing.assert_array_equal(found * 4, rows.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).astype(np.float32))


@pytest.mark.parametrize(
    ("activation", "hidden", "group"),
    [exhaustive("silu", 192, 64), ("gelu_tanh", 160, 32)],
)
def test_fused_mlp(level, activation, hidden, group):
    """norm's start | its end, gate, up, biases, activation + quantize | down + residual + the next norm's start

    A width of 160 ends halfway through a task, whose second group must not spill into the next row.
    """
    random, isa = np.random.default_rng(1), INSTRUCTION_SETS[level]
    form, hidden_form = int4_form(level), int4_form(level, group)
    matrices = PackedMatrix(INT4, hidden, INPUTS), PackedMatrix(WeightFormat("int4", 64, "float"), hidden, INPUTS)
    gated = Output(tuple(Projection(each, has_bias=True) for each in matrices), activation, form=hidden_form)
    down = Output((Projection(PackedMatrix(WeightFormat("int4", group, "int"), INPUTS, hidden)),), has_residual=True)
    kernels = Kernels(
        level,
        [
            norm_start_kernel("norm", ROWS, INPUTS, form),
            matmul_kernel("gated", isa, ROWS, [gated], epsilon=0.1),
            matmul_kernel("down", isa, ROWS, [down], ending=NextNorm(form)),
        ],
    )
    (gate_packed, gate), (up_packed, up) = (random_weight(each, random) for each in matrices)
    down_packed, down_dense = random_weight(down.projections[0].matrix, random)
    shapes = (11, INPUTS), INPUTS, hidden, hidden
    rows, weight, gate_bias, up_bias = (random.normal(size=shape).astype(np.float32) for shape in shapes)

    quantized = kernels("gated", *kernels("norm", rows, weight, results=2), gate_packed, up_packed, gate_bias, up_bias)
    *started, found = kernels("down", quantized, down_packed, rows * 100, weight, results=3)

    normed = rounded(rms_norm(rows, weight, 0.1), form)
    activated = activate(activation, normed @ gate.T + gate_bias)
    assert_close(found, rounded(activated * (normed @ up.T + up_bias), hidden_form) @ down_dense.T + rows * 100, 1e-3)
    for fused, alone in zip(started, kernels("norm", found, weight, results=2), strict=True):
        np.testing.assert_array_equal(fused, alone)
