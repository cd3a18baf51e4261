"""Tool calls, as the model's chat template writes them.

Rendering a made-up call shows the text that the template puts round a name and its arguments. No family has a parser.
"""

import json
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from os.path import commonprefix
from typing import Any

from llguidance import LLTokenizer

from qcompile.errors import InputError
from qcompile.runtime.sampling.constraints import json_rule
from qcompile.runtime.text.chat_template import ChatTemplate
from qcompile.serve.protocol import Function

MOST_CALLS = 8
Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class CallFormat:
    """Calls read: opening, name, middle, arguments, then for each further one separator, name, ...; and ending."""

    opening: str
    middle: str
    separator: str | None
    """None if the template takes only one call."""
    ending: str

    def write(self, calls: Sequence[dict[str, Any]]) -> str:
        parts = (call["name"] + self.middle + json.dumps(call["arguments"], ensure_ascii=False) for call in calls)
        return self.opening + (self.separator or "").join(parts) + self.ending

    def signs(self, functions: Sequence[Function], tokenizer: Any) -> list[str]:
        """Text that shows that a call has begun: its tag, or, where there is none to see, all up to the name."""
        visible: str = tokenizer.decode(tokenizer.encode(self.opening, add_special_tokens=False).ids)
        tag = visible.partition("{")[0].strip(" \n[")
        return [tag] if tag else [visible.lstrip() + each.name + self.middle[:1] for each in functions]

    def grammar(self, functions: Sequence[Function], table: LLTokenizer, is_required: bool, is_single: bool) -> str:
        """For all that follows the opening. It captures each call's arguments under the number of its function."""
        more = (
            "" if is_single or not self.separator else f"({_literal(self.separator, table)} call){{0,{MOST_CALLS - 1}}}"
        )
        calls = (f"{_literal(each.name + self.middle, table)} arguments{at}" for at, each in enumerate(functions))
        rules = [f"start: call {more} {_literal(self.ending, table)}", f"call: {' | '.join(calls)}"]
        for at, function in enumerate(functions):
            rule = json_rule(_schema(function), is_lenient=not (is_required or function.strict))
            rules.append(f'arguments{at}[capture="{at}"]: {rule}')
        return "\n".join(rules)


OURS = CallFormat(
    '<tool_call>\n{"name": "', '", "arguments": ', '}\n</tool_call>\n<tool_call>\n{"name": "', "}\n</tool_call>"
)
"""For templates that have none in JSON. It is the commonest, so a model may well have seen it."""


def _schema(function: Function) -> dict[str, Any]:
    """A function that names its parameters takes no others, unless it says so."""
    schema = function.parameters or {"properties": {}}
    return {"type": "object"} | ({"additionalProperties": False} if "properties" in schema else {}) | schema


def _literal(text: str, table: LLTokenizer) -> str:
    """Write `text` in a grammar, which names special tokens by their ids."""
    special = {name: token for name, token in _special_tokens(table).items() if name in text}
    longest_first = sorted(special, key=len, reverse=True)
    parts = re.split(f"({'|'.join(map(re.escape, longest_first))})", text) if special else [text]
    return " ".join(
        f"<[{special[part]}]>" if part in special else json.dumps(part, ensure_ascii=False) for part in parts if part
    )


@lru_cache(maxsize=2)
def _special_tokens(table: LLTokenizer) -> dict[str, int]:
    tokens = filter(table.is_special_token, range(table.vocab_size))
    return {name: token for token in tokens if (name := table.decode_str([token]))}


def new_call(name: str, arguments: Any) -> dict[str, Any]:
    """Some templates insist on an id of nine letters or digits."""
    return {"id": secrets.token_hex(5)[:9], "type": "function", "function": {"name": name, "arguments": arguments}}


def format_of(template: ChatTemplate) -> CallFormat | None:
    """None unless it shows the model its tools, and writes a call's arguments as JSON after its name."""
    name, arguments, words = "probed_function", {"probed_key": "probed value"}, "probed words"
    parameters = {"type": "object", "properties": {"probed_key": {"type": "string", "description": "A key."}}}
    tools = [{"type": "function", "function": {"name": name, "description": "A probe.", "parameters": parameters}}]

    def render(**answer: Any) -> str:
        messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": ""} | answer]
        return template.render(messages, tools, is_open=False)

    def pieces(count: int) -> list[str]:
        """The text round the arguments of that many calls, or nothing if the template refuses them."""
        try:
            text = render(tool_calls=[new_call(name, arguments) for _ in range(count)])
        except InputError:
            return []
        start = len(commonprefix([before, text]))  # noqa: RUF071
        return text[start:].removesuffix(after).split(json.dumps(arguments))

    try:
        before, _, after = render(content=words).partition(words)
    except InputError:
        return None
    one, two = pieces(1), pieces(2)
    if name not in before or len(one) != 2 or one[0].count(name) != 1:
        return None
    opening, _, middle = one[0].partition(name)
    return CallFormat(opening, middle, two[1].partition(name)[0] if len(two) == 3 else None, one[1])


def in_plain_words(messages: Messages, tools: Sequence[dict[str, Any]]) -> Messages:
    """The conversation for a template that knows no tools: they, the calls and the results become text."""
    plain: Messages = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in run)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += map(_with_calls_as_text, run)
    if not tools:
        return plain
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = OURS.write([{"name": "NAME", "arguments": {"PARAMETER": "VALUE"}}])
    system = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
    guide = (
        f"You have these functions:\n<tools>\n{listed}\n</tools>\nWhen one would help, call it like this:\n{example}"
    )
    return [{"role": "system", "content": "\n\n".join([*system, guide])}, *plain]


def _with_calls_as_text(message: dict[str, Any]) -> dict[str, Any]:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return {"role": message["role"], "content": message["content"] + OURS.write(calls)} if calls else message
