"""The settings of one generation."""

from collections.abc import Mapping
from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta

from qcompile.errors import InputError
from qcompile.runtime.sampling.schemas import JsonValue

_StopString = Annotated[str, Meta(min_length=1, max_length=1024)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_OWN_VARIABLES = {"messages", "tools", "add_generation_prompt"}


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The sampling parameters, stop conditions and output format of one generation. docs/api.md describes each."""

    max_new_tokens: Annotated[int, Meta(ge=0)] = 256
    temperature: Annotated[float, Meta(ge=0, le=1000)] = 0.0
    """0 is greedy."""
    top_k: Annotated[int, Meta(ge=0)] = 0
    """0 is off."""
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.001, le=1000)] = 1.0
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] = {}
    seed: Annotated[int, Meta(ge=0)] | None = None
    stop: Annotated[tuple[_StopString, ...], Meta(max_length=64)] = ()
    ignore_eos: bool = False
    raw: bool = False
    """Use a text prompt as it is, without the chat template."""
    system: str | None = None
    json_schema: dict[str, JsonValue] | None = None
    regex: Annotated[str, Meta(max_length=100_000)] | None = None
    logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    """How many of the likeliest tokens to list beside each chosen one."""
    speculate: bool = True
    cache_salt: Annotated[str, Meta(min_length=1, max_length=1024)] | None = None
    """A key to the prefix cache: only generations with the same salt share pages."""
    chat_template_kwargs: dict[str, JsonValue] | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None

    def __post_init__(self) -> None:
        if reserved := _OWN_VARIABLES.intersection(self.chat_template_kwargs or ()):
            raise ValueError(f"it may not set {min(reserved)}")

    @property
    def template_variables(self) -> dict[str, JsonValue]:
        """The chat template's variables. An effort also sets `enable_thinking`, which is all that many read."""
        effort = self.reasoning_effort
        implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        return implied | (self.chat_template_kwargs or {})

    @property
    def changes_logits(self) -> bool:
        """Whether a penalty or a bias applies."""
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty or self.logit_bias)


def make_settings(*layers: Mapping[str, object]) -> Settings:
    """Merge and check settings. Later layers override earlier ones, and a value of None means not given."""
    given: dict[str, object] = {}
    for layer in layers:
        given |= {name: value for name, value in layer.items() if value is not None}
    if unknown := given.keys() - set(Settings.__struct_fields__):
        raise InputError(f"unknown setting {min(unknown)!r}. Choose from {', '.join(Settings.__struct_fields__)}")
    if isinstance(given.get("stop"), str):
        given["stop"] = [given["stop"]]
    checked = {name: _checked(name, value) for name, value in given.items()}
    return msgspec.convert(checked, Settings, str_keys=True)


def _checked(name: str, value: object) -> object:
    """Check one setting alone, so that an error can name it. Return its value, with a NumPy scalar as Python's."""
    if isinstance(value, np.generic):
        value = value.item()
    try:
        msgspec.convert({name: value}, Settings, str_keys=True)
    except msgspec.ValidationError as error:
        expected = str(error).partition(" - at ")[0].replace("`", "").lower()
        raise InputError(f"{name} cannot be {repr(value)[:40]}: {expected}") from error
    return value
