"""Compiles a multimodal model's vision side into a module's artifact, inside the language model's."""

import logging
import shutil
from collections.abc import Mapping
from pathlib import Path

import msgspec

from qcompile.compiler.frontends.images.processor import CannotReadImages, read_processing
from qcompile.compiler.frontends.images.tower import export_tower
from qcompile.compiler.frontends.modules.check import check_module
from qcompile.compiler.options.recipe_options import RecipeOptions, make_recipe
from qcompile.compiler.options.request import CompileRequest
from qcompile.compiler.passes.assign_formats import pack_weights
from qcompile.compiler.passes.fusion import fuse
from qcompile.compiler.pipelines.module import emit_module
from qcompile.compiler.sources.model_classes import other_media
from qcompile.compiler.sources.parameters import Parameter
from qcompile.compiler.sources.transformers_types import HfConfig
from qcompile.compiler.workspace.stages import Stages
from qcompile.errors import CompileError, first_line
from qcompile.runtime.artifact.images import IMAGE_INFO, TOWER, ImageInfo
from qcompile.runtime.artifact.integrity import seal
from qcompile.runtime.artifact.manifest import CHAT_TEMPLATE, Source
from qcompile.runtime.artifact.recipe import default_head

_log = logging.getLogger("qcompile")


def compile_vision(
    request: CompileRequest,
    source: Source,
    source_folder: Path,
    config: HfConfig,
    parameters: Mapping[str, Parameter],
    folder: Path,
) -> ImageInfo | None:
    """Write into `folder` what reading pictures needs, and describe them. Warn of any media that are left out."""
    media = other_media(config)
    if not media:
        return None
    try:
        if media != "images" or request.options.stop_after or request.scheme:
            raise CannotReadImages
        return _compile(request, source, source_folder, config, parameters, folder)
    except (CannotReadImages, CompileError) as error:
        shutil.rmtree(folder / TOWER, ignore_errors=True)
        reason = f", since {first_line(error)}" if error.args else ""
        _log.warning("only the text model is compiled: the parts for %s are left out%s", media, reason)
        return None


def _compile(
    request: CompileRequest,
    source: Source,
    source_folder: Path,
    config: HfConfig,
    parameters: Mapping[str, Parameter],
    folder: Path,
) -> ImageInfo:
    """Compile the tower at the head's usual precision, since it runs seldom and its error reaches every row."""
    stages = Stages("vision tower: ")
    with stages("export"):
        processing = read_processing(source_folder, getattr(config, "image_token_id", -1))
        skeleton, signature, example = export_tower(config, parameters, processing.tile_shape)
        recipe = make_recipe(RecipeOptions(default_head(request.recipe.precision)), None)
        pack_weights(skeleton, recipe, {})
        fuse(skeleton, stages)
    fused = skeleton.copy()
    (folder / TOWER).mkdir()
    manifest = emit_module(skeleton, signature, source, recipe, request.builds, folder / TOWER, stages)
    manifest.write(folder / TOWER)
    with stages("check"):
        check_module(example, fused, folder / TOWER)
    seal(folder / TOWER)
    for note in manifest.notes:
        _log.warning("vision tower: %s", note)
    (folder / IMAGE_INFO).write_bytes(msgspec.json.encode(processing.info))
    if processing.chat_template and not request.chat_template:
        (folder / CHAT_TEMPLATE).write_text(processing.chat_template, encoding="utf-8")
    return processing.info
