"""Makes a model's parameters from a GGUF file. A quantized matrix keeps its blocks' codes."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import gguf
import msgspec
import numpy as np
import torch
from torch import Tensor

from qcompile.compiler.sources.gguf.blocks import BLOCK_TYPES, BlockType, requantized
from qcompile.compiler.sources.gguf.config import ROPE_TENSORS
from qcompile.compiler.sources.gguf.origins import Origin, find_origins
from qcompile.compiler.sources.gguf.reader import GgufFile, GgufTensor
from qcompile.compiler.sources.parameters import Parameter, StackedCodes
from qcompile.compiler.sources.prequantized.stacks import mxfp4_scale_type
from qcompile.compiler.sources.transformers_types import HfModel
from qcompile.compiler.weights.layout import PackedMatrix, QuantizedWeight
from qcompile.compiler.weights.rounding import rows_per_chunk
from qcompile.errors import ModelError

_log = logging.getLogger("qcompile")


@dataclass(frozen=True)
class _GgufCodes:
    """A quantized matrix, or a stack of them."""

    origin: Origin
    blocks: BlockType
    matrix: PackedMatrix

    @property
    def order(self) -> Tensor | None:
        return self.origin.input_order()

    def chunks(self) -> Iterator[QuantizedWeight]:
        (tensor,) = self.origin.parts
        stored = tensor.bytes()
        for rows in torch.split(self.origin.row_order(), rows_per_chunk(self.matrix.inputs)):
            yield self._checked(self.blocks.read(stored[rows.numpy()]))

    def read_expert(self, expert: int) -> QuantizedWeight:
        stored = np.concatenate([part.bytes()[expert] for part in self.origin.parts])
        return self._checked(self.blocks.read(stored[self.origin.row_order().numpy()]))

    def _checked(self, weight: QuantizedWeight) -> QuantizedWeight:
        if not (np.isfinite(weight.scale).all() and np.isfinite(weight.zero_point).all()):
            tensor = self.origin.parts[0]
            raise ModelError(f"{tensor.name} contains NaN or infinity. {tensor.path} is damaged: use another copy")
        return weight


def gguf_parameters(model: HfModel, parts: Sequence[Path]) -> dict[str, Parameter]:
    """Return the model's parameters by name. Tied ones are the same parameter."""
    file = GgufFile(parts)
    origins = find_origins(file, model)
    parameters: dict[str, Parameter] = {}
    by_identity: dict[int, Parameter] = {}
    for name, tensor in model.named_parameters(remove_duplicate=False):
        if id(tensor) not in by_identity:
            if name not in origins:
                raise ModelError(f"{file.path} has no tensor for {name}. Convert it again, or use the original model")
            by_identity[id(tensor)] = _parameter(name, tuple(tensor.shape), origins[name])
        parameters[name] = by_identity[id(tensor)]

    used = {part.name: part for name in parameters if name in origins for part in origins[name].parts}
    if unused := [name for name in file.tensors if name not in used and name not in ROPE_TENSORS]:
        _log.warning("the model has no use for %d of the file's tensors, such as %s", len(unused), unused[0])
    if others := [part.type.name for part in used.values() if part.is_quantized and part.type not in BLOCK_TYPES]:
        message = "%d tensors of the type %s have no kernels of their own, and are requantized to int8, which is larger"
        _log.warning(message, len(others), ", ".join(sorted(set(others))))
    return parameters


def _parameter(name: str, shape: tuple[int, ...], origin: Origin) -> Parameter:
    first = origin.parts[0]
    is_transposed = origin.is_interleaved and len(shape) == 3
    expected = (shape[0], shape[2], shape[1]) if is_transposed else shape
    if [size for size in origin.shape if size != 1] != [size for size in expected if size != 1]:
        raise ModelError(
            f"{first.name} has shape {list(origin.shape)}, but the settings in {first.path} imply {list(expected)}. "
            "Use the original model"
        )
    for part in origin.parts:
        part.check_type()
    parameter = Parameter(name, shape, source=partial(_values, origin, shape))
    if not first.is_quantized or origin.shape != expected or len(shape) < 2:
        return parameter
    if any(part.type != first.type for part in origin.parts):
        raise ModelError(f"{first.name} and {origin.parts[1].name} have different types. Use another quantization")
    blocks = _block_type(origin.parts)
    *stack, outputs, inputs = origin.shape
    codes = _GgufCodes(origin, blocks, PackedMatrix(blocks.format, outputs, inputs, experts=stack[0] if stack else 0))
    return replace(parameter, imported=StackedCodes(codes.matrix, codes.read_expert, is_transposed) if stack else codes)


def _values(origin: Origin, shape: tuple[int, ...]) -> Tensor:
    return origin.values().reshape(shape)


def _block_type(parts: Sequence[GgufTensor]) -> BlockType:
    type = parts[0].type
    blocks = BLOCK_TYPES.get(type, requantized(type))
    if type != gguf.GGMLQuantizationType.MXFP4:
        return blocks
    _, block_bytes = gguf.GGML_QUANT_SIZES[type]
    exponents = {each for part in parts for each in np.unique(part.bytes()[..., ::block_bytes]).tolist()}
    return replace(blocks, format=msgspec.structs.replace(blocks.format, scale_type=mxfp4_scale_type(exponents)))
