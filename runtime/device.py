"""Runs the compiled entry point through IREE, and owns the KV cache's memory."""

import contextlib
import math
import mmap
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import iree.runtime as rt
import numpy as np
from numpy.typing import ArrayLike, NDArray

from qcompile.runtime.manifest import ENTRY_POINT, PARAMETER_SCOPE
from qcompile.runtime.paging import CacheShape

_ELEMENTS = {
    "float16": rt.HalElementType.FLOAT_16,
    "float32": rt.HalElementType.FLOAT_32,
    "int8": rt.HalElementType.INT_8,
}
_MEMORY = int(rt.MemoryType.DEVICE_LOCAL | rt.MemoryType.HOST_VISIBLE)
_USAGE = int(rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING)
_flags_lock = threading.Lock()


def _cpu_device(threads: int) -> Any:
    # The thread count is a process-wide flag, which a driver reads when it is created.
    with _flags_lock:
        rt.flags.parse_flags(f"--task_topology_group_count={threads}")
        return rt._binding.create_hal_driver("local-task").create_default_device()


def cache_bytes(caches: Sequence[CacheShape], pages: int) -> int:
    return sum(math.prod(cache.dimensions(pages)) * np.dtype(cache.dtype).itemsize for cache in caches)


def _untouched_memory(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # A hint, which a kernel without huge pages rejects.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


class CompiledStep:
    def __init__(
        self, vmfb: Path, weights: Path, caches: Sequence[CacheShape], pages: int, context: int, threads: int
    ) -> None:
        self._device = _cpu_device(threads)
        instance, parameters = rt.VmInstance(), rt.ParameterIndex()
        parameters.load(str(weights))
        module = rt.VmModule.copy_buffer(instance, vmfb.read_bytes())
        provider = rt.create_io_parameters_module(instance, parameters.create_provider(scope=PARAMETER_SCOPE))
        self._context = rt.VmContext(instance, [provider, rt.create_hal_module(instance, self._device), module])
        self._function = module.lookup_function(ENTRY_POINT)
        self.cache_memory = [_untouched_memory(cache_bytes([cache], pages)) for cache in caches]
        """IREE only borrows this."""
        views = (self._view(memory, cache, pages) for memory, cache in zip(self.cache_memory, caches, strict=True))
        self._state = [self._integers([context]), *views]

    def _integers(self, values: ArrayLike) -> Any:
        array = np.ascontiguousarray(values, np.int32)
        return self._device.allocator.allocate_buffer_copy(
            _MEMORY, _USAGE, self._device, array, rt.HalElementType.INT_32
        )

    def _view(self, memory: mmap.mmap, cache: CacheShape, pages: int) -> Any:
        buffer = self._device.allocator.import_host_allocation(memory, _MEMORY, _USAGE)
        return rt.HalBufferView(buffer, cache.dimensions(pages), _ELEMENTS[cache.dtype])

    def __call__(
        self,
        tokens: ArrayLike,
        positions: ArrayLike,
        sequences: ArrayLike,
        page_table: ArrayLike,
        logit_rows: ArrayLike,
    ) -> NDArray[np.float32]:
        """Appends each row to its sequence's cache, and returns the logits of the chosen rows."""
        views = [*map(self._integers, (tokens, positions, sequences, page_table, logit_rows)), *self._state]
        inputs, outputs = rt.VmVariantList(len(views)), rt.VmVariantList(len(self._state))
        for view in views:
            inputs.push_ref(view)
        self._context.invoke(self._function, inputs, outputs)
        logits = outputs.get_as_object(0, rt.HalBufferView)
        mapped: NDArray[np.float32] = logits.map().asarray(logits.shape[1:], np.dtype(np.float32))
        return mapped.copy()  # Freeing the mapping after its device would crash.
