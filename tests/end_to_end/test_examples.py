"""Each script in examples/, with what it prints held against transformers or PEFT."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

from tiers import exhaustive

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def values(printed):
    return re.findall(r": +(.*)", printed)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", exhaustive("openai-community/gpt2")])
def test_generate_gives_transformers_greedy_text(example, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer("The history of the bicycle", return_tensors="pt")
    tokens = transformers.AutoModelForCausalLM.from_pretrained(name).generate(**prompt, max_new_tokens=30)
    assert example("generate.py", name) == tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :]) + "\n"


@pytest.mark.slow
def test_lora(example):
    from_base, from_merged = map(float, values(example("lora.py")))
    assert from_base > 0.1 and from_merged < 1e-4


def test_mlp(example):
    assert 0 < float(*values(example("mlp.py"))) < 0.02


@pytest.mark.slow
def test_sentence_embeddings(example):
    short, long = map(float, values(example("sentence_embeddings.py")))
    assert min(short, long) >= 0.995


@pytest.mark.exhaustive
def test_image_classes(example):
    assert values(example("image_classes.py")) == ["military uniform"] * 2


@pytest.mark.exhaustive
def test_torch_compile(example, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    eager, compiled = values(example("torch_compile.py"))
    assert eager == compiled and 2 <= len(list(tmp_path.glob("qcompile/graphs/*/model.vmfb"))) <= 3


@pytest.mark.slow
def test_edit_ir(tiny_model, tmp_path):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    printed = subprocess.check_output([EXAMPLES / "edit_ir.sh", tiny_model], cwd=tmp_path, env=environment, text=True)
    before, after = re.findall(r'"tokens": (\[.*?\])', printed)
    assert before != after and "model.layers.0.mlp" in (tmp_path / "block.mlir").read_text()
    names = [path.name.partition("-")[2] for path in sorted((tmp_path / "passes").iterdir())]
    assert (names[0], *names[-4:]) == ("export.txt", "torch.mlir", "linalg.mlir", "compiled.mlir", "iree")
    assert any((tmp_path / "passes").glob("*-iree/*.flow.mlir"))
