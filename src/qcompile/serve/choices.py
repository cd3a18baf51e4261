"""Runs the jobs of one of a request's choices, and turns what they write into pieces of an answer."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import msgspec

from qcompile.files import JsonObject
from qcompile.runtime.engine.job_maker import JobMaker, PromptLengthError
from qcompile.runtime.engine.jobs import Generation, Logprob, Result
from qcompile.runtime.sampling.settings import Settings
from qcompile.serve import tools
from qcompile.serve.protocol import Function
from qcompile.serve.pump import Pump

_MOST_HELD_LOGPROBS = 32
"""Logprobs go out with their text, unless so much of that is held back that writing them at once would take long."""


@dataclass
class Piece:
    """What a choice adds to its answer at one time. A stream sends each as a chunk."""

    text: str = ""
    logprobs: list[Logprob] = field(default_factory=list)
    calls: list[JsonObject] = field(default_factory=list)
    finish_reason: str | None = None


@dataclass(frozen=True)
class ToolCalling:
    """Makes the job that writes a choice's tool calls. A grammar holds them to their schemas."""

    maker: JobMaker
    conversation: str
    """The prompt, as the chat template rendered it."""
    format: tools.CallFormat
    functions: Sequence[Function]
    grammar: str
    triggers: Sequence[str]
    """The texts by which an answer turns to a call. There are none if it must be one from the start."""

    @property
    def is_required(self) -> bool:
        return not self.triggers

    def job(self, settings: Settings, written: Result | None = None) -> Generation:
        """Make the job, to follow any text that the choice has `written`."""
        text = self.conversation
        tokens_left = settings.max_new_tokens
        if written:
            text += written.text
            tokens_left -= len(written.tokens)
        prompt = self.maker.encoder.encode_rendered(text + self.format.opening)
        call_settings = msgspec.structs.replace(settings, max_new_tokens=tokens_left, stop=(), logprobs=None)
        return self.maker.continuation(prompt, call_settings, self.grammar)

    def completed_calls(self, job: Generation) -> list[JsonObject]:
        """Return the calls that a job wrote to their ends."""
        captures = job.constraint.captures if job.constraint else []
        calls = []
        for function_index, arguments in captures:
            function = self.functions[int(function_index)]
            calls.append(tools.new_call(function.name, arguments.decode()))
        return calls


@dataclass
class AnswerChoice:
    """One of the answers that a request asks for.

    Its first job writes text, or calls if they are required. Text that turns to a call is followed by a second job.
    """

    job: Generation
    settings: Settings
    echo: str = ""
    calling: ToolCalling | None = None
    results: list[Result] = field(default_factory=list)
    """The result of each job that has ended."""

    async def run(self, pump: Pump, emit: Callable[[Piece], None]) -> None:
        """Run its jobs, and `emit` each piece. The last one has the finish reason."""
        calling = self.calling
        if self.echo:
            emit(Piece(self.echo))
        if calling and calling.is_required:
            reason = await self._write_calls(pump, emit, calling, self.job)
        else:
            reason = await self._write_text(pump, emit)
            if calling and self.job.stops.stopped in calling.triggers:
                try:
                    job = await asyncio.to_thread(calling.job, self.settings, self.results[0])
                    job.request = self.job.request
                    reason = await self._write_calls(pump, emit, calling, job)
                except PromptLengthError:
                    reason = "length"
        emit(Piece(finish_reason=reason))

    async def _write_text(self, pump: Pump, emit: Callable[[Piece], None]) -> str:
        """Run the first job, emit its text as it comes, and return the finish reason."""
        job = self.job

        def emit_new_text() -> None:
            if job.unread or (job.done and job.logprobs) or len(job.logprobs) >= _MOST_HELD_LOGPROBS:
                emit(Piece(text="".join(job.unread), logprobs=job.logprobs))
                job.unread.clear()
                job.logprobs = []

        await pump.finish(job, emit_new_text)
        result = job.result()
        self.results.append(result)
        return result.finish_reason

    async def _write_calls(
        self, pump: Pump, emit: Callable[[Piece], None], calling: ToolCalling, job: Generation
    ) -> str:
        """Run a job of `calling`, emit its calls at the end, and return the finish reason."""
        await pump.finish(job, job.unread.clear)
        result = job.result()
        self.results.append(result)
        if calls := calling.completed_calls(job):
            emit(Piece(calls=calls))
        return "tool_calls" if result.finish_reason == "stop" else "length"
