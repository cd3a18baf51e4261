"""The matmul kernel: one or more weight matrices that share an input, and what follows each."""

from collections.abc import Sequence
from dataclasses import dataclass

from qcompile.compiler.cpu.activations import RowWriter, quantized_shape
from qcompile.compiler.cpu.isa import InstructionSet
from qcompile.compiler.cpu.kernel import Buffer, Kernel, tiles
from qcompile.compiler.cpu.tiles import Tile
from qcompile.compiler.cpu.vector_math import ACTIVATIONS
from qcompile.compiler.layout import PANEL, ROW_PADDING, PackedMatrix, ceil_div
from qcompile.compiler.mlir.builder import I32, Value
from qcompile.compiler.mlir.tensors import Shape
from qcompile.runtime.formats import WeightFormat

TUNED_GROUP_SIZES = (32, 64, 128)
_ROWS_PER_TASK = 64


def is_tuned(format: WeightFormat) -> bool:
    return not format.is_quantized or format.group_size in TUNED_GROUP_SIZES


@dataclass(frozen=True)
class Projection:
    matrix: PackedMatrix
    has_bias: bool = False


@dataclass(frozen=True)
class Output:
    """One result: a projection, or `activation(first) * second` of two; then a residual, if it has one."""

    projections: tuple[Projection, ...]
    activation: str | None = None
    has_residual: bool = False
    group_size: int = 0
    """Quantize the result for the next matmul. The width must be a multiple of this."""

    @property
    def width(self) -> int:
        return self.projections[0].matrix.outputs

    @property
    def block(self) -> int:
        """The columns of one task."""
        return max(ROW_PADDING, self.group_size)


@dataclass(frozen=True)
class _Operands:
    weights: list[Buffer]
    biases: list[Buffer | None]
    residual: Buffer | None


def matmul_kernel(name: str, isa: InstructionSet, leading: Shape, outputs: Sequence[Output]) -> str:
    """(activations, then for each output: its weights, its biases, its residual) -> one result per output

    The activations are quantized if the weights are, in groups of the same size.
    """
    kernel = Kernel(name, leading)
    code = kernel.code
    matrix = outputs[0].projections[0].matrix
    if matrix.format.is_quantized:
        activations = kernel.input_rows(*quantized_shape(matrix.inputs, matrix.format.group_size), element=I32)
    else:
        activations = kernel.input_rows(matrix.inputs)
    operands = [_declare(kernel, output) for output in outputs]
    writers = [RowWriter(kernel, output.width, output.group_size) for output in outputs]
    tallest = max(isa.matmul_tiles)
    products = kernel.scratch(2, tallest, max(output.block for output in outputs))

    blocks = [ceil_div(output.width, output.block) for output in outputs]
    with kernel.tasks(sum(blocks), _ROWS_PER_TASK) as (block, first_row, end_row):
        for at, output in enumerate(outputs):
            own_block = block - sum(blocks[:at])
            with code.when((own_block > -1) & (own_block < blocks[at])):
                column = own_block * output.block
                with code.loop(first_row, end_row, tallest) as top:
                    count = (end_row - top).min(tallest)
                    _multiply(isa, output, operands[at], activations, products, top, count, column)
                    _finish(output, operands[at], writers[at], products, top, count, column)
    return kernel.finish()


def _declare(kernel: Kernel, output: Output) -> _Operands:
    return _Operands(
        [kernel.input(projection.matrix.type) for projection in output.projections],
        [kernel.input_vector(output.width) if each.has_bias else None for each in output.projections],
        kernel.input_rows(output.width) if output.has_residual else None,
    )


def _multiply(
    isa: InstructionSet,
    output: Output,
    operands: _Operands,
    activations: Buffer,
    products: Buffer,
    top: Value,
    count: Value,
    column: Value,
) -> None:
    """Fill `products` with one block of columns, for `count` rows from `top`."""
    code = products.code
    for side, (projection, weights) in enumerate(zip(output.projections, operands.weights, strict=True)):
        for height, row in tiles(code, 0, count, list(isa.matmul_tiles)):
            width = isa.matmul_tiles[height]
            with code.loop(0, output.block // PANEL, width) as panel:
                rows = [top + row + offset for offset in range(height)]
                panels = [column // PANEL + panel + offset for offset in range(width)]
                results = Tile(isa, projection.matrix, weights, activations, rows, panels).multiply()
                for at, result in enumerate(results):
                    products.store([side, row + at // width, (panel + at % width) * PANEL], result)


def _finish(
    output: Output, operands: _Operands, writer: RowWriter, products: Buffer, top: Value, count: Value, column: Value
) -> None:
    """Apply the biases, the gate and the residual to `products`, and write the result."""
    code, chunk = products.code, writer.chunk
    with code.loop(0, count) as row, code.loop(0, output.block, chunk) as offset:
        sides = [products.load([side, row, offset], chunk) for side in range(len(output.projections))]
        for side, bias in enumerate(operands.biases):
            if bias:
                sides[side] += bias.load_chunk([column + offset], chunk)
        values = ACTIVATIONS[output.activation](sides[0]) * sides[1] if output.activation else sides[0]
        if operands.residual:
            values += operands.residual.load_chunk([top + row, column + offset], chunk)
        writer.write(top + row, column + offset, values)
