"""The routes of an embedding model and of a cross-encoder."""

import asyncio
import base64
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal

from fastapi import Response
from msgspec import Meta, Struct

from qcompile.files import JsonObject
from qcompile.runtime.encoder_instance import EncoderInstance
from qcompile.serve.metrics import Metrics
from qcompile.serve.protocol import without_ignored
from qcompile.serve.service import Service
from qcompile.serve.wire import Call, RequestError, checked, json_response

MOST_TEXTS = 2048


class _EmbeddingRequest(Struct):
    input: str | list[int | str | list[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None

    def texts(self) -> list[object]:
        is_one = isinstance(self.input, str) or all(isinstance(each, int) for each in self.input)
        texts: list[object] = [self.input] if is_one else list(self.input)
        if len(texts) > MOST_TEXTS:
            raise RequestError(f"it has {len(texts)} texts, and the limit is {MOST_TEXTS}. Split it", param="input")
        return texts


class _Document(Struct):
    text: str


class _RerankRequest(Struct):
    query: str
    documents: Annotated[list[str | _Document], Meta(max_length=MOST_TEXTS)]
    top_n: Annotated[int, Meta(ge=1)] | None = None
    return_documents: bool = True


class EncoderService(Service):
    """Answers for an `EncoderInstance`, one request at a time."""

    def __init__(self, encoder: EncoderInstance, name: str, max_queue: int, metrics: Metrics) -> None:
        super().__init__(name, max_queue)
        self._encoder = encoder
        self._metrics = metrics
        self._thread = ThreadPoolExecutor(1)
        self.prompt_encoder = encoder.prompt_encoder
        self.context = encoder.context

    async def embeddings(self, call: Call) -> Response:
        request = checked(without_ignored(call.fields), _EmbeddingRequest)

        def answer() -> tuple[JsonObject, int]:
            encoded = self._encoder.embed(request.texts(), request.prompt_name, None, request.dimensions)
            is_base64 = request.encoding_format == "base64"
            vectors = [base64.b64encode(each).decode() if is_base64 else each.tolist() for each in encoded.values]
            data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(vectors)]
            return {"object": "list", "data": data}, encoded.tokens

        return await self._in_turn(call, answer)

    async def rerank(self, call: Call) -> Response:
        request = checked(without_ignored(call.fields), _RerankRequest)
        documents = [each if isinstance(each, str) else each.text for each in request.documents]

        def answer() -> tuple[JsonObject, int]:
            encoded = self._encoder.rerank(request.query, documents)
            results = []
            for index in (-encoded.values).argsort(kind="stable")[: request.top_n].tolist():
                document = {"document": {"text": documents[index]}} if request.return_documents else {}
                results.append({"index": index, "relevance_score": encoded.values.item(index), **document})
            return {"id": f"rerank-{secrets.token_hex(12)}", "results": results}, encoded.tokens

        return await self._in_turn(call, answer)

    async def _in_turn(self, call: Call, answer: Callable[[], tuple[JsonObject, int]]) -> Response:
        """Queue a function that gives a response's own fields and its tokens, and return that response."""

        def respond() -> Response:
            fields, tokens = answer()
            call.log(prompt_tokens=tokens)
            self._metrics.record_prompt(tokens)
            usage = {"prompt_tokens": tokens, "total_tokens": tokens}
            return json_response(fields | {"model": self.name, "usage": usage})

        self._enter(1)
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, respond)
        finally:
            self._queued -= 1
