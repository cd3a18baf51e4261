"""A loaded language model: what `qcompile.load` returns for the artifact of `qcompile.compile`."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from typing import Any, Literal, overload

import numpy as np

from qcompile.errors import InputError, QcompileError, located
from qcompile.runtime.engine.jobs import Generation, Result
from qcompile.runtime.engine.loop import Engine
from qcompile.runtime.instance import Instance
from qcompile.runtime.pump import Pump
from qcompile.runtime.sampling.sampler import Logits
from qcompile.runtime.serving_loop import ServingLoop, prepare_for_many_clients
from qcompile.runtime.text.answers import Piece
from qcompile.runtime.text.prompts import Prompt

Request = Prompt | Mapping[str, Any]
"""One item of a batch: a prompt, or `{"prompt": prompt, **its_own_settings}`."""
Outcome = Result | QcompileError
"""A prompt's result, or the error that takes its place."""

PROMPTS_IN_FLIGHT = 512
"""How far `generate_iter` reads ahead: more than a step decodes together, so it stays full behind a long answer."""


class Stream(Iterator[str]):
    """An iterator over pieces of text as they are made. After the last one, `result` holds the whole answer.

    With `async for`, the event loop stays free meanwhile.
    """

    def __init__(self, engine: Engine, job: Generation, find_pump: Callable[[], Pump]) -> None:
        self._job = job
        self._find_pump = find_pump
        self._pieces = _pieces(engine, job)

    def __next__(self) -> str:
        return next(piece.text for piece in self._pieces if not piece.is_reasoning)

    async def __aiter__(self) -> AsyncIterator[str]:
        job = self._job
        has_stepped = asyncio.Event()
        finishing = asyncio.create_task(self._find_pump().finish(job, has_stepped.set))
        finishing.add_done_callback(lambda _: has_stepped.set())
        try:
            while job.unread or not finishing.done():
                if not job.unread:
                    await has_stepped.wait()
                    has_stepped.clear()
                elif not (piece := job.unread.popleft()).is_reasoning:
                    yield piece.text
            await finishing
        finally:
            self.cancel()

    def with_reasoning(self) -> Iterator[tuple[str, bool]]:
        """Iterate over the reasoning as well as the text. Each piece comes with whether it is reasoning."""
        return self._pieces

    def cancel(self) -> None:
        """End the answer after the current step. Unlike `close`, it is safe in a signal handler or another thread."""
        self._job.done = True

    def close(self) -> None:
        """Stop generating. Dropping the stream does the same."""
        self._pieces.close()
        self.cancel()

    @property
    def result(self) -> Result:
        """The whole answer, once the stream has ended."""
        if not self._job.done:
            raise InputError("the stream has not ended. Read it to its end, or close it, before using `result`")
        return self._job.result()


def _pieces(engine: Engine, job: Generation) -> Generator[Piece]:
    for _ in engine.run([job]):
        while job.unread:
            yield job.unread.popleft()


def _is_batch(prompt: object) -> bool:
    """Tell a list of prompts from token ids, which are numbers, and from messages, which have a role or content."""
    if isinstance(prompt, str | bytes) or not isinstance(prompt, Sequence) or not prompt:
        return False
    first = prompt[0]
    if isinstance(first, Mapping):
        return first.keys().isdisjoint({"role", "content"})
    return isinstance(first, Sequence | np.ndarray)


def _outcome(job: Generation | QcompileError) -> Outcome:
    """Return a finished job's result or error. An error in a job's place stays there."""
    if isinstance(job, QcompileError):
        return job
    return job.error or job.result()


class Model:
    """A language model, made by `qcompile.load`. Several threads or streams may use one at once, and share its steps.

    docs/api.md lists the `settings` that its methods take.
    """

    def __init__(self, instance: Instance) -> None:
        self._instance = instance
        self.device = instance.placement.device
        self.threads = instance.threads
        self.context = instance.jobs.context
        self._pump: tuple[asyncio.AbstractEventLoop, Pump] | None = None

    # To a type checker a string is also a sequence of strings, so the order of these decides.
    # It cannot tell chat messages from a batch of dicts, so the result for a list of dicts is `Any`.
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
    ) -> Outcome | Sequence[Outcome]:
        """Answer text or chat messages, or continue token ids. A list of those gives a list of results.

        With `return_errors`, a prompt that fails gives its error in place of a result, and the others are answered.
        """
        settings["max_new_tokens"] = max_new_tokens
        is_batch = _is_batch(prompt)
        requests = prompt if is_batch else [{"prompt": prompt}]
        jobs: list[Generation | QcompileError] = []
        for number, request in enumerate(requests, 1):
            try:
                with located(f"prompt {number}") if is_batch else nullcontext():
                    jobs.append(self._job(request, settings))
            except InputError as error:
                if not return_errors:
                    raise
                jobs.append(error)

        self._run([job for job in jobs if isinstance(job, Generation)])
        outcomes = [_outcome(job) for job in jobs]
        for outcome in outcomes:
            if isinstance(outcome, QcompileError) and not return_errors:
                outcome.results = outcomes if is_batch else None
                raise outcome
        return outcomes if is_batch else outcomes[0]

    async def generate_async(self, prompt: Prompt, max_new_tokens: int | None = None, **settings: object) -> Result:
        """Answer one prompt as `generate` does, and leave the event loop free. Cancelling this ends the answer."""
        if _is_batch(prompt):
            raise InputError("`generate_async` takes one prompt. Gather a call for each: they share the model's steps")
        settings["max_new_tokens"] = max_new_tokens
        job = await asyncio.to_thread(self._instance.jobs.generation, prompt, settings)
        await self._find_pump().finish(job, job.unread.clear)
        return job.result()

    def generate_iter(
        self, prompts: Iterable[Request], max_new_tokens: int | None = None, **settings: object
    ) -> Generator[Outcome]:
        """Answer any number of prompts in bounded memory, and yield each one's result or error, in order.

        A bad shared setting is no prompt's fault, and raises at once. Closing the iterator cancels the rest.
        """
        if isinstance(prompts, str | bytes | Mapping):
            raise InputError("`generate_iter` takes several prompts. Put this one in a list, or give it to `generate`")
        settings["max_new_tokens"] = max_new_tokens
        self._instance.jobs.settings(settings)
        return self._outcomes_in_order(prompts, settings)

    def stream(self, prompt: Prompt, max_new_tokens: int | None = None, **settings: object) -> Stream:
        """Answer one prompt as `generate` does, but yield the text piece by piece."""
        if _is_batch(prompt):
            raise InputError("a stream has one prompt. Open one for each, or give the list to `generate`")
        job = self._instance.jobs.generation(prompt, settings, {"max_new_tokens": max_new_tokens})
        return Stream(self._instance.engine, job, self._find_pump)

    def tokenize(
        self,
        prompt: Prompt,
        *,
        raw: bool = False,
        system: str | None = None,
        chat_template_kwargs: Mapping[str, object] | None = None,
        reasoning_effort: str | None = None,
    ) -> list[int]:
        """Return the token ids that `generate` would feed for this prompt, even if they do not fit the context."""
        jobs = self._instance.jobs
        settings = jobs.settings({"chat_template_kwargs": chat_template_kwargs, "reasoning_effort": reasoning_effort})
        return jobs.encoder.encode(prompt, raw=raw, system=system, variables=settings.template_variables).tokens

    def logits(self, token_ids: Sequence[int]) -> Logits:
        """Return the logits after each token, as `[tokens, vocabulary]`."""
        scoring = self._instance.jobs.scoring(token_ids)
        (finished,) = self._instance.engine.finish([scoring])
        return finished.logits

    def serving_loop(self) -> ServingLoop:
        """Tune the model for clients that arrive at any time, and return the loop that a server steps for them."""
        prepare_for_many_clients(self._instance)
        return ServingLoop(self._instance.engine, self._instance.jobs)

    def _find_pump(self) -> Pump:
        """Return the pump of the running event loop."""
        loop = asyncio.get_running_loop()
        current = self._pump
        if current is None or current[0] is not loop:
            current = self._pump = (loop, Pump(ServingLoop(self._instance.engine, self._instance.jobs)))
        return current[1]

    def _job(self, request: Request, shared_settings: Mapping[str, object]) -> Generation:
        own_settings = dict(request) if isinstance(request, Mapping) else {"prompt": request}
        if "prompt" not in own_settings:
            raise InputError('it has no "prompt". Give {"prompt": ...} with any settings beside it')
        prompt = own_settings.pop("prompt")
        return self._instance.jobs.generation(prompt, shared_settings, own_settings)

    def _run(self, jobs: Sequence[Generation]) -> None:
        """Run the jobs to their ends, as one request."""
        # An interrupt's traceback may keep the generator alive, and with it the jobs.
        with closing(self._instance.engine.run(jobs, raises=False)) as steps:
            for _ in steps:
                pass

    def _outcomes_in_order(self, requests: Iterable[Request], settings: Mapping[str, object]) -> Generator[Outcome]:
        in_flight: deque[Generation | QcompileError] = deque()
        try:
            for request in requests:
                in_flight.append(self._queue(request, settings))
                if len(in_flight) == PROMPTS_IN_FLIGHT:
                    yield self._finish_oldest(in_flight)
            while in_flight:
                yield self._finish_oldest(in_flight)
        finally:
            for job in in_flight:
                if isinstance(job, Generation):
                    job.done = True

    def _queue(self, request: Request, settings: Mapping[str, object]) -> Generation | QcompileError:
        try:
            job = self._job(request, settings)
        except InputError as error:
            return error
        self._instance.engine.add(job)
        return job

    def _finish_oldest(self, in_flight: deque[Generation | QcompileError]) -> Outcome:
        oldest = in_flight[0]
        while isinstance(oldest, Generation) and not oldest.done:
            self._instance.engine.step()
        return _outcome(in_flight.popleft())
