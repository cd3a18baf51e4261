"""The replayed CPU step, against the same build's entry point that records the step anew for each call."""

import numpy as np
import pytest

import qcompile
from qcompile.runtime.engine.batch import Batch
from qcompile.runtime.runners import cpu
from qcompile.runtime.sampling.sampler import Choice, Sampler
from sampling_cases import FILTERS
from tiny import random_tokens

TOKENS = random_tokens(128)
PAGES = [[1, 0]]


@pytest.fixture
def step(tiny_artifact):
    return qcompile.load(tiny_artifact)._instance.step


@pytest.fixture
def plain_step(tiny_artifact):
    step = qcompile.load(tiny_artifact)._instance.step
    step._can_replay = False
    return step


def batches(sizes):
    """Yield steps of those numbers of rows, which continue one sequence."""
    start = 0
    for rows in sizes:
        yield TOKENS[start : start + rows], range(start, start + rows), [0] * rows, PAGES, range(rows)
        start += rows


@pytest.mark.parametrize("most_recordings", [2, 32])
def test_replays_give_the_same_bits_after_larger_steps_and_evictions(step, plain_step, monkeypatch, most_recordings):
    monkeypatch.setattr(cpu, "_MOST_RECORDINGS", most_recordings)
    sizes = [1, 1, 3, 1, 40, 3, 1, 9, 40, 1]
    found = [step(*batch) for batch in batches(sizes)]  # A later step must not write into an earlier one's logits.
    for logits, batch in zip(found, batches(sizes), strict=True):
        np.testing.assert_array_equal(logits, plain_step(*batch))
    assert len(step._recordings) == min(most_recordings, len(set(sizes)))


def test_a_limit_gives_the_first_logits_and_can_be_lifted(step, plain_step):
    for limit, batch in zip([256, 100, 512, 256], batches([1, 1, 12, 1]), strict=True):
        step.limit_logits(limit)
        np.testing.assert_array_equal(step(*batch), plain_step(*batch)[:, :limit])


def test_a_step_after_an_interrupted_one_is_right(step, plain_step, monkeypatch):
    first, second = batches([60, 60])
    submit = step._timeline.submit

    def submit_and_interrupt(commands):
        submit(commands)
        raise KeyboardInterrupt

    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        patches.setattr(step._timeline, "submit", submit_and_interrupt)
        step(*first)
    found = step(*second)
    plain_step(*first)
    np.testing.assert_array_equal(found, plain_step(*second))


def test_a_step_picks_from_its_first_logit_rows_and_gives_the_others(step, plain_step):
    for limit, fields in zip([512, 100, 512], batches([5, 5, 5]), strict=True):
        step.limit_logits(limit)
        picks, rest = step.pick(Batch(*fields), [Choice(), Choice(temperature=1.0)])
        logits = plain_step(*fields)[:, :limit]
        assert [token for token, _ in picks] == logits[:2].argmax(1).tolist()
        assert picks[1][1] == pytest.approx(1 / np.exp(logits[1] - logits[1].max()).sum(), rel=1e-5)
        np.testing.assert_array_equal(rest, logits[2:])


@pytest.mark.parametrize("settings", [{"temperature": 0}, *FILTERS])
def test_the_build_samples_the_text_that_numpy_does(tiny, monkeypatch, settings):
    request = {"prompt": TOKENS[:9] * 3, "max_new_tokens": 24, "ignore_eos": True, "seed": 1, **settings}
    in_numpy = tiny.generate(**request, logprobs=0)
    monkeypatch.delattr(Sampler, "pick")
    assert tiny.generate(**request).tokens == in_numpy.tokens
