"""A step's state, such as the KV cache, in a GPU's memory."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import iree.runtime as rt
import numpy as np

from qcompile.runtime.artifact.step import StateSizes, StateSpec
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
    """A buffer for each state. A page or a slot is written before it is read, and the rest starts as zeros."""

    def __init__(self, memory: GpuMemory, specs: Sequence[StateSpec], sizes: StateSizes) -> None:
        self._memory = memory
        self._buffers: list[_StateBuffer] = []
        self._by_unit: dict[str, list[tuple[Buffer, int]]] = defaultdict(list)
        """The buffers of pages or slots, each with the bytes of one."""
        for spec in specs:
            size = spec.bytes_with(sizes)
            buffer = memory.allocate(size)
            self._buffers.append(_StateBuffer(buffer, spec.dtype, spec.shape_with(sizes), spec.static_shape))
            if unit := spec.table_with(sizes):
                self._by_unit[unit].append((buffer, spec.unit_bytes))
            else:
                memory.write([(buffer, np.zeros(size, np.uint8))])

    def views(self, *, is_static: bool) -> list[BufferView]:
        """Return the state as arguments of an entry point. A static one declares each dynamic dimension as 1."""
        return [
            rt.HalBufferView(state.buffer, state.static_shape if is_static else state.shape, ELEMENTS[state.dtype])
            for state in self._buffers
        ]

    def copy_page(self, source: int, target: int, unit: str) -> None:
        """Copy one page onto another, in every state that has such pages."""
        if self._by_unit[unit]:
            self._memory.copy_within(self._by_unit[unit], source, target)
