"""Turns a request into its choices. Whatever is wrong with it shows here, before any of its answer is sent."""

import logging
from collections.abc import Mapping

import msgspec

from qcompile.errors import InputError, located
from qcompile.files import JsonObject
from qcompile.runtime.engine.job_maker import JobMaker
from qcompile.runtime.engine.jobs import Generation, PromptScoring
from qcompile.runtime.images.pictures import Picture
from qcompile.runtime.sampling.loosening import enforceable
from qcompile.runtime.sampling.schemas import bare_schema
from qcompile.runtime.sampling.settings import Settings
from qcompile.runtime.text.prompts import EncodedPrompt
from qcompile.serve.choices import AnswerChoice, ToolCalling
from qcompile.serve.protocol import ChatRequest, CompletionRequest, Function, Request, Tool
from qcompile.serve.tools.formats import FALLBACK_FORMAT, CallFormat, format_of
from qcompile.serve.tools.grammar import calls_grammar
from qcompile.serve.tools.parameters import Parameters
from qcompile.serve.tools.plain_words import in_plain_words
from qcompile.serve.wire import RequestError


def _call_format(maker: JobMaker) -> CallFormat | None:
    """Return the chat template's format of tool calls. If it has none, log what that means for clients."""
    try:
        template = maker.encoder.template
        call_format = format_of(template, maker.encoder.response_template, maker.encoder.thinking, maker.end_tokens())
    except InputError as error:
        note = f"only /v1/completions will work: {error}"
    else:
        if call_format:
            return call_format
        if template.has_tool_template:
            note = 'the template tool_use has no known syntax of calls, so they may come as text unless "required"'
        else:
            note = (
                "the chat template has no tool calls in a known syntax, so any tools are described in the system prompt"
            )
    logging.getLogger("qcompile").info("note: %s", note)
    return None


class Planner:
    """Makes each choice's first job. A request's own settings override the `defaults`."""

    def __init__(self, maker: JobMaker, defaults: Mapping[str, object]) -> None:
        self._maker = maker
        self._defaults = defaults
        self._format = _call_format(maker)

    def completions(self, request: CompletionRequest) -> list[AnswerChoice]:
        """Return the `n` choices of the first prompt, then those of the second, and so on."""
        encoder = self._maker.encoder
        all_settings = self._settings(request)
        grammar = self._maker.grammar(all_settings[0])
        choices = []
        for prompt in request.prompts():
            encoded = encoder.encode(prompt, raw=True, system=None)
            echo = ""
            if request.echo:
                echo = prompt if isinstance(prompt, str) else encoder.require_tokenizer().decode(prompt)
            for settings in all_settings:
                job = self._maker.continuation(encoded, settings, grammar)
                scoring = None
                if request.echo and settings.logprobs is not None:
                    scoring = PromptScoring(encoded.tokens, settings.logprobs, job.cache_salt)
                choices.append(AnswerChoice(job, settings, echo=echo, scoring=scoring))
        return choices

    def chat(self, request: ChatRequest) -> list[AnswerChoice]:
        """Return the request's `n` choices."""
        all_settings = self._settings(request)
        conversation, pictures = self._rendered(request, all_settings[0].template_variables)
        prompt = self._maker.encoder.encode_rendered(conversation, pictures)
        grammar = self._maker.grammar(all_settings[0])
        calling = self._calling(request, conversation, prompt, all_settings[0].cache_salt)
        choices = []
        for settings in all_settings:
            job = self._first_job(prompt, settings, grammar, calling)
            choices.append(AnswerChoice(job, settings, calling=calling))
        return choices

    def chat_tokens(self, request: ChatRequest) -> list[int]:
        """Return the prompt that `chat` would answer."""
        rendered = self._rendered(request, self._settings(request)[0].template_variables)
        return self._maker.encoder.encode_rendered(*rendered).tokens

    def _rendered(self, request: ChatRequest, variables: Mapping[str, object]) -> tuple[str, list[Picture]]:
        """Put the messages, and the tools that may be called, through the chat template."""
        messages = [message.for_template() for message in request.messages]
        offered = [] if request.tool_choice == "none" else request.tools
        described = [_described(tool.function) for tool in offered]
        encoder = self._maker.encoder
        if self._format or (described and encoder.template.has_tool_template):
            return encoder.render(messages, variables, described or None)
        return encoder.render(in_plain_words(messages, described), variables)

    def _settings(self, request: Request) -> list[Settings]:
        """Return the settings of each choice for one prompt. They differ only in their seeds."""
        shared = self._maker.settings(self._defaults, request.shared_settings())
        if shared.json_schema is not None:
            schema = enforceable(bare_schema(shared.json_schema), "response_format")
            shared = msgspec.structs.replace(shared, json_schema=dict(schema))
        return [msgspec.structs.replace(shared, seed=request.seed_of(choice)) for choice in range(request.n)]

    def _first_job(
        self, prompt: EncodedPrompt, settings: Settings, grammar: str | None, calling: ToolCalling | None
    ) -> Generation:
        if not calling:
            return self._maker.continuation(prompt, settings, grammar)
        if calling.is_first:
            return calling.job(settings)
        return self._maker.continuation(prompt, settings, grammar, calling.triggers, must_call=calling.is_required)

    def _calling(
        self, request: ChatRequest, conversation: str, prompt: EncodedPrompt, cache_salt: str | None
    ) -> ToolCalling | None:
        """Return how the answer may call tools, or None if it may not."""
        offered = _callable_functions(request)
        if not offered:
            return None
        maker = self._maker
        call_format = self._format or FALLBACK_FORMAT
        is_required = request.tool_choice != "auto"
        is_single = isinstance(request.tool_choice, Tool) or not request.parallel_tool_calls
        with located("tools"):
            functions = {function.name: Parameters.of(function) for function in offered}
            grammar = calls_grammar(call_format, functions, maker.token_table, is_single=is_single)
            maker.constraint([grammar], cache_salt)  # Compiling it finds a bad schema.
        return ToolCalling(
            maker=maker,
            conversation=conversation,
            pictures=prompt.pictures,
            format=call_format,
            functions=functions,
            grammar=grammar,
            triggers=call_format.triggers(list(functions), maker.encoder.require_tokenizer(), prompt.thinking),
            is_required=is_required,
            is_first=is_required and not prompt.thinking,
        )


def _callable_functions(request: ChatRequest) -> list[Function]:
    """Return the functions that `tool_choice` leaves the answer."""
    choice = request.tool_choice
    functions = [tool.function for tool in request.tools]
    if len({function.name for function in functions}) < len(functions):
        raise RequestError("two tools have the same name. Rename one", param="tools")
    if choice == "none" or (choice == "auto" and not functions):
        return []
    if isinstance(choice, Tool):
        functions = [function for function in functions if function.name == choice.function.name]
    if not functions:
        raise RequestError("tool_choice asks for a tool that is not in tools. Add it", param="tool_choice")
    return functions


def _described(function: Function) -> JsonObject:
    """Return a tool as chat templates read it."""
    fields = {"name": function.name, "description": function.description or "", "parameters": function.parameters or {}}
    return {"type": "function", "function": fields}
