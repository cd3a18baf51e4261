"""The jobs that hold no pages, in one queue for each request."""

import itertools
from collections import deque
from collections.abc import Hashable, Iterable

from qcompile.runtime.engine.base_job import Job


class WaitingJobs:
    """The scheduler's waiting queue.

    Any thread may call `append`, `extend` and `len`. The rest is for the thread that steps the engine.
    """

    def __init__(self) -> None:
        self._arrivals: deque[Job] = deque()
        """New jobs, until `firsts` sorts them into their requests' queues."""
        self._queues: dict[Hashable, deque[Job]] = {}
        self._turns = itertools.count()

    def __len__(self) -> int:
        queues = list(self._queues.values())  # A copy, since the engine's thread may change the dict meanwhile.
        return len(self._arrivals) + sum(map(len, queues))

    def append(self, job: Job) -> None:
        self._arrivals.append(job)

    def extend(self, jobs: Iterable[Job]) -> None:
        self._arrivals.extend(jobs)

    @property
    def has_changed(self) -> bool:
        """Whether a job has arrived, or a request's first has been cancelled, since `firsts`."""
        return bool(self._arrivals) or any(queue[0].done for queue in self._queues.values() if queue)

    def firsts(self) -> list[Job]:
        """Take in the new jobs, and return the first job of each request."""
        while self._arrivals:
            job = self._arrivals[0]
            job.turn = next(self._turns)
            self._queues.setdefault(job.request, deque()).append(job)
            self._arrivals.popleft()  # Last, so that an interrupt loses no job.
        firsts = [self._first_of(request) for request in list(self._queues)]
        return [job for job in firsts if job]

    def remove(self, job: Job) -> Job | None:
        """Take out a request's first job, and return its next, whose turn comes after those of all other requests."""
        self._queues[job.request].remove(job)
        if following := self._first_of(job.request):
            following.turn = next(self._turns)
        return following

    def put_back(self, job: Job) -> None:
        """Make a job that has run the first of its request. It keeps its turn."""
        self._queues.setdefault(job.request, deque()).appendleft(job)

    def remove_duplicates(self) -> None:
        """Keep each job only once. An interrupt may have left one in two places."""
        self.firsts()
        self._queues = {request: deque(dict.fromkeys(queue)) for request, queue in self._queues.items()}

    def _first_of(self, request: Hashable) -> Job | None:
        """Return the request's first job that is not cancelled. Forget the request if it has none."""
        queue = self._queues[request]
        while queue and queue[0].done:
            queue.popleft()
        if queue:
            return queue[0]
        del self._queues[request]
        return None
