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

ROWS, COLUMNS = ":rows", ":columns"

_AWQ_EXPONENTS = (0.0, 0.2, 0.35, 0.5, 0.65, 0.8)
_AWQ_SAMPLE_ROWS = 256
_TINY = 1e-30


@dataclass
class Rescaling:
    factors: dict[str, Tensor] = field(default_factory=dict)
    """By a tensor's name, followed by `ROWS` or `COLUMNS`."""

    def add(self, link: Link, factors: Tensor) -> None:
        self.factors |= {name + ROWS: 1 / factors for name in link.sources}
        self.factors |= {name + COLUMNS: factors[link.channels] for name in link.sinks}

    def apply(self, name: str, rows: Tensor, first_row: int = 0, power: int = 1) -> Tensor:
        """A power of -1 undoes it."""
        if (factors := self.factors.get(name + ROWS)) is not None:
            factors = factors[first_row : first_row + len(rows)] ** power
            rows = rows * (factors[:, None] if rows.ndim == 2 else factors)
        if (factors := self.factors.get(name + COLUMNS)) is not None:
            rows = rows * factors**power
        return rows

    def inputs_of(self, name: str, original: Tensor) -> Tensor:
        return original / self.factors[name + COLUMNS] if name + COLUMNS in self.factors else original


def _around_one(factors: Tensor, limit: float) -> Tensor:
    return (factors / factors.median()).clamp(1 / limit, limit)


def _column_sizes(link: Link, sinks: Iterable[Tensor]) -> Tensor:
    """How large each channel's weights are, beside the others of their rows."""
    total = torch.zeros(len(link.channels))
    for sink in sinks:
        for rows in row_chunks(sink):
            squares = rows.float().square()
            total += squares.sum(1).clamp_min(_TINY).reciprocal() @ squares
    return link.per_channel(total, "mean").clamp_min(_TINY).sqrt()


def equalizing_factors(link: Link, sinks: Iterable[Tensor]) -> Tensor:
    """Without calibration: no column is left to stretch the ranges of all its groups."""
    return _around_one(1 / _column_sizes(link, sinks), 4)


def smoothquant_factors(link: Link, sinks: Sequence[Tensor], inputs: Tensor) -> Tensor:
    """Activations and weights end up with equal peaks in each channel (Xiao et al., 2023)."""
    weights = torch.stack([sink.abs().amax(0) for sink in sinks])
    peaks = [link.per_channel(each.abs().amax(0), "amax").clamp_min(_TINY).sqrt() for each in (inputs, weights)]
    return _around_one(peaks[0] / peaks[1], 64)


def awq_factors(link: Link, sinks: Sequence[tuple[Tensor, WeightFormat]], inputs: Tensor) -> Tensor:
    """Channels with large activations get finer steps, as far as that lessens the error (Lin et al., 2024)."""
    energy, sizes = inputs.square().mean(0), _column_sizes(link, (sink for sink, _ in sinks))
    activations = link.per_channel(energy, "mean").clamp_min(_TINY).sqrt()

    def error(factors: Tensor) -> float:
        columns, total = factors[link.channels], 0.0
        for sink, format in sinks:
            step = max(1, len(sink) // _AWQ_SAMPLE_ROWS)
            total += step * float((rounding_error(sink[::step] * columns, format) / columns).square().sum(0) @ energy)
        return total

    return min((_around_one(activations**power / sizes ** (1 - power), 64) for power in _AWQ_EXPONENTS), key=error)
