"""Runs a step on a GPU and waits for it, for builds whose entry points do not record commands."""

from collections.abc import Sequence
from pathlib import Path

import iree.runtime as rt
import numpy as np
from numpy.typing import ArrayLike, NDArray

from qcompile.runtime.artifact.manifest import DECODE_ENTRY_POINT, Build
from qcompile.runtime.artifact.step import LOGITS, PAGES, StateSizes, StepDescription, TensorSpec
from qcompile.runtime.devices.bindings import Buffer, BufferView
from qcompile.runtime.devices.gpu_memory import GpuMemory
from qcompile.runtime.devices.gpus import Gpu
from qcompile.runtime.devices.program import ELEMENTS, Program
from qcompile.runtime.runners.gpu_state import GpuState
from qcompile.runtime.runners.inputs import InputOrder


class _DeviceInput:
    """An input that stays on the device, and is written only when it changes."""

    def __init__(self, spec: TensorSpec) -> None:
        self.buffer: Buffer | None = None
        self.content: NDArray[np.int32] | None = None
        self._static_shape = spec.static_shape
        self._element = ELEMENTS[spec.dtype]

    def holds(self, array: NDArray[np.int32]) -> bool:
        return self.content is not None and np.array_equal(self.content, array)

    def view(self, shape: Sequence[int], *, is_static: bool) -> BufferView:
        return rt.HalBufferView(self.buffer, self._static_shape if is_static else shape, self._element)


class BlockingGpuStep:
    """A language model's compiled step on a GPU, with its state. Each call returns once the step has run.

    IREE records a command buffer once only if no size in it can vary. So the entry point for one row declares
    that every size is 1, and gets views of that shape. Its kernels index the whole buffers behind them.
    """

    def __init__(
        self, *, gpu: Gpu, folder: Path, build: Build, step: StepDescription, sizes: StateSizes, context: int
    ) -> None:
        device = gpu.open()
        self._gpu = gpu
        self._memory = GpuMemory(device)
        self._program = Program(device, (folder / build.vmfb).read_bytes(), folder / build.weights)
        self._build = build
        self._context = np.array([context], np.int32)
        self._input_order = InputOrder(step)
        self._inputs = [_DeviceInput(spec) for spec in step.inputs]
        self._state = GpuState(self._memory, step.state, sizes)
        self._logits_result = step.output(LOGITS).result
        self._greedy_tokens_result = len(step.outputs) + len(step.state)
        """The calling convention `RUNS_AND_CHOOSES` adds this result after the described ones."""

    def __call__(self, *batch: ArrayLike) -> NDArray[np.float32]:
        """Run a step on the fields of a `Batch`, and return the logits of its `logit_rows`."""
        logits: NDArray[np.float32] = self._run(batch, self._logits_result)[0]
        return logits

    def choose(self, *batch: ArrayLike) -> NDArray[np.int32]:
        """Run the same step, but return only each row's most likely token: -1 if its logits are not finite.

        The build must have the calling convention `RUNS_AND_CHOOSES`.
        """
        tokens: NDArray[np.int32] = self._run(batch, self._greedy_tokens_result)[0]
        return tokens

    def copy_page(self, source: int, target: int, unit: str = PAGES) -> None:
        """Copy one page onto another, in every state that has such pages."""
        self._gpu.bind_thread()
        self._state.copy_page(source, target, unit)

    def _run(self, batch: Sequence[ArrayLike], result: int) -> np.ndarray:
        self._gpu.bind_thread()
        fields = [np.ascontiguousarray(field, np.int32) for field in batch]
        entry_point = self._build.entry_point_for(rows=len(fields[0]))
        is_static = entry_point == DECODE_ENTRY_POINT
        arranged = map(np.asarray, self._input_order.arrange(fields, self._context))
        inputs = list(zip(self._inputs, arranged, strict=True))
        self._upload([(target, array) for target, array in inputs if not target.holds(array)])
        views = [target.view(array.shape, is_static=is_static) for target, array in inputs]
        views += self._state.views(is_static=is_static)
        (view,) = self._program(entry_point, views, result)
        return self._memory.read(view)

    def _upload(self, changed: Sequence[tuple[_DeviceInput, NDArray[np.int32]]]) -> None:
        if not changed:
            return
        for target, array in changed:
            target.content = None  # An interrupted copy leaves it unknown.
            if target.buffer is None or target.buffer.byte_length() < array.nbytes:
                target.buffer = self._memory.allocate(2 * array.nbytes)
        self._memory.write([(target.buffer, array) for target, array in changed])
        for target, array in changed:
            target.content = array.copy()
