"""A mixture of experts: the kernels round its matmuls, and the tasks of those, which follow the experts' rows."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from qcompile.compiler.backends.cpu.activations import RowWriter, each_row
from qcompile.compiler.backends.cpu.endings import NextNorm
from qcompile.compiler.backends.cpu.kernel import Buffer, CpuKernel
from qcompile.compiler.backends.cpu.tasks import Task, TaskGrid
from qcompile.compiler.backends.cpu.vector_math import exp, fold, sum_of_lanes
from qcompile.compiler.mlir.builder import F32, I32, INDEX, Value
from qcompile.compiler.mlir.functions import times
from qcompile.compiler.mlir.tensors import TensorType
from qcompile.compiler.ops.experts import MixSlots
from qcompile.compiler.ops.rows import SelectRows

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


def select_rows_kernel(name: str, op: SelectRows[TensorType], group_size: int) -> str:
    """Return a kernel for `SelectRows`. Its result is quantized unless `group_size` is 0."""
    kernel = CpuKernel(name, (1, None))
    source = kernel.input(op.rows)
    chosen = kernel.input(op.chosen, counts_rows=True)
    writer = RowWriter(kernel, source.width, group_size)
    with each_row(kernel) as row, kernel.code.loop(0, source.width, step=writer.chunk) as column:
        writer.write(row, column, source.load_chunk([0, chosen.load([row]), column], writer.chunk))
    return kernel.finish()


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
    writer = norm.writer(kernel, source.width) if norm else RowWriter(kernel, source.width, group_size=0)
    with each_row(kernel) as row, code.loop(0, source.width, step=writer.chunk) as column:
        total = [code.constant(0.0, F32 * writer.chunk)]
        with code.loop(0, shares.width, carry=total) as choice:
            values = source.load_chunk([0, places.load([row * shares.width + choice]), column], writer.chunk)
            total[0] = values.fma(shares.load([row, choice]), total[0])
        if residual and factor is not None:
            total[0] = times(total[0], factor) + residual.load_chunk([row, column], writer.chunk)
        writer.write(row, column, total[0])
    return kernel.finish()
