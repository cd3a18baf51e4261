"""Turns a layer of any importable format into a `QuantizedWeight` with the same codes and scales."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from qcompile.compiler.sources.checkpoint import Checkpoint, finite
from qcompile.compiler.sources.prequantized.readers import READERS, Parts, SavedLayer
from qcompile.compiler.sources.prequantized.schemes import Scheme
from qcompile.compiler.weights.layout import PackedMatrix, QuantizedWeight
from qcompile.compiler.weights.rounding import dequantize, in_groups
from qcompile.errors import ModelError
from qcompile.runtime.artifact.formats import ScaleType, WeightFormat, ZeroPoint

_SCALE_TYPES: dict[torch.dtype, ScaleType] = {torch.float16: "fp16", torch.bfloat16: "bf16"}


@dataclass(frozen=True)
class ImportedMatrix:
    """A quantized matrix of a checkpoint, which is read only while it is needed."""

    name: str
    matrix: PackedMatrix
    order: Tensor | None
    """The input of each stored column, where the checkpoint's groups are scattered over the inputs."""
    read_parts: Callable[[], Parts]

    def read(self) -> QuantizedWeight:
        """Read the codes, scales and zero points, with the columns in their stored order."""
        format = self.matrix.format
        with _reading(self.name):
            parts = self.read_parts()
            codes = parts.read_codes()
            if self.order is not None:
                codes = codes[:, self.order]
            codes = in_groups(codes, format)
        scale = finite(self.name, parts.scale.float())
        zero_point = parts.zero_point
        if zero_point is None:
            zero_point = torch.full(scale.shape, format.implied_zero_point)
        return QuantizedWeight(codes=codes.numpy(), scale=scale.numpy(), zero_point=zero_point.float().numpy())

    def chunks(self) -> Iterator[QuantizedWeight]:
        yield self.read()

    def dequantize(self) -> Tensor:
        """Return the matrix in fp32, with the columns in the model's order."""
        values = dequantize(self.read(), self.matrix.format, self.matrix.inputs)
        return values if self.order is None else values[:, self.order.argsort()]


def quantized_weight_keys(checkpoint: Checkpoint, scheme: Scheme) -> set[str]:
    """Return the name that each quantized layer's weight would have in a float checkpoint."""
    endings = [f".{marker}" for marker in READERS[scheme.layout].markers]
    return {f"{key.removesuffix(end)}.weight" for key in checkpoint.shapes for end in endings if key.endswith(end)}


def import_matrix(checkpoint: Checkpoint, scheme: Scheme, name: str, outputs: int, inputs: int) -> ImportedMatrix:
    """Import the matrix for `name`, which is one of the `quantized_weight_keys`."""
    prefix = name.removesuffix("weight")
    layer = SavedLayer(checkpoint=checkpoint, scheme=scheme, prefix=prefix, outputs=outputs, inputs=inputs)
    reader = READERS[scheme.layout]
    with _reading(name):
        parts = reader.read(layer)
    return ImportedMatrix(
        name=name,
        matrix=PackedMatrix(_format_of(name, layer, parts), outputs, inputs),
        order=_column_order(name, parts),
        read_parts=partial(reader.read, layer),
    )


def _format_of(name: str, layer: SavedLayer, parts: Parts) -> WeightFormat:
    """Choose the format that holds the layer's codes, scales and zero points exactly."""
    is_symmetric = parts.zero_point is None or bool((parts.zero_point == 2 ** (layer.bits - 1)).all())
    zero_point: ZeroPoint = "none" if is_symmetric else "int"
    scale_type = _SCALE_TYPES.get(parts.scale.dtype, "fp32")
    if parts.group_size == layer.inputs:
        return WeightFormat.per_row(layer.scheme.precision, layer.inputs, zero_point, scale_type)
    if parts.group_size % 8:
        raise ModelError(f"{name} has groups of {parts.group_size}, which is no multiple of 8. Use the original model")
    return WeightFormat(layer.scheme.precision, parts.group_size, zero_point, scale_type)


def _column_order(name: str, parts: Parts) -> Tensor | None:
    """Return the order of the inputs that makes each group contiguous, or None if they already are."""
    if parts.group_of_input is None:
        return None
    sorted_groups, order = parts.group_of_input.sort(stable=True)
    identity = torch.arange(len(order))
    if (sorted_groups != identity // parts.group_size).any():
        raise ModelError(f"the g_idx of {name} gives groups of unequal sizes. Use the original model")
    return None if torch.equal(order, identity) else order


@contextmanager
def _reading(name: str) -> Iterator[None]:
    """Turn what torch raises on tensors that contradict each other into a `ModelError`."""
    try:
        yield
    except (RuntimeError, ValueError, LookupError, TypeError, ZeroDivisionError) as error:
        cause = str(error).partition("\n")[0][:120]
        raise ModelError(f"the tensors of {name} do not fit together ({cause}). Download or copy them again") from error
