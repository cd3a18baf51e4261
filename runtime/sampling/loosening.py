"""Takes out of a JSON schema the keywords that no grammar can enforce, such as a pattern with a lookahead."""

import logging
from collections.abc import Mapping

from qcompile.runtime.sampling.constraints import json_rule, problem_with
from qcompile.runtime.sampling.lark import START
from qcompile.runtime.sampling.schemas import JsonSchema, JsonValue

_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_OPTIONAL = (
    *("pattern", "format", "multipleOf", "uniqueItems", "contains", "minContains", "maxContains", "not"),
    *("propertyNames", "patternProperties", "minProperties", "maxProperties", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "if", "then", "else", "unevaluatedItems"),
)
"""The keywords that a value can do without, and still have the right type."""
_NAMES_SHOWN = 5


def enforceable(schema: JsonSchema, owner: str) -> JsonSchema:
    """Return the schema, loosened with a warning if it must be. `owner` names it there."""
    if _compiles(schema):
        return schema
    dropped: list[str] = []
    loosened: JsonSchema = _loosened(schema, "", dropped)
    if dropped:
        names = ", ".join(dropped[:_NAMES_SHOWN])
        logging.getLogger("qcompile").warning(
            "%s: no grammar can enforce %r, so the answer may break that", owner, names
        )
    return loosened


def _compiles(schema: JsonSchema) -> bool:
    return not problem_with(START + json_rule(schema))


def _loosened(schema: JsonValue, path: str, dropped: list[str]) -> JsonValue:
    """Loosen a schema or a list of them, and add the path of each keyword that goes to `dropped`."""
    if isinstance(schema, list):
        return [_loosened(each, path, dropped) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    kept = {}
    for keyword, value in schema.items():
        if keyword in _BY_NAME and isinstance(value, Mapping):
            value = {name: _loosened(each, f"{path}{name}.", dropped) for name, each in value.items()}
        elif keyword in _SCHEMAS:
            value = _loosened(value, path, dropped)

        if keyword in _OPTIONAL and not _compiles({keyword: value}):
            dropped.append(path + keyword)
        elif keyword == "oneOf" and "anyOf" not in schema and not _compiles({keyword: value}):
            dropped.append(path + keyword)
            kept["anyOf"] = value
        else:
            kept[keyword] = value
    return kept
