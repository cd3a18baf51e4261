"""Groups the rows of a mixture of experts, so that an expert's weights are read once for a whole tile of them.

`ops.py` says what a slot is. These kernels run on every GPU.
"""

from qcompile.compiler.backends.gpu.common.kernel import THREADS, FlatArray, GpuKernel
from qcompile.compiler.backends.gpu.common.platforms import Platform
from qcompile.compiler.mlir.builder import I32, INDEX, Value
from qcompile.compiler.mlir.tensors import Shape

TILE_FIELDS = 3
"""A tile's expert, its first row, and the row after its last. In a tile that is not needed, these two are equal."""


def most_tiles(rows: Value, height: int, experts: int) -> Value:
    """How many tiles that many rows can need. Each expert's last may be partly empty."""
    return (rows.ceil_div(height) + max(experts - 1, 0)).min(rows)


def sort_slots_kernel(name: str, platform: Platform, choices_per_row: int, experts: int) -> str:
    """(each row's choices) -> the three lists of `sort_slots`

    A counting sort. A workgroup places one expert's slots, and a thread those in its own stretch of the list.
    """
    kernel = GpuKernel(name, platform, (None,))
    code, expert = kernel.code, kernel.workgroup(0).to(I32)
    choices = kernel.input_rows(choices_per_row, item=I32)
    slots = kernel.rows * choices_per_row
    lists = kernel.output([3, kernel.host_rows() * choices_per_row], I32)
    stretch = slots.ceil_div(THREADS)
    start = (kernel.thread * stretch).min(slots)
    end = (start + stretch).min(slots)

    counts = [code.constant(0, I32)] * 2
    with code.loop(start, end, carry=counts) as slot:
        chosen = choices[slot]
        counts[0] = (chosen < expert).select(counts[0] + 1, counts[0])
        counts[1] = chosen.equals(expert).select(counts[1] + 1, counts[1])
    of_earlier_experts, of_this_expert = (kernel.shared(THREADS, I32) for _ in counts)
    of_earlier_experts[kernel.thread], of_this_expert[kernel.thread] = counts
    kernel.barrier()

    with code.when(counts[1] > 0):
        place = [code.constant(0, I32)]
        with code.loop(0, THREADS, carry=place) as thread:
            place[0] += of_earlier_experts[thread] + (thread < kernel.thread).select(of_this_expert[thread], 0)
        with code.loop(start, end, carry=place) as slot:
            is_own = choices[slot].equals(expert)
            with code.when(is_own):
                lists[slot] = place[0]
                lists[slots + place[0].to(INDEX)] = (slot // choices_per_row).to(I32)
                lists[slots * 2 + place[0].to(INDEX)] = expert
            place[0] = is_own.select(place[0] + 1, place[0])
    return kernel.finish(experts)


def expert_tiles_kernel(name: str, platform: Platform, leading: Shape, experts: int, height: int) -> str:
    """(each row's expert, in order) -> tiles of up to `height` rows with one expert. `most_tiles` are written."""
    kernel = GpuKernel(name, platform, leading)
    code = kernel.code
    row_experts = kernel.input_rows(item=I32)
    tiles = kernel.output_rows(TILE_FIELDS, item=I32)
    starts = kernel.shared(experts + 1, I32)

    with kernel.each(experts + 1) as expert:
        starts[expert] = code.constant(0, I32)
    kernel.barrier()
    with code.loop(kernel.thread, kernel.rows, THREADS) as row:
        # The row after one expert's last starts every expert up to its own.
        own = row_experts[row].to(INDEX)
        is_last = (row + 1).equals(kernel.rows)
        following = is_last.select(code.index(experts), row_experts[(row + 1).min(kernel.rows - 1)].to(INDEX))
        with code.loop(own + 1, following + 1) as expert:
            starts[expert] = (row + 1).to(I32)
    kernel.barrier()

    with code.loop(kernel.thread, most_tiles(kernel.rows, height, experts), THREADS) as tile:
        for at, field in enumerate(_find_tile(kernel, starts, experts, height, tile.to(I32))):
            tiles[tile * TILE_FIELDS + at] = field
    return kernel.finish(1)


def _find_tile(kernel: GpuKernel, starts: FlatArray, experts: int, height: int, tile: Value) -> list[Value]:
    """Walk through the experts, counting their tiles."""
    state = [tile, *[tile.like(0)] * TILE_FIELDS]
    with kernel.code.loop(0, experts, carry=state) as expert:
        remaining, *found = state
        start, end = starts[expert], starts[expert + 1]
        count = (end - start).ceil_div(height)
        is_here = (remaining > -1) & (remaining < count)
        top = start + remaining * height
        fields = expert.to(I32), top, (top + height).min(end)
        state[:] = remaining - count, *map(is_here.select, fields, found)
    return state[1:]
