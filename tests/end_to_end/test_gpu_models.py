"""Compiled random Llamas on a GPU, against transformers."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import cuda_emulator
import qcompile
from kernel_harness import validate_spirv
from qcompile.bench import measure
from qcompile.bench.energy import EnergyMeter
from qcompile.bench.workload import Workload
from qcompile.runtime.artifact.manifest import GPU_TARGETS, read_manifest
from qcompile.runtime.devices.gpu_memory import GpuMemory
from qcompile.runtime.runners.gpu import GpuStep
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


def test_tokens_are_picked_on_the_device_and_steps_are_queued_ahead(model, source, monkeypatch):
    steps, submit = [], GpuStep.submit

    def watched(step, batch, choices, fetched_rows):
        steps.append((min(batch.tokens) < 0, fetched_rows))
        return submit(step, batch, choices, fetched_rows)

    monkeypatch.setattr(GpuStep, "submit", watched)
    requests = [{"prompt": TOKENS[at : at + 2], "temperature": 5, "top_k": 3, "seed": at} for at in range(2)]
    results = model.generate(requests, 6, ignore_eos=True, speculate=False)
    assert steps == [(False, 0)] + [(True, 0)] * 5
    ranks = []
    for request, result in zip(requests, results, strict=True):
        logits = expected_logits(source, request["prompt"] + result.tokens)[1:-1]
        ranks += [(row > row[token]).sum() for row, token in zip(logits, result.tokens, strict=True)]
    assert set(ranks) == {0, 1, 2}


def test_a_seed_repeats_its_text_beside_a_job_that_fetches_logits(model):
    request = {"prompt": TOKENS[:2], "temperature": 1, "top_k": 8, "top_p": 0.9, "seed": 3}
    alone, other_seed = (model.generate([request | {"seed": seed}], 5)[0] for seed in (3, 4))
    biased, beside = model.generate([{"prompt": TOKENS[5:6], "logit_bias": {33: 100}}, request], 5)
    assert alone.tokens == beside.tokens != other_seed.tokens
    assert biased.tokens == [33] * 5


def test_formats_are_enforced_on_the_device_even_on_draft_tokens(model):
    requests = [{"prompt": "x", "regex": "(ab-){3}[0-9]"}, {"prompt": "y", "regex": "[A-F]{4}", "temperature": 1}]
    results = model.generate(requests, 20, raw=True, seed=0)
    for request, result in zip(requests, results, strict=True):
        assert re.fullmatch(request["regex"], result.text)
    assert results[0].guessed_tokens


def test_an_interruption_as_a_step_is_submitted_changes_no_later_answer(model, monkeypatch):
    answer = partial(model.generate, TOKENS[:2], 5, temperature=1, top_k=8, seed=0, ignore_eos=True)
    expected, submit = answer().tokens, GpuMemory.submit

    def interrupted(memory, commands):
        submit(memory, commands)
        raise KeyboardInterrupt

    stream = model.stream(TOKENS[4:6], 50, ignore_eos=True)
    next(stream)
    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        patches.setattr(GpuMemory, "submit", interrupted)
        list(stream)
    assert answer().tokens == expected


def test_another_thread_can_run_steps(model, gpu_artifact, source):
    """As the server's does. A CUDA context is current only in the threads that ask for it."""
    fresh = qcompile.load(gpu_artifact, device=model.device)
    with ThreadPoolExecutor(1) as thread:
        tokens = thread.submit(fresh.generate, TOKENS[:2], 4, ignore_eos=True).result().tokens
    assert tokens == expected_logits(source, TOKENS[:2] + tokens)[1:-1].argmax(-1).tolist()


def test_bench_queues_steps_ahead_as_generate_does(model, gpu_artifact, monkeypatch):
    workload = Workload(prompt_tokens=2, new_tokens=5, depth=0, batch=1, threads=1, runs=1, device=model.device)
    plan = workload.plan(gpu_artifact, read_manifest(gpu_artifact))
    subject, ahead, submit = measure._Artifact(plan), [], GpuStep.submit
    monkeypatch.setattr(
        GpuStep, "submit", lambda step, batch, *rest: (ahead.append(batch.tokens[0] < 0), submit(step, batch, *rest))[1]
    )
    run = measure._time_batch(subject, plan.batches(subject.jobs)[0], 0, EnergyMeter())
    assert (ahead, run.decoded_tokens, len(run.step_s)) == ([False, False, True, True, True], 4, 4)


@pytest.fixture
def driver_calls(gpu_of):
    """Counts what the emulated driver does during a call."""
    gpu_of("cuda")
    if cuda_emulator.counters() is None:
        pytest.skip("only the emulator counts its calls")

    def count(function, *arguments, **settings):
        before = cuda_emulator.counters()
        function(*arguments, **settings)
        return cuda_emulator.counters() - before

    return count


@pytest.mark.parametrize("sequences", [1, 3])
def test_decoding_replays_cuda_graphs(gpu_artifact, driver_calls, sequences):
    model = qcompile.load(gpu_artifact, device="cuda")
    prompts = [TOKENS[at : at + 2] for at in range(sequences)]
    plain = {"ignore_eos": True, "speculate": False}
    first = driver_calls(model.generate, prompts, 8, **plain)
    assert (first["graphs_instantiated"], first["graphs_launched"]) == (2, 5)
    again = driver_calls(model.generate, [prompt[1:] for prompt in prompts], 4, temperature=1, top_p=0.9, **plain)
    assert again == {"graphs_launched": 4}
    assert "graphs_instantiated" not in driver_calls(model.generate, TOKENS[20:25], 1)


def test_cuda_graphs_can_be_turned_off(gpu_artifact, driver_calls, monkeypatch):
    monkeypatch.setenv("QCOMPILE_CUDA_GRAPHS", "0")
    calls = driver_calls(qcompile.load(gpu_artifact, device="cuda").generate, TOKENS[:1], 6, speculate=False)
    assert calls["kernels_launched_singly"] and not calls["graphs_launched"]


def test_logits_that_are_not_finite(model, gpu_artifact, tmp_path):
    artifact = shutil.copytree(gpu_artifact, tmp_path / "artifact")
    np.memmap(artifact / "weights.irpa", np.float32, "r+", offsets(artifact)["model.norm.weight"], 1)[0] = np.nan
    with pytest.raises(qcompile.GenerationError, match="non-finite"):
        qcompile.load(artifact, device=model.device).generate(TOKENS[:1], 2)


ODD = {"hidden_size": 72, "intermediate_size": 100, "head_dim": 22, "num_hidden_layers": 1, "attention_bias": True}
MIXED = {"gate_proj": "fp8", "o_proj": "w8a8", "q_proj": "bf16", "k_proj": "fp16", "v_proj": "int4"}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({"precision": "nf4", "layers": MIXED, "kernels": "reference"}, "reference linalg"),
        ({"precision": "fp32"}, "8 of 8 matmuls but not in attention"),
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


@pytest.mark.exhaustive
def test_a_step_that_cannot_be_recorded_runs_with_a_warning(tiny_model, source, tmp_path, gpu_of, caplog):
    flags = ["--iree-hal-indirect-command-buffers=true"]
    artifact = qcompile.compile(
        tiny_model, target="cuda", target_arch="sm_60", iree_flags=flags, output=tmp_path / "out"
    )
    caplog.clear()
    tokens = qcompile.load(artifact, device=gpu_of("cuda").name).generate(TOKENS[:2], 3, ignore_eos=True).tokens
    assert "the host picks each token" in caplog.text
    assert tokens == expected_logits(source, TOKENS[:2] + tokens)[1:-1].argmax(-1).tolist()
