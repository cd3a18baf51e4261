"""The packed layout of a weight matrix. It is the same for every CPU.

A matrix of N outputs by K inputs is cut into *panels* of 16 rows, one row per vector lane, so that a kernel
needs no horizontal sums. N is padded with zeros to a multiple of 64, and K to a multiple of the group.

The matrices of a mixture of experts follow each other, each padded on its own.

A float matrix is `[panels, K, 16]` in its own type.

A quantized matrix is `[panels, groups, record]` in little-endian 32-bit words. One record holds:

codes
    `group_size * bits / 32` vectors of 16 words, where word r belongs to row r. At 8 bits, the bytes of
    vector v's words are inputs 4v..4v+3. At 4 bits their low nibbles are inputs 8v..8v+3, and their high
    nibbles 8v+4..8v+7. fp8 codes are multiplied as floats, so they lie as floats do: `[group_size, 16]` bytes.
scales
    16 of the format's scale type.
zero points
    16 f16 if they are floats, or 16 codes (first row in the lowest bits) if integers; none if symmetric.
"""

import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from qcompile.compiler.mlir.builder import BF16, F16, F32, I32
from qcompile.compiler.mlir.tensors import TensorType
from qcompile.runtime.artifact.formats import WeightFormat

PANEL = 16
ROW_PADDING = 64

# The quantiles of a normal distribution that NF4's codes stand for (Dettmers et al., "QLoRA", 2023).
NF4_VALUES = (
    *(-1.0, -0.6961928010, -0.5250730515, -0.3949174881, -0.2844413817, -0.1847734302, -0.0910500363, 0.0),
    *(0.0795802996, 0.1609302014, 0.2461123019, 0.3379152417, 0.4407098293, 0.5626170039, 0.7229568362, 1.0),
)
LARGEST_FP8 = 448.0
E5M3_SHIFT = 7

FLOAT_ELEMENTS = {"fp16": F16, "bf16": BF16, "fp32": F32}
_FLOAT_DTYPES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32}


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


@dataclass(frozen=True)
class QuantizedWeight:
    """Rows of a matrix, with the meaning that `WeightFormat` gives. Every method and importer produces this."""

    codes: NDArray[np.uint8]
    """[rows, groups, group_size]"""
    scale: NDArray[np.float32]
    """[rows, groups]; each is exact in the format's scale type."""
    zero_point: NDArray[np.float32]
    """[rows, groups]; whole numbers unless the format's zero point is a float."""

    def __getitem__(self, rows: slice) -> "QuantizedWeight":
        return QuantizedWeight(self.codes[rows], self.scale[rows], self.zero_point[rows])


@dataclass(frozen=True)
class PackedMatrix:
    """The geometry of one packed matrix."""

    format: WeightFormat
    outputs: int
    inputs: int
    experts: int = 0
    """If it is a stack of that many, of which each row of activations takes one."""

    @property
    def panels(self) -> int:
        """Of one expert."""
        return ceil_div(self.outputs, ROW_PADDING) * ROW_PADDING // PANEL

    @property
    def groups(self) -> int:
        return ceil_div(self.inputs, self.format.group_size)

    @property
    def scale_offset(self) -> int:
        """Where a record's scales start, in words."""
        return PANEL * self.format.group_size * self.format.bits // 32

    @property
    def zero_point_offset(self) -> int:
        return self.scale_offset + PANEL * self.format.scale_bits // 32

    @property
    def zero_point_bits(self) -> int:
        return {"none": 0, "int": self.format.bits, "float": 16}[self.format.zero_point]

    @property
    def record_words(self) -> int:
        return self.zero_point_offset + PANEL * self.zero_point_bits // 32

    @property
    def type(self) -> TensorType:
        panels = self.panels * (self.experts or 1)
        if self.format.is_quantized:
            return TensorType((panels, self.groups, self.record_words), I32)
        return TensorType((panels, self.inputs, PANEL), FLOAT_ELEMENTS[self.format.precision])

    @property
    def bytes(self) -> int:
        return math.prod(self.type.size(axis) for axis in range(3)) * self.type.element.bits // 8


def _panels(rows: NDArray[Any]) -> NDArray[Any]:
    """[rows, ...] as [panels, ..., 16]."""
    if missing := -len(rows) % ROW_PADDING:
        rows = np.concatenate([rows, np.zeros((missing, *rows.shape[1:]), rows.dtype)])
    return np.ascontiguousarray(np.moveaxis(rows.reshape(-1, PANEL, *rows.shape[1:]), 1, -1))


def pack_float(weight: NDArray[np.float32], format: WeightFormat) -> NDArray[Any]:
    with np.errstate(over="ignore"):  # The caller looks for infinities, and knows the tensor's name.
        return _panels(weight.astype(_FLOAT_DTYPES[format.precision]))


def pack_quantized(weight: QuantizedWeight, format: WeightFormat) -> NDArray[np.int32]:
    words: NDArray[Any] = np.ascontiguousarray(weight.codes)
    if format.precision != "fp8":
        words = words.view(np.int32)
    if format.bits == 4:
        words = words[..., 0::2] | (words[..., 1::2] << 4)
    codes = _panels(words)
    if format.scale_type == "e5m3":
        scale = (weight.scale.astype(np.float16).view(np.uint16) >> E5M3_SHIFT).astype(np.uint8)
    else:
        scale = weight.scale.astype(_FLOAT_DTYPES[format.scale_type])
    fields = [codes.reshape(*codes.shape[:2], -1), _panels(scale)]
    if format.zero_point == "float":
        fields.append(_panels(weight.zero_point.astype(np.float16)))
    elif format.zero_point == "int":
        points = _panels(weight.zero_point.astype(np.uint8))
        fields.append(points[..., 0::2] | (points[..., 1::2] << 4) if format.bits == 4 else points)
    return np.concatenate([field.view(np.int32) for field in fields], axis=-1)


def _rows(panels: NDArray[Any], matrix: PackedMatrix) -> NDArray[Any]:
    """[panels, ..., 16] as [rows, ...]."""
    return np.ascontiguousarray(np.moveaxis(panels, -1, 1)).reshape(-1, *panels.shape[1:-1])[: matrix.outputs]


def _interleaved(first: NDArray[Any], second: NDArray[Any]) -> NDArray[Any]:
    return np.stack([first, second], axis=-1).reshape(*first.shape[:-1], -1)


def unpack_float(packed: NDArray[Any], matrix: PackedMatrix) -> NDArray[np.float32]:
    panels = packed.view(_FLOAT_DTYPES[matrix.format.precision]).reshape(matrix.panels, matrix.inputs, PANEL)
    return _rows(panels, matrix).astype(np.float32)


def unpack_quantized(packed: NDArray[Any], matrix: PackedMatrix) -> QuantizedWeight:
    format, records = matrix.format, packed.view(np.int32).reshape(matrix.panels, matrix.groups, -1)
    words, scale, points = np.split(records, [matrix.scale_offset, matrix.zero_point_offset], axis=-1)
    words = words.view(np.uint8) if format.precision == "fp8" else words
    words = _rows(words.reshape(*words.shape[:2], -1, PANEL), matrix)
    if format.bits == 4:
        words = _interleaved(words & 0x0F0F0F0F, (words >> 4) & 0x0F0F0F0F)
    if format.scale_type == "e5m3":
        scale = (scale.view(np.uint8).astype(np.uint16) << E5M3_SHIFT).view(np.float16)
    else:
        scale = scale.view(_FLOAT_DTYPES[format.scale_type])
    if format.zero_point == "none":
        points = np.full(scale.shape, 2 ** (format.bits - 1) * format.is_integer)
    elif format.zero_point == "float":
        points = points.view(np.float16)
    else:
        points = points.view(np.uint8)
        points = _interleaved(points & 15, points >> 4) if format.bits == 4 else points
    return QuantizedWeight(words.view(np.uint8), *(_rows(each, matrix).astype(np.float32) for each in (scale, points)))
