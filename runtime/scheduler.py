"""Decides which sequences hold pages, and how many rows of a step each gets."""

import sys
import time
from collections import deque
from collections.abc import Callable, Sequence

from qcompile.errors import QcompileError
from qcompile.runtime.lookup import Lookup
from qcompile.runtime.page_pool import PagePool
from qcompile.runtime.paging import PAGE_SIZE, pages_for
from qcompile.runtime.sampling import Choice, Logits

MOST_SCORED_ROWS = 256
"""In one step, of the jobs that want every row's logits. Each such row takes up to a megabyte."""


class Job:
    """A sequence of tokens that the engine feeds to the model. `receive` may append more."""

    wants_every_row = False
    needs_logits = True
    """If not, a GPU may pick its tokens by its `choices`, and call `receive_token`."""
    is_constrained = False
    """Its `choices` depend on all the tokens before."""
    is_greedy = False
    """It would only pick the largest logit."""
    lookup: Lookup | None = None
    """Only a job that has one is given guesses."""

    def __init__(self, tokens: list[int], longest: int, shareable: int) -> None:
        self.tokens = tokens
        self.longest = longest
        """The most tokens that it will ever have in the cache."""
        self.shareable = shareable
        """How many of its first tokens may come from the prefix cache, and go into it."""
        self.cached = self.reused = 0
        self.horizon = sys.maxsize
        """It waits, and keeps its pages, once this many tokens are cached."""
        self.guesses: list[int] = []
        """Tokens that may follow its own. The next step tries those that it has room for."""
        self.guessed = self.accepted = 0
        self.pages: list[int] = []
        self.created_at, self.admitted_at = time.perf_counter(), 0.0
        self.done = False
        self.error: QcompileError | None = None

    @property
    def unfed(self) -> int:
        return max(0, min(len(self.tokens), self.horizon) - self.cached)

    def receive(self, logits: Logits) -> None:
        """Called with the last token's logits once all are cached, or with each chunk's if it wants every row.

        It may overwrite them.
        """
        raise NotImplementedError

    def choices(self, position: int, guesses: Sequence[int]) -> list[Choice]:
        """How to pick the token at `position`, and the one after each guess. It may leave out the last guesses."""
        raise NotImplementedError

    def receive_token(self, token: int) -> None:
        raise NotImplementedError


class Scheduler:
    """Jobs start in order of arrival, and take pages as they grow. When none is left, the youngest gives its back."""

    def __init__(self, pool: PagePool, copy_page: Callable[[int, int], None]) -> None:
        self._pool, self._copy_page = pool, copy_page
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self.preemptions = 0

    def plan(self, rows: int) -> list[tuple[Job, int]]:
        """How many of its tokens each job feeds. Older jobs come first, so those that are decoding never wait."""
        self.retire()
        for job in self.running:  # It gets shorter at its end as jobs are preempted.
            self._grow(job)
        self._admit(rows)
        plan = []
        scored_rows = MOST_SCORED_ROWS
        for job in self.running:
            count = min(rows, job.unfed)
            if job.wants_every_row:
                count = min(count, scored_rows)
                scored_rows -= count
            if count:
                plan.append((job, count))
                rows -= count
        return plan

    def make_room(self, job: Job, length: int) -> int:
        """Give a job pages for `length` tokens, as far as any are free. Returns how many tokens it has room for."""
        if (missing := pages_for(length) - len(job.pages)) > 0:
            job.pages += self._pool.take(min(missing, self._pool.available))
        return len(job.pages) * PAGE_SIZE

    def share_full_pages(self, job: Job) -> None:
        self._pool.remember(job.pages, job.tokens[: min(job.cached, job.shareable) // PAGE_SIZE * PAGE_SIZE])

    def retire(self) -> None:
        for job in [job for job in self.running if job.done]:
            self._remove(job)

    def _remove(self, job: Job) -> None:
        self._pool.remember(job.pages, job.tokens[: min(job.cached, job.shareable)])
        self._pool.release(job.pages)
        job.pages = []
        self.running.remove(job)

    def _grow(self, job: Job) -> None:
        while job.pages and (missing := pages_for(len(job.tokens)) - len(job.pages)) > 0:
            if missing <= self._pool.available:
                job.pages += self._pool.take(missing)
            else:
                self.waiting.appendleft(self.running[-1])
                self._remove(self.running[-1])
                self.preemptions += 1

    def _admit(self, rows: int) -> None:
        """Not before a job can get a row: by then, the ones ahead of it may have cached its start."""
        rows -= sum(job.unfed for job in self.running)
        while self.waiting and rows > 0:
            job = self.waiting[0]
            if job.done:
                self.waiting.popleft()
                continue
            # A page stays free for each running job that will need one, or they would push this one out again.
            spare = sum(pages_for(each.longest) > len(each.pages) for each in self.running)
            start = job.tokens[: min(job.shareable, len(job.tokens) - 1)]  # The last token must give logits.
            if not (grant := self._pool.take_for(len(job.tokens), start, spare)):
                break
            job.pages, job.cached = grant.pages, grant.cached
            self.running.append(self.waiting.popleft())
            if grant.to_copy:
                self._copy_page(grant.source, job.pages[job.cached // PAGE_SIZE])
                job.cached += grant.to_copy
            if not job.admitted_at:
                job.admitted_at, job.reused = time.perf_counter(), job.cached
            rows -= job.unfed
