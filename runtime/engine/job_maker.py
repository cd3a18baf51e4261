"""The checks that a job passes before it may enter the engine."""

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import msgspec
from llguidance import LLTokenizer

from qcompile.errors import InputError, located
from qcompile.runtime.artifact.manifest import Manifest
from qcompile.runtime.engine.jobs import Generation, Scoring
from qcompile.runtime.sampling.constraints import Constraint, grammar_of
from qcompile.runtime.sampling.settings import Settings, make_settings
from qcompile.runtime.text.prompts import EncodedPrompt, Prompt, PromptEncoder
from qcompile.runtime.text.vocabulary import token_table


class PromptLengthError(InputError):
    """A chat makes room when it sees this, and a server has a code for it."""

    def __init__(self, length: int, most: int, context: int) -> None:
        super().__init__(length, most, context)
        self.context = context

    def __str__(self) -> str:
        length, most, context = self.args
        return (
            f"the prompt has {length} tokens, and a context of {context} takes 1 to {most}. "
            "Shorten it, or raise the context (--context)"
        )


class JobMaker:
    """Turns prompts and settings into jobs that fit the model and the context."""

    def __init__(self, folder: Path, manifest: Manifest, context: int) -> None:
        self._manifest = manifest
        self.context = context
        self.encoder = PromptEncoder(folder, manifest)
        # The jobs of a batch or of a request nearly always have one format, which may take long to check and compile.
        self._last_grammar: tuple[str, str | None] = ("", None)
        self._compiled = lru_cache(maxsize=4)(lambda grammar, _salt: Constraint(self.token_table, grammar))

    @cached_property
    def token_table(self) -> LLTokenizer:
        return token_table(self.encoder.tokenizer, self._manifest.model.vocabulary, self._manifest.text.eos_ids)

    def settings(self, *given: Mapping[str, Any]) -> Settings:
        """Later settings override earlier ones, and those the model's."""
        settings = make_settings(self._manifest.text.sampling, *given)
        if settings.stop and not self.encoder.tokenizer:
            raise InputError("this model was compiled without a tokenizer, so it cannot look for stop strings")
        with located("logit_bias"):
            self.encoder.checked(list(settings.logit_bias))
        return settings

    def generation(self, prompt: Prompt, *given: Mapping[str, Any]) -> Generation:
        settings = self.settings(*given)
        encoded = self.encoder.encode(prompt, settings.raw, settings.system)
        return self.continuation(encoded, settings, self.grammar(settings))

    def grammar(self, settings: Settings) -> str | None:
        """The checked grammar of the settings' format, if they have one."""
        if settings.json_schema is None and settings.regex is None:
            return None
        try:
            key = repr((settings.json_schema, settings.regex, settings.cache_salt))
        except RecursionError as error:
            raise InputError("the schema is nested too deeply. Simplify it") from error
        last_key, grammar = self._last_grammar
        if key != last_key:
            grammar = grammar_of(settings)
            self._last_grammar = key, grammar
        return grammar

    def constraint(self, grammar: str, cache_salt: str | None) -> Constraint:
        """A new constraint. Other salts do not share the compiled grammar, since the time saved would tell of it."""
        return self._compiled(grammar, cache_salt).copy()

    def continuation(self, prompt: EncodedPrompt, settings: Settings, grammar: str | None) -> Generation:
        self._check_length(len(prompt.tokens), self.context - 1)
        constraint = self.constraint(grammar, settings.cache_salt) if grammar else None
        if (own_stops := self._manifest.text.stop_strings) and not (grammar or settings.ignore_eos):
            settings = msgspec.structs.replace(settings, stop=(*settings.stop, *own_stops))
        return Generation(
            prompt, settings, self.context, self._manifest.text.eos_ids, self.encoder.tokenizer, constraint
        )

    def scoring(self, token_ids: Sequence[int]) -> Scoring:
        tokens = self.encoder.checked(token_ids)
        self._check_length(len(tokens), self.context)
        return Scoring(tokens, self._manifest.model.vocabulary)

    def _check_length(self, length: int, most: int) -> None:
        if not length:
            raise InputError(
                f"the prompt has 0 tokens, and a context of {self.context} takes 1 to {most}. "
                "It is empty: give some text"
            )
        if length > most:
            raise PromptLengthError(length, most, self.context)
