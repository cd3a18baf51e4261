"""One loop for every sequence: schedule rows, run the model, hand each sequence its logits."""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from qcompile.errors import GenerationError
from qcompile.runtime.paging import PagePool, pages_for
from qcompile.runtime.sampling import Logits, check_chosen

ROWS_PER_STEP = 256
Tokens = NDArray[np.int32]


class Job:
    """A sequence of tokens that the engine feeds to the model. `receive` may append more."""

    wants_every_row = False
    is_greedy = False
    """Whether it would only pick the largest logit. A GPU then does that, and calls `receive_token`."""

    def __init__(self, tokens: list[int], longest: int) -> None:
        self.tokens = tokens
        self.longest = longest
        """The most tokens that it will ever have in the cache."""
        self.cached = 0
        self.horizon = sys.maxsize
        """It waits, and keeps its pages, once this many tokens are cached."""
        self.pages: list[int] = []
        self.created_at = self.admitted_at = time.perf_counter()
        self.done = False
        self.error: GenerationError | None = None

    def receive(self, logits: Logits) -> None:
        """Called with the last token's logits once all are cached, or with each chunk's if it wants every row.

        It may overwrite them.
        """
        raise NotImplementedError

    def receive_token(self, token: int) -> None:
        raise NotImplementedError


AnyJob = TypeVar("AnyJob", bound=Job)


class Engine:
    """A job starts when pages are free for all that it may need, in order of arrival, and leaves when done."""

    def __init__(self, model: Callable[..., Logits], pages: int, choose: Callable[..., Tokens] | None = None) -> None:
        """`choose` runs the same step as `model`, and gives each row's most likely token, or -1."""
        self._model, self._choose = model, choose
        self.pool = PagePool(pages)
        self.rows_per_step = ROWS_PER_STEP
        self._waiting: deque[Job] = deque()
        self._running: list[Job] = []
        self._lock = threading.Lock()

    def add(self, job: Job) -> None:
        self._waiting.append(job)

    def run(self, jobs: Sequence[AnyJob]) -> Generator[AnyJob | None]:
        """Yields the jobs in order as they end, and None after each step. Closing this cancels the rest."""
        self._waiting.extend(jobs)
        try:
            for job in jobs:
                while not job.done:
                    self.step()
                    yield None
                with self._lock:  # Another thread may still be in the step that ended it.
                    if job.error:
                        raise job.error
                yield job
        finally:
            for job in jobs:  # No lock: the garbage collector may close a stream in mid-step.
                job.done = True

    def finish(self, jobs: Sequence[AnyJob]) -> Generator[AnyJob]:
        return (job for job in self.run(jobs) if job)

    def step(self) -> None:
        with self._lock:
            self._admit()
            plan = self._schedule()
            if plan:
                self._deliver(plan, self._run(plan))
            self._retire()

    def _retire(self) -> None:
        for job in [job for job in self._running if job.done]:
            self._running.remove(job)
            self.pool.release(job.pages)

    def _admit(self) -> None:
        self._retire()
        while self._waiting and len(self._running) < self.rows_per_step:
            job = self._waiting[0]
            if not job.done:
                if pages_for(job.longest) > self.pool.available:
                    break
                job.pages, job.admitted_at = self.pool.take(pages_for(job.longest)), time.perf_counter()
                self._running.append(job)
            self._waiting.popleft()

    def _schedule(self) -> list[tuple[Job, int]]:
        """How many rows each job gets. Older jobs come first, so those that are decoding never wait."""
        plan, room = [], self.rows_per_step
        for job in self._running:
            if count := min(room, min(len(job.tokens), job.horizon) - job.cached):
                plan.append((job, count))
                room -= count
        return plan

    def _run(self, plan: list[tuple[Job, int]]) -> Logits | Tokens:
        tokens: list[int] = []
        positions: list[int] = []
        sequences: list[int] = []
        logit_rows: list[int] = []
        table = np.zeros((len(plan), max(pages_for(job.cached + count) for job, count in plan)), np.int32)
        for sequence, (job, count) in enumerate(plan):
            tokens += job.tokens[job.cached : job.cached + count]
            positions += range(job.cached, job.cached + count)
            sequences += [sequence] * count
            logit_rows += range(len(tokens) - _wanted_rows(job, count), len(tokens))
            table[sequence, : len(job.pages)] = job.pages[: table.shape[1]]
        is_greedy = all(job.is_greedy or not _wanted_rows(job, count) for job, count in plan)
        run = self._choose if self._choose and is_greedy else self._model
        return run(tokens, positions, sequences, table, logit_rows or [0])

    def _deliver(self, plan: list[tuple[Job, int]], results: NDArray[Any]) -> None:
        for job, count in plan:
            wanted = _wanted_rows(job, count)
            job.cached += count
            try:
                if wanted and results.ndim == 1:
                    job.receive_token(check_chosen(results.item(0)))
                elif wanted:
                    job.receive(results[:wanted])
            except GenerationError as error:
                job.error, job.done = error, True
            except BaseException:  # Interrupted halfway, the job could neither go on nor end.
                job.error, job.done = GenerationError("this generation was interrupted"), True
                raise
            results = results[wanted:]


def _wanted_rows(job: Job, count: int) -> int:
    return count if job.wants_every_row else int(job.cached + count == len(job.tokens))
