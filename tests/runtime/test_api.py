"""The members of `Model` that the commands are built on, and the `kind` of `load`."""

import itertools
import signal

import pytest
import transformers

import qcompile
from qcompile.runtime.engine.loop import Engine

MESSAGES = [{"role": "user", "content": "What is an object?"}]


def test_load_refuses_the_kind_that_was_not_asked_for(tiny_artifact):
    assert isinstance(qcompile.load(tiny_artifact, threads=1, kind=qcompile.Model), qcompile.Model)
    with pytest.raises(qcompile.InputError, match="is a language model, not a compiled module"):
        qcompile.load(tiny_artifact, kind=qcompile.Module)
    with pytest.raises(qcompile.InputError, match="kind cannot be 'model'"):
        qcompile.load(tiny_artifact, kind="model")


def test_tokenize_gives_transformers_tokens(tiny, tiny_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model)
    with_system = [{"role": "system", "content": "Be brief."}, *MESSAGES]
    chat = tokenizer.apply_chat_template(with_system, add_generation_prompt=True, return_dict=True)["input_ids"]
    assert tiny.tokenize(MESSAGES, system="Be brief.") == chat
    assert tiny.tokenize("An object", raw=True) == tokenizer.encode("An object")
    assert len(tiny.tokenize("name " * 3000)) > tiny.context


def test_generate_iter_yields_results_and_errors_in_order(tiny):
    prompts = [{"prompt": "The value", "max_new_tokens": 9}, [], {"prompt": MESSAGES, "max_new_tokens": None}]
    first, error, last = tiny.generate_iter(iter(prompts), 3, ignore_eos=True)
    assert first.tokens == tiny.generate("The value", 9, ignore_eos=True).tokens
    assert isinstance(error, qcompile.InputError) and "0 tokens" in str(error)
    assert last.tokens == tiny.generate(MESSAGES, 3, ignore_eos=True).tokens


def test_generate_iter_refuses_bad_arguments_at_once(tiny):
    with pytest.raises(qcompile.InputError, match="top_k cannot be"):
        tiny.generate_iter(["The"], top_k=-1)
    with pytest.raises(qcompile.InputError, match="takes several prompts"):
        tiny.generate_iter("The")


def test_closing_generate_iter_cancels_the_prompts_in_flight(tiny_artifact, monkeypatch):
    monkeypatch.setattr("qcompile.runtime.model.PROMPTS_IN_FLIGHT", 3)
    model = qcompile.load(tiny_artifact, threads=1)
    endless = itertools.chain([{"prompt": [5], "max_new_tokens": 1}], itertools.repeat([7]))
    outcomes = model.generate_iter(endless, 500, ignore_eos=True)
    assert len(next(outcomes).tokens) == 1
    loop = model.serving_loop()
    assert loop.stats().sequences_running == 2
    outcomes.close()
    loop.step()
    assert not loop.has_jobs and loop.stats().kv_pages_used == 0


def test_a_signal_handler_can_cancel_a_stream_in_the_middle_of_a_step(tiny, monkeypatch):
    stream = tiny.stream("The value", 500, ignore_eos=True, speculate=False)
    steps = itertools.count(1)
    step = Engine.step

    def interrupted_step(engine):
        if next(steps) == 5:
            signal.raise_signal(signal.SIGUSR1)
        step(engine)

    monkeypatch.setattr(Engine, "step", interrupted_step)
    usual_handler = signal.signal(signal.SIGUSR1, lambda *_: stream.cancel())
    try:
        text = "".join(stream)
    finally:
        signal.signal(signal.SIGUSR1, usual_handler)
    assert len(stream.result.tokens) == 4 and stream.result.text == text


def test_a_failed_step_ends_only_the_running_jobs(tiny_artifact, monkeypatch):
    loop = qcompile.load(tiny_artifact, threads=1).serving_loop()
    running, waiting = (loop.jobs.generation([5], {"max_new_tokens": 50, "ignore_eos": True}) for _ in range(2))
    loop.add(running)
    loop.step()
    loop.add(waiting)
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "step", lambda _: 1 / 0)
        loop.step()
    while loop.has_jobs:
        loop.step()
    assert isinstance(running.error, qcompile.GenerationError) and "division by zero" in str(running.error)
    assert waiting.error is None and len(waiting.result().tokens) == 50
