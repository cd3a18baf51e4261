"""Takes the codes and scales out of GGUF's blocks. ggml's `ggml-common.h` has the structs that are read here."""

from collections.abc import Callable
from dataclasses import dataclass

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as GgmlType
from numpy.typing import NDArray

from qcompile.compiler.weights.layout import QuantizedWeight
from qcompile.compiler.weights.numbers import Floats
from qcompile.compiler.weights.rounding import quantize
from qcompile.compiler.weights.sub_blocks import join_multipliers
from qcompile.runtime.artifact.formats import Precision, WeightFormat, ZeroPoint

Bytes = NDArray[np.uint8]

_LARGEST_ZERO_POINT = 2.0**15
_REQUANTIZED = WeightFormat("int8", group_size=32)


def _fields(packed: Bytes, bits: int, stride: int) -> Bytes:
    """Split bytes into fields. Every `stride` bytes give all their lowest fields, then all their next, and so on."""
    runs = packed.reshape(*packed.shape[:-1], -1, 1, stride)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields: Bytes = (runs >> shifts) & np.uint8((1 << bits) - 1)
    return fields.reshape(*packed.shape[:-1], -1)


def _joined(low: Bytes, high: Bytes, low_bits: int) -> Bytes:
    return low | high << np.uint8(low_bits)


def _half(blocks: Bytes, start: int) -> Floats:
    """Read the f16 at that byte of each block."""
    return np.ascontiguousarray(blocks[..., start:][..., :2]).view(np.float16)[..., 0].astype(np.float32)


def _signed(six_bits: Bytes) -> Bytes:
    """Return `six_bits - 32` as the bytes of signed numbers."""
    return six_bits - np.uint8(32)


def _symmetric(format: WeightFormat, codes: Bytes, scale: Floats, multipliers: Bytes | None = None) -> QuantizedWeight:
    return QuantizedWeight(codes, scale, np.full_like(scale, format.implied_zero_point), multipliers)


def _with_offset(codes: Bytes, scale: Floats, offset: Floats) -> QuantizedWeight:
    """Turn `scale * code + offset` into a zero point. Where the scale is nothing beside it, the offset is all."""
    is_flat = np.abs(offset) >= np.abs(scale) * _LARGEST_ZERO_POINT
    scale = np.where(is_flat, offset, scale)
    zero_point = -np.divide(offset, scale, out=np.ones_like(scale), where=~is_flat)
    return QuantizedWeight(codes * ~is_flat[..., None], scale, zero_point.astype(np.float16).astype(np.float32))


def _nibbles(blocks: Bytes) -> Bytes:
    """Return the 32 codes in a block's last 16 bytes."""
    return _fields(blocks[..., -16:], 4, stride=16)


def _five_bits(blocks: Bytes) -> Bytes:
    return _joined(_nibbles(blocks), _fields(blocks[..., -20:-16], 1, stride=1), low_bits=4)


def _q4_0(format: WeightFormat, blocks: Bytes) -> QuantizedWeight:
    return _symmetric(format, _nibbles(blocks), _half(blocks, 0))


def _q4_1(format: WeightFormat, blocks: Bytes) -> QuantizedWeight:
    return _with_offset(_nibbles(blocks), _half(blocks, 0), _half(blocks, 2))


def _q5_0(format: WeightFormat, blocks: Bytes) -> QuantizedWeight:
    return _symmetric(format, _five_bits(blocks), _half(blocks, 0))


def _q5_1(format: WeightFormat, blocks: Bytes) -> QuantizedWeight:
    return _with_offset(_five_bits(blocks), _half(blocks, 0), _half(blocks, 2))


def _q8_0(format: WeightFormat, blocks: Bytes) -> QuantizedWeight:
    return _symmetric(format, blocks[..., 2:] ^ np.uint8(0x80), _half(blocks, 0))


def _mxfp4(format: WeightFormat, blocks: Bytes) -> QuantizedWeight:
    powers_of_two = (blocks[..., 0].astype(np.int32) << 23).view(np.float32)
    return _symmetric(format, _nibbles(blocks), powers_of_two)


def _q2_k(format: WeightFormat, blocks: Bytes) -> QuantizedWeight:
    codes = _fields(blocks[..., 16:80], 2, stride=32)
    return QuantizedWeight(codes, _half(blocks, 80), _half(blocks, 82), multipliers=blocks[..., :16])


def _q3_k(format: WeightFormat, blocks: Bytes) -> QuantizedWeight:
    codes = _joined(_fields(blocks[..., 32:96], 2, stride=32), _fields(blocks[..., :32], 1, stride=32), low_bits=2)
    multipliers = _joined(
        _fields(blocks[..., 96:104], 4, stride=8), _fields(blocks[..., 104:108], 2, stride=4), low_bits=4
    )
    return _symmetric(format, codes, _half(blocks, 108), _signed(multipliers))


def _q4_k(format: WeightFormat, blocks: Bytes) -> QuantizedWeight:
    """Read Q4_K, or Q5_K, which has a fifth bit for each code between the multipliers and the nibbles."""
    codes = _fields(blocks[..., -128:], 4, stride=32)
    if format.bits == 5:
        codes |= _fields(blocks[..., 16:48], 1, stride=32) << 4
    # The first four of each kind have a byte. The others have a nibble, and the top bits of those bytes.
    scale_bytes, minimum_bytes, nibbles = np.split(blocks[..., 4:16], 3, axis=-1)
    of_scale = np.concatenate([scale_bytes & 63, nibbles & 15 | scale_bytes >> 6 << 4], axis=-1)
    of_minimum = np.concatenate([minimum_bytes & 63, nibbles >> 4 | minimum_bytes >> 6 << 4], axis=-1)
    return QuantizedWeight(codes, _half(blocks, 0), _half(blocks, 2), join_multipliers(format, of_scale, of_minimum))


def _q6_k(format: WeightFormat, blocks: Bytes) -> QuantizedWeight:
    codes = _joined(_fields(blocks[..., :128], 4, stride=64), _fields(blocks[..., 128:192], 2, stride=32), low_bits=4)
    return _symmetric(format, codes, _half(blocks, 208), multipliers=blocks[..., 192:208])


def _iq4_xs(format: WeightFormat, blocks: Bytes) -> QuantizedWeight:
    multipliers = _joined(_fields(blocks[..., 4:8], 4, stride=1), _fields(blocks[..., 2:4], 2, stride=1), low_bits=4)
    return _symmetric(format, _fields(blocks[..., 8:], 4, stride=16), _half(blocks, 0), _signed(multipliers))


@dataclass(frozen=True)
class BlockType:
    """One of GGUF's quantized types, and the format that it is stored in."""

    type: GgmlType
    format: WeightFormat
    take_codes: Callable[[WeightFormat, Bytes], QuantizedWeight] | None
    """Reads `[rows, blocks, bytes]`. Without it, the type is decoded and quantized again."""

    def read(self, rows: Bytes) -> QuantizedWeight:
        """Read `[rows, bytes]` of a tensor."""
        if self.take_codes is None:
            return quantize(torch.from_numpy(gguf.dequantize(rows, self.type)), self.format)
        _, block_bytes = gguf.GGML_QUANT_SIZES[self.type]
        return self.take_codes(self.format, rows.reshape(len(rows), -1, block_bytes))


def requantized(type: GgmlType) -> BlockType:
    return BlockType(type, _REQUANTIZED, take_codes=None)


_KEPT: dict[GgmlType, tuple[Precision, ZeroPoint, Callable[[WeightFormat, Bytes], QuantizedWeight]]] = {
    GgmlType.Q4_0: ("int4", "none", _q4_0),
    GgmlType.Q4_1: ("int4", "float", _q4_1),
    GgmlType.Q5_0: ("int5", "none", _q5_0),
    GgmlType.Q5_1: ("int5", "float", _q5_1),
    GgmlType.Q8_0: ("int8", "none", _q8_0),
    GgmlType.Q2_K: ("q2_k", "float", _q2_k),
    GgmlType.Q3_K: ("q3_k", "none", _q3_k),
    GgmlType.Q4_K: ("q4_k", "float", _q4_k),
    GgmlType.Q5_K: ("q5_k", "float", _q4_k),
    GgmlType.Q6_K: ("q6_k", "none", _q6_k),
    GgmlType.IQ4_NL: ("iq4_nl", "none", _q4_0),
    GgmlType.IQ4_XS: ("iq4_xs", "none", _iq4_xs),
}
BLOCK_TYPES = {
    type: BlockType(type, WeightFormat(precision, gguf.GGML_QUANT_SIZES[type][0], zero_point), take_codes)
    for type, (precision, zero_point, take_codes) in _KEPT.items()
} | {GgmlType.MXFP4: BlockType(GgmlType.MXFP4, WeightFormat("mxfp4", 32, scale_type="bf16"), _mxfp4)}
"""The types that keep their own codes. MXFP4's scales may also fit a byte, which only reading them all shows."""
