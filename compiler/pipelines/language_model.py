"""The stages of a compile, from a checkpoint to the files of an artifact."""

import logging
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from qcompile.compiler.frontends.language.check import check_graph
from qcompile.compiler.frontends.language.config import load_config
from qcompile.compiler.frontends.language.export import ExportedStep, export_step, model_to_export
from qcompile.compiler.frontends.language.float_model import FloatModel
from qcompile.compiler.frontends.language.rope import longest_context
from qcompile.compiler.frontends.language.tensors import find_parameters, read_parameters
from qcompile.compiler.frontends.language.text_assets import save_text_assets
from qcompile.compiler.graph.nodes import find_ops
from qcompile.compiler.ops.experts import SortSlots
from qcompile.compiler.options.build_options import BuildRequest
from qcompile.compiler.options.recipe_options import RecipeOptions, make_recipe
from qcompile.compiler.options.request import CompileRequest
from qcompile.compiler.passes.assign_formats import pack_weights
from qcompile.compiler.passes.fusion import fuse
from qcompile.compiler.passes.recurrent_layouts import prepare_recurrent_ops
from qcompile.compiler.pipelines.emit import emit, layers_of
from qcompile.compiler.pipelines.vision import compile_vision
from qcompile.compiler.quantization.plan import plan_with_text, plan_without_text
from qcompile.compiler.quantization.saved_work import SavedWork
from qcompile.compiler.quantization.text import cached_windows, windows_from, written_windows
from qcompile.compiler.sources.in_memory import ObjectModel
from qcompile.compiler.sources.lora import config_for, merged
from qcompile.compiler.sources.parameters import Parameter
from qcompile.compiler.sources.transformers_types import HfConfig, HfModel
from qcompile.compiler.workspace.stages import Stages
from qcompile.runtime.artifact.manifest import FORMAT, FORMAT_VERSION, Build, Manifest, ModelInfo, file_sizes
from qcompile.runtime.text.prompts import PromptEncoder
from qcompile.windows import WINDOW_TOKENS

_UNSTATED_CONTEXT = 2048
_log = logging.getLogger("qcompile")


def run_pipeline(
    request: CompileRequest, source_folder: Path, folder: Path, work: Path, stages: Stages, only_text: bool = False
) -> None:
    """Compile the model in `source_folder` into the empty `folder`. A calibration keeps its progress in `work`."""
    recipe = request.recipe
    with stages("read"):
        config, model, parameters = _read_model(request, source_folder)
        source = request.model.describe(source_folder)
        text = save_text_assets(source_folder, config, request.chat_template, folder, request.adapter, source.model)
        if request.scheme:
            for note in request.scheme.notes:
                _log.warning("%s", note)

    images = None if only_text else compile_vision(request, source, source_folder, config, parameters, folder)

    with stages("export"):
        step = export_step(model, parameters, recipe.kv_cache, images)
        skeleton = step.skeleton
        stages.dump("export.txt", skeleton.text)
        prepare_recurrent_ops(skeleton)
        pack_weights(skeleton, recipe, {name: parameter.name for name, parameter in parameters.items()})
        fuse(skeleton, stages)

    with stages("check"):
        float_model = FloatModel(config, parameters)
        check_graph(skeleton, float_model, _model_info(config, step).vocabulary)

    def manifest_with(builds: list[Build]) -> Manifest:
        return Manifest(
            format=FORMAT,
            format_version=FORMAT_VERSION,
            versions=request.versions,
            source=source,
            recipe=recipe,
            calibration_file=str(request.calibration.path) if request.calibration else None,
            adapter=request.adapter.name if request.adapter else None,
            model=_model_info(config, step),
            step=step.description,
            text=text,
            builds=builds,
            files=file_sizes(folder),
        )

    if recipe.needs_text:
        with stages("calibrate"):
            saved = SavedWork(work, msgspec.json.encode([source, recipe, request.versions]))
            windows = partial(_calibration_text, request, source_folder, folder, manifest_with([]), work)
            plan = plan_with_text(skeleton, float_model, recipe, windows, saved, [source, request.versions])
    else:
        with stages("plan"):
            plan = plan_without_text(skeleton, recipe)

    builds = emit(skeleton, plan, request.builds, folder, stages)
    manifest_with(builds).write(folder)


def _read_model(request: CompileRequest, source_folder: Path) -> tuple[HfConfig, HfModel, dict[str, Parameter]]:
    """Return the config, the model without weights, and where each weight comes from, with any adapter merged."""
    config = load_config(source_folder)
    model = model_to_export(config)
    if isinstance(request.model, ObjectModel):
        parameters = find_parameters(model, request.model.checkpoint, request.scheme)
    else:
        parameters = read_parameters(model, request.model.fetch_shards(source_folder), request.scheme)
    if request.adapter:
        parameters = merged(parameters, request.adapter, model)
        config = config_for(config, parameters, model)
        model = model_to_export(config)
    return config, model, parameters


def _model_info(config: HfConfig, step: ExportedStep) -> ModelInfo:
    graph = step.skeleton.graph
    expert_choices = [sort.choices.meta["val"] for sort in find_ops(graph, SortSlots).values()]
    text_config = config.get_text_config(decoder=True)
    stated_context = getattr(text_config, "max_position_embeddings", None) or 0
    context = stated_context if stated_context > 0 else _UNSTATED_CONTEXT
    return ModelInfo(
        architecture=config.model_type,
        parameters=step.skeleton.parameter_count,
        vocabulary=step.description.vocabulary,
        context=context,
        longest_context=longest_context(text_config, context),
        caches=step.caches.shapes,
        layers=layers_of(step.skeleton),
        windows=step.caches.windows,
        experts_per_token=max((choices.shape[1] for choices in expert_choices), default=0),
    )


def _calibration_text(
    request: CompileRequest, source_folder: Path, folder: Path, unbuilt: Manifest, work: Path
) -> torch.Tensor:
    """Return windows of tokens: of the user's text, or else of text that an int8 build of the model writes."""
    length = min(WINDOW_TOKENS, unbuilt.model.context)
    if request.calibration:
        encoder = PromptEncoder(folder, unbuilt)
        return torch.from_numpy(windows_from(request.calibration.documents, encoder, length))
    write = partial(_written_text, request, source_folder, length, work)
    return torch.from_numpy(cached_windows(unbuilt.source, request.recipe.lora, length, write))


def _written_text(request: CompileRequest, source_folder: Path, length: int, work: Path) -> NDArray[np.int64]:
    _log.info("no --calibration was given: an int8 build of the model writes the text")
    int8_request = replace(request, recipe=make_recipe(RecipeOptions("int8"), None), builds=BuildRequest().options())
    int8_folder = work / "int8"
    shutil.rmtree(int8_folder, ignore_errors=True)
    int8_folder.mkdir(parents=True)
    try:
        run_pipeline(int8_request, source_folder, int8_folder, work, Stages("int8 build: "), only_text=True)
        return written_windows(int8_folder, length)
    finally:
        shutil.rmtree(int8_folder)
