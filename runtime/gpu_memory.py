"""A GPU's memory, and copies to and from it."""

from collections.abc import Sequence
from typing import Any

import iree.runtime as rt
import numpy as np
from numpy.typing import DTypeLike, NDArray

from qcompile.runtime.program import ELEMENTS

_HOST = int(rt.MemoryType.HOST_LOCAL | rt.MemoryType.HOST_CACHED | rt.MemoryType.DEVICE_VISIBLE)
_STAGING = int(rt.BufferUsage.TRANSFER | rt.BufferUsage.MAPPING)


class GpuMemory:
    """Copies pass through one buffer of host memory, which is kept because pinning it is slow."""

    def __init__(self, device: Any) -> None:
        self.device = device
        self._semaphore, self._time = device.create_semaphore(0), 0
        self._staging: Any = None

    def allocate(self, size: int) -> Any:
        return self.device.allocator.allocate_buffer(int(rt.MemoryType.DEVICE_LOCAL), int(rt.BufferUsage.DEFAULT), size)

    def write(self, copies: Sequence[tuple[Any, NDArray[Any]]]) -> None:
        """Each array goes to the start of its buffer."""
        content = np.frombuffer(b"".join(array.tobytes() for _, array in copies), np.uint8)
        self._staged(len(content))[:] = content
        commands, start = rt.HalCommandBuffer(self.device), 0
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
        staged, commands = self._staged(view.byte_length), rt.HalCommandBuffer(self.device)
        commands.copy(view.get_buffer(), self._staging, 0, 0, view.byte_length)
        self._run(commands)
        found: NDArray[Any] = staged.view(dtype).reshape(view.shape)
        return found.copy()

    def copy(self, source: Any, target: Any) -> None:
        commands = rt.HalCommandBuffer(self.device)
        commands.copy(source, target)
        self._run(commands)

    def copy_within(self, buffers: Sequence[tuple[Any, int]], source: int, target: int) -> None:
        """One item of each buffer onto another. Each buffer comes with the size of its items."""
        commands = rt.HalCommandBuffer(self.device)
        for buffer, size in buffers:
            commands.copy(buffer, buffer, source * size, target * size, size)
        self._run(commands)

    def _staged(self, size: int) -> NDArray[np.uint8]:
        if self._staging is None or self._staging.byte_length() < size:
            self._staging = self.device.allocator.allocate_buffer(_HOST, _STAGING, size)
        mapped: NDArray[np.uint8] = self._staging.map().asarray([size], np.dtype(np.uint8))
        return mapped

    def _run(self, commands: Any) -> None:
        commands.end()
        self._time += 1
        self.device.queue_execute(commands, [], [(self._semaphore, self._time)])
        self._semaphore.wait(self._time)
