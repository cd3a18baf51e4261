"""Reads a layer's codes, scales and zero points from where, and in the order that, each format keeps them."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from qcompile.compiler.sources.checkpoint import Checkpoint
from qcompile.compiler.sources.prequantized.schemes import Layout, Scheme
from qcompile.compiler.weights.codecs import Nf4Codec
from qcompile.compiler.weights.layout import ceil_div
from qcompile.errors import ModelError
from qcompile.runtime.artifact.formats import PRECISIONS

_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)
"""The place of each of eight neighbouring outputs in their word."""


@dataclass(frozen=True)
class SavedLayer:
    """One linear layer of a quantized checkpoint."""

    checkpoint: Checkpoint
    scheme: Scheme
    prefix: str
    """The start of its tensors' names, up to and including the last dot."""
    outputs: int
    inputs: int

    @property
    def bits(self) -> int:
        return PRECISIONS[self.scheme.precision].bits

    @property
    def group_size(self) -> int:
        return min(self.scheme.group_size or self.inputs, self.inputs)

    @property
    def groups(self) -> int:
        return ceil_div(self.inputs, self.group_size)

    def words(self, codes: int) -> int:
        """Return how many 32-bit words this many codes take."""
        return ceil_div(codes * self.bits, 32)

    def has(self, key: str) -> bool:
        return self.prefix + key in self.checkpoint.shapes

    def read(self, key: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Read one of the layer's tensors, and check its shape and dtype where they are given."""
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
        """Split 32-bit words into `count` codes along the last axis. A word's first code is in its lowest bits."""
        codes = torch.empty(words.shape, dtype=torch.int32).copy_(words).view(torch.uint8)
        if self.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2)
        return codes[..., :count]


@dataclass(frozen=True)
class Parts:
    """A quantized layer in the form that all formats share."""

    read_codes: Callable[[], Tensor]
    """Reads the codes, which are unsigned and `[outputs, inputs]`."""
    scale: Tensor
    """The scales, `[outputs, groups]`."""
    zero_point: Tensor | None
    """The unsigned zero points, `[outputs, groups]`, or None if the layer is symmetric."""
    group_size: int
    group_of_input: Tensor | None = None
    """GPTQ's `g_idx`: the group that each input belongs to, if the checkpoint says."""


def _gptq(layer: SavedLayer) -> Parts:
    """Read GPTQ's tensors. Codes are packed along the inputs, and zero points along the outputs."""
    zero_words = layer.read("qzeros", layer.groups, layer.words(layer.outputs), dtype=torch.int32)
    if layer.scheme.layout == "gptq":
        # It stores each zero point minus one. GPTQModel subtracts from whole words, so a 0 borrows from its neighbour.
        one_in_each_code = 0x11111111 if layer.bits == 4 else 0x01010101
        zero_words = zero_words + one_in_each_code

    def read_codes() -> Tensor:
        words = layer.read("qweight", layer.words(layer.inputs), layer.outputs, dtype=torch.int32)
        return layer.unpack(words.T, layer.inputs)

    return Parts(
        read_codes=read_codes,
        scale=layer.read("scales", layer.groups, layer.outputs).T,
        zero_point=layer.unpack(zero_words, layer.outputs).T,
        group_size=layer.group_size,
        group_of_input=layer.read("g_idx", layer.inputs) if layer.has("g_idx") else None,
    )


def _awq(layer: SavedLayer) -> Parts:
    """Read AWQ's GEMM tensors. Codes and zero points are packed along the outputs, interleaved within a word."""

    def read_by_output(key: str, rows: int) -> Tensor:
        words = layer.read(key, rows, layer.words(layer.outputs), dtype=torch.int32)
        nibbles = layer.unpack(words, 8 * words.shape[1]).reshape(rows, -1, 8)
        in_order = nibbles[..., _AWQ_NIBBLES].flatten(1)
        return in_order.T[: layer.outputs]

    return Parts(
        read_codes=partial(read_by_output, "qweight", layer.inputs),
        scale=layer.read("scales", layer.groups, layer.outputs).T,
        zero_point=read_by_output("qzeros", layer.groups),
        group_size=layer.group_size,
    )


def _per_group(layer: SavedLayer, key: str) -> Tensor:
    """Read scales or zero points as `[outputs, groups]`.

    The checkpoint may have one for the matrix, for each row, for each group, or for each block of rows and inputs.
    """
    tensor = layer.read(key)
    if tensor.numel() == 1:
        return tensor.reshape(1, 1).expand(layer.outputs, layer.groups)
    rows_per_scale = layer.scheme.rows_per_scale
    is_one_per_row = tensor.shape == (layer.outputs,) and layer.groups == 1
    if not is_one_per_row:
        row_blocks = ceil_div(layer.outputs, rows_per_scale)
        layer.checkpoint.check_shape(layer.prefix + key, (row_blocks, layer.groups))
    return tensor.reshape(-1, layer.groups).repeat_interleave(rows_per_scale, 0)[: layer.outputs]


def _group_of_input(layer: SavedLayer) -> Tensor | None:
    """Read compressed-tensors' `g_idx`, unless it is absent or left at -1."""
    if not layer.has("weight_g_idx"):
        return None
    groups = layer.read("weight_g_idx", layer.inputs)
    return None if (groups == -1).all() else groups


def _packed(layer: SavedLayer) -> Parts:
    """Read compressed-tensors' words. They hold each signed code plus half the range, which is our unsigned one."""
    if not layer.has("weight_zero_point"):
        zero_point = None
    elif layer.read("weight_zero_point").dtype == torch.int32:
        zero_words = layer.read("weight_zero_point", layer.words(layer.outputs), layer.groups)
        zero_point = layer.unpack(zero_words.T, layer.outputs).T
    else:
        zero_point = _per_group(layer, "weight_zero_point").int() + 2 ** (layer.bits - 1)

    def read_codes() -> Tensor:
        words = layer.read("weight_packed", layer.outputs, layer.words(layer.inputs), dtype=torch.int32)
        return layer.unpack(words, layer.inputs)

    return Parts(
        read_codes=read_codes,
        scale=_per_group(layer, "weight_scale"),
        zero_point=zero_point,
        group_size=layer.group_size,
        group_of_input=_group_of_input(layer),
    )


def _int8_codes(layer: SavedLayer) -> Tensor:
    """Read signed bytes as unsigned codes, which are 128 greater."""
    signed = layer.read("weight", layer.outputs, layer.inputs, dtype=torch.int8)
    return signed.view(torch.uint8) ^ 0x80


def _fp8_codes(layer: SavedLayer) -> Tensor:
    codes = layer.read("weight", layer.outputs, layer.inputs, dtype=torch.float8_e4m3fn).view(torch.uint8)
    if (codes & 0x7F).max() == 0x7F:
        raise ModelError(f"{layer.prefix}weight contains NaN. The checkpoint is damaged: use another copy")
    return codes


def _bytes(layer: SavedLayer) -> Parts:
    """Read a layer with a byte for each weight, from compressed-tensors or Quark."""
    is_integer = PRECISIONS[layer.scheme.precision].kind == "integer"
    read_codes = _int8_codes if is_integer else _fp8_codes
    scale = _per_group(layer, "weight_scale")
    zero_point = None
    if is_integer and layer.has("weight_zero_point"):
        zero_point = _per_group(layer, "weight_zero_point").int() + 128
    return Parts(
        read_codes=partial(read_codes, layer),
        scale=scale,
        zero_point=zero_point,
        group_size=layer.group_size,
        group_of_input=_group_of_input(layer),
    )


def _fp8(layer: SavedLayer) -> Parts:
    """Read transformers' or vLLM's fp8. Despite its name, `weight_scale_inv` is what the codes are multiplied by."""
    scale = _per_group(layer, "weight_scale_inv" if layer.has("weight_scale_inv") else "weight_scale")
    if scale.itemsize == 1:  # A biased exponent of two.
        scale = (scale.view(torch.uint8).float() - 127).exp2()
    return Parts(read_codes=partial(_fp8_codes, layer), scale=scale, zero_point=None, group_size=layer.group_size)


def _bnb_int8(layer: SavedLayer) -> Parts:
    """Read bitsandbytes' LLM.int8() tensors. `SCB` has each row's largest magnitude."""
    if layer.has("weight_format") and layer.read("weight_format").any():
        raise ModelError(f"{layer.prefix}weight lies in a GPU's tiles. Save it again with a newer bitsandbytes")
    scale = layer.read("SCB", layer.outputs).float()[:, None] / 127
    return Parts(read_codes=partial(_int8_codes, layer), scale=scale, zero_point=None, group_size=layer.inputs)


def _bnb_nf4(layer: SavedLayer) -> Parts:
    """Read bitsandbytes' NF4 tensors.

    Its blocks run over the flattened matrix, so they are cut into groups that never cross a row. Their scales may be
    quantized in turn ("double quantization"), with a table of 256.
    """
    state_bytes = layer.read("weight.quant_state.bitsandbytes__nf4", dtype=torch.uint8)
    state = json.loads(state_bytes.numpy().tobytes())
    if not torch.allclose(layer.read("weight.quant_map", 16).float(), torch.tensor(Nf4Codec.values)):
        raise ModelError(f"{layer.prefix}weight has a table that is not NF4's. Use the original model")
    block_size = state["blocksize"]
    weight_count = layer.outputs * layer.inputs

    block_scales = layer.read("weight.absmax", ceil_div(weight_count, block_size))
    if layer.has("weight.nested_absmax"):
        nested_scales = layer.read("weight.nested_absmax").repeat_interleave(state["nested_blocksize"])
        table = layer.read("weight.nested_quant_map", 256)
        block_scales = table[block_scales.int()] * nested_scales[: len(block_scales)] + state["nested_offset"]
    group_size = math.gcd(block_size, layer.inputs)
    group_scales = block_scales.repeat_interleave(block_size // group_size)[: weight_count // group_size]

    def read_codes() -> Tensor:
        pairs = layer.read("weight").flatten().view(torch.uint8)
        codes = torch.stack([pairs >> 4, pairs & 15], dim=1).flatten()
        return codes[:weight_count].reshape(layer.outputs, layer.inputs)

    scale = group_scales.reshape(layer.outputs, -1)
    return Parts(read_codes=read_codes, scale=scale, zero_point=None, group_size=group_size)


class LayoutReader(NamedTuple):
    """How to recognize and read a quantized layer of one layout."""

    markers: list[str]
    """A quantized layer has one of these tensors, and no other layer does."""
    read: Callable[[SavedLayer], Parts]


READERS: dict[Layout, LayoutReader] = {
    "gptq": LayoutReader(["qweight"], _gptq),
    "gptq_v2": LayoutReader(["qweight"], _gptq),
    "awq": LayoutReader(["qweight"], _awq),
    "packed": LayoutReader(["weight_packed"], _packed),
    "bytes": LayoutReader(["weight_scale"], _bytes),
    "fp8": LayoutReader(["weight_scale_inv", "weight_scale"], _fp8),
    "bnb_int8": LayoutReader(["SCB"], _bnb_int8),
    "bnb_nf4": LayoutReader(["weight.absmax"], _bnb_nf4),
}
