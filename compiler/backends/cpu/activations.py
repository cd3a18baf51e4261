"""Kernels that write rows of activations, as floats or quantized for an integer matmul.

A quantized row is `[groups, group_size / 4 + 2]` 32-bit words. A group holds its int8 codes, then its scale
and the sum of its codes, both as f32.
"""

from collections.abc import Callable

from qcompile.compiler.backends.cpu.kernel import Buffer, CpuKernel
from qcompile.compiler.backends.cpu.vector_math import fold, largest_magnitude
from qcompile.compiler.mlir.builder import F32, I8, I32, Value
from qcompile.compiler.mlir.tensors import Shape
from qcompile.compiler.ops.op import AnyOp
from qcompile.compiler.ops.rows import RoundToFp8
from qcompile.compiler.weights.layout import ceil_div
from qcompile.compiler.weights.numbers import ROUNDING_OFFSET, round_to_fp8

_FLOAT_CHUNK = 64
ROWS_PER_TASK = 4


def quantized_shape(width: int, group_size: int) -> tuple[int, int]:
    return ceil_div(width, group_size), group_size // 4 + 2


class RowWriter:
    """A kernel's result, written in chunks: quantized in groups of `group_size`, or as floats if that is 0."""

    def __init__(self, kernel: CpuKernel, width: int, group_size: int) -> None:
        self.group_size = group_size
        self.chunk = group_size or _FLOAT_CHUNK
        if group_size:
            self._buffer = kernel.output_rows(*quantized_shape(width, group_size), element=I32)
        else:
            self._buffer = kernel.output_rows(width)

    def write(self, row: Value, column: Value, values: Value) -> None:
        """Write one chunk. Its lanes past the end of the row must be zero."""
        if not self.group_size:
            self._buffer.store_chunk([row, column], values)
            return
        scale = largest_magnitude(values).max(1e-30) * (1 / 127)
        rounded = values.fma(scale.like(1.0) / scale, ROUNDING_OFFSET)
        # The sum is taken in floats so that a NaN or an infinity reaches the matmul's result through it.
        total = fold(rounded - ROUNDING_OFFSET, Value.__add__)
        group, words = column // self.group_size, self.group_size // 4
        self._buffer.store([row, group, 0], rounded.bitcast(I32).to(I8).bitcast(I32))
        self._buffer.store([row, group, words], scale.bitcast(I32))
        self._buffer.store([row, group, words + 1], total.bitcast(I32))

    def copy_row(self, row: Value, source: Buffer) -> None:
        with source.code.loop(0, source.width, self.chunk) as column:
            self.write(row, column, source.load_chunk([row, column], self.chunk))


def quantize_kernel(name: str, leading: Shape, width: int, group_size: int) -> str:
    """(rows) -> quantized rows"""
    kernel = CpuKernel(name, leading)
    source = kernel.input_rows(width)
    writer = RowWriter(kernel, width, group_size)
    with kernel.tasks(1, ROWS_PER_TASK) as task, kernel.code.loop(task.first, task.end) as row:
        writer.copy_row(row, source)
    return kernel.finish()


def round_to_fp8_kernel(name: str, leading: Shape, width: int) -> str:
    """(rows, scale) -> rows, each value the scale times an e4m3"""
    kernel = CpuKernel(name, leading)
    code = kernel.code
    source, scale = kernel.input_rows(width), kernel.input_vector(1).load([0])
    writer = RowWriter(kernel, width, 0)
    with (
        kernel.tasks(1, ROWS_PER_TASK) as task,
        code.loop(task.first, task.end) as row,
        code.loop(0, width, writer.chunk) as column,
    ):
        writer.write(row, column, round_to_fp8(source.load_chunk([row, column], writer.chunk) / scale) * scale)
    return kernel.finish()


def rms_norm_kernel(name: str, leading: Shape, width: int, epsilon: float, group_size: int) -> str:
    """(rows, weight) -> normalized rows, quantized if there is a group size"""
    kernel = CpuKernel(name, leading)
    code = kernel.code
    source, weight = kernel.input_rows(width), kernel.input_vector(width)
    writer = RowWriter(kernel, width, group_size)
    with kernel.tasks(1, ROWS_PER_TASK) as task, code.loop(task.first, task.end) as row:
        squares = [code.constant(0.0, F32 * _FLOAT_CHUNK)]
        with code.loop(0, width, _FLOAT_CHUNK, carry=squares) as column:
            values = source.load_chunk([row, column], _FLOAT_CHUNK)
            squares[0] = values.fma(values, squares[0])
        root = fold(squares[0], Value.__add__).fma(1 / width, epsilon).apply("math.sqrt")
        factor = root.like(1.0) / root
        with code.loop(0, width, writer.chunk) as column:
            values = source.load_chunk([row, column], writer.chunk) * factor
            writer.write(row, column, values * weight.load_chunk([column], writer.chunk))
    return kernel.finish()


def layer_norm_kernel(name: str, leading: Shape, width: int, epsilon: float, group_size: int) -> str:
    """(rows, weight, bias) -> normalized rows, quantized if there is a group size"""
    kernel = CpuKernel(name, leading)
    code = kernel.code
    source, weight, bias = kernel.input_rows(width), kernel.input_vector(width), kernel.input_vector(width)
    writer = RowWriter(kernel, width, group_size)
    with kernel.tasks(1, ROWS_PER_TASK) as task, code.loop(task.first, task.end) as row:
        sums, squares = ([code.constant(0.0, F32 * _FLOAT_CHUNK)] for _ in range(2))
        with code.loop(0, width, _FLOAT_CHUNK, carry=sums) as column:
            sums[0] += source.load_chunk([row, column], _FLOAT_CHUNK)
        mean = fold(sums[0], Value.__add__) * (1 / width)
        with code.loop(0, width, _FLOAT_CHUNK, carry=squares) as column:
            centred = source.load_chunk([row, column], _FLOAT_CHUNK) - mean
            if width % _FLOAT_CHUNK:
                centred = (code.vector(range(_FLOAT_CHUNK)) + column.to(I32) < width).select(centred, 0.0)
            squares[0] = centred.fma(centred, squares[0])
        root = fold(squares[0], Value.__add__).fma(1 / width, epsilon).apply("math.sqrt")
        factor = root.like(1.0) / root
        with code.loop(0, width, writer.chunk) as column:
            values = (source.load_chunk([row, column], writer.chunk) - mean) * factor
            writer.write(row, column, values.fma(*(each.load_chunk([column], writer.chunk) for each in (weight, bias))))
    return kernel.finish()


ROW_KERNELS: dict[type[AnyOp], Callable[..., str]] = {RoundToFp8: round_to_fp8_kernel}
"""The kernels that each replace one op, and share their dispatch with no other.

The scheduler calls one with a name, the leading sizes and the width of the op's first operand, and the op's settings.
What it generates takes the op's operands.
"""
