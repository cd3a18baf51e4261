"""What the kernels must compute, in NumPy."""

import math

import gguf
import ml_dtypes
import numpy as np

from qcompile.compiler.sources.gguf.blocks import BLOCK_TYPES
from qcompile.compiler.weights.codecs import FloatCodec, Nf4Codec, quantized_codec
from qcompile.compiler.weights.layout import QuantizedWeight
from qcompile.runtime.artifact.formats import WeightFormat

NARROW_FORMATS = [
    WeightFormat("int2", 32, "int", "e5m3"),
    WeightFormat("int3", 64, "int", "e5m3"),
    WeightFormat("int3", 128, "none"),
    WeightFormat("int5", 32, "float"),
    WeightFormat("int5", 32, "none"),
    WeightFormat("int6", 64, "int", "e5m3"),
]
"""Formats whose codes lie in planes."""
SUB_BLOCK_FORMATS = [blocks.format for blocks in BLOCK_TYPES.values() if blocks.format.sub_blocks]


def random_weight(matrix, random, scale=1.0, nf4_values=Nf4Codec.values):
    """Return a packed matrix, and the floats that it stands for. Codes and zero points use their whole range."""
    format = matrix.format
    if not format.is_quantized:
        dense = random.normal(size=(matrix.outputs, matrix.inputs)).astype(np.float16).astype(np.float32)
        dense = dense.astype(ml_dtypes.bfloat16).astype(np.float32) if format.precision == "bf16" else dense
        return FloatCodec(format).pack(dense), dense
    if format.sub_blocks:
        return random_gguf_weight(matrix, random, scale)
    top = 2**format.bits - 1
    groups = (matrix.outputs, matrix.groups)
    codes = random.integers(0, top + 1, (*groups, format.group_size), np.uint8)
    codes[0] = 0
    codes[1] = top
    scale = scale * (random.integers(8, 32, groups) // 2) / 2 ** (format.bits + 3)  # Exact in every scale type.
    points = {
        "int": random.integers(0, top + 1, groups),
        "float": random.uniform(0, top, groups),
        "none": np.full(groups, (top + 1) // 2),
    }[format.zero_point].astype(np.float16)
    values = codes - points[..., None].astype(np.float64)
    if format.precision == "fp8":
        codes[codes % 128 == 127] -= 1  # That is NaN.
        values = codes.view(ml_dtypes.float8_e4m3fn).astype(np.float64)
    elif format.precision == "nf4":
        values = np.array(nf4_values)[codes]
    dense = values * scale[..., None]
    packed = quantized_codec(format).pack(QuantizedWeight(codes, scale, points))
    return packed, dense.reshape(matrix.outputs, -1)[:, : matrix.inputs]


def random_gguf_weight(matrix, random, scale):
    """Return random blocks of a GGUF type, packed, and what the gguf package decodes them to."""
    type = gguf.GGMLQuantizationType[matrix.format.precision.upper()]
    size, block_bytes = gguf.GGML_QUANT_SIZES[type]
    blocks = random.integers(0, 256, (matrix.outputs, matrix.groups, block_bytes), np.uint8)
    blocks[0] = 0
    blocks[1] = 255
    halves = blocks.view(np.float16)
    factors = {"q2_k": [-2, -1], "q3_k": [-1], "q4_k": [0, 1], "q5_k": [0, 1], "q6_k": [-1], "iq4_xs": [0]}
    places = factors[matrix.format.precision]
    halves[..., places] = scale * random.uniform(0.5, 1, halves[..., places].shape) / size
    halves[2, :, places[0]] = 0  # Only the minimums are left.
    rows = blocks.reshape(matrix.outputs, -1)
    dense = gguf.dequantize(rows, type)[:, : matrix.inputs].astype(np.float64)
    return quantized_codec(matrix.format).pack(BLOCK_TYPES[type].read(rows)), dense


def rms_norm(rows, weight, epsilon):
    return rows / np.sqrt((rows**2).mean(-1, keepdims=True) + epsilon) * weight


def activate(function, x):
    if function == "silu":
        return x / (1 + np.exp(-x))
    if function == "relu":
        return x.clip(0)
    if function == "gelu":
        return 0.5 * x * (1 + np.vectorize(math.erf)(x / np.sqrt(2)))
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def as_stored(rows, format):
    """Round keys or values as a KV cache in `format` does."""
    if format not in ("int8", "fp8"):
        return rows.astype(format.replace("fp", "float"))
    step = np.abs(rows).max(-1, keepdims=True) / (127 if format == "int8" else 448)
    return (np.rint(rows / step) if format == "int8" else (rows / step).astype(ml_dtypes.float8_e4m3fn)) * step


def rotate(rows, cos, sin):
    """Apply the rotary embedding to as many channels as there are angles."""
    first, second, rest = np.split(rows, [cos.shape[1] // 2, cos.shape[1]], axis=-1)
    turned = np.concatenate([first, second], -1) * cos[:, None] + np.concatenate([-second, first], -1) * sin[:, None]
    return np.concatenate([turned, rest], axis=-1)


def attention(query, key, value, scale, heads, sinks=-np.inf):
    key, value = (each.repeat(query.shape[1] // each.shape[1], axis=1).astype(float) for each in (key, value))
    scores = query.transpose(1, 0, 2) @ key.transpose(1, 2, 0) * scale
    scores = heads.softcap * np.tanh(scores / heads.softcap) if heads.softcap else scores
    is_seen = np.tri(len(query)) - np.tri(len(query), k=-(heads.window or len(query)))
    weights = np.exp(scores - scores.max(-1, keepdims=True)) * is_seen
    sink_weights = np.exp(np.reshape(sinks, (-1, 1, 1)) - scores.max(-1, keepdims=True))
    mixed = weights / (weights.sum(-1, keepdims=True) + sink_weights) @ value.transpose(1, 0, 2)
    return mixed.transpose(1, 0, 2).reshape(len(query), -1)


def rotary_size(heads):
    """Return how many channels are rotated. Heads with a window also test a partial rotary embedding."""
    return 8 if heads.window else heads.size
