"""The routes, and the limits that a request must pass."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
import prometheus_client
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from qcompile.errors import InputError, QcompileError
from qcompile.files import JsonObject
from qcompile.runtime.model import Model
from qcompile.runtime.serving_loop import ServingLoop
from qcompile.serve import protocol
from qcompile.serve.choices import AnswerChoice
from qcompile.serve.exchange import Exchange
from qcompile.serve.metrics import Metrics
from qcompile.serve.planner import Planner
from qcompile.serve.protocol import AnyRequest, ChatRequest, CompletionRequest, RequestError
from qcompile.serve.pump import Pump
from qcompile.serve.replies import ChatReply, CompletionReply, Reply, failure, usage

LEAST_BODY_LIMIT = 2**20
BODY_BYTES_PER_TOKEN = 32
BODY_SECONDS = 60
_CLIENT_LEFT = 499
_SMALL_BODY = 2**15
_FEW_CHOICES = 8

AnyReply = Reply[Any]
"""A reply of either route. What it keeps of logprobs is its own affair."""


def _json(content: JsonObject, status: int = 200) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status)
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def _event(content: JsonObject) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"


async def _refusal(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = RequestError(f"{error.detail}. POST to /v1/chat/completions or /v1/completions", error.status_code)
    status, content = failure(error)
    return _json(content, status)


class _Service:
    """Answers the two routes that generate."""

    def __init__(self, loop: ServingLoop, name: str, defaults: Mapping[str, object], max_queue: int) -> None:
        self._maker = loop.jobs
        self._name = name
        self._max_queue = max_queue
        self._pump = Pump(loop)
        self._planner = Planner(loop.jobs, defaults)
        self._large_planning = ThreadPoolExecutor(1)
        """Tokenizing and compiling a grammar take time and memory: not in the event loop, and one at a time."""
        self._small_planning = ThreadPoolExecutor(2)
        """Small requests do not wait behind large ones."""
        self._body_limit = max(LEAST_BODY_LIMIT, BODY_BYTES_PER_TOKEN * loop.jobs.context)
        self._queued = 0
        """The answers that are being planned, waiting or running."""
        self._exchanges: set[asyncio.Task[None]] = set()
        self.metrics = Metrics(loop)

    async def chat(self, client: Request) -> Response:
        return await self._respond(client, ChatRequest, self._planner.chat, ChatReply)

    async def completions(self, client: Request) -> Response:
        return await self._respond(client, CompletionRequest, self._planner.completions, CompletionReply)

    async def _respond(
        self,
        client: Request,
        request_type: type[AnyRequest],
        plan: Callable[[AnyRequest], list[AnswerChoice]],
        reply_type: type[AnyReply],
    ) -> Response:
        """Answer or refuse a request, and count its status."""
        try:
            body = await self._body(client)
            request = protocol.parse(body, request_type)
            is_small = len(body) <= _SMALL_BODY and request.choices <= _FEW_CHOICES
            planning = self._small_planning if is_small else self._large_planning
            response = await self._answer(client, request, plan, reply_type, planning)
        except QcompileError as error:
            response = await _refusal(client, error)
        except ClientDisconnect:
            response = Response(status_code=_CLIENT_LEFT)
        self.metrics.requests.labels(response.status_code).inc()
        return response

    async def _body(self, client: Request) -> bytes:
        """Read a request's body, within the limits of size and time."""
        body = bytearray()
        too_large = f"the body is over the limit of {self._body_limit} bytes. Shorten it"
        if int(client.headers.get("content-length", 0)) > self._body_limit:
            raise RequestError(too_large, 413)
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for part in client.stream():
                    body += part
                    if len(body) > self._body_limit:
                        raise RequestError(too_large, 413)
        except TimeoutError as error:
            raise RequestError(f"the body did not arrive within {BODY_SECONDS} s. Send it again", 408) from error
        return bytes(body)

    async def _answer(
        self,
        client: Request,
        request: AnyRequest,
        plan: Callable[[AnyRequest], list[AnswerChoice]],
        reply_type: type[AnyReply],
        planning: ThreadPoolExecutor,
    ) -> Response:
        def prepare() -> tuple[list[AnswerChoice], AnyReply]:
            table = None if request.settings["logprobs"] is None else self._maker.token_table
            return plan(request), reply_type(self._name, table)

        self._enter(request.choices)
        try:
            choices, reply = await asyncio.get_running_loop().run_in_executor(planning, prepare)
        except BaseException:
            self._queued -= request.choices
            raise
        exchange = Exchange(client, self._pump, choices, lambda: self._leave(choices))
        self._exchanges.add(exchange.task)  # The event loop holds tasks only weakly.
        exchange.task.add_done_callback(self._exchanges.remove)
        if request.stream:
            events = _events(exchange, reply, request, choices)
            return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        async for index, piece in exchange.pieces():
            reply.keep(index, piece)
        parts = reply.whole(usage(choices, request.n))
        if len(choices) > 1 and request.settings["logprobs"] is not None:  # It may be hundreds of megabytes.
            return StreamingResponse(_in_turns(parts), media_type="application/json")
        return Response(b"".join(parts), media_type="application/json")

    def _enter(self, count: int) -> None:
        """Take places in the queue for `count` answers, or refuse them."""
        if count > self._max_queue:
            raise RequestError(f"it asks for {count} answers, and the limit is {self._max_queue}. Split it", param="n")
        if self._queued + count > self._max_queue:
            message = f"{self._queued} answers are queued, and the limit is {self._max_queue}. Try again later"
            raise RequestError(message, 429, "rate_limit_exceeded")
        self._queued += count

    def _leave(self, choices: Sequence[AnswerChoice]) -> None:
        """Give back the places of a request that has ended, and count its answers."""
        self._queued -= len(choices)
        for choice in choices:
            for result in choice.results:
                self.metrics.record(result)


async def _in_turns(parts: Iterable[bytes]) -> AsyncIterator[bytes]:
    """Yield the parts, and let the event loop serve others after each."""
    for part in parts:
        yield part
        await asyncio.sleep(0)


async def _events(
    exchange: Exchange, reply: AnyReply, request: protocol.Request, choices: Sequence[AnswerChoice]
) -> AsyncIterator[bytes]:
    """Yield a stream's server-sent events."""
    try:
        async for index, piece in exchange.pieces():
            yield _event(reply.chunk(index, piece))
        if request.stream_options.include_usage:
            yield _event(reply.last_chunk(usage(choices, request.n)))
    except QcompileError as error:
        _, content = failure(error)
        yield _event(content)
    except ClientDisconnect:
        return
    yield b"data: [DONE]\n\n"


def _has_key(client: Request, api_key: str) -> bool:
    header = client.headers.get("authorization", "").encode("latin-1")
    scheme, _, key = header.partition(b" ")
    return scheme.lower() == b"bearer" and secrets.compare_digest(key.strip(), api_key.encode())


def make_app(
    model: Model,
    name: str,
    defaults: Mapping[str, object],
    api_key: str | None,
    max_queue: int,
    origins: Sequence[str] = (),
) -> FastAPI:
    """Build the routes that serve `model` as `name`, with `defaults` for the settings that a request leaves out.

    Web pages from the `origins` may call them.
    """
    loop = model.serving_loop()
    if loop.jobs.encoder.tokenizer is None:
        raise InputError(f"{name} has no tokenizer, so it cannot answer in text. Add one, and compile again")
    service = _Service(loop, name, defaults, max_queue)
    card = {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "qcompile",
        "max_model_len": model.context,
    }

    async def authorize(client: Request) -> None:
        if api_key and not _has_key(client, api_key):
            raise RequestError("the API key is wrong. Send `Authorization: Bearer KEY`", 401, "invalid_api_key")

    async def models() -> Response:
        return _json({"object": "list", "data": [card]})

    async def one_model(wanted: str) -> Response:
        if wanted != name:
            raise RequestError(f"this server has only the model {name}", 404, "model_not_found")
        return _json(card)

    async def metrics() -> Response:
        report = prometheus_client.generate_latest(service.metrics.registry)
        return Response(report, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def health() -> Response:
        return _json({"status": "ok"})

    guarded = APIRouter(dependencies=[Depends(authorize)])
    guarded.post("/v1/chat/completions")(service.chat)
    guarded.post("/v1/completions")(service.completions)
    guarded.get("/v1/models")(models)
    guarded.get("/v1/models/{wanted:path}")(one_model)
    guarded.get("/metrics")(metrics)
    app = FastAPI(
        openapi_url=None, exception_handlers=dict.fromkeys((QcompileError, HTTPException, Exception), _refusal)
    )
    app.include_router(guarded)
    app.get("/health")(health)
    if origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )
    return app
