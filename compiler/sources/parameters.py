"""A tensor of a model, which is read only while it is needed."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from qcompile.compiler.sources.checkpoint import finite
from qcompile.compiler.weights.layout import PackedMatrix, QuantizedWeight


class Codes(Protocol):
    """A matrix that was quantized elsewhere."""

    @property
    def matrix(self) -> PackedMatrix:
        """The matrix's shape and format."""

    @property
    def order(self) -> Tensor | None:
        """The input that each stored column belongs to, or None if the columns are in order."""

    def chunks(self) -> Iterator[QuantizedWeight]:
        """Read the codes, scales and zero points, in pieces of which only the last may need padding."""


@dataclass(frozen=True)
class StackedCodes:
    """A layer's experts that were quantized elsewhere."""

    matrix: PackedMatrix
    read_expert: Callable[[int], QuantizedWeight]
    is_transposed: bool = False
    """Whether the model has each expert's matrix as `[inputs, outputs]`."""
    order: None = None

    def chunks(self) -> Iterator[QuantizedWeight]:
        """Read each expert in turn."""
        return map(self.read_expert, range(self.matrix.experts))

    def outputs(self, rows: slice) -> "StackedCodes":
        """Return only these rows of each expert."""
        matrix = replace(self.matrix, outputs=len(range(self.matrix.outputs)[rows]))
        return replace(self, matrix=matrix, read_expert=lambda index: self.read_expert(index)[rows])


@dataclass(frozen=True)
class Parameter:
    """One entry of the weights file. It has the name that the model gives the tensor."""

    name: str
    shape: tuple[int, ...]
    source: Callable[[], Tensor]
    """Reads the tensor, unchecked."""
    matrix: PackedMatrix | None = None
    """How the matrix is packed, or None for a tensor that is stored as it is."""
    imported: Codes | StackedCodes | None = None
    """The codes that the model came with, which are stored without being quantized again."""
    dtype: torch.dtype = torch.float32
    """The type in which the graph uses the tensor."""
    is_constant: bool = False
    """Whether the model's code made the tensor. Such a tensor may hold infinities."""
    is_transposed: bool = False
    """Whether the model has the matrix as `[inputs, outputs]`."""

    @classmethod
    def of(cls, name: str, tensor: Tensor, is_constant: bool = False) -> "Parameter":
        """Wrap a tensor that is already in memory."""
        return cls(
            name=name, shape=tuple(tensor.shape), source=tensor.detach, dtype=tensor.dtype, is_constant=is_constant
        )

    def derived(self, suffix: str, change: Callable[[Tensor], Tensor]) -> "Parameter":
        """Return a parameter that applies `change` to this one as it is read, with `suffix` added to its name."""
        shape = tuple(change(torch.empty(self.shape, device="meta")).shape)
        return replace(self, name=self.name + suffix, shape=shape, source=lambda: change(self.source()))

    @property
    def bytes(self) -> int:
        """The size of the entry in the weights file."""
        if self.matrix:
            return self.matrix.bytes
        return self.dtype.itemsize * math.prod(self.shape)

    def read(self) -> Tensor:
        """Read the tensor in the checkpoint's own float type, and refuse weights that are not finite."""
        tensor = self.source()
        return tensor if self.is_constant else finite(self.name, tensor)

    def values(self) -> Tensor:
        """Read the tensor as the graph uses it: contiguous, and in `dtype`."""
        return self.read().to(self.dtype).contiguous()
