"""Finds the tags that a model puts round its reasoning, by rendering a made-up answer with its chat template."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from qcompile.errors import InputError
from qcompile.runtime.text.chat_template import ChatTemplate, Message
from qcompile.runtime.text.response_template import find_part

_COMMON_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
"""For a template that names its tags, but never writes reasoning back into a prompt."""
_TAG = re.compile(r"<[^<>]*>|\[[^][]*\]")
_UNFINISHED_TAG = re.compile(r"[<\[][^\s<>\[\]]*\Z")
_THOUGHT = "probed thought"
_WORDS = "probed words"
_QUESTION = {"role": "user", "content": "?"}
_CALL = {"id": "probedid0", "type": "function", "function": {"name": "probed_function", "arguments": {}}}


@dataclass(frozen=True)
class Thinking:
    """An answer with reasoning reads: opening, reasoning, closing, header, text."""

    opening: str
    closing: str
    header: str = ""
    """What also comes before a text without reasoning, as gpt-oss's channel does. Its last token ends any header."""


def find_thinking(template: ChatTemplate, response_template: Mapping[str, Any] | None) -> Thinking | None:
    """Return a model's tags, or None if it does not reason."""
    probed = _probed(template)
    part = find_part(response_template, "reasoning_content", "thinking", "reasoning")
    if part and not (probed and probed.header):
        return Thinking(part.opening, part.closing)
    named = (Thinking(opening, closing) for opening, closing in _COMMON_TAGS if closing in template.source)
    return probed or next(named, None)


def _probed(template: ChatTemplate) -> Thinking | None:
    """Compare an answer that has reasoning with one that has none. Some templates show it only before a call."""

    def render(*messages: Message, is_open: bool = False) -> str:
        try:
            return template.render([_QUESTION, *messages], is_open=is_open)
        except InputError:
            return ""

    answer = {"role": "assistant", "content": _WORDS}
    call = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
    start = common_start(render(is_open=True), render(answer, _QUESTION), render(answer))
    for message, marker in ((answer, _WORDS), (call, "probed_function")):
        before, found, after = render(message | {"reasoning_content": _THOUGHT})[start:].partition(_THOUGHT)
        opening = before.strip()
        without_thought = render(message)[start:].partition(marker)[0]
        header = "" if opening in without_thought else without_thought.strip()
        closing = after.partition(marker)[0].strip().removesuffix(header).strip()
        if not (found and opening and closing and marker in after):
            continue
        if header and message is answer:
            return Thinking(opening, closing, header)
        first_tag = _TAG.match(closing)
        return Thinking(opening, first_tag[0] if first_tag else closing)
    return None


def common_start(*texts: str) -> int:
    """Return the length of what all the texts start with, without any part of a tag."""
    common = commonprefix(texts)  # noqa: RUF071
    unfinished = _UNFINISHED_TAG.search(common)
    return unfinished.start() if unfinished else len(common)
