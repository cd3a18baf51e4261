"""Runs a step on the CPU, and owns the memory of its state."""

import contextlib
import mmap
import threading
from pathlib import Path

import iree.runtime as rt
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from qcompile.runtime.artifact.manifest import ENTRY_POINT, Build
from qcompile.runtime.artifact.step import LOGITS, StateSpec, StepDescription
from qcompile.runtime.devices.bindings import BufferView
from qcompile.runtime.devices.forks import ForkGuard
from qcompile.runtime.devices.program import ELEMENTS, Program
from qcompile.runtime.runners.inputs import InputOrder

_MEMORY = int(rt.MemoryType.DEVICE_LOCAL | rt.MemoryType.HOST_VISIBLE)
_USAGE = int(rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING)
_flags_lock = threading.Lock()


class CpuMemory:
    """IREE's CPU device with a given number of threads, and copies to and from its buffers."""

    def __init__(self, threads: int) -> None:
        # The thread count is a process-wide flag, which a driver reads when it is created.
        with _flags_lock:
            rt.flags.parse_flags(f"--task_topology_group_count={threads}")
            self.device = rt._binding.create_hal_driver("local-task").create_default_device()
        self._fork_guard = ForkGuard(self)

    def upload(self, array: np.ndarray) -> BufferView:
        """Copy `array` into a new buffer, and return its view."""
        self._fork_guard.check()
        element = ELEMENTS[array.dtype.name]
        bits = array.view(f"i{array.itemsize}")  # Python's buffers have no bfloat16.
        return self.device.allocator.allocate_buffer_copy(_MEMORY, _USAGE, self.device, bits, element)

    view_of = upload

    def read(self, view: BufferView, dtype: DTypeLike) -> np.ndarray:
        """Copy the elements of `view` into a new array."""
        if not view.byte_length:
            return np.empty(view.shape, dtype)
        mapped: np.ndarray = view.map().asarray([view.byte_length], np.dtype(np.uint8))
        return mapped.view(dtype).reshape(view.shape).copy()  # Freeing the mapping after its device would crash.


def _untouched_memory(size: int) -> mmap.mmap:
    """Map `size` bytes of zeros, which take up no memory until they are written."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # A hint, which a kernel without huge pages rejects.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


class CpuStep:
    """A language model's compiled step on the CPU, with its state."""

    def __init__(
        self, *, threads: int, folder: Path, build: Build, step: StepDescription, pages: int, context: int
    ) -> None:
        self._memory = CpuMemory(threads)
        self._device = self._memory.device
        self._program = Program(self._device, (folder / build.vmfb).read_bytes(), folder / build.weights)
        self._input_order = InputOrder(step)
        self._logits_result = step.output(LOGITS).result
        self.state_memory = {state.name: _untouched_memory(state.bytes_with(pages)) for state in step.state}
        """The memory of each state, by its name. IREE only borrows it."""
        self._paged = [(self.state_memory[state.name], state.bytes_with(1)) for state in step.state if state.is_paged]
        """The memory of each paged state, with the bytes of one page."""
        self._state_views = [self._state_view(state, pages) for state in step.state]
        self._context = self._integers([context])

    def __call__(self, *batch: ArrayLike) -> NDArray[np.float32]:
        """Run a step on the fields of a `Batch`, and return the logits of its `logit_rows`.

        Each row is appended to its sequence's KV cache.
        """
        inputs = self._input_order.arrange([self._integers(field) for field in batch], self._context)
        (view,) = self._program(ENTRY_POINT, inputs + self._state_views, self._logits_result)
        logits: NDArray[np.float32] = self._memory.read(view, np.float32)[0]
        return logits

    def copy_page(self, source: int, target: int) -> None:
        """Copy one page onto another, in every paged state."""
        for memory, page_bytes in self._paged:
            memory.move(target * page_bytes, source * page_bytes, page_bytes)

    def _integers(self, values: ArrayLike) -> BufferView:
        array = np.ascontiguousarray(values, np.int32)
        return self._device.allocator.allocate_buffer_copy(_MEMORY, _USAGE, self._device, array, ELEMENTS["int32"])

    def _state_view(self, state: StateSpec, pages: int) -> BufferView:
        buffer = self._device.allocator.import_host_allocation(self.state_memory[state.name], _MEMORY, _USAGE)
        return rt.HalBufferView(buffer, state.shape_with(pages), ELEMENTS[state.dtype])
