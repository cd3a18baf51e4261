"""One loop for every sequence: schedule rows, run the model, hand each sequence its logits.

A step may also verify draft tokens. The sequence still samples each token itself, from the logits that it would have
had anyway, and the rows after a rejected draft token are dropped. So speculation changes no answer.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qcompile.errors import GenerationError, QcompileError
from qcompile.runtime.artifact.paging import PAGE_SIZE
from qcompile.runtime.devices.forks import ForkGuard
from qcompile.runtime.engine.base_job import Job
from qcompile.runtime.engine.batch import Batch, Part, batch_of
from qcompile.runtime.engine.fairness import Fairness
from qcompile.runtime.engine.page_pool import PagePool
from qcompile.runtime.engine.rolling_state import RollingState
from qcompile.runtime.engine.scheduler import Scheduler
from qcompile.runtime.engine.step_times import StepTimes
from qcompile.runtime.sampling.sampler import Logits, check_chosen

MAX_DRAFT_TOKENS = 7
"""The limit for one sequence in one step. Up to 8 rows, the kernels wait on memory and not on arithmetic."""

Tokens = NDArray[np.int32]
Picks = list[tuple[int, float]]
"""Sampled tokens, each with its probability."""
SomeJob = TypeVar("SomeJob", bound=Job)


@dataclass(frozen=True)
class StepLimits:
    """The sizes of step that suit a device. The defaults are a CPU's."""

    rows: int = 256
    """The most tokens in a batch."""
    rows_worth_a_step: int = 3
    """Reading the weights takes at least as long as computing this many rows."""
    measures_costs: bool = False
    """Whether measured times replace that. Timing then decides a step's rows, so those must not change logits."""
    fairness: Fairness = field(default_factory=Fairness)


class Step(Protocol):
    """The compiled model on a device, with its KV cache."""

    def __call__(self, *inputs: ArrayLike) -> Logits:
        """Run one forward pass on the fields of a `Batch`, and return the logits of its `logit_rows`."""
        ...

    def copy_page(self, source: int, target: int) -> None:
        """Copy one page of the KV cache onto another, in every layer."""
        ...


def room_for_draft_tokens(job: Job) -> int:
    """Return how many draft tokens the job's next step could verify."""
    return min(MAX_DRAFT_TOKENS, job.max_cached - len(job.tokens))


class Engine:
    """Runs jobs on a model, one step at a time. Any thread may add jobs and call `step`.

    `choose`, if given, runs the same step as `model`, but returns each row's most likely token, or -1 for a row whose
    logits are not finite.
    """

    def __init__(
        self,
        model: Step,
        pages: int,
        choose: Callable[..., Tokens] | None = None,
        limits: StepLimits | None = None,
        rolling: RollingState | None = None,
    ) -> None:
        self._model = model
        self._choose = choose
        self._limits = limits or StepLimits()
        self.pool = PagePool(pages)
        self.rolling = rolling or RollingState()
        self._has_lost_state = False
        """Whether a step was cut short that may have moved rolling state on. Unlike a page, that cannot be redone."""
        self.scheduler = Scheduler(self.pool, self.rolling, model.copy_page, self._limits.fairness)
        self.rows_per_step = self._limits.rows
        self.draft: Callable[[list[Job], float], None] | None = None
        """A draft model. It sets the jobs' `draft_tokens`, given the least acceptance rate that is worth a row."""
        self.step_times: dict[int, StepTimes] = defaultdict(StepTimes)
        """By the number of sequences. They stay empty unless the limits say to measure."""
        self._lock = threading.Lock()
        self._fork_guard = ForkGuard(self)

    def add(self, job: Job) -> None:
        """Queue a job. It advances only while someone calls `step`."""
        self.scheduler.waiting.append(job)

    def run(self, jobs: Sequence[SomeJob], *, raises: bool = True) -> Generator[SomeJob | None]:
        """Run jobs as one request. Yield them in order as they end, and None after each step.

        Closing the generator cancels the rest. So does a job's `error`, unless `raises` is false.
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

    def finish(self, jobs: Sequence[SomeJob], *, raises: bool = True) -> Generator[SomeJob]:
        """Run jobs as `run` does, but yield only the jobs."""
        return (job for job in self.run(jobs, raises=raises) if job)

    def step(self) -> None:
        """Advance the jobs of every request by one forward pass, and free the pages of those that end."""
        self._fork_guard.check()
        with self._lock:
            if self._has_lost_state or not self.scheduler.is_consistent:
                self._recover()
            self._has_lost_state = self.rolling.is_used
            self._advance()
            self._has_lost_state = False
            self.scheduler.retire()

    def _recover(self) -> None:
        """Repair the state that an interrupted step left."""
        self.scheduler.recover()

    def _advance(self) -> None:
        if parts := self._plan():
            self._run(parts)

    def _run(self, parts: list[Part]) -> None:
        is_greedy = all(part.job.is_greedy or not part.wanted_rows for part in parts)
        forward = self._choose if self._choose and is_greedy else self._model
        batch = batch_of(parts)
        start = time.perf_counter()
        outputs = forward(*batch)
        self._note_time(parts, batch, time.perf_counter() - start)
        self._deliver(parts, outputs)

    def _note_time(self, parts: list[Part], batch: Batch, seconds: float) -> None:
        if self._limits.measures_costs and all(len(part.tokens) == 1 for part in parts):
            self.step_times[len(parts)].add(len(batch.tokens), seconds)

    def _plan(self) -> list[Part]:
        """Schedule the next step's rows, with its draft tokens."""
        parts = []
        for job, count in self.scheduler.plan(self.rows_per_step):
            if rows := self._reserve(job, count):
                parts.append(Part(job, start=job.cached, tokens=job.tokens[job.cached : job.cached + rows]))
        if parts:
            self._add_draft_tokens(parts)
        return parts

    def _reserve(self, job: Job, count: int) -> int:
        """Make room for about that many of a job's rows, and return for how many. They never end within a block."""
        if not job.blocks:
            return self.rolling.reserve(job, job.cached, count)
        wanted_end = job.block_at(job.cached + count - 1).stop
        end = job.cached + self.rolling.reserve(job, job.cached, wanted_end - job.cached)
        return max(0, job.block_at(end).start - job.cached)

    def _add_draft_tokens(self, parts: list[Part]) -> None:
        """Give the decoding parts draft tokens, as far as the step has rows and the KV cache has pages.

        A draft token is worth its row if its acceptance rate is above a row's cost in tokens. A busy step has few such.
        """
        rows = sum(len(part.tokens) for part in parts)
        estimate = 1 / (rows + self._limits.rows_worth_a_step)
        measured = self.step_times[rows].row_cost.value if rows == len(parts) else None
        min_acceptance = rows * (measured or estimate)
        decoding = [part for part in parts if part.job.lookup and part.start + 1 >= len(part.job.tokens)]
        drafting = [part for part in decoding if part.job.request not in self.scheduler.held_back]
        self._propose(drafting, min_acceptance, whole_step=parts)
        for part in drafting:
            draft_tokens = part.job.draft_tokens[: max(0, self.rows_per_step - rows)]
            if draft_tokens:
                capacity = self.scheduler.make_room(part.job, part.end + len(draft_tokens))
                room = self.rolling.reserve_drafts(part.job, part.end, min(len(draft_tokens), capacity - part.end))
                part.draft_tokens = draft_tokens[:room]
                rows += len(part.draft_tokens)

    def _propose(self, drafting: list[Part], min_acceptance: float, whole_step: list[Part]) -> None:
        """Set the `draft_tokens` of the drafting parts' jobs: by prompt lookup, and then by any draft model."""
        jobs = [part.job for part in drafting]
        for job in jobs:
            assert job.lookup
            job.draft_tokens = job.lookup.propose(job.tokens, room_for_draft_tokens(job), min_acceptance)
        if self.draft:
            self.draft(jobs, min_acceptance)

    def _deliver(self, parts: list[Part], outputs: Logits | Tokens | Picks) -> None:
        """Hand each job its share of `outputs`, which has the logits or the sampled token of each wanted row."""
        next_row = 0
        for part in parts:
            job = part.job
            wanted_rows = part.wanted_rows
            job_outputs = outputs[next_row : next_row + wanted_rows]
            next_row += wanted_rows
            if job.done:  # It ended while this step was queued or running.
                continue
            try:
                job.cached = part.end
                if job.wants_every_row:
                    job.receive(cast(Logits, job_outputs))
                elif wanted_rows:
                    _sample_and_verify(job, part.draft_tokens, job_outputs)
            except QcompileError as error:
                job.error = error
                job.done = True
            except BaseException:  # Interrupted halfway, the job could neither go on nor end.
                job.error = GenerationError("this generation was interrupted")
                job.done = True
                raise
            if self.rolling.is_used:
                self.rolling.settle(job)
            has_filled_a_page = job.cached // PAGE_SIZE > part.start // PAGE_SIZE
            if has_filled_a_page:
                self.scheduler.share_full_pages(job)


def _sample_and_verify(job: Job, draft_tokens: list[int], outputs: Logits | Tokens | Picks) -> None:
    """Give the job its next token, and one more for each draft token that equals what the job sampled there."""
    job.drafted += len(draft_tokens)
    for row, draft_token in enumerate([*draft_tokens, None]):
        if isinstance(outputs, list):
            token, probability = outputs[row]
            job.receive_pick(check_chosen(token), probability)
        elif outputs.ndim == 1:
            job.receive_token(check_chosen(cast(int, outputs.item(row))))
        else:
            job.receive(cast(Logits, outputs[row : row + 1]))
        if job.done or job.tokens[-1] != draft_token:
            return
        job.cached += 1
        job.accepted += 1
