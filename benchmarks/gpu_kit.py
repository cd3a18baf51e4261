"""Pack the GPU's value tests and benchmarks into the folder KIT, which runs without the compiler's packages."""

import importlib
import io
import json
import lzma
import pickle
import shutil
import sys
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType

import click
import iree.runtime as rt
import numpy as np
import tokenizers
import torch
import transformers

import qcompile
from llama_7b import LLAMA_7B
from qcompile.compiler.backends.gpu.targets import GpuTarget
from qcompile.compiler.options.build_options import BuildRequest
from qcompile.compiler.pipelines.driver import rebuild_artifact
from qcompile.runtime.artifact.manifest import MANIFEST, RESCALING, BuildOptions, read_manifest

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tests/support"))

from on_card.checks import CASE_INDEX, EXPECTED, Answer, Expected, build_name  # noqa: E402
from on_card.weights import VECTORS  # noqa: E402
from on_card.workloads import LARGE, SMALL  # noqa: E402
from tiny import expected_logits, random_tokens, save_llama, with_stored_weights  # noqa: E402

CONTEXT = 4096
"""The context of every packed model: more than LLaMA-7B's own, so that an answer can follow 2,048 tokens."""
SHAPES = {
    LARGE: LLAMA_7B,
    SMALL: {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 24,
        "num_attention_heads": 32,
        "vocab_size": 49152,
        "tie_word_embeddings": True,
    },
}
TINY = {"hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 2, "max_position_embeddings": CONTEXT}
"""The sizes of the tiny model, whose heads are as wide as LLaMA-7B's."""
TINY_PROMPT_LENGTHS = (3, 61, 2100)
QUESTION = "Why is the sky blue?"
PART_BYTES = 50_000_000
TOLERANCE = 0.01
"""The limit on the relative L2 error in a row of logits. Kernels that sum in f16 come near half of it."""


@dataclass(frozen=True)
class Case:
    name: str
    suits: Callable[[GpuTarget], bool]
    compile: Callable[[GpuTarget], tuple]


def _suits(module: ModuleType, target: GpuTarget) -> bool:
    """Whether a build for the target has the kernels of that file's cases."""
    needs = {"tensor_core_cases": target.platform.has_tensor_cores, "coopmat_cases": bool(target.platform.matrix_size)}
    return needs.get(module.__name__, True)


def find_cases() -> Iterator[Case]:
    """Yield the kernel cases of every `tests/support/*_cases.py`."""
    for path in sorted((ROOT / "tests/support").glob("*_cases.py")):
        module = importlib.import_module(path.stem)
        for name in module.CASES:
            label = f"{path.stem.removesuffix('_cases')}: {name}"
            yield Case(label, suits=partial(_suits, module), compile=partial(module.compile_case, name))


def pack_runner(kit: Path) -> None:
    """Copy the code that the kit runs, and list its requirements."""
    no_caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "src/qcompile", kit / "qcompile", ignore=no_caches)
    shutil.copytree(ROOT / "benchmarks/on_card", kit / "on_card", ignore=no_caches)
    shutil.copy(ROOT / "benchmarks/gpu_kit_run.py", kit / "run.py")
    shutil.copy(ROOT / "tests/support/gpu_runner.py", kit)
    (kit / "requirements.txt").write_text((ROOT / "requirements-runtime.txt").read_text() + "gguf\n")


def pack_cases(folder: Path, cases: Sequence[Case], builds: Sequence[BuildOptions]) -> None:
    """Compile each case for every GPU build that it suits, and write it with its arrays."""
    folder.mkdir()
    targets = {build_name(each): GpuTarget(each.target, each.architecture) for each in builds if not each.cpu}
    index = []
    for number, case in enumerate(cases):
        click.echo(f"case {number + 1} of {len(cases)}, {case.name}", err=True)
        compiled = {name: case.compile(target) for name, target in targets.items() if case.suits(target)}
        shared = {}  # Equal arrays become one object, which pickle stores once.
        for _, script in compiled.values():
            for name, array in script.arrays.items():
                content = (array.dtype, array.shape, array.tobytes())
                script.arrays[name] = shared.setdefault(content, array)
        file = f"{number:03}.xz"
        (folder / file).write_bytes(lzma.compress(pickle.dumps(compiled)))
        index.append({"name": case.name, "file": file, "builds": list(compiled)})
    (folder / CASE_INDEX).write_text(json.dumps(index, indent=1))


def _copy_to_run(artifact: Path, folder: Path, *also_left_out: str) -> None:
    folder.mkdir(parents=True)
    for name in [MANIFEST, *read_manifest(artifact).files]:
        if not name.startswith(("ir/", RESCALING, *also_left_out)):
            shutil.copy(artifact / name, folder)


def pack_tiny_model(folder: Path, source: Path, artifact: Path, prompt_lengths: Sequence[int], rows: int = 90) -> None:
    """Copy an artifact, with transformers' logits for `rows` tokens and its greedy answers to random prompts."""
    _copy_to_run(artifact, folder)
    reference = with_stored_weights(source, artifact)

    def greedy_answer(prompt: list[int]) -> Answer:
        tokens = list(prompt)
        for _ in range(8):
            logits = expected_logits(reference, tokens)[len(prompt) - 1 :]
            tokens.append(int(logits[-1].argmax()))
        return Answer(prompt=prompt, tokens=tokens[len(prompt) :], logits=logits)

    answers = [greedy_answer(random_tokens(length, seed=length)) for length in prompt_lengths]
    tokens = random_tokens(rows)
    expected = Expected(tokens, expected_logits(reference, tokens), tolerance=TOLERANCE, answers=answers)
    (folder / EXPECTED).write_bytes(pickle.dumps(expected))


def pack_real_model(parts: Path, artifact: Path, reference: Path, new_tokens: int = 48) -> None:
    """Write an artifact in parts, with the logits and the answer that it must give for a question.

    Those come from `reference`, which has the same weights on the CPU's reference path.
    """
    model = qcompile.load(reference, device="cpu")
    prompt = list(model._instance.jobs.encoder.encode(QUESTION, False, None).tokens)
    answer = model.generate(prompt, new_tokens, temperature=0, repetition_penalty=1, ignore_eos=True).tokens
    logits = model.logits(prompt + answer).astype(np.float16)
    answers = [Answer(prompt=prompt, tokens=answer, logits=logits[len(prompt) - 1 : -1])]
    expected = Expected(prompt + answer, logits, tolerance=TOLERANCE, answers=answers, question=QUESTION)

    content = io.BytesIO()
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(fileobj=content, mode="w") as archive:
        folder = Path(scratch, "artifact")
        _copy_to_run(artifact, folder)
        (folder / EXPECTED).write_bytes(pickle.dumps(expected))
        archive.add(folder, ".")
    compressed = zlib.compress(content.getbuffer(), level=1)
    parts.mkdir(parents=True)
    for number, start in enumerate(range(0, len(compressed), PART_BYTES), 1):
        (parts / f"part-{number:03}").write_bytes(compressed[start : start + PART_BYTES])


def pack_shape(folder: Path, artifact: Path) -> None:
    """Copy an artifact without its matrices, which are generated on arrival."""
    manifest = read_manifest(artifact)
    weights = artifact / manifest.builds[0].weights
    _copy_to_run(artifact, folder, weights.name)
    index = rt.ParameterIndex()
    index.load(str(weights))
    matrices = {layer.name for layer in manifest.model.layers}
    vectors = {
        name: np.fromfile(weights, np.uint8, entry.length, offset=entry.file_storage[1])
        for name, entry in index.items()
        if name not in matrices
    }
    np.savez(folder / VECTORS, **vectors)


def compile_shape(sizes: dict, output: Path, **options: object) -> Path:
    """Compile a random Llama whose layers share their tensors, to save memory. It has a word for each token."""
    config = transformers.LlamaConfig.from_dict(sizes | {"max_position_embeddings": CONTEXT})
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    torch.manual_seed(0)
    by_shape = {}
    tensors = {}
    for name, tensor in model.state_dict().items():
        if tensor.shape not in by_shape:
            mean = 1 if tensor.ndim == 1 else 0  # The vectors are the norms' weights.
            by_shape[tensor.shape] = (torch.randn(tensor.shape) * 0.02 + mean).half()
        tensors[name] = by_shape[tensor.shape]
    model.load_state_dict(tensors, assign=True)

    words = {f"▁w{token}": token for token in range(config.vocab_size)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="▁w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.decoder = tokenizers.decoders.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    return qcompile.compile(model, tokenizer=tokenizer, output=output, **options)


def _megabytes(folder: Path) -> str:
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    return f"{folder}: {size / 1e6:.1f} MB"


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("kit", type=click.Path(path_type=Path))
@click.option("--target-arch", help="As for `qcompile compile`.  [default: its default builds]")
@click.option("--artifact", type=click.Path(exists=True, path_type=Path), help="Time its shape, and not LLaMA-7B's.")
@click.option("--real", "real_parts", type=click.Path(path_type=Path), help="Also pack a real model, in this folder.")
@click.option("--real-model", default="smollm2-135m", help="The model for --real.")
@click.option("--work", type=click.Path(path_type=Path), default="artifacts/benchmarks", help="For the artifacts.")
def main(
    kit: Path, target_arch: str | None, artifact: Path | None, real_parts: Path | None, real_model: str, work: Path
) -> None:
    for folder in (kit, real_parts):
        if folder and folder.exists():
            raise click.UsageError(f"{folder} exists. Name a new folder")
    options = {"target": "cuda,vulkan", "target_arch": target_arch}

    def with_todays_kernels(compile: Callable[..., Path], name: str) -> Path:
        """Compile an artifact, or rebuild one that exists: it counts as up to date even if the kernels changed."""
        output = work / f"{name}-gpus"
        before = _written_at(output)
        compile(output=output, **options)
        if _written_at(output) == before:
            rebuild_artifact(output, BuildRequest(**options))
        return output

    try:
        with tempfile.TemporaryDirectory() as scratch:
            source = save_llama(Path(scratch, "model"), **TINY)
            tiny = qcompile.compile(source, output=Path(scratch, "artifact"), **options)
            pack_runner(kit)
            pack_tiny_model(kit / "tiny", source, tiny, TINY_PROMPT_LENGTHS)
        pack_cases(kit / "cases", list(find_cases()), read_manifest(kit / "tiny").build_options)
        for name, sizes in SHAPES.items():
            given = artifact if name == LARGE else None
            pack_shape(kit / "shapes" / name, given or with_todays_kernels(partial(compile_shape, sizes), name))
        click.echo(_megabytes(kit))
        if real_parts:
            name = Path(real_model).name
            reference = qcompile.compile(real_model, kernels="reference", output=work / f"{name}-reference")
            pack_real_model(real_parts, with_todays_kernels(partial(qcompile.compile, real_model), name), reference)
            click.echo(_megabytes(real_parts))
    except qcompile.QcompileError as error:
        raise click.ClickException(str(error)) from error


def _written_at(artifact: Path) -> int | None:
    return (artifact / MANIFEST).stat().st_mtime_ns if (artifact / MANIFEST).exists() else None


if __name__ == "__main__":
    main()
