"""The routes, and the limits that a request must pass."""

import secrets
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, get_args

import prometheus_client
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from qcompile.errors import QcompileError
from qcompile.files import JsonObject
from qcompile.runtime.artifact.recipe import Task
from qcompile.runtime.devices import host
from qcompile.runtime.encoder_instance import EncoderInstance
from qcompile.serve.access_log import AccessLog
from qcompile.serve.generation import GenerationService
from qcompile.serve.metrics import Metrics
from qcompile.serve.models import Models, Offer
from qcompile.serve.service import Service
from qcompile.serve.vectors import EncoderService
from qcompile.serve.wire import Call, RequestError, failure, json_response, read_call

LEAST_BODY_LIMIT = 2**20
BODY_BYTES_PER_TOKEN = 32
LARGE_BODY_LIMIT = 2**25
"""For a model that takes pictures, or many texts at once."""
_SHARE_OF_MEMORY = 0.8
_CLIENT_LEFT = 499


class _Route(NamedTuple):
    tasks: tuple[Task, ...]
    """Those of the models that have it."""
    answer: Callable[[Any, Call], Awaitable[Response]]
    """A method of such a model's service."""


_POST_ROUTES = {
    "/v1/chat/completions": _Route(("generate",), GenerationService.chat),
    "/v1/completions": _Route(("generate",), GenerationService.completions),
    "/v1/responses": _Route(("generate",), GenerationService.responses),
    "/v1/embeddings": _Route(("embed",), EncoderService.embeddings),
    "/v1/rerank": _Route(("rerank",), EncoderService.rerank),
    "/tokenize": _Route(get_args(Task), Service.tokenize),
    "/detokenize": _Route(get_args(Task), Service.detokenize),
}


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    """What holds for all of a server's models."""

    max_queue: int
    defaults: Mapping[str, object] = field(default_factory=dict)
    """The settings for requests that leave them out."""
    api_key: str | None = None
    origins: Sequence[str] = ()
    """Web pages from there may call the server."""
    memory: int | None = None
    """The most bytes that the loaded models may take together. By default several get most of the machine's."""
    logs_requests: bool = True


async def _refusal(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = RequestError(f"{error.detail}. POST to {', '.join(_POST_ROUTES)}", error.status_code)
    status, content = failure(error)
    return json_response(content, status)


def _has_key(client: Request, api_key: str) -> bool:
    header = client.headers.get("authorization", "").encode("latin-1")
    scheme, _, key = header.partition(b" ")
    return scheme.lower() == b"bearer" and secrets.compare_digest(key.strip(), api_key.encode())


def body_limit(offer: Offer) -> int:
    """Return the most bytes of a request to this model."""
    least = LEAST_BODY_LIMIT if offer.task == "generate" and not offer.reads_images else LARGE_BODY_LIMIT
    return max(least, BODY_BYTES_PER_TOKEN * offer.context)


class _Server:
    """Hands each request to the model that it names."""

    def __init__(self, offers: Sequence[Offer], options: ServerOptions) -> None:
        self._options = options
        self._metrics = Metrics()
        default_budget = _SHARE_OF_MEMORY * host.memory_bytes() if len(offers) > 1 else offers[0].memory
        self._models = Models(offers, self._start, options.memory or default_budget, options.max_queue)
        self._body_limit = max(map(body_limit, offers))
        self._started = int(time.time())

    def _start(self, offer: Offer) -> Service:
        loaded = offer.load()
        if isinstance(loaded, EncoderInstance):
            return EncoderService(loaded, offer.name, self._options.max_queue, self._metrics)
        return GenerationService(loaded, offer.name, self._options.max_queue, self._metrics, self._options.defaults)

    async def authorize(self, client: Request) -> None:
        if self._options.api_key and not _has_key(client, self._options.api_key):
            raise RequestError("the API key is wrong. Send `Authorization: Bearer KEY`", 401, "invalid_api_key")

    async def post(self, client: Request) -> Response:
        """Answer or refuse a request, and count its status."""
        try:
            response = await self._answer(client, _POST_ROUTES[client.scope["route"].path])
        except QcompileError as error:
            response = await _refusal(client, error)
        except ClientDisconnect:
            response = Response(status_code=_CLIENT_LEFT)
        self._metrics.requests.labels(response.status_code).inc()
        return response

    async def _answer(self, client: Request, route: _Route) -> Response:
        call = await read_call(client, self._body_limit)
        offer = self._models.choose(call.fields.get("model"), route.tasks)
        call.log(model=offer.name)
        if offer.task not in route.tasks:
            own_routes = [path for path, each in _POST_ROUTES.items() if offer.task in each.tasks]
            raise RequestError(f"{offer.name} cannot {route.tasks[0]}. POST to {', '.join(own_routes)}", 404)
        async with self._models.using(offer) as service:
            return await route.answer(service, call)

    def _card(self, offer: Offer) -> JsonObject:
        return {
            "id": offer.name,
            "object": "model",
            "created": self._started,
            "owned_by": "qcompile",
            "max_model_len": offer.context,
            "task": offer.task,
            "loaded": self._models.is_loaded(offer.name),
        }

    async def models(self) -> Response:
        return json_response({"object": "list", "data": list(map(self._card, self._models.offers.values()))})

    async def one_model(self, wanted: str) -> Response:
        return json_response(self._card(self._models.named(wanted)))

    async def metrics(self) -> Response:
        report = prometheus_client.generate_latest(self._metrics.registry)
        return Response(report, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def health(self) -> Response:
        return json_response({"status": "ok"})


def make_app(offers: Sequence[Offer], options: ServerOptions) -> FastAPI:
    """Build the routes that serve these models."""
    server = _Server(offers, options)
    guarded = APIRouter(dependencies=[Depends(server.authorize)])
    for path in _POST_ROUTES:
        guarded.post(path)(server.post)
    guarded.get("/v1/models")(server.models)
    guarded.get("/v1/models/{wanted:path}")(server.one_model)
    guarded.get("/metrics")(server.metrics)
    app = FastAPI(
        openapi_url=None, exception_handlers=dict.fromkeys((QcompileError, HTTPException, Exception), _refusal)
    )
    app.include_router(guarded)
    app.get("/health")(server.health)
    if options.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )
    if options.logs_requests:
        app.add_middleware(AccessLog)
    return app
