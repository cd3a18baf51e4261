"""Decides whether an artifact must be made, and puts it in place. A cache hit imports no torch."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

import msgspec

from qcompile.compiler import store
from qcompile.compiler.build_options import BuildRequest
from qcompile.compiler.imports.schemes import read_scheme
from qcompile.compiler.job import Job, Stages
from qcompile.compiler.options import RecipeOptions, compiler_versions, make_recipe
from qcompile.compiler.source import ModelSource, locate
from qcompile.errors import ArtifactError, InputError
from qcompile.files import read_json_object
from qcompile.report import summary
from qcompile.runtime.manifest import IR_FILES, BuildOptions, file_sizes, is_artifact, read_manifest

_log = logging.getLogger("qcompile")


def find_model(model: str | os.PathLike[str], revision: str | None) -> ModelSource:
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"the model must be a hub id, a folder or an alias, not {type(model).__name__}")
    if is_artifact(Path(model)):
        raise InputError(f"{model} is already an artifact. Use `qcompile run` or `qcompile rebuild` on it")
    return locate(model if isinstance(model, str) else Path(model), revision)


def ensure_artifact(
    model: ModelSource, options: RecipeOptions, builds: list[BuildOptions], name: Callable[[Job], Path], force: bool
) -> Path:
    """`name` gives the artifact's folder."""

    def plan(source_folder: Path | None) -> tuple[Job, Path]:
        scheme = read_scheme(read_json_object(source_folder / "config.json")) if source_folder else None
        recipe = make_recipe(options, scheme)
        job = Job(model, scheme, recipe, builds, options.chat_template, options.calibration, compiler_versions())
        store.check_replaceable(name(job))
        return job, name(job)

    (job, output), stages = plan(model.at_hand()), Stages()
    if force or not is_artifact(output) or job.difference_from(output):
        with stages("fetch"):
            source_folder = model.fetch()  # A wrong name is reported at once, and leaves nothing behind.
        job, output = plan(source_folder)  # Its config may show only now that it is already quantized.
        with store.locked(folder := output.resolve()):
            # Judged again under the lock: another process may just have made the same artifact.
            if not is_artifact(folder):
                _compile(job, source_folder, folder, stages)
            elif reason := "--force was given" if force else job.difference_from(folder):
                _log.info("rebuilding %s: %s", output, reason)
                _compile(job, source_folder, folder, stages)
    _report(output, stages)
    return output


def _compile(job: Job, source_folder: Path, folder: Path, stages: Stages) -> None:
    with stages("import"):
        from qcompile.compiler.pipeline import run_pipeline
    with store.lasting_work(folder) as work, store.staged(folder) as staging:
        run_pipeline(job, source_folder, staging, work, stages)


def rebuild_artifact(artifact: Path, request: BuildRequest) -> None:
    """New vmfbs from the artifact's linalg IR."""
    from qcompile.compiler.backend import EXECUTABLES, build_vmfbs

    folder, stages = artifact.resolve(), Stages()
    read_manifest(artifact)  # No lock file appears beside something that is not an artifact.
    with store.locked(folder), stages("build"):
        manifest = read_manifest(folder)
        options = request.after(manifest.build_options).options()
        replaced = (EXECUTABLES, *(name for old in manifest.builds for name in (old.vmfb, old.compiled_ir)))
        kept = [name for name in manifest.files if not name.startswith(replaced)]
        if damage := manifest.damage(folder, kept):
            raise ArtifactError(f"{artifact} is damaged: {damage}. Run `{manifest.compile_command(artifact)}`")
        with store.staged(folder) as staging:
            for name in kept:
                store.carry_over(name, folder, staging)
            builds = build_vmfbs((folder / IR_FILES["linalg"]).read_text(encoding="utf-8"), options, staging)
            msgspec.structs.replace(manifest, builds=builds, files=file_sizes(staging)).write(staging)
    _report(artifact, stages)


def _report(folder: Path, stages: Stages) -> None:
    manifest = read_manifest(folder)
    if "build" in stages.seconds:
        _log.info("%s", summary(manifest, stages.seconds))
    else:
        _log.info("%s is up to date: using the cached artifact", folder)
    for note in (note for build in manifest.builds for note in build.notes):
        _log.warning("%s", note)
