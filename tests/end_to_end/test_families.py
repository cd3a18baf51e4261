"""Tiny models of other families than Llama, against transformers. docs/models.md has all the types."""

import json

import numpy as np
import pytest
import torch

import qcompile
from families import FAMILIES, random_model, save_family, tiny_config
from qcompile.compiler.frontends.language import check
from qcompile.compiler.graph.nodes import argument, set_argument
from qcompile.compiler.passes import fusion
from qcompile.runtime.artifact.manifest import read_manifest
from tiers import exhaustive, slow
from tiny import expected_logits, logits_in_chunks, offsets, random_tokens, save_sentencepiece, worst_error

TOKENS = random_tokens(150)
"""Past two pages, so that the window leaves a whole one behind."""


def family_case(family):
    """Put a family in its tier. CI has one with windows, one with LayerNorm and one with experts."""
    if family in ("gemma2", "gpt2"):
        return family
    return slow(family) if family == "mixtral" else exhaustive(family)


def assert_predicts(model, expected, length=40):
    """Generate one token, for which the last block computes only the prompt's last row."""
    (found,) = model.generate(TOKENS[:length], 1, temperature=0, logprobs=0).logprobs
    assert found.logprob == pytest.approx(float(torch.tensor(expected[length - 1]).log_softmax(0).max()), abs=1e-3)


def assert_matches(model, expected, tolerance=1e-4):
    assert_predicts(model, expected)
    assert worst_error(model.logits(TOKENS), expected) < tolerance
    assert worst_error(logits_in_chunks(model, TOKENS, 1), expected) < tolerance


@pytest.mark.parametrize("family", [family_case(each) for each in FAMILIES])
def test_fp32_logits_on_the_tuned_kernels(tmp_path, family):
    folder, source = save_family(tmp_path, family)
    artifact = qcompile.compile(folder, "fp32", output=tmp_path / "out")
    assert_matches(model := qcompile.load(artifact), expected_logits(source, TOKENS))
    np.testing.assert_array_equal(logits_in_chunks(model, TOKENS, 7), model.logits(TOKENS))
    build = read_manifest(artifact).builds[0]
    assert {"matmul", "paged_attention", "rotary", "rms_norm", "layer_norm"}.isdisjoint(build.generated_ops)
    assert ("route" in build.tuned_kernels) == (family in ("mixtral", "qwen3_moe", "granitemoe", "olmoe"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["mixtral", "gemma2", "gpt_neox"])
def test_the_reference_path(tmp_path, family):
    folder, source = save_family(tmp_path, family, num_hidden_layers=2)
    artifact = qcompile.compile(folder, "fp32", output=tmp_path / "out", kernels="reference")
    assert_matches(qcompile.load(artifact), expected_logits(source, TOKENS))


@pytest.mark.parametrize("target", [slow("cuda"), exhaustive("vulkan")])
@pytest.mark.parametrize("family", ["qwen3_moe", *map(exhaustive, ["gemma2", "gpt2", "gpt_neox"])])
def test_on_gpus(tmp_path, gpu_of, family, target):
    """The target is built for its default architectures."""
    one_block_of_experts = {"num_hidden_layers": 1, "mlp_only_layers": []} if "moe" in family else {}
    folder, source = save_family(tmp_path, family, **one_block_of_experts)
    artifact = qcompile.compile(folder, "fp32", target, tmp_path / "out")
    expected = expected_logits(source, TOKENS)
    model = qcompile.load(artifact, device=gpu_of(target).name)
    assert_predicts(model, expected)
    for rows, length in ((256, 70), (1, 3)):
        assert worst_error(logits_in_chunks(model, TOKENS[:length], rows), expected[:length]) < 1e-4


@pytest.mark.parametrize("family", ["granitemoe", *map(exhaustive, ["mixtral", "qwen3_moe", "gpt_oss"])])
def test_the_last_router_sees_only_the_rows_that_need_logits(tmp_path, family):
    folder, _ = save_family(tmp_path, family)
    torch_ir = qcompile.compile(folder, "fp32", output=tmp_path / "out", stop_after="torch").read_text()
    after_attention = torch_ir.rpartition("paged_attention")[2]
    assert after_attention.index("select_rows") < after_attention.index("sort_slots")


@pytest.mark.slow
def test_a_token_reads_only_its_own_quantized_experts(tmp_path, caplog):
    """No token chooses the last expert, so its stored bytes can all be NaN scales."""
    source = random_model(tiny_config("mixtral", num_hidden_layers=1))
    source.model.embed_tokens.weight.data[:, 0], source.model.layers[0].mlp.gate.weight.data[-1, 0] = 9, -50
    artifact = qcompile.compile(source, "int8", output=tmp_path / "out")
    assert "left in floats: model.layers.0.mlp.gate.weight" in caplog.text
    stacks, places = [each for each in read_manifest(artifact).model.layers if each.experts], offsets(artifact)
    for stack in stacks:
        np.memmap(artifact / "weights.irpa", np.uint8, "r+", places[stack.name], stack.bytes)[
            stack.bytes // 8 * 7 :
        ] = 0xFF
    errors = np.linalg.norm(
        qcompile.load(artifact).logits(TOKENS) - (expected := expected_logits(source, TOKENS)), axis=1
    )
    assert (
        len(stacks) == 3 and np.isfinite(errors).all() and np.median(errors / np.linalg.norm(expected, axis=1)) < 0.04
    )


@pytest.mark.exhaustive
def test_calibration_and_eval_with_conv1d_and_layer_norm(tmp_path, cli, text_file, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder, source = save_family(tmp_path, "gpt2", n_layer=1)
    save_sentencepiece(folder)
    artifact = qcompile.compile(folder, "int8", output=tmp_path / "out", method="awq", calibration=text_file)
    assert worst_error(qcompile.load(artifact).logits(TOKENS), expected_logits(source, TOKENS)) < 0.05
    report = json.loads(cli("eval", artifact, "--text", text_file, "--windows", 1, "--layers", "--json").stdout)
    assert 0.1 < sum(layer["kl_divergence"] for layer in report["layers"]) / report["kl_divergence"] < 1.5


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("minimax", {}, "recurrent layers other than"),
        ("inkling_text", {}, "unknown argument position_bias"),
        ("bloom", {}, "attention in code of its own"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "neither causal nor a sliding window"),
        ("bart", {}, "relies on the order of its tokens"),
        ("roberta", {}, "would differ from transformers'"),
    ],
)
def test_what_cannot_be_done_is_refused(tmp_path, refusal, family, changes, cause):
    assert cause in refusal(save_family(tmp_path, family, **changes)[0])


@pytest.mark.slow
def test_a_wrong_rewrite_is_caught_in_one_block_of_each_kind(tmp_path, refusal, monkeypatch):
    kinds = ["full_attention", "full_attention", "sliding_attention", "sliding_attention", "full_attention"]
    folder, _ = save_family(tmp_path, "qwen2", num_hidden_layers=5, layer_types=kinds)
    skipped, repeated_blocks = [], check._repeated_blocks

    def narrow_the_windows(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.qcompile.paged_attention.default):
            set_argument(node, "window", argument(node, "window") // 4)

    monkeypatch.setattr(fusion, "_REWRITES", (*fusion._REWRITES, narrow_the_windows))
    monkeypatch.setattr(check, "_repeated_blocks", lambda *given: skipped.append(repeated_blocks(*given)) or skipped[0])
    assert "would differ from transformers'" in refusal(folder)
    assert list(skipped[0]) == [1, 3]
