"""Checks the GPU's values, and then times it on generated weights. Any other options go to `qcompile bench`."""

import lzma
import pickle
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import click
import iree.runtime as rt
import msgspec
import numpy as np

import qcompile
from gpu_runner import run_script
from qcompile.cli import main as qcompile_command
from qcompile.compiler.layout import ROW_PADDING, PackedMatrix, QuantizedWeight, pack_float, pack_quantized
from qcompile.runtime.gpus import Gpu
from qcompile.runtime.manifest import file_sizes, read_manifest
from qcompile.runtime.placement import place

KIT = Path(__file__).parent


def check_model(gpu: Gpu, rows: int) -> None:
    model, expected = qcompile.load(KIT / "tiny", device=gpu.name), np.load(KIT / "tiny/expected.npz")
    model._instance.engine.rows_per_step = rows
    error = np.linalg.norm(model.logits(expected["tokens"]) - expected["logits"], axis=-1)
    np.testing.assert_array_less(error / np.linalg.norm(expected["logits"], axis=-1), 0.005)


def checks(gpu: Gpu) -> Iterator[tuple[str, Callable[[], None]]]:
    for path in sorted((KIT / "cases").iterdir()):
        name, builds = pickle.loads(lzma.decompress(path.read_bytes()))
        yield name, partial(run_script, gpu.open(), *builds[gpu.target])
    for rows in (256, 11, 1):
        yield f"a tiny model against transformers, {rows} rows a step", partial(check_model, gpu, rows)


@cache
def random_matrix(matrix: PackedMatrix) -> np.ndarray:
    """Its rows repeat, and layers share it. A GPU gets a copy for each, so its caches gain nothing from that."""
    random, format, size = np.random.default_rng(0), matrix.format, matrix.inputs**-0.5
    if format.is_quantized:
        groups, middle = np.ones((ROW_PADDING, matrix.groups), np.float32), 2 ** (format.bits - 1)
        codes = random.integers(1, 2 * middle if format.is_integer else 8, (*groups.shape, format.group_size), np.uint8)
        block = pack_quantized(QuantizedWeight(codes, groups * size / middle, groups * middle), format)
    else:
        block = pack_float(random.normal(0, size, (ROW_PADDING, matrix.inputs)), format)
    return np.tile(block.view(np.uint8).ravel(), matrix.bytes // block.nbytes)


def complete_artifact(folder: Path) -> None:
    manifest, index = read_manifest(folder), rt.ParameterIndex()
    entries = dict(np.load(folder / "others.npz"))
    for layer in manifest.model.layers:
        entries[layer.name] = random_matrix(PackedMatrix(layer.format, layer.outputs, layer.inputs))
    for name, content in entries.items():
        index.add_buffer(name, content)
    index.create_archive_file(str(folder / manifest.builds[0].weights))
    msgspec.structs.replace(manifest, files=file_sizes(folder)).write(folder)


@click.command(help=__doc__, context_settings={"ignore_unknown_options": True})
@click.option("--device", help="Such as cuda or vulkan:1. By default, the best GPU.")
@click.argument("bench_options", nargs=-1, type=click.UNPROCESSED)
def main(device: str | None, bench_options: tuple[str, ...]) -> None:
    try:
        gpu = place(KIT / "tiny", read_manifest(KIT / "tiny"), device).gpu
    except qcompile.QcompileError as error:
        raise click.ClickException(str(error)) from error
    if not gpu:
        raise click.ClickException("this is a test of GPUs. Choose cuda or vulkan")
    click.echo(f"{gpu.name}: {gpu.model}", err=True)
    failures = 0
    for name, check in checks(gpu):
        try:
            check()
            click.echo(f"ok      {name}", err=True)
        except AssertionError as error:
            failures += 1
            click.echo(f"FAILED  {name}{error}", err=True)
    if failures:
        raise click.ClickException(f"{failures} checks gave wrong values, so nothing is timed")
    with tempfile.TemporaryDirectory(dir=KIT) as scratch:
        complete_artifact(artifact := shutil.copytree(KIT / "shape", Path(scratch, "generated")))
        qcompile_command(["bench", str(artifact), "--device", gpu.name, *bench_options])


if __name__ == "__main__":
    main()
