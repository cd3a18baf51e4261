"""How measured costs decide the number of draft tokens, on stand-in models with a clock of their own."""

import time
from dataclasses import dataclass

import pytest

from engine_stand_ins import CONTEXT, TEXTS, VOCABULARY, PagedModel
from qcompile.runtime.engine.draft import Draft, frequent_tokens
from qcompile.runtime.engine.jobs import Generation
from qcompile.runtime.engine.loop import Engine, StepLimits
from qcompile.runtime.engine.step_times import StepTimes
from qcompile.runtime.sampling.settings import Settings
from qcompile.runtime.text.prompts import EncodedPrompt

PAGES = 8


@dataclass
class Clock:
    now: float = 0.0


class TimedModel(PagedModel):
    """A model whose step takes `seconds`, and `row_seconds` more for each row after the first."""

    def __init__(self, clock, seconds, row_seconds=0.0):
        super().__init__(PAGES)
        self.clock = clock
        self.seconds = seconds
        self.row_seconds = row_seconds

    def __call__(self, tokens, *others):
        self.clock.now += self.seconds + self.row_seconds * (len(tokens) - 1)
        return super().__call__(tokens, *others)


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)
    return clock


def engine_for(model, draft_model=None):
    engine = Engine(model, PAGES, limits=StepLimits(measures_costs=True))
    if draft_model:
        engine.draft = Draft(Engine(draft_model, PAGES), CONTEXT, VOCABULARY, engine.step_times)
    return engine


def drafted_in_an_answer(engine):
    job = Generation(EncodedPrompt(TEXTS[0][:20], False), Settings(CONTEXT - 20), CONTEXT, (), None)
    list(engine.finish([job]))
    assert job.tokens == TEXTS[0]
    return job.drafted


def test_a_pause_does_not_move_the_cost_of_a_row():
    times = StepTimes()
    for index in range(20):
        rows = 1 + index % 2 * 4
        times.add(rows, 500 if index == 11 else 10 + 2 * (rows - 1))
    assert times.row_cost.value == pytest.approx(0.2)


def test_dear_rows_get_few_draft_tokens_until_they_are_cheap_again(clock):
    model = TimedModel(clock, seconds=1, row_seconds=1)
    engine = engine_for(model)
    with_dear_rows = drafted_in_an_answer(engine)
    model.row_seconds = 0.01
    drafted_in_an_answer(engine)
    assert drafted_in_an_answer(engine) > 4 * with_dear_rows > 0


def test_a_draft_model_as_slow_as_its_target_hardly_runs(clock):
    steps = {}
    for seconds in (0.05, 1):
        draft_model = TimedModel(clock, seconds)
        engine = engine_for(TimedModel(clock, seconds=1, row_seconds=0.3), draft_model)
        drafted_in_an_answer(engine)
        draft_model.steps.clear()
        drafted_in_an_answer(engine)
        steps[seconds] = len(draft_model.steps)
    assert steps[0.05] > 4 * steps[1] > 0


def test_the_head_is_cut_to_what_the_texts_use():
    common = [10] * 99 + [790]
    rare = [10] * 50 + [650] * 50
    assert frequent_tokens([common], 800) == 400
    assert frequent_tokens([common, rare], 800) == 700
    assert frequent_tokens([[799]], 800) == 800
