"""The stages of a module's compile. Its graph and weights decide whether the artifact is up to date."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
import torch
from torch import nn

from qcompile.compiler.frontends.modules.check import check_module
from qcompile.compiler.frontends.modules.export import export_module
from qcompile.compiler.graph.skeleton import Skeleton
from qcompile.compiler.options.compile_options import CompileOptions
from qcompile.compiler.options.recipe_options import compiler_versions, make_recipe
from qcompile.compiler.options.request import difference
from qcompile.compiler.passes.assign_formats import pack_weights
from qcompile.compiler.passes.convolutions import convolutions_as_matmuls
from qcompile.compiler.passes.fusion import fuse
from qcompile.compiler.pipelines import driver
from qcompile.compiler.pipelines.emit import emit, layers_of
from qcompile.compiler.quantization.weights_file import QuantizationPlan
from qcompile.compiler.sources.checkpoint import digest_of
from qcompile.compiler.workspace.stages import Stages
from qcompile.errors import choice
from qcompile.runtime.artifact.manifest import (
    FORMAT,
    FORMAT_VERSION,
    IN_MEMORY,
    BuildOptions,
    Manifest,
    ModelInfo,
    Source,
    TextInfo,
    file_sizes,
)
from qcompile.runtime.artifact.recipe import Recipe
from qcompile.runtime.artifact.signature import Signature

PRECISIONS = ("int4", "int8", "fp16", "bf16", "fp32")


@torch.inference_mode(False)
def ensure_module(
    module: nn.Module,
    example: object,
    dynamic_shapes: object,
    options: CompileOptions,
    parent: Path = Path("artifacts"),
) -> Path:
    """Compile a module unless its artifact is up to date, and return the artifact's folder.

    Unless the options name that folder, it lies in `parent`.
    """
    builds = options.build.options()
    stages = Stages.asked(options.dump_passes, None)
    choice("precision", options.recipe.precision, PRECISIONS)
    recipe = msgspec.structs.replace(make_recipe(options.recipe, None), lm_head=None)
    versions = compiler_versions()
    name = type(module).__name__

    with stages("export"):
        skeleton, signature, call = export_module(module, example, dynamic_shapes)
        stages.dump("export.txt", skeleton.text)
        convolutions_as_matmuls(skeleton)
        pack_weights(skeleton, recipe, {})
        fuse(skeleton, stages)
        weights = (tensor.read() for tensor in skeleton.stored.values())
        content = digest_of(f"{skeleton.text()}{signature}", weights)
    fingerprint = {"content": content} if options.check else {"unchecked content": content}
    source = Source(model=name + IN_MEMORY, requested_revision=None, revision=None, files=fingerprint)

    def build(folder: Path, _work: Path) -> None:
        fused = skeleton.copy()
        emit_module(skeleton, signature, source, recipe, builds, folder, stages).write(folder)
        if options.check:
            with stages("check"):
                check_module(call, fused, folder)

    def change_since(old: Source) -> str | None:
        return None if old == source else "the module, its weights, its inputs or `check` changed"

    def difference_from(old_folder: Path) -> str | None:
        return difference(old_folder, recipe, builds, versions, change_since)

    targets = [each.target for each in builds]
    digest = digest_of(repr((content, builds)), [])[:8]
    folder = options.output or parent / "-".join([name, recipe.precision, *targets, digest])
    driver.put_in_place(folder, difference_from, options.ignores_cache, build)
    driver.report(folder, stages)
    return folder


def emit_module(
    skeleton: Skeleton,
    signature: Signature,
    source: Source,
    recipe: Recipe,
    builds: Sequence[BuildOptions],
    folder: Path,
    stages: Stages,
) -> Manifest:
    """Write a fused graph's weights, IR and vmfbs into `folder`, and return the manifest for them."""
    built = emit(skeleton, QuantizationPlan(), builds, folder, stages)
    model = ModelInfo(
        architecture=source.model.removesuffix(IN_MEMORY),
        parameters=skeleton.parameter_count,
        vocabulary=0,
        context=0,
        longest_context=0,
        caches=[],
        layers=layers_of(skeleton),
    )
    return Manifest(
        format=FORMAT,
        format_version=FORMAT_VERSION,
        versions=compiler_versions(),
        source=source,
        recipe=recipe,
        calibration_file=None,
        model=model,
        text=TextInfo(eos_ids=[], special_tokens={}, sampling={}),
        builds=built,
        files=file_sizes(folder),
        signature=signature,
    )
