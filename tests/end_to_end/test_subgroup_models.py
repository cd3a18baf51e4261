"""Whole models on the kernels for subgroups and for cooperative matrices, against transformers."""

import pytest
import torch
from iree.compiler import ir

import qcompile
from families import save_family
from kernel_harness import validate_spirv
from qcompile.compiler.backends.common.call_graph import CallGraph
from qcompile.compiler.backends.gpu.common.platforms import VulkanWithMatrices
from qcompile.compiler.backends.gpu.subgroups.notes import missed_subgroups
from qcompile.runtime.artifact.manifest import read_manifest
from qcompile.runtime.artifact.vulkan_levels import VULKAN_LEVELS
from tiers import exhaustive
from tiny import expected_logits, random_tokens, save_llama, with_stored_weights, worst_error

TOKENS = random_tokens(71)
SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}


def compiled(folder, architecture, output, **options):
    target = "vulkan" if architecture in VULKAN_LEVELS else "cuda"
    options |= {"target": target, "target_arch": architecture, "dump_executables": True}
    artifact = qcompile.compile(folder, output=output, **options)
    if target == "vulkan":
        validate_spirv(artifact)
    return artifact, read_manifest(artifact).builds[0]


def check_each_entry_point(artifact, build, source, gpu_of):
    """Steps of 66 rows, of 3, and twice of 1."""
    gpu = gpu_of(build.options.target)
    if missing := [need for need in build.vulkan_features if gpu.features.get(need) is False]:
        pytest.skip(f"compiled, but {gpu.model} lacks {', '.join(missing)}")
    step = qcompile.load(artifact, device=gpu.name)._instance.step
    expected = expected_logits(source, TOKENS)
    for start, end in ((0, 66), (66, 69), (69, 70), (70, 71)):
        rows = end - start
        found = step(TOKENS[start:end], range(start, end), [0] * rows, [[1, 0]], range(rows))
        assert worst_error(found, expected[start:end]) < 0.007


@pytest.mark.slow
@pytest.mark.parametrize(
    "architecture",
    ["coopmat8", *(exhaustive(each) for each in ("subgroups", "coopmat", "sm_60"))],
)
def test_llama(tmp_path, gpu_of, architecture):
    folder = save_llama(tmp_path / "model", **SMALL)
    artifact, build = compiled(folder, architecture, tmp_path / "out", layers={"*_proj": "int4"})
    assert not build.notes
    # Five to a block. The last block picks its rows after attention, and so must combine the splits by itself.
    assert sum(build.tuned_kernels.values()) == 2 * 5 + len(["lookup", "combine", "head"])
    assert any(name.startswith("coopmat") for name in build.prefill_kernels) == architecture.startswith("coopmat")
    check_each_entry_point(artifact, build, with_stored_weights(folder, artifact), gpu_of)


@pytest.mark.exhaustive
@pytest.mark.parametrize("architecture", ["subgroups", "coopmat8"])
@pytest.mark.parametrize("family", ["qwen3_moe", "gemma2", "gpt_neox"])
def test_family(tmp_path, gpu_of, family, architecture):
    changes = {"num_hidden_layers": 1, "mlp_only_layers": []} if "moe" in family else {}
    folder, source = save_family(tmp_path, family, **changes)
    check_each_entry_point(*compiled(folder, architecture, tmp_path / "out", precision="fp16"), source, gpu_of)


class MaskedAttention(torch.nn.Module):
    def forward(self, query, key, value, mask):
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask[:, None, None])


def test_attention_with_a_mask(tmp_path, gpu_of):
    torch.manual_seed(0)
    mask = torch.rand(2, 70) > 0.3
    mask[1] = False
    inputs = (*torch.randn(3, 2, 1, 70, 8).unbind(), mask)
    gpu_of("vulkan")
    options = {"target": "vulkan", "target_arch": "subgroups"}
    module = qcompile.compile_module(MaskedAttention(), inputs, "fp32", output=tmp_path / "out", **options)
    assert "attend_subgroup" in read_manifest(module.path).builds[0].tuned_kernels
    torch.testing.assert_close(module(*inputs), MaskedAttention()(*inputs), atol=2e-5, rtol=0)


def test_layers_that_miss_the_subgroups_are_named(tmp_path):
    folder = save_llama(tmp_path / "model", **SMALL, head_dim=8, num_hidden_layers=1)
    linalg = qcompile.compile(folder, output=tmp_path / "out", stop_after="linalg", group_size=24, lm_head="bf16")
    with ir.Context(), ir.Location.unknown():
        notes = missed_subgroups(CallGraph(ir.Module.parse(linalg.read_text())), VulkanWithMatrices())
    beginnings = ["6 layers decode on the slower", "1 attention layers use the slower", "1 layers in fp32 or bf16"]
    assert len(notes) == len(beginnings) and all(map(str.startswith, notes, beginnings))
