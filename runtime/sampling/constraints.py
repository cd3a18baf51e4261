"""Structured output: holds an answer to a JSON schema, a regular expression or a grammar, through llguidance."""

import codecs
import contextlib
import copy
import json
from collections.abc import Mapping, Sequence

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark
from numpy.typing import NDArray

from qcompile.errors import InputError, first_line
from qcompile.runtime.sampling.lark import START
from qcompile.runtime.sampling.schemas import JsonSchema, bare_schema, check_constants
from qcompile.runtime.sampling.settings import Settings

# With free whitespace, a small model can write it forever.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LIMITS = LLParserLimits(verbose_errors=False)


def _brief(message: str) -> str:
    """Shorten one of llguidance's errors to a line."""
    return " ".join(message.split())[:300]


def json_rule(schema: JsonSchema) -> str:
    """Return the body of a rule, in llguidance's Lark, that matches the JSON which `schema` allows."""
    try:
        text = json.dumps({**schema, "x-guidance": JSON_STYLE}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"the schema is not JSON ({first_line(error)}). Repair it") from error
    check_constants(schema)
    return f"%json {text}"


def grammar_of(settings: Settings) -> str | None:
    """Return the checked grammar of the settings' `json_schema` or `regex`, or None if they have neither."""
    if settings.json_schema is not None and settings.regex is not None:
        raise InputError("an answer follows either json_schema or regex. Drop one")
    if settings.json_schema is not None:
        return checked(START + json_rule(bare_schema(settings.json_schema)), "json_schema")
    if settings.regex is not None:
        return checked(f"{START}/{regex_to_lark(settings.regex, '')}/", "regex")
    return None


def problem_with(grammar: str) -> str:
    """Say why a grammar cannot be enforced, or return "" if it can."""
    return LLMatcher.validate_grammar(grammar, limits=_LIMITS)


def checked(grammar: str, name: str) -> str:
    """Return a grammar, or refuse it under that name."""
    if problem := problem_with(grammar):
        raise InputError(f"this {name} cannot be enforced ({_brief(problem)}). Change or simplify it")
    return grammar


class ConstrainedText:
    """The `Detokenizer` of a constrained answer. It gives exactly the bytes that the constraint checked."""

    def __init__(self, table: LLTokenizer, marks: Mapping[int, str] | None = None) -> None:
        self._table = table
        self._marks = marks or {}
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, token: int) -> str:
        """Take a token, and return the characters that it completes."""
        if self._table.is_special_token(token):
            return self._marks.get(token, "")
        return self._decoder.decode(self._table.decode_bytes([token]))

    def pending_text(self) -> str:
        """Return the bytes of an unfinished character, as they would read if no token followed."""
        held, _ = self._decoder.getstate()
        return held.decode(errors="replace")


class Constraint:
    """One answer's place in some grammars, which decides the tokens that may come next. It must keep to any one.

    Each has a matcher of its own: in one grammar, llguidance's greedy lexer would commit to their longest start.
    """

    def __init__(self, table: LLTokenizer, *grammars: str) -> None:
        self.table = table
        self._matchers = [LLMatcher(table, grammar, log_level=0, limits=_LIMITS) for grammar in grammars]
        self._check()

    def copy(self) -> "Constraint":
        """Return an independent constraint in the same state, without compiling the grammar again."""
        twin = copy.copy(self)
        twin._matchers = [matcher.deep_copy() for matcher in self._matchers]
        return twin

    def forbidden(self, size: int) -> NDArray[np.bool_]:
        """Return, for each of the first `size` tokens, whether it is forbidden next."""
        allowed = _union([matcher.compute_logit_bias() for matcher in self._matchers])
        self._check()
        forbidden: NDArray[np.bool_] = np.frombuffer(allowed, np.uint8, size) == 0
        return forbidden

    def masks(self, draft_tokens: Sequence[int]) -> list[bytes]:
        """Return bitmasks of the tokens that are allowed next, and after each draft token.

        The list stops at a draft token that ends or breaks the format.
        """
        masks = [self._bitmask()]
        ahead = self.copy() if draft_tokens else self
        with contextlib.suppress(InputError):
            for token in draft_tokens:
                byte, bit = divmod(token, 8)
                if not (masks[-1][byte] >> bit) & 1:
                    break
                ahead.add(token)
                if ahead.is_complete:
                    break
                masks.append(ahead._bitmask())
        return masks

    def add(self, token: int) -> None:
        """Advance past a token of the answer, and drop the grammars that it has left."""
        self._matchers = [matcher for matcher in self._matchers if matcher.consume_token(token)] or self._matchers
        self._check()

    @property
    def is_complete(self) -> bool:
        """Whether nothing more is allowed."""
        return all(matcher.is_stopped() for matcher in self._matchers)

    def _bitmask(self) -> bytes:
        mask = _union([matcher.compute_bitmask() for matcher in self._matchers])
        self._check()
        return mask

    def _check(self) -> None:
        for matcher in self._matchers:
            if matcher.is_error():
                problem = _brief(matcher.get_error())
                raise InputError(f"the answer's format cannot be enforced ({problem}). Change or simplify it")


def _union(masks: Sequence[bytes]) -> bytes:
    if len(masks) == 1:
        return masks[0]
    union: bytes = np.bitwise_or.reduce([np.frombuffer(mask, np.uint8) for mask in masks]).tobytes()
    return union
