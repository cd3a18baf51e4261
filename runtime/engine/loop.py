"""One loop for every sequence: schedule rows, run the model, hand each sequence its logits.

A step may also feed guesses of a sequence's next tokens. The sequence still picks each token itself, from the logits
that it would have had anyway, and the rows after a wrong guess are dropped. So guessing changes no answer.
"""

import threading
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qcompile.errors import GenerationError, QcompileError
from qcompile.runtime.artifact.paging import PAGE_SIZE
from qcompile.runtime.devices.forks import ForkGuard
from qcompile.runtime.engine.batch import Part, batch_of
from qcompile.runtime.engine.fairness import Fairness
from qcompile.runtime.engine.page_pool import PagePool
from qcompile.runtime.engine.scheduler import Job, Scheduler
from qcompile.runtime.sampling.sampler import Logits, check_chosen

MOST_GUESSES = 7
"""Up to 8 rows, the kernels wait on memory and not on arithmetic."""

Tokens = NDArray[np.int32]
AnyJob = TypeVar("AnyJob", bound=Job)


@dataclass(frozen=True)
class StepLimits:
    """What suits a device. The defaults are a CPU's."""

    rows: int = 256
    rows_worth_a_step: int = 3
    """Reading the weights takes at least as long as computing this many rows."""
    fairness: Fairness = field(default_factory=Fairness)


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
        self._limits = limits or StepLimits()
        self.scheduler = Scheduler(self.pool, model.copy_page, self._limits.fairness)
        self.rows_per_step = self._limits.rows
        self.draft: Callable[[list[Job], float], None] | None = None
        """Gives jobs guesses that have at least the given chance."""
        self._lock = threading.Lock()
        self._fork_guard = ForkGuard(self)

    def add(self, job: Job) -> None:
        self.scheduler.waiting.append(job)

    def run(self, jobs: Sequence[AnyJob], *, raises: bool = True) -> Generator[AnyJob | None]:
        """Run jobs as one request. Yields them in order as they end, and None after each step.

        Closing this cancels the rest. So does a job's `error`, unless `raises` is false.
        """
        self._fork_guard.check()
        request = object()
        for job in jobs:
            job.request = request
        try:
            self.scheduler.waiting.extend(jobs)
            for job in jobs:
                while not job.done:
                    self.step()
                    yield None
                with self._lock:  # Another thread may still be in the step that ended it.
                    if job.error and raises:
                        raise job.error
                yield job
        finally:
            for job in jobs:  # No lock: the garbage collector may close a stream in mid-step.
                job.done = True

    def finish(self, jobs: Sequence[AnyJob], *, raises: bool = True) -> Generator[AnyJob]:
        return (job for job in self.run(jobs, raises=raises) if job)

    def step(self) -> None:
        self._fork_guard.check()
        with self._lock:
            if not self.scheduler.is_consistent:
                self._recover()
            self._advance()
            self.scheduler.retire()

    def _recover(self) -> None:
        self.scheduler.recover()

    def _advance(self) -> None:
        if parts := self._plan():
            is_greedy = all(part.job.is_greedy or not part.wanted_rows for part in parts)
            run = self._choose if self._choose and is_greedy else self._model
            self._deliver(parts, run(*batch_of(parts)))

    def _plan(self) -> list[Part]:
        plan = self.scheduler.plan(self.rows_per_step)
        parts = [Part(job, job.cached, job.tokens[job.cached : job.cached + count]) for job, count in plan]
        if parts:
            self._guess(parts)
        return parts

    def _guess(self, parts: list[Part]) -> None:
        """A guess is worth its row if its chance is more than a row's cost, in tokens. A busy step has few such."""
        rows = sum(len(part.tokens) for part in parts)
        least_chance = rows / (rows + self._limits.rows_worth_a_step)
        decoding = [part for part in parts if part.job.lookup and part.start + 1 >= len(part.job.tokens)]
        guessing = [part for part in decoding if part.job.request not in self.scheduler.held_back]
        self._propose(guessing, least_chance, parts)
        for part in guessing:
            if guesses := part.job.guesses[: self.rows_per_step - rows]:
                room = self.scheduler.make_room(part.job, part.end + len(guesses))
                part.guesses = guesses[: room - part.end]
                rows += len(part.guesses)

    def _propose(self, guessing: list[Part], least_chance: float, whole_step: list[Part]) -> None:
        """Set the `guesses` of these parts' jobs."""
        jobs = [part.job for part in guessing]
        for job in jobs:
            job.guesses = job.lookup.guess(job.tokens, room_for_guesses(job), least_chance) if job.lookup else []
        if self.draft:
            self.draft(jobs, least_chance)

    def _deliver(self, parts: list[Part], results: NDArray[Any]) -> None:
        """`results` has the logits, or the chosen token, of each wanted row."""
        for part in parts:
            job, wanted = part.job, part.wanted_rows
            own, results = results[:wanted], results[wanted:]
            if job.done:  # It ended while this step was queued or running.
                continue
            try:
                job.cached = part.end
                if job.wants_every_row:
                    job.receive(own)
                elif wanted:
                    _continue(job, part.guesses, own)
            except QcompileError as error:
                job.error, job.done = error, True
            except BaseException:  # Interrupted halfway, the job could neither go on nor end.
                job.error, job.done = GenerationError("this generation was interrupted"), True
                raise
            if job.cached // PAGE_SIZE > part.start // PAGE_SIZE:
                self.scheduler.share_full_pages(job)


def _continue(job: Job, guesses: list[int], results: NDArray[Any]) -> None:
    job.guessed += len(guesses)
    for row, guess in enumerate([*guesses, None]):
        if results.ndim == 1:
            job.receive_token(check_chosen(results.item(row)))
        else:
            job.receive(results[row : row + 1])
        if job.done or job.tokens[-1] != guess:
            return
        job.cached += 1
        job.accepted += 1
