"""Reads the tags of an answer's parts from a tokenizer's `response_template`, transformers' description of them."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

_LEADING_SPACE = re.compile(r"\A(?:\\[sn][*+?])*")
_LITERAL_START = re.compile(r"(?:(?:\\\W|[^\\.^$*+?()\[\]{}|])(?![*+?{]))*")


class Part(NamedTuple):
    """One of a template's `fields`."""

    opening: str
    closing: str
    is_plain_json: bool
    """Whether all that lies between the two is a JSON object, as it stands."""


def find_part(template: Mapping[str, Any] | None, *names: str) -> Part | None:
    """Return the first of the named parts that the template has, if fixed text opens and closes it."""
    fields = (template or {}).get("fields") or {}
    field = next((fields[name] for name in names if name in fields), None)
    if not isinstance(field, Mapping):
        return None
    opening = _tag(field, "open")
    closing = _tag(field, "close")
    has_captures = "(?P<" in str(field.get("open_pattern"))
    is_plain_json = field.get("content") == "json" and not field.get("content_args") and not has_captures
    return Part(opening, closing, is_plain_json) if opening and closing else None


def _tag(field: Mapping[str, Any], key: str) -> str:
    """Return a tag: the first of those listed, or as much of the start of a pattern as is fixed text."""
    if given := field.get(key):
        return str(given if isinstance(given, str) else given[0]).strip()
    pattern = _LEADING_SPACE.sub("", str(field.get(f"{key}_pattern", "")))
    literal = _LITERAL_START.match(pattern)
    return re.sub(r"\\(.)", r"\1", literal[0]).strip() if literal else ""
