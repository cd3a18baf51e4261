"""The packed layout of a weight matrix. It is the same for every CPU.

A matrix of N outputs by K inputs is cut into *panels* of 16 rows, one row per vector lane, so that a kernel
needs no horizontal sums. N is padded with zeros to a multiple of 64, and K to a multiple of the group.

A float matrix is `[panels, K, 16]` in its own type.

A quantized matrix is `[panels, groups, record]` in little-endian 32-bit words. One record holds:

codes
    `group_size * bits / 32` vectors of 16 words, where word r belongs to row r. At 8 bits, the bytes of
    vector v's words are inputs 4v..4v+3. At 4 bits their low nibbles are inputs 8v..8v+3, and their high
    nibbles 8v+4..8v+7.
scales
    16 f16.
zero points
    16 f16 if they are floats, or 16 codes (first row in the lowest bits) if integers; none if symmetric.
"""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from qcompile.compiler.mlir.builder import BF16, F16, F32, I32
from qcompile.compiler.mlir.tensors import TensorType
from qcompile.runtime.formats import WeightFormat

PANEL = 16
ROW_PADDING = 64
SCALE_WORDS = PANEL // 2

_FLOAT_ELEMENTS = {"fp16": F16, "bf16": BF16, "fp32": F32}
_FLOAT_DTYPES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32}


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


@dataclass(frozen=True)
class QuantizedWeight:
    """Rows of a matrix as `scale * (code - zero_point)`. Every quantization method produces this."""

    codes: NDArray[np.uint8]
    """[rows, groups, group_size]"""
    scale: NDArray[np.float16]
    """[rows, groups]"""
    zero_point: NDArray[np.float16]
    """[rows, groups]; whole numbers unless the format's zero point is a float."""


@dataclass(frozen=True)
class PackedMatrix:
    """The geometry of one packed matrix."""

    format: WeightFormat
    outputs: int
    inputs: int

    @property
    def panels(self) -> int:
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
        return self.scale_offset + SCALE_WORDS

    @property
    def zero_point_bits(self) -> int:
        return {"none": 0, "int": self.format.bits, "float": 16}[self.format.zero_point]

    @property
    def record_words(self) -> int:
        return self.zero_point_offset + PANEL * self.zero_point_bits // 32

    @property
    def type(self) -> TensorType:
        if self.format.is_quantized:
            return TensorType((self.panels, self.groups, self.record_words), I32)
        return TensorType((self.panels, self.inputs, PANEL), _FLOAT_ELEMENTS[self.format.precision])


def _panels(rows: NDArray[Any]) -> NDArray[Any]:
    """[rows, ...] as [panels, ..., 16]."""
    if missing := -len(rows) % ROW_PADDING:
        rows = np.concatenate([rows, np.zeros((missing, *rows.shape[1:]), rows.dtype)])
    return np.ascontiguousarray(np.moveaxis(rows.reshape(-1, PANEL, *rows.shape[1:]), 1, -1))


def pack_float(weight: NDArray[np.float32], format: WeightFormat) -> NDArray[Any]:
    with np.errstate(over="ignore"):  # The caller looks for infinities, and knows the tensor's name.
        return _panels(weight.astype(_FLOAT_DTYPES[format.precision]))


def pack_quantized(weight: QuantizedWeight, format: WeightFormat) -> NDArray[np.int32]:
    words = np.ascontiguousarray(weight.codes).view(np.int32)
    if format.bits == 4:
        words = words[..., 0::2] | (words[..., 1::2] << 4)
    codes = _panels(words)
    fields = [codes.reshape(*codes.shape[:2], -1), _panels(weight.scale)]
    if format.zero_point == "float":
        fields.append(_panels(weight.zero_point))
    elif format.zero_point == "int":
        points = _panels(weight.zero_point.astype(np.uint8))
        fields.append(points[..., 0::2] | (points[..., 1::2] << 4) if format.bits == 4 else points)
    return np.concatenate([field.view(np.int32) for field in fields], axis=-1)
