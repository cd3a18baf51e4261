"""Tells which requests continue the same conversation, so that they go to the replica that has its prefix."""

import hashlib

import msgspec

from qcompile.files import JsonObject

_OPENING = 256
"""How many characters or tokens of a completion's prompt stand for it."""


def conversation_key(body: bytes) -> str | None:
    """Return a hash of what stays the same from turn to turn: all up to the first question. None is any replica."""
    try:
        fields = msgspec.json.decode(body.decode("utf-8-sig"), type=JsonObject)
        opening = _opening(fields)
        parts = [opening, *(fields.get(name) for name in ("model", "instructions", "cache_salt"))]
        return hashlib.sha256(msgspec.json.encode(parts)).hexdigest() if opening else None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):  # A replica says what is wrong with it.
        return None


def _opening(fields: JsonObject) -> object:
    if isinstance(prompt := fields.get("prompt"), str | list):
        return prompt[:_OPENING]
    messages = fields.get("messages") or fields.get("input")
    if isinstance(messages, str):
        return [messages]
    contents = []
    for message in messages if isinstance(messages, list) else ():
        if isinstance(message, dict):
            contents.append(message.get("content"))
            if message.get("role") == "user":
                break
    return contents
