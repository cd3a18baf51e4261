"""Steps the engine in a thread of its own, for as long as any coroutine has a job in it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from qcompile.runtime.engine.base_job import Job
from qcompile.runtime.serving_loop import ServingLoop


class _Watcher(NamedTuple):
    after_step: Callable[[], None]
    ended: asyncio.Future[None]


class Pump:
    """Runs the jobs of one event loop."""

    def __init__(self, loop: ServingLoop) -> None:
        self._loop = loop
        self._thread = ThreadPoolExecutor(1)
        self._watchers: dict[Job, _Watcher] = {}
        self._task: asyncio.Task[None] | None = None

    async def finish(self, job: Job, after_step: Callable[[], None]) -> None:
        """Run a job to its end. Cancelling this cancels the job.

        `after_step` runs between steps, so it may read the job.
        """
        ended = asyncio.get_running_loop().create_future()
        self._watchers[job] = _Watcher(after_step, ended)
        self._loop.add(job)
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._run())
        try:
            await ended
        finally:
            job.done = True
        if job.error:
            raise job.error

    async def _run(self) -> None:
        while self._watchers or self._loop.has_jobs:
            await asyncio.get_running_loop().run_in_executor(self._thread, self._loop.step)
            for job, watcher in list(self._watchers.items()):
                if not watcher.ended.cancelled():
                    watcher.after_step()
                    if job.done:
                        watcher.ended.set_result(None)
                if job.done:
                    del self._watchers[job]
