"""Where each format keeps a layer's codes, scales and zero points, and in what order."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from qcompile.compiler.sources.checkpoint import Checkpoint
from qcompile.compiler.sources.prequantized.schemes import Layout, Scheme
from qcompile.compiler.weights.layout import NF4_VALUES, ceil_div
from qcompile.errors import ModelError
from qcompile.runtime.artifact.formats import PRECISION_BITS

_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)
"""Where each of eight neighbouring outputs lies in its word."""


@dataclass(frozen=True)
class SavedLayer:
    checkpoint: Checkpoint
    scheme: Scheme
    prefix: str
    outputs: int
    inputs: int

    @property
    def bits(self) -> int:
        return PRECISION_BITS[self.scheme.precision]

    @property
    def group_size(self) -> int:
        return min(self.scheme.group_size or self.inputs, self.inputs)

    @property
    def groups(self) -> int:
        return ceil_div(self.inputs, self.group_size)

    def words(self, codes: int) -> int:
        return ceil_div(codes * self.bits, 32)

    def has(self, key: str) -> bool:
        return self.prefix + key in self.checkpoint.shapes

    def read(self, key: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        name = self.prefix + key
        if not self.has(key):
            raise ModelError(f"the checkpoint has no tensor {name}. Use a complete checkpoint")
        if shape:
            self.checkpoint.check_shape(name, shape)
        tensor = self.checkpoint.read_any(name)
        if dtype not in (None, tensor.dtype):
            raise ModelError(f"{name} is stored as {tensor.dtype}, not {dtype}. Use the original model")
        return tensor

    def unpack(self, words: Tensor, count: int) -> Tensor:
        """Along the last axis, with the first code in the lowest bits."""
        codes = torch.empty(words.shape, dtype=torch.int32).copy_(words).view(torch.uint8)
        if self.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2)
        return codes[..., :count]


@dataclass(frozen=True)
class Parts:
    codes: Callable[[], Tensor]
    """Unsigned, `[outputs, inputs]`."""
    scale: Tensor
    """`[outputs, groups]`, as is the zero point."""
    zero_point: Tensor | None
    group_size: int
    group_of_input: Tensor | None = None


def _gptq(layer: SavedLayer) -> Parts:
    words = layer.read("qzeros", layer.groups, layer.words(layer.outputs), dtype=torch.int32)
    if layer.scheme.layout == "gptq":
        # It stores each zero point minus one. GPTQModel subtracts from whole words, so a 0 borrows from its neighbour.
        words = words + (0x11111111 if layer.bits == 4 else 0x01010101)
    shape = layer.words(layer.inputs), layer.outputs
    return Parts(
        lambda: layer.unpack(layer.read("qweight", *shape, dtype=torch.int32).T, layer.inputs),
        layer.read("scales", layer.groups, layer.outputs).T,
        layer.unpack(words, layer.outputs).T,
        layer.group_size,
        layer.read("g_idx", layer.inputs) if layer.has("g_idx") else None,
    )


def _awq(layer: SavedLayer) -> Parts:
    def by_output(key: str, rows: int) -> Tensor:
        words = layer.read(key, rows, layer.words(layer.outputs), dtype=torch.int32)
        nibbles = layer.unpack(words, 8 * words.shape[1]).reshape(rows, -1, 8)
        return nibbles[..., _AWQ_NIBBLES].flatten(1).T[: layer.outputs]

    scale = layer.read("scales", layer.groups, layer.outputs).T
    return Parts(lambda: by_output("qweight", layer.inputs), scale, by_output("qzeros", layer.groups), layer.group_size)


def _per_group(layer: SavedLayer, key: str) -> Tensor:
    """From one value for the matrix, for each row, for each group, or for each block of rows and inputs."""
    tensor, height = layer.read(key), layer.scheme.rows_per_scale
    if tensor.numel() == 1:
        return tensor.reshape(1, 1).expand(layer.outputs, layer.groups)
    if tensor.shape != (layer.outputs,) or layer.groups > 1:
        layer.checkpoint.check_shape(layer.prefix + key, (ceil_div(layer.outputs, height), layer.groups))
    return tensor.reshape(-1, layer.groups).repeat_interleave(height, 0)[: layer.outputs]


def _scattered_groups(layer: SavedLayer) -> Tensor | None:
    groups = layer.read("weight_g_idx", layer.inputs) if layer.has("weight_g_idx") else None
    return None if groups is None or (groups == -1).all() else groups


def _packed(layer: SavedLayer) -> Parts:
    """compressed-tensors' words. They hold each signed code plus half the range, which is our unsigned one."""
    points = None
    if layer.has("weight_zero_point") and layer.read("weight_zero_point").dtype == torch.int32:
        words = layer.read("weight_zero_point", layer.words(layer.outputs), layer.groups)
        points = layer.unpack(words.T, layer.outputs).T
    elif layer.has("weight_zero_point"):
        points = _per_group(layer, "weight_zero_point").int() + 2 ** (layer.bits - 1)
    shape = layer.outputs, layer.words(layer.inputs)
    return Parts(
        lambda: layer.unpack(layer.read("weight_packed", *shape, dtype=torch.int32), layer.inputs),
        _per_group(layer, "weight_scale"),
        points,
        layer.group_size,
        _scattered_groups(layer),
    )


def _signed_bytes(layer: SavedLayer) -> Tensor:
    return layer.read("weight", layer.outputs, layer.inputs, dtype=torch.int8).view(torch.uint8) ^ 0x80


def _fp8_bytes(layer: SavedLayer) -> Tensor:
    codes = layer.read("weight", layer.outputs, layer.inputs, dtype=torch.float8_e4m3fn).view(torch.uint8)
    if (codes & 0x7F).max() == 0x7F:
        raise ModelError(f"{layer.prefix}weight contains NaN. The checkpoint is damaged: use another copy")
    return codes


def _bytes(layer: SavedLayer) -> Parts:
    """A byte for each weight, from compressed-tensors or Quark."""
    is_fp8 = layer.scheme.precision == "fp8"
    has_points = layer.has("weight_zero_point") and not is_fp8
    return Parts(
        lambda: _fp8_bytes(layer) if is_fp8 else _signed_bytes(layer),
        _per_group(layer, "weight_scale"),
        _per_group(layer, "weight_zero_point").int() + 128 if has_points else None,
        layer.group_size,
        _scattered_groups(layer),
    )


def _bnb_int8(layer: SavedLayer) -> Parts:
    if layer.has("weight_format") and layer.read("weight_format").any():
        raise ModelError(f"{layer.prefix}weight lies in a GPU's tiles. Save it again with a newer bitsandbytes")
    return Parts(
        lambda: _signed_bytes(layer), layer.read("SCB", layer.outputs).float()[:, None] / 127, None, layer.inputs
    )


def _bnb_nf4(layer: SavedLayer) -> Parts:
    """Blocks run over the flattened matrix. Their scales may be quantized in turn, with a table of 256."""
    state = json.loads(layer.read("weight.quant_state.bitsandbytes__nf4", dtype=torch.uint8).numpy().tobytes())
    if not torch.allclose(layer.read("weight.quant_map", 16).float(), torch.tensor(NF4_VALUES)):
        raise ModelError(f"{layer.prefix}weight has a table that is not NF4's. Use the original model")
    block, count = state["blocksize"], layer.outputs * layer.inputs
    scale = layer.read("weight.absmax", ceil_div(count, block))
    if layer.has("weight.nested_absmax"):
        outer = layer.read("weight.nested_absmax").repeat_interleave(state["nested_blocksize"])[: len(scale)]
        scale = layer.read("weight.nested_quant_map", 256)[scale.int()] * outer + state["nested_offset"]
    size = math.gcd(block, layer.inputs)

    def codes() -> Tensor:
        pairs = layer.read("weight").flatten().view(torch.uint8)
        return torch.stack([pairs >> 4, pairs & 15], dim=1).flatten()[:count].reshape(layer.outputs, layer.inputs)

    return Parts(codes, scale.repeat_interleave(block // size)[: count // size].reshape(layer.outputs, -1), None, size)


LAYOUTS: dict[Layout, tuple[str, Callable[[SavedLayer], Parts]]] = {
    "gptq": ("qweight", _gptq),
    "gptq_v2": ("qweight", _gptq),
    "awq": ("qweight", _awq),
    "packed": ("weight_packed", _packed),
    "bytes": ("weight_scale", _bytes),
    "bnb_int8": ("SCB", _bnb_int8),
    "bnb_nf4": ("weight.absmax", _bnb_nf4),
}
"""The tensor that only a quantized layer has, and the reader of such a layer."""
