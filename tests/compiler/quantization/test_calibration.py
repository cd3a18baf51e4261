"""Calibrated methods and mixed precisions, on a random Llama with outlying channels as real ones have."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import scipy.linalg
import torch
import transformers

import qcompile
from families import random_model, tiny_config
from qcompile.compiler.frontends.language.float_model import linear
from qcompile.compiler.pipelines import language_model
from qcompile.compiler.quantization import gptq, plan
from qcompile.compiler.quantization.rescaling import equalizing_factors
from qcompile.compiler.quantization.saved_work import SavedWork
from qcompile.compiler.weights.rounding import dequantize, fit_grid, in_groups
from qcompile.runtime.artifact.formats import WeightFormat
from qcompile.runtime.artifact.manifest import read_manifest
from tiers import exhaustive
from tiny import (
    PROSE,
    expected_logits,
    load_transformers,
    logits_in_chunks,
    random_llama,
    save_sentencepiece,
    with_stored_weights,
    worst_error,
)

OTHER_BUILDS = [("llvm-cpu", "reference"), ("cuda", "tuned"), ("vulkan", "tuned")]

pytestmark = pytest.mark.usefixtures("own_cache")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "outliers"
    llama = random_llama(max_position_embeddings=128, attention_bias=True, mlp_bias=True)
    outliers = torch.where(torch.arange(128) % 32 == 5, 4, 0.25)
    llama.model.embed_tokens.weight.data *= outliers
    for block in llama.model.layers:
        for projection in (block.self_attn.o_proj, block.mlp.down_proj):
            projection.weight.data *= outliers[:, None]
            projection.bias.data *= outliers
    llama.save_pretrained(folder)
    save_sentencepiece(folder)
    return folder


@pytest.fixture(scope="module")
def windows(model):
    """Text that no calibration sees. The error of one window alone varies by a tenth."""
    text = transformers.AutoTokenizer.from_pretrained(model)(Path(__file__).read_text()).input_ids
    return np.reshape(text[: 32 * 128], (32, 128)).tolist()


@pytest.fixture(scope="module")
def tokens(windows):
    return windows[0]


@pytest.fixture(scope="module")
def float_logits(model, windows):
    llama = load_transformers(model)
    return np.stack([expected_logits(llama, window) for window in windows])


@pytest.fixture
def error_of(model, windows, float_logits, tmp_path):
    """Compiles, and gives the logits' relative error."""

    def measure(**options):
        compiled = qcompile.load(qcompile.compile(model, output=tmp_path / "out", lm_head="fp16", **options))
        found = np.stack([compiled.logits(window) for window in windows])
        return np.linalg.norm(found - float_logits) / np.linalg.norm(float_logits)

    return measure


def precisions(artifact):
    return {
        layer.name.removesuffix(".weight"): layer.format.precision for layer in read_manifest(artifact).model.layers
    }


@pytest.mark.parametrize(("block", "span"), [(0, 4096), (4, 4096), (4, 200)])
def test_gptq_is_the_papers_recurrence(monkeypatch, block, span):
    """Frantar et al., 2023, equation 2, in NumPy and with the inverse kept whole."""
    monkeypatch.setattr(gptq, "quick_linear", linear)
    monkeypatch.setattr(gptq, "_WIDEST_SPAN", span)
    random, format = np.random.default_rng(0), WeightFormat("int4", 64, "int")
    inputs = torch.tensor(random.normal(size=(600, 300)) @ random.normal(size=(300, 300)), dtype=torch.float32)
    weight = torch.tensor(random.normal(size=(24, 300)), dtype=torch.float32)
    found = dequantize(gptq.Gptq(inputs, block).quantize(weight.clone(), format), format, 300).numpy()

    hessian = (inputs.T @ inputs / 600).double().numpy()
    hessian += gptq._SHRINKAGE * np.diag(hessian.diagonal())
    spans = [hessian[start : start + span, start : start + span] for start in range(0, 300, span)]
    hessian = scipy.linalg.block_diag(
        *(each + gptq._DAMPING * each.diagonal().mean() * np.eye(len(each)) for each in spans)
    )
    if block:
        rotation = np.kron(np.eye(300 // block), scipy.linalg.hadamard(block) / block**0.5)
        hessian = rotation @ hessian @ rotation
    grid = fit_grid(in_groups(weight, format), format, torch.tensor(hessian.diagonal(), dtype=torch.float32))
    inverse = np.linalg.inv(hessian)
    expected = weight.double().numpy()
    for column in np.argsort(-hessian.diagonal()):
        scale, point = (each[:, column // 64, 0].numpy() for each in (grid.scale, grid.zero_point))
        rounded = (np.rint(expected[:, column] / scale + point).clip(0, 15) - point) * scale
        expected -= np.outer(expected[:, column] - rounded, inverse[column] / inverse[column, column])
        inverse -= np.outer(inverse[:, column], inverse[column] / inverse[column, column])
    assert np.isclose(found, expected, atol=1e-4).mean() > 0.99


@pytest.mark.exhaustive
@pytest.mark.parametrize("precision", ["int4", "nf4", "int2", "int3", "int5"])
def test_awq_and_gptq_beat_rounding(error_of, text_file, precision):
    rounding = error_of(precision=precision)
    awq_share = 1 if precision == "nf4" else 0.85  # It halves SmolLM2-135M's error at nf4, but gains little here.
    assert error_of(precision=precision, method="awq", calibration=text_file) < awq_share * rounding
    assert error_of(precision=precision, method="gptq", calibration=text_file) < 0.8 * rounding


@pytest.mark.parametrize(
    ("target", "kernels"),
    [
        pytest.param("llvm-cpu", "tuned", marks=pytest.mark.slow),
        *(pytest.param(*each, marks=pytest.mark.exhaustive) for each in OTHER_BUILDS),
    ],
)
def test_best_runs_the_weights_that_it_stores(model, tokens, text_file, tmp_path, gpu_of, target, kernels):
    """transformers gets the weights rotated back, so it agrees only if the kernels rotate their inputs."""
    artifact = qcompile.compile(
        model, target=target, output=tmp_path / "out", method="best", calibration=text_file, kernels=kernels
    )
    loaded = qcompile.load(artifact, device="cpu" if target == "llvm-cpu" else gpu_of(target).name)
    expected = expected_logits(with_stored_weights(model, artifact, limit=2.5), tokens)
    rounds_activations = (target, kernels) == ("llvm-cpu", "tuned")  # With these outliers, that costs up to 7%.
    for rows, length in ((256, 70), (1, 3)):
        error = worst_error(logits_in_chunks(loaded, tokens[:length], rows), expected[:length])
        assert error < (0.1 if rounds_activations else 0.02)
    assert len(set(precisions(artifact).values())) > 2
    assert (artifact / "ir/torch.mlir").read_text().count(".hadamard") == 2 * 4 + 1
    assert ("hadamard" in read_manifest(artifact).builds[0].generated_ops) == (kernels == "reference")


@pytest.mark.exhaustive
def test_a_narrow_head_is_calibrated(model, text_file, windows, float_logits, tmp_path):
    def error(**options):
        artifact = qcompile.compile(model, "int8", output=tmp_path / "out", layers={"lm_head": "int3"}, **options)
        compiled = qcompile.load(artifact)
        return np.linalg.norm(np.stack([compiled.logits(window) for window in windows]) - float_logits)

    assert error(method="best", calibration=text_file) < 0.7 * error()


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["llvm-cpu", "cuda", "vulkan"])
def test_a_tied_head_is_rotated_back_for_the_embedding(tmp_path, text_file, tokens, gpu_of, target):
    model = tmp_path / "model"
    random_llama(max_position_embeddings=128, tie_word_embeddings=True).save_pretrained(model)
    save_sentencepiece(model)
    options = {"method": "best", "calibration": text_file, "lm_head": "int4"}
    artifact = qcompile.compile(model, "int8", target, tmp_path / "out", **options)
    loaded = qcompile.load(artifact, device="cpu" if target == "llvm-cpu" else gpu_of(target).name)
    expected = expected_logits(with_stored_weights(model, artifact, limit=2.5), tokens[:20])
    assert worst_error(loaded.logits(tokens[:20]), expected) < 0.05
    assert (artifact / "ir/torch.mlir").read_text().count(".hadamard") == 2 * 4 + 2


@pytest.mark.exhaustive
def test_best_beats_gptq_in_less_room(error_of, text_file, tmp_path):
    weights = tmp_path / "out/weights.irpa"
    gptq_error = error_of(method="gptq", calibration=text_file)
    size = weights.stat().st_size
    assert error_of(method="best", calibration=text_file, size=size) < 0.95 * gptq_error
    assert weights.stat().st_size <= size


@pytest.mark.exhaustive
def test_without_text_a_norms_weight_stands_for_the_size_of_its_channel(tmp_path, tokens, monkeypatch):
    llama = random_llama(max_position_embeddings=128)
    for block in llama.model.layers:
        block.input_layernorm.weight.data *= torch.where(torch.arange(128) % 32 == 5, 4, 0.25)

    def error(name):
        artifact = qcompile.compile(llama, output=tmp_path / name, lm_head="fp16", layers=["mlp=fp16", "o_proj=fp16"])
        return np.linalg.norm(qcompile.load(artifact).logits(tokens) - expected_logits(llama, tokens))

    with_guess = error("with")
    monkeypatch.setattr(plan, "equalizing_factors", lambda link, weights, _: equalizing_factors(link, weights))
    assert with_guess < 0.8 * error("without")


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
def test_without_a_file_the_model_writes_the_same_text_and_keeps_it(cli, model, own_cache):
    writes = "an int8 build of the model writes the text"
    assert writes in cli(model, "--method", "gptq", "-o", "a").stderr
    assert writes not in cli(model, "--method", "gptq", "-o", "b").stderr
    (kept,) = own_cache.glob("qcompile/calibration/*")
    kept.write_bytes(kept.read_bytes()[:200])
    assert writes in cli(model, "--method", "gptq", "-o", "c").stderr
    assert len({Path(name, "weights.irpa").read_bytes() for name in "abc"}) == 1
    assert sorted(path.name for path in Path().iterdir() if path.is_dir()) == ["a", "b", "c"]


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

    quantize = gptq.Gptq.quantize
    monkeypatch.setattr(gptq.Gptq, "quantize", lambda *given: calls.append(given) or quantize(*given))
    assert "resuming after 1 of 2 blocks" in cli(model, *flags, "-o", "resumed").stderr
    assert sum(len(weight) for _, weight, _ in calls) == 128 + 2 * 64 + 128 + 2 * 192 + 128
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
    artifact = qcompile.compile(tmp_path / "model", output=tmp_path / "out", bits_per_weight=5.5, calibration=text_file)
    bits = {name: int(precision[-1]) for name, precision in precisions(artifact).items() if "proj" in name}
    first_mlp = [width for name, width in bits.items() if "layers.0.mlp" in name]
    second_block = [width for name, width in bits.items() if "layers.1." in name]
    assert min(first_mlp) >= 6 and max(second_block) <= 4 and min(second_block) < 4
    assert 5.2 < 8 * (artifact / "weights.irpa").stat().st_size / llama.num_parameters() <= 5.5


@pytest.mark.exhaustive
def test_another_size_reuses_the_sensitivity_and_keeps_what_options_set(cli, model, text_file):
    flags = ["--calibration", text_file, "--lm-head", "int8", "--layer", "layers.0.*.q_proj=int4"]
    assert "reusing" not in cli(model, *flags, "--size", "0.33 mb", "--stop-after", "torch").stderr
    second = cli(model, *flags, "--size", "300KiB")
    artifact = Path(second.stdout.strip())
    assert "reusing the layers' sensitivity" in second.stderr and "0.3072MB" in artifact.name
    assert 290_000 < (artifact / "weights.irpa").stat().st_size <= 307_200
    found = precisions(artifact)
    assert (found["lm_head"], found["model.layers.0.self_attn.q_proj"]) == ("int8", "int4")


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "qwen3_5_text", "gpt2"])
def test_best_fits_other_families_into_a_size(tmp_path, text_file, tokens, caplog, family):
    source = random_model(tiny_config(family))
    source.save_pretrained(tmp_path / "model")
    save_sentencepiece(tmp_path / "model")
    options = {"method": "best", "bits_per_weight": 7.5, "calibration": text_file}
    artifact = qcompile.compile(tmp_path / "model", output=tmp_path / "out", **options)
    assert "keep their width" not in caplog.text
    assert all(layer.format.bits > 4 for layer in read_manifest(artifact).model.layers if layer.experts)
    expected = expected_logits(source, tokens[:64])
    errors = np.linalg.norm(qcompile.load(artifact).logits(tokens[:64]) - expected, axis=1)
    assert np.median(errors / np.linalg.norm(expected, axis=1)) < 0.1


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
