"""The server's socket and its life."""

import ipaddress
import logging
import signal
import socket

import uvicorn
from fastapi import FastAPI

from qcompile.errors import InputError


def bind(host: str, port: int) -> socket.socket:
    """Before the model is compiled, so that a port in use is reported at once."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on {host}, port {port} ({error}). Choose another --host or --port") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets it only on sockets of its own making.
    return listener


def serve(app: FastAPI, listener: socket.socket, has_key: bool) -> None:
    """Until SIGTERM or Ctrl-C, and then until the running requests have finished."""
    log, (host, port, *_) = logging.getLogger("qcompile"), listener.getsockname()
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none", timeout_keep_alive=75))
    for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises them again at its end, which would kill us.
        signal.signal(number, server.handle_exit)
    if not has_key and not ipaddress.ip_address(host).is_loopback:
        log.warning("anyone who can reach this machine can use the model. Set --api-key")
    log.info("serving on http://%s:%d/v1", f"[{host}]" if ":" in host else host, port)
    server.run([listener])
