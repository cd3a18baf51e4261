"""Packs the GPU value tests and a benchmark into a folder that runs with the runtime's packages alone."""

import lzma
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import click
import iree.runtime as rt
import numpy as np

import qcompile
from costs import write_llama_7b
from qcompile.compiler.gpu.targets import GpuTarget
from qcompile.runtime.manifest import MANIFEST, read_manifest

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tests"))

from gpu_cases import CASES, compile_case  # noqa: E402
from tiny import expected_logits, random_tokens, save_llama, with_stored_weights  # noqa: E402


def pack_runner(kit: Path) -> None:
    shutil.copytree(ROOT / "src/qcompile", kit / "qcompile", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "benchmarks/gpu_kit_run.py", kit / "run.py")
    shutil.copy(ROOT / "tests/gpu_runner.py", kit)
    shutil.copy(ROOT / "requirements-runtime.txt", kit)


def pack_cases(folder: Path, names: list[str], targets: list[GpuTarget]) -> None:
    """The targets of a case share its arrays, so they are compressed together."""
    folder.mkdir()
    for at, name in enumerate(names):
        builds = {target.name: compile_case(name, target) for target in targets}
        (folder / f"{at:02}.xz").write_bytes(lzma.compress(pickle.dumps((name, builds))))


def pack_tiny_model(folder: Path, source: Path, artifact: Path) -> None:
    shutil.copytree(artifact, folder, ignore=shutil.ignore_patterns("ir"))
    tokens = random_tokens(90)
    np.savez(folder / "expected", tokens=tokens, logits=expected_logits(with_stored_weights(source, artifact), tokens))


def pack_without_matrices(folder: Path, artifact: Path) -> None:
    manifest, index = read_manifest(artifact), rt.ParameterIndex()
    folder.mkdir()
    unwanted = ("ir/", manifest.builds[0].weights, "rescaling")
    for name in [MANIFEST, *(name for name in manifest.files if not name.startswith(unwanted))]:
        shutil.copy(artifact / name, folder)
    index.load(str(weights := artifact / manifest.builds[0].weights))
    matrices = {layer.name for layer in manifest.model.layers}
    others = {
        name: np.fromfile(weights, np.uint8, entry.length, offset=entry.file_storage[1])
        for name, entry in index.items()
        if name not in matrices
    }
    np.savez(folder / "others", **others)


@click.command(help=__doc__)
@click.argument("kit", type=click.Path(path_type=Path))
@click.option("--target-arch", default="sm_80", show_default=True)
@click.option("--artifact", type=click.Path(exists=True, path_type=Path), help="Time its shape, and not LLaMA-7B's.")
@click.option("--work", type=click.Path(path_type=Path), default="artifacts/benchmarks", show_default=True)
def main(kit: Path, target_arch: str, artifact: Path | None, work: Path) -> None:
    if kit.exists():
        raise click.UsageError(f"{kit} exists. Name a new folder")
    options = {"target": "cuda,vulkan", "target_arch": target_arch}
    with tempfile.TemporaryDirectory() as scratch:
        source = save_llama(Path(scratch, "model"), max_position_embeddings=2048)
        tiny = qcompile.compile(source, output=Path(scratch, "artifact"), **options)
        if not artifact:
            write_llama_7b(work / "llama-7b-shape")
            artifact = qcompile.compile(work / "llama-7b-shape", output=work / "llama-7b-shape-int4-gpus", **options)
        targets = [GpuTarget(each.target, each.architecture) for each in read_manifest(tiny).build_options]
        pack_runner(kit)
        pack_tiny_model(kit / "tiny", source, tiny)
    pack_cases(kit / "cases", list(CASES), targets)
    pack_without_matrices(kit / "shape", artifact)
    click.echo(f"{kit}: {sum(path.stat().st_size for path in kit.rglob('*') if path.is_file()) / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
