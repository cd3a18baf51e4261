"""The engine that queues steps ahead, against the plain one, on a stand-in device."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine_stand_ins import CONTEXT, ROLLING, TEXTS, VOCABULARY, LazyDevice, NoSteps, PagedModel, continued
from qcompile.errors import GenerationError, InputError
from qcompile.runtime.engine.draft import Draft
from qcompile.runtime.engine.jobs import Generation, Scoring
from qcompile.runtime.engine.loop import Engine, StepLimits
from qcompile.runtime.engine.queueing import QueueingEngine
from qcompile.runtime.sampling.settings import Settings
from qcompile.runtime.text.prompts import EncodedPrompt

LIMITS = StepLimits(rows=2048, rows_worth_a_step=16)


class EndsAtARepeat(Generation):
    """An end that the engine cannot foresee, as with an EOS or a stop string."""

    def receive_token(self, token):
        super().receive_token(token)
        self.done |= self.tokens[-1] == self.tokens[-2]


def job_for(prompt, new, kind="greedy", speculate=False, may_stop=False):
    if kind == "scored":
        return Scoring(list(prompt), VOCABULARY)
    given = {
        "greedy": {},
        "sampled": {"temperature": 3.0},
        "constrained": {"temperature": 3.0},
        "penalized": {"temperature": 3.0, "frequency_penalty": 0.1},
    }[kind]
    own = Settings(new, seed=len(prompt), speculate=speculate, **given)
    constraint = NoSteps(prompt[-1]) if kind == "constrained" else None
    return (EndsAtARepeat if may_stop else Generation)(EncodedPrompt(prompt, False), own, CONTEXT, (), None, constraint)


REQUESTS = st.fixed_dictionaries(
    {
        "prompt": st.builds(
            lambda text, length: text[:length],
            st.sampled_from(TEXTS),
            st.sampled_from([1, 20, 62, 63, 64, 65, 128, 200]),
        ),
        "new": st.sampled_from([1, 2, 5, 70, 150]),
        "kind": st.sampled_from(["greedy", "sampled"] * 4 + ["constrained", "penalized", "scored"]),
        "speculate": st.booleans(),
        "may_stop": st.booleans(),
    }
)
EVENTS = st.tuples(
    REQUESTS, st.sampled_from([0, 0, 1, 3, 70]), st.integers(0, 20), st.sampled_from([None, None, "wait", "submit"])
)


@settings(max_examples=250)
@given(
    st.lists(EVENTS, min_size=1, max_size=8),
    st.sampled_from([4, 5, 9]),
    st.sampled_from([7, 2048]),
    st.sampled_from([False, False, True]),
    st.sampled_from(ROLLING),
)
def test_answers_are_those_of_the_plain_loop(events, pages, rows, has_draft, rolling):
    """Whatever arrives, is cancelled, is preempted or is interrupted while steps are queued."""
    device = LazyDevice(pages, **rolling)
    engine = QueueingEngine(device, pages, LIMITS, device.rolling)
    engine.rows_per_step = rows
    if has_draft:
        draft_device = LazyDevice(pages, **rolling)
        engine.draft = Draft(QueueingEngine(draft_device, pages, LIMITS, draft_device.rolling), 200, VOCABULARY)
    jobs, lengths_when_cancelled = [], {}

    def step():
        with contextlib.suppress(KeyboardInterrupt):
            engine.step()

    for request, steps, victim, fault in events:
        jobs.append(job_for(**request))
        engine.add(jobs[-1])
        for _ in range(steps):
            step()
        device.fault = fault
        if victim < len(jobs):
            jobs[victim].done = True
            lengths_when_cancelled.setdefault(victim, len(jobs[victim].tokens))
    while engine.scheduler.running or engine.scheduler.waiting:
        step()

    for at, (job, (request, *_)) in enumerate(zip(jobs, events, strict=True)):
        (alone,) = Engine(PagedModel(4), 4).finish([job_for(**request | {"speculate": False})])
        assert job.error is None
        assert job.tokens == alone.tokens[: lengths_when_cancelled.get(at)]
        if request["kind"] == "scored" and at not in lengths_when_cancelled:
            np.testing.assert_array_equal(job.logits, alone.logits)
    assert max(device.model.steps, default=0) <= rows
    assert sorted(engine.pool.take(pages)) == list(range(pages))
    device.model.assert_nothing_is_lost()


def finished(jobs, pages=64, **rolling):
    device = LazyDevice(pages, **rolling)
    list(QueueingEngine(device, pages, LIMITS, device.rolling).finish(jobs))
    return device


@pytest.mark.parametrize(("sequences", "slots"), [(1, 0), (8, 0), (32, 0), (4, 8)])
def test_every_step_of_decoding_is_queued_ahead(sequences, slots):
    device = finished([job_for(TEXTS[0][at : at + 9], 100, "sampled") for at in range(sequences)], slots=slots)
    assert (device.steps, device.steps_queued_ahead) == (100, 99)


def test_jobs_that_wait_for_pages_do_not_hold_up_the_others():
    device = finished([job_for([token] * 70, 50) for token in range(4)], pages=4)
    assert device.steps == 100 and device.steps_queued_ahead >= 94


def test_a_new_job_waits_only_for_the_step_that_is_queued():
    engine = QueueingEngine(LazyDevice(8), 8, LIMITS)
    engine.add(job_for([0], 100))
    for _ in range(5):
        engine.step()
    engine.add(late := job_for([1], 100))
    for _ in range(2):
        engine.step()
    assert late.tokens == continued([1], 2)


def test_draft_tokens_are_tried_only_if_they_are_worth_the_wait():
    repeating = job_for(TEXTS[0][:50], 150, speculate=True)
    assert finished([repeating]).steps < 90 and repeating.accepted > 60
    random = Generation(EncodedPrompt([0], False), Settings(200, temperature=1000, seed=0), CONTEXT, (), None)
    device = finished([random, *(job_for([1], 200) for _ in range(7))])
    assert device.steps_queued_ahead > 180


def test_one_job_fails_alone():
    class Broken(NoSteps):
        def masks(self, draft_tokens):
            raise InputError("the format cannot be enforced")

    device = LazyDevice(8)
    device.pick = lambda logits, choice: -1 if choice.temperature else logits.argmax()
    sound, not_finite, constrained = (job_for([0], 9, kind) for kind in ("greedy", "sampled", "constrained"))
    constrained.constraint = Broken(0)
    engine = QueueingEngine(device, 8, LIMITS)
    engine.add(not_finite)
    engine.add(constrained)
    list(engine.finish([sound]))
    assert isinstance(not_finite.error, GenerationError) and isinstance(constrained.error, InputError)
    assert sound.tokens == continued([0], 10)
