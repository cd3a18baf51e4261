"""Writes pieces of grammars in llguidance's Lark."""

import json
import re
from functools import lru_cache

from llguidance import LLTokenizer

from qcompile.runtime.text.thinking import Thinking

START = "start: "
ANY_TEXT = "/(?s:.*)/"


def terminals(text: str, table: LLTokenizer) -> list[str]:
    """Write `text` as strings, and as the ids of the special tokens that it names."""
    special = {name: token for name, token in _special_tokens(table).items() if name in text}
    longest_first = sorted(special, key=len, reverse=True)
    parts = re.split(f"({'|'.join(map(re.escape, longest_first))})", text) if special else [text]
    return [
        f"<[{special[part]}]>" if part in special else json.dumps(part, ensure_ascii=False) for part in parts if part
    ]


def literal(text: str, table: LLTokenizer) -> str:
    """Write an expression that matches just `text`."""
    return " ".join(terminals(text, table)) or '""'


def text_until(name: str, ending: str, table: LLTokenizer, text: str = ANY_TEXT) -> str:
    """Write the rule `name`, which matches the regex `text` up to the first `ending`, and that."""
    first, *others = terminals(ending, table)
    if first.startswith("<"):  # No regex matches a special token.
        return f"{name}: {text} {first} {' '.join(others)}"
    return f"{name}: {name}_text {' '.join(others)}\n{name}_text[lazy]: {text} {first}"


def after_reasoning(grammar: str, thinking: Thinking, table: LLTokenizer, *, is_thinking: bool) -> list[str]:
    """Return the grammars of an answer whose text follows `grammar`: with reasoning, and without if that may be."""
    opening = "" if is_thinking else f"/\\n{{0,2}}/ {literal(thinking.opening, table)}"
    gap = "" if thinking.header else "/\\n{0,2}/"
    reasoning = text_until("reasoning", thinking.closing, table)
    with_reasoning = f"{START}{opening} reasoning {gap} {grammar.removeprefix(START)}\n{reasoning}"
    return [with_reasoning] if is_thinking else [with_reasoning, grammar]


@lru_cache(maxsize=2)
def _special_tokens(table: LLTokenizer) -> dict[str, int]:
    tokens = filter(table.is_special_token, range(table.vocab_size))
    by_name = {table.decode_str([token]): token for token in tokens}
    by_name.pop("", None)
    return by_name
