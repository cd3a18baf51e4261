"""Many sequences in one engine loop."""

import json
import weakref

import numpy as np
import pytest

import qcompile
from qcompile.prompt_file import read_prompts
from tiny import logits_in_chunks, random_tokens, save_llama

LONG = random_tokens(1200)
QUESTIONS = ["What is an object?", "Name a type.", "为什么"]


@pytest.mark.parametrize("threads", [1, 3, 64])
@pytest.mark.parametrize(("rows", "length"), [(1, 140), (2, 70), (7, 300), (61, 1200), (1200, 1200)])
def test_logits_are_bit_identical_whatever_the_threads_and_chunks(tiny, tiny_artifact, threads, rows, length):
    found = logits_in_chunks(qcompile.load(tiny_artifact, threads=threads), LONG[:length], rows)
    np.testing.assert_array_equal(found, tiny.logits(LONG)[:length])


@pytest.mark.exhaustive
def test_that_also_holds_at_awkward_widths_with_biases(tmp_path):
    sizes = {"vocab_size": 1001, "hidden_size": 72, "intermediate_size": 100, "head_dim": 18}
    folder = save_llama(tmp_path / "model", **sizes, attention_bias=True, mlp_bias=True, num_hidden_layers=1)
    artifact = qcompile.compile(folder, output=tmp_path / "out")
    one, many = (qcompile.load(artifact, threads=threads) for threads in (1, 64))
    np.testing.assert_array_equal(logits_in_chunks(many, LONG[:21], 2), one.logits(LONG[:21]))


@pytest.mark.parametrize("rows", [5, 256])
def test_logits_are_bit_identical_whatever_the_neighbours(tiny, tiny_artifact, rows):
    instance = qcompile.load(tiny_artifact)._instance
    instance.engine.rows_per_step = rows
    texts = [random_tokens(length, seed=length) for length in (3, 200, 1, 65, 130)]
    decoding = [instance.jobs.generation([9], {"ignore_eos": True, "max_new_tokens": 99}) for _ in range(3)]
    scored = [instance.jobs.scoring(text) for text in texts]
    list(instance.engine.finish([*decoding, *scored]))
    for text, job in zip(texts, scored, strict=True):
        np.testing.assert_array_equal(job.logits, tiny.logits(text))


def test_each_prompt_has_its_own_settings_and_its_answer_alone(tiny):
    own = [{}, {"max_new_tokens": 3}, {"temperature": 1.0, "seed": 5}, {"repetition_penalty": 2.0}]
    prompts = ["The value", [{"role": "user", "content": "Why?"}], random_tokens(300), "The value"]
    shared = {"max_new_tokens": 20, "ignore_eos": True}
    together = tiny.generate([{"prompt": each, **extra} for each, extra in zip(prompts, own, strict=True)], **shared)
    alone = [tiny.generate(each, **shared | extra) for each, extra in zip(prompts, own, strict=True)]
    assert [(each.text, each.tokens) for each in together] == [(each.text, each.tokens) for each in alone]
    assert [len(each.tokens) for each in together] == [20, 3, 20, 20]


def test_sequences_join_as_others_leave(tiny, tiny_artifact):
    model = qcompile.load(tiny_artifact, context=64, cache_tokens=128)
    engine, running = model._instance.engine, []
    pick = engine._model.pick
    engine._model.pick = lambda batch, choices: (running.append(len(batch.page_table)), pick(batch, choices))[1]
    requests = [{"prompt": random_tokens(5, count), "max_new_tokens": count} for count in (12, 3, 4, 5)]
    results = model.generate(requests, ignore_eos=True, speculate=False)
    assert running == [2] * 12  # The first shares each of its steps with one of the other three.
    assert [each.tokens for each in results] == [tiny.generate(**each, ignore_eos=True).tokens for each in requests]
    assert engine.pool.available == 2


@pytest.mark.parametrize(
    ("second", "cause"),
    [({"prompt": "a", "top_k": -1}, "top_k cannot be"), ({"text": "a"}, 'no "prompt"'), ([9] * 2048, "2048 tokens")],
)
def test_a_bad_prompt_in_a_batch_is_named(tiny, second, cause):
    with pytest.raises(qcompile.InputError, match=f"prompt 2: .*{cause}"):
        tiny.generate(["The", second])


def test_run_answers_a_file_in_order(cli, tiny, tiny_artifact, tmp_path):
    records = [{"text": text, "max_new_tokens": 30 - 12 * at, "id": at} for at, text in enumerate(QUESTIONS)]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
    printed = cli("run", tiny_artifact, "--prompts", "in.jsonl", "--temperature", 1, "--seed", 4)
    lines = [json.loads(line) for line in printed.stdout.splitlines()]
    assert [line["input"] for line in lines] == records
    alone = [tiny.generate(each["text"], each["max_new_tokens"], temperature=1, seed=4) for each in records]
    assert [line["text"] for line in lines] == [each.text for each in alone]
    assert "3/3" in printed.stderr


@pytest.mark.parametrize("name", ["in.jsonl", "IN.JSONL", "in.txt"])
@pytest.mark.parametrize("key", ["text", "Text"])
def test_jsonl_as_users_save_it(tmp_path, name, key):
    texts = [*QUESTIONS, "one\u2028line"]
    lines = [json.dumps({key: text}, ensure_ascii=False) for text in texts]
    (tmp_path / name).write_bytes(("\ufeff" + "\r\n\r\n".join(lines) + "\r\n").encode())
    assert [entry.prompt for entry in read_prompts(tmp_path / name)] == texts


def test_plain_lines_as_users_save_them(tmp_path):
    texts = [*QUESTIONS, '{"explain": "this JSON"}', "{braces"]
    (tmp_path / "in.txt").write_bytes(("\ufeff" + "\r\n \r\n".join(texts)).encode())
    assert [entry.prompt for entry in read_prompts(tmp_path / "in.txt")] == texts


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": "cut', "not valid JSON"),
        ("[" * 100_000, "nested too deeply"),
        ('{"prompt": "a"}', '"text"'),
        ('{"text": 3}', '"text" with a string'),
        ("[1]", "holds list"),
        ('{"text": "a", "top_p": 7}', "top_p cannot be 7"),
        (json.dumps({"text": "an object " * 2000}), "context of 2048"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_is_reported_with_its_number(cli, refusal, tiny, tiny_artifact, tmp_path, line, cause):
    (tmp_path / "in.jsonl").write_text(f'{{"text": "fine"}}\n\n{line}\n{{"text": "last"}}')
    printed = cli("run", tiny_artifact, "--prompts", "in.jsonl", "-n", 3, status=1)
    first, bad, last = map(json.loads, printed.stdout.splitlines())
    assert [first["tokens"], last["tokens"]] == [each.tokens for each in tiny.generate(["fine", "last"], 3)]
    summary = printed.stderr.splitlines()[-1]
    for message in (bad["error"], summary, refusal("bench", tiny_artifact, "--prompts", "in.jsonl")):
        assert "in.jsonl, line 3" in message and cause in message


def test_finished_prompts_are_let_go(tiny, monkeypatch):
    instance, alive = tiny._instance, weakref.WeakSet()
    add = instance.engine.add
    monkeypatch.setattr(instance.engine, "add", lambda job: (alive.add(job), add(job)))
    monkeypatch.setattr("qcompile.runtime.model.PROMPTS_IN_FLIGHT", 4)
    prompts = [f"Number {number}" for number in range(30)]
    counts = [len(alive) for _ in tiny.generate_iter(prompts, 2)]
    assert len(counts) == 30 and 3 <= max(counts) <= 8


TEXTS = ["Red, or green?", 'Say "no";\nor not.']


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.csv", 'id,text\n1,"Red, or green?"\n\n2,"Say ""no"";\nor not."\n,\n'),
        ("IN.CSV", '\n"Text";ID\nRed, or green?;1\n"Say ""no"";\nor not.";2'),
        ("in.tsv", 'text\nRed, or green?\n"Say ""no"";\nor not."'),
        ("in.txt", 'id, text\n1, "Red, or green?"\n2, "Say ""no"";\nor not."'),
        ("in.json", json.dumps([{"Text": text} for text in TEXTS], indent=2)),
        ("in.jsonl", json.dumps(TEXTS)),
        ("in.txt", json.dumps(TEXTS, indent=2)),
    ],
)
def test_tables_and_arrays_as_users_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(("\ufeff" + content).replace("\n", "\r\n").encode())
    assert [entry.prompt for entry in read_prompts(tmp_path / name)] == TEXTS


def test_a_tables_other_columns_are_settings(tmp_path):
    (tmp_path / "in.csv").write_text("text,temperature,raw,stop,system\n1,0.5,TRUE,2,3\nb,,,,")
    first, second = read_prompts(tmp_path / "in.csv")
    assert (first.prompt, first.settings) == ("1", {"temperature": 0.5, "raw": True, "stop": "2", "system": "3"})
    assert second.settings == {}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("in.csv", "id,question\n1,Why?", "is CSV, but .* no column `text`"),
        ("in.txt", "id,prompt\n1,Why?", "is CSV, but .* no column `text`"),
        ("in.csv", "id,text\n1,Red, or green?", "line 2: this CSV row has 3 cells"),
        ("in.csv", 'id,text\n1,"Why?\n2,How?', "not valid CSV"),
        ("in.json", '[\n"a",\n"b"\n"c"\n]', "not valid JSON .*line 4"),
        ("in.json", "[]", "0 prompts"),
        ("in.txt", '{"question": "a"}\n{"question": "b"}', 'line 1: it needs either "text"'),
    ],
)
def test_a_file_that_cannot_be_read_as_meant(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(qcompile.InputError, match=cause):
        read_prompts(tmp_path / name)


def test_a_mistyped_setting_is_pointed_out(cli, tiny_artifact, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"text": "The", "temprature": 1}')
    assert "change nothing: temprature" in cli("run", tiny_artifact, "--prompts", "in.jsonl", "-n", 1).stderr
