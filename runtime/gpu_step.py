"""Runs a step on a GPU. The weights and the KV cache never leave it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import iree.runtime as rt
import numpy as np
from numpy.typing import ArrayLike, NDArray

from qcompile.runtime.gpu_memory import GpuMemory
from qcompile.runtime.manifest import DECODE_ENTRY_POINT, ENTRY_POINT, PREFILL_ENTRY_POINT
from qcompile.runtime.paging import CacheShape, cache_bytes
from qcompile.runtime.program import ELEMENTS, Program

MOST_MATVEC_ROWS = 16
_LOGITS, _CHOSEN = 0, -1


class _Input:
    """An argument that stays on the device, and is written only when it changes."""

    def __init__(self) -> None:
        self.buffer: Any = None
        self.content: NDArray[np.int32] | None = None


class GpuStep:
    """It takes the arguments of `CpuStep`.

    IREE records a command buffer once only if no size in it can vary. So the entry point for one row declares
    that every size is 1, and gets views of that shape. Its kernels index the whole buffers behind them.
    """

    def __init__(
        self, device: Any, vmfb: Path, weights: Path, caches: Sequence[CacheShape], pages: int, context: int
    ) -> None:
        self.memory = GpuMemory(device)
        self._program = Program(device, vmfb.read_bytes(), weights)
        self._context, self._inputs = [context], [_Input() for _ in range(6)]
        buffers = [(self.memory.allocate(cache_bytes([cache], pages)), cache) for cache in caches]
        self._caches, self._first_pages = (
            [rt.HalBufferView(buffer, cache.dimensions(count), ELEMENTS[cache.dtype]) for buffer, cache in buffers]
            for count in (pages, 1)
        )

    def __call__(self, *inputs: ArrayLike) -> NDArray[np.float32]:
        logits: NDArray[np.float32] = self._run(inputs, _LOGITS)[0]
        return logits

    def choose(self, *inputs: ArrayLike) -> NDArray[np.int32]:
        """The same step, but only each row's most likely token comes back: -1 if its logits are not finite."""
        tokens: NDArray[np.int32] = self._run(inputs, _CHOSEN)[0]
        return tokens

    def _run(self, inputs: Sequence[ArrayLike], result: int) -> NDArray[Any]:
        arrays = [np.ascontiguousarray(each, np.int32) for each in (*inputs, self._context)]
        self._upload(arrays)
        rows = len(arrays[0])
        if rows == 1 and DECODE_ENTRY_POINT in self._program.functions:
            name, shapes, caches = DECODE_ENTRY_POINT, [(1,) * each.ndim for each in arrays], self._first_pages
        else:
            is_many = rows > MOST_MATVEC_ROWS and PREFILL_ENTRY_POINT in self._program.functions
            name, shapes, caches = (
                PREFILL_ENTRY_POINT if is_many else ENTRY_POINT,
                [each.shape for each in arrays],
                self._caches,
            )
        views = [
            rt.HalBufferView(each.buffer, shape, ELEMENTS["int32"])
            for each, shape in zip(self._inputs, shapes, strict=True)
        ]
        return self.memory.read(*self._program(name, [*views, *caches], result))

    def _upload(self, arrays: Sequence[NDArray[np.int32]]) -> None:
        pairs = zip(self._inputs, arrays, strict=True)
        changed = [
            (each, array) for each, array in pairs if each.content is None or not np.array_equal(each.content, array)
        ]
        for each, array in changed:
            each.content = None  # An interrupted copy leaves it unknown.
            if each.buffer is None or each.buffer.byte_length() < array.nbytes:
                each.buffer = self.memory.allocate(2 * array.nbytes)
        if changed:
            self.memory.write([(each.buffer, array) for each, array in changed])
        for each, array in changed:
            each.content = array.copy()
