"""A function's parameters, each with a JSON schema that stands on its own."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from urllib.parse import unquote

from qcompile.errors import InputError
from qcompile.runtime.sampling.constraints import checked, json_rule
from qcompile.runtime.sampling.lark import START
from qcompile.runtime.sampling.loosening import enforceable
from qcompile.runtime.sampling.schemas import JsonSchema, JsonValue
from qcompile.serve.protocol import Function

MOST_IN_ANY_ORDER = 64
"""llguidance keeps the keys that have been written as the bits of one word."""
_OTHER_SHAPES = ("$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties", "maxProperties")
_WHOLE = "#/$defs/whole"


@dataclass(frozen=True)
class Parameters:
    """The checked schema of a function's arguments."""

    schema: JsonSchema

    @classmethod
    def of(cls, function: Function) -> "Parameters":
        """Read a function's schema. One that names its parameters takes no others, unless it says so."""
        given = function.parameters or {"properties": {}}
        defaults: dict[str, JsonValue] = {"type": "object"}
        if "properties" in given:
            defaults["additionalProperties"] = False
        schema = enforceable(defaults | given, f"the tool {function.name}")
        checked(START + json_rule(schema), "schema")
        return cls(schema)

    def standalone(self, part: JsonValue) -> JsonSchema:
        """Return a part of the schema, with all that it refers to."""
        schema: JsonSchema = part if isinstance(part, Mapping) else {}
        moved = _with_moved_references(schema)
        if moved == schema:
            return schema
        whole = {key: value for key, value in self.schema.items() if key not in ("$id", "$schema")}
        return {**moved, "$defs": {"whole": _with_moved_references(whole)}}

    def resolved(self, part: JsonValue) -> JsonSchema:
        """Return a part of the schema, or what it refers to if it is only a reference."""
        seen = set()
        while isinstance(part, Mapping) and (reference := part.get("$ref")) and reference not in seen:
            seen.add(reference)
            steps = [unquote(step).replace("~1", "/").replace("~0", "~") for step in reference.split("/")[1:]]
            try:
                part = reduce(
                    lambda node, step: node[int(step) if isinstance(node, list) else step], steps, self.schema
                )
            except (LookupError, ValueError, TypeError) as error:
                raise InputError(f"the schema's reference {reference[:40]!r} is no path in it. Change it") from error
        return part if isinstance(part, Mapping) else {}

    def alternatives(self, part: JsonValue) -> list[JsonSchema]:
        """Split a part of the schema into schemas that each have constants, one type, or neither."""
        schema = self.resolved(part)
        if choices := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf", [])[:1]:
            return [self.resolved(choice) for choice in choices]
        if isinstance(schema.get("type"), list) and "enum" not in schema:
            return [{**schema, "type": name} for name in schema["type"]]
        return [schema]


def constants_of(schema: JsonSchema) -> list[JsonValue]:
    """Return the values that a schema lists, if it lists any."""
    return [schema["const"]] if "const" in schema else list(schema.get("enum", ()))


def lists_its_keys(schema: JsonSchema) -> bool:
    """Whether an object's schema is a plain list of its keys, so that a grammar can take them in any order."""
    properties = schema.get("properties", {})
    is_closed = schema.get("additionalProperties", "properties" not in schema) is False
    is_plain = not any(keyword in schema for keyword in _OTHER_SHAPES) and set(schema.get("required", ())) <= set(
        properties
    )
    return is_closed and is_plain and len(properties) <= MOST_IN_ANY_ORDER


def _with_moved_references(node: JsonValue) -> JsonValue:
    if isinstance(node, list):
        return [_with_moved_references(item) for item in node]
    if not isinstance(node, Mapping):
        return node
    moved = {key: _with_moved_references(value) for key, value in node.items()}
    if isinstance(node.get("$ref"), str) and node["$ref"].startswith("#"):
        moved["$ref"] = _WHOLE + node["$ref"][1:]
    return moved
