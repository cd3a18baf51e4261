"""A step's rows: each job's part of them, and the arguments that the compiled model takes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcompile.runtime.artifact.paging import pages_for
from qcompile.runtime.artifact.step import END_ROW, FIRST_ROW, NO_IMAGE, NO_SLOT, SLOT_COLUMNS, SOURCE_SLOT, TARGET_SLOT
from qcompile.runtime.engine.base_job import Job

_NO_TABLE = np.zeros((0, 0), np.int32)


class Part:
    """One job's rows in a step: its own `tokens` from position `start` to `end`, and then any draft tokens."""

    def __init__(self, job: Job, start: int, tokens: list[int]) -> None:
        self.job = job
        self.start = start
        self.end = start + len(tokens)
        self.tokens = tokens
        self.draft_tokens: list[int] = []
        self._has_last_token = self.end >= len(job.tokens)

    @property
    def wanted_rows(self) -> int:
        """The number of its last rows whose logits the job needs."""
        if self.job.wants_every_row:
            return len(self.tokens)
        return self._has_last_token + len(self.draft_tokens)


class Batch(NamedTuple):
    """The inputs of one step, with the rows of all its sequences laid end to end."""

    tokens: list[int]
    positions: list[int]
    """Each row's position in its sequence."""
    sequences: list[int]
    """Each row's sequence, as an index into `page_table`."""
    page_table: NDArray[np.int32]
    """Each sequence's pages of the KV cache. vLLM calls this the block table."""
    logit_rows: list[int]
    """The rows to compute logits for. It is never empty, even if no logits are wanted."""
    window_table: NDArray[np.int32] = _NO_TABLE
    """The page table of the layers with a sliding window. They do not read its entries from before the window."""
    slots: NDArray[np.int32] = _NO_TABLE
    """For each row, where the recurrent layers read and write. `runtime/artifact/step.py` has the columns."""
    image_rows: NDArray[np.int32] = _NO_TABLE
    """The bits of each row's floats from a picture, or nothing if no row is of one."""
    last_positions: Sequence[int] = ()
    """The last position that each row sees, or nothing if each sees up to its own."""


def batch_of(parts: Sequence[Part]) -> Batch:
    """Join the parts into the inputs of one step. It must then be run, since the jobs' slots count on it."""
    tokens: list[int] = []
    positions: list[int] = []
    sequences: list[int] = []
    logit_rows: list[int] = []
    table_width = pages_for(max(part.end + len(part.draft_tokens) for part in parts))
    page_table = np.zeros((len(parts), table_width), np.int32)
    for sequence, part in enumerate(parts):
        fed = part.tokens + part.draft_tokens
        tokens += fed
        positions += range(part.start, part.start + len(fed))
        sequences += [sequence] * len(fed)
        logit_rows += range(len(tokens) - part.wanted_rows, len(tokens))
        page_table[sequence, : len(part.job.pages)] = part.job.pages[:table_width]
    return Batch(
        tokens=tokens,
        positions=positions,
        sequences=sequences,
        page_table=page_table,
        logit_rows=logit_rows or [0],
        window_table=_window_table(parts, table_width) if parts[0].job.window_pages else page_table,
        slots=_slot_table(parts, len(tokens)) if parts[0].job.slots else _NO_TABLE,
        image_rows=_image_rows(parts, positions, sequences),
        last_positions=_last_positions(parts, positions, sequences),
    )


def _last_positions(parts: Sequence[Part], positions: Sequence[int], sequences: Sequence[int]) -> list[int]:
    if not any(part.job.blocks for part in parts):
        return []
    return [parts[sequence].job.block_at(position)[-1] for position, sequence in zip(positions, sequences, strict=True)]


def no_image_rows(rows: int, width: int) -> NDArray[np.int32]:
    """Return the `image_rows` of a step that has only text."""
    return np.full((rows, width), NO_IMAGE, np.float32).view(np.int32)


def _image_rows(parts: Sequence[Part], positions: Sequence[int], sequences: Sequence[int]) -> NDArray[np.int32]:
    if not any(part.job.image_rows for part in parts):
        return _NO_TABLE
    places = zip(positions, sequences, strict=True)
    by_row = (parts[sequence].job.image_rows.get(position) for position, sequence in places)
    given = {row: values for row, values in enumerate(by_row) if values is not None}
    if not given:
        return _NO_TABLE
    words = np.stack(list(given.values())).view(np.int32)
    table = no_image_rows(len(positions), words.shape[1])
    table[list(given)] = words
    return table


def _window_table(parts: Sequence[Part], width: int) -> NDArray[np.int32]:
    table = np.zeros((len(parts), width), np.int32)
    for pages, part in zip(table, parts, strict=True):
        for index, page in part.job.window_pages.items():
            if index < width:
                pages[index] = page
    return table


def _slot_table(parts: Sequence[Part], rows: int) -> NDArray[np.int32]:
    """Have each part write the slots that its job has reserved. Without one for its end, it overwrites its source."""
    table = np.full((rows, len(SLOT_COLUMNS)), NO_SLOT, np.int32)
    first = 0
    for part in parts:
        slots = part.job.slots
        count = len(part.tokens) + len(part.draft_tokens)
        run = table[first : first + count]
        run[:, FIRST_ROW] = first
        run[:, END_ROW] = first + count
        run[:, SOURCE_SLOT] = slots[part.start] if part.start else NO_SLOT
        if part.end not in slots:
            slots[part.end] = slots.pop(part.start)
        for length, slot in slots.items():
            if part.start < length <= part.start + count:
                run[length - part.start - 1, TARGET_SLOT] = slot
        first += count
    return table
