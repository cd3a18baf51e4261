"""Kernels that write rows of activations, as floats or quantized for an integer matmul.

A quantized row is `[groups, words]` 32-bit words. A group holds its int8 codes; its scale and the sum of its codes,
both as f32; and the words from which accumulators start. The paired form has one, the negated surplus of
`winograd.py`. The others have one for each whole run of their `isa.Centring`, which holds AVX2's two 16-bit sums.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Protocol

from qcompile.compiler.backends.common.call_graph import Columns
from qcompile.compiler.backends.cpu.isa import centring_of
from qcompile.compiler.backends.cpu.kernel import Buffer, CpuKernel
from qcompile.compiler.backends.cpu.tasks import TaskGrid
from qcompile.compiler.backends.cpu.vector_math import exp, fold, fold_to, hadamard, largest_magnitude, sum_of_lanes
from qcompile.compiler.backends.cpu.winograd import activation_surplus
from qcompile.compiler.mlir.builder import I8, I16, I32, Index, Value, concatenate
from qcompile.compiler.mlir.functions import activate
from qcompile.compiler.mlir.tensors import Shape
from qcompile.compiler.ops.op import AnyOp
from qcompile.compiler.ops.rows import RoundToFp8
from qcompile.compiler.weights.activation_groups import FLOATS, LARGEST_SUM_OF_EIGHT, RowForm
from qcompile.compiler.weights.layout import ceil_div
from qcompile.compiler.weights.numbers import ROUNDING_OFFSET, round_to_fp8

_ROWS_PER_TASK = 4
FLOAT_CHUNK = 64
"""How many floats of a row are handled at a time, if they are not quantized."""
_LARGEST_CODE = 127
_LOWEST_PAIRED_CODE = -128
_HIGHEST_PAIRED_CODE = 112


def quantized_shape(width: int, form: RowForm) -> tuple[int, int]:
    """Return the shape, in words, of one quantized row of `width` activations."""
    size = form.group_size
    starts = 1 if form.is_paired else size // centring_of(form).run_length
    return ceil_div(width, size), size // 4 + 2 + starts


def _sums_by_half_of_quad(codes: Value) -> Value:
    """Return two sums: that of the first two codes of every four, and that of the last two."""
    quad = fold_to(codes, 4, Value.__add__)
    return quad.shuffle([0, 2]) + quad.shuffle([1, 3])


def _paired_scale(values: Value) -> Value:
    """Return a group's scale in the paired form. Its sign turns the largest magnitude to the longer side of the range.

    The other side seldom comes near it, so the steps are about as fine as those of the plain form.
    """
    highest = fold(values, Value.max)
    lowest = fold(values, Value.min)
    is_flipped = highest > -lowest
    peak = is_flipped.select(-highest, lowest)
    opposite = is_flipped.select(-lowest, highest)
    scale = (peak * (1 / _LOWEST_PAIRED_CODE)).max(opposite * (1 / _HIGHEST_PAIRED_CODE)).max(1e-32)
    return is_flipped.select(-scale, scale)


def _scale_of(values: Value, form: RowForm) -> Value:
    """Return the least scale for a group. In the bounded form, the magnitudes of a pair add up to a code at most."""
    if form.is_paired:
        return _paired_scale(values)
    if not form.is_bounded:
        return largest_magnitude(values).max(1e-30) * (1 / _LARGEST_CODE)
    magnitudes = values.apply("math.absf")
    pairs = magnitudes + magnitudes.shuffle([lane ^ 1 for lane in range(form.group_size)])
    limits = []
    for run in pairs.split(centring_of(form).run_length):
        for_sums = fold_to(run, 4, Value.__add__) * (_LARGEST_CODE / LARGEST_SUM_OF_EIGHT)
        limits.append(fold_to(run, 4, Value.max).max(for_sums))
    return fold(reduce(Value.max, limits), Value.max).max(1e-30) * (1 / _LARGEST_CODE)


class Writer(Protocol):
    """Takes rows of values a chunk at a time, and writes what a kernel's result has for them."""

    chunk: int
    """How many values `write` takes."""
    needs_whole_chunks: bool
    """Whether `write` cannot also take fewer."""

    def write(self, row: Value, column: Value, values: Value) -> None:
        """Write one chunk. Its lanes past the end of the row must be zero."""


class RowWriter:
    """Declares a kernel's result, and writes it in that form: a group, or a chunk of floats, at a time."""

    def __init__(self, kernel: CpuKernel, width: int, form: RowForm = FLOATS) -> None:
        self._form = form
        self.group_size = form.group_size
        self.chunk = form.group_size or FLOAT_CHUNK
        self.needs_whole_chunks = form.group_size > 0
        if form.group_size:
            self.buffer = kernel.output_rows(*quantized_shape(width, form), element=I32)
        else:
            self.buffer = kernel.output_rows(width)

    def write(self, row: Value, column: Value, values: Value) -> None:
        if not self.group_size:
            self.buffer.store_chunk([row, column], values)
            return
        if self._form.rotation:
            values = hadamard(values, self._form.rotation)
        scale = _scale_of(values, self._form)
        rounded = values.fma(scale.like(1.0) / scale, ROUNDING_OFFSET)  # The codes are now in the low bits.
        # The sums are taken in floats so that a NaN or an infinity reaches the matmul's result through them.
        codes = rounded - ROUNDING_OFFSET
        run_length, middle_code = centring_of(self._form)
        runs = [_sums_by_half_of_quad(run) for run in codes.split(min(run_length, self.group_size))]
        code_sum = sum_of_lanes(concatenate(runs))
        group = column // self.group_size
        code_words = self.group_size // 4
        self.buffer.store([row, group, 0], rounded.bitcast(I32).to(I8).bitcast(I32))
        self.buffer.store([row, group, code_words], scale.bitcast(I32))
        self.buffer.store([row, group, code_words + 1], code_sum.bitcast(I32))
        if self._form.is_paired:
            self.buffer.store([row, group, code_words + 2], (-activation_surplus(codes)).to(I32))
        elif self.group_size >= run_length:
            starts = (concatenate(runs) * -float(middle_code)).to(I32).to(I16)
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


def quantize_kernel(name: str, leading: Shape, width: int, form: RowForm) -> str:
    """Return a kernel that takes `[rows, width]` floats, and gives the quantized rows."""
    kernel = CpuKernel(name, leading)
    source = kernel.input_rows(width)
    writer = RowWriter(kernel, width, form)
    with each_row(kernel) as row:
        copy_columns(source, writer, row, 0, width)
    return kernel.finish()


def gated_activation_kernel(
    name: str, leading: Shape, width: int, sides: Sequence[Columns], function: str, form: RowForm
) -> str:
    """Return a kernel for a gated activation that no matmul has taken in. `width` is a multiple of its chunks.

    Operands: the rows that hold the gate, and those that hold what it gates, at the `sides`.
    Result: `[rows, width]`, in that form.
    """
    kernel = CpuKernel(name, leading)
    sources = [kernel.input_rows(side.row_width) for side in sides]
    writer = RowWriter(kernel, width, form)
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
    writer = RowWriter(kernel, width)
    with each_row(kernel) as row, kernel.code.loop(0, width, step=writer.chunk) as column:
        values = source.load_chunk([row, column], writer.chunk)
        writer.write(row, column, round_to_fp8(values / scale) * scale)
    return kernel.finish()


ROW_KERNELS: dict[type[AnyOp], Callable[..., str]] = {RoundToFp8: round_to_fp8_kernel}
"""The kernels that each replace one op, and share their dispatch with no other.

The scheduler calls one with a name, the leading sizes and the width of the op's first operand, and the op's settings.
What it generates takes the op's operands.
"""
