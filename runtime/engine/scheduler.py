"""Decides which sequences hold pages, and how many rows of a step each gets."""

import heapq
import sys
import time
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

from qcompile.errors import QcompileError
from qcompile.runtime.artifact.paging import PAGE_SIZE, pages_for
from qcompile.runtime.engine.fairness import Demand, Fairness
from qcompile.runtime.engine.lookup import Lookup
from qcompile.runtime.engine.page_pool import PagePool
from qcompile.runtime.engine.waiting import WaitingJobs
from qcompile.runtime.sampling.sampler import Choice, Logits

MOST_SCORED_ROWS = 256
"""In one step, of the jobs that want every row's logits. Each such row takes up to a megabyte."""
SHORT_JOB = 4 * PAGE_SIZE
"""A job that can never have more tokens than this may go ahead of longer ones that want the same pages."""
MOST_OVERTAKERS = 16
"""After this many, short jobs too wait for a job that lacks pages."""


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
    request: Hashable = None
    """Jobs that have the same one share its part of the rows and pages."""
    mask_cost = 0.0
    """If its constraint's last mask was slow to compute: about how many rows take as long."""
    cache_salt = ""
    """Only jobs that have the same one share the prefix cache."""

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
        self.turn = 0
        """Its place among the waiting jobs of other requests."""
        self.overtakers = 0
        self.preempted_at = 0
        """How many tokens it had cached when it last gave its pages back."""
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
    """Requests take turns to start their jobs, which take pages as they grow.

    When no page is left, the request with the most running jobs gives back those of its youngest.
    """

    def __init__(self, pool: PagePool, copy_page: Callable[[int, int], None], fairness: Fairness) -> None:
        self._pool = pool
        self._copy_page = copy_page
        self.fairness = fairness
        self.waiting = WaitingJobs()
        self.running: list[Job] = []
        self.held_back: set[Hashable] = set()
        """The requests that the last plan gave fewer rows than they could use."""
        self.preemptions = 0
        self.is_consistent = True
        """False while pages change hands. If an interrupt leaves it so, call `recover`."""

    def plan(self, rows: int) -> list[tuple[Job, int]]:
        """How many of its tokens each job feeds. Within a request, older jobs come first."""
        self.retire()
        self.is_consistent = False
        for job in list(self.running):
            self._grow(job)
        self._admit(rows)
        self.is_consistent = True

        if len(self.running) == 1 and self.running[0].unfed == 1:  # The commonest step has nothing to share.
            self.held_back = set()
            return [(self.running[0], 1)]
        demands = self._demands()
        shares = self.fairness.shares(demands, rows)
        self.held_back = {request for request, share in shares.items() if share < demands[request].rows}
        plan = []
        scored_rows = MOST_SCORED_ROWS
        for job in self.running:
            count = min(shares.get(job.request, 0), job.unfed)
            if job.wants_every_row:
                count = min(count, scored_rows)
                scored_rows -= count
            if count:
                plan.append((job, count))
                shares[job.request] -= count
        return plan

    def make_room(self, job: Job, length: int) -> int:
        """Give a job pages for `length` tokens, as far as any are free. Returns how many tokens it has room for."""
        if (missing := pages_for(length) - len(job.pages)) > 0:
            self.is_consistent = False
            job.pages += self._pool.take(min(missing, self._pool.available))
            self.is_consistent = True
        return len(job.pages) * PAGE_SIZE

    def share_full_pages(self, job: Job) -> None:
        length = min(job.cached, job.shareable) // PAGE_SIZE * PAGE_SIZE
        self.is_consistent = False
        self._pool.remember(job.pages, job.tokens[:length], job.cache_salt)
        self.is_consistent = True

    def retire(self) -> None:
        for job in [job for job in self.running if job.done]:
            self.is_consistent = False
            self._remove(job)
            self.is_consistent = True

    def recover(self) -> None:
        """Empty the cache, and have every job that has not ended start again. It may itself be interrupted."""
        while self.running:
            job = self.running[-1]
            job.pages = []
            self.waiting.put_back(job)
            self.running.pop()
        self.waiting.remove_duplicates()
        self._pool.clear()
        self.is_consistent = True

    def _demands(self) -> dict[Hashable, Demand]:
        by_request: dict[Hashable, list[Job]] = {}
        for job in self.running:
            if job.unfed:
                by_request.setdefault(job.request, []).append(job)
        return {
            request: Demand(
                rows=sum(job.unfed for job in jobs),
                sequences=len(jobs),
                position=max(job.cached for job in jobs),
                mask_cost=max(job.mask_cost for job in jobs),
            )
            for request, jobs in by_request.items()
        }

    def _remove(self, job: Job) -> None:
        self._pool.remember(job.pages, job.tokens[: min(job.cached, job.shareable)], job.cache_salt)
        self._pool.release(job.pages)
        job.pages = []
        self.running.remove(job)

    def _preempt(self, job: Job) -> None:
        job.preempted_at = job.cached
        self.waiting.put_back(job)
        self._remove(job)
        self.preemptions += 1

    def _grow(self, job: Job) -> None:
        while job.pages and (missing := pages_for(len(job.tokens)) - len(job.pages)) > 0:
            if missing <= self._pool.available:
                job.pages += self._pool.take(missing)
            else:
                counts = Counter(each.request for each in self.running)
                self._preempt(max(reversed(self.running), key=lambda each: counts[each.request]))

    def _admit(self, rows: int) -> None:
        """Start waiting jobs, first those of the requests that run the fewest.

        No job starts before it can get a row: by then, the ones ahead of it may have cached its start.
        """
        if not (firsts := self.waiting.firsts()):
            return
        counts = Counter(job.request for job in self.running)
        unfed = Counter({request: demand.rows for request, demand in self._demands().items()})
        candidates = [(counts[job.request], job.turn, job) for job in firsts]
        heapq.heapify(candidates)
        blocked: Job | None = None
        preempted: set[Hashable] = set()
        while candidates:
            count, _, job = heapq.heappop(candidates)
            if job.request in preempted or unfed[job.request] >= rows or self._is_about_to_be_cached(job):
                continue
            if blocked and (count or job.longest > SHORT_JOB or blocked.overtakers >= MOST_OVERTAKERS):
                continue
            while not (has_started := self._start(job)) and (victim := self._victim_for(job)):
                self._preempt(victim)
                preempted.add(victim.request)
            if not has_started:
                blocked = blocked or job
                continue
            if blocked:
                blocked.overtakers += 1
            unfed[job.request] += job.unfed
            if following := self.waiting.remove(job):
                heapq.heappush(candidates, (count + 1, following.turn, following))

    def _is_about_to_be_cached(self, job: Job) -> bool:
        """Whether another request is now filling a page that this job could share."""
        for other in self.running:
            if other.request != job.request and other.cache_salt == job.cache_salt and other.unfed > 1:
                end = (other.cached // PAGE_SIZE + 1) * PAGE_SIZE
                is_shareable = end <= min(job.shareable, other.shareable, len(job.tokens) - 1, other.horizon)
                if is_shareable and job.tokens[:end] == other.tokens[:end]:
                    return True
        return False

    def _start(self, job: Job) -> bool:
        """Give a job its pages, if there are enough."""
        # Pages stay free for the running jobs that will need one, or they would push this one out again.
        # Another request needs only one, since it first takes pages from its own jobs.
        growing = Counter(each.request for each in self.running if pages_for(each.longest) > len(each.pages))
        spare = growing.pop(job.request, 0) + len(growing)
        start = job.tokens[: min(job.shareable, len(job.tokens) - 1)]  # The last token must give logits.
        if not (grant := self._pool.take_for(len(job.tokens), start, spare, job.cache_salt)):
            return False
        self.running.append(job)
        job.pages = grant.pages
        job.cached = grant.cached
        if grant.to_copy:
            self._copy_page(grant.source, job.pages[job.cached // PAGE_SIZE])
            job.cached += grant.to_copy
        if not job.admitted_at:
            job.admitted_at = time.perf_counter()
            job.reused = job.cached
        return True

    def _victim_for(self, job: Job) -> Job | None:
        """The running job that should give its pages to this waiting one, if any should."""
        counts = Counter(each.request for each in self.running)
        victim = max(reversed(self.running), key=lambda each: counts[each.request], default=None)
        if victim and counts[victim.request] > counts[job.request] + 1:
            return victim
        if job.longest > SHORT_JOB or counts[job.request]:
            return None
        # A sequence that fills most of the cache pauses. It finds nearly all of its tokens in the prefix cache later.
        for other in self.running:
            is_large = len(other.pages) > max(self._pool.capacity // 2, pages_for(SHORT_JOB))
            if is_large and other.shareable and other.cached > other.preempted_at:
                return other
        return None
