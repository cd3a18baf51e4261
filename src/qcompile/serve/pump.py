"""Steps the engine in a thread of its own, for as long as any request has a job in it."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from qcompile.errors import GenerationError, first_line
from qcompile.runtime.engine.jobs import Generation
from qcompile.runtime.engine.loop import Engine


class Pump:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._thread = ThreadPoolExecutor(1)
        self._watchers: dict[Generation, tuple[Callable[[], None], asyncio.Future[None]]] = {}
        self._task: asyncio.Task[None] | None = None

    async def finish(self, job: Generation, after_step: Callable[[], None]) -> None:
        """`after_step` runs between steps, so it may read the job. Cancelling this cancels the job."""
        ended = asyncio.get_running_loop().create_future()
        self._watchers[job] = after_step, ended
        self._engine.add(job)
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._run())
        try:
            await ended
        finally:
            job.done = True
        if job.error:
            raise job.error

    async def _run(self) -> None:
        scheduler = self._engine.scheduler
        while self._watchers or scheduler.running or scheduler.waiting:
            await asyncio.get_running_loop().run_in_executor(self._thread, self._step)
            for job, (after_step, ended) in list(self._watchers.items()):
                if not ended.cancelled():
                    after_step()
                    if job.done:
                        ended.set_result(None)
                if job.done:
                    del self._watchers[job]

    def _step(self) -> None:
        try:
            self._engine.step()
        except Exception as error:  # Such as a device out of memory. The waiting requests may still succeed.
            logging.getLogger("qcompile").error("a step failed: %s", first_line(error))
            for job in self._engine.scheduler.running:
                job.error, job.done = GenerationError(f"the model failed to run ({first_line(error)})"), True
