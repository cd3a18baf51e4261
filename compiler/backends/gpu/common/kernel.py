"""A GPU kernel: its threads, and flat arrays in device and in workgroup memory."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from qcompile.compiler.backends.gpu.common.platforms import Cuda, Platform
from qcompile.compiler.mlir.builder import F32, INDEX, Code, Index, Type, Value, vector_of
from qcompile.compiler.mlir.dispatch import Dispatch
from qcompile.compiler.mlir.tensors import Shape, TensorType

THREADS = 128
"""With 16 KiB of workgroup memory, this is what every Vulkan device offers."""
_LONGEST_AXIS = 65535
"""The workgroups that every device launches along each axis of a grid. Only CUDA's first axis is always longer."""


@dataclass(frozen=True)
class FlatArray:
    """Its items are scalars, or vectors that one instruction moves."""

    code: Code
    name: str
    type: str
    item: Type
    shape: Sequence[Index]
    """Of the tensor that it holds."""
    binding: str = ""
    element: Type = F32
    """In device memory: the binding, and the element of its tensor."""

    def __getitem__(self, index: Index) -> Value:
        return self.code.value(f"memref.load {self.name}[{self.code.index(index)}] : {self.type}", self.item)

    def __setitem__(self, index: Index, value: Value | Sequence[Value]) -> None:
        item = value if isinstance(value, Value) else vector_of(value)
        self.code.emit(f"memref.store {item}, {self.name}[{self.code.index(index)}] : {self.type}")


def widest_item(width: int) -> Type:
    """For rows of that many floats."""
    return F32 if width % 4 else F32 * 4


class _FoldedGrid:
    """Runs a grid of any shape as a rectangle of workgroups whose sides fit every device.

    The workgroups keep their order. The few that the rectangle has to spare repeat the last one's work, so a kernel
    must not read what it writes.
    """

    def __init__(self, kernel: Dispatch) -> None:
        self._kernel = kernel
        self._sizes = [Value(kernel.code, f"%grid{at}", INDEX) for at in range(4)]
        width, height, last, launched_width = self._sizes
        number = (Dispatch.workgroup(kernel, 1) * launched_width + Dispatch.workgroup(kernel, 0)).min(last)
        self.place = [number % width, number // width % height, number // width // height]
        """This workgroup's place in the kernel's own grid."""

    def launch(self, width: Index, height: Index = 1, depth: Index = 1) -> list[Value]:
        """Tell the kernel the sizes of its grid, and return those of the rectangle."""
        host = self._kernel.host
        count = host.index(width) * height * depth
        launched_height = count.ceil_div(_LONGEST_AXIS).max(1)
        launched_width = count.ceil_div(launched_height)
        sizes = [host.index(width), host.index(height), count - 1, launched_width]
        for size, seen_as in zip(sizes, self._sizes, strict=True):
            self._kernel.pass_size(size, seen_as)
        return [launched_width, launched_height]


class GpuKernel(Dispatch):
    def __init__(self, name: str, platform: Platform, leading: Shape, threads: int = THREADS) -> None:
        super().__init__(name, leading)
        self.platform, self.threads = platform, threads
        self.thread = self.code.value("gpu.thread_id x", INDEX)
        self._folded = _FoldedGrid(self) if platform.folds_grids else None

    def workgroup(self, axis: int) -> Value:
        return self._folded.place[axis] if self._folded else super().workgroup(axis)

    def keep_resident(self, blocks: int) -> None:
        """On CUDA, let a thread have the registers that leave room for so many workgroups on a multiprocessor.

        Even 1 is worth saying. Otherwise ptxas aims at an occupancy of its own choice, and spills to reach it.
        """
        if isinstance(self.platform, Cuda):
            self.attributes.append(f"nvvm.minctasm = {blocks} : i32")

    def input_rows(self, *shape: int, item: Type = F32) -> FlatArray:
        tensor = self.add_operand(TensorType((*self.leading, *shape), item * 0))
        return self._bind(tensor.name, [self.rows, *shape], item * 0, item)

    def input(self, type: TensorType, item: Type | None = None, *, updated: bool = False) -> FlatArray:
        """`item` need not be the tensor's element: the kernel sees only its bytes."""
        tensor, item = self.add_operand(type, updated=updated), item or type.element
        sizes = [self.pass_size(size) if isinstance(size, Value) else size for size in tensor.sizes]
        return self._bind(tensor.name, sizes, type.element, item)

    def output_rows(self, *shape: int, item: Type = F32) -> FlatArray:
        return self._bind(self.add_result(shape, item * 0), [self.rows, *shape], item * 0, item)

    def output(self, sizes: Sequence[Index], element: Type = F32) -> FlatArray:
        """A result that is not rows. Sizes that vary are the launcher's values."""
        own_sizes = [self.pass_size(size) if isinstance(size, Value) else size for size in sizes]
        return self._bind(self.add_sized_result(sizes, element), own_sizes, element, element)

    def view(self, array: FlatArray, item: Type) -> FlatArray:
        """The same device memory, as items of another type."""
        return self._bind(array.binding, array.shape, array.element, item)

    def _bind(self, binding: str, sizes: Sequence[Index], element: Type, item: Type) -> FlatArray:
        bits = math.prod(size for size in sizes if isinstance(size, int)) * element.bits
        length = self.code.index(bits // (item.bits * (item.lanes or 1)))
        for size in sizes:
            length = length * size if isinstance(size, Value) else length
        # IREE packs tensors into shared buffers. Unless the type has an offset, CUDA code silently ignores theirs.
        # Vulkan refuses such a type if the offset is plainly zero, so it starts at a zero that IREE sees only later.
        start = self.code.value("gpu.thread_id z", INDEX) * 64
        type = f"memref<?x{item}, strided<[1], offset: ?>>"
        return FlatArray(self.code, self.subspan(binding, type, [length], start), type, item, sizes, binding, element)

    def shared(self, length: int, item: Type = F32) -> FlatArray:
        padding = -length % max(1, 128 // (item.bits * (item.lanes or 1)))  # LLVM widens loads to 16 bytes.
        type = f"memref<{length + padding}x{item}, #gpu.address_space<workgroup>>"
        return FlatArray(self.code, self.code.define(f"memref.alloc() : {type}"), type, item, [length])

    def barrier(self) -> None:
        self.code.emit("gpu.barrier")

    def each(self, count: int) -> AbstractContextManager[Value]:
        """Shares the numbers below `count` among the threads."""
        return self.code.loop(self.thread, count, self.threads) if count > self.threads else self._first(count)

    @contextmanager
    def _first(self, count: int) -> Iterator[Value]:
        with self.code.when(self.thread < count):
            yield self.thread

    def finish(self, *grid: Index, subgroup_size: int = 0) -> str:
        """Without a `subgroup_size`, the driver chooses it."""
        required = f" subgroup_size = {subgroup_size}" if subgroup_size else ""
        launched = self._folded.launch(*grid) if self._folded else grid
        return self.text(launched, f"workgroup_size = [{self.threads}, 1, 1]{required}")
