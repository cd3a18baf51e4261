"""How a model writes tool calls. Its chat template shows that on made-up ones, so no family has a parser."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any, Literal

from tokenizers import Tokenizer

from qcompile.errors import InputError
from qcompile.files import JsonObject
from qcompile.runtime.text.chat_template import ChatTemplate
from qcompile.runtime.text.marks import marks_for
from qcompile.runtime.text.response_template import find_part
from qcompile.runtime.text.thinking import Thinking, common_start

ANY_ID = "probedid0"
"""Stands in a format for a call's id, which some models write themselves: nine letters or digits."""
_NAME = "probed_function"
_STRINGS = {"probed_a": "probed first", "probed_b": "probed second"}
_NUMBER = 70707


@dataclass(frozen=True, kw_only=True)
class ArgumentSyntax:
    """An argument reads: before_key, key, before_value, value, after_value. The defaults are JSON's."""

    values: Literal["json", "bare", "quoted"] = "json"
    """JSON; JSON, but for a string, which stands as it is; or JSON with bare keys, and strings in `quote`."""
    before_key: str = '"'
    before_value: str = '": '
    after_value: str = ""
    between: str = ", "
    quote: str = ""


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """Two calls read: opening, name, middle, arguments, separator, name, middle, arguments, ending."""

    opening: str
    middle: str
    separator: str | None
    """None if the template takes only one call."""
    ending: str
    arguments: ArgumentSyntax = ArgumentSyntax()

    def triggers(self, names: Sequence[str], tokenizer: Tokenizer, thinking: Thinking | None) -> list[str]:
        """Return the texts that show that a call has begun: its first token or tag, or else all up to the name."""
        marks = marks_for((self.opening,), tokenizer)
        opening = marks.marked(self.opening).strip()
        if opening and not marks.visible(opening[0]):
            return [marks.spelt_out(opening[0])]
        tag = self.opening.lstrip("\n").partition("{")[0].partition("\n")[0].rstrip(" [")
        if not tag.strip():
            return [self.opening.lstrip() + name + self.middle[:1] for name in names]
        if thinking and thinking.header:  # gpt-oss may name its channel before the tool, or after it.
            return [tag, self.middle.partition(" ")[0] + tag]
        return [tag]


def _json_in_tags(opening: str, closing: str) -> CallFormat:
    start = f'{opening}\n{{"name": "'
    end = f"}}}}\n{closing}"
    return CallFormat(opening=start, middle='", "arguments": {', separator=f"{end}\n{start}", ending=end)


FALLBACK_FORMAT = _json_in_tags("<tool_call>", "</tool_call>")
"""The format for templates that have none. It is the commonest, so a model may well have seen it."""


def new_call(name: str, arguments: str | JsonObject) -> JsonObject:
    """Make a call in OpenAI's form. Some templates insist on an id of nine letters or digits."""
    return {"id": secrets.token_hex(5)[:9], "type": "function", "function": {"name": name, "arguments": arguments}}


def format_of(
    template: ChatTemplate,
    response_template: Mapping[str, Any] | None,
    thinking: Thinking | None,
    end_tokens: Sequence[str],
) -> CallFormat | None:
    """Find how a model writes calls, without any reasoning before them, or the `end_tokens` after.

    The result is None unless the template shows the model its tools, and it or the response template has the calls.
    """
    try:
        probe = _Probe(template)
    except InputError:
        return None
    if not probe.shows_tools:
        return None
    format = probe.format()
    if format is None:
        part = find_part(response_template, "tool_calls")
        return _json_in_tags(part.opening, part.closing) if part and part.is_plain_json else None
    ending = format.ending
    for token in end_tokens:
        ending = ending.partition(token)[0]
    opening = format.opening.rpartition(thinking.closing)[2] if thinking else format.opening
    return replace(format, opening=opening, ending=ending)


class _Probe:
    """Renders made-up calls."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        words = "probed words"
        self._before, _, self._after = self._render(content=words).partition(words)
        self.shows_tools = _NAME in self._before

    def _render(self, **answer: object) -> str:
        properties = {key: {"type": "string", "description": "A key."} for key in _STRINGS}
        function = {
            "name": _NAME,
            "description": "A probe.",
            "parameters": {"type": "object", "properties": properties},
        }
        messages: list[JsonObject] = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", **answer}]
        return self._template.render(messages, [{"type": "function", "function": function}], is_open=False)

    def _around(self, arguments: JsonObject, count: int = 1) -> list[str]:
        """Return the texts round the names, keys and values of that many calls, or none if the template refuses."""
        try:
            text = self._render(tool_calls=[new_call(_NAME, arguments) | {"id": ANY_ID}] * count)
        except InputError:
            return []
        start = common_start(self._before, text)
        known = [_NAME, *arguments, *map(str, arguments.values())]
        return re.split("|".join(known), text[start:].removesuffix(self._after))

    def format(self) -> CallFormat | None:
        around_one = self._around(_STRINGS)
        around_number = self._around(dict.fromkeys(_STRINGS, _NUMBER))
        if len(around_one) != 6 or len(around_number) != 6:
            return None
        opening, after_name, before_string, after_string, _, last = around_one
        _, _, before_number, after_number, _, _ = around_number
        syntax = _syntax(before_string, before_number, after_number, last)
        if syntax is None:
            return None

        end_of_string = after_string.removesuffix(syntax.between + syntax.before_key)
        around_two = self._around(_STRINGS, count=2)
        return CallFormat(
            opening=opening,
            middle=after_name.removesuffix(syntax.before_key),
            separator=around_two[5].removeprefix(end_of_string) if len(around_two) == 11 else None,
            ending=last.removeprefix(end_of_string),
            arguments=syntax,
        )


def _syntax(before_string: str, before_number: str, after_number: str, last: str) -> ArgumentSyntax | None:
    """Tell the syntax from the texts before a value, between a number and the next key, and after the last value."""
    quote = before_string.removeprefix(before_number)
    if quote == '"' and before_number.strip() == '":':
        return ArgumentSyntax(before_value=before_number, between=after_number.removesuffix('"'))
    if quote and before_number == ":" and len(json.dumps(quote)) > len('"?"'):
        return ArgumentSyntax(values="quoted", before_key="", before_value=":", between=after_number, quote=quote)
    closing_tag, found, _ = commonprefix([after_number, last]).rpartition(">")  # noqa: RUF071
    if quote or not found:
        return None
    after_value = closing_tag + found
    before_key = after_number.removeprefix(after_value)
    return ArgumentSyntax(
        values="bare", before_key=before_key, before_value=before_number, after_value=after_value, between=""
    )
