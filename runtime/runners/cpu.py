"""Runs a step on the CPU, and owns the memory of its state."""

import math
import mmap
import os
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import iree.runtime as rt
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from qcompile.runtime.artifact.conventions import LIMIT_LOGITS, recorder_of
from qcompile.runtime.artifact.manifest import ENTRY_POINT, Build
from qcompile.runtime.artifact.paging import PAGE_SIZE
from qcompile.runtime.artifact.picking import PICK, PICK_SETTING_WORDS, PICK_SETTINGS, PICKS
from qcompile.runtime.artifact.step import LOGITS, PAGES, StateSizes, StepDescription
from qcompile.runtime.devices.bindings import BufferView, CommandBuffer
from qcompile.runtime.devices.cores import giving_way_to_workers, placing_workers
from qcompile.runtime.devices.forks import ForkGuard
from qcompile.runtime.devices.program import ELEMENTS, Program
from qcompile.runtime.devices.timeline import Timeline
from qcompile.runtime.engine.batch import Batch
from qcompile.runtime.engine.loop import Picks
from qcompile.runtime.runners.inputs import InputOrder
from qcompile.runtime.runners.lazy_memory import PagedMemory, Prefaulter, untouched_memory
from qcompile.runtime.sampling.sampler import Choice

_MEMORY = int(rt.MemoryType.DEVICE_LOCAL | rt.MemoryType.HOST_VISIBLE)
_USAGE = int(rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING)
_MOST_RECORDINGS = 64
_SPIN_MICROSECONDS = 10
"""How long an idle worker spins before it sleeps, as IREE has it do between kernels. Python may be waiting its turn."""
_flags_lock = threading.Lock()


class CpuMemory:
    """IREE's CPU device with a given number of threads, and copies to and from its buffers."""

    def __init__(self, threads: int) -> None:
        # These flags are process-wide, and a driver reads them when it is created.
        with _flags_lock, placing_workers(threads):
            rt.flags.parse_flags(
                f"--task_topology_group_count={threads}", f"--task_worker_spin_us={_SPIN_MICROSECONDS}"
            )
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
        return _mapped(view, dtype).copy()


def _mapped(view: BufferView, dtype: DTypeLike) -> np.ndarray:
    """Return a buffer's own memory as an array. Freeing that after its device would crash, so no user may get it."""
    mapped: np.ndarray = view.map().asarray([view.byte_length], np.dtype(np.uint8))
    return mapped.view(dtype).reshape(view.shape)


class _Recording(NamedTuple):
    """A step of certain sizes as a command buffer, with the memory that it reads and writes."""

    commands: CommandBuffer
    inputs: list[NDArray[np.int32]]
    logits: NDArray[np.float32]
    """`[logit_rows, vocabulary]`, or as many of the first as are computed."""
    settings: NDArray[np.void]
    """The `PICK_SETTINGS` of the first logit rows, which are sampled."""
    picks: NDArray[np.void]


_Recordings = dict[tuple[object, ...], _Recording]


class CpuStep:
    """A language model's compiled step on the CPU, with its state.

    The step is recorded once for each size, and replayed. An older vmfb, or one compiled by hand, has no function for
    that, and records it anew in each call.
    """

    def __init__(
        self, *, threads: int, folder: Path, build: Build, step: StepDescription, sizes: StateSizes, context: int
    ) -> None:
        self._memory = CpuMemory(threads)
        self._device = self._memory.device
        self._program = Program(self._device, (folder / build.vmfb).read_bytes(), folder / build.weights)
        self._input_order = InputOrder(step)
        self._logits_result = step.output(LOGITS).result
        self.state_memory = {state.name: untouched_memory(state.bytes_with(sizes)) for state in step.state}
        """The memory of each state, by its name. IREE only borrows it."""
        self._units = [(state, state.table_with(sizes)) for state in step.state]
        paged = [state for state, unit in self._units if unit == PAGES]
        layers = [PagedMemory(self.state_memory[state.name], state.unit_bytes) for state in paged]
        self._prefaulter = Prefaulter(layers, threads)
        self._state_views = [
            self._borrow(self.state_memory[state.name], state.shape_with(sizes), state.dtype) for state in step.state
        ]
        self._context = np.array([context], np.int32)
        self._can_replay = recorder_of(ENTRY_POINT) in self._program.functions
        self.can_pick = recorder_of(PICK) in self._program.functions
        """Whether this build can sample tokens itself."""
        self._vocabulary = step.vocabulary
        self._logit_limit = step.vocabulary
        self._timeline = Timeline(self._device)
        self._recordings: _Recordings = {}
        """By the limit on the logits, the sampled rows and the inputs' shapes. The least recently used is first."""
        weakref.finalize(self, _release, self._timeline, self._recordings, os.getpid())

    def __call__(self, *batch: ArrayLike) -> NDArray[np.float32]:
        """Run a step on the fields of a `Batch`, and return the logits of its `logit_rows`.

        Each row is appended to its sequence's KV cache.
        """
        inputs = self._prepare(batch)
        with giving_way_to_workers():
            logits = self._replay(inputs).logits if self._can_replay else self._run(inputs)[0, :, : self._logit_limit]
        return logits.copy()

    def pick(self, batch: Batch, choices: Sequence[Choice]) -> tuple[Picks, NDArray[np.float32]]:
        """Run a step, and sample its first logit rows by the `choices`. Return those picks, and the others' logits."""
        inputs = self._prepare(batch)
        with giving_way_to_workers():
            recording = self._replay(inputs, choices)
        return recording.picks.tolist(), recording.logits[len(choices) :].copy()

    def limit_logits(self, count: int) -> None:
        """Have later steps give only the first `count` logits of a row. If this build can, it computes no others."""
        count = min(count, self._vocabulary)
        if LIMIT_LOGITS in self._program.functions and count != self._logit_limit:
            self._program.invoke(LIMIT_LOGITS, [count])
        self._logit_limit = count

    def copy_page(self, source: int, target: int, unit: str = PAGES) -> None:
        """Copy one page onto another, in every state that has such pages."""
        self._timeline.wait()
        for state, own_unit in self._units:
            if own_unit == unit:
                size = state.unit_bytes
                self.state_memory[state.name].move(target * size, source * size, size)

    def _prepare(self, batch: Sequence[ArrayLike]) -> list[NDArray[np.int32]]:
        """Make the pages that a step writes resident, and return its inputs."""
        _tokens, positions, sequences, page_table = map(np.asarray, batch[:4])
        if page_table.size:
            self._prefaulter.prepare(page_table[sequences, positions // PAGE_SIZE].tolist())
        return [np.asarray(field, np.int32) for field in self._input_order.arrange(batch, self._context)]

    def _run(self, inputs: Sequence[NDArray[np.int32]]) -> NDArray[np.float32]:
        typed = map(np.ndarray.view, map(np.ascontiguousarray, inputs), self._input_order.dtypes)
        views = [self._memory.upload(array) for array in typed]
        (logits,) = self._program(ENTRY_POINT, views + self._state_views, self._logits_result)
        return self._memory.read(logits, np.float32)

    def _replay(self, inputs: Sequence[NDArray[np.int32]], choices: Sequence[Choice] = ()) -> _Recording:
        self._timeline.wait()  # An interrupted step may still be running.
        shapes = [array.shape for array in inputs]
        key = (self._logit_limit, len(choices), *shapes)
        recording = self._recordings.pop(key, None) or self._record(shapes, len(choices))
        self._recordings[key] = recording
        if len(self._recordings) > _MOST_RECORDINGS:
            del self._recordings[next(iter(self._recordings))]
        for memory, array in zip(recording.inputs, inputs, strict=True):
            memory[...] = array
        for row, (*settings, _mask) in enumerate(choices):
            recording.settings[row] = (*settings, self._logit_limit)
        self._timeline.wait(self._timeline.submit(recording.commands))
        return recording

    def _record(self, shapes: Sequence[tuple[int, ...]], sampled_rows: int) -> _Recording:
        inputs = [_aligned_integers(shape) for shape in shapes]
        views = list(map(self._borrow, inputs, shapes, self._input_order.dtypes))
        commands = self._program.reusable_commands()
        arguments = [*views, *self._state_views, commands]
        (logits,) = self._program(recorder_of(ENTRY_POINT), arguments, self._logits_result)
        settings, picks = np.empty(0, PICK_SETTINGS), np.empty(0, PICKS)
        if sampled_rows:
            settings, picks = self._record_pick(logits, sampled_rows, commands)
        commands.end()
        return _Recording(
            commands=commands,
            inputs=inputs,
            logits=_mapped(logits, np.float32)[0, :, : self._logit_limit],
            settings=settings,
            picks=picks,
        )

    def _record_pick(
        self, logits: BufferView, rows: int, commands: CommandBuffer
    ) -> tuple[NDArray[np.void], NDArray[np.void]]:
        """Record the sampling of the first rows of `logits`. Return the memory of their settings and their picks."""
        settings = _aligned_integers((rows, PICK_SETTING_WORDS))
        first_rows = rt.HalBufferView(logits.get_buffer(), [rows, self._vocabulary], ELEMENTS["float32"])
        arguments = [first_rows, self._borrow(settings, settings.shape, "int32"), commands]
        (picks,) = self._program(recorder_of(PICK), arguments, 0)
        return settings.view(PICK_SETTINGS)[:, 0], _mapped(picks, np.int32).view(PICKS)[:, 0]

    def _borrow(self, memory: mmap.mmap | np.ndarray, shape: Sequence[int], dtype: str) -> BufferView:
        """Return a view of our own memory, with no copy."""
        buffer = self._device.allocator.import_host_allocation(memory, _MEMORY, _USAGE)
        return rt.HalBufferView(buffer, shape, ELEMENTS[dtype])


def _aligned_integers(shape: tuple[int, ...]) -> NDArray[np.int32]:
    """Allocate an array at the start of a page: IREE borrows only aligned memory."""
    size = math.prod(shape) * np.dtype(np.int32).itemsize
    return np.ndarray(shape, np.int32, mmap.mmap(-1, size, access=mmap.ACCESS_COPY))


def _release(timeline: Timeline, recordings: _Recordings, process: int) -> None:
    """Let an interrupted step end, and free the recordings before their device."""
    if os.getpid() == process:  # A forked child has no threads that would end the step.
        timeline.finish()
        recordings.clear()
