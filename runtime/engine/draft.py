"""Speculative decoding with a draft model: a smaller model proposes the target model's next tokens.

The draft model has an engine of its own. Its prefix cache is all that it keeps between the target's steps.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from qcompile.runtime.engine.base_job import Job
from qcompile.runtime.engine.loop import Engine, room_for_draft_tokens
from qcompile.runtime.engine.step_times import RecentMedian, StepTimes
from qcompile.runtime.sampling.sampler import Choice, Logits, check_finite

_log = logging.getLogger("qcompile")

_ENOUGH_FROM_LOOKUP = 4
"""Prompt lookup proposes this many draft tokens only when it is sure, and they cost nothing."""
_USUAL_ACCEPTANCE_RATE = 0.7
_DRAFT_STEP_COST = 0.25
"""The time of one step of the draft model, in tokens of the target model, until it is measured."""
_USUAL_SPEED_UP = 1.6
"""How many tokens the time of one step of the target is worth, while the draft model helps."""
_CALLS_BETWEEN_TRIALS = 64
"""How often a draft model that was measured as too slow runs all the same, to be measured again."""
_RECENT_TOKENS = 128
_COVERED_SHARE = 0.95
_LEAST_EIGHTHS = 4
_LIKELIEST_WITH_ITS_PROBABILITY = Choice(temperature=1.0, log_min_p=0.0)


def _acceptance_rate(confidence: float) -> float:
    """Estimate how often the target accepts a token to which the draft model gives the probability `confidence`.

    A model agrees with a larger one more often than it believes.
    """
    return min(0.97, 0.15 + 0.85 * confidence)


def frequent_tokens(texts: list[list[int]], vocabulary: int) -> int:
    """Return how many of the first token ids to draft from: enough eighths of them for nearly all recent tokens.

    Tokenizers number their tokens roughly from the commonest down. A text in a rarer language gets more of them.
    """
    needed = 0
    for tokens in texts:
        recent = sorted(tokens[-_RECENT_TOKENS:])
        needed = max(needed, recent[int(_COVERED_SHARE * len(recent))])
    eighths = max(_LEAST_EIGHTHS, needed * 8 // vocabulary + 1)
    return vocabulary * eighths // 8


@dataclass(frozen=True)
class _Costs:
    """What drafting a token costs, in tokens of the target model."""

    row: float
    """The cost of verifying it, and so the least probability of acceptance that is worth that."""
    draft_step: float

    def is_worth_a_step(self, acceptance: float) -> bool:
        """Whether to draft one more token, if those so far are all accepted with the probability `acceptance`."""
        return acceptance * _USUAL_ACCEPTANCE_RATE >= self.row + self.draft_step


class _DraftJob(Job):
    """Continues the target's tokens greedily on the draft model, while they are likely enough to be accepted."""

    samples_plainly = True

    def __init__(self, target: Job, max_cached: int, costs: _Costs, vocabulary: int) -> None:
        super().__init__(list(target.tokens), max_cached=max_cached, shareable=len(target.tokens))
        self.target = target
        self.cache_salt = target.cache_salt
        self._costs = costs
        self._vocabulary = vocabulary
        self._acceptance = 1.0
        """The probability that the target accepts every token drafted so far."""

    def receive(self, logits: Logits) -> None:
        row = logits[0, : self._vocabulary]
        token = check_finite(row)
        self.receive_pick(token, 1 / np.exp(row - row[token]).sum())

    def choices(self, position: int, draft_tokens: Sequence[int]) -> list[Choice]:
        return [_LIKELIEST_WITH_ITS_PROBABILITY]

    def receive_pick(self, token: int, probability: float) -> None:
        self._acceptance *= _acceptance_rate(probability)
        if self._acceptance >= self._costs.row:
            self.tokens.append(token)
        is_full = len(self.tokens) > self.max_cached
        self.done = is_full or not self._costs.is_worth_a_step(self._acceptance)


class Draft:
    """A draft model, to be set as `Engine.draft`. Either model may pad its logits past their shared `vocabulary`.

    `target_times` are the target engine's `step_times`. `limit_logits` cuts the draft model's head to that many tokens.
    """

    def __init__(
        self,
        engine: Engine,
        context: int,
        vocabulary: int,
        target_times: Mapping[int, StepTimes] | None = None,
        limit_logits: Callable[[int], None] | None = None,
    ) -> None:
        self._engine = engine
        self._context = context
        self._vocabulary = vocabulary
        self._target_times = {} if target_times is None else target_times
        self._limit_logits = limit_logits
        self._step_seconds: dict[int, RecentMedian] = defaultdict(RecentMedian)
        """By the number of the target's sequences."""
        self._calls = 0
        self._has_warned = False

    def __call__(self, targets: list[Job], min_acceptance: float) -> None:
        """Replace the `draft_tokens` of the targets for which prompt lookup found too few."""
        self._calls += 1
        costs = self._costs(len(targets), min_acceptance)
        if not costs.is_worth_a_step(1) and self._calls % _CALLS_BETWEEN_TRIALS == 0:
            costs = _Costs(row=min_acceptance, draft_step=_DRAFT_STEP_COST)
        jobs = self._jobs_for(targets, costs)
        if not jobs:
            return
        if self._limit_logits:
            self._limit_logits(frequent_tokens([job.tokens for job in jobs], self._vocabulary))
        start = time.perf_counter()
        for job in self._engine.run(jobs, raises=False):
            if job is None:
                now = time.perf_counter()
                self._step_seconds[len(targets)].add(now - start)
                start = now
            elif not job.error:
                job.target.draft_tokens = job.tokens[len(job.target.tokens) :]
            elif not self._has_warned:
                self._has_warned = True
                _log.warning("answers go on without the draft where it fails: %s", job.error)

    def _costs(self, sequences: int, row_share: float) -> _Costs:
        """Turn the measured shares of a target's step into tokens. `row_share` is that of one more row."""
        own = self._step_seconds[sequences].value
        times = self._target_times.get(sequences)
        target = times.seconds.value if times else None
        if not (own and target):
            return _Costs(row=row_share, draft_step=_DRAFT_STEP_COST)
        return _Costs(row=_USUAL_SPEED_UP * row_share, draft_step=_USUAL_SPEED_UP * own / target)

    def _jobs_for(self, targets: list[Job], costs: _Costs) -> list[_DraftJob]:
        if not costs.is_worth_a_step(1):
            return []
        jobs = []
        for target in targets:
            # The last draft token is never fed back to the draft model.
            max_cached = min(self._context, len(target.tokens) + room_for_draft_tokens(target) - 1)
            fits = len(target.tokens) <= max_cached and max(target.tokens) < self._vocabulary
            if fits and len(target.draft_tokens) < _ENOUGH_FROM_LOOKUP:
                jobs.append(_DraftJob(target, max_cached, costs, self._vocabulary))
        return jobs
