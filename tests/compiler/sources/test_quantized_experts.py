"""fp8 and MXFP4 checkpoints with experts or a multimodal wrapper, against transformers' own dequantized model."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from transformers.integrations.finegrained_fp8 import Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import qcompile
from families import save_family
from qcompile.compiler.frontends.language.config import load_config
from qcompile.compiler.frontends.language.export import model_to_export
from qcompile.compiler.frontends.language.tensors import find_parameters
from qcompile.compiler.sources.checkpoint import Checkpoint
from qcompile.compiler.sources.prequantized.schemes import read_scheme
from qcompile.evaluation.layers import StoredMatrices
from qcompile.files import read_json_object
from qcompile.runtime.artifact.manifest import read_manifest
from tiers import exhaustive
from tiny import edit_json, edit_weights, expected_logits, load_transformers, random_tokens

TOKENS = random_tokens(70)
STACK = "model.layers.0.mlp.experts.down_proj"


def fp8_checkpoint(tmp_path, family, block=(32, 64), scale_fmt="float"):
    """Return a folder whose projections transformers has quantized, and the model that it reads back from it."""
    folder, _ = save_family(tmp_path, family)
    config = transformers.FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    quantizer = Fp8Quantize(SimpleNamespace(quantization_config=config))
    quantized = {}

    def dequantize(tensors):
        for key in [key for key in tensors if key.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight"))]:
            quantized.update(parts := quantizer.convert({key: tensors[key]}))
            tensors[key] = quantizer.reverse_op._dequantize_one(*parts.values(), output_dtype=torch.float32)

    edit_weights(folder, dequantize)
    model = load_transformers(folder)
    edit_weights(folder, lambda tensors: tensors.update(quantized))
    edit_json(folder / "config.json", lambda settings: settings.update(quantization_config=config.to_dict()))
    return folder, model


def mxfp4_checkpoint(tmp_path, exponents=(119, 124), **changes):
    """Return a folder of gpt-oss with random codes, and the model with the values that transformers gives those."""
    folder, model = save_family(tmp_path, "gpt_oss", **changes)

    def pack(tensors):
        for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors.pop(key).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(*exponents, blocks.shape[:-1], dtype=torch.uint8)
            scales[0, 0] = 0
            tensors |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
            model.get_parameter(key).data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    edit_weights(folder, pack)
    edit_json(folder / "config.json", lambda settings: settings.update(quantization_config={"quant_method": "mxfp4"}))
    return folder, model


def assert_parameters_are_the_models(folder, model):
    scheme = read_scheme(read_json_object(folder / "config.json"))
    found = find_parameters(model_to_export(load_config(folder)), Checkpoint([folder / "model.safetensors"]), scheme)
    imported = {name: parameter for name, parameter in found.items() if parameter.imported}
    for name, parameter in imported.items():
        np.testing.assert_allclose(parameter.values(), model.get_parameter(name).data, rtol=1e-6, atol=1e-30)
    return imported


@pytest.mark.parametrize(
    ("family", "options", "count"),
    [
        ("qwen3_moe", {}, 13),
        ("mixtral", {"scale_fmt": "ue8m0"}, 12),
        ("mistral3", {"block": None}, 28),
        ("qwen3_5", {}, 11),
    ],
)
def test_fp8_weights_are_transformers(tmp_path, caplog, family, options, count):
    assert len(assert_parameters_are_the_models(*fp8_checkpoint(tmp_path, family, **options))) == count
    assert "has no use for" not in caplog.text


@pytest.mark.parametrize(("exponents", "scale_type"), [((113, 143), "e5m3"), ((100, 130), "bf16")])
def test_mxfp4_weights_are_transformers(tmp_path, exponents, scale_type):
    imported = assert_parameters_are_the_models(*mxfp4_checkpoint(tmp_path, exponents))
    assert [each.imported.matrix.format.scale_type for each in imported.values()] == [scale_type] * 4


def assert_close(artifact, model, device=None):
    """A token whose experts nearly tie may go to others, so this takes the median."""
    expected = expected_logits(model, TOKENS)
    errors = np.linalg.norm(qcompile.load(artifact, device=device).logits(TOKENS) - expected, axis=1)
    assert np.median(errors / np.linalg.norm(expected, axis=1)) < 0.02
    assert "reference" not in read_manifest(artifact).builds[0].layer_kernels.values()


@pytest.mark.slow
@pytest.mark.parametrize("target", ["llvm-cpu", exhaustive("vulkan"), exhaustive("cuda")])
def test_gpt_oss_runs_on_its_own_codes(tmp_path, gpu_of, cuda_arch, target):
    folder, model = mxfp4_checkpoint(tmp_path, num_hidden_layers=1, layer_types=["sliding_attention"])
    architecture = {"vulkan": "subgroups", "cuda": cuda_arch}.get(target)
    artifact = qcompile.compile(folder, target=target, target_arch=architecture, output=tmp_path / "out")
    assert_close(artifact, model, architecture and gpu_of(target).name)
    stored = StoredMatrices(artifact, read_manifest(artifact))
    np.testing.assert_allclose(stored[STACK].mT, model.get_parameter(STACK).data, rtol=0, atol=1e-30)
    assert stored.layers[STACK].bytes * 8 / stored[STACK].numel() == 4.25


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["qwen3_moe", "mistral3"])
def test_fp8_runs_on_its_own_codes(tmp_path, family):
    folder, model = fp8_checkpoint(tmp_path, family)
    assert_close(qcompile.compile(folder, output=tmp_path / "out"), model)


def test_what_is_wrong_with_mxfp4_is_named(tmp_path, refusal, tiny_model):
    assert "mxfp4 is only for the layers that a checkpoint has" in refusal(tiny_model, "--precision", "mxfp4")
    folder, _ = mxfp4_checkpoint(tmp_path)
    edit_weights(folder, lambda tensors: tensors[f"{STACK}_scales"][1].fill_(255))
    assert "_scales contains NaN" in refusal(folder)
    edit_weights(folder, lambda tensors: tensors.pop(f"{STACK}_scales"))
    assert f"no tensor {STACK}_scales" in refusal(folder)
