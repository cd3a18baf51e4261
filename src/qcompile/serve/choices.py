"""From a request to the jobs of each of its choices, and from those to pieces of an answer."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from qcompile.errors import InputError, located
from qcompile.runtime.engine.job_maker import JobMaker, PromptLengthError
from qcompile.runtime.engine.jobs import Generation, Logprob, Result
from qcompile.runtime.sampling.settings import Settings
from qcompile.runtime.text.prompts import EncodedPrompt
from qcompile.serve import tools
from qcompile.serve.protocol import ChatRequest, CompletionRequest, Function, RequestError, Tool
from qcompile.serve.pump import Pump

_MOST_HELD_LOGPROBS = 32
"""They go out with their text, unless so much of that is held back that writing them at once would take long."""


@dataclass
class Piece:
    text: str = ""
    logprobs: list[Logprob] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    finish_reason: str | None = None


@dataclass(frozen=True)
class Calling:
    """Makes the job that writes a choice's tool calls. A grammar holds them to their schemas."""

    maker: JobMaker
    conversation: str
    format: tools.CallFormat
    functions: Sequence[Function]
    grammar: str
    signs: Sequence[str]

    def job(self, settings: Settings, written: Result | None = None) -> Generation:
        text = self.conversation + (written.text if written else "") + self.format.opening
        left = settings.max_new_tokens - (len(written.tokens) if written else 0)
        own = msgspec.structs.replace(settings, max_new_tokens=left, stop=(), logprobs=None)
        return self.maker.continuation(self.maker.encoder.encode_rendered(text), own, self.grammar)

    def calls(self, job: Generation) -> list[dict[str, Any]]:
        """Those that it completed."""
        captures = job.constraint.captures if job.constraint else []
        return [tools.new_call(self.functions[int(at)].name, arguments.decode()) for at, arguments in captures]


@dataclass
class AnswerChoice:
    """Its first job writes text, or calls if they are required. Text that turns to a call is followed by a second."""

    job: Generation
    settings: Settings
    echo: str = ""
    calling: Calling | None = None
    results: list[Result] = field(default_factory=list)

    async def run(self, pump: Pump, emit: Callable[[Piece], None]) -> None:
        calling, calls = self.calling, list[dict[str, Any]]()
        if self.echo:
            emit(Piece(self.echo))
        if calling and not calling.signs:
            reason, calls = await self._call(pump, calling, self.job)
        else:
            reason = await self._write(pump, emit)
            if calling and self.job.stops.stopped in calling.signs:
                try:
                    job = await asyncio.to_thread(calling.job, self.settings, self.results[0])
                    job.request = self.job.request
                    reason, calls = await self._call(pump, calling, job)
                except PromptLengthError:
                    reason = "length"
        if calls:
            emit(Piece(calls=calls))
        emit(Piece(finish_reason=reason))

    async def _write(self, pump: Pump, emit: Callable[[Piece], None]) -> str:
        job = self.job

        def send() -> None:
            if job.unread or (job.done and job.logprobs) or len(job.logprobs) >= _MOST_HELD_LOGPROBS:
                emit(Piece("".join(job.unread), job.logprobs))
                job.unread.clear()
                job.logprobs = []

        await pump.finish(job, send)
        self.results.append(job.result())
        return self.results[-1].finish_reason

    async def _call(self, pump: Pump, calling: Calling, job: Generation) -> tuple[str, list[dict[str, Any]]]:
        await pump.finish(job, job.unread.clear)
        self.results.append(job.result())
        return "tool_calls" if self.results[-1].finish_reason == "stop" else "length", calling.calls(job)


class Planner:
    """Whatever is wrong with a request shows here, before any of its answer is sent."""

    def __init__(self, maker: JobMaker, defaults: Mapping[str, Any]) -> None:
        self._maker, self._defaults = maker, defaults
        try:
            self._format = tools.format_of(maker.encoder.template)
        except InputError as error:
            self._format, note = None, f"only /v1/completions will work: {error}"
        else:
            note = "the chat template has no tool calls in JSON, so any tools are described in the system prompt"
            if maker.encoder.template.has_tool_template:
                note = 'the template tool_use has no calls in JSON, so they may come as text unless they are "required"'
        if not self._format:
            logging.getLogger("qcompile").info("note: %s", note)

    def completions(self, request: CompletionRequest) -> list[AnswerChoice]:
        encoder = self._maker.encoder
        all_settings = self._settings(request)
        grammar = self._maker.grammar(all_settings[0])
        choices = []
        for prompt in request.prompts():
            encoded = encoder.encode(prompt, raw=True, system=None)
            echo = "" if not request.echo else prompt if isinstance(prompt, str) else encoder.tokenizer.decode(prompt)
            for settings in all_settings:
                choices.append(AnswerChoice(self._maker.continuation(encoded, settings, grammar), settings, echo))
        return choices

    def chat(self, request: ChatRequest) -> list[AnswerChoice]:
        messages = [message.for_template() for message in request.messages]
        listed = [_described(tool.function) for tool in request.tools if request.tool_choice != "none"]
        template = self._maker.encoder.template
        if self._format or (listed and template.has_tool_template):
            conversation = template.render(messages, listed or None)
        else:
            conversation = template.render(tools.in_plain_words(messages, listed))
        prompt = self._maker.encoder.encode_rendered(conversation)
        all_settings = self._settings(request)
        grammar = self._maker.grammar(all_settings[0])
        calling = self._calling(request, conversation, all_settings[0].cache_salt)
        return [
            AnswerChoice(self._first_job(prompt, each, grammar, calling), each, calling=calling)
            for each in all_settings
        ]

    def _settings(self, request: ChatRequest | CompletionRequest) -> list[Settings]:
        """Those of each choice for one prompt. They differ only in their seeds."""
        shared = self._maker.settings(self._defaults, request.shared_settings())
        return [msgspec.structs.replace(shared, seed=request.seed_of(choice)) for choice in range(request.n)]

    def _first_job(
        self, prompt: EncodedPrompt, settings: Settings, grammar: str | None, calling: Calling | None
    ) -> Generation:
        if not calling:
            return self._maker.continuation(prompt, settings, grammar)
        if not calling.signs:
            return calling.job(settings)
        if grammar:
            message = (
                'an answer that is held to a format cannot turn to a call. Set tool_choice to "none" or "required"'
            )
            raise RequestError(message, param="tool_choice")
        watching = msgspec.structs.replace(settings, stop=(*settings.stop, *calling.signs))
        return self._maker.continuation(prompt, watching, None)

    def _calling(self, request: ChatRequest, conversation: str, cache_salt: str | None) -> Calling | None:
        choice, functions = request.tool_choice, [tool.function for tool in request.tools]
        if len({each.name for each in functions}) < len(functions):
            raise RequestError("two tools have the same name. Rename one", param="tools")
        if choice == "none" or (choice == "auto" and not functions):
            return None
        if isinstance(choice, Tool):
            functions = [each for each in functions if each.name == choice.function.name]
        if not functions:
            raise RequestError("tool_choice asks for a tool that is not in tools. Add it", param="tool_choice")
        format, is_required = self._format or tools.OURS, choice != "auto"
        is_single = isinstance(choice, Tool) or not request.parallel_tool_calls
        with located("tools"):
            grammar = format.grammar(functions, self._maker.token_table, is_required, is_single)
            self._maker.constraint(grammar, cache_salt)
        signs = [] if is_required else format.signs(functions, self._maker.encoder.tokenizer)
        return Calling(self._maker, conversation, format, functions, grammar, signs)


def _described(function: Function) -> dict[str, Any]:
    fields = {"name": function.name, "description": function.description or "", "parameters": function.parameters or {}}
    return {"type": "function", "function": fields}
