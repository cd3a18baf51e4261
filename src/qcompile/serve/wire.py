"""Reads a request's body, and writes JSON, errors and server-sent events."""

import asyncio
from dataclasses import dataclass
from typing import TypeVar

import msgspec
from fastapi import Request, Response

from qcompile.errors import InputError
from qcompile.files import JsonObject
from qcompile.runtime.engine.job_maker import PromptLengthError

BODY_SECONDS = 60

Parsed = TypeVar("Parsed", bound=msgspec.Struct)


class RequestError(InputError):
    """A refusal, with its HTTP status and the `code` and `param` of OpenAI's error object."""

    def __init__(self, message: str, status: int = 400, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param


@dataclass(frozen=True)
class Call:
    """A POST whose body has been read."""

    client: Request
    fields: JsonObject
    """The body's parameters, but for those that are null."""
    size: int

    def log(self, **facts: object) -> None:
        """Add facts to the request's line of log."""
        self.client.scope.setdefault("state", {}).setdefault("logged", {}).update(facts)


async def read_body(client: Request, limit: int) -> bytes:
    """Read a request's body, within the limits of size and time."""
    body = bytearray()
    too_large = f"the body is over the limit of {limit} bytes. Shorten it"
    if int(client.headers.get("content-length", 0)) > limit:
        raise RequestError(too_large, 413)
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in client.stream():
                body += part
                if len(body) > limit:
                    raise RequestError(too_large, 413)
    except TimeoutError as error:
        raise RequestError(f"the body did not arrive within {BODY_SECONDS} s. Send it again", 408) from error
    return bytes(body)


async def read_call(client: Request, limit: int) -> Call:
    """Read a body that must be a JSON object."""
    body = await read_body(client, limit)
    try:
        fields = msgspec.json.decode(body.decode("utf-8-sig"), type=JsonObject)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RequestError(f"the body must be a JSON object in UTF-8 ({error})") from error
    return Call(client, {name: value for name, value in fields.items() if value is not None}, len(body))


def checked(fields: JsonObject, kind: type[Parsed], **own_fields: object) -> Parsed:
    """Convert a request's parameters, and refuse any that `kind` lacks. The `own_fields` are not the client's."""
    for name in fields:
        if name not in kind.__struct_fields__ or name in own_fields:
            message = f"the parameter {name[:40]!r} is not supported. Drop it"
            raise RequestError(message, code="unsupported_parameter", param=name[:40])
    try:
        return msgspec.convert(fields | own_fields, kind)
    except msgspec.ValidationError as error:
        place = str(error).partition(" - at `$.")[2].removesuffix("`")
        raise RequestError(str(error), param=place or None) from error


def json_response(content: JsonObject, status: int = 200) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status)
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def event(content: JsonObject) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"


def failure(error: Exception) -> tuple[int, JsonObject]:
    """Return the status and the body that report an error."""
    status = 400 if isinstance(error, InputError) else 500
    message = str(error)
    code = None
    param = None
    if isinstance(error, RequestError):
        status = error.status
        code = error.code
        param = error.param
    elif isinstance(error, PromptLengthError):
        code = "context_length_exceeded"
        # LiteLLM ignores the code, and knows an overflow by OpenAI's words.
        message = f"This model's maximum context length is {error.context} tokens: {message}"
    kind = {429: "rate_limit_error", 500: "server_error"}.get(status, "invalid_request_error")
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}
