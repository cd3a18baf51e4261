"""OpenAI's responses, whole and streamed."""

import secrets
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import msgspec
from llguidance import LLTokenizer

from qcompile.errors import InputError
from qcompile.runtime.engine.job_maker import PromptLengthError
from qcompile.runtime.engine.jobs import Logprob
from qcompile.serve.choices import AnswerChoice, Piece
from qcompile.serve.protocol import RequestError

Json = dict[str, Any]


def failure(error: Exception) -> tuple[int, Json]:
    """The status and the body."""
    status, code, param = 400 if isinstance(error, InputError) else 500, None, None
    message = str(error)
    if isinstance(error, RequestError):
        status, code, param = error.status, error.code, error.param
    elif isinstance(error, PromptLengthError):
        code = "context_length_exceeded"
        # LiteLLM ignores the code, and knows an overflow by OpenAI's words.
        message = f"This model's maximum context length is {error.context} tokens: {message}"
    kind = {429: "rate_limit_error", 500: "server_error"}.get(status, "invalid_request_error")
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def usage(choices: Sequence[AnswerChoice], per_prompt: int) -> Json:
    prompts = [choice.results[0] for choice in choices[::per_prompt]]
    read = sum(each.prompt_tokens for each in prompts)
    written = sum(len(each.tokens) for choice in choices for each in choice.results)
    details = {"prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in prompts)}}
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written} | details


def _encoded(content: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(content))


@dataclass
class _Answer:
    """One choice's pieces so far."""

    texts: list[str] = field(default_factory=list)
    entries: list[Any] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    finish_reason: str | None = None


class Reply:
    """Of one request. Each token's logprobs are encoded as they come: all at once, that could take many seconds."""

    prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, model: str, table: LLTokenizer | None) -> None:
        """It has logprobs if it has a table of tokens."""
        self._head = {"id": self.prefix + secrets.token_hex(12), "created": int(time.time()), "model": model}
        self._table = table
        self._answers = defaultdict[int, _Answer](_Answer)

    def keep(self, index: int, piece: Piece) -> None:
        """Add a piece to what `whole` will give."""
        answer = self._answers[index]
        answer.texts.append(piece.text)
        answer.entries += self._entries(index, piece)
        answer.calls += piece.calls
        answer.finish_reason = piece.finish_reason

    def whole(self, usage: Json) -> Iterator[bytes]:
        """The JSON of the pieces that were kept, with a part for each choice."""
        head = msgspec.json.encode(self._head | {"object": self.whole_kind, "usage": usage})
        yield head.removesuffix(b"}") + b',"choices":['
        for index in range(len(self._answers)):
            answer = self._answers.pop(index)
            joined = Piece("".join(answer.texts), calls=answer.calls, finish_reason=answer.finish_reason)
            choice = msgspec.json.encode(self._choice(index, joined, answer.entries, is_whole=True))
            yield b"," + choice if index else choice
        yield b"]}"

    def chunk(self, index: int, piece: Piece) -> Json:
        choice = self._choice(index, piece, self._entries(index, piece), is_whole=False)
        return self._head | {"object": self.chunk_kind, "choices": [choice]}

    def last_chunk(self, usage: Json) -> Json:
        return self._head | {"object": self.chunk_kind, "choices": [], "usage": usage}

    def _entries(self, index: int, piece: Piece) -> list[Any]:
        return [self._entry(self._table, index, each) for each in piece.logprobs] if self._table else []

    def _choice(self, index: int, piece: Piece, entries: list[Any], is_whole: bool) -> Json:
        logprobs = self._logprobs(entries) if self._table and (entries or is_whole) else None
        fields = {"index": index, "logprobs": logprobs, "finish_reason": piece.finish_reason}
        return fields | self._content(index, piece, is_whole)

    def _content(self, index: int, piece: Piece, is_whole: bool) -> Json:
        raise NotImplementedError

    def _entry(self, table: LLTokenizer, index: int, logprob: Logprob) -> Any:
        """What `_logprobs` needs of a choice's next token."""
        raise NotImplementedError

    def _logprobs(self, entries: list[Any]) -> Json:
        raise NotImplementedError


class ChatReply(Reply):
    prefix, whole_kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, table: LLTokenizer | None) -> None:
        super().__init__(model, table)
        self._begun: set[int] = set()

    def _content(self, index: int, piece: Piece, is_whole: bool) -> Json:
        message: Json = {} if index in self._begun else {"role": "assistant", "content": None if piece.calls else ""}
        self._begun.add(index)
        if piece.text:
            message["content"] = piece.text
        if piece.calls:
            message["tool_calls"] = [call if is_whole else call | {"index": at} for at, call in enumerate(piece.calls)]
        return {"message" if is_whole else "delta": message}

    def _entry(self, table: LLTokenizer, index: int, logprob: Logprob) -> msgspec.Raw:
        def described(token: int, value: float) -> Json:
            return {"token": table.decode_str([token]), "logprob": value, "bytes": list(table.decode_bytes([token]))}

        rivals = [described(token, value) for token, value in logprob.top]
        return _encoded(described(logprob.token, logprob.logprob) | {"top_logprobs": rivals})

    def _logprobs(self, entries: list[msgspec.Raw]) -> Json:
        return {"content": entries}


class _CompletionEntry(NamedTuple):
    token: str
    logprob: float
    top: msgspec.Raw
    offset: int


class CompletionReply(Reply):
    prefix, whole_kind, chunk_kind = "cmpl-", "text_completion", "text_completion"

    def __init__(self, model: str, table: LLTokenizer | None) -> None:
        super().__init__(model, table)
        self._lengths: dict[int, int] = {}

    def _content(self, index: int, piece: Piece, is_whole: bool) -> Json:
        return {"text": piece.text}

    def _entry(self, table: LLTokenizer, index: int, logprob: Logprob) -> _CompletionEntry:
        offset = self._lengths.get(index, 0)
        characters = sum(byte & 0xC0 != 0x80 for byte in table.decode_bytes([logprob.token]))
        self._lengths[index] = offset + characters
        top = {_key(table, token): value for token, value in reversed(logprob.top)}
        return _CompletionEntry(_key(table, logprob.token), logprob.logprob, top=_encoded(top), offset=offset)

    def _logprobs(self, entries: list[_CompletionEntry]) -> Json:
        return {
            "tokens": [each.token for each in entries],
            "token_logprobs": [each.logprob for each in entries],
            "top_logprobs": [each.top for each in entries],
            "text_offset": [each.offset for each in entries],
        }


def _key(table: LLTokenizer, token: int) -> str:
    """Parts of characters would all read alike."""
    return table.decode_bytes([token]).decode(errors="backslashreplace")
