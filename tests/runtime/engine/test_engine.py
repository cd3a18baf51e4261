"""The prefix cache, preemption and speculation, on a stand-in model whose answer depends on all that its pages hold."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine_stand_ins import CONTEXT, ROLLING, TEXTS, VOCABULARY, PagedModel, RollingModel, continued
from qcompile.runtime.engine.draft import Draft
from qcompile.runtime.engine.jobs import Generation, Scoring
from qcompile.runtime.engine.lookup import PromptLookup
from qcompile.runtime.engine.loop import Engine, StepLimits
from qcompile.runtime.sampling.settings import Settings
from qcompile.runtime.text.prompts import EncodedPrompt


def job_for(prompt, new, speculate=False):
    return Generation(EncodedPrompt(prompt, False), Settings(new, speculate=speculate), CONTEXT, (), None)


REQUESTS = st.tuples(
    st.sampled_from(TEXTS),
    st.sampled_from([1, 20, 63, 64, 65, 128, 129, 200]),
    st.lists(st.integers(0, VOCABULARY - 1), max_size=2),
    st.sampled_from([1, 5, 70, 250]),
    st.booleans(),
)


@settings(max_examples=150)
@given(
    st.lists(st.tuples(REQUESTS, st.sampled_from([0, 0, 3, 80]), st.integers(0, 20)), min_size=2, max_size=10),
    st.sampled_from([4, 5, 9]),
    st.sampled_from([7, 256]),
    st.booleans(),
    st.sampled_from(ROLLING),
)
def test_no_answer_changes_and_no_page_is_lost(arrivals, pages, rows, has_draft, rolling):
    model, jobs, cancelled = RollingModel(pages, **rolling), [], set()
    draft_model = RollingModel(pages, **rolling, surprise=10)
    engine = Engine(model, pages, rolling=model.rolling)
    drafts = Engine(draft_model, pages, rolling=draft_model.rolling)
    engine.rows_per_step, engine.draft = rows, Draft(drafts, 200, VOCABULARY) if has_draft else None
    for (text, length, ending, new, speculate), steps, victim in arrivals:
        prompt = text[:length] + ending
        jobs.append((job_for(prompt, new, speculate), continued(prompt, min(CONTEXT, len(prompt) + new))))
        engine.add(jobs[-1][0])
        for _ in range(steps):
            engine.step()
        if victim < len(jobs):
            jobs[victim][0].done = True
            cancelled.add(victim)
    while engine.scheduler.running or engine.scheduler.waiting:
        engine.step()
    for at, (job, expected) in enumerate(jobs):
        assert job.tokens == expected[: len(job.tokens) if at in cancelled else None]
    assert max(model.steps, default=0) <= rows
    for pool in (engine.pool, drafts.pool):
        assert sorted(pool.take(pages)) == list(range(pages))
    model.assert_nothing_is_lost()
    draft_model.assert_nothing_is_lost()


def answered(engine, *prompts, new=10):
    return [job.result() for job in engine.finish([job_for(prompt, new) for prompt in prompts])]


def test_a_new_turn_feeds_only_what_is_new():
    engine = Engine(model := PagedModel(8), 8)
    (first,) = answered(engine, TEXTS[0][:150])
    model.steps.clear()
    (second,) = answered(engine, [*TEXTS[0][:150], *first.tokens, 3, 3, 3], new=1)
    assert (first.cached_tokens, second.cached_tokens, model.steps) == (0, 159, [4])


@pytest.mark.parametrize("rolling", [{"slots": 12}, {"window_pages": 12, "window": 20}])
def test_rolling_state_is_reused_from_snapshots(rolling):
    model = RollingModel(16, **rolling)
    engine = Engine(model, 16, rolling=model.rolling)
    prompt = TEXTS[0][:150]
    (first,) = answered(engine, prompt)

    def reused(tokens):
        return answered(engine, tokens, new=1)[0].cached_tokens

    assert reused([*prompt, *first.tokens, 3, 3]) == 159  # The next turn.
    assert reused([*prompt[:140], *TEXTS[1][:30]]) >= 128  # One whose history drops the end of the prompt.
    shared_start = [[*TEXTS[1][:70], *[ending] * 130] for ending in range(3)]
    assert [reused(tokens) for tokens in shared_start][2] == 64  # The second request shows where they part.


def test_a_window_keeps_only_its_own_pages():
    model = RollingModel(4, window_pages=4, window=20)
    engine = Engine(model, 4, rolling=model.rolling)
    engine.add(job := job_for([0], 250))
    held = set()
    while not job.done:
        engine.step()
        held.add(len(job.window_pages))
    assert max(held) == 2


def test_requests_that_arrive_together_share_a_long_start():
    engine = Engine(PagedModel(8), 8)
    engine.rows_per_step = 64
    results = answered(engine, *([*TEXTS[0][:192], ending] for ending in range(4)))
    assert [each.cached_tokens for each in results] == [0, 192, 192, 192]
    assert max(engine._model.steps[4:]) == 4  # Alone, they would need 16 pages to run together.


def test_requests_share_a_start_that_ends_inside_a_page():
    engine = Engine(model := PagedModel(8), 8)
    answered(engine, TEXTS[0][:60])
    model.steps.clear()
    prompts = [[*TEXTS[0][:25], ending] for ending in range(4)]
    results = answered(engine, *prompts)
    assert [each.cached_tokens for each in results] == [25] * 4 and model.steps[0] == 4
    assert [each.tokens for each in results] == [continued(prompt, 36)[26:] for prompt in prompts]


def test_the_text_unused_for_longest_is_forgotten_from_its_end():
    engine = Engine(PagedModel(6), 6)
    answered(engine, TEXTS[0][:192], new=1)
    answered(engine, TEXTS[1][:192], new=1)
    answered(engine, [3] * 10, new=1)
    assert [answered(engine, text[:190], new=1)[0].cached_tokens for text in TEXTS[::-1]] == [189, 128]


def test_the_youngest_gives_way_and_then_goes_on():
    engine = Engine(PagedModel(4), 4)
    old, young = answered(engine, [0], [1], new=250)
    assert engine.scheduler.preemptions > 0 and old.timings.total_s < young.timings.total_s
    assert [old.tokens, young.tokens] == [text[1:251] for text in TEXTS]


def test_large_steps_give_the_logits_of_few_rows():
    engine = Engine(model := PagedModel(16), 16, limits=StepLimits(rows=2048))
    list(
        engine.finish([Scoring(TEXTS[0][:200], VOCABULARY), Scoring(TEXTS[1][:200], VOCABULARY), job_for([3] * 250, 1)])
    )
    assert model.steps == [256 + 250, 144]


def test_lookup_backs_off_and_comes_back():
    random, tokens = np.random.default_rng(0), [1, 2, 3]
    lookup = PromptLookup(tokens)

    def draft_lengths_during(more):
        return [len(lookup.propose(tokens, 7, 0.25)) for token in more if not tokens.append(token)]

    assert np.mean(draft_lengths_during(random.integers(12, size=600).tolist())[300:]) < 0.1
    assert draft_lengths_during(tokens[100:140])[-1] == 7
    assert lookup.propose(tokens, 7, 0.25) == tokens[140:147]


@pytest.mark.parametrize(("sequences", "speculates"), [(1, True), (60, False)])
def test_a_busy_step_takes_no_draft_tokens(sequences, speculates):
    engine = Engine(PagedModel(64), 64)
    jobs = list(engine.finish([job_for([0, 1, 2, 3], 30, speculate=True) for _ in range(sequences)]))
    assert any(job.accepted for job in jobs) == speculates
