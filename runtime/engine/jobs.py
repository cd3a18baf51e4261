"""What the engine can do with a sequence: continue it, or score it."""

import time
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from qcompile.runtime.engine.lookup import Lookup
from qcompile.runtime.engine.scheduler import Job
from qcompile.runtime.sampling.constraints import ConstrainedText, Constraint
from qcompile.runtime.sampling.sampler import Choice, Logits, Sampler, check_finite, log_probabilities
from qcompile.runtime.sampling.settings import Settings
from qcompile.runtime.text.detokenizer import Detokenizer, TokenStopFilter
from qcompile.runtime.text.prompts import EncodedPrompt

FinishReason = Literal["stop", "length"]
_ROW_SECONDS = 0.001
"""Of a small model on a CPU."""
_SLOW_MASK_SECONDS = 0.003


@dataclass(frozen=True)
class Timings:
    time_to_first_token_s: float
    total_s: float
    prefill_tokens_per_s: float
    """Over the tokens that were not in the prefix cache."""
    decode_tokens_per_s: float
    """Over the tokens after the first; 0 if there were none."""


@dataclass(frozen=True)
class Logprob:
    """From the model's own logits, before any setting changes them."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


@dataclass(frozen=True)
class Result:
    text: str
    tokens: list[int]
    """The new tokens, with the EOS if there was one."""
    finish_reason: FinishReason
    """"stop" for an EOS, a stop string or a complete format; "length" for `max_new_tokens` or a full context."""
    prompt_tokens: int
    timings: Timings
    cached_tokens: int
    """Of the prompt, found in the prefix cache."""
    guessed_tokens: int
    accepted_tokens: int
    logprobs: list[Logprob] | None


class Generation(Job):
    def __init__(
        self,
        prompt: EncodedPrompt,
        settings: Settings,
        context: int,
        eos_ids: Collection[int],
        tokenizer: Any,
        constraint: Constraint | None = None,
    ) -> None:
        self._prompt_length = len(prompt.tokens)
        self._limit = min(context, self._prompt_length + settings.max_new_tokens)
        super().__init__(list(prompt.tokens), self._limit - 1, shareable=context)  # The last is never fed back.
        self.done = settings.max_new_tokens == 0
        self.cache_salt = settings.cache_salt or ""
        self.needs_logits = settings.changes_logits or settings.logprobs is not None
        self.is_constrained = constraint is not None
        self.is_greedy = not (settings.temperature or self.needs_logits or self.is_constrained)
        self.lookup = Lookup(prompt.tokens) if settings.speculate else None
        self.constraint, self._top_count = constraint, settings.logprobs
        self.logprobs: list[Logprob] = []
        self.unread: deque[str] = deque()
        self._pieces: list[str] = []
        self._eos_ids = () if settings.ignore_eos else eos_ids
        self._sampler = Sampler(settings, prompt.tokens)
        self.stops = TokenStopFilter(settings.stop, tokenizer)
        self._detokenizer: Detokenizer | ConstrainedText | None = None
        if constraint and tokenizer:
            self._detokenizer = ConstrainedText(constraint.table)
        elif tokenizer:
            self._detokenizer = Detokenizer(tokenizer, () if prompt.is_chat else prompt.tokens, self.stops.marks)
        self._reason: FinishReason = "length"
        self.first_token_at = self.last_token_at = self.created_at

    def receive(self, logits: Logits) -> None:
        (row,) = logits
        scores = None if self._top_count is None else log_probabilities(row)
        token = self._sampler.pick(row, self._forbidden(len(row)))
        if scores is not None:
            self.logprobs.append(Logprob(token, scores.item(token), _likeliest(scores, self._top_count or 0)))
        self.receive_token(token)

    def _forbidden(self, size: int) -> NDArray[np.bool_] | None:
        if not self.constraint:
            return None
        start = time.thread_time()
        forbidden = self.constraint.forbidden(size)
        seconds = time.thread_time() - start
        self.mask_cost = seconds / _ROW_SECONDS if seconds > _SLOW_MASK_SECONDS else 0.0
        return forbidden

    def choices(self, position: int, guesses: Sequence[int]) -> list[Choice]:
        masks = self.constraint.masks(guesses) if self.constraint else [None] * (1 + len(guesses))
        return [self._sampler.choice(index, mask) for index, mask in enumerate(masks, position - self._prompt_length)]

    def receive_token(self, token: int) -> None:
        if self.constraint:
            self.constraint.add(token)
        self.tokens.append(token)
        is_eos = token in self._eos_ids
        is_complete = is_eos or (self.constraint is not None and self.constraint.is_complete)
        is_last = is_complete or len(self.tokens) == self._limit
        if self._detokenizer:
            text = "" if is_eos else self._detokenizer.add(token)
            pending = self._detokenizer.pending_text()
            is_last = is_last or self.stops.would_stop(text + pending.rstrip("\ufffd"))
            if piece := self.stops.add(text + pending if is_last else text, is_last=is_last):
                self._pieces.append(piece)
                self.unread.append(piece)
        self.last_token_at = time.perf_counter()
        if len(self.tokens) == self._prompt_length + 1:
            self.first_token_at = self.last_token_at
        if is_complete or self.stops.stopped:
            self._reason = "stop"
        if is_last:  # Another thread may have cancelled it meanwhile.
            self.done = True

    def result(self) -> Result:
        tokens = self.tokens[self._prompt_length :]
        waited, decoding = self.first_token_at - self.created_at, self.last_token_at - self.first_token_at
        prefilled = self._prompt_length - self.reused
        timings = Timings(
            time_to_first_token_s=waited,
            total_s=waited + decoding,
            prefill_tokens_per_s=prefilled / (self.first_token_at - self.admitted_at) if tokens else 0.0,
            decode_tokens_per_s=(len(tokens) - 1) / decoding if decoding else 0.0,
        )
        counts = self.reused, self.guessed, self.accepted
        logprobs = None if self._top_count is None else self.logprobs
        return Result("".join(self._pieces), tokens, self._reason, self._prompt_length, timings, *counts, logprobs)


def _likeliest(scores: Logits, count: int) -> list[tuple[int, float]]:
    tokens = np.argpartition(-scores, min(count, len(scores) - 1))[:count].tolist() if count else []
    return sorted(((token, scores.item(token)) for token in tokens), key=lambda pair: (-pair[1], pair[0]))


class Scoring(Job):
    wants_every_row = True

    def __init__(self, tokens: list[int], vocabulary: int) -> None:
        super().__init__(tokens, len(tokens), shareable=0)
        self.logits = np.empty((len(tokens), vocabulary), np.float32)

    def receive(self, logits: Logits) -> None:
        check_finite(logits)
        self.logits[self.cached - len(logits) : self.cached] = logits
        self.done |= self.cached == len(self.tokens)
