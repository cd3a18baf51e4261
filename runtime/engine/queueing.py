"""The engine for a device that picks tokens itself: it queues the next step before it reads the last one's tokens.

A job's state changes only when a step is delivered, so a queued step can be dropped at any time, and is then run
again. The device runs its work in order, so a page may be given away while a queued step still writes to it.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from qcompile.errors import QcompileError
from qcompile.runtime.engine.batch import Batch, Part, batch_of
from qcompile.runtime.engine.loop import Engine, Step, StepLimits, Tokens
from qcompile.runtime.sampling.sampler import Choice, Logits

_COST_OF_WAITING = 0.25
"""An estimate of the share of a step for which the device idles, if the next is queued only once it has ended."""

Wait = Callable[[], tuple[Tokens, Logits]]
"""Waits for a queued step, and gives its chosen tokens and its fetched logits."""


class QueueingStep(Step, Protocol):
    def submit(self, batch: Batch, choices: Sequence[Choice], fetched_rows: int) -> Wait:
        """Queue a step. Its first logit rows give tokens by the `choices`, and the next `fetched_rows` give logits.

        A token of `chosen_token(n)` is the nth that the step before chose. Only the last two steps can be waited for.
        """
        ...


def chosen_token(index: int) -> int:
    """Stands for a token that is still on the device."""
    return -1 - index


class _Queued(NamedTuple):
    choosing: list[Part]
    fetching: list[Part]
    wait: Wait


def _can_run_ahead_of(part: Part) -> bool:
    """Whether the job's next row is known now, but for its token."""
    job = part.job
    return part.wanted_rows == 1 and not (job.needs_logits or job.is_constrained) and part.end < job.horizon


class QueueingEngine(Engine):
    def __init__(self, model: QueueingStep, pages: int, limits: StepLimits) -> None:
        super().__init__(model, pages, limits=limits)
        self._device = model
        self._queue: deque[_Queued] = deque()
        self._is_full = False
        """The last plan found no room for the jobs that wait."""

    def _recover(self) -> None:
        self._queue.clear()
        super()._recover()

    def _advance(self) -> None:
        try:
            if not self._queue:
                self._submit(self._plan_afresh())
            if self._queue:
                self._submit(self._plan_ahead(self._queue[0]))
                step = self._queue.popleft()
                tokens, logits = step.wait()
                self._deliver(step.choosing, tokens)
                self._deliver(step.fetching, logits)
        except BaseException:
            self._queue.clear()
            raise

    def _plan_afresh(self) -> list[Part]:
        parts = self._plan()
        self._is_full = all(len(part.tokens) == 1 for part in parts)
        return parts

    def _plan_ahead(self, step: _Queued) -> list[Part]:
        """The step after this one, if that only gives each of the same jobs its next token. Otherwise nothing."""
        planned = {part.job for part in step.choosing}
        if step.fetching or any(not job.done and job not in planned for job in self.scheduler.running):
            return []
        parts = []
        row = 0
        for part in step.choosing:
            job = part.job
            if not job.done and (not _can_run_ahead_of(part) or (self.draft and job.lookup)):
                return []
            if not job.done and part.end < job.longest:
                parts.append(Part(job, part.end, [chosen_token(row)]))
            row += part.wanted_rows
        if not parts or self._may_admit(has_freed_pages=len(parts) < len(planned)):
            return []
        if any(self.scheduler.make_room(part.job, part.end) < part.end for part in parts):
            return []  # Some job must be preempted.
        self._guess(parts)
        return parts

    def _may_admit(self, has_freed_pages: bool) -> bool:
        waiting = self.scheduler.waiting
        return bool(waiting) and (has_freed_pages or not self._is_full or waiting.has_changed)

    def _propose(self, guessing: list[Part], least_chance: float, whole_step: list[Part]) -> None:
        """Nothing can be queued behind a step that has guesses, so they must also be worth that wait."""
        super()._propose(guessing, least_chance, whole_step)
        if self.draft or not all(map(_can_run_ahead_of, whole_step)):
            worth_waiting = 0.0
        else:
            worth_waiting = _COST_OF_WAITING * len(whole_step)
        expected_tokens = 0.0
        for part in guessing:
            job = part.job
            unread = part.end - len(job.tokens)  # A guess at the token that is still on the device needs no row.
            del job.guesses[:unread]
            expected_tokens += sum(job.lookup.guess_chances[unread:]) if job.lookup else 0
        if expected_tokens < worth_waiting:
            for part in guessing:
                part.job.guesses = []

    def _submit(self, parts: list[Part]) -> None:
        choosing: list[Part] = []
        choices: list[Choice] = []
        for part in parts:
            job = part.job
            if job.needs_logits:
                continue
            try:
                own = job.choices(part.end, part.guesses) if part.wanted_rows else []
            except QcompileError as error:
                job.error, job.done = error, True
                continue
            del part.guesses[max(0, len(own) - 1) :]
            choosing.append(part)
            choices += own
        fetching = [part for part in parts if part.job.needs_logits]
        if choosing or fetching:
            fetched_rows = sum(part.wanted_rows for part in fetching)
            wait = self._device.submit(batch_of(choosing + fetching), choices, fetched_rows)
            self._queue.append(_Queued(choosing, fetching, wait))
