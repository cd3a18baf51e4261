"""Calibrated methods and mixed precisions, on a random Llama with outlying channels as real ones have."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers

import qcompile
from families import random_model, tiny_config
from qcompile.compiler.pipelines import language_model
from qcompile.compiler.quantization import calibration, gptq
from qcompile.compiler.quantization.saved_work import SavedWork
from qcompile.compiler.weights.rounding import dequantize, fit_grid, in_groups
from qcompile.runtime.artifact.formats import WeightFormat
from qcompile.runtime.artifact.manifest import read_manifest
from tiers import exhaustive
from tiny import (
    PROSE,
    expected_logits,
    load_transformers,
    random_llama,
    save_sentencepiece,
    with_stored_weights,
    worst_error,
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "outliers"
    llama = random_llama(max_position_embeddings=128, attention_bias=True, mlp_bias=True)
    for block in llama.model.layers:
        for norm in (block.input_layernorm, block.post_attention_layernorm):
            norm.weight.data *= torch.where(torch.arange(128) % 32 == 5, 4, 0.25)
    llama.save_pretrained(folder)
    save_sentencepiece(folder)
    return folder


@pytest.fixture(scope="module")
def tokens(model):
    """Text that no calibration sees."""
    return transformers.AutoTokenizer.from_pretrained(model)(Path(__file__).read_text()).input_ids[:128]


@pytest.fixture
def error_of(model, tokens, tmp_path):
    """Compiles, and gives the logits' relative error."""

    def measure(**options):
        artifact = qcompile.compile(model, output=tmp_path / "out", lm_head="fp16", **options)
        found, expected = qcompile.load(artifact).logits(tokens), expected_logits(model, tokens)
        return np.linalg.norm(found - expected) / np.linalg.norm(expected)

    return measure


def precisions(artifact):
    return {
        layer.name.removesuffix(".weight"): layer.format.precision for layer in read_manifest(artifact).model.layers
    }


def test_gptq_is_the_papers_recurrence():
    """Frantar et al., 2023, equation 2, in NumPy and with the inverse kept whole."""
    random, format = np.random.default_rng(0), WeightFormat("int4", 64, "int")
    inputs = torch.tensor(random.normal(size=(600, 300)) @ random.normal(size=(300, 300)), dtype=torch.float32)
    weight = torch.tensor(random.normal(size=(24, 300)), dtype=torch.float32)
    found = dequantize(gptq.gptq(weight.clone(), format, inputs), format, 300).numpy()

    hessian = (inputs.T @ inputs / 600).double().numpy()
    grid = fit_grid(in_groups(weight, format), format, torch.tensor(hessian.diagonal(), dtype=torch.float32))
    inverse = np.linalg.inv(hessian + gptq._DAMPING * hessian.diagonal().mean() * np.eye(300))
    expected = weight.double().numpy()
    for column in np.argsort(-hessian.diagonal()):
        scale, point = (each[:, column // 64, 0].numpy() for each in (grid.scale, grid.zero_point))
        rounded = (np.rint(expected[:, column] / scale + point).clip(0, 15) - point) * scale
        expected -= np.outer(expected[:, column] - rounded, inverse[column] / inverse[column, column])
        inverse -= np.outer(inverse[:, column], inverse[column] / inverse[column, column])
    assert np.isclose(found, expected, atol=1e-4).mean() > 0.99


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int4", exhaustive("nf4")])
def test_awq_and_gptq_beat_rounding(error_of, text_file, precision):
    rounding = error_of(precision=precision)
    assert error_of(precision=precision, method="awq", calibration=text_file) < 0.85 * rounding
    assert error_of(precision=precision, method="gptq", calibration=text_file) < 0.8 * rounding


@pytest.mark.exhaustive
def test_smoothquant_beats_plain_w8a8(error_of, text_file):
    assert error_of(precision="w8a8", calibration=text_file) < 0.8 * error_of(precision="w8a8")


@pytest.mark.exhaustive
def test_folded_scales_leave_the_model_the_same(model, tokens, text_file, tmp_path):
    artifact = qcompile.compile(
        model, output=tmp_path / "out", method="awq", calibration=text_file, kernels="reference"
    )
    expected = expected_logits(with_stored_weights(model, artifact, limit=0.5), tokens)
    assert worst_error(qcompile.load(artifact).logits(tokens), expected) < 0.005


@pytest.mark.exhaustive
def test_without_a_file_the_model_writes_the_same_text_each_time(cli, model):
    first, second = (cli(model, "--method", "gptq", "-o", name) for name in "ab")
    assert "an int8 build of the model writes the text" in first.stderr and second.stdout == "b\n"
    assert Path("a/weights.irpa").read_bytes() == Path("b/weights.irpa").read_bytes()
    assert sorted(path.name for path in Path().iterdir() if path.is_dir()) == ["a", "b"]


@pytest.mark.exhaustive
def test_an_interrupted_calibration_resumes_with_the_same_result(cli, model, text_file, monkeypatch):
    flags, save_block, calls = ["--method", "gptq", "--calibration", text_file], SavedWork.save_block, []
    cli(model, *flags, "-o", "whole")

    def interrupt(*arguments):
        save_block(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patches:
        patches.setattr(SavedWork, "save_block", interrupt)
        cli(model, *flags, "-o", "resumed", status=1)
        cli(model, *flags, "-o", "changed", status=1)
    assert not Path("resumed").exists()
    assert "resuming" not in cli(model, *flags, "-o", "changed", "--kv-cache", "int8", "--stop-after", "torch").stderr

    monkeypatch.setattr(calibration, "gptq", lambda *given: calls.append(given) or gptq.gptq(*given))
    assert "resuming after 1 of 2 blocks" in cli(model, *flags, "-o", "resumed").stderr
    assert sum(len(weight) for weight, _, _ in calls) == 128 + 2 * 64 + 128 + 2 * 192 + 128
    assert Path("resumed/weights.irpa").read_bytes() == Path("whole/weights.irpa").read_bytes()


@pytest.mark.exhaustive
def test_the_same_text_saved_another_way_is_the_same_recipe(cli, model, text_file):
    artifact = cli(model, "--method", "awq", "--calibration", text_file).stdout
    Path("windows.TXT").write_bytes(b"\xef\xbb\xbf" + PROSE.replace("\n", "\r\n").encode())
    Path("one.jsonl").write_text("\n" + json.dumps({"Text": PROSE}) + "\r\n\r\n")
    for name in ("windows.TXT", "one.jsonl"):
        again = cli(model, "--method", "awq", "--calibration", name)
        assert again.stdout == artifact and "up to date" in again.stderr


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("text.txt", " \n", "is empty"),
        ("text.txt", "Too short.", "Give at least 32"),
        ("text.jsonl", '{"text": "a"}\n{"txt": "b"}', "line 2"),
    ],
)
def test_text_that_cannot_calibrate(refusal, model, name, content, cause):
    Path(name).write_text(content)
    assert cause in refusal(model, "--method", "awq", "--calibration", name)


@pytest.mark.exhaustive
def test_layer_patterns_match_whole_names_and_the_last_wins(cli, model):
    flags = ["--layer", "MLP=int8", "--layer", "layers.1.*.down_proj = fp16", "--layer", "v_proj=int4"]
    found = precisions(Path(cli(model, *flags).stdout.strip()))
    assert {name: precision for name, precision in found.items() if precision != "int4"} == {
        **{f"model.layers.{block}.mlp.{name}_proj": "int8" for block in (0, 1) for name in ("gate", "up", "down")},
        "model.layers.1.mlp.down_proj": "fp16",
        "model.embed_tokens": "int8",
        "lm_head": "int8",
    }


@pytest.mark.exhaustive
def test_a_size_budget_goes_where_the_error_is(tmp_path, text_file):
    llama = random_llama(max_position_embeddings=128)
    for name, tensor in llama.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight")) and "layers.0.mlp" not in name:
            tensor.data *= 0.05  # Only the first block's MLP is left to matter.
    llama.save_pretrained(tmp_path / "model")
    save_sentencepiece(tmp_path / "model")
    artifact = qcompile.compile(tmp_path / "model", output=tmp_path / "out", bits_per_weight=6.9, calibration=text_file)
    wide = {name for name, precision in precisions(artifact).items() if precision == "int8" and "proj" in name}
    assert wide == {f"model.layers.0.mlp.{name}_proj" for name in ("gate", "up", "down")}
    assert 6.6 < 8 * (artifact / "weights.irpa").stat().st_size / llama.num_parameters() <= 6.9


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["tuned", exhaustive("reference")])
def test_fp8_activations_are_rounded_with_the_calibrated_peaks(
    model, tokens, text_file, tmp_path, monkeypatch, kernels
):
    monkeypatch.setattr(language_model, "windows_from", lambda *_: np.array([tokens]))
    options = {"activations": "fp8", "calibration": text_file, "lm_head": "fp32", "kv_cache": "fp32"}
    artifact = qcompile.compile(model, "fp8", output=tmp_path / "out", kernels=kernels, **options)

    original, rounded, peaks = load_transformers(model), with_stored_weights(model, artifact), {}
    unrounded = expected_logits(rounded, tokens)
    for name in (name for name, _ in original.named_modules() if name.endswith("_proj")):

        def note(_, inputs, name=name):
            peaks[name] = float(inputs[0].abs().max()) / 448

        def round_inputs(_, inputs, name=name):
            codes = (inputs[0] / peaks[name]).clamp(-448, 448).numpy().astype(ml_dtypes.float8_e4m3fn)
            return torch.from_numpy(codes.astype(np.float32)) * peaks[name]

        original.get_submodule(name).register_forward_pre_hook(note)
        rounded.get_submodule(name).register_forward_pre_hook(round_inputs)
    expected_logits(original, tokens)
    found, expected = qcompile.load(artifact).logits(tokens), expected_logits(rounded, tokens)
    assert np.linalg.norm(found - expected) < 0.3 * np.linalg.norm(unrounded - expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "method"), [("mixtral", "awq"), ("mixtral", "gptq"), ("gpt_oss", "gptq"), ("jamba", "gptq")]
)
def test_experts_are_calibrated(tmp_path, text_file, tokens, caplog, family, method):
    """Attention stays in floats, and the experts' inputs have outlying channels."""
    source = random_model(tiny_config(family, num_hidden_layers=1) if family == "mixtral" else tiny_config(family))
    for name, weight in source.named_parameters():
        if name.endswith(("post_attention_layernorm.weight", "pre_ff_layernorm.weight")):
            weight.data *= torch.where(torch.arange(128) % 32 == 5, 4, 0.25)
    source.save_pretrained(tmp_path / "model")
    save_sentencepiece(tmp_path / "model")
    expected = expected_logits(source, tokens)

    def error_with(**options):
        artifact = qcompile.compile(
            tmp_path / "model", output=tmp_path / "out", lm_head="fp16", layers=["self_attn=fp16"], **options
        )
        errors = np.linalg.norm(qcompile.load(artifact).logits(tokens) - expected, axis=1)
        return np.median(errors / np.linalg.norm(expected, axis=1))

    assert error_with(method=method, calibration=text_file) < 0.8 * error_with()
    assert "without calibration" not in caplog.text
