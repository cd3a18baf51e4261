"""Runs the jobs of one of a request's choices, and turns what they write into pieces of an answer."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import msgspec

from qcompile.files import JsonObject
from qcompile.runtime.engine.job_maker import JobMaker, PromptLengthError
from qcompile.runtime.engine.jobs import Generation, Logprob, PromptScoring, Result
from qcompile.runtime.images.pictures import Picture
from qcompile.runtime.pump import Pump
from qcompile.runtime.sampling.settings import Settings
from qcompile.serve.tools.formats import CallFormat
from qcompile.serve.tools.parameters import Parameters
from qcompile.serve.tools.reading import read_calls

_MOST_HELD_LOGPROBS = 32
"""Logprobs go out with their text, unless so much of that is held back that writing them at once would take long."""


@dataclass
class Piece:
    """What a choice adds to its answer at one time. A stream sends each as a chunk."""

    text: str = ""
    reasoning: str = ""
    logprobs: list[Logprob] = field(default_factory=list)
    calls: list[JsonObject] = field(default_factory=list)
    finish_reason: str | None = None
    first_token: int | None = None
    """That of an echoed prompt, whose other tokens have the `logprobs`."""


@dataclass(frozen=True)
class ToolCalling:
    """Makes the job that writes a choice's tool calls. A grammar holds them to their schemas."""

    maker: JobMaker
    conversation: str
    """The prompt, as the chat template rendered it."""
    pictures: Sequence[Picture]
    format: CallFormat
    functions: Mapping[str, Parameters]
    grammar: str
    triggers: Sequence[str]
    """The texts by which an answer turns to a call."""
    is_required: bool
    is_first: bool
    """Whether the calls come first: they are required, and there is no reasoning to wait for."""

    def job(self, settings: Settings, written: str = "", written_tokens: int = 0) -> Generation:
        """Make the job, to follow what the choice has `written`."""
        opening = self.format.opening
        if written[-1:].isspace():  # The model has set the call apart already.
            opening = opening.lstrip()
        prompt = self.maker.encoder.encode_rendered(
            self.conversation + written + opening, self.pictures, may_think=False
        )
        tokens_left = settings.max_new_tokens - written_tokens
        call_settings = msgspec.structs.replace(settings, max_new_tokens=tokens_left, stop=(), logprobs=None)
        return self.maker.continuation(prompt, call_settings, self.grammar)

    def completed_calls(self, tokens: Sequence[int]) -> list[JsonObject]:
        """Return the calls that a job wrote to their ends."""
        tokenizer = self.maker.encoder.require_tokenizer()
        return read_calls(tokens, self.format, self.functions, tokenizer, self.maker.token_table)


@dataclass
class AnswerChoice:
    """One of the answers that a request asks for.

    Its first job writes any reasoning and text, and a second one any calls that follow. Calls alone need only one.
    """

    job: Generation
    settings: Settings
    echo: str = ""
    scoring: PromptScoring | None = None
    """The job that finds the logprobs of the echoed prompt."""
    calling: ToolCalling | None = None
    results: list[Result] = field(default_factory=list)
    """The result of each job that has ended."""

    async def run(self, pump: Pump, emit: Callable[[Piece], None]) -> None:
        """Run its jobs, and `emit` each piece. The last one has the finish reason."""
        calling = self.calling
        if self.scoring:
            self.scoring.request = self.job.request
            await pump.finish(self.scoring, lambda: None)
            emit(Piece(self.echo, logprobs=self.scoring.logprobs, first_token=self.job.tokens[0]))
        elif self.echo:
            emit(Piece(self.echo))
        if calling and calling.is_first:
            reason = await self._write_calls(pump, emit, calling, self.job)
        else:
            reason = await self._write_text(pump, emit)
            if calling and self.job.reader.is_call:
                try:
                    written = self.job.reader.written
                    job = await asyncio.to_thread(calling.job, self.settings, written, len(self.results[0].tokens))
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
                text = "".join(piece.text for piece in job.unread if not piece.is_reasoning)
                reasoning = "".join(piece.text for piece in job.unread if piece.is_reasoning)
                emit(Piece(text=text, reasoning=reasoning, logprobs=job.logprobs))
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
        if calls := calling.completed_calls(result.tokens):
            emit(Piece(calls=calls))
        return "tool_calls" if result.finish_reason == "stop" else "length"
