"""Runs a step on the CPU, and owns the KV cache's memory."""

import contextlib
import mmap
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import iree.runtime as rt
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from qcompile.runtime.artifact.manifest import ENTRY_POINT
from qcompile.runtime.artifact.paging import CacheShape, cache_bytes
from qcompile.runtime.devices.forks import ForkGuard
from qcompile.runtime.devices.program import ELEMENTS, Program

_MEMORY = int(rt.MemoryType.DEVICE_LOCAL | rt.MemoryType.HOST_VISIBLE)
_USAGE = int(rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING)
_flags_lock = threading.Lock()


class CpuMemory:
    def __init__(self, threads: int) -> None:
        # The thread count is a process-wide flag, which a driver reads when it is created.
        with _flags_lock:
            rt.flags.parse_flags(f"--task_topology_group_count={threads}")
            self.device = rt._binding.create_hal_driver("local-task").create_default_device()
        self._fork_guard = ForkGuard(self)

    def view_of(self, array: NDArray[Any]) -> Any:
        """Copy `array` into a new buffer, and return its view."""
        self._fork_guard.check()
        element = ELEMENTS[array.dtype.name]
        bits = array.view(f"i{array.itemsize}")  # Python's buffers have no bfloat16.
        return self.device.allocator.allocate_buffer_copy(_MEMORY, _USAGE, self.device, bits, element)

    def read(self, view: Any, dtype: DTypeLike) -> NDArray[Any]:
        if not view.byte_length:
            return np.empty(view.shape, dtype)
        mapped: NDArray[Any] = view.map().asarray([view.byte_length], np.dtype(np.uint8))
        return mapped.view(dtype).reshape(view.shape).copy()  # Freeing the mapping after its device would crash.


def _untouched_memory(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # A hint, which a kernel without huge pages rejects.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


class CpuStep:
    def __init__(
        self, threads: int, vmfb: Path, weights: Path, caches: Sequence[CacheShape], pages: int, context: int
    ) -> None:
        self._memory = CpuMemory(threads)
        self._device = self._memory.device
        self._program = Program(self._device, vmfb.read_bytes(), weights)
        self.cache_memory = [_untouched_memory(cache_bytes([cache], pages)) for cache in caches]
        """IREE only borrows this."""
        views = (self._view(memory, cache, pages) for memory, cache in zip(self.cache_memory, caches, strict=True))
        self._page_bytes = [cache_bytes([cache], 1) for cache in caches]
        self._state = [self._integers([context]), *views]

    def _integers(self, values: ArrayLike) -> Any:
        array = np.ascontiguousarray(values, np.int32)
        return self._device.allocator.allocate_buffer_copy(_MEMORY, _USAGE, self._device, array, ELEMENTS["int32"])

    def _view(self, memory: mmap.mmap, cache: CacheShape, pages: int) -> Any:
        buffer = self._device.allocator.import_host_allocation(memory, _MEMORY, _USAGE)
        return rt.HalBufferView(buffer, cache.dimensions(pages), ELEMENTS[cache.dtype])

    def copy_page(self, source: int, target: int) -> None:
        for memory, size in zip(self.cache_memory, self._page_bytes, strict=True):
            memory.move(target * size, source * size, size)

    def __call__(self, *inputs: ArrayLike) -> NDArray[np.float32]:
        """(tokens, positions, sequences, page table, logit rows) -> the logits of the chosen rows

        Each row is appended to its sequence's cache.
        """
        (logits,) = self._program(ENTRY_POINT, [*map(self._integers, inputs), *self._state], 0)
        found: NDArray[np.float32] = self._memory.read(logits, np.float32)[0]
        return found
