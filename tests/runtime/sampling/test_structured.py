"""Answers held to a format. The model is random, so nothing but the constraint could make them fit."""

import json
import re

import jsonschema
import numpy as np
import pytest
from scipy import special

import qcompile
from tiny import SCHEMA, random_tokens


@pytest.mark.parametrize("seed", range(6))
def test_a_schema(tiny, seed):
    result = tiny.generate("Describe it.", json_schema=SCHEMA, temperature=1.0, seed=seed)
    jsonschema.validate(json.loads(result.text), SCHEMA)
    assert result.finish_reason == "stop"


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("pattern", [r"[0-9]{3}-[a-f]{2}", r" the (type|value)", r"[é为🙂]{4}/\"", r"(ab){1,9}"])
def test_a_regex(tiny, pattern, raw):
    results = tiny.generate(
        [{"prompt": "The", "seed": seed} for seed in range(4)], regex=pattern, temperature=1, raw=raw
    )
    assert all(re.fullmatch(pattern, each.text) for each in results), [each.text for each in results]


def test_a_cut_answer_says_so(tiny):
    assert tiny.generate("The", 3, json_schema=SCHEMA).finish_reason == "length"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"regex": "(a"}, "regex cannot be enforced"),
        ({"json_schema": {"type": "thing"}}, "json_schema cannot be enforced.*thing"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"const": {1}}}, "not JSON"),
        ({"json_schema": {}, "regex": "a"}, "Drop one"),
        ({"logit_bias": {512: 1}}, "logit_bias: token id 512"),
    ],
)
def test_bad_formats(tiny, settings, cause):
    with pytest.raises(qcompile.InputError, match=cause):
        tiny.generate("The", **settings)


def test_run_takes_a_file_the_json_itself_or_a_regex(cli, refusal, tiny, tiny_artifact, tmp_path):
    (tmp_path / "schema.json").write_bytes(("\ufeff" + json.dumps(SCHEMA, indent=1)).replace("\n", "\r\n").encode())
    for given in ("schema.json", json.dumps(SCHEMA)):
        printed = cli("run", tiny_artifact, "-p", "The", "--json-schema", given).stdout
        assert printed == tiny.generate("The", json_schema=SCHEMA).text + "\n"
    assert cli("run", tiny_artifact, "-p", "The", "--regex", "yes|no").stdout in ("yes\n", "no\n")
    assert "regex cannot be enforced" in refusal("run", "no-such-model", "-p", "The", "--regex", "(")


def test_logprobs_are_the_models_own(tiny):
    prompt = random_tokens(9)
    result = tiny.generate(prompt, 12, temperature=2.0, repetition_penalty=2.0, seed=0, logprobs=3, ignore_eos=True)
    expected = special.log_softmax(tiny.logits(prompt + result.tokens)[8:-1], axis=1)
    for row, token, found in zip(expected, result.tokens, result.logprobs, strict=True):
        assert (found.token, found.logprob) == (token, pytest.approx(row[token], abs=1e-4))
        assert found.top == [(each, pytest.approx(row[each], abs=1e-4)) for each in np.argsort(-row)[:3]]
