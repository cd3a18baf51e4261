"""Perplexity, KL divergence and agreement over the second halves of some windows of text."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


def scored(length: int) -> slice:
    """The positions that llama-perplexity scores: each has some context before it, and a token after it."""
    return slice(length // 2, length - 1)


def log_softmax(logits: NDArray[np.floating]) -> NDArray[np.float64]:
    shifted: NDArray[np.float64] = logits.astype(np.float64)
    shifted -= shifted.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted


@dataclass(frozen=True)
class Scores:
    """Each standard error treats the tokens as independent."""

    tokens: int
    kl_divergence: float
    kl_divergence_stderr: float
    top_token_agreement: float
    top_token_agreement_stderr: float
    perplexity: float
    perplexity_stderr: float
    reference_perplexity: float
    reference_perplexity_stderr: float


def score(
    windows: NDArray[np.int64], reference: Iterable[NDArray[np.floating]], logits: Iterable[NDArray[np.floating]]
) -> Scores:
    """For each window, `reference` has the logits of the scored positions, and `logits` those of all."""
    columns, positions = [], scored(windows.shape[1])
    for window, right_logits, our_logits in zip(windows, reference, logits, strict=True):
        right, ours = log_softmax(right_logits), log_softmax(our_logits[positions])
        following = np.arange(len(right)), window[positions.start + 1 :]
        divergence = (np.exp(right) * (right - ours)).sum(-1)
        columns.append([divergence, right.argmax(-1) == ours.argmax(-1), -ours[following], -right[following]])
    values = np.concatenate(columns, axis=1)
    means, errors = values.mean(1), values.std(1, ddof=1) / np.sqrt(values.shape[1])
    means[2:] = np.exp(means[2:])
    errors[2:] *= means[2:]
    return Scores(values.shape[1], *(float(each) for pair in zip(means, errors, strict=True) for each in pair))
