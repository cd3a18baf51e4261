"""Compiled random Llamas on a GPU, against transformers."""

import shutil

import numpy as np
import pytest

import qcompile
from kernel_harness import validate_spirv
from qcompile.compiler.gpu.targets import GpuTarget
from qcompile.compiler.tools import run_tool
from qcompile.runtime.gpu_memory import GpuMemory
from qcompile.runtime.manifest import GPU_TARGETS, read_manifest
from tiny import expected_logits, logits_in_chunks, offsets, random_tokens, save_llama, with_stored_weights, worst_error

TOKENS = random_tokens(90)


@pytest.fixture(scope="module", params=GPU_TARGETS)
def model(request, gpu_artifact, gpu_of):
    return qcompile.load(gpu_artifact, device=gpu_of(request.param).name)


@pytest.fixture(scope="module")
def source(tiny_model, gpu_artifact):
    return with_stored_weights(tiny_model, gpu_artifact)


def test_prefill_and_decode(model, source):
    """Steps of 90 rows, of 11 and of 1 use the three entry points. The last two go on past a page."""
    expected = expected_logits(source, TOKENS)
    for rows, length in ((256, 90), (11, 77), (1, 68)):
        assert worst_error(logits_in_chunks(model, TOKENS[:length], rows), expected[:length]) < 0.005


def test_a_batch_of_greedy_and_sampled_answers(model, source):
    prompts = [TOKENS[:70], TOKENS[70:73], TOKENS[73:]]
    for requests in (prompts, [*prompts, {"prompt": TOKENS[:5], "temperature": 1}]):
        results = model.generate(requests, 5, ignore_eos=True)
        for prompt, result in zip(prompts, results, strict=False):
            expected = expected_logits(source, prompt + result.tokens)[len(prompt) - 1 : -1]
            assert result.tokens == expected.argmax(-1).tolist()


def test_decoding_goes_on_after_a_long_prompt_has_moved_the_inputs(model, gpu_artifact, source):
    step = qcompile.load(gpu_artifact, device=model._instance.placement.gpu.name)._instance.step
    step([7], [0], [0], [[0]], [0])
    step(TOKENS[:40], range(40), [0] * 40, [[1]], [39])
    found = step(TOKENS[40:41], [40], [0], [[1]], [0])
    assert worst_error(found, expected_logits(source, TOKENS)[40:41]) < 0.005


def test_a_start_that_ends_inside_a_page_is_copied(model, source):
    start, end = random_tokens(66, 7), TOKENS[:2]
    model.generate(start, 1)
    result = model.generate(start[:40] + end, 5, ignore_eos=True)
    expected = expected_logits(source, start[:40] + end + result.tokens)[41:-1]
    assert (result.cached_tokens, result.tokens) == (40, expected.argmax(-1).tolist())


def test_a_greedy_step_moves_one_token_and_its_position(model, monkeypatch):
    moved, write, read = [], GpuMemory.write, GpuMemory.read

    def counted_write(memory, copies):
        moved.append(sum(array.nbytes for _, array in copies))
        write(memory, copies)

    monkeypatch.setattr(GpuMemory, "write", counted_write)
    monkeypatch.setattr(GpuMemory, "read", lambda memory, view: (moved.append(view.byte_length), read(memory, view))[1])
    model.generate(TOKENS[:3], 5, ignore_eos=True)
    assert len(moved) == 10 and max(moved[4::2]) <= 8 and moved[1::2] == [4] * 5


@pytest.mark.parametrize("target", [pytest.param("cuda", marks=pytest.mark.exhaustive), "vulkan"])
def test_one_row_reuses_its_command_buffer(gpu_artifact, target):
    """IREE records a reusable one at load, in an initializer, and any other in the entry point."""
    build = read_manifest(gpu_artifact).build_for(target, gpu_artifact)
    flags = [*GpuTarget(target, build.options.architecture).iree_flags, "--verify=false", "--compile-to=hal"]
    functions = run_tool("iree-compile", (gpu_artifact / build.compiled_ir).read_text(), flags).split("  util.func ")
    (decode,) = (each for each in functions if each.startswith("public @decode("))
    assert "hal.device.queue.execute.indirect" in decode and "hal.command_buffer.create" not in decode


def test_logits_that_are_not_finite(model, gpu_artifact, tmp_path):
    artifact = shutil.copytree(gpu_artifact, tmp_path / "artifact")
    np.memmap(artifact / "weights.irpa", np.float32, "r+", offsets(artifact)["model.norm.weight"], 1)[0] = np.nan
    with pytest.raises(qcompile.GenerationError, match="non-finite"):
        qcompile.load(artifact, device=model.device).generate(TOKENS[:1], 2)


ODD = {"hidden_size": 72, "intermediate_size": 100, "head_dim": 22, "num_hidden_layers": 1, "attention_bias": True}
MIXED = {"gate_proj": "fp8", "o_proj": "w8a8", "q_proj": "bf16", "k_proj": "fp16", "v_proj": "int4"}


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({"precision": "nf4", "layers": MIXED, "kernels": "reference"}, "reference linalg"),
        pytest.param({"precision": "fp32"}, "8 of 8 matmuls but not in attention", marks=pytest.mark.exhaustive),
    ],
    ids=["reference", "tuned"],
)
def test_the_reference_path_runs_every_format_and_shows(tmp_path, cli, gpu_of, options, shown):
    """A head of 22 bytes does not fill whole words, so even a tuned build leaves its attention to IREE."""
    folder = save_llama(tmp_path / "model", **ODD)
    options = options | {
        "target": "cuda,vulkan",
        "target_arch": "sm_60,generic",
        "kv_cache": "int8",
        "dump_executables": True,
    }
    validate_spirv(artifact := qcompile.compile(folder, output=tmp_path / "out", **options))
    expected = expected_logits(with_stored_weights(folder, artifact), TOKENS[:70])
    assert cli("inspect", artifact).stdout.count(shown) == 2
    for target in GPU_TARGETS:
        model = qcompile.load(artifact, device=gpu_of(target).name)
        assert worst_error(logits_in_chunks(model, TOKENS[:70], 23), expected) < 0.03
