"""Lays out all the arguments of a GPU's step in one block of memory, so that one copy uploads them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qcompile.runtime.artifact.gpu_calls import NO_MASK, ROW_SETTINGS, SETTING_WORDS
from qcompile.runtime.artifact.step import TensorSpec
from qcompile.runtime.sampling.sampler import Choice

WORD_BYTES = 4
_WORD_BITS = 32
_ALIGNMENT = 256

Words = NDArray[np.int32]


class StepShape(NamedTuple):
    """All that a recorded step depends on. It has a size for each dynamic dimension of the inputs, by its name."""

    rows: int
    sequences: int
    table_width: int
    logit_rows: int
    chosen_rows: int
    """How many of the logit rows, from the first, get their tokens picked on the device."""
    fetched_rows: int
    """How many of the logit rows, after those, have their logits downloaded."""
    mask_words: int


class BlockPart(NamedTuple):
    """The place of an array of 32-bit words in the block, in bytes."""

    start: int
    bytes: int
    shape: tuple[int, ...]
    dtype: str


class BlockLayout:
    """The block of a step of one shape: the model's inputs in their order, and then the settings and the masks."""

    def __init__(self, inputs: Sequence[TensorSpec], shape: StepShape) -> None:
        self.bytes = 0
        sizes = shape._asdict()
        self.inputs = [self._append(spec.sized(sizes), spec.dtype) for spec in inputs]
        self.settings = self._append((max(1, shape.chosen_rows), SETTING_WORDS))
        self.masks = self._append((shape.mask_words,))
        self._first_words = [part.start // WORD_BYTES for part in (*self.inputs, self.settings, self.masks)]

    def _append(self, shape: tuple[int, ...], dtype: str = "int32") -> BlockPart:
        start = math.ceil(self.bytes / _ALIGNMENT) * _ALIGNMENT
        part = BlockPart(start=start, bytes=math.prod(shape) * WORD_BYTES, shape=shape, dtype=dtype)
        self.bytes = start + part.bytes
        return part

    def pack(self, inputs: Sequence[ArrayLike], settings: Words, masks: Words, block: NDArray[np.uint8]) -> None:
        """Write a step's arguments into `block`. The `inputs` are in the entry point's order."""
        words = block.view(np.int32)
        for first, content in zip(self._first_words, map(np.ravel, (*inputs, settings, masks)), strict=True):
            words[first : first + len(content)] = content


def settings_and_masks(choices: Sequence[Choice], vocabulary: int) -> tuple[Words, Words]:
    """Return the arguments of the function `sample`. The masks start with an unused word, so they are never empty."""
    mask_words = math.ceil(vocabulary / _WORD_BITS)
    mask_bytes = mask_words * WORD_BYTES
    masks = [bytes(WORD_BYTES)]
    next_mask_start = 1
    rows = []
    for choice in choices:
        mask_start = NO_MASK
        if choice.mask is not None:
            mask_start = next_mask_start
            next_mask_start += mask_words
            masks.append(choice.mask[:mask_bytes].ljust(mask_bytes, b"\0"))
        rows.append((choice.temperature, choice.top_k, choice.top_p, choice.log_min_p, choice.uniform, mask_start))
    settings = np.array(rows, ROW_SETTINGS).view(np.int32).reshape(-1, SETTING_WORDS)
    return settings, np.frombuffer(b"".join(masks), np.int32)
