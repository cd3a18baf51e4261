"""OpenAI's requests. A parameter is either obeyed, of no effect on the answer, or refused."""

import base64
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from qcompile.files import JsonObject
from qcompile.serve.wire import RequestError, checked

MOST_TOOLS = 128
_SETTINGS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "stop",
    "logit_bias",
    "ignore_eos",
    "regex",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "cache_salt",
    "chat_template_kwargs",
    "reasoning_effort",
)
"""The parameters that are generation settings of the same name."""
_NO_EFFECT = (
    # OpenAI's
    "model",
    "user",
    "metadata",
    "store",
    "service_tier",
    "prediction",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    # Other servers'
    "cache_prompt",
    "keep_alive",
    "id_slot",
    "slot_id",
    "request_id",
    "return_progress",
    "timings_per_token",
)
"""The parameters that are accepted and ignored."""
_DEFAULTS_ONLY = {
    # OpenAI's
    "suffix": "",
    "best_of": 1,
    "modalities": ["text"],
    "verbosity": "medium",
    # vLLM's
    "min_tokens": 0,
    "use_beam_search": False,
    "length_penalty": 1,
    "stop_token_ids": [],
    "skip_special_tokens": True,
    "include_stop_str_in_output": False,
    # llama.cpp's
    "typical_p": 1,
    "tfs_z": 1,
    "top_a": 0,
    "mirostat": 0,
    "dynatemp_range": 0,
    "dry_multiplier": 0,
    "xtc_probability": 0,
    "n_probs": 0,
    "grammar": "",
}
"""The parameters that are accepted only at these values."""
_OTHER_NAMES = {"repeat_penalty": "repetition_penalty", "n_predict": "max_tokens", "max_new_tokens": "max_tokens"}
_UNLIMITED = 2**31
_Count = Annotated[int, Meta(ge=0)]


class Function(Struct):
    name: Annotated[str, Meta(pattern=r"^[\w.-]{1,64}\Z")]
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class Tool(Struct):
    type: Literal["function"]
    function: Function


class _FunctionCall(Struct):
    name: str
    arguments: str


class _ToolCall(Struct):
    id: str
    function: _FunctionCall

    def for_template(self) -> JsonObject:
        """Return the call as chat templates read it, with its arguments parsed."""
        try:
            arguments = msgspec.json.decode(self.function.arguments or "{}", type=JsonObject)
        except (msgspec.DecodeError, RecursionError) as error:
            raise RequestError(f"a tool call's arguments must be a JSON object ({error})", param="messages") from error
        return {"id": self.id, "type": "function", "function": {"name": self.function.name, "arguments": arguments}}


class _ImageUrl(Struct):
    url: str = ""


class _ContentPart(Struct):
    type: str
    text: str | None = None
    image_url: _ImageUrl | None = None

    def for_template(self) -> JsonObject:
        """Return the part as transformers writes it. A picture is always bytes, since a string would be a path."""
        if self.type == "image_url" and self.image_url:
            return {"type": "image", "image": _content_of(self.image_url.url)}
        if self.type != "text" or self.text is None:
            message = f"a {self.type[:40]!r} part has no text, and only text and image_url are read"
            raise RequestError(message, param="messages")
        return {"type": "text", "text": self.text}


def _content_of(url: str) -> bytes:
    header, _, encoded = url.partition(",")
    if not (header.lower().startswith("data:") and header.lower().endswith(";base64")):
        message = "the server fetches no URL and reads no file, but only text and data:image/png;base64,... Send that"
        raise RequestError(message, param="messages")
    try:
        return base64.b64decode(encoded)
    except ValueError as error:
        raise RequestError(f"an image's data is not base64 ({error}). Encode it again", param="messages") from error


class Message(Struct):
    """A chat message. Clients send answers back with all their fields, so unknown ones pass."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_ContentPart] | None = None
    name: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: object = None

    def for_template(self) -> JsonObject:
        """Return the message as chat templates read it."""
        role = "system" if self.role == "developer" else self.role
        calls = [call.for_template() for call in self.tool_calls or ()]
        extras = {"name": self.name, "tool_call_id": self.tool_call_id, "tool_calls": calls}
        if isinstance(self.reasoning_content, str):
            extras["reasoning_content"] = self.reasoning_content
        return {"role": role, "content": self._content()} | {key: value for key, value in extras.items() if value}

    @property
    def has_images(self) -> bool:
        return isinstance(self.content, list) and any(part.type == "image_url" for part in self.content)

    def _content(self) -> str | list[JsonObject]:
        if self.content is None and self.role != "assistant":
            raise RequestError(f"a {self.role} message has no content. Give some", param="messages")
        if not isinstance(self.content, list):
            return self.content or ""
        parts = [part.for_template() for part in self.content]
        if not self.has_images:
            return "".join(part["text"] for part in parts)
        if self.role != "user":
            raise RequestError(f"a {self.role} message has an image. Put it in a user's", param="messages")
        return parts


class _Schema(Struct):
    schema: JsonObject = {}


class _ResponseFormat(Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None

    def schema(self) -> JsonObject | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise RequestError('give json_schema with the type "json_schema", and only then', param="response_format")
        if self.json_schema:
            return self.json_schema.schema
        return {"type": "object"} if self.type == "json_object" else None


class _StreamOptions(Struct):
    include_usage: bool | None = None


class Request(Struct, kw_only=True):
    """The parameters that both routes take."""

    default_max_tokens: ClassVar[int]

    settings: JsonObject
    """The parameters that have our settings' names, and are checked as those."""
    max_tokens: _Count | None = None
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    seed: int | None = None
    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)
    response_format: _ResponseFormat | None = None

    @property
    def choices(self) -> int:
        """How many answers it asks for."""
        return self.n

    @property
    def has_images(self) -> bool:
        return False

    def shared_settings(self) -> JsonObject:
        """Return the settings of all its choices, but for their seeds."""
        max_new_tokens = self.default_max_tokens if self.max_tokens is None else self.max_tokens
        json_schema = self.response_format.schema() if self.response_format else None
        return self.settings | {"max_new_tokens": max_new_tokens, "json_schema": json_schema}

    def seed_of(self, choice: int) -> int | None:
        return None if self.seed is None else (self.seed + choice) % 2**64


class ChatRequest(Request, kw_only=True):
    default_max_tokens = _UNLIMITED

    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] = 0
    tools: Annotated[list[Tool], Meta(max_length=MOST_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True

    def __post_init__(self) -> None:
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        self.settings["logprobs"] = self.top_logprobs if self.logprobs else None

    @property
    def has_images(self) -> bool:
        return any(message.has_images for message in self.messages)


class CompletionRequest(Request, kw_only=True):
    default_max_tokens = 16

    prompt: str | list[int | str | list[int]]
    logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    echo: bool = False

    def __post_init__(self) -> None:
        self.settings["logprobs"] = self.logprobs

    @property
    def choices(self) -> int:
        return self.n * len(self.prompts())

    def prompts(self) -> list[Any]:
        """Return each prompt: text or token ids, or, from a mixed list, a number that the encoder then refuses."""
        is_one = isinstance(self.prompt, str) or all(isinstance(each, int) for each in self.prompt)
        return [self.prompt] if is_one else list(self.prompt)


AnyRequest = TypeVar("AnyRequest", bound=Request)


def without_ignored(fields: JsonObject) -> JsonObject:
    """Drop the parameters that have no effect, and those at the only value that is accepted."""
    return {
        name: value for name, value in fields.items() if name not in _NO_EFFECT and value != _DEFAULTS_ONLY.get(name)
    }


def parse(fields: JsonObject, kind: type[AnyRequest]) -> AnyRequest:
    """Check the parameters of a request to generate."""
    given = _in_our_terms(without_ignored(fields))
    settings = {name: given.pop(name) for name in _SETTINGS if name in given}
    return checked(given, kind, settings=settings)


def _in_our_terms(fields: JsonObject) -> JsonObject:
    """Translate the names and special values that the clients of vLLM and llama.cpp send."""
    given = dict(fields)
    for other, ours in _OTHER_NAMES.items():
        if other in given:
            value = given.pop(other)
            if given.setdefault(ours, value) != value:
                raise RequestError(f"{other} is another name for {ours}, and they differ. Drop one", param=other)
    if given.get("top_k") == -1:
        given["top_k"] = 0
    if given.get("top_p") == 0:  # The likeliest token is always kept.
        given |= {"top_p": 1, "top_k": 1}
    for name in ("max_tokens", "max_completion_tokens"):
        if given.get(name) == -1:
            given[name] = _UNLIMITED
    for name, nothing in (("stop", ""), ("stop", [""]), ("logit_bias", [])):
        if given.get(name) == nothing:
            del given[name]
    if given.get("logprobs") is False:
        del given["logprobs"]
    return given
