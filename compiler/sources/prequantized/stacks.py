"""Imports a layer's experts as one stack: from a quantized layer for each, or from gpt-oss's MXFP4 tensors."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import msgspec
import numpy as np
import torch
from torch import Tensor

from qcompile.compiler.sources.checkpoint import Checkpoint
from qcompile.compiler.sources.parameters import StackedCodes
from qcompile.compiler.sources.prequantized.matrix import ImportedMatrix
from qcompile.compiler.weights.layout import PackedMatrix, QuantizedWeight
from qcompile.compiler.weights.rounding import dequantize
from qcompile.errors import ModelError
from qcompile.runtime.artifact.formats import ScaleType, WeightFormat

_MXFP4_GROUP = 32
_EXPONENT_BIAS = 127
_BYTE_SCALE_EXPONENTS = range(-14, 16)
"""The powers of two that are normal numbers of e5m3."""


def stack_of(name: str, experts: Sequence[Sequence[ImportedMatrix]]) -> StackedCodes:
    """Stack each expert's matrices, such as its gate and its up projection, one above the other."""
    parts = [part for expert in experts for part in expert]
    if any(part.order is not None for part in parts):
        raise ModelError(f"the experts of {name} are quantized with act-order. Use a copy without it, or the original")
    # A symmetric expert among others fits their format, since its zero points are read all the same.
    formats = sorted({part.matrix.format for part in parts}, key=lambda format: format.zero_point == "none")
    if len({msgspec.structs.replace(format, zero_point="none") for format in formats}) > 1:
        raise ModelError(f"the experts of {name} are quantized in several ways. Use the original model")

    def read_expert(index: int) -> QuantizedWeight:
        weights = [part.read() for part in experts[index]]
        return QuantizedWeight(
            codes=np.concatenate([weight.codes for weight in weights]),
            scale=np.concatenate([weight.scale for weight in weights]),
            zero_point=np.concatenate([weight.zero_point for weight in weights]),
        )

    outputs = sum(part.matrix.outputs for part in experts[0])
    return StackedCodes(replace(parts[0].matrix, format=formats[0], outputs=outputs, experts=len(experts)), read_expert)


def mxfp4_stack(checkpoint: Checkpoint, key: str, shape: Sequence[int]) -> StackedCodes:
    """Import the tensors `key_blocks` and `key_scales`, for a model that has the stack as `[experts, inputs, outputs]`.

    A byte of the blocks holds two codes, the first in its low bits. A scale is a biased exponent of two.
    """
    experts, inputs, outputs = shape
    groups = inputs // _MXFP4_GROUP
    if f"{key}_scales" not in checkpoint.shapes:
        raise ModelError(f"the checkpoint has no tensor {key}_scales. Use a complete checkpoint")
    checkpoint.check_shape(f"{key}_blocks", (experts, outputs, groups, _MXFP4_GROUP // 2))
    checkpoint.check_shape(f"{key}_scales", (experts, outputs, groups))
    biased = checkpoint.read_any(f"{key}_scales").view(torch.uint8).flatten().bincount().nonzero().flatten().tolist()
    if 255 in biased:
        raise ModelError(f"{key}_scales contains NaN. The checkpoint is damaged: use another copy")

    def read_expert(index: int) -> QuantizedWeight:
        pairs = checkpoint.read_any(f"{key}_blocks")[index].view(torch.uint8)
        codes = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)
        exponents = checkpoint.read_any(f"{key}_scales")[index].view(torch.uint8).int()
        scale = (exponents << 23).view(torch.float32).numpy()  # The least, which no f32 kernel keeps, becomes zero.
        return QuantizedWeight(codes=codes.numpy(), scale=scale, zero_point=np.zeros_like(scale))

    format = WeightFormat("mxfp4", _MXFP4_GROUP, scale_type=mxfp4_scale_type(biased))
    return StackedCodes(PackedMatrix(format, outputs, inputs, experts), read_expert, is_transposed=True)


def mxfp4_scale_type(biased_exponents: Iterable[int]) -> ScaleType:
    """Return the narrowest type that holds these powers of two."""
    fits_a_byte = all(each - _EXPONENT_BIAS in _BYTE_SCALE_EXPONENTS for each in biased_exponents if each)
    return "e5m3" if fits_a_byte else "bf16"


def dequantize_stack(stack: StackedCodes) -> Tensor:
    """Return the stack as the model has it. A table's values and a power of two fit bf16, which halves the memory."""
    matrix = stack.matrix
    dtype = torch.bfloat16 if matrix.format.traits.is_only_imported else torch.float32
    values = torch.empty(matrix.experts, matrix.outputs, matrix.inputs, dtype=dtype)
    for index in range(matrix.experts):
        values[index] = dequantize(stack.read_expert(index), matrix.format, matrix.inputs)
    return values.mT if stack.is_transposed else values
