"""Runs a step on a GPU and waits for it, for builds whose entry points do not record commands."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import iree.runtime as rt
import numpy as np
from numpy.typing import ArrayLike, NDArray

from qcompile.runtime.artifact.manifest import DECODE_ENTRY_POINT, Build
from qcompile.runtime.artifact.paging import CacheShape, cache_bytes
from qcompile.runtime.devices.gpu_memory import GpuMemory
from qcompile.runtime.devices.gpus import Gpu
from qcompile.runtime.devices.program import ELEMENTS, Program

_LOGITS, _CHOSEN = 0, -1


class _Input:
    """An argument that stays on the device, and is written only when it changes."""

    def __init__(self) -> None:
        self.buffer: Any = None
        self.content: NDArray[np.int32] | None = None


class BlockingGpuStep:
    """It takes the arguments of `CpuStep`.

    IREE records a command buffer once only if no size in it can vary. So the entry point for one row declares
    that every size is 1, and gets views of that shape. Its kernels index the whole buffers behind them.
    """

    def __init__(
        self, gpu: Gpu, folder: Path, build: Build, caches: Sequence[CacheShape], pages: int, context: int
    ) -> None:
        device = gpu.open()
        self._gpu = gpu
        self._memory = GpuMemory(device)
        self._program = Program(device, (folder / build.vmfb).read_bytes(), folder / build.weights)
        self._entry_points = build.entry_points
        self._context, self._inputs = [context], [_Input() for _ in range(6)]
        self._pages = pages
        self._caches = [(self._memory.allocate(cache_bytes([cache], pages)), cache) for cache in caches]
        """Buffers and not views, since only those keep their device alive while Python exits."""

    def __call__(self, *inputs: ArrayLike) -> NDArray[np.float32]:
        logits: NDArray[np.float32] = self._run(inputs, _LOGITS)[0]
        return logits

    def choose(self, *inputs: ArrayLike) -> NDArray[np.int32]:
        """The same step, but only each row's most likely token comes back: -1 if its logits are not finite.

        It needs the calling convention `RUNS_AND_CHOOSES`.
        """
        tokens: NDArray[np.int32] = self._run(inputs, _CHOSEN)[0]
        return tokens

    def copy_page(self, source: int, target: int) -> None:
        self._gpu.bind_thread()
        self._memory.copy_within([(buffer, cache_bytes([cache], 1)) for buffer, cache in self._caches], source, target)

    def _run(self, inputs: Sequence[ArrayLike], result: int) -> NDArray[Any]:
        self._gpu.bind_thread()
        arrays = [np.ascontiguousarray(each, np.int32) for each in (*inputs, self._context)]
        self._upload(arrays)
        name = self._entry_point(rows=len(arrays[0]))
        is_static = name == DECODE_ENTRY_POINT
        views = [
            rt.HalBufferView(each.buffer, (1,) * array.ndim if is_static else array.shape, ELEMENTS["int32"])
            for each, array in zip(self._inputs, arrays, strict=True)
        ]
        views += [
            rt.HalBufferView(buffer, cache.dimensions(1 if is_static else self._pages), ELEMENTS[cache.dtype])
            for buffer, cache in self._caches
        ]
        return self._memory.read(*self._program(name, views, result))

    def _entry_point(self, rows: int) -> str:
        return next(name for name, most_rows in self._entry_points.items() if rows <= most_rows)

    def _upload(self, arrays: Sequence[NDArray[np.int32]]) -> None:
        pairs = zip(self._inputs, arrays, strict=True)
        changed = [
            (each, array) for each, array in pairs if each.content is None or not np.array_equal(each.content, array)
        ]
        for each, array in changed:
            each.content = None  # An interrupted copy leaves it unknown.
            if each.buffer is None or each.buffer.byte_length() < array.nbytes:
                each.buffer = self._memory.allocate(2 * array.nbytes)
        if changed:
            self._memory.write([(each.buffer, array) for each, array in changed])
        for each, array in changed:
            each.content = array.copy()
