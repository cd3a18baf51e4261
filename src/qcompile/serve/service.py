"""What every loaded model answers, whatever its task: `/tokenize` and `/detokenize`, as vLLM and llama.cpp do."""

import asyncio

from fastapi import Response
from msgspec import Struct
from tokenizers import Tokenizer

from qcompile.files import JsonObject
from qcompile.runtime.text.prompts import PromptEncoder, check_text
from qcompile.serve.protocol import without_ignored
from qcompile.serve.wire import Call, RequestError, checked, json_response


class _TokenizeRequest(Struct):
    prompt: str | None = None
    add_special_tokens: bool = True
    content: str | None = None
    """llama.cpp's name for the prompt. It gets special tokens only with `add_special`."""
    add_special: bool = False


class _DetokenizeRequest(Struct):
    tokens: list[int]


class Service:
    """A loaded model, and the queue of what it is to answer."""

    prompt_encoder: PromptEncoder
    context: int

    def __init__(self, name: str, max_queue: int) -> None:
        self.name = name
        self._max_queue = max_queue
        self._queued = 0
        """The answers that are being planned, waiting or running."""
        self.handlers = 0
        """How many requests are in one of its routes."""

    @property
    def is_idle(self) -> bool:
        return not (self._queued or self.handlers)

    async def tokenize(self, call: Call) -> Response:
        tokens = await asyncio.to_thread(self._tokens, call.fields)
        return json_response({"tokens": tokens, "count": len(tokens), "max_model_len": self.context})

    async def detokenize(self, call: Call) -> Response:
        tokens = self.prompt_encoder.checked(checked(without_ignored(call.fields), _DetokenizeRequest).tokens)
        text = await asyncio.to_thread(self._tokenizer.decode, tokens, skip_special_tokens=False)
        return json_response({"prompt": text, "content": text})

    @property
    def _tokenizer(self) -> Tokenizer:
        return self.prompt_encoder.require_tokenizer()

    def _tokens(self, fields: JsonObject) -> list[int]:
        request = checked(without_ignored(fields), _TokenizeRequest)
        if (request.prompt is None) == (request.content is None):
            raise RequestError("give one of prompt, content and messages", param="prompt")
        text = check_text(request.prompt if request.content is None else request.content)
        if request.add_special_tokens if request.content is None else request.add_special:
            return self.prompt_encoder.encode(text, raw=True, system=None).tokens
        return self.prompt_encoder.plain_tokens(text)

    def _enter(self, count: int) -> None:
        """Take places in the queue for `count` answers, or refuse them."""
        if count > self._max_queue:
            raise RequestError(f"it asks for {count} answers, and the limit is {self._max_queue}. Split it", param="n")
        if self._queued + count > self._max_queue:
            message = f"{self._queued} answers are queued, and the limit is {self._max_queue}. Try again later"
            raise RequestError(message, 429, "rate_limit_exceeded")
        self._queued += count
