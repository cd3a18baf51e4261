"""Decides whether an artifact must be made, and puts it in place. A cache hit imports no torch."""

from __future__ import annotations

import gc
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from qcompile.compiler.options.build_options import BuildRequest
from qcompile.compiler.options.compile_options import CompileOptions
from qcompile.compiler.options.folder_name import default_folder
from qcompile.compiler.options.recipe_options import compiler_versions, make_recipe
from qcompile.compiler.options.request import CompileRequest
from qcompile.compiler.sources.adapter import adapter_beside
from qcompile.compiler.sources.model_source import ModelSource, locate
from qcompile.compiler.sources.prequantized.config_files import read_settings
from qcompile.compiler.sources.prequantized.schemes import read_scheme
from qcompile.compiler.sources.sentence_models import own_task
from qcompile.compiler.workspace import store
from qcompile.compiler.workspace.stages import Stages, Stopped
from qcompile.errors import ArtifactError, InputError
from qcompile.report import summary
from qcompile.runtime.artifact.images import TOWER
from qcompile.runtime.artifact.integrity import find_damage, seal
from qcompile.runtime.artifact.manifest import (
    IR_FILES,
    LINALG_BYTECODE,
    BuildOptions,
    Manifest,
    file_sizes,
    is_artifact,
    read_manifest,
)
from qcompile.runtime.artifact.recipe import Task

if TYPE_CHECKING:
    from qcompile.compiler.sources.in_memory import ObjectModel
    from qcompile.compiler.sources.transformers_types import HfModel

_YOUNG_OBJECTS = 100_000
_log = logging.getLogger("qcompile")


def find_model(model: str | os.PathLike[str], revision: str | None) -> ModelSource:
    """Return the source that a folder, a hub id or an alias names. Only a string can be one of the last two."""
    if is_artifact(Path(model)):
        raise InputError(f"{model} is already an artifact. Use `qcompile run` or `qcompile rebuild` on it")
    name = model if isinstance(model, str) else Path(model)
    return locate(name, revision)


def _source_of(model: str | os.PathLike[str] | HfModel, options: CompileOptions) -> ModelSource | ObjectModel:
    if isinstance(model, str | os.PathLike):
        if options.tokenizer is not None:
            raise InputError("a tokenizer goes with a model in memory. Drop it: a folder or a hub model has its own")
        return find_model(model, options.revision)
    if options.revision:
        raise InputError("a revision applies to hub models, and this one is in memory. Drop it")
    from qcompile.compiler.sources.in_memory import ObjectModel

    return ObjectModel(model, options.tokenizer)


def ensure_artifact(model: str | os.PathLike[str] | HfModel, options: CompileOptions) -> Path:
    """Compile a language model unless its artifact is up to date, and return the artifact's folder.

    If the options stop the stages early, the result is the file with the last one's IR.
    """
    builds = options.build.options()
    source = _source_of(model, options)
    stages = Stages.asked(options.dump_passes, options.stop_after)

    request = _request(source, source.at_hand(), options, builds)
    output = _output_folder(request)
    if options.ignores_cache or not is_artifact(output) or request.difference_from(output):
        with stages("fetch"):
            source_folder = source.fetch()  # A wrong name is reported at once, and leaves nothing behind.
        # Its config may show only now that it is already quantized.
        request = _request(source, source_folder, options, builds)
        output = _output_folder(request)

        def build(folder: Path, work: Path) -> None:
            _compile(request, source_folder, folder, work, stages)

        if stages.stop_after:
            resolved = output.resolve()
            stages.dumps = stages.dumps or resolved.with_name(f"{resolved.name}.stages")
            return _until_stopped(build)
        put_in_place(output, request.difference_from, options.ignores_cache, build)
    report(output, stages)
    return output


def _request(
    source: ModelSource | ObjectModel, source_folder: Path | None, options: CompileOptions, builds: list[BuildOptions]
) -> CompileRequest:
    """Work out what the options come to for this model. Until it is fetched, it may have no `source_folder`."""
    scheme = None
    task: Task = "generate"
    adapter = options.recipe.lora
    if source_folder:
        scheme = read_scheme(read_settings(source_folder))
        task = own_task(source_folder)
        if not adapter and isinstance(source, ModelSource):
            adapter = adapter_beside(source, source_folder)
    return CompileRequest(
        model=source,
        options=options,
        scheme=scheme,
        adapter=adapter,
        own_task=task,
        recipe=make_recipe(replace(options.recipe, lora=adapter), scheme, task),
        builds=builds,
        versions=compiler_versions(),
    )


def _output_folder(request: CompileRequest) -> Path:
    """Return the artifact's folder, after checking that what is there may be replaced."""
    options = request.options
    folder = options.output or default_folder(request)
    if options.store and not options.output and not is_artifact(folder):
        folder = options.store / folder.name
    store.check_replaceable(folder)
    return folder


def _compile(request: CompileRequest, source_folder: Path, folder: Path, work: Path, stages: Stages) -> None:
    with _seldom_collecting_garbage():
        with stages("import"), _importing_without_collections():
            from qcompile.compiler.pipelines import language_model

            if request.recipe.task != "generate":
                from qcompile.compiler.pipelines import encoder
        with _quiet_libraries():
            if request.recipe.task == "generate":
                language_model.run_pipeline(request, source_folder, folder, work, stages)
            else:
                encoder.run_pipeline(request, source_folder, folder, stages)


@contextmanager
def _quiet_libraries() -> Iterator[None]:
    """Hide the libraries' warnings, unless `--verbose` is given: a user cannot act on a deprecation notice."""
    import transformers

    if _log.isEnabledFor(logging.DEBUG):
        yield
        return
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


@contextmanager
def _seldom_collecting_garbage() -> Iterator[None]:
    """Put off the collections of old objects. torch has millions, and walking them again takes seconds."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young and _YOUNG_OBJECTS, middle, old)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)


@contextmanager
def _importing_without_collections() -> Iterator[None]:
    """Collect no garbage while the pipelines are first imported, and then count all objects as old, unwalked."""
    is_imported = "qcompile.compiler.pipelines.language_model" in sys.modules
    caller_manages_collector = not gc.isenabled() or gc.get_freeze_count() > 0
    if is_imported or caller_manages_collector:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.unfreeze()  # This puts them into the oldest generation.
        gc.enable()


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
    """Make the artifact at `output`, unless one is there in which `difference` finds nothing out of date.

    `build` fills its first folder, and may keep work in its second.
    """
    store.check_replaceable(output)
    folder = output.resolve()
    with store.locked(folder):
        # Judged under the lock: another process may just have made the same artifact.
        if is_artifact(folder):
            reason = "--force was given" if force else difference(folder)
            if not reason:
                return
            _log.info("rebuilding %s: %s", output, reason)
        with store.lasting_work(folder) as work, store.staged(folder) as staging:
            build(staging, work)
            seal(staging)


def rebuild_artifact(artifact: Path, request: BuildRequest, edited: Path | None = None) -> None:
    """Make new vmfbs from the artifact's linalg IR, or from an edited copy, which then takes its place."""
    from qcompile.compiler.backends.build import build_vmfbs
    from qcompile.compiler.lowering.edited import checked_ir

    folder = artifact.resolve()
    stages = Stages()
    read_manifest(artifact)  # No lock file appears beside something that is not an artifact.
    with store.locked(folder), stages("build"):
        manifest = read_manifest(folder)
        options = request.after(manifest.build_options).options()
        kept = _kept_by_rebuild(manifest, replaces_ir=edited is not None)
        if damage := find_damage(manifest, folder, [*kept, LINALG_BYTECODE]):
            raise ArtifactError(f"{artifact} is damaged: {damage}. Run `{manifest.compile_command(artifact)}`")
        with store.staged(folder) as staging:
            for name in kept:
                store.carry_over(name, folder, staging)
            linalg_file = staging / IR_FILES["linalg"]
            if edited:
                original = (folder / LINALG_BYTECODE).read_bytes()
                has_gpu_build = any(not build.cpu for build in options)
                text, bytecode = checked_ir(edited, original, for_gpu=has_gpu_build)
                linalg_file.write_text(text, encoding="utf-8")
                (staging / LINALG_BYTECODE).write_bytes(bytecode)
            builds = build_vmfbs(linalg_file.read_text(encoding="utf-8"), options, staging, stages)
            if is_artifact(staging / TOWER):
                rebuild_artifact(staging / TOWER, request)
                kept = [name for name in kept if not name.startswith(f"{TOWER}/")]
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


def _kept_by_rebuild(manifest: Manifest, replaces_ir: bool) -> list[str]:
    """Return the names of the files that a rebuild does not make again."""
    from qcompile.compiler.backends.build import EXECUTABLES

    replaced = [EXECUTABLES]
    for build in manifest.builds:
        replaced += [build.vmfb, build.compiled_ir]
    if replaces_ir:
        replaced += [IR_FILES["linalg"], LINALG_BYTECODE]
    return [name for name in manifest.files if not name.startswith(tuple(replaced))]


def report(folder: Path, stages: Stages) -> None:
    """Log what was built, or that nothing had to be, and the artifact's notes."""
    manifest = read_manifest(folder)
    if "build" in stages.seconds:
        _log.info("%s", summary(manifest, stages.seconds))
    else:
        _log.info("%s is up to date: using the cached artifact", folder)
    for note in manifest.notes:
        _log.warning("%s", note)
