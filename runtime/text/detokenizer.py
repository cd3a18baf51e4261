"""Turns tokens into text as they come. The pieces always join to exactly the decode of all the tokens."""

import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

_CONTEXT_TOKENS = 8
_MARKS = range(0xD800, 0xE000)
"""Surrogates, which no decoded text holds. Each can stand for a special token."""
_ANY_MARK = re.compile("[\ud800-\udfff]")


@lru_cache(maxsize=2)
def _byte_tokens(tokenizer: Any) -> frozenset[int | None]:
    return frozenset(tokenizer.token_to_id(f"<0x{byte:02X}>") for byte in range(256))


class Detokenizer:
    """Decodes each new token after the ones before it, because its text can depend on them.

    With `preceding` tokens the text continues theirs: a SentencePiece model then keeps its first space.
    A special token has no text, unless `marks` gives it some.
    """

    def __init__(self, tokenizer: Any, preceding: Sequence[int] = (), marks: Mapping[int, str] | None = None) -> None:
        self._marks = marks or {}
        self._tokenizer, self._bytes = tokenizer, _byte_tokens(tokenizer)
        self._settled = list(preceding[-_CONTEXT_TOKENS:])
        self._settled_text: str = tokenizer.decode(self._settled)
        self._pending: list[int] = []
        if self._settled and (self._settled_text.endswith("\ufffd") or self._settled[-1] in self._bytes):
            # New bytes could change how the prompt's last ones decode, so continue some plain text instead.
            self._settled = tokenizer.encode(".", add_special_tokens=False).ids
            self._settled_text = tokenizer.decode(self._settled)

    def add(self, token: int) -> str:
        """The text that can no longer change."""
        if token in self._marks:
            text = self.pending_text()
            if text:
                self._settle()
            return text + self._marks[token]
        self._pending.append(token)
        # One invalid byte turns a whole run of byte tokens into replacement characters, and a skipped
        # special token does not end a run. So a run is held back until a token with text of its own.
        if token in self._bytes or (len(self._pending) > 1 and not self._tokenizer.decode([token])):
            return ""
        text = self.pending_text()
        if not text or text.endswith("\ufffd"):
            return ""
        self._settle()
        return text

    def _settle(self) -> None:
        self._settled = self._pending
        self._pending = []
        self._settled_text = self._tokenizer.decode(self._settled)

    def pending_text(self) -> str:
        """What is held back, as it would read if no token followed."""
        if not self._pending:
            return ""
        text: str = self._tokenizer.decode(self._settled + self._pending)
        return text[len(self._settled_text) :]


class StopFilter:
    """Passes text on up to the first stop string, and holds back what could be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = sorted(stops)
        self._held = ""
        self.stopped: str | None = None
        """The string that ended the text."""

    def would_stop(self, more: str) -> bool:
        return any(stop in self._held + more for stop in self._stops)

    def add(self, piece: str, *, is_last: bool = False) -> str:
        text = self._held + piece
        if found := [(text.index(stop), stop) for stop in self._stops if stop in text]:
            end, self.stopped = min(found)
            self._held = ""
            return text[:end]
        safe = len(text) if is_last else self._possible_start(text)
        self._held = text[safe:]
        return text[:safe]

    def _possible_start(self, text: str) -> int:
        """Where the longest ending of `text` begins that some stop string starts with."""
        for at in range(len(text) if self._stops else 0):
            ending = text[at:]
            nearest = bisect_left(self._stops, ending)
            if nearest < len(self._stops) and self._stops[nearest].startswith(ending):
                return at
        return len(text)


class TokenStopFilter(StopFilter):
    """Also stops at strings that hold special tokens, although those are left out of the text.

    Each such token reaches it as its character in `marks`, which it does not pass on.
    """

    def __init__(self, stops: Sequence[str], tokenizer: Any) -> None:
        marked, self.marks = _with_marks(tuple(stops), tokenizer)
        super().__init__(marked)

    def add(self, piece: str, *, is_last: bool = False) -> str:
        text = super().add(piece, is_last=is_last)
        return _ANY_MARK.sub("", text) if self.marks else text


@lru_cache(maxsize=16)
def _with_marks(stops: tuple[str, ...], tokenizer: Any) -> tuple[tuple[str, ...], dict[int, str]]:
    """Add each stop string again with marks for its special tokens. A model may also spell their text out."""
    if not stops or not tokenizer:
        return stops, {}
    joined = "\0".join(stops)
    named = [(text, token) for text, token in _special_tokens(tokenizer) if text in joined]
    marks = {}
    marked = list(stops)
    for (text, token), code in zip(named, _MARKS, strict=False):
        marks[token] = chr(code)
        marked = [stop.replace(text, chr(code)) for stop in marked]
    return tuple(dict.fromkeys([*stops, *marked])), marks


@lru_cache(maxsize=2)
def _special_tokens(tokenizer: Any) -> list[tuple[str, int]]:
    """List each one's text and id, longest first."""
    added = tokenizer.get_added_tokens_decoder()
    special = [(each.content, token) for token, each in added.items() if each.special]
    return sorted(special, key=lambda pair: -len(pair[0]))
