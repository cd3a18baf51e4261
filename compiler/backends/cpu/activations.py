"""Kernels that write rows of activations, as floats or quantized for an integer matmul.

A quantized row is `[groups, words]` 32-bit words. A group holds its int8 codes; its scale and the sum of its codes,
both as f32; and a word for each whole run of 64 codes, from which `isa.Avx2` starts its 16-bit sums.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from qcompile.compiler.backends.common.call_graph import Columns
from qcompile.compiler.backends.cpu.isa import LONG_RUN, MIDDLE_CODE
from qcompile.compiler.backends.cpu.kernel import Buffer, CpuKernel
from qcompile.compiler.backends.cpu.tasks import TaskGrid
from qcompile.compiler.backends.cpu.vector_math import exp, fold_to, hadamard, largest_magnitude, sum_of_lanes
from qcompile.compiler.mlir.builder import I8, I16, I32, Index, Value, concatenate
from qcompile.compiler.mlir.functions import activate
from qcompile.compiler.mlir.tensors import Shape
from qcompile.compiler.ops.op import AnyOp
from qcompile.compiler.ops.rows import RoundToFp8
from qcompile.compiler.weights.layout import ceil_div
from qcompile.compiler.weights.numbers import ROUNDING_OFFSET, round_to_fp8

_ROWS_PER_TASK = 4
FLOAT_CHUNK = 64
"""How many floats of a row are handled at a time, if they are not quantized."""
_LARGEST_CODE = 127


def quantized_shape(width: int, group_size: int) -> tuple[int, int]:
    """Return the shape, in words, of one quantized row of `width` activations."""
    return ceil_div(width, group_size), group_size // 4 + 2 + group_size // LONG_RUN


def _sums_by_half_of_quad(codes: Value) -> Value:
    """Return two sums: that of the first two codes of every four, and that of the last two."""
    quad = fold_to(codes, 4, Value.__add__)
    return quad.shuffle([0, 2]) + quad.shuffle([1, 3])


class Writer(Protocol):
    """Takes rows of values a chunk at a time, and writes what a kernel's result has for them."""

    chunk: int
    """How many values `write` takes."""
    needs_whole_chunks: bool
    """Whether `write` cannot also take fewer."""

    def write(self, row: Value, column: Value, values: Value) -> None:
        """Write one chunk. Its lanes past the end of the row must be zero."""


class RowWriter:
    """Declares a kernel's result and writes it in chunks: quantized in groups of `group_size`, or as floats at 0.

    With a `rotation`, each group first goes through `Hadamard` in blocks of that size.
    """

    def __init__(self, kernel: CpuKernel, width: int, group_size: int, rotation: int = 0) -> None:
        self._rotation = rotation
        self.group_size = group_size
        self.chunk = group_size or FLOAT_CHUNK
        self.needs_whole_chunks = group_size > 0
        if group_size:
            self.buffer = kernel.output_rows(*quantized_shape(width, group_size), element=I32)
        else:
            self.buffer = kernel.output_rows(width)

    def write(self, row: Value, column: Value, values: Value) -> None:
        if not self.group_size:
            self.buffer.store_chunk([row, column], values)
            return
        if self._rotation:
            values = hadamard(values, self._rotation)
        scale = largest_magnitude(values).max(1e-30) * (1 / _LARGEST_CODE)
        rounded = values.fma(scale.like(1.0) / scale, ROUNDING_OFFSET)  # The codes are now in the low bits.
        # The sums are taken in floats so that a NaN or an infinity reaches the matmul's result through them.
        codes = rounded - ROUNDING_OFFSET
        runs = [_sums_by_half_of_quad(run) for run in codes.split(min(LONG_RUN, self.group_size))]
        code_sum = sum_of_lanes(concatenate(runs))
        group = column // self.group_size
        code_words = self.group_size // 4
        self.buffer.store([row, group, 0], rounded.bitcast(I32).to(I8).bitcast(I32))
        self.buffer.store([row, group, code_words], scale.bitcast(I32))
        self.buffer.store([row, group, code_words + 1], code_sum.bitcast(I32))
        if self.group_size >= LONG_RUN:
            starts = (concatenate(runs) * -float(MIDDLE_CODE)).to(I32).to(I16)
            self.buffer.store([row, group, code_words + 2], starts.bitcast(I32))


def copy_columns(source: Buffer, writer: Writer, row: Value, first: Index, end: Index) -> None:
    """Give a writer some columns of one row of floats."""
    with source.code.loop(first, end, step=writer.chunk) as column:
        writer.write(row, column, source.load_chunk([row, column], writer.chunk))


@contextmanager
def each_row(kernel: CpuKernel) -> Iterator[Value]:
    """Share the rows among the workers, and yield one."""
    with kernel.tasks(TaskGrid(most_rows=_ROWS_PER_TASK)) as task, kernel.code.loop(task.first, task.end) as row:
        yield row


def quantize_kernel(name: str, leading: Shape, width: int, group_size: int, rotation: int = 0) -> str:
    """Return a kernel that takes `[rows, width]` floats, and gives the quantized rows."""
    kernel = CpuKernel(name, leading)
    source = kernel.input_rows(width)
    writer = RowWriter(kernel, width, group_size, rotation)
    with each_row(kernel) as row:
        copy_columns(source, writer, row, 0, width)
    return kernel.finish()


def gated_activation_kernel(
    name: str, leading: Shape, width: int, sides: Sequence[Columns], function: str, group_size: int
) -> str:
    """Return a kernel for a gated activation that no matmul has taken in. `width` is a multiple of its chunks.

    Operands: the rows that hold the gate, and those that hold what it gates, at the `sides`.
    Result: `[rows, width]`, quantized unless `group_size` is 0.
    """
    kernel = CpuKernel(name, leading)
    sources = [kernel.input_rows(side.row_width) for side in sides]
    writer = RowWriter(kernel, width, group_size)
    with each_row(kernel) as row, kernel.code.loop(0, width, step=writer.chunk) as column:
        gate, up = (
            rows.load([row, column + side.start], writer.chunk) for rows, side in zip(sources, sides, strict=True)
        )
        writer.write(row, column, activate(function, gate, exp) * up)
    return kernel.finish()


def round_to_fp8_kernel(name: str, leading: Shape, width: int) -> str:
    """Return a kernel that rounds each value to a scale times an e4m3.

    Operands: `[rows, width]`, and the scale, `[1]`. Result: `[rows, width]`, still as f32.
    """
    kernel = CpuKernel(name, leading)
    source = kernel.input_rows(width)
    scale = kernel.input_vector(1).load([0])
    writer = RowWriter(kernel, width, group_size=0)
    with each_row(kernel) as row, kernel.code.loop(0, width, step=writer.chunk) as column:
        values = source.load_chunk([row, column], writer.chunk)
        writer.write(row, column, round_to_fp8(values / scale) * scale)
    return kernel.finish()


ROW_KERNELS: dict[type[AnyOp], Callable[..., str]] = {RoundToFp8: round_to_fp8_kernel}
"""The kernels that each replace one op, and share their dispatch with no other.

The scheduler calls one with a name, the leading sizes and the width of the op's first operand, and the op's settings.
What it generates takes the op's operands.
"""
