"""Decides which sequences hold pages, and how many rows of a step each gets."""

import heapq
import time
from collections import Counter
from collections.abc import Callable, Hashable

from qcompile.runtime.artifact.paging import PAGE_SIZE, pages_for
from qcompile.runtime.engine.base_job import Job
from qcompile.runtime.engine.fairness import Demand, Fairness
from qcompile.runtime.engine.page_pool import PagePool
from qcompile.runtime.engine.rolling_state import RollingState
from qcompile.runtime.engine.waiting import WaitingJobs

MOST_SCORED_ROWS = 256
"""The most rows in a step for the jobs that want every row's logits. Each such row takes up to a megabyte."""
SHORT_JOB = 4 * PAGE_SIZE
"""A job that can never have more tokens than this may go ahead of longer ones that want the same pages."""
MOST_OVERTAKERS = 16
"""How many short jobs may start ahead of a job that lacks pages. After that, they wait for it too."""


class Scheduler:
    """Admits waiting jobs, gives them pages as they grow, and preempts them when the KV cache is full.

    Requests take turns to start their jobs. When no page is left, the request with the most running jobs gives back
    those of its youngest.
    """

    def __init__(
        self, pool: PagePool, rolling: RollingState, copy_page: Callable[[int, int], None], fairness: Fairness
    ) -> None:
        self._pool = pool
        self._rolling = rolling
        self._copy_page = copy_page
        self.fairness = fairness
        self.waiting = WaitingJobs()
        self.running: list[Job] = []
        """The jobs that hold pages, oldest first."""
        self.held_back: set[Hashable] = set()
        """The requests that the last plan gave fewer rows than they could use."""
        self.preemptions = 0
        self.is_consistent = True
        """False while pages change hands. If an interrupt leaves it so, call `recover`."""

    def plan(self, rows: int) -> list[tuple[Job, int]]:
        """Return the jobs of a step of at most `rows` rows, and how many of its tokens each feeds."""
        self.retire()
        self.is_consistent = False
        for job in list(self.running):
            self._grow(job)
        self._admit(rows)
        self.is_consistent = True

        if len(self.running) == 1 and self.running[0].unfed == 1:  # The commonest step has nothing to share.
            self.held_back = set()
            return [(self.running[0], 1)]
        return self._divide(rows)

    def make_room(self, job: Job, length: int) -> int:
        """Give a job pages for `length` tokens, as far as any are free. Return how many tokens it has room for."""
        missing = pages_for(length) - len(job.pages)
        if missing > 0:
            self.is_consistent = False
            job.pages += self._pool.take(min(missing, self._pool.available))
            self.is_consistent = True
        return len(job.pages) * PAGE_SIZE

    def share_full_pages(self, job: Job) -> None:
        """Put a running job's full pages into the prefix cache."""
        full_pages = min(job.cached, job.shareable) // PAGE_SIZE
        self.is_consistent = False
        self._pool.remember(job.pages, job.tokens[: full_pages * PAGE_SIZE], job.cache_salt)
        self.is_consistent = True

    def retire(self) -> None:
        """Free the pages of the jobs that have ended."""
        ended = [job for job in self.running if job.done]
        for job in ended:
            self.is_consistent = False
            self._remove(job)
            self.is_consistent = True

    def recover(self) -> None:
        """Empty the cache, and have every job that has not ended start again. It may itself be interrupted."""
        while self.running:
            job = self.running[-1]
            job.pages = []
            job.window_pages = {}
            job.slots = {}
            self.waiting.put_back(job)
            self.running.pop()
        self.waiting.remove_duplicates()
        self._pool.clear()
        self._rolling.clear()
        self.is_consistent = True

    def _divide(self, rows: int) -> list[tuple[Job, int]]:
        """Divide a step's rows among the requests, and each request's among its running jobs, oldest first."""
        demands = self._demands()
        shares = self.fairness.shares(demands, rows)
        self.held_back = {request for request, share in shares.items() if share < demands[request].rows}
        plan = []
        scored_rows_left = MOST_SCORED_ROWS
        for job in self.running:
            count = min(shares.get(job.request, 0), job.unfed)
            if job.wants_every_row:
                count = min(count, scored_rows_left)
                scored_rows_left -= count
            if count:
                plan.append((job, count))
                shares[job.request] -= count
        return plan

    def _demands(self) -> dict[Hashable, Demand]:
        """Return what each request's running jobs could feed."""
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

    def _running_counts(self) -> Counter[Hashable]:
        """Count each request's running jobs."""
        return Counter(job.request for job in self.running)

    def _youngest_of_largest_request(self, running_counts: Counter[Hashable]) -> Job:
        return max(reversed(self.running), key=lambda job: running_counts[job.request])

    def _remove(self, job: Job) -> None:
        """Stop running a job, and leave its tokens in the prefix cache."""
        shared = min(job.cached, job.shareable)
        self._pool.remember(job.pages, job.tokens[:shared], job.cache_salt)
        self._pool.release(job.pages)
        job.pages = []
        if self._rolling.is_used:
            self._rolling.stop(job)
        self.running.remove(job)

    def _preempt(self, job: Job) -> None:
        """Send a job back to wait. It later recomputes whatever the prefix cache has lost of its tokens."""
        job.preempted_at = job.cached
        self.waiting.put_back(job)
        self._remove(job)
        self.preemptions += 1

    def _grow(self, job: Job) -> None:
        """Give a running job pages for all its tokens. That may preempt others, or the job itself."""
        while job.pages:
            missing = pages_for(len(job.tokens)) - len(job.pages)
            if 0 < missing <= self._pool.available:
                job.pages += self._pool.take(missing)
            elif missing <= 0 and (not self._rolling.is_used or self._rolling.can_go_on(job)):
                return
            else:
                self._preempt(self._youngest_of_largest_request(self._running_counts()))

    def _admit(self, rows: int) -> None:
        """Start waiting jobs, first those of the requests that run the fewest.

        No job starts before it can get a row: by then, the ones ahead of it may have cached its prefix.
        """
        firsts = self.waiting.firsts()
        if not firsts:
            return
        running_counts = self._running_counts()
        unfed = Counter({request: demand.rows for request, demand in self._demands().items()})
        candidates = [(running_counts[job.request], job.turn, job) for job in firsts]
        heapq.heapify(candidates)
        blocked: Job | None = None  # The first job that found too few pages.
        preempted: set[Hashable] = set()
        while candidates:
            running_siblings, _, job = heapq.heappop(candidates)
            if job.request in preempted or unfed[job.request] >= rows or self._is_about_to_be_cached(job):
                continue
            if blocked and not _may_overtake(job, blocked, running_siblings):
                continue
            if not self._start_by_preempting(job, preempted):
                blocked = blocked or job
                continue
            if blocked:
                blocked.overtakers += 1
            unfed[job.request] += job.unfed
            if following := self.waiting.remove(job):
                heapq.heappush(candidates, (running_siblings + 1, following.turn, following))

    def _is_about_to_be_cached(self, job: Job) -> bool:
        """Whether another request is filling a page that this job could share."""
        for other in self.running:
            if other.request != job.request and other.cache_salt == job.cache_salt and other.unfed > 1:
                page_end = (other.cached // PAGE_SIZE + 1) * PAGE_SIZE
                is_shareable = page_end <= min(job.reusable, other.shareable, other.horizon)
                if is_shareable and job.tokens[:page_end] == other.tokens[:page_end]:
                    return True
        return False

    def _start_by_preempting(self, job: Job, preempted: set[Hashable]) -> bool:
        """Try to start a job, preempting those that should give way to it. Their requests are added to `preempted`."""
        while not self._start(job):
            victim = self._victim_for(job)
            if not victim:
                return False
            self._preempt(victim)
            preempted.add(victim.request)
        return True

    def _start(self, job: Job) -> bool:
        """Give a job its pages if there are enough, and return whether there were."""
        # Pages stay free for the running jobs that will need one, or they would push this one out again.
        # Another request needs only one, since it first takes pages from its own jobs.
        growing = Counter(other.request for other in self.running if pages_for(other.max_cached) > len(other.pages))
        growing_siblings = growing.pop(job.request, 0)
        spare = growing_siblings + len(growing)
        prefix = job.tokens[: job.reusable]
        snapshot = None
        known_length = 0
        if self._rolling.is_used:
            if not self._rolling.can_admit(job, self.running):
                return False
            known_length = self._pool.known_length(prefix, job.cache_salt)
            snapshot, usable_length = self._rolling.snapshots.best_for(prefix[:known_length], job.cache_salt)
            prefix = prefix[:usable_length]
        grant = self._pool.take_for(len(job.tokens), prefix, spare, job.cache_salt)
        if not grant:
            return False
        self.running.append(job)
        job.pages = grant.pages
        job.cached = grant.cached
        if grant.to_copy:
            self._copy_page(grant.source, job.pages[job.cached // PAGE_SIZE])
            job.cached += grant.to_copy
        if self._rolling.is_used:
            self._rolling.start(job, snapshot, known_length)
        if not job.admitted_at:
            job.admitted_at = time.perf_counter()
            job.reused = job.cached
        return True

    def _victim_for(self, job: Job) -> Job | None:
        """Return the running job that should give its pages to this waiting one, if any should."""
        if not self.running:
            return None
        running_counts = self._running_counts()
        victim = self._youngest_of_largest_request(running_counts)
        if running_counts[victim.request] > running_counts[job.request] + 1:
            return victim
        if job.max_cached > SHORT_JOB or running_counts[job.request]:
            return None
        # A sequence that fills most of the cache pauses. It finds nearly all of its tokens in the prefix cache later.
        for other in self.running:
            is_large = len(other.pages) > max(self._pool.capacity // 2, pages_for(SHORT_JOB))
            has_progressed = other.cached > other.preempted_at
            if is_large and other.shareable and has_progressed:
                return other
        return None


def _may_overtake(job: Job, blocked: Job, running_siblings: int) -> bool:
    """Whether `job` may start ahead of one that lacks pages: only a short job of a request that runs nothing may."""
    return not running_siblings and job.max_cached <= SHORT_JOB and blocked.overtakers < MOST_OVERTAKERS
