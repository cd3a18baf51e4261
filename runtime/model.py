"""What `qcompile.load` returns."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from typing import Any, Literal, overload

import numpy as np

from qcompile.errors import InputError, QcompileError, located
from qcompile.runtime.engine.jobs import Generation, Result
from qcompile.runtime.engine.loop import Engine
from qcompile.runtime.instance import Instance
from qcompile.runtime.sampling.sampler import Logits
from qcompile.runtime.text.prompts import Prompt

Request = Prompt | Mapping[str, Any]
"""One item of a batch: a prompt, or `{"prompt": prompt, **its_own_settings}`."""


class Stream(Iterator[str]):
    """Pieces of text as they are made. After the last one, `result` holds the whole answer."""

    def __init__(self, engine: Engine, job: Generation) -> None:
        self._job = job
        self._pieces = _pieces(engine, job)

    def __next__(self) -> str:
        return next(self._pieces)

    def close(self) -> None:
        """Stop generating. Dropping the stream does the same."""
        self._pieces.close()
        self._job.done = True

    @property
    def result(self) -> Result:
        if not self._job.done:
            raise InputError("the stream has not ended. Read it to its end, or close it, before using `result`")
        return self._job.result()


def _pieces(engine: Engine, job: Generation) -> Generator[str]:
    for _ in engine.run([job]):
        while job.unread:
            yield job.unread.popleft()


def _is_batch(prompt: object) -> bool:
    """Token ids and chat messages are lists too, but of numbers and of items with a role or content."""
    if isinstance(prompt, str | bytes) or not isinstance(prompt, Sequence) or not prompt:
        return False
    first = prompt[0]
    return (
        first.keys().isdisjoint({"role", "content"})
        if isinstance(first, Mapping)
        else isinstance(first, Sequence | np.ndarray)
    )


class Model:
    """Made by `qcompile.load`. Several threads or streams may use one at once; they share its steps."""

    def __init__(self, instance: Instance) -> None:
        self._instance = instance
        self.device = instance.placement.device
        self.threads = instance.threads
        self.context = instance.jobs.context

    # To a type checker a string is also a sequence of strings, so the order of these decides.
    @overload
    def generate(
        self, prompt: Any, max_new_tokens: int | None = None, *, return_errors: Literal[True], **settings: Any
    ) -> Any: ...
    @overload
    def generate(self, prompt: str | Sequence[int], max_new_tokens: int | None = None, **settings: Any) -> Result: ...
    @overload
    def generate(
        self, prompt: Sequence[Prompt], max_new_tokens: int | None = None, **settings: Any
    ) -> list[Result]: ...
    @overload
    def generate(self, prompt: Sequence[Request], max_new_tokens: int | None = None, **settings: Any) -> Any: ...
    def generate(
        self, prompt: Any, max_new_tokens: int | None = None, *, return_errors: bool = False, **settings: Any
    ) -> Any:
        """Answer text or chat messages, or continue token ids. A list of those gives a list of results.

        With `return_errors`, a prompt that fails gives its error in place of a result, and the others are answered.
        docs/api.md lists the settings.
        """
        settings["max_new_tokens"] = max_new_tokens
        is_batch = _is_batch(prompt)
        jobs: list[Generation | QcompileError] = []
        for number, request in enumerate(prompt if is_batch else [{"prompt": prompt}], 1):
            try:
                with located(f"prompt {number}") if is_batch else nullcontext():
                    jobs.append(self._job(request, settings))
            except InputError as error:
                if not return_errors:
                    raise
                jobs.append(error)
        outcomes = self._finish(jobs)
        for outcome in outcomes:
            if isinstance(outcome, QcompileError) and not return_errors:
                outcome.results = outcomes if is_batch else None
                raise outcome
        return outcomes if is_batch else outcomes[0]

    def _job(self, request: Request, settings: Mapping[str, Any]) -> Generation:
        own = dict(request) if isinstance(request, Mapping) else {"prompt": request}
        if "prompt" not in own:
            raise InputError('it has no "prompt". Give {"prompt": ...} with any settings beside it')
        return self._instance.jobs.generation(own.pop("prompt"), settings, own)

    def _finish(self, jobs: Sequence[Generation | QcompileError]) -> list[Result | QcompileError]:
        """Run the jobs, and give each one's result or error. An error in a job's place stays there."""
        runnable = [job for job in jobs if isinstance(job, Generation)]
        # An interrupt's traceback may keep the generator alive, and with it the jobs.
        with closing(self._instance.engine.run(runnable, raises=False)) as steps:
            for _ in steps:
                pass
        return [(job.error or job.result()) if isinstance(job, Generation) else job for job in jobs]

    def stream(self, prompt: Prompt, max_new_tokens: int | None = None, **settings: Any) -> Stream:
        """Like `generate` for one prompt, but yields the text piece by piece."""
        if _is_batch(prompt):
            raise InputError("a stream has one prompt. Open one for each, or give the list to `generate`")
        job = self._instance.jobs.generation(prompt, settings, {"max_new_tokens": max_new_tokens})
        return Stream(self._instance.engine, job)

    def logits(self, token_ids: Sequence[int]) -> Logits:
        """The logits after each token, as `[tokens, vocabulary]`."""
        (job,) = self._instance.engine.finish([self._instance.jobs.scoring(token_ids)])
        return job.logits
