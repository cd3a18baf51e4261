"""Picks the next token. The filters apply in transformers' order: penalties, temperature, top-k, top-p, min-p."""

import math
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcompile.errors import GenerationError
from qcompile.runtime.artifact.gpu_calls import LEAST_WEIGHT
from qcompile.runtime.artifact.picking import WEIGHT_FLOORS
from qcompile.runtime.sampling.settings import Settings

Logits = NDArray[np.float32]

_LEAST_TEMPERATURE = 1e-6
_MOST_EXPONENT = 70.0
"""Up to this, a million exponentials add up within an f32."""
_UNIFORMS_AT_A_TIME = 64


class Choice(NamedTuple):
    """How a device is to pick one row's token. Its fields are in the order of `ROW_SETTINGS`."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    log_min_p: float = 0.0
    uniform: float = 0.0
    """The random number, from 0 to 1."""
    mask: bytes | None = None
    """A bit for each token, set if it is allowed."""


def check_finite(logits: Logits) -> int:
    """Raise an error if a logit is NaN or infinite. Return the index of the largest, which the check finds anyway."""
    best = int(logits.argmax())
    is_finite = math.isfinite(logits.item(best)) and math.isfinite(logits.item(logits.argmin()))
    return check_chosen(best if is_finite else -1)


def check_chosen(best: int) -> int:
    """Return a chosen token, or raise an error for -1, which stands for logits that are not finite."""
    if best < 0:
        raise GenerationError(
            "the model produced non-finite logits (NaN or infinity). Its activations overflow or its weights "
            "are damaged: compile it again with --force, or with --precision fp32"
        )
    return best


def log_probabilities(logits: Logits) -> Logits:
    """Return the log-softmax of one row of logits, in a new array."""
    shifted = logits - logits[check_finite(logits)]
    logprobs: Logits = shifted - np.log(np.exp(shifted).sum())
    return logprobs


class Sampler:
    """Samples the tokens of one answer.

    It runs between steps, when the CPU's caches are cold, so it overwrites the logits and makes few passes over them.
    Sampling top-p by rejection would be quicker, but a seed must keep giving the text that it gave in a release.
    """

    def __init__(self, settings: Settings, prompt: Iterable[int]) -> None:
        self._settings = settings
        self._random = np.random.default_rng(settings.seed)
        self._changes_logits = settings.changes_logits
        self._seen = set(prompt)
        """The tokens of the prompt and the answer, for the repetition penalty."""
        self._generated = Counter[int]()
        """The answer's tokens alone, for the presence and frequency penalties."""
        self._uniforms: list[float] = []
        self._picks = 0

    def _uniform(self, index: int) -> float:
        """Return the answer's nth random number."""
        while len(self._uniforms) <= index:
            self._uniforms += self._random.random(_UNIFORMS_AT_A_TIME).tolist()
        return self._uniforms[index]

    def choice(self, index: int, mask: bytes | None) -> Choice:
        """Tell a device how to pick the answer's nth token. Each try of it gets the same, nth random number."""
        settings = self._settings
        if not settings.temperature:
            return Choice(mask=mask)
        return Choice(
            temperature=max(settings.temperature, _LEAST_TEMPERATURE),
            top_k=settings.top_k if settings.top_k < 2**31 else 0,
            top_p=max(settings.top_p, LEAST_WEIGHT),
            log_min_p=math.log(max(settings.min_p, LEAST_WEIGHT)),
            uniform=self._uniform(index),
            mask=mask,
        )

    def pick(self, logits: Logits, forbidden: NDArray[np.bool_] | None = None) -> int:
        """Sample the next token from one row of logits, which is overwritten."""
        if self._changes_logits:
            self._penalize(logits)
        token = check_finite(logits)
        if forbidden is not None:
            logits[forbidden] = -np.inf
            token = int(logits.argmax())
        if self._settings.temperature:
            tokens, cumulative = self.candidates(logits, logits.item(token))
            draw = self._uniform(self._picks) * cumulative.item(-1)
            self._picks += 1
            token = tokens.item(cumulative.searchsorted(draw, side="right"))
        if self._changes_logits:
            self._seen.add(token)
            self._generated[token] += 1
        return token

    @cached_property
    def _bias(self) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """The tokens of `logit_bias`, and their values."""
        bias = self._settings.logit_bias
        return np.fromiter(bias, np.intp), np.fromiter(bias.values(), np.float64)

    def _penalize(self, logits: Logits) -> None:
        """Apply the logit bias and the three penalties in place."""
        settings = self._settings
        biased, bias = self._bias
        logits[biased] += bias
        penalty = settings.repetition_penalty
        if penalty != 1:
            seen = np.fromiter(self._seen, np.intp)
            logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        counts = np.fromiter(self._generated.values(), np.float32)
        logits[list(self._generated)] -= settings.presence_penalty + settings.frequency_penalty * counts

    def candidates(self, logits: Logits, largest: float) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """Return the tokens that pass the filters, and the running sum of their weights. It overwrites `logits`."""
        settings = self._settings
        factor = 1 / max(settings.temperature, _LEAST_TEMPERATURE)
        if settings.min_p or not 0 <= largest * factor <= _MOST_EXPONENT:
            logits -= largest
            largest = 0.0
        if factor != 1:
            logits *= factor
        unit = math.exp(largest * factor)  # All weights are too large by this, which spares a pass over them.
        weights = np.exp(logits, out=logits)
        top_k = settings.top_k if settings.top_k < len(weights) else 0
        if not top_k and settings.top_p == 1:  # Nothing needs sorting.
            (tokens,) = (weights >= max(settings.min_p, LEAST_WEIGHT) * unit).nonzero()
            return tokens, weights[tokens].cumsum(dtype=np.float64)

        # After top-k, top-p is a share of what top-k leaves, which is known only once the tokens are sorted.
        top_p_weight = 0.0 if top_k else settings.top_p * float(np.add.reduce(weights))
        for floor in WEIGHT_FLOORS:  # Only the tokens above it are sorted.
            (tokens,) = (weights >= floor * unit).nonzero()
            likeliest_first = weights[tokens].argsort()[::-1]
            tokens = tokens[likeliest_first[: top_k or None]]
            cumulative = np.add.accumulate(weights[tokens].astype(np.float64))
            if len(tokens) >= top_k and cumulative.item(-1) >= top_p_weight:
                break
        if not top_p_weight:
            top_p_weight = settings.top_p * cumulative.item(-1)
        count = cumulative.searchsorted(top_p_weight) + 1
        if settings.min_p:
            count = min(count, np.count_nonzero(weights[tokens] >= settings.min_p))
        return tokens[:count], cumulative[:count]
