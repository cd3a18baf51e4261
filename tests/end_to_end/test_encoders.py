"""Embedding models and cross-encoders, against sentence-transformers, from Python, the commands and the server."""

import json
import logging

import numpy as np
import openai
import pytest
import transformers
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st
from sentence_transformers import CrossEncoder, SentenceTransformer

import qcompile
from encoders import TEXTS, save_cross_encoder, save_embedder, save_transformer
from qcompile.runtime.artifact.manifest import read_manifest
from qcompile.runtime.encoding.steps import Text, in_steps
from served import Served
from tiers import exhaustive, slow
from tiny import PROSE

ALL_POOLINGS = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
DECODER = {"num_key_value_heads": 1, "head_dim": 32}
QUERY = "What is an object?"


@pytest.fixture(scope="module")
def folder(shared_folder):
    """It has an `embedder` and a `cross` encoder, and their artifacts at fp32 in `embed` and `rerank`."""
    folder = shared_folder / "encoders"
    with FileLock(shared_folder / "encoders.lock"):
        if not folder.exists():
            save_embedder(folder / "embedder", pooling=ALL_POOLINGS, is_plain=False)
            save_cross_encoder(folder / "cross")
        qcompile.compile(folder / "embedder", "fp32", output=folder / "embed")
        qcompile.compile(folder / "cross", "fp32", output=folder / "rerank")
    return folder


@pytest.fixture(scope="module")
def embedder(folder):
    return qcompile.load(folder / "embed", kind=qcompile.Encoder)


@pytest.mark.parametrize("options", [{}, {"prompt_name": "query"}, {"prompt": ""}, {"prompt": "Find: "}], ids=str)
def test_embeddings_are_sentence_transformers(folder, embedder, options, caplog):
    expected = SentenceTransformer(str(folder / "embedder")).encode(TEXTS, **options)
    assert embedder.embed(TEXTS, **options) == pytest.approx(expected, abs=1e-4)
    assert "1 of 5 texts were cut to the 150 tokens" in caplog.text
    assert read_manifest(folder / "embed").encoder.is_packed


def test_a_vector_depends_on_no_other_text(folder, embedder):
    texts = [PROSE[start : start + 5 + start % 300] for start in range(0, 2100, 7)]
    together = embedder.embed(iter(texts))
    assert together[::40] == pytest.approx(np.stack([embedder.embed(text) for text in texts[::40]]), abs=1e-5)
    assert embedder.embed([]).shape == (0, 48)
    tokens = transformers.AutoTokenizer.from_pretrained(folder / "embedder")("why?").input_ids
    assert embedder.embed([tokens], prompt="")[0] == pytest.approx(embedder.embed("why?", prompt=""), abs=1e-6)
    first = together[0, :8]
    assert embedder.embed(texts[0], dimensions=8) == pytest.approx(first / np.linalg.norm(first), abs=1e-5)


def test_scores_are_the_cross_encoders(folder):
    expected = CrossEncoder(str(folder / "cross")).predict([(QUERY, text) for text in TEXTS])
    assert qcompile.load(folder / "rerank").rerank(QUERY, TEXTS) == pytest.approx(expected, abs=1e-4)
    assert np.ptp(expected) > 0.02 and read_manifest(folder / "rerank").encoder.is_packed


@pytest.mark.parametrize(
    ("model_type", "pooling", "settings", "is_packed"),
    [
        slow("qwen3", "lasttoken", DECODER, True, id="qwen3"),
        exhaustive("mpnet", "mean", {}, False, id="mpnet"),
        exhaustive("xlm-roberta", "cls", {}, True, id="xlm-roberta"),
        exhaustive("distilbert", "mean", {"hidden_dim": 128}, True, id="distilbert"),
        exhaustive("modernbert", "mean", {"num_hidden_layers": 2, "local_attention": 16}, True, id="modernbert"),
        exhaustive(
            "gemma3_text",
            "mean",
            DECODER | {"sliding_window": 16, "use_bidirectional_attention": True},
            True,
            id="embeddinggemma",
        ),
    ],
)
def test_other_embedders(tmp_path, caplog, model_type, pooling, settings, is_packed):
    expected = save_embedder(tmp_path / "model", model_type, pooling, **settings).encode(TEXTS)
    artifact = qcompile.compile(tmp_path / "model", "fp32", output=tmp_path / "out")
    assert qcompile.load(artifact).embed(TEXTS) == pytest.approx(expected, abs=1e-4)
    assert read_manifest(artifact).encoder.is_packed == is_packed != ("padded and not packed" in caplog.text)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("model_type", "settings"), [("xlm-roberta", {}), ("qwen3", DECODER), ("modernbert", {})])
def test_other_cross_encoders(tmp_path, model_type, settings):
    expected = save_cross_encoder(tmp_path / "model", model_type, **settings).predict([(QUERY, each) for each in TEXTS])
    artifact = qcompile.compile(tmp_path / "model", "fp32", output=tmp_path / "out")
    assert qcompile.load(artifact).rerank(QUERY, TEXTS) == pytest.approx(expected, abs=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["cuda", "vulkan"])
def test_embeddings_on_a_gpu(folder, embedder, tmp_path, gpu_of, target):
    artifact = qcompile.compile(folder / "embedder", "fp32", target, tmp_path / "out")
    found = qcompile.load(artifact, device=gpu_of(target).name).embed(TEXTS)
    assert found == pytest.approx(embedder.embed(TEXTS), abs=2e-3)


@pytest.mark.slow
def test_minilm_at_int8_has_its_own_vectors(cli, caplog):
    caplog.set_level(logging.WARNING)
    name = "sentence-transformers/all-MiniLM-L6-v2"
    artifact = cli(name).stdout.strip()
    assert artifact == "artifacts/all-MiniLM-L6-v2-int8-llvm-cpu"
    texts = [paragraph for paragraph in PROSE.split("\n\n") if paragraph.strip()][:40]
    cosines = (qcompile.load(artifact).embed(texts) * SentenceTransformer(name).encode(texts)).sum(1)
    assert cosines.min() >= 0.998


def test_the_commands(cli, folder, embedder, tmp_path):
    (tmp_path / "in.csv").write_bytes("\ufeffid,Text\r\n1,Why?\r\n\r\n2,How so?\r\n".encode())
    lines = [json.loads(line) for line in cli("embed", folder / "embed", "--texts", "in.csv").stdout.splitlines()]
    assert [line["input"]["id"] for line in lines] == ["1", "2"]
    assert [line["embedding"] for line in lines] == embedder.embed(["Why?", "How so?"]).tolist()
    piped = json.loads(cli("embed", folder / "embed", "--prompt-name", "query", stdin="Why?\n").stdout)
    assert piped["embedding"] == embedder.embed("Why?", prompt_name="query").tolist()

    ranked = [json.loads(line) for line in cli("rerank", folder / "rerank", "-q", QUERY, *TEXTS).stdout.splitlines()]
    scores = qcompile.load(folder / "rerank").rerank(QUERY, TEXTS)
    assert [(line["index"], line["score"]) for line in ranked] == sorted(enumerate(scores), key=lambda pair: -pair[1])
    assert "dispatches" in cli("inspect", folder / "embed").stdout


@pytest.mark.exhaustive
def test_embed_takes_a_model_without_modules_as_sentence_transformers_does(cli, tmp_path):
    plain = save_transformer(tmp_path / "plain", transformers.AutoModel, "bert")
    line = json.loads(cli("embed", plain, "--precision", "fp32", "Why?").stdout)
    assert line["embedding"] == pytest.approx(SentenceTransformer(plain).encode("Why?"), abs=1e-4)
    assert "plain-fp32-llvm-cpu-embed" in cli("list").stdout


def test_what_is_refused(refusal, folder, embedder, tiny_artifact, tmp_path):
    assert "generates no text" in refusal("run", folder / "embed", "-p", "Why?")
    assert "is a language model" in refusal("embed", tiny_artifact, "Why?")
    assert "is a cross-encoder" in refusal("embed", folder / "rerank", "Why?")
    assert "is no cross-encoder" in refusal("rerank", folder / "embed", "-q", "Why?", "So.")
    assert "Choose from document, query" in refusal("embed", folder / "embed", "--prompt-name", "other", "Why?")
    assert "vectors have 48" in refusal("embed", folder / "embed", "--dimensions", 49, "Why?")
    assert "--method is for generating" in refusal(folder / "embedder", "--method", "awq")
    plain = save_transformer(tmp_path / "plain", transformers.AutoModel, "bert", num_labels=1)
    assert "--task embed" in refusal(plain)
    assert "no text generator" in refusal("run", folder / "embedder", "-p", "Why?")
    assert "lacks classifier" in refusal(plain, "--task", "rerank")
    for texts, cause in [([None], "text 1: "), (["a", [400]], "text 2: token id 400"), (["\udcff"], "UTF-8")]:
        with pytest.raises(qcompile.InputError, match=cause):
            embedder.embed(texts, prompt="")


@given(st.lists(st.integers(1, 40), max_size=30), st.booleans())
def test_each_text_is_in_one_step_that_has_room_for_it(lengths, is_packed):
    steps = list(in_steps([Text([1] * length, [0] * length) for length in lengths], 32, is_packed))
    assert sorted(index for step in steps for index in step) == list(range(len(lengths)))
    for step in steps:
        own = [lengths[index] for index in step]
        assert len(step) == 1 or (sum(own) if is_packed else max(own) * len(own)) <= 32


def test_one_server_holds_several_models_within_its_memory(folder, embedder, tiny, tiny_artifact):
    """The language model takes 1.5 MB and each encoder 0.3, so only the encoders fit together."""
    with Served(
        f"chat={tiny_artifact}", folder / "embed", folder / "rerank", "--threads=1", "--memory=1.6MB"
    ) as server:
        client = server.client

        def loaded():
            return [each.id for each in client.models.list() if each.loaded]

        assert loaded() == []
        for format in ({}, {"encoding_format": "float"}):  # The client asks for base64 by itself.
            answer = client.embeddings.create(model="embed", input=TEXTS, **format)
            assert np.array_equal([each.embedding for each in answer.data], embedder.embed(TEXTS))
        assert answer.usage.prompt_tokens > 150

        body = {"model": "rerank", "query": QUERY, "documents": [*TEXTS[:4], {"text": TEXTS[4]}], "top_n": 2}
        results = client.post("/rerank", body=body, cast_to=object)["results"]
        best = CrossEncoder(str(folder / "cross")).rank(QUERY, TEXTS, top_k=2)
        assert [each["document"]["text"] for each in results] == [TEXTS[each["corpus_id"]] for each in best]
        assert loaded() == ["embed", "rerank"]

        options = {"model": "chat", "prompt": "The", "max_tokens": 1500, "extra_body": {"ignore_eos": True}}
        stream = client.completions.create(stream=True, **options)
        assert loaded() == ["chat"]
        client.embeddings.create(model="embed", input="Why?")  # It waits for the answer, and cuts none of it off.
        assert (
            "".join(each.choices[0].text for each in stream)
            == tiny.generate("The", 1500, raw=True, ignore_eos=True).text
        )
        assert loaded() == ["embed"] and server.metrics()["qcompile_kv_pages"] == 0

        with pytest.raises(openai.NotFoundError, match="Choose from chat, embed, rerank"):
            client.embeddings.create(model="any", input="Why?")
        with pytest.raises(openai.NotFoundError, match="embed cannot generate"):
            client.completions.create(model="embed", prompt="The")
    assert "Traceback" not in server.notes


def test_a_model_that_could_never_be_loaded_is_refused_at_once(refusal, folder, tiny_artifact):
    assert "--memory allows 1.0 MB" in refusal("serve", folder / "embed", tiny_artifact, "--memory=1MB", "--port=0")
    assert "same name" in refusal("serve", tiny_artifact, tiny_artifact, "--port=0")
