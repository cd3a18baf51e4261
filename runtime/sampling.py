"""Picks the next token. The filters apply in transformers' order: penalty, temperature, top-k, top-p, min-p."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from qcompile.errors import GenerationError
from qcompile.runtime.settings import Settings

Logits = NDArray[np.float32]


def check_finite(logits: Logits) -> None:
    if not (np.isfinite(logits.max()) and np.isfinite(logits.min())):
        raise GenerationError(
            "the model produced non-finite logits (NaN or infinity). Its activations overflow or its weights "
            "are damaged: compile it again with --force, or with --precision fp32"
        )


class Sampler:
    def __init__(self, settings: Settings, prompt: Iterable[int]) -> None:
        self._settings = settings
        self._random = np.random.default_rng(settings.seed)
        self._seen = set(prompt)

    def pick(self, logits: Logits) -> int:
        check_finite(logits)
        logits = self._penalized(logits)
        if self._settings.temperature == 0:
            token = int(logits.argmax())
        else:
            tokens, weights = self.candidates(logits)
            cumulative = weights.cumsum(dtype=np.float64)
            token = int(tokens[cumulative.searchsorted(self._random.random() * cumulative[-1], side="right")])
        self._seen.add(token)
        return token

    def _penalized(self, logits: Logits) -> Logits:
        penalty = self._settings.repetition_penalty
        if penalty == 1:
            return logits
        seen, logits = np.fromiter(self._seen, np.intp), logits.copy()
        logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        return logits

    def candidates(self, logits: Logits) -> tuple[NDArray[np.intp], Logits]:
        """The tokens that pass the filters, and weights in proportion to their probabilities.

        Each filter keeps the weights from some cutoff up, so the vocabulary is never sorted.
        """
        settings = self._settings
        weights = logits - logits.max()
        weights *= 1 / max(settings.temperature, 1e-6)
        np.exp(weights, out=weights)
        cutoff = max(settings.min_p, 1e-30)  # The largest weight is 1.
        pool = weights
        if 0 < settings.top_k < len(weights):
            pool = _largest(weights, settings.top_k)
            cutoff = max(cutoff, float(pool.min()))
        if settings.top_p < 1:
            cutoff = max(cutoff, _nucleus_cutoff(pool, settings.top_p))
        tokens = np.flatnonzero(weights >= cutoff)
        return tokens, weights[tokens]


# Nearly always, the few weights above the first or second of these decide a filter.
_FLOORS = (1e-3, 1e-5, 0.0)


def _largest(weights: Logits, count: int) -> Logits:
    pool = next(pool for floor in _FLOORS if len(pool := weights[weights >= floor]) >= count)
    return np.partition(pool, -count)[-count:]


def _nucleus_cutoff(weights: Logits, top_p: float) -> float:
    """The smallest weight among the fewest largest ones that add up to `top_p` of the total."""
    wanted = top_p * float(weights.sum())
    for floor in _FLOORS:
        descending = np.sort(weights[weights >= floor])[::-1]
        cumulative = descending.cumsum(dtype=np.float64)
        if cumulative[-1] >= wanted:
            return float(descending[cumulative.searchsorted(wanted)])
    return 0.0
