"""Quantization against Brevitas' own layer, and packing against the layout's description."""

import numpy as np
import pytest
import torch
from brevitas.nn import QuantLinear
from brevitas.quant.float_quant_ocp import Fp8e4m3OCPWeightPerChannelFloat
from brevitas.quant.shifted_scaled_int import ShiftedUint8WeightGroupQuantFloat
from hypothesis import given
from hypothesis import strategies as st

from qcompile.compiler.weights import rounding
from qcompile.compiler.weights.codecs import quantized_codec
from qcompile.compiler.weights.layout import PackedMatrix
from qcompile.compiler.weights.rounding import quantize
from qcompile.runtime.artifact.formats import WeightFormat
from tiny import dequantize

PRECISIONS, ZERO_POINTS = ["int4", "int8"], ["int", "float", "none"]
FORMATS = st.builds(WeightFormat, *map(st.sampled_from, (PRECISIONS, [8, 24, 64], ZERO_POINTS)))
OTHER_FORMATS = [
    WeightFormat("nf4", 64, scale_type="e5m3"),
    *(WeightFormat.per_row(each, 64) for each in ("fp8", "w8a8")),
]


def test_codes_are_those_of_brevitas_quant_linear():
    torch.manual_seed(0)
    quantizer = {"weight_quant": ShiftedUint8WeightGroupQuantFloat, "weight_quantize_zero_point": True}
    layer = QuantLinear(256, 96, bias=False, weight_bit_width=4, weight_group_size=64, **quantizer)
    theirs = layer.quant_weight()
    ours = quantize(layer.weight.detach(), WeightFormat("int4", 64, "int"))
    np.testing.assert_allclose(ours.scale, theirs.scale_.detach()[..., 0], rtol=1e-3)
    # Our scales are rounded to f16 first, which moves a few weights over a boundary.
    assert (ours.codes.reshape(96, 256) == theirs.int().numpy().reshape(96, 256)).mean() > 0.98


def test_fp8_weights_are_those_of_brevitas_quant_linear():
    torch.manual_seed(0)
    layer = QuantLinear(200, 96, bias=False, weight_quant=Fp8e4m3OCPWeightPerChannelFloat)
    format = WeightFormat.per_row("fp8", 200)
    ours = rounding.dequantize(quantize(layer.weight.detach(), format), format, 200)
    assert torch.isclose(ours, layer.quant_weight().value, rtol=1e-5).float().mean() > 0.999


def test_scales_of_one_byte_cost_nf4_next_to_nothing():
    rows = torch.randn(256, 512, generator=torch.Generator().manual_seed(0)) * 0.02
    errors = [
        rounding.rounding_error(rows, WeightFormat("nf4", 64, scale_type=each)).norm() for each in ("fp32", "e5m3")
    ]
    assert errors[0] / rows.norm() < 0.095
    assert errors[1] < 1.02 * errors[0]


@pytest.mark.parametrize("group", ["zero", "tiny", "below f16"])
@pytest.mark.parametrize("format", OTHER_FORMATS, ids=str)
def test_tiny_groups_stay_finite_in_the_other_formats(group, format):
    rows = torch.tensor(GROUPS[group][None], dtype=torch.float32)
    assert rounding.rounding_error(rows, format).abs().max() <= 0.16 * max(rows.abs().max(), 2**-17)


GROUPS = {
    "zero": np.zeros(64),
    "constant": np.full(64, 0.37),
    "negative constant": np.full(64, -0.37),
    "positive": np.linspace(1, 2, 64),
    "negative": np.linspace(-2, -1, 64),
    "tiny": np.linspace(-1e-6, 1e-6, 64),
    "below f16": np.linspace(-1e-12, 1e-12, 64),
}


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("zero_point", ZERO_POINTS)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_awkward_groups_stay_within_half_a_step(group, zero_point, precision):
    format, rows = WeightFormat(precision, 64, zero_point), GROUPS[group][None].astype(np.float32)
    step = np.abs(rows).max() / (2 ** (format.bits - 1) - 1) + 2**-24
    assert np.abs(dequantize(quantize(torch.from_numpy(rows), format)) - rows).max() <= 0.51 * step


@given(FORMATS, st.integers(1, 70), st.integers(1, 130))
def test_packed_bytes_are_where_the_layout_says(format, outputs, inputs):
    random, matrix = np.random.default_rng(outputs), PackedMatrix(format, outputs, inputs)
    weight = quantize(torch.from_numpy(random.normal(size=(outputs, inputs)).astype(np.float32)), format)
    packed = quantized_codec(format).pack(weight)
    assert packed.shape == matrix.type.shape
    for row, column in random.integers(0, (outputs, inputs), (20, 2)):
        (panel, lane), (group, inside) = divmod(row, 16), divmod(column, format.group_size)
        codes, scales, points = np.split(packed[panel, group], [matrix.scale_offset, matrix.zero_point_offset])
        vectors = codes.view(np.uint8).reshape(-1, 16, 4)
        if format.bits == 4:
            code = vectors[inside // 8, lane, inside % 4] >> (4 if inside % 8 >= 4 else 0) & 15
        else:
            code = vectors[inside // 4, lane, inside % 4]
        assert code == weight.codes[row, group, inside]
        assert scales.view(np.float16)[lane] == weight.scale[row, group]
        if format.zero_point == "float":
            assert points.view(np.float16)[lane] == weight.zero_point[row, group]
        elif format.zero_point == "int":
            field = int.from_bytes(points.tobytes(), "little") >> int(lane) * format.bits
            assert field % 2**format.bits == weight.zero_point[row, group]


@given(FORMATS | st.sampled_from(OTHER_FORMATS), st.integers(1, 70), st.integers(1, 130))
def test_unpacking_undoes_packing(format, outputs, inputs):
    weight = quantize(torch.randn(outputs, inputs, generator=torch.Generator().manual_seed(inputs)), format)
    codec = quantized_codec(format)
    again = codec.unpack(codec.pack(weight), PackedMatrix(format, outputs, inputs))
    np.testing.assert_equal(vars(again), vars(weight))
