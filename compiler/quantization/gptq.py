"""GPTQ, by Brevitas: columns are rounded one by one, and those still to come make up for each one's error."""

from types import SimpleNamespace
from typing import Any

import torch
from brevitas.graph.gptq import GPTQ
from torch import Tensor, nn

from qcompile.compiler.frontends.language.float_model import linear
from qcompile.compiler.weights.layout import QuantizedWeight
from qcompile.compiler.weights.rounding import Grid, fit_grid, in_groups, row_chunks
from qcompile.errors import CompileError
from qcompile.runtime.artifact.formats import WeightFormat

_DAMPING = 0.1
_COLUMNS_PER_BAND = 128
_BLOCKS_PER_BAND = 8
_SINGULAR = "GPTQ cannot invert the covariance of a layer's inputs. Use other text, or --method awq"


class _OnFixedGrid(GPTQ):  # type: ignore[misc]
    """Brevitas would quantize a whole grouped matrix again for each column. This rounds the one column.

    The scales are chosen beforehand, so columns can go in order of importance and still be stored in their own.
    """

    def __init__(self, columns: Tensor, grids: list[Grid], hessian: Tensor) -> None:
        layer: Any = nn.Linear(len(columns), columns.shape[1], bias=False, device="meta")
        layer.weight = nn.Parameter(columns.T, requires_grad=False)
        layer.weight_quant = SimpleNamespace(requires_quant_input=False)
        options = {"act_order": False, "len_parallel_layers": 1, "create_weight_orig": False}
        super().__init__(layer, "", num_blocks=_BLOCKS_PER_BAND, **options)
        self.H, self._columns, self._grids = hessian[None], columns, grids
        self.codes: list[Tensor] = []
        self.values: list[Tensor] = []

    def get_quant_weights(self, inside: int, block_start: int, orders: list[Tensor]) -> Tensor:
        grid = self._grids[block_start + inside]
        self.codes.append(grid.encode(self._columns[block_start + inside]))
        self.values.append(grid.decode(self.codes[-1]))
        return self.values[-1][None]


def _covariance(inputs: Tensor) -> Tensor:
    """`inputs.T @ inputs`, of which only one triangle of blocks is multiplied out."""
    width, step = inputs.shape[1], 1024
    columns, product = inputs.T.contiguous(), torch.empty(width, width)
    for start in range(0, width, step):
        band = linear(columns[start:], columns[start : start + step]).T
        product[start : start + step, start:], product[start:, start : start + step] = band, band.T
    return product


def _upper_factor(hessian: Tensor, order: Tensor) -> Tensor:
    """The upper triangular `R` for which `R @ R.T` is the damped covariance, in the given order."""
    backwards = order.flip(0)
    hessian = hessian[backwards[:, None], backwards]
    hessian.diagonal().add_(_DAMPING * hessian.diagonal().mean().clamp_min(1e-20))
    lower, failed = torch.linalg.cholesky_ex(hessian)
    if failed:
        raise CompileError(_SINGULAR)
    factor: Tensor = lower.flip(0, 1)
    return factor


def _round_in_bands(columns: Tensor, grids: list[Grid], factor: Tensor) -> Tensor:
    """Brevitas rounds a band of columns at a time, after the errors of the earlier bands are carried into it.

    That gives the codes of one pass over the whole matrix, without inverting its whole covariance. With `E` the
    errors so far, a band's weights move by `E @ R[:start, band] @ inverse(R[band, band])`.
    """
    errors, codes = torch.empty_like(columns), []
    for start in range(0, len(columns), _COLUMNS_PER_BAND):
        band = slice(start, start + _COLUMNS_PER_BAND)
        own = factor[band, band]
        carry = torch.linalg.solve_triangular(own, factor[:start, band], upper=True, left=False)
        solver = _OnFixedGrid(columns[band].addmm(carry.T, errors[:start]), grids[band], own @ own.T)
        solver.single_layer_update(percdamp=0)
        if not solver.codes:  # Brevitas only warns.
            raise CompileError(_SINGULAR)
        errors[band] = columns[band] - torch.stack(solver.values)
        codes += solver.codes
    return torch.stack(codes)


def gptq(weight: Tensor, format: WeightFormat, inputs: Tensor) -> QuantizedWeight:
    """`inputs` are rows that the matrix multiplies."""
    hessian = _covariance(inputs).div_(len(inputs))
    importance = hessian.diagonal().clone()
    parts = [fit_grid(in_groups(chunk, format), format, importance) for chunk in row_chunks(weight)]
    grid = Grid(format, torch.cat([each.scale for each in parts]), torch.cat([each.zero_point for each in parts]))
    scales, points = (each[..., 0].T.contiguous() for each in (grid.scale, grid.zero_point))

    order = importance.argsort(descending=True, stable=True)
    grids = [Grid(format, scales[group], points[group]) for group in (order // format.group_size).tolist()]
    codes = _round_in_bands(weight.T.contiguous()[order], grids, _upper_factor(hessian, order))
    return grid.weight(in_groups(codes[order.argsort()].T.contiguous(), format))
