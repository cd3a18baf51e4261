"""A step's rows: each job's part of them, and the arguments that the compiled model takes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcompile.runtime.artifact.paging import pages_for
from qcompile.runtime.engine.base_job import Job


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


def batch_of(parts: Sequence[Part]) -> Batch:
    """Join the parts into the inputs of one step."""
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
    )
