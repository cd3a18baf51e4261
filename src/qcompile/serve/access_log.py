"""Logs a line for each request, once its response has ended."""

import logging
import time
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_LONGEST_PATH = 200


class AccessLog:
    """Middleware that logs the client, the method, the path, the status, the time, and what `Call.log` added."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        status = 500
        start = time.perf_counter()

        async def send_and_note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        state = scope.setdefault("state", {})
        try:
            await self._app(scope, receive, send_and_note_status)
        finally:
            address, *_ = scope.get("client") or ["-"]
            words = [time.strftime("%Y-%m-%dT%H:%M:%S"), address, scope["method"], quote(scope["path"][:_LONGEST_PATH])]
            words += [str(status), f"{time.perf_counter() - start:.3f}s"]
            words += [f"{name}={value}" for name, value in state.get("logged", {}).items()]
            logging.getLogger("qcompile").info("%s", " ".join(words))
