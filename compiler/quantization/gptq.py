"""GPTQ, by Brevitas: columns are rounded one by one, and those still to come make up for each one's error."""

from types import SimpleNamespace

import torch
from brevitas.graph.gptq import GPTQ
from torch import Tensor, nn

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
_COVARIANCE_BLOCK = 1024
_COLUMNS_PER_BAND = 128
_BLOCKS_PER_BAND = 8
_SINGULAR = "GPTQ cannot invert the covariance of a layer's inputs. Use other text, or --method awq"


class Gptq:
    """Quantizes matrices so as to keep their products with the same calibration rows.

    The scales are chosen beforehand, so columns can be rounded in order of importance (GPTQ's `act_order`, with
    static groups) and still be stored in their own order.
    """

    def __init__(self, inputs: Tensor, rotation: int = 0) -> None:
        """Factor the Hessian of `inputs`, for matrices that get them rotated in blocks of `rotation` unless it is 0."""
        hessian = _covariance(inputs).div_(len(inputs))
        diagonal = hessian.diagonal()
        diagonal.mul_(1 + _SHRINKAGE).add_(_DAMPING * diagonal.mean().clamp_min(1e-20))
        if rotation:
            hessian = rotated(rotated(hessian, rotation).T, rotation)
        self._importance = hessian.diagonal().clone()
        self._order = self._importance.argsort(descending=True, stable=True)
        self._factor = _upper_factor(hessian, self._order)

    def quantize(self, weight: Tensor, format: WeightFormat) -> QuantizedWeight:
        grid = _fit_in_chunks(weight, format, self._importance)
        columns = weight.T.contiguous()[self._order]
        column_codes = _round_in_bands(columns, _column_grids(grid, self._order), self._factor)
        codes = column_codes[self._order.argsort()].T.contiguous()
        return grid.weight(in_groups(codes, format))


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


def _upper_factor(hessian: Tensor, order: Tensor) -> Tensor:
    """Return the upper triangular `R` for which `R @ R.T` is the Hessian, with its columns in `order`."""
    backwards = order.flip(0)
    lower, failed = torch.linalg.cholesky_ex(hessian[backwards].index_select(1, backwards))
    if failed:
        raise CompileError(_SINGULAR)
    factor: Tensor = lower.flip(0, 1)
    return factor


def _round_in_bands(columns: Tensor, grids: list[Grid], factor: Tensor) -> Tensor:
    """Return each column's codes. Brevitas rounds a band at a time, after the earlier bands' errors are carried in.

    That gives the codes of one pass over the whole matrix, without inverting its whole Hessian. With `E` the errors
    so far and `R` the `factor`, a band's weights move by `E @ R[:start, band] @ inverse(R[band, band])`.
    """
    errors = torch.empty_like(columns)
    codes: list[Tensor] = []
    for start in range(0, len(columns), _COLUMNS_PER_BAND):
        band = slice(start, start + _COLUMNS_PER_BAND)
        band_factor = factor[band, band]
        carry = torch.linalg.solve_triangular(band_factor, factor[:start, band], upper=True, left=False)
        compensated = columns[band].addmm(carry.T, errors[:start])
        solver = _FixedGridGPTQ(compensated, grids[band], hessian=band_factor @ band_factor.T)
        solver.single_layer_update(percdamp=0)
        if not solver.codes:  # Brevitas only warns.
            raise CompileError(_SINGULAR)
        errors[band] = columns[band] - torch.stack(solver.values)
        codes += solver.codes
    return torch.stack(codes)


class _FixedGridGPTQ(GPTQ):  # type: ignore[misc]
    """Brevitas' solver, rounding each column on a grid that is given.

    Left to itself, Brevitas would quantize a whole grouped matrix again for each column.
    """

    def __init__(self, columns: Tensor, grids: list[Grid], hessian: Tensor) -> None:
        inputs, outputs = columns.shape
        layer = nn.Linear(inputs, outputs, bias=False, device="meta")
        layer.weight = nn.Parameter(columns.T, requires_grad=False)  # The solver updates `columns` through this.
        layer.weight_quant = SimpleNamespace(requires_quant_input=False)  # type: ignore[assignment]
        super().__init__(
            layer, "", num_blocks=_BLOCKS_PER_BAND, act_order=False, len_parallel_layers=1, create_weight_orig=False
        )
        self.H = hessian[None]
        self._columns = columns
        self._grids = grids
        self.codes: list[Tensor] = []
        """The codes of each column that has been rounded."""
        self.values: list[Tensor] = []
        """The values that those codes stand for."""

    def get_quant_weights(self, index_in_block: int, block_start: int, orders: list[Tensor]) -> Tensor:
        """Round the column that the solver has reached, and return its values."""
        column = block_start + index_in_block
        grid = self._grids[column]
        codes = grid.encode(self._columns[column])
        values = grid.decode(codes)
        self.codes.append(codes)
        self.values.append(values)
        return values[None]
