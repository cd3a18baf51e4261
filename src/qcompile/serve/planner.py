"""Turns a request into its choices. Whatever is wrong with it shows here, before any of its answer is sent."""

import logging
from collections.abc import Mapping

import msgspec

from qcompile.errors import InputError, located
from qcompile.files import JsonObject
from qcompile.runtime.engine.job_maker import JobMaker
from qcompile.runtime.engine.jobs import Generation
from qcompile.runtime.sampling.settings import Settings
from qcompile.runtime.text.prompts import EncodedPrompt
from qcompile.serve import tools
from qcompile.serve.choices import AnswerChoice, ToolCalling
from qcompile.serve.protocol import ChatRequest, CompletionRequest, Function, Request, RequestError, Tool


def _call_format(maker: JobMaker) -> tools.CallFormat | None:
    """Return the chat template's format of tool calls. If it has none, log what that means for clients."""
    try:
        template = maker.encoder.template
        call_format = tools.format_of(template)
    except InputError as error:
        note = f"only /v1/completions will work: {error}"
    else:
        if call_format:
            return call_format
        if template.has_tool_template:
            note = 'the template tool_use has no calls in JSON, so they may come as text unless they are "required"'
        else:
            note = "the chat template has no tool calls in JSON, so any tools are described in the system prompt"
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
                choices.append(AnswerChoice(job, settings, echo=echo))
        return choices

    def chat(self, request: ChatRequest) -> list[AnswerChoice]:
        """Return the request's `n` choices."""
        conversation = self._rendered(request)
        prompt = self._maker.encoder.encode_rendered(conversation)
        all_settings = self._settings(request)
        grammar = self._maker.grammar(all_settings[0])
        calling = self._calling(request, conversation, all_settings[0].cache_salt)
        choices = []
        for settings in all_settings:
            job = self._first_job(prompt, settings, grammar, calling)
            choices.append(AnswerChoice(job, settings, calling=calling))
        return choices

    def _rendered(self, request: ChatRequest) -> str:
        """Put the messages, and the tools that may be called, through the chat template."""
        messages = [message.for_template() for message in request.messages]
        offered = [] if request.tool_choice == "none" else request.tools
        described = [_described(tool.function) for tool in offered]
        template = self._maker.encoder.template
        if self._format or (described and template.has_tool_template):
            return template.render(messages, described or None)
        return template.render(tools.in_plain_words(messages, described))

    def _settings(self, request: Request) -> list[Settings]:
        """Return the settings of each choice for one prompt. They differ only in their seeds."""
        shared = self._maker.settings(self._defaults, request.shared_settings())
        return [msgspec.structs.replace(shared, seed=request.seed_of(choice)) for choice in range(request.n)]

    def _first_job(
        self, prompt: EncodedPrompt, settings: Settings, grammar: str | None, calling: ToolCalling | None
    ) -> Generation:
        if not calling:
            return self._maker.continuation(prompt, settings, grammar)
        if calling.is_required:
            return calling.job(settings)
        if grammar:
            message = (
                'an answer that is held to a format cannot turn to a call. Set tool_choice to "none" or "required"'
            )
            raise RequestError(message, param="tool_choice")
        until_a_call = msgspec.structs.replace(settings, stop=(*settings.stop, *calling.triggers))
        return self._maker.continuation(prompt, until_a_call, None)

    def _calling(self, request: ChatRequest, conversation: str, cache_salt: str | None) -> ToolCalling | None:
        """Return how the answer may call tools, or None if it may not."""
        choice = request.tool_choice
        functions = [tool.function for tool in request.tools]
        if len({function.name for function in functions}) < len(functions):
            raise RequestError("two tools have the same name. Rename one", param="tools")
        if choice == "none" or (choice == "auto" and not functions):
            return None
        if isinstance(choice, Tool):
            functions = [function for function in functions if function.name == choice.function.name]
        if not functions:
            raise RequestError("tool_choice asks for a tool that is not in tools. Add it", param="tool_choice")

        call_format = self._format or tools.FALLBACK_FORMAT
        is_required = choice != "auto"
        is_single = isinstance(choice, Tool) or not request.parallel_tool_calls
        with located("tools"):
            grammar = call_format.grammar(functions, self._maker.token_table, is_required, is_single)
            self._maker.constraint(grammar, cache_salt)  # Compiling it finds a bad schema.
        triggers = [] if is_required else call_format.triggers(functions, self._maker.encoder.require_tokenizer())
        return ToolCalling(
            maker=self._maker,
            conversation=conversation,
            format=call_format,
            functions=functions,
            grammar=grammar,
            triggers=triggers,
        )


def _described(function: Function) -> JsonObject:
    """Return a tool as chat templates read it."""
    fields = {"name": function.name, "description": function.description or "", "parameters": function.parameters or {}}
    return {"type": "function", "function": fields}
