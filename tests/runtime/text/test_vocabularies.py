"""Constraints and stop strings on tokenizers of every kind. Random logits stand in for a model."""

import json
import re

import jsonschema
import numpy as np
import pytest
from tokenizers import normalizers

from qcompile import InputError
from qcompile.runtime.engine.jobs import Generation
from qcompile.runtime.sampling.constraints import Constraint, grammar_of
from qcompile.runtime.sampling.settings import Settings
from qcompile.runtime.text.prompts import EncodedPrompt
from qcompile.runtime.text.vocabulary import token_table
from vocabularies import byte_level, sentencepiece

STRINGS = [
    *("</s>", "a<|pause|>b", "<think>", "[TOOL]", "café", "cafe\u0301", "UPPER", " two  spaces ", "a , b .", "\u2581"),
    *("Ġ", "<0x41>", "<[3]>", '"\\/', "\0\n\x7f", "\ufffd", "为🙂", "// %json {", ""),
]


TOKENIZERS = {
    "byte-level": byte_level(),
    "normalizing": byte_level(normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])),
    "prefix space": byte_level(add_prefix_space=True),
    "sentencepiece": sentencepiece(),
}


def answer(tokenizer, eos=("</s>",), size=None, seed=0, **format):
    size = size or tokenizer.get_vocab_size() + 5
    eos_ids = [tokenizer.token_to_id(piece) for piece in eos]
    settings = Settings(**format)
    constraint = Constraint(token_table(tokenizer, size, eos_ids), grammar_of(settings))
    prompt = EncodedPrompt([tokenizer.token_to_id("</s>") % size], is_chat=True)
    job = Generation(prompt, settings, 512, eos_ids, tokenizer, constraint)
    random = np.random.default_rng(seed)
    while not job.done:
        job.receive(random.normal(size=(1, size)).astype(np.float32))
    assert job.result().finish_reason == "stop"
    return job.result().text


@pytest.mark.parametrize("name", TOKENIZERS)
def test_any_string_of_a_schema_comes_out_as_it_is(name):
    for text in STRINGS:
        schema = {"properties": {text: {"const": text}}, "required": [text], "additionalProperties": False}
        assert json.loads(answer(TOKENIZERS[name], json_schema=schema | {"type": "object"})) == {text: text}


@pytest.mark.parametrize("name", TOKENIZERS)
def test_free_strings_have_their_length_and_a_regex_its_first_space(name):
    schema = {"type": "string", "minLength": 6, "maxLength": 6}
    for seed in range(8):
        jsonschema.validate(json.loads(answer(TOKENIZERS[name], seed=seed, json_schema=schema)), schema)
    assert answer(TOKENIZERS[name], regex=" a</s>") == " a</s>"


def test_an_eos_that_is_an_ordinary_token_does_not_cut_the_answer():
    for seed in range(8):
        assert re.fullmatch("[ab]{9}", answer(byte_level(), eos=["a"], seed=seed, regex="[ab]{9}"))


def test_without_an_eos_no_other_token_passes_for_one():
    for seed in range(8):
        assert answer(byte_level(), eos=[], seed=seed, regex="1{1,4}") == "1111"


def test_tokens_that_the_model_lacks_are_spelled_out():
    assert answer(byte_level(), size=257, regex="<think>") == "<think>"


def test_a_vocabulary_without_bytes_writes_what_it_can_and_refuses_the_rest():
    tokenizer = sentencepiece(has_bytes=False)
    assert json.loads(answer(tokenizer, json_schema={"const": {"a b": "</s>"}})) == {"a b": "</s>"}
    for format in ({"json_schema": {"const": "a为b"}}, {"regex": "a为"}, {"regex": "a[为天]"}):
        with pytest.raises(InputError, match="cannot be enforced"):
            answer(tokenizer, **format)


COLOUR = {"enum": ["red"]}


@pytest.mark.parametrize(
    "wrapped",
    [
        {"name": "colour", "strict": True, "schema": COLOUR},
        {"type": "json_schema", "json_schema": {"name": "colour", "schema": COLOUR}},
        {"response_format": {"type": "json_schema", "name": "colour", "schema": COLOUR}},
        {"type": "function", "function": {"name": "paint", "description": "Paints.", "parameters": COLOUR}},
        COLOUR | {"schema": {"enum": ["an unknown key of a real schema"]}},
    ],
)
def test_a_schema_in_a_wrapper(wrapped):
    assert answer(byte_level(), json_schema=wrapped) == '"red"'


def test_an_integer_is_exact_or_refused():
    assert answer(byte_level(), json_schema={"const": 2**53 - 1}) == str(2**53 - 1)
    with pytest.raises(InputError, match="beyond 2"):
        grammar_of(Settings(json_schema={"items": {"enum": [1, 2**53 + 1]}}))


def test_an_example_is_no_schema():
    with pytest.raises(InputError, match="'city' but no keyword"):
        grammar_of(Settings(json_schema={"city": "Oslo"}))


@pytest.mark.parametrize("name", ["byte-level", "sentencepiece"])
@pytest.mark.parametrize(
    ("stop", "text", "unread"),
    [
        ("<|pause|>", "a\n", 5),
        ("\n<|pause|>b", "a", 4),
        ("<|pause|>c", "a\nb", 1),
        ("<|pause|>e", "a\nbcd", 0),
    ],
)
def test_a_stop_string_with_a_special_token(name, stop, text, unread):
    tokenizer = TOKENIZERS[name]
    newline = "Ċ" if name == "byte-level" else "<0x0A>"
    pieces = ["a", newline, "<|pause|>", "b", "[TOOL]", "<|pause|>", "c", "d"]
    job = Generation(EncodedPrompt([1], is_chat=True), Settings(len(pieces), stop=(stop,)), 512, [], tokenizer)
    while not job.done:
        job.receive_token(tokenizer.token_to_id(pieces.pop(0)))
    assert (job.result().text, len(pieces)) == (text, unread)
    assert job.result().finish_reason == ("stop" if unread else "length")
