"""The engine for a device that samples by itself: it queues the next step before it reads the last one's tokens.

vLLM calls this asynchronous scheduling. A job's state changes only when a step is delivered, so a queued step can be
dropped at any time, and is then run again. The device runs its work in order, so a page may be given away while a
queued step still writes to it.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from qcompile.errors import QcompileError
from qcompile.runtime.engine.batch import Batch, Part, batch_of
from qcompile.runtime.engine.loop import Engine, Step, StepLimits, Tokens
from qcompile.runtime.engine.rolling_state import RollingState
from qcompile.runtime.sampling.sampler import Choice, Logits

_COST_OF_WAITING = 0.25
"""An estimate of the share of a step for which the device idles, if the next is queued only once it has ended."""

Wait = Callable[[], tuple[Tokens, Logits]]
"""A function that waits for a queued step, and returns its sampled tokens and its fetched logits."""


class QueueingStep(Step, Protocol):
    """A model whose steps can be queued without waiting for them."""

    def submit(self, batch: Batch, choices: Sequence[Choice], fetched_rows: int) -> Wait:
        """Queue a step. Its first logit rows give tokens by the `choices`, and the next `fetched_rows` give logits.

        A token of `chosen_token(n)` is the nth that the step before chose. Only the last two steps can be waited for.
        """
        ...


def chosen_token(index: int) -> int:
    """Return the placeholder for a token that the step before sampled, and that is still on the device."""
    return -1 - index


class _QueuedStep(NamedTuple):
    choosing: list[Part]
    """The parts whose tokens the device samples."""
    fetching: list[Part]
    """The parts whose logits come to the host."""
    wait: Wait


def _can_run_ahead_of(part: Part) -> bool:
    """Whether the job's next row is known already, but for its token."""
    job = part.job
    needs_host = job.needs_logits or job.is_constrained
    return part.wanted_rows == 1 and not needs_host and part.end < job.horizon


class QueueingEngine(Engine):
    """An engine that keeps one decode step queued behind the running one, so that the device does not idle."""

    def __init__(
        self, model: QueueingStep, pages: int, limits: StepLimits, rolling: RollingState | None = None
    ) -> None:
        super().__init__(model, pages, limits=limits, rolling=rolling)
        self._device = model
        self._queue: deque[_QueuedStep] = deque()
        self._is_full = False
        """Whether the last plan found no room for the jobs that wait."""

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
        """Plan a step with the scheduler, which needs every earlier step delivered."""
        parts = self._plan()
        self._is_full = all(len(part.tokens) == 1 for part in parts)
        return parts

    def _plan_ahead(self, step: _QueuedStep) -> list[Part]:
        """Plan the step after `step`, if it only gives each of the same jobs its next token. Otherwise return []."""
        if step.fetching:
            return []
        planned = {part.job for part in step.choosing}
        if any(not job.done and job not in planned for job in self.scheduler.running):
            return []
        parts = []
        row = 0
        for part in step.choosing:
            job = part.job
            if not job.done:
                uses_draft_model = self.draft and job.lookup
                if uses_draft_model or not _can_run_ahead_of(part):
                    return []
                if part.end < job.max_cached:
                    parts.append(Part(job, start=part.end, tokens=[chosen_token(row)]))
            row += part.wanted_rows
        if not parts or self._may_admit(has_freed_pages=len(parts) < len(planned)):
            return []
        for part in parts:
            capacity = self.scheduler.make_room(part.job, part.end)
            if capacity < part.end or not self.rolling.reserve(part.job, part.start, 1):  # A fresh plan can preempt.
                return []
        self._add_draft_tokens(parts)
        return parts

    def _may_admit(self, has_freed_pages: bool) -> bool:
        """Whether a fresh plan might start a waiting job."""
        waiting = self.scheduler.waiting
        return bool(waiting) and (has_freed_pages or not self._is_full or waiting.has_changed)

    def _propose(self, drafting: list[Part], min_acceptance: float, whole_step: list[Part]) -> None:
        """Keep the proposals only if they are worth a wait: nothing can be queued behind a step with draft tokens."""
        super()._propose(drafting, min_acceptance, whole_step)
        waits_anyway = self.draft or not all(map(_can_run_ahead_of, whole_step))
        tokens_lost = 0.0 if waits_anyway else _COST_OF_WAITING * len(whole_step)
        tokens_gained = 0.0
        for part in drafting:
            job = part.job
            assert job.lookup
            on_device = part.end - len(job.tokens)  # The draft of a token that is still on the device needs no row.
            del job.draft_tokens[:on_device]
            tokens_gained += sum(job.lookup.acceptances[on_device:])
        if tokens_gained < tokens_lost:
            for part in drafting:
                part.job.draft_tokens = []

    def _submit(self, parts: list[Part]) -> None:
        """Queue a step of these parts, unless there are none. A job whose grammar fails ends, and is left out."""
        choosing: list[Part] = []
        choices: list[Choice] = []
        for part in parts:
            job = part.job
            if job.needs_logits:
                continue
            try:
                job_choices = job.choices(part.end, part.draft_tokens) if part.wanted_rows else []
            except QcompileError as error:
                job.error = error
                job.done = True
                continue
            allowed_draft_tokens = max(0, len(job_choices) - 1)
            del part.draft_tokens[allowed_draft_tokens:]
            choosing.append(part)
            choices += job_choices
        fetching = [part for part in parts if part.job.needs_logits]
        if choosing or fetching:
            fetched_rows = sum(part.wanted_rows for part in fetching)
            wait = self._device.submit(batch_of(choosing + fetching), choices, fetched_rows)
            self._queue.append(_QueuedStep(choosing=choosing, fetching=fetching, wait=wait))
