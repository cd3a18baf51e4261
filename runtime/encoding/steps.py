"""Groups tokenized texts into steps, and makes each step's arguments."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcompile.runtime.artifact.paging import pages_for

Integers = NDArray[np.int32]


class Text(NamedTuple):
    """A tokenized text, or a pair of texts."""

    tokens: Sequence[int]
    types: Sequence[int]
    """Which text of a pair each token is in."""


def in_steps(texts: Sequence[Text], most_rows: int, is_packed: bool) -> Iterator[list[int]]:
    """Yield the indices of each step's texts, the longest first. A text with more rows than a step goes alone."""
    step: list[int] = []
    rows = 0
    for index in sorted(range(len(texts)), key=lambda index: -len(texts[index].tokens)):
        as_long_as = step[0] if step and not is_packed else index
        if step and rows + len(texts[as_long_as].tokens) > most_rows:
            yield step
            step = []
            rows = 0
            as_long_as = index
        step.append(index)
        rows += len(texts[as_long_as].tokens)
    if step:
        yield step


def lengths_of(texts: Sequence[Text]) -> Integers:
    return np.array([len(text.tokens) for text in texts], np.int32)


def packed_arguments(texts: Sequence[Text]) -> list[Integers]:
    """Return each row's token, type, position, text and that text's last position, and then each text's pages."""
    lengths = lengths_of(texts)
    tokens = np.fromiter(chain.from_iterable(text.tokens for text in texts), np.int32)
    types = np.fromiter(chain.from_iterable(text.types for text in texts), np.int32)
    sequences = np.repeat(np.arange(len(texts), dtype=np.int32), lengths)
    starts = np.cumsum(lengths, dtype=np.int32) - lengths
    positions = np.arange(len(tokens), dtype=np.int32) - starts[sequences]
    page_table = np.arange(len(texts) * pages_for(int(lengths.max())), dtype=np.int32).reshape(len(texts), -1)
    return [tokens, types, positions, sequences, lengths[sequences] - 1, page_table]


def padded_arguments(texts: Sequence[Text]) -> list[Integers]:
    """Return the tokens, their types, and a mask that is 0 for padding, each as `[texts, longest]`."""
    tokens, types, mask = np.zeros((3, len(texts), lengths_of(texts).max()), np.int32)
    for index, text in enumerate(texts):
        length = len(text.tokens)
        tokens[index, :length] = text.tokens
        types[index, :length] = text.types
        mask[index, :length] = 1
    return [tokens, types, mask]
