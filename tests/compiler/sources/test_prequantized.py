"""Checkpoints that other packages quantized, against those packages' own dequantized weights."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import qcompile
from qcompile.compiler.sources.checkpoint import Checkpoint
from qcompile.compiler.sources.prequantized.matrix import import_matrix
from qcompile.compiler.sources.prequantized.schemes import read_scheme
from qcompile.evaluation.layers import StoredMatrices
from qcompile.files import read_json_object
from qcompile.runtime.artifact.manifest import read_manifest
from tiers import exhaustive
from tiny import edit_json, edit_weights, expected_logits, worst_error

IMPORTED = Path(__file__).parents[2] / "imported"
NAMES = sorted(path.parent.name for path in IMPORTED.glob("*/config.json"))
ONE_OF_EACH_KIND = {"gptq-act-order", "ct-fp8-blocks", "bnb-nf4-nested", "quark-asymmetric"}
TOKENS = np.random.default_rng(0).integers(0, 64, 80).tolist()
UP = "model.layers.0.mlp.up_proj"


def writers_model(folder):
    """transformers' float Llama, with the writer's dequantized weights."""
    settings = read_json_object(folder / "config.json")
    del settings["quantization_config"]
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_dict(settings)).float().eval()
    dequantized = {name: torch.from_numpy(each) for name, each in np.load(folder / "dequantized.npz").items()}
    tensors = load_file(folder / "model.safetensors") | dequantized
    model.load_state_dict({name: tensors[name] for name in model.state_dict()})
    return model


def imported_matrices(name):
    folder = IMPORTED / name
    checkpoint, scheme = (
        Checkpoint([folder / "model.safetensors"]),
        read_scheme(read_json_object(folder / "config.json")),
    )
    for layer, expected in np.load(folder / "dequantized.npz").items():
        yield import_matrix(checkpoint, scheme, layer, *expected.shape), expected


@pytest.fixture
def copy_of(tmp_path):
    return lambda name: shutil.copytree(IMPORTED / name, tmp_path / name)


@pytest.mark.parametrize("name", NAMES)
def test_weights_are_the_writers(name):
    matrices = list(imported_matrices(name))
    assert len(matrices) == 7
    for matrix, expected in matrices:
        np.testing.assert_allclose(matrix.dequantize(), expected, rtol=1.5e-3, atol=1e-6)


@pytest.mark.parametrize("name", ["awq", "gptq-v1", "gptq-v2", "ct-w4a16-asymmetric"])
def test_the_checkpoints_hold_the_zero_points_0_8_and_15(name):
    assert {0, 8, 15} <= {point for matrix, _ in imported_matrices(name) for point in matrix.read().zero_point.flat}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name if name in ONE_OF_EACH_KIND else exhaustive(name) for name in NAMES])
def test_logits_on_the_tuned_kernels(name, tmp_path, caplog):
    artifact = qcompile.compile(IMPORTED / name, output=tmp_path / "out")
    assert "left in floats, as in the checkpoint: model.embed_tokens.weight, lm_head.weight" in caplog.text
    model, manifest = writers_model(IMPORTED / name), read_manifest(artifact)
    found, logits = qcompile.load(artifact).logits(TOKENS), expected_logits(model, TOKENS)
    assert np.linalg.norm(found - logits) < 0.04 * np.linalg.norm(logits)  # The kernels round activations to int8.
    assert "reference" not in manifest.builds[0].layer_kernels.values()
    stored = StoredMatrices(artifact, manifest)
    for matrix, expected in imported_matrices(name):
        in_order = expected if matrix.order is None else expected[:, matrix.order]
        np.testing.assert_allclose(stored[matrix.name], in_order, rtol=1.5e-3, atol=1e-6)
        assert (matrix.order is not None) == (name == "gptq-act-order")


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["gptq-act-order", "ct-fp8-blocks", "bnb-nf4-nested", "quark-asymmetric"])
def test_logits_on_the_reference_path(name, tmp_path):
    artifact = qcompile.compile(IMPORTED / name, output=tmp_path / "out", kernels="reference", kv_cache="fp32")
    expected = expected_logits(writers_model(IMPORTED / name), TOKENS)
    assert worst_error(qcompile.load(artifact).logits(TOKENS), expected) < 0.003


def test_the_folder_is_named_for_the_checkpoints_precision_and_the_head_can_be_quantized(cli):
    compiled = cli(IMPORTED / "ct-fp8", "--lm-head", "int8")
    assert compiled.stdout == "artifacts/ct-fp8-fp8-llvm-cpu-head-int8\n"
    assert "imported from compressed-tensors; 7 x fp8" in compiled.stderr and "2 x int8" in compiled.stderr
    assert "rounding of activations is not used" in compiled.stderr
    assert "up to date" in cli(IMPORTED / "ct-fp8", "--lm-head", "int8", "--precision", "fp8").stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--precision", "int8"], "--precision int8 contradicts the model: this checkpoint is already quantized (awq"),
        (["--method", "gptq"], "--method does not apply"),
        (["--group-size", 32], "--group-size does not apply"),
        (["--layer", "mlp=int8"], "--layer does not apply"),
    ],
)
def test_options_that_contradict_the_checkpoint(refusal, flags, cause):
    assert cause in refusal(IMPORTED / "awq", *flags)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("gptq-v1", {"quant_method": "hqq"}, "the quantization method hqq"),
        ("gptq-v1", {"bits": 3}, "3-bit GPTQ"),
        ("gptq-v1", {"checkpoint_format": "marlin"}, "GPTQ's format marlin"),
        ("gptq-v1", {"group_size": 16}, "qzeros"),
        ("gptq-v1", {"group_size": "many"}, "cannot be read"),
        ("awq", {"version": "GEMV"}, "AWQ GEMV"),
        ("bnb-nf4", {"bnb_4bit_quant_type": "fp4"}, "bitsandbytes fp4"),
        ("ct-w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        ("quark-rows", {"export": {"weight_format": "fake_quantized"}}, "fake_quantized"),
    ],
)
def test_other_schemes_are_refused_by_name(refusal, copy_of, name, change, cause):
    folder = copy_of(name)
    edit_json(folder / "config.json", lambda config: config["quantization_config"].update(change))
    assert cause in refusal(folder)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("awq", lambda tensors: tensors.pop(f"{UP}.qzeros"), f"no tensor {UP}.qzeros"),
        ("awq", lambda tensors: tensors[f"{UP}.scales"][0].fill_(torch.nan), f"{UP}.weight contains NaN"),
        ("gptq-act-order", lambda tensors: tensors[f"{UP}.g_idx"].zero_(), "groups of unequal sizes"),
        ("ct-fp8", lambda tensors: tensors[f"{UP}.weight"].view(torch.uint8)[3].fill_(255), "contains NaN"),
    ],
)
def test_damaged_tensors_are_named(refusal, copy_of, name, damage, cause):
    edit_weights(folder := copy_of(name), damage)
    assert cause in refusal(folder)
