"""Speculative decoding and the prefix cache on a compiled model."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from scipy import special, stats

import qcompile
from qcompile.runtime.engine.step_times import RecentMedian
from tiny import edit_weights, random_tokens

REPEATING = random_tokens(12) * 6


@pytest.fixture(autouse=True)
def estimated_costs(monkeypatch):
    """Keep timing from deciding how many tokens are drafted: this draft is as slow as its target."""
    monkeypatch.setattr(RecentMedian, "value", None)


@pytest.fixture(scope="module")
def draft(tiny_model, tmp_path_factory):
    """The tiny model with noise, so that it often agrees and often does not."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("draft") / "model")
    torch.manual_seed(1)
    edit_weights(folder, lambda tensors: [each.mul_(1 + 0.15 * torch.randn_like(each)) for each in tensors.values()])
    return qcompile.compile(folder, output=folder.parent / "artifact")


@pytest.mark.parametrize("has_draft", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.2, "seed": 1},
        {"frequency_penalty": -0.2, "logprobs": 2},
        {"regex": "(the |an object ){30}x"},
    ],
)
def test_draft_tokens_change_no_answer(tiny_artifact, draft, has_draft, settings):
    settings = {"ignore_eos": True, "logit_bias": dict.fromkeys(REPEATING[:3], 4)} | settings
    plain = qcompile.load(tiny_artifact).generate(REPEATING, 200, speculate=False, **settings)
    found = qcompile.load(tiny_artifact, draft=draft if has_draft else None).generate(REPEATING, 200, **settings)
    assert (found.tokens, found.text, found.logprobs) == (plain.tokens, plain.text, plain.logprobs)
    assert plain.guessed_tokens == 0 < found.accepted_tokens < found.guessed_tokens
    if "regex" in settings:
        assert re.fullmatch(settings["regex"], found.text)


def test_sampling_keeps_the_targets_distribution(tiny, tiny_artifact, draft):
    """The second token is the first that is drafted, and the third has its logits from the draft token's row."""
    prompt, expected = random_tokens(6, 3), {(): 1.0}
    for _ in range(3):
        for start in list(expected):
            chance, logits = expected.pop(start), tiny.logits([*prompt, *start])[-1]
            best = np.argsort(-logits)[:3].tolist()
            chances = special.softmax(logits[best] / 0.7)
            expected |= {(*start, token): chance * own for token, own in zip(best, chances, strict=True)}
    model = qcompile.load(tiny_artifact, draft=draft)
    add_drafts = model._instance.engine.draft
    model._instance.engine.draft = lambda jobs, _: add_drafts(jobs, 0)  # However busy the step.
    requests = [{"prompt": prompt, "seed": seed} for seed in range(2000)]
    results = model.generate(requests, 3, temperature=0.7, top_k=3, ignore_eos=True)
    assert 200 < sum(each.accepted_tokens for each in results) < 1800
    counts = np.array([sum(each.tokens == list(tokens) for each in results) for tokens in expected])
    means = np.array(list(expected.values()), float) * len(results)
    assert counts.sum() == len(results) and stats.chisquare(counts, means, sum_check=False).pvalue > 0.001


def test_a_draft_with_another_vocabulary_is_refused(refusal, tiny_artifact, artifact_copy):
    path = artifact_copy / "tokenizer.json"
    path.write_text(path.read_text().replace('"<0x41>"', '"<0xZZ>"'))
    assert "another vocabulary" in refusal("run", tiny_artifact, "-p", "The", "--draft", artifact_copy)


def test_cached_and_preempted_sequences_answer_as_they_do_alone(tiny_artifact):
    prompts = [random_tokens(100) + random_tokens(count, count) for count in (1, 30, 40, 70)]
    settings = {"max_new_tokens": 80, "temperature": 1.0, "seed": 2, "ignore_eos": True, "logprobs": 1}
    model = qcompile.load(tiny_artifact, context=256, cache_tokens=320)
    together = model.generate(prompts * 2, **settings)
    alone = [qcompile.load(tiny_artifact, context=256).generate(prompt, **settings) for prompt in prompts]
    assert [each.logprobs for each in together] == [each.logprobs for each in alone] * 2
    assert model._instance.engine.scheduler.preemptions and together[-1].cached_tokens >= 64


def test_a_copied_page_gives_the_same_logits(tiny_artifact):
    model, start = qcompile.load(tiny_artifact), random_tokens(100)
    prompts, settings = [[*start[:40], 3], [*start[:70], 3]], {"max_new_tokens": 3, "logprobs": 1}
    model.generate(start, 1)
    results = model.generate(prompts, **settings)
    assert [each.cached_tokens for each in results] == [40, 70]
    alone = [qcompile.load(tiny_artifact).generate(prompt, **settings) for prompt in prompts]
    assert [each.logprobs for each in results] == [each.logprobs for each in alone]


def test_bench_says_whether_it_speculated(cli, tiny_artifact, draft, tmp_path):
    (tmp_path / "prompts.txt").write_text("What is an object?")
    flags = ["bench", tiny_artifact, "--runs", 1, "--new-tokens", 20, "--draft", draft]
    report = json.loads(cli(*flags, "--prompts", "prompts.txt", "--json").stdout)
    assert (report["speculation"], report["draft"]) == (True, str(draft))
    assert report["new_tokens"] == len(qcompile.load(tiny_artifact).generate("What is an object?", 20).tokens)
    assert "real prompts" in cli(*flags, status=2).stderr
