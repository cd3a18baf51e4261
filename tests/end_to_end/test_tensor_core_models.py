"""Whole models on the tensor-core kernels, against transformers."""

import numpy as np
import pytest

import qcompile
from families import random_model, tiny_config
from qcompile.runtime.artifact.manifest import read_manifest
from tiers import exhaustive
from tiny import expected_logits, logits_in_chunks, random_llama, random_tokens

TOKENS = random_tokens(70)


@pytest.fixture
def on_tensor_cores(tmp_path, gpu_of, cuda_arch):
    if cuda_arch != "sm_80":
        pytest.skip("this card has no tensor cores")

    def load(source, precision, **options):
        artifact = qcompile.compile(source, precision, "cuda", tmp_path / "out", target_arch=cuda_arch, **options)
        return qcompile.load(artifact, device=gpu_of("cuda").name), read_manifest(artifact).builds[0]

    return load


def errors_of_each_entry_point(model, source):
    expected = expected_logits(source, TOKENS)
    for rows, length in ((70, 70), (33, 33), (5, 10), (1, 3)):
        found = logits_in_chunks(model, TOKENS[:length], rows)
        yield np.linalg.norm(found - expected[:length], axis=-1) / np.linalg.norm(expected[:length], axis=-1)


def test_a_block_of_one_row_is_five_launches(gpu_artifact, cuda_arch):
    if cuda_arch != "sm_80":
        pytest.skip("this card has no tensor cores")
    launches = read_manifest(gpu_artifact).build_for("cuda", gpu_artifact).tuned_kernels
    in_blocks = {name: count for name, count in launches.items() if name not in ("lookup", "counters")}
    assert sum(in_blocks.values()) == 2 * 5 + 1 and all("mma" in name for name in in_blocks)  # One is the head.


@pytest.mark.exhaustive
def test_experts_are_multiplied_in_groups(on_tensor_cores):
    source = random_model(tiny_config("qwen3_moe", num_hidden_layers=1, mlp_only_layers=[]))
    model, build = on_tensor_cores(source, "fp16")
    assert "sort_slots" in build.prefill_kernels and not build.notes
    assert sum(name.startswith("mma64_experts") for name in build.prefill_kernels) == 2
    for errors in errors_of_each_entry_point(model, source):
        assert np.quantile(errors, 0.9) < 0.005  # A row whose experts all but tie may choose another.


@pytest.mark.parametrize(
    ("family", "options", "tolerance"),
    [
        exhaustive("gemma2", {}, 0.005),
        exhaustive("gpt2", {}, 0.005),
        exhaustive("gpt_neox", {"kv_cache": "int8"}, 0.03),
        exhaustive(
            "qwen2", {"layers": {"q_proj": "bf16", "gate_proj": "bf16", "o_proj": "bf16", "down_proj": "fp32"}}, 0.02
        ),
    ],
)
def test_other_families(on_tensor_cores, family, options, tolerance):
    source = random_model(tiny_config(family))
    model, build = on_tensor_cores(source, "fp16", **options)
    assert not build.notes
    assert max(errors.max() for errors in errors_of_each_entry_point(model, source)) < tolerance


@pytest.mark.exhaustive
def test_sizes_that_miss_the_tensor_cores_are_told(on_tensor_cores, caplog):
    source = random_llama(num_hidden_layers=1, head_dim=24)
    model, _ = on_tensor_cores(source, "int8", group_size=16, lm_head="fp16")
    assert "7 layers miss the tensor cores" in caplog.text and "1 attention layers miss" in caplog.text
    assert max(errors.max() for errors in errors_of_each_entry_point(model, source)) < 0.03
