"""A mixture of experts: the kernels round its matmuls, and the tasks of those, which follow the experts' rows."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from qcompile.compiler.backends.cpu.activations import RowWriter, each_row
from qcompile.compiler.backends.cpu.cache import FLOATS_PER_CACHE_LINE
from qcompile.compiler.backends.cpu.endings import NextNorm
from qcompile.compiler.backends.cpu.kernel import Buffer, CpuKernel
from qcompile.compiler.backends.cpu.tasks import Task, TaskGrid
from qcompile.compiler.backends.cpu.vector_math import exp, fold, sum_of_lanes
from qcompile.compiler.mlir.builder import F32, I32, INDEX, Value
from qcompile.compiler.mlir.functions import times
from qcompile.compiler.mlir.tensors import TensorType
from qcompile.compiler.ops.experts import MixSlots

_LEAST_PARTS = 8
_BLOCKS_PER_PART = 4
_ROW_BITS = 24
"""Enough to count the slots of any step."""


@contextmanager
def expert_tasks(
    kernel: CpuKernel, experts: Buffer, blocks: int, most_rows: int, expert_bytes: int
) -> Iterator[tuple[Task, Value]]:
    """Emit a loop over blocks of columns, each for a *run* of rows with one expert. Yield the task and the expert.

    `experts` has each row's expert, in ascending order. A run's blocks are dealt evenly to its rows, and the rows to
    the workers. So an expert's weights are read once and in order, and an expert with more rows gets more workers.
    """
    code = kernel.code
    parts = min(blocks, max(_LEAST_PARTS, blocks // _BLOCKS_PER_PART))
    run = kernel.scratch(2, element=I32)  # The bounds of the last row's run, which the next row usually shares.
    run.store([0], code.constant(0, I32 * 2))
    grid = TaskGrid(parts=parts, most_rows=1, streamed_bytes=expert_bytes, rows_share_weights=False)
    with kernel.tasks(grid) as slot:
        row = slot.first
        with code.when(run.load([1]).to(INDEX) <= row):
            for side, bound in enumerate(_run_of(experts, row, kernel.rows, most_rows)):
                run.store([side], bound.to(I32))
        first, end = (run.load([index]).to(INDEX) for index in range(2))
        slots = (end - first) * parts
        index = (row - first) * parts + slot.part
        with code.loop(index * blocks // slots, (index + 1) * blocks // slots) as block:
            yield replace(slot, part=block, first=first, end=end), experts.load([row]).to(INDEX)


def _run_of(experts: Buffer, row: Value, rows: Value, most_rows: int) -> tuple[Value, Value]:
    """Return the bounds of a row's run. An expert with more than `most_rows` has several runs of about one length."""
    expert = experts.load([row]).to(INDEX)
    start = _first_from(experts, expert, row.like(0), row)
    stop = _first_from(experts, expert + 1, row + 1, rows)
    length = (stop - start).ceil_div((stop - start).ceil_div(most_rows))
    first = row - (row - start) % length
    return first, (first + length).min(stop)


def _first_from(experts: Buffer, expert: Value, start: Value, stop: Value) -> Value:
    """Find by bisection the first row from `start` whose expert is at least that one, or else `stop`."""
    found = [start]
    with experts.code.loop(0, _ROW_BITS, carry=found) as halvings:
        candidate = found[0] + (start.like(1 << (_ROW_BITS - 1)) >> halvings)
        is_lower = experts.load([candidate.min(stop).max(1) - 1]).to(INDEX) < expert
        found[0] = ((candidate <= stop) & is_lower).select(candidate, found[0])
    return found[0]


def sort_slots_kernel(name: str, per_row: int, experts: int) -> str:
    """Return a kernel for `SortSlots`. One worker does it all, in microseconds."""
    kernel = CpuKernel(name, (None,))
    choices = kernel.input_rows(per_row, element=I32)
    sort = _CountingSort(kernel, per_row, experts)
    with _on_one_worker(kernel):
        sort.emit(choices)
    return kernel.finish()


def route_kernel(name: str, per_row: int, experts: int, among: str) -> str:
    """Return a kernel that takes a router's logits, and gives `ChooseExperts`, `ExpertShares` and `SortSlots`."""
    kernel = CpuKernel(name, (None,))
    code = kernel.code
    source = kernel.input_rows(experts)
    choices = kernel.output_rows(per_row, element=I32)
    shares = kernel.output_rows(per_row)
    sort = _CountingSort(kernel, per_row, experts)
    lanes = 1 << (experts - 1).bit_length()
    with _on_one_worker(kernel):
        numbers = code.vector(range(lanes))
        with code.loop(0, kernel.rows) as row:
            logits = (numbers < experts).select(source.load_chunk([row, 0], lanes), -math.inf)
            weights = exp(logits - fold(logits, Value.max))
            carried = [logits, code.constant(0.0, F32)]
            with code.loop(0, per_row, carry=carried) as slot:
                unchosen, chosen_weight = carried
                is_best = unchosen.equals(fold(unchosen, Value.max))
                expert = fold(is_best.select(numbers, experts - 1), Value.min)
                is_chosen = numbers.equals(expert)
                weight = sum_of_lanes(is_chosen.select(weights, 0.0))
                choices.store([row, slot], expert)
                shares.store([row, slot], weight)
                carried[:] = [is_chosen.select(logits.like(-math.inf), unchosen), chosen_weight + weight]
            total = sum_of_lanes(weights) if among == "all" else carried[1]
            with code.loop(0, per_row) as slot:
                shares.store([row, slot], shares.load([row, slot]) / total)
        sort.emit(choices)
    return kernel.finish()


@contextmanager
def _on_one_worker(kernel: CpuKernel) -> Iterator[None]:
    with kernel.code.when(kernel.workgroup(0).equals(0)):
        yield


class _CountingSort:
    """Declares the result of `SortSlots`, and fills it."""

    def __init__(self, kernel: CpuKernel, per_row: int, experts: int) -> None:
        self._kernel = kernel
        self._lists = kernel.output([3, kernel.host_rows() * per_row], I32)
        self._next_places = kernel.scratch(experts, element=I32)

    def emit(self, choices: Buffer) -> None:
        code = self._kernel.code
        next_places = self._next_places
        with code.loop(0, next_places.width) as expert:
            next_places.store([expert], code.constant(0, I32))
        for _, _, expert in self._each_slot(choices):
            next_places.store([expert], next_places.load([expert]) + 1)
        total = [code.constant(0, I32)]
        with code.loop(0, next_places.width, carry=total) as expert:
            count = next_places.load([expert])
            next_places.store([expert], total[0])
            total[0] += count
        for row, slot, expert in self._each_slot(choices):
            place = next_places.load([expert])
            next_places.store([expert], place + 1)
            self._lists.store([0, slot], place)
            self._lists.store([1, place], row.to(I32))
            self._lists.store([2, place], expert)

    def _each_slot(self, choices: Buffer) -> Iterator[tuple[Value, Value, Value]]:
        """Emit a loop over the slots, and yield one's row, number and expert."""
        code = self._kernel.code
        last_expert = self._next_places.width - 1
        with code.loop(0, self._kernel.rows) as row, code.loop(0, choices.width) as choice:
            expert = choices.load([row, choice]).max(0).min(last_expert)  # A router's NaN can give any number.
            yield row, row * choices.width + choice, expert


def mix_slots_kernel(name: str, op: MixSlots[TensorType], factor: float | None, norm: NextNorm | None) -> str:
    """Return a kernel for `MixSlots`.

    With a `factor` it multiplies by that, and adds a residual, which is the next operand. With a `norm` it has the
    operand and the results of that ending.
    """
    kernel = CpuKernel(name, (1, None))
    code = kernel.code
    source = kernel.input(op.rows)
    places = kernel.input(op.places)
    shares = kernel.input(op.shares, counts_rows=True)
    residual = None if factor is None else kernel.input_rows(source.width)
    writer = norm.writer(kernel, source.width) if norm else RowWriter(kernel, source.width)
    with each_row(kernel) as row, code.loop(0, source.width, step=writer.chunk) as column:
        total = [code.constant(0.0, F32 * writer.chunk)]
        with code.loop(0, shares.width, carry=total) as choice:
            slot = row * shares.width + choice
            next_rows_place = places.load([(slot + shares.width).min(kernel.rows * shares.width - 1)])
            for line in range(0, writer.chunk, FLOATS_PER_CACHE_LINE):
                source.prefetch([0, next_rows_place, column + line], from_memory=True)
            values = source.load_chunk([0, places.load([slot]), column], writer.chunk)
            total[0] = values.fma(shares.load([row, choice]), total[0])
        if residual and factor is not None:
            total[0] = times(total[0], factor) + residual.load_chunk([row, column], writer.chunk)
        writer.write(row, column, total[0])
    return kernel.finish()
