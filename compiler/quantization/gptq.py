"""GPTQ: columns are rounded one by one, and those still to come make up for each one's error.

The recurrence is in its LDL form (Chee et al., 2023), which needs no inverse and only reads the errors so far.
Brevitas' solver gives the same codes, but rewrites the later columns through an index each time, and is slower.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from qcompile.compiler.frontends.language.float_model import quick_linear
from qcompile.compiler.quantization.rescaling import rotated
from qcompile.compiler.weights.layout import QuantizedWeight
from qcompile.compiler.weights.rounding import Grid, fit_grid, in_groups, row_chunks
from qcompile.errors import CompileError
from qcompile.runtime.artifact.formats import WeightFormat

_SHRINKAGE = 1.0
"""The fraction of itself that is added to each entry of the Hessian's diagonal.

A few thousand tokens show each channel's size well, but most correlations between channels as noise. Trusting those
fits the rounding to the calibration text, and leaves more error on other text than no feedback at all.
"""
_DAMPING = 0.01
"""The fraction of its mean that is added to the Hessian's diagonal: GPTQ's `percdamp`."""
_WIDEST_SPAN = 4096
"""Errors are only passed on among so many neighbouring columns, which bounds a Hessian's memory and time."""
_COVARIANCE_BLOCK = 1024
_COLUMNS_PER_BAND = 64


@dataclass(frozen=True)
class _Span:
    """Columns that make up for each other's errors."""

    importance: Tensor
    """The Hessian's diagonal."""
    order: Tensor
    """The columns' places in the matrix, most important first."""
    feedback: Tensor
    """In that order: how much of each earlier column's error a column takes on. It is lower triangular."""


class Gptq:
    """Quantizes matrices so as to keep their products with the same calibration rows.

    The scales are chosen beforehand, so columns can be rounded in order of importance (GPTQ's `act_order`, with
    static groups) and still be stored in their own order.
    """

    def __init__(self, inputs: Tensor, rotation: int = 0) -> None:
        """Factor the Hessian of `inputs`, for matrices that get them rotated in blocks of `rotation` unless it is 0."""
        starts = range(0, inputs.shape[1], _WIDEST_SPAN)
        self._spans = [_span(inputs[:, start : start + _WIDEST_SPAN], start, rotation) for start in starts]

    @torch.inference_mode()
    def quantize(self, weight: Tensor, format: WeightFormat) -> QuantizedWeight:
        grid = _fit_in_chunks(weight, format, torch.cat([span.importance for span in self._spans]))
        columns = weight.T.contiguous()
        codes = torch.empty(columns.shape, dtype=torch.uint8)
        for span in self._spans:
            codes[span.order] = _round_in_turn(columns[span.order], _column_grids(grid, span.order), span.feedback)
        return grid.weight(in_groups(codes.T.contiguous(), format))


def _span(inputs: Tensor, first_column: int, rotation: int) -> _Span:
    hessian = _covariance(inputs).div_(len(inputs))
    diagonal = hessian.diagonal()
    diagonal.mul_(1 + _SHRINKAGE).add_(_DAMPING * diagonal.mean().clamp_min(1e-20))
    if rotation:
        hessian = rotated(rotated(hessian, rotation).T, rotation)
    importance = hessian.diagonal().clone()
    order = importance.argsort(descending=True, stable=True)

    backwards = order.flip(0)
    lower, failed = torch.linalg.cholesky_ex(hessian[backwards].index_select(1, backwards))
    if failed:
        raise CompileError("GPTQ cannot factor the covariance of a layer's inputs. Use other text, or --method awq")
    feedback = (lower / lower.diagonal()).flip(0, 1).T.contiguous()
    return _Span(importance, order + first_column, feedback)


def _covariance(inputs: Tensor) -> Tensor:
    """Return `inputs.T @ inputs`. Only one triangle of blocks is multiplied out, and then mirrored."""
    columns = inputs.T.contiguous()
    width = len(columns)
    product = torch.empty(width, width)
    for start in range(0, width, _COVARIANCE_BLOCK):
        block = slice(start, start + _COVARIANCE_BLOCK)
        strip = quick_linear(columns[start:], columns[block]).T
        product[block, start:] = strip
        product[start:, block] = strip.T
    return product


def _fit_in_chunks(weight: Tensor, format: WeightFormat, importance: Tensor) -> Grid:
    """Choose the scale and the zero point of each group of the matrix, a few rows at a time."""
    grids = [fit_grid(in_groups(chunk, format), format, importance) for chunk in row_chunks(weight)]
    scale = torch.cat([grid.scale for grid in grids])
    zero_point = torch.cat([grid.zero_point for grid in grids])
    return Grid(format, scale, zero_point)


def _column_grids(grid: Grid, order: Tensor) -> list[Grid]:
    """Return the grid of each column in `order`, with a scale and a zero point for each row."""
    scales = grid.scale[..., 0].T.contiguous()
    zero_points = grid.zero_point[..., 0].T.contiguous()
    groups = (order // grid.format.group_size).tolist()
    return [Grid(grid.format, scales[group], zero_points[group]) for group in groups]


def _round_in_turn(columns: Tensor, grids: list[Grid], feedback: Tensor) -> Tensor:
    """Return each column's codes. The errors of all earlier bands of columns reach a band in one matmul."""
    errors = torch.empty_like(columns)
    codes = []
    for start in range(0, len(columns), _COLUMNS_PER_BAND):
        band = slice(start, start + _COLUMNS_PER_BAND)
        carried = columns[band].addmm(feedback[band, :start], errors[:start])
        for index, column in enumerate(carried, start):
            column.addmv_(errors[start:index].T, feedback[index, start:index])
            codes.append(grids[index].encode(column))
            torch.sub(columns[index], grids[index].decode(codes[-1]), out=errors[index])
    return torch.stack(codes)
