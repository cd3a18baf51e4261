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

from llguidance import LLTokenizer
from tokenizers import Tokenizer

from qcompile.errors import InputError
from qcompile.files import JsonObject
from qcompile.runtime.sampling.constraints import json_rule
from qcompile.runtime.text.chat_template import ChatTemplate
from qcompile.serve.protocol import Function

MOST_CALLS = 8


@dataclass(frozen=True)
class CallFormat:
    """The text that a template puts round tool calls.

    Two calls read: opening, name, middle, arguments, separator, name, middle, arguments, ending.
    """

    opening: str
    middle: str
    separator: str | None
    """None if the template takes only one call."""
    ending: str

    def write(self, calls: Sequence[JsonObject]) -> str:
        """Write calls, each with a "name" and "arguments", as the model would."""
        parts = (call["name"] + self.middle + json.dumps(call["arguments"], ensure_ascii=False) for call in calls)
        return self.opening + (self.separator or "").join(parts) + self.ending

    def triggers(self, functions: Sequence[Function], tokenizer: Tokenizer) -> list[str]:
        """Return the texts that show that a call has begun: its tag, or, if none is visible, all up to the name."""
        opening_tokens = tokenizer.encode(self.opening, add_special_tokens=False).ids
        visible: str = tokenizer.decode(opening_tokens)
        tag = visible.partition("{")[0].strip(" \n[")
        if tag:
            return [tag]
        return [visible.lstrip() + function.name + self.middle[:1] for function in functions]

    def grammar(self, functions: Sequence[Function], table: LLTokenizer, is_required: bool, is_single: bool) -> str:
        """Return the grammar of all that follows the opening.

        It captures each call's arguments under the index of its function.
        """
        more_calls = ""
        if self.separator and not is_single:
            more_calls = f"({_literal(self.separator, table)} call){{0,{MOST_CALLS - 1}}}"
        calls = []
        argument_rules = []
        for index, function in enumerate(functions):
            calls.append(f"{_literal(function.name + self.middle, table)} arguments{index}")
            rule = json_rule(_schema(function), is_lenient=not (is_required or function.strict))
            argument_rules.append(f'arguments{index}[capture="{index}"]: {rule}')
        rules = [
            f"start: call {more_calls} {_literal(self.ending, table)}",
            f"call: {' | '.join(calls)}",
            *argument_rules,
        ]
        return "\n".join(rules)


FALLBACK_FORMAT = CallFormat(
    opening='<tool_call>\n{"name": "',
    middle='", "arguments": ',
    separator='}\n</tool_call>\n<tool_call>\n{"name": "',
    ending="}\n</tool_call>",
)
"""The format for templates that have none in JSON. It is the commonest, so a model may well have seen it."""


def _schema(function: Function) -> JsonObject:
    """Return the schema of a function's arguments. One that names its parameters takes no others, unless it says so."""
    schema = function.parameters or {"properties": {}}
    defaults: JsonObject = {"type": "object"}
    if "properties" in schema:
        defaults["additionalProperties"] = False
    return defaults | schema


def _literal(text: str, table: LLTokenizer) -> str:
    """Write `text` in a grammar, which names special tokens by their ids."""
    special = {name: token for name, token in _special_tokens(table).items() if name in text}
    longest_first = sorted(special, key=len, reverse=True)
    parts = re.split(f"({'|'.join(map(re.escape, longest_first))})", text) if special else [text]
    terminals = []
    for part in parts:
        if part in special:
            terminals.append(f"<[{special[part]}]>")
        elif part:
            terminals.append(json.dumps(part, ensure_ascii=False))
    return " ".join(terminals)


@lru_cache(maxsize=2)
def _special_tokens(table: LLTokenizer) -> dict[str, int]:
    tokens = filter(table.is_special_token, range(table.vocab_size))
    by_name = {table.decode_str([token]): token for token in tokens}
    by_name.pop("", None)
    return by_name


def new_call(name: str, arguments: str | JsonObject) -> JsonObject:
    """Make a call in OpenAI's form. Some templates insist on an id of nine letters or digits."""
    return {"id": secrets.token_hex(5)[:9], "type": "function", "function": {"name": name, "arguments": arguments}}


def format_of(template: ChatTemplate) -> CallFormat | None:
    """Find how a template writes calls.

    The result is None unless it shows the model its tools, and writes a call's arguments as JSON after its name.
    """
    name = "probed_function"
    arguments = {"probed_key": "probed value"}
    words = "probed words"
    parameters = {"type": "object", "properties": {"probed_key": {"type": "string", "description": "A key."}}}
    tools = [{"type": "function", "function": {"name": name, "description": "A probe.", "parameters": parameters}}]

    def render(**answer: object) -> str:
        messages: list[JsonObject] = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", **answer}]
        return template.render(messages, tools, is_open=False)

    def text_around(count: int) -> list[str]:
        """Return the text round the arguments of that many calls, or nothing if the template refuses them."""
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
    around_one = text_around(1)
    around_two = text_around(2)
    if name not in before or len(around_one) != 2 or around_one[0].count(name) != 1:
        return None
    opening, _, middle = around_one[0].partition(name)
    separator = around_two[1].partition(name)[0] if len(around_two) == 3 else None
    return CallFormat(opening=opening, middle=middle, separator=separator, ending=around_one[1])


def in_plain_words(messages: list[JsonObject], tools: Sequence[JsonObject]) -> list[JsonObject]:
    """Rewrite a conversation for a template that knows no tools: they, the calls and the results become text."""
    plain: list[JsonObject] = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in run)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += map(_with_calls_as_text, run)
    if not tools:
        return plain
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = FALLBACK_FORMAT.write([{"name": "NAME", "arguments": {"PARAMETER": "VALUE"}}])
    system = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
    guide = (
        f"You have these functions:\n<tools>\n{listed}\n</tools>\nWhen one would help, call it like this:\n{example}"
    )
    return [{"role": "system", "content": "\n\n".join([*system, guide])}, *plain]


def _with_calls_as_text(message: JsonObject) -> JsonObject:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    if not calls:
        return message
    return {"role": message["role"], "content": message["content"] + FALLBACK_FORMAT.write(calls)}
