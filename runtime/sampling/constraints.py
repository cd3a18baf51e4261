"""Structured output: holds an answer to a JSON schema, a regular expression or a grammar, through llguidance."""

import codecs
import copy
import json
from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from qcompile.errors import InputError, first_line
from qcompile.runtime.sampling.schemas import JsonSchema, bare_schema, check_constants
from qcompile.runtime.sampling.settings import Settings

# With free whitespace, a small model can write it forever.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LIMITS = LLParserLimits(verbose_errors=False)


def _brief(message: str) -> str:
    """Shorten one of llguidance's errors to a line."""
    return " ".join(message.split())[:300]


def json_rule(schema: JsonSchema, is_lenient: bool = False) -> str:
    """Return the body of a rule, in llguidance's Lark, that matches the JSON which `schema` allows.

    A lenient rule skips the keywords that cannot be enforced, where another refuses them.
    """
    options = JSON_STYLE | {"lenient": is_lenient}
    try:
        text = json.dumps({**schema, "x-guidance": options}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"the schema is not JSON ({first_line(error)}). Repair it") from error
    check_constants(schema)
    return f"%json {text}"


def grammar_of(settings: Settings) -> str | None:
    """Return the checked grammar of the settings' `json_schema` or `regex`, or None if they have neither."""
    if settings.json_schema is not None and settings.regex is not None:
        raise InputError("an answer follows either json_schema or regex. Drop one")
    if settings.json_schema is not None:
        name = "json_schema"
        schema = bare_schema(settings.json_schema)
        grammar = f"start: {json_rule(schema)}"
    elif settings.regex is not None:
        name = "regex"
        grammar = LLMatcher.grammar_from_regex(settings.regex)
    else:
        return None
    if problem := LLMatcher.validate_grammar(grammar, limits=_LIMITS):
        raise InputError(f"this {name} cannot be enforced ({_brief(problem)}). Change or simplify it")
    return grammar


class ConstrainedText:
    """The `Detokenizer` of a constrained answer. It gives exactly the bytes that the constraint checked."""

    def __init__(self, table: LLTokenizer) -> None:
        self._table = table
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, token: int) -> str:
        """Take a token, and return the characters that it completes."""
        if self._table.is_special_token(token):
            return ""
        return self._decoder.decode(self._table.decode_bytes([token]))

    def pending_text(self) -> str:
        """Return the bytes of an unfinished character, as they would read if no token followed."""
        held, _ = self._decoder.getstate()
        return held.decode(errors="replace")


class Constraint:
    """One answer's place in a grammar, which decides the tokens that may come next."""

    def __init__(self, table: LLTokenizer, grammar: str) -> None:
        self.table = table
        self._matcher = LLMatcher(table, grammar, log_level=0, limits=_LIMITS)
        self._check()

    def copy(self) -> "Constraint":
        """Return an independent constraint in the same state, without compiling the grammar again."""
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    def forbidden(self, size: int) -> NDArray[np.bool_]:
        """Return, for each of the first `size` tokens, whether the grammar forbids it next."""
        allowed = self._matcher.compute_logit_bias()
        self._check()
        forbidden: NDArray[np.bool_] = np.frombuffer(allowed, np.uint8, size) == 0
        return forbidden

    def masks(self, draft_tokens: Sequence[int]) -> list[bytes]:
        """Return bitmasks of the tokens that are allowed next, and after each draft token.

        The list stops at a draft token that ends or breaks the format.
        """
        masks = [self._matcher.compute_bitmask()]
        self._check()
        if not draft_tokens:
            return masks
        ahead = self._matcher.deep_copy()
        for token in draft_tokens:
            byte, bit = divmod(token, 8)
            is_allowed = (masks[-1][byte] >> bit) & 1
            if not is_allowed or not ahead.consume_token(token) or ahead.is_stopped():
                break
            mask = ahead.compute_bitmask()
            if ahead.is_error():
                break
            masks.append(mask)
        return masks

    def add(self, token: int) -> None:
        """Advance past a token of the answer."""
        self._matcher.consume_token(token)
        self._check()

    @property
    def is_complete(self) -> bool:
        """Whether the grammar allows nothing more."""
        return self._matcher.is_stopped()

    @property
    def captures(self) -> list[tuple[str, bytes]]:
        """The name and the text of each rule marked `capture` that has matched so far."""
        return self._matcher.get_captures()

    def _check(self) -> None:
        if self._matcher.is_error():
            problem = _brief(self._matcher.get_error())
            raise InputError(f"the answer's format cannot be enforced ({problem}). Change or simplify it")
