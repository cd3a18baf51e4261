"""Holds an answer to a JSON schema, a regular expression or a grammar, through llguidance."""

import codecs
import copy
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from qcompile.errors import InputError, first_line
from qcompile.runtime.sampling.schemas import bare_schema, check_constants
from qcompile.runtime.sampling.settings import Settings

# With free whitespace, a small model can write it forever.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LIMITS = LLParserLimits(verbose_errors=False)


def _brief(message: str) -> str:
    return " ".join(message.split())[:300]


def json_rule(schema: Mapping[str, Any], is_lenient: bool = False) -> str:
    """In llguidance's Lark. A lenient one skips the keywords that cannot be enforced, where others refuse them."""
    try:
        text = json.dumps({**schema, "x-guidance": JSON_STYLE | {"lenient": is_lenient}}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"the schema is not JSON ({first_line(error)}). Repair it") from error
    check_constants(schema)
    return f"%json {text}"


def grammar_of(settings: Settings) -> str | None:
    if settings.json_schema is not None and settings.regex is not None:
        raise InputError("an answer follows either json_schema or regex. Drop one")
    if settings.json_schema is not None:
        name, grammar = "json_schema", f"start: {json_rule(bare_schema(settings.json_schema))}"
    elif settings.regex is not None:
        name, grammar = "regex", LLMatcher.grammar_from_regex(settings.regex)
    else:
        return None
    if problem := LLMatcher.validate_grammar(grammar, limits=_LIMITS):
        raise InputError(f"this {name} cannot be enforced ({_brief(problem)}). Change or simplify it")
    return grammar


class ConstrainedText:
    """Stands in for a `Detokenizer`. It gives exactly the bytes that the constraint checked."""

    def __init__(self, table: LLTokenizer) -> None:
        self._table = table
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, token: int) -> str:
        return "" if self._table.is_special_token(token) else self._decoder.decode(self._table.decode_bytes([token]))

    def pending_text(self) -> str:
        held, _ = self._decoder.getstate()
        return held.decode(errors="replace")


class Constraint:
    def __init__(self, table: LLTokenizer, grammar: str) -> None:
        self.table = table
        self._matcher = LLMatcher(table, grammar, log_level=0, limits=_LIMITS)
        self._check()

    def copy(self) -> "Constraint":
        """An independent constraint in the same state, without compiling the grammar again."""
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    def forbidden(self, size: int) -> NDArray[np.bool_]:
        mask = self._matcher.compute_logit_bias()
        self._check()
        found: NDArray[np.bool_] = np.frombuffer(mask, np.uint8, size) == 0
        return found

    def masks(self, guesses: Sequence[int]) -> list[bytes]:
        """Bitmasks of the tokens allowed now and after each guess, up to a guess that ends or breaks the format."""
        masks = [self._matcher.compute_bitmask()]
        self._check()
        ahead = self._matcher.deep_copy() if guesses else self._matcher
        for guess in guesses:
            is_allowed = masks[-1][guess // 8] >> guess % 8 & 1
            if not is_allowed or not ahead.consume_token(guess) or ahead.is_stopped():
                break
            mask = ahead.compute_bitmask()
            if ahead.is_error():
                break
            masks.append(mask)
        return masks

    def add(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    @property
    def is_complete(self) -> bool:
        """Nothing more may follow."""
        return self._matcher.is_stopped()

    @property
    def captures(self) -> list[tuple[str, bytes]]:
        return self._matcher.get_captures()

    def _check(self) -> None:
        if self._matcher.is_error():
            problem = _brief(self._matcher.get_error())
            raise InputError(f"the answer's format cannot be enforced ({problem}). Change or simplify it")
