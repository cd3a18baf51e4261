"""Tools for a chat template that knows none: they, the calls and the results become text."""

import json
from collections.abc import Sequence
from itertools import groupby

from qcompile.files import JsonObject
from qcompile.serve.tools.formats import FALLBACK_FORMAT


def _written(calls: Sequence[JsonObject]) -> str:
    """Write calls, each with a "name" and "arguments", as the model would."""
    format = FALLBACK_FORMAT
    parts = (call["name"] + format.middle + json.dumps(call["arguments"], ensure_ascii=False)[1:-1] for call in calls)
    return format.opening + str(format.separator).join(parts) + format.ending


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
    example = _written([{"name": "NAME", "arguments": {"PARAMETER": "VALUE"}}])
    system = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
    guide = (
        f"You have these functions:\n<tools>\n{listed}\n</tools>\nWhen one would help, call it like this:\n{example}"
    )
    return [{"role": "system", "content": "\n\n".join([*system, guide])}, *plain]


def _with_calls_as_text(message: JsonObject) -> JsonObject:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    if not calls:
        return message
    return {"role": message["role"], "content": message["content"] + _written(calls)}
