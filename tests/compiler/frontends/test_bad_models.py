"""A model or option that cannot be compiled gives one clear line, and leaves nothing behind."""

import http.server
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from tiny import edit_json, edit_weights


@pytest.fixture(autouse=True)
def no_artifact_appears(tmp_path):
    yield
    assert not [path for path in tmp_path.glob("artifacts/*") if path.is_dir()]


@pytest.mark.slow
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj.weight", "model.norm.weight"])
def test_a_non_finite_weight_is_named(refusal, model_copy, name, value):
    edit_weights(model_copy, lambda tensors: tensors[name].view(-1)[77].fill_(value))
    assert f"{name} contains NaN or infinity" in refusal(model_copy)


def test_a_weight_too_large_for_fp16(refusal, model_copy):
    edit_weights(model_copy, lambda tensors: tensors["lm_head.weight"].view(-1)[5].fill_(1e6))
    assert "lm_head.weight has values too large for fp16" in refusal(model_copy, "--precision", "fp16")


def test_an_untied_model_needs_its_head(refusal, model_copy):
    edit_weights(model_copy, lambda tensors: tensors.pop("lm_head.weight"))
    assert "no tensor lm_head.weight" in refusal(model_copy)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "quantized (gptq), but it has no such tensors"),
        ({"model_type": "unheard-of"}, "has no model type 'unheard-of'"),
        ({"model_type": "vit"}, "Use qcompile.compile_module"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "its own code"),
        ({"intermediate_size": 256}, "config.json implies [256, 128]"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"num_key_value_heads": 3}, "no multiple"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, "spiral"),
    ],
)
def test_a_config_that_cannot_work(refusal, model_copy, settings, cause):
    edit_json(model_copy / "config.json", lambda config: config.update(settings))
    assert cause in refusal(model_copy)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.model"])
def test_a_truncated_file(refusal, model_copy, name):
    content = (model_copy / name).read_bytes()
    (model_copy / name).write_bytes(content[: len(content) // 2])
    assert name in refusal(model_copy)


class TouchesAFile:
    def __reduce__(self):
        return Path.touch, (Path("executed").resolve(),)


def test_no_pickle_is_executed(refusal, model_copy):
    (model_copy / "model.safetensors").unlink()
    torch.save({"weight": TouchesAFile()}, model_copy / "pytorch_model.bin")
    assert "pickled objects" in refusal(model_copy)
    assert not Path("executed").exists()


@pytest.mark.parametrize(("word", "hint"), [("pull", "The commands are"), ("SERVE", "`serve`"), ("caht", "`chat`")])
def test_a_mistyped_command_is_no_hub_id(cli, refusal, tmp_path, word, hint):
    message = cli(word, status=2).stderr
    assert "no command" in message and hint in message
    (tmp_path / word).mkdir()
    assert "has no config.json" in refusal(word)


@pytest.mark.parametrize("model", ["gpt2", "ctrl", "tinyllama", "owner/name"])
def test_the_short_form_takes_hub_ids_and_aliases(cli, monkeypatch, model):
    monkeypatch.setattr("qcompile.compile", lambda given, **_: f"compiled {given}")
    assert cli(model).stdout == f"compiled {model}\n"


def test_paths_that_are_no_model(refusal, tiny_model, tiny_artifact, tmp_path):
    assert "there is no folder" in refusal("./no/such/folder")
    assert "has no config.json" in refusal(tmp_path)
    assert "is a file" in refusal(tiny_model / "config.json")
    assert "already an artifact" in refusal(tiny_artifact)
    assert "no such folder" in refusal("run", "artifacts/mistyped", "-p", "The")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--group-size", 0], "multiple of 8"),
        (["--precision", "fp16", "--group-size", 32], "does not apply to fp16"),
        (["--symmetric", "--zero-point", "float"], "no zero point"),
        (["--precision", "fp8", "--symmetric"], "do not apply to fp8"),
        (["--precision", "fp16", "--method", "gptq"], "--method gptq does not apply to fp16"),
        (["--activations", "fp8"], "Add --precision fp8"),
        (["--layer", "down_proj"], "takes PATTERN=PRECISION"),
        (["--layer", "down_proj=int7"], "Choose from int2"),
        (["--layer", "proj=int8"], "--layer proj matches no layer"),
        (["--bits-per-weight", 2.5], "needs at least 2.54"),
        (["--bits-per-weight", "nan"], "from 2.5 to 32"),
        (["--size", "20kB"], "--size is too small: this recipe needs at least 0.1"),
        *((["--size", size], "such as 900MB") for size in ("900", "big", "-1GB", "1,5GB", "1GB 500MB", "9e99GB", "")),
        (["--size", "1GB", "--bits-per-weight", 5], "both set the size"),
        (["--size", "1GB", "--precision", "int3"], "does not apply to int3"),
        (["--precision", "int3", "--group-size", 16], "int3 needs a --group-size that is a multiple of 32"),
        (["--layer", "mlp=int6", "--group-size", 40], "int6 needs a --group-size that is a multiple of 32"),
        (["--bits-per-weight", 9, "--precision", "int8"], "does not apply to int8"),
        (["--calibration", __file__], "nothing here would use --calibration"),
        (["--method", "awq", "--calibration", "missing.txt"], "cannot read missing.txt"),
        (["--target", "tpu"], "Choose from llvm-cpu"),
        (["--target-cpu", "pentium9"], "unknown --target-cpu"),
        (["--revision", "main"], "is a local folder"),
        (["--chat-template", "missing.jinja"], "cannot read missing.jinja"),
    ],
)
def test_options_that_cannot_work(refusal, tiny_model, flags, cause):
    assert cause in refusal(tiny_model, *flags)


@pytest.mark.parametrize(
    ("status", "code", "cause"),
    [(404, "RepoNotFound", "not a folder, an alias or a model on the hub"), (403, "GatedRepo", "is gated")],
)
def test_the_hubs_refusals(tmp_path, status, code, cause):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever).start()
        environment = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "hub")}
        command = [sys.executable, "-m", "qcompile", "someone/model"]
        done = subprocess.run(command, env=os.environ | environment, cwd=tmp_path, capture_output=True, text=True)
        hub.shutdown()
    assert done.returncode == 1
    assert cause in done.stderr.splitlines()[-1] and "Traceback" not in done.stderr
