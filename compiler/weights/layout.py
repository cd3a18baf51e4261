"""The packed layout of a weight matrix. It is the same for every CPU.

A matrix of N outputs by K inputs is cut into *panels* of 16 rows, one row per vector lane, so that a kernel
needs no horizontal sums. N is padded with zeros to a multiple of 64, and K to a multiple of the group.

The matrices of a mixture of experts follow each other, each padded on its own.

A float matrix is `[panels, K, 16]` in its own type. A quantized matrix is `[panels, groups, record]` in 32-bit words,
where a *record* holds the codes, then the scales, then any zero points and multipliers of one group of one panel.
The format's codec, in `codecs.py`, says how they lie inside it.
"""

import math
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from qcompile.compiler.mlir.builder import I32
from qcompile.compiler.mlir.tensors import TensorType
from qcompile.compiler.weights.numbers import FLOAT_CODECS
from qcompile.runtime.artifact.formats import WeightFormat

PANEL = 16
ROW_PADDING = 64

_Scalar = TypeVar("_Scalar", bound=np.generic)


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
    multipliers: NDArray[np.unsignedinteger] | None = None
    """[rows, groups, sub-blocks], in a format that has those. Its `zero_point` is the minimum, if it has one."""

    def __getitem__(self, rows: slice) -> "QuantizedWeight":
        multipliers = None if self.multipliers is None else self.multipliers[rows]
        return QuantizedWeight(self.codes[rows], self.scale[rows], self.zero_point[rows], multipliers)


@dataclass(frozen=True)
class PackedMatrix:
    """The geometry of one packed matrix."""

    format: WeightFormat
    outputs: int
    inputs: int
    experts: int = 0
    """How many experts' matrices it stacks, or 0. Each row of activations takes one of them."""

    @property
    def panels(self) -> int:
        """How many panels the matrix has, or each expert's."""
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
        """Where a record's zero points start, in words."""
        return self.scale_offset + PANEL * self.format.scale_bits // 32

    @property
    def multipliers_offset(self) -> int:
        """Where the multipliers of a record's first sub-block start, in words."""
        return self.zero_point_offset + PANEL * self.format.zero_point_bits // 32

    @property
    def multipliers_words(self) -> int:
        """How many words one sub-block's multipliers take."""
        return PANEL * self.format.traits.multiplier_bits // 32

    @property
    def record_words(self) -> int:
        return self.multipliers_offset + self.format.sub_blocks * self.multipliers_words

    @property
    def type(self) -> TensorType:
        panels = self.panels * (self.experts or 1)
        if self.format.is_quantized:
            return TensorType((panels, self.groups, self.record_words), I32)
        return TensorType((panels, self.inputs, PANEL), FLOAT_CODECS[self.format.precision].element)

    @property
    def bytes(self) -> int:
        return math.prod(self.type.size(axis) for axis in range(3)) * self.type.element.bits // 8


def to_panels(rows: NDArray[_Scalar]) -> NDArray[_Scalar]:
    """Pad `[rows, ...]` with zeros, and rearrange it as `[panels, ..., 16]`."""
    row_shape = rows.shape[1:]
    if missing := -len(rows) % ROW_PADDING:
        rows = np.concatenate([rows, np.zeros((missing, *row_shape), rows.dtype)])
    panels = rows.reshape(-1, PANEL, *row_shape)
    return np.ascontiguousarray(np.moveaxis(panels, 1, -1))


def from_panels(panels: NDArray[_Scalar], rows: int) -> NDArray[_Scalar]:
    """Rearrange `[panels, ..., 16]` as `[rows, ...]`, without the padding."""
    padded = np.ascontiguousarray(np.moveaxis(panels, -1, 1))
    return padded.reshape(-1, *panels.shape[1:-1])[:rows]
