"""Speculative decoding with a draft model: a smaller model proposes the target model's next tokens.

The draft model has an engine of its own. Its prefix cache is all that it keeps between the target's steps.
"""

import logging

import numpy as np

from qcompile.runtime.engine.base_job import Job
from qcompile.runtime.engine.loop import Engine, room_for_draft_tokens
from qcompile.runtime.sampling.sampler import Logits, check_finite

_log = logging.getLogger("qcompile")

_ENOUGH_FROM_LOOKUP = 4
"""Prompt lookup proposes this many draft tokens only when it is sure, and they cost nothing."""
_USUAL_ACCEPTANCE_RATE = 0.7
_DRAFT_STEP_COST = 0.25
"""The time of one step of the draft model, in tokens of the target model."""


def _acceptance_rate(confidence: float) -> float:
    """Estimate how often the target accepts a token to which the draft model gives the probability `confidence`.

    A model agrees with a larger one more often than it believes.
    """
    return min(0.97, 0.15 + 0.85 * confidence)


def _is_worth_a_step(acceptance: float, min_acceptance: float) -> bool:
    """Whether to draft one more token, if those so far are all accepted with the probability `acceptance`."""
    return acceptance * _USUAL_ACCEPTANCE_RATE >= min_acceptance + _DRAFT_STEP_COST


class _DraftJob(Job):
    """Continues the target's tokens greedily on the draft model, while they are likely enough to be accepted."""

    def __init__(self, target: Job, max_cached: int, min_acceptance: float, vocabulary: int) -> None:
        super().__init__(list(target.tokens), max_cached=max_cached, shareable=len(target.tokens))
        self.target = target
        self.cache_salt = target.cache_salt
        self._min_acceptance = min_acceptance
        self._vocabulary = vocabulary
        self._acceptance = 1.0
        """The probability that the target accepts every token drafted so far."""

    def receive(self, logits: Logits) -> None:
        row = logits[0, : self._vocabulary]
        token = check_finite(row)
        confidence = 1 / np.exp(row - row[token]).sum()
        self._acceptance *= _acceptance_rate(confidence)
        if self._acceptance >= self._min_acceptance:
            self.tokens.append(token)
        is_full = len(self.tokens) > self.max_cached
        self.done = is_full or not _is_worth_a_step(self._acceptance, self._min_acceptance)


class Draft:
    """A draft model, to be set as `Engine.draft`. Either model may pad its logits past their shared `vocabulary`."""

    def __init__(self, engine: Engine, context: int, vocabulary: int) -> None:
        self._engine = engine
        self._context = context
        self._vocabulary = vocabulary
        self._has_warned = False

    def __call__(self, targets: list[Job], min_acceptance: float) -> None:
        """Replace the `draft_tokens` of the targets for which prompt lookup found too few."""
        jobs = self._jobs_for(targets, min_acceptance)
        for job in self._engine.finish(jobs, raises=False):
            if not job.error:
                job.target.draft_tokens = job.tokens[len(job.target.tokens) :]
            elif not self._has_warned:
                self._has_warned = True
                _log.warning("answers go on without the draft where it fails: %s", job.error)

    def _jobs_for(self, targets: list[Job], min_acceptance: float) -> list[_DraftJob]:
        if not _is_worth_a_step(1, min_acceptance):
            return []
        jobs = []
        for target in targets:
            # The last draft token is never fed back to the draft model.
            max_cached = min(self._context, len(target.tokens) + room_for_draft_tokens(target) - 1)
            fits = len(target.tokens) <= max_cached and max(target.tokens) < self._vocabulary
            if fits and len(target.draft_tokens) < _ENOUGH_FROM_LOOKUP:
                jobs.append(_DraftJob(target, max_cached, min_acceptance, self._vocabulary))
        return jobs
