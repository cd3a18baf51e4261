"""SmolLM2-135M-Instruct from the hub, against transformers."""

import json
import os
import subprocess
import sys

import pytest
import transformers

import qcompile
from tiny import PROSE, expected_logits, load_transformers, logits_in_chunks, worst_error

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]


@pytest.fixture(scope="module")
def source():
    return load_transformers(MODEL)


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="module")
def text(source, tokenizer):
    """Tokens of real text, and transformers' logits for them."""
    tokens = tokenizer(" ".join(PROSE.split())[:4000]).input_ids[:512]
    return tokens, expected_logits(source, tokens)


@pytest.mark.slow
def test_fp32_gives_transformers_logits_and_text(tmp_path, source, tokenizer, text):
    tokens, expected = text
    model = qcompile.load(qcompile.compile(MODEL, "fp32", output=tmp_path / "out"))
    assert worst_error(model.logits(tokens), expected) < 0.005
    assert worst_error(logits_in_chunks(model, tokens[:130], 1), expected[:130]) < 0.005

    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    answer = source.generate(**prompt, max_new_tokens=24, do_sample=False)[0, prompt.input_ids.shape[1] :]
    result = model.generate(QUESTION, max_new_tokens=24)
    assert (result.tokens, result.text) == (answer.tolist(), tokenizer.decode(answer))


@pytest.mark.exhaustive
def test_int8_gives_the_same_top_token(tmp_path, text):
    tokens, expected = text
    logits = qcompile.load(qcompile.compile(MODEL, "int8", output=tmp_path / "out")).logits(tokens)
    assert (logits.argmax(-1) == expected.argmax(-1)).mean() >= 0.95


@pytest.mark.slow
@pytest.mark.usefixtures("source", "tokenizer")  # They fetch the files by name, which works where a mirror lists none.
def test_the_main_job(cli):
    compiled = cli(MODEL, "--precision", "int4", "--target", "llvm-cpu")
    artifact = "artifacts/SmolLM2-135M-Instruct-int4-llvm-cpu"
    assert compiled.stdout == artifact + "\n"
    assert "211 of 211 matmuls" in compiled.stderr

    answer = cli("run", artifact, "-p", "Why is the sky blue?", "-n", 60)
    assert "light" in answer.stdout and "tokens/s" in answer.stderr
    assert "linalg.generic" in cli("inspect", artifact, "--ir", "linalg").stdout
    layers = json.loads(cli("inspect", artifact, "--json").stdout)["layers"]
    assert [layer["name"] for layer in layers if layer["precision"] != "int4"] == [
        "model.embed_tokens.weight",
        *(f"model.layers.{block}.self_attn.v_proj.weight" for block in range(30)),
        *(f"model.layers.29.mlp.{name}_proj.weight" for name in ("up", "down")),
    ]

    command = [sys.executable, "-X", "importtime", "-m", "qcompile", "smollm2-135m"]
    again = subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
    assert again.stdout == compiled.stdout
    assert "up to date" in again.stderr and " torch\n" not in again.stderr
