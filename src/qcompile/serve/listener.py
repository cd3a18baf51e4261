"""The server's socket and its life."""

import asyncio
import ipaddress
import logging
import signal
import socket
import time
from typing import NamedTuple

import uvicorn
from fastapi import FastAPI

from qcompile.errors import InputError

STALL_SECONDS = 300
STALL_SECONDS_AT_EXIT = 10


def bind(host: str, port: int) -> socket.socket:
    """Open the server's socket. Do it before the model is compiled, so that a port in use is reported at once."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on {host}, port {port} ({error}). Choose another --host or --port") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets it only on sockets of its own making.
    return listener


class _Backlog(NamedTuple):
    """A connection's unsent bytes, and since when it has had that many."""

    size: int
    since: float


class StalledClients:
    """Drops the connections that have stopped reading. They would hold their answers, and the server's exit."""

    def __init__(self) -> None:
        self._backlogs: dict[asyncio.WriteTransport, _Backlog] = {}

    def drop(self, transports: list[asyncio.WriteTransport], now: float, patience: float) -> None:
        """Abort each connection whose backlog has not changed for `patience` seconds."""
        backlogs = {}
        for transport in transports:
            size = transport.get_write_buffer_size()
            if not size:
                continue
            backlog = self._backlogs.get(transport)
            if backlog is None or backlog.size != size:
                backlog = _Backlog(size=size, since=now)
            backlogs[transport] = backlog
            if now - backlog.since >= patience:
                transport.abort()
        self._backlogs = backlogs


class _Server(uvicorn.Server):
    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        serving = asyncio.create_task(super().serve(sockets))
        stalled = StalledClients()
        while not serving.done():
            await asyncio.wait([serving], timeout=1)
            transports: list[asyncio.WriteTransport] = [each.transport for each in self.server_state.connections]
            patience = STALL_SECONDS_AT_EXIT if self.should_exit else STALL_SECONDS
            stalled.drop(transports, time.monotonic(), patience)
        await serving


def serve(app: FastAPI, listener: socket.socket, has_key: bool) -> None:
    """Serve until SIGTERM or Ctrl-C, and then until the running requests have finished."""
    host, port, *_ = listener.getsockname()
    server = _Server(
        uvicorn.Config(app, log_level="warning", ws="none", loop="asyncio", http="h11", timeout_keep_alive=75)
    )
    for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises them again at its end, which would kill us.
        signal.signal(number, server.handle_exit)
    announce(host, port, has_key)
    server.run([listener])


def announce(host: str, port: int, has_key: bool) -> None:
    """Log the server's URL, and warn if it is open to others. `host` is a number."""
    log = logging.getLogger("qcompile")
    if not has_key and not ipaddress.ip_address(host).is_loopback:
        log.warning("anyone who can reach this machine can use the model. Set --api-key")
    url_host = f"[{host}]" if ":" in host else host
    log.info("serving on http://%s:%d/v1", url_host, port)
