"""The server as a Ray Serve application: a router, and replicas that each run the usual routes."""

import asyncio
import logging
import signal
import threading
from collections.abc import AsyncIterator, Sequence

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Scope

from qcompile.cluster.affinity import conversation_key
from qcompile.cluster.connection import Replicas, on_this_node
from qcompile.errors import GenerationError, QcompileError, first_line
from qcompile.serve.app import ServerOptions, body_limit, make_app
from qcompile.serve.listener import announce
from qcompile.serve.models import Offer
from qcompile.serve.wire import failure, json_response, read_body

APPLICATION = "qcompile"
_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
_FORWARDED = ("type", "http_version", "method", "scheme", "path", "raw_path", "query_string", "headers", "client")
_ATTEMPTS = 3
_UNLIMITED = 2**16
"""A replica refuses what its own queue cannot take, so Ray need hold nothing back."""


class Replica:
    """Loads the models on its node, and passes on the ASGI messages with which the routes answer."""

    def __init__(self, offers: Sequence[Offer], options: ServerOptions) -> None:
        logging.getLogger("qcompile").setLevel(logging.INFO)
        logging.getLogger("qcompile").addHandler(logging.StreamHandler())
        try:
            self._app = make_app(offers, options)
        except QcompileError as error:
            raise type(error)(on_this_node(error)) from None
        self._running: set[asyncio.Task[None]] = set()

    async def respond(self, scope: Scope, body: bytes) -> AsyncIterator[Message]:
        received = asyncio.Queue[Message]()
        received.put_nowait({"type": "http.request", "body": body})
        sent = asyncio.Queue[Message | None]()
        task = asyncio.create_task(self._app(scope, received.get, sent.put))
        self._running.add(task)  # The event loop holds tasks only weakly.
        task.add_done_callback(self._running.remove)
        task.add_done_callback(lambda _: sent.put_nowait(None))
        try:
            while message := await sent.get():
                yield message
        finally:
            for _ in range(2):  # Both the answer and a stream's writer wait to hear that the client has left.
                received.put_nowait({"type": "http.disconnect"})


class Router:
    """Sends each request to the replica of its conversation, or to another if that dies before it answers."""

    def __init__(self, replicas: DeploymentHandle, limit: int) -> None:
        self._replicas = replicas.options(method_name="respond", stream=True)
        self._limit = limit

    async def __call__(self, client: Request) -> Response:
        try:
            return await self._forward(client, await read_body(client, self._limit))
        except QcompileError as error:
            status, content = failure(error)
            return json_response(content, status)

    async def _forward(self, client: Request, body: bytes) -> Response:
        scope = {name: client.scope[name] for name in _FORWARDED if name in client.scope}
        key = conversation_key(body)
        replicas = self._replicas.options(session_id=key) if key else self._replicas
        for _ in range(_ATTEMPTS):
            messages = replicas.remote(scope, body)
            try:
                start = await anext(messages)
            except ray.exceptions.RayActorError:
                continue
            response = StreamingResponse((message["body"] async for message in messages), start["status"])
            response.raw_headers = start["headers"]
            return response
        raise GenerationError(f"{_ATTEMPTS} replicas died before they answered. Try again")


def serve_on_cluster(offers: Sequence[Offer], options: ServerOptions, replicas: Replicas, host: str, port: int) -> None:
    """Serve from the head node until SIGTERM or Ctrl-C, and then take the application down."""
    quiet = {"log_level": "WARNING", "enable_access_log": False}
    models = serve.deployment(
        Replica,
        num_replicas=replicas.count,
        ray_actor_options=replicas.resources,
        max_ongoing_requests=_UNLIMITED,
        max_constructor_retry_count=_ATTEMPTS,
        request_router_config=RequestRouterConfig(request_router_class=_ROUTER),
    )
    router = serve.deployment(Router, ray_actor_options={"num_cpus": 0}, max_ongoing_requests=_UNLIMITED)
    application = router.bind(models.bind(offers, options), max(map(body_limit, offers)))
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    try:
        serve.start(proxy_location="HeadOnly", http_options={"host": host, "port": port}, logging_config=quiet)
    except (ray.exceptions.RayError, TimeoutError, serve.exceptions.RayServeException) as error:
        cause = f"Ray Serve could not start on {host}, port {port} ({first_line(error)})"
        raise GenerationError(f"{cause}. See that the head node has that port and some time free") from error
    try:
        try:
            serve.run(application, name=APPLICATION, logging_config=quiet)
        except (RuntimeError, serve.exceptions.RayServeException) as error:
            cause = str(error).strip().rpartition("\n")[2] or first_line(error)
            raise GenerationError(f"Ray could not start the replicas: {cause}") from error
        stopped = threading.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: stopped.set())
        announce(host, port, has_key=bool(options.api_key))
        stopped.wait()
    finally:
        serve.delete(APPLICATION)
