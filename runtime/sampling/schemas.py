"""Finds the JSON schema in what a caller gives as one, and refuses what would silently go unenforced."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from qcompile.errors import InputError

JsonValue: TypeAlias = Any
JsonSchema: TypeAlias = Mapping[str, JsonValue]

_WRAPPING_KEYS = ("response_format", "json_schema", "schema", "function", "parameters", "input_schema")
_WRAPPER_TYPES = (None, "json_schema", "json_object", "function")
_ASSERTIONS = {
    *("$ref", "$dynamicRef", "allOf", "anyOf", "oneOf", "not", "if", "const", "enum"),
    *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("required", "minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"),
    *("items", "prefixItems", "unevaluatedItems", "contains", "minItems", "maxItems", "uniqueItems"),
    *("minLength", "maxLength", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
"""The keywords of JSON Schema, besides "type", that restrict a value."""
_ANNOTATIONS = {"$schema", "$id", "$comment", "$defs", "definitions", "title", "description", "default", "examples"}
_LARGEST_EXACT_INTEGER = 2**53


def bare_schema(given: JsonSchema) -> JsonSchema:
    """Take the schema out of OpenAI's `response_format`, any part of that, or a function's definition.

    JSON Schema ignores the keys that it does not know, so a wrapper itself would allow every answer.
    """
    while given.get("type") in _WRAPPER_TYPES and _ASSERTIONS.isdisjoint(given):
        wrapped = [given[key] for key in _WRAPPING_KEYS if isinstance(given.get(key), Mapping)]
        if wrapped:
            given = wrapped[0]
        elif given.get("type") == "json_object":
            return {"type": "object"}
        elif unknown := [key for key in given if key not in _ANNOTATIONS]:
            raise InputError(
                f"the schema has the key {unknown[0][:40]!r} but no keyword of JSON Schema, so it would allow any "
                'answer. Describe the answer with "type", "properties" or "enum"'
            )
        else:
            break
    return given


def check_constants(schema: JsonSchema) -> None:
    """Refuse an integer in a `const` or an `enum` that llguidance would round, since it keeps numbers as doubles."""
    unvisited: list[tuple[object, bool]] = [(schema, False)]
    while unvisited:
        value, is_constant = unvisited.pop()
        if isinstance(value, Mapping):
            unvisited += [(item, is_constant or key in ("const", "enum")) for key, item in value.items()]
        elif isinstance(value, list | tuple):
            unvisited += [(item, is_constant) for item in value if not isinstance(item, str)]
        elif is_constant and isinstance(value, int) and abs(value) > _LARGEST_EXACT_INTEGER:
            raise InputError(
                f"the schema's constant {value} cannot be enforced, as it is beyond 2^53. Make it a string"
            )
