"""Cuts the matmul of a mixture of experts into tasks that follow the experts, whatever number of rows each has."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from qcompile.compiler.backends.cpu.kernel import Buffer, CpuKernel
from qcompile.compiler.backends.cpu.tasks import Task, TaskGrid
from qcompile.compiler.mlir.builder import INDEX, Value

_LEAST_PARTS = 8
_BLOCKS_PER_PART = 4


@contextmanager
def expert_tasks(kernel: CpuKernel, experts: Buffer, blocks: int, most_rows: int) -> Iterator[tuple[Task, Value]]:
    """Emit a loop over blocks of columns, each for a *run* of rows with one expert. Yield the task and the expert.

    `experts` has each row's expert, in ascending order. A run's blocks are dealt evenly to its rows, and the rows to
    the workers. So an expert's weights are read once and in order, and an expert with more rows gets more workers.
    """
    parts = min(blocks, max(_LEAST_PARTS, blocks // _BLOCKS_PER_PART))
    with kernel.tasks(TaskGrid(parts=parts, most_rows=1)) as slot:
        row = slot.first
        expert = experts.load([row]).to(INDEX)
        window_start = row // most_rows * most_rows  # No run crosses a multiple of `most_rows`.
        window_end = (window_start + most_rows).min(kernel.rows)
        first = _first_from(experts, expert, window_start, row, most_rows)
        end = _first_from(experts, expert + 1, row + 1, window_end, most_rows)
        slots = (end - first) * parts
        index = (row - first) * parts + slot.part
        with kernel.code.loop(index * blocks // slots, (index + 1) * blocks // slots) as block:
            yield replace(slot, part=block, first=first, end=end), expert


def _first_from(experts: Buffer, expert: Value, start: Value, stop: Value, most_rows: int) -> Value:
    """Find by bisection the first row from `start` whose expert is at least that one, or else `stop`."""
    found = [start]
    with experts.code.loop(0, most_rows.bit_length(), carry=found) as halvings:
        candidate = found[0] + (start.like(1 << (most_rows.bit_length() - 1)) >> halvings)
        is_lower = experts.load([candidate.min(stop).max(1) - 1]).to(INDEX) < expert
        found[0] = ((candidate <= stop) & is_lower).select(candidate, found[0])
    return found[0]
