"""Turns tokens into text as they come. The pieces always join to exactly the decode of all the tokens."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

_CONTEXT_TOKENS = 8


@lru_cache(maxsize=2)
def _byte_tokens(tokenizer: Any) -> frozenset[int | None]:
    return frozenset(tokenizer.token_to_id(f"<0x{byte:02X}>") for byte in range(256))


class Detokenizer:
    """Decodes each new token after the ones before it, because its text can depend on them.

    With `preceding` tokens the text continues theirs: a SentencePiece model then keeps its first space.
    """

    def __init__(self, tokenizer: Any, preceding: Sequence[int] = ()) -> None:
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
        self._pending.append(token)
        # One invalid byte turns a whole run of byte tokens into replacement characters, and a skipped
        # special token does not end a run. So a run is held back until a token with text of its own.
        if token in self._bytes or (len(self._pending) > 1 and not self._tokenizer.decode([token])):
            return ""
        text = self.pending_text()
        if not text or text.endswith("\ufffd"):
            return ""
        self._settled, self._pending = self._pending, []
        self._settled_text = self._tokenizer.decode(self._settled)
        return text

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
