"""The checks that a job passes before it may enter the engine."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from llguidance import LLTokenizer

from qcompile.errors import InputError, located
from qcompile.runtime.constraints import Constraint, grammar_of
from qcompile.runtime.jobs import Generation, Scoring
from qcompile.runtime.manifest import Manifest
from qcompile.runtime.prompts import EncodedPrompt, Prompt, PromptEncoder
from qcompile.runtime.settings import Settings, make_settings
from qcompile.runtime.vocabulary import token_table


class PromptLengthError(InputError):
    """A chat makes room when it sees this, and a server has a code for it."""


class JobMaker:
    """Turns prompts and settings into jobs that fit the model and the context."""

    def __init__(self, folder: Path, manifest: Manifest, context: int) -> None:
        self._manifest = manifest
        self.context = context
        self.encoder = PromptEncoder(folder, manifest)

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
        return self.continuation(
            self.encoder.encode(prompt, settings.raw, settings.system), settings, grammar_of(settings)
        )

    def continuation(self, prompt: EncodedPrompt, settings: Settings, grammar: str | None) -> Generation:
        self._check_length(len(prompt.tokens), self.context - 1)
        constraint = Constraint(self.token_table, grammar) if grammar else None
        return Generation(
            prompt, settings, self.context, self._manifest.text.eos_ids, self.encoder.tokenizer, constraint
        )

    def scoring(self, token_ids: Sequence[int]) -> Scoring:
        tokens = self.encoder.checked(token_ids)
        self._check_length(len(tokens), self.context)
        return Scoring(tokens, self._manifest.model.vocabulary)

    def _check_length(self, length: int, most: int) -> None:
        if not 1 <= length <= most:
            remedy = "Shorten it, or raise the context (--context)" if length else "It is empty: give some text"
            raise PromptLengthError(
                f"the prompt has {length} tokens, and a context of {self.context} takes 1 to {most}. {remedy}"
            )
