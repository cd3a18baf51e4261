"""Check a GPU's values, and time it beside llama.cpp. docs/gpu-benchmarks.md describes the commands."""

import io
import json
import sys
import tarfile
import tempfile
import zlib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import click

import qcompile
from on_card import comparison, kernel_times, sanitizer
from on_card.checks import Check, RunnableBuild, kernel_checks, model_checks, run_checks, runnable_builds
from on_card.llama_cpp import LlamaCpp
from on_card.weights import random_artifact
from on_card.workloads import LARGE, SMALL, goals_by_row
from qcompile.cli import main as qcompile_command
from qcompile.files import JsonObject

KIT = Path(__file__).resolve().parent
FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)

devices_option = click.option(
    "--device", "devices", multiple=True, help="Such as cuda or vulkan:1. Repeatable.  [default: CUDA and Vulkan]"
)
only_option = click.option(
    "--only", multiple=True, metavar="TEXT", help="Just the checks with this in their build or name. Repeatable."
)
work_option = click.option(
    "--work",
    type=click.Path(file_okay=False, path_type=Path),
    default=Path(tempfile.gettempdir(), "qcompile-gpu-kit"),
    help="Where the generated weights are kept, for the next command.",
)


class _Commands(click.Group):
    """A group of commands that prints expected errors without a traceback."""

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except (qcompile.QcompileError, OSError) as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands, help=__doc__, context_settings={"show_default": True})
def main() -> None:
    pass


@main.command()
@devices_option
@only_option
def check(devices: tuple[str, ...], only: tuple[str, ...]) -> None:
    """Check each kernel against NumPy, and a tiny model against transformers."""

    def checks() -> Iterator[tuple[RunnableBuild, Check]]:
        for build in runnable_builds(KIT / "tiny", devices):
            for each in chain(kernel_checks(KIT / "cases", build), model_checks(build)):
                yield build, each

    run_checks(checks(), only)


@main.command()
@click.option("--tool", "tools", type=click.Choice(list(sanitizer.TOOLS)), multiple=True, help="[default: both]")
@only_option
def sanitize(tools: tuple[str, ...], only: tuple[str, ...]) -> None:
    """Run the CUDA checks under compute-sanitizer, which looks for bad accesses and races."""
    command = [sys.executable, str(KIT / "run.py"), "check", "--device=cuda", *(f"--only={text}" for text in only)]
    failed = []
    for tool in tools or sanitizer.TOOLS:
        if sanitizer.is_clean(tool, command):
            click.echo(f"{tool}: clean")
        else:
            failed.append(tool)
    if failed:
        raise click.ClickException(f"the checks failed under {' and '.join(failed)}. The cause is above")


@main.command()
@click.argument("parts", type=FOLDER)
@devices_option
@only_option
def real(parts: Path, devices: tuple[str, ...], only: tuple[str, ...]) -> None:
    """Check a real model against the CPU's reference path. PARTS is the folder from `gpu_kit.py --real`."""
    content = b"".join(part.read_bytes() for part in sorted(parts.glob("part-*")))
    with tempfile.TemporaryDirectory() as scratch:
        try:
            with tarfile.open(fileobj=io.BytesIO(zlib.decompress(content))) as archive:
                archive.extractall(scratch, filter="data")
        except zlib.error as error:
            raise click.ClickException(f"a part in {parts} is missing or damaged. Copy them all again") from error
        builds = runnable_builds(Path(scratch), devices)
        run_checks(((build, each) for build in builds for each in model_checks(build)), only)


@main.command()
@click.argument("llama_cpp", type=FOLDER, required=False)
@click.option("--row", "names", type=click.Choice(list(goals_by_row())), multiple=True, help="[default: all]")
@click.option("--rounds", type=click.IntRange(1), default=5)
@click.option("--kernels/--no-kernels", default=True, help="Then time each CUDA kernel. It needs torch.")
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write JSON after each round.")
@click.option("--timeout", type=click.FloatRange(0, min_open=True), default=180, help="Seconds for one measurement.")
@click.option("--shorten", type=click.IntRange(1), default=1, metavar="N", help="Divide the lengths, to rehearse.")
@work_option
def compare(
    llama_cpp: Path | None,
    names: tuple[str, ...],
    rounds: int,
    kernels: bool,
    output: Path | None,
    timeout: float,
    shorten: int,
    work: Path,
) -> None:
    """Time us beside llama.cpp, whose binaries are in the folder LLAMA_CPP. Without it, time only us."""
    if output and not output.parent.is_dir():
        raise click.UsageError(f"there is no folder {output.parent} for --output. Make it first")
    rows = {name: goals for name, goals in goals_by_row(shorten).items() if name in names or not names}
    peer = LlamaCpp(llama_cpp, timeout) if llama_cpp else None
    measured = comparison.Comparison(rows, shapes=KIT / "shapes", work=work, llama_cpp=peer, timeout_s=timeout)

    def save() -> JsonObject:
        report = measured.report()
        if output:
            output.write_text(json.dumps(report, indent=1) + "\n")
        return report

    try:
        for number in range(1, rounds + 1):
            measured.run_round(number)
            report = save()
    finally:
        measured.close()
    click.echo(comparison.as_text(report))
    if kernels:
        measured.profile()
        report = save()
    for profile in report["profiles"]:
        click.echo("\n" + kernel_times.as_text(profile))
    for note in report["notes"]:
        click.echo(f"note: {note}")
    if measured.failures:
        causes = "".join(f"\n  {name}: {cause}" for name, cause in measured.failures.items())
        raise click.ClickException(f"some measurements failed:{causes}")


@main.command(context_settings={"ignore_unknown_options": True})
@click.option("--shape", type=click.Choice([LARGE, SMALL]), default=LARGE)
@work_option
@click.argument("bench_options", nargs=-1, type=click.UNPROCESSED)
def bench(shape: str, work: Path, bench_options: tuple[str, ...]) -> None:
    """Run `qcompile bench` on a shape's generated weights. Any other options go to it."""
    qcompile_command(["bench", str(random_artifact(KIT / "shapes" / shape, work)), *bench_options])


if __name__ == "__main__":
    main()
