"""The matmul kernel: one or more weight matrices that share an input, and what follows each.

A workgroup computes one block of one result. How it multiplies is up to a `Product`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from qcompile.compiler.fused import Output
from qcompile.compiler.gpu.kernel import Array, Kernel, widest_item
from qcompile.compiler.gpu.matvec import Matvec, Norm
from qcompile.compiler.gpu.operands import Weights
from qcompile.compiler.gpu.platforms import Platform
from qcompile.compiler.gpu.tiles import FloatTiles, TensorCoreTiles
from qcompile.compiler.layout import ceil_div
from qcompile.compiler.mlir.builder import I32, Value
from qcompile.compiler.mlir.functions import activate
from qcompile.compiler.mlir.tensors import Shape, TensorType


class Product(Protocol):
    height: int
    width: int
    """The rows and the outputs of a block."""

    def places(self) -> list[tuple[Value, Value]]:
        """The row and the output, inside the block, of each number that this thread ends with."""

    def multiply(self, weights: Weights, top: Value, left: Value) -> list[Value]:
        """Those numbers, for the block that starts at this row and output."""


@dataclass(frozen=True)
class _Operands:
    weights: list[Weights]
    biases: list[Array | None]
    residual: Array | None


def uses_tensor_cores(platform: Platform, outputs: Sequence[Output]) -> bool:
    """They multiply in f16, which would lose the digits of fp32 and the range of bf16."""
    precisions = {projection.matrix.format.precision for output in outputs for projection in output.projections}
    return platform.has_tensor_cores and precisions.isdisjoint({"fp32", "bf16"})


def matvec_kernel(
    name: str, platform: Platform, leading: Shape, outputs: Sequence[Output], height: int, epsilon: float | None
) -> str:
    """(activations, [norm's weight,] [each row's expert,] then for each output: its weights, biases and residual)
    -> a result per output

    For few rows, `height` at a time. Given an epsilon, it applies RMS norm to them first. Experts need a height of 1.
    """
    kernel, inputs = Kernel(name, platform, leading), outputs[0].projections[0].matrix.inputs
    rows = kernel.input_rows(inputs, item=widest_item(inputs))
    norm = None if epsilon is None else Norm(kernel.input(TensorType((inputs,)), rows.item), epsilon)
    is_routed = outputs[0].projections[0].matrix.experts
    experts = kernel.input(TensorType(leading[-1:], I32)) if is_routed else None
    return _finish(kernel, Matvec(kernel, rows, height, norm, experts), outputs)


def matmul_kernel(name: str, platform: Platform, leading: Shape, outputs: Sequence[Output]) -> str:
    """The same for many rows, without a norm."""
    kernel, inputs = Kernel(name, platform, leading), outputs[0].projections[0].matrix.inputs
    tiles = TensorCoreTiles if uses_tensor_cores(platform, outputs) else FloatTiles
    return _finish(kernel, tiles(kernel, kernel.input_rows(inputs, item=widest_item(inputs))), outputs)


def _finish(kernel: Kernel, product: Product, outputs: Sequence[Output]) -> str:
    operands = [_declare(kernel, output) for output in outputs]
    results = [kernel.output_rows(output.width) for output in outputs]
    blocks = [ceil_div(output.width, product.width) for output in outputs]
    top = kernel.workgroup(1) * product.height
    for at, output in enumerate(outputs):
        block = kernel.workgroup(0) - sum(blocks[:at])
        with kernel.code.when((block > -1) & (block < blocks[at])):
            _compute(kernel, product, output, operands[at], results[at], top, block * product.width)
    return kernel.finish(sum(blocks), kernel.host_rows().ceil_div(product.height))


def _declare(kernel: Kernel, output: Output) -> _Operands:
    return _Operands(
        [Weights(kernel, projection.matrix) for projection in output.projections],
        [kernel.input(TensorType((output.width,))) if each.has_bias else None for each in output.projections],
        kernel.input_rows(output.width) if output.has_residual else None,
    )


def _compute(
    kernel: Kernel, product: Product, output: Output, operands: _Operands, result: Array, top: Value, left: Value
) -> None:
    products = [product.multiply(weights, top, left) for weights in operands.weights]
    for (down, across), *sides in zip(product.places(), *products, strict=True):
        row, column = top + down, left + across
        with kernel.code.when((down < product.height) & (row < kernel.rows) & (column < output.width)):
            sides = [side + bias[column] if bias else side for side, bias in zip(sides, operands.biases, strict=True)]
            value = activate(output.activation, sides[0]) if output.activation else sides[0]
            value = value * sides[1] if sides[1:] else value
            index = row * output.width + column
            result[index] = value + operands.residual[index] if operands.residual else value
