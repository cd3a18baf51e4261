"""`Model` and `qcompile run`."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import qcompile
from qcompile.runtime.engine import job_maker
from qcompile.runtime.sampling.sampler import Sampler
from tiny import edit_weights, random_tokens


def test_greedy_tokens_follow_the_logits_of_a_prompt_in_chunks(tiny):
    prompt = random_tokens(600)
    result = tiny.generate(prompt, 40, ignore_eos=True)
    logits = tiny.logits(prompt + result.tokens)
    assert logits.shape == (640, 512)
    assert result.tokens == logits[599:-1].argmax(-1).tolist()
    assert (result.prompt_tokens, result.finish_reason) == (600, "length")


def test_a_stream_is_the_same_answer_and_a_seed_repeats_it(tiny):
    settings = {"max_new_tokens": 30, "temperature": 1.0, "ignore_eos": True}
    stream = tiny.stream("What is an object?", seed=1, **settings)
    assert "".join(stream) == stream.result.text == tiny.generate("What is an object?", seed=1, **settings).text
    assert tiny.generate("What is an object?", seed=2, **settings).tokens != stream.result.tokens


@pytest.mark.parametrize(("length", "new", "made"), [(31, 10, 1), (30, 10, 2), (1, 100, 31), (5, 0, 0)])
def test_a_full_context_ends_with_length(tiny_artifact, length, new, made):
    result = qcompile.load(tiny_artifact, context=32).generate(random_tokens(length), new, ignore_eos=True)
    assert (len(result.tokens), result.finish_reason) == (made, "length")


@pytest.mark.parametrize("length", [0, 32, 33])
def test_a_prompt_that_does_not_fit_is_refused_with_both_numbers(tiny_artifact, length):
    with pytest.raises(qcompile.InputError, match=f"has {length} tokens, and a context of 32"):
        qcompile.load(tiny_artifact, context=32).generate(random_tokens(length))


@pytest.mark.parametrize(
    ("prompt", "settings", "cause"),
    [
        ([5, 512], {}, "token id 512 is outside"),
        ([-1], {}, "token id -1 is outside"),
        ([1.5], {}, "integers"),
        (None, {}, "not NoneType"),
        ([{"role": "user"}], {}, "message 1"),
        ("\udcff", {}, "not valid UTF-8"),
        ("a", {"top_p": 0}, "top_p cannot be 0"),
        ("a", {"temperature": float("nan")}, "temperature cannot be nan"),
        ("a", {"stop": ""}, "stop cannot be"),
        ("a", {"temprature": 1}, "unknown setting 'temprature'"),
    ],
)
def test_bad_requests(tiny, prompt, settings, cause):
    with pytest.raises(qcompile.InputError, match=cause):
        tiny.generate(prompt, **settings)


def test_an_abandoned_stream_frees_its_pages(tiny):
    pool = tiny._instance.engine.pool
    stream = tiny.stream("The", 2000, ignore_eos=True)
    next(stream)
    assert pool.available < pool.capacity
    del stream
    tiny.generate("The", 1)
    assert pool.available == pool.capacity


def test_a_bad_prompt_loses_no_other_answer(tiny):
    first, error, last = tiny.generate(["The", [9] * 2048, "A"], 4, return_errors=True)
    assert [first.tokens, last.tokens] == [tiny.generate(prompt, 4).tokens for prompt in ("The", "A")]
    assert isinstance(error, qcompile.InputError) and "prompt 2" in str(error)


def test_a_prompt_that_fails_while_it_runs_loses_no_other_answer(tiny, monkeypatch):
    expected = tiny.generate("The", 9).tokens
    monkeypatch.setattr(Sampler, "_penalize", lambda _, logits: logits.fill(float("nan")))
    with pytest.raises(qcompile.GenerationError, match="non-finite") as caught:
        tiny.generate([{"prompt": "A", "presence_penalty": 1}, "The"], 9)
    assert caught.value.results[0] is caught.value and caught.value.results[1].tokens == expected


def test_a_batch_compiles_its_grammar_once_for_each_salt(tiny, monkeypatch):
    compile_grammar = mock.Mock(wraps=job_maker.Constraint)
    monkeypatch.setattr(job_maker, "Constraint", compile_grammar)
    requests = [{"prompt": "The", "seed": seed, "cache_salt": "ab"[seed % 2]} for seed in range(8)]
    texts = [each.text for each in tiny.generate(requests, regex="[0-9]{5}!", temperature=1)]
    assert compile_grammar.call_count == 2
    assert len(set(texts)) > 2 and all(re.fullmatch("[0-9]{5}!", text) for text in texts)


FORKING = """
import gc, os, signal, sys, qcompile
model = qcompile.load(sys.argv[1], threads=2)
expected = model.generate([9], 4).tokens
if not os.fork():
    signal.alarm(60)
    try:
        model.generate([9], 4)
    except qcompile.GenerationError as error:
        print(error)
    model = qcompile.load(sys.argv[1], threads=2)
    gc.collect()
    sys.exit(model.generate([9], 4).tokens != expected)
sys.exit(os.wait()[1] != 0)
"""


def test_a_forked_child_is_told_to_load_the_model_itself_and_can(tiny_artifact):
    done = subprocess.run([sys.executable, "-c", FORKING, tiny_artifact], capture_output=True, text=True, check=True)
    assert "Load the model after the fork" in done.stdout and "leaked" not in done.stderr


def test_threads_share_one_model(tiny):
    def answer(seed):
        return tiny.generate(random_tokens(20 + 50 * seed, seed), 30, ignore_eos=True).tokens

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(answer, range(6))) == list(map(answer, range(6)))


def test_run_compiles_a_model_and_overflow_is_an_error_not_token_0(refusal, model_copy, model_store):
    """The values overflow the cache's fp16, and not the fp32 of the compiler's check."""
    edit_weights(model_copy, lambda tensors: tensors["model.layers.0.self_attn.v_proj.weight"].mul_(1e5))
    message = refusal("run", model_copy, "-p", "The")
    assert "non-finite logits" in message
    assert any(model_store.glob("*/model-int4-llvm-cpu/model.vmfb"))


def test_run_passes_its_flags_on(cli, tiny, tiny_artifact):
    settings = {"temperature": 0.9, "top_k": 50, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.3, "seed": 3}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    flags += ["-n", 12, "--system", "Be brief.", "--threads", 1, "--context", 100]
    expected = tiny.generate("What is it?", 12, system="Be brief.", **settings)

    printed = cli("run", tiny_artifact, "-p", "What is it?", *flags)
    assert printed.stdout_bytes.decode() == expected.text + "\n"
    assert all(word in printed.stderr for word in ("time to first token", "prefill", "decode"))
    piped = cli("run", tiny_artifact, "--json", *flags, stdin="\ufeffWhat is it?\r\n".encode())
    assert json.loads(piped.stdout)["tokens"] == expected.tokens


def test_run_refuses_bad_numbers(refusal, tiny_artifact):
    assert "threads must be" in refusal("run", tiny_artifact, "-p", "The", "--threads", 0)
    assert "from 1 to 2048" in refusal("run", tiny_artifact, "-p", "The", "--context", 2049)
    assert "not UTF-8" in refusal("run", tiny_artifact, stdin=b"\xff\xfe")
