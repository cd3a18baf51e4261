"""OpenAI's responses, whole and streamed."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Generic, NamedTuple, Protocol, TypeVar

import msgspec
from llguidance import LLTokenizer

from qcompile.files import JsonObject
from qcompile.runtime.engine.jobs import Logprob
from qcompile.serve.choices import AnswerChoice, Piece
from qcompile.serve.protocol import Request
from qcompile.serve.wire import event, failure

LogprobEntry = TypeVar("LogprobEntry")
"""What a kind of reply keeps of one token's logprobs."""
_DONE = b"data: [DONE]\n\n"


def usage(choices: Sequence[AnswerChoice], choices_per_prompt: int) -> JsonObject:
    """Count a finished request's tokens. A prompt counts once, however many choices it has."""
    one_per_prompt = [choice.results[0] for choice in choices[::choices_per_prompt]]
    prompt_tokens = sum(result.prompt_tokens for result in one_per_prompt)
    cached_tokens = sum(result.cached_tokens for result in one_per_prompt)
    completion_tokens = sum(len(result.tokens) for choice in choices for result in choice.results)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": sum(choice.job.reasoning_tokens for choice in choices)},
    }


def _encoded(content: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(content))


@dataclass
class _Answer(Generic[LogprobEntry]):
    """One choice's pieces so far."""

    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    entries: list[LogprobEntry] = field(default_factory=list)
    calls: list[JsonObject] = field(default_factory=list)
    finish_reason: str | None = None


class Reply(Protocol):
    """Writes the response to one request, whole or as a stream's events."""

    def keep(self, index: int, piece: Piece) -> None:
        """Add a piece of the nth choice to what `whole` will give."""

    def whole(self, usage: JsonObject) -> Iterator[bytes]:
        """Yield the JSON of the pieces that were kept, in parts."""

    def events(self, index: int, piece: Piece) -> bytes:
        """Return the events that carry a piece of the nth choice."""

    def last_events(self, usage: JsonObject) -> bytes:
        """Return the events that end a stream."""

    def error_events(self, error: Exception) -> bytes:
        """Return the events that end a stream that has failed."""


class _ChoicesReply(ABC, Generic[LogprobEntry]):
    """A `Reply` that lists choices.

    Each token's logprobs are encoded as they come: all at once, that could take many seconds.
    """

    prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, model: str, request: Request, table: LLTokenizer | None) -> None:
        """Begin a response. It has logprobs if a `table` of tokens is given."""
        self._head = {"id": self.prefix + secrets.token_hex(12), "created": int(time.time()), "model": model}
        self._table = table
        self._streams_usage = request.stream_options.include_usage
        self._answers: defaultdict[int, _Answer[LogprobEntry]] = defaultdict(_Answer)

    def keep(self, index: int, piece: Piece) -> None:
        answer = self._answers[index]
        answer.texts.append(piece.text)
        answer.thoughts.append(piece.reasoning)
        answer.entries += self._entries(index, piece)
        answer.calls += piece.calls
        answer.finish_reason = piece.finish_reason

    def whole(self, usage: JsonObject) -> Iterator[bytes]:
        head = msgspec.json.encode(self._head | {"object": self.whole_kind, "usage": usage})
        yield head.removesuffix(b"}") + b',"choices":['
        for index in range(len(self._answers)):
            answer = self._answers.pop(index)
            joined = Piece(
                "".join(answer.texts), "".join(answer.thoughts), calls=answer.calls, finish_reason=answer.finish_reason
            )
            choice = msgspec.json.encode(self._choice(index, joined, answer.entries, is_whole=True))
            yield b"," + choice if index else choice
        yield b"]}"

    def events(self, index: int, piece: Piece) -> bytes:
        choice = self._choice(index, piece, self._entries(index, piece), is_whole=False)
        return event(self._head | {"object": self.chunk_kind, "choices": [choice]})

    def last_events(self, usage: JsonObject) -> bytes:
        last_chunk = self._head | {"object": self.chunk_kind, "choices": [], "usage": usage}
        return event(last_chunk) + _DONE if self._streams_usage else _DONE

    def error_events(self, error: Exception) -> bytes:
        _, content = failure(error)
        return event(content) + _DONE

    def _entries(self, index: int, piece: Piece) -> list[LogprobEntry]:
        return [self._entry(self._table, index, each) for each in piece.logprobs] if self._table else []

    def _choice(self, index: int, piece: Piece, entries: list[LogprobEntry], is_whole: bool) -> JsonObject:
        logprobs = self._logprobs(entries) if self._table and (entries or is_whole) else None
        fields = {"index": index, "logprobs": logprobs, "finish_reason": piece.finish_reason}
        return fields | self._content(index, piece, is_whole)

    @abstractmethod
    def _content(self, index: int, piece: Piece, is_whole: bool) -> JsonObject:
        """Return the fields of a choice that hold its text and calls."""

    @abstractmethod
    def _entry(self, table: LLTokenizer, index: int, logprob: Logprob) -> LogprobEntry:
        """Return what `_logprobs` needs of a choice's next token."""

    @abstractmethod
    def _logprobs(self, entries: list[LogprobEntry]) -> JsonObject:
        """Return the field `logprobs` of a choice."""


class ChatReply(_ChoicesReply[msgspec.Raw]):
    prefix = "chatcmpl-"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def __init__(self, model: str, request: Request, table: LLTokenizer | None) -> None:
        super().__init__(model, request, table)
        self._begun: set[int] = set()

    def _content(self, index: int, piece: Piece, is_whole: bool) -> JsonObject:
        message: JsonObject = {}
        if index not in self._begun:
            self._begun.add(index)
            message["role"] = "assistant"
            message["content"] = None if piece.calls else ""
        if piece.text:
            message["content"] = piece.text
        if piece.reasoning:
            message["reasoning_content"] = piece.reasoning
        if piece.calls and is_whole:
            message["tool_calls"] = piece.calls
        elif piece.calls:
            message["tool_calls"] = [call | {"index": number} for number, call in enumerate(piece.calls)]
        return {"message": message} if is_whole else {"delta": message}

    def _entry(self, table: LLTokenizer, index: int, logprob: Logprob) -> msgspec.Raw:
        def described(token: int, value: float) -> JsonObject:
            return {"token": table.decode_str([token]), "logprob": value, "bytes": list(table.decode_bytes([token]))}

        likeliest = [described(token, value) for token, value in logprob.top]
        return _encoded(described(logprob.token, logprob.logprob) | {"top_logprobs": likeliest})

    def _logprobs(self, entries: list[msgspec.Raw]) -> JsonObject:
        return {"content": entries}


class _CompletionEntry(NamedTuple):
    token: str
    logprob: float | None
    top: msgspec.Raw | None
    offset: int


class CompletionReply(_ChoicesReply[_CompletionEntry]):
    prefix = "cmpl-"
    whole_kind = "text_completion"
    chunk_kind = "text_completion"

    def __init__(self, model: str, request: Request, table: LLTokenizer | None) -> None:
        super().__init__(model, request, table)
        self._lengths: dict[int, int] = {}
        """The characters that each choice has so far."""

    def _content(self, index: int, piece: Piece, is_whole: bool) -> JsonObject:
        return {"text": piece.text}

    def _entries(self, index: int, piece: Piece) -> list[_CompletionEntry]:
        if not self._table or piece.first_token is None:
            return super()._entries(index, piece)
        offset = self._advance(self._table, index, piece.first_token)
        first = _CompletionEntry(_token_text(self._table, piece.first_token), logprob=None, top=None, offset=offset)
        entries = [first, *super()._entries(index, piece)]
        self._lengths[index] = len(piece.text)
        return entries

    def _advance(self, table: LLTokenizer, index: int, token: int) -> int:
        """Return where a choice's next token starts in its text, and count its characters."""
        offset = self._lengths.get(index, 0)
        characters = sum(byte & 0xC0 != 0x80 for byte in table.decode_bytes([token]))  # UTF-8's first bytes.
        self._lengths[index] = offset + characters
        return offset

    def _entry(self, table: LLTokenizer, index: int, logprob: Logprob) -> _CompletionEntry:
        offset = self._advance(table, index, logprob.token)
        top = {_token_text(table, token): value for token, value in reversed(logprob.top)}
        return _CompletionEntry(
            token=_token_text(table, logprob.token), logprob=logprob.logprob, top=_encoded(top), offset=offset
        )

    def _logprobs(self, entries: list[_CompletionEntry]) -> JsonObject:
        return {
            "tokens": [each.token for each in entries],
            "token_logprobs": [each.logprob for each in entries],
            "top_logprobs": [each.top for each in entries],
            "text_offset": [each.offset for each in entries],
        }


def _token_text(table: LLTokenizer, token: int) -> str:
    """Return a token's text. Parts of characters are escaped, or they would all read alike."""
    return table.decode_bytes([token]).decode(errors="backslashreplace")
