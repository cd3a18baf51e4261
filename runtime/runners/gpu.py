"""Queues steps on a GPU. The weights and the KV cache never leave it.

A step is one command buffer: upload the arguments, feed in the last step's tokens, run the model, pick tokens, and
download the results. Only its sizes are recorded in it, so a later step of the same sizes replays it.
"""

import contextlib
import os
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import iree.runtime as rt
import numpy as np
from numpy.typing import ArrayLike

from qcompile.runtime.artifact.gpu_calls import BARRIER, FEED, REUSABLE_COMMANDS, SAMPLE, SUBSPAN
from qcompile.runtime.artifact.manifest import DECODE_ENTRY_POINT, Build, ModelInfo
from qcompile.runtime.artifact.paging import cache_bytes
from qcompile.runtime.devices.gpu_memory import GpuMemory, mapped_bytes
from qcompile.runtime.devices.gpus import Gpu
from qcompile.runtime.devices.program import ELEMENTS, Program
from qcompile.runtime.engine.batch import Batch
from qcompile.runtime.engine.loop import Tokens
from qcompile.runtime.engine.queueing import Wait
from qcompile.runtime.runners.gpu_arguments import Arguments, StepShape, settings_and_masks
from qcompile.runtime.sampling.sampler import Choice, Logits

MOST_ROWS = 2048
_MOST_RECORDINGS = 256
_LEAST_TABLE_WIDTH = 16
_LEAST_STAGING_BYTES = 1 << 20
_WORD = 4


class _Slot:
    """The memory through which a step's arguments and results pass. Two take turns, as two steps may be queued."""

    def __init__(self, memory: GpuMemory, upload_bytes: int, download_bytes: int) -> None:
        self.upload = memory.allocate_pinned(upload_bytes)
        self.arguments = memory.allocate(upload_bytes)
        self.download = memory.allocate_pinned(download_bytes)
        self.busy_until: int | None = 0
        """When its last step ends. None if an interruption has left that unknown."""


class _Key(NamedTuple):
    slot: int
    shape: StepShape


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _finish_queue(memory: GpuMemory) -> None:
    """No kernel may be running while its program is freed, or while Python exits."""
    with contextlib.suppress(RuntimeError, ValueError):  # Whoever waited for a failed step has been told.
        memory.wait()


class GpuStep:
    """A `QueueingStep`, for a build with the calling convention `RECORDS`."""

    def __init__(self, gpu: Gpu, folder: Path, build: Build, model: ModelInfo, pages: int, context: int) -> None:
        device = gpu.open(with_graphs=os.environ.get("QCOMPILE_CUDA_GRAPHS") != "0")
        self._gpu = gpu
        self._memory = GpuMemory(device)
        weakref.finalize(self, _finish_queue, self._memory)
        self._program = Program(device, (folder / build.vmfb).read_bytes(), folder / build.weights)
        self._entry_points = build.entry_points
        self._vocabulary = model.vocabulary
        self._pages = pages
        self._context = context
        self._reads_whole_table = any(kind.endswith("paged_attention") for kind in build.generated_ops)
        self._caches = [(self._memory.allocate(cache_bytes([cache], pages)), cache) for cache in model.caches]
        """Buffers and not views, since only those keep their device alive while Python exits."""
        self._chosen = self._memory.allocate(MOST_ROWS * _WORD)
        self._memory.write([(self._chosen, np.zeros(MOST_ROWS, np.int32))])
        self._slots = [_Slot(self._memory, _LEAST_STAGING_BYTES, _LEAST_STAGING_BYTES) for _ in range(2)]
        self._turn = 0
        self._recordings: OrderedDict[_Key, Any] = OrderedDict()
        """The least recently used first. None stands for a step that has come only once."""

    def __call__(self, *inputs: ArrayLike) -> Logits:
        """Run a step and wait for its logits. It takes the arguments of `CpuStep`."""
        tokens, positions, sequences, table, logit_rows = (np.asarray(each, np.int32) for each in inputs)
        batch = Batch(tokens.tolist(), positions.tolist(), sequences.tolist(), table, logit_rows.tolist())
        return self.submit(batch, [], fetched_rows=len(logit_rows))()[1]

    def copy_page(self, source: int, target: int) -> None:
        self._gpu.bind_thread()
        self._memory.copy_within([(buffer, cache_bytes([cache], 1)) for buffer, cache in self._caches], source, target)

    def submit(self, batch: Batch, choices: Sequence[Choice], fetched_rows: int) -> Wait:
        self._gpu.bind_thread()
        settings, masks = settings_and_masks(choices, self._vocabulary)
        sequences, width = batch.page_table.shape
        if not self._reads_whole_table:  # Padding then costs nothing, and makes more steps alike.
            width = _power_of_two(max(width, _LEAST_TABLE_WIDTH))
        shape = StepShape(
            rows=len(batch.tokens),
            sequences=sequences,
            table_width=width,
            logit_rows=len(batch.logit_rows),
            chosen_rows=len(choices),
            fetched_rows=fetched_rows,
            mask_words=len(masks),
        )
        self._turn = 1 - self._turn
        slot = self._free_slot(shape)
        shape.pack(batch, self._context, settings, masks, mapped_bytes(slot.upload, shape.upload_bytes))
        commands = self._commands(_Key(self._turn, shape))
        slot.busy_until = None
        slot.busy_until = self._memory.submit(commands)
        return partial(self._results, slot, shape)

    def _download_bytes(self, shape: StepShape) -> int:
        return (shape.chosen_rows + shape.fetched_rows * self._vocabulary) * _WORD

    def _free_slot(self, shape: StepShape) -> _Slot:
        """This turn's slot, large enough for the step, once its last step has ended."""
        slot = self._slots[self._turn]
        self._memory.wait(slot.busy_until)
        needed = shape.upload_bytes, self._download_bytes(shape)
        present = slot.upload.byte_length(), slot.download.byte_length()
        if needed[0] > present[0] or needed[1] > present[1]:
            self._recordings.clear()  # They have the old memory's addresses.
            slot = _Slot(self._memory, *(_power_of_two(max(sizes)) for sizes in zip(needed, present, strict=True)))
            self._slots[self._turn] = slot
        return slot

    def _results(self, slot: _Slot, shape: StepShape) -> tuple[Tokens, Logits]:
        self._memory.wait(slot.busy_until)
        words = mapped_bytes(slot.download, max(_WORD, self._download_bytes(shape))).view(np.int32).copy()
        logits = words[shape.chosen_rows :][: shape.fetched_rows * self._vocabulary].view(np.float32)
        return words[: shape.chosen_rows], logits.reshape(shape.fetched_rows, self._vocabulary)

    def _commands(self, key: _Key) -> Any:
        """A step is kept for replay when it comes a second time. On CUDA that makes a graph, which takes a while."""
        if key in self._recordings:
            self._recordings.move_to_end(key)
            if self._recordings[key] is None:
                reusable = self._program.invoke(REUSABLE_COMMANDS, []).get_as_object(0, rt.HalCommandBuffer)
                self._recordings[key] = self._record(key, reusable)
            return self._recordings[key]
        if key.shape.rows == key.shape.logit_rows:  # A step with a prompt in it seldom comes again.
            self._recordings[key] = None
        if len(self._recordings) > _MOST_RECORDINGS:
            self._recordings.popitem(last=False)
        return self._record(key, self._memory.commands())

    def _record(self, key: _Key, commands: Any) -> Any:
        """Each of the program's functions ends with a barrier. Two in a row would break a CUDA graph's order."""
        slot, shape, program = self._slots[key.slot], key.shape, self._program
        commands.copy(slot.upload, slot.arguments, 0, 0, shape.upload_bytes)
        program.invoke(BARRIER, [commands])
        given = Arguments(
            *(
                self._integers(self._subspan(slot.arguments, each.start, each.bytes), each.shape)
                for each in shape.fields
            )
        )
        chosen = self._integers(self._chosen, [MOST_ROWS])
        (tokens,) = program(FEED, [given.tokens, chosen, commands], 0)
        logits = self._record_model(given._replace(tokens=tokens), shape.rows, commands)

        token_bytes = shape.chosen_rows * _WORD
        if shape.chosen_rows:
            rows = rt.HalBufferView(logits, [shape.chosen_rows, self._vocabulary], ELEMENTS["float32"])
            program(SAMPLE, [rows, given.settings, given.masks, chosen, commands])
            commands.copy(self._chosen, slot.download, 0, 0, token_bytes)
        if shape.fetched_rows:
            length = shape.fetched_rows * self._vocabulary * _WORD
            commands.copy(logits, slot.download, token_bytes * self._vocabulary, token_bytes, length)
        commands.end()
        return commands

    def _record_model(self, given: Arguments[Any], rows: int, commands: Any) -> Any:
        """Record the entry point for that many rows, and return the buffer of its logits.

        The one for a single row declares that every size is 1. Its kernels index the whole buffers behind its views.
        """
        name = next(name for name, most_rows in self._entry_points.items() if rows <= most_rows)
        is_static = name == DECODE_ENTRY_POINT
        table = self._integers(given.page_table.get_buffer(), [1, 1]) if is_static else given.page_table
        caches = [
            rt.HalBufferView(buffer, cache.dimensions(1 if is_static else self._pages), ELEMENTS[cache.dtype])
            for buffer, cache in self._caches
        ]
        arguments = [given.tokens, given.positions, given.sequences, table, given.logit_rows, given.context]
        (logits,) = self._program(name, [*arguments, *caches, commands], 0)
        return logits.get_buffer()

    def _subspan(self, buffer: Any, start: int, length: int) -> Any:
        return self._program.invoke(SUBSPAN, [buffer, start, length]).get_as_object(0, rt.HalBuffer)

    @staticmethod
    def _integers(buffer: Any, shape: Sequence[int]) -> Any:
        return rt.HalBufferView(buffer, shape, ELEMENTS["int32"])
