"""Batch jobs that stream their input, and go on after a kill."""

import datetime
import json
import signal
import subprocess
import sys
import time

import pyarrow.parquet
import pytest

from qcompile import records
from qcompile.prompt_file import PromptLines

OPTIONS = ["--prompts", "in.jsonl", "-o", "out.jsonl", "-n", 8]


def write_prompts(path, count, **settings):
    prompts = [{"id": number, "text": f"Number {number}", "seed": number, **settings} for number in range(count)]
    path.write_text("".join(json.dumps(each) + "\n" for each in prompts))
    return prompts


def answers_in(path):
    return [(line["input"], line.get("tokens")) for line in map(json.loads, path.read_text().splitlines())]


def test_a_killed_job_goes_on_with_no_answer_lost_or_doubled(cli, refusal, tiny, tiny_artifact, tmp_path):
    prompts = write_prompts(tmp_path / "in.jsonl", 2000, temperature=1)
    output = tmp_path / "out.jsonl"
    command = [sys.executable, "-m", "qcompile", "run", tiny_artifact, *map(str, OPTIONS), "--threads=1"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as job:
        while job.poll() is None and not (output.exists() and output.stat().st_size):
            time.sleep(0.002)
        job.send_signal(signal.SIGSTOP)
        try:
            assert "another job is writing" in refusal("run", tiny_artifact, *OPTIONS, "--resume")
        finally:
            job.kill()
    before = output.read_bytes()
    assert 0 < before.count(b"\n") < 2000
    assert "Add --resume" in refusal("run", tiny_artifact, *OPTIONS)
    cli("run", tiny_artifact, *OPTIONS, "--resume")
    expected = tiny.generate([{"prompt": each["text"], "seed": each["seed"]} for each in prompts], 8, temperature=1)
    assert answers_in(output) == [(prompt, result.tokens) for prompt, result in zip(prompts, expected, strict=True)]
    assert output.read_bytes().startswith(before[: before.rindex(b"\n")])


@pytest.mark.parametrize("kept", [0, 4, -60, -1, None])
def test_a_job_goes_on_from_any_byte(cli, tiny_artifact, tmp_path, kept):
    write_prompts(tmp_path / "in.jsonl", 3)
    output = tmp_path / "out.jsonl"
    cli("run", tiny_artifact, *OPTIONS, "--resume")
    expected = answers_in(output)
    output.write_bytes(output.read_bytes()[:kept])
    cli("run", tiny_artifact, *OPTIONS, "--resume")
    assert answers_in(output) == expected and len(expected) == 3


@pytest.mark.parametrize("content", ['{"input": {"text": "Another"}, "text": ""}\n', "My notes", '{"text": "A"}\n'])
def test_another_file_is_not_resumed(refusal, tiny_artifact, tmp_path, content):
    write_prompts(tmp_path / "in.jsonl", 2)
    (tmp_path / "out.jsonl").write_text(content)
    assert "is not the answer to prompt 1" in refusal("run", tiny_artifact, *OPTIONS, "--resume")
    assert (tmp_path / "out.jsonl").read_text() == content


def test_an_error_before_the_kill_still_counts(refusal, tiny_artifact, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"text": 1}\n{"text": "Why?"}\n')
    for _ in range(2):
        assert "1 of 2 prompts got no answer" in refusal("run", tiny_artifact, *OPTIONS, "--resume")


@pytest.mark.parametrize(
    ("name", "header", "line"),
    [("in.jsonl", "", '{{"text": "{}"}}'), ("in.csv", "text\r\n", "{}"), ("in.txt", "", "{}")],
)
def test_only_the_start_of_a_file_is_read_ahead(tmp_path, monkeypatch, name, header, line):
    monkeypatch.setattr(records, "_HEAD", 100)
    texts = [f"Number {number}" for number in range(20_000)]
    content = "\ufeff" + header + "".join(line.format(text) + "\r\n" for text in texts)
    (tmp_path / name).write_bytes(content.encode())
    lines = PromptLines(tmp_path / name)
    (tmp_path / name).write_bytes(content.replace("19999", "final").encode())
    assert [each.prompt for each in lines] == [*texts[:-1], "Number final"]


def test_parquet(cli, refusal, tiny, tiny_artifact, tmp_path):
    chat = [{"role": "user", "content": "Why?"}]
    columns = {"text": ["The", None], "messages": [None, chat], "id": [datetime.date(2020, 1, 2)] * 2}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "in.parquet")
    cli("run", tiny_artifact, "--prompts", "in.parquet", "-o", "out.jsonl", "-n", 4)
    assert answers_in(tmp_path / "out.jsonl") == [
        ({"text": "The", "id": "2020-01-02"}, tiny.generate("The", 4).tokens),
        ({"messages": chat, "id": "2020-01-02"}, tiny.generate(chat, 4).tokens),
    ]
    (tmp_path / "in.parquet").write_text("The")
    assert "as Parquet" in refusal("run", tiny_artifact, "--prompts", "in.parquet")
