"""A CPU kernel: its buffers, and how its work is shared among the threads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from qcompile.compiler.backends.cpu.tasks import Split, Task
from qcompile.compiler.mlir.builder import F32, I1, INDEX, Code, Index, Type, Value
from qcompile.compiler.mlir.dispatch import Dispatch
from qcompile.compiler.mlir.tensors import Shape, TensorType, shape_text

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

# IREE hands out workgroups one at a time only while there are fewer than 8 per worker. Past that it hands
# out 8 at a time, and a worker can be left with all of the last 8. So each gets a few, or very many.
_FEW_WORKGROUPS, _PLENTY, _MANY_WORKGROUPS = 6, 64, 256


def _memref(sizes: Sequence[Index], element: Type) -> str:
    return f"memref<{shape_text(tuple(size if isinstance(size, int) else None for size in sizes), element)}>"


@dataclass(frozen=True)
class Buffer:
    """Memory as the kernel sees it. Loads and stores run along the last axis."""

    code: Code
    name: str
    sizes: tuple[Index, ...]
    element: Type

    @property
    def type(self) -> str:
        return _memref(self.sizes, self.element)

    @property
    def width(self) -> int:
        width = self.sizes[-1]
        if not isinstance(width, int):
            raise ValueError(f"the rows of {self.type} have no static width")
        return width

    def _place(self, indices: Sequence[Index]) -> str:
        return f"{self.name}[{self.code.indices(indices)}]"

    def load(self, indices: Sequence[Index], lanes: int = 0) -> Value:
        type = self.element * lanes
        if not lanes:
            return self.code.value(f"memref.load {self._place(indices)} : {self.type}", type)
        return self.code.value(f"vector.load {self._place(indices)} : {self.type}, {type}", type)

    def store(self, indices: Sequence[Index], value: Value) -> None:
        if value.type.lanes:
            self.code.emit(f"vector.store {value}, {self._place(indices)} : {self.type}, {value.type}")
        else:
            self.code.emit(f"memref.store {value}, {self._place(indices)} : {self.type}")

    def load_chunk(self, indices: Sequence[Index], lanes: int) -> Value:
        """Load from a multiple of `lanes` inside a row. Lanes past the row's end are zero."""
        if self.width % lanes == 0:
            return self.load(indices, lanes)
        type, mask = self.element * lanes, self._inside(indices[-1], lanes)
        operands = f"{self._place(indices)}, {mask}, {self.code.constant(0, type)}"
        return self.code.value(f"vector.maskedload {operands} : {self.type}, {mask.type}, {type} into {type}", type)

    def store_chunk(self, indices: Sequence[Index], value: Value) -> None:
        """Store at a multiple of the value's width inside a row. Lanes past the row's end are dropped."""
        if self.width % value.type.lanes == 0:
            self.store(indices, value)
            return
        mask = self._inside(indices[-1], value.type.lanes)
        operands = f"{self._place(indices)}, {mask}, {value}"
        self.code.emit(f"vector.maskedstore {operands} : {self.type}, {mask.type}, {value.type}")

    def _inside(self, column: Index, lanes: int) -> Value:
        left = self.code.index(self.width) - self.code.index(column)
        return self.code.value(f"vector.create_mask {left} : {I1 * lanes}", I1 * lanes)

    def prefetch(self, indices: Sequence[Index]) -> None:
        """A hint, which may point past the end of the buffer."""
        self.code.emit(f"memref.prefetch {self._place(indices)}, read, locality<3>, data : {self.type}")


class CpuKernel(Dispatch):
    def __init__(self, name: str, leading: Shape) -> None:
        super().__init__(name, leading)
        self._host_workers = self.host.value("util.global.load @workers : index", INDEX)
        self._workers = self.pass_size(self._host_workers)
        self._split = Split(1, 1)

    def input_rows(self, *shape: int, element: Type = F32) -> Buffer:
        tensor = self.add_operand(TensorType((*self.leading, *shape), element))
        return self._bind(tensor.name, (self.rows, *shape), element)

    def input_vector(self, width: int) -> Buffer:
        return self.input(TensorType((width,)))

    def input(self, type: TensorType, *, updated: bool = False) -> Buffer:
        """An operand seen with its own shape."""
        tensor = self.add_operand(type, updated=updated)
        sizes = [self.pass_size(size) if isinstance(size, Value) else size for size in tensor.sizes]
        return self._bind(tensor.name, tuple(sizes), type.element)

    def output_rows(self, *shape: int, element: Type = F32) -> Buffer:
        return self._bind(self.add_result(shape, element), (self.rows, *shape), element)

    def scratch(self, *shape: int, element: Type = F32) -> Buffer:
        """Memory on the worker's stack. `targets.py` has the limit."""
        name = self.code.define(f"memref.alloca() alignment = 64 : {_memref(shape, element)}")
        return Buffer(self.code, name, shape, element)

    @contextmanager
    def tasks(self, parts: int, rows: int, *, uneven: bool = False, slices: int = 1) -> Iterator[Task]:
        """Share out the work as `Split` describes.

        A workgroup takes neighbouring tasks, so that it reads memory in order, or, if their cost is
        `uneven`, every nth. No result depends on which workgroup computes it.
        """
        self._split = split = Split(parts, rows, slices)
        code, workers, me = self.code, self._workers, self.workgroup(0)
        workgroups = code.value("stream.dispatch.workgroup.count[0] : index", INDEX)
        total = split.count(self.rows, workers)
        share = (me, total, workgroups) if uneven else (me * total // workgroups, (me + 1) * total // workgroups, 1)
        with code.loop(*share) as index:
            yield split.task(index, self.rows, workers)

    def _bind(self, binding: str, sizes: tuple[Index, ...], element: Type) -> Buffer:
        return Buffer(self.code, self.subspan(binding, _memref(sizes, element), sizes), sizes, element)

    def finish(self) -> str:
        workers = self._host_workers
        tasks = self._split.count(self.host_rows(), workers)
        most = (tasks < workers * _PLENTY).select(workers * _FEW_WORKGROUPS, workers * _MANY_WORKGROUPS)
        return "util.global private @workers : index" + self.text([tasks.min(most)])


def tiles(code: Code, start: Index, stop: Value, heights: Sequence[int]) -> Iterator[tuple[int, Value]]:
    """Cover a range with tiles of the given heights, tallest first and ending in 1.

    The caller's loop body is emitted once per height, and is given that height and the tile's first index.
    """
    first = code.index(start)
    for height in heights:
        end = stop - (stop - first) % height
        with code.loop(first, end, height) as index:
            yield height, index
        first = end
