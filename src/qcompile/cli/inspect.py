"""`qcompile inspect`."""

import json
from pathlib import Path

import click

from qcompile.cli.compile import choice
from qcompile.errors import ArtifactError


@click.command("inspect")
@click.argument("artifact", type=click.Path(path_type=Path))
@click.option("--ir", "stage", type=choice("torch", "linalg", "compiled"), help="Print that IR instead.")
@click.option(
    "--target", type=choice("llvm-cpu", "cuda", "vulkan"), help="Which build to detail.  [default: the first]"
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def inspect_command(artifact: Path, stage: str | None, target: str | None, as_json: bool) -> None:
    """Show ARTIFACT's recipe, sizes, layers and kernels."""
    from qcompile import report
    from qcompile.runtime.manifest import IR_FILES, read_manifest

    if stage and as_json:
        raise click.UsageError("--ir prints MLIR, not JSON. Drop --ir or --json")
    manifest = read_manifest(artifact)
    build = manifest.build_for(target, artifact) if target else manifest.builds[0]
    if stage:
        name = IR_FILES.get(stage, build.compiled_ir)
        if damage := manifest.damage(artifact, [name]):
            raise ArtifactError(f"{artifact} is damaged: {damage}. Run `{manifest.compile_command(artifact)}`")
        click.echo((artifact / name).read_bytes(), nl=False)
    else:
        click.echo(
            json.dumps(report.as_json(manifest, build), indent=1) if as_json else report.as_text(manifest, build)
        )
