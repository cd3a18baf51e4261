"""Activations as the tensor cores take them: 16-bit floats, with an f32 scale for each row so that none overflows.

A *run* is 8 neighbouring inputs of one row, in four words, in the order in which weights are cheapest to unpack.
A *chunk* is four runs, one for each lane of a quad. A *step* is two chunks.

Packed rows lie as `[chunks, rows, 4]` runs, padded with zeros to whole steps. So a tile of rows is consecutive memory.
"""

from collections.abc import Sequence

from qcompile.compiler.backends.gpu.common.kernel import FlatArray, widest_item
from qcompile.compiler.backends.gpu.common.operands import PAIRS, RUN
from qcompile.compiler.backends.gpu.common.platforms import Platform
from qcompile.compiler.backends.gpu.portable.matvec import dot
from qcompile.compiler.backends.gpu.tensor_cores import ptx
from qcompile.compiler.backends.gpu.tensor_cores.warps import WarpKernel
from qcompile.compiler.mlir.builder import F32, I32, INDEX, Type, Value
from qcompile.compiler.mlir.tensors import Shape, TensorType
from qcompile.compiler.weights.layout import ceil_div

CHUNK = 32
STEP = 64
RUN_ITEM = I32 * 4

_EXPONENT = 0x7F800000
_LARGEST_SCALED = 2.0**13
"""A row's largest value is brought to between this and twice this, well below f16's 65,504."""
_MOST_WARPS = 16


def packed_words(width: int) -> int:
    """The size of one packed row."""
    return ceil_div(width, STEP) * STEP // 2


def read_run(rows: FlatArray, width: int, row: Value, run: Value) -> list[Value]:
    """A run of an f32 row. Inputs past the row's end are zero."""
    lanes = rows.item.lanes or 1
    items = width // lanes
    numbers = []
    for at in range(RUN // lanes):
        item = run * (RUN // lanes) + at
        found = rows[row.to(INDEX) * items + item.min(items - 1).to(INDEX)]
        numbers += [(item < items).select(number, 0.0) for number in found.scalars()]
    return numbers


def pack_run(numbers: Sequence[Value], element: Type) -> list[Value]:
    return [ptx.pack_pair(numbers[first], numbers[second], element) for first, second in PAIRS]


def write_run(kernel: WarpKernel, packed: FlatArray, row: Value, run: Value, words: Sequence[Value]) -> None:
    packed[((run // 4).to(INDEX) * kernel.rows + row.to(INDEX)) * 4 + (run % 4).to(INDEX)] = words


def largest_magnitude(numbers: Sequence[Value], so_far: Value) -> Value:
    for number in numbers:
        so_far = so_far.apply("arith.maxnumf", number.apply("math.absf"))
    return so_far


def scale_for(largest: Value) -> tuple[Value, Value]:
    """A power of two that brings numbers up to `largest` into f16's range, and its inverse, which does the bringing."""
    exponent = largest.max(1e-30).bitcast(I32) & _EXPONENT
    inverse = (exponent.like(_EXPONENT - (1 << 23)) - exponent).bitcast(F32)
    return exponent.bitcast(F32) * (1 / _LARGEST_SCALED), inverse * _LARGEST_SCALED


def norm_factor(squares: Value, width: int, epsilon: float) -> Value:
    return squares.fma(1 / width, epsilon).apply("math.rsqrt")


def pack_kernel(name: str, platform: Platform, leading: Shape, width: int, element: Type, epsilon: float | None) -> str:
    """(rows, [norm's weight]) -> (packed rows, their scales)

    Given an epsilon, it applies RMS norm first. A block has one row, and keeps it in registers.
    """
    runs = packed_words(width) // 4
    kernel = WarpKernel(name, platform, leading, warps=min(_MOST_WARPS, ceil_div(runs, ptx.WARP)))
    code, item, row = kernel.code, widest_item(width), kernel.block(0)
    source = kernel.input_rows(width, item=item)
    norm_weight = None if epsilon is None else kernel.input(TensorType((width,)), item)
    packed = kernel.output_rows(packed_words(width), item=RUN_ITEM)
    scales = kernel.output_rows()

    own_runs = [kernel.thread_number + first for first in range(0, runs, kernel.threads)]
    inputs = [read_run(source, width, row, run) for run in own_runs]
    largest, squares = kernel.zeros(2)
    for numbers, run in zip(inputs, own_runs, strict=True):
        if norm_weight:
            squares = dot(numbers, numbers, squares)
            numbers[:] = map(Value.__mul__, numbers, read_run(norm_weight, width, kernel.integer(0), run))
        largest = largest_magnitude(numbers, largest)

    by_warp = kernel.shared(kernel.warps, F32 * 2)
    largest = ptx.across_lanes("maxnumf", largest)
    squares = ptx.across_lanes("addf", squares) if norm_weight else squares
    with code.when(kernel.lane.equals(0)):
        by_warp[kernel.warp] = [largest, squares]
    kernel.barrier()
    largest, squares = kernel.zeros(2)
    for warp in range(kernel.warps):
        its_largest, its_squares = by_warp[warp].scalars()
        largest = largest.apply("arith.maxnumf", its_largest)
        squares += its_squares

    scale, shrink = scale_for(largest)
    for numbers, run in zip(inputs, own_runs, strict=True):
        with code.when(run < runs):
            write_run(kernel, packed, row, run, pack_run([number * shrink for number in numbers], element))
    with code.when(kernel.thread.equals(0)):
        scales[row] = scale if epsilon is None else scale * norm_factor(squares, width, epsilon)
    return kernel.finish(kernel.host_rows())
