"""Queues steps on a GPU. The weights and the step's state never leave it.

A step is one command buffer: upload the arguments, feed in the last step's tokens, run the model, pick tokens, and
download the results. Only its sizes are recorded in it, so a later step of the same sizes replays it.
"""

import os
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import iree.runtime as rt
import numpy as np
from numpy.typing import ArrayLike

from qcompile.runtime.artifact.conventions import BARRIER, SUBSPAN
from qcompile.runtime.artifact.gpu_calls import FEED, SAMPLE
from qcompile.runtime.artifact.manifest import DECODE_ENTRY_POINT, Build
from qcompile.runtime.artifact.step import LOGITS, PAGES, StateSizes, StepDescription
from qcompile.runtime.devices.bindings import Buffer, BufferView, CommandBuffer
from qcompile.runtime.devices.gpu_memory import GpuMemory, mapped_bytes
from qcompile.runtime.devices.gpus import Gpu
from qcompile.runtime.devices.program import ELEMENTS, Program
from qcompile.runtime.engine.batch import Batch
from qcompile.runtime.engine.loop import Tokens
from qcompile.runtime.engine.queueing import Wait
from qcompile.runtime.runners.gpu_arguments import (
    WORD_BYTES,
    BlockLayout,
    BlockPart,
    StepShape,
    Words,
    settings_and_masks,
)
from qcompile.runtime.runners.gpu_state import GpuState
from qcompile.runtime.runners.inputs import InputOrder
from qcompile.runtime.sampling.sampler import Choice, Logits

MOST_ROWS = 2048
_MOST_RECORDINGS = 256
_LEAST_TABLE_WIDTH = 16
_LEAST_STAGING_BYTES = 1 << 20


class _Staging:
    """The memory through which a step's arguments and results pass. Two take turns, as two steps may be queued."""

    def __init__(self, memory: GpuMemory, upload_bytes: int, download_bytes: int) -> None:
        self.upload = memory.allocate_pinned(upload_bytes)
        self.arguments = memory.allocate(upload_bytes)
        self.download = memory.allocate_pinned(download_bytes)
        self.busy_until: int | None = 0
        """The timeline's value when the last step that uses this memory ends. None after an interruption."""


class _RecordingKey(NamedTuple):
    turn: int
    """Which staging memory the recording uses."""
    shape: StepShape


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _view(buffer: Buffer, shape: Sequence[int], dtype: str = "int32") -> BufferView:
    return rt.HalBufferView(buffer, shape, ELEMENTS[dtype])


class GpuStep:
    """A `QueueingStep`, for a build with the calling convention `RECORDS`."""

    def __init__(
        self, *, gpu: Gpu, folder: Path, build: Build, step: StepDescription, sizes: StateSizes, context: int
    ) -> None:
        device = gpu.open(with_graphs=os.environ.get("QCOMPILE_CUDA_GRAPHS") != "0")
        self._gpu = gpu
        self._memory = GpuMemory(device)
        weakref.finalize(self, self._memory.finish)
        self._program = Program(device, (folder / build.vmfb).read_bytes(), folder / build.weights)
        self._build = build
        self._reads_whole_table = build.has_reference_op("paged_attention")
        self._context = [context]

        self._inputs = step.inputs
        self._input_order = InputOrder(step)
        self._tokens_input = [spec.name for spec in step.inputs].index("tokens")
        self._layout_of = lru_cache(maxsize=_MOST_RECORDINGS)(partial(BlockLayout, step.inputs))
        self._logits_result = step.output(LOGITS).result
        self._vocabulary = step.vocabulary
        self._state = GpuState(self._memory, step.state, sizes)

        self._chosen = self._memory.allocate(MOST_ROWS * WORD_BYTES)
        """The tokens that the last step picked."""
        self._memory.write([(self._chosen, np.zeros(MOST_ROWS, np.int32))])
        self._stagings = [_Staging(self._memory, _LEAST_STAGING_BYTES, _LEAST_STAGING_BYTES) for _ in range(2)]
        self._turn = 0
        self._recordings: OrderedDict[_RecordingKey, CommandBuffer | None] = OrderedDict()
        """The least recently used first. None stands for a step that has come only once."""

    def __call__(self, *fields: ArrayLike) -> Logits:
        """Run a step on the fields of a `Batch`, and wait for the logits of its `logit_rows`."""
        arrays: list[Any] = [np.asarray(each, np.int32) for each in fields]
        tokens, positions, sequences, page_table, logit_rows, *others = arrays
        batch = Batch(tokens.tolist(), positions.tolist(), sequences.tolist(), page_table, logit_rows.tolist(), *others)
        wait = self.submit(batch, [], fetched_rows=len(logit_rows))
        _, logits = wait()
        return logits

    def copy_page(self, source: int, target: int, unit: str = PAGES) -> None:
        """Copy one page onto another, in every state that has such pages."""
        self._gpu.bind_thread()
        self._state.copy_page(source, target, unit)

    def submit(self, batch: Batch, choices: Sequence[Choice], fetched_rows: int) -> Wait:
        """Queue a step, and return the function that waits for its results. `QueueingStep` has the details."""
        self._gpu.bind_thread()
        settings, masks = settings_and_masks(choices, self._vocabulary)
        page_table = self._padded(batch.page_table)
        sequences, table_width = page_table.shape
        shape = StepShape(
            rows=len(batch.tokens),
            sequences=sequences,
            table_width=table_width,
            logit_rows=len(batch.logit_rows),
            chosen_rows=len(choices),
            fetched_rows=fetched_rows,
            mask_words=len(masks),
        )
        layout = self._layout_of(shape)
        window_table = page_table if batch.window_table is batch.page_table else self._padded(batch.window_table)
        padded = batch._replace(page_table=page_table, window_table=window_table)
        inputs = self._input_order.arrange(padded, self._context)

        self._turn = 1 - self._turn
        staging = self._free_staging(layout.bytes, self._download_bytes(shape))
        layout.pack(inputs, settings, masks, mapped_bytes(staging.upload, layout.bytes))
        commands = self._commands(_RecordingKey(self._turn, shape))
        staging.busy_until = None
        staging.busy_until = self._memory.submit(commands)
        return partial(self._results, staging, shape)

    def _padded(self, page_table: Words) -> Words:
        """Widen the table to a power of two, which makes more steps alike, unless attention would read the padding."""
        if self._reads_whole_table:
            return page_table
        sequences, width = page_table.shape
        padded = np.zeros((sequences, _power_of_two(max(width, _LEAST_TABLE_WIDTH))), np.int32)
        padded[:, :width] = page_table
        return padded

    def _download_bytes(self, shape: StepShape) -> int:
        return (shape.chosen_rows + shape.fetched_rows * self._vocabulary) * WORD_BYTES

    def _free_staging(self, upload_bytes: int, download_bytes: int) -> _Staging:
        """Return this turn's staging memory, with at least these sizes, once its last step has ended."""
        staging = self._stagings[self._turn]
        self._memory.wait(staging.busy_until)
        upload_capacity = staging.upload.byte_length()
        download_capacity = staging.download.byte_length()
        if upload_bytes > upload_capacity or download_bytes > download_capacity:
            self._recordings.clear()  # They have the old memory's addresses.
            staging = _Staging(
                self._memory,
                upload_bytes=_power_of_two(max(upload_bytes, upload_capacity)),
                download_bytes=_power_of_two(max(download_bytes, download_capacity)),
            )
            self._stagings[self._turn] = staging
        return staging

    def _results(self, staging: _Staging, shape: StepShape) -> tuple[Tokens, Logits]:
        self._memory.wait(staging.busy_until)
        size = max(WORD_BYTES, self._download_bytes(shape))
        words = mapped_bytes(staging.download, size).view(np.int32).copy()
        tokens = words[: shape.chosen_rows]
        logits = words[shape.chosen_rows :][: shape.fetched_rows * self._vocabulary].view(np.float32)
        return tokens, logits.reshape(shape.fetched_rows, self._vocabulary)

    def _commands(self, key: _RecordingKey) -> CommandBuffer:
        """Return a step's command buffer.

        It is kept for replay only when the step comes a second time: on CUDA that makes a graph, which takes a while.
        """
        if key in self._recordings:
            self._recordings.move_to_end(key)
            if self._recordings[key] is None:
                self._recordings[key] = self._record(key, self._program.reusable_commands())
            return self._recordings[key]
        if key.shape.rows == key.shape.logit_rows:  # A step with a prompt in it seldom comes again.
            self._recordings[key] = None
        if len(self._recordings) > _MOST_RECORDINGS:
            self._recordings.popitem(last=False)
        return self._record(key, self._memory.commands())

    def _record(self, key: _RecordingKey, commands: CommandBuffer) -> CommandBuffer:
        """Record a whole step into `commands`, and return them.

        Each of the program's functions ends with a barrier. Two in a row would break a CUDA graph's order.
        """
        staging = self._stagings[key.turn]
        shape = key.shape
        layout = self._layout_of(shape)
        commands.copy(staging.upload, staging.arguments, 0, 0, layout.bytes)
        self._program.invoke(BARRIER, [commands])

        chosen = _view(self._chosen, [MOST_ROWS])
        inputs = [self._part_view(staging, part) for part in layout.inputs]
        (inputs[self._tokens_input],) = self._program(FEED, [inputs[self._tokens_input], chosen, commands], 0)
        logits = self._record_model(inputs, shape.rows, commands)

        token_bytes = shape.chosen_rows * WORD_BYTES
        if shape.chosen_rows:
            rows = rt.HalBufferView(logits, [shape.chosen_rows, self._vocabulary], ELEMENTS["float32"])
            settings = self._part_view(staging, layout.settings)
            masks = self._part_view(staging, layout.masks)
            self._program(SAMPLE, [rows, settings, masks, chosen, commands])
            commands.copy(self._chosen, staging.download, 0, 0, token_bytes)
        if shape.fetched_rows:
            row_bytes = self._vocabulary * WORD_BYTES
            first_fetched = shape.chosen_rows * row_bytes
            commands.copy(logits, staging.download, first_fetched, token_bytes, shape.fetched_rows * row_bytes)
        commands.end()
        return commands

    def _record_model(self, inputs: list[BufferView], rows: int, commands: CommandBuffer) -> Buffer:
        """Record the entry point for that many rows, and return the buffer of its logits.

        The one for a single row declares that every size is 1. Its kernels index the whole buffers behind its views.
        """
        entry_point = self._build.entry_point_for(rows)
        is_static = entry_point == DECODE_ENTRY_POINT
        if is_static:
            described = zip(inputs, self._inputs, strict=True)
            inputs = [_view(view.get_buffer(), spec.static_shape, spec.dtype) for view, spec in described]
        arguments = [*inputs, *self._state.views(is_static=is_static), commands]
        (logits,) = self._program(entry_point, arguments, self._logits_result)
        return logits.get_buffer()

    def _part_view(self, staging: _Staging, part: BlockPart) -> BufferView:
        """Return a view of one of the arguments that have been uploaded into `staging`."""
        results = self._program.invoke(SUBSPAN, [staging.arguments, part.start, part.bytes])
        return _view(results.get_as_object(0, rt.HalBuffer), part.shape, part.dtype)
