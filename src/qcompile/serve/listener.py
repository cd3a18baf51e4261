"""The server's socket and its life."""

import asyncio
import ipaddress
import logging
import signal
import socket
import time

import uvicorn
from fastapi import FastAPI

from qcompile.errors import InputError

STALL_SECONDS = 300
STALL_SECONDS_AT_EXIT = 10


def bind(host: str, port: int) -> socket.socket:
    """Before the model is compiled, so that a port in use is reported at once."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on {host}, port {port} ({error}). Choose another --host or --port") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets it only on sockets of its own making.
    return listener


class StalledClients:
    """Drops the connections that have stopped reading. They would hold their answers, and the server's exit."""

    def __init__(self) -> None:
        self._unsent: dict[asyncio.WriteTransport, tuple[int, float]] = {}
        """Each connection's unsent bytes, and since when it has had that many."""

    def drop(self, transports: list[asyncio.WriteTransport], now: float, patience: float) -> None:
        unsent = {}
        for transport in transports:
            if size := transport.get_write_buffer_size():
                last = self._unsent.get(transport)
                since = last[1] if last and last[0] == size else now
                unsent[transport] = size, since
                if now - since >= patience:
                    transport.abort()
        self._unsent = unsent


class _Server(uvicorn.Server):
    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        serving = asyncio.create_task(super().serve(sockets))
        stalled = StalledClients()
        while not serving.done():
            await asyncio.wait([serving], timeout=1)
            transports: list[asyncio.WriteTransport] = [each.transport for each in self.server_state.connections]
            stalled.drop(transports, time.monotonic(), STALL_SECONDS_AT_EXIT if self.should_exit else STALL_SECONDS)
        await serving


def serve(app: FastAPI, listener: socket.socket, has_key: bool) -> None:
    """Until SIGTERM or Ctrl-C, and then until the running requests have finished."""
    log, (host, port, *_) = logging.getLogger("qcompile"), listener.getsockname()
    server = _Server(uvicorn.Config(app, log_level="warning", ws="none", timeout_keep_alive=75))
    for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises them again at its end, which would kill us.
        signal.signal(number, server.handle_exit)
    if not has_key and not ipaddress.ip_address(host).is_loopback:
        log.warning("anyone who can reach this machine can use the model. Set --api-key")
    log.info("serving on http://%s:%d/v1", f"[{host}]" if ":" in host else host, port)
    server.run([listener])
