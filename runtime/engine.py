"""One loop for every sequence: schedule rows, run the model, hand each sequence its logits.

A step may also feed guesses of a sequence's next tokens. The sequence still picks each token itself, from the logits
that it would have had anyway, and the rows after a wrong guess are dropped. So guessing changes no answer.
"""

import threading
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qcompile.errors import GenerationError, QcompileError
from qcompile.runtime.page_pool import PagePool
from qcompile.runtime.paging import PAGE_SIZE, pages_for
from qcompile.runtime.sampling import Logits, check_chosen
from qcompile.runtime.scheduler import Job, Scheduler

MOST_GUESSES = 7
"""Up to 8 rows, the kernels wait on memory and not on arithmetic."""

Tokens = NDArray[np.int32]
Plan = list[tuple[Job, int]]
AnyJob = TypeVar("AnyJob", bound=Job)


@dataclass(frozen=True)
class StepLimits:
    """What suits a device. The defaults are a CPU's."""

    rows: int = 256
    rows_worth_a_step: int = 3
    """Reading the weights takes at least as long as computing this many rows."""


class Step(Protocol):
    def __call__(self, *inputs: ArrayLike) -> Logits: ...

    def copy_page(self, source: int, target: int) -> None: ...


def room_for_guesses(job: Job) -> int:
    return min(MOST_GUESSES, job.longest - len(job.tokens))


class Engine:
    def __init__(
        self, model: Step, pages: int, choose: Callable[..., Tokens] | None = None, limits: StepLimits | None = None
    ) -> None:
        """`choose` runs the same step as `model`, and gives each row's most likely token, or -1."""
        self._model, self._choose = model, choose
        self.pool = PagePool(pages)
        self.scheduler = Scheduler(self.pool, model.copy_page)
        self._limits = limits or StepLimits()
        self.rows_per_step = self._limits.rows
        self.draft: Callable[[list[Job], float], None] | None = None
        """Gives jobs guesses that have at least the given chance."""
        self._lock = threading.Lock()

    def add(self, job: Job) -> None:
        self.scheduler.waiting.append(job)

    def run(self, jobs: Sequence[AnyJob]) -> Generator[AnyJob | None]:
        """Yields the jobs in order as they end, and None after each step. Closing this cancels the rest."""
        self.scheduler.waiting.extend(jobs)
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
            if plan := self.scheduler.plan(self.rows_per_step):
                self._guess(plan)
                self._deliver(plan, self._run(plan))
            self.scheduler.retire()

    def _guess(self, plan: Plan) -> None:
        """A guess is worth its row if its chance is more than a row's cost, in tokens. A busy step has few such."""
        rows = sum(count for _, count in plan)
        least_chance = rows / (rows + self._limits.rows_worth_a_step)
        guessing = []
        for job, _ in plan:
            job.guesses = []
            if job.lookup and job.cached + 1 == len(job.tokens):
                job.guesses = job.lookup.guess(job.tokens, room_for_guesses(job), least_chance)
                guessing.append(job)
        if self.draft:
            self.draft(guessing, least_chance)
        for job in guessing:
            del job.guesses[self.rows_per_step - rows :]
            if job.guesses:
                self.scheduler.make_room_for_guesses(job)
                rows += len(job.guesses)

    def _run(self, plan: Plan) -> Logits | Tokens:
        tokens: list[int] = []
        positions: list[int] = []
        sequences: list[int] = []
        logit_rows: list[int] = []
        longest = max(job.cached + count + len(job.guesses) for job, count in plan)
        table = np.zeros((len(plan), pages_for(longest)), np.int32)
        for sequence, (job, count) in enumerate(plan):
            own = job.tokens[job.cached : job.cached + count] + job.guesses
            tokens += own
            positions += range(job.cached, job.cached + len(own))
            sequences += [sequence] * len(own)
            logit_rows += range(len(tokens) - _wanted_rows(job, count), len(tokens))
            table[sequence, : len(job.pages)] = job.pages[: table.shape[1]]
        is_greedy = all(job.is_greedy or not _wanted_rows(job, count) for job, count in plan)
        run = self._choose if self._choose and is_greedy else self._model
        return run(tokens, positions, sequences, table, logit_rows or [0])

    def _deliver(self, plan: Plan, results: NDArray[Any]) -> None:
        for job, count in plan:
            wanted, full_pages = _wanted_rows(job, count), job.cached // PAGE_SIZE
            job.cached += count
            try:
                if job.wants_every_row:
                    job.receive(results[:wanted])
                elif wanted:
                    _continue(job, results)
            except QcompileError as error:
                job.error, job.done = error, True
            except BaseException:  # Interrupted halfway, the job could neither go on nor end.
                job.error, job.done = GenerationError("this generation was interrupted"), True
                raise
            if job.cached // PAGE_SIZE > full_pages:
                self.scheduler.share_full_pages(job)
            results = results[wanted:]


def _continue(job: Job, results: NDArray[Any]) -> None:
    job.guessed += len(job.guesses)
    for row, guess in enumerate([*job.guesses, None]):
        if results.ndim == 1:
            job.receive_token(check_chosen(results.item(row)))
        else:
            job.receive(results[row : row + 1])
        if job.done or job.tokens[-1] != guess:
            return
        job.cached += 1
        job.accepted += 1


def _wanted_rows(job: Job, count: int) -> int:
    return count if job.wants_every_row else (job.cached + count == len(job.tokens)) + len(job.guesses)
