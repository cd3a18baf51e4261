"""What the matmul kernels share: blocks of the result, and the bias, activation and residual that follow.

A workgroup computes one block of one result. How it multiplies is up to a `Product`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from qcompile.compiler.backends.common.dispatch_groups import Output
from qcompile.compiler.backends.gpu.common.experts import TILE_FIELDS, most_tiles
from qcompile.compiler.backends.gpu.common.kernel import FlatArray, GpuKernel
from qcompile.compiler.backends.gpu.common.operands import Weights
from qcompile.compiler.mlir.builder import I32, INDEX, Value
from qcompile.compiler.mlir.functions import activate
from qcompile.compiler.mlir.tensors import TensorType
from qcompile.compiler.weights.layout import PANEL, PackedMatrix, ceil_div

Store = Callable[[Value, Value, Sequence[Value]], None]
"""Takes a row and an output inside the block, and each projection's product there."""


@dataclass(frozen=True)
class ResultBlock:
    top: Value
    end: Value
    """Its first row, and one that it must stop before."""
    first_panel: Value

    def row(self, down: Value | int) -> Value:
        """A row that is safe to read: past the end, the last one."""
        return (self.top + down).min(self.end - 1)


class Product(Protocol):
    height: int
    """The rows of a block."""

    def width(self, output: Output) -> int:
        """The outputs of a block."""

    def multiply(self, weights: Sequence[Weights], block: ResultBlock, store: Store) -> None:
        """Multiply the block's rows by each projection's weights, and store every number of it once."""


@dataclass(frozen=True)
class _Operands:
    weights: list[Weights]
    biases: list[FlatArray | None]
    residual: FlatArray | None


def first_matrix(outputs: Sequence[Output]) -> PackedMatrix:
    """All have its inputs and its experts."""
    return outputs[0].projections[0].matrix


def finish_matmul(kernel: GpuKernel, product: Product, outputs: Sequence[Output], subgroup_size: int = 0) -> str:
    """Declare the remaining operands and the results, and write the kernel's body.

    These operands are: with experts, each row's expert if blocks have one row, or else the tiles of
    `expert_tiles_kernel`; then for each output its weights, biases and residual.

    Blocks that differ only in their rows are launched together, so that they find each other's weights in the cache.
    """
    experts = first_matrix(outputs).experts
    top, end, expert = _rows_of_block(kernel, product.height, experts)
    operands = [_declare(kernel, output) for output in outputs]
    results = [kernel.output_rows(output.width) for output in outputs]
    first_block = 0
    for output, own, result in zip(outputs, operands, results, strict=True):
        blocks = ceil_div(output.width, product.width(output))
        index = kernel.workgroup(1) - first_block
        first_block += blocks
        with kernel.code.when((index > -1) & (index < blocks) & (top < end)):
            left = index * product.width(output)
            block = ResultBlock(top, end, first_panel=expert * own.weights[0].matrix.panels + left // PANEL)
            product.multiply(own.weights, block, partial(_store, output, own, result, block, left))
    rows = kernel.host_rows()
    row_blocks = most_tiles(rows, product.height, experts) if experts else rows.ceil_div(product.height)
    return kernel.finish(row_blocks, first_block, subgroup_size=subgroup_size)


def _rows_of_block(kernel: GpuKernel, height: int, experts: int) -> tuple[Value, Value, Value]:
    """The first row, the row to stop before, and the expert."""
    index = kernel.workgroup(0)
    if not experts:
        return index * height, kernel.rows, kernel.code.index(0)
    if height == 1:
        return index, kernel.rows, kernel.input(TensorType(kernel.leading[-1:], I32))[index].to(INDEX)
    tiles = kernel.input(TensorType((*kernel.leading[-1:], TILE_FIELDS), I32))
    expert, top, end = (tiles[index * TILE_FIELDS + at].to(INDEX) for at in range(TILE_FIELDS))
    return top, end, expert


def _declare(kernel: GpuKernel, output: Output) -> _Operands:
    return _Operands(
        weights=[Weights(kernel, projection.matrix) for projection in output.projections],
        biases=[kernel.input(TensorType((output.width,))) if each.has_bias else None for each in output.projections],
        residual=kernel.input_rows(output.width) if output.has_residual else None,
    )


def _store(
    output: Output,
    operands: _Operands,
    result: FlatArray,
    block: ResultBlock,
    left: Value,
    down: Value,
    across: Value,
    sides: Sequence[Value],
) -> None:
    row = block.top + down
    column = left + across
    with result.code.when((row < block.end) & (column < output.width)):
        sides = [side + bias[column] if bias else side for side, bias in zip(sides, operands.biases, strict=True)]
        value = activate(output.activation, sides[0]) if output.activation else sides[0]
        value = value * sides[1] if sides[1:] else value
        index = row * output.width + column
        result[index] = value + operands.residual[index] if operands.residual else value
