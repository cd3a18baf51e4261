"""Batch jobs and the server on a real Ray cluster: a head and two workers, all on this machine."""

import json
import subprocess
import sys
import time

import openai
import psutil
import pytest

from qcompile.cluster.affinity import conversation_key
from ray_cluster import local_cluster
from served import Served
from tiny import PROSE


def processes_of(cluster, title):
    """Return the actors on the cluster's workers whose process has this in its title."""
    found = []
    for node in cluster.worker_nodes:
        for process in psutil.Process(node.all_processes["raylet"][0].process.pid).children(recursive=True):
            try:
                if title in " ".join(process.cmdline()):
                    found.append((node, process))
            except psutil.Error:
                continue
    return found


def run(*arguments):
    return subprocess.Popen([sys.executable, "-m", "qcompile", "run", *map(str, arguments)], stderr=subprocess.PIPE)


def write_prompts(path, count):
    prompts = [{"id": number, "text": f"Number {number}", "seed": number} for number in range(count)]
    path.write_text("".join(json.dumps(each) + "\n" for each in prompts))
    return [{"prompt": each["text"], "seed": each["seed"]} for each in prompts]


def answers_in(path):
    return [(line["input"]["id"], line["tokens"]) for line in map(json.loads, path.read_text().splitlines())]


@pytest.mark.slow
def test_a_batch_job_loses_nothing_when_a_worker_is_killed(tiny, tiny_artifact, tmp_path):
    requests = write_prompts(tmp_path / "in.jsonl", 1500)
    output = tmp_path / "out.jsonl"
    options = ["--prompts", tmp_path / "in.jsonl", "-o", output, "-n", 40, "--temperature", 1]
    with local_cluster(workers=2) as cluster, run(tiny_artifact, *options, "--ray", cluster.address) as job:
        try:
            while job.poll() is None and not (output.exists() and output.stat().st_size):
                time.sleep(0.01)
            assert job.poll() is None, job.stderr.read()
            (node, worker), _ = processes_of(cluster, "MapWorker")
            worker.kill()
            assert output.read_text().count("\n") < 1000
            cluster.remove_node(node, allow_graceful=False)
            _, notes = job.communicate(timeout=300)
            assert job.returncode == 0, notes
        finally:
            job.kill()
    assert answers_in(output) == list(enumerate(each.tokens for each in tiny.generate(requests, 40, temperature=1)))


@pytest.mark.slow
def test_a_conversation_keeps_its_replica_and_outlives_it(tiny, tiny_artifact):
    with local_cluster(workers=2) as cluster, Served(tiny_artifact, "--ray", cluster.address, "--replicas=2") as server:
        chat = server.client.chat.completions.create
        conversations = [[{"role": "user", "content": PROSE[start : start + 300]}] for start in range(0, 3000, 300)]
        for messages in conversations:
            first = chat(model="any", messages=messages, max_tokens=4)
            assert first.choices[0].message.content == tiny.generate(messages, 4).text
            later = [*messages, first.choices[0].message, {"role": "user", "content": "Why?"}]
            cached = chat(model="any", messages=later, max_tokens=1).usage.prompt_tokens_details.cached_tokens
            assert cached >= first.usage.prompt_tokens - 8
        counts = {server.metrics().get("qcompile_requests_total 200", 0) for _ in range(30)}
        assert max(counts) < 20, "one replica got every request"
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="wrong").models.list()

        (_, replica), _ = processes_of(cluster, "qcompile:Replica")
        replica.kill()
        for messages in conversations:
            stream = chat(model="any", messages=messages, max_tokens=4, stream=True)
            assert "".join(each.choices[0].delta.content or "" for each in stream) == tiny.generate(messages, 4).text
    assert server.process.returncode == 0 and "Traceback" not in server.notes


@pytest.mark.exhaustive
def test_local_starts_ray_here(tiny, tiny_artifact, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    requests = write_prompts(tmp_path / "in.jsonl", 5)
    options = [tiny_artifact, "--prompts", tmp_path / "in.jsonl", "-o", tmp_path / "out", "-n", 4, "--ray", "local"]
    assert b"and not for 999" in run(*options, "--replicas", 999).communicate()[1].splitlines()[-1]
    run(*options).communicate()
    assert answers_in(tmp_path / "out") == list(enumerate(each.tokens for each in tiny.generate(requests, 4)))


def test_a_conversations_key_stays_from_turn_to_turn():
    def key(**fields):
        return conversation_key(json.dumps(fields).encode())

    opening = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    later = [*opening, {"role": "assistant", "content": "So."}, {"role": "user", "content": "How?"}]
    assert key(messages=opening) == key(messages=later, seed=1) != key(messages=[opening[0], later[-1]])
    assert key(input="Why?") == key(input=later[1:]) and key(prompt=PROSE[:300]) == key(prompt=PROSE[:900])
    assert [conversation_key(body) for body in (b"", b"[]", b"\xff", b'{"messages": 3}')] == [None] * 4
