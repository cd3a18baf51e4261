"""Rounding to the nearest code, per group, with Brevitas' statistics and integer quantizer.

These are the parts that Brevitas' `ShiftedUint8WeightGroupQuantFloat` is assembled from. They are used
directly so that each scale is rounded to its stored type before the codes are chosen.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch
from brevitas.core.quant import IntQuant
from brevitas.core.stats import AbsMax, AbsMinMax, NegativeMinOrZero
from torch import Tensor, nn

from qcompile.compiler.weights.codecs import IntegerCodec, quantized_codec
from qcompile.compiler.weights.layout import ROW_PADDING, QuantizedWeight
from qcompile.compiler.weights.numbers import FLOAT_CODECS, SCALE_CODECS, NumberCodec
from qcompile.runtime.artifact.formats import Precision, WeightFormat

_WEIGHTS_PER_CHUNK = 2**19  # Small enough for the temporaries to stay in the CPU's cache.
_RANGES = {
    2: (0.88, 0.78, 0.68, 0.58),
    3: (0.92, 0.85, 0.78, 0.7),
    4: (0.97, 0.94, 0.91, 0.88, 0.84),
    5: (0.95,),
    6: (0.97,),
}
"""The parts of a group's whole range that a search tries, by the bits of a code."""

_INTEGERS = IntQuant(narrow_range=False, signed=False, input_view_impl=nn.Identity())


def torch_dtype(number: NumberCodec) -> torch.dtype:
    """Return the torch type that holds every value of a number type exactly."""
    dtype: torch.dtype = getattr(torch, number.dtype.name)
    return dtype


def float_precision(dtype: torch.dtype) -> Precision:
    """Return the float precision that keeps a tensor's type, or fp32 if there is none."""
    for precision, number in FLOAT_CODECS.items():
        if torch_dtype(number) == dtype:
            return precision
    return "fp32"


@dataclass(frozen=True)
class Grid:
    """The values that codes can stand for. Scales and zero points are `[rows, groups, 1]`."""

    format: WeightFormat
    scale: Tensor
    zero_point: Tensor

    def encode(self, groups: Tensor) -> Tensor:
        """Return the nearest code to each weight."""
        return _rounding(self.format).encode(self, groups).to(torch.uint8)

    def decode(self, codes: Tensor) -> Tensor:
        """Return the weight that each code stands for."""
        return _rounding(self.format).steps(self, codes) * self.scale

    def squared_error(self, groups: Tensor, importance: Tensor) -> Tensor:
        """Return each group's rounding error, with each input's square weighted by its importance."""
        error = self.decode(self.encode(groups)) - groups
        return (error.square() * importance).sum(2, keepdim=True)

    def weight(self, codes: Tensor) -> QuantizedWeight:
        """Return these codes with the grid's scales and zero points, ready to be packed."""
        return QuantizedWeight(
            codes=codes.numpy(), scale=self.scale[..., 0].numpy(), zero_point=self.zero_point[..., 0].numpy()
        )


class _Rounding(ABC):
    """A way to find codes in torch. It lives apart from the codecs, which the backends import without torch."""

    @abstractmethod
    def encode(self, grid: Grid, groups: Tensor) -> Tensor:
        """Return the nearest code to each weight, in any type."""

    @abstractmethod
    def steps(self, grid: Grid, codes: Tensor) -> Tensor:
        """Return what each code stands for, before its scale."""


class _NearestValue(_Rounding):
    """Searches a codec's values, so it suits any codec."""

    def __init__(self, values: Sequence[float]) -> None:
        self._values = torch.tensor(values, dtype=torch.float32)
        ascending, codes = self._values.sort(stable=True)
        self._boundaries = (ascending[1:] + ascending[:-1]) / 2
        self._code_of_rank = None if torch.equal(ascending, self._values) else codes

    def encode(self, grid: Grid, groups: Tensor) -> Tensor:
        ranks = torch.bucketize((groups / grid.scale).contiguous(), self._boundaries)
        return ranks if self._code_of_rank is None else self._code_of_rank[ranks]

    def steps(self, grid: Grid, codes: Tensor) -> Tensor:
        return self._values[codes.int()]


class _NearestInteger(_Rounding):
    def encode(self, grid: Grid, groups: Tensor) -> Tensor:
        bits = torch.tensor(float(grid.format.bits))
        codes: Tensor = _INTEGERS.to_int(grid.scale, grid.zero_point, bits, groups)
        return codes

    def steps(self, grid: Grid, codes: Tensor) -> Tensor:
        return codes - grid.zero_point


@dataclass(frozen=True)
class _NearestFloat(_Rounding):
    """Casts to one of torch's 8-bit float types, with ties to even."""

    dtype: torch.dtype
    largest: float

    def encode(self, grid: Grid, groups: Tensor) -> Tensor:
        steps = (groups / grid.scale).clamp(-self.largest, self.largest)
        return steps.to(self.dtype).view(torch.uint8)

    def steps(self, grid: Grid, codes: Tensor) -> Tensor:
        return codes.view(self.dtype).float()


@cache
def _rounding(format: WeightFormat) -> _Rounding:
    codec = quantized_codec(format)
    if isinstance(codec, IntegerCodec):
        return _NearestInteger()
    if codec.column_number:
        return _NearestFloat(torch_dtype(codec.column_number), codec.largest)
    return _NearestValue(codec.values)


def rows_per_chunk(inputs: int) -> int:
    """Return how many rows to quantize at a time. Such a chunk packs without padding."""
    return max(1, _WEIGHTS_PER_CHUNK // inputs // ROW_PADDING) * ROW_PADDING


def row_chunks(rows: Tensor) -> Sequence[Tensor]:
    return torch.split(rows, rows_per_chunk(rows.shape[1]))


def in_groups(rows: Tensor, format: WeightFormat) -> Tensor:
    """Pad `[rows, inputs]` with zeros, and split it into `[rows, groups, group_size]`."""
    padded = nn.functional.pad(rows, (0, -rows.shape[1] % format.group_size))
    return padded.reshape(len(rows), -1, format.group_size)


def _stored_scale(exact: Tensor, format: WeightFormat) -> Tensor:
    number = SCALE_CODECS[format.scale_type]
    rounding = number.round_scales if format.is_integer else number.round_table_scales
    return torch.from_numpy(rounding(exact.detach().numpy()))


def _spanning_grid(ends: Tensor, format: WeightFormat) -> Grid:
    """Return the grid that just covers each group's lowest and highest value."""
    if format.zero_point == "none":
        magnitude = AbsMax(2, keepdim=True)(ends)
        scale = _stored_scale(magnitude / quantized_codec(format).largest, format)
        return Grid(format, scale, zero_point=torch.full_like(scale, format.implied_zero_point))
    bits = torch.tensor(float(format.bits))
    span = AbsMinMax(2, keepdim=True)(ends)
    scale = _stored_scale(span / _INTEGERS.max_int(bits), format)
    depth = -NegativeMinOrZero(2, keepdim=True)(ends)
    if format.zero_point == "int":
        return Grid(format, scale, zero_point=_INTEGERS.to_int(scale, torch.tensor(0.0), bits, depth))
    return Grid(format, scale, zero_point=(depth / scale).half().float())


def fit_grid(groups: Tensor, format: WeightFormat, importance: Tensor | None = None) -> Grid:
    """Choose each group's scale and zero point. Its range includes zero, so its zero point is within the codes'.

    Given each input's importance, a group of under 8 bits takes the range with the least weighted error. It may clip.
    """
    lowest = groups.amin(2, keepdim=True)
    # Brevitas extends a range down to zero but not up to it, which would clip an all-negative group.
    highest = groups.amax(2, keepdim=True).clamp_min(0)
    ends = torch.cat([lowest, highest], dim=2)
    best = _spanning_grid(ends, format)
    if importance is None or format.bits not in _RANGES:
        return best
    importance = in_groups(importance[None], format)
    least_error = best.squared_error(groups, importance)
    for part in _RANGES[format.bits]:
        grid = _spanning_grid(ends * part, format)
        error = grid.squared_error(groups, importance)
        is_better = error < least_error
        least_error = torch.minimum(error, least_error)
        best = Grid(
            format,
            scale=grid.scale.where(is_better, best.scale),
            zero_point=grid.zero_point.where(is_better, best.zero_point),
        )
    return best


@torch.inference_mode()
def quantize(rows: Tensor, format: WeightFormat, importance: Tensor | None = None) -> QuantizedWeight:
    """Quantize f32 `[rows, inputs]`."""
    groups = in_groups(rows, format)
    grid = fit_grid(groups, format, importance)
    return grid.weight(grid.encode(groups))


def dequantize(weight: QuantizedWeight, format: WeightFormat, inputs: int) -> Tensor:
    """Return the f32 `[rows, inputs]` that a quantized weight stands for."""
    scale = torch.from_numpy(weight.scale)[..., None]
    zero_point = torch.from_numpy(weight.zero_point)[..., None]
    groups = Grid(format, scale, zero_point).decode(torch.from_numpy(weight.codes))
    return groups.flatten(1)[:, :inputs]


def rounding_error(rows: Tensor, format: WeightFormat) -> Tensor:
    """Return what quantizing adds to each weight."""
    errors = []
    for chunk in row_chunks(rows):
        rounded = dequantize(quantize(chunk, format), format, rows.shape[1])
        errors.append(rounded - chunk)
    return torch.cat(errors)
