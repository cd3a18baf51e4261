"""A GPU's memory, copies to and from it, and a queue that runs command buffers in order."""

from collections.abc import Sequence
from typing import Any

import iree.runtime as rt
import numpy as np
from numpy.typing import DTypeLike, NDArray

from qcompile.runtime.devices.program import ELEMENTS

_HOST = int(rt.MemoryType.HOST_LOCAL | rt.MemoryType.HOST_CACHED | rt.MemoryType.DEVICE_VISIBLE)
_STAGING = int(rt.BufferUsage.TRANSFER | rt.BufferUsage.MAPPING)


def mapped_bytes(pinned: Any, size: int) -> NDArray[np.uint8]:
    """The start of a buffer in host memory. Do not keep it: unmapping after the device has gone would crash."""
    mapped: NDArray[np.uint8] = pinned.map().asarray([size], np.dtype(np.uint8))
    return mapped


class GpuMemory:
    """Copies pass through one buffer of host memory, which is kept because pinning it is slow."""

    def __init__(self, device: Any) -> None:
        self.device = device
        self._semaphore, self._time = device.create_semaphore(0), 0
        self._staging: Any = None

    def allocate(self, size: int) -> Any:
        return self.device.allocator.allocate_buffer(int(rt.MemoryType.DEVICE_LOCAL), int(rt.BufferUsage.DEFAULT), size)

    def allocate_pinned(self, size: int) -> Any:
        """Host memory that the device can copy to and from."""
        return self.device.allocator.allocate_buffer(_HOST, _STAGING, size)

    def commands(self) -> Any:
        """Begin a command buffer for one use. Room for a binding table keeps IREE from making a CUDA graph of it."""
        return rt.HalCommandBuffer(self.device, binding_capacity=1)

    def submit(self, commands: Any) -> int:
        """Queue a finished command buffer behind the earlier ones. Returns the time to `wait` for."""
        after = [(self._semaphore, self._time)]
        signal = [(self._semaphore, self._time + 1)]
        self._time += 1  # First, since Ctrl-C may strike as the call returns, and a time must be signalled only once.
        try:
            self.device.queue_execute(commands, after, signal)
        except Exception:
            self._time -= 1
            raise
        return self._time

    def wait(self, time: int | None = None) -> None:
        """Wait for one submission, or for all."""
        self._semaphore.wait(self._time if time is None else time)

    def write(self, copies: Sequence[tuple[Any, NDArray[Any]]]) -> None:
        """Each array goes to the start of its buffer."""
        content = np.frombuffer(b"".join(array.tobytes() for _, array in copies), np.uint8)
        self._staged(len(content))[:] = content
        commands, start = self.commands(), 0
        for buffer, array in copies:
            commands.copy(self._staging, buffer, start, 0, array.nbytes)
            start += array.nbytes
        self._run(commands)

    def view_of(self, array: NDArray[Any]) -> Any:
        """Of a copy on the device."""
        buffer = self.allocate(max(array.nbytes, 4))
        if array.size:
            self.write([(buffer, array)])
        return rt.HalBufferView(buffer, array.shape, ELEMENTS[array.dtype.name])

    def read(self, view: Any, dtype: DTypeLike | None = None) -> NDArray[Any]:
        dtype = dtype or rt.HalElementType.map_to_dtype(view.element_type)
        if not view.byte_length:
            return np.empty(view.shape, dtype)
        staged, commands = self._staged(view.byte_length), self.commands()
        commands.copy(view.get_buffer(), self._staging, 0, 0, view.byte_length)
        self._run(commands)
        found: NDArray[Any] = staged.view(dtype).reshape(view.shape)
        return found.copy()

    def copy(self, source: Any, target: Any) -> None:
        commands = self.commands()
        commands.copy(source, target)
        self._run(commands)

    def copy_within(self, buffers: Sequence[tuple[Any, int]], source: int, target: int) -> None:
        """One item of each buffer onto another. Each buffer comes with the size of its items."""
        commands = self.commands()
        for buffer, size in buffers:
            commands.copy(buffer, buffer, source * size, target * size, size)
        self._run(commands)

    def _staged(self, size: int) -> NDArray[np.uint8]:
        if self._staging is None or self._staging.byte_length() < size:
            self._staging = self.allocate_pinned(size)
        return mapped_bytes(self._staging, size)

    def _run(self, commands: Any) -> None:
        commands.end()
        self.wait(self.submit(commands))
