"""A GPU kernel: its threads, and flat arrays in device and in workgroup memory."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from qcompile.compiler.backends.gpu.common.platforms import Cuda, Platform
from qcompile.compiler.mlir.builder import F32, INDEX, Code, Index, Type, Value, vector_of
from qcompile.compiler.mlir.dispatch import Dispatch
from qcompile.compiler.mlir.tensors import Shape, TensorType

THREADS = 128
"""The usual size of a workgroup. Every Vulkan device offers this many threads, with 16 KiB of workgroup memory."""
_LONGEST_AXIS = 65535
"""The workgroups that every device launches along each axis of a grid. Only CUDA's first axis is always longer."""
_WIDEST_LOAD_BITS = 128


@dataclass(frozen=True, kw_only=True)
class FlatArray:
    """An array with one axis, in device or workgroup memory. Indexing it emits a load or a store."""

    code: Code
    name: str
    type: str
    """The array's memref type."""
    item: Type
    """What one index holds: a scalar, or a vector that one instruction moves."""
    shape: Sequence[Index]
    """The shape of the tensor that it holds."""
    binding: str = ""
    """The kernel's argument that it views, if it is in device memory."""
    element: Type = F32
    """The element of its tensor, if it is in device memory."""

    def __getitem__(self, index: Index) -> Value:
        return self.code.value(f"memref.load {self.name}[{self.code.index(index)}] : {self.type}", self.item)

    def __setitem__(self, index: Index, value: Value | Sequence[Value]) -> None:
        """Store an item. A vector may be given as its scalars."""
        item = value if isinstance(value, Value) else vector_of(value)
        self.code.emit(f"memref.store {item}, {self.name}[{self.code.index(index)}] : {self.type}")


def widest_item(width: int) -> Type:
    """Return the widest item that rows of `width` floats can be read in."""
    return F32 if width % 4 else F32 * 4


def _total_bits(item: Type) -> int:
    return item.bits * (item.lanes or 1)


class _FoldedGrid:
    """Runs a grid of any shape as a rectangle of workgroups whose sides fit every device.

    The workgroups keep their order. The few that the rectangle has to spare repeat the last one's work, so a kernel
    must not read what it writes.
    """

    def __init__(self, kernel: Dispatch) -> None:
        self._kernel = kernel
        # The body uses these before the grid is known. `launch` passes them.
        self._width = Value(kernel.code, "%grid0", INDEX)
        self._height = Value(kernel.code, "%grid1", INDEX)
        self._last_number = Value(kernel.code, "%grid2", INDEX)
        self._launched_width = Value(kernel.code, "%grid3", INDEX)

        launched_number = Dispatch.workgroup(kernel, 1) * self._launched_width + Dispatch.workgroup(kernel, 0)
        number = launched_number.min(self._last_number)
        self.place = [
            number % self._width,
            number // self._width % self._height,
            number // self._width // self._height,
        ]
        """This workgroup's index along each axis of the kernel's own grid."""

    def launch(self, width: Index, height: Index = 1, depth: Index = 1) -> list[Value]:
        """Tell the kernel the sizes of its grid, and return those of the rectangle."""
        kernel = self._kernel
        count = kernel.host.index(width) * height * depth
        launched_height = count.ceil_div(_LONGEST_AXIS).max(1)
        launched_width = count.ceil_div(launched_height)
        kernel.pass_size(kernel.host.index(width), seen_as=self._width)
        kernel.pass_size(kernel.host.index(height), seen_as=self._height)
        kernel.pass_size(count - 1, seen_as=self._last_number)
        kernel.pass_size(launched_width, seen_as=self._launched_width)
        return [launched_width, launched_height]


class GpuKernel(Dispatch):
    """Builds one GPU kernel, whose workgroups have `threads` threads.

    Declare the operands in order, then the results. Write one thread's code, and get the text from `finish`.
    """

    def __init__(self, name: str, platform: Platform, leading: Shape, threads: int = THREADS) -> None:
        super().__init__(name, leading)
        self.platform = platform
        self.threads = threads
        self.thread = self.code.value("gpu.thread_id x", INDEX)
        """The index of this thread in its workgroup."""
        self._folded = _FoldedGrid(self) if platform.folds_grids else None

    def workgroup(self, axis: int) -> Value:
        return self._folded.place[axis] if self._folded else super().workgroup(axis)

    def keep_resident(self, blocks: int) -> None:
        """Limit a CUDA thread's registers to those that leave room for so many workgroups on a multiprocessor.

        Even 1 is worth saying. Otherwise ptxas aims at an occupancy of its own choice, and spills to reach it.
        """
        if isinstance(self.platform, Cuda):
            self.attributes.append(f"nvvm.minctasm = {blocks} : i32")

    def input_rows(self, *shape: int, item: Type = F32) -> FlatArray:
        """Declare an operand of `[rows, *shape]`, whose elements are those of `item`."""
        element = Type(item.element)
        tensor = self.add_operand(TensorType((*self.leading, *shape), element))
        return self._bind(tensor.name, [self.rows, *shape], element, item)

    def input(self, type: TensorType, item: Type | None = None, *, updated: bool = False) -> FlatArray:
        """Declare an operand of any shape. If `updated`, it is also a result.

        `item` need not be made of the tensor's element: the kernel sees only its bytes.
        """
        tensor = self.add_operand(type, updated=updated)
        return self._bind(tensor.name, self._pass_sizes(tensor.sizes), type.element, item or type.element)

    def output_rows(self, *shape: int, item: Type = F32) -> FlatArray:
        """Declare a result of `[rows, *shape]`, whose elements are those of `item`."""
        element = Type(item.element)
        return self._bind(self.add_result(shape, element), [self.rows, *shape], element, item)

    def output(self, sizes: Sequence[Index], element: Type = F32) -> FlatArray:
        """Declare a result that is not rows. Sizes that vary are the launcher's values."""
        own_sizes = self._pass_sizes(sizes)
        return self._bind(self.add_sized_result(sizes, element), own_sizes, element, item=element)

    def view(self, array: FlatArray, item: Type) -> FlatArray:
        """Return the same device memory, as items of another type."""
        return self._bind(array.binding, array.shape, array.element, item)

    def shared(self, length: int, item: Type = F32) -> FlatArray:
        """Allocate `length` items of workgroup memory."""
        items_per_load = max(1, _WIDEST_LOAD_BITS // _total_bits(item))
        padding = -length % items_per_load  # LLVM widens loads to 16 bytes.
        type = f"memref<{length + padding}x{item}, #gpu.address_space<workgroup>>"
        name = self.code.define(f"memref.alloc() : {type}")
        return FlatArray(code=self.code, name=name, type=type, item=item, shape=[length])

    def barrier(self) -> None:
        """Wait until all the workgroup's threads are here."""
        self.code.emit("gpu.barrier")

    @contextmanager
    def each(self, count: int) -> Iterator[Value]:
        """Share the numbers below `count` among the threads, and yield one. The body runs once for each number."""
        if count > self.threads:
            with self.code.loop(self.thread, count, step=self.threads) as number:
                yield number
        else:
            with self.code.when(self.thread < count):
                yield self.thread

    def finish(self, *grid: Index, subgroup_size: int = 0) -> str:
        """Return the text of the kernel and of the function that launches `grid` workgroups of it.

        Without a `subgroup_size`, the driver chooses it.
        """
        required = f" subgroup_size = {subgroup_size}" if subgroup_size else ""
        launched = self._folded.launch(*grid) if self._folded else grid
        return self.text(launched, f"workgroup_size = [{self.threads}, 1, 1]{required}")

    def _pass_sizes(self, sizes: Sequence[Index]) -> list[Index]:
        """Return a tensor's sizes as the kernel sees them, given the launcher's."""
        return [self.pass_size(size) if isinstance(size, Value) else size for size in sizes]

    def _bind(self, binding: str, sizes: Sequence[Index], element: Type, item: Type) -> FlatArray:
        """View a tensor of those sizes and that element as a flat array of items."""
        static_bits = math.prod(size for size in sizes if isinstance(size, int)) * element.bits
        length = self.code.index(static_bits // _total_bits(item))
        for size in sizes:
            if isinstance(size, Value):
                length *= size
        # IREE packs tensors into shared buffers. Unless the type has an offset, CUDA code silently ignores theirs.
        # Vulkan refuses such a type if the offset is plainly zero, so it starts at a zero that IREE sees only later.
        start = self.code.value("gpu.thread_id z", INDEX) * 64
        type = f"memref<?x{item}, strided<[1], offset: ?>>"
        name = self.subspan(binding, type, [length], start)
        return FlatArray(code=self.code, name=name, type=type, item=item, shape=sizes, binding=binding, element=element)
