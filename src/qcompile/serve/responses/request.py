"""Translates a request to `/v1/responses` into one to `/v1/chat/completions`."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from qcompile.files import JsonObject
from qcompile.serve.wire import RequestError, checked

_STATEFUL = ("previous_response_id", "conversation", "prompt")
_TEXT_PARTS = ("input_text", "output_text", "reasoning_text")


class _Part(Struct):
    type: str
    text: str | None = None
    image_url: str | None = None

    def for_chat(self) -> JsonObject:
        if self.type == "input_image":
            return {"type": "image_url", "image_url": {"url": self.image_url or ""}}
        return {"type": "text" if self.type in _TEXT_PARTS else self.type, "text": self.text}


class _Item(Struct):
    """An item of the input. Clients send the output back with all its fields, so unknown ones pass."""

    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: str | None = None
    content: str | list[_Part] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[_Part] | None = None


class _Function(Struct):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: JsonObject | None = None

    def for_chat(self) -> JsonObject:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema: JsonObject | None = None


class _Text(Struct):
    format: _Format = msgspec.field(default_factory=_Format)


class _Reasoning(Struct):
    effort: str | None = None


class _OwnParameters(Struct):
    """The parameters that a chat lacks, or spells otherwise."""

    input: str | Annotated[list[_Item], Meta(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=0)] | None = None
    tools: list[_Function] = []
    tool_choice: Literal["none", "auto", "required"] | _Function = "auto"
    text: _Text = msgspec.field(default_factory=_Text)
    reasoning: _Reasoning = msgspec.field(default_factory=_Reasoning)
    include: list[Literal["reasoning.encrypted_content"]] = []
    """Reasoning comes as text, which a client can send back as it is."""
    truncation: Literal["disabled"] = "disabled"
    background: bool = False
    top_logprobs: Literal[0] = 0
    n: Literal[1] = 1


def as_chat(fields: JsonObject) -> JsonObject:
    """Return the parameters of the chat that gives the same answer."""
    for name in (*_STATEFUL, "background"):
        if fields.get(name):
            message = f"this server stores nothing, so {name} cannot be used. Send the whole conversation as input"
            raise RequestError(message, code="unsupported_parameter", param=name)
    own_names = {*_OwnParameters.__struct_fields__, "messages", "logprobs"}
    own = checked({name: value for name, value in fields.items() if name in own_names}, _OwnParameters)
    messages = _messages([_Item(role="user", content=own.input)] if isinstance(own.input, str) else own.input)
    if own.instructions:
        messages.insert(0, {"role": "system", "content": own.instructions})
    format = own.text.format
    schema = {"json_schema": {"schema": format.schema or {}}} if format.type == "json_schema" else {}
    translated = {
        "messages": messages,
        "max_tokens": own.max_output_tokens,
        "tools": [tool.for_chat() for tool in own.tools],
        "tool_choice": own.tool_choice if isinstance(own.tool_choice, str) else own.tool_choice.for_chat(),
        "response_format": {"type": format.type, **schema},
        "reasoning_effort": own.reasoning.effort,
    }
    shared = {name: value for name, value in fields.items() if name not in own_names}
    return shared | {name: value for name, value in translated.items() if value is not None}


def _content(content: str | list[_Part] | None) -> str | list[JsonObject] | None:
    return [part.for_chat() for part in content] if isinstance(content, list) else content


def _messages(items: list[_Item]) -> list[JsonObject]:
    """Return the items as messages. An answer's reasoning, its text and its calls make one."""
    messages: list[JsonObject] = []

    def answer_without(*keys: str) -> JsonObject:
        """Return the last message if it is an answer that has none of these yet, or else begin one."""
        if not messages or messages[-1]["role"] != "assistant" or not messages[-1].keys().isdisjoint(keys):
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        if item.type == "function_call":
            call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
            answer_without().setdefault("tool_calls", []).append(call)
        elif item.type == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _content(item.output)})
        elif item.type == "reasoning":
            thought = item.content if isinstance(item.content, str) else "".join(_texts(item.content or []))
            answer_without("reasoning_content", "content", "tool_calls")["reasoning_content"] = thought
        elif item.role == "assistant":
            answer_without("content", "tool_calls")["content"] = _content(item.content)
        else:
            messages.append({"role": item.role, "content": _content(item.content)})
    return messages


def _texts(parts: list[_Part]) -> list[str]:
    return [part.text or "" for part in parts]
