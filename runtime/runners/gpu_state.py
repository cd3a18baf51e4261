"""A step's state, such as the KV cache, in a GPU's memory."""

from collections.abc import Sequence
from typing import NamedTuple

import iree.runtime as rt
import numpy as np

from qcompile.runtime.artifact.step import StateSpec
from qcompile.runtime.devices.bindings import Buffer, BufferView
from qcompile.runtime.devices.gpu_memory import GpuMemory
from qcompile.runtime.devices.program import ELEMENTS


class _StateBuffer(NamedTuple):
    buffer: Buffer
    """A buffer and not a view, since only a buffer keeps its device alive while Python exits."""
    dtype: str
    shape: tuple[int, ...]
    static_shape: tuple[int, ...]


class GpuState:
    """A buffer for each state of a step. State without pages starts as zeros; a page is written before it is read."""

    def __init__(self, memory: GpuMemory, specs: Sequence[StateSpec], pages: int) -> None:
        self._memory = memory
        self._buffers: list[_StateBuffer] = []
        self._paged: list[tuple[Buffer, int]] = []
        """The buffer of each paged state, with the bytes of one page."""
        for spec in specs:
            size = spec.bytes_with(pages)
            buffer = memory.allocate(size)
            self._buffers.append(_StateBuffer(buffer, spec.dtype, spec.shape_with(pages), spec.static_shape))
            if spec.is_paged:
                self._paged.append((buffer, spec.bytes_with(1)))
            else:
                memory.write([(buffer, np.zeros(size, np.uint8))])

    def views(self, *, is_static: bool) -> list[BufferView]:
        """Return the state as arguments of an entry point. A static one declares each dynamic dimension as 1."""
        return [
            rt.HalBufferView(state.buffer, state.static_shape if is_static else state.shape, ELEMENTS[state.dtype])
            for state in self._buffers
        ]

    def copy_page(self, source: int, target: int) -> None:
        """Copy one page onto another, in every paged state."""
        self._memory.copy_within(self._paged, source, target)
