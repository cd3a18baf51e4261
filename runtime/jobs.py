"""What the engine can do with a sequence: continue it, or score it."""

import time
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from qcompile.runtime.detokenizer import Detokenizer, StopFilter
from qcompile.runtime.engine import Job
from qcompile.runtime.prompts import EncodedPrompt
from qcompile.runtime.sampling import Logits, Sampler, check_finite
from qcompile.runtime.settings import Settings

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Timings:
    time_to_first_token_s: float
    total_s: float
    prefill_tokens_per_s: float
    decode_tokens_per_s: float
    """Over the tokens after the first; 0 if there were none."""


@dataclass(frozen=True)
class Result:
    text: str
    tokens: list[int]
    """The new tokens, with the EOS if there was one."""
    finish_reason: FinishReason
    """"stop" for an EOS or a stop string; "length" for `max_new_tokens` or a full context."""
    prompt_tokens: int
    timings: Timings


class Generation(Job):
    def __init__(
        self, prompt: EncodedPrompt, settings: Settings, context: int, eos_ids: Collection[int], tokenizer: Any
    ) -> None:
        self._prompt_length = len(prompt.tokens)
        self._limit = min(context, self._prompt_length + settings.max_new_tokens)
        super().__init__(list(prompt.tokens), self._limit - 1)  # The last token is never fed back.
        self.done = settings.max_new_tokens == 0
        self.is_greedy = not settings.temperature and settings.repetition_penalty == 1
        self.unread: deque[str] = deque()
        self._pieces: list[str] = []
        self._eos_ids = () if settings.ignore_eos else eos_ids
        self._sampler = Sampler(settings, prompt.tokens)
        self._detokenizer = tokenizer and Detokenizer(tokenizer, () if prompt.is_chat else prompt.tokens)
        self._stops = StopFilter(settings.stop)
        self._reason: FinishReason = "length"
        self.first_token_at = self.last_token_at = self.created_at

    def receive(self, logits: Logits) -> None:
        self.receive_token(self._sampler.pick(logits[0]))

    def receive_token(self, token: int) -> None:
        self.tokens.append(token)
        is_eos = token in self._eos_ids
        is_last = is_eos or len(self.tokens) == self._limit
        if self._detokenizer:
            text = "" if is_eos else self._detokenizer.add(token)
            pending = self._detokenizer.pending_text()
            is_last = is_last or self._stops.would_stop(text + pending.rstrip("\ufffd"))
            if piece := self._stops.add(text + pending if is_last else text, is_last=is_last):
                self._pieces.append(piece)
                self.unread.append(piece)
        self.last_token_at = time.perf_counter()
        if len(self.tokens) == self._prompt_length + 1:
            self.first_token_at = self.last_token_at
        if is_eos or self._stops.stopped:
            self._reason = "stop"
        self.done |= is_last

    def result(self) -> Result:
        tokens = self.tokens[self._prompt_length :]
        waited, decoding = self.first_token_at - self.created_at, self.last_token_at - self.first_token_at
        timings = Timings(
            time_to_first_token_s=waited,
            total_s=waited + decoding,
            prefill_tokens_per_s=self._prompt_length / (self.first_token_at - self.admitted_at) if tokens else 0.0,
            decode_tokens_per_s=(len(tokens) - 1) / decoding if decoding else 0.0,
        )
        return Result("".join(self._pieces), tokens, self._reason, self._prompt_length, timings)


class Scoring(Job):
    wants_every_row = True

    def __init__(self, tokens: list[int], vocabulary: int) -> None:
        super().__init__(tokens, len(tokens))
        self.logits = np.empty((len(tokens), vocabulary), np.float32)

    def receive(self, logits: Logits) -> None:
        check_finite(logits)
        self.logits[self.cached - len(logits) : self.cached] = logits
        self.done |= self.cached == len(self.tokens)
