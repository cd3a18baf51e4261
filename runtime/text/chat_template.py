"""Renders a chat template as transformers does, in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn, TypeAlias

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from qcompile.errors import InputError

Message: TypeAlias = Mapping[str, Any]
"""One turn of a chat as JSON, in OpenAI's form: a "role", a "content", and perhaps more."""

TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
"""The file in an artifact whose model has a separate template for chats with tools."""
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it is just its content."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Serve as the filter `tojson`, since Jinja's own escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


def _normalized(message: Message) -> Message:
    """Drop the keys that are None, and put any reasoning under the names that templates read."""
    given = {key: value for key, value in message.items() if value is not None}
    reasoning = next((given[key] for key in _REASONING_KEYS if key in given), None)
    if reasoning is None:
        return given
    return {"thinking": reasoning, **given, "reasoning_content": reasoning}


class ChatTemplate:
    """A model's chat template. `tool_source` is its template named `tool_use`, which takes over if there are tools."""

    def __init__(self, source: str, special_tokens: Mapping[str, str], tool_source: str | None = None) -> None:
        self.source = source
        self.has_tool_template = tool_source is not None
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        template_globals = {"raise_exception": _refuse, "strftime_now": _strftime_now, **special_tokens}
        try:
            self._template = environment.from_string(source, template_globals)
            self._tool_template = self._template
            if tool_source is not None:
                self._tool_template = environment.from_string(tool_source, template_globals)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"the chat template has an error in line {error.lineno}: {error.message}") from error

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[object] | None = None,
        is_open: bool = True,
        variables: Mapping[str, object] | None = None,
    ) -> str:
        """Return the conversation as text. An open one ends with the start of the assistant's answer."""
        variables = {"documents": None, **(variables or {})}
        template = self._template if tools is None else self._tool_template
        messages = [_normalized(message) for message in messages]
        try:
            return template.render(variables, messages=messages, add_generation_prompt=is_open, tools=tools)
        except Exception as error:  # A template can fail in any way that Python can.
            raise InputError(f"the chat template rejects these messages: {error}. Change them") from error
