"""One dispatch: an executable that IREE lowers as written, and the function that launches it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from qcompile.compiler.cpu.tasks import Split, Task
from qcompile.compiler.mlir.builder import F32, I1, INDEX, Code, Index, Type, Value
from qcompile.compiler.mlir.tensors import Shape, Tensor, TensorType, function_text, shape_text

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


@dataclass(frozen=True)
class Buffer:
    """Memory as the kernel sees it. Loads and stores run along the last axis."""

    code: Code
    name: str
    sizes: tuple[Index, ...]
    element: Type

    @property
    def type(self) -> str:
        shape = tuple(size if isinstance(size, int) else None for size in self.sizes)
        return f"memref<{shape_text(shape, self.element)}>"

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


class Kernel:
    """Declare the operands in order, then the results, then write the body into `code`.

    Every kernel works on rows. The first operand, and any other declared as rows, is a tensor whose leading
    dimensions are `leading`; the kernel sees them as one dimension of size `rows`.
    """

    def __init__(self, name: str, leading: Shape) -> None:
        self.name = name
        self.code = Code()
        self.rows = Value(self.code, "%rows", INDEX)
        self._leading = leading
        self._host = Code()
        self._operands: list[Tensor] = []
        self._results: list[TensorType | Tensor] = []
        self._sizes: list[tuple[Value, Value]] = []
        self._split = Split(1, 1)

    def input_rows(self, *shape: int, element: Type = F32) -> Buffer:
        self._add_operand(TensorType((*self._leading, *shape), element))
        return self._bind(f"%in{len(self._operands) - 1}", (self.rows, *shape), element)

    def input_vector(self, width: int) -> Buffer:
        return self.input(TensorType((width,)))

    def input(self, type: TensorType, *, updated: bool = False) -> Buffer:
        """An operand seen with its own shape. If `updated`, it is also a result, changed in place."""
        tensor = self._add_operand(type)
        if updated:
            self._results.append(tensor)
        sizes = [self._pass(size) if isinstance(size, Value) else size for size in tensor.sizes]
        return self._bind(f"%in{len(self._operands) - 1}", tuple(sizes), type.element)

    def output_rows(self, *shape: int, element: Type = F32) -> Buffer:
        self._results.append(TensorType((*self._leading, *shape), element))
        return self._bind(f"%out{len(self._results) - 1}", (self.rows, *shape), element)

    def scratch(self, *shape: int, element: Type = F32) -> Buffer:
        """Memory on the worker's stack. `targets.py` has the limit."""
        type = f"memref<{shape_text(shape, element)}>"
        name = self.code.define(f"memref.alloca() alignment = 64 : {type}")
        return Buffer(self.code, name, shape, element)

    @contextmanager
    def tasks(self, parts: int, rows: int, *, uneven: bool = False, slices: int = 1) -> Iterator[Task]:
        """Share out the work as `Split` describes.

        A workgroup takes neighbouring tasks, so that it reads memory in order, or, if their cost is
        `uneven`, every nth. No result depends on which workgroup computes it.
        """
        self._split = split = Split(parts, rows, slices)
        code, workers = self.code, Value(self.code, "%workers", INDEX)
        me = code.value("stream.dispatch.workgroup.id[0] : index", INDEX)
        workgroups = code.value("stream.dispatch.workgroup.count[0] : index", INDEX)
        total = split.count(self.rows, workers)
        share = (me, total, workgroups) if uneven else (me * total // workgroups, (me + 1) * total // workgroups, 1)
        with code.loop(*share) as index:
            yield split.task(index, self.rows, workers)

    def _add_operand(self, type: TensorType) -> Tensor:
        self._operands.append(Tensor(self._host, f"%in{len(self._operands)}", type))
        return self._operands[-1]

    def _pass(self, size: Value) -> Value:
        self._sizes.append((size, Value(self.code, f"%size{len(self._sizes)}", INDEX)))
        return self._sizes[-1][1]

    def _bind(self, binding: str, sizes: tuple[Index, ...], element: Type) -> Buffer:
        buffer = Buffer(self.code, self.code.name(), sizes, element)
        self.code.emit(
            f"{buffer.name} = stream.binding.subspan {binding}[{self.code.index(0)}] "
            f": !stream.binding -> {buffer.type}{_dynamic(sizes)}"
        )
        return buffer

    def finish(self) -> str:
        """The executable, and a function of the kernel's name that launches it."""
        return "util.global private @workers : index" + self._executable() + self._launcher()

    def _executable(self) -> str:
        arguments = [f"{operand}: !stream.binding" for operand in self._operands]
        arguments += ["%rows: index", "%workers: index", *(f"{size}: index" for _, size in self._sizes)]
        arguments += [
            f"%out{at}: !stream.binding" for at, result in enumerate(self._results) if isinstance(result, TensorType)
        ]
        return f"""
stream.executable private @{self.name}_kernel {{
  stream.executable.export public @{self.name} workgroups(%count: index) -> (index, index, index) {{
    %one = arith.constant 1 : index
    stream.return %count, %one, %one : index, index, index
  }}
  builtin.module {{
    func.func @{self.name}({", ".join(arguments)}) attributes {{
      translation_info = #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>
    }} {{
{self.code}
      return
    }}
  }}
}}
"""

    def _launcher(self) -> str:
        host = self._host
        leading = self._operands[0].sizes[: len(self._leading)]
        rows = host.index(1)
        for size in leading:
            rows *= size
        workers = host.value("util.global.load @workers : index", INDEX)
        tasks = self._split.count(rows, workers)
        most = (tasks < workers * _PLENTY).select(workers * _FEW_WORKGROUPS, workers * _MANY_WORKGROUPS)
        workgroups = tasks.min(most)

        sizes = [rows, workers, *(size for size, _ in self._sizes)]
        operands = ", ".join(map(str, [*self._operands, *sizes]))
        types = [f"{operand.type}{_dynamic(operand.sizes)}" for operand in self._operands]
        types += ["index"] * len(sizes)
        returned = [
            f"{result}{_dynamic(result.sizes if isinstance(result, Tensor) else leading)}" for result in self._results
        ]
        host.emit(
            f"%results:{len(returned)} = flow.dispatch @{self.name}_kernel::@{self.name}[{workgroups}]"
            f"({operands}) : ({', '.join(types)}) -> ({', '.join(returned)})"
        )
        results = [
            Tensor(host, f"%results#{at}", result.type if isinstance(result, Tensor) else result)
            for at, result in enumerate(self._results)
        ]
        return function_text(self.name, self._operands, results)


def _dynamic(sizes: Sequence[Index]) -> str:
    dynamic = ", ".join(str(size) for size in sizes if isinstance(size, Value))
    return f"{{{dynamic}}}" if dynamic else ""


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
