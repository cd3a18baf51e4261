import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from qcompile import GenerationError
from qcompile.runtime.sampling.sampler import Sampler
from qcompile.runtime.sampling.settings import Settings


def transformers_probabilities(logits, settings, seen=(0,)):
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(settings.repetition_penalty),
        transformers.TemperatureLogitsWarper(settings.temperature),
        transformers.TopKLogitsWarper(settings.top_k or len(logits)),
        transformers.TopPLogitsWarper(settings.top_p),
        transformers.MinPLogitsWarper(settings.min_p),
    ]
    scores = torch.from_numpy(logits).double()[None]
    return transformers.LogitsProcessorList(processors)(torch.tensor([seen]), scores)[0].softmax(-1).numpy()


SETTINGS = st.builds(
    Settings,
    temperature=st.sampled_from([0.2, 1.0, 3.0]),
    top_k=st.sampled_from([0, 1, 40, 900, 5000]),
    top_p=st.sampled_from([0.1, 0.9, 0.999, 1.0]),
    min_p=st.sampled_from([0.0, 0.05, 1.0]),
)


@given(SETTINGS, st.integers(0, 1000), st.sampled_from([0.5, 4]))
def test_filters_are_transformers(settings, seed, spread):
    logits = np.random.default_rng(seed).normal(5, spread, 2001).astype(np.float32)
    tokens, cumulative = Sampler(settings, []).candidates(logits.copy(), logits.max())
    found = np.bincount(tokens, np.diff(cumulative, prepend=0) / cumulative[-1], len(logits))
    assert np.abs(found - transformers_probabilities(logits, settings)).sum() < 1e-4


def test_draws_follow_the_probabilities_with_a_penalty():
    logits, seen = np.array([2, 1, -1, 0.5, -3], np.float32), (0, 2)
    given = {"temperature": 0.8, "repetition_penalty": 1.6, "top_k": 4}
    draws = [Sampler(Settings(seed=seed, **given), seen).pick(logits.copy()) for seed in range(4000)]
    expected = transformers_probabilities(logits, Settings(**given), seen)
    np.testing.assert_allclose(np.bincount(draws, minlength=5) / len(draws), expected, atol=0.02)


@pytest.mark.parametrize(("top_p", "temperature"), [(0.3, 1.0), (0.7, 2.0), (0.95, 0.6)])
def test_draws_follow_the_nucleus(top_p, temperature):
    logits = np.random.default_rng(0).normal(5, 1.5, 40).astype(np.float32)
    settings = Settings(temperature=temperature, top_p=top_p, seed=1)
    sampler = Sampler(settings, [])
    shares = np.bincount([sampler.pick(logits.copy()) for _ in range(10_000)], minlength=len(logits)) / 10_000
    expected = transformers_probabilities(logits, settings)
    np.testing.assert_array_equal(shares > 0, expected > 0)
    np.testing.assert_allclose(shares, expected, atol=0.012)


def test_a_long_flat_tail_can_be_in_the_nucleus():
    logits = np.append(np.linspace(0, 0.01, 2000), 8).astype(np.float32)
    settings = Settings(temperature=1.0, top_p=0.9, seed=1)
    sampler = Sampler(settings, [])
    share = np.mean([sampler.pick(logits.copy()) == 2000 for _ in range(2000)])
    assert share == pytest.approx(transformers_probabilities(logits, settings)[2000], abs=0.03)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_logits_are_an_error(value, temperature):
    with pytest.raises(GenerationError, match="non-finite"):
        Sampler(Settings(temperature=temperature), []).pick(np.array([1, value, 2], np.float32))


def test_presence_and_frequency_count_only_the_answer_and_a_bias_adds():
    logits, counts = np.array([3, 2.56, 2.22, 0.18, -0.96], np.float32), np.zeros(5)
    sampler = Sampler(Settings(presence_penalty=0.5, frequency_penalty=0.3, logit_bias={4: 2.9}), [0, 0])
    for _ in range(30):
        expected = (logits + np.array([0, 0, 0, 0, 2.9]) - 0.5 * (counts > 0) - 0.3 * counts).argmax()
        assert sampler.pick(logits.copy()) == expected
        counts[expected] += 1
    assert counts.all()
