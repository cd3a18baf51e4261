"""Lays out all the arguments of a GPU's step in one block of memory, so that one copy uploads them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from qcompile.runtime.artifact.gpu_calls import NO_MASK, ROW_SETTINGS, SETTING_WORDS
from qcompile.runtime.engine.batch import Batch
from qcompile.runtime.sampling.sampler import Choice

_ALIGNMENT = 256
_WORD = 4

Item = TypeVar("Item")
Words = NDArray[np.int32]


class Arguments(NamedTuple, Generic[Item]):
    tokens: Item
    positions: Item
    sequences: Item
    page_table: Item
    logit_rows: Item
    context: Item
    settings: Item
    masks: Item


@dataclass(frozen=True)
class Field:
    """Where an array of 32-bit words lies in the block, in bytes."""

    start: int
    bytes: int
    shape: tuple[int, ...]


class StepShape(NamedTuple):
    """All that a recorded step depends on."""

    rows: int
    sequences: int
    table_width: int
    logit_rows: int
    chosen_rows: int
    fetched_rows: int
    mask_words: int

    @property
    def fields(self) -> Arguments[Field]:
        return _layout(self)

    @property
    def upload_bytes(self) -> int:
        last = self.fields[-1]
        return last.start + last.bytes

    def pack(self, batch: Batch, context: int, settings: Words, masks: Words, block: NDArray[np.uint8]) -> None:
        table = np.zeros((self.sequences, self.table_width), np.int32)
        table[:, : batch.page_table.shape[1]] = batch.page_table
        contents = Arguments[Sequence[int] | Words](
            tokens=batch.tokens,
            positions=batch.positions,
            sequences=batch.sequences,
            page_table=table.ravel(),
            logit_rows=batch.logit_rows,
            context=[context],
            settings=settings.ravel(),
            masks=masks,
        )
        words = block.view(np.int32)
        for field, content in zip(self.fields, contents, strict=True):
            first = field.start // _WORD
            words[first : first + len(content)] = content


@lru_cache(maxsize=256)
def _layout(step: StepShape) -> Arguments[Field]:
    shapes = Arguments[tuple[int, ...]](
        tokens=(step.rows,),
        positions=(step.rows,),
        sequences=(step.rows,),
        page_table=(step.sequences, step.table_width),
        logit_rows=(step.logit_rows,),
        context=(1,),
        settings=(max(1, step.chosen_rows), SETTING_WORDS),
        masks=(step.mask_words,),
    )
    fields = []
    start = 0
    for shape in shapes:
        fields.append(Field(start, math.prod(shape) * _WORD, shape))
        start += math.ceil(fields[-1].bytes / _ALIGNMENT) * _ALIGNMENT
    return Arguments(*fields)


def settings_and_masks(choices: Sequence[Choice], vocabulary: int) -> tuple[Words, Words]:
    """The arguments of the function `sample`. The masks start with an unused word, so that they are never empty."""
    words = math.ceil(vocabulary / 32)
    masks = [bytes(_WORD)]
    rows = []
    for choice in choices:
        if choice.mask is None:
            rows.append((*choice[:-1], NO_MASK))
        else:
            rows.append((*choice[:-1], 1 + (len(masks) - 1) * words))
            masks.append(choice.mask[: words * _WORD].ljust(words * _WORD, b"\0"))
    settings = np.array(rows, ROW_SETTINGS).view(np.int32).reshape(-1, SETTING_WORDS)
    return settings, np.frombuffer(b"".join(masks), np.int32)
