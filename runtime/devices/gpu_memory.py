"""A GPU's memory, copies to and from it, and a queue that runs command buffers in order."""

from collections.abc import Sequence

import iree.runtime as rt
import numpy as np
from numpy.typing import DTypeLike, NDArray

from qcompile.runtime.devices.bindings import Buffer, BufferView, CommandBuffer, HalDevice
from qcompile.runtime.devices.program import ELEMENTS
from qcompile.runtime.devices.timeline import Timeline

_DEVICE_MEMORY = int(rt.MemoryType.DEVICE_LOCAL)
_DEVICE_USAGE = int(rt.BufferUsage.DEFAULT)
_PINNED_MEMORY = int(rt.MemoryType.HOST_LOCAL | rt.MemoryType.HOST_CACHED | rt.MemoryType.DEVICE_VISIBLE)
_PINNED_USAGE = int(rt.BufferUsage.TRANSFER | rt.BufferUsage.MAPPING)


def mapped_bytes(pinned: Buffer, size: int) -> NDArray[np.uint8]:
    """Map the first `size` bytes of a pinned buffer.

    Do not keep the array: unmapping it after the device has gone would crash.
    """
    mapped: NDArray[np.uint8] = pinned.map().asarray([size], np.dtype(np.uint8))
    return mapped


class GpuMemory(Timeline):
    """Allocates and copies a GPU's buffers, in order with the other work on its timeline.

    Copies pass through one staging buffer of host memory, which is kept because pinning it is slow.
    """

    def __init__(self, device: HalDevice) -> None:
        super().__init__(device)
        self._staging: Buffer = None

    def allocate(self, size: int) -> Buffer:
        """Allocate `size` bytes on the device."""
        return self.device.allocator.allocate_buffer(_DEVICE_MEMORY, _DEVICE_USAGE, size)

    def allocate_pinned(self, size: int) -> Buffer:
        """Allocate `size` bytes of host memory that the device can copy to and from."""
        return self.device.allocator.allocate_buffer(_PINNED_MEMORY, _PINNED_USAGE, size)

    def commands(self) -> CommandBuffer:
        """Begin a command buffer for one use. Room for a binding table keeps IREE from making a CUDA graph of it."""
        return rt.HalCommandBuffer(self.device, binding_capacity=1)

    def write(self, copies: Sequence[tuple[Buffer, np.ndarray]]) -> None:
        """Copy each array to the start of its buffer, and wait for that."""
        content = np.frombuffer(b"".join(array.tobytes() for _, array in copies), np.uint8)
        self._staging_bytes(len(content))[:] = content
        commands = self.commands()
        start = 0
        for buffer, array in copies:
            commands.copy(self._staging, buffer, start, 0, array.nbytes)
            start += array.nbytes
        self._run(commands)

    def view_of(self, array: np.ndarray) -> BufferView:
        """Copy `array` into a new buffer on the device."""
        buffer = self.allocate(max(array.nbytes, 4))
        if array.size:
            self.write([(buffer, array)])
        return rt.HalBufferView(buffer, array.shape, ELEMENTS[array.dtype.name])

    def read(self, view: BufferView, dtype: DTypeLike | None = None) -> np.ndarray:
        """Copy a buffer view into a new array on the host, of the view's element type unless `dtype` is given."""
        dtype = dtype or rt.HalElementType.map_to_dtype(view.element_type)
        if not view.byte_length:
            return np.empty(view.shape, dtype)
        staged = self._staging_bytes(view.byte_length)
        commands = self.commands()
        commands.copy(view.get_buffer(), self._staging, 0, 0, view.byte_length)
        self._run(commands)
        array: np.ndarray = staged.view(dtype).reshape(view.shape)
        return array.copy()

    def copy(self, source: Buffer, target: Buffer) -> None:
        """Copy one whole buffer onto another, and wait for that."""
        commands = self.commands()
        commands.copy(source, target)
        self._run(commands)

    def copy_within(self, buffers: Sequence[tuple[Buffer, int]], source: int, target: int) -> None:
        """Copy item `source` of each buffer onto its item `target`. Each buffer comes with the size of its items."""
        commands = self.commands()
        for buffer, item_bytes in buffers:
            commands.copy(buffer, buffer, source * item_bytes, target * item_bytes, item_bytes)
        self._run(commands)

    def _staging_bytes(self, size: int) -> NDArray[np.uint8]:
        """Map the start of the staging buffer, after growing it if it is smaller than `size`."""
        if self._staging is None or self._staging.byte_length() < size:
            self._staging = self.allocate_pinned(size)
        return mapped_bytes(self._staging, size)

    def _run(self, commands: CommandBuffer) -> None:
        commands.end()
        self.wait(self.submit(commands))
