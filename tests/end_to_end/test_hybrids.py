"""Families with recurrent layers, sinks, shared KV, windows or a wrapper, against transformers."""

import msgspec
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import qcompile
from families import save_family
from qcompile.runtime.artifact.manifest import read_manifest
from qcompile.runtime.artifact.paging import CacheShape, cache_bytes
from qcompile.runtime.artifact.state_sizes import state_sizes
from qcompile.runtime.artifact.step import PAGES, WINDOW_PAGES, kv_cache_spec
from qcompile.runtime.engine.loop import room_for_draft_tokens
from tiers import exhaustive, slow
from tiny import expected_logits, logits_in_chunks, random_tokens, with_stored_weights

LONG = {"max_position_embeddings": 4096}
"""Enough for the windows to get a pool of their own."""
FAMILIES = (
    *("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "lfm2", "granitemoehybrid", "nemotron_h", "falcon_h1"),
    *("mamba", "mamba2", "jamba", "gpt_oss", "gemma3n_text", "gemma4_text", "mistral3"),
)
TOKENS = random_tokens(140)
ON_THE_TUNED_KERNELS = {
    "matmul",
    "paged_attention",
    "causal_convolution",
    "gated_delta_rule",
    "mamba1_scan",
    "mamba2_scan",
}


def logits_in_a_mixed_batch(model, sequences):
    """Run a sequence that decodes, one in chunks and one whole, in the same steps."""
    engine = model._instance.engine
    jobs = [model._instance.jobs.scoring(tokens) for tokens in sequences]
    for job in jobs:
        job.horizon = 0
        engine.add(job)
    jobs[0].horizon = len(sequences[0]) - 3
    while not all(job.done for job in jobs):
        engine.step()
        for job, rows in zip(jobs, (1, 9, 200), strict=True):
            job.horizon += rows
    return [job.logits for job in jobs]


def family_cases():
    for family in FAMILIES:
        for precision in ("fp32", "int4"):
            for target in ("llvm-cpu", "vulkan"):
                is_in_ci = (family, precision, target) == ("gemma4_text", "fp32", "llvm-cpu")
                yield (slow if is_in_ci else exhaustive)(family, precision, target)


@pytest.mark.parametrize(("family", "precision", "target"), list(family_cases()))
def test_chunks_decode_and_a_mixed_batch(tmp_path, gpu_of, family, precision, target):
    """At int4 the CPU rounds activations too, and a token whose experts nearly tie may go to others."""
    folder, source = save_family(tmp_path, family, **LONG)
    on_gpu = target != "llvm-cpu"
    artifact = qcompile.compile(folder, precision, target, tmp_path / "out", target_arch="generic" if on_gpu else None)
    if precision != "fp32":
        source = with_stored_weights(folder, artifact)
    model = qcompile.load(artifact, threads=1, device=gpu_of(target).name if on_gpu else None)
    text = TOKENS[:70] if on_gpu else TOKENS  # A software device is slow.
    others = [text[:20], text[::-4], text[50:90]]

    found = [logits_in_chunks(model, text, 50), logits_in_chunks(model, text[:4], 1)]
    found += logits_in_a_mixed_batch(model, others)
    for logits, tokens in zip(found, [text, text[:4], *others], strict=True):
        expected = expected_logits(source, tokens)
        errors = np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)
        assert errors.max() < 1e-4 if precision == "fp32" else np.median(errors) < (0.01 if on_gpu else 0.1)
    if not on_gpu:
        np.testing.assert_array_equal(found[1], found[0][:4])
        np.testing.assert_array_equal(found[2], found[0][:20])
    assert ON_THE_TUNED_KERNELS.isdisjoint(read_manifest(artifact).builds[0].generated_ops)


@pytest.mark.exhaustive
def test_an_omni_model_compiles_without_the_parts_that_speak(tmp_path, caplog):
    folder, source = save_family(tmp_path, "qwen2_5_omni_thinker")
    path = folder / "model.safetensors"
    tensors = {f"thinker.{name}": tensor for name, tensor in safetensors.torch.load_file(path).items()}
    safetensors.torch.save_file(tensors | {"talker.codec_head.weight": torch.zeros(4, 4)}, path)
    transformers.Qwen2_5OmniConfig(thinker_config=source.config.to_dict()).save_pretrained(folder)

    model = qcompile.load(qcompile.compile(folder, "fp32", output=tmp_path / "out"))
    np.testing.assert_allclose(model.logits(TOKENS), expected_logits(source, TOKENS), atol=1e-3)
    assert "the parts for images and audio are left out" in caplog.text
    assert "has no use" not in caplog.text


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["qwen3_5_text", "mamba", "falcon_h1", "kimi_linear", "gpt_oss", "gemma4_text"])
def test_the_reference_path(tmp_path, family):
    folder, source = save_family(tmp_path, family, **LONG)
    model = qcompile.load(qcompile.compile(folder, "fp32", output=tmp_path / "out", kernels="reference"), threads=1)
    np.testing.assert_allclose(logits_in_chunks(model, TOKENS, 50), expected_logits(source, TOKENS), atol=1e-3)


@pytest.mark.parametrize(
    ("family", "target"),
    [
        ("lara_mini", "llvm-cpu"),  # It has the delta rule and a window.
        *(exhaustive(family, "llvm-cpu") for family in ("granitemoehybrid", "mamba")),
        *(exhaustive("lara_mini", target) for target in ("vulkan", "cuda")),
    ],
)
def test_greedy_text_depends_on_nothing_that_the_engine_does(tmp_path, gpu_of, cuda_arch, family, target):
    folder, source = save_family(tmp_path, family, **LONG)
    architecture = {"vulkan": "generic", "cuda": cuda_arch}.get(target)
    artifact = qcompile.compile(folder, "fp32", target, tmp_path / "out", target_arch=architecture)
    options = {"threads": 1, "device": architecture and gpu_of(target).name}
    settings = {"max_new_tokens": 20 if architecture else 70, "ignore_eos": True}

    def assert_greedy(prompt, result):
        logits = expected_logits(source, prompt + result.tokens)[len(prompt) - 1 : -1]
        assert result.tokens == logits.argmax(1).tolist()

    def draft(jobs, _):
        """Propose two right tokens, and then a wrong one."""
        for job in jobs:
            job.draft_tokens = [*first.tokens[len(job.tokens) - len(TOKENS) :][:2], 0][: room_for_draft_tokens(job)]

    model = qcompile.load(artifact, **options)
    first = model.generate(TOKENS, **settings, speculate=False)
    assert_greedy(TOKENS, first)
    model._instance.engine.draft = draft
    drafted = model.generate(TOKENS, **settings)
    assert drafted.tokens == first.tokens and 0 < drafted.accepted_tokens < drafted.guessed_tokens
    model._instance.engine.draft = None

    next_turn = [*TOKENS, *first.tokens, 9, 9]
    prompts = [next_turn, TOKENS, TOKENS, [*TOKENS[:100], 8]]
    results = model.generate(prompts, **settings)
    for prompt, result in zip(prompts, results, strict=True):
        assert_greedy(prompt, result)
    assert [result.cached_tokens for result in results] == [len(next_turn) - 3, 128, 128, 64]

    small = qcompile.load(artifact, context=256, **options)
    prompts = [TOKENS[:60], TOKENS[80:]]
    for prompt, result in zip(prompts, small.generate(prompts, **settings), strict=True):
        assert_greedy(prompt, result)
    assert architecture or small._instance.engine.scheduler.preemptions


def test_a_gemma_3_shape_holds_under_a_third_of_its_kv_cache(tiny_artifact):
    """Those of 1B, 4B, 12B and 27B, at 16,384 tokens. Every sixth layer sees the whole context."""
    manifest = read_manifest(tiny_artifact)
    cache = CacheShape(heads=1, head_size=256, format="fp16")
    for layers, window in ((26, 512), (34, 1024), (48, 1024), (62, 1024)):
        windows = [0 if layer % 6 == 5 else window for layer in range(layers)]
        state = [kv_cache_spec("cache", cache, 0, WINDOW_PAGES if each else PAGES) for each in windows]
        shaped = msgspec.structs.replace(
            manifest,
            step=msgspec.structs.replace(manifest.step, state=state),
            model=msgspec.structs.replace(manifest.model, windows=windows),
        )
        assert shaped.state_bytes(state_sizes(shaped, 16384, 16384)) < cache_bytes([cache] * layers, 256) / 3
