"""Writes the fixtures of the qcompile that is imported, beside this script. See README.md."""

import contextlib
import json
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from interface import describe

import cuda_emulator
import qcompile
from qcompile.runtime.artifact.manifest import FORMAT_VERSION
from qcompile.runtime.devices.gpus import find_gpus
from tiny import (
    expected_logits,
    load_transformers,
    random_tokens,
    save_llama,
    save_sentencepiece,
    with_stored_weights,
    worst_error,
)

HERE = Path(__file__).resolve().parent
BUILDS = {"target": "llvm-cpu,cuda,vulkan", "target_cpu": "avx2"}
TOLERANCES = {"cpu": 0.08, "cuda": 0.005, "vulkan": 0.005}
"""Against transformers. The CPU's kernels round their inputs to int8."""

TOKENS = random_tokens(70)
PLAIN = {"max_new_tokens": 6, "ignore_eos": True}
REQUESTS = {
    "greedy, across a page's end": {"prompt": TOKENS[:61], **PLAIN},
    "greedy chat": {"prompt": [{"role": "user", "content": "Name an object."}], **PLAIN},
    "top-k": {"prompt": TOKENS[61:65], "temperature": 0.7, "top_k": 4, "seed": 1, **PLAIN},
    "top-p": {"prompt": TOKENS[65:], "temperature": 0.2, "top_p": 0.8, "seed": 2, **PLAIN},
}
SUITE = {"seed": 1, "runs": 2, "categories": {"chat": {"prompts": ["Name an object."], "max_new_tokens": 4}}}


def make_model(source, folder):
    """It is compiled from memory, since the manifest would name a source folder by its absolute path."""
    save_llama(source, eos_token_id=[2, 7], max_position_embeddings=2048)
    save_sentencepiece(source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = load_transformers(source)
    model.name_or_path = model.config.name_or_path = ""
    artifact = qcompile.compile(model, tokenizer=tokenizer, output=folder / "model", **BUILDS)

    reference = with_stored_weights(source, artifact)
    logits = {"transformers": expected_logits(reference, TOKENS)}
    answers = {}
    for device, tolerance in TOLERANCES.items():
        loaded = qcompile.load(artifact, device=device)
        found = loaded.logits(TOKENS)
        assert worst_error(found, logits["transformers"]) < tolerance, device
        if device == "cpu":
            logits[device] = found
        answers[device] = {name: checked_answer(loaded, each, reference, tokenizer) for name, each in REQUESTS.items()}

    np.savez(folder / "logits", tokens=TOKENS, **{name: each.astype(np.float16) for name, each in logits.items()})
    write_json(folder / "answers.json", {"requests": REQUESTS, "answers": answers})


def checked_answer(model, request, reference, tokenizer):
    """Each token must be one that transformers could have picked with the same settings, or nearly tie with one."""
    (result,) = model.generate([request])
    prompt = request["prompt"]
    if isinstance(prompt[0], dict):
        prompt = list(tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=True)["input_ids"])
    assert result.prompt_tokens == len(prompt)

    logits = torch.from_numpy(expected_logits(reference, prompt + result.tokens)[len(prompt) - 1 : -1])
    if "top_p" in request:
        scores = transformers.TopPLogitsWarper(request["top_p"])(None, logits / request["temperature"])
    else:
        scores = transformers.TopKLogitsWarper(request.get("top_k", 1))(None, logits)
    slack = 2 * TOLERANCES[model.device.partition(":")[0]] * logits.std()
    for row, is_allowed, token in zip(logits, scores.isfinite(), result.tokens, strict=True):
        assert row[token] >= row[is_allowed].min() - slack, request
    if "seed" in request:
        assert result.tokens != scores.argmax(-1).tolist(), "this answer would not tell sampling from greedy decoding"
    return {"tokens": result.tokens, "text": result.text, "prompt_tokens": result.prompt_tokens}


def make_module(folder):
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.GELU(), torch.nn.Linear(128, 10))
    dynamic_shapes = ({0: torch.export.Dim("batch")},)
    rows = torch.randn(40, 64)
    qcompile.compile_module(module, (rows[:4],), dynamic_shapes=dynamic_shapes, output=folder / "module", **BUILDS)

    outputs = {"torch": module(rows).detach().numpy()}
    for device in TOLERANCES:
        outputs[device] = qcompile.load(folder / "module", device=device)(rows.numpy())
        assert worst_error(outputs[device], outputs["torch"]) < 0.03, device
    np.savez(folder / "module", rows=rows.numpy(), **outputs)


def make_reports(folder):
    """What `bench` and `inspect` print as JSON, and the finished result that a suite keeps."""
    write_json(folder / "suite.json", SUITE)
    commands = {
        "bench.json": ["bench", "model", "--suite", "suite.json", "--device", "cpu", "--threads", "1"],
        "inspect-model.json": ["inspect", "model"],
        "inspect-module.json": ["inspect", "module"],
    }
    for name, arguments in commands.items():
        command = [sys.executable, "-m", "qcompile", *arguments, "--json"]
        (folder / name).write_bytes(subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE).stdout)


def write_json(path, content):
    path.write_text(json.dumps(content, indent=1) + "\n")


def write_archive(path, folder, local_paths):
    """Its files have no owner and no date, and name none of the `local_paths`."""
    with tarfile.open(path, "w:xz", preset=9) as archive:
        for file in sorted(folder.rglob("*")):
            if file.is_file() and not file.name.startswith("."):
                assert not any(str(each).encode() in file.read_bytes() for each in local_paths), file
                entry = tarfile.TarInfo(str(file.relative_to(folder)))
                entry.size = file.stat().st_size
                with file.open("rb") as content:
                    archive.addfile(entry, content)


def main():
    archive = HERE / f"format-{FORMAT_VERSION}.tar.xz"
    if archive.exists():
        sys.exit(f"{archive} exists. If it has not been released, delete it first")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        folder = scratch / "fixtures"
        folder.mkdir()
        try:
            find_gpus("cuda")
        except qcompile.DeviceError:
            cuda_emulator.install(scratch)
        with contextlib.chdir(scratch):
            make_model(scratch / "source", folder)
            make_module(folder)
            make_reports(folder)
        interface = describe(*(qcompile.load(folder / each, device="cpu") for each in ("model", "module")))
        write_json(HERE / f"format-{FORMAT_VERSION}.json", interface)
        write_archive(archive, folder, [scratch, sys.prefix, sys.base_prefix + "/lib", Path(qcompile.__file__).parent])
    print(f"{archive}: {archive.stat().st_size / 1e3:.0f} kB")


if __name__ == "__main__":
    main()
