"""Prompts in, and streamed text out, against transformers' tokenizers."""

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import ByteLevelBPETokenizer, Tokenizer

from qcompile import InputError
from qcompile.runtime.engine.jobs import Generation
from qcompile.runtime.sampling.settings import Settings
from qcompile.runtime.text.chat_template import ChatTemplate
from qcompile.runtime.text.detokenizer import Detokenizer, StopFilter
from qcompile.runtime.text.prompts import EncodedPrompt
from tiny import PROSE

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is an object?"}]


@pytest.fixture(scope="module")
def sentencepiece(tiny_artifact):
    return Tokenizer.from_file(str(tiny_artifact / "tokenizer.json"))


@pytest.fixture(scope="module", params=["sentencepiece", "byte-level"])
def tokenizer(request, sentencepiece):
    if request.param == "sentencepiece":
        return sentencepiece
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([PROSE], vocab_size=512, special_tokens=["<end>"], show_progress=False)
    return trained


def streamed(tokenizer, tokens, eos_ids=(), **settings):
    """What a generation gives if the model picks exactly these tokens."""
    settings = Settings(max_new_tokens=len(tokens), **settings)
    job = Generation(EncodedPrompt([1], is_chat=True), settings, 4096, eos_ids, tokenizer)
    for token in tokens:
        if not job.done:
            job.receive(np.eye(1, 512, token, np.float32))
    pieces = [piece.text for piece in job.unread]
    assert "".join(pieces) == job.result().text
    return pieces, job.result()


@pytest.mark.parametrize("text", ["I 👩‍👩‍👧 you 🎉!", "天空为什么是蓝色的", "an  object   is\n  a value "])
def test_pieces_join_to_the_text_and_hold_no_half_character(tokenizer, text):
    pieces, _ = streamed(tokenizer, tokenizer.encode(text, add_special_tokens=False).ids)
    assert "".join(pieces) == text


@given(tokens=st.lists(st.integers(0, 511), min_size=1, max_size=30))
def test_pieces_of_any_tokens_join_to_their_full_decode(tokenizer, tokens):
    assert streamed(tokenizer, tokens)[1].text == tokenizer.decode(tokens)


def test_a_continuation_keeps_its_leading_space(sentencepiece):
    prompt, whole = (sentencepiece.encode(text).ids for text in ("the", "the object"))
    detokenizer = Detokenizer(sentencepiece, prompt)
    assert "".join(map(detokenizer.add, whole[len(prompt) :])) == " object"


def test_a_stop_string_split_over_tokens(tokenizer):
    tokens = tokenizer.encode("the value of an exception is", add_special_tokens=False).ids
    _, result = streamed(tokenizer, tokens, stop=("of an ex", "never"))
    assert (result.text, result.finish_reason) == ("the value ", "stop")
    assert len(result.tokens) < len(tokens)


@given(st.lists(st.text("ab", max_size=3)), st.text("ab", min_size=1, max_size=4))
def test_stopping_does_not_depend_on_where_pieces_end(pieces, stop):
    stops, passed = StopFilter([stop]), ""
    for at, piece in enumerate(pieces, 1):
        passed += "" if stops.stopped else stops.add(piece, is_last=at == len(pieces))
    assert passed == "".join(pieces).partition(stop)[0]


@given(st.text("abc", max_size=8), st.lists(st.text("abc", min_size=3, max_size=6), max_size=6))
def test_only_the_start_of_a_stop_string_is_held_back(text, stops):
    if not any(stop in text for stop in stops):
        starts = [at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in stops)]
        assert StopFilter(stops).add(text) == text[: min(starts, default=None)]


@pytest.mark.parametrize("eos", [2, 7])
def test_any_eos_stops_the_text(tiny, sentencepiece, eos):
    words = sentencepiece.encode("the object", add_special_tokens=False).ids
    _, result = streamed(sentencepiece, [*words, eos, *words], tiny._instance.manifest.text.eos_ids)
    assert (result.text, result.tokens, result.finish_reason) == ("the object", [*words, eos], "stop")


def test_prompts_are_transformers_and_have_exactly_one_bos(tiny, tiny_model):
    theirs = transformers.AutoTokenizer.from_pretrained(tiny_model)
    chat = theirs.apply_chat_template(MESSAGES, add_generation_prompt=True).input_ids
    assert chat.count(theirs.bos_token_id) == 1
    assert tiny._instance.jobs.encoder.encode(MESSAGES, False, None).tokens == chat
    assert tiny._instance.jobs.encoder.encode("What is an object?", False, "Be brief.").tokens == chat
    raw = tiny._instance.jobs.encoder.encode("An object", True, None).tokens
    assert raw == theirs("An object").input_ids and raw.count(theirs.bos_token_id) == 1


def test_a_template_cannot_reach_into_python():
    with pytest.raises(InputError, match="unsafe"):
        ChatTemplate("{{ messages.__class__.__mro__ }}", {}).render(MESSAGES)


def test_a_template_file_as_windows_saves_it(cli, tiny_model, tmp_path):
    (tmp_path / "own.jinja").write_bytes("\ufeff{{ bos_token }}Q: {{ messages[0].content }}\r\nA:".encode())
    cli(tiny_model, "--chat-template", "own.jinja", "-o", "out")
    answers = (cli("run", "out", "-n", 8, *flags).stdout for flags in (["-p", "the"], ["--raw", "-p", "<s>Q: the\nA:"]))
    assert len({answer.strip() for answer in answers}) == 1
