"""`qcompile inspect`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from qcompile.cli.parameters import PATH, one_of
from qcompile.errors import ArtifactError, compiler_needed

if TYPE_CHECKING:
    from qcompile.runtime.artifact.manifest import Build, Manifest


@click.command("inspect")
@click.argument("artifact", type=PATH)
@click.option("--ir", "stage", type=one_of("torch", "linalg", "compiled"), help="Print that IR instead.")
@click.option("--layer", type=int, metavar="N", help="With --ir: only that block, and the code that it calls.")
@click.option(
    "--target", type=one_of("llvm-cpu", "cuda", "vulkan"), help="Which target to detail.  [default: the first]"
)
@click.option("--target-arch", metavar="GPU", help="Which of its builds.  [default: the most demanding]")
@click.option("--verify", is_flag=True, help="First check every file, the weights too, against its checksum.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def inspect_command(
    artifact: Path,
    stage: str | None,
    layer: int | None,
    target: str | None,
    target_arch: str | None,
    verify: bool,
    as_json: bool,
) -> None:
    """Show ARTIFACT's recipe, sizes, layers and kernels."""
    from qcompile import report
    from qcompile.runtime.artifact.manifest import read_manifest

    if stage and as_json:
        raise click.UsageError("--ir prints MLIR, not JSON. Drop --ir or --json")
    if layer is not None and not stage:
        raise click.UsageError("--layer picks a block of the IR. Add --ir torch, linalg or compiled")
    manifest = read_manifest(artifact)
    if verify:
        _verify(artifact, manifest)
    build = _chosen_build(artifact, manifest, target, target_arch)
    if stage:
        _print_ir(artifact, manifest, build, stage, layer)
    elif as_json:
        click.echo(json.dumps(report.as_json(manifest, build), indent=1))
    else:
        click.echo(report.as_text(manifest, build))


def _verify(artifact: Path, manifest: Manifest) -> None:
    from qcompile.runtime.artifact.integrity import find_damage

    remedy = manifest.compile_command(artifact)
    if damage := find_damage(manifest, artifact, reads_weights=True):
        raise ArtifactError(f"{artifact} is damaged: {damage}. Copy it again, or run `{remedy}`")
    if not manifest.checksums:
        raise ArtifactError(f"{artifact} is of format 1, which has no checksums. Its sizes are right. Run `{remedy}`")
    click.echo(f"all {len(manifest.files)} files match their checksums", err=True)


def _chosen_build(artifact: Path, manifest: Manifest, target: str | None, target_arch: str | None) -> Build:
    """Return the build that the flags name. The default target is the first that has the architecture."""
    architecture = target_arch.strip().lower() if target_arch else None
    if not target:
        matching = [options for options in manifest.build_options if options.architecture == architecture]
        candidates = matching or manifest.build_options
        target = candidates[0].target
    return manifest.build_for(target, artifact, architecture)


def _print_ir(artifact: Path, manifest: Manifest, build: Build, stage: str, layer: int | None) -> None:
    from qcompile.runtime.artifact.integrity import find_damage
    from qcompile.runtime.artifact.manifest import IR_FILES

    name = IR_FILES.get(stage, build.compiled_ir)
    if damage := find_damage(manifest, artifact, [name]):
        raise ArtifactError(f"{artifact} is damaged: {damage}. Run `{manifest.compile_command(artifact)}`")
    ir_file = artifact / name
    if layer is None:
        click.echo(ir_file.read_bytes(), nl=False)
        return
    with compiler_needed("--layer"):
        from qcompile.compiler.lowering.excerpt import block_ir

        click.echo(block_ir(ir_file.read_text(encoding="utf-8"), stage, layer))
