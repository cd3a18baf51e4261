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
from qcompile.compiler.backends.gpu.tensor_cores.warps import QUAD_LANES, WarpKernel
from qcompile.compiler.mlir.builder import F32, I32, INDEX, Type, Value
from qcompile.compiler.mlir.tensors import Shape, TensorType
from qcompile.compiler.weights.layout import ceil_div

RUNS_IN_CHUNK = QUAD_LANES
CHUNKS_IN_STEP = 2
RUNS_IN_STEP = CHUNKS_IN_STEP * RUNS_IN_CHUNK
CHUNK = RUNS_IN_CHUNK * RUN
"""The inputs in a chunk."""
STEP = CHUNKS_IN_STEP * CHUNK
"""The inputs in a step."""
RUN_ITEM = I32 * 4
"""The type of a packed run."""
RUN_BYTES = 16

_EXPONENT_MASK = 0x7F800000
_EXPONENT_OF_INVERSES = 254 << 23
"""The sum of the bits of any power of two and of its inverse, as f32: twice the exponent's bias."""
_LARGEST_SCALED = 2.0**13
"""A row's largest value is brought to between this and twice this, well below f16's 65,504."""
_MOST_WARPS = 16


def packed_words(width: int) -> int:
    """Return the size in words of a packed row of `width` inputs."""
    return ceil_div(width, STEP) * STEP // 2


def read_run(rows: FlatArray, width: int, row: Value, run: Value) -> list[Value]:
    """Load a run of an f32 row. Inputs past the row's end are zero, so the run may lie wholly outside it."""
    item_size = rows.item.lanes or 1
    items_in_row = width // item_size
    items_in_run = RUN // item_size
    numbers = []
    for item_in_run in range(items_in_run):
        item = run * items_in_run + item_in_run
        loaded = rows[row.to(INDEX) * items_in_row + item.min(items_in_row - 1).to(INDEX)]
        numbers += [(item < items_in_row).select(number, 0.0) for number in loaded.scalars()]
    return numbers


def pack_run(numbers: Sequence[Value], element: Type) -> list[Value]:
    """Round a run's 8 f32 to four pairs of `element`."""
    return [ptx.pack_pair(numbers[first], numbers[second], element) for first, second in PAIRS]


def write_run(kernel: WarpKernel, packed: FlatArray, row: Value, run: Value, words: Sequence[Value]) -> None:
    """Store a run of one row in its place among the packed rows."""
    chunk = (run // RUNS_IN_CHUNK).to(INDEX)
    first_run = (chunk * kernel.rows + row.to(INDEX)) * RUNS_IN_CHUNK
    packed[first_run + (run % RUNS_IN_CHUNK).to(INDEX)] = words


def running_max_magnitude(numbers: Sequence[Value], so_far: Value) -> Value:
    """Return the largest of `so_far` and the numbers' magnitudes. A NaN among them is passed over."""
    for number in numbers:
        so_far = so_far.apply("arith.maxnumf", number.apply("math.absf"))
    return so_far


def f16_scale(largest: Value) -> tuple[Value, Value]:
    """Return a scale and its inverse, both powers of two. Numbers up to `largest`, times the inverse, fit in f16."""
    power_bits = largest.max(1e-30).bitcast(I32) & _EXPONENT_MASK
    inverse_power = (power_bits.like(_EXPONENT_OF_INVERSES) - power_bits).bitcast(F32)
    scale = power_bits.bitcast(F32) * (1 / _LARGEST_SCALED)
    inverse_scale = inverse_power * _LARGEST_SCALED
    return scale, inverse_scale


def norm_factor(squares: Value, width: int, epsilon: float) -> Value:
    """Return what RMS norm multiplies a row by, given the sum of its squares."""
    return squares.fma(1 / width, epsilon).apply("math.rsqrt")


def pack_kernel(name: str, platform: Platform, leading: Shape, width: int, element: Type, epsilon: float | None) -> str:
    """Generate the kernel that packs f32 rows for a matmul. Given an epsilon, it applies RMS norm first.

    Operands: rows `[rows, width]`, and with an epsilon the norm's weight `[width]`.
    Results: the packed rows, and their scales `[rows]`.

    A block has one row, and keeps it in registers.
    """
    runs = packed_words(width) // RUN_ITEM.lanes
    kernel = WarpKernel(name, platform, leading, warps=min(_MOST_WARPS, ceil_div(runs, ptx.WARP)))
    row = kernel.block(0)
    item = widest_item(width)
    source = kernel.input_rows(width, item=item)
    norm_weight = None if epsilon is None else kernel.input(TensorType((width,)), item)
    packed = kernel.output_rows(packed_words(width), item=RUN_ITEM)
    scales = kernel.output_rows()

    own_runs = [kernel.thread_number + first for first in range(0, runs, kernel.threads)]
    inputs = [read_run(source, width, row, run) for run in own_runs]
    largest = squares = kernel.zero()
    for numbers, run in zip(inputs, own_runs, strict=True):
        if norm_weight:
            squares = dot(numbers, numbers, squares)
            factors = read_run(norm_weight, width, kernel.integer(0), run)
            numbers[:] = [number * factor for number, factor in zip(numbers, factors, strict=True)]
        largest = running_max_magnitude(numbers, largest)
    largest, squares = _reduce_in_block(kernel, largest, squares, has_norm=norm_weight is not None)

    scale, inverse_scale = f16_scale(largest)
    for numbers, run in zip(inputs, own_runs, strict=True):
        with kernel.code.when(run < runs):
            words = pack_run([number * inverse_scale for number in numbers], element)
            write_run(kernel, packed, row, run, words)
    with kernel.code.when(kernel.thread.equals(0)):
        if epsilon is not None:
            scale *= norm_factor(squares, width, epsilon)
        scales[row] = scale
    return kernel.finish(kernel.host_rows())


def _reduce_in_block(kernel: WarpKernel, largest: Value, squares: Value, *, has_norm: bool) -> tuple[Value, Value]:
    """Return the maximum of all threads' `largest`, and the sum of their `squares`, which only a norm needs."""
    by_warp = kernel.shared(kernel.warps, F32 * 2)
    largest = ptx.warp_reduce("maxnumf", largest)
    if has_norm:
        squares = ptx.warp_reduce("addf", squares)
    with kernel.code.when(kernel.lane.equals(0)):
        by_warp[kernel.warp] = [largest, squares]
    kernel.barrier()

    largest = squares = kernel.zero()
    for warp in range(kernel.warps):
        warp_largest, warp_squares = by_warp[warp].scalars()
        largest = largest.apply("arith.maxnumf", warp_largest)
        squares += warp_squares
    return largest, squares
