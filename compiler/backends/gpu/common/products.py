"""What the matmul kernels share: blocks of the result, and the bias, activation and residual that follow.

A workgroup computes one block of one result. How it multiplies is up to a `Product`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from qcompile.compiler.backends.common.dispatch_groups import Output
from qcompile.compiler.backends.gpu.common.experts import TILE_FIELDS, most_tiles
from qcompile.compiler.backends.gpu.common.kernel import FlatArray, GpuKernel
from qcompile.compiler.backends.gpu.common.operands import Weights, declare_weights
from qcompile.compiler.mlir.builder import I32, INDEX, Value
from qcompile.compiler.mlir.functions import activate, times
from qcompile.compiler.mlir.tensors import TensorType
from qcompile.compiler.weights.layout import PANEL, PackedMatrix, ceil_div

Store = Callable[[Value, Value, Sequence[Value]], None]
"""Writes one number of a block, given its row and its column inside the block, and each projection's product there."""


@dataclass(frozen=True)
class ResultBlock:
    """The rows and the weights of the block that a workgroup computes."""

    top: Value
    """The block's first row."""
    end: Value
    """The row that it must stop before, even if it is taller."""
    first_panel: Value
    """The block's first panel of weights, counted through all the experts."""

    def row(self, down: Value | int) -> Value:
        """Return the block's nth row, or the last row if that is past the end, so that it is always safe to read."""
        return (self.top + down).min(self.end - 1)


class Product(Protocol):
    """A way to multiply one block."""

    height: int
    """The number of rows in a block."""

    def width(self, output: Output) -> int:
        """Return the number of columns in one of that output's blocks."""

    def multiply(self, weights: Sequence[Weights], block: ResultBlock, store: Store) -> None:
        """Multiply the block's rows by each projection's weights, and store every number of it once."""


@dataclass(frozen=True)
class _Operands:
    """The operands of one output. The lists have an item for each projection."""

    weights: list[Weights]
    biases: list[FlatArray | None]
    residual: FlatArray | None


class _BlockRows(NamedTuple):
    """The rows of a workgroup's block, as in `ResultBlock`, and their expert."""

    top: Value
    end: Value
    expert: Value


@dataclass(frozen=True, kw_only=True)
class _BlockWriter:
    """Turns a block's products into its results."""

    output: Output
    operands: _Operands
    result: FlatArray
    block: ResultBlock
    first_column: Value

    def store(self, down: Value, across: Value, products: Sequence[Value]) -> None:
        """Apply the biases, the activation and the residual, and write the number if it lies inside the result."""
        output = self.output
        row = self.block.top + down
        column = self.first_column + across
        with self.result.code.when((row < self.block.end) & (column < output.width)):
            biased = []
            for product, bias in zip(products, self.operands.biases, strict=True):
                biased.append(product + bias[column] if bias else product)
            value = activate(output.activation, biased[0]) if output.activation else biased[0]
            if len(biased) == 2:  # The first is a gate for the second.
                value *= biased[1]
            index = row * output.width + column
            if self.operands.residual:
                value = times(value, output.factor) + self.operands.residual[index]
            self.result[index] = value


def first_matrix(outputs: Sequence[Output]) -> PackedMatrix:
    """Return a kernel's first matrix. The others have as many inputs and experts."""
    return outputs[0].projections[0].matrix


def finish_matmul(kernel: GpuKernel, product: Product, outputs: Sequence[Output], subgroup_size: int = 0) -> str:
    """Declare the remaining operands and the results, write the kernel's body, and return its text.

    These operands are: with experts, each row's expert if blocks have one row, or else the tiles of
    `expert_tiles_kernel`; then for each output its weights, biases and residual.

    The grid's first axis goes down the rows, and its second across the columns of each output in turn. So blocks that
    differ only in their rows are launched together, and find each other's weights in the cache.
    """
    experts = first_matrix(outputs).experts
    rows = _rows_of_block(kernel, product.height, experts)
    all_operands = [_declare_operands(kernel, output) for output in outputs]
    results = [kernel.output_rows(output.width) for output in outputs]

    column_blocks = 0
    for output, operands, result in zip(outputs, all_operands, results, strict=True):
        block_width = product.width(output)
        own_blocks = ceil_div(output.width, block_width)
        index = kernel.workgroup(1) - column_blocks
        with kernel.code.when((index > -1) & (index < own_blocks) & (rows.top < rows.end)):
            first_column = index * block_width
            first_panel = rows.expert * operands.weights[0].matrix.panels + first_column // PANEL
            block = ResultBlock(top=rows.top, end=rows.end, first_panel=first_panel)
            writer = _BlockWriter(
                output=output, operands=operands, result=result, block=block, first_column=first_column
            )
            product.multiply(operands.weights, block, writer.store)
        column_blocks += own_blocks

    row_count = kernel.host_rows()
    row_blocks = most_tiles(row_count, product.height, experts) if experts else row_count.ceil_div(product.height)
    return kernel.finish(row_blocks, column_blocks, subgroup_size=subgroup_size)


def _rows_of_block(kernel: GpuKernel, height: int, experts: int) -> _BlockRows:
    """Find this workgroup's rows. With experts, this declares the operand that tells them."""
    index = kernel.workgroup(0)
    if not experts:
        return _BlockRows(top=index * height, end=kernel.rows, expert=kernel.code.index(0))
    if height == 1:
        row_experts = kernel.input(TensorType(kernel.leading[-1:], I32))
        return _BlockRows(top=index, end=kernel.rows, expert=row_experts[index].to(INDEX))
    tiles = kernel.input(TensorType((*kernel.leading[-1:], TILE_FIELDS), I32))
    expert, top, end = (tiles[index * TILE_FIELDS + field].to(INDEX) for field in range(TILE_FIELDS))
    return _BlockRows(top=top, end=end, expert=expert)


def _declare_operands(kernel: GpuKernel, output: Output) -> _Operands:
    bias_type = TensorType((output.width,))
    return _Operands(
        weights=[declare_weights(kernel, projection.matrix) for projection in output.projections],
        biases=[kernel.input(bias_type) if projection.has_bias else None for projection in output.projections],
        residual=kernel.input_rows(output.width) if output.has_residual else None,
    )
