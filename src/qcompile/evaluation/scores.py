"""Perplexity, KL divergence and agreement over the second halves of some windows of text."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


def scored(length: int) -> slice:
    """Return the positions that llama-perplexity scores: each has some context before it, and a token after it."""
    return slice(length // 2, length - 1)


def log_softmax(logits: NDArray[np.floating]) -> NDArray[np.float64]:
    shifted: NDArray[np.float64] = logits.astype(np.float64)
    shifted -= shifted.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted


@dataclass(frozen=True)
class Scores:
    """A model's quality beside its reference. Each standard error treats the tokens as independent."""

    tokens: int
    kl_divergence: float
    kl_divergence_stderr: float
    top_token_agreement: float
    top_token_agreement_stderr: float
    perplexity: float
    perplexity_stderr: float
    reference_perplexity: float
    reference_perplexity_stderr: float


class _Estimate(NamedTuple):
    mean: float
    stderr: float


def _estimate(by_window: list[NDArray[np.float64]]) -> _Estimate:
    """Return the mean of a figure over the tokens of all windows, with its standard error."""
    values = np.concatenate(by_window)
    stderr = values.std(ddof=1) / np.sqrt(len(values))
    return _Estimate(mean=float(values.mean()), stderr=float(stderr))


def _perplexity(losses: list[NDArray[np.float64]]) -> _Estimate:
    """Return the exponential of the mean loss, with its standard error to first order."""
    loss = _estimate(losses)
    perplexity = float(np.exp(loss.mean))
    return _Estimate(mean=perplexity, stderr=loss.stderr * perplexity)


def score(
    windows: NDArray[np.int64], reference: Iterable[NDArray[np.floating]], logits: Iterable[NDArray[np.floating]]
) -> Scores:
    """Compare a model's logits with the reference's.

    For each window, `reference` has the logits of the scored positions, and `logits` those of all positions.
    """
    positions = scored(windows.shape[1])
    divergences = []
    agreements = []
    losses = []
    reference_losses = []
    for window, reference_logits, model_logits in zip(windows, reference, logits, strict=True):
        reference_logprobs = log_softmax(reference_logits)
        logprobs = log_softmax(model_logits[positions])
        divergences.append((np.exp(reference_logprobs) * (reference_logprobs - logprobs)).sum(-1))
        same_top_token = reference_logprobs.argmax(-1) == logprobs.argmax(-1)
        agreements.append(same_top_token.astype(np.float64))
        rows = np.arange(len(reference_logprobs))
        next_tokens = window[positions.start + 1 :]
        losses.append(-logprobs[rows, next_tokens])
        reference_losses.append(-reference_logprobs[rows, next_tokens])

    divergence = _estimate(divergences)
    agreement = _estimate(agreements)
    perplexity = _perplexity(losses)
    reference_perplexity = _perplexity(reference_losses)
    return Scores(
        tokens=sum(len(window_losses) for window_losses in losses),
        kl_divergence=divergence.mean,
        kl_divergence_stderr=divergence.stderr,
        top_token_agreement=agreement.mean,
        top_token_agreement_stderr=agreement.stderr,
        perplexity=perplexity.mean,
        perplexity_stderr=perplexity.stderr,
        reference_perplexity=reference_perplexity.mean,
        reference_perplexity_stderr=reference_perplexity.stderr,
    )
