"""Scales that fold into neighbouring tensors: the model computes the same, and rounds better.

Equalization, AWQ and SmoothQuant differ only in how they choose them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from qcompile.compiler.quantization.links import Link
from qcompile.compiler.weights.rounding import rounding_error, row_chunks
from qcompile.runtime.artifact.formats import WeightFormat

ROWS = ":rows"
COLUMNS = ":columns"

_AWQ_EXPONENTS = (0.0, 0.2, 0.35, 0.5, 0.65, 0.8)
_AWQ_SAMPLE_ROWS = 256
"""About how many rows of a matrix are rounded to judge each exponent."""
_LARGEST_FACTOR = 64
_LARGEST_FACTOR_WITHOUT_TEXT = 4
_TINY = 1e-30


@dataclass
class Rescaling:
    """The factors by which the rows and columns of tensors are multiplied before they are stored."""

    factors: dict[str, Tensor] = field(default_factory=dict)
    """The key is a tensor's name, followed by `ROWS` or `COLUMNS`."""

    def add(self, link: Link, factors: Tensor) -> None:
        """Move a factor for each channel out of the link's sources and into its sinks."""
        for name in link.sources:
            self.factors[name + ROWS] = 1 / factors
        for name in link.sinks:
            self.factors[name + COLUMNS] = factors[link.channels]

    def apply(self, name: str, rows: Tensor, first_row: int = 0, power: int = 1) -> Tensor:
        """Rescale some rows of the tensor `name`, which start at `first_row`. A `power` of -1 undoes that."""
        row_factors = self.factors.get(name + ROWS)
        if row_factors is not None:
            row_factors = row_factors[first_row : first_row + len(rows)] ** power
            if rows.ndim == 2:
                row_factors = row_factors[:, None]
            rows = rows * row_factors
        column_factors = self.factors.get(name + COLUMNS)
        if column_factors is not None:
            rows = rows * column_factors**power
        return rows

    def inputs_of(self, name: str, original: Tensor) -> Tensor:
        """Return the activations that the rescaled matrix gets where the original one got `original`."""
        column_factors = self.factors.get(name + COLUMNS)
        return original if column_factors is None else original / column_factors


def equalizing_factors(link: Link, sinks: Iterable[Tensor]) -> Tensor:
    """Choose factors from the weights alone, so that no column is left to stretch the ranges of all its groups."""
    return _around_one(1 / _weight_magnitudes(link, sinks), _LARGEST_FACTOR_WITHOUT_TEXT)


def smoothquant_factors(link: Link, sinks: Sequence[Tensor], inputs: Tensor) -> Tensor:
    """Choose factors that give activations and weights equal peaks in each channel (Xiao et al., 2023)."""
    input_peaks = link.per_channel(inputs.abs().amax(0), "amax").clamp_min(_TINY)
    column_peaks = torch.stack([sink.abs().amax(0) for sink in sinks]).amax(0)
    weight_peaks = link.per_channel(column_peaks, "amax").clamp_min(_TINY)
    return _around_one(input_peaks.sqrt() / weight_peaks.sqrt(), _LARGEST_FACTOR)


def awq_factors(link: Link, sinks: Sequence[tuple[Tensor, WeightFormat]], inputs: Tensor) -> Tensor:
    """Choose factors that give channels with large activations finer steps (Lin et al., 2024).

    Of several exponents, the one with the least error in the sinks' outputs is taken.
    """
    input_energy = inputs.square().mean(0)
    input_magnitudes = link.per_channel(input_energy, "mean").clamp_min(_TINY).sqrt()
    weight_magnitudes = _weight_magnitudes(link, (weight for weight, _ in sinks))

    def factors_for(exponent: float) -> Tensor:
        return _around_one(input_magnitudes**exponent / weight_magnitudes ** (1 - exponent), _LARGEST_FACTOR)

    def output_error(factors: Tensor) -> float:
        column_factors = factors[link.channels]
        total = 0.0
        for weight, format in sinks:
            stride = max(1, len(weight) // _AWQ_SAMPLE_ROWS)
            error = rounding_error(weight[::stride] * column_factors, format) / column_factors
            total += stride * float(error.square().sum(0) @ input_energy)
        return total

    return min(map(factors_for, _AWQ_EXPONENTS), key=output_error)


def _around_one(factors: Tensor, limit: float) -> Tensor:
    """Scale the factors to a median of 1, and clamp them to within `limit` times that."""
    return (factors / factors.median()).clamp(1 / limit, limit)


def _weight_magnitudes(link: Link, sinks: Iterable[Tensor]) -> Tensor:
    """Return how large each channel's weights are, relative to the others of their rows."""
    column_shares = torch.zeros(len(link.channels))
    for sink in sinks:
        for rows in row_chunks(sink):
            squares = rows.float().square()
            row_energy = squares.sum(1).clamp_min(_TINY)
            column_shares += row_energy.reciprocal() @ squares
    return link.per_channel(column_shares, "mean").clamp_min(_TINY).sqrt()
