"""Keeps special tokens apart from text that merely spells them: each is written as one character, its *mark*."""

import re
from collections.abc import Sequence
from functools import lru_cache

from tokenizers import Tokenizer

_MARKS = range(0xD800, 0xE000)
"""Surrogates, which no decoded text holds."""
_ANY_MARK = re.compile("[\ud800-\udfff]")


class Marks:
    """The marks of the special tokens that some texts name."""

    def __init__(self, texts: Sequence[str], tokenizer: Tokenizer | None) -> None:
        joined = "\0".join(texts)
        special = _special_tokens(tokenizer) if tokenizer and texts else []
        named = [(text, token) for text, token in special if text in joined]
        self._of_text = {text: chr(code) for (text, _), code in zip(named, _MARKS, strict=False)}
        self.of_token = {token: chr(code) for (_, token), code in zip(named, _MARKS, strict=False)}

    def marked(self, text: str) -> str:
        """Replace the special tokens that `text` names with their marks."""
        for name, mark in self._of_text.items():
            text = text.replace(name, mark)
        return text

    def spelt_out(self, text: str) -> str:
        """Undo `marked`."""
        for name, mark in self._of_text.items():
            text = text.replace(mark, name)
        return text

    def visible(self, text: str) -> str:
        """Leave the marks out."""
        return _ANY_MARK.sub("", text) if self.of_token else text


@lru_cache(maxsize=16)
def marks_for(texts: tuple[str, ...], tokenizer: Tokenizer | None) -> Marks:
    """Return `Marks`, which the jobs of a batch then share."""
    return Marks(texts, tokenizer)


@lru_cache(maxsize=2)
def _special_tokens(tokenizer: Tokenizer) -> list[tuple[str, int]]:
    """List each special token's text and id, longest first."""
    added = tokenizer.get_added_tokens_decoder()
    special = [(entry.content, token) for token, entry in added.items() if entry.special]
    return sorted(special, key=lambda pair: -len(pair[0]))
