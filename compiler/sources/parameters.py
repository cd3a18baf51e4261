"""A tensor of a model, which is read only while it is needed."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from qcompile.compiler.sources.checkpoint import finite
from qcompile.compiler.weights.layout import PackedMatrix, QuantizedWeight


class Codes(Protocol):
    """A matrix that was quantized elsewhere."""

    @property
    def matrix(self) -> PackedMatrix: ...

    @property
    def order(self) -> Tensor | None: ...

    def read(self) -> QuantizedWeight: ...


@dataclass(frozen=True)
class Parameter:
    """One entry of the weights file. It has the name that the model gives the tensor."""

    name: str
    shape: tuple[int, ...]
    source: Callable[[], Tensor]
    matrix: PackedMatrix | None = None
    """None for a tensor that is stored as it is."""
    imported: Codes | None = None
    dtype: torch.dtype = torch.float32
    """In which the graph uses it."""
    is_constant: bool = False
    """The model's code made it, so it may hold infinities."""
    is_transposed: bool = False
    """The model has it as `[inputs, outputs]`."""

    @classmethod
    def of(cls, name: str, tensor: Tensor, is_constant: bool = False) -> "Parameter":
        return cls(name, tuple(tensor.shape), tensor.detach, dtype=tensor.dtype, is_constant=is_constant)

    def derived(self, suffix: str, change: Callable[[Tensor], Tensor]) -> "Parameter":
        shape = tuple(change(torch.empty(self.shape, device="meta")).shape)
        return replace(self, name=self.name + suffix, shape=shape, source=lambda: change(self.source()))

    @property
    def bytes(self) -> int:
        return self.matrix.bytes if self.matrix else self.dtype.itemsize * math.prod(self.shape)

    def read(self) -> Tensor:
        """In the checkpoint's own float type."""
        return self.source() if self.is_constant else finite(self.name, self.source())

    def values(self) -> Tensor:
        return self.read().to(self.dtype).contiguous()
