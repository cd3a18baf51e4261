"""A short request beside heavy ones, counted in rows and steps, and what one failure leaves for the others."""

import contextlib
import itertools
import sys
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine_stand_ins import TEXTS, VOCABULARY, LazyDevice, NoSteps, PagedModel, continued
from qcompile.runtime.engine.draft import Draft
from qcompile.runtime.engine.fairness import Fairness
from qcompile.runtime.engine.jobs import Generation
from qcompile.runtime.engine.loop import Engine, StepLimits
from qcompile.runtime.engine.queueing import QueueingEngine
from qcompile.runtime.sampling.settings import Settings
from qcompile.runtime.text.prompts import EncodedPrompt

LONG = continued([2], 1000)


def engine_and_model(kind, pages, **fairness):
    limits = StepLimits(fairness=Fairness(**fairness))
    if kind is Engine:
        model = PagedModel(pages)
        return Engine(model, pages, limits=limits), model
    device = LazyDevice(pages)
    return QueueingEngine(device, pages, limits), device.model


def add(engine, prompt, new, choices=1, **settings):
    """One request's jobs."""
    request = object()
    settings = Settings(new, **{"speculate": False} | settings)
    context = min(1024, engine.pool.capacity * 64)
    jobs = [Generation(EncodedPrompt(prompt, False), settings, context, (), None) for _ in range(choices)]
    for job in jobs:
        job.request = request
        engine.add(job)
    return jobs


def run_until_done(engine, jobs, most_steps=5000):
    for steps in range(most_steps):
        if all(job.done for job in jobs):
            return steps
        engine.step()
    raise AssertionError("it makes no progress")


both_engines = pytest.mark.parametrize("kind", [Engine, QueueingEngine])


@both_engines
@pytest.mark.parametrize("pages", [16, 400])
@pytest.mark.parametrize(("prompt", "new", "choices"), [([0], 30, 128), (LONG, 20, 1)], ids=["choices", "prefill"])
def test_a_short_request_waits_for_no_heavy_one(kind, pages, prompt, new, choices):
    """With 16 pages, the heavy request holds the whole cache."""
    engine, model = engine_and_model(kind, pages)
    heavy = add(engine, prompt, new, choices, speculate=True)
    engine.step()
    engine.step()
    (short,) = add(engine, [3] * 30, 16)
    assert run_until_done(engine, [short]) <= 17  # One step may have been queued.
    assert max(model.steps[-15:]) <= 1 + 5
    assert short.tokens == continued([3] * 30, 46)
    run_until_done(engine, heavy)
    assert {tuple(job.tokens) for job in heavy} == {tuple(continued(prompt, len(prompt) + new))}
    assert sum(model.steps) < 1.2 * (len(prompt) + choices * (new + 20) + 46)  # Little was done twice.


def test_a_lone_request_and_ordinary_clients_get_whole_steps():
    engine, model = engine_and_model(Engine, 64)
    run_until_done(engine, add(engine, LONG, 1))
    assert model.steps == [256, 256, 256, 232]
    model.steps.clear()
    clients = [add(engine, [3, first % 4, first // 4] * 10, 20)[0] for first in range(8)]
    run_until_done(engine, clients)
    assert model.steps == [240] + [8] * 19


def test_late_rows_count_for_more():
    engine, model = engine_and_model(Engine, 64, attention_span=256, expects_newcomers=True)
    add(engine, LONG, 1)
    for _ in range(4):
        engine.step()
    assert model.steps == [256, 128, 128, 96]
    run_until_done(engine, add(engine, [3], 4))
    assert model.steps[4:] == [1 + 2] * 4


def test_a_slow_grammar_counts_for_more(monkeypatch):
    clock = itertools.count(step=0.01)
    monkeypatch.setattr(time, "thread_time", lambda: next(clock))
    engine, model = engine_and_model(Engine, 64)
    for job in add(engine, [0], 50, choices=4):
        job.constraint = NoSteps(0)
    engine.step()
    run_until_done(engine, add(engine, [3], 4))
    assert model.steps == [4] + [1 + 1] * 4


def test_two_clients_prefill_a_shared_start_once():
    engine, _ = engine_and_model(Engine, 64)
    jobs = [add(engine, [*LONG[:640], ending], 1)[0] for ending in range(2)]
    run_until_done(engine, jobs)
    assert [job.reused for job in jobs] == [0, 640]


def test_short_requests_do_not_starve_one_that_needs_the_whole_cache():
    engine, _ = engine_and_model(Engine, 16)
    add(engine, [3], 8)
    (long,) = add(engine, LONG, 5)
    for step in range(400):
        if step % 4 == 0:
            add(engine, [3], 8)
        engine.step()
    assert long.tokens == continued(LONG, 1005)


@both_engines
@given(
    st.lists(
        st.tuples(
            st.sampled_from([1, 64, 130, 330]),
            st.sampled_from([1, 5, 70]),
            st.sampled_from([1, 1, 7]),
            st.sampled_from([None, "a"]),
            st.sampled_from([0, 1, 9]),
        ),
        min_size=2,
        max_size=5,
    ),
    st.sampled_from([7, 12]),
)
def test_no_answer_changes_among_requests(kind, arrivals, pages):
    engine, _ = engine_and_model(kind, pages)
    lengths = {}
    for length, new, choices, salt, steps in arrivals:
        jobs = add(engine, LONG[:length], new, choices, cache_salt=salt, speculate=True)
        lengths |= dict.fromkeys(jobs, length + new)
        for _ in range(steps):
            engine.step()
    run_until_done(engine, lengths)
    assert all(job.tokens == LONG[:length] for job, length in lengths.items())
    assert sorted(engine.pool.take(pages)) == list(range(pages))


def test_only_the_same_salt_shares_the_cache():
    engine, _ = engine_and_model(Engine, 32)
    reused = []
    for salt in ("one", "other", None, "one", None):
        (job,) = add(engine, TEXTS[0][:100], 1, cache_salt=salt)
        run_until_done(engine, [job])
        reused.append(job.reused)
    assert reused == [0, 0, 0, 99, 99]


def test_a_drafts_nan_costs_only_its_draft_tokens(caplog):
    class Broken(PagedModel):
        def __call__(self, *inputs):
            return super().__call__(*inputs) * np.nan

    engine, _ = engine_and_model(Engine, 8)
    engine.draft = Draft(Engine(Broken(8), 8), 200, VOCABULARY)
    (job,) = add(engine, [0], 20, speculate=True)
    run_until_done(engine, [job])
    assert job.tokens == TEXTS[0][:21]
    assert caplog.text.count("without the draft") == 1


@contextlib.contextmanager
def interrupt_at_line(number):
    """Raises KeyboardInterrupt at the nth line that the scheduling runs. Gives a list, which then holds the place."""
    places = []

    def trace(frame, event, _):
        nonlocal number
        if not frame.f_code.co_filename.endswith(("scheduler.py", "page_pool.py", "waiting.py")):
            return None
        number -= event == "line"
        if number == 0:
            places.append(frame.f_lineno)
            raise KeyboardInterrupt
        return trace

    usual = sys.gettrace()
    sys.settrace(trace)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield places
    finally:
        sys.settrace(usual)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # From generators that are closing.
@both_engines
def test_an_interrupt_at_any_line_loses_no_page_and_no_other_answer(kind):
    for line in range(1, 10_000, 3):
        engine, _ = engine_and_model(kind, 3)
        jobs = add(engine, TEXTS[0][:63], 4, choices=2) + add(engine, TEXTS[0][:65], 2)
        with interrupt_at_line(line) as places:
            run_until_done(engine, jobs)
        run_until_done(engine, jobs)
        engine.step()
        assert [job.tokens for job in jobs] == [TEXTS[0][:67]] * 3
        assert sorted(engine.pool.take(3)) == [0, 1, 2]
        if not places:
            break
    assert 500 < line < 9000
