"""What the engine can do with a sequence: continue it, or score it."""

import time
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from qcompile.runtime.engine.base_job import Job
from qcompile.runtime.engine.lookup import PromptLookup
from qcompile.runtime.sampling.constraints import ConstrainedText, Constraint
from qcompile.runtime.sampling.sampler import Choice, Logits, Sampler, check_finite, log_probabilities
from qcompile.runtime.sampling.settings import Settings
from qcompile.runtime.text.answers import AnswerReader, Piece
from qcompile.runtime.text.detokenizer import Detokenizer
from qcompile.runtime.text.prompts import EncodedPrompt

FinishReason = Literal["stop", "length"]
_ROW_SECONDS = 0.001
"""The time of one row of a small model on a CPU: the unit of `Job.mask_cost`."""
_SLOW_MASK_SECONDS = 0.003


@dataclass(frozen=True)
class Timings:
    """How long a generation took. The times start when it was asked for, so they include any wait."""

    time_to_first_token_s: float
    total_s: float
    prefill_tokens_per_s: float
    """Counts only the tokens that were not in the prefix cache."""
    decode_tokens_per_s: float
    """Counts the tokens after the first; 0 if there were none."""


@dataclass(frozen=True)
class Logprob:
    """A generated token's log-probability, from the model's own logits, before any setting changes them."""

    token: int
    logprob: float
    top: list[tuple[int, float]]
    """The likeliest tokens at this position and their log-probabilities, best first."""


@dataclass(frozen=True)
class Result:
    """The answer to one prompt."""

    text: str
    tokens: list[int]
    """The new tokens, with the EOS if there was one."""
    finish_reason: FinishReason
    """"stop" for an EOS, a stop string or a complete format; "length" for `max_new_tokens` or a full context."""
    prompt_tokens: int
    timings: Timings
    cached_tokens: int
    """How many of the prompt's tokens were in the prefix cache."""
    guessed_tokens: int
    """How many draft tokens were verified."""
    accepted_tokens: int
    """How many draft tokens were accepted."""
    logprobs: list[Logprob] | None
    reasoning_content: str | None = None
    """What the model thought before its `text`, if it did."""


class Generation(Job):
    """A job that continues a prompt: it samples tokens, turns them into text, and decides when to stop."""

    def __init__(
        self,
        prompt: EncodedPrompt,
        settings: Settings,
        context: int,
        eos_ids: Collection[int],
        tokenizer: Tokenizer | None,
        constraint: Constraint | None = None,
        triggers: Sequence[str] = (),
    ) -> None:
        self._prompt_length = len(prompt.tokens)
        self._max_length = min(context, self._prompt_length + settings.max_new_tokens)
        # The last token is never fed back.
        super().__init__(list(prompt.tokens), max_cached=self._max_length - 1, shareable=context)
        self.done = settings.max_new_tokens == 0
        self.cache_salt = settings.cache_salt or ""
        self.needs_logits = settings.changes_logits or settings.logprobs is not None
        self.is_constrained = constraint is not None
        self.samples_plainly = not (self.needs_logits or self.is_constrained)
        self.is_greedy = self.samples_plainly and not settings.temperature
        self.lookup = PromptLookup(prompt.tokens) if settings.speculate else None

        self._sampler = Sampler(settings, prompt.tokens)
        self.constraint = constraint
        self._top_logprobs = settings.logprobs
        self.logprobs: list[Logprob] = []

        self._eos_ids = () if settings.ignore_eos else eos_ids
        self.reader = AnswerReader(
            tokenizer,
            stops=settings.stop,
            triggers=triggers,
            thinking=prompt.thinking,
            is_thinking=prompt.is_thinking,
            has_format=self.is_constrained,
        )
        self._finish_reason: FinishReason = "length"

        self._detokenizer: Detokenizer | ConstrainedText | None = None
        if constraint and tokenizer:
            self._detokenizer = ConstrainedText(constraint.table, self.reader.marks.of_token)
        elif tokenizer:
            preceding = () if prompt.is_chat else prompt.tokens
            self._detokenizer = Detokenizer(tokenizer, preceding, self.reader.marks.of_token)
        self._pieces: list[Piece] = []
        self.reasoning_tokens = 0
        """How many tokens it had made when its reasoning last grew."""
        self.unread: deque[Piece] = deque()
        """The pieces of text that a stream has not taken yet."""

        self.first_token_at = self.created_at
        self.last_token_at = self.created_at

    def receive(self, logits: Logits) -> None:
        (row,) = logits
        # Log-probabilities come first, since the sampler overwrites the logits.
        logprobs = None if self._top_logprobs is None else log_probabilities(row)
        token = self._sampler.pick(row, self._forbidden(len(row)))
        if logprobs is not None:
            self.logprobs.append(_logprob_of(token, logprobs, self._top_logprobs or 0))
        self.receive_token(token)

    def _forbidden(self, vocabulary: int) -> NDArray[np.bool_] | None:
        """Compute the mask of the tokens that the grammar forbids next, and note in `mask_cost` if that was slow."""
        if not self.constraint:
            return None
        start = time.thread_time()
        forbidden = self.constraint.forbidden(vocabulary)
        seconds = time.thread_time() - start
        self.mask_cost = seconds / _ROW_SECONDS if seconds > _SLOW_MASK_SECONDS else 0.0
        return forbidden

    def choices(self, position: int, draft_tokens: Sequence[int]) -> list[Choice]:
        masks = self.constraint.masks(draft_tokens) if self.constraint else [None] * (1 + len(draft_tokens))
        first_index = position - self._prompt_length
        return [self._sampler.choice(index, mask) for index, mask in enumerate(masks, first_index)]

    def receive_token(self, token: int) -> None:
        if self.constraint:
            self.constraint.add(token)
        self.tokens.append(token)
        is_eos = token in self._eos_ids
        is_complete = is_eos or (self.constraint is not None and self.constraint.is_complete)
        is_last = is_complete or len(self.tokens) == self._max_length

        if self._detokenizer:
            text = "" if is_eos else self._detokenizer.add(token)
            pending = self._detokenizer.pending_text()
            is_last = is_last or self.reader.would_stop(text + pending.rstrip("\ufffd"))
            if is_last:
                text += pending
            pieces = self.reader.add(text, is_last=is_last)
            self._pieces += pieces
            self.unread += pieces
            if pieces and pieces[0].is_reasoning:
                self.reasoning_tokens = len(self.tokens) - self._prompt_length
            is_last = is_last or self.reader.has_stopped

        self.last_token_at = time.perf_counter()
        if len(self.tokens) == self._prompt_length + 1:
            self.first_token_at = self.last_token_at
        if is_complete or self.reader.has_stopped:
            self._finish_reason = "stop"
        if is_last:  # Never set it to False: another thread may have cancelled the job meanwhile.
            self.done = True

    def result(self) -> Result:
        """Return the answer as far as it has come."""
        new_tokens = self.tokens[self._prompt_length :]
        return Result(
            text="".join(piece.text for piece in self._pieces if not piece.is_reasoning),
            tokens=new_tokens,
            finish_reason=self._finish_reason,
            prompt_tokens=self._prompt_length,
            timings=self._timings(len(new_tokens)),
            cached_tokens=self.reused,
            guessed_tokens=self.drafted,
            accepted_tokens=self.accepted,
            logprobs=None if self._top_logprobs is None else self.logprobs,
            reasoning_content="".join(piece.text for piece in self._pieces if piece.is_reasoning) or None,
        )

    def _timings(self, new_tokens: int) -> Timings:
        time_to_first_token = self.first_token_at - self.created_at
        prefill_seconds = self.first_token_at - self.admitted_at
        decode_seconds = self.last_token_at - self.first_token_at
        prefilled = self._prompt_length - self.reused
        return Timings(
            time_to_first_token_s=time_to_first_token,
            total_s=time_to_first_token + decode_seconds,
            prefill_tokens_per_s=prefilled / prefill_seconds if new_tokens else 0.0,
            decode_tokens_per_s=(new_tokens - 1) / decode_seconds if decode_seconds else 0.0,
        )


def _logprob_of(token: int, logprobs: Logits, top: int) -> Logprob:
    return Logprob(token=token, logprob=logprobs.item(token), top=_likeliest(logprobs, top))


def _likeliest(logprobs: Logits, count: int) -> list[tuple[int, float]]:
    """Return the `count` likeliest tokens with their log-probabilities, best first. Ties go by token id."""
    if not count:
        return []
    partitioned = np.argpartition(-logprobs, min(count, len(logprobs) - 1))
    top = [(token, logprobs.item(token)) for token in partitioned[:count].tolist()]
    return sorted(top, key=lambda pair: (-pair[1], pair[0]))


class Scoring(Job):
    """A job that collects the logits after each of its tokens, as `[tokens, vocabulary]`. It generates nothing."""

    wants_every_row = True

    def __init__(self, tokens: list[int], vocabulary: int) -> None:
        super().__init__(tokens, max_cached=len(tokens), shareable=0)
        self.logits = np.empty((len(tokens), vocabulary), np.float32)

    def receive(self, logits: Logits) -> None:
        check_finite(logits)
        self.logits[self.cached - len(logits) : self.cached] = logits
        if self.cached == len(self.tokens):
            self.done = True


class PromptScoring(Job):
    """A job that finds the `Logprob` of each token of a prompt but the first. It leaves them in the prefix cache."""

    wants_every_row = True

    def __init__(self, prompt: list[int], top: int, cache_salt: str) -> None:
        super().__init__(prompt[:-1], max_cached=len(prompt) - 1, shareable=len(prompt) - 1)
        self._next_tokens = prompt[1:]
        self._top = top
        self.cache_salt = cache_salt
        self.logprobs: list[Logprob] = []
        self.done = not self.tokens

    @property
    def reusable(self) -> int:
        return len(self.logprobs)

    def receive(self, logits: Logits) -> None:
        for position, row in enumerate(logits, self.cached - len(logits)):
            if position == len(self.logprobs):  # After a preemption, some rows come again.
                self.logprobs.append(_logprob_of(self._next_tokens[position], log_probabilities(row), self._top))
        if self.cached == len(self.tokens):
            self.done = True
