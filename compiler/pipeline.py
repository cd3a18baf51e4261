"""The stages of a compile, from a checkpoint to the files of an artifact."""

import logging
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec
import safetensors.torch
import torch
import transformers

from qcompile.compiler.backend import WEIGHTS, build_vmfbs
from qcompile.compiler.build_options import BuildRequest
from qcompile.compiler.checkpoint import Checkpoint
from qcompile.compiler.config import load_config
from qcompile.compiler.export import export_step
from qcompile.compiler.fusion import fuse
from qcompile.compiler.job import Job, Stages
from qcompile.compiler.linking import link_reference
from qcompile.compiler.lowering import import_program, lower_to_linalg, lower_to_torch_backend
from qcompile.compiler.options import RecipeOptions, make_recipe
from qcompile.compiler.quantization.plan import plan_with_text, plan_without_text
from qcompile.compiler.quantization.saved_work import SavedWork
from qcompile.compiler.quantization.text import windows_from, written_windows
from qcompile.compiler.rope import longest_context
from qcompile.compiler.skeleton import Skeleton, build_skeleton
from qcompile.compiler.text_assets import save_text_assets
from qcompile.compiler.weights import write_weights
from qcompile.runtime.manifest import (
    FORMAT,
    FORMAT_VERSION,
    IR_FILES,
    LINALG_BYTECODE,
    RESCALING,
    Build,
    Layer,
    Manifest,
    ModelInfo,
    file_sizes,
)
from qcompile.runtime.prompts import PromptEncoder
from qcompile.windows import WINDOW_TOKENS

_log = logging.getLogger("qcompile")


def run_pipeline(job: Job, source_folder: Path, folder: Path, work: Path, stages: Stages) -> None:
    """Fills `folder`. A calibration keeps its progress in `work`."""
    with _quiet_libraries():
        with stages("read"):
            config = load_config(source_folder)
            checkpoint = Checkpoint(job.model.fetch_shards(source_folder))
            source = job.model.describe(source_folder)
            skeleton = build_skeleton(config, checkpoint, job.recipe, job.scheme)
            text = save_text_assets(source_folder, config, job.chat_template, folder)
            calibration_file = str(job.calibration.path) if job.calibration else None

        with stages("export"):
            program = export_step(skeleton.model, skeleton.ropes, skeleton.caches)
            fuse(program, skeleton.stored_name)

        def describe(builds: list[Build]) -> Manifest:
            about = (job.versions, source, job.recipe, calibration_file, _model_info(skeleton), text)
            return Manifest(FORMAT, FORMAT_VERSION, *about, builds, file_sizes(folder))

        if job.recipe.needs_text:
            with stages("calibrate"):
                saved = SavedWork(work, msgspec.json.encode([source, job.recipe, job.versions]))
                windows = partial(_calibration_text, job, source_folder, folder, describe([]), work)
                plan = plan_with_text(skeleton, program.graph, job.recipe, windows, saved)
        else:
            with stages("plan"):
                plan = plan_without_text(skeleton, program.graph, job.recipe)

        with stages("quantize"):
            write_weights(folder / WEIGHTS, skeleton.stored.values(), plan)
            if plan.rescaling.factors:
                (folder / RESCALING).write_bytes(safetensors.torch.save(plan.rescaling.factors))

        with stages("lower"):
            torch_ir = lower_to_torch_backend(import_program(program, skeleton.stored_name))
            linalg, bytecode = link_reference(lower_to_linalg(torch_ir, skeleton.matrices))
            (folder / "ir").mkdir()
            (folder / IR_FILES["torch"]).write_text(torch_ir, encoding="utf-8")
            (folder / IR_FILES["linalg"]).write_text(linalg, encoding="utf-8")
            (folder / LINALG_BYTECODE).write_bytes(bytecode)

        with stages("build"):
            describe(build_vmfbs(linalg, job.builds, folder)).write(folder)


def _model_info(skeleton: Skeleton) -> ModelInfo:
    config, matrices = skeleton.model.config, skeleton.matrices.items()
    return ModelInfo(
        architecture=config.model_type,
        parameters=skeleton.parameter_count,
        vocabulary=config.vocab_size,
        context=config.max_position_embeddings,
        longest_context=longest_context(config),
        caches=skeleton.caches,
        layers=[Layer(name, each.outputs, each.inputs, each.format, each.bytes) for name, each in matrices],
    )


def _calibration_text(job: Job, source_folder: Path, folder: Path, so_far: Manifest, work: Path) -> torch.Tensor:
    length = min(WINDOW_TOKENS, so_far.model.context)
    if job.calibration:
        return torch.from_numpy(windows_from(job.calibration.documents, PromptEncoder(folder, so_far), length))
    _log.info("no --calibration was given: an int8 build of the model writes the text")
    recipe, builds = make_recipe(RecipeOptions("int8"), None), BuildRequest().options()
    writer = work / "int8"
    shutil.rmtree(writer, ignore_errors=True)
    writer.mkdir(parents=True)
    try:
        run_pipeline(replace(job, recipe=recipe, builds=builds), source_folder, writer, work, Stages("int8 build: "))
        return torch.from_numpy(written_windows(writer, length))
    finally:
        shutil.rmtree(writer)


@contextmanager
def _quiet_libraries() -> Iterator[None]:
    """Their deprecation notices are nothing that a user can act on. `--verbose` shows them."""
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
