"""GPTQ, by Brevitas: columns are rounded one by one, and those still to come make up for each one's error."""

import warnings
from types import SimpleNamespace
from typing import Any

import torch
from brevitas.graph.gptq import GPTQ
from torch import Tensor, nn

from qcompile.compiler.float_model import linear
from qcompile.compiler.layout import QuantizedWeight
from qcompile.compiler.quantization.rounding import Grid, fit_grid, in_groups, row_chunks
from qcompile.errors import CompileError
from qcompile.runtime.formats import WeightFormat

_DAMPING = 0.1
_COLUMNS_PER_BLOCK = 128


class _OnFixedGrid(GPTQ):  # type: ignore[misc]
    """Brevitas would quantize a whole grouped matrix again for each column. This rounds the one column.

    The scales are chosen beforehand, so columns can go in order of importance and still be stored in their own.
    """

    def __init__(self, weight: Tensor, grid: Grid) -> None:
        layer: Any = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
        layer.weight = nn.Parameter(weight.T.contiguous().T, requires_grad=False)  # Each column is contiguous.
        layer.weight_quant = SimpleNamespace(requires_quant_input=False)
        blocks = -(-weight.shape[1] // _COLUMNS_PER_BLOCK)
        super().__init__(layer, "", act_order=True, len_parallel_layers=1, create_weight_orig=False, num_blocks=blocks)
        scales, points = (each[..., 0].T.contiguous() for each in (grid.scale, grid.zero_point))
        self._grids = [Grid(grid.format, *pair) for pair in zip(scales, points, strict=True)]
        self.codes: dict[int, Tensor] = {}

    def get_quant_weights(self, inside: int, block_start: int, orders: list[Tensor]) -> Tensor:
        column = int(orders[0][block_start + inside])
        grid = self._grids[column // self._grids[0].format.group_size]
        self.codes[column] = grid.encode(self.layer.weight[:, column])
        return grid.decode(self.codes[column])[None]


def _covariance(inputs: Tensor) -> Tensor:
    """`inputs.T @ inputs`, of which only one triangle of blocks is multiplied out."""
    width, step = inputs.shape[1], 1024
    columns, product = inputs.T.contiguous(), torch.empty(width, width)
    for start in range(0, width, step):
        band = linear(columns[start:], columns[start : start + step]).T
        product[start : start + step, start:], product[start:, start : start + step] = band, band.T
    return product


def gptq(weight: Tensor, format: WeightFormat, inputs: Tensor) -> QuantizedWeight:
    """`inputs` are rows that the matrix multiplies."""
    hessian = _covariance(inputs) / len(inputs)
    chunks = row_chunks(weight)
    grids = [fit_grid(in_groups(chunk, format), format, hessian.diagonal()) for chunk in chunks]
    grid = Grid(format, torch.cat([each.scale for each in grids]), torch.cat([each.zero_point for each in grids]))
    # Brevitas zeroes the weights of an input that it never saw, but another text may well use it.
    hessian.diagonal().clamp_(min=1e-12)
    solver = _OnFixedGrid(weight, grid)
    solver.H = hessian[None]
    with warnings.catch_warnings(action="ignore"):
        solver.single_layer_update(percdamp=_DAMPING)
    if not solver.codes:  # Brevitas only warns.
        raise CompileError("GPTQ cannot invert the covariance of a layer's inputs. Use other text, or --method awq")
    codes = torch.stack([solver.codes[column] for column in range(weight.shape[1])], dim=1)
    return grid.weight(in_groups(codes, format))
