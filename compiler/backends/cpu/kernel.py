"""A CPU kernel: its buffers, and how its work is shared among the threads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from qcompile.compiler.backends.cpu.tasks import Task, TaskGrid
from qcompile.compiler.mlir.builder import F32, I1, I64, INDEX, Code, Index, Type, Value
from qcompile.compiler.mlir.dispatch import Dispatch
from qcompile.compiler.mlir.tensors import Shape, TensorType, shape_of, shape_text

ENDS_IN_TASKS = "qcompile.ends_in_tasks"
"""The attribute of a kernel's function whose last op holds the loop over its tasks."""
WORKERS_INITIALIZER = """
util.global private @workers : index
util.initializer {
  %first = arith.constant 0 : index
  %device = hal.devices.get %first : !hal.device
  %found, %count = hal.device.query<%device : !hal.device> key("hal.dispatch" :: "concurrency")
      : i1, i32 = 1 : i32
  %workers = arith.index_cast %count : i32 to index
  util.global.store %workers, @workers : index
  util.return
}
"""
"""Defines `@workers`, the number of IREE's worker threads. A module with CPU kernels needs it once."""

_WORKGROUPS_PER_CLAIM = 8
"""How many workgroups IREE hands out at a time, once there are that many for each worker. Before, it is one."""


def _workgroups_per_share(count: Value, workers: Value) -> Value:
    """Return how many workgroups stand for a share, so that it is claimed by itself. All but the first are empty.

    `count` is the number of either.
    """
    return (count < workers * _WORKGROUPS_PER_CLAIM).select(count.like(1), _WORKGROUPS_PER_CLAIM)


def _memref_type(sizes: Sequence[Index], element: Type) -> str:
    return f"memref<{shape_text(shape_of(sizes), element)}>"


@dataclass(frozen=True)
class Buffer:
    """An operand, a result or scratch memory, as the kernel sees it. Vectors lie along the last axis."""

    code: Code
    name: str
    sizes: tuple[Index, ...]
    element: Type

    @property
    def type(self) -> str:
        return _memref_type(self.sizes, self.element)

    @property
    def width(self) -> int:
        """The size of the last axis."""
        width = self.sizes[-1]
        if not isinstance(width, int):
            raise ValueError(f"the rows of {self.type} have no static width")
        return width

    def load(self, indices: Sequence[Index], lanes: int = 0) -> Value:
        """Load a vector of `lanes` elements, or a scalar if that is 0."""
        type = self.element * lanes
        if not lanes:
            return self.code.value(f"memref.load {self._address(indices)} : {self.type}", type)
        return self.code.value(f"vector.load {self._address(indices)} : {self.type}, {type}", type)

    def store(self, indices: Sequence[Index], value: Value) -> None:
        """Store a vector or a scalar."""
        if value.type.lanes:
            self.code.emit(f"vector.store {value}, {self._address(indices)} : {self.type}, {value.type}")
        else:
            self.code.emit(f"memref.store {value}, {self._address(indices)} : {self.type}")

    def load_chunk(self, indices: Sequence[Index], lanes: int) -> Value:
        """Load a vector that starts at a multiple of `lanes` inside a row. Lanes past the row's end are zero."""
        if self.width % lanes == 0:
            return self.load(indices, lanes)
        type = self.element * lanes
        mask = self._lanes_inside_row(indices[-1], lanes)
        operands = f"{self._address(indices)}, {mask}, {self.code.constant(0, type)}"
        return self.code.value(f"vector.maskedload {operands} : {self.type}, {mask.type}, {type} into {type}", type)

    def store_chunk(self, indices: Sequence[Index], value: Value) -> None:
        """Store a vector at a multiple of its length inside a row. Lanes past the row's end are dropped."""
        if self.width % value.type.lanes == 0:
            self.store(indices, value)
            return
        mask = self._lanes_inside_row(indices[-1], value.type.lanes)
        operands = f"{self._address(indices)}, {mask}, {value}"
        self.code.emit(f"vector.maskedstore {operands} : {self.type}, {mask.type}, {value.type}")

    def fetch_add(self, indices: Sequence[Index], amount: Value) -> Value:
        """Add to an integer atomically, and return its old value. The workers that added before it are seen in full."""
        operands = f"{amount}, {self._address(indices)}"
        return self.code.value(
            f"memref.atomic_rmw addi {operands} : ({amount.type}, {self.type}) -> {amount.type}", amount.type
        )

    def prefetch(self, indices: Sequence[Index], *, from_memory: bool = False) -> None:
        """Ask the CPU to fetch a cache line. It is only a hint, so it may point past the end of the buffer.

        A line that is likely to come `from_memory` goes only as far as L2, which can wait for more lines at once.
        """
        locality = 2 if from_memory else 3
        self.code.emit(f"memref.prefetch {self._address(indices)}, read, locality<{locality}>, data : {self.type}")

    def select(self, condition: Value, otherwise: Buffer) -> Buffer:
        """Return this buffer where the condition holds, and else one that differs at most in its first size."""
        length = condition.select(self.code.index(self.sizes[0]), self.code.index(otherwise.sizes[0]))
        either = replace(self, sizes=(length, *self.sizes[1:]))
        casts = [
            self.code.define(f"memref.cast {each.name} : {each.type} to {either.type}") for each in (self, otherwise)
        ]
        return replace(either, name=self.code.define(f"arith.select {condition}, {', '.join(casts)} : {either.type}"))

    def pointer(self, indices: Sequence[Index]) -> Value:
        """Return an element's address in scratch memory, as an i64. An operand's would miss its binding's offset."""
        start = self.code.value(f"memref.extract_aligned_pointer_as_index {self.name} : {self.type} -> index", INDEX)
        offset = self.code.index(0)
        for size, index in zip(self.sizes, indices, strict=True):
            offset = offset * size + index
        return (start + offset * (self.element.bits // 8)).to(I64)

    def _address(self, indices: Sequence[Index]) -> str:
        return f"{self.name}[{self.code.indices(indices)}]"

    def _lanes_inside_row(self, column: Index, lanes: int) -> Value:
        """Emit the mask of the lanes that lie inside the row, for a vector that starts at `column`."""
        remaining = self.code.index(self.width) - self.code.index(column)
        return self.code.value(f"vector.create_mask {remaining} : {I1 * lanes}", I1 * lanes)


class CpuKernel(Dispatch):
    """Builds one CPU kernel.

    Declare the operands in order, then the results. Write the body inside `tasks`, and get the text from `finish`.
    """

    def __init__(self, name: str, leading: Shape) -> None:
        super().__init__(name, leading)
        self._globals: list[str] = []
        self._host_workers = self._load_global("workers")
        self._workers = self.pass_size(self._host_workers)
        self._host_grid = TaskGrid(most_rows=1)

    def read_global(self, name: str) -> Value:
        """Return the kernel's value for an index that one of the module's initializers has set."""
        return self.pass_size(self._load_global(name))

    def _load_global(self, name: str, kind: str = "") -> Value:
        self._globals.append(f"util.global private {kind} @{name} : index")
        return self.host.value(f"util.global.load @{name} : index", INDEX)

    def input_rows(self, *shape: int, element: Type = F32, updated: bool = False) -> Buffer:
        """Declare an operand that the kernel sees as `[rows, *shape]`. If `updated`, it is also a result."""
        tensor = self.add_operand(TensorType((*self.leading, *shape), element), updated=updated)
        return self._bind(tensor.name, (self.rows, *shape), element)

    def input_other_rows(self, *shape: int, element: Type = F32) -> Buffer:
        """Declare an operand like `input_rows`, for a batch of one with its own number of rows."""
        tensor = self.add_operand(TensorType((1, None, *shape), element))
        return self._bind(tensor.name, (self.pass_size(self.host.index(tensor.sizes[1])), *shape), element)

    def input_vector(self, width: int) -> Buffer:
        """Declare an operand of `width` f32."""
        return self.input(TensorType((width,)))

    def input(self, type: TensorType, *, updated: bool = False, counts_rows: bool = False) -> Buffer:
        """Declare an operand that the kernel sees with its own shape. If `updated`, it is also a result."""
        tensor = self.add_operand(type, updated=updated)
        if counts_rows:
            self.row_counter = tensor
        sizes = [self.pass_size(size) if isinstance(size, Value) else size for size in tensor.sizes]
        return self._bind(tensor.name, tuple(sizes), type.element)

    def output_rows(self, *shape: int, element: Type = F32) -> Buffer:
        """Declare a result that the kernel sees as `[rows, *shape]`."""
        return self._bind(self.add_result(shape, element), (self.rows, *shape), element)

    def output(self, sizes: Sequence[Index], element: Type) -> Buffer:
        """Declare a result that is not rows. Sizes that vary are the launcher's values."""
        own_sizes = [self.pass_size(size) if isinstance(size, Value) else size for size in sizes]
        return self._bind(self.add_sized_result(sizes, element), tuple(own_sizes), element)

    def input_planes(self, planes: int, per_row: int, width: int) -> Buffer:
        """Declare an operand that another kernel wrote with `output_planes`."""
        tensor = self.add_operand(TensorType((*self.leading, planes, per_row, width)))
        return self._bind(tensor.name, (planes, self.rows * per_row, width), F32)

    def output_planes(self, planes: int, per_row: int, width: int) -> Buffer:
        """Declare a result of f32 for kernels alone to read, which see it as `[planes, rows * per_row, width]`.

        A plane's rows lie side by side. A whole row apart, they would often compete for one set of the CPU's cache.
        """
        return self._bind(self.add_result((planes, per_row, width), F32), (planes, self.rows * per_row, width), F32)

    def scratch(self, *shape: int, element: Type = F32) -> Buffer:
        """Allocate memory on the worker's stack. `targets.py` has the limit."""
        name = self.code.define(f"memref.alloca() alignment = 64 : {_memref_type(shape, element)}")
        return Buffer(code=self.code, name=name, sizes=shape, element=element)

    @contextmanager
    def tasks(self, grid: TaskGrid, *, limit: str | None = None) -> Iterator[Task]:
        """Emit the loop over this workgroup's tasks, which ends the kernel, and yield the task.

        A share has neighbouring tasks, so that it reads memory in order, or, if their cost is uneven, every nth.
        No result depends on which worker computes it. `limit` names a mutable global that may lower the grid's parts.
        """
        code = self.code
        self._host_grid = grid
        self.attributes.append(ENDS_IN_TASKS)
        if limit:
            parts = self._load_global(limit, "mutable").min(grid.parts)
            self._host_grid = replace(grid, parts=parts)
            grid = replace(grid, parts=self.pass_size(parts))
        workgroup = self.workgroup(0)
        workgroups = code.value("stream.dispatch.workgroup.count[0] : index", INDEX)
        per_share = _workgroups_per_share(workgroups, self._workers)
        with code.when((workgroup & (per_share - 1)).equals(0)):
            share = workgroup // per_share
            shares = workgroups // per_share
            count = grid.count(self.rows, self._workers)
            if grid.uneven:
                own_tasks = code.loop(share, count, step=shares)
            else:
                # An odd task goes to an earlier share: that starts sooner, and the last matrix often has more bits.
                own_tasks = code.loop((share * count).ceil_div(shares), ((share + 1) * count).ceil_div(shares))
            with own_tasks as index:
                yield grid.task(index, self.rows, self._workers)

    def finish(self) -> str:
        """Return the text of the kernel and of the function that launches it."""
        shares = self._host_grid.shares(self.host_rows(), self._host_workers)
        workgroups = shares * _workgroups_per_share(shares, self._host_workers)
        return "\n".join(self._globals) + self.text([workgroups])

    def _bind(self, binding: str, sizes: tuple[Index, ...], element: Type) -> Buffer:
        name = self.subspan(binding, _memref_type(sizes, element), sizes)
        return Buffer(code=self.code, name=name, sizes=sizes, element=element)


def tiles(code: Code, start: Index, stop: Value, heights: Sequence[int]) -> Iterator[tuple[int, Value]]:
    """Emit loops that cover a range with tiles of the given heights, which are tallest first and end in 1.

    The caller's loop body is emitted once per height, and is given that height and the tile's first index.
    """
    first = code.index(start)
    for height in heights:
        end = stop - (stop - first) % height
        with code.loop(first, end, step=height) as index:
            yield height, index
        first = end
