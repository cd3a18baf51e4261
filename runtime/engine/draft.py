"""A smaller model guesses a larger one's next tokens. Its prefix cache is all that it keeps between steps."""

import logging

import numpy as np

from qcompile.runtime.engine.loop import Engine, room_for_guesses
from qcompile.runtime.engine.scheduler import Job
from qcompile.runtime.sampling.sampler import Logits, check_finite

_ENOUGH_FROM_LOOKUP = 4
"""Prompt lookup makes this many guesses only when it is sure, and they cost nothing."""
_USUAL_CHANCE = 0.7
_STEP_COST = 0.25
"""In the larger model's tokens."""


def _chance(confidence: float) -> float:
    """A model agrees with a larger one more often than it believes."""
    return min(0.97, 0.15 + 0.85 * confidence)


def _is_worth_a_step(chance: float, least_chance: float) -> bool:
    return chance * _USUAL_CHANCE >= least_chance + _STEP_COST


class _Drafting(Job):
    def __init__(self, target: Job, longest: int, least_chance: float, vocabulary: int) -> None:
        super().__init__(list(target.tokens), longest, shareable=len(target.tokens))
        self.target, self._least_chance, self._vocabulary = target, least_chance, vocabulary
        self.cache_salt = target.cache_salt
        self._chance = 1.0

    def receive(self, logits: Logits) -> None:
        row = logits[0, : self._vocabulary]
        token = check_finite(row)
        self._chance *= _chance(1 / np.exp(row - row[token]).sum())
        if self._chance >= self._least_chance:
            self.tokens.append(token)
        self.done = len(self.tokens) > self.longest or not _is_worth_a_step(self._chance, self._least_chance)


class Draft:
    def __init__(self, engine: Engine, context: int, vocabulary: int) -> None:
        """Either model may pad its logits past the `vocabulary` that they share."""
        self._engine, self._context, self._vocabulary = engine, context, vocabulary
        self._has_warned = False

    def __call__(self, targets: list[Job], least_chance: float) -> None:
        jobs = []
        for target in targets if _is_worth_a_step(1, least_chance) else ():
            longest = min(self._context, len(target.tokens) + room_for_guesses(target) - 1)
            fits = len(target.tokens) <= longest and max(target.tokens) < self._vocabulary
            if fits and len(target.guesses) < _ENOUGH_FROM_LOOKUP:
                jobs.append(_Drafting(target, longest, least_chance, self._vocabulary))
        for job in self._engine.finish(jobs, raises=False):
            if not job.error:
                job.target.guesses = job.tokens[len(job.target.tokens) :]
            elif not self._has_warned:
                self._has_warned = True
                logging.getLogger("qcompile").warning("answers go on without the draft where it fails: %s", job.error)
