"""OpenAI's responses, whole and streamed."""

import secrets
import time
from collections.abc import Sequence
from typing import Any, ClassVar

from llguidance import LLTokenizer

from qcompile.errors import InputError
from qcompile.runtime.job_maker import PromptLengthError
from qcompile.runtime.jobs import Logprob
from qcompile.serve.choices import Choice, Piece
from qcompile.serve.protocol import RequestError

Json = dict[str, Any]


def failure(error: Exception) -> tuple[int, Json]:
    """The status and the body."""
    status, code, param = 400 if isinstance(error, InputError) else 500, None, None
    if isinstance(error, RequestError):
        status, code, param = error.status, error.code, error.param
    elif isinstance(error, PromptLengthError):
        code = "context_length_exceeded"
    kind = {429: "rate_limit_error", 500: "server_error"}.get(status, "invalid_request_error")
    return status, {"error": {"message": str(error), "type": kind, "param": param, "code": code}}


def usage(choices: Sequence[Choice], per_prompt: int) -> Json:
    prompts = [choice.results[0] for choice in choices[::per_prompt]]
    read = sum(each.prompt_tokens for each in prompts)
    written = sum(len(each.tokens) for choice in choices for each in choice.results)
    details = {"prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in prompts)}}
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written} | details


class Reply:
    """Of one request."""

    prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, model: str, table: LLTokenizer | None) -> None:
        """It has logprobs if it has a table of tokens."""
        self._head = {"id": self.prefix + secrets.token_hex(12), "created": int(time.time()), "model": model}
        self._table = table

    def whole(self, pieces: Sequence[Sequence[Piece]], usage: Json) -> Json:
        choices = [self._choice(index, _joined(own), is_whole=True) for index, own in enumerate(pieces)]
        return self._head | {"object": self.whole_kind, "choices": choices, "usage": usage}

    def chunk(self, index: int, piece: Piece) -> Json:
        return self._head | {"object": self.chunk_kind, "choices": [self._choice(index, piece, is_whole=False)]}

    def last_chunk(self, usage: Json) -> Json:
        return self._head | {"object": self.chunk_kind, "choices": [], "usage": usage}

    def _choice(self, index: int, piece: Piece, is_whole: bool) -> Json:
        logprobs = self._logprobs(self._table, index, piece) if self._table and (piece.logprobs or is_whole) else None
        fields = {"index": index, "logprobs": logprobs, "finish_reason": piece.finish_reason}
        return fields | self._content(index, piece, is_whole)

    def _content(self, index: int, piece: Piece, is_whole: bool) -> Json:
        raise NotImplementedError

    def _logprobs(self, table: LLTokenizer, index: int, piece: Piece) -> Json:
        raise NotImplementedError


def _joined(pieces: Sequence[Piece]) -> Piece:
    logprobs = [each for piece in pieces for each in piece.logprobs]
    calls = [each for piece in pieces for each in piece.calls]
    return Piece("".join(piece.text for piece in pieces), logprobs, calls, pieces[-1].finish_reason)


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

    def _logprobs(self, table: LLTokenizer, index: int, piece: Piece) -> Json:
        def entry(token: int, logprob: float) -> Json:
            return {"token": table.decode_str([token]), "logprob": logprob, "bytes": list(table.decode_bytes([token]))}

        def with_rivals(each: Logprob) -> Json:
            return entry(each.token, each.logprob) | {"top_logprobs": [entry(*pair) for pair in each.top]}

        return {"content": list(map(with_rivals, piece.logprobs))}


class CompletionReply(Reply):
    prefix, whole_kind, chunk_kind = "cmpl-", "text_completion", "text_completion"

    def __init__(self, model: str, table: LLTokenizer | None) -> None:
        super().__init__(model, table)
        self._lengths: dict[int, int] = {}

    def _content(self, index: int, piece: Piece, is_whole: bool) -> Json:
        return {"text": piece.text}

    def _logprobs(self, table: LLTokenizer, index: int, piece: Piece) -> Json:
        tokens, offsets = [_key(table, each.token) for each in piece.logprobs], []
        for each in piece.logprobs:
            offsets.append(self._lengths.get(index, 0))
            characters = sum(byte & 0xC0 != 0x80 for byte in table.decode_bytes([each.token]))
            self._lengths[index] = offsets[-1] + characters
        top = [{_key(table, token): logprob for token, logprob in reversed(each.top)} for each in piece.logprobs]
        logprobs = [each.logprob for each in piece.logprobs]
        return {"tokens": tokens, "token_logprobs": logprobs, "top_logprobs": top, "text_offset": offsets}


def _key(table: LLTokenizer, token: int) -> str:
    """Parts of characters would all read alike."""
    return table.decode_bytes([token]).decode(errors="backslashreplace")
