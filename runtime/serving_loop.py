"""A model as a server sees it: jobs come and go at any time, and the server decides when a step runs."""

import contextlib
import dataclasses
import logging
from typing import NamedTuple

from qcompile.errors import GenerationError, InputError, first_line
from qcompile.runtime.engine.base_job import Job
from qcompile.runtime.engine.fairness import attention_span
from qcompile.runtime.engine.job_maker import JobMaker
from qcompile.runtime.engine.loop import Engine
from qcompile.runtime.instance import Instance


class EngineStats(NamedTuple):
    """How busy the engine and its KV cache are."""

    sequences_running: int
    sequences_waiting: int
    kv_pages: int
    kv_pages_used: int
    preemptions: int
    """How often, since the model was loaded, a sequence had to give its pages back."""


class ServingLoop:
    """What `Model.serving_loop` returns. Make a job with `jobs`, `add` it, and `step` until it is done."""

    def __init__(self, engine: Engine, jobs: JobMaker) -> None:
        self._engine = engine
        self.jobs = jobs

    def add(self, job: Job) -> None:
        """Queue a job. Another thread may be in a step meanwhile."""
        self._engine.add(job)

    @property
    def has_jobs(self) -> bool:
        """Whether a step has work to do, if only to take back a cancelled job's pages."""
        scheduler = self._engine.scheduler
        return bool(scheduler.running or scheduler.waiting)

    def step(self) -> None:
        """Run one step. If it fails, the running jobs end with that error, and the waiting ones may still succeed."""
        try:
            self._engine.step()
        except Exception as error:  # Such as a device out of memory.
            cause = first_line(error)
            logging.getLogger("qcompile").error("a step failed: %s", cause)
            for job in self._engine.scheduler.running:
                job.error = GenerationError(f"the model failed to run ({cause})")
                job.done = True

    def stats(self) -> EngineStats:
        scheduler = self._engine.scheduler
        pool = self._engine.pool
        return EngineStats(
            sequences_running=len(scheduler.running),
            sequences_waiting=len(scheduler.waiting),
            kv_pages=pool.capacity,
            kv_pages_used=pool.capacity - pool.available,
            preemptions=scheduler.preemptions,
        )


def prepare_for_many_clients(instance: Instance) -> None:
    """Do now what would stall every client later, and keep a CPU's steps short, since a newcomer waits for one."""
    with contextlib.suppress(InputError):  # A request that needs the table will report this.
        _ = instance.jobs.token_table  # Making it holds the GIL for up to a second.
    if not instance.placement.gpu:
        model = instance.manifest.model
        scheduler = instance.engine.scheduler
        span = attention_span(model.parameters, layers=len(model.caches))
        scheduler.fairness = dataclasses.replace(scheduler.fairness, attention_span=span, expects_newcomers=True)
