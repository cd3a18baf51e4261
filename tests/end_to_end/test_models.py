"""Compiled random Llamas against transformers."""

import json
import logging

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import qcompile
from qcompile.runtime.artifact.manifest import read_manifest
from qcompile.runtime.artifact.paging import cache_bytes
from tiers import exhaustive, slow
from tiny import (
    edit_json,
    edit_weights,
    expected_logits,
    load_transformers,
    logits_in_chunks,
    random_llama,
    random_tokens,
    save_llama,
    with_stored_weights,
    worst_error,
)

TOKENS = random_tokens(150)
AWKWARD = {
    "vocab_size": 1001,
    "hidden_size": 288,
    "intermediate_size": 1000,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 40,
    "attention_bias": True,
    "mlp_bias": True,
}


def assert_matches(artifact, expected, tolerance):
    model = qcompile.load(artifact)
    assert worst_error(model.logits(TOKENS), expected) < tolerance
    assert worst_error(logits_in_chunks(model, TOKENS[:70], 1), expected[:70]) < tolerance


TIED = {"tie_word_embeddings": True, "num_key_value_heads": 4, "hidden_act": "gelu_pytorch_tanh"}


@pytest.mark.parametrize(
    ("settings", "kernels"),
    [(AWKWARD, "tuned"), exhaustive(AWKWARD, "reference"), slow(TIED, "tuned"), slow(TIED, "reference")],
)
def test_fp32_logits(tmp_path, settings, kernels):
    folder = save_llama(tmp_path / "model", **settings)
    artifact = qcompile.compile(folder, "fp32", output=tmp_path / "out", kernels=kernels)
    assert_matches(artifact, expected_logits(folder, TOKENS), 1e-4)
    names = [layer.name for layer in read_manifest(artifact).model.layers]
    assert ("lm_head.weight" in names) != settings.get("tie_word_embeddings", False)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({}, 0.06),
        ({"group_size": 32, "zero_point": "float", "lm_head": "int4"}, 0.06),
        ({"precision": "int8", "group_size": 128, "symmetric": True, "lm_head": "fp16"}, 0.06),
        ({"kernels": "reference"}, 0.005),
        ({"kernels": "reference", "precision": "int8", "zero_point": "float"}, 0.005),
        ({"precision": "w8a8", "kv_cache": "int8"}, 0.08),
        ({"precision": "nf4", "layers": {"k_proj": "fp8", "layers.1.mlp.up_proj": "int8"}}, 0.06),
        ({"precision": "fp8", "lm_head": "fp8"}, 0.005),
        ({"kernels": "reference", "precision": "nf4", "lm_head": "nf4", "layers": ["mlp=fp8", "o_proj=w8a8"]}, 0.005),
        ({"precision": "fp16"}, 0.005),
        ({"precision": "bf16"}, 0.03),
    ],
    ids=str,
)
def test_precisions_at_awkward_widths(tmp_path, options, tolerance):
    """The tuned integer kernels also round activations to 8 bits, hence their tolerance."""
    folder = save_llama(tmp_path / "model", **AWKWARD)
    artifact = qcompile.compile(folder, output=tmp_path / "out", **options)
    assert_matches(artifact, expected_logits(with_stored_weights(folder, artifact), TOKENS), tolerance)
    readers = set(read_manifest(artifact).builds[0].layer_kernels.values()) - {"lookup"}
    assert readers == {"reference"} if "kernels" in options else "reference" not in readers


@pytest.mark.exhaustive
@pytest.mark.parametrize(("format", "tolerance"), [("int8", 0.04), ("fp8", 0.2)])
def test_a_quantized_cache_is_half_the_size_on_both_paths(tmp_path, format, tolerance):
    folder, found = save_llama(tmp_path / "model", head_dim=64), []
    for kernels in ("tuned", "reference"):
        artifact = qcompile.compile(folder, "fp32", output=tmp_path / kernels, kv_cache=format, kernels=kernels)
        assert_matches(artifact, expected_logits(folder, TOKENS), tolerance)
        found.append(qcompile.load(artifact).logits(TOKENS))
    assert np.linalg.norm(found[0] - found[1]) < 0.05 * tolerance * np.linalg.norm(found[1])
    layers, heads, positions = 2, 2, 64
    assert cache_bytes(read_manifest(artifact).model.caches, 1) == layers * heads * positions * 2 * (64 + 4)


@pytest.mark.exhaustive
def test_an_untuned_group_size_works_and_is_announced(tiny_model, tmp_path, caplog):
    with caplog.at_level(logging.WARNING, "qcompile"):
        artifact = qcompile.compile(tiny_model, output=tmp_path / "out", group_size=48)
    assert "15 layers use the much slower reference path" in caplog.text
    assert_matches(artifact, expected_logits(with_stored_weights(tiny_model, artifact), TOKENS), 0.005)


def test_matrices_that_the_config_leaves_out_are_announced(model_copy, tmp_path, caplog):
    edit_json(model_copy / "config.json", lambda config: config.update(num_hidden_layers=1))
    qcompile.compile(model_copy, output=tmp_path / "out", stop_after="export")
    assert "no use for 7 matrices of the checkpoint, such as model.layers.1." in caplog.text


@pytest.mark.slow
def test_what_fusion_misses_still_compiles_and_shows(tmp_path, cli):
    folder = save_llama(tmp_path / "model", hidden_act="mish", num_hidden_layers=1)
    artifact = qcompile.compile(folder, "fp32", output=tmp_path / "out")
    assert_matches(artifact, expected_logits(folder, TOKENS), 1e-4)
    build = json.loads(cli("inspect", artifact, "--json").stdout)["builds"][0]
    assert build["tuned_kernels"]["matmul_fp32_128x192x192"] == 1
    assert "generated by IREE" in cli("inspect", artifact).stdout


SHORT = {"original_max_position_embeddings": 64}
ROPES = {
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 4.0},
    "yarn": {"factor": 4.0, **SHORT},
    "llama3": {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SHORT},
    "longrope": {"short_factor": [1.5] * 16, "long_factor": np.linspace(1, 8, 16).tolist(), **SHORT},
    "proportional": {"partial_rotary_factor": 0.5},
}


@pytest.mark.parametrize(
    ("rope", "layout"),
    [
        ("llama3", "old"),
        slow("dynamic", "new"),
        exhaustive("linear", "old"),
        *(exhaustive(rope, "new") for rope in ("yarn", "longrope", "proportional")),
    ],
)
def test_rope_types(tmp_path, rope, layout):
    """Types that depend on the length take it from the context, so each context here is the text's length."""
    parameters = {"rope_type": rope, "rope_theta": 500.0, **ROPES[rope]}
    longest = 64 if rope == "dynamic" else 256
    folder = save_llama(
        tmp_path / "model", num_hidden_layers=1, rope_parameters=parameters, max_position_embeddings=longest
    )
    expected = {length: expected_logits(folder, TOKENS[:length]) for length in (40, len(TOKENS))}

    def to_old_layout(config):
        scaling = config.pop("rope_parameters")
        config |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
        if rope == "linear":
            scaling["type"] = scaling.pop("rope_type")

    if layout == "old":
        edit_json(folder / "config.json", to_old_layout)
    artifact = qcompile.compile(folder, "fp32", output=tmp_path / "out")
    for length, logits in expected.items():
        assert worst_error(qcompile.load(artifact, context=length).logits(TOKENS[:length]), logits) < 1e-4


def test_sharded_bin_in_fp16_with_leftover_tensors(tmp_path):
    folder = save_llama(tmp_path / "model")
    edit_weights(folder, lambda tensors: tensors.update({name: each.half() for name, each in tensors.items()}))
    expected, tensors = expected_logits(folder, TOKENS), load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(16)
    shards = {name: f"pytorch_model-0000{at % 2 + 1}-of-00002.bin" for at, name in enumerate(tensors)}
    for is_zip, shard in enumerate(sorted(set(shards.values()))):
        own = {name: tensors[name] for name in tensors if shards[name] == shard}
        torch.save(own, folder / shard, _use_new_zipfile_serialization=bool(is_zip))
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_matches(qcompile.compile(folder, "fp32", output=tmp_path / "out"), expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 0.005), exhaustive("int8", 0.1)])
def test_a_residual_stream_of_1e5_from_sharded_bf16(tmp_path, precision, tolerance):
    model = random_llama().bfloat16()
    for name, tensor in model.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            tensor.data *= 2**16
    model.save_pretrained(tmp_path / "model", max_shard_size="200KB")
    model = load_transformers(tmp_path / "model")
    assert model(torch.tensor([TOKENS]), output_hidden_states=True).hidden_states[1].abs().max() > 1e5
    artifact = qcompile.compile(tmp_path / "model", precision, output=tmp_path / "out")
    assert_matches(artifact, expected_logits(with_stored_weights(tmp_path / "model", artifact), TOKENS), tolerance)
