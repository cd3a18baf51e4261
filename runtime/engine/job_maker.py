"""Checks a caller's prompt and settings, and makes a job of them."""

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path

import msgspec
import numpy as np
from llguidance import LLTokenizer

from qcompile.errors import InputError, located
from qcompile.runtime.artifact.manifest import Manifest
from qcompile.runtime.engine.jobs import Generation, Scoring
from qcompile.runtime.images.pictures import Picture
from qcompile.runtime.images.tower import Tower
from qcompile.runtime.sampling.constraints import Constraint, grammar_of
from qcompile.runtime.sampling.lark import START, after_reasoning, literal
from qcompile.runtime.sampling.settings import Settings, make_settings
from qcompile.runtime.text.prompts import EncodedPrompt, Prompt, PromptEncoder
from qcompile.runtime.text.vocabulary import token_table


class PromptLengthError(InputError):
    """A prompt is too long for the context. A chat makes room when it sees this, and the server has a code for it."""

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
        self.tower: Tower | None = None
        """The vision tower of a model that reads pictures, once it is loaded."""
        # The jobs of a batch or of a request nearly always have one format, which may take long to check and compile.
        self._last_grammar: tuple[str, str | None] = ("", None)
        """The last format and salt as a key, and their checked grammar."""
        self._compiled = lru_cache(maxsize=4)(lambda grammars, _salt: Constraint(self.token_table, *grammars))

    @cached_property
    def token_table(self) -> LLTokenizer:
        """llguidance's view of the vocabulary, made when a grammar first needs it."""
        return token_table(self.encoder.tokenizer, self._manifest.model.vocabulary, self._manifest.text.eos_ids)

    def settings(self, *given: Mapping[str, object]) -> Settings:
        """Merge and check settings. Later ones override earlier ones, and those override the model's defaults."""
        settings = make_settings(self._manifest.text.sampling, *given)
        if settings.stop and not self.encoder.tokenizer:
            raise InputError("this model was compiled without a tokenizer, so it cannot look for stop strings")
        with located("logit_bias"):
            self.encoder.checked(list(settings.logit_bias))
        return settings

    def generation(self, prompt: Prompt, *given: Mapping[str, object]) -> Generation:
        """Make the job that answers `prompt`, with the `given` settings merged as in `settings`."""
        settings = self.settings(*given)
        encoded = self.encoder.encode(prompt, settings.raw, settings.system, settings.template_variables)
        return self.continuation(encoded, settings, self.grammar(settings))

    def grammar(self, settings: Settings) -> str | None:
        """Return the checked grammar of the settings' format, if they have one."""
        if settings.json_schema is None and settings.regex is None:
            return None
        try:
            key = repr((settings.json_schema, settings.regex, settings.cache_salt))
        except RecursionError as error:
            raise InputError("the schema is nested too deeply. Simplify it") from error
        last_key, grammar = self._last_grammar
        if key != last_key:
            grammar = grammar_of(settings)
            self._last_grammar = (key, grammar)
        return grammar

    def constraint(self, grammars: Sequence[str], cache_salt: str | None) -> Constraint:
        """Return a new constraint at the start of the `grammars`.

        Different salts do not share a compiled grammar, since the time saved would reveal that another had used it.
        """
        return self._compiled(tuple(grammars), cache_salt).copy()

    def continuation(
        self,
        prompt: EncodedPrompt,
        settings: Settings,
        grammar: str | None,
        triggers: Sequence[str] = (),
        *,
        must_call: bool = False,
    ) -> Generation:
        """Make a job from a prompt that is already encoded, and from the results of `settings` and `grammar`.

        It ends at any of the `triggers`, by which an answer turns to a tool call. With `must_call` it writes no text.
        """
        self._check_length(len(prompt.tokens), self.context - 1)
        constraint = None
        if grammar or must_call:
            grammars = self._answer_grammars(prompt, None if must_call else grammar, triggers)
            constraint = self.constraint(grammars, settings.cache_salt)
        model_stops = self._manifest.text.stop_strings
        if model_stops and not constraint and not settings.ignore_eos:
            settings = msgspec.structs.replace(settings, stop=(*settings.stop, *model_stops))
        job = Generation(
            prompt=prompt,
            settings=settings,
            context=self.context,
            eos_ids=self._manifest.text.eos_ids,
            tokenizer=self.encoder.tokenizer,
            constraint=constraint,
            triggers=triggers,
        )
        if prompt.pictures:
            self._add_pictures(job, prompt.pictures)
        return job

    def _add_pictures(self, job: Generation, pictures: Sequence[Picture]) -> None:
        """Give a job the pictures' rows. All pictures have the same tokens, so they also go into its cache salt."""
        assert self.tower and self.encoder.images
        rows = [row for picture in pictures for row in self.tower.rows_of(picture, job.cache_salt)]
        positions = [position for position, token in enumerate(job.tokens) if token == self.encoder.images.token]
        job.image_rows = dict(zip(positions, rows, strict=True))
        if self.encoder.images.attends_both_ways:
            runs = np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1)
            job.blocks = [range(run[0], run[-1] + 1) for run in runs]
        job.cache_salt = repr((job.cache_salt, [picture.digest for picture in pictures]))

    def _answer_grammars(self, prompt: EncodedPrompt, text: str | None, triggers: Sequence[str]) -> list[str]:
        """Return the grammars of a whole answer: any reasoning, and then a text of that grammar or a trigger."""
        table = self.token_table
        thinking = prompt.thinking
        grammars = []
        if text:
            header = literal(thinking.header, table) if thinking and thinking.header else ""
            grammars.append(f"{START}{header} {text.removeprefix(START)}")
        if triggers:
            grammars.append(f"{START}({' | '.join(literal(trigger, table) for trigger in triggers)})")
        if not thinking:
            return grammars
        with_reasoning = (after_reasoning(each, thinking, table, is_thinking=prompt.is_thinking) for each in grammars)
        return [grammar for some in with_reasoning for grammar in some]

    def end_tokens(self) -> list[str]:
        """Return the texts of the tokens that end an answer."""
        tokenizer = self.encoder.require_tokenizer()
        return [text for token in self._manifest.text.eos_ids if token >= 0 and (text := tokenizer.id_to_token(token))]

    def scoring(self, token_ids: Sequence[int]) -> Scoring:
        """Make the job that computes the logits after each token."""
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
