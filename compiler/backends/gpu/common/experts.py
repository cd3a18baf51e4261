"""Groups the rows of a mixture of experts, so that an expert's weights are read once for a whole tile of them.

A *slot* is one of the experts that a row chose. These kernels run on every GPU.
"""

from qcompile.compiler.backends.gpu.common.kernel import THREADS, FlatArray, GpuKernel
from qcompile.compiler.backends.gpu.common.platforms import Platform
from qcompile.compiler.mlir.builder import I32, INDEX, Value
from qcompile.compiler.mlir.tensors import Shape

TILE_FIELDS = 3
"""The numbers that describe a tile: its expert, its first row, and the row after its last.

In a tile that is not needed, the last two are equal.
"""


def most_tiles(rows: Value, height: int, experts: int) -> Value:
    """Return how many tiles that many rows can need. Each expert's last may be partly empty."""
    return (rows.ceil_div(height) + max(experts - 1, 0)).min(rows)


def sort_slots_kernel(name: str, platform: Platform, choices_per_row: int, experts: int) -> str:
    """Return a kernel that sorts the slots by their expert, and keeps the order of those with the same.

    Operand: each row's experts, `[rows, choices_per_row]`.
    Result: `[3, slots]`, with each slot's place in the sorted order, each place's row, and each place's expert.

    It is a counting sort. A workgroup places one expert's slots, and a thread those in its own stretch of the list.
    """
    kernel = GpuKernel(name, platform, leading=(None,))
    code = kernel.code
    expert = kernel.workgroup(0).to(I32)
    choices = kernel.input_rows(choices_per_row, item=I32)
    slots = kernel.rows * choices_per_row
    lists = kernel.output([3, kernel.host_rows() * choices_per_row], I32)
    stretch = slots.ceil_div(THREADS)
    start = (kernel.thread * stretch).min(slots)
    end = (start + stretch).min(slots)

    # Each thread counts the slots in its stretch that chose an earlier expert, and those that chose this one.
    counts = [code.constant(0, I32)] * 2
    with code.loop(start, end, carry=counts) as slot:
        earlier, own = counts
        chosen = choices[slot]
        earlier = (chosen < expert).select(earlier + 1, earlier)
        own = chosen.equals(expert).select(own + 1, own)
        counts[:] = [earlier, own]
    earlier, own = counts
    earlier_by_thread = kernel.shared(THREADS, I32)
    own_by_thread = kernel.shared(THREADS, I32)
    earlier_by_thread[kernel.thread] = earlier
    own_by_thread[kernel.thread] = own
    kernel.barrier()

    with code.when(own > 0):
        # This thread's slots follow all those of earlier experts, and this expert's in earlier stretches.
        place = [code.constant(0, I32)]
        with code.loop(0, THREADS, carry=place) as thread:
            place[0] += earlier_by_thread[thread] + (thread < kernel.thread).select(own_by_thread[thread], 0)
        with code.loop(start, end, carry=place) as slot:
            is_own = choices[slot].equals(expert)
            with code.when(is_own):
                lists[slot] = place[0]
                lists[slots + place[0].to(INDEX)] = (slot // choices_per_row).to(I32)
                lists[slots * 2 + place[0].to(INDEX)] = expert
            place[0] = is_own.select(place[0] + 1, place[0])
    return kernel.finish(experts)


def expert_tiles_kernel(name: str, platform: Platform, leading: Shape, experts: int, height: int) -> str:
    """Return a kernel that cuts sorted rows into tiles of up to `height` rows with one expert, in one workgroup.

    Operand: each row's expert, in ascending order.
    Result: `[rows, TILE_FIELDS]`, of which the first `most_tiles` are written.
    """
    kernel = GpuKernel(name, platform, leading)
    code = kernel.code
    row_experts = kernel.input_rows(item=I32)
    tiles = kernel.output_rows(TILE_FIELDS, item=I32)
    first_rows = kernel.shared(experts + 1, I32)  # Each expert's first row, and then the number of rows.

    with kernel.each(experts + 1) as expert:
        first_rows[expert] = code.constant(0, I32)
    kernel.barrier()
    with code.loop(kernel.thread, kernel.rows, step=THREADS) as row:
        # The row after one expert's last starts every expert up to its own.
        own_expert = row_experts[row].to(INDEX)
        is_last_row = (row + 1).equals(kernel.rows)
        past_last_expert = code.index(experts)
        next_rows_expert = row_experts[(row + 1).min(kernel.rows - 1)].to(INDEX)
        next_expert = is_last_row.select(past_last_expert, next_rows_expert)
        with code.loop(own_expert + 1, next_expert + 1) as expert:
            first_rows[expert] = (row + 1).to(I32)
    kernel.barrier()

    with code.loop(kernel.thread, most_tiles(kernel.rows, height, experts), step=THREADS) as tile:
        fields = _find_tile(first_rows, experts, height, tile.to(I32))
        for index, field in enumerate(fields):
            tiles[tile * TILE_FIELDS + index] = field
    return kernel.finish(1)


def _find_tile(first_rows: FlatArray, experts: int, height: int, tile: Value) -> list[Value]:
    """Return the nth tile's fields, or zeros if there are fewer tiles. It counts each expert's in turn."""
    state = [tile] + [tile.like(0)] * TILE_FIELDS
    with first_rows.code.loop(0, experts, carry=state) as expert:
        tile_in_expert, *found = state
        start = first_rows[expert]
        end = first_rows[expert + 1]
        tile_count = (end - start).ceil_div(height)
        is_here = (tile_in_expert > -1) & (tile_in_expert < tile_count)
        top = start + tile_in_expert * height
        fields = [expert.to(I32), top, (top + height).min(end)]
        state[0] = tile_in_expert - tile_count
        state[1:] = [is_here.select(new, old) for new, old in zip(fields, found, strict=True)]
    return state[1:]
