"""Scales that fold into neighbouring tensors: the model computes the same, and rounds better.

Equalization, AWQ and SmoothQuant differ only in how they choose them.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from qcompile.compiler.ops.rows import Hadamard
from qcompile.compiler.quantization.links import Link
from qcompile.compiler.weights.rounding import rounding_error, row_chunks
from qcompile.runtime.artifact.formats import WeightFormat

_ROWS = ":rows"
_COLUMNS = ":columns"
_ROTATION = ":rotation"

_AWQ_EXPONENTS = (0.0, 0.2, 0.35, 0.5, 0.65, 0.8)
_AWQ_SAMPLE_ROWS = 256
"""About how many rows of a matrix are rounded to judge each exponent."""
_LARGEST_FACTOR = 64
_LARGEST_FACTOR_WITHOUT_TEXT = 4
_TINY = 1e-30


@dataclass
class Rescaling:
    """The factors by which the rows and columns of tensors are multiplied before they are stored, and any rotation."""

    factors: dict[str, Tensor] = field(default_factory=dict)
    """The key is a tensor's name, followed by `_ROWS` or `_COLUMNS`, or by `_ROTATION` for the size of a block."""

    @classmethod
    def rotating(cls, blocks: Mapping[str, int]) -> "Rescaling":
        """Return a rescaling that so far only rotates the named matrices, each in blocks of the given size."""
        return cls({name + _ROTATION: torch.tensor([block]) for name, block in blocks.items()})

    @staticmethod
    def is_key(name: str) -> bool:
        return name.endswith((_ROWS, _COLUMNS, _ROTATION))

    def add(self, link: Link, factors: Tensor) -> None:
        """Move a factor for each channel out of the link's sources and into its sinks."""
        for name in link.sources:
            self.factors[name + _ROWS] = 1 / factors
        for name in link.sinks:
            self.add_to_sink(link, name, factors)

    def add_to_sink(self, link: Link, name: str, factors: Tensor) -> None:
        """Multiply the columns of one of the link's sinks by a factor for each channel."""
        self.factors[name + _COLUMNS] = factors[link.channels]

    def rotation(self, name: str) -> int:
        """Return the size of the blocks in which a matrix's columns are rotated, or 0."""
        return int(self.factors.get(name + _ROTATION, 0))

    def apply(self, name: str, rows: Tensor, first_row: int = 0) -> Tensor:
        """Rescale and then rotate some rows of the tensor `name`, which start at `first_row`."""
        return rotated(self._scaled(name, rows, first_row, power=1), self.rotation(name))

    def undo(self, name: str, rows: Tensor) -> Tensor:
        """Undo `apply` for a whole tensor."""
        return self._scaled(name, rotated(rows, self.rotation(name)), first_row=0, power=-1)

    def _scaled(self, name: str, rows: Tensor, first_row: int, power: int) -> Tensor:
        row_factors = self.factors.get(name + _ROWS)
        if row_factors is not None:
            row_factors = row_factors[first_row : first_row + len(rows)] ** power
            if rows.ndim == 2:
                row_factors = row_factors[:, None]
            rows = rows * row_factors
        column_factors = self.factors.get(name + _COLUMNS)
        if column_factors is not None:
            rows = rows * column_factors**power
        return rows

    def inputs_of(self, name: str, original: Tensor) -> Tensor:
        """Return the activations, before any rotation, that the rescaled matrix gets in place of `original`."""
        column_factors = self.factors.get(name + _COLUMNS)
        return original if column_factors is None else original / column_factors


def rotated(rows: Tensor, block: int) -> Tensor:
    """Apply `Hadamard` to each row, unless `block` is 0."""
    return Hadamard(rows, block).compute() if block else rows


def equalizing_factors(link: Link, sinks: Iterable[Tensor], input_magnitudes: Tensor | None = None) -> Tensor:
    """Choose factors without text, so that no column is left to stretch the ranges of all its groups.

    Given a guess at the size of each channel's activations, those with larger ones also get finer steps.
    """
    factors = 1 / _weight_magnitudes(link, sinks)
    if input_magnitudes is not None:
        factors *= input_magnitudes.clamp_min(_TINY).sqrt()
    return _around_one(factors, _LARGEST_FACTOR_WITHOUT_TEXT)


def balancing_factors(link: Link, sinks: Sequence[Tensor], inputs: Tensor) -> Tensor:
    """Choose factors that give activations and weights equal energy in each channel.

    They give the least error if the channels are then rotated, since that evens the error out among them.
    """
    input_magnitudes = link.per_channel(inputs.square().mean(0), "mean").clamp_min(_TINY).sqrt()
    return _around_one((input_magnitudes / _weight_magnitudes(link, sinks)).sqrt(), _LARGEST_FACTOR)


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
