"""Quantization against Brevitas' own layer, and packing against the layout's description."""

import numpy as np
import pytest
import torch
from brevitas.nn import QuantLinear
from brevitas.quant.shifted_scaled_int import ShiftedUint8WeightGroupQuantFloat
from hypothesis import given
from hypothesis import strategies as st

from qcompile.compiler.layout import PackedMatrix, pack_quantized
from qcompile.compiler.quantize import quantize
from qcompile.runtime.formats import WeightFormat
from tiny import dequantize

PRECISIONS, ZERO_POINTS = ["int4", "int8"], ["int", "float", "none"]
FORMATS = st.builds(WeightFormat, *map(st.sampled_from, (PRECISIONS, [8, 24, 64], ZERO_POINTS)))


def test_codes_are_those_of_brevitas_quant_linear():
    torch.manual_seed(0)
    quantizer = {"weight_quant": ShiftedUint8WeightGroupQuantFloat, "weight_quantize_zero_point": True}
    layer = QuantLinear(256, 96, bias=False, weight_bit_width=4, weight_group_size=64, **quantizer)
    theirs = layer.quant_weight()
    ours = quantize(layer.weight.detach(), WeightFormat("int4", 64, "int"))
    np.testing.assert_allclose(ours.scale, theirs.scale_.detach()[..., 0], rtol=1e-3)
    # Our scales are rounded to f16 first, which moves a few weights over a boundary.
    assert (ours.codes.reshape(96, 256) == theirs.int().numpy().reshape(96, 256)).mean() > 0.98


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
    packed = pack_quantized(weight, format)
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
