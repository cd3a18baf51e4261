"""Decides whether an artifact must be made, and puts it in place. A cache hit imports no torch."""

from __future__ import annotations

import logging
import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from qcompile.compiler.options.build_options import BuildRequest
from qcompile.compiler.options.recipe_options import RecipeOptions, compiler_versions, make_recipe
from qcompile.compiler.options.request import CompileRequest
from qcompile.compiler.sources.adapter import adapter_beside
from qcompile.compiler.sources.model_source import ModelSource, locate
from qcompile.compiler.sources.prequantized.config_files import read_settings
from qcompile.compiler.sources.prequantized.schemes import read_scheme
from qcompile.compiler.workspace import store
from qcompile.compiler.workspace.stages import Stages, Stopped
from qcompile.errors import ArtifactError, InputError
from qcompile.report import summary
from qcompile.runtime.artifact.integrity import find_damage, seal
from qcompile.runtime.artifact.manifest import (
    IR_FILES,
    LINALG_BYTECODE,
    BuildOptions,
    file_sizes,
    is_artifact,
    read_manifest,
)

if TYPE_CHECKING:
    from qcompile.compiler.sources.in_memory import ObjectModel

_log = logging.getLogger("qcompile")


def find_model(model: str | os.PathLike[str], revision: str | None) -> ModelSource:
    if is_artifact(Path(model)):
        raise InputError(f"{model} is already an artifact. Use `qcompile run` or `qcompile rebuild` on it")
    return locate(model if isinstance(model, str) else Path(model), revision)


def source_of(model: Any, tokenizer: Any, revision: str | None) -> ModelSource | ObjectModel:
    if isinstance(model, str | os.PathLike):
        if tokenizer is not None:
            raise InputError("a tokenizer goes with a model in memory. Drop it: a folder or a hub model has its own")
        return find_model(model, revision)
    if revision:
        raise InputError("a revision applies to hub models, and this one is in memory. Drop it")
    from qcompile.compiler.sources.in_memory import ObjectModel

    return ObjectModel(model, tokenizer)


def ensure_artifact(
    model: ModelSource | ObjectModel,
    options: RecipeOptions,
    builds: list[BuildOptions],
    name: Callable[[CompileRequest], Path],
    force: bool,
    stages: Stages,
) -> Path:
    """`name` gives the artifact's folder. If the stages stop early, the result is the file of the last one's IR."""

    def plan(source_folder: Path | None) -> tuple[CompileRequest, Path]:
        scheme = read_scheme(read_settings(source_folder)) if source_folder else None
        adapter = options.lora
        if not adapter and source_folder and isinstance(model, ModelSource):
            adapter = adapter_beside(model, source_folder)
        recipe, versions = make_recipe(replace(options, lora=adapter), scheme), compiler_versions()
        job = CompileRequest(
            model, scheme, recipe, builds, options.chat_template, options.calibration, versions, adapter
        )
        store.check_replaceable(name(job))
        return job, name(job)

    def build(folder: Path, work: Path) -> None:
        _compile(job, source_folder, folder, work, stages)

    job, output = plan(model.at_hand())
    force = force or bool(stages.dumps or stages.stop_after)
    if force or not is_artifact(output) or job.difference_from(output):
        with stages("fetch"):
            source_folder = model.fetch()  # A wrong name is reported at once, and leaves nothing behind.
        job, output = plan(source_folder)  # Its config may show only now that it is already quantized.
        if stages.stop_after:
            stages.dumps = stages.dumps or output.resolve().with_name(f"{output.resolve().name}.stages")
            return _until_stopped(build)
        put_in_place(output, job.difference_from, force, build)
    report(output, stages)
    return output


def _compile(job: CompileRequest, source_folder: Path, folder: Path, work: Path, stages: Stages) -> None:
    with stages("import"):
        from qcompile.compiler.pipelines.language_model import run_pipeline
    run_pipeline(job, source_folder, folder, work, stages)


def _until_stopped(build: Callable[[Path, Path], None]) -> Path:
    with tempfile.TemporaryDirectory(prefix="qcompile-") as scratch:
        try:
            build(Path(scratch), Path(scratch, "work"))
        except Stopped as stop:
            return stop.path
    raise AssertionError("no stage stopped")


def put_in_place(
    output: Path, difference: Callable[[Path], str | None], force: bool, build: Callable[[Path, Path], None]
) -> None:
    """`build` fills its first folder, and may keep work in its second. It runs unless `difference` finds none."""
    store.check_replaceable(output)
    with store.locked(folder := output.resolve()):
        # Judged under the lock: another process may just have made the same artifact.
        if is_artifact(folder):
            if not (reason := "--force was given" if force else difference(folder)):
                return
            _log.info("rebuilding %s: %s", output, reason)
        with store.lasting_work(folder) as work, store.staged(folder) as staging:
            build(staging, work)
            seal(staging)


def rebuild_artifact(artifact: Path, request: BuildRequest, edited: Path | None = None) -> None:
    """New vmfbs from the artifact's linalg IR, or from an edited copy, which then takes its place."""
    from qcompile.compiler.backends.build import EXECUTABLES, build_vmfbs
    from qcompile.compiler.lowering.edited import checked_ir

    folder, stages = artifact.resolve(), Stages()
    read_manifest(artifact)  # No lock file appears beside something that is not an artifact.
    with store.locked(folder), stages("build"):
        manifest = read_manifest(folder)
        options = request.after(manifest.build_options).options()
        replaced = (EXECUTABLES, *(name for old in manifest.builds for name in (old.vmfb, old.compiled_ir)))
        replaced += (IR_FILES["linalg"], LINALG_BYTECODE) if edited else ()
        kept = [name for name in manifest.files if not name.startswith(replaced)]
        if damage := find_damage(manifest, folder, [*kept, LINALG_BYTECODE]):
            raise ArtifactError(f"{artifact} is damaged: {damage}. Run `{manifest.compile_command(artifact)}`")
        with store.staged(folder) as staging:
            for name in kept:
                store.carry_over(name, folder, staging)
            if edited:
                original = (folder / LINALG_BYTECODE).read_bytes()
                text, bytecode = checked_ir(edited, original, for_gpu=any(not each.cpu for each in options))
                (staging / IR_FILES["linalg"]).write_text(text, encoding="utf-8")
                (staging / LINALG_BYTECODE).write_bytes(bytecode)
            builds = build_vmfbs((staging / IR_FILES["linalg"]).read_text(encoding="utf-8"), options, staging, stages)
            rebuilt = msgspec.structs.replace(
                manifest,
                builds=builds,
                files=file_sizes(staging),
                is_edited=manifest.is_edited or bool(edited),
                checksums={name: checksum for name, checksum in manifest.checksums.items() if name in kept},
            )
            rebuilt.write(staging)
            seal(staging)
    report(artifact, stages)


def report(folder: Path, stages: Stages) -> None:
    manifest = read_manifest(folder)
    if "build" in stages.seconds:
        _log.info("%s", summary(manifest, stages.seconds))
    else:
        _log.info("%s is up to date: using the cached artifact", folder)
    for note in manifest.notes:
        _log.warning("%s", note)
