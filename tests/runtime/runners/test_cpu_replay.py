"""The replayed CPU step, against the same build's entry point that records the step anew for each call."""

import numpy as np
import pytest

import qcompile
from qcompile.runtime.runners import cpu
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
