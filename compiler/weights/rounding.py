"""Rounding to the nearest code, per group, with Brevitas' statistics and integer quantizer.

These are the parts that Brevitas' `ShiftedUint8WeightGroupQuantFloat` is assembled from. They are used
directly so that each scale is rounded to its stored type before the codes are chosen.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from brevitas.core.quant import IntQuant
from brevitas.core.stats import AbsMax, AbsMinMax, NegativeMinOrZero
from torch import Tensor, nn

from qcompile.compiler.weights.layout import E5M3_SHIFT, LARGEST_FP8, NF4_VALUES, ROW_PADDING, QuantizedWeight
from qcompile.runtime.artifact.formats import ScaleType, WeightFormat

_WEIGHTS_PER_CHUNK = 2**19  # Small enough for the temporaries to stay in the CPU's cache.
_SMALLEST_F16 = 2.0**-24
_RANGES = (0.97, 0.94, 0.91, 0.88, 0.84)
"""The parts of a group's whole range that a search tries."""

_INTEGERS = IntQuant(narrow_range=False, signed=False, input_view_impl=nn.Identity())
_NF4 = torch.tensor(NF4_VALUES)


@dataclass(frozen=True)
class Grid:
    """The values that codes can stand for. Scales and zero points are `[rows, groups, 1]`."""

    format: WeightFormat
    scale: Tensor
    zero_point: Tensor

    def encode(self, groups: Tensor) -> Tensor:
        codes: Tensor
        if self.format.precision == "fp8":
            return (groups / self.scale).clamp(-LARGEST_FP8, LARGEST_FP8).to(torch.float8_e4m3fn).view(torch.uint8)
        if self.format.precision == "nf4":
            codes = torch.bucketize((groups / self.scale).contiguous(), (_NF4[1:] + _NF4[:-1]) / 2)
        else:
            codes = _INTEGERS.to_int(self.scale, self.zero_point, torch.tensor(float(self.format.bits)), groups)
        return codes.to(torch.uint8)

    def decode(self, codes: Tensor) -> Tensor:
        if self.format.precision == "fp8":
            return codes.view(torch.float8_e4m3fn).float() * self.scale
        return (_NF4[codes.int()] if self.format.precision == "nf4" else codes - self.zero_point) * self.scale

    def squared_error(self, groups: Tensor, importance: Tensor) -> Tensor:
        return ((self.decode(self.encode(groups)) - groups).square() * importance).sum(2, keepdim=True)

    def weight(self, codes: Tensor) -> QuantizedWeight:
        return QuantizedWeight(codes.numpy(), self.scale[..., 0].numpy(), self.zero_point[..., 0].numpy())


def rows_per_chunk(inputs: int) -> int:
    return max(1, _WEIGHTS_PER_CHUNK // inputs // ROW_PADDING) * ROW_PADDING


def row_chunks(rows: Tensor) -> Sequence[Tensor]:
    return torch.split(rows, rows_per_chunk(rows.shape[1]))


def in_groups(rows: Tensor, format: WeightFormat) -> Tensor:
    padded = nn.functional.pad(rows, (0, -rows.shape[1] % format.group_size))
    return padded.reshape(len(rows), -1, format.group_size)


def _stored_scale(exact: Tensor, type: ScaleType) -> Tensor:
    if type == "fp32":
        return exact.clamp_min(1e-30)
    nearest = exact.half()
    if type == "e5m3":
        step = 1 << E5M3_SHIFT
        return ((nearest.view(torch.int16) + step // 2) & -step).clamp_min(step).view(torch.float16).float()
    # Rounding an integer format's scale down would clip the group, badly so among subnormals.
    above = torch.nextafter(nearest, nearest.new_tensor(torch.inf))
    return torch.where(nearest < exact, above, nearest).float().clamp_min(_SMALLEST_F16)


def _spanning(ends: Tensor, format: WeightFormat) -> Grid:
    if format.zero_point == "none":
        middle = 2 ** (format.bits - 1) * format.is_integer
        top = {"fp8": LARGEST_FP8, "nf4": 1}.get(format.precision, middle - 1)
        scale = _stored_scale(AbsMax(2, keepdim=True)(ends) / top, format.scale_type)
        return Grid(format, scale, torch.full_like(scale, middle))
    bits = torch.tensor(float(format.bits))
    scale = _stored_scale(AbsMinMax(2, keepdim=True)(ends) / _INTEGERS.max_int(bits), format.scale_type)
    depth = -NegativeMinOrZero(2, keepdim=True)(ends)
    if format.zero_point == "int":
        return Grid(format, scale, _INTEGERS.to_int(scale, torch.tensor(0.0), bits, depth))
    return Grid(format, scale, (depth / scale).half().float())


def fit_grid(groups: Tensor, format: WeightFormat, importance: Tensor | None = None) -> Grid:
    """Each group's range includes zero, so its zero point is within the codes'.

    Given each input's importance, a 4-bit group takes the range with the least weighted error, which may clip.
    """
    # Brevitas extends a range down to zero but not up to it, which would clip an all-negative group.
    ends = torch.cat([groups.amin(2, keepdim=True), groups.amax(2, keepdim=True).clamp_min(0)], dim=2)
    best = _spanning(ends, format)
    if importance is None or format.bits > 4:
        return best
    importance = in_groups(importance[None], format)
    least = best.squared_error(groups, importance)
    for part in _RANGES:
        grid = _spanning(ends * part, format)
        error = grid.squared_error(groups, importance)
        better, least = error < least, torch.minimum(error, least)
        best = Grid(format, grid.scale.where(better, best.scale), grid.zero_point.where(better, best.zero_point))
    return best


@torch.inference_mode()
def quantize(rows: Tensor, format: WeightFormat, importance: Tensor | None = None) -> QuantizedWeight:
    """Quantize f32 `[rows, inputs]`."""
    groups = in_groups(rows, format)
    grid = fit_grid(groups, format, importance)
    return grid.weight(grid.encode(groups))


def dequantize(weight: QuantizedWeight, format: WeightFormat, inputs: int) -> Tensor:
    grid = Grid(format, *(torch.from_numpy(each)[..., None] for each in (weight.scale, weight.zero_point)))
    return grid.decode(torch.from_numpy(weight.codes)).flatten(1)[:, :inputs]


def rounding_error(rows: Tensor, format: WeightFormat) -> Tensor:
    chunks = row_chunks(rows)
    return torch.cat([dequantize(quantize(chunk, format), format, rows.shape[1]) - chunk for chunk in chunks])
