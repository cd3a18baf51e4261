"""Writes a response's output items, whole or as the events that build them."""

import secrets
import time
from collections.abc import Iterator
from itertools import count
from typing import Literal

import msgspec

from qcompile.files import JsonObject
from qcompile.serve.choices import Piece
from qcompile.serve.wire import event, failure

_PartKind = Literal["output_text", "reasoning_text"]
_ECHOED: JsonObject = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}
"""The parameters that a response repeats, with what it says if they were not given."""


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


class ResponseReply:
    """A `Reply` of `/v1/responses`. It always works out the events, and drops them unless they are streamed."""

    def __init__(self, model: str, parameters: JsonObject) -> None:
        self._output: list[JsonObject] = []
        self._response: JsonObject = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "store": False,
            "output": self._output,
            **{name: parameters.get(name, default) for name, default in _ECHOED.items()},
        }
        self._numbers = count()
        self._unsent: list[bytes] = []
        self._open_kind: _PartKind | None = None
        """The kind of text that the last item is still being given."""
        self._texts: list[str] = []
        self._is_cut_short = False
        self._emit("created", response=self._response)
        self._emit("in_progress", response=self._response)

    def keep(self, index: int, piece: Piece) -> None:
        self.events(index, piece)

    def whole(self, usage: JsonObject) -> Iterator[bytes]:
        self.last_events(usage)
        yield msgspec.json.encode(self._response)

    def events(self, index: int, piece: Piece) -> bytes:
        self._write("reasoning_text", piece.reasoning)
        self._write("output_text", piece.text)
        for call in piece.calls:
            self._add_call(call)
        self._is_cut_short = piece.finish_reason == "length"
        return self._take_events()

    def last_events(self, usage: JsonObject) -> bytes:
        status = "incomplete" if self._is_cut_short else "completed"
        self._close_text(status)
        self._response["status"] = status
        if self._is_cut_short:
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        self._response["usage"] = {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": usage["completion_tokens_details"],
            "total_tokens": usage["total_tokens"],
        }
        self._emit(status, response=self._response)
        return self._take_events()

    def error_events(self, error: Exception) -> bytes:
        _, content = failure(error)
        self._close_text("incomplete")
        self._response["status"] = "failed"
        self._response["error"] = {"code": "server_error", "message": content["error"]["message"]}
        self._emit("failed", response=self._response)
        return self._take_events()

    def _emit(self, kind: str, **fields: object) -> None:
        name = f"response.{kind}"
        content = {"type": name, "sequence_number": next(self._numbers), **fields}
        self._unsent.append(f"event: {name}\n".encode() + event(content))

    def _take_events(self) -> bytes:
        events = b"".join(self._unsent)
        self._unsent.clear()
        return events

    def _emit_in_item(self, kind: str, **fields: object) -> None:
        self._emit(kind, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields)

    def _open_item(self, prefix: str, fields: JsonObject) -> None:
        self._close_text("completed")
        self._output.append({"id": _new_id(prefix), "status": "in_progress", **fields})
        self._emit("output_item.added", output_index=len(self._output) - 1, item=self._output[-1])

    def _close_item(self, status: str, fields: JsonObject) -> None:
        self._output[-1] |= {"status": status, **fields}
        self._emit("output_item.done", output_index=len(self._output) - 1, item=self._output[-1])

    def _write(self, kind: _PartKind, text: str) -> None:
        """Add text to the last item, or to a new one if that is of another kind."""
        if not text:
            return
        if kind != self._open_kind:
            if kind == "output_text":
                self._open_item("msg", {"type": "message", "role": "assistant", "content": []})
            else:
                self._open_item("rs", {"type": "reasoning", "summary": [], "content": []})
            self._open_kind = kind
            self._emit_in_item("content_part.added", content_index=0, part=_part(kind, ""))
        self._texts.append(text)
        self._emit_in_item(f"{kind}.delta", content_index=0, delta=text, logprobs=[])

    def _close_text(self, status: str) -> None:
        if not self._open_kind:
            return
        part = _part(self._open_kind, "".join(self._texts))
        self._emit_in_item(f"{self._open_kind}.done", content_index=0, text=part["text"], logprobs=[])
        self._emit_in_item("content_part.done", content_index=0, part=part)
        self._close_item(status, {"content": [part]})
        self._open_kind = None
        self._texts = []

    def _add_call(self, call: JsonObject) -> None:
        name = call["function"]["name"]
        arguments = call["function"]["arguments"]
        self._open_item("fc", {"type": "function_call", "call_id": call["id"], "name": name, "arguments": ""})
        self._emit_in_item("function_call_arguments.delta", delta=arguments)
        self._emit_in_item("function_call_arguments.done", name=name, arguments=arguments)
        self._close_item("completed", {"arguments": arguments})


def _part(kind: _PartKind, text: str) -> JsonObject:
    return {"type": kind, "text": text} | ({"annotations": []} if kind == "output_text" else {})
