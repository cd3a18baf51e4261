"""The grammar that holds tool calls to their format and their schemas. Arguments may come in any order."""

import json
from collections.abc import Callable, Mapping

from llguidance import LLTokenizer, regex_to_lark

from qcompile.runtime.sampling.constraints import json_rule
from qcompile.runtime.sampling.lark import ANY_TEXT, START, literal, text_until
from qcompile.runtime.sampling.schemas import JsonSchema, JsonValue
from qcompile.serve.tools.formats import ANY_ID, CallFormat
from qcompile.serve.tools.parameters import MOST_IN_ANY_ORDER, Parameters, constants_of, lists_its_keys

MOST_CALLS = 8
_ANY_KEY = r"/[\w.-]{1,64}/"
_SCALARS = ("number", "boolean", "null")


def calls_grammar(
    format: CallFormat, functions: Mapping[str, Parameters], table: LLTokenizer, *, is_single: bool
) -> str:
    """Return the grammar of all that follows the format's opening."""
    rules = _Rules(table)
    calls = []
    for name, parameters in functions.items():
        arguments = _Arguments(rules, format, parameters)
        calls.append(arguments.call(name))
    call = rules.add(" | ".join(calls))
    more_calls = ""
    if format.separator and not is_single:
        more_calls = f"({rules.text(_after_arguments(format, format.separator))} {call}){{0,{MOST_CALLS - 1}}}"
    return "\n".join(
        [f"{START}{call} {more_calls} {rules.text(_after_arguments(format, format.ending))}", *rules.lines]
    )


def _after_arguments(format: CallFormat, text: str) -> str:
    """Leave out JSON's closing brace, which is the arguments' own."""
    return text.removeprefix("}") if format.arguments.values == "json" else text


class _Rules:
    """Collects a grammar's rules."""

    def __init__(self, table: LLTokenizer) -> None:
        self.table = table
        self.lines: list[str] = []
        self._count = 0
        self._names: dict[str, str] = {}

    def new_name(self) -> str:
        self._count += 1
        return f"rule{self._count}"

    def add(self, body: str) -> str:
        """Return the name of a rule with this body."""
        if body not in self._names:
            self._names[body] = self.new_name()
            self.lines.append(f"{self._names[body]}: {body}")
        return self._names[body]

    def text(self, text: str) -> str:
        """Return an expression for a format's text."""
        return " /[A-Za-z0-9]{9}/ ".join(literal(part, self.table) for part in text.split(ANY_ID))

    def until(self, ending: str, regex: str) -> str:
        """Return the name of a rule for a text and its `ending`."""
        key = f"{regex} until {ending}"
        if key not in self._names:
            self._names[key] = self.new_name()
            self.lines.append(text_until(self._names[key], ending, self.table, regex))
        return self._names[key]

    def in_any_order(self, items: list[str], required: list[bool], between: str) -> str:
        """Return an expression for the `items`, each at most once. Its parameter has a bit for each that has come."""
        if not items:
            return '""'
        name = self.new_name()
        needs = [f"bit_set({index})" for index, is_required in enumerate(required) if is_required]
        condition = needs.pop() if needs else ""
        for need in needs:
            condition = f"and({need}, {condition})"
        later = [f'"" %if {condition}' if condition else '""']
        later += [f"{between} {item} {name}::set_bit({bit}) %if bit_clear({bit})" for bit, item in enumerate(items)]
        self.lines.append(f"{name}::_ : {' | '.join(later)}")
        first = [f"{item} {name}::{1 << bit:#x}" for bit, item in enumerate(items)]
        return self.add(" | ".join(first if any(required) else [*first, '""']))


class _Arguments:
    """Writes the rules for one function's arguments."""

    def __init__(self, rules: _Rules, format: CallFormat, parameters: Parameters) -> None:
        self._rules = rules
        self._middle = format.middle
        self._syntax = format.arguments
        self._parameters = parameters
        self._quoted_rules: dict[str, str] = {}
        """By their schemas, which may refer to themselves."""

    def call(self, name: str) -> str:
        """Return an expression for the function's name and its arguments."""
        rules = self._rules
        schema = self._parameters.schema
        if self._syntax.values != "json":
            value = self._bare if self._syntax.values == "bare" else self._quoted
            return f"{rules.text(name + self._middle)} {self._pairs(self._parameters.resolved(schema), value)}"
        if lists_its_keys(schema):
            return f'{rules.text(name + self._middle)} {self._pairs(schema, self._json)} "}}"'
        return f"{rules.text(name + self._middle.removesuffix('{'))} {rules.add(json_rule(schema))}"

    def _pairs(self, schema: JsonSchema, value: Callable[[JsonValue], str]) -> str:
        """Return an expression for an object's keys and values. `value` gives one for a value and what follows it."""
        rules = self._rules
        syntax = self._syntax
        between = rules.text(syntax.between)
        properties = schema.get("properties")
        if properties is None or len(properties) > MOST_IN_ANY_ORDER:
            other = value(schema.get("additionalProperties"))
            pair = rules.add(f"{rules.text(syntax.before_key)} {_ANY_KEY} {rules.text(syntax.before_value)} {other}")
            return f"({pair} ({between} {pair})*)?"
        keys = [key for key, part in properties.items() if part is not False]
        pairs = []
        for key in keys:
            written = json.dumps(key, ensure_ascii=False)[1:-1] if syntax.values == "json" else key
            start = rules.text(syntax.before_key + written + syntax.before_value)
            pairs.append(rules.add(f"{start} {value(properties[key])}"))
        return rules.in_any_order(pairs, [key in schema.get("required", ()) for key in keys], between)

    def _json(self, schema: JsonValue) -> str:
        return self._rules.add(json_rule(self._parameters.standalone(schema)))

    def _bare(self, part: JsonValue) -> str:
        """A value that may be any string is any text. Which type that has is decided when it is read."""
        rules = self._rules
        ending = self._syntax.after_value
        choices = []
        for schema in self._parameters.alternatives(part):
            if constants := constants_of(schema):
                texts = (each if isinstance(each, str) else json.dumps(each) for each in constants)
                choices += [rules.text(text + ending) for text in texts]
            elif schema.get("type", "string") == "string":
                return rules.until(ending, _string_regex(schema))
            else:
                choices.append(f"{self._json(schema)} {rules.text(ending)}")
        return rules.add(" | ".join(choices))

    def _quoted(self, part: JsonValue) -> str:
        key = repr(part)
        if key not in self._quoted_rules:
            name = self._quoted_rules[key] = self._rules.new_name()
            alternatives = self._parameters.alternatives(part)
            choices = [
                self._quoted_type(each) if len(alternatives) == 1 else self._quoted(each) for each in alternatives
            ]
            self._rules.lines.append(f"{name}: {' | '.join(choices)}")
        return self._quoted_rules[key]

    def _quoted_type(self, schema: JsonSchema) -> str:
        rules = self._rules
        quote = self._syntax.quote
        kind = schema.get("type")
        if constants := constants_of(schema):
            return " | ".join(rules.text(_quoted_constant(each, quote)) for each in constants)
        if kind == "string":
            return f"{rules.text(quote)} {rules.until(quote, _string_regex(schema))}"
        if kind == "object":
            return f'"{{" {self._pairs(schema, self._quoted)} "}}"'
        if kind == "array":
            item = self._quoted(schema.get("items"))
            least = schema.get("minItems", 0)
            most = schema.get("maxItems")
            others = f'("," {item}){{{max(0, least - 1)},{"" if most is None else max(0, most - 1)}}}'
            return f'"[" ({item} {"" if most == 1 else others}){"" if least else "?"} "]"'
        if kind:
            return self._json(schema)
        return " | ".join(self._quoted({"type": each}) for each in ("string", "object", "array", *_SCALARS))


def _quoted_constant(value: JsonValue, quote: str) -> str:
    if isinstance(value, str):
        return quote + value + quote
    if isinstance(value, list):
        return f"[{','.join(_quoted_constant(each, quote) for each in value)}]"
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_quoted_constant(each, quote)}" for key, each in value.items()) + "}"
    return json.dumps(value)


def _string_regex(schema: JsonSchema) -> str:
    """Return a regex for a string that has no escapes: by its pattern, or else by its length."""
    if pattern := schema.get("pattern"):
        before = "" if pattern.startswith("^") else "(?s:.*)"
        after = "" if pattern.endswith("$") else "(?s:.*)"
        return f"/{before}(?:{regex_to_lark(pattern.removeprefix('^').removesuffix('$'))}){after}/"
    if "minLength" in schema or "maxLength" in schema:
        return f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"
    return ANY_TEXT
