"""Reads the calls that a model wrote under `calls_grammar`, and gives their arguments as JSON."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple

from llguidance import LLTokenizer
from tokenizers import Tokenizer

from qcompile.files import JsonObject
from qcompile.runtime.sampling.constraints import ConstrainedText
from qcompile.runtime.sampling.schemas import JsonValue
from qcompile.runtime.text.marks import Marks, marks_for
from qcompile.serve.tools.formats import ANY_ID, CallFormat, new_call
from qcompile.serve.tools.parameters import Parameters, constants_of

_JSON_TYPES = {
    "integer": int,
    "number": int | float,
    "boolean": bool,
    "null": type(None),
    "array": list,
    "object": dict,
}
_SCALAR = re.compile(r"[\w.+-]+")


class _Unfinished(Exception):
    """The text ends inside a call."""


def read_calls(
    tokens: Sequence[int],
    format: CallFormat,
    functions: Mapping[str, Parameters],
    tokenizer: Tokenizer,
    table: LLTokenizer,
) -> list[JsonObject]:
    """Return the calls that `tokens`, which follow the format's opening, hold to their ends."""
    marks = marks_for((format.middle, format.separator or "", format.ending, *astuple(format.arguments)), tokenizer)
    text = "".join(map(ConstrainedText(table, marks.of_token).add, tokens))
    calls = []
    with contextlib.suppress(_Unfinished):
        for name, arguments in _Reader(text, format, functions, marks).calls():
            calls.append(new_call(name, arguments))
    return calls


class _Reader:
    """Goes through the text once. Its methods return JSON, as text, so that no number is rounded."""

    def __init__(self, text: str, format: CallFormat, functions: Mapping[str, Parameters], marks: Marks) -> None:
        self._rest = text
        self._format = format
        self._syntax = format.arguments
        self._functions = functions
        self._marks = marks

    def calls(self) -> Iterator[tuple[str, str]]:
        """Yield each call's name and arguments."""
        format = self._format
        while True:
            longest_first = sorted(self._functions, key=len, reverse=True)
            name = next((name for name in longest_first if self._skip(name + format.middle)), None)
            if name is None:
                return
            if self._syntax.values == "json":
                self._rest = "{" + self._rest
                arguments = self._json()
                self._rest = "}" + self._rest
            elif self._syntax.values == "quoted":
                arguments = self._quoted_pairs()
            else:
                arguments = self._bare_pairs(self._functions[name])
            yield name, arguments
            if not format.separator or not self._skip(format.separator):
                return

    def _match(self, text: str) -> re.Match[str] | None:
        pattern = re.escape(self._marks.marked(text)).replace(ANY_ID, "[A-Za-z0-9]{9}")
        return re.match(pattern, self._rest)

    def _skip(self, text: str) -> bool:
        """Go past a text of the format if that comes next, and return whether it did."""
        found = self._match(text)
        if found:
            self._rest = self._rest[found.end() :]
        return bool(found)

    def _until(self, ending: str) -> str:
        """Return the text up to `ending`, and go past both."""
        text, found, self._rest = self._rest.partition(self._marks.marked(ending))
        if not found:
            raise _Unfinished
        return text

    def _json(self) -> str:
        try:
            _, end = json.JSONDecoder().raw_decode(self._rest)
        except json.JSONDecodeError as error:
            raise _Unfinished from error
        text = self._rest[:end]
        self._rest = self._rest[end:]
        return text

    def _bare_pairs(self, parameters: Parameters) -> str:
        syntax = self._syntax
        properties = parameters.resolved(parameters.schema).get("properties", {})
        pairs = {}
        while self._skip(syntax.before_key):
            key = self._until(syntax.before_value)
            pairs[key] = _typed(self._until(syntax.after_value), parameters, properties.get(key))
        if not self._match(self._format.ending.rstrip()):
            raise _Unfinished
        return _object(pairs)

    def _quoted_pairs(self) -> str:
        """Read up to the closing brace, but not that."""
        pairs = {}
        while not self._rest.startswith("}"):
            key = self._until(self._syntax.before_value)
            pairs[key] = self._quoted_value()
            self._skip(self._syntax.between)
        return _object(pairs)

    def _quoted_value(self) -> str:
        if self._skip(self._syntax.quote):
            return _string(self._until(self._syntax.quote))
        if self._skip("{"):
            text = self._quoted_pairs()
            self._skip("}")
            return text
        if self._skip("["):
            items = []
            while not self._skip("]"):
                items.append(self._quoted_value())
                self._skip(",")
            return f"[{', '.join(items)}]"
        scalar = _SCALAR.match(self._rest)
        if not scalar:
            raise _Unfinished
        self._rest = self._rest[scalar.end() :]
        return scalar[0]


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _object(pairs: Mapping[str, str]) -> str:
    return "{" + ", ".join(f"{_string(key)}: {value}" for key, value in pairs.items()) + "}"


def _typed(text: str, parameters: Parameters, part: JsonValue) -> str:
    """Return a bare value as JSON: as it stands if that gives a type other than a string which its schema allows."""
    try:
        value = json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        return _string(text)
    for schema in parameters.alternatives(part) if not isinstance(value, str) else ():
        constants = constants_of(schema)
        kind = schema.get("type")
        if value in constants if constants else kind is None or isinstance(value, _JSON_TYPES.get(str(kind), ())):
            return text
    return _string(text)
