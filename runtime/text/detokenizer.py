"""Turns tokens into text as they come. The pieces always join to exactly the decode of all the tokens."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import lru_cache

from tokenizers import Tokenizer

_CONTEXT_TOKENS = 8
"""How many of a prompt's last tokens are decoded with the first new one."""
_REPLACEMENT = "\ufffd"
"""What a tokenizer decodes invalid or unfinished UTF-8 to."""


@lru_cache(maxsize=2)
def _byte_tokens(tokenizer: Tokenizer) -> frozenset[int | None]:
    """Return the ids of SentencePiece's byte fallback tokens, <0x00> to <0xFF>. None stands for any that it lacks."""
    return frozenset(tokenizer.token_to_id(f"<0x{byte:02X}>") for byte in range(256))


class Detokenizer:
    """Decodes each new token after the ones before it, because its text can depend on them.

    With `preceding` tokens the text continues theirs: a SentencePiece model then keeps its first space.
    A special token has no text, unless `marks` gives it some.
    """

    def __init__(
        self, tokenizer: Tokenizer, preceding: Sequence[int] = (), marks: Mapping[int, str] | None = None
    ) -> None:
        self._tokenizer = tokenizer
        self._marks = marks or {}
        self._byte_tokens = _byte_tokens(tokenizer)
        self._settled = list(preceding[-_CONTEXT_TOKENS:])
        """The last tokens whose text is final. They are the context in which the pending ones are decoded."""
        self._settled_text: str = tokenizer.decode(self._settled)
        self._pending: list[int] = []
        """The tokens whose text is held back."""
        if self._settled and (self._settled_text.endswith(_REPLACEMENT) or self._settled[-1] in self._byte_tokens):
            # New bytes could change how the prompt's last ones decode, so continue some plain text instead.
            self._settled = tokenizer.encode(".", add_special_tokens=False).ids
            self._settled_text = tokenizer.decode(self._settled)

    def add(self, token: int) -> str:
        """Take a token, and return the new text that can no longer change."""
        if token in self._marks:
            text = self.pending_text()
            if text:
                self._settle()
            return text + self._marks[token]
        self._pending.append(token)
        # One invalid byte turns a whole run of byte tokens into replacement characters, and a skipped
        # special token does not end a run. So a run is held back until a token with text of its own.
        if token in self._byte_tokens or (len(self._pending) > 1 and not self._tokenizer.decode([token])):
            return ""
        text = self.pending_text()
        if not text or text.endswith(_REPLACEMENT):
            return ""
        self._settle()
        return text

    def _settle(self) -> None:
        self._settled = self._pending
        self._pending = []
        self._settled_text = self._tokenizer.decode(self._settled)

    def pending_text(self) -> str:
        """Return the text that is held back, as it would read if no token followed."""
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
        self.rest = ""
        """What came after that string."""

    def would_stop(self, more: str) -> bool:
        """Whether adding `more` would complete a stop string."""
        return bool(self._stops) and any(stop in self._held + more for stop in self._stops)

    def add(self, piece: str, *, is_last: bool = False) -> str:
        """Take a piece of text, and return what is safe to show. After the last piece nothing is held back."""
        if not self._stops:
            return piece
        text = self._held + piece
        matches = [(text.index(stop), stop) for stop in self._stops if stop in text]
        if matches:
            end, self.stopped = min(matches)
            self.rest = text[end + len(self.stopped) :]
            self._held = ""
            return text[:end]
        safe_length = len(text) if is_last else self._possible_start(text)
        self._held = text[safe_length:]
        return text[:safe_length]

    def _possible_start(self, text: str) -> int:
        """Return the first index from which the rest of `text` is the start of a stop string, or else its length."""
        for index in range(len(text)):
            ending = text[index:]
            nearest = bisect_left(self._stops, ending)
            if nearest < len(self._stops) and self._stops[nearest].startswith(ending):
                return index
        return len(text)
