"""`qcompile inspect`."""

import json
from pathlib import Path

import click

from qcompile.cli.compile import choice
from qcompile.errors import ArtifactError, compiler_needed


@click.command("inspect")
@click.argument("artifact", type=click.Path(path_type=Path))
@click.option("--ir", "stage", type=choice("torch", "linalg", "compiled"), help="Print that IR instead.")
@click.option("--layer", type=int, metavar="N", help="With --ir: only that block, and the code that it calls.")
@click.option(
    "--target", type=choice("llvm-cpu", "cuda", "vulkan"), help="Which target to detail.  [default: the first]"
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
    from qcompile.runtime.artifact.integrity import find_damage
    from qcompile.runtime.artifact.manifest import IR_FILES, read_manifest

    if stage and as_json:
        raise click.UsageError("--ir prints MLIR, not JSON. Drop --ir or --json")
    if layer is not None and not stage:
        raise click.UsageError("--layer picks a block of the IR. Add --ir torch, linalg or compiled")
    manifest = read_manifest(artifact)
    if verify:
        remedy = manifest.compile_command(artifact)
        if damage := find_damage(manifest, artifact, reads_weights=True):
            raise ArtifactError(f"{artifact} is damaged: {damage}. Copy it again, or run `{remedy}`")
        if not manifest.checksums:
            raise ArtifactError(
                f"{artifact} is of format 1, which has no checksums. Its sizes are right. Run `{remedy}`"
            )
        click.echo(f"all {len(manifest.files)} files match their checksums", err=True)
    architecture = target_arch.strip().lower() if target_arch else None
    named = [each for each in manifest.build_options if each.architecture == architecture]
    build = manifest.build_for(target or (named or manifest.build_options)[0].target, artifact, architecture)
    if stage:
        name = IR_FILES.get(stage, build.compiled_ir)
        if damage := find_damage(manifest, artifact, [name]):
            raise ArtifactError(f"{artifact} is damaged: {damage}. Run `{manifest.compile_command(artifact)}`")
        if layer is None:
            click.echo((artifact / name).read_bytes(), nl=False)
            return
        with compiler_needed("--layer"):
            from qcompile.compiler.lowering.excerpt import block_ir

            click.echo(block_ir((artifact / name).read_text(encoding="utf-8"), stage, layer))
    else:
        click.echo(
            json.dumps(report.as_json(manifest, build), indent=1) if as_json else report.as_text(manifest, build)
        )
