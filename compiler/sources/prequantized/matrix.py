"""Turns a layer of any importable format into a `QuantizedWeight` with the same codes and scales."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from qcompile.compiler.sources.checkpoint import Checkpoint, finite
from qcompile.compiler.sources.prequantized.readers import LAYOUTS, Parts, SavedLayer
from qcompile.compiler.sources.prequantized.schemes import Scheme
from qcompile.compiler.weights.layout import PackedMatrix, QuantizedWeight
from qcompile.compiler.weights.rounding import dequantize, in_groups
from qcompile.errors import ModelError
from qcompile.runtime.artifact.formats import ScaleType, WeightFormat, ZeroPoint

_SCALE_TYPES: dict[torch.dtype, ScaleType] = {torch.float16: "fp16", torch.bfloat16: "bf16"}


@dataclass(frozen=True)
class ImportedMatrix:
    name: str
    matrix: PackedMatrix
    order: Tensor | None
    """The input of each stored column, where the checkpoint's groups are scattered over the inputs."""
    parts: Callable[[], Parts]

    def read(self) -> QuantizedWeight:
        format = self.matrix.format
        with _reading(self.name):
            parts = self.parts()
            codes = in_groups(parts.codes() if self.order is None else parts.codes()[:, self.order], format)
        middle = torch.full(parts.scale.shape, 2 ** (format.bits - 1) * format.is_integer)
        points = middle if parts.zero_point is None else parts.zero_point
        return QuantizedWeight(codes.numpy(), finite(self.name, parts.scale.float()).numpy(), points.float().numpy())

    def dequantize(self) -> Tensor:
        values = dequantize(self.read(), self.matrix.format, self.matrix.inputs)
        return values if self.order is None else values[:, self.order.argsort()]


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, LookupError, TypeError, ZeroDivisionError) as error:
        cause = str(error).partition("\n")[0][:120]
        raise ModelError(f"the tensors of {name} do not fit together ({cause}). Download or copy them again") from error


def import_matrix(
    checkpoint: Checkpoint, scheme: Scheme, name: str, outputs: int, inputs: int
) -> ImportedMatrix | None:
    """None if the checkpoint left this layer in floats."""
    layer = SavedLayer(checkpoint, scheme, name.removesuffix("weight"), outputs, inputs)
    marker, reader = LAYOUTS[scheme.layout]
    if not layer.has(marker):
        return None
    with _reading(name):
        parts = reader(layer)
    is_symmetric = parts.zero_point is None or bool((parts.zero_point == 2 ** (layer.bits - 1)).all())
    zero_point: ZeroPoint = "none" if is_symmetric else "int"
    scale_type = _SCALE_TYPES.get(parts.scale.dtype, "fp32")
    if parts.group_size == inputs:
        format = WeightFormat.per_row(scheme.precision, inputs, zero_point, scale_type)
    elif parts.group_size % 8 == 0:
        format = WeightFormat(scheme.precision, parts.group_size, zero_point, scale_type)
    else:
        raise ModelError(f"{name} has groups of {parts.group_size}, which is no multiple of 8. Use the original model")
    return ImportedMatrix(name, PackedMatrix(format, outputs, inputs), _order(name, parts), partial(reader, layer))


def _order(name: str, parts: Parts) -> Tensor | None:
    if parts.group_of_input is None:
        return None
    groups, order = parts.group_of_input.sort(stable=True)
    in_order = torch.arange(len(order))
    if (groups != in_order // parts.group_size).any():
        raise ModelError(f"the g_idx of {name} gives groups of unequal sizes. Use the original model")
    return None if torch.equal(order, in_order) else order
