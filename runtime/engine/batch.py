"""A step's rows: each job's part of them, and the arguments that the compiled model takes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcompile.runtime.artifact.paging import pages_for
from qcompile.runtime.engine.scheduler import Job


class Part:
    """One job's rows in a step: its own `tokens` from position `start`, and then any guesses."""

    def __init__(self, job: Job, start: int, tokens: list[int]) -> None:
        self.job = job
        self.start = start
        self.end = start + len(tokens)
        self.tokens = tokens
        self.guesses: list[int] = []
        self._has_last_token = self.end >= len(job.tokens)

    @property
    def wanted_rows(self) -> int:
        """How many of its last rows give logits."""
        return len(self.tokens) if self.job.wants_every_row else self._has_last_token + len(self.guesses)


class Batch(NamedTuple):
    tokens: list[int]
    positions: list[int]
    sequences: list[int]
    """For each row, its row of the page table."""
    page_table: NDArray[np.int32]
    logit_rows: list[int]
    """Never empty, even if no logits are wanted."""


def batch_of(parts: Sequence[Part]) -> Batch:
    tokens: list[int] = []
    positions: list[int] = []
    sequences: list[int] = []
    logit_rows: list[int] = []
    width = pages_for(max(part.end + len(part.guesses) for part in parts))
    page_table = np.zeros((len(parts), width), np.int32)
    for sequence, part in enumerate(parts):
        own = part.tokens + part.guesses
        tokens += own
        positions += range(part.start, part.start + len(own))
        sequences += [sequence] * len(own)
        logit_rows += range(len(tokens) - part.wanted_rows, len(tokens))
        page_table[sequence, : len(part.job.pages)] = part.job.pages[:width]
    return Batch(tokens, positions, sequences, page_table, logit_rows or [0])
