"""The stages of a compile, from a checkpoint to the files of an artifact."""

import logging
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch
import transformers

from qcompile.compiler.frontends.language.check import check_graph
from qcompile.compiler.frontends.language.config import load_config
from qcompile.compiler.frontends.language.export import export_step, model_to_export
from qcompile.compiler.frontends.language.float_model import FloatModel
from qcompile.compiler.frontends.language.rope import longest_context
from qcompile.compiler.frontends.language.tensors import find_parameters
from qcompile.compiler.frontends.language.text_assets import save_text_assets
from qcompile.compiler.graph.skeleton import Skeleton
from qcompile.compiler.ops import definitions as ops
from qcompile.compiler.options.build_options import BuildRequest
from qcompile.compiler.options.recipe_options import RecipeOptions, make_recipe
from qcompile.compiler.options.request import CompileRequest
from qcompile.compiler.passes.assign_formats import pack_weights
from qcompile.compiler.passes.fusion import fuse
from qcompile.compiler.pipelines.emit import emit, layers_of
from qcompile.compiler.quantization.plan import plan_with_text, plan_without_text
from qcompile.compiler.quantization.saved_work import SavedWork
from qcompile.compiler.quantization.text import windows_from, written_windows
from qcompile.compiler.sources.checkpoint import Checkpoint
from qcompile.compiler.sources.in_memory import ObjectModel
from qcompile.compiler.sources.lora import config_for, merged
from qcompile.compiler.workspace.stages import Stages
from qcompile.runtime.artifact.manifest import FORMAT, FORMAT_VERSION, Build, Manifest, ModelInfo, file_sizes
from qcompile.runtime.artifact.paging import CacheShape
from qcompile.runtime.text.prompts import PromptEncoder
from qcompile.windows import WINDOW_TOKENS

_UNSTATED_CONTEXT = 2048
_log = logging.getLogger("qcompile")


def run_pipeline(job: CompileRequest, source_folder: Path, folder: Path, work: Path, stages: Stages) -> None:
    """Fills `folder`. A calibration keeps its progress in `work`."""
    with _quiet_libraries():
        with stages("read"):
            config = load_config(source_folder)
            model = model_to_export(config)
            origin = job.model
            checkpoint = (
                origin.checkpoint if isinstance(origin, ObjectModel) else Checkpoint(origin.fetch_shards(source_folder))
            )
            sources = find_parameters(model, checkpoint, job.scheme)
            if job.adapter:
                sources = merged(sources, job.adapter, model)
                config = config_for(config, sources, model)
                model = model_to_export(config)
            source = job.model.describe(source_folder)
            text = save_text_assets(source_folder, config, job.chat_template, folder, job.adapter, source.model)
            for note in job.scheme.notes if job.scheme else []:
                _log.warning("%s", note)

        with stages("export"):
            skeleton, caches = export_step(model, sources, job.recipe.kv_cache)
            stages.dump("export.txt", skeleton.text)
            pack_weights(skeleton, job.recipe, {name: each.name for name, each in sources.items()})
            fuse(skeleton, stages)

        with stages("check"):
            float_model = FloatModel(config, sources)
            check_graph(skeleton, float_model, _model_info(config, skeleton, caches).vocabulary)

        def describe(builds: list[Build]) -> Manifest:
            calibration_file = str(job.calibration.path) if job.calibration else None
            about = (job.versions, source, job.recipe, calibration_file, _model_info(config, skeleton, caches), text)
            return Manifest(
                FORMAT, FORMAT_VERSION, *about, builds, file_sizes(folder), job.adapter.name if job.adapter else None
            )

        if job.recipe.needs_text:
            with stages("calibrate"):
                saved = SavedWork(work, msgspec.json.encode([source, job.recipe, job.versions]))
                windows = partial(_calibration_text, job, source_folder, folder, describe([]), work)
                plan = plan_with_text(skeleton, float_model, job.recipe, windows, saved)
        else:
            with stages("plan"):
                plan = plan_without_text(skeleton, job.recipe)

        describe(emit(skeleton, plan, job.builds, folder, stages)).write(folder)


def _model_info(config: Any, skeleton: Skeleton, caches: list[CacheShape]) -> ModelInfo:
    def calls(op: Any) -> list[Any]:
        return skeleton.graph.find_nodes(op="call_function", target=op)

    text = config.get_text_config(decoder=True)
    context = max(getattr(text, "max_position_embeddings", None) or 0, 0) or _UNSTATED_CONTEXT
    logits = skeleton.graph.output_node().all_input_nodes[0].meta["val"].shape[-1]
    return ModelInfo(
        architecture=config.model_type,
        parameters=skeleton.parameter_count,
        vocabulary=logits,
        context=context,
        longest_context=longest_context(text, context),
        caches=caches,
        layers=layers_of(skeleton),
        windows=[node.args[-3] for node in calls(ops.paged_attention)],
        experts_per_token=max((node.args[0].meta["val"].shape[1] for node in calls(ops.sort_slots)), default=0),
    )


def _calibration_text(
    job: CompileRequest, source_folder: Path, folder: Path, so_far: Manifest, work: Path
) -> torch.Tensor:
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
